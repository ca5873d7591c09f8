//! The checks that an executor runs on a task, and what it reports of them.

pub use gpujob_contract::instructions::{Check, Checks, Probe, Timing};
pub use gpujob_contract::report::CheckResult;

/// What an update says of a task's checks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Health {
    /// `None` if the update does not say.
    pub readiness: Option<CheckResult>,
    /// The task's latest liveness check failed. In a final update, that failure is why Mesos killed the task.
    pub is_unhealthy: bool,
    pub is_being_killed: bool,
}
