use super::*;
use crate::store::pins::{Candidate, Pin, Watch};

#[tokio::test]
async fn each_thing_lasts_for_the_retention_time_after_its_last_use() {
    let dir = Workdir::default();
    let space = in_folder(&dir);
    let mut trees = Vec::new();
    for _ in 0..7 {
        trees.push(put_file(&space, &noise(40_000)).await);
    }
    let [of_live, in_status, of_deleted, cached, upload, resent, _unfinished] = trees[..] else { panic!() };
    let indexes = put_indexes(&space, of_live).await;
    for (name, digest, key) in
        [("live", indexes, None), ("deleted", of_deleted, None), ("cached", cached, Some(cache_key("work")))]
    {
        assert!(space.put_record(&job(name), &place(), &record(digest), key.as_ref()).await.unwrap());
    }
    for digest in [upload, resent] {
        space.hold_upload(digest).await.unwrap();
    }
    space.give_as_archive(upload, now()).await.unwrap();
    let cut_off = dir.write("store/objects/team/00/new#1", "");
    let named = Named { jobs: [job("live").uid].into(), digests: [in_status].into() };
    let kept_after = async |days: u32| {
        age(&dir.path.join("store"), days * DAY);
        collect(&space, Occasion::Routine, &named).await.unwrap();
        let mut kept = String::new();
        for digest in &trees {
            kept.push(if is_whole(&space, *digest).await { '+' } else { '-' });
        }
        kept
    };
    assert_eq!(kept_after(0).await, "+++++++");
    assert_eq!(kept_after(29).await, "++++++-");
    space.note_hit(&job("other"), "train", &cache_key("work")).await.unwrap();
    space.hold_upload(resent).await.unwrap();
    assert_eq!(kept_after(2).await, "++-+-+-");
    assert_eq!(space.record(&job("cached"), &place()).await.unwrap(), None);
    assert_eq!(kept_after(31).await, "++-----");
    assert_eq!(space.last_run("cached", "train").await.unwrap(), None);
    assert!(!fs::exists(cut_off).unwrap() && !dir.path.join("store/archives/team").exists());
}

#[tokio::test]
async fn what_is_named_while_a_collector_runs_is_kept() {
    let dir = Workdir::default();
    let space = in_folder(&dir);
    let (artifact, upload) = (put_file(&space, &noise(40_000)).await, put_file(&space, &noise(40_000)).await);
    space.hold_upload(upload).await.unwrap();
    age(&dir.path.join("store"), DAY);
    let meanwhile = async {
        assert_eq!(space.hold_upload(upload).await?, Some(Vec::new()));
        assert!(space.put_record(&job("one"), &place(), &record(artifact), None).await?);
        Ok::<_, StoreError>(Named::default())
    };
    let dropping = Occasion::Request { drops_unnamed_uploads: true };
    assert_eq!(space.store.collect("team", rules(dropping), meanwhile).await.unwrap(), Collected::default());
    age(&dir.path.join("store"), DAY);
    collect(&space, dropping, &Named::default()).await.unwrap();
    assert_eq!([is_whole(&space, artifact).await, is_whole(&space, upload).await], [true, false]);
}

#[tokio::test]
async fn a_collector_spares_what_was_pinned_at_any_time_since_it_began() {
    let dir = Workdir::default();
    let space = in_folder(&dir);
    let mut digests = Vec::new();
    for name in ["before", "between", "still", "never"] {
        digests.push(space.put_object(name.into()).await.unwrap());
    }
    let pin = async |position: usize| Pin::new(&space.store, "team", &[digests[position]].into()).await.unwrap();
    let before = pin(0).await;
    let mut watch = Watch::begin(&space.store, "team").await.unwrap();
    before.release().await;
    pin(1).await.release().await;
    let _still = pin(2).await;
    let candidate = |digest: &ContentDigest| Candidate {
        digest: *digest,
        key: crate::store::keys::object("team", *digest),
        size: 0,
    };
    watch.delete(digests.iter().map(candidate).collect()).await.unwrap();
    assert_eq!(Vec::from_iter(digests.iter().map(|digest| path_of(&dir, *digest).exists())), [true, true, true, false]);
}

#[tokio::test]
async fn a_writer_waits_for_deletions_under_way_but_not_for_a_dead_collector() {
    let dir = Workdir::default();
    let space = in_folder(&dir);
    let contents = noise(40_000);
    let digest = put_file(&space, &contents).await;
    let marker = dir.write("store/collection/team/markers/other.deleting", "");
    let put_record = async || space.put_record(&job("one"), &place(), &record(digest), None).await.unwrap();
    let mut writing = std::pin::pin!(put_record());
    assert!(tokio::time::timeout(Duration::from_millis(300), &mut writing).await.is_err());
    fs::remove_file(path_of(&dir, ContentDigest::of(&contents))).unwrap();
    fs::remove_file(&marker).unwrap();
    assert!(!writing.await);

    put_file(&space, &contents).await;
    fs::write(&marker, "").unwrap();
    age(marker.as_ref(), Duration::from_secs(60));
    assert!(tokio::time::timeout(Duration::from_secs(30), put_record()).await.unwrap());
}

#[tokio::test]
async fn a_record_that_was_accepted_is_whole_whatever_collectors_do_meanwhile() {
    let dir = Workdir::default();
    let space = in_folder(&dir);
    let is_done = std::cell::Cell::new(false);
    let collector = async || {
        while !is_done.get() {
            collect(&space, AT_ONCE, &Named::default()).await.unwrap();
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..30))).await;
        }
    };
    let writer = async {
        let contents = noise(40_000);
        for _ in 0..20 {
            let mut digest = put_file(&space, &contents).await;
            while !space.put_record(&job("one"), &place(), &record(digest), None).await.unwrap() {
                digest = put_file(&space, &contents).await;
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..10))).await;
            assert!(is_whole(&space, digest).await);
            space.delete_jobs(&[job("one").uid].into()).await.unwrap();
        }
        is_done.set(true);
    };
    tokio::join!(collector(), collector(), writer);
}

#[tokio::test]
async fn no_object_is_deleted_while_a_record_or_a_root_cannot_be_read() {
    let dir = Workdir::default();
    let space = in_folder(&dir);
    let (digest, unnamed) = (put_file(&space, &noise(40_000)).await, put_file(&space, b"unnamed").await);
    assert!(space.put_record(&job("one"), &place(), &record(digest), None).await.unwrap());
    for path in [path_of(&dir, digest), dir.path.join("store/records/team/one/one-uid/1/train/-/7")] {
        let whole = fs::read(&path).unwrap();
        fs::write(&path, &whole[..20]).unwrap();
        let error = collect(&space, AT_ONCE, &Named::default()).await.unwrap_err();
        assert!(error.to_string().contains("is damaged"), "{error}");
        fs::write(&path, whole).unwrap();
        assert!(is_whole(&space, digest).await && is_whole(&space, unnamed).await);
    }
}

#[tokio::test]
async fn a_request_frees_new_results_at_once_and_spares_saves_and_uploads_under_way() {
    let dir = Workdir::default();
    let space = in_folder(&dir);
    let given_up = put_file(&space, &noise(40_000)).await;
    age(&dir.path.join("store"), DAY);
    let mut trees = vec![given_up];
    for _ in 0..3 {
        trees.push(put_file(&space, &noise(40_000)).await);
    }
    let [_, _stopped_by_the_quota, old_upload, slow_upload] = trees[..] else { panic!() };
    for digest in [old_upload, slow_upload] {
        space.hold_upload(digest).await.unwrap();
    }
    age(&dir.path.join("store"), DAY);
    space.renew_hold(slow_upload, now()).await.unwrap();
    let (result, not_yet_held) = (put_file(&space, &noise(40_000)).await, put_file(&space, &noise(40_000)).await);
    trees.extend([result, not_yet_held]);
    assert!(space.put_record(&job("one"), &place(), &record(result), None).await.unwrap());
    let unnamed_bytes = space.bytes_of([given_up, trees[1], not_yet_held].into()).await.unwrap();
    assert_eq!(space.usage().await.unwrap().other_bytes, unnamed_bytes);

    let released = space.delete_jobs(&[job("one").uid].into()).await.unwrap();
    let rules = Rules { now: now(), ..rules(Occasion::Request { drops_unnamed_uploads: true }) };
    let named = async { Ok::<_, StoreError>(Named::default()) };
    space.store.collect_released("team", rules, released, named).await.unwrap();
    let mut kept = String::new();
    for digest in trees {
        kept.push(if is_whole(&space, digest).await { '+' } else { '-' });
    }
    assert_eq!(kept, "---+-+");
}
