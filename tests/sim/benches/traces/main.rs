//! `cargo bench-traces FILE`: replays a job log through the engine, beside two textbook schedulers.

mod replay;
mod reports;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::{Parser, value_parser};

use crate::replay::{Record, Replay};
use gpujob_core::api;
use simulation::job_logs::baselines::{self, Baseline};
use simulation::job_logs::log::{Job, Log, MAX_AGENTS, Machine};

/// Without this floor, jobs that fail at once would decide the mean slowdown.
const SHORTEST_RUN_SECONDS: u64 = 10;

/// Replays a job log through gpujob's engine in virtual time, beside first-in-first-out and EASY backfilling
#[derive(Parser)]
#[command(bin_name = "cargo bench-traces")]
struct Flags {
    /// A log in the Standard Workload Format, or a CSV file with the columns timestamp, duration, num_gpus and cluster
    file: Option<PathBuf>,
    /// [default: the log's processors, or 80 for a CSV file]
    #[arg(long, value_parser = value_parser!(u32).range(1..=i64::from(MAX_AGENTS)))]
    agents: Option<u32>,
    /// [default: 1, or 8 for a CSV file]
    #[arg(long, value_parser = value_parser!(u64).range(1..=u64::from(api::MAX_GPUS)))]
    gpus_per_agent: Option<u64>,
    /// Make every job preemptible, and guarantee each namespace an equal part of the GPUs
    #[arg(long)]
    preemptible: bool,
    /// Lengthen each job by 0 to 2 seconds, drawn with this seed, to show how much the figures owe to chance
    #[arg(long, value_name = "SEED")]
    jitter: Option<u64>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

struct Figures {
    mean_wait: f64,
    longest_wait: f64,
    mean_slowdown: f64,
}

impl Figures {
    fn new(jobs: &[Job], waits: &[u64]) -> Self {
        let slowdown = |(job, wait): (&Job, &u64)| {
            ((wait + job.run_time) as f64 / job.run_time.max(SHORTEST_RUN_SECONDS) as f64).max(1.0)
        };
        Self {
            mean_wait: waits.iter().sum::<u64>() as f64 / jobs.len() as f64,
            longest_wait: waits.iter().copied().max().unwrap_or(0) as f64,
            mean_slowdown: jobs.iter().zip(waits).map(slowdown).sum::<f64>() / jobs.len() as f64,
        }
    }

    fn print(&self, name: &str) {
        println!("{name:<28}{:>14.0}{:>17.0}{:>15.1}", self.mean_wait, self.longest_wait, self.mean_slowdown);
    }

    fn print_ratios(&self, baseline: &Self, name: &str) {
        println!(
            "{name:<28}{:>13.3}x{:>16.3}x{:>14.3}x",
            self.mean_wait / baseline.mean_wait,
            self.longest_wait / baseline.longest_wait,
            self.mean_slowdown / baseline.mean_slowdown
        );
    }
}

fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    // A plain `cargo bench` runs every benchmark, and has no log to give this one.
    let Some(file) = &flags.file else {
        eprintln!("Name a job log: cargo bench-traces FILE");
        return Ok(());
    };
    let read = || Log::parse(&String::from_utf8_lossy(&std::fs::read(file)?));
    let mut log = read().with_context(|| format!("cannot read {}", file.display()))?;
    let machine = Machine {
        agents: flags.agents.map_or(log.machine.agents, |agents| agents as usize),
        gpus_per_agent: flags.gpus_per_agent.unwrap_or(log.machine.gpus_per_agent),
    };
    leave_out_oversized(&mut log.jobs, machine)?;
    if let Some(seed) = flags.jitter {
        add_jitter(&mut log.jobs, seed);
    }
    let Machine { agents, gpus_per_agent } = machine;
    println!(
        "Jobs: {}. Namespaces: {}. Agents: {agents}. GPUs on each: {gpus_per_agent}.",
        log.jobs.len(),
        log.tenants
    );
    let guarantee = flags.preemptible.then(|| agents as u64 * gpus_per_agent / log.tenants as u64);
    let records = compare(&log.jobs, machine, guarantee);
    if let Some((job, _)) = log.jobs.iter().zip(&records).max_by_key(|(job, record)| reports::wait(job, record)) {
        println!("The job that waited longest needs {} GPUs, and arrived on day {}.", job.gpus, job.submitted / 86_400);
    }
    match guarantee {
        Some(gpus) => reports::print_preemption(&log.jobs, &records, machine, gpus),
        None => reports::print_estimates(&log.jobs, &records),
    }
    Ok(())
}

fn leave_out_oversized(jobs: &mut Vec<Job>, machine: Machine) -> anyhow::Result<()> {
    let most_nodes = machine.agents.min(api::MAX_NODES as usize);
    let oversized = jobs.extract_if(.., |job| machine.nodes_for(job) > most_nodes).count();
    ensure!(!jobs.is_empty(), "every job needs more than {most_nodes} agents; raise --gpus-per-agent");
    if oversized > 0 {
        println!("Left out: {oversized} jobs that need more than {most_nodes} agents. See --gpus-per-agent.");
    }
    Ok(())
}

fn add_jitter(jobs: &mut [Job], seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    for job in jobs {
        job.run_time = (job.run_time + random.u64(..=2)).min(job.time_limit.unwrap_or(u64::MAX));
    }
}

fn compare(jobs: &[Job], machine: Machine, guarantee: Option<u64>) -> Vec<Record> {
    println!("\n{:<28}{:>14}{:>17}{:>15}", "", "Mean wait, s", "Longest wait, s", "Mean slowdown");
    let in_order = Figures::new(jobs, &baselines::waits(Baseline::FirstInFirstOut, jobs, machine));
    in_order.print("First in, first out");
    // Without time limits EASY has nothing to go by.
    let has_limits = jobs.iter().any(|job| job.time_limit.is_some());
    let easy = has_limits.then(|| Figures::new(jobs, &baselines::waits(Baseline::Easy, jobs, machine)));
    if let Some(easy) = &easy {
        easy.print("EASY backfilling");
    }
    let records = Replay::new(jobs, machine, guarantee).run();
    let waits: Vec<u64> = jobs.iter().zip(&records).map(|(job, record)| reports::wait(job, record)).collect();
    let ours = Figures::new(jobs, &waits);
    ours.print("gpujob");
    ours.print_ratios(&in_order, "  beside first in, first out");
    if let Some(easy) = &easy {
        ours.print_ratios(easy, "  beside EASY");
    }
    records
}
