//! The deadline of a request to the API server, and how a request fails.

use std::time::Duration;

/// kube sets no deadline of its own.
const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("{message}")]
    Refused { code: u16, message: String },
    #[error("the API server cannot be reached")]
    Transport(#[source] Box<kube::Error>),
    #[error("the API server did not answer in time")]
    TimedOut,
}

impl From<kube::Error> for ClusterError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused { code: status.code, message: status.message },
            other => Self::Transport(Box::new(other)),
        }
    }
}

impl ClusterError {
    /// Returns the HTTP status, if the API server answered.
    pub(super) fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            Self::Transport(_) | Self::TimedOut => None,
        }
    }
}

pub async fn with_deadline<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ClusterError> {
    match tokio::time::timeout(DEADLINE, request).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(ClusterError::TimedOut),
    }
}
