//! Uploads. They arrive in parts, and get their name only when the whole has been checked against its digest.
//!
//! The parts are in the store too, so any replica of the server can take the next one, and a transfer survives a restart.

mod in_bucket;
mod in_folder;

use std::collections::BTreeSet;
use std::time::Duration;

use object_store::ObjectStoreExt;
use object_store::path::Path;

use self::in_folder::PartFile;
use super::{Store, StoreError, optional};
use crate::model::upload::{PART_BYTES, UploadDigest};

const PART_POLL_PERIOD: Duration = Duration::from_millis(20);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct UploadKey {
    pub namespace: String,
    pub digest: UploadDigest,
}

/// An upload that is on its way.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arriving {
    pub key: UploadKey,
    pub size: u64,
}

#[derive(Clone, PartialEq)]
pub enum Assembly {
    Stored,
    PartMissing,
    /// The parts have this other digest.
    Mismatch(UploadDigest),
}

impl UploadKey {
    /// All uploads are in one folder, so that one mode keeps tasks from listing any.
    pub(super) fn object(&self) -> Path {
        Path::from_iter(["uploads", &format!("{}.{}.tar", self.namespace, self.digest.hex())])
    }
}

impl Arriving {
    pub fn part_count(&self) -> u64 {
        self.size.div_ceil(PART_BYTES)
    }

    /// It is 0 for a number past the last part.
    pub fn part_size(&self, number: u64) -> u64 {
        self.size.saturating_sub(number.saturating_mul(PART_BYTES)).min(PART_BYTES)
    }

    fn parts(&self) -> Path {
        Path::from_iter(["parts", &format!("{}.{}.{}", self.key.namespace, self.key.digest.hex(), self.size)])
    }
}

impl Store {
    pub async fn has_upload(&self, key: &UploadKey) -> Result<bool, StoreError> {
        Ok(optional(self.objects().await?.head(&key.object()).await)?.is_some())
    }

    /// Where an agent can fetch the upload. That may be a signed URL, which must not be shown or logged.
    pub async fn upload_uri(&self, key: &UploadKey) -> Result<Option<String>, StoreError> {
        if !self.has_upload(key).await? {
            return Ok(None);
        }
        self.uri_for_agents(&key.object()).await.map(Some)
    }

    /// The numbers of the parts that have arrived.
    pub async fn parts_of(&self, upload: &Arriving) -> Result<BTreeSet<u64>, StoreError> {
        let objects = self.objects().await?;
        match self.part_file(upload) {
            Some(file) => blocking(move || file.arrived()).await,
            None => in_bucket::arrived(&*objects, upload).await,
        }
    }

    /// The part must have its `part_size`.
    pub async fn put_part(&self, upload: &Arriving, number: u64, part: Vec<u8>) -> Result<(), StoreError> {
        let objects = self.objects().await?;
        match self.part_file(upload) {
            Some(file) => blocking(move || file.put(number, &part)).await,
            None => in_bucket::put(&*objects, upload, number, part).await,
        }
    }

    /// Checks the parts, and stores them as the upload. It waits up to `patience` for each, so that it can begin while they
    /// are still arriving.
    pub async fn assemble(&self, upload: &Arriving, patience: Duration) -> Result<Assembly, StoreError> {
        let objects = self.objects().await?;
        match self.part_file(upload) {
            Some(file) => blocking(move || file.assemble(patience)).await,
            None => in_bucket::assemble(objects, upload, patience).await,
        }
    }

    pub async fn delete_parts(&self, upload: &Arriving) -> Result<(), StoreError> {
        match self.part_file(upload) {
            Some(file) => blocking(move || file.delete()).await,
            None => self.delete_under(&upload.parts()).await,
        }
    }

    fn part_file(&self, upload: &Arriving) -> Option<PartFile> {
        Some(PartFile::new(self.folder()?, upload))
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> Result<T, StoreError> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(std::io::Error::from)??)
}
