//! How a request to a master or an agent fails.

use std::error::Error;
use std::path::PathBuf;

use reqwest::StatusCode;

/// No variant ever contains a credential, so each can be logged and shown.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error("cannot read {0}: {1}")]
    File(PathBuf, String),
    #[error("{0}")]
    Transport(String),
    #[error("the credentials are missing or were refused (401)")]
    Unauthorized,
    #[error("it answered {0}")]
    Status(StatusCode),
    #[error("it answered {0}: {1}")]
    Explained(StatusCode, String),
    #[error("it answered 404 Not Found, so it is still starting or is not Mesos")]
    NoApi,
    #[error("its answer is not what Mesos would send")]
    Malformed,
    #[error("the file became shorter while it was read")]
    Shrunk,
    #[error("the folder has too many entries")]
    TooManyEntries,
}

impl HttpError {
    /// An agent answers 400 to a read of a folder, and to a path whose link leads out of the sandbox.
    pub fn is_bad_request(&self) -> bool {
        matches!(self, Self::Status(StatusCode::BAD_REQUEST) | Self::Explained(StatusCode::BAD_REQUEST, _))
    }

    /// Whether the file or the sandbox is missing. The 404 of an agent that is starting is `NoApi` instead.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Status(StatusCode::NOT_FOUND))
    }

    /// Whether the task has removed a path in its sandbox, or replaced that path with a link that leads outside.
    pub(crate) fn is_removed_or_replaced(&self) -> bool {
        self.is_not_found() || self.is_bad_request()
    }

    /// Whether the agent is starting. It has no API at first, and then answers 503 until it has recovered its tasks.
    pub fn is_starting(&self) -> bool {
        matches!(
            self,
            Self::NoApi
                | Self::Status(StatusCode::SERVICE_UNAVAILABLE)
                | Self::Explained(StatusCode::SERVICE_UNAVAILABLE, _)
        )
    }

    pub fn is_forbidden(&self) -> bool {
        matches!(self, Self::Status(StatusCode::FORBIDDEN) | Self::Explained(StatusCode::FORBIDDEN, _))
    }
}

impl From<reqwest::Error> for HttpError {
    /// Keeps only the message of the root cause.
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let mut root: &dyn Error = &error;
        while let Some(source) = root.source() {
            root = source;
        }
        Self::Transport(root.to_string())
    }
}
