//! The requests and the events of the bridge. All paths of this machine are absolute.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::BinaryBytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::progress::Progress;
use crate::shared::output;
use gpujob_client::events::{self, Events};
use gpujob_core::inspect::text::sanitize;
use gpujob_core::model::ids::JobRef;

const TRANSFER_EVENT_PERIOD: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
pub struct Line {
    pub id: u64,
    /// A line without a request stops the earlier request of its id. That stops no job.
    pub request: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Request {
    /// Gives a list with the new job.
    Create(Create),
    /// Gives a list of the manifests' jobs.
    Apply(Apply),
    /// Gives the job of this name, which may be deleted.
    Find {
        name: String,
    },
    /// Gives the job's report.
    Status {
        job: JobRef,
    },
    /// Sends `Progress` until the job has ended or is gone.
    Watch {
        job: JobRef,
    },
    /// Gives whether the job was cancelled, which a job that has ended is not.
    Cancel {
        job: JobRef,
        unless_started: bool,
    },
    /// Replaces `spec.after`.
    SetAfter {
        job: JobRef,
        after: Value,
    },
    /// Sends `Stdout` and `Stderr`.
    Logs(Logs),
    Copy(CopyFiles),
    /// Copies one file of each index into `folder`, and gives a `Gathered`.
    Gather(Gather),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Create {
    pub name: Option<String>,
    pub spec: Value,
    /// Each step's time limit, such as `4h`.
    pub timeout: Option<String>,
    pub folder: Option<PathBuf>,
    /// If set, the job gets the Python environment that `folder` declares for this command, if there is any.
    pub python_for: Option<Vec<String>>,
    pub calls: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Apply {
    pub file: PathBuf,
    pub name: Option<String>,
    pub required_namespace: Option<String>,
    pub parameters: BTreeMap<String, String>,
    pub folder: Option<PathBuf>,
    pub replace: bool,
    pub from: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Logs {
    pub job: JobRef,
    pub step: Option<String>,
    /// The default is every index or rank.
    pub index: Option<u32>,
    pub tail: Option<usize>,
    pub follow: bool,
    /// Both streams are sent as `Stdout`, in plain lines.
    pub as_text: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CopyFiles {
    pub job: JobRef,
    pub path: String,
    pub destination: PathBuf,
    pub step: Option<String>,
    pub index: Option<u32>,
    pub all: bool,
    pub force: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gather {
    pub job: JobRef,
    pub step: String,
    pub path: String,
    pub indexes: BTreeSet<u32>,
    pub folder: PathBuf,
    /// The indexes have failed, so the store may not have their files yet.
    pub have_failed: bool,
}

/// Each request ends with one `Done` or one `Error`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    Note(String),
    /// How far a long transfer is, in words.
    Transfer(String),
    Progress(Box<Progress>),
    /// These two are in base64.
    Stdout(String),
    Stderr(String),
    Done(Value),
    Error(String),
}

/// Sends the events of one request.
#[derive(Clone, Copy)]
pub struct Reply {
    pub id: u64,
}

struct Transfer {
    verb: &'static str,
    moved_bytes: u64,
    total_bytes: u64,
    last_event: Instant,
}

impl Reply {
    /// A failure is ignored, since a caller that has closed stdout has closed stdin too.
    pub fn send(self, event: Event) {
        #[derive(Serialize)]
        struct Numbered {
            id: u64,
            #[serde(flatten)]
            event: Event,
        }
        if let Ok(line) = serde_json::to_string(&Numbered { id: self.id, event }) {
            output::write(line + "\n").ok();
        }
    }

    pub fn events(self) -> Events {
        let transfer = Mutex::new(None);
        Events::new(move |event| self.pass_on(event, &mut transfer.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    fn pass_on(self, event: events::Event, transfer: &mut Option<Transfer>) {
        match event {
            events::Event::Note(text) => self.send(Event::Note(sanitize(&text))),
            events::Event::TransferBegan { verb, total_bytes } => {
                *transfer = Some(Transfer { verb, moved_bytes: 0, total_bytes, last_event: Instant::now() });
            }
            events::Event::BytesMoved(bytes) | events::Event::BytesSkipped(bytes) => {
                let Some(Transfer { verb, moved_bytes, total_bytes, last_event }) = transfer else { return };
                *moved_bytes = moved_bytes.saturating_add(bytes);
                if last_event.elapsed() >= TRANSFER_EVENT_PERIOD {
                    *last_event = Instant::now();
                    let (moved, total) = (BinaryBytes(*moved_bytes), BinaryBytes(*total_bytes));
                    self.send(Event::Transfer(format!("{verb}: {moved} of {total}")));
                }
            }
            events::Event::TransferEnded => *transfer = None,
        }
    }
}
