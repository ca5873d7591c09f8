//! Python environments, on agents of several platforms, under edits, crashes and a store that loses trees.
//!
//! A number stands for a list of packages. It comes from the step's ConfigMap if it has one, and else from its upload.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;

use crate::expected::Fate;
use crate::kube::Kube;
use crate::machine::true_clocks;
use crate::mesos::{Mesos, Witness};
use crate::paths::Path;
use crate::transcript::Transcript;
use crate::{has_usual_seeds, run_seeds};
use gpujob_contract::instructions::{Given, GivenTree, Instructions, Source};
use gpujob_contract::python::Platform;
use gpujob_core::api::{JobPhase, Reason};
use gpujob_core::engine_io::{Effect, Input, ReferenceRead, TaskLaunch};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::{TaskId, VolumeId};
use gpujob_core::model::offer::sum_pieces;
use gpujob_core::model::outputs::Output;
use gpujob_core::model::program::Work;
use gpujob_core::model::python::Environments;
use gpujob_core::model::references::{Contents, ReferenceKind, References};
use gpujob_core::model::results::UsedArtifact;
use gpujob_core::model::store_requests::{StoreAction, StoreAnswer, StoreFailure};
use gpujob_core::model::time::{Moment, seconds};
use gpujob_engine::Engine;
use gpujob_engine::config::Config;

const JOBS: usize = 4;
const LIST: &str = "requirements.txt";
/// uv cannot install this list.
const IMPOSSIBLE: u8 = 3;

#[derive(Clone)]
struct Built {
    packages: u8,
    versions: ContentDigest,
    platform: Platform,
}

#[derive(Default)]
struct Audit {
    /// How many platforms the agents have among them.
    platforms: u8,
    built: BTreeMap<ContentDigest, Built>,
    /// By the build's task.
    staged: BTreeMap<TaskId, ContentDigest>,
    /// By a step's name and its packages.
    versions_run: BTreeMap<(String, u8), BTreeSet<ContentDigest>>,
    reached: BTreeSet<&'static str>,
}

fn upload(packages: u8, code: u8) -> ContentDigest {
    let mut digest = [code; 32];
    digest[0] = packages;
    ContentDigest(digest)
}

fn instructions(launch: &TaskLaunch) -> &Instructions {
    let Work::Step(instructions) = &launch.program.0.work else { panic!("an entrypoint") };
    instructions
}

/// Gives `None` for a task that finds its upload in a workspace.
fn packages_of(instructions: &Instructions) -> Option<u8> {
    let of_file = instructions.contents.files.iter().find(|file| file.path == LIST).map(|file| file.content[0]);
    of_file.or_else(|| match &instructions.contents.upload.as_ref()?.present {
        Given::Tree(tree) => Some(tree.digest.0[0]),
        Given::Archive(_) => None,
    })
}

impl Audit {
    fn platform_of(&self, launch: &TaskLaunch) -> Platform {
        let agent = launch.task.agent_id.bytes().last().unwrap();
        format!("cpython-3.{}-x86_64-musl", agent % self.platforms).try_into().unwrap()
    }

    fn fitting(&self, launch: &TaskLaunch) -> Option<&Built> {
        let environments = &instructions(launch).program.as_ref()?.python.as_ref()?.environments;
        assert!(!environments.is_empty(), "{} has no environment", launch.name);
        let own = environments.iter().find(|environment| environment.platform == self.platform_of(launch))?;
        Some(&self.built[&own.tree.digest])
    }
}

impl Witness for Audit {
    fn lacks_platform(&mut self, launch: &TaskLaunch) -> bool {
        launch.attempt > 0 && self.fitting(launch).is_none()
    }

    fn started(&mut self, launch: &TaskLaunch, _: Moment) -> Option<Fate> {
        let instructions = instructions(launch);
        if launch.attempt > 0 {
            let built = self.fitting(launch).unwrap().clone();
            assert!(
                packages_of(instructions).is_none_or(|own| own == built.packages),
                "{} has stale packages",
                launch.name
            );
            let step = Vec::from_iter(launch.name.split('/').take(3)).join("/");
            self.versions_run.entry((step, built.packages)).or_default().insert(built.versions);
        } else if instructions.program.is_some() {
            assert!(!sum_pieces(&launch.pieces).has_gpus() && launch.volume.is_none(), "a build holds too much");
            let packages = packages_of(instructions).unwrap();
            if packages == IMPOSSIBLE {
                self.reached.insert("a build has failed");
                return Some(Fate::Failed);
            }
            // Each resolution finds newer versions, unless it is held to earlier ones.
            let digest = ContentDigest::of(launch.task.task_id.as_bytes());
            let earlier = instructions.contents.uses.first().map(|used| used.tree.digest);
            self.reached.extend(earlier.map(|_| "a build for a further platform"));
            let versions = earlier.unwrap_or(ContentDigest::of(&digest.0));
            self.built.insert(digest, Built { packages, versions, platform: self.platform_of(launch) });
            self.staged.insert(launch.task.task_id.clone(), digest);
        }
        Some(Fate::Succeeded)
    }

    fn killed(&mut self, _: &TaskId, _: Moment) {}
    fn ended(&mut self, _: &TaskId, _: Fate) {}
    fn cut_off(&mut self, _: &TaskId) {}
    fn destroyed(&mut self, _: &VolumeId) {}
    fn reach(&mut self, _: Path) {}

    fn outputs_of(&self, _: &TaskId) -> BTreeMap<String, Output> {
        BTreeMap::new()
    }
}

struct World {
    random: Rng,
    now: Moment,
    kube: Kube,
    mesos: Mesos,
    engine: Engine,
    audit: Audit,
    transcript: Transcript,
    requests: Vec<Effect>,
    cache: BTreeMap<ContentDigest, Environments>,
    lost: BTreeSet<ContentDigest>,
    /// The packages that the ConfigMap lists.
    listed: u8,
    saves: usize,
    faults_end: Moment,
}

fn config() -> Config {
    Config { has_store: true, ..crate::world::config() }
}

impl World {
    fn new(seed: u64, is_traced: bool) -> Self {
        let (mut random, now, mut kube) = (Rng::with_seed(seed), Moment(1_800_000_000_000), Kube::default());
        for number in 0..JOBS {
            let mut spec = json!({
                "upload": upload(random.u8(..2) + 2 * u8::from(random.u8(..8) == 0), random.u8(..)),
                "defaults": {"python": {"requirements": LIST}, "resources": {"gpu": 1}},
                "steps": [{"name": "a", "script": "a"}, {"name": "b", "script": "b", "needs": []}],
            });
            match random.u8(..7) {
                0 | 1 => spec["steps"][0]["array"] = json!({"count": 6}),
                2 => spec["steps"][0]["nodes"] = json!(2),
                3 => spec["workspace"] = json!({"size": "10Mi"}),
                4 => spec["steps"][1]["files"] = json!([{"configMap": "list"}]),
                5 => spec["steps"][1]["cache"] = json!(true),
                _ => {}
            }
            kube.create(&format!("job{number}"), serde_json::from_value(spec).unwrap(), now);
        }
        let mut world = Self {
            audit: Audit { platforms: random.u8(1..=3), ..Audit::default() },
            random,
            now,
            kube,
            mesos: Mesos::new(3, config().roles),
            engine: Engine::new(config(), true_clocks(now)),
            transcript: Transcript::new(is_traced),
            requests: Vec::new(),
            cache: BTreeMap::new(),
            lost: BTreeSet::new(),
            listed: 0,
            saves: 0,
            faults_end: now,
        };
        world.restart();
        world
    }

    fn restart(&mut self) {
        self.mesos.disconnect();
        self.requests.clear();
        self.engine = Engine::new(config(), true_clocks(self.now));
        self.kube.list();
        self.kube.watch.push_back(Input::Quotas(Ok(Vec::new())));
    }

    fn strike(&mut self) {
        let agent = self.random.choice(self.mesos.agents.keys()).unwrap().clone();
        let job = format!("job{}", self.random.usize(..JOBS));
        let new_upload = upload(self.random.u8(..3), self.random.u8(..)).to_string();
        match self.random.u8(..9) {
            0 | 1 => self.restart(),
            2 => self.mesos.partition(&agent, self.random.bool(), &mut self.audit),
            3 => self.mesos.reboot(&agent, self.now, &mut self.audit),
            4 => self.listed = self.random.u8(..3),
            5 => self.lost.extend(self.random.choice(self.audit.built.keys())),
            6 => self.cache.clear(),
            _ => drop(self.kube.change(&job, |job| {
                job.generation += 1;
                job.spec.as_mut().unwrap().upload = Some(new_upload);
            })),
        }
    }

    fn step(&mut self) {
        let input = match self.random.u8(..4) {
            0 => self.kube.watch.pop_front(),
            1 => self.mesos.events.pop_front(),
            2 if !self.requests.is_empty() => {
                let request = self.requests.remove(self.random.usize(..self.requests.len()));
                self.answer(request)
            }
            _ => {
                if let Some(call) = self.mesos.calls.pop_front() {
                    self.mesos.receive(call, self.now, &mut self.audit, &mut self.random);
                }
                None
            }
        };
        let waiting = self.kube.watch.len() + self.mesos.events.len() + self.mesos.calls.len() + self.requests.len();
        let is_idle = waiting == 0 && input.is_none();
        self.now = self.now + Duration::from_millis(if is_idle { 500 } else { 2 });
        if is_idle {
            self.mesos.tick(self.now, &mut self.audit);
        }
        if !self.mesos.connected && self.engine.lineage().is_some() {
            self.mesos.connect();
        }
        let now = true_clocks(self.now);
        let is_due = input.is_some() || self.engine.next_deadline().is_some_and(|at| at <= now.uptime);
        if let Some(input) = input {
            self.transcript.note(now, || format!("<- {input:?}"));
            self.engine.handle(now, input);
        }
        if is_due {
            for effect in self.transcript.advance(&mut self.engine, now) {
                match effect {
                    Effect::Call(call) => self.mesos.calls.push_back(call),
                    other => self.requests.push(other),
                }
            }
        }
    }

    fn answer(&mut self, effect: Effect) -> Option<Input> {
        Some(match effect {
            Effect::Write { job, version, change, .. } => {
                Input::Written { result: self.kube.write(&job.uid, version, &change), uid: job.uid }
            }
            Effect::AskStore(request) => {
                let result = self.ask_store(request.action);
                Input::StoreAnswered { uid: request.job.uid, number: request.number, result }
            }
            Effect::ReadReference(read) => Input::ReferenceRead { result: Ok(self.read(&read)), read },
            Effect::ReadLog { job, task_id, .. } => {
                Input::LogRead { uid: job.uid, task_id, logs: Err("no".into()), secrets: Ok(References::new()) }
            }
            Effect::Archive { task_id, .. } => Input::Archived { result: Ok(()), task_id },
            Effect::Reread { job } => Input::JobReread(Box::new(self.kube.jobs.get(&job.uid)?.clone())),
            Effect::LoadHistory => Input::HistoryLoaded(Ok(Default::default())),
            Effect::StoreHistory(_) => Input::HistoryStored(Ok("1".into())),
            Effect::ListAgents => Input::AgentsListed(Some(self.mesos.report())),
            _ => return None,
        })
    }

    fn read(&mut self, read: &ReferenceRead) -> Option<Contents> {
        let (kind, name) = &read.name;
        let digest = match (kind, UsedArtifact::from_reference_name(name)) {
            (ReferenceKind::ConfigMap, _) => {
                let data = Hidden([(LIST.into(), vec![self.listed])].into());
                return Some(Contents { version: self.listed.to_string(), data });
            }
            (_, Some(UsedArtifact::Whole(digest))) => digest,
            _ => name.parse().unwrap(),
        };
        if self.lost.contains(&digest) {
            self.audit.reached.insert("a lost environment was asked for");
            return None;
        }
        Some(Contents::of_given(&Given::Tree(GivenTree { digest, ticket: Source::Url("ticket".into()) })))
    }

    fn ask_store(&mut self, action: StoreAction) -> Result<StoreAnswer, StoreFailure> {
        let key_of = |packages: u8| ContentDigest::of(&[packages]);
        match action {
            StoreAction::FindEnvironment(find) => {
                let key = key_of(find.files.get(LIST).map_or(find.upload.unwrap().0[0], |list| list[0]));
                let is_whole = |found: &&Environments| !found.by_platform.values().any(|tree| self.lost.contains(tree));
                Ok(StoreAnswer::Environments { key, found: self.cache.get(&key).filter(is_whole).cloned() })
            }
            StoreAction::SaveEnvironment(save) => {
                let task_id = &save.sandbox.task_id;
                // An agent removes a sandbox as soon as the task's end is acknowledged.
                if !self.mesos.tasks.contains_key(task_id) {
                    return Err(StoreFailure::Gone("no sandbox".into()));
                }
                // A save takes only a moment, so a fault at a random time would seldom meet one.
                if self.now < self.faults_end && self.random.u8(..8) == 0 {
                    let agent = self.mesos.agents.keys().find(|id| self.mesos.tasks_on(id).any(|own| own == task_id));
                    self.mesos.partition(&agent.unwrap().clone(), true, &mut self.audit);
                }
                if !self.mesos.can_read_sandbox(task_id) {
                    self.audit.reached.insert("a save has waited for its agent");
                    return Err(StoreFailure::Agent("no route".into()));
                }
                let digest = self.audit.staged[task_id];
                let built = &self.audit.built[&digest];
                assert_eq!(key_of(built.packages), save.key, "an environment is saved under another key");
                let mut found = save.known.unwrap_or(Environments { versions: built.versions, by_platform: [].into() });
                found.by_platform.insert(built.platform.clone(), digest);
                self.cache.insert(save.key, found.clone());
                self.saves += 1;
                Ok(StoreAnswer::Environments { key: save.key, found: Some(found) })
            }
            StoreAction::LookUp { .. } => Ok(StoreAnswer::Miss { last_run: None }),
            _ => Ok(StoreAnswer::Saved { artifacts: BTreeMap::new(), left_out: None }),
        }
    }

    fn run(&mut self, has_faults: bool) {
        self.faults_end = self.now + seconds(if has_faults { 90 } else { 0 });
        while self.now < self.faults_end {
            let next = self.now + Duration::from_millis(self.random.u64(..8000));
            while self.now < next {
                self.step();
            }
            self.strike();
        }
        for agent in Vec::from_iter(self.mesos.agents.keys().cloned()) {
            self.mesos.partition(&agent, false, &mut self.audit);
        }
        let limit = self.now + seconds(1800);
        while !self.kube.jobs.values().all(|job| job.has_ended()) || !self.mesos.tasks.is_empty() {
            let open =
                || Vec::from_iter(self.kube.jobs.values().filter(|job| !job.has_ended()).flat_map(|job| &job.status));
            assert!(self.now < limit, "waited in vain: {:?} {}", self.mesos.tasks.keys(), json!(open()));
            self.step();
        }
    }
}

#[test]
fn each_task_gets_the_environment_of_its_own_packages_and_that_is_built_once() {
    let reached = Mutex::new(BTreeSet::new());
    run_seeds(60, |seed, is_traced| {
        let mut world = World::new(seed, is_traced);
        let has_faults = seed % 3 > 0;
        world.run(has_faults);
        for job in world.kube.jobs.values() {
            let status = job.status.as_ref().unwrap();
            let is_possible = job.spec.as_ref().unwrap().upload.as_ref().unwrap().parse::<ContentDigest>().unwrap().0
                [0]
                != IMPOSSIBLE;
            assert_eq!(status.phase == Some(JobPhase::Succeeded), is_possible, "{}", json!(status));
            assert!(
                is_possible
                    || status.steps[0].attempts == 0 && status.steps[0].has_reason(&[Reason::EnvironmentFailed])
            );
        }
        if world.lost.is_empty() && world.kube.jobs.values().all(|job| job.generation == 1) && world.listed == 0 {
            assert!(world.audit.versions_run.values().all(|versions| versions.len() == 1), "a step has mixed versions");
        }
        if !has_faults && world.audit.platforms == 1 {
            assert_eq!(world.saves, world.cache.len(), "an environment was built twice");
        }
        reached.lock().unwrap().append(&mut world.audit.reached);
        world.transcript.finish()
    });
    assert!(!has_usual_seeds() || reached.lock().unwrap().len() == 4, "{reached:?}");
}
