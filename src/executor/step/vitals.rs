//! Measures the step's memory and its silence, and tells the controller when either is news.

use std::cell::Cell;
use std::fs;
use std::future::pending;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::time::{ClockId, clock_gettime};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::output::Output;
use crate::channel::{Event, Sender};
use crate::processes::{descendants, field};
use gpujob_contract::report::Sample;

const GROWTH_WORTH_A_SAMPLE_PERCENT: u64 = 10;
/// The kernel walks a process's pages to measure them, and stalls the process meanwhile. So the pause after a
/// measurement is at least this many times the measurement's CPU time. Time spent waiting for a CPU does not count, or a
/// busy agent would go unmeasured for minutes.
const PAUSE_PER_MEASUREMENT: u32 = 200;
const SAMPLES_PER_IDLE_TIMEOUT: u32 = 8;
const SHORTEST_SILENCE_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_SILENCE_PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
struct Memory {
    /// What the processes have allocated. Pages that they share count once.
    allocated_kib: u64,
    /// The most that one process has of files that it has mapped. The kernel can take those pages back.
    mapped_kib: u64,
}

/// The highest values so far.
#[derive(Default)]
pub struct PeakMemory(Cell<Memory>);

impl PeakMemory {
    /// Never returns.
    pub async fn follow(&self, period: Option<Duration>, events: &Sender) {
        let Some(period) = period else { return pending().await };
        let (mut pause, mut reported) = (period, 0);
        loop {
            sleep(pause).await;
            let (now, cpu_time) = spawn_blocking(|| with_cpu_time(measure)).await.unwrap_or_default();
            pause = period.max(cpu_time * PAUSE_PER_MEASUREMENT);
            let before = self.0.get();
            self.0.set(Memory {
                allocated_kib: now.allocated_kib.max(before.allocated_kib),
                mapped_kib: now.mapped_kib.max(before.mapped_kib),
            });
            let peak = self.0.get().allocated_kib.div_ceil(1024);
            if peak > reported + reported * GROWTH_WORTH_A_SAMPLE_PERCENT / 100 {
                reported = peak;
                events.send(&Event::Sample(Sample { peak_memory_mib: Some(peak), ..Sample::default() })).await;
            }
        }
    }

    /// The kernel knows the exact peak of the largest ended process, which finds a peak between two measurements.
    pub fn at_end_mib(&self) -> u64 {
        let Memory { allocated_kib, mapped_kib } = self.0.get();
        let largest_kib = getrusage(UsageWho::RUSAGE_CHILDREN).map_or(0, |usage| usage.max_rss().unsigned_abs());
        allocated_kib.max(largest_kib.saturating_sub(mapped_kib)).div_ceil(1024)
    }
}

fn with_cpu_time<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let thread_time = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from);
    let start = thread_time();
    let result = work();
    (result, thread_time().saturating_sub(start))
}

fn measure() -> Memory {
    let mut memory = Memory::default();
    for process in descendants() {
        let totals = process.read("smaps_rollup");
        let kib = |name| field(&totals, name).and_then(|size| size.parse::<u64>().ok()).unwrap_or(0);
        memory.allocated_kib += kib("Pss").saturating_sub(kib("Pss_File"));
        let status = process.read("status");
        memory.mapped_kib =
            memory.mapped_kib.max(field(&status, "RssFile").and_then(|size| size.parse().ok()).unwrap_or(0));
    }
    memory
}

/// Sends a sample in each period in which the step has written no output and no heartbeat. Never returns.
pub async fn follow_silence(idle_timeout: Option<Duration>, heartbeat: &Path, output: &Output, events: &Sender) {
    let beat = || fs::metadata(heartbeat).and_then(|file| file.modified()).ok();
    // Only changes of the file's time count, so that setting the machine's clock makes no step look hung.
    let (mut last_beat, mut last_beat_seen) = (beat(), Instant::now());
    let mut silence = Duration::ZERO;
    loop {
        let period = silence_period(idle_timeout, silence);
        sleep(period).await;
        if beat() != last_beat {
            (last_beat, last_beat_seen) = (beat(), Instant::now());
        }
        silence = output.last_written().max(last_beat_seen).elapsed();
        if silence >= silence_period(idle_timeout, Duration::ZERO) {
            let silent_millis = silence.as_millis().try_into().unwrap_or(u64::MAX);
            events.send(&Event::Sample(Sample { silent_millis, ..Sample::default() })).await;
        }
    }
}

/// A step without a timeout is sampled too, since an edit can give it one. Its samples get rarer as its silence lasts.
fn silence_period(idle_timeout: Option<Duration>, silence: Duration) -> Duration {
    match idle_timeout {
        Some(timeout) => (timeout / SAMPLES_PER_IDLE_TIMEOUT).clamp(SHORTEST_SILENCE_PERIOD, LONGEST_SILENCE_PERIOD),
        None => LONGEST_SILENCE_PERIOD.max(silence / SAMPLES_PER_IDLE_TIMEOUT),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_measurement_costs_its_work_and_not_its_waiting() {
        let wait = Duration::from_millis(200);
        let (_, cpu_time) = with_cpu_time(|| {
            measure();
            std::thread::sleep(wait);
        });
        assert!(Duration::ZERO < cpu_time && cpu_time < wait, "{cpu_time:?}");
    }
}
