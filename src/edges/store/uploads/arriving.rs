//! The keys of an upload and its parts in the store.

use std::time::Duration;

use object_store::path::Path;

use crate::store::keys;
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::upload::PART_BYTES;

pub const PART_POLL_PERIOD: Duration = Duration::from_millis(20);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UploadKey {
    pub namespace: String,
    pub digest: ContentDigest,
}

/// An upload whose parts are still arriving.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Arriving {
    pub key: UploadKey,
    pub size: u64,
}

#[derive(Clone, PartialEq)]
pub enum Assembly {
    Stored,
    PartMissing,
    /// The parts' actual digest, which is not the declared one.
    Mismatch(ContentDigest),
}

impl UploadKey {
    pub(super) fn object(&self) -> Path {
        keys::object(&self.namespace, self.digest)
    }
}

impl Arriving {
    pub fn part_count(&self) -> u64 {
        self.size.div_ceil(PART_BYTES)
    }

    /// Returns 0 for a number past the last part.
    pub fn part_size(&self, number: u64) -> u64 {
        self.size.saturating_sub(number.saturating_mul(PART_BYTES)).min(PART_BYTES)
    }

    pub(crate) fn parts(&self) -> Path {
        Path::from_iter(["parts", &format!("{}.{}.{}", self.key.namespace, self.key.digest.hex(), self.size)])
    }
}
