//! Uploads, which arrive in parts. An upload is stored under its key only once its digest has been checked.
//!
//! The parts are in the store too, so any replica of the server can take the next part, even after a restart.

mod arriving;
mod in_bucket;
mod in_folder;

use std::collections::BTreeSet;
use std::time::Duration;

use futures::TryStreamExt;
use object_store::ObjectStoreExt;

pub use self::arriving::{Arriving, Assembly, UploadKey};
use self::in_folder::PartFile;
use super::backend::{Store, written};
use super::error::{StoreError, blocking, optional};
use super::folder::Durability;
use super::keys;
use gpujob_core::model::time::Moment;

impl Store {
    /// Deletes the parts if an earlier namespace of the same name has sent any of them.
    pub async fn delete_inherited_parts(&self, upload: &Arriving, namespace_created: Moment) -> Result<(), StoreError> {
        let objects = self.objects().await?;
        let parts = match self.folder() {
            Some(_) => Vec::from_iter(optional(objects.head(&upload.parts()).await)?),
            None => objects.list(Some(&upload.parts())).try_collect().await?,
        };
        if parts.iter().any(|part| written(part) < namespace_created) {
            self.delete_parts(upload).await?;
        }
        Ok(())
    }

    /// Returns the numbers of the parts that have arrived.
    pub async fn parts_of(&self, upload: &Arriving) -> Result<BTreeSet<u64>, StoreError> {
        let objects = self.objects().await?;
        match self.part_file(upload) {
            Some(file) => blocking(move || file.arrived()).await,
            None => in_bucket::arrived(&*objects, upload).await,
        }
    }

    /// `part` must be `upload.part_size(number)` bytes long.
    pub async fn put_part(&self, upload: &Arriving, number: u64, part: Vec<u8>) -> Result<(), StoreError> {
        let objects = self.objects().await?;
        match self.part_file(upload) {
            Some(file) => blocking(move || file.put(number, &part)).await,
            None => in_bucket::put(&*objects, upload, number, part).await,
        }
    }

    /// Checks the parts and stores them as the upload. Waits up to `patience` for each part, so it can begin before all
    /// have arrived.
    pub async fn assemble(&self, upload: &Arriving, patience: Duration) -> Result<Assembly, StoreError> {
        let objects = self.objects().await?;
        let assembly = match self.part_file(upload) {
            Some(file) => blocking(move || file.assemble(patience)).await?,
            None => in_bucket::assemble(objects, upload, patience).await?,
        };
        if assembly == Assembly::Stored {
            self.put(&keys::held(&upload.key.namespace, upload.key.digest), "".into(), Durability::Synced).await?;
        }
        Ok(assembly)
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
