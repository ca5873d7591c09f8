//! The tasks' own record of having run, which does not rely on either scheduler's word.

use std::fs;

use testbed::Workdir;

pub struct Ledger {
    path: String,
    _dir: Workdir,
}

impl Ledger {
    pub fn new() -> Self {
        let dir = Workdir::default();
        Self { path: dir.write("ledger", ""), _dir: dir }
    }

    /// The whole work of one task, which is the same on both systems.
    pub fn script(&self, number: usize) -> String {
        format!("#!/bin/sh\necho {number} >>{}\n", self.path)
    }

    fn numbers(&self) -> Vec<usize> {
        fs::read_to_string(&self.path).unwrap().lines().map(|line| line.parse().unwrap()).collect()
    }

    pub fn assert_each_ran_once(&self, count: usize) {
        let mut numbers = self.numbers();
        numbers.sort_unstable();
        assert_eq!(numbers, Vec::from_iter(0..count));
    }

    pub fn assert_each_ran_once_in_order(&self, count: usize) {
        assert_eq!(self.numbers(), Vec::from_iter(0..count));
    }
}
