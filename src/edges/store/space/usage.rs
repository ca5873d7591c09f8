//! Shows what takes up a namespace's quota, and lets go of results. `Store::collect` then frees their blobs.

use std::collections::BTreeSet;

use object_store::path::Path;

use super::cache::ENTRIES;
use super::handle::Space;
use super::records::RecordScope;
use crate::store::error::StoreError;
use gpujob_contract::digest::ContentDigest;
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::retention::Stored;

/// All sizes are in bytes. What several jobs, the cache or uploads share counts for each of those, but once in `bytes`.
#[derive(Debug, PartialEq)]
pub struct Usage {
    pub bytes: u64,
    pub quota: u64,
    /// The jobs that have records.
    pub jobs: Vec<JobUsage>,
    pub cache_entries: usize,
    pub cache_bytes: u64,
    pub uploads: usize,
    pub upload_bytes: u64,
}

#[derive(Debug, PartialEq)]
pub struct JobUsage {
    pub job: JobRef,
    /// Its artifacts, its changed files, and the uploads that those were made with.
    pub bytes: u64,
}

impl Space {
    /// Reads every record and root of the namespace.
    pub async fn usage(&self) -> Result<Usage, StoreError> {
        let mut jobs = Vec::new();
        for (job, digests) in self.named_by_records().await? {
            jobs.push(JobUsage { job, bytes: self.bytes_of(digests).await? });
        }
        let cached = self.named_by_cache().await?;
        let mut uploads = BTreeSet::new();
        for (stored, times) in self.store.inventory(&self.namespace).await? {
            if let Stored::Upload { digest, .. } = stored
                && times.held.is_some_and(|held| held >= self.created)
            {
                uploads.insert(digest);
            }
        }
        Ok(Usage {
            bytes: self.measure().await?.bytes,
            quota: self.limit(),
            jobs,
            cache_entries: cached.len(),
            cache_bytes: self.bytes_of(cached.into_iter().flat_map(|cached| cached.digests).collect()).await?,
            uploads: uploads.len(),
            upload_bytes: self.bytes_of(uploads).await?,
        })
    }

    async fn bytes_of(&self, digests: BTreeSet<ContentDigest>) -> Result<u64, StoreError> {
        Ok(self.objects_of(digests).await?.into_values().fold(0, u64::saturating_add))
    }

    /// Deletes the job's records, and the cache entries that the job has made. Its logs stay.
    pub async fn delete_job(&self, name: &str, uid: &JobUid) -> Result<(), StoreError> {
        // An empty part would drop out of the prefix, which would then cover other jobs.
        if name.is_empty() || uid.as_str().is_empty() {
            return Ok(());
        }
        for cached in self.named_by_cache().await? {
            if cached.job_uid == uid.as_str() {
                self.store.delete(&self.cache_key(ENTRIES, cached.key)).await?;
            }
        }
        let scope = RecordScope { job_name: name, job_uid: Some(uid), run: None, step: None, index: None };
        self.store.delete_under(&scope.prefix(&self.namespace)).await
    }

    pub async fn clear_cache(&self) -> Result<(), StoreError> {
        self.store.delete_under(&Path::from_iter(["cache", &self.namespace])).await
    }
}
