//! Why logs, files or an upload cannot be had. A command gets the same error with or without the server.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::json;
use strum::{EnumIter, IntoEnumIterator};

use gpujob_core::inspect::files::MAX_ENTRIES;
use gpujob_edges::kubernetes::ClusterError;
use gpujob_edges::mesos::http::HttpError;
use gpujob_edges::mesos::sandbox::Sandbox;
use gpujob_edges::store::StoreError;

const MISSING_FILE: &str = "there is no such file or folder in the task's sandbox";

pub type AccessResult<T> = Result<T, AccessError>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct AccessError {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, EnumIter)]
pub enum ErrorKind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    TooLarge,
    /// A safety check failed, as for a link that leads outside or bytes that do not match their digest.
    Refused,
    /// The task that a session is for is about to run.
    Starting,
    /// An agent or the master cannot be reached.
    Unreachable,
    /// The API server or gpujob's own server cannot be reached.
    Outage,
    /// The server is at its limit for requests of that kind.
    Busy,
    Failed,
}

impl ErrorKind {
    pub fn error(self, message: impl ToString) -> AccessError {
        AccessError { kind: self, message: message.to_string() }
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::Invalid => StatusCode::BAD_REQUEST,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Refused => StatusCode::UNPROCESSABLE_ENTITY,
            Self::Starting => StatusCode::CONFLICT,
            Self::Unreachable => StatusCode::BAD_GATEWAY,
            Self::Outage => StatusCode::SERVICE_UNAVAILABLE,
            Self::Busy => StatusCode::TOO_MANY_REQUESTS,
            Self::Failed => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    pub fn of_status(status: StatusCode) -> Self {
        if status == StatusCode::GATEWAY_TIMEOUT {
            return Self::Outage;
        }
        Self::iter().find(|kind| kind.status() == status).unwrap_or(Self::Failed)
    }
}

impl AccessError {
    /// Whether the same request may succeed a little later.
    pub fn is_passing(&self) -> bool {
        matches!(self.kind, ErrorKind::Unreachable | ErrorKind::Outage | ErrorKind::Busy)
    }

    /// Whether the sandbox exists and lacks the file. `NotFound` alone can also mean that the sandbox is gone.
    pub fn is_missing_file(&self) -> bool {
        self.kind == ErrorKind::NotFound && self.message == MISSING_FILE
    }

    pub fn of_agent(address: &str, error: &HttpError) -> Self {
        let agent = format!("the agent at {address}");
        match error {
            HttpError::Status(StatusCode::NOT_FOUND) => ErrorKind::NotFound.error(
                "its sandbox is gone; an agent removes one after its --gc_delay, and sooner when its disk fills",
            ),
            _ if error.is_starting() => ErrorKind::Unreachable.error(format!("{agent} is restarting")),
            HttpError::TooManyEntries => too_many_entries(),
            HttpError::Unauthorized => ErrorKind::Failed.error(format!(
                "{agent} wants credentials, or refuses these; set --agent-authorization-file and --mesos-master"
            )),
            _ if error.is_forbidden() => {
                ErrorKind::Failed.error(format!("{agent} does not let you read it; see its access_sandboxes ACL"))
            }
            _ if error.is_bad_request() => ErrorKind::Refused.error("it is a link that leaves the sandbox, or no file"),
            HttpError::Shrunk => ErrorKind::Failed.error(error),
            HttpError::Transport(cause) if cause.contains("certificate") => {
                ErrorKind::Unreachable.error(format!("{agent} is not trusted; set --mesos-ca-file ({cause})"))
            }
            HttpError::Transport(cause) => {
                ErrorKind::Unreachable.error(format!("{agent} is unreachable from here: {cause}"))
            }
            other => ErrorKind::Failed.error(format!("{agent} cannot be read: {other}")),
        }
    }
}

pub fn missing_file() -> AccessError {
    ErrorKind::NotFound.error(MISSING_FILE)
}

pub fn too_many_entries() -> AccessError {
    ErrorKind::TooLarge
        .error(format!("it has over {MAX_ENTRIES} entries, or too many long paths to list; name a folder within it"))
}

pub fn explain(sandbox: &Sandbox) -> impl Fn(HttpError) -> AccessError + use<> {
    let address = sandbox.agent_address.clone();
    move |error| AccessError::of_agent(&address, &error)
}

/// The answer is a Kubernetes `Status`, so that kubectl shows the message too.
impl IntoResponse for AccessError {
    fn into_response(self) -> Response {
        let code = self.kind.status();
        let status = json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code.as_u16(), "message": self.message});
        (code, Json(status)).into_response()
    }
}

impl From<ClusterError> for AccessError {
    fn from(error: ClusterError) -> Self {
        match error {
            ClusterError::Refused { code: 429 | 500.., .. } | ClusterError::Transport(_) | ClusterError::TimedOut => {
                ErrorKind::Outage.error(error)
            }
            ClusterError::Refused { .. } => ErrorKind::Failed.error(error),
        }
    }
}

impl From<StoreError> for AccessError {
    fn from(error: StoreError) -> Self {
        ErrorKind::Failed.error(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agents_failure_keeps_its_kind_through_the_server_and_only_an_outage_passes() {
        for (error, kind, is_passing) in [
            (HttpError::Status(StatusCode::NOT_FOUND), ErrorKind::NotFound, false),
            (HttpError::TooManyEntries, ErrorKind::TooLarge, false),
            (HttpError::Unauthorized, ErrorKind::Failed, false),
            (HttpError::Transport("connection refused".into()), ErrorKind::Unreachable, true),
        ] {
            let error = AccessError::of_agent("gpu-1:5051", &error);
            assert_eq!((ErrorKind::of_status(error.kind.status()), error.is_passing()), (kind, is_passing), "{error}");
        }
    }
}
