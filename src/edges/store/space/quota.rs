//! Holds a namespace to its quota, which counts blobs, roots, archives and the parts of uploads.
//!
//! Each process measures by listing, and adds its own writes until it lists again. So together the processes can exceed
//! the quota by what the others write meanwhile.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::TryStreamExt;
use object_store::path::Path;
use tokio::time::Instant;

use super::handle::Space;
use crate::store::error::StoreError;
use crate::store::meter::Reading;
use crate::store::uploads::Arriving;

const MIN_READING_LIFETIME: Duration = Duration::from_secs(20);
/// A reading lasts this many times as long as its listing took, so that a large namespace is not listed all the time.
const LIFETIME_PER_LISTING: u32 = 20;

/// Rounds to two or three digits, so that a message hardly changes from try to try.
fn rounded(bytes: u64) -> String {
    let mut amount = bytes as f64 / 1024.0;
    let mut unit = "Ki";
    for larger in ["Mi", "Gi", "Ti", "Pi"] {
        if amount.round() >= 1024.0 {
            amount /= 1024.0;
            unit = larger;
        }
    }
    let amount = if amount < 10.0 { (amount * 10.0).round() / 10.0 } else { amount.round() };
    format!("{amount}{unit}")
}

impl Space {
    /// In bytes.
    pub fn limit(&self) -> u64 {
        self.quota.unwrap_or(self.store.default_quota)
    }

    /// Counts an upload that comes in parts at its whole size, or fails with the fix if the quota has no room for that.
    /// Call this before every part. Only the first call counts.
    pub async fn admit_parts(&self, upload: &Arriving) -> Result<(), StoreError> {
        self.charge(upload.size, Some(upload.parts())).await
    }

    /// Fails as a write would if the quota, or the disk of a store in a folder, has no room for that many more bytes.
    /// Reserves nothing.
    pub async fn check_room(&self, bytes: u64) -> Result<(), StoreError> {
        let has_room = |reading: &Reading| reading.bytes.saturating_add(bytes) <= self.limit();
        let meter = self.store.meters.of(&self.namespace, self.created);
        let mut meter = meter.lock().await;
        if !meter.as_ref().is_some_and(|reading| Instant::now() < reading.expires && has_room(reading)) {
            let reading = meter.insert(self.measure().await?);
            if !has_room(reading) {
                return Err(self.quota_full(reading.bytes));
            }
        }
        drop(meter);
        self.store.check_disk(bytes).await
    }

    pub(super) async fn charge(&self, bytes: u64, parts: Option<Path>) -> Result<(), StoreError> {
        let asked = Instant::now();
        let meter = self.store.meters.of(&self.namespace, self.created);
        let mut meter = meter.lock().await;
        loop {
            if let Some(reading) = meter.as_mut().filter(|reading| asked < reading.expires) {
                if parts.as_ref().is_some_and(|parts| reading.arriving.contains(parts)) {
                    return Ok(());
                }
                if reading.bytes.saturating_add(bytes) <= self.limit() {
                    reading.bytes += bytes;
                    reading.arriving.extend(parts);
                    return Ok(());
                }
                // Only a new listing refuses, since somebody may just have freed room.
                if reading.began >= asked {
                    return Err(self.quota_full(reading.bytes));
                }
            }
            *meter = Some(self.measure().await?);
        }
    }

    pub(super) async fn measure(&self) -> Result<Reading, StoreError> {
        let began = Instant::now();
        let mut bytes: u64 = 0;
        let mut arriving = BTreeSet::new();
        let own_start = format!("{}.", self.namespace);
        for prefix in [Path::from_iter(["objects", &self.namespace]), "uploads".into(), "parts".into()] {
            let mut listed = self.store.list(prefix);
            while let Some(object) = listed.try_next().await? {
                if !self.owns(&object.head) {
                    continue;
                }
                let size = match object.key.as_ref().split('/').collect::<Vec<_>>()[..] {
                    ["objects", ..] => object.head.size,
                    ["uploads", name] if name.starts_with(&own_start) => object.head.size,
                    ["parts", name, ..] if name.starts_with(&own_start) => {
                        let is_new = arriving.insert(Path::from_iter(["parts", name]));
                        let declared = name.rsplit('.').next().and_then(|size| size.parse().ok());
                        if is_new { declared.unwrap_or(0) } else { 0 }
                    }
                    _ => 0,
                };
                bytes = bytes.saturating_add(size);
            }
        }
        let lifetime = (began.elapsed() * LIFETIME_PER_LISTING).max(MIN_READING_LIFETIME);
        Ok(Reading { bytes, arriving, began, expires: Instant::now() + lifetime })
    }

    fn quota_full(&self, used: u64) -> StoreError {
        let source = if self.quota.is_some() { "its GpuQuota" } else { "--store-quota" };
        StoreError::QuotaFull(format!(
            "the storage quota has no room for this: namespace {} stores {} of the {} that {source} allows; free room \
             with gpujob storage, or have GpuQuota.spec.storage raised",
            self.namespace,
            rounded(used),
            rounded(self.limit()),
        ))
    }
}
