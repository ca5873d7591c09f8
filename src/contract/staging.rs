//! What the executor leaves in a sandbox for the controller to save, once the program has ended.
//!
//! A task has no credential for writing to the store, so the controller reads these files through the agent, after the
//! task has given up its GPUs. A step can forge all of them. A task can outlive its controller, so fields are only added.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::outputs::Output;
use crate::tree::Shape;

pub const FOLDER: &str = ".gpujob.task/staged";
/// A `Start`, in JSON. It is written just before the program starts, and only if the step saves its changes. So a
/// sandbox with this file and no manifest is that of a task whose executor was killed.
pub const START_FILE: &str = ".gpujob.task/start";
/// A `Manifest`, in JSON. It is written last.
pub const MANIFEST_FILE: &str = ".gpujob.task/staged/manifest";
pub const MAX_MANIFEST_BYTES: u64 = 1 << 20;
/// A file of at least this size is staged by itself. Smaller files are copied into a pack, so that none costs a request.
pub const LARGE_FILE_BYTES: u64 = 1 << 20;

/// The file with the listing of the manifest's `tree`th tree, followed by the contents of that tree's small files.
pub fn pack_file(tree: usize) -> String {
    format!("{FOLDER}/{tree}")
}

/// The file with the contents of that tree's `number`th large file. Both count from 0.
pub fn large_file(tree: usize, number: usize) -> String {
    format!("{FOLDER}/{tree}.{number}")
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    pub run: u32,
    pub upload: Option<String>,
    pub max_changed_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    /// The artifacts are staged only after a success, and the changes after any end.
    pub trees: Vec<StagedTree>,
    /// Why an artifact could not be staged.
    pub problem: Option<Problem>,
    /// The changed files that are not staged, as a clause that says which and why.
    pub left_out: Option<String>,
    /// Only for an array's index: each declared output that exists, and `$GPUJOB_VALUE`.
    pub outputs: BTreeMap<String, Output>,
    pub value: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StagedTree {
    /// `None` for the files that the program has made or changed.
    pub artifact: Option<String>,
    pub shape: Shape,
    /// How much of the pack is the listing.
    pub listing_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    /// Nothing is at the artifact's path.
    pub is_missing: bool,
    /// Follows "STEP exited with code 0, but", and names the path and the fix.
    pub why: String,
}
