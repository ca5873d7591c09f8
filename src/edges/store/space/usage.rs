//! Shows what takes up a namespace's quota, and lets go of results. `Store::collect_released` then frees their blobs.

use std::collections::{BTreeMap, BTreeSet};

use futures::TryStreamExt;
use object_store::path::Path;

use super::cache::ENTRIES;
use super::handle::Space;
use super::records::RecordScope;
use crate::store::error::StoreError;
use gpujob_contract::digest::ContentDigest;
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::retention::{Stored, Times};

/// All sizes are in bytes. What several jobs, the cache or uploads share counts for each of those, but once in `bytes`.
#[derive(Debug)]
pub struct Usage {
    pub bytes: u64,
    pub quota: u64,
    /// The jobs that have records.
    pub jobs: Vec<JobUsage>,
    pub cache_entries: usize,
    pub cache_bytes: u64,
    pub uploads: BTreeMap<ContentDigest, Times>,
    pub upload_bytes: u64,
    /// What none of those names, such as the blobs of a save that is under way or was given up.
    pub other_bytes: u64,
}

#[derive(Debug, PartialEq)]
pub struct JobUsage {
    pub job: JobRef,
    /// Its artifacts, its changed files, its Python environments, and the uploads that its results were made with.
    pub bytes: u64,
}

impl Space {
    /// Reads every record and root of the namespace.
    pub async fn usage(&self) -> Result<Usage, StoreError> {
        let mut named_objects = BTreeMap::new();
        let mut jobs = Vec::new();
        for (job, digests) in self.named_by_records().await? {
            let objects = self.objects_of(digests).await?;
            jobs.push(JobUsage { job, bytes: total(&objects) });
            named_objects.extend(objects);
        }
        let cached = self.named_by_cache().await?;
        let cache_entries = cached.len();
        let of_cache = self.objects_of(cached.into_iter().flat_map(|cached| cached.digests).collect()).await?;
        let mut uploads = BTreeMap::new();
        for (stored, times) in self.store.inventory(&self.namespace).await? {
            if let Stored::Upload { digest, .. } = stored
                && times.held.is_some_and(|held| held >= self.created)
            {
                uploads.insert(digest, times);
            }
        }
        let of_uploads = self.objects_of(uploads.keys().copied().collect()).await?;
        let archive_bytes = self.bytes_of_archives().await?;
        let (cache_bytes, upload_bytes) = (total(&of_cache), total(&of_uploads).saturating_add(archive_bytes));
        named_objects.extend(of_cache.into_iter().chain(of_uploads));
        let bytes = self.used_bytes().await?;
        let other_bytes = bytes.saturating_sub(total(&named_objects)).saturating_sub(archive_bytes);
        Ok(Usage { bytes, quota: self.limit(), jobs, cache_entries, cache_bytes, uploads, upload_bytes, other_bytes })
    }

    /// The tar archives that were made from uploads, for Mesos's fetcher.
    async fn bytes_of_archives(&self) -> Result<u64, StoreError> {
        let mut bytes: u64 = 0;
        let mut listed = self.store.list(Path::from_iter(["archives", &self.namespace]));
        while let Some(archive) = listed.try_next().await? {
            if self.owns(&archive.head) {
                bytes = bytes.saturating_add(archive.head.size);
            }
        }
        Ok(bytes)
    }

    pub async fn used_bytes(&self) -> Result<u64, StoreError> {
        Ok(self.measure().await?.bytes)
    }

    pub async fn bytes_of(&self, trees: BTreeSet<ContentDigest>) -> Result<u64, StoreError> {
        Ok(total(&self.objects_of(trees).await?))
    }

    /// Deletes the jobs' records, and the cache entries that the jobs have made. Their logs stay. Returns the trees that
    /// all those have named.
    pub async fn delete_jobs(&self, uids: &BTreeSet<JobUid>) -> Result<BTreeSet<ContentDigest>, StoreError> {
        let mut released = BTreeSet::new();
        if uids.is_empty() {
            return Ok(released);
        }
        for cached in self.named_by_cache().await? {
            if uids.contains(cached.job_uid.as_str()) {
                self.store.delete(&self.cache_key(ENTRIES, cached.key)).await?;
                released.extend(cached.digests);
            }
        }
        for (JobRef { uid, name, .. }, digests) in self.named_by_records().await? {
            if uids.contains(&uid) {
                let scope = RecordScope { job_name: &name, job_uid: Some(&uid), run: None, step: None, index: None };
                self.store.delete_under(&scope.prefix(&self.namespace)).await?;
                released.extend(digests);
            }
        }
        Ok(released)
    }

    /// Returns the trees that the entries have named.
    pub async fn clear_cache(&self) -> Result<BTreeSet<ContentDigest>, StoreError> {
        let cached = self.named_by_cache().await?;
        self.store.delete_under(&Path::from_iter(["cache", &self.namespace])).await?;
        Ok(cached.into_iter().flat_map(|cached| cached.digests).collect())
    }
}

fn total(sizes: &BTreeMap<ContentDigest, u64>) -> u64 {
    sizes.values().copied().fold(0, u64::saturating_add)
}
