//! The cache of steps' results and Python environments, and the keys with which steps have last run.

use object_store::PutPayload;
use object_store::path::Path;
use serde::{Deserialize, Serialize};

use super::handle::Space;
use crate::store::error::StoreError;
use crate::store::folder::Durability;
use gpujob_contract::digest::ContentDigest;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::python;
use gpujob_core::model::results::{CacheEntry, CacheKey, LastRun, Record};

pub const ENTRIES: &str = "entries";
/// A hit writes an empty object here, since an entry can be too large to write again.
pub const HITS: &str = "hits";
pub const LAST_RUNS: &str = "last-runs";
/// No job has this name.
const ANY_JOB: &str = "_any";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredEntry {
    pub job_uid: String,
    pub entry: CacheEntry,
}

impl Space {
    pub(super) fn cache_key(&self, kind: &str, key: ContentDigest) -> Path {
        Path::from_iter(["cache", &self.namespace, kind, &key.hex()])
    }

    fn last_run_key(&self, job_name: &str, step: &str) -> Path {
        Path::from_iter(["cache", &self.namespace, LAST_RUNS, step, job_name])
    }

    pub(super) async fn put_in_cache(
        &self,
        job: &JobRef,
        step: &str,
        key: &CacheKey,
        record: &Record,
    ) -> Result<(), StoreError> {
        let entry = CacheEntry { job: job.name.clone(), step: step.into(), record: record.clone() };
        let stored = StoredEntry { job_uid: job.uid.as_str().into(), entry };
        self.put_json(&self.cache_key(ENTRIES, key.digest), &stored).await?;
        if python::is_record_step(step) {
            return Ok(());
        }
        self.put_last_run(job, step, key).await
    }

    async fn put_last_run(&self, job: &JobRef, step: &str, key: &CacheKey) -> Result<(), StoreError> {
        let last_run = LastRun { job: job.name.clone(), key: key.clone() };
        let (of_job, of_any) = (self.last_run_key(&job.name, step), self.last_run_key(ANY_JOB, step));
        futures::try_join!(self.put_json(&of_job, &last_run), self.put_json(&of_any, &last_run))?;
        Ok(())
    }

    /// The entry's blobs may be gone. `put_record` finds that out.
    pub async fn cache_entry(&self, key: ContentDigest) -> Result<Option<CacheEntry>, StoreError> {
        let stored: Option<StoredEntry> = self.get_json(&self.cache_key(ENTRIES, key)).await?;
        Ok(stored.map(|stored| stored.entry))
    }

    /// Makes a hit count as the step's last run, and as a use of the entry.
    pub async fn note_hit(&self, job: &JobRef, step: &str, key: &CacheKey) -> Result<(), StoreError> {
        self.note_use(key.digest).await?;
        self.put_last_run(job, step, key).await
    }

    /// Keeps the entry for another period of retention.
    pub async fn note_use(&self, key: ContentDigest) -> Result<(), StoreError> {
        self.store.put(&self.cache_key(HITS, key), PutPayload::new(), Durability::Unsynced).await
    }

    /// The last run of the step in a job of this name, or else in any job.
    pub async fn last_run(&self, job_name: &str, step: &str) -> Result<Option<LastRun>, StoreError> {
        match self.get_json(&self.last_run_key(job_name, step)).await? {
            Some(last_run) => Ok(Some(last_run)),
            None => self.get_json(&self.last_run_key(ANY_JOB, step)).await,
        }
    }
}
