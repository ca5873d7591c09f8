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
use serde_json::{Value, json};
use testbed::Workdir;
use testbed::protobuf::{bytes, bytes_field, number};
use tokio::net::TcpListener;

use super::worker::Worker;
use super::{references, requests, save};
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::instructions::Given;
use gpujob_contract::python::{DESCRIPTION_FILE, ENVIRONMENT, MAX_DESCRIPTION_BYTES, VERSIONS};
use gpujob_contract::staging::{LARGE_FILE_BYTES, MANIFEST_FILE, START_FILE, large_file, pack_file};
use gpujob_contract::tree::{Entry, Kind, Root, Shape, encode_listing};
use gpujob_core::api::{Indexes, Reason};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::python::{Declaration, Environments, record_step};
use gpujob_core::model::references::ReferenceKind;
use gpujob_core::model::results::{CacheKey, RecordPlace, UsedArtifact};
use gpujob_core::model::store_requests::{
    FindEnvironment, Gather, Save, SaveEnvironment, SavedOutputs, StoreAction, StoreAnswer, StoreFailure,
};
use gpujob_core::model::task::{LaunchedTask, SandboxAddress, TaskLabel};
use gpujob_core::model::time::Moment;
use gpujob_edges::mesos::http::{Credentials, Http};
use gpujob_edges::store::{BucketSettings, Object, RecordScope, Space, Store};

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
        self.write(MANIFEST_FILE, json!({"trees": [self.stage_tree(0, "model", shape, files)]}).to_string());
    }

    /// Returns what the manifest says of the tree.
    fn stage_tree(&self, position: usize, artifact: &str, shape: &str, files: &[(&str, &[u8])]) -> Value {
        let mut pack = encode_listing(&entries_of(files));
        let tree = json!({"artifact": artifact, "shape": shape, "listing_bytes": pack.len()});
        let mut large_count = 0;
        for (_, content) in files {
            if (content.len() as u64) < LARGE_FILE_BYTES {
                pack.extend(*content);
            } else {
                self.write(&large_file(position, large_count), *content);
                large_count += 1;
            }
        }
        self.write(&pack_file(position), pack);
        tree
    }

    fn stage_environment(&self, description: &[u8], versions: &str) {
        let trees = [
            self.stage_tree(0, ENVIRONMENT, "Folder", &[("a", b"1"), (DESCRIPTION_FILE, description), ("z", b"2")]),
            self.stage_tree(1, VERSIONS, "File", &[("versions.txt", versions.as_bytes())]),
        ];
        self.write(MANIFEST_FILE, json!({"trees": trees}).to_string());
    }

    async fn upload(&self, files: &[(&str, &[u8])]) -> ContentDigest {
        let contents = Vec::from_iter(files.iter().flat_map(|(_, content)| *content).copied());
        let root = Root::build(Shape::Folder, &entries_of(files), &contents[..], |_, _| Ok(())).unwrap();
        self.space.put_object(root.encode().into()).await.unwrap()
    }

    async fn find_environment(&self, upload: ContentDigest) -> Result<StoreAnswer, StoreFailure> {
        let find = FindEnvironment {
            place: environment_place(0),
            declaration: Declaration::Requirements("r.txt".into()),
            basis: key().digest,
            upload: Some(upload),
            files: BTreeMap::new(),
            variables: BTreeMap::new(),
        };
        self.ask(StoreAction::FindEnvironment(find)).await
    }

    async fn save_environment(
        &self,
        launch: u64,
        key: ContentDigest,
        known: Option<Environments>,
    ) -> Result<Environments, StoreFailure> {
        let save = SaveEnvironment { place: environment_place(launch), sandbox: self.address.clone(), key, known };
        match self.ask(StoreAction::SaveEnvironment(save)).await? {
            StoreAnswer::Environments { key: answered, found: Some(found) } if answered == key => Ok(found),
            other => panic!("{other:?}"),
        }
    }

    fn lose(&self, digest: ContentDigest) {
        let hex = digest.hex();
        std::fs::remove_file(format!("{}/objects/team/{}/{hex}", self.folder, &hex[..2])).unwrap();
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

fn entries_of(files: &[(&str, &[u8])]) -> Vec<Entry> {
    let entry = |(path, content): &(&str, &[u8])| Entry {
        path: (*path).into(),
        kind: Kind::File { size: content.len() as u64, is_executable: false },
    };
    files.iter().map(entry).collect()
}

fn environment_place(launch: u64) -> RecordPlace {
    RecordPlace { step: record_step("train"), ..place(None, launch) }
}

fn description(python: &str) -> Vec<u8> {
    json!({"platform": format!("cpython-{python}-x86_64-musl"), "templates": [], "site_packages": "lib"})
        .to_string()
        .into()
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

#[tokio::test]
async fn a_saved_environment_is_found_after_an_edit_of_the_code_and_is_no_result() {
    let mut bed = Bed::new().await;
    let upload = bed.upload(&[("base.txt", b"numpy"), ("main.py", b"1"), ("r.txt", b"-r base.txt")]).await;
    let Ok(StoreAnswer::Environments { key, found: None }) = bed.find_environment(upload).await else {
        panic!("found")
    };
    bed.stage_environment(&description("3.12"), "numpy==2");
    let saved = bed.save_environment(1, key, None).await.unwrap();
    assert_eq!(bed.contents(saved.versions).await, b"numpy==2");
    assert_eq!(Vec::from_iter(saved.by_platform.keys().map(|name| name.as_str())), ["cpython-3.12-x86_64-musl"]);
    bed.agent.lock().unwrap().files.clear();
    assert_eq!(bed.save_environment(1, key, None).await, Ok(saved.clone()));

    bed.job.uid = "second".into();
    let edited = bed.upload(&[("base.txt", b"numpy"), ("main.py", b"22"), ("r.txt", b"-r base.txt")]).await;
    assert_eq!(bed.find_environment(edited).await, Ok(StoreAnswer::Environments { key, found: Some(saved.clone()) }));
    assert!(std::fs::exists(format!("{}/cache/team/hits/{}", bed.folder, key.hex())).unwrap());
    let other = bed.upload(&[("base.txt", b"torch"), ("r.txt", b"-r base.txt")]).await;
    assert!(matches!(bed.find_environment(other).await, Ok(StoreAnswer::Environments { found: None, .. })));

    let usage = bed.space.usage().await.unwrap();
    assert!(usage.cache_entries == 1 && usage.cache_bytes > 0, "{usage:?}");
    assert_eq!(Vec::from_iter(usage.jobs.iter().map(|job| job.bytes)), [usage.cache_bytes; 2]);
    let scope = RecordScope { job_name: "job", job_uid: None, run: None, step: None, index: None };
    assert!(bed.space.records(&scope).await.unwrap().is_empty());
    assert!(!std::fs::exists(format!("{}/cache/team/last-runs", bed.folder)).unwrap());
    assert_eq!(bed.worker.metrics.encode().matches("cache_lookups_total{").count(), 0);

    bed.lose(saved.versions);
    assert_eq!(bed.find_environment(edited).await, Ok(StoreAnswer::Environments { key, found: None }));
}

#[tokio::test]
async fn a_missing_upload_is_waited_for_and_a_missing_file_is_refused() {
    let bed = Bed::new().await;
    assert!(matches!(bed.find_environment(key().digest).await, Err(StoreFailure::Store(_))));
    let answer = bed.find_environment(bed.upload(&[("main.py", b"1")]).await).await;
    assert!(matches!(answer, Err(StoreFailure::Refused { reason: Reason::EnvironmentFailed, .. })), "{answer:?}");
    let archive = bed.space.put_object("an archive".into()).await.unwrap();
    assert!(matches!(bed.find_environment(archive).await, Ok(StoreAnswer::Environments { found: None, .. })));
}

#[tokio::test]
async fn environments_for_other_platforms_join_those_with_the_same_versions() {
    let bed = Bed::new().await;
    let build = async |launch, python, versions, known| {
        bed.stage_environment(&description(python), versions);
        bed.save_environment(launch, key().digest, known).await
    };
    let first = build(1, "3.10", "a==1", None).await.unwrap();
    assert_eq!(build(2, "3.11", "a==1", None).await.unwrap().by_platform.len(), 2);
    let third = build(3, "3.12", "a==1 b==1", Some(first.clone())).await.unwrap();
    assert_eq!((third.versions, third.by_platform.len()), (first.versions, 3));

    bed.lose(*third.by_platform.values().last().unwrap());
    assert_eq!(build(4, "3.13", "a==1", Some(first)).await.unwrap().by_platform.len(), 2);
    assert!(matches!(build(5, "3.14", "a==1", Some(third)).await, Err(StoreFailure::Gone(_))));
    assert_eq!(build(6, "3.14", "a==2", None).await.unwrap().by_platform.len(), 1);
}

#[tokio::test]
async fn a_record_of_another_key_at_the_same_place_is_not_taken_for_the_save() {
    let bed = Bed::new().await;
    bed.stage_environment(&description("3.12"), "a==1");
    bed.save_environment(1, key().digest, None).await.unwrap();
    bed.stage_environment(&description("3.12"), "b==1");
    let saved = bed.save_environment(1, ContentDigest::of(b"other"), None).await.unwrap();
    assert_eq!(bed.contents(saved.versions).await, b"b==1");
}

#[tokio::test]
async fn a_forged_environment_is_refused_and_stays_out_of_the_cache() {
    let bed = Bed::new().await;
    let is_refused = async || {
        let answer = bed.save_environment(1, key().digest, None).await;
        matches!(answer, Err(StoreFailure::Refused { reason: Reason::EnvironmentFailed, .. }))
    };
    let too_large = [description("3.12"), vec![b' '; MAX_DESCRIPTION_BYTES as usize]].concat();
    for forged in [b"{".to_vec(), description("3/../x"), too_large] {
        bed.stage_environment(&forged, "");
        assert!(is_refused().await);
    }
    let versions = bed.stage_tree(1, VERSIONS, "File", &[("versions.txt", b"")]);
    let undescribed = bed.stage_tree(0, ENVIRONMENT, "Folder", &[("a", b"1")]);
    for manifest in [json!({"trees": [undescribed, versions]}), json!({}), json!(1)] {
        bed.write(MANIFEST_FILE, manifest.to_string());
        assert!(is_refused().await, "{manifest}");
    }
    assert_eq!(bed.space.cache_entry(key().digest).await.unwrap(), None);
}
