//! What a job asks of the store. Every request can be repeated, and none deletes anything.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::digest::ContentDigest;
use super::ids::JobRef;
use super::python::{Declaration, Environments};
use super::results::{CacheKey, LastRun, RecordPlace};
use super::task::SandboxAddress;
use crate::api::{Indexes, Reason};

#[derive(Clone, Debug, PartialEq)]
pub struct StoreRequest {
    pub job: JobRef,
    /// Tells the job which request an answer is for.
    pub number: u64,
    pub action: StoreAction,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StoreAction {
    /// Stores what a task has left, and then its record. `Saved` answers.
    Save(Save),
    /// Makes the record of a whole array from the latest rows of its indexes. `Saved` answers.
    Gather(Gather),
    /// Looks for a result in the cache. `Hit` or `Miss` answers. Before a hit is answered, all its blobs have been
    /// found, and its record has been stored at `place`, with that place's launch in every row.
    LookUp { place: RecordPlace, key: CacheKey },
    /// Reads the lines of an artifact that is one file. `Lines` answers.
    ReadLines(ContentDigest),
    /// Works out the key of a step's Python environment, and looks for that key in the cache. `Environments` answers.
    /// Before any are answered, all their blobs have been found, and a record at `place` names them.
    FindEnvironment(FindEnvironment),
    /// Stores the environment that a task has built. It then enters the cache, and a record at `place`, together with
    /// the `known` ones. `Environments` answers with all of those.
    SaveEnvironment(SaveEnvironment),
}

#[derive(Clone, Debug, PartialEq)]
pub struct FindEnvironment {
    pub place: RecordPlace,
    pub declaration: Declaration,
    /// A digest of what else the key has, such as the image and the index.
    pub basis: ContentDigest,
    pub upload: Option<ContentDigest>,
    /// The step's `files`, which replace the upload's.
    pub files: BTreeMap<String, Vec<u8>>,
    /// The step's variables. One from a Secret has the names of that Secret and its key in place of its value.
    pub variables: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SaveEnvironment {
    pub place: RecordPlace,
    pub sandbox: SandboxAddress,
    pub key: ContentDigest,
    /// What the step has for other platforms.
    pub known: Option<Environments>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Save {
    pub place: RecordPlace,
    /// `None` if the task has staged nothing.
    pub sandbox: Option<SandboxAddress>,
    /// Each declared artifact's path, by its name.
    pub paths: BTreeMap<String, String>,
    pub outputs: SavedOutputs,
    pub upload: Option<ContentDigest>,
    /// The record also enters the cache under this key.
    pub cache_key: Option<CacheKey>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SavedOutputs {
    InStatus(BTreeMap<String, String>),
    /// An index's outputs are in its staged manifest, and have to be checked.
    Staged {
        names: Vec<String>,
        max_bytes: usize,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gather {
    pub run: u32,
    pub step: String,
    /// The indexes that have succeeded. The record's launch is the highest of their rows', or else 0.
    pub indexes: Indexes,
    /// A row of a higher launch does not count. The step may have been edited and run again before this request is
    /// served, and those results must not enter the cache under `cache_key`.
    pub last_launch: u64,
    pub paths: BTreeMap<String, String>,
    pub cache_key: Option<CacheKey>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StoreAnswer {
    Saved {
        /// `Record::artifacts`
        artifacts: BTreeMap<String, ContentDigest>,
        /// As in the staged manifest, but bounded.
        left_out: Option<String>,
    },
    Hit {
        /// The job and the step that did the work.
        job: String,
        step: String,
        artifacts: BTreeMap<String, ContentDigest>,
        /// An array has none here.
        outputs: BTreeMap<String, String>,
    },
    Miss {
        /// The last run of this job's step, or else of any step of that name in the namespace.
        last_run: Option<LastRun>,
    },
    Lines(Arc<[String]>),
    Environments {
        key: ContentDigest,
        found: Option<Environments>,
    },
}

/// Each text is a clause that can be shown, and is the same at every try.
#[derive(Clone, Debug, PartialEq)]
pub enum StoreFailure {
    /// The store is away or full, or the namespace's quota is. The text names the fix.
    Store(String),
    /// The task's agent does not answer.
    Agent(String),
    /// The agent has answered that it lacks the staged files, or the store that it lacks a record or a blob.
    Gone(String),
    /// No other try can succeed. For `Save` and `SaveEnvironment`, `detail` follows "STEP exited with code 0, but". For
    /// `FindEnvironment` it follows "STEP cannot run: ".
    Refused { reason: Reason, detail: String },
}

impl StoreFailure {
    pub fn cause(&self) -> &str {
        match self {
            Self::Store(why) | Self::Agent(why) | Self::Gone(why) => why,
            Self::Refused { detail, .. } => detail,
        }
    }
}
