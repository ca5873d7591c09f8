//! Runs the requests against a folder as the store, and a mock of an agent.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use futures::TryStreamExt;
use serde_json::json;
use testbed::Workdir;
use testbed::protobuf::{bytes, bytes_field, number};
use tokio::net::TcpListener;

use super::worker::Worker;
use super::{references, requests, save};
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::instructions::Given;
use gpujob_contract::staging::{LARGE_FILE_BYTES, MANIFEST_FILE, START_FILE, large_file, pack_file};
use gpujob_contract::tree::{Entry, Kind, encode_listing};
use gpujob_core::api::{Indexes, Reason};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::references::ReferenceKind;
use gpujob_core::model::results::{CacheKey, RecordPlace, UsedArtifact};
use gpujob_core::model::store_requests::{Gather, Save, SavedOutputs, StoreAction, StoreAnswer, StoreFailure};
use gpujob_core::model::task::{LaunchedTask, SandboxAddress, TaskLabel};
use gpujob_core::model::time::Moment;
use gpujob_edges::mesos::http::{Credentials, Http};
use gpujob_edges::store::{BucketSettings, Object, Space, Store};

#[derive(Default)]
struct Agent {
    /// By their paths in the sandbox.
    files: BTreeMap<String, Vec<u8>>,
    /// The answer to every request.
    refusal: Option<(StatusCode, &'static str)>,
    /// How many bytes have been downloaded.
    sent_bytes: usize,
}

type SharedAgent = Arc<Mutex<Agent>>;

fn in_sandbox(path: &str) -> &str {
    path.split_once("/runs/latest/").unwrap().1
}

/// A file named `old` is older than all others, and one named `outside` is a link out of the sandbox.
async fn operator_api(State(agent): State<SharedAgent>, call: Bytes) -> Response {
    let agent = agent.lock().unwrap();
    if let Some(refusal) = agent.refusal {
        return refusal.into_response();
    }
    let path_in =
        |field| Some(in_sandbox(str::from_utf8(bytes_field(bytes_field(&call, field).first()?, 1)[0]).unwrap()));
    if let Some(path) = path_in(5) {
        if path.ends_with("outside") {
            return StatusCode::BAD_REQUEST.into_response();
        }
        let file = &agent.files[path];
        return bytes(8, [number(1, file.len() as u64), bytes(2, file)].concat()).into_response();
    }
    let folder = format!("{}/", path_in(4).unwrap());
    let mut listed = BTreeMap::new();
    for (path, file) in &agent.files {
        let Some(rest) = path.strip_prefix(folder.trim_start_matches('/')) else { continue };
        let (name, mode) = rest.split_once('/').map_or((rest, 0o100_644), |(name, _)| (name, 0o40_755));
        let modified = bytes(4, number(1, if name == "old" { 0 } else { 1_000_000_000 }));
        listed
            .insert(name, bytes(1, [bytes(1, name), number(3, file.len() as u64), modified, number(5, mode)].concat()));
    }
    if listed.is_empty() {
        return StatusCode::NOT_FOUND.into_response();
    }
    bytes(7, Vec::from_iter(listed.into_values()).concat()).into_response()
}

async fn download(State(agent): State<SharedAgent>, Query(query): Query<BTreeMap<String, String>>) -> Vec<u8> {
    let mut agent = agent.lock().unwrap();
    let file = agent.files[in_sandbox(&query["path"])].clone();
    agent.sent_bytes += file.len();
    file
}

struct Bed {
    agent: SharedAgent,
    address: SandboxAddress,
    worker: Worker,
    space: Space,
    job: JobRef,
    folder: String,
    _workdir: Workdir,
}

impl Bed {
    async fn new() -> Self {
        let agent = SharedAgent::default();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let agent_address = listener.local_addr().unwrap().to_string();
        let routes = Router::new().route("/api/v1", post(operator_api)).route("/files/download", get(download));
        tokio::spawn(axum::serve(listener, routes.with_state(agent.clone())).into_future());
        let workdir = Workdir::default();
        let folder = workdir.open_folder("store");
        let settings = BucketSettings { endpoint: None, region: None, ca_file: None, allows_cloud_credentials: false };
        let store = Store::new(&format!("file://{folder}"), settings).unwrap();
        Self {
            agent,
            address: SandboxAddress { agent_address, framework_id: "f".into(), task_id: "u.train.1".into() },
            worker: Worker::new(Http::new(None, Credentials::None).unwrap(), "http", Arc::default()),
            space: Space { store, namespace: "team".into(), created: Moment(0), quota: None },
            job: JobRef { uid: "u".into(), namespace: "team".into(), name: "job".into() },
            folder,
            _workdir: workdir,
        }
    }

    fn write(&self, path: &str, content: impl Into<Vec<u8>>) {
        self.agent.lock().unwrap().files.insert(path.into(), content.into());
    }

    /// Stages these files as the artifact `model`.
    fn stage(&self, shape: &str, files: &[(&str, &[u8])]) {
        let entry = |(path, content): &(&str, &[u8])| Entry {
            path: (*path).into(),
            kind: Kind::File { size: content.len() as u64, is_executable: false },
        };
        let mut pack = encode_listing(&Vec::from_iter(files.iter().map(entry)));
        let trees = json!([{"artifact": "model", "shape": shape, "listing_bytes": pack.len()}]);
        self.write(MANIFEST_FILE, json!({"trees": trees}).to_string());
        let mut large_count = 0;
        for (_, content) in files {
            if (content.len() as u64) < LARGE_FILE_BYTES {
                pack.extend(*content);
            } else {
                self.write(&large_file(0, large_count), *content);
                large_count += 1;
            }
        }
        self.write(&pack_file(0), pack);
    }

    async fn ask(&self, action: StoreAction) -> Result<StoreAnswer, StoreFailure> {
        requests::answer(&self.worker, &self.space, &self.job, &action).await.map_err(|failure| failure.0)
    }

    async fn save(&self, index: Option<u32>, launch: u64) -> Result<StoreAnswer, StoreFailure> {
        let save = Save {
            place: place(index, launch),
            sandbox: Some(self.address.clone()),
            paths: paths(),
            outputs: SavedOutputs::InStatus(BTreeMap::new()),
            upload: None,
            cache_key: if index.is_none() { Some(key()) } else { None },
        };
        self.ask(StoreAction::Save(save)).await
    }

    async fn contents(&self, digest: ContentDigest) -> Vec<u8> {
        let Some(Object::Tree(root)) = self.space.object(digest).await.unwrap() else { panic!("{digest} is no tree") };
        self.space.read_contents(&root, 0..root.content_bytes()).map_ok(Vec::from).try_concat().await.unwrap()
    }

    async fn given(&self, used: UsedArtifact) -> Option<Vec<u8>> {
        let name = (ReferenceKind::Artifact, used.reference_name());
        let Given::Tree(tree) = references::give(&self.worker, &self.space, &name).await.unwrap()? else {
            panic!("no tree")
        };
        Some(self.contents(tree.digest).await)
    }
}

fn place(index: Option<u32>, launch: u64) -> RecordPlace {
    RecordPlace { run: 1, step: "train".into(), index, launch }
}

fn paths() -> BTreeMap<String, String> {
    [("model".into(), "out".into())].into()
}

fn key() -> CacheKey {
    CacheKey { digest: ContentDigest::of(b"key"), parts: BTreeMap::new() }
}

fn model_in(answer: Result<StoreAnswer, StoreFailure>) -> ContentDigest {
    match answer {
        Ok(StoreAnswer::Saved { artifacts, .. } | StoreAnswer::Hit { artifacts, .. }) => artifacts["model"],
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_saved_artifact_is_whole_and_is_found_again_without_the_agent() {
    let bed = Bed::new().await;
    let look_up = || bed.ask(StoreAction::LookUp { place: place(None, 2), key: key() });
    assert_eq!(look_up().await, Ok(StoreAnswer::Miss { last_run: None }));
    let (large, larger) = (vec![1; 1 << 20], vec![2; 5 << 20]);
    let files: [(&str, &[u8]); 6] = [("a", b"1"), ("b", b"22"), ("c", &large), ("d", b""), ("e", &larger), ("f", b"3")];
    bed.stage("Folder", &files);
    let model = model_in(bed.save(None, 1).await);
    assert!(bed.contents(model).await == files.map(|(_, content)| content).concat());

    bed.agent.lock().unwrap().files.clear();
    assert_eq!(model_in(bed.save(None, 1).await), model);
    assert_eq!(model_in(look_up().await), model);
    assert_eq!(bed.space.record(&bed.job, &place(None, 2)).await.unwrap().unwrap().rows[0].launch, 2);
    let metrics = bed.worker.metrics.encode();
    for line in [r#"saved_bytes_total{job_namespace="team"} 6291460"#, r#"cache_lookups_total{result="hit"} 1"#] {
        assert!(metrics.contains(line), "{metrics}");
    }
}

#[tokio::test]
async fn only_an_agent_that_lacks_the_files_makes_them_gone() {
    let bed = Bed::new().await;
    assert!(matches!(bed.save(None, 1).await, Err(StoreFailure::Gone(_))));
    bed.write("stdout", "");
    assert!(matches!(bed.save(None, 1).await, Err(StoreFailure::Gone(why)) if why.contains("manifest")));
    bed.stage("File", &[("a", b"1")]);
    for status in
        [StatusCode::NOT_FOUND, StatusCode::SERVICE_UNAVAILABLE, StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN]
    {
        bed.agent.lock().unwrap().refusal = Some((status, "not now"));
        assert!(matches!(bed.save(None, 1).await, Err(StoreFailure::Agent(_))), "{status}");
    }
}

#[tokio::test]
async fn a_file_of_the_wrong_size_is_refused() {
    let bed = Bed::new().await;
    for path in [pack_file(0), large_file(0, 0)] {
        bed.stage("Folder", &[("a", b"1"), ("b", &[0; 1 << 20])]);
        bed.agent.lock().unwrap().files.get_mut(&path).unwrap().push(0);
        let Err(StoreFailure::Refused { reason, detail }) = bed.save(None, 1).await else { panic!("{path} is saved") };
        assert!(
            reason == Reason::ArtifactInvalid && detail.contains(&format!("{path} has the wrong size")),
            "{detail}"
        );
    }
}

#[tokio::test]
async fn while_the_store_is_away_a_missing_artifact_is_told_and_nothing_is_gone() {
    let bed = Bed::new().await;
    std::fs::remove_dir(&bed.folder).unwrap();
    assert!(matches!(bed.save(None, 1).await, Err(StoreFailure::Store(_))));
    bed.write(MANIFEST_FILE, "{}");
    assert!(matches!(bed.save(None, 1).await, Err(StoreFailure::Refused { reason: Reason::ArtifactMissing, .. })));
}

#[tokio::test]
async fn little_is_pulled_while_the_store_is_away() {
    let bed = Bed::new().await;
    bed.stage("File", &[("a", &vec![1; 1 << 20])]);
    bed.save(None, 1).await.unwrap();
    std::fs::remove_dir_all(&bed.folder).unwrap();
    bed.agent.lock().unwrap().sent_bytes = 0;
    assert!(matches!(bed.save(None, 2).await, Err(StoreFailure::Store(_))));
    assert!(bed.agent.lock().unwrap().sent_bytes < 1000);
}

#[tokio::test]
async fn what_cannot_fit_is_pulled_once_and_not_written_and_only_new_blobs_need_room() {
    let mut bed = Bed::new().await;
    let [a, b, c] = [1, 2, 3].map(|byte| vec![byte; 1 << 20]);
    bed.space.quota = Some(3 << 19);
    bed.stage("Folder", &[("a", &a), ("b", &b), ("same", &b)]);
    for _ in 0..3 {
        let Err(StoreFailure::Store(why)) = bed.save(None, 1).await else { panic!("it is saved") };
        assert!(why.contains("no room for the 2Mi that this needs: namespace team stores 0Ki"), "{why}");
    }
    assert_eq!(bed.agent.lock().unwrap().sent_bytes >> 20, 3);

    bed.space.quota = Some(5 << 19);
    assert!(bed.contents(model_in(bed.save(None, 1).await)).await == [&a[..], &b, &b].concat());
    assert_eq!(bed.agent.lock().unwrap().sent_bytes >> 20, 6);

    bed.space.quota = Some(7 << 19);
    bed.stage("Folder", &[("a", &a), ("b", &b), ("c", &c)]);
    let model = model_in(bed.save(None, 2).await);
    assert!(bed.contents(model).await == [a, b, c].concat());
    bed.space.quota = Some(0);
    assert_eq!(model_in(bed.save(None, 3).await), model);
}

#[tokio::test]
async fn an_array_is_gathered_and_each_index_is_given_its_latest_part() {
    let bed = Bed::new().await;
    for (index, launch, content) in [(0, 1, "stale"), (1, 2, "one"), (0, 3, "a\r\nb\n")] {
        bed.stage("File", &[("model", content.as_bytes())]);
        bed.save(Some(index), launch).await.unwrap();
    }
    let on_record = |index| UsedArtifact::IndexOnRecord {
        job: bed.job.clone(),
        run: 1,
        step: "train".into(),
        index,
        artifact: "model".into(),
    };
    assert_eq!(bed.given(on_record(0)).await.unwrap(), b"a\r\nb\n");
    assert_eq!(bed.given(on_record(2)).await, None);

    let gather = |size| {
        let indexes = Indexes::below(size);
        bed.ask(StoreAction::Gather(Gather {
            run: 1,
            step: "train".into(),
            indexes,
            last_launch: u64::MAX,
            paths: paths(),
            cache_key: None,
        }))
    };
    assert!(matches!(gather(3).await, Err(StoreFailure::Gone(_))));
    let whole = model_in(gather(2).await);
    assert_eq!(model_in(gather(2).await), whole);
    assert_eq!(bed.given(UsedArtifact::IndexOfWhole { whole, index: 1 }).await.unwrap(), b"one");
    assert_eq!(bed.given(UsedArtifact::IndexOfWhole { whole: key().digest, index: 1 }).await, None);

    let first = bed.space.record(&bed.job, &place(None, 3)).await.unwrap().unwrap().rows[0].artifacts["model"];
    assert_eq!(bed.ask(StoreAction::ReadLines(first)).await, Ok(StoreAnswer::Lines(["a".into(), "b".into()].into())));
    assert!(matches!(bed.ask(StoreAction::ReadLines(whole)).await, Err(StoreFailure::Refused { .. })));
}

#[tokio::test]
async fn the_changes_of_a_killed_task_are_taken_from_its_working_directory() {
    let bed = Bed::new().await;
    bed.write(START_FILE, json!({"run": 1, "max_changed_bytes": 20}).to_string());
    for (path, content) in [
        ("old", "no"),
        ("outside", "no"),
        ("runs/1/a b+c", "first "),
        ("runs.txt", "second"),
        ("big", "far too large to fit"),
    ] {
        bed.write(&format!("gpujob-work/{path}"), content);
    }
    let label = TaskLabel { step: "train".into(), index: None, attempt: 1, launch: 1, host: "host".into() };
    let task = LaunchedTask { job: bed.job.clone(), label, sandbox: bed.address.clone() };
    let left_out = save::save_failed_task(&bed.worker, &bed.space, &task).await.unwrap();
    assert!(left_out.unwrap().contains("such as big"));
    let record = bed.space.record(&bed.job, &place(None, 1)).await.unwrap().unwrap();
    assert!(record.has_failed);
    assert_eq!(bed.contents(record.rows[0].changes.unwrap()).await, b"first second");
}
