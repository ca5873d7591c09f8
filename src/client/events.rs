//! What the client tells its caller while it works.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub enum Event {
    /// One line for the user: what was done, a warning, or what the client is waiting for.
    Note(String),
    /// Only one transfer is under way at a time.
    TransferBegan {
        verb: &'static str,
        total_bytes: u64,
    },
    BytesMoved(u64),
    /// Bytes that an earlier try has moved. They do not count towards the speed.
    BytesSkipped(u64),
    TransferEnded,
}

/// The default drops all events.
#[derive(Clone, Default)]
pub struct Events(Option<Arc<dyn Fn(Event) + Send + Sync>>);

impl Events {
    pub fn new(handle: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(handle)))
    }

    pub(crate) fn send(&self, event: Event) {
        if let Some(handle) = &self.0 {
            handle(event);
        }
    }

    pub fn note(&self, text: impl Into<String>) {
        self.send(Event::Note(text.into()));
    }

    pub(crate) fn begin_transfer(&self, verb: &'static str, total_bytes: u64) -> Transfer<'_> {
        self.send(Event::TransferBegan { verb, total_bytes });
        Transfer(self)
    }
}

/// Sends `TransferEnded` when it is dropped.
pub(crate) struct Transfer<'a>(&'a Events);

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        self.0.send(Event::TransferEnded);
    }
}

/// Gives the user one note for each outage, however many requests fail during it.
#[derive(Default)]
pub struct Outage {
    is_reported: AtomicBool,
}

impl Outage {
    pub fn report(&self, events: &Events, error: impl Display) {
        if !self.is_reported.swap(true, Ordering::Relaxed) {
            events.note(format!("{error}; still trying"));
        }
    }

    pub fn end(&self) {
        self.is_reported.store(false, Ordering::Relaxed);
    }
}
