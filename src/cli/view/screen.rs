//! Keeps the progress of jobs on standard output.

use std::time::{Duration, Instant};

use super::progress::Progress;
use super::summary::{failures, headline};
use super::text::Canvas;
use crate::shared::output;
use gpujob_core::inspect::report::Report;

/// A controller takes a moment to see a new spec, so a job that it has not seen is not shown for this long.
const UNSEEN_GRACE: Duration = Duration::from_secs(8);

pub struct Screen {
    opened: Instant,
    /// There is one for each job, in the order in which `show` is given the jobs.
    progress: Vec<Progress>,
    /// The lines on the terminal that the next frame draws over.
    shown: Vec<String>,
}

impl Screen {
    pub fn new(job_count: usize) -> Self {
        let progress = (0..job_count).map(|_| Progress::default()).collect();
        Self { opened: Instant::now(), progress, shown: Vec::new() }
    }

    pub fn show(&mut self, jobs: &[Report], all_ended: bool) -> anyhow::Result<()> {
        let canvas = Canvas::of_stdout();
        if canvas.is_terminal {
            self.redraw(jobs, all_ended, canvas)
        } else {
            self.print_changes(jobs, all_ended, canvas)
        }
    }

    pub fn erase(&mut self) -> anyhow::Result<()> {
        self.replace(Vec::new())
    }

    fn should_show(&self, job: &Report) -> bool {
        job.phase.is_some() || self.opened.elapsed() > UNSEEN_GRACE
    }

    fn print_changes(&mut self, jobs: &[Report], all_ended: bool, canvas: Canvas) -> anyhow::Result<()> {
        let mut lines = Vec::new();
        for (index, job) in jobs.iter().enumerate() {
            if self.should_show(job) {
                lines.extend(self.progress[index].changes(job, canvas));
            }
        }
        if all_ended {
            lines.extend(jobs.iter().flat_map(|job| failures(job, canvas)));
            lines.extend(jobs.iter().map(headline));
        }
        output::print(lines)
    }

    fn redraw(&mut self, jobs: &[Report], all_ended: bool, canvas: Canvas) -> anyhow::Result<()> {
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
        }
        self.replace(lines)
    }

    /// Erases and draws in one write, so that nothing flickers.
    fn replace(&mut self, lines: Vec<String>) -> anyhow::Result<()> {
        if lines == self.shown {
            return Ok(());
        }
        let mut text = String::new();
        if !self.shown.is_empty() {
            // These escape sequences move the cursor up, and erase from there to the end of the screen.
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
