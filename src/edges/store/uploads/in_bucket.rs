//! Uploads to a bucket. Each part is an object, and the parts are then copied into one object.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep};

use super::arriving::{Arriving, Assembly, PART_POLL_PERIOD};
use crate::store::error::{StoreError, blocking, optional};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::upload::PART_BYTES;

/// Above 5 MiB, S3's minimum size for one part of a multipart upload.
const WRITE_BYTES: usize = 2 * PART_BYTES as usize;

fn part_key(upload: &Arriving, number: u64) -> Path {
    upload.parts().join(number.to_string())
}

pub async fn arrived(objects: &dyn ObjectStore, upload: &Arriving) -> Result<BTreeSet<u64>, StoreError> {
    let parts: Vec<_> = objects.list(Some(&upload.parts())).try_collect().await?;
    Ok(parts.iter().filter_map(|part| part.location.filename()?.parse().ok()).collect())
}

pub async fn put(objects: &dyn ObjectStore, upload: &Arriving, number: u64, part: Vec<u8>) -> Result<(), StoreError> {
    objects.put(&part_key(upload, number), part.into()).await?;
    Ok(())
}

pub async fn assemble(
    objects: Arc<dyn ObjectStore>,
    upload: &Arriving,
    patience: Duration,
) -> Result<Assembly, StoreError> {
    let mut writer =
        BufWriter::with_capacity(objects.clone(), upload.key.object(), WRITE_BYTES).with_max_concurrency(1);
    let copied = copy_parts(&*objects, upload, patience, &mut writer).await;
    if matches!(copied, Ok(Assembly::Stored)) {
        writer.shutdown().await?;
    } else {
        // Ignore a failed abort, and report the original error.
        writer.abort().await.ok();
    }
    copied
}

/// Hashes the same bytes that it writes, so that replacing a part meanwhile cannot get unchecked bytes into the upload.
async fn copy_parts(
    objects: &dyn ObjectStore,
    upload: &Arriving,
    patience: Duration,
    writer: &mut BufWriter,
) -> Result<Assembly, StoreError> {
    let mut hasher = Sha256::new();
    for number in 0..upload.part_count() {
        let Some(part) = await_part(objects, &part_key(upload, number), patience).await? else {
            return Ok(Assembly::PartMissing);
        };
        writer.put(part.clone()).await?;
        hasher = blocking(move || Ok(hasher.chain_update(part))).await?;
    }
    let digest = ContentDigest::from(hasher);
    Ok(if digest == upload.key.digest { Assembly::Stored } else { Assembly::Mismatch(digest) })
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
