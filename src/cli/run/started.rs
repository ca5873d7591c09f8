//! What both forms of `run` leave to be watched.

use crate::awaited::Awaited;
use gpujob_core::api::TaskRecord;

/// A job that has just been applied.
pub struct Started {
    pub awaited: Awaited,
    /// The job's count of launches before the command changed it.
    pub earlier_launches: u64,
    /// The tasks of those launches that go on running.
    pub tasks_going_on: Vec<TaskRecord>,
    /// Set if the job had ended, and the command has given it nothing to do.
    pub why_nothing_runs: Option<String>,
}
