//! The checks that Mesos's executor runs on a task, and what it reports of them.

use std::time::Duration;

/// `Port` is the port's name in a plan, and its number in a launch.
#[derive(Clone, Debug)]
pub struct Check<Port> {
    pub probe: Probe<Port>,
    pub timing: Timing,
}

#[derive(Clone, Debug)]
pub enum Probe<Port> {
    Http { port: Port, path: String },
    Tcp { port: Port },
    Command(Vec<String>),
}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub initial_delay: Duration,
    pub period: Duration,
    pub timeout: Duration,
    pub failure_threshold: u32,
    pub success_threshold: u32,
    /// Failures do not count for this long, or until the first success.
    pub startup: Duration,
}

#[derive(Clone, Debug)]
pub struct Checks<Port> {
    pub readiness: Option<Check<Port>>,
    pub liveness: Option<Check<Port>>,
}

impl<Port> Default for Checks<Port> {
    fn default() -> Self {
        Self { readiness: None, liveness: None }
    }
}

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
