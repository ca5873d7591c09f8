//! What the released commits stored, as `cargo upgrade-test --save-fixtures` saved it. Those files must never change.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::kube::Kube;
use super::machine::true_clocks;
use super::script::offers;
use super::world::config;
use gpujob_core::api::{
    GpuCronJob, GpuJob, GpuQuota, GpuService, JobPhase, JobStatus, StepStatus, decode_status, pack,
};
use gpujob_core::engine_io::{Call, Cause, Effect, Input, MesosState, StoredHistory, Update};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::{TaskAddress, TaskId, VolumeId};
use gpujob_core::model::matching::Attribute;
use gpujob_core::model::time::{Moment, seconds};
use gpujob_core::plan::policy::Policy;
use gpujob_edges::kubernetes::object::Raw;
use gpujob_engine::Engine;
use gpujob_engine::config::Config;

const FIRST: Release = Release { commit: "02203ac", jobs: 11 };
const SECOND: Release = Release { commit: "188dff8", jobs: 18 };
const RELEASES: [Release; 2] = [FIRST, SECOND];

#[derive(Clone, Copy)]
struct Release {
    commit: &'static str,
    jobs: usize,
}

impl Release {
    /// The files whose names start with `prefix`.
    fn files(self, prefix: &str) -> Vec<String> {
        let folder = format!("{}/../released/{}", env!("CARGO_MANIFEST_DIR"), self.commit);
        let entries = std::fs::read_dir(folder).unwrap().map(Result::unwrap);
        let chosen = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
        chosen.map(|entry| std::fs::read_to_string(entry.path()).unwrap()).collect()
    }

    fn objects<K>(self, prefix: &str) -> impl Iterator<Item = Raw<K>> {
        self.files(prefix).into_iter().map(|text| serde_json::from_str(&text).unwrap())
    }

    fn config_map_value(self, name: &str, key: &str) -> Option<String> {
        let map: Value = serde_json::from_str(self.files(&format!("configmap-{name}")).first()?).unwrap();
        Some(map["data"][key].as_str().unwrap().into())
    }

    fn identity(self, key: &str) -> String {
        self.config_map_value("gpujob-framework", key).unwrap()
    }

    fn history(self) -> StoredHistory {
        let Some(json) = self.config_map_value("gpujob-history", "history.json") else {
            return StoredHistory::default();
        };
        StoredHistory { version: Some("1".into()), history: serde_json::from_str(&json).unwrap() }
    }
}

/// Today's engine on the released objects, with an API server that answers at once.
struct Upgrade {
    now: Moment,
    kube: Kube,
    engine: Engine,
    history: StoredHistory,
    /// The names of the tasks that it has launched.
    launched: Vec<String>,
    /// Every effect that would stop, destroy, create or object to something.
    disturbances: Vec<Effect>,
}

impl Upgrade {
    fn start(release: Release) -> Self {
        let mut kube = Kube::default();
        for job in release.objects::<GpuJob>("gpujob-") {
            kube.restore(*job.decode());
        }
        let now = kube.jobs.values().map(|job| job.created).max().unwrap() + seconds(60);
        kube.list();
        let engine = Engine::new(Config { policy: Policy::unlimited(), ..config() }, true_clocks(now));
        let history = release.history();
        let mut upgrade = Self { now, kube, engine, history, launched: Vec::new(), disturbances: Vec::new() };

        upgrade.give(Input::Quotas(Ok(release.objects("gpuquota-").map(Raw::<GpuQuota>::decode).collect())));
        upgrade.give(Input::CronJobs(release.objects("gpucronjob-").map(Raw::<GpuCronJob>::decode).collect()));
        upgrade.give(Input::Services(release.objects("gpuservice-").map(Raw::<GpuService>::decode).collect()));
        let (framework_id, installation) = (release.identity("frameworkId"), release.identity("installation"));
        upgrade.give(Input::Connected { framework_id, installation });
        upgrade
    }

    fn give(&mut self, input: Input) {
        self.kube.watch.push_back(input);
        while let Some(input) = self.kube.watch.pop_front() {
            self.engine.handle(true_clocks(self.now), input);
            for effect in self.engine.advance(true_clocks(self.now)) {
                self.carry_out(effect);
            }
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Write { job, version, change, .. } => {
                let result = self.kube.write(&job.uid, version, &change);
                self.kube.watch.push_back(Input::Written { uid: job.uid, result });
            }
            Effect::LoadHistory => self.kube.watch.push_back(Input::HistoryLoaded(Ok(self.history.clone()))),
            Effect::StoreHistory(history) => {
                self.history = history;
                self.kube.watch.push_back(Input::HistoryStored(Ok("1".into())));
            }
            Effect::ListAgents => self.kube.watch.push_back(Input::AgentsListed(None)),
            Effect::Call(Call::Answer { launches, releases, .. }) if releases.is_empty() => {
                self.launched.extend(launches.into_iter().map(|launch| launch.name));
            }
            Effect::Call(Call::Answer { .. } | Call::Kill { .. })
            | Effect::CreateJob { .. }
            | Effect::Delete { .. }
            | Effect::Explain { .. } => self.disturbances.push(effect),
            _ => {}
        }
    }

    /// Reports this state for every live task.
    fn report(&mut self, state: MesosState) {
        for status in self.statuses().values() {
            for task in status.live_tasks() {
                let task = TaskAddress { task_id: task.id.clone(), agent_id: task.agent_id.clone() };
                let update = Update {
                    task,
                    state,
                    cause: Cause::Command,
                    message: Hidden::default(),
                    at: None,
                    uuid: Some(vec![1]),
                    health: Default::default(),
                    report: None,
                };
                self.give(Input::Update(update));
            }
        }
    }

    /// Ten seconds pass, and an agent that is large enough for anything makes an offer.
    fn offer(&mut self, gpu_model: &str) {
        self.now = self.now + seconds(10);
        let Input::Offers(mut offers) = offers(1) else { unreachable!() };
        offers[0].attributes = Arc::new([("gpu_model".into(), Attribute::Values(vec![gpu_model.into()]))].into());
        self.give(Input::Offers(offers));
    }

    fn statuses(&self) -> BTreeMap<String, JobStatus> {
        self.kube.jobs.values().map(|job| (job.job.name.clone(), job.status.clone().unwrap())).collect()
    }
}

#[test]
fn every_stored_status_is_read_whole_and_written_back_unchanged() {
    RELEASES.into_iter().for_each(assert_statuses_round_trip);
}

fn assert_statuses_round_trip(release: Release) {
    let files = release.files("gpujob-");
    assert_eq!(files.len(), release.jobs);
    for text in files {
        let object: Value = serde_json::from_str(&text).unwrap();
        let status = decode_status(&object["status"].to_string()).unwrap();
        assert_eq!(status.records, status.count_records());
        for task in status.live_tasks() {
            assert_eq!(task.id.job().unwrap(), object["metadata"]["uid"]);
        }
        if let Some(id) = status.volume().and_then(|volume| volume.volume_id.as_ref()) {
            let parsed = VolumeId::parse(id).unwrap();
            assert_eq!((&parsed.to_string(), parsed.installation), (id, release.identity("installation")));
        }
        assert_eq!(serde_json::json!(pack(status)), object["status"]);
    }
}

#[test]
fn released_jobs_keep_their_digests_and_tasks_and_nothing_runs_again() {
    RELEASES.into_iter().for_each(assert_nothing_changes);
}

fn assert_nothing_changes(release: Release) {
    let mut upgrade = Upgrade::start(release);
    for _ in 0..20 {
        upgrade.report(MesosState::Running);
        upgrade.offer("a100");
    }
    assert_eq!(upgrade.launched, Vec::<String>::new());
    assert!(upgrade.disturbances.is_empty(), "{:?}", upgrade.disturbances);

    let today = upgrade.statuses();
    let essence = |step: &StepStatus| {
        let tasks: Vec<TaskId> = step.tasks.iter().map(|task| task.id.clone()).collect();
        let digests = (step.work_hash.clone(), step.settings_hash.clone(), step.values_hash.clone());
        let results = (step.completed_indexes.clone(), step.failed_indexes.clone(), step.outputs.clone());
        (step.phase, step.attempts, tasks, digests, results)
    };
    for job in release.objects("gpujob-").map(Raw::<GpuJob>::decode) {
        let (before, after) = (job.status.unwrap(), &today[&job.job.name]);
        assert_eq!((before.phase, before.launches, &before.workspace), (after.phase, after.launches, &after.workspace));
        assert_eq!(
            Vec::from_iter(before.steps.iter().map(essence)),
            Vec::from_iter(after.steps.iter().map(essence)),
            "{}",
            job.job.name
        );
    }
}

/// A finished job is not planned again until its spec changes, so only an edit shows whether its digests still match.
#[test]
fn a_harmless_edit_of_a_released_job_runs_nothing() {
    RELEASES.into_iter().for_each(assert_a_harmless_edit_runs_nothing);
}

fn assert_a_harmless_edit_runs_nothing(release: Release) {
    let mut upgrade = Upgrade::start(release);
    let before = upgrade.statuses();
    for uid in upgrade.kube.jobs.keys().cloned().collect::<Vec<_>>() {
        upgrade.kube.change(&uid, |job| {
            job.generation += 1;
            job.spec.as_mut().unwrap().priority = Some(77);
        });
    }
    upgrade.offer("a100");
    upgrade.offer("a100");
    assert_eq!(upgrade.launched, Vec::<String>::new());
    assert!(upgrade.disturbances.is_empty(), "{:?}", upgrade.disturbances);
    let digests = |status: &JobStatus| {
        Vec::from_iter(status.steps.iter().map(|step| (step.work_hash.clone(), step.settings_hash.clone())))
    };
    for (name, after) in upgrade.statuses() {
        assert_eq!(after.observed_generation, before[&name].observed_generation + 1, "{name}");
        assert_eq!((after.phase, digests(&after)), (before[&name].phase, digests(&before[&name])), "{name}");
    }
}

#[test]
fn released_jobs_carry_on_with_just_the_work_that_was_left() {
    let of_second = ["default/workflow/infer/0", "default/workflow/infer/1", "team/neighbour/second"];
    for (release, further_launches) in [(FIRST, &[][..]), (SECOND, &of_second)] {
        let mut upgrade = Upgrade::start(release);
        upgrade.report(MesosState::Finished);
        upgrade.offer("h100");
        upgrade.launched.sort();
        // The job with a volume waits for that volume's agent, the suspended one for its owner, and the one with an
        // upload for the store.
        let mut expected: Vec<String> = (34..40).map(|index| format!("default/array/first/{index}")).collect();
        expected.extend(["default/pending/first".into(), "default/shared/third".into()]);
        expected.extend(further_launches.iter().map(ToString::to_string));
        assert_eq!(upgrade.launched, expected);

        upgrade.report(MesosState::Finished);
        let statuses = upgrade.statuses();
        for name in ["array", "nodes", "pending", "running", "shared"] {
            assert_eq!(statuses[name].phase, Some(JobPhase::Succeeded), "{name}");
        }
    }
}

#[test]
fn a_released_history_is_read_whole_and_added_to() {
    let stored: Value =
        serde_json::from_str(&SECOND.config_map_value("gpujob-history", "history.json").unwrap()).unwrap();
    let read = serde_json::json!(SECOND.history().history);
    for field in ["countedUntil", "averageGpus", "gpuSeconds", "quarantines"] {
        assert_eq!(read[field], stored[field]);
    }
    for (rule, value) in stored["rules"].as_object().unwrap() {
        assert_eq!(&read["rules"][rule], value);
    }

    let mut upgrade = Upgrade::start(SECOND);
    for _ in 0..10 {
        upgrade.report(MesosState::Running);
        upgrade.offer("a100");
    }
    let of_the_day = |history: &StoredHistory| history.history.gpu_seconds.values().next().unwrap()["default"].clone();
    let (before, after) = (of_the_day(&SECOND.history()), of_the_day(&upgrade.history));
    assert!(after["a100"] >= before["a100"] && after.values().sum::<u64>() > before["a100"], "{after:?}");
}
