//! What every launch needs to know about this installation.

/// The same for all launches of a session.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub executor: ExecutorLocation,
    /// The certificates in `--store-ca-file`, in PEM.
    pub store_authorities: Option<String>,
}

/// Where agents get the executor.
#[derive(Clone, Debug, PartialEq)]
pub enum ExecutorLocation {
    /// The controller serves it. The URL names its digest, and ends with `/gpujob-executor`.
    Fetched { url: String },
    /// It is at this absolute path on every agent.
    Installed { path: String },
}

impl ExecutorLocation {
    /// The URL or the path.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Fetched { url } => url,
            Self::Installed { path } => path,
        }
    }

    /// The reverse of `as_str`.
    pub fn from_stored(text: String) -> Self {
        if text.starts_with('/') { Self::Installed { path: text } } else { Self::Fetched { url: text } }
    }
}
