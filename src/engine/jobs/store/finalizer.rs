//! Whether a job should have the finalizer, which keeps it visible while it has a task or a volume on Mesos.

use std::time::Duration;

use gpujob_core::api::JobStatus;
use gpujob_core::model::time::{Alarm, Uptime, seconds};

/// Keeping it this long spares two writes between steps that follow each other closely.
const LINGER: Duration = seconds(3);

#[derive(Default)]
pub struct Finalizer {
    keep_until: Uptime,
}

impl Finalizer {
    /// An unreadable job has no `status`.
    pub fn is_wanted(&mut self, status: Option<&JobStatus>, is_set: bool, is_deleted: bool, alarm: &mut Alarm) -> bool {
        // Deleting an unreadable job is the way to be rid of it. Its tasks are then killed as orphans.
        let Some(status) = status else { return is_set && !is_deleted };
        if status.holds_something() {
            self.keep_until = alarm.now.uptime + LINGER;
            // The API server allows no new finalizer once deletion has begun.
            return is_set || !is_deleted;
        }
        is_set && !is_deleted && !status.is_finished() && !alarm.due(self.keep_until)
    }
}
