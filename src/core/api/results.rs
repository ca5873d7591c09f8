//! The fields for results that are kept in the store, and for what jobs take from each other.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::limits::{LABEL, OBJECT_NAME, VALUE_NAME};
use super::quantity::Size;

/// An artifact of another step, which is put in this step's working directory.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Use {
    /// Another GpuJob of this namespace, which has the step. This step then waits until that step has succeeded.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub job: Option<String>,
    /// The step that has made the artifact. Without job, it must be an ancestor.
    #[schemars(length(min = 1, max = 63), pattern(LABEL))]
    pub step: String,
    /// The artifact's name in that step.
    #[schemars(length(max = 63), pattern(VALUE_NAME))]
    pub artifact: String,
    /// Where to put it, relative to the working directory. Defaults to the artifact's name. An array's artifact is a
    /// folder with a folder for each index that has succeeded.
    #[schemars(length(min = 1, max = 1024))]
    pub path: Option<String>,
    /// Between arrays of one size: each index gets only the artifact of the same index.
    pub per_index: Option<bool>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SaveChanges {
    /// The most that is saved, such as 5Gi. Past that, the largest files are left out and named.
    pub max_size: Size,
}

/// Another job that has to end first.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct After {
    /// A GpuJob of this namespace.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub job: String,
    /// How that job must end: Succeeded (the default), Failed, or either way (Always). If it ends otherwise, this job
    /// fails.
    pub when: Option<When>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum When {
    #[default]
    Succeeded,
    Failed,
    Always,
}

/// How far spec.after has come.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct AfterStatus {
    /// The run that this is about.
    pub run: u32,
    /// All its conditions have held, so this run no longer looks at the other jobs.
    pub has_held: bool,
    /// Until then, the jobs that have ended as required, each with whether it has succeeded. Such a job may be deleted.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub ended_jobs: BTreeMap<String, bool>,
}

/// What a step has put in the store, and taken from there.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct StepResults {
    /// The digest of each of its artifacts, once it has succeeded. An array's digest covers all indexes.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub artifacts: BTreeMap<String, String>,
    /// The digest of each artifact that it uses of another job, by its path. It stays, whatever becomes of that job.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub used_of_other_jobs: BTreeMap<String, String>,
    /// With saveChanges, which changed files were not saved, and why.
    pub left_out: Option<String>,
    /// With cache, the key of its work.
    pub cache_key: Option<String>,
    /// A short digest of each part of that key, which later tells what has changed.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub cache_key_parts: BTreeMap<String, String>,
    /// Whose result it has taken from the cache, or else why it ran.
    pub cache_note: Option<String>,
    /// With the reason Cached, the upload that the result was made with.
    pub cached_upload: Option<String>,
    /// It was named in retryFrom, so it runs whatever the cache has.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skips_cache: bool,
    /// Its indexes have run with different keys, so its result does not enter the cache.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_mixed_keys: bool,
}
