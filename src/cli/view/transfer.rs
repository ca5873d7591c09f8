//! The progress of a transfer, on stderr: a bar on a terminal, and elsewhere a line now and then.

use std::cell::Cell;
use std::time::{Duration, Instant};

use indicatif::{BinaryBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::shared::output::note;

const LINE_PERIOD: Duration = Duration::from_secs(10);

pub struct Transfer {
    verb: &'static str,
    bar: ProgressBar,
    last_line: Cell<Instant>,
}

impl Transfer {
    pub fn new(verb: &'static str, total_bytes: u64) -> Self {
        let template = "{msg} {wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar =
            ProgressBar::new(total_bytes).with_style(style).with_message(verb).with_finish(ProgressFinish::AndClear);
        Self { verb, bar, last_line: Cell::new(Instant::now()) }
    }

    /// For what an earlier try has moved, which says nothing of the speed.
    pub fn skip(&self, bytes: u64) {
        self.bar.inc(bytes);
        self.bar.reset_eta();
    }

    pub fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        if self.bar.is_hidden() && self.last_line.get().elapsed() >= LINE_PERIOD {
            self.last_line.set(Instant::now());
            let total = BinaryBytes(self.bar.length().unwrap_or(0));
            note(format!("{}: {} of {total}", self.verb, BinaryBytes(self.bar.position())));
        }
    }

    pub fn note(&self, text: impl AsRef<str>) {
        self.bar.suspend(|| note(text));
    }
}
