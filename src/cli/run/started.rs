//! What both forms of `run` leave to be watched.

use crate::api::StepStatus;
use crate::model::ids::JobRef;

/// A job that has just been applied.
pub struct Started {
    pub job: JobRef,
    pub earlier_launches: u64,
    /// The steps that had succeeded with another upload than the one that has just been set.
    pub steps_of_earlier_upload: Vec<StepStatus>,
}
