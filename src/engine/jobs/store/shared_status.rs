//! A status that is copied only when it is changed.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use gpujob_core::api::JobStatus;

/// Most jobs have ended, and their status is the one that is stored. This lets them hold it only once.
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
