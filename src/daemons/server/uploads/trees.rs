//! Receives an upload that is a tree: first its root, and then the blobs that the namespace lacks.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use futures::{TryStreamExt, stream};

use super::archive_tree::tree_of_archive;
use super::bounds::{Bounds, read_body};
use crate::server::background::Background;
use crate::server::limiter::Limiter;
use gpujob_client::access::protocol::{BlobBatch, UploadState};
use gpujob_client::access::{AccessResult, ErrorKind};
use gpujob_contract::tree::{Blob, MAX_ROOT_BYTES, Root, Shape};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::time::Moment;
use gpujob_edges::store::{Object, Space, StoreError};

/// Receiving a root, checking a tree and reading an archive each take tens of megabytes for the largest uploads.
const TREES_AT_ONCE: usize = 4;
const TREES_PER_NAMESPACE: usize = 2;
const ARCHIVES_AT_ONCE: usize = 2;
const ARCHIVES_PER_NAMESPACE: usize = 1;
/// Within one request. A bucket takes tens of milliseconds for even the smallest blob.
const WRITES_AT_ONCE: usize = 8;

pub struct Trees {
    bounds: Arc<Bounds>,
    roots: Limiter,
    checks: Background<Check, Finding>,
    equal_trees: Background<Subject, Option<ContentDigest>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Subject {
    namespace: String,
    namespace_created: i64,
    digest: ContentDigest,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Check {
    subject: Subject,
    /// Keeps a client from getting what was found before it sent its last blobs. `None` for a mere read.
    number: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
enum Finding {
    Stored,
    MissingRoot,
    MissingBlobs(Vec<Range<usize>>),
}

impl Subject {
    fn new(space: &Space, digest: ContentDigest) -> Self {
        let Moment(namespace_created) = space.created;
        Self { namespace: space.namespace.clone(), namespace_created, digest }
    }
}

impl Trees {
    pub fn new(bounds: Arc<Bounds>) -> Self {
        Self {
            bounds,
            roots: Limiter::new(TREES_AT_ONCE, TREES_PER_NAMESPACE),
            checks: Background::new(Limiter::new(TREES_AT_ONCE, TREES_PER_NAMESPACE)),
            equal_trees: Background::new(Limiter::new(ARCHIVES_AT_ONCE, ARCHIVES_PER_NAMESPACE)),
        }
    }

    pub async fn check(&self, space: Space, digest: ContentDigest, number: u64) -> AccessResult<UploadState> {
        let state = self.bounds.state();
        Ok(match self.finding(space, digest, Some(number)).await? {
            Some(Finding::Stored) => UploadState { stored: true, ..state },
            Some(Finding::MissingRoot) => UploadState { missing_root: true, ..state },
            Some(Finding::MissingBlobs(missing_blobs)) => UploadState { missing_blobs, ..state },
            None => UploadState { pending: true, ..state },
        })
    }

    pub async fn is_stored(&self, space: Space, digest: ContentDigest) -> AccessResult<bool> {
        match self.finding(space, digest, None).await {
            Ok(Some(finding)) => Ok(finding == Finding::Stored),
            Ok(None) => Err(ErrorKind::Busy.error("the upload's blobs are still being looked for; ask again")),
            // The digest names a tree that is no upload, such as an artifact that is one file.
            Err(error) if matches!(error.kind, ErrorKind::Refused | ErrorKind::TooLarge) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Gives `None` while the check goes on.
    async fn finding(&self, space: Space, digest: ContentDigest, number: Option<u64>) -> AccessResult<Option<Finding>> {
        let check = Check { subject: Subject::new(&space, digest), number };
        let work = examine(space, digest, self.bounds.clone(), number.is_some());
        let finding = self.checks.result(&check.subject.namespace, &check, work).await?;
        if finding.is_some() {
            self.checks.forget(&check);
        }
        Ok(finding)
    }

    pub async fn equal_tree(&self, space: Space, digest: ContentDigest) -> AccessResult<UploadState> {
        let state = self.bounds.state();
        let Some(Object::Archive { .. }) = space.object(digest).await? else { return Ok(state) };
        let subject = Subject::new(&space, digest);
        Ok(match self.equal_trees.result(&subject.namespace, &subject, tree_of_archive(space, digest)).await? {
            Some(equal_tree) => UploadState { stored: true, equal_tree, ..state },
            None => UploadState { pending: true, ..state },
        })
    }

    pub async fn put_root(&self, space: &Space, digest: ContentDigest, body: Body) -> AccessResult<()> {
        let _permits = self.roots.admit(&space.namespace).await?;
        let too_large = || ErrorKind::TooLarge.error(format!("a root may have at most {MAX_ROOT_BYTES} bytes"));
        let bytes = read_body(body, MAX_ROOT_BYTES).await?.ok_or_else(too_large)?;
        check_digest(ContentDigest::of(&bytes), digest)?;
        let root =
            Root::decode(&bytes).map_err(|damage| ErrorKind::Invalid.error(format!("that is no tree: {damage}")))?;
        check_root(&root, &self.bounds)?;
        space.put_object(bytes.into()).await?;
        Ok(())
    }

    pub async fn put_blobs(&self, space: &Space, body: Body) -> AccessResult<()> {
        let _permits = self.bounds.parts.admit(&space.namespace).await?;
        let bytes = read_body(body, BlobBatch::MAX_ENCODED_BYTES).await?;
        let blobs = bytes.and_then(|bytes| BlobBatch::decode(bytes.into()));
        let blobs = blobs.ok_or_else(|| ErrorKind::Invalid.error("that is no batch of blobs, or too large a one"))?;
        stream::iter(blobs.into_iter().map(Ok))
            .try_for_each_concurrent(WRITES_AT_ONCE, |blob| self.put_blob(space, blob.digest, blob.bytes))
            .await
    }

    async fn put_blob(&self, space: &Space, digest: ContentDigest, bytes: Bytes) -> AccessResult<()> {
        // A blob has to keep an upload's limits, since a job could name the blob as a root or as an archive.
        if let Ok(root) = Root::decode(&bytes) {
            check_root(&root, &self.bounds)?;
        }
        self.bounds.check_size(bytes.len() as u64)?;
        check_digest(space.put_object(bytes).await?, digest)
    }
}

fn check_digest(actual: ContentDigest, declared: ContentDigest) -> AccessResult<()> {
    if actual == declared {
        return Ok(());
    }
    Err(ErrorKind::Refused.error(format!("the bytes that were sent have the digest {actual}, and not {declared}")))
}

fn check_root(root: &Root, bounds: &Bounds) -> AccessResult<()> {
    if root.shape != Shape::Folder {
        return Err(ErrorKind::Refused.error("an upload has to be a folder, and this tree is none"));
    }
    bounds.check_size(root.listing_bytes() + root.content_bytes())
}

/// Also keeps the upload from being collected, since a job is about to name it.
async fn examine(
    space: Space,
    digest: ContentDigest,
    bounds: Arc<Bounds>,
    is_for_sending: bool,
) -> AccessResult<Finding> {
    let Some(missing) = space.hold_upload(digest).await? else { return Ok(Finding::MissingRoot) };
    let root = match space.object(digest).await? {
        Some(Object::Tree(root)) => root,
        Some(Object::Archive { .. }) => return Ok(Finding::Stored),
        None => return Ok(Finding::MissingRoot),
    };
    check_root(&root, &bounds)?;
    if !missing.is_empty() {
        if is_for_sending {
            // Refuse before any blob is sent. The blobs of an upload that cannot fit would keep out all other data.
            space.check_room(missing.iter().map(|blob| u64::from(blob.size)).sum()).await?;
        }
        return Ok(Finding::MissingBlobs(positions_of(missing, &root)));
    }
    match space.entries(&root).await {
        Ok(_) => Ok(Finding::Stored),
        Err(damage @ StoreError::BadTree(_)) => Err(ErrorKind::Refused.error(damage)),
        Err(error) => Err(error.into()),
    }
}

/// A blob that the root names several times gets only its first position, so that it is sent once.
fn positions_of(blobs: Vec<Blob>, root: &Root) -> Vec<Range<usize>> {
    let mut blobs = BTreeSet::from_iter(blobs);
    let mut ranges: Vec<Range<usize>> = Vec::new();
    for (position, blob) in root.blobs().enumerate() {
        if !blobs.remove(&blob) {
            continue;
        }
        match ranges.last_mut() {
            Some(last) if last.end == position => last.end += 1,
            _ => ranges.push(position..position + 1),
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use gpujob_contract::tree::{Entry, Kind, MAX_BLOB_BYTES, Piece};
    use gpujob_edges::store::{BucketSettings, Store};

    use super::*;

    const LIMIT: u64 = 20 << 20;

    fn space_in(dir: &testbed::Workdir) -> Space {
        let settings = BucketSettings { endpoint: None, region: None, ca_file: None, allows_cloud_credentials: false };
        let store = Store::new(&format!("file://{}", dir.open_folder("store")), settings).unwrap();
        Space { store, namespace: "a".into(), created: Moment::default(), quota: None }
    }

    fn root_of(shape: Shape, path: &str, contents: &[u8]) -> Root {
        let kind = Kind::File { size: contents.len() as u64, is_executable: false };
        Root::build(shape, &[Entry { path: path.into(), kind }], contents, |_, _| Ok(())).unwrap()
    }

    fn batch_of(declared: &[u8], sent: &[u8]) -> Body {
        let mut batch = BlobBatch::default();
        batch.add(Blob { digest: ContentDigest::of(declared), size: sent.len() as u32 }).copy_from_slice(sent);
        batch.into_bytes().into()
    }

    async fn put_root(trees: &Trees, space: &Space, root: &Root) -> AccessResult<ContentDigest> {
        let digest = ContentDigest::of(&root.encode());
        trees.put_root(space, digest, root.encode().into()).await.map(|()| digest)
    }

    #[tokio::test]
    async fn a_tree_is_stored_once_its_root_and_each_distinct_blob_have_come() {
        let dir = testbed::Workdir::default();
        let (space, trees) = (space_in(&dir), Trees::new(Arc::new(Bounds::new(LIMIT))));
        let (repeated, last) = (vec![1; MAX_BLOB_BYTES], b"end");
        let root = root_of(Shape::Folder, "data", &[&repeated[..], &repeated, last].concat());
        let digest = ContentDigest::of(&root.encode());
        let finding = async || trees.finding(space.clone(), digest, Some(1)).await.unwrap().unwrap();
        assert_eq!(finding().await, Finding::MissingRoot);
        put_root(&trees, &space, &root).await.unwrap();
        assert_eq!(finding().await, Finding::MissingBlobs(vec![0..1, 2..3]));
        trees.put_blobs(&space, batch_of(&repeated, &repeated)).await.unwrap();
        assert_eq!(trees.put_blobs(&space, batch_of(last, b"bad")).await.unwrap_err().kind, ErrorKind::Refused);
        assert!(!trees.is_stored(space.clone(), digest).await.unwrap());
        trees.put_blobs(&space, batch_of(last, last)).await.unwrap();
        assert_eq!(finding().await, Finding::Stored);
    }

    #[tokio::test]
    async fn a_tree_that_the_quota_has_no_room_for_is_refused_before_its_blobs_are_sent() {
        let dir = testbed::Workdir::default();
        let (space, trees) =
            (Space { quota: Some(100_000), ..space_in(&dir) }, Trees::new(Arc::new(Bounds::new(LIMIT))));
        for (size, fits) in [(100_000, false), (90_000, true), (90_001, true)] {
            let digest = put_root(&trees, &space, &root_of(Shape::Folder, "data", &vec![1; size])).await.unwrap();
            assert_eq!(trees.check(space.clone(), digest, 1).await.is_ok(), fits, "{size}");
        }
    }

    #[tokio::test]
    async fn only_a_sound_folder_within_the_limit_is_an_upload() {
        let dir = testbed::Workdir::default();
        let (space, trees) = (space_in(&dir), Trees::new(Arc::new(Bounds::new(LIMIT))));
        let piece = Piece::Blob(Blob { digest: ContentDigest::of(b""), size: MAX_BLOB_BYTES as u32 });
        let large = Root { contents: vec![piece; 5], ..root_of(Shape::Folder, "data", b"x") };
        for (root, kind) in [(large, ErrorKind::TooLarge), (root_of(Shape::File, "data", b"x"), ErrorKind::Refused)] {
            assert_eq!(put_root(&trees, &space, &root).await.unwrap_err().kind, kind);
            let as_blob = batch_of(&root.encode(), &root.encode());
            assert_eq!(trees.put_blobs(&space, as_blob).await.unwrap_err().kind, kind);
        }
        let digest = put_root(&trees, &space, &root_of(Shape::Folder, "../data", b"x")).await.unwrap();
        let error = trees.check(space, digest, 1).await.err().unwrap();
        assert!(error.message.contains("../data out of place"), "{error}");
    }
}
