//! Receives an upload that is one tar archive, in parts. Assembles the parts in the background, since that can outlast a
//! request's time limit.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::body::Body;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, TryFutureExt};
use moka::sync::Cache;
use tokio::time::timeout;

use super::bounds::{Bounds, read_body};
use gpujob_client::access::protocol::UploadState;
use gpujob_client::access::{AccessError, ErrorKind};
use gpujob_contract::tree::Root;
use gpujob_core::model::digest::ContentDigest;
use gpujob_edges::fair_semaphore::FairSemaphore;
use gpujob_edges::store::uploads::{Arriving, Assembly, UploadKey};
use gpujob_edges::store::{Object, Space, Store, StoreError};

/// These two limits bound the server's memory.
const ASSEMBLIES_AT_ONCE: usize = 2;
const ASSEMBLIES_PER_NAMESPACE: usize = 1;
/// How long an assembly that began early waits for each missing part.
const WAIT_FOR_PART: Duration = Duration::from_secs(3);
const WAIT_FOR_ASSEMBLY: Duration = Duration::from_secs(20);
/// A failure is remembered long enough for the upload's parts in flight to arrive.
const FAILURE_LIFETIME: Duration = Duration::from_secs(60);
/// A client stops sending parts within this time of a failure. A later part is accepted, since it belongs to a new try,
/// which may have begun at another replica.
const TIME_TO_HEAR_OF_FAILURE: Duration = Duration::from_secs(2);
const FAILURES_KEPT: u64 = 1000;

type Assembling = Shared<BoxFuture<'static, Result<Assembly, StoreError>>>;

pub struct Archives {
    store: Store,
    bounds: Arc<Bounds>,
    assemblies: Arc<Assemblies>,
}

struct Assemblies {
    under_way: Mutex<BTreeMap<Arriving, Assembling>>,
    permits: FairSemaphore,
    /// The uploads that recently failed in the store. Their late parts are deleted until the client starts again.
    failures: Cache<Arriving, (Instant, StoreError)>,
}

impl Assemblies {
    /// Deletes a failed upload's parts. If the store is full, those parts would keep out every other upload and
    /// archive.
    async fn give_up(&self, store: &Store, upload: &Arriving, error: &StoreError) {
        self.failures.insert(upload.clone(), (Instant::now(), error.clone()));
        self.free_room(store, upload).await;
    }

    /// Deletes the upload's parts if this write has failed, or if another one has since the part `began` to arrive.
    async fn part_written(
        &self,
        store: &Store,
        upload: &Arriving,
        began: Instant,
        stored: Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        if let Some((failed, error)) = self.failures.get(upload)
            && began < failed + TIME_TO_HEAR_OF_FAILURE
        {
            self.free_room(store, upload).await;
            return Err(error);
        }
        if let Err(error) = &stored {
            self.give_up(store, upload, error).await;
        }
        stored
    }

    async fn free_room(&self, store: &Store, upload: &Arriving) {
        // Ignore a failure. If the store is unreachable, the parts stay and the upload can be resumed later.
        store.delete_parts(upload).await.ok();
        store.make_room(gpujob_edges::clock::wall()).await;
    }

    fn under_way(&self) -> MutexGuard<'_, BTreeMap<Arriving, Assembling>> {
        self.under_way.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Archives {
    pub fn new(store: Store, bounds: Arc<Bounds>) -> Self {
        let assemblies = Assemblies {
            under_way: Mutex::default(),
            permits: FairSemaphore::new(ASSEMBLIES_AT_ONCE, ASSEMBLIES_PER_NAMESPACE),
            failures: Cache::builder().time_to_live(FAILURE_LIFETIME).max_capacity(FAILURES_KEPT).build(),
        };
        Self { store, bounds, assemblies: Arc::new(assemblies) }
    }

    fn state(&self, stored: bool, missing_parts: Vec<u64>) -> UploadState {
        UploadState { stored, missing_parts, ..self.bounds.state() }
    }

    pub async fn create(&self, space: &Space, digest: ContentDigest, size: u64) -> Result<UploadState, AccessError> {
        let key = UploadKey { namespace: space.namespace.clone(), digest };
        if let Some(Object::Tree(_)) = space.object(digest).await? {
            return Err(ErrorKind::Invalid.error(format!("{digest} is a tree and no tar archive; ask with treeCheck")));
        }
        let upload = Arriving { key, size };
        self.assemblies.failures.invalidate(&upload);
        self.store.delete_inherited_parts(&upload, space.created).await?;
        // List the parts before looking for the whole upload, because the parts are deleted right after the whole is
        // stored.
        let arrived = self.store.parts_of(&upload).await?;
        // A job is about to name this upload, so the upload must not expire now.
        if space.hold_upload(digest).await?.is_some() {
            return Ok(self.state(true, Vec::new()));
        }
        space.admit_parts(&upload).await?;
        let missing: Vec<u64> = (0..upload.part_count()).filter(|number| !arrived.contains(number)).collect();
        if !missing.is_empty() {
            // An idle server starts to assemble while parts arrive, so that a fast client hardly waits after its last
            // part.
            if self.assemblies.under_way().is_empty() {
                drop(self.assemble(&upload, WAIT_FOR_PART));
            }
            return Ok(self.state(false, missing));
        }
        match timeout(WAIT_FOR_ASSEMBLY, self.assemble(&upload, Duration::ZERO)).await {
            Ok(Ok(Assembly::Stored)) => Ok(self.state(true, Vec::new())),
            Ok(Ok(Assembly::PartMissing)) | Err(_) => Ok(self.state(false, Vec::new())),
            Ok(Ok(Assembly::Mismatch(actual))) => Err(self.refuse(&upload, &actual).await),
            Ok(Err(error)) => Err(error.into()),
        }
    }

    async fn refuse(&self, upload: &Arriving, actual: &ContentDigest) -> AccessError {
        if let Err(error) = self.store.delete_parts(upload).await {
            return error.into();
        }
        ErrorKind::Refused
            .error(format!("the bytes that were sent have the digest {actual}, and not {}", upload.key.digest))
    }

    /// Starts the assembly unless this replica has already begun it. The assembly goes on even if nobody waits for it.
    fn assemble(&self, upload: &Arriving, patience: Duration) -> Assembling {
        let start = || {
            let (store, assemblies, upload) = (self.store.clone(), self.assemblies.clone(), upload.clone());
            let task = tokio::spawn(async move {
                let permit = assemblies.permits.acquire(&upload.key.namespace).await;
                let result = store.assemble(&upload, patience).await;
                drop(permit);
                if let Err(error) = &result {
                    assemblies.give_up(&store, &upload, error).await;
                }
                assemblies.under_way().remove(&upload);
                if matches!(result, Ok(Assembly::Stored)) {
                    // If this deletion fails, the parts expire later as abandoned.
                    tokio::spawn(async move { store.delete_parts(&upload).await });
                }
                result
            });
            async { task.await.map_err(std::io::Error::from)? }.boxed().shared()
        };
        self.assemblies.under_way().entry(upload.clone()).or_insert_with(start).clone()
    }

    pub async fn put_part(&self, space: &Space, upload: &Arriving, number: u64, body: Body) -> Result<(), AccessError> {
        self.bounds.check_size(upload.size)?;
        let began = Instant::now();
        let size = upload.part_size(number) as usize;
        let wrong_size =
            || ErrorKind::Invalid.error(format!("part {number} of {} bytes has {size} of them", upload.size));
        let permit = self.bounds.parts.admit(&upload.key.namespace).await?;
        let part = read_body(body, size).await?.ok_or_else(wrong_size)?;
        if part.is_empty() || part.len() < size {
            return Err(wrong_size());
        }
        if number == 0 && Root::is_root(&part) {
            return Err(ErrorKind::Invalid.error("that is a tree's root and no tar archive; send it with tree=root"));
        }
        // The write and its clean-up outlive the request. A client hangs up when one part fails, and its other parts
        // would otherwise be written and never deleted.
        let (space, assemblies, upload) = (space.clone(), self.assemblies.clone(), upload.clone());
        let write = tokio::spawn(async move {
            let stored = space.admit_parts(&upload).and_then(|()| space.store.put_part(&upload, number, part)).await;
            drop(permit);
            assemblies.part_written(&space.store, &upload, began, stored).await
        });
        Ok(write.await.map_err(|error| StoreError::from(std::io::Error::from(error)))??)
    }
}

#[cfg(test)]
mod tests {
    use gpujob_edges::store::BucketSettings;

    use super::*;

    #[tokio::test]
    async fn a_part_of_a_failed_upload_is_deleted_even_if_its_client_hangs_up_at_once() {
        let dir = testbed::Workdir::default();
        let settings = BucketSettings { endpoint: None, region: None, ca_file: None, allows_cloud_credentials: false };
        let store = Store::new(&format!("file://{}", dir.open_folder("store")), settings).unwrap();
        let uploads = Archives::new(store.clone(), Arc::new(Bounds::new(1 << 30)));
        let key = UploadKey { namespace: "a".into(), digest: ContentDigest([0; 32]) };
        let upload = Arriving { key, size: 4 };
        store.put_part(&upload, 0, b"part".into()).await.unwrap();
        let error = StoreError::from(std::io::Error::other("full"));
        uploads.assemblies.failures.insert(upload.clone(), (Instant::now() + FAILURE_LIFETIME, error));

        let space = Space { store: store.clone(), namespace: "a".into(), created: Default::default(), quota: None };
        assert!(uploads.put_part(&space, &upload, 0, Body::from("part")).now_or_never().is_none());
        let is_deleted = async {
            while !store.parts_of(&upload).await.unwrap().is_empty() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        timeout(Duration::from_secs(30), is_deleted).await.unwrap();
    }
}
