//! The store, which holds uploads and archived output: a folder or an S3 bucket.
//!
//! | Key | Holds |
//! |---|---|
//! | `uploads/NAMESPACE.HEX.tar` | An upload whose bytes have been checked against its digest |
//! | `parts/NAMESPACE.HEX.SIZE` | The parts of an upload that is on its way |
//! | `logs/NAMESPACE/JOB/UID/STEP/INDEX/LAUNCH_ATTEMPT_HOST` | The output of one task |
//! | `unused/…` | Nothing. Its time says since when no job has named the upload or the logs under the rest of the key |
//!
//! Later releases read these keys, so they never change.

mod backend;
pub mod logs;
pub mod retention;
pub mod uploads;

use std::error::Error;

pub use backend::{BucketSettings, Store};

/// It holds no credential and no signature, so it can be shown.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the store cannot be used: {0}")]
pub struct StoreError(String);

impl From<object_store::Error> for StoreError {
    fn from(error: object_store::Error) -> Self {
        Self::from_root_cause(&error)
    }
}

impl From<std::io::Error> for StoreError {
    fn from(error: std::io::Error) -> Self {
        Self::from_root_cause(&error)
    }
}

impl StoreError {
    /// The outer messages count retries and milliseconds. They would change a waiting job's status at every try.
    fn from_root_cause(error: &dyn Error) -> Self {
        let mut root = error;
        while let Some(source) = root.source() {
            root = source;
        }
        Self(crate::model::text::line(&root.to_string()))
    }
}

/// Turns the error for a missing object into `None`.
fn optional<T>(result: object_store::Result<T>) -> Result<Option<T>, StoreError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
