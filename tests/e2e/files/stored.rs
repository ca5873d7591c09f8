//! `ls`, `cp` and `status --outputs` on what is in the store. The tests write the records themselves.

use std::collections::BTreeMap;
use std::fs;

use bytes::Bytes;

use crate::harness::*;
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::tree::{Entry, Kind, Shape};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::results::{Record, RecordPlace, Row};
use gpujob_core::model::time::Moment;
use gpujob_edges::store::{BucketSettings, Space, Store, StoreError};

struct Seeder {
    space: Space,
    runtime: tokio::runtime::Runtime,
    job: JobRef,
}

impl Seeder {
    fn new(bed: &Testbed, name: &str, uid: &str) -> Self {
        let settings = BucketSettings { endpoint: None, region: None, ca_file: None, allows_cloud_credentials: false };
        let store = Store::new(bed.folder_store().trim_start_matches("--store="), settings).unwrap();
        Self {
            space: Space { store, namespace: "default".into(), created: Moment(0), quota: None },
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
            job: JobRef { uid: uid.into(), namespace: "default".into(), name: name.into() },
        }
    }

    /// A path that ends with a slash is a folder.
    fn tree(&self, shape: Shape, files: &[(impl AsRef<str>, impl AsRef<[u8]>)]) -> ContentDigest {
        let mut entries = Vec::new();
        let mut contents = Vec::new();
        for (path, bytes) in files {
            let (path, bytes) = (path.as_ref(), bytes.as_ref());
            let file = Kind::File { size: bytes.len() as u64, is_executable: false };
            let kind = if path.ends_with('/') { Kind::Folder } else { file };
            entries.push(Entry { path: path.trim_end_matches('/').into(), kind });
            contents.push(Ok::<_, StoreError>(Bytes::copy_from_slice(bytes)));
        }
        self.runtime.block_on(self.space.put_tree(shape, &entries, futures::stream::iter(contents))).unwrap()
    }

    /// The record is a whole array's if it has several rows.
    fn record(&self, run: u32, step: &str, record: Record) {
        let index = if record.rows.len() == 1 { record.rows[0].index } else { None };
        let launch = record.rows.iter().map(|row| row.launch).max().unwrap();
        let place = RecordPlace { run, step: step.into(), index, launch };
        assert!(self.runtime.block_on(self.space.put_record(&self.job, &place, &record, None)).unwrap());
    }

    /// The artifact `model` is at `out/model.pt`, and has the row's loss as its text.
    fn trained(&self, index: u32, launch: u64, loss: &str) -> Row {
        Row {
            index: Some(index),
            launch,
            value: Some(format!("rate-{index}")),
            outputs: [("loss".into(), loss.into())].into(),
            artifacts: [("model".into(), self.tree(Shape::File, &[("model.pt", loss)]))].into(),
            ..Row::default()
        }
    }
}

fn with_rows(rows: Vec<Row>) -> Record {
    let paths = BTreeMap::from([("model".into(), "out/model.pt".into()), ("table".into(), "data".into())]);
    Record { rows, paths, ..Record::default() }
}

fn read(bed: &Testbed, path: &str) -> String {
    fs::read_to_string(bed.dir.path.join(path)).unwrap()
}

#[test]
fn a_deleted_jobs_results_are_found_by_path_name_index_and_run() {
    let bed = Testbed::start(&[]);
    let _server = bed.server(&[&bed.folder_store()]);
    let seeder = Seeder::new(&bed, "job", "uid-1");
    seeder.record(1, "train", with_rows(vec![seeder.trained(0, 1, "of run 1")]));
    let table = seeder.tree(Shape::Folder, &[("a.csv", "a"), ("b.txt", "b"), ("more/", ""), ("more/c.csv", "c")]);
    let changes = Some(seeder.tree(Shape::Folder, &[("notes", "prepared")]));
    let upload = Some(seeder.tree(Shape::Folder, &[("train.py", "code")]));
    let artifacts = [("table".into(), table)].into();
    seeder.record(2, "prepare", with_rows(vec![Row { launch: 2, artifacts, changes, upload, ..Row::default() }]));
    let without_files = Row { index: Some(3), launch: 3, ..Row::default() };
    seeder.record(2, "train", with_rows(vec![seeder.trained(0, 3, "10"), without_files]));
    seeder.record(2, "train", with_rows(vec![seeder.trained(1, 4, "outdated")]));
    seeder.record(2, "train", with_rows(vec![seeder.trained(1, 6, "9")]));
    let changes = Some(seeder.tree(Shape::Folder, &[("crash", "trace"), ("notes", "failed")]));
    let failed = with_rows(vec![Row { index: Some(2), launch: 5, changes, ..Row::default() }]);
    seeder.record(2, "train", Record { has_failed: true, ..failed });
    let changes = Some(seeder.tree(Shape::Folder, &[("best", "1")]));
    let outputs = [("best".into(), "=1".into())].into();
    seeder.record(2, "pick", with_rows(vec![Row { launch: 7, changes, outputs, ..Row::default() }]));

    for (line, path, text, note) in [
        ("job:best .", "best", "1", "copied 1 file"),
        ("job whole", "whole/best", "1", "from the store only"),
        ("job:out/model.pt . --index 1", "model.pt", "9", "found in the step train"),
        ("job:model . --step train --index 0", "model.pt", "10", ""),
        ("job:model . --run 1 --index 0", "model.pt", "of run 1", ""),
        ("job:model all --all", "all/1/model.pt", "9", "left out indexes 2-3 of train"),
        ("job:crash . --index 2", "crash", "trace", "an attempt that did not succeed"),
        ("job:data/**/*.csv tables", "tables/more/c.csv", "c", "copied 2 files"),
        ("job code --code", "code/train.py", "code", ""),
    ] {
        assert_says(command(&bed, &format!("cp {line}")).exits(0).stderr, &[note]);
        assert_eq!(read(&bed, path), text, "{line}");
    }
    assert_says(command(&bed, "ls job:table").exits(0).text(), &["a.csv", "more/"]);
    bed.dir.write("best", "mine");
    for (line, complaint) in [
        ("job:best .", "differs here"),
        ("job:model .", "add --index N for one index's files, or --all"),
        ("job several --step train", "train is an array"),
        ("job:absent .", "has not stored such a file"),
        ("job:best . --step other", "there is prepare, train, pick"),
        ("other:best .", "no GpuJob"),
    ] {
        assert_says(command(&bed, &format!("cp {line}")).exits(3).stderr, &[complaint]);
    }
    assert_eq!(read(&bed, "best"), "mine");

    let csv = command(&bed, "status job --outputs --sort loss -o csv").exits(0).text();
    assert_eq!(csv, "step,index,value,best,loss\ntrain,1,rate-1,,9\ntrain,0,rate-0,,10\npick,,,'=1,\n");
    assert_eq!(command(&bed, "status job --outputs --sort -loss -o json").exits(0).json()[0]["index"], 0);
    assert_says(command(&bed, "status job --outputs --run 1 --step train").exits(0).text(), &["of run 1"]);
    command(&bed, "status job -o csv").exits(2);

    seeder.record(2, "report", with_rows(vec![Row { launch: 8, changes, ..Row::default() }]));
    seeder.record(2, "notify", with_rows(vec![Row { launch: 9, ..Row::default() }]));
    assert_says(command(&bed, "ls job:best").exits(3).stderr, &["pick, report", "--step"]);

    // A tree is read only through a record that names it.
    let place = json!({"run": 2, "step": "pick", "launch": 7});
    let batch = json!({"listings": [{"uid": "uid-1", "record": place, "digest": table}]}).to_string();
    let path = format!("{}/namespaces/default/gpujobs/job/files", testbed::SERVER_API);
    assert_says(bed.kube.try_kubectl(&["create", "--raw", &path, "-f", "-"], &batch).unwrap_err(), &["does not name"]);
}

#[test]
fn a_record_and_a_listing_that_are_too_large_for_one_answer_arrive_whole() {
    const ROWS: u32 = 10_001;
    const FILES: usize = 22_000;
    let bed = Testbed::start(&[]);
    let _server = bed.server(&[&bed.folder_store()]);
    let seeder = Seeder::new(&bed, "job", "uid-1");
    let row = seeder.trained(0, 1, "1");
    seeder.record(1, "wide", with_rows((0..ROWS).map(|index| Row { index: Some(index), ..row.clone() }).collect()));
    let folder = |index: u32, count: usize| {
        let files = Vec::from_iter((0..count).map(|number| (format!("{index}{number:0200}"), "")));
        let artifacts = [("table".into(), seeder.tree(Shape::Folder, &files))].into();
        Row { index: Some(index), launch: 2, artifacts, ..Row::default() }
    };
    seeder.record(1, "deep", with_rows(vec![folder(0, 1), folder(1, FILES), folder(2, 1), folder(3, FILES)]));
    let listed = command(&bed, "ls job:data/*0 --step deep --all -o json").exits(0).json();
    assert_eq!(
        listed.as_array().unwrap().iter().filter(|entry| entry["path"].as_str().unwrap().contains('/')).count(),
        2 + FILES / 5
    );
    let csv = command(&bed, "status job --outputs --step wide -o csv").exits(0).text();
    assert!(csv.lines().skip(1).map(|line| line.split(',').nth(1).unwrap().parse::<u32>().unwrap()).eq(0..ROWS));
}

#[test]
fn a_copy_from_the_store_goes_on_after_a_cut_and_after_a_kill() {
    const MIB: u64 = 1 << 20;
    let bed = Testbed::start(&[]);
    let _server = bed.server(&[&bed.folder_store()]);
    let seeder = Seeder::new(&bed, "job", "uid-1");
    let mut files = Vec::from_iter((1000..2000).map(|number| (number.to_string(), noise(number))));
    files.push(("large".into(), noise(30 * MIB as usize)));
    let artifacts = [("table".into(), seeder.tree(Shape::Folder, &files))].into();
    seeder.record(1, "a", with_rows(vec![Row { launch: 1, artifacts, ..Row::default() }]));

    let proxy = Proxy::tcp(bed.kube.port);
    let line = format!("--kubeconfig {} cp job:data .", bed.kube.kubeconfig_for(proxy.port, None));
    command(&bed, &line.replace("job:data .", "job:data uncut")).exits(0);
    let uncut_bytes = proxy.passed_bytes();
    proxy.hold_after(MIB);
    let mut first = gpujob_daemon(&bed, "first", &line.split(' ').collect::<Vec<_>>());
    until("a part of it to arrive", || proxy.is_holding());
    proxy.cut();
    until("the command to notice", || first.log().contains("still trying"));
    proxy.hold_after(20 * MIB);
    until("more of it to arrive", || proxy.is_holding());
    first.kill();
    proxy.cut();
    proxy.mend();
    let before = proxy.passed_bytes();
    assert_says(command(&bed, &line).exits(0).stderr, &["going on from what was copied before"]);
    let resumed_bytes = proxy.passed_bytes() - before;
    assert!(resumed_bytes < 25 * MIB && resumed_bytes < uncut_bytes, "{resumed_bytes} of {uncut_bytes}");
    assert_eq!(files_under(&bed, "data").len(), files.len());
    assert!(files.iter().all(|(name, bytes)| fs::read(bed.dir.path.join("data").join(name)).unwrap() == *bytes));
}

#[test]
fn the_store_stands_in_for_a_sandbox_that_is_gone_but_not_with_an_earlier_attempts_files() {
    let (bed, _controller, _server) = with_server(&[]);
    let script = "mkdir out; echo $GPUJOB_ATTEMPT | tee out/model.pt >scratch; test $GPUJOB_ATTEMPT = 2";
    let fields = "artifacts: {model: out/model.pt}, retries: {limit: 1, backoffSeconds: 0}";
    bed.submit("job", &format!("steps: [{{name: a, {fields}, script: '{script}'}}]"));
    bed.ends("job", "Succeeded");
    let seeder = Seeder::new(&bed, "job", bed.kube.job("job").unwrap()["metadata"]["uid"].as_str().unwrap());
    seeder.record(1, "a", with_rows(vec![Row { index: None, ..seeder.trained(0, 1, "1\n") }]));
    command(&bed, "cp job:out/model.pt .").exits(0);
    assert_eq!(read(&bed, "model.pt"), "2\n");

    seeder.record(1, "a", with_rows(vec![Row { index: None, ..seeder.trained(0, 2, "2\n") }]));
    assert!(!command(&bed, "cp job whole").exits(0).stderr.contains("store"));
    assert_eq!(files_under(&bed, "whole"), ["out/model.pt", "scratch"]);
    assert_nothing_left(&bed.master);
    fs::remove_dir_all(bed.agents[0].folder.join("work/slaves")).unwrap();
    assert_says(command(&bed, "cp job stored").exits(0).stderr, &["from the store only"]);
    assert_eq!(files_under(&bed, "stored"), ["out/model.pt"]);
    let dashboard = bed.dashboard(&bed.kube.kubeconfig, &[]);
    assert_says(dashboard.get("/api/jobs/default/job/files?step=a&path=out").unwrap(), &["model.pt"]);
}
