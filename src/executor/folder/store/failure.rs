//! Why an upload or an artifact cannot be read, in words that name the fix.

use std::fmt;
use std::io::{self, ErrorKind};

use gpujob_contract::report::Ending;

/// The cause of an `io::Error` that is the store's fault, and not the working directory's.
#[derive(Debug)]
pub struct Unreadable {
    cause: Cause,
    /// Where the artifact was to go. `None` for an upload.
    artifact: Option<String>,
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
        Self::other(Unreadable { cause, artifact: None })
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

    /// Makes a store's error speak of the artifact that was to go to `path`. Any other error stays as it is.
    pub fn name_artifact(mut error: io::Error, path: &str) -> io::Error {
        if let Some(unreadable) = error.get_mut().and_then(|cause| cause.downcast_mut::<Self>()) {
            unreadable.artifact = Some(path.into());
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
        let subject = match &self.artifact {
            Some(path) => format!("the artifact for {path:.100}"),
            None => "the upload".into(),
        };
        let renewal = match (&self.artifact, &self.cause) {
            (Some(_), _) => "make it again with `gpujob retry --from` the step that made it",
            (None, Cause::Damaged(_)) => "change one of its files, and send it again with `gpujob run --upload`",
            (None, _) => "send it again with `gpujob run --upload`",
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
