//! Copies trees from a task's sandbox to the store.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, timeout, timeout_at};

use super::failure::{Failure, SHORT_CALL, in_time};
use super::worker::{LeftFiles, Worker};
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::tree::{Entry, Shape, total_size};
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::store_requests::StoreFailure;
use gpujob_core::model::text;
use gpujob_core::saving::staged::{Changes, Listing, Tree};
use gpujob_core::saving::unstaged;
use gpujob_edges::mesos::sandbox::staged::{StagedFolder, Started};
use gpujob_edges::mesos::sandbox::{Sandbox, search};
use gpujob_edges::store::{Destination, MissingObjects, Object, Space, memory_for_listing};

/// A large listing takes memory that other namespaces wait for, so a slow agent may not hold that memory for longer.
const LONGEST_LISTING: Duration = Duration::from_secs(45);
const SKIPPED: &str = "files that are too many, too deep or not named in UTF-8 to be read from a task that was killed";

pub struct Transfer<'a> {
    pub worker: &'a Worker,
    pub space: &'a Space,
    pub sandbox: &'a Sandbox,
    pub task_id: &'a TaskId,
}

#[derive(Default)]
pub struct StoredChanges {
    /// `None` if nothing has changed.
    pub digest: Option<ContentDigest>,
    pub left_out: Option<String>,
}

#[derive(Default)]
pub struct StoredTrees {
    /// In the order in which they were asked for.
    pub artifacts: Vec<ContentDigest>,
    pub changes: StoredChanges,
}

impl Transfer<'_> {
    /// `staged_bytes` is the size of all staged files.
    pub async fn staged(
        &self,
        artifacts: &[Tree],
        changes: &Changes,
        staged_bytes: u64,
    ) -> Result<StoredTrees, Failure> {
        if artifacts.is_empty() && changes.tree.is_none() {
            let changes = StoredChanges { digest: None, left_out: changes.left_out.clone() };
            return Ok(StoredTrees { artifacts: Vec::new(), changes });
        }
        let copy = async |destination| self.copy_staged(artifacts, changes, destination).await;
        self.copy_if_it_fits(artifacts.len(), staged_bytes, copy).await
    }

    async fn copy_staged(
        &self,
        artifacts: &[Tree],
        changes: &Changes,
        destination: Destination,
    ) -> Result<StoredTrees, Failure> {
        let mut stored = StoredTrees::default();
        stored.changes.left_out.clone_from(&changes.left_out);
        // The folder is listed again, since a listing is too large to be kept by every save that waits for a lane.
        let folder = StagedFolder::list(self.sandbox).await?;
        for tree in artifacts.iter().chain(&changes.tree) {
            tree.check()?;
            let memory = memory_for_listing(tree.listing_bytes).await;
            let (listing_bytes, pack) = {
                let opened = timeout(LONGEST_LISTING, folder.open_pack(tree.position, tree.listing_bytes)).await;
                opened.map_err(|_| StoreFailure::Agent("it sends the list of the files too slowly".into()))??
            };
            let Listing { entries, left_out } = tree.listing(&listing_bytes)?;
            drop(listing_bytes);
            let contents = folder.contents(pack, &entries)?.err_into();
            if tree.artifact.is_some() {
                stored.artifacts.push(self.put(tree.shape, entries, memory, contents, &destination).await?);
                continue;
            }
            stored.changes.left_out = join_clauses(changes.left_out.clone(), left_out);
            if !entries.is_empty() {
                stored.changes.digest = Some(self.put(Shape::Folder, entries, memory, contents, &destination).await?);
            }
        }
        Ok(stored)
    }

    /// Takes the changed files from the working directory, for a task whose executor has staged none.
    pub async fn unstaged(&self, started: &Started) -> Result<StoredChanges, Failure> {
        let inspecting =
            self.worker.lanes.inspections.acquire(&self.space.namespace, &self.sandbox.agent_address).await;
        let found = search::modified_since(self.sandbox, started.at).await?;
        let needs_upload = found.files.iter().any(|file| file.modified == started.at);
        let upload = if needs_upload { self.entries_of_upload(started).await? } else { Vec::new() };
        let choice = unstaged::choose(found.files, started.at, &upload, started.start.max_changed_bytes);
        drop(upload);
        let files = search::keep_readable(self.sandbox, choice.files).await?;
        drop(inspecting);

        let copy = async |destination| {
            let contents = search::contents(self.sandbox.clone(), files.clone()).err_into();
            self.put(Shape::Folder, unstaged::entries(&files), None, contents, &destination).await
        };
        let bytes = files.iter().map(|file| file.size + file.path.len() as u64).sum();
        let digest = if files.is_empty() { None } else { Some(self.copy_if_it_fits(0, bytes, copy).await?) };
        let skipped = if found.has_skipped { Some(SKIPPED.into()) } else { None };
        Ok(StoredChanges { digest, left_out: join_clauses(choice.left_out, skipped) })
    }

    async fn entries_of_upload(&self, started: &Started) -> Result<Vec<Entry>, Failure> {
        let Some(Ok(digest)) = started.start.upload.as_deref().map(str::parse) else { return Ok(Vec::new()) };
        match in_time(SHORT_CALL, self.space.object(digest)).await? {
            Some(Object::Tree(root)) => in_time(SHORT_CALL, self.space.entries(&root)).await,
            Some(Object::Archive { .. }) | None => Ok(Vec::new()),
        }
    }

    /// Writes nothing unless all fits, since the first blobs of what cannot fit would keep out all other data. If the
    /// store lacks room for all the `bytes`, a first `copy` only finds out how many of those are new.
    async fn copy_if_it_fits<T>(
        &self,
        artifact_count: usize,
        bytes: u64,
        copy: impl AsyncFn(Destination) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let Self { worker, space, sandbox, task_id } = *self;
        let files = LeftFiles { task_id: task_id.clone(), artifact_count };
        let remembered = worker.missing_bytes.get(&files);
        // The quota is read before the lane is taken, since a listing can be slow and other namespaces need the lane.
        match remembered {
            Some(missing) => self.check_room(missing).await?,
            None => drop(in_time(SHORT_CALL, space.has_room(bytes)).await?),
        }
        let _permits = worker.lanes.transfers(bytes).acquire(&space.namespace, &sandbox.agent_address).await;
        if let Some(missing) = remembered {
            self.check_room(missing).await?;
        } else if !in_time(SHORT_CALL, space.has_room(bytes)).await? {
            let missing = MissingObjects::default();
            let hashed = copy(Destination::Tally(missing.clone())).await?;
            if missing.bytes() == 0 {
                return Ok(hashed);
            }
            worker.missing_bytes.insert(files.clone(), missing.bytes());
            self.check_room(missing.bytes()).await?;
        }
        worker.missing_bytes.invalidate(&files);
        copy(Destination::Store).await
    }

    async fn check_room(&self, bytes: u64) -> Result<(), Failure> {
        in_time(SHORT_CALL, self.space.check_room(bytes)).await
    }

    /// Takes any time, as long as the store keeps taking bytes. A silent agent fails `contents` sooner than that.
    /// The entries and their `memory` are given up before the contents are copied, which can take hours.
    async fn put(
        &self,
        shape: Shape,
        entries: Vec<Entry>,
        memory: Option<SemaphorePermit<'static>>,
        contents: impl Stream<Item = Result<Bytes, Failure>>,
        destination: &Destination,
    ) -> Result<ContentDigest, Failure> {
        let bytes = total_size(&entries);
        let tree = in_time(SHORT_CALL, Box::pin(self.space.put_listing(shape, &entries, destination.clone()))).await?;
        drop((entries, memory));
        let deadline = Cell::new(Instant::now() + SHORT_CALL);
        let contents = pin!(contents.inspect_ok(|_| deadline.set(Instant::now() + SHORT_CALL)));
        let mut put = Box::pin(self.space.put_contents(tree, contents));
        while deadline.get() > Instant::now() {
            if let Ok(result) = timeout_at(deadline.get(), &mut put).await {
                let digest = result?;
                if matches!(destination, Destination::Store) {
                    self.worker.metrics.count_saved_bytes(&self.space.namespace, bytes);
                }
                return Ok(digest);
            }
        }
        Err(Failure::silent_store())
    }
}

fn join_clauses(first: Option<String>, second: Option<String>) -> Option<String> {
    match (first, second) {
        (Some(first), Some(second)) => Some(text::line(&format!("{first}; {second}"))),
        (first, second) => first.or(second),
    }
}
