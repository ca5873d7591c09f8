//! Sorts what can go wrong with the store or an agent into the failures that the engine tells apart.

use std::time::Duration;

use tokio::time::timeout;

use gpujob_core::api::Reason;
use gpujob_core::model::store_requests::StoreFailure;
use gpujob_core::saving::{Refusal, staged};
use gpujob_edges::mesos::http::HttpError;
use gpujob_edges::mesos::sandbox::staged::StagedError;
use gpujob_edges::store::StoreError;

/// For a call that reads or writes one object.
pub const SHORT_CALL: Duration = Duration::from_secs(120);
/// For a call that makes a request for each index or each blob. The limit only ends a call to a hung file server.
pub const LONG_CALL: Duration = Duration::from_secs(3600);

/// A `StoreFailure` into which `?` converts the errors of the edges.
#[derive(Debug)]
pub struct Failure(pub StoreFailure);

impl Failure {
    pub fn silent_store() -> Self {
        Self(StoreFailure::Store("the store does not answer; check what --store names".into()))
    }

    pub fn of_agent(error: HttpError) -> Self {
        Self(StoreFailure::Agent(format!("its agent cannot be read: {error}")))
    }

    pub fn into_text(self) -> String {
        self.0.cause().into()
    }
}

pub async fn in_time<T>(limit: Duration, call: impl Future<Output = Result<T, StoreError>>) -> Result<T, Failure> {
    Ok(timeout(limit, call).await.map_err(|_| Failure::silent_store())??)
}

impl From<StoreFailure> for Failure {
    fn from(failure: StoreFailure) -> Self {
        Self(failure)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self(refusal.into())
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        let text = error.to_string();
        Self(match error {
            StoreError::Unusable(_) | StoreError::QuotaFull(_) => StoreFailure::Store(text),
            StoreError::Missing(_) => StoreFailure::Gone(text),
            StoreError::BadTree(_) => StoreFailure::Refused { reason: Reason::ArtifactInvalid, detail: text },
        })
    }
}

impl From<StagedError> for Failure {
    fn from(error: StagedError) -> Self {
        match error {
            StagedError::Agent(error) => Self::of_agent(error),
            StagedError::Gone => StoreFailure::Gone("its agent no longer has the files that it left".into()).into(),
            StagedError::Damaged(how) => staged::damaged(&how).into(),
        }
    }
}

impl From<HttpError> for Failure {
    fn from(error: HttpError) -> Self {
        StagedError::from(error).into()
    }
}
