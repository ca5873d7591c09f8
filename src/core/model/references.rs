//! The Secrets, the ConfigMaps and the upload that a step refers to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::hidden::Hidden;

/// The objects of one step may hold this much together, whether it uses all their keys or not.
pub const MAX_REFERENCED_BYTES: usize = 16 << 20;
/// What a key takes in memory besides its name and value.
const KEY_OVERHEAD: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReferenceKind {
    Secret,
    ConfigMap,
    /// It is named by its digest, and its contents have the one key `UPLOAD_URI`.
    Upload,
}

/// Where an agent can fetch an upload. That may be a signed URL, so it is kept like a Secret's value.
pub const UPLOAD_URI: &str = "uri";

pub type ReferenceName = (ReferenceKind, String);
pub type ReferenceNames = BTreeSet<ReferenceName>;
/// Those of the named objects that exist.
pub type References = BTreeMap<ReferenceName, Arc<Contents>>;

#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub version: String,
    pub data: Hidden<BTreeMap<String, Vec<u8>>>,
}

impl Contents {
    pub fn bytes(&self) -> usize {
        self.data.0.iter().map(|(key, value)| key.len() + value.len() + KEY_OVERHEAD).sum()
    }
}
