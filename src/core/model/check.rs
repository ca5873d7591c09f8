//! The checks that an executor runs on a task, and what it reports of them.

pub use gpujob_contract::instructions::{Check, Checks, Probe, Timing};

/// What an update says of a task's checks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Health {
    /// `None` if the update does not say.
    pub readiness: Option<CheckResult>,
    /// The task's latest liveness check failed. In a final update, that failure is why Mesos killed the task.
    pub is_unhealthy: bool,
    pub is_being_killed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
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
