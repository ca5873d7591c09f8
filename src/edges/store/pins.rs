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

use futures::{StreamExt, TryStreamExt, stream};
use object_store::PutPayload;
use object_store::path::Path;
use tokio::time::{Instant, sleep, timeout_at};

use super::backend::Store;
use super::error::StoreError;
use super::folder::Durability;
use super::requests::{Listed, REQUESTS_AT_ONCE};
use gpujob_contract::digest::ContentDigest;

/// A marker of deletions that is older than this belongs to a collector that has died.
const DELETING_LEASE: Duration = Duration::from_secs(50);
/// A collector sends no deletion later than this after it began to write its marker.
const DELETING_LIMIT: Duration = Duration::from_secs(20);
/// A round of deletions usually ends after this time, since writers wait meanwhile.
const ROUND: Duration = Duration::from_secs(1);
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
        let listed = Instant::now();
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
                    // A marker that is newer than the pin was written before the listing ended.
                    let aged_at = if age.is_zero() { listed } else { pinned };
                    let lease_ends = aged_at + DELETING_LEASE.saturating_sub(age);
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

/// An object that a collector would delete, unless a writer pins `digest`.
pub struct Candidate {
    pub digest: ContentDigest,
    pub key: Path,
    pub size: u64,
}

/// A collector's side. Begin this before reading anything that names objects.
pub struct Watch {
    store: Store,
    namespace: String,
    name: String,
    marker: Temporary,
    began: Instant,
    read_keys: BTreeSet<Path>,
    /// All that writers have pinned since the watch began.
    pub pinned: BTreeSet<ContentDigest>,
}

impl Watch {
    pub async fn begin(store: &Store, namespace: &str) -> Result<Self, StoreError> {
        let began = Instant::now();
        let name = unique_name();
        let key = folder(namespace, "markers").join(format!("{name}.{WATCHING}"));
        let marker = Temporary::write(store, &key, PutPayload::new()).await?;
        if let Some(own) = store.head(&key).await? {
            let mut listed = store.list(Path::from_iter(["collection", namespace]));
            while let Some(other) = listed.try_next().await? {
                if own.written.since(other.head.written) > LEFTOVER_AGE {
                    store.delete(&other.key).await?;
                }
            }
        }
        let (store, namespace) = (store.clone(), namespace.to_owned());
        let mut watch =
            Self { store, namespace, name, marker, began, read_keys: BTreeSet::new(), pinned: BTreeSet::new() };
        watch.read_pins().await?;
        Ok(watch)
    }

    fn notes(&self) -> Path {
        folder(&self.namespace, "notes").join(self.name.as_str())
    }

    /// Reads the notes last, since a writer deletes its pin only after writing its note.
    async fn read_pins(&mut self) -> Result<(), StoreError> {
        for prefix in [folder(&self.namespace, "pins"), self.notes()] {
            let mut keys: Vec<Path> = self.store.list(prefix).map_ok(|object| object.key).try_collect().await?;
            keys.retain(|key| self.read_keys.insert(key.clone()));
            let store = &self.store;
            let mut pins =
                stream::iter(keys).map(|key| async move { store.get(&key).await }).buffer_unordered(REQUESTS_AT_ONCE);
            while let Some(pin) = pins.try_next().await? {
                let Some(pin) = pin else { continue };
                self.pinned.extend(pin.bytes.as_chunks().0.iter().copied().map(ContentDigest));
            }
        }
        Ok(())
    }

    /// Deletes the candidates that no writer has pinned, and returns those. After an error, the watch must not be used.
    pub async fn delete(&mut self, mut candidates: Vec<Candidate>) -> Result<Vec<Candidate>, StoreError> {
        let too_slow = || StoreError::Unusable("it is too slow to delete anything safely".into());
        let mut deleted = Vec::new();
        while !candidates.is_empty() {
            // Read most pins before the round, while no writer waits.
            self.read_pins().await?;
            if self.began.elapsed() > LEFTOVER_AGE / 2 {
                return Err(too_slow());
            }
            let deadline = Instant::now() + DELETING_LIMIT;
            // The marker stays if the round fails or is dropped, since deletions may still be on their way.
            let marker = folder(&self.namespace, "markers").join(format!("{}.{DELETING}", unique_name()));
            self.store.put(&marker, PutPayload::new(), Durability::Unsynced).await?;
            self.read_pins().await?;
            let round_ends = Instant::now() + ROUND;
            while !candidates.is_empty() && Instant::now() < round_ends {
                let mut batch = candidates.split_off(candidates.len().saturating_sub(REQUESTS_AT_ONCE));
                batch.retain(|candidate| !self.pinned.contains(&candidate.digest));
                if Instant::now() >= deadline {
                    return Err(too_slow());
                }
                let deletions =
                    futures::future::try_join_all(batch.iter().map(|candidate| self.store.delete(&candidate.key)));
                timeout_at(deadline, deletions).await.map_err(|_| too_slow())??;
                deleted.append(&mut batch);
            }
            self.store.delete(&marker).await?;
        }
        Ok(deleted)
    }

    pub async fn end(self) -> Result<(), StoreError> {
        let notes = self.notes();
        self.marker.delete().await;
        self.store.delete_under(&notes).await
    }
}
