//! Reads a job log: the Standard Workload Format, or the CSV form of the Philly trace.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;

const PHILLY_MACHINE: Machine = Machine { agents: 80, gpus_per_agent: 8 };
pub const MAX_AGENTS: u32 = 100_000;
/// Ten years, which is also the longest time limit that a step can have.
const MAX_SECONDS: u64 = 315_360_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Machine {
    pub agents: usize,
    pub gpus_per_agent: u64,
}

/// All times are in seconds.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub submitted: u64,
    pub run_time: u64,
    pub time_limit: Option<u64>,
    pub gpus: u64,
    pub tenant: usize,
}

pub struct Log {
    /// In the order of their submission. The first is submitted at 0.
    pub jobs: Vec<Job>,
    pub tenants: usize,
    /// The machine on which the log is replayed unless another is asked for.
    pub machine: Machine,
}

impl Machine {
    pub fn nodes_for(self, job: &Job) -> usize {
        job.gpus.div_ceil(self.gpus_per_agent) as usize
    }

    /// A job that is larger than an agent takes whole agents.
    pub fn gpus_per_node(self, job: &Job) -> u64 {
        job.gpus.min(self.gpus_per_agent)
    }
}

impl Log {
    /// Leaves out jobs that never ran, which have no run time or no size.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let is_csv = text.lines().next().is_some_and(|header| !header.starts_with(';') && header.contains(','));
        let mut log = if is_csv { parse_philly(text)? } else { parse_swf(text)? };
        log.jobs.retain(|job| job.run_time > 0 && job.gpus > 0);
        log.jobs.sort_by_key(|job| job.submitted);
        log.machine.agents = log.machine.agents.min(MAX_AGENTS as usize);
        let first = log.jobs.first().context("the log has no job that ran")?.submitted;
        for job in &mut log.jobs {
            job.submitted -= first;
            let longest = job.submitted.max(job.run_time).max(job.time_limit.unwrap_or(0));
            ensure!(longest <= MAX_SECONDS, "a job has a time of {longest}, over ten years; give times in seconds");
        }
        Ok(log)
    }
}

/// Each processor becomes an agent with one GPU, and all users share one namespace.
fn parse_swf(text: &str) -> anyhow::Result<Log> {
    let mut processors = None;
    let mut jobs = Vec::new();
    for (index, line) in text.lines().map(str::trim).enumerate() {
        if let Some(comment) = line.strip_prefix(';') {
            if let Some(count) = comment.trim().strip_prefix("MaxProcs:") {
                processors = count.trim().parse::<u64>().ok().filter(|count| *count > 0);
            }
        } else if !line.is_empty() {
            jobs.push(parse_swf_line(line).with_context(|| format!("line {}", index + 1))?);
        }
    }
    let agents = processors.or(jobs.iter().map(|job| job.gpus).max()).unwrap_or(0) as usize;
    Ok(Log { jobs, tenants: 1, machine: Machine { agents, gpus_per_agent: 1 } })
}

fn parse_swf_line(line: &str) -> anyhow::Result<Job> {
    let mut columns = Vec::new();
    for (index, word) in line.split_whitespace().take(9).enumerate() {
        let number: f64 =
            word.parse().ok().with_context(|| format!("column {} is {word:?}, not a number", index + 1))?;
        // The format has -1 for what is not known.
        columns.push((number > 0.0).then_some(number.ceil() as u64));
    }
    let [_, submitted, _, run_time, allocated, _, _, requested, time_limit] = columns[..] else {
        bail!("it has {} columns, and the Standard Workload Format has 18", columns.len());
    };
    Ok(Job {
        submitted: submitted.unwrap_or(0),
        run_time: run_time.unwrap_or(0).min(time_limit.unwrap_or(u64::MAX)),
        time_limit,
        gpus: requested.or(allocated).unwrap_or(0),
        tenant: 0,
    })
}

#[derive(Deserialize)]
struct PhillyRow {
    timestamp: String,
    duration: f64,
    num_gpus: u64,
    cluster: String,
}

fn parse_philly(text: &str) -> anyhow::Result<Log> {
    let mut tenants = BTreeMap::new();
    let mut jobs = Vec::new();
    for (index, row) in csv::Reader::from_reader(text.as_bytes()).deserialize().enumerate() {
        let row: PhillyRow = row.context("the columns must be timestamp, duration, num_gpus and cluster")?;
        let time: jiff::civil::DateTime = row.timestamp.parse().with_context(|| format!("line {}", index + 2))?;
        let submitted = time.to_zoned(jiff::tz::TimeZone::UTC)?.timestamp().as_second();
        ensure!(submitted >= 0, "line {}: the timestamp is before 1970", index + 2);
        let next_tenant = tenants.len();
        jobs.push(Job {
            submitted: submitted.cast_unsigned(),
            run_time: row.duration.ceil() as u64,
            time_limit: None,
            gpus: row.num_gpus,
            tenant: *tenants.entry(row.cluster).or_insert(next_tenant),
        });
    }
    Ok(Log { jobs, tenants: tenants.len(), machine: PHILLY_MACHINE })
}
