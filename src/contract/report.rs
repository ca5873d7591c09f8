//! What the executor tells the controller.
//!
//! The executor runs as the task's user, so a step can forge all of this. The controller trusts it no further than the
//! step's own output, and bounds whatever it keeps. A task can outlive its controller, so fields are only ever added.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::gpu::{GpuFault, GpuSample, GpuTotals};
use crate::outputs::Output;

/// Larger data is ignored. Outputs take most of this, if JSON has to escape every character.
pub const MAX_REPORT_BYTES: usize = 512 << 10;
pub const MAX_KEPT_NAMES: usize = 20;
/// A death by signal N has the exit code 128+N, as in a shell.
pub const SIGNAL_BASE: u8 = 128;

/// The executor's lines in a task's log begin with these. The controller looks for them if a report has not come.
pub const REFUSAL_PREFIX: &str = "gpujob: cannot start: ";
pub const KEPT_NAME_PREFIX: &str = "gpujob: not replaced, since a step has written it: ";
pub const KEPT_COUNT_PREFIX: &str = "gpujob: files not replaced in all: ";

/// The data of a task's last update, in JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub ending: Ending,
    /// The last lines of stderr, or else of stdout, with the Secrets masked. It is empty after a success.
    #[serde(default)]
    pub log_tail: String,
    /// After a success, each declared output that exists.
    #[serde(default)]
    pub outputs: BTreeMap<String, Output>,
    #[serde(default)]
    pub peak_memory_mib: Option<u64>,
    #[serde(default)]
    pub kept_files: KeptFiles,
    /// `None` if no utilization was measured.
    #[serde(default)]
    pub gpu: Option<GpuTotals>,
    /// With `Ending::NotStarted`, this has kept the program from starting. Otherwise it was found after the program had
    /// failed or been stopped.
    #[serde(default)]
    pub bad_gpu: Option<GpuFault>,
}

/// Each `why` is a clause that names the fix, and has no Secret and no upload's address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    /// A task that has prepared a workspace exits with 0 too.
    Exited {
        code: u8,
    },
    Signalled {
        signal: u8,
    },
    /// The program has exited with 0, but this process was still reading its output, and seemed never to finish.
    LeftUnfinished {
        process: String,
    },
    /// The task was stopped before its program had started.
    StoppedEarly,
    /// The working directory or the surroundings could not be set up.
    NotStarted {
        why: String,
    },
    /// The upload or an artifact could not be read. If its address `has_expired`, the job is not at fault.
    NoUpload {
        why: String,
        has_expired: bool,
    },
    /// The store has not answered while the upload or an artifact was read, which is not the job's fault.
    StoreAway {
        why: String,
    },
    /// The agent has a GPU driver, and the step's image cannot load it.
    NoDriver {
        why: String,
    },
    /// No interpreter here fits any of the step's Python environments.
    OtherPlatform,
    /// This executor cannot run any step on this agent.
    Unusable {
        why: String,
    },
    /// The part of the executor that is the program's parent has been killed, and so the program was too.
    ExecutorKilled,
}

impl Ending {
    pub fn exit_code(&self) -> Option<u8> {
        match self {
            Self::Exited { code } => Some(*code),
            Self::Signalled { signal } => SIGNAL_BASE.checked_add(*signal),
            _ => None,
        }
    }
}

impl From<Ending> for Report {
    fn from(ending: Ending) -> Self {
        Self {
            ending,
            log_tail: String::new(),
            outputs: BTreeMap::new(),
            peak_memory_mib: None,
            kept_files: KeptFiles::default(),
            gpu: None,
            bad_gpu: None,
        }
    }
}

/// The files of a workspace that an upload or a download has not replaced, since a step has written them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeptFiles {
    /// At most `MAX_KEPT_NAMES`.
    pub first_names: Vec<String>,
    pub count: u32,
}

/// What a running task is doing, in JSON. It is sent as a framework message, which Mesos neither stores nor repeats. So a
/// sample is never stale, and any one can be lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    /// For how long the step has written no output and no heartbeat. It is 0 in a sample about something else.
    pub silent_millis: u64,
    pub peak_memory_mib: Option<u64>,
    /// `None` in a sample about something else.
    pub gpu: Option<GpuSample>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum CheckResult {
    /// The check has not run yet, has timed out, or could not connect for HTTP.
    NoAnswer,
    HttpStatus(u32),
    Connected(bool),
    ExitCode(i32),
}

impl CheckResult {
    /// Uses the same rules as Mesos does for a liveness check.
    pub fn passes(self) -> bool {
        match self {
            Self::NoAnswer => false,
            Self::HttpStatus(status) => (200..400).contains(&status),
            Self::Connected(is_connected) => is_connected,
            Self::ExitCode(code) => code == 0,
        }
    }

    pub fn describe(self) -> String {
        match self {
            Self::NoAnswer => "no answer".into(),
            Self::HttpStatus(status) => format!("HTTP {status}"),
            Self::Connected(true) => "a connection".into(),
            Self::Connected(false) => "no connection".into(),
            Self::ExitCode(code) => format!("exit code {code}"),
        }
    }
}
