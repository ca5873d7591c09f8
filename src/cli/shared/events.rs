//! Shows the client's events on stderr. A transfer gets a bar on a terminal, and otherwise an occasional line.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{BinaryBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::output::note;
use gpujob_client::events::{Event, Events};

const BAR: &str = "{msg} {wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";
const LINE_PERIOD: Duration = Duration::from_secs(10);

struct Transfer {
    bar: ProgressBar,
    last_line: Instant,
}

pub fn on_stderr() -> Events {
    let transfer = Mutex::new(None);
    Events::new(move |event| show(event, &mut transfer.lock().unwrap_or_else(PoisonError::into_inner)))
}

fn show(event: Event, transfer: &mut Option<Transfer>) {
    match (event, transfer.as_mut()) {
        (Event::Note(text), None) => note(text),
        (Event::Note(text), Some(Transfer { bar, .. })) => bar.suspend(|| note(text)),
        (Event::TransferBegan { verb, total_bytes }, _) => {
            let style = ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar());
            let bar = ProgressBar::new(total_bytes).with_style(style).with_message(verb);
            *transfer = Some(Transfer { bar: bar.with_finish(ProgressFinish::AndClear), last_line: Instant::now() });
        }
        (Event::BytesMoved(bytes), Some(Transfer { bar, last_line })) => {
            bar.inc(bytes);
            if bar.is_hidden() && last_line.elapsed() >= LINE_PERIOD {
                *last_line = Instant::now();
                let total = BinaryBytes(bar.length().unwrap_or(0));
                note(format!("{}: {} of {total}", bar.message(), BinaryBytes(bar.position())));
            }
        }
        (Event::BytesSkipped(bytes), Some(Transfer { bar, .. })) => {
            bar.inc(bytes);
            bar.reset_eta();
        }
        (Event::TransferEnded, _) | (_, None) => *transfer = None,
    }
}
