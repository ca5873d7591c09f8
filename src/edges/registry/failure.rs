//! Why the proxy cannot serve an image.

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    /// Goes into a job's status, so it names hosts but never a whole URL, which may be signed.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailureKind {
    LoginRefused,
    NotAllowed,
    Missing,
    /// The name or the content is wrong.
    Unusable,
    /// The only kind that may pass by itself.
    Unavailable,
}

impl FailureKind {
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { kind: self, message: message.into() }
    }
}
