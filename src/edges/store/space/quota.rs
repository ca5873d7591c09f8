//! Holds a namespace to its quota, which counts blobs, roots, archives and the parts of uploads.
//!
//! Each process measures by listing, and adds its own writes until it lists again. So together the processes can exceed
//! the quota by what the others write meanwhile.

use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use object_store::path::Path;

use super::handle::Space;
use crate::store::error::StoreError;
use crate::store::meter::{Full, Meter, Total};
use crate::store::uploads::Arriving;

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
        self.charge(&upload.parts(), upload.size).await
    }

    /// Whether the quota, and the disk of a store in a folder, have room for that many more bytes. Reserves nothing.
    pub async fn has_room(&self, bytes: u64) -> Result<bool, StoreError> {
        Ok(self.read_meter(None, bytes).await?.is_ok() && self.store.finds_room_on_disk(bytes).await?)
    }

    /// As `has_room`, but fails with the amount and the fix.
    pub async fn check_room(&self, bytes: u64) -> Result<(), StoreError> {
        let needed = format!("the {} that this needs", rounded(bytes.max(1024)));
        self.read_meter(None, bytes).await?.map_err(|full| self.quota_full(&needed, full))?;
        if self.store.finds_room_on_disk(bytes).await? {
            return Ok(());
        }
        Err(StoreError::Unusable(format!("No space left on its disk for {needed}; have room made there")))
    }

    /// Can wait for a listing of the namespace, so the caller must hold nothing that other namespaces need.
    pub(super) async fn read_meter(&self, key: Option<&Path>, bytes: u64) -> Result<Result<(), Full>, StoreError> {
        self.meter().check(|total| total.has_room(key, bytes, self.limit()), &|| self.measuring()).await
    }

    /// Counts the bytes of `key`, or fails with the fix. Can wait as `read_meter` does.
    pub(super) async fn charge(&self, key: &Path, bytes: u64) -> Result<(), StoreError> {
        self.read_meter(Some(key), bytes).await?.map_err(|full| self.quota_full("this", full))?;
        self.charge_at_once(key, bytes)
    }

    /// As `charge`, but goes by what an earlier `read_meter` has found.
    pub(super) fn charge_at_once(&self, key: &Path, bytes: u64) -> Result<(), StoreError> {
        self.meter()
            .charge(key, bytes, self.limit(), &|| self.measuring())
            .map_err(|full| self.quota_full("this", full))
    }

    fn meter(&self) -> Meter {
        self.store.meters.of(&self.namespace, self.created)
    }

    fn measuring(&self) -> BoxFuture<'static, Result<Total, StoreError>> {
        let space = self.clone();
        async move { space.measure().await }.boxed()
    }

    pub(super) async fn measure(&self) -> Result<Total, StoreError> {
        let mut total = Total::default();
        let own_start = format!("{}.", self.namespace);
        let own = ["objects", "archives"].map(|folder| Path::from_iter([folder, &self.namespace]));
        for prefix in own.into_iter().chain(["uploads".into(), "parts".into()]) {
            let mut listed = self.store.list(prefix);
            while let Some(object) = listed.try_next().await? {
                if !self.owns(&object.head) {
                    continue;
                }
                let size = match object.key.as_ref().split('/').collect::<Vec<_>>()[..] {
                    ["objects" | "archives", ..] => object.head.size,
                    ["uploads", name] if name.starts_with(&own_start) => object.head.size,
                    ["parts", name, ..] if name.starts_with(&own_start) => {
                        let is_new = total.counted.insert(Path::from_iter(["parts", name]));
                        let declared = name.rsplit('.').next().and_then(|size| size.parse().ok());
                        if is_new { declared.unwrap_or(0) } else { 0 }
                    }
                    _ => 0,
                };
                total.bytes = total.bytes.saturating_add(size);
            }
        }
        Ok(total)
    }

    fn quota_full(&self, what: &str, Full { used }: Full) -> StoreError {
        let source = if self.quota.is_some() { "its GpuQuota" } else { "--store-quota" };
        StoreError::QuotaFull(format!(
            "the storage quota has no room for {what}: namespace {} stores {} of the {} that {source} allows; free \
             room with gpujob storage, or have GpuQuota.spec.storage raised",
            self.namespace,
            rounded(used),
            rounded(self.limit()),
        ))
    }
}
