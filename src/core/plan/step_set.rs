//! Sets of a job's steps, by position.

use std::ops::BitOr;

pub const MAX_STEPS: usize = 100;

/// One bit for each step, so that a job's turn costs no more with many needs than with few.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StepSet(u128);

const _: () = assert!(MAX_STEPS < u128::BITS as usize);

impl StepSet {
    pub fn only(position: usize) -> Self {
        Self(1 << position)
    }

    pub fn before(position: usize) -> Self {
        Self((1 << position) - 1)
    }

    pub fn insert(&mut self, position: usize) {
        self.0 |= 1 << position;
    }

    pub fn contains(self, position: usize) -> bool {
        self.contains_all(Self::only(position))
    }

    pub fn contains_all(self, other: Self) -> bool {
        self.within(other) == other
    }

    /// The steps that are in both sets.
    pub fn within(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn first(self) -> Option<usize> {
        if self.is_empty() { None } else { Some(self.0.trailing_zeros() as usize) }
    }

    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let position = self.first()?;
            self.0 &= !(1 << position);
            Some(position)
        })
    }
}

impl BitOr for StepSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
