//! Deals with the processes that are left when the program has exited.
//!
//! A process that reads a pipe or a file may still be making the step's result, as `sort` is after `x > >(sort >file)`.
//! It is waited for, with its descendants. Any other is killed: what `&` starts reads `/dev/null`.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::{getpid, getsid};
use tokio::time::Instant;

use super::output::Output;
use crate::processes::{Children, Pauses, Process, field};

/// A process that has only just been forked may not have its pipe yet. So a running one is spared for this long.
const TIME_TO_OPEN_INPUT: Duration = Duration::from_secs(1);
const SHORTEST_PATIENCE: Duration = Duration::from_secs(5);
/// Reading or writing this much counts as much as a hundredth of a second of CPU time.
const BYTES_PER_TICK: u64 = 10_000;
/// Processes are at work while they use a tenth of a CPU, or move 100 kB a second.
const LEAST_TICKS_PER_SECOND: u64 = 10;

/// Returns when no process is left. The error names a process that has not been at work for the time of `patience`. It
/// may be a daemon that has only inherited a pipe, and would never end.
pub async fn settle(children: &Children, patience: Duration, output: &Output) -> Result<(), String> {
    let patience = patience.max(SHORTEST_PATIENCE);
    let (start, mut pauses) = (Instant::now(), Pauses::default());
    let (mut last_look, mut last_work) = (start, None);
    loop {
        let live = children.live();
        if live.is_empty() {
            return Ok(());
        }
        let mut awaited = None;
        for orphan in live.iter().filter(|process| process.parent == getpid()) {
            if has_input(orphan) {
                awaited = Some(orphan);
            } else if !orphan.is_running || start.elapsed() > TIME_TO_OPEN_INPUT {
                orphan.signal(Signal::SIGKILL);
            }
        }
        let work: u64 = live.iter().map(work_of).sum();
        let work_before = *last_work.get_or_insert(work);
        if let Some(Process { name, .. }) = awaited
            && last_look.elapsed() >= patience
        {
            // The sum falls when a process ends, which is progress too.
            if work.abs_diff(work_before) < patience.as_secs() * LEAST_TICKS_PER_SECOND {
                return Err(name.clone());
            }
            output.note(&format!("gpujob: waiting for {name}, which the step has left reading a pipe or a file"));
            (last_look, last_work) = (Instant::now(), Some(work));
        }
        pauses.pause().await;
    }
}

fn has_input(process: &Process) -> bool {
    match fs::metadata(format!("/proc/{}/fd/0", process.pid)).map(|input| input.file_type()) {
        Ok(input) if input.is_char_device() => false,
        Ok(input) if input.is_fifo() || input.is_file() => true,
        // The process has closed or hidden its input. It may have read all of it and be at work on it, unless it has
        // left the session, as a daemon does.
        _ => getsid(None) == Ok(process.session),
    }
}

/// Whether any process is left that `settle` would wait for.
pub fn is_any_awaited(children: &Children) -> bool {
    children.live().iter().any(|process| process.parent == getpid() && has_input(process))
}

/// In hundredths of a second of CPU time.
fn work_of(process: &Process) -> u64 {
    let counters = process.read("io");
    let bytes = ["rchar", "wchar"].into_iter().filter_map(|name| field(&counters, name)?.parse::<u64>().ok()).max();
    process.cpu_ticks + bytes.unwrap_or(0) / BYTES_PER_TICK
}
