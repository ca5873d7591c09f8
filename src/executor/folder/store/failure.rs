//! Why an upload, an artifact or an environment cannot be read, in words that name the fix.

use std::fmt;
use std::io::{self, ErrorKind};

use gpujob_contract::report::Ending;

/// The cause of an `io::Error` that is the store's fault, and not the working directory's.
#[derive(Debug)]
pub struct Unreadable {
    cause: Cause,
    subject: Subject,
}

#[derive(Debug)]
pub enum Subject {
    Upload,
    /// With the path that the artifact was to go to.
    Artifact(String),
    Environment,
}

#[derive(Debug)]
pub enum Cause {
    Damaged(String),
    /// The store answers, and lacks a part.
    Missing(String),
    Expired(String),
    /// The store does not answer. The text names the fix.
    Away(String),
    /// The store or the agent is set up wrongly. The text names the fix.
    Setting(String),
}

impl From<Cause> for io::Error {
    fn from(cause: Cause) -> Self {
        Self::other(Unreadable { cause, subject: Subject::Upload })
    }
}

pub fn damaged(what: &str) -> io::Error {
    Cause::Damaged(format!("{what:.300}")).into()
}

pub fn folder_failure(error: io::Error) -> io::Error {
    let with_fix = |fix| format!("the store's folder gives {error}; {fix}");
    let cause = match error.kind() {
        ErrorKind::TimedOut
        | ErrorKind::NotConnected
        | ErrorKind::ConnectionAborted
        | ErrorKind::HostUnreachable
        | ErrorKind::StaleNetworkFileHandle => Cause::Away(with_fix("check that folder's mount on the agent")),
        ErrorKind::PermissionDenied => {
            Cause::Setting(with_fix("let the step's user pass through the folders that lead to the store"))
        }
        _ => Cause::Setting(with_fix("the agent must mount the store's folder at the same path as the controller")),
    };
    cause.into()
}

impl Unreadable {
    pub fn within(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    /// Makes a store's error speak of `subject`, and not of the upload. Any other error stays as it is.
    pub fn name(mut error: io::Error, subject: Subject) -> io::Error {
        if let Some(unreadable) = error.get_mut().and_then(|cause| cause.downcast_mut::<Self>()) {
            unreadable.subject = subject;
        }
        error
    }

    pub fn ending(&self) -> Ending {
        let why = self.to_string();
        match self.cause {
            Cause::Away(_) => Ending::StoreAway { why },
            Cause::Expired(_) => Ending::NoUpload { why, has_expired: true },
            _ => Ending::NoUpload { why, has_expired: false },
        }
    }
}

impl fmt::Display for Unreadable {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let subject = match &self.subject {
            Subject::Upload => "the upload".into(),
            Subject::Artifact(path) => format!("the artifact for {path:.100}"),
            Subject::Environment => "the Python environment".into(),
        };
        let renewal = match (&self.subject, &self.cause) {
            (Subject::Environment, _) => "change the step's packages to have another one built",
            (Subject::Artifact(_), _) => "make it again with `gpujob retry --from` the step that made it",
            (Subject::Upload, Cause::Damaged(_)) => {
                "change one of its files, and send it again with `gpujob run --upload`"
            }
            (Subject::Upload, _) => "send it again with `gpujob run --upload`",
        };
        match &self.cause {
            Cause::Damaged(what) => write!(formatter, "{subject} is damaged: {what}; {renewal}"),
            Cause::Missing(answer) => write!(formatter, "cannot read {subject}: {answer}; {renewal}"),
            Cause::Expired(answer) => write!(
                formatter,
                "cannot read {subject}: {answer}; its signed address has expired, or else the controller's credentials \
                 may not read the bucket"
            ),
            Cause::Away(why) | Cause::Setting(why) => write!(formatter, "cannot read {subject}: {why}"),
        }
    }
}

impl std::error::Error for Unreadable {}
