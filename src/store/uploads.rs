//! Uploads. They arrive in parts, and get their name only when the whole has been checked against its digest.
//!
//! The parts are objects themselves, so any replica of the server can take the next one, and a transfer survives a restart.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep};

use super::{Store, StoreError, optional};
use crate::model::upload::{PART_BYTES, UploadDigest};

/// S3 wants the pieces of an object to have at least 5 MiB.
const WRITE_BYTES: usize = 2 * PART_BYTES as usize;
const PART_POLL_PERIOD: Duration = Duration::from_millis(50);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct UploadKey {
    pub namespace: String,
    pub digest: UploadDigest,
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

    fn parts(&self) -> Path {
        Path::from_iter(["parts", &self.namespace, self.digest.hex()])
    }

    fn part(&self, number: u64) -> Path {
        self.parts().join(number.to_string())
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

    /// The size of each part that has arrived, by its number.
    pub async fn parts_of(&self, key: &UploadKey) -> Result<BTreeMap<u64, u64>, StoreError> {
        let mut sizes = BTreeMap::new();
        let mut parts = self.objects().await?.list(Some(&key.parts()));
        while let Some(part) = parts.try_next().await? {
            if let Some(number) = part.location.filename().and_then(|name| name.parse().ok()) {
                sizes.insert(number, part.size);
            }
        }
        Ok(sizes)
    }

    pub async fn put_part(&self, key: &UploadKey, number: u64, part: Vec<u8>) -> Result<(), StoreError> {
        self.objects().await?.put(&key.part(number), part.into()).await?;
        Ok(())
    }

    pub async fn delete_parts(&self, key: &UploadKey) -> Result<(), StoreError> {
        self.delete_under(&key.parts()).await
    }

    pub(super) async fn delete_under(&self, prefix: &Path) -> Result<(), StoreError> {
        let objects = self.objects().await?;
        let mut deletions = objects.delete_stream(objects.list(Some(prefix)).map_ok(|object| object.location).boxed());
        while let Some(deleted) = deletions.next().await {
            // The other replica may have been faster.
            optional(deleted)?;
        }
        Ok(())
    }

    /// Joins the parts. It waits up to `patience` for each, so that it can begin while they are still arriving.
    pub async fn assemble(&self, key: &UploadKey, part_count: u64, patience: Duration) -> Result<Assembly, StoreError> {
        let objects = self.objects().await?;
        let mut writer = BufWriter::with_capacity(objects.clone(), key.object(), WRITE_BYTES).with_max_concurrency(1);
        let copied = copy_parts(&*objects, key, part_count, patience, &mut writer).await;
        if matches!(copied, Ok(Assembly::Stored)) {
            writer.shutdown().await?;
        } else {
            // The first error is the one to report.
            writer.abort().await.ok();
        }
        copied
    }
}

/// The digest is of the very bytes that are written, so replacing a part meanwhile cannot get other bytes in.
async fn copy_parts(
    objects: &dyn ObjectStore,
    key: &UploadKey,
    part_count: u64,
    patience: Duration,
    writer: &mut BufWriter,
) -> Result<Assembly, StoreError> {
    let mut hasher = Sha256::new();
    for number in 0..part_count {
        let Some(part) = await_part(objects, &key.part(number), patience).await? else {
            return Ok(Assembly::PartMissing);
        };
        writer.put(part.clone()).await?;
        let hashing = tokio::task::spawn_blocking(move || hasher.chain_update(part));
        hasher = hashing.await.map_err(std::io::Error::from)?;
    }
    let digest = UploadDigest::from_hash(&hasher.finalize());
    Ok(if digest == key.digest { Assembly::Stored } else { Assembly::Mismatch(digest) })
}

async fn await_part(objects: &dyn ObjectStore, part: &Path, patience: Duration) -> Result<Option<Bytes>, StoreError> {
    let deadline = Instant::now() + patience;
    loop {
        if let Some(found) = optional(objects.get(part).await)? {
            return Ok(Some(found.bytes().await?));
        }
        if Instant::now() >= deadline {
            return Ok(None);
        }
        sleep(PART_POLL_PERIOD).await;
    }
}
