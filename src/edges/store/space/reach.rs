//! Finds all the objects that some trees consist of, and checks that the store has those.

use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::PutPayload;
use object_store::path::Path;

use super::handle::Space;
use super::reading::{Found, Object, Place, bad_tree};
use crate::store::error::StoreError;
use crate::store::folder::Durability;
use crate::store::keys;
use crate::store::pins::Pin;
use crate::store::requests::REQUESTS_AT_ONCE;
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::tree::{Blob, Damage, Kind, Root, Shape};
use gpujob_core::model::time::Moment;

/// These two bound the memory that a forged tree of indexes can take. A real one lists 100,000 trees in 8 MB.
const MAX_BYTES_OF_INDEX_LISTING: u64 = 16 << 20;
const MAX_BLOBS: usize = 1_000_000;
const HOLD_RENEWAL_PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Reach {
    /// The roots and archives that were found.
    pub places: BTreeMap<ContentDigest, Place>,
    /// The blobs that those roots list, which may be missing.
    pub blobs: BTreeSet<Blob>,
    pub lacks_tree: bool,
}

impl Reach {
    pub fn digests(&self) -> BTreeSet<ContentDigest> {
        self.places.keys().copied().chain(self.blobs.iter().map(|blob| blob.digest)).collect()
    }
}

impl Space {
    /// Follows each tree of indexes to the trees that it lists.
    pub(super) async fn reach(&self, digests: BTreeSet<ContentDigest>) -> Result<Reach, StoreError> {
        let mut reach = Reach::default();
        let mut listed = self.add_trees(&mut reach, digests).await?;
        listed.retain(|digest| !reach.places.contains_key(digest));
        if !self.add_trees(&mut reach, listed).await?.is_empty() {
            return Err(bad_tree(Damage("an index lists further indexes".into())));
        }
        Ok(reach)
    }

    /// Returns the trees that these trees list.
    async fn add_trees(
        &self,
        reach: &mut Reach,
        digests: BTreeSet<ContentDigest>,
    ) -> Result<BTreeSet<ContentDigest>, StoreError> {
        let mut listed = BTreeSet::new();
        let mut of_indexes = Vec::new();
        let finds = stream::iter(digests).map(|digest| async move { (digest, self.find(digest).await) });
        let mut finds = finds.buffer_unordered(REQUESTS_AT_ONCE);
        while let Some((digest, found)) = finds.next().await {
            let Found::Whole { object, place } = found? else {
                reach.lacks_tree = true;
                continue;
            };
            reach.places.insert(digest, place);
            let Object::Tree(root) = object else { continue };
            reach.blobs.extend(root.blobs());
            if reach.blobs.len() > MAX_BLOBS {
                return Err(StoreError::BadTree(format!("the files take over {MAX_BLOBS} blobs; save fewer files")));
            }
            if root.shape == Shape::Indexes {
                of_indexes.push(digest);
            }
        }
        // Read these only now, since the requests above hold permits while nothing polls them.
        for digest in of_indexes {
            let Some(Object::Tree(root)) = self.object(digest).await? else {
                reach.lacks_tree = true;
                continue;
            };
            match self.trees_of_indexes(&root).await {
                Ok(trees) => listed.extend(trees),
                Err(StoreError::Missing(_)) => reach.lacks_tree = true,
                Err(error) => return Err(error),
            }
        }
        Ok(listed)
    }

    pub(super) async fn trees_of_indexes(&self, root: &Root) -> Result<Vec<ContentDigest>, StoreError> {
        if root.listing_bytes() > MAX_BYTES_OF_INDEX_LISTING {
            return Err(bad_tree(Damage("it lists too many indexes".into())));
        }
        let entries = self.entries(root).await?.into_iter();
        Ok(entries.filter_map(|entry| if let Kind::Tree(digest) = entry.kind { Some(digest) } else { None }).collect())
    }

    pub(super) async fn has(&self, key: &Path, size: u64) -> Result<bool, StoreError> {
        Ok(self.store.head(key).await?.is_some_and(|head| self.owns(&head) && head.size == size))
    }

    pub(super) async fn missing_blobs(&self, reach: &Reach) -> Result<Vec<Blob>, StoreError> {
        let checks = stream::iter(Vec::from_iter(reach.blobs.iter().copied())).map(|blob| async move {
            let is_stored = self.has(&keys::object(&self.namespace, blob.digest), blob.size.into()).await?;
            Ok(if is_stored { None } else { Some(blob) })
        });
        checks.buffered(REQUESTS_AT_ONCE).try_filter_map(|missing| ready(Ok(missing))).try_collect().await
    }

    async fn has_places(&self, reach: &Reach) -> Result<bool, StoreError> {
        let places = stream::iter(Vec::from_iter(reach.places.values().cloned()));
        let checks = places.map(|place| async move { self.has(&place.key, place.size).await });
        checks.buffer_unordered(REQUESTS_AT_ONCE).try_all(ready).await
    }

    /// Looks for the roots again, since a collector may have deleted one since `reach` was read.
    pub(super) async fn is_whole(&self, reach: &Reach) -> Result<bool, StoreError> {
        Ok(self.has_places(reach).await? && self.missing_blobs(reach).await?.is_empty())
    }

    /// Keeps an upload from being collected, as if a job had just named it, and then returns the blobs that it lacks.
    /// Gives `None` if the store has neither a root nor an archive of that digest.
    pub async fn hold_upload(&self, digest: ContentDigest) -> Result<Option<Vec<Blob>>, StoreError> {
        let reach = self.reach([digest].into()).await?;
        if reach.lacks_tree {
            return Ok(None);
        }
        let pin = Pin::new(&self.store, &self.namespace, &reach.digests()).await?;
        let mut missing = None;
        if self.has_places(&reach).await? {
            self.store.put(&keys::held(&self.namespace, digest), PutPayload::new(), Durability::Synced).await?;
            self.store.delete(&keys::unused(&keys::earlier_upload(&self.namespace, digest))).await?;
            missing = Some(self.missing_blobs(&reach).await?);
        }
        pin.check()?;
        pin.release().await;
        Ok(missing)
    }

    /// Keeps an upload held while its blobs arrive, however long that takes. Does nothing unless the upload is held.
    pub async fn renew_hold(&self, digest: ContentDigest, now: Moment) -> Result<(), StoreError> {
        let key = keys::held(&self.namespace, digest);
        let held = self.store.head(&key).await?;
        if held.is_some_and(|held| self.owns(&held) && now.since(held.written) >= HOLD_RENEWAL_PERIOD) {
            self.store.put(&key, PutPayload::new(), Durability::Synced).await?;
        }
        Ok(())
    }
}
