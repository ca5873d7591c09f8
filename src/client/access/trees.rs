//! Reads the listings and the contents of the trees that a job names.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::context::{Access, JobName, RecordKey, status_of};
use super::error::{AccessError, AccessResult, ErrorKind};
use super::frames::{self, ANSWER_BYTES, Frame, MAX_OVERHEAD_BYTES, READ_TIME};
use super::protocol::{StoredTree, TreeRanges};
use super::record_file::RecordFile;
use super::sandbox_files::{Content, REQUEST_TIME, begin_answer};
use gpujob_contract::tree::{Root, Shape};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::ids::{JobRef, is_dns_label};
use gpujob_core::model::results::{Record, RecordPlace};
use gpujob_edges::store::{Object, Space};

const TREES_AT_ONCE: usize = 8;

impl Access {
    /// A listing is never decoded here. One that is larger than an ordinary answer is sent alone, piece by piece.
    pub(super) async fn read_listings(&self, name: &JobName, trees: &[StoredTree]) -> AccessResult<Content> {
        let space = self.space(&name.namespace).await?;
        self.check_named(&space, name, trees.iter().collect()).await?;
        let objects = objects_for_one_answer(&space, trees).await?;
        if let [Object::Tree(root)] = &objects[..]
            && root.listing_bytes() > ANSWER_BYTES as u64
        {
            let header = listing_frame(root, Bytes::new())?.header(root.listing_bytes() as u32);
            let mut pieces = space.read_listing(root).map_err(AccessError::from);
            // An error can be told only before the answer begins.
            let first = pieces.try_next().await?.unwrap_or_default();
            return Ok(stream::iter([Ok(header), Ok(first)]).chain(pieces).boxed());
        }
        let reads = Vec::from_iter(objects.iter().map(|object| listing_of(&space, object)));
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
        let Some(json) = space.record_json(job, place).await? else { return Ok(Arc::new([])) };
        let file = RecordFile::parse(&json)?;
        let mut digests = Vec::from_iter(file.artifacts.values().copied());
        for row in file.rows() {
            digests.extend(Record { rows: vec![row?], ..Record::default() }.digests());
        }
        let digests = sorted(digests.into_iter());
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

/// The first of the trees, as many as one answer has room for, and at least one.
async fn objects_for_one_answer(space: &Space, trees: &[StoredTree]) -> AccessResult<Vec<Object>> {
    let start = Instant::now();
    let reads = Vec::from_iter(trees.iter().map(|tree| object_without_contents(space, tree.digest)));
    let mut reads = stream::iter(reads).buffered(TREES_AT_ONCE);
    let mut objects = Vec::new();
    let mut answer_bytes = 0;
    while let Some(object) = reads.try_next().await? {
        answer_bytes += MAX_OVERHEAD_BYTES + if let Object::Tree(root) = &object { root.listing_bytes() } else { 0 };
        let is_full = answer_bytes > ANSWER_BYTES as u64;
        if !is_full || objects.is_empty() {
            objects.push(object);
        }
        if is_full || start.elapsed() > READ_TIME / 2 {
            break;
        }
    }
    Ok(objects)
}

/// The list of a tree's contents can take megabytes, and a listing does not need that list.
async fn object_without_contents(space: &Space, digest: ContentDigest) -> AccessResult<Object> {
    Ok(match object(space, digest).await? {
        Object::Tree(root) => Object::Tree(Root { contents: Vec::new(), ..root }),
        archive => archive,
    })
}

async fn listing_of(space: &Space, object: &Object) -> AccessResult<Frame> {
    match object {
        Object::Archive { size } => Ok(Frame::Archive { size: *size }),
        Object::Tree(root) => {
            let listing: Vec<u8> = space.read_listing(root).map_ok(Vec::from).try_concat().await?;
            listing_frame(root, listing.into())
        }
    }
}

fn listing_frame(root: &Root, listing: Bytes) -> AccessResult<Frame> {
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
