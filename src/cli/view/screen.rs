//! Shows jobs' progress on stdout: as a redrawn frame on a terminal, or as one line for each change in a pipe.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use console::style;

use super::status::{failures, gpu_receipt, headline};
use super::text::{Canvas, align, duration, phase};
use crate::shared::output;
use gpujob_core::api::{OTHER_STEPS, StepPhase};
use gpujob_core::inspect::report::{Array, Report, Step};

/// A job whose spec the controller has not seen yet is hidden for this long, since a short delay is normal.
const UNSEEN_GRACE: Duration = Duration::from_secs(8);

pub struct Screen {
    opened: Instant,
    /// One for each job, in the order given to `show`.
    progress: Vec<Progress>,
    /// The lines on the terminal that the next frame draws over.
    shown: Vec<String>,
}

impl Screen {
    pub fn new(job_count: usize) -> Self {
        let progress = (0..job_count).map(|_| Progress::default()).collect();
        Self { opened: Instant::now(), progress, shown: Vec::new() }
    }

    pub fn show(&mut self, jobs: &[Report], all_ended: bool) -> Result<()> {
        let canvas = Canvas::of_stdout();
        if canvas.is_terminal {
            self.redraw(jobs, all_ended, canvas)
        } else {
            self.print_changes(jobs, all_ended, canvas)
        }
    }

    pub fn erase(&mut self) -> Result<()> {
        self.replace(Vec::new())
    }

    fn should_show(&self, job: &Report) -> bool {
        job.phase.is_some() || self.opened.elapsed() > UNSEEN_GRACE
    }

    fn print_changes(&mut self, jobs: &[Report], all_ended: bool, canvas: Canvas) -> Result<()> {
        let mut lines = Vec::new();
        for (index, job) in jobs.iter().enumerate() {
            if self.should_show(job) {
                lines.extend(self.progress[index].changes(job, canvas));
            }
        }
        if all_ended {
            lines.extend(jobs.iter().flat_map(|job| failures(job, canvas)));
            lines.extend(jobs.iter().map(headline));
            lines.extend(gpu_receipts(jobs, canvas));
        }
        output::print(lines)
    }

    fn redraw(&mut self, jobs: &[Report], all_ended: bool, canvas: Canvas) -> Result<()> {
        // Lines that scroll off the top cannot be drawn over, so only the last frame may be taller than the terminal.
        let max_lines = if all_ended { usize::MAX } else { canvas.height.saturating_sub(1) };
        let mut lines = Vec::new();
        for (index, job) in jobs.iter().enumerate() {
            if self.should_show(job) && lines.len() < max_lines {
                let height = (max_lines / jobs.len()).max(1);
                lines.extend(self.progress[index].frame(job, height, canvas));
            }
        }
        lines.truncate(max_lines);
        if all_ended {
            lines.extend(jobs.iter().flat_map(|job| failures(job, canvas)));
            let receipts = gpu_receipts(jobs, canvas);
            if !receipts.is_empty() {
                lines.push(String::new());
                lines.extend(receipts);
            }
        }
        self.replace(lines)
    }

    /// Erases and draws in one write, so that nothing flickers.
    fn replace(&mut self, lines: Vec<String>) -> Result<()> {
        if lines == self.shown {
            return Ok(());
        }
        let mut text = String::new();
        if !self.shown.is_empty() {
            // Move the cursor up, and erase to the end of the screen.
            text += &format!("\r\x1b[{}A\x1b[J", self.shown.len());
        }
        for line in &lines {
            text += line;
            text.push('\n');
        }
        self.shown = lines;
        output::write(text)
    }
}

fn gpu_receipts(jobs: &[Report], canvas: Canvas) -> Vec<String> {
    let prefix = |job: &Report| if jobs.len() > 1 { format!("[{}] ", job.name) } else { String::new() };
    jobs.iter().flat_map(|job| gpu_receipt(job, &prefix(job), canvas)).collect()
}

const BAR_WIDTH: usize = 20;
/// In a pipe, an array gets a line for each tenth of its indexes.
const LINES_PER_ARRAY: u32 = 10;

#[derive(Default)]
struct Progress {
    /// The state of each step when its last line was printed, by step name.
    printed_step_states: BTreeMap<String, String>,
    printed_job_message: Option<String>,
    /// How far each array had come when it was first seen running, by step name.
    first_seen: BTreeMap<String, Pace>,
}

#[derive(Clone, Copy)]
struct Pace {
    indexes: u32,
    seconds: u64,
}

impl Progress {
    /// Returns at most `height` lines. If steps have to be left out, those around the current one stay.
    fn frame(&mut self, job: &Report, height: usize, canvas: Canvas) -> Vec<String> {
        let rows: Vec<_> = job.steps.iter().map(|step| self.step_row(step, canvas)).collect();
        let message = canvas.wrap("", &job.message);
        let max_steps = height.saturating_sub(1 + message.len()).max(1);

        let mut lines = vec![headline(job)];
        lines.extend(align(&rows).into_iter().skip(first_step_shown(&job.steps, max_steps)).take(max_steps));
        lines.extend(message);
        lines.truncate(height);
        lines.iter().map(|line| canvas.fit(line)).collect()
    }

    /// Returns a line for each step that has changed since the last call, and one if the job's own message has.
    fn changes(&mut self, job: &Report, canvas: Canvas) -> Vec<String> {
        let mut lines = Vec::new();
        let time = duration(job.seconds);
        // Until the job has a phase, its steps are those of an earlier spec and are not shown.
        if job.phase.is_some() {
            for step in job.steps.iter().filter(|step| step.phase != StepPhase::Waiting) {
                if let Some(text) = self.step_change(step, canvas) {
                    lines.push(format!("{time:>6}  {}/{}  {}  {text}", job.name, step.name, phase(Some(step.phase))));
                }
            }
        }
        let quoted = job.message.split(OTHER_STEPS).next().unwrap_or_default();
        let repeats_a_step = job.steps.iter().any(|step| step.message.as_deref() == Some(quoted));
        if !repeats_a_step && self.printed_job_message.as_ref() != Some(&job.message) {
            self.printed_job_message = Some(job.message.clone());
            lines.push(format!("{time:>6}  {}  {}  {}", job.name, phase(job.phase), job.message));
        }
        lines
    }

    /// Returns the text to print if the step has a new message or, for a running array, has reached another tenth.
    fn step_change(&mut self, step: &Step, canvas: Canvas) -> Option<String> {
        let state;
        let text;
        if let Some(array) = &step.array
            && step.phase == StepPhase::Running
        {
            state = (array.ended() * LINES_PER_ARRAY / array.size.max(1)).to_string();
            text = self.array_bar(step, array, canvas);
        } else {
            state = step.message.clone().unwrap_or_default();
            text = state.clone();
        }
        if self.printed_step_states.get(&step.name) == Some(&state) {
            return None;
        }
        self.printed_step_states.insert(step.name.clone(), state);
        Some(text)
    }

    fn step_row(&mut self, step: &Step, canvas: Canvas) -> [String; 4] {
        let time = match step.phase {
            StepPhase::Waiting | StepPhase::Skipped => String::new(),
            StepPhase::Pending => duration(step.waiting_seconds),
            StepPhase::Running | StepPhase::Succeeded | StepPhase::Failed => duration(step.running_seconds),
        };
        let detail = match &step.array {
            Some(array) if step.phase == StepPhase::Running || array.ended() > 0 => self.array_bar(step, array, canvas),
            _ => host_or_reason(step),
        };
        [format!("  {}", step.name), phase(Some(step.phase)), time, detail]
    }

    fn array_bar(&mut self, step: &Step, array: &Array, canvas: Canvas) -> String {
        let filled = (array.ended() as usize * BAR_WIDTH / array.size.max(1) as usize).min(BAR_WIDTH);
        let done = style(canvas.glyph("█", "#").repeat(filled)).green();
        let rest = canvas.glyph("·", ".").repeat(BAR_WIDTH - filled);
        let mut text = format!("{done}{rest} {}/{}", array.ended(), array.size);
        if array.failed > 0 {
            text += &format!(", {} failed", array.failed);
        }
        if array.skipped > 0 {
            text += &format!(", {} skipped", array.skipped);
        }
        if let Some(seconds) = self.seconds_left(step, array) {
            text += &format!(", ~{} left", duration(seconds));
        }
        text
    }

    /// Uses the pace since this command first saw the array, once over a tenth of the ended indexes have ended since
    /// then. Before that, uses the pace since the step began.
    fn seconds_left(&mut self, step: &Step, array: &Array) -> Option<u64> {
        let overall = Pace { indexes: array.ended(), seconds: step.running_seconds };
        let first = self.first_seen.entry(step.name.clone()).or_insert(overall);
        let seen = Pace {
            indexes: overall.indexes.saturating_sub(first.indexes),
            seconds: overall.seconds.saturating_sub(first.seconds),
        };
        let pace = if seen.seconds > 0 && seen.indexes * 10 > overall.indexes { seen } else { overall };
        if step.phase != StepPhase::Running || pace.indexes == 0 {
            return None;
        }
        let indexes_left = u64::from(array.size.saturating_sub(array.ended()));
        Some(pace.seconds.max(1) * indexes_left / u64::from(pace.indexes))
    }
}

/// Scrolls the list so that the current step is in the middle, but not past the list's end.
fn first_step_shown(steps: &[Step], max_steps: usize) -> usize {
    let first_in = |phase| steps.iter().position(|step| step.phase == phase);
    let current = first_in(StepPhase::Running).or(first_in(StepPhase::Pending));
    let centred = current.unwrap_or(steps.len()).saturating_sub(max_steps / 2);
    centred.min(steps.len().saturating_sub(max_steps))
}

fn host_or_reason(step: &Step) -> String {
    if step.phase != StepPhase::Pending
        && let Some(last) = step.attempts.last()
    {
        let attempt = if last.attempt > 1 { format!(", attempt {}", last.attempt) } else { String::new() };
        return format!("on {}{attempt}", last.host);
    }
    step.reason.clone().unwrap_or_default()
}
