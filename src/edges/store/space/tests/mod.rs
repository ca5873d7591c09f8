mod collection;
mod trees;

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::{TryStreamExt, stream};
use testbed::Workdir;

use super::{Collected, Object, Space};
use crate::store::{BucketSettings, Store, StoreError};
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::tree::{Entry, Kind, Root, Shape};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::results::{CacheKey, Record, RecordPlace};
use gpujob_core::model::retention::{Named, Occasion, Rules};
use gpujob_core::model::time::Moment;

const DAY: Duration = Duration::from_secs(24 * 3600);
const AT_ONCE: Occasion = Occasion::Request { drops_unnamed_uploads: false };

fn space_in(store: Store) -> Space {
    Space { store, namespace: "team".into(), created: Moment(0), quota: None }
}

fn in_folder(dir: &Workdir) -> Space {
    let settings = BucketSettings { endpoint: None, region: None, ca_file: None, allows_cloud_credentials: false };
    space_in(Store::new(&format!("file://{}", dir.open_folder("store")), settings).unwrap())
}

fn now() -> Moment {
    Moment(jiff::Timestamp::now().as_millisecond())
}

fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::fill(&mut bytes);
    bytes
}

fn file(path: &str, size: usize) -> Entry {
    Entry { path: path.into(), kind: Kind::File { size: size as u64, is_executable: false } }
}

async fn put(space: &Space, shape: Shape, entries: &[Entry], contents: &[u8]) -> Result<ContentDigest, StoreError> {
    let chunks = Vec::from_iter(contents.chunks(70_001).map(Bytes::copy_from_slice).map(Ok));
    space.put_tree(shape, entries, stream::iter(chunks)).await
}

async fn put_file(space: &Space, contents: &[u8]) -> ContentDigest {
    put(space, Shape::File, &[file("model", contents.len())], contents).await.unwrap()
}

async fn put_indexes(space: &Space, tree: ContentDigest) -> ContentDigest {
    put(space, Shape::Indexes, &[Entry { path: "0".into(), kind: Kind::Tree(tree) }], b"").await.unwrap()
}

async fn root(space: &Space, digest: ContentDigest) -> Root {
    let Some(Object::Tree(root)) = space.object(digest).await.unwrap() else { panic!("{digest} is no tree") };
    root
}

async fn is_whole(space: &Space, digest: ContentDigest) -> bool {
    let reach = space.reach([digest].into()).await.unwrap();
    !reach.lacks_tree && space.is_whole(&reach).await.unwrap()
}

async fn read(bytes: impl futures::Stream<Item = Result<Bytes, StoreError>>) -> Result<Vec<u8>, StoreError> {
    Ok(bytes.try_collect::<Vec<_>>().await?.concat())
}

fn job(name: &str) -> JobRef {
    JobRef { uid: format!("{name}-uid").into(), namespace: "team".into(), name: name.into() }
}

fn place() -> RecordPlace {
    RecordPlace { run: 1, step: "train".into(), index: None, launch: 7 }
}

fn record(artifact: ContentDigest) -> Record {
    Record { artifacts: [("model".into(), artifact)].into(), ..Record::default() }
}

fn cache_key(text: &str) -> CacheKey {
    CacheKey { digest: ContentDigest::of(text.as_bytes()), parts: Default::default() }
}

/// The time is an hour ahead, so that a request spares no object for being new.
fn rules(occasion: Occasion) -> Rules {
    Rules { retention: 30 * DAY, occasion, now: now() + DAY / 24 }
}

async fn collect(space: &Space, occasion: Occasion, named: &Named) -> Result<Collected, StoreError> {
    space.store.collect(&space.namespace, rules(occasion), async { Ok(named.clone()) }).await
}

fn path_of(dir: &Workdir, digest: ContentDigest) -> std::path::PathBuf {
    dir.path.join("store").join(crate::store::keys::object("team", digest).as_ref())
}

/// Makes every file under `path` that much older.
fn age(path: &std::path::Path, time: Duration) {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().for_each(|entry| age(&entry.unwrap().path(), time));
    }
    let file = File::open(path).unwrap();
    let modified: SystemTime = file.metadata().unwrap().modified().unwrap();
    file.set_modified(modified - time).unwrap();
}
