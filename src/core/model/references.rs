//! The Secrets, the ConfigMaps, the upload, the artifacts and the images that a step refers to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::hidden::Hidden;
use gpujob_contract::instructions::Given;

/// The most that one step's objects may contain together, including keys that the step does not use.
pub const MAX_REFERENCED_BYTES: usize = 16 << 20;
/// What a key takes in memory besides its name and value.
const KEY_OVERHEAD: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReferenceKind {
    Secret,
    ConfigMap,
    /// An upload is named by its digest, and its contents are a `Given`.
    Upload,
    /// The same, but always as an archive, for Mesos's fetcher.
    UploadArchive,
    /// The name is a `UsedArtifact`, and the contents are a `Given::Tree`.
    Artifact,
    /// A question for the image proxy. The name is an `image::Lookup`, and the contents are an `image::Resolution`.
    Image,
}

const GIVEN_KEY: &str = "given";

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
    /// A ticket grants access, so it is treated like a Secret's value.
    pub fn of_given(given: &Given) -> Self {
        let json = serde_json::to_vec(given).unwrap_or_default();
        Self { version: String::new(), data: Hidden([(GIVEN_KEY.into(), json)].into()) }
    }

    pub fn given(&self) -> Option<Given> {
        serde_json::from_slice(self.data.0.get(GIVEN_KEY)?).ok()
    }

    pub fn bytes(&self) -> usize {
        self.data.0.iter().map(|(key, value)| key.len() + value.len() + KEY_OVERHEAD).sum()
    }
}
