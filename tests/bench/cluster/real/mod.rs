//! Real tasks on a real agent, beside Slurm with as many slots. The machine's speed drifts, so the two take turns.

mod ledger;
mod on_mesos;
mod on_slurm;
mod printing;

use std::process::Command;

use testbed::slurm::{Slurm, with_slurm};

use self::on_mesos::{Cluster, Executor};
use crate::table::{Table, Target};
use crate::{median, milliseconds};

const SLOTS: usize = 32;
const JOBS: usize = 96;
const STEPS: usize = 20;
/// The master's `--allocation_interval` for the rows that have a target.
const SHORT_INTERVAL: &str = "50ms";
const DEFAULT_INTERVAL: &str = "1secs";
const COMMAND_RUNS: usize = 5;
const ROUNDS: usize = 3;

/// Slurm's figures, one for each run.
struct SlurmFigures {
    command_milliseconds: Vec<f64>,
    jobs_per_second: Vec<f64>,
    steps_per_second: f64,
}

/// A quick run has one round, and leaves out the tenfold input and the default interval.
pub fn measure(table: &mut Table, is_quick: bool) {
    let is_root = testbed::run(Command::new("id").arg("-u"), "").unwrap() == "0\n";
    assert!(is_root, "the part `real` needs root for a network of its own; run as root, or name the other parts");
    crate::build_stand_ins();
    with_slurm(SLOTS, |slurm| {
        let rounds = if is_quick { 1 } else { ROUNDS };
        let mut cluster = Cluster::start(SHORT_INTERVAL);
        let theirs = SlurmFigures {
            command_milliseconds: compare_commands(table, &mut cluster, slurm),
            steps_per_second: compare_chains(table, &mut cluster, slurm, rounds),
            jobs_per_second: compare_jobs(table, &mut cluster, slurm, JOBS, rounds),
        };
        printing::measure(table, &mut cluster, rounds);
        if !is_quick {
            compare_jobs(table, &mut cluster, slurm, 10 * JOBS, 1);
            drop(cluster);
            compare_with_default_interval(table, theirs);
        }
    });
}

/// Returns Slurm's times in milliseconds.
fn compare_commands(table: &mut Table, cluster: &mut Cluster, slurm: &Slurm) -> Vec<f64> {
    eprintln!("Measuring: one real command");
    cluster.use_executor(Executor::Fetched);
    // Slurm gets an untimed first run too.
    on_slurm::one_command(slurm);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..COMMAND_RUNS {
        ours.push(milliseconds(cluster.one_command()));
        theirs.push(milliseconds(on_slurm::one_command(slurm)));
    }
    table.compare_rounds("One real command, ms", ours, "srun", theirs.clone(), Target::AtMost(7.0));
    theirs
}

/// Returns Slurm's rate.
fn compare_chains(table: &mut Table, cluster: &mut Cluster, slurm: &Slurm, rounds: usize) -> f64 {
    eprintln!("Measuring: real steps in a line");
    // Slurm's timer sets the pace of a chain, and the machine's speed does not. So one chain serves for all rounds.
    let theirs = on_slurm::steps_per_second(slurm, STEPS);
    cluster.use_executor(Executor::Fetched);
    let ours = (0..rounds).map(|_| cluster.steps_per_second(STEPS)).collect();
    let work = format!("{STEPS} real steps in a line, steps/s");
    table.compare_rounds(&work, ours, "afterok", vec![theirs; rounds], Target::AtLeast(4.0));
    theirs
}

/// Returns Slurm's rates.
fn compare_jobs(table: &mut Table, cluster: &mut Cluster, slurm: &Slurm, count: usize, rounds: usize) -> Vec<f64> {
    eprintln!("Measuring: {count} real jobs");
    let (mut fetched, mut installed, mut theirs) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        cluster.use_executor(Executor::Fetched);
        fetched.push(cluster.jobs_per_second(count));
        // The new controller becomes idle during Slurm's turn, which saves a wait.
        cluster.use_executor(Executor::Installed);
        theirs.push(on_slurm::jobs_per_second(slurm, count));
        installed.push(cluster.jobs_per_second(count));
    }
    let work = format!("{count} real jobs, jobs/s");
    table.compare_rounds(&work, fetched, "sbatch", theirs.clone(), Target::AtLeast(0.45));
    table.compare_rounds("  with --executor-path", installed, "sbatch", theirs.clone(), Target::AtLeast(0.8));
    theirs
}

fn compare_with_default_interval(table: &mut Table, theirs: SlurmFigures) {
    eprintln!("Measuring: real tasks with Mesos's default allocation interval");
    let mut cluster = Cluster::start(DEFAULT_INTERVAL);
    cluster.use_executor(Executor::Fetched);
    let mut row =
        |work: &str, ours: f64, with: &str, theirs: f64| table.compare(work, ours, with, theirs, Target::None);
    let command = milliseconds(median((0..ROUNDS).map(|_| cluster.one_command()).collect()));
    row("With offers once a second: one command, ms", command, "srun", median(theirs.command_milliseconds));
    let steps = cluster.steps_per_second(STEPS);
    row(&format!("  {STEPS} steps in a line, steps/s"), steps, "afterok", theirs.steps_per_second);
    row(&format!("  {JOBS} jobs, jobs/s"), cluster.jobs_per_second(JOBS), "sbatch", median(theirs.jobs_per_second));
}
