//! The Secrets, the ConfigMaps, the upload and the images that a step refers to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::hidden::Hidden;

/// The most that one step's objects may contain together, including keys that the step does not use.
pub const MAX_REFERENCED_BYTES: usize = 16 << 20;
/// What a key takes in memory besides its name and value.
const KEY_OVERHEAD: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReferenceKind {
    Secret,
    ConfigMap,
    /// An upload is named by its digest, and its contents have the one key `UPLOAD_URI`.
    Upload,
    /// A question for the image proxy. The name is an `image::Lookup`, and the contents are an `image::Resolution`.
    Image,
}

/// The key for an upload's address. The address may be a signed URL, so it is treated like a Secret's value.
pub const UPLOAD_URI: &str = "uri";

pub type ReferenceName = (ReferenceKind, String);
pub type ReferenceNames = BTreeSet<ReferenceName>;
/// The contents of the requested objects. An object that does not exist has no entry.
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
