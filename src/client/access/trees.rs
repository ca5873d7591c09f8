//! Reads the listings and the contents of the trees that a job names.

use std::ops::Range;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::context::{Access, JobName, RecordKey, status_of};
use super::error::{AccessError, AccessResult, ErrorKind};
use super::frames::{self, Frame};
use super::protocol::{StoredTree, TreeRanges};
use super::sandbox_files::{Content, REQUEST_TIME, begin_answer};
use gpujob_contract::tree::{Shape, encode_listing};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::ids::{JobRef, is_dns_label};
use gpujob_core::model::results::RecordPlace;
use gpujob_edges::store::{Object, Space};

const TREES_AT_ONCE: usize = 8;

impl Access {
    pub(super) async fn read_listings(&self, name: &JobName, trees: &[StoredTree]) -> AccessResult<Content> {
        let space = self.space(&name.namespace).await?;
        self.check_named(&space, name, trees.iter().collect()).await?;
        let reads = Vec::from_iter(trees.iter().map(|tree| listing_of(&space, tree.digest)));
        frames::answer(stream::iter(reads).buffered(TREES_AT_ONCE)).await
    }

    pub(super) async fn read_contents(&self, name: &JobName, trees: Vec<TreeRanges>) -> AccessResult<Content> {
        let deadline = Instant::now() + REQUEST_TIME;
        let space = self.space(&name.namespace).await?;
        self.check_named(&space, name, trees.iter().map(|ranges| &ranges.tree).collect()).await?;
        let opened = Vec::from_iter(trees.into_iter().map(|tree| open_ranges(space.clone(), tree)));
        begin_answer(stream::iter(opened).buffered(TREES_AT_ONCE).try_flatten().boxed(), deadline).await
    }

    /// A caller may be allowed only this job's files, so knowing a digest is not enough.
    async fn check_named(&self, space: &Space, name: &JobName, trees: Vec<&StoredTree>) -> AccessResult<()> {
        // Each run of trees in one record takes one check, so that a whole array's record is read once.
        let runs = trees.chunk_by(|one, other| one.uid == other.uid && one.record == other.record);
        let checks = Vec::from_iter(runs.map(|trees| self.check_named_together(space, name, trees)));
        stream::iter(checks).buffer_unordered(TREES_AT_ONCE).try_collect().await
    }

    async fn check_named_together(&self, space: &Space, name: &JobName, trees: &[&StoredTree]) -> AccessResult<()> {
        let Some(first) = trees.first() else { return Ok(()) };
        let job = JobRef { uid: first.uid.clone(), namespace: name.namespace.clone(), name: name.name.clone() };
        let named = match &first.record {
            Some(place) => self.digests_in_record(space, name, &job, place).await?,
            None => self.uploads_of(name).await?,
        };
        if trees.iter().any(|tree| named.binary_search(&tree.digest).is_err()) {
            return Err(ErrorKind::NotFound.error("the job does not name those stored files, or no longer does"));
        }
        Ok(())
    }

    async fn digests_in_record(
        &self,
        space: &Space,
        name: &JobName,
        job: &JobRef,
        place: &RecordPlace,
    ) -> AccessResult<Arc<[ContentDigest]>> {
        if !is_dns_label(&job.uid) || !is_dns_label(&place.step) {
            return Err(ErrorKind::Invalid.error("step and uid have only lower-case letters, digits and dashes"));
        }
        let RecordPlace { run, step, index, launch } = place.clone();
        let key = RecordKey { job: name.clone(), uid: job.uid.to_string(), run, step, index, launch };
        if let Some(digests) = self.record_digests.get(&key) {
            return Ok(digests);
        }
        let Some(record) = space.record(job, place).await? else { return Ok(Arc::new([])) };
        let digests = sorted(record.digests());
        self.record_digests.insert(key, digests.clone());
        Ok(digests)
    }

    async fn uploads_of(&self, name: &JobName) -> AccessResult<Arc<[ContentDigest]>> {
        let job = self.existing_job(name).await?;
        let status = status_of(&job)?;
        let of_spec = job.spec.iter().map(|spec| &spec.upload);
        let of_tasks = status.recorded_tasks().map(|task| &task.upload);
        let of_indexes = status.steps.iter().flat_map(|step| &step.indexes_by_upload).map(|indexes| &indexes.upload);
        Ok(sorted(of_spec.chain(of_tasks).chain(of_indexes).flatten().filter_map(|upload| upload.parse().ok())))
    }
}

fn sorted(digests: impl Iterator<Item = ContentDigest>) -> Arc<[ContentDigest]> {
    let mut digests = Vec::from_iter(digests);
    digests.sort_unstable();
    digests.dedup();
    digests.into()
}

async fn object(space: &Space, digest: ContentDigest) -> AccessResult<Object> {
    space.object(digest).await?.ok_or_else(|| ErrorKind::NotFound.error(format!("the store no longer has {digest}")))
}

async fn listing_of(space: &Space, digest: ContentDigest) -> AccessResult<Frame> {
    let root = match object(space, digest).await? {
        Object::Archive { size } => return Ok(Frame::Archive { size }),
        Object::Tree(root) => root,
    };
    let listing = encode_listing(&space.entries(&root).await?).into();
    match root.shape {
        Shape::File => Ok(Frame::ListingOfFile(listing)),
        Shape::Folder => Ok(Frame::ListingOfFolder(listing)),
        Shape::Indexes => Err(ErrorKind::Invalid.error("that is a whole array's artifact; read each index's own")),
    }
}

async fn open_ranges(space: Space, TreeRanges { tree, ranges }: TreeRanges) -> AccessResult<Content> {
    let object = object(&space, tree.digest).await?;
    let size = match &object {
        Object::Tree(root) => root.content_bytes(),
        Object::Archive { size } => *size,
    };
    // The store reads an archive only to its end.
    let may_end_early = matches!(object, Object::Tree(_));
    let is_valid =
        |range: &Range<u64>| range.start < range.end && (range.end == size || may_end_early && range.end < size);
    if !ranges.iter().all(is_valid) {
        return Err(ErrorKind::Invalid.error("a range is empty, or does not fit the stored files"));
    }
    let read = move |range: Range<u64>| match &object {
        Object::Tree(root) => space.read_contents(root, range),
        Object::Archive { .. } => space.read_archive(tree.digest, range.start),
    };
    Ok(stream::iter(ranges).flat_map(read).map_err(AccessError::from).boxed())
}
