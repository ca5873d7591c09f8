//! Why a result cannot be used, however often that is tried.

use crate::api::Reason;
use crate::model::store_requests::StoreFailure;

/// Each function that returns one says which words precede `detail`.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub reason: Reason,
    pub detail: String,
}

impl From<Refusal> for StoreFailure {
    fn from(Refusal { reason, detail }: Refusal) -> Self {
        Self::Refused { reason, detail }
    }
}
