//! One namespace's part of the store: its blobs and trees, and the records that name them.

use bytes::Bytes;
use futures::Stream;
use futures::stream::BoxStream;

use super::backend::Store;
use super::error::StoreError;
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::instructions::Given;
use gpujob_contract::tree::{Blob, Entry, Root, Shape};
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::results::{CacheEntry, CacheKey, LastRun, Record, RecordPlace};
use gpujob_core::model::time::Moment;

/// Cheap to clone. Nothing that was stored before `created` counts, since that is an earlier namespace's.
#[derive(Clone)]
pub struct Space {
    pub store: Store,
    pub namespace: String,
    pub created: Moment,
    /// The lowest `GpuQuota.spec.storage` of the namespace, in bytes. Without one, the store's default holds.
    pub quota: Option<u64>,
}

/// What a digest names.
pub enum Object {
    Tree(Root),
    /// An upload that is one tar archive.
    Archive {
        size: u64,
    },
}

/// A record as a listing shows it.
pub struct ListedRecord {
    pub job: JobRef,
    pub place: RecordPlace,
    pub written: Moment,
}

/// Which records to list. An optional field counts only if all the fields before it are set.
pub struct RecordScope<'a> {
    pub job_name: &'a str,
    pub job_uid: Option<&'a JobUid>,
    pub run: Option<u32>,
    pub step: Option<&'a str>,
    /// `Some(None)` is for the records that have no index.
    pub index: Option<Option<u32>>,
}

fn todo<T>() -> Result<T, StoreError> {
    Err(StoreError("not written yet".into()))
}

#[allow(unused_variables)]
impl Space {
    /// Hashes `bytes`, which are a blob or a root, and stores them unless the namespace has them. Fails with the fix if
    /// the quota is full.
    pub async fn put_object(&self, bytes: Bytes) -> Result<ContentDigest, StoreError> {
        todo()
    }

    /// Cuts, hashes and stores a tree in bounded memory. `contents` yields the bytes of the files in `entries`.
    pub async fn put_tree<E: From<StoreError>>(
        &self,
        shape: Shape,
        entries: &[Entry],
        contents: impl Stream<Item = Result<Bytes, E>> + Unpin,
    ) -> Result<ContentDigest, E> {
        Ok(todo()?)
    }

    /// Keeps an upload from being collected, as if a job had just named it, and then returns the blobs that it lacks.
    /// Gives `None` if the store has neither a root nor an archive of that digest.
    pub async fn hold_upload(&self, digest: ContentDigest) -> Result<Option<Vec<Blob>>, StoreError> {
        todo()
    }

    pub async fn object(&self, digest: ContentDigest) -> Result<Option<Object>, StoreError> {
        todo()
    }

    pub async fn entries(&self, root: &Root) -> Result<Vec<Entry>, StoreError> {
        todo()
    }

    /// Yields exactly that range of a tree's contents, or else an error. Reads ahead, and checks each blob's digest.
    pub fn read_contents(
        &self,
        root: &Root,
        range: std::ops::Range<u64>,
    ) -> BoxStream<'static, Result<Bytes, StoreError>> {
        Box::pin(futures::stream::iter([todo()]))
    }

    /// Yields the bytes of an `Object::Archive` from `offset` on.
    pub fn read_archive(&self, digest: ContentDigest, offset: u64) -> BoxStream<'static, Result<Bytes, StoreError>> {
        Box::pin(futures::stream::iter([todo()]))
    }

    /// Makes the ticket with which a task can read this tree or archive, and nothing else. Gives `None` if the object
    /// or any of its blobs is missing. The first call for a large tree can take minutes, and goes on if it is dropped.
    pub async fn give(&self, digest: ContentDigest, now: Moment) -> Result<Option<Given>, StoreError> {
        todo()
    }

    /// Like `give`, but always gives an archive, which is made from a tree if necessary. Mesos's fetcher needs that.
    pub async fn give_as_archive(&self, digest: ContentDigest, now: Moment) -> Result<Option<Given>, StoreError> {
        todo()
    }

    /// Stores the record only if all its artifacts and changes are whole, and so that no collection can take them from
    /// then on. Returns whether they were whole. With `cache_key`, the record also enters the cache, and is the last run.
    pub async fn put_record(
        &self,
        job: &JobRef,
        place: &RecordPlace,
        record: &Record,
        cache_key: Option<&CacheKey>,
    ) -> Result<bool, StoreError> {
        todo()
    }

    pub async fn records(&self, scope: &RecordScope<'_>) -> Result<Vec<ListedRecord>, StoreError> {
        todo()
    }

    pub async fn record(&self, job: &JobRef, place: &RecordPlace) -> Result<Option<Record>, StoreError> {
        todo()
    }

    /// The entry's blobs may be gone. `put_record` finds that out.
    pub async fn cache_entry(&self, key: ContentDigest) -> Result<Option<CacheEntry>, StoreError> {
        todo()
    }

    /// Makes a hit count as the step's last run, and as a use of the entry.
    pub async fn note_hit(&self, job: &JobRef, step: &str, key: &CacheKey) -> Result<(), StoreError> {
        todo()
    }

    /// The last run of the step in a job of this name, or else in any job.
    pub async fn last_run(&self, job_name: &str, step: &str) -> Result<Option<LastRun>, StoreError> {
        todo()
    }
}
