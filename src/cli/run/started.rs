//! What both forms of `run` leave to be watched.

use crate::model::ids::JobRef;

/// A job that has just been applied.
pub struct Started {
    pub job: JobRef,
    pub earlier_launches: u64,
}
