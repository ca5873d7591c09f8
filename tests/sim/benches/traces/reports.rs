//! What a replay shows about guarantees and about estimates.

use crate::replay::Record;
use gpujob_engine::config::Scheduling;
use simulation::job_logs::log::{Job, Machine};

/// A job within its guarantee should start within the minimum run time and this.
const MARGIN_SECONDS: u64 = 120;

/// Until its first start.
pub fn wait(job: &Job, record: &Record) -> u64 {
    record.first_start.unwrap() - job.submitted
}

pub fn print_preemption(jobs: &[Job], records: &[Record], machine: Machine, guarantee: u64) {
    let all = || jobs.iter().zip(records);
    let limit = Scheduling::default().min_run.as_secs() + MARGIN_SECONDS;
    let entitled = || all().filter(|(job, record)| record.fitted_guarantee && machine.nodes_for(job) == 1);
    let in_time = entitled().filter(|(job, record)| wait(job, record) <= limit).count();
    println!("\nJobs for one agent that fitted a guarantee of {guarantee} GPUs: {}", entitled().count());
    println!("  started within {limit} s: {:.2}%", percent(in_time as f64, entitled().count() as f64));
    println!("  longest wait: {} s", entitled().map(|(job, record)| wait(job, record)).max().unwrap_or(0));

    let gpu_hours = |seconds_of: fn(&Job, &Record) -> u64| {
        all().map(|(job, record)| job.gpus * seconds_of(job, record)).sum::<u64>() as f64 / 3600.0
    };
    let work = gpu_hours(|job, _| job.run_time);
    let saving = gpu_hours(|_, record| record.seconds_saving);
    let interrupted = gpu_hours(|_, record| record.seconds_done);
    println!("Preemptions: {}", records.iter().map(|record| record.preemptions).sum::<u64>());
    println!("  GPU-hours spent saving checkpoints: {saving:.0} ({:.2}% of all work)", percent(saving, work));
    println!(
        "  GPU-hours that those checkpoints held: {interrupted:.0} ({:.1}% of all work)",
        percent(interrupted, work)
    );
}

pub fn print_estimates(jobs: &[Job], records: &[Record]) {
    let asked = records.iter().filter(|record| record.estimate.is_some()).count();
    let mut errors = Vec::new();
    let mut waits = Vec::new();
    let mut in_time = 0;
    for (job, record) in jobs.iter().zip(records) {
        if let (Some(Ok(estimate)), Some(start)) = (record.estimate, record.first_start) {
            errors.push(start.abs_diff(estimate));
            waits.push(wait(job, record));
            in_time += usize::from(start <= estimate + MARGIN_SECONDS);
        }
    }
    println!("\nWaiting jobs whose start was asked for: {asked}. With an estimate: {}.", errors.len());
    if errors.is_empty() {
        return;
    }
    errors.sort();
    waits.sort();
    println!("  started by the estimate and {MARGIN_SECONDS} s: {:.0}%", percent(in_time as f64, errors.len() as f64));
    println!("  error: median {} s, 90th percentile {} s", errors[errors.len() / 2], errors[errors.len() * 9 / 10]);
    println!("  their median wait: {} s", waits[waits.len() / 2]);
}

fn percent(part: f64, whole: f64) -> f64 {
    100.0 * part / whole.max(1.0)
}
