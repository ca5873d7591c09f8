//! A site's settings for Python, and what the store has of an environment.

use std::collections::BTreeMap;

use serde::Serialize;

use super::digest::ContentDigest;
use gpujob_contract::python::Platform;

/// A Secret of the job's namespace with this name has the `username` and `password` for `Site::index`.
pub const INDEX_SECRET: &str = "gpujob-python-index";

#[derive(Clone, Debug, PartialEq)]
pub struct Site {
    /// The URL of the package index that takes the place of uv's default. It has no login.
    pub index: Option<String>,
    /// A folder that every agent has and every user may write to, in which agents keep environments.
    pub cache_folder: String,
    /// How much an agent keeps there for each Unix user.
    pub cache_bytes: u64,
}

/// These are the defaults of the controller's flags.
impl Default for Site {
    fn default() -> Self {
        Self { index: None, cache_folder: "/var/tmp".into(), cache_bytes: 20 << 30 }
    }
}

/// Where the packages are listed. A path is normalised, and is `.` for the working directory.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Declaration {
    Project(String),
    Requirements(String),
    Script(String),
    Packages(Vec<String>),
}

/// The same packages, built for one platform or more.
#[derive(Clone, Debug, PartialEq)]
pub struct Environments {
    /// The `VERSIONS` of the first build.
    pub versions: ContentDigest,
    pub by_platform: BTreeMap<Platform, ContentDigest>,
}

/// The step under which a job's records name the environments of `step`, which keeps those in the store. No step of a
/// spec has such a name, and these records are no results.
pub fn record_step(step: &str) -> String {
    format!("{step}{RECORD_SUFFIX}")
}

pub fn is_record_step(step: &str) -> bool {
    step.ends_with(RECORD_SUFFIX)
}

const RECORD_SUFFIX: &str = ".python";
