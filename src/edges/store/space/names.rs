//! Reads what a namespace's records and cache entries name, and which objects that leads to.

use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;

use super::cache::{ENTRIES, StoredEntry};
use super::handle::Space;
use super::reading::{Found, Object};
use super::records::ListedRecord;
use crate::store::error::StoreError;
use crate::store::keys;
use crate::store::requests::REQUESTS_AT_ONCE;
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::tree::Shape;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::results::Record;

/// Fewer than for other requests, since a whole array's record can have tens of megabytes.
const RECORDS_AT_ONCE: usize = 8;

/// What a cache entry names.
pub struct Cached {
    pub key: ContentDigest,
    pub job_uid: String,
    pub digests: BTreeSet<ContentDigest>,
}

impl Space {
    /// The digests in the records of each job that has any.
    pub(super) async fn named_by_records(&self) -> Result<BTreeMap<JobRef, BTreeSet<ContentDigest>>, StoreError> {
        let listed = self.store.list(Path::from_iter(["records", &self.namespace]));
        let listed: Vec<_> = listed.try_filter_map(|object| ready(Ok(ListedRecord::of(&object)))).try_collect().await?;
        let reads = stream::iter(listed).map(|ListedRecord { job, place, .. }| async move {
            let record: Option<Record> = self.get_json(&self.record_key(&job, &place)).await?;
            Ok::<_, StoreError>(record.map(|record| (job, BTreeSet::from_iter(record.digests()))))
        });
        let mut reads = reads.buffer_unordered(RECORDS_AT_ONCE);
        let mut named = BTreeMap::<_, BTreeSet<_>>::new();
        while let Some(read) = reads.try_next().await? {
            if let Some((job, digests)) = read {
                named.entry(job).or_default().extend(digests);
            }
        }
        Ok(named)
    }

    pub(super) async fn named_by_cache(&self) -> Result<Vec<Cached>, StoreError> {
        let keys: Vec<_> =
            self.digests_under(Path::from_iter(["cache", &self.namespace, ENTRIES])).try_collect().await?;
        let reads = stream::iter(keys).map(|key| async move {
            let stored: Option<StoredEntry> = self.get_json(&self.cache_key(ENTRIES, key)).await?;
            Ok(stored.map(|stored| Cached {
                key,
                digests: stored.entry.record.digests().collect(),
                job_uid: stored.job_uid,
            }))
        });
        reads.buffer_unordered(RECORDS_AT_ONCE).try_filter_map(|cached| ready(Ok(cached))).try_collect().await
    }

    fn digests_under(&self, prefix: Path) -> BoxStream<'static, Result<ContentDigest, StoreError>> {
        self.store.list(prefix).try_filter_map(|object| ready(Ok(keys::digest_in(&object.key)))).boxed()
    }

    /// The size of each object that these digests lead to. A tree that is missing or malformed leads no further, since
    /// nobody can read it either. A damaged object is an error, since it could be restored.
    pub(super) async fn objects_of(
        &self,
        digests: BTreeSet<ContentDigest>,
    ) -> Result<BTreeMap<ContentDigest, u64>, StoreError> {
        let mut objects = BTreeMap::new();
        let mut visited = BTreeSet::new();
        let mut unvisited = Vec::from_iter(digests);
        while !unvisited.is_empty() {
            unvisited.retain(|digest| visited.insert(*digest));
            let visits = stream::iter(std::mem::take(&mut unvisited)).map(|digest| self.visit(digest));
            let mut visits = visits.buffer_unordered(REQUESTS_AT_ONCE);
            while let Some(visit) = visits.try_next().await? {
                objects.extend(visit.objects);
                unvisited.extend(visit.trees);
            }
        }
        Ok(objects)
    }

    async fn visit(&self, digest: ContentDigest) -> Result<Visit, StoreError> {
        let mut visit = Visit { objects: BTreeMap::from([(digest, 0)]), trees: Vec::new() };
        let (object, place) = match self.find(digest).await {
            Ok(Found::Whole { object, place }) => (object, place),
            Ok(Found::Nothing) | Err(StoreError::BadTree(_)) => return Ok(visit),
            Ok(Found::Damaged) => return Err(StoreError::damaged(&keys::object(&self.namespace, digest))),
            Err(error) => return Err(error),
        };
        visit.objects.insert(digest, place.size);
        let Object::Tree(root) = object else { return Ok(visit) };
        visit.objects.extend(root.blobs().map(|blob| (blob.digest, blob.size.into())));
        if root.shape == Shape::Indexes {
            match self.trees_of_indexes(&root).await {
                Ok(trees) => visit.trees = trees,
                Err(StoreError::Missing(_) | StoreError::BadTree(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(visit)
    }
}

struct Visit {
    objects: BTreeMap<ContentDigest, u64>,
    trees: Vec<ContentDigest>,
}
