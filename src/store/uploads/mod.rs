//! Uploads. They arrive in parts, and get their name only when the whole has been checked against its digest.
//!
//! The parts are in the store too, so any replica of the server can take the next one, and a transfer survives a restart.

mod arriving;
mod in_bucket;
mod in_folder;

use std::collections::BTreeSet;
use std::time::Duration;

use object_store::ObjectStoreExt;

pub use self::arriving::{Arriving, Assembly, UploadKey};
use self::in_folder::PartFile;
use super::backend::Store;
use super::error::{StoreError, blocking, optional};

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
