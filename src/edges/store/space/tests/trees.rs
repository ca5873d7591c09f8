use std::os::unix::fs::PermissionsExt;

use futures::StreamExt;
use object_store::aws::AmazonS3Builder;

use super::*;
use crate::store::RecordScope;
use crate::store::uploads::{Arriving, UploadKey};
use gpujob_contract::instructions::{Given, GivenTree, Source};
use gpujob_core::model::upload_address::masked_text;

fn fetch(source: &Source) -> Vec<u8> {
    match source {
        Source::Path(path) => fs::read(path).unwrap(),
        Source::Url(url) => {
            std::process::Command::new("curl").args(["-fsS", "--noproxy", "*", url]).output().unwrap().stdout
        }
    }
}

fn fetch_by_ticket(ticket: &Source, digest: ContentDigest) -> Option<Vec<u8>> {
    if let Source::Path(folder) = ticket {
        return fs::read(format!("{folder}/{}", digest.hex())).ok();
    }
    let lines = String::from_utf8(fetch(ticket)).unwrap();
    let url = lines.lines().find_map(|line| line.strip_prefix(&digest.hex()))?;
    Some(fetch(&Source::Url(url.trim().into())))
}

fn assert_is_masked(source: &Source) {
    let (Source::Path(address) | Source::Url(address)) = source;
    assert!(masked_text(address.as_bytes()).contains(&"*".repeat(64)), "{address}");
}

async fn store_give_and_collect(space: Space) {
    let long_name = format!("a/{}", "n".repeat(200));
    let link = Entry { path: "c".into(), kind: Kind::Link { target: "b".into() } };
    let entries = [Entry { path: "a".into(), kind: Kind::Folder }, file(&long_name, 700), file("b", 5 << 20), link];
    let contents = noise(700 + (5 << 20));
    let digest = tokio::spawn({
        let (space, entries, contents) = (space.clone(), entries.clone(), contents.clone());
        async move { put(&space, Shape::Folder, &entries, &contents).await }
    });
    let digest = digest.await.unwrap().unwrap();
    let tree = root(&space, digest).await;
    assert!(tree == Root::build(Shape::Folder, &entries, &contents[..], |_, _| Ok(())).unwrap());
    assert_eq!(space.entries(&tree).await.unwrap(), entries);
    for range in [0..contents.len(), 699..(4 << 20) + 701, 9..9] {
        let bytes = read(space.read_contents(&tree, range.start as u64..range.end as u64)).await.unwrap();
        assert!(bytes == contents[range]);
    }
    assert_eq!(space.hold_upload(digest).await.unwrap(), Some(Vec::new()));
    assert_eq!(space.hold_upload(ContentDigest([0; 32])).await.unwrap(), None);
    let empty = space.put_object(Bytes::new()).await.unwrap();
    assert!(matches!(space.object(empty).await, Ok(Some(Object::Archive { size: 0 }))));

    let other = put_file(&space, &noise(40_000)).await;
    let indexes = put_indexes(&space, digest).await;
    let given = space.give(indexes, now()).await.unwrap();
    let Some(Given::Tree(GivenTree { ticket, .. })) = &given else { panic!("no ticket") };
    for wanted in tree.blobs().map(|blob| blob.digest).chain([digest, indexes]) {
        assert_eq!(ContentDigest::of(&fetch_by_ticket(ticket, wanted).unwrap()), wanted);
    }
    assert_eq!(fetch_by_ticket(ticket, other), None);
    assert_is_masked(ticket);

    let Some(Given::Archive(source)) = space.give_as_archive(digest, now()).await.unwrap() else {
        panic!("no archive")
    };
    assert_is_masked(&source);
    let archive = fetch(&source);
    let mut members = tar::Archive::new(&archive[..]);
    let mut unpacked = Vec::new();
    for (member, entry) in members.entries().unwrap().zip(&entries) {
        let mut member = member.unwrap();
        assert_eq!(member.path_bytes(), entry.path);
        std::io::copy(&mut member, &mut unpacked).unwrap();
    }
    assert!(unpacked == contents);
    let as_upload = space.put_object(archive.clone().into()).await.unwrap();
    assert!(read(space.read_archive(as_upload, 5)).await.unwrap() == archive[5..]);
    let Some(Given::Archive(source)) = space.give(as_upload, now()).await.unwrap() else { panic!("no archive") };
    assert_is_masked(&source);

    let key = cache_key("work");
    assert!(space.put_record(&job("one"), &place(), &record(other), Some(&key)).await.unwrap());
    assert_eq!(space.record(&job("one"), &place()).await.unwrap(), Some(record(other)));
    let scope = RecordScope { job_name: "one", job_uid: None, run: None, step: None, index: None };
    let listed = space.records(&scope).await.unwrap();
    assert_eq!(Vec::from_iter(listed.iter().map(|record| (&record.job, &record.place))), [(&job("one"), &place())]);
    assert_eq!(space.cache_entry(key.digest).await.unwrap().unwrap().job, "one");
    space.note_hit(&job("two"), "train", &key).await.unwrap();
    for (asking, last) in [("one", "one"), ("three", "two")] {
        assert_eq!(space.last_run(asking, "train").await.unwrap().unwrap().job, last);
    }

    assert_eq!(space.store.namespaces().await.unwrap(), ["team".into()].into());
    assert_eq!(collect(&space, AT_ONCE, &Named::default()).await.unwrap().items, 3);
    assert!(is_whole(&space, digest).await && is_whole(&space, other).await);
    let usage = space.usage().await.unwrap();
    assert_eq!((usage.jobs[0].bytes, usage.cache_entries, usage.uploads.len()), (usage.cache_bytes, 1, 1));
    assert_eq!((usage.bytes, usage.other_bytes), (usage.cache_bytes + usage.upload_bytes, 0));
    assert!(usage.upload_bytes > archive.len() as u64);
    space.delete_jobs(&[job("one").uid].into()).await.unwrap();
    assert_eq!(collect(&space, AT_ONCE, &Named::default()).await.unwrap().bytes, usage.cache_bytes);

    space.store.expire_tickets(now() + Duration::from_secs(5 * 3600)).await.unwrap();
    assert!(fetch_by_ticket(ticket, digest).is_some());
    space.store.expire_tickets(now() + Duration::from_secs(7 * 3600)).await.unwrap();
    assert!(fetch_by_ticket(ticket, digest).is_none());
}

#[tokio::test]
async fn a_folder_stores_gives_and_collects() {
    let dir = Workdir::default();
    store_give_and_collect(in_folder(&dir)).await;
    let mode = |name| fs::metadata(dir.path.join("store").join(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["objects", "archives", "tickets"].map(mode), [0o700, 0o700, 0o711]);
}

#[tokio::test]
#[ignore = "starts an S3 server; the folder's test runs the same steps"]
async fn a_bucket_stores_gives_and_collects() {
    let dir = Workdir::default();
    let server = testbed::S3::start(&dir);
    let [(_, key), (_, secret)] = testbed::S3_KEYS;
    let bucket =
        AmazonS3Builder::new().with_bucket_name("bucket").with_access_key_id(key).with_secret_access_key(secret);
    let bucket = bucket.with_allow_http(true).with_endpoint(format!("http://127.0.0.1:{}", server.port));
    store_give_and_collect(space_in(Store::of_bucket(bucket.build().unwrap()))).await;
}

#[tokio::test]
async fn a_ticket_is_secret_and_is_shared_within_its_hour() {
    let dir = Workdir::default();
    let space = in_folder(&dir);
    let digest = put_file(&space, b"code").await;
    let give = async |space: &Space, minute: i64| space.give(digest, Moment(minute * 60_000)).await.unwrap().unwrap();
    let (first, concurrent) = tokio::join!(give(&space, 1), give(&space, 59));
    assert!(first == concurrent && first == give(&space, 30).await);
    assert!(first != give(&space, 60).await && first != give(&in_folder(&dir), 1).await);
}

#[tokio::test]
async fn the_archive_of_a_tree_counts_and_expires_a_day_after_it_was_made() {
    let dir = Workdir::default();
    let mut space = Space { quota: Some(1 << 20), ..in_folder(&dir) };
    let digest = put_file(&space, &noise(700 << 10)).await;
    space.hold_upload(digest).await.unwrap();
    assert!(matches!(space.give_as_archive(digest, now()).await, Err(StoreError::QuotaFull(_))));
    space.quota = Some(3 << 19);
    let freed_after = async |hours: u32| {
        age(&dir.path.join("store/archives"), DAY / 24 * hours);
        collect(&space, Occasion::Routine, &Named::default()).await.unwrap().bytes
    };
    for _ in 0..2 {
        assert!(space.give_as_archive(digest, now()).await.unwrap().is_some());
        assert_eq!(freed_after(22).await, 0);
    }
    assert!(!space.has_room(700 << 10).await.unwrap());
    assert_eq!(freed_after(2).await, (700 << 10) + 3 * 512);
    assert!(space.has_room(700 << 10).await.unwrap() && is_whole(&space, digest).await);
}

#[tokio::test]
async fn an_upload_of_an_earlier_release_is_found() {
    let dir = Workdir::default();
    let space = in_folder(&dir);
    let digest = ContentDigest::of(b"archive");
    dir.write(&format!("store/uploads/team.{}.tar", digest.hex()), "archive");
    assert_eq!(space.hold_upload(digest).await.unwrap(), Some(Vec::new()));
    let Some(Given::Archive(source)) = space.give(digest, now()).await.unwrap() else { panic!("no archive") };
    assert_eq!(fetch(&source), b"archive");
    assert_eq!(space.usage().await.unwrap().bytes, 7);
}

#[tokio::test]
async fn what_is_cut_short_or_older_than_the_namespace_is_missing_and_is_written_again() {
    let dir = Workdir::default();
    let space = Space { created: now() - DAY, ..in_folder(&dir) };
    let contents = noise(40_000);
    let digest = put_file(&space, &contents).await;
    let tree = root(&space, digest).await;
    let blob = tree.blobs().next().unwrap();
    let harms: [&dyn Fn(&std::path::Path); 2] = [&|path| fs::write(path, "x").unwrap(), &|path| age(path, 2 * DAY)];
    for harm in harms {
        harm(&path_of(&dir, blob.digest));
        assert_eq!(space.hold_upload(digest).await.unwrap(), Some(vec![blob]));
        assert!(space.give(digest, now()).await.unwrap().is_none());
        assert!(space.give_as_archive(digest, now()).await.unwrap().is_none());
        assert!(!space.put_record(&job("one"), &place(), &record(digest), None).await.unwrap());
        harm(&path_of(&dir, digest));
        assert!(space.object(digest).await.unwrap().is_none());
        put_file(&space, &contents).await;
        assert!(is_whole(&space, digest).await);
    }
    fs::write(path_of(&dir, blob.digest), noise(40_000)).unwrap();
    assert!(read(space.read_contents(&tree, 0..1)).await.unwrap_err().to_string().contains("is damaged"));
}

#[tokio::test]
async fn a_missing_mount_is_an_outage_and_is_not_written_to() {
    let dir = Workdir::default();
    let space = in_folder(&dir);
    let digest = put_file(&space, b"code").await;
    fs::remove_dir_all(dir.path.join("store")).unwrap();
    assert!(matches!(space.object(digest).await, Err(StoreError::Unusable(_))));
    assert!(space.note_hit(&job("one"), "train", &cache_key("work")).await.is_err());
    assert!(!dir.path.join("store").exists());
}

#[tokio::test]
async fn sizes_that_are_absurd_or_untrue_are_refused() {
    let dir = Workdir::default();
    let space = in_folder(&dir);
    for size in [usize::MAX, 1 << 41, 5, 3] {
        let refusal = put(&space, Shape::File, &[file("a", size)], b"four").await;
        assert!(matches!(refusal, Err(StoreError::BadTree(_))), "{size}");
    }
}

#[tokio::test]
async fn stalled_sources_keep_no_other_tree_out() {
    let dir = Workdir::default();
    let space = in_folder(&dir);
    let entries = [file("a", 4 << 20)];
    let stall = |_| space.put_tree::<StoreError>(Shape::File, &entries, stream::pending().boxed());
    let contents = noise(1 << 20);
    tokio::select! {
        biased;
        _ = futures::future::join_all((0..7).map(stall)) => panic!("a stalled source has ended"),
        digest = put_file(&space, &contents) => assert!(is_whole(&space, digest).await),
    }
}

#[tokio::test]
async fn a_full_quota_refuses_only_new_bytes_until_room_is_freed() {
    let dir = Workdir::default();
    let space = Space { quota: Some(1 << 20), ..in_folder(&dir) };
    let (first, second) = (noise(700 << 10), noise(700 << 10));
    let digest = put_file(&space, &first).await;
    let refusal = space.put_object(second.clone().into()).await.unwrap_err();
    assert!(matches!(refusal, StoreError::QuotaFull(_)));
    assert!(refusal.to_string().contains("team stores 700Ki of the 1Mi"), "{refusal}");
    let key = UploadKey { namespace: "team".into(), digest };
    let too_large = Arriving { key: key.clone(), size: 400 << 10 };
    assert!(matches!(space.admit_parts(&too_large).await, Err(StoreError::QuotaFull(_))));
    let upload = Arriving { key, size: 300 << 10 };
    for _ in 0..2 {
        space.admit_parts(&upload).await.unwrap();
    }
    space.store.put_part(&upload, 0, noise(300 << 10)).await.unwrap();
    assert!(matches!(space.put_object(noise(100 << 10).into()).await, Err(StoreError::QuotaFull(_))));

    assert_eq!(put_file(&space, &first).await, digest);
    assert!(space.put_record(&job("one"), &place(), &record(digest), Some(&cache_key("work"))).await.unwrap());
    assert!(space.put_record(&job("two"), &place(), &record(digest), Some(&cache_key("more"))).await.unwrap());
    space.delete_jobs(&[job("one").uid].into()).await.unwrap();
    assert_eq!(space.usage().await.unwrap().cache_entries, 1);
    space.clear_cache().await.unwrap();
    assert_eq!(collect(&space, AT_ONCE, &Named::default()).await.unwrap().bytes, 0);
    space.delete_jobs(&[job("two").uid].into()).await.unwrap();
    collect(&space, AT_ONCE, &Named::default()).await.unwrap();
    put_file(&space, &second).await;
}
