//! What commit 02203ac stored, as `cargo upgrade-test --save-fixtures` saved it. Those files must never change.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::kube::Kube;
use super::machine::true_clocks;
use super::script::offers;
use super::world::config;
use crate::api::{GpuCronJob, GpuQuota, JobPhase, JobStatus, StepStatus, decode_status, pack};
use crate::cluster::object::{Raw, RawJob};
use crate::engine::Engine;
use crate::engine::config::Config;
use crate::engine::io::{Call, Cause, Effect, Input, MesosState, Update};
use crate::model::hidden::Hidden;
use crate::model::ids::{TaskAddress, VolumeId, parse_task_id};
use crate::model::matching::Attribute;
use crate::model::time::{Moment, seconds};
use crate::plan::policy::Policy;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/02203ac");

fn files_of(kind: &str) -> Vec<String> {
    let prefix = format!("{kind}-");
    let entries = std::fs::read_dir(FOLDER).unwrap().map(Result::unwrap);
    let of_kind = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
    of_kind.map(|entry| std::fs::read_to_string(entry.path()).unwrap()).collect()
}

fn identity(key: &str) -> String {
    let map: Value = serde_json::from_str(&files_of("configmap")[0]).unwrap();
    map["data"][key].as_str().unwrap().into()
}

/// Today's engine on the released objects, with an API server that answers at once.
struct Upgrade {
    now: Moment,
    kube: Kube,
    engine: Engine,
    /// The names of the tasks that it has launched.
    launched: Vec<String>,
    /// Every effect that would stop, destroy, create or object to something.
    disturbances: Vec<Effect>,
}

impl Upgrade {
    fn start() -> Self {
        let mut kube = Kube::default();
        for text in files_of("gpujob") {
            kube.restore(*serde_json::from_str::<RawJob>(&text).unwrap().decode());
        }
        let now = kube.jobs.values().map(|job| job.created).max().unwrap() + seconds(60);
        kube.list();
        let engine = Engine::new(Config { policy: Policy::unlimited(), ..config() }, true_clocks(now));
        let mut upgrade = Self { now, kube, engine, launched: Vec::new(), disturbances: Vec::new() };

        let quota: Raw<GpuQuota> = serde_json::from_str(&files_of("gpuquota")[0]).unwrap();
        let cron: Raw<GpuCronJob> = serde_json::from_str(&files_of("gpucronjob")[0]).unwrap();
        upgrade.give(Input::Quotas(Ok(vec![quota.decode()])));
        upgrade.give(Input::CronJobs(vec![cron.decode()]));
        upgrade
            .give(Input::Connected { framework_id: identity("frameworkId"), installation: identity("installation") });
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
    let files = files_of("gpujob");
    assert_eq!(files.len(), 11);
    for text in files {
        let object: Value = serde_json::from_str(&text).unwrap();
        let status = decode_status(&object["status"].to_string()).unwrap();
        assert_eq!(status.records, status.count_records());
        for task in status.live_tasks() {
            assert_eq!(parse_task_id(&task.id).unwrap().0, object["metadata"]["uid"]);
        }
        if let Some(id) = status.volume().and_then(|volume| volume.volume_id.as_ref()) {
            let parsed = VolumeId::parse(id).unwrap();
            assert_eq!((&parsed.to_string(), parsed.installation), (id, identity("installation")));
        }
        assert_eq!(serde_json::json!(pack(status)), object["status"]);
    }
}

#[test]
fn released_jobs_keep_their_digests_and_tasks_and_nothing_runs_again() {
    let mut upgrade = Upgrade::start();
    let released: Vec<_> =
        files_of("gpujob").iter().map(|text| serde_json::from_str::<RawJob>(text).unwrap()).collect();
    for _ in 0..20 {
        upgrade.report(MesosState::Running);
        upgrade.offer("a100");
    }
    assert_eq!(upgrade.launched, Vec::<String>::new());
    assert!(upgrade.disturbances.is_empty(), "{:?}", upgrade.disturbances);

    let today = upgrade.statuses();
    let essence = |step: &StepStatus| {
        let tasks: Vec<String> = step.tasks.iter().map(|task| task.id.clone()).collect();
        let digests = (step.work_hash.clone(), step.settings_hash.clone(), step.values_hash.clone());
        (step.phase, step.attempts, tasks, digests, step.completed_indexes.clone(), step.failed_indexes.clone())
    };
    for job in released.into_iter().map(RawJob::decode) {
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
    let mut upgrade = Upgrade::start();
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
    let mut upgrade = Upgrade::start();
    upgrade.report(MesosState::Finished);
    upgrade.offer("h100");
    upgrade.launched.sort();
    // The job with a volume waits for that volume's agent, and the suspended one for its owner.
    let mut expected: Vec<String> = (34..40).map(|index| format!("default/array/first/{index}")).collect();
    expected.extend(["default/pending/first".into(), "default/shared/third".into()]);
    assert_eq!(upgrade.launched, expected);

    upgrade.report(MesosState::Finished);
    let statuses = upgrade.statuses();
    for name in ["array", "nodes", "pending", "running", "shared"] {
        assert_eq!(statuses[name].phase, Some(JobPhase::Succeeded), "{name}");
    }
}
