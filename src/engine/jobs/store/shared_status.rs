use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use gpujob_core::api::JobStatus;

/// Saves memory: most jobs have ended, so one copy serves as both their wanted and their stored status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SharedStatus(Arc<JobStatus>);

impl From<JobStatus> for SharedStatus {
    fn from(status: JobStatus) -> Self {
        Self(Arc::new(status))
    }
}

impl Deref for SharedStatus {
    type Target = JobStatus;

    fn deref(&self) -> &JobStatus {
        &self.0
    }
}

impl DerefMut for SharedStatus {
    fn deref_mut(&mut self) -> &mut JobStatus {
        Arc::make_mut(&mut self.0)
    }
}

impl SharedStatus {
    pub fn to_arc(&self) -> Arc<JobStatus> {
        self.0.clone()
    }

    /// Drops this copy for the stored one, if they are equal and the job has ended. A job that is still under way keeps
    /// its own copy, since its next change would copy the status again.
    pub fn share_if_ended(&mut self, stored: &Self) {
        if self.is_finished() && self == stored {
            *self = stored.clone();
        }
    }
}
