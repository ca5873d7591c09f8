//! Copies trees from a task's sandbox to the store.

use std::cell::Cell;
use std::pin::pin;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tokio::time::{Instant, timeout_at};

use super::failure::{Failure, SHORT_CALL, in_time};
use super::worker::Worker;
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::tree::{Entry, Shape};
use gpujob_core::model::text;
use gpujob_core::saving::staged::{Changes, Tree};
use gpujob_core::saving::unstaged;
use gpujob_edges::fair_semaphore::Permits;
use gpujob_edges::mesos::sandbox::staged::{StagedFolder, Started};
use gpujob_edges::mesos::sandbox::{Sandbox, search};
use gpujob_edges::store::{Object, Space};

const SKIPPED: &str = "files that are too many, too deep or not named in UTF-8 to be read from a task that was killed";

pub struct Transfer<'a> {
    pub worker: &'a Worker,
    pub space: &'a Space,
    pub sandbox: &'a Sandbox,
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
        let mut stored = StoredTrees::default();
        stored.changes.left_out.clone_from(&changes.left_out);
        if artifacts.is_empty() && changes.tree.is_none() {
            return Ok(stored);
        }
        let _permits = self.wait_for_lane(staged_bytes).await;
        // The folder is listed again, since a listing is too large to be kept by every save that waits for a lane.
        let folder = StagedFolder::list(self.sandbox).await?;
        for tree in artifacts.iter().chain(&changes.tree) {
            tree.check()?;
            let (listing_bytes, pack) = folder.open_pack(tree.position, tree.listing_bytes).await?;
            let listing = tree.listing(&listing_bytes)?;
            drop(listing_bytes);
            let contents = folder.contents(pack, &listing.entries)?.err_into();
            if tree.artifact.is_some() {
                stored.artifacts.push(self.put(tree.shape, &listing.entries, contents).await?);
            } else {
                stored.changes.digest = self.put_changes(&listing.entries, contents).await?;
                stored.changes.left_out = join_clauses(changes.left_out.clone(), listing.left_out);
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

        let _permits = self.wait_for_lane(files.iter().map(|file| file.size).sum()).await;
        let entries = unstaged::entries(&files);
        let digest = self.put_changes(&entries, search::contents(self.sandbox.clone(), files).err_into()).await?;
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

    async fn wait_for_lane(&self, bytes: u64) -> Permits {
        self.worker.lanes.transfers(bytes).acquire(&self.space.namespace, &self.sandbox.agent_address).await
    }

    async fn put_changes(
        &self,
        entries: &[Entry],
        contents: impl Stream<Item = Result<Bytes, Failure>>,
    ) -> Result<Option<ContentDigest>, Failure> {
        if entries.is_empty() {
            return Ok(None);
        }
        self.put(Shape::Folder, entries, contents).await.map(Some)
    }

    /// Takes any time, as long as the store keeps taking bytes. A silent agent fails `contents` sooner than that.
    async fn put(
        &self,
        shape: Shape,
        entries: &[Entry],
        contents: impl Stream<Item = Result<Bytes, Failure>>,
    ) -> Result<ContentDigest, Failure> {
        let deadline = Cell::new(Instant::now() + SHORT_CALL);
        let contents = pin!(contents.inspect_ok(|_| deadline.set(Instant::now() + SHORT_CALL)));
        let mut put = Box::pin(self.space.put_tree(shape, entries, contents));
        while deadline.get() > Instant::now() {
            if let Ok(result) = timeout_at(deadline.get(), &mut put).await {
                let digest = result?;
                self.worker.metrics.count_saved_bytes(&self.space.namespace, entries.iter().map(Entry::size).sum());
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
