//! Follows the tool's readings while the program runs. It keeps the sandbox's file current, and sends samples.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::time::{Instant, sleep, timeout};

use super::health::{self, Finding};
use super::messages::Answer;
use super::meter::Meter;
use super::table::Table;
use super::tool::{Run, Tool};
use crate::channel::Sender;
use crate::processes::Process;
use gpujob_contract::gpu::{GpuReading, GpuTotals, LONGEST_SAMPLE_PERIOD, LiveGpus};
use gpujob_contract::sandbox::GPUS_FILE;

/// A GPU's utilization covers a second at most, so rarer readings could miss short bursts of work.
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_PERIOD: Duration = Duration::from_secs(10);
/// If the tool takes more of a core than this, its period grows.
const MAX_TOOL_LOAD: f64 = 0.003;
const ROUNDS_PER_LOAD_CHECK: u32 = 60;
const TICKS_PER_SECOND: f64 = 100.0;
/// A round that comes this much later than its period leaves a gap.
const MAX_LATENESS: Duration = Duration::from_secs(3);
/// The tool is killed after this long without an answer.
const PATIENCE: Duration = Duration::from_secs(60);
const FIRST_PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(600);
const SHORTEST_SAMPLE_PERIOD: Duration = Duration::from_secs(2);
/// The end of a reported idleness is sent with this many rounds. If the controller missed it, a busy task could be
/// reclaimed.
const TIMES_TO_REPORT_WORK: u32 = 3;
const MAX_LINE_BYTES: u64 = 64 << 10;

pub struct Sampler<'a> {
    answers: &'a Sender,
    file: PathBuf,
    start: Instant,
    meter: Meter,
    period: Duration,
    pause_after_failure: Duration,
    next_sample: Instant,
    /// How many samples are to be sent at once when the GPUs are no longer all idle.
    urgent_samples: u32,
}

/// The rounds of one run of the tool.
struct Rounds<'a> {
    output: BufReader<pipe::Receiver>,
    ids: &'a [u32],
    table: Table,
    line: Vec<u8>,
    readings: Vec<GpuReading>,
}

impl Rounds<'_> {
    /// Gives `None` when the tool has ended, or prints no lines. Nothing is lost if the future is dropped.
    async fn next(&mut self) -> Option<Vec<GpuReading>> {
        while self.readings.len() < self.ids.len() {
            let room = MAX_LINE_BYTES.saturating_sub(self.line.len() as u64);
            (&mut self.output).take(room).read_until(b'\n', &mut self.line).await.ok()?;
            let line = std::mem::take(&mut self.line);
            let Some(row) = self.table.read(line.strip_suffix(b"\n")?) else { continue };
            // A round that lacks a GPU is dropped, so that no GPU's reading stands in for another's.
            if row.id != self.ids[self.readings.len()] {
                self.readings.clear();
            }
            if row.id == self.ids[self.readings.len()] {
                self.readings.push(row.reading);
            }
        }
        Some(std::mem::take(&mut self.readings))
    }
}

impl<'a> Sampler<'a> {
    pub fn new(sandbox: &Path, answers: &'a Sender) -> Self {
        Self {
            answers,
            file: sandbox.join(GPUS_FILE),
            start: Instant::now(),
            meter: Meter::default(),
            period: SHORTEST_PERIOD,
            pause_after_failure: FIRST_PAUSE_AFTER_FAILURE,
            next_sample: Instant::now() + SHORTEST_SAMPLE_PERIOD,
            urgent_samples: 0,
        }
    }

    pub fn totals(&self) -> Option<GpuTotals> {
        self.meter.sample().map(|sample| sample.totals)
    }

    /// `finding` is that of the check before the program's start. This returns only if there is no tool to try again.
    pub async fn run(&mut self, tool: &Result<Tool, String>, mut finding: Option<Finding>) {
        let tool = match tool {
            Ok(tool) => tool,
            Err(problem) => return self.note_gap(problem.clone()).await,
        };
        loop {
            let Finding { ids, .. } = match finding.take() {
                Some(finding) => finding,
                None => health::judge(tool.ask_once(PATIENCE).await, tool.count, false),
            };
            let problem = match ids {
                Ok(ids) => self.follow(tool, &ids).await,
                Err(problem) => problem,
            };
            self.note_gap(problem).await;
            sleep(self.pause_after_failure).await;
            self.pause_after_failure = LONGEST_PAUSE_AFTER_FAILURE.min(self.pause_after_failure * 2);
        }
    }

    /// Returns why the readings have stopped.
    async fn follow(&mut self, tool: &Tool, ids: &[u32]) -> String {
        loop {
            let outcome = match timeout(MAX_LATENESS, tool.watch(self.period)).await {
                Ok(Ok(run)) => self.follow_run(tool, run, ids).await,
                Ok(Err(problem)) => Err(problem),
                Err(_) => Err(tool.silence()),
            };
            if let Err(problem) = outcome {
                return problem;
            }
        }
    }

    /// Without an error, the tool is to be started again at once.
    async fn follow_run(&mut self, tool: &Tool, Run { process, output }: Run, ids: &[u32]) -> Result<(), String> {
        let output = BufReader::new(output);
        let mut rounds = Rounds { output, ids, table: Table::default(), line: Vec::new(), readings: Vec::new() };
        let mut last_load_check: Option<CpuTime> = None;
        let mut count = 0;
        loop {
            let round = match timeout(self.period + MAX_LATENESS, rounds.next()).await {
                Ok(round) => round,
                Err(_) => {
                    self.note_gap(tool.silence()).await;
                    timeout(PATIENCE, rounds.next()).await.ok().flatten()
                }
            };
            let Some(readings) = round else { break };
            self.add(tool, readings).await;
            if count % ROUNDS_PER_LOAD_CHECK == 0 {
                let now = CpuTime::of(process.id());
                if let Some(before) = last_load_check.replace(now) {
                    self.pause_after_failure = FIRST_PAUSE_AFTER_FAILURE;
                    let period = affordable_period(self.period, now.load_since(before));
                    if std::mem::replace(&mut self.period, period) != period {
                        return Ok(());
                    }
                }
            }
            count += 1;
        }
        if count > ROUNDS_PER_LOAD_CHECK { Ok(()) } else { Err(tool.silence()) }
    }

    async fn add(&mut self, tool: &Tool, readings: Vec<GpuReading>) {
        self.meter.add(self.start.elapsed(), &readings);
        let mut problem = None;
        if readings.iter().any(|reading| reading.utilization_percent.is_none()) {
            problem = Some(format!("{} gives no utilization, as for a GPU in MIG mode or a lost one", tool.name()));
        }
        self.publish(LiveGpus { readings, problem, sample: self.meter.sample() }).await;
    }

    async fn note_gap(&mut self, problem: String) {
        self.meter.note_gap();
        self.publish(LiveGpus { readings: Vec::new(), problem: Some(problem), sample: self.meter.sample() }).await;
    }

    async fn publish(&mut self, live: LiveGpus) {
        let draft = self.file.with_extension("new");
        // The step goes on without this file, say on a full disk.
        fs::write(&draft, serde_json::to_vec(&live).unwrap_or_default())
            .and_then(|()| fs::rename(draft, &self.file))
            .ok();
        let Some(sample) = live.sample else { return };
        let is_idle = sample.all_idle_millis > 0;
        if Instant::now() >= self.next_sample || !is_idle && self.urgent_samples > 0 {
            self.urgent_samples = if is_idle { TIMES_TO_REPORT_WORK } else { self.urgent_samples.saturating_sub(1) };
            // The sample goes with a round, so it is due early enough for the round that comes before the limit.
            let longest = LONGEST_SAMPLE_PERIOD - self.period;
            self.next_sample = Instant::now() + (self.start.elapsed() / 4).clamp(SHORTEST_SAMPLE_PERIOD, longest);
            self.answers.send(&Answer::Sample(sample)).await;
        }
    }
}

#[derive(Clone, Copy)]
struct CpuTime {
    taken: Instant,
    ticks: u64,
}

impl CpuTime {
    fn of(pid: Option<u32>) -> Self {
        Self { taken: Instant::now(), ticks: pid.and_then(Process::with_pid).map_or(0, |process| process.cpu_ticks) }
    }

    /// As a share of one core.
    fn load_since(self, before: Self) -> f64 {
        self.ticks.saturating_sub(before.ticks) as f64 / TICKS_PER_SECOND / (self.taken - before.taken).as_secs_f64()
    }
}

/// `load` is what the tool takes of a core at `period`. The period never shrinks, since each change restarts the tool.
fn affordable_period(period: Duration, load: f64) -> Duration {
    let seconds = (period.as_secs_f64() * load / MAX_TOOL_LOAD).ceil() as u64;
    Duration::from_secs(seconds).clamp(period, LONGEST_PERIOD)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_costly_tool_is_asked_less_often() {
        for (period, load, expected) in [(1, 0.0, 1), (1, 0.002, 1), (1, 0.01, 4), (4, 0.001, 4), (2, 1.0, 10)] {
            assert_eq!(affordable_period(Duration::from_secs(period), load).as_secs(), expected);
        }
    }
}
