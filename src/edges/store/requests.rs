//! Single requests, which mean the same for a folder and for a bucket.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, ObjectStoreExt, PutPayload};
use tokio::sync::Semaphore;

use super::backend::{Store, written};
use super::error::{StoreError, blocking, optional};
use super::folder::{self, Durability};
use gpujob_core::model::time::Moment;

/// How many small requests one operation makes at a time.
pub const REQUESTS_AT_ONCE: usize = 16;
const FILE_TIMEOUT: Duration = Duration::from_secs(120);
/// Each call to a hung file server keeps a thread.
static FILE_CALLS: Semaphore = Semaphore::const_new(48);

#[derive(Clone, Copy)]
pub struct Head {
    pub size: u64,
    pub written: Moment,
}

pub struct Got {
    pub head: Head,
    pub bytes: Bytes,
}

pub struct Listed {
    pub key: Path,
    pub head: Head,
}

impl Head {
    pub fn of_file(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let milliseconds = metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000);
        Ok(Self { size: metadata.len(), written: Moment(milliseconds) })
    }

    fn of_object(object: &object_store::ObjectMeta) -> Self {
        Self { size: object.size, written: written(object) }
    }
}

impl Store {
    pub(super) async fn head(&self, key: &Path) -> Result<Option<Head>, StoreError> {
        if let Some(store) = self.folder() {
            return in_folder(store, key, |store, key| {
                folder::open(store, key)?.as_ref().map(Head::of_file).transpose()
            })
            .await;
        }
        Ok(optional(self.objects().await?.head(key).await)?.as_ref().map(Head::of_object))
    }

    pub(super) async fn get(&self, key: &Path) -> Result<Option<Got>, StoreError> {
        self.get_range(key, 0..i64::MAX as u64).await
    }

    /// Gives as much of `range` as the object has.
    pub(super) async fn get_range(&self, key: &Path, range: Range<u64>) -> Result<Option<Got>, StoreError> {
        if let Some(store) = self.folder() {
            let read = move |mut file: File| {
                let head = Head::of_file(&file)?;
                let length = range.end.min(head.size).saturating_sub(range.start);
                let mut bytes = Vec::with_capacity(length as usize);
                file.seek(SeekFrom::Start(range.start.min(head.size)))?;
                file.take(length).read_to_end(&mut bytes)?;
                Ok(Got { head, bytes: bytes.into() })
            };
            return in_folder(store, key, move |store, key| folder::open(store, key)?.map(read).transpose()).await;
        }
        let mut options = GetOptions::default();
        if range != (0..i64::MAX as u64) {
            options.range = Some(range.clone().into());
        }
        match optional(self.objects().await?.get_opts(key, options).await) {
            Ok(Some(found)) => Ok(Some(Got { head: Head::of_object(&found.meta), bytes: found.bytes().await? })),
            Ok(None) => Ok(None),
            // S3 refuses a range that starts at or after the object's end.
            Err(error) => match self.head(key).await {
                Ok(Some(head)) if head.size <= range.start => Ok(Some(Got { head, bytes: Bytes::new() })),
                Ok(_) | Err(_) => Err(error),
            },
        }
    }

    pub(super) async fn put(&self, key: &Path, content: PutPayload, durability: Durability) -> Result<(), StoreError> {
        if let Some(store) = self.folder() {
            return in_folder(store, key, move |store, key| folder::write(store, key, content.as_ref(), durability))
                .await;
        }
        self.objects().await?.put(key, content).await?;
        Ok(())
    }

    /// Succeeds if the object is gone already.
    pub(super) async fn delete(&self, key: &Path) -> Result<(), StoreError> {
        if let Some(store) = self.folder() {
            return in_folder(store, key, folder::delete).await;
        }
        optional(self.objects().await?.delete(key).await).map(drop)
    }

    /// Yields all that is under `prefix`, in any order.
    pub(super) fn list(&self, prefix: Path) -> BoxStream<'static, Result<Listed, StoreError>> {
        let store = self.clone();
        let objects = async move { Ok::<_, StoreError>(store.objects().await?.list(Some(&prefix)).err_into()) };
        let objects = objects.try_flatten_stream();
        objects.map_ok(|object| Listed { head: Head::of_object(&object), key: object.location }).boxed()
    }
}

/// Calls `work` with the store's folder and `key`, on a thread that may block.
async fn in_folder<T: Send + 'static>(
    store: &std::path::Path,
    key: &Path,
    work: impl FnOnce(&std::path::Path, &str) -> io::Result<T> + Send + 'static,
) -> Result<T, StoreError> {
    let call = async {
        let (permit, store, key) = (FILE_CALLS.acquire().await, store.to_owned(), key.to_string());
        let work_and_release = move || {
            let result = work(&store, &key);
            drop(permit);
            result.map_err(|error| io::Error::other(format!("{}: {error}", store.display())))
        };
        blocking(work_and_release).await
    };
    let result = tokio::time::timeout(FILE_TIMEOUT, call).await;
    result.unwrap_or_else(|_| Err(StoreError::Unusable(format!("{} does not answer", store.display()))))
}
