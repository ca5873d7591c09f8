//! The records in which the store keeps what steps have made. Later releases read them, so fields are only added.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::digest::ContentDigest;
use super::ids::JobRef;

/// The outputs of all indexes of an array may take this much together. Each index has an equal share.
pub const MAX_OUTPUT_BYTES_OF_ARRAY: usize = 32 << 20;
/// The limits on the file that `array.valuesFrom` names.
pub const MAX_LINES: usize = 100_000;
pub const MAX_BYTES_OF_LINES: u64 = 16 << 20;

/// Where a record is, within its job.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RecordPlace {
    pub run: u32,
    pub step: String,
    /// `None` for a step that is no array, and for a record of a whole array.
    pub index: Option<u32>,
    /// A number from the job's count of launches. Of several rows for one step and index, the highest counts.
    pub launch: u64,
}

/// What one task has left, or else a whole array.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Record {
    /// By rising index. Only the record of a whole array has another number of rows than one.
    pub rows: Vec<Row>,
    /// The step's artifacts, as `uses` gets them. An index's own record has none here.
    pub artifacts: BTreeMap<String, ContentDigest>,
    /// Each artifact's path in the step's working directory.
    pub paths: BTreeMap<String, String>,
    /// The program has not succeeded, so the record has only its changes, and is no result of the step.
    pub has_failed: bool,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Row {
    /// `None` unless the step is an array.
    pub index: Option<u32>,
    pub launch: u64,
    /// `$GPUJOB_VALUE`
    pub value: Option<String>,
    pub outputs: BTreeMap<String, String>,
    pub artifacts: BTreeMap<String, ContentDigest>,
    /// The files that the program has made or changed, relative to its working directory.
    pub changes: Option<ContentDigest>,
    /// The upload that the program ran with.
    pub upload: Option<ContentDigest>,
}

impl Record {
    /// All that the record keeps in the store.
    pub fn digests(&self) -> impl Iterator<Item = ContentDigest> {
        let of_rows = self.rows.iter().flat_map(|row| row.artifacts.values().chain(&row.changes).chain(&row.upload));
        of_rows.chain(self.artifacts.values()).copied()
    }
}

/// Identifies a step's work by all that its result can depend on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CacheKey {
    pub digest: ContentDigest,
    /// A short digest of each part, by the part's name. These only serve to say what has changed.
    pub parts: BTreeMap<String, String>,
}

/// What the store has under a cache key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CacheEntry {
    /// The job and the step that did the work.
    pub job: String,
    pub step: String,
    pub record: Record,
}

/// The key with which a step of some name has last succeeded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastRun {
    pub job: String,
    pub key: CacheKey,
}

/// An artifact that a task is to be given. It is the name of a reference, in JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum UsedArtifact {
    Whole(ContentDigest),
    /// One index's part of the artifact of an array that has ended.
    IndexOfWhole {
        whole: ContentDigest,
        index: u32,
    },
    /// The artifact in the latest row for an index that has succeeded, while its array has no record as a whole.
    IndexOnRecord {
        job: JobRef,
        run: u32,
        step: String,
        index: u32,
        artifact: String,
    },
}

impl UsedArtifact {
    pub fn reference_name(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn from_reference_name(name: &str) -> Option<Self> {
        serde_json::from_str(name).ok()
    }
}
