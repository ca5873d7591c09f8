//! Keeps collectors from deleting objects that a writer is about to name. Any number of each can run, and any can die.
//!
//! A **writer** writes a pin that lists its objects, and then lists the collectors' markers. It copies the pin as a note
//! for each collector that is watching, and waits for each that is deleting. Only then does it check that the objects
//! exist, and name them. At last it deletes the pin.
//!
//! A **collector** marks that it is watching, reads the pins, and then reads all that names objects. For each round of
//! deletions it marks that it is deleting, and reads the pins and then its notes.
//!
//! Each side writes before it reads, so either the writer sees the deletions' marker and waits, or the collector sees
//! the pin, the note, or what the writer has named. The only assumption about time is that a deletion takes effect
//! within `DELETING_LEASE - DELETING_LIMIT` of being sent. No two machines' clocks are compared.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::TryStreamExt;
use object_store::PutPayload;
use object_store::path::Path;
use tokio::time::{Instant, sleep};

use super::backend::Store;
use super::error::StoreError;
use super::folder::Durability;
use super::requests::Listed;
use gpujob_contract::digest::ContentDigest;

/// A marker of deletions that is older than this belongs to a collector that has died.
pub const DELETING_LEASE: Duration = Duration::from_secs(50);
/// Older pins, notes and markers were left by processes that have died.
pub const LEFTOVER_AGE: Duration = Duration::from_secs(24 * 3600);
const POLL_PERIOD: Duration = Duration::from_millis(100);
const WATCHING: &str = "watching";
const DELETING: &str = "deleting";

fn folder(namespace: &str, kind: &str) -> Path {
    Path::from_iter(["collection", namespace, kind])
}

fn unique_name() -> String {
    format!("{:032x}", fastrand::u128(..))
}

/// An object that is deleted when this is dropped.
struct Temporary {
    store: Store,
    key: Option<Path>,
}

impl Temporary {
    async fn write(store: &Store, key: &Path, content: PutPayload) -> Result<Self, StoreError> {
        let temporary = Self { store: store.clone(), key: Some(key.clone()) };
        store.put(key, content, Durability::Unsynced).await?;
        Ok(temporary)
    }

    async fn delete(mut self) {
        if let Some(key) = self.key.take() {
            // Ignore a failure, since a collector deletes leftovers.
            self.store.delete(&key).await.ok();
        }
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if let (Some(key), Ok(runtime)) = (self.key.take(), tokio::runtime::Handle::try_current()) {
            let store = self.store.clone();
            runtime.spawn(async move { store.delete(&key).await });
        }
    }
}

/// No collector deletes the pinned objects while this lasts, nor afterwards if the objects were named meanwhile.
pub struct Pin {
    object: Temporary,
    began: Instant,
}

impl Pin {
    pub async fn new(store: &Store, namespace: &str, digests: &BTreeSet<ContentDigest>) -> Result<Self, StoreError> {
        let began = Instant::now();
        let name = unique_name();
        let key = folder(namespace, "pins").join(name.as_str());
        let content = PutPayload::from(Vec::from_iter(digests.iter().flat_map(|digest| digest.0)));
        let object = Temporary::write(store, &key, content.clone()).await?;
        let pinned = Instant::now();
        let markers: Vec<Listed> = store.list(folder(namespace, "markers")).try_collect().await?;
        for marker in markers {
            match marker.key.filename().and_then(|name| name.split_once('.')) {
                Some((collector, WATCHING)) => {
                    let note = folder(namespace, "notes").join(collector).join(name.as_str());
                    store.put(&note, content.clone(), Durability::Unsynced).await?;
                }
                Some((_, DELETING)) => {
                    // The pin's own time tells the marker's age by the store's clock.
                    let pin = store.head(&key).await?;
                    let age = pin.map_or(Duration::ZERO, |pin| pin.written.since(marker.head.written));
                    let lease_ends =
                        if age.is_zero() { Instant::now() } else { pinned } + DELETING_LEASE.saturating_sub(age);
                    while Instant::now() < lease_ends && store.head(&marker.key).await?.is_some() {
                        sleep(POLL_PERIOD).await;
                    }
                }
                Some(_) | None => {}
            }
        }
        Ok(Self { object, began })
    }

    /// Fails if the pin is so old that a collector may have taken it for a leftover.
    pub fn check(&self) -> Result<(), StoreError> {
        if self.began.elapsed() > LEFTOVER_AGE / 2 {
            return Err(StoreError::Unusable("it is too slow to check a tree's blobs".into()));
        }
        Ok(())
    }

    pub async fn release(self) {
        self.object.delete().await;
    }
}
