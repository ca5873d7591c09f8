//! How a request to the store fails.

use std::error::Error;

use gpujob_contract::digest::ContentDigest;

/// The text has no credential and no signature, so it can be shown.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store cannot be used: {0}")]
    Unusable(String),
    /// The text names the fix.
    #[error("{0}")]
    QuotaFull(String),
    /// The store works, but lacks a blob or an archive that was to be read.
    #[error("the store no longer has {0}")]
    Missing(ContentDigest),
    /// A tree is too large or malformed, so no other try can succeed.
    #[error("{0}")]
    BadTree(String),
}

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

impl From<tokio::task::JoinError> for StoreError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::from_root_cause(&error)
    }
}

impl StoreError {
    pub(super) fn damaged(key: &object_store::path::Path) -> Self {
        Self::Unusable(format!("{key} is damaged; have it restored or deleted"))
    }

    /// Keeps only the root cause. The outer messages count retries and milliseconds, and would change a job's status at
    /// every try.
    fn from_root_cause(error: &dyn Error) -> Self {
        let mut root = error;
        while let Some(source) = root.source() {
            root = source;
        }
        Self::Unusable(gpujob_core::model::text::line(&root.to_string()))
    }
}

pub fn optional<T>(result: object_store::Result<T>) -> Result<Option<T>, StoreError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> Result<T, StoreError> {
    Ok(tokio::task::spawn_blocking(work).await??)
}
