//! The Kubernetes side: moves objects to the engine, and its writes back.

pub mod apply;
pub mod client;
pub mod events;
pub mod identity;
pub mod lease;
pub mod object;
pub mod reads;
pub mod watch;
pub mod writer;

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
    fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }
}

async fn bounded<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ClusterError> {
    Ok(tokio::time::timeout(DEADLINE, request).await.map_err(|_| ClusterError::TimedOut)??)
}
