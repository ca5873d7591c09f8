//! What a process has used, by the kernel's count.

use std::fs::read_to_string;
use std::time::Duration;

use testbed::Daemon;

pub fn peak_megabytes(daemon: &Daemon) -> f64 {
    let status = read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0 / 1e6
}

pub fn cpu_time(daemon: &Daemon) -> Duration {
    const TICK: Duration = Duration::from_millis(10);
    let stat = read_to_string(format!("/proc/{}/stat", daemon.pid())).unwrap();
    let user_and_system = stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2);
    TICK * user_and_system.map(|ticks| ticks.parse::<u32>().unwrap()).sum()
}
