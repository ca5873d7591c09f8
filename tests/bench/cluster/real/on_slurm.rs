//! The work on Slurm.

use std::time::{Duration, Instant};

use testbed::run;
use testbed::slurm::Slurm;

use super::ledger::Ledger;

pub fn one_command(slurm: &Slurm) -> Duration {
    let mut srun = slurm.command("srun");
    let start = Instant::now();
    run(srun.arg("true"), "").unwrap();
    start.elapsed()
}

pub fn jobs_per_second(slurm: &Slurm, count: usize) -> f64 {
    let ledger = Ledger::new();
    let start = Instant::now();
    let ids = Vec::from_iter((0..count).map(|number| slurm.sbatch(&[], &ledger.script(number))));
    slurm.await_success(&ids);
    let took = start.elapsed();
    ledger.assert_each_ran_once(count);
    count as f64 / took.as_secs_f64()
}

pub fn steps_per_second(slurm: &Slurm, count: usize) -> f64 {
    let ledger = Ledger::new();
    let start = Instant::now();
    let mut ids = vec![slurm.sbatch(&[], &ledger.script(0))];
    for number in 1..count {
        let dependency = format!("--dependency=afterok:{}", ids[number - 1]);
        ids.push(slurm.sbatch(&[&dependency], &ledger.script(number)));
    }
    slurm.await_success(&ids);
    let took = start.elapsed();
    ledger.assert_each_ran_once_in_order(count);
    count as f64 / took.as_secs_f64()
}
