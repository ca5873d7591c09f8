//! The errors that the page is sent. The page says what to do about each kind.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde::Serialize;

use gpujob_client::access::{AccessError, ErrorKind};
use gpujob_edges::kubernetes::ClusterError;

#[derive(Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Problem {
    pub kind: ProblemKind,
    message: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum ProblemKind {
    WrongToken,
    /// The API server does not accept the kubeconfig's credentials.
    SignedOut,
    Forbidden,
    NotFound,
    NotInstalled,
    /// The API server cannot be reached.
    Disconnected,
    /// An agent, the master or the gpujob server cannot be reached.
    Unreachable,
    StillListing,
    Failed,
}

impl ProblemKind {
    pub fn because(self, message: impl ToString) -> Problem {
        Problem { kind: self, message: message.to_string() }
    }
}

impl From<&ClusterError> for Problem {
    fn from(error: &ClusterError) -> Self {
        let kind = match error {
            ClusterError::Refused { code: 401, .. } => ProblemKind::SignedOut,
            ClusterError::Refused { code: 403, .. } => ProblemKind::Forbidden,
            ClusterError::Refused { code: 404, .. } => ProblemKind::NotFound,
            ClusterError::Refused { code: 429 | 500.., .. } | ClusterError::Transport(_) | ClusterError::TimedOut => {
                ProblemKind::Disconnected
            }
            ClusterError::Refused { .. } => ProblemKind::Failed,
        };
        kind.because(error)
    }
}

impl From<ClusterError> for Problem {
    fn from(error: ClusterError) -> Self {
        Self::from(&error)
    }
}

impl From<AccessError> for Problem {
    fn from(error: AccessError) -> Self {
        let kind = match error.kind {
            ErrorKind::Unauthenticated => ProblemKind::SignedOut,
            ErrorKind::Forbidden => ProblemKind::Forbidden,
            ErrorKind::Outage | ErrorKind::Unreachable => ProblemKind::Unreachable,
            _ => ProblemKind::Failed,
        };
        kind.because(error)
    }
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        ProblemKind::Failed.because(format!("{error:#}"))
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = match self.kind {
            ProblemKind::WrongToken => StatusCode::UNAUTHORIZED,
            ProblemKind::SignedOut | ProblemKind::Forbidden => StatusCode::FORBIDDEN,
            ProblemKind::NotFound | ProblemKind::NotInstalled => StatusCode::NOT_FOUND,
            ProblemKind::Disconnected | ProblemKind::Unreachable | ProblemKind::StillListing => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            ProblemKind::Failed => StatusCode::UNPROCESSABLE_ENTITY,
        };
        (status, Json(self)).into_response()
    }
}
