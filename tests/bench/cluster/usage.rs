//! What a process has used, by the kernel's count.

use std::fs::{read_dir, read_to_string};
use std::time::Duration;

use testbed::Daemon;

pub fn peak_megabytes(daemon: &Daemon) -> f64 {
    try_peak_megabytes(daemon).unwrap()
}

/// Gives `None` once the process has ended.
pub fn try_peak_megabytes(daemon: &Daemon) -> Option<f64> {
    megabytes(daemon, "VmHWM:")
}

pub fn resident_megabytes(daemon: &Daemon) -> f64 {
    megabytes(daemon, "VmRSS:").unwrap()
}

fn megabytes(daemon: &Daemon, label: &str) -> Option<f64> {
    let status = read_to_string(format!("/proc/{}/status", daemon.pid())).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(label))?;
    Some(line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0 / 1e6)
}

pub fn descriptors(daemon: &Daemon) -> usize {
    read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count()
}

/// That of the main thread, on which the controller does all its work.
pub fn cpu_time(daemon: &Daemon) -> Duration {
    let counters = read_to_string(format!("/proc/{}/schedstat", daemon.pid())).unwrap();
    Duration::from_nanos(counters.split(' ').next().unwrap().parse().unwrap())
}
