//! Carries messages between the engine, the API server, Mesos and the store, badly.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;

use super::audit::{Audit, Namespace};
use super::history::Timeline;
use super::situations::Situation;
use super::store::{RETENTION, Space};
use super::work::{JobWork, Made, step_name};
use crate::images;
use crate::kube::Kube;
use crate::machine::true_clocks;
use crate::mesos::{Mesos, Witness};
use crate::transcript::Transcript;
use gpujob_contract::instructions::{Given, GivenTree, Source};
use gpujob_core::api::JobStatus;
use gpujob_core::engine_io::{Call, Change, Effect, Input, OutputsFound, ReadPurpose, ReferenceRead, WriteError};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::{AgentId, JobUid, TaskId};
use gpujob_core::model::image::Resolution;
use gpujob_core::model::references::{Contents, ReferenceKind, References};
use gpujob_core::model::results::{RecordPlace, UsedArtifact};
use gpujob_core::model::store_requests::{StoreAction, StoreAnswer, StoreFailure, StoreRequest};
use gpujob_core::model::time::{Moment, seconds};
use gpujob_core::plan::policy::Policy;
use gpujob_engine::Engine;
use gpujob_engine::config::Config;

pub const NAMESPACES: [&str; 2] = ["default", "vision"];
const AGENTS: usize = 3;
const FAULTY_TIME: Duration = seconds(240);
const CALM_TIME: Duration = seconds(1800);
/// No request takes longer to reach the store, and no answer to come back.
const LONGEST_DELAY: Duration = seconds(40);

pub struct World {
    pub random: Rng,
    pub now: Moment,
    pub kube: Kube,
    pub audit: Audit,
    /// Every job is a copy of this one, with at most one change.
    pub usual_work: JobWork,
    mesos: Mesos,
    engine: Engine,
    requests: Vec<Request>,
    answers: Vec<Answer>,
    store_trouble: Option<StoreTrouble>,
    /// Out of a thousand messages, how many go wrong.
    fault_rate: u32,
    /// Since this time no write has failed, and the engine has not crashed.
    writes_are_sound_since: Moment,
    has_input: bool,
    transcript: Transcript,
}

struct Request {
    effect: Effect,
    sent: Moment,
    due: Moment,
    /// The engine has given up on the request or has crashed, but the request still takes effect.
    is_abandoned: bool,
}

struct Answer {
    input: Input,
    due: Moment,
}

#[derive(Clone, Copy, PartialEq)]
enum StoreTrouble {
    Away,
    /// The store can still be read.
    Full,
}

pub struct Run {
    pub digest: u64,
    pub reached: BTreeSet<Situation>,
}

fn config() -> Config {
    Config {
        has_store: true,
        image_proxy: Some(images::proxy()),
        policy: Policy::unlimited(),
        ..crate::world::config()
    }
}

fn given(digest: ContentDigest) -> Contents {
    Contents::of_given(&Given::Tree(GivenTree { digest, ticket: Source::Url("ticket".into()) }))
}

impl World {
    /// The cache takes no notice of the `ignored_part` of a key.
    pub fn new(seed: u64, is_traced: bool, ignored_part: Option<&'static str>) -> Self {
        let mut random = Rng::with_seed(seed);
        let now = Moment(1_800_000_000_000);
        let namespace = || Namespace {
            space: Space::ignoring(ignored_part),
            setting: Timeline::new("low".into()),
            token: Timeline::new("token".into()),
            claims: Vec::new(),
        };
        let audit = Audit {
            jobs: Default::default(),
            namespaces: NAMESPACES.map(|name| (name.into(), namespace())).into(),
            pushes: Timeline::new(1),
            executions: Default::default(),
            reached: Default::default(),
            failure_rate: random.choice([0, 10, 25]).unwrap(),
            random: random.fork(),
        };
        let mut world = Self {
            usual_work: JobWork::draw(&mut random),
            fault_rate: random.choice([0, 10, 40, 80]).unwrap(),
            random,
            now,
            kube: Kube::default(),
            audit,
            mesos: Mesos::new(AGENTS, config().roles),
            engine: Engine::new(config(), true_clocks(now)),
            requests: Vec::new(),
            answers: Vec::new(),
            store_trouble: None,
            writes_are_sound_since: now,
            has_input: false,
            transcript: Transcript::new(is_traced),
        };
        for _ in 0..world.random.u8(1..=3) {
            world.create_job();
        }
        world.list();
        world
    }

    pub fn run(mut self) -> Run {
        let until = self.now + FAULTY_TIME;
        let (mut next_action, mut next_fault) = (self.now, self.now + seconds(5));
        while self.now < until {
            self.step();
            if self.now >= next_action {
                self.act_as_a_user();
                next_action = self.now + Duration::from_millis(self.random.u64(..14_000));
            }
            if self.now >= next_fault && self.fault_rate > 0 {
                self.strike();
                next_fault = self.now + Duration::from_millis(self.random.u64(..600_000) / u64::from(self.fault_rate));
            }
        }
        self.finish();
        Run { digest: self.transcript.finish(), reached: self.audit.reached }
    }

    fn finish(&mut self) {
        self.note(|| "the faults stop".into());
        (self.fault_rate, self.store_trouble) = (0, None);
        self.reconnect_agents();
        self.resume_suspended_jobs();
        self.settle("every job to end", |world| {
            let has_ended = world.kube.jobs.values().all(|job| job.deleted.is_none() && job.has_ended());
            has_ended && world.mesos.tasks.is_empty() && world.requests.is_empty()
        });
        self.collect();
        for uid in self.undeleted_jobs() {
            assert_eq!(self.audit.jobs[&uid].status.tasks_to_save().count(), 0, "{uid} still has results to save");
            self.audit.check_failures(&uid);
            self.delete_job(&uid, false);
        }
        self.settle("every job to be gone", |world| world.kube.jobs.is_empty());
    }

    fn settle(&mut self, what: &str, done: impl Fn(&Self) -> bool) {
        let limit = self.now + CALM_TIME;
        let mut next_look = self.now + seconds(120);
        while !done(self) {
            let statuses =
                || Vec::from_iter(self.kube.jobs.values().filter(|job| !job.has_ended()).map(|job| &job.status));
            assert!(self.now < limit, "waited in vain for {what}: {:?} {:#?}", self.mesos.tasks.keys(), statuses());
            self.step();
            if self.now >= next_look {
                self.follow_advice();
                next_look = self.now + seconds(120);
            }
        }
    }

    pub fn note(&self, what: impl FnOnce() -> String) {
        self.transcript.note(true_clocks(self.now), what);
    }

    fn goes_wrong(&mut self) -> bool {
        self.random.u32(..1000) < self.fault_rate
    }

    fn strike(&mut self) {
        let agent = self.random.choice(self.mesos.agents.keys()).unwrap().clone();
        let namespace = self.audit.namespaces.get_mut(NAMESPACES[0]).unwrap();
        let fault = self.random.u8(..24);
        match fault {
            0..4 => self.crash(),
            4 => {
                self.mesos.disconnect();
                self.deliver(Input::Disconnected { why: "cut".into() });
            }
            5 | 6 => self.mesos.partition(&agent, true, &mut self.audit),
            7..10 => self.reconnect_agents(),
            10 => self.lose_agent(&agent),
            11 => self.store_trouble = Some(StoreTrouble::Away),
            12 => self.store_trouble = Some(StoreTrouble::Full),
            13..18 => self.store_trouble = None,
            18 => {
                namespace.space.clear_cache();
                namespace.claims.clear();
            }
            19 => {
                // Several go at once, since a step seldom is about to use any one artifact.
                for _ in 0..8 {
                    namespace.space.lose_an_artifact(&mut self.random);
                }
                namespace.claims.clear();
            }
            _ => self.collect(),
        }
        self.note(|| format!("fault {fault} ({agent})"));
    }

    fn reconnect_agents(&mut self) {
        for agent in Vec::from_iter(self.mesos.agents.keys().cloned()) {
            self.mesos.partition(&agent, false, &mut self.audit);
        }
    }

    /// The agent comes back with an empty disk.
    fn lose_agent(&mut self, agent: &AgentId) {
        self.mesos.reboot(agent, self.now, &mut self.audit);
        self.mesos.tasks_on(agent).for_each(|task_id| self.audit.files_lost(task_id));
    }

    fn crash(&mut self) {
        let is_saving = self.statuses().any(|status| status.tasks_to_save().next().is_some());
        self.audit.reach_if(is_saving, Situation::CrashWhileSaving);
        // Calls that had already left still arrive, before the next subscription.
        for _ in 0..self.random.usize(..=self.mesos.calls.len()) {
            self.serve_call();
        }
        self.mesos.disconnect();
        self.requests.retain(|_| self.random.bool());
        self.requests.iter_mut().for_each(|request| request.is_abandoned = true);
        self.answers.clear();
        self.now = self.now + Duration::from_millis(self.random.u64(..5000));
        self.writes_are_sound_since = self.now;
        self.engine = Engine::new(config(), true_clocks(self.now));
        self.list();
    }

    fn list(&mut self) {
        self.kube.list();
        self.kube.watch.push_back(Input::Quotas(Ok(Vec::new())));
    }

    fn statuses(&self) -> impl Iterator<Item = &JobStatus> {
        self.kube.jobs.values().flat_map(|job| &job.status)
    }

    fn collect(&mut self) {
        for name in NAMESPACES {
            let mut of_jobs = Vec::new();
            for job in self.kube.jobs.values().filter(|job| job.job.namespace == name) {
                let status = job.status.as_ref().unwrap();
                let results = status.steps.iter().flat_map(|step| &step.results);
                let used = results.flat_map(|results| results.used_of_other_jobs.values());
                let uploads =
                    status.recorded_tasks().flat_map(|task| &task.upload).chain(&job.spec.as_ref().unwrap().upload);
                of_jobs.extend(used.chain(uploads).map(|digest| digest.parse::<ContentDigest>().unwrap()));
            }
            // A deleted job's records outlast every request and every write that is on its way.
            let is_kept = |uid: &JobUid| {
                self.kube.jobs.contains_key(uid)
                    || self.audit.jobs[uid].deleted.is_some_and(|deleted| self.now.since(deleted) < RETENTION)
            };
            let namespace = self.audit.namespaces.get_mut(name).unwrap();
            let collected = namespace.space.collect(is_kept, of_jobs, self.now);
            if collected.entries > 0 {
                namespace.claims.clear();
            }
            self.audit.reach_if(collected.entries > 0, Situation::EntryExpired);
            self.audit.reach_if(collected.trees > 0, Situation::TreeCollected);
        }
        self.audit.jobs.keys().for_each(|uid| self.audit.check_store(uid));
    }

    fn step(&mut self) {
        let requests = Vec::from_iter((0..self.requests.len()).filter(|own| self.requests[*own].due <= self.now));
        let answers = Vec::from_iter((0..self.answers.len()).filter(|own| self.answers[*own].due <= self.now));
        let lanes =
            [self.kube.watch.len(), self.mesos.events.len(), self.mesos.calls.len(), requests.len(), answers.len()];
        let lane = self.random.choice(Vec::from_iter((0..lanes.len()).filter(|lane| lanes[*lane] > 0)));
        match lane {
            Some(0) => self.kube.watch.pop_front().into_iter().for_each(|input| self.deliver(input)),
            Some(1) => self.mesos.events.pop_front().into_iter().for_each(|input| self.deliver(input)),
            Some(2) => self.serve_call(),
            Some(3) => {
                let request = self.requests.remove(self.random.choice(requests).unwrap());
                self.serve(request);
            }
            Some(_) => {
                let answer = self.answers.remove(self.random.choice(answers).unwrap());
                self.deliver(answer.input);
            }
            None if self.has_input => {}
            None => self.check_gpus(),
        }
        let is_idle = lane.is_none() && !self.has_input;
        self.now =
            self.now + Duration::from_millis(if is_idle { self.random.u64(300..2000) } else { self.random.u64(1..20) });
        if is_idle || self.random.u8(..8) == 0 {
            self.mesos.tick(self.now, &mut self.audit);
        }
        let is_due = self.engine.next_deadline().is_some_and(|at| at <= true_clocks(self.now).uptime);
        if is_due || self.has_input && self.random.u8(..3) > 0 {
            self.advance();
        }
        if !self.mesos.connected && self.random.bool() && self.engine.lineage().is_some() {
            self.mesos.connect();
        }
    }

    /// While no write is under way, the engine counts the GPUs of the stored tasks that have not ended, and no others.
    fn check_gpus(&mut self) {
        let is_writing = self.requests.iter().any(|request| matches!(request.effect, Effect::Write { .. }));
        let is_saving = self.statuses().flat_map(JobStatus::tasks_to_save).any(|task| task.gpus > 0);
        if !is_saving || is_writing || self.now.since(self.writes_are_sound_since) < LONGEST_DELAY {
            return;
        }
        let live: u64 = self.statuses().flat_map(JobStatus::live_tasks).map(|task| u64::from(task.gpus)).sum();
        let counted: u64 = self.engine.gauges().gpus_by_namespace.values().sum();
        assert!(counted <= live, "{counted} GPUs are counted, and tasks have {live}");
        self.audit.reached.insert(Situation::GpusFreeWhileSaving);
    }

    fn serve_call(&mut self) {
        let Some(call) = self.mesos.calls.pop_front() else { return };
        if self.goes_wrong() && !matches!(call, Call::Suppress) {
            return self.note(|| format!("discarded {call:?}"));
        }
        self.mesos.receive(call, self.now, &mut self.audit, &mut self.random);
    }

    /// Even a sound store is slow at times.
    fn delay_of_store(&mut self) -> Duration {
        let longest = match self.random.u8(..20) {
            0 => LONGEST_DELAY,
            1..4 => seconds(3),
            _ => return Duration::ZERO,
        };
        longest.mul_f32(self.random.f32())
    }

    fn serve(&mut self, request: Request) {
        // The engine holds an offer for this read, so a change now is one between the check and the launch.
        if let Effect::ReadReference(ReferenceRead { namespace, purpose: ReadPurpose::Launch, .. }) = &request.effect
            && self.goes_wrong()
        {
            self.change_reference(namespace);
            self.audit.reached.insert(Situation::ReferenceChangedBeforeLaunch);
        }
        let is_for_store = matches!(request.effect, Effect::AskStore(_));
        self.audit.reach_if(is_for_store && request.is_abandoned, Situation::RequestLandedAfterCrash);
        let failure = if !request.is_abandoned && self.goes_wrong() { failure_of(&request.effect) } else { None };
        if let Some(input) = failure {
            if matches!(input, Input::Written { .. }) {
                self.writes_are_sound_since = self.now;
            }
            if self.random.bool() {
                let due = self.now + self.delay_of_store();
                self.requests.push(Request { due, is_abandoned: true, ..request });
            }
            return self.deliver(input);
        }
        let Some(input) = self.answer(request.effect, request.sent) else { return };
        if request.is_abandoned {
            self.note(|| format!("nobody gets {input:?}"));
        } else if is_for_store {
            let due = self.now + self.delay_of_store();
            self.answers.push(Answer { input, due });
        } else {
            self.deliver(input);
        }
    }

    fn answer(&mut self, effect: Effect, sent: Moment) -> Option<Input> {
        Some(match effect {
            Effect::Write { job, version, change, .. } => {
                let is_current = self.kube.jobs.get(&job.uid).is_some_and(|stored| stored.version == version);
                let result = self.kube.write(&job.uid, version, &change);
                if let (true, Change::Status(status)) = (is_current, &change) {
                    self.audit.status_stored(&job.uid, status, sent);
                }
                Input::Written { result, uid: job.uid }
            }
            Effect::AskStore(request) => {
                let result = self.ask_store(&request);
                self.note(|| format!("the store serves {request:?}"));
                self.audit.check_store(&request.job.uid);
                Input::StoreAnswered { uid: request.job.uid, number: request.number, result }
            }
            Effect::ReadReference(read) => Input::ReferenceRead { result: self.read_reference(&read), read },
            Effect::Archive { task_id, has_failed, .. } => {
                Input::Archived { result: self.archive(&task_id, has_failed), task_id }
            }
            Effect::ReadOutputs { job, sandbox, .. } => {
                let task_id = sandbox.task_id;
                let is_readable = self.mesos.can_read_sandbox(&task_id);
                let files =
                    if is_readable { Ok(Hidden(self.audit.outputs_of(&task_id))) } else { Err("no route".into()) };
                Input::OutputsRead {
                    uid: job.uid,
                    found: OutputsFound { task_id, files, secrets: Ok(References::new()) },
                }
            }
            Effect::ReadLog { job, task_id, .. } => {
                Input::LogRead { uid: job.uid, task_id, logs: Err("no".into()), secrets: Ok(References::new()) }
            }
            Effect::Reread { job } => Input::JobReread(Box::new(self.kube.jobs.get(&job.uid)?.clone())),
            Effect::ReadNamespace { namespace } => Input::NamespaceRead { namespace, created: Ok(Moment(0)) },
            Effect::LoadHistory => Input::HistoryLoaded(Ok(Default::default())),
            Effect::StoreHistory(_) => Input::HistoryStored(Ok("1".into())),
            Effect::ListAgents => Input::AgentsListed(Some(self.mesos.report())),
            _ => return None,
        })
    }

    fn ask_store(&mut self, request: &StoreRequest) -> Result<StoreAnswer, StoreFailure> {
        let StoreRequest { job, action, .. } = request;
        let is_save = matches!(action, StoreAction::Save(_));
        let only_reads = matches!(action, StoreAction::ReadLines(_));
        if self.store_trouble.is_some_and(|trouble| trouble == StoreTrouble::Away || !only_reads) {
            self.audit.reach_if(is_save, Situation::SaveWaitedForStore);
            return Err(StoreFailure::Store("the store is away or full".into()));
        }
        let mut staged = Made::default();
        if let StoreAction::Save(save) = action
            && let Some(sandbox) = &save.sandbox
        {
            staged = self.staged_by(&sandbox.task_id)?;
        }
        let space = &mut self.audit.namespace_of(&job.uid).space;
        match action {
            StoreAction::Save(save) => Ok(space.save(job, save, staged, self.now)),
            StoreAction::Gather(gather) => space.gather(job, gather, self.now),
            StoreAction::LookUp { place, key } => Ok(space.look_up(job, place, key, self.now)),
            StoreAction::ReadLines(artifact) => space.read_lines(*artifact),
            StoreAction::FindEnvironment(_) | StoreAction::SaveEnvironment(_) => panic!("no step here has python"),
        }
    }

    /// An agent removes a sandbox as soon as the task's end is acknowledged.
    fn staged_by(&mut self, task_id: &TaskId) -> Result<Made, StoreFailure> {
        let is_kept = self.mesos.tasks.contains_key(task_id);
        if is_kept && !self.mesos.can_read_sandbox(task_id) {
            self.audit.reached.insert(Situation::SaveWaitedForAgent);
            return Err(StoreFailure::Agent("no route".into()));
        }
        let has_lost_its_files = self.audit.executions[task_id].has_lost_its_files;
        self.audit.reach_if(has_lost_its_files, Situation::StagedFilesLost);
        if !is_kept || has_lost_its_files {
            return Err(StoreFailure::Gone("its agent has no sandbox".into()));
        }
        Ok(self.audit.executions[task_id].inputs.run())
    }

    fn archive(&mut self, task_id: &TaskId, has_failed: bool) -> Result<(), String> {
        if self.store_trouble.is_some() {
            return Err("the store is away or full".into());
        }
        if let Some(execution) = self.audit.executions.get(task_id).filter(|own| has_failed && own.stages_changes) {
            let (uid, step) = (execution.job.clone(), step_name(execution.position));
            let place = RecordPlace { run: execution.run, step, index: execution.index, launch: task_id.launch() };
            self.audit.namespace_of(&uid).space.save_changes_of_failure(&uid, place);
            self.audit.check_store(&uid);
            self.audit.reached.insert(Situation::ChangesOfFailureSaved);
        }
        Ok(())
    }

    fn read_reference(&self, read: &ReferenceRead) -> Result<Option<Contents>, String> {
        let Namespace { space, setting, token, .. } = &self.audit.namespaces[&read.namespace];
        let object = |key: &str, value: &String| Contents {
            version: value.clone(),
            data: Hidden([(key.into(), value.clone().into())].into()),
        };
        let (kind, name) = &read.name;
        Ok(match kind {
            ReferenceKind::ConfigMap => Some(object("SETTING", setting.present())),
            ReferenceKind::Secret => Some(object("TOKEN", token.present())),
            ReferenceKind::Image => {
                Some(Resolution::Digest(format!("sha256:{:064}", self.audit.pushes.present())).into_contents())
            }
            _ if self.store_trouble == Some(StoreTrouble::Away) => return Err("the store is away".into()),
            ReferenceKind::Upload | ReferenceKind::UploadArchive => {
                space.find(&UsedArtifact::Whole(name.parse().unwrap())).map(given)
            }
            ReferenceKind::Artifact => space.find(&UsedArtifact::from_reference_name(name).unwrap()).map(given),
        })
    }

    fn deliver(&mut self, input: Input) {
        self.note(|| match &input {
            Input::JobSeen(job) | Input::Written { result: Ok(job), .. } => {
                format!("<- {} at version {}, generation {}", job.job.uid, job.version, job.generation)
            }
            other => format!("<- {other:?}"),
        });
        self.engine.handle(true_clocks(self.now), input);
        self.has_input = true;
    }

    fn advance(&mut self) {
        self.has_input = false;
        for effect in self.transcript.advance(&mut self.engine, true_clocks(self.now)) {
            match &effect {
                Effect::Call(Call::Answer { launches, .. }) => {
                    launches.iter().for_each(|launch| self.audit.sent(launch))
                }
                Effect::Call(Call::Acknowledge { task, uuid }) if uuid == b"Finished" => {
                    self.audit.success_acknowledged(&task.task_id);
                }
                _ => {}
            }
            match effect {
                Effect::Call(call) => self.mesos.calls.extend(self.mesos.connected.then_some(call)),
                Effect::Notify { .. } | Effect::Measure(_) => {}
                effect => {
                    let delay =
                        if matches!(effect, Effect::AskStore(_)) { self.delay_of_store() } else { Duration::ZERO };
                    self.requests.push(Request { effect, sent: self.now, due: self.now + delay, is_abandoned: false });
                }
            }
        }
    }
}

/// What the engine hears if the request times out.
fn failure_of(effect: &Effect) -> Option<Input> {
    match effect {
        Effect::Write { job, .. } => Some(Input::Written { uid: job.uid.clone(), result: Err(WriteError::Unknown) }),
        Effect::ReadReference(read) => {
            Some(Input::ReferenceRead { read: read.clone(), result: Err("timed out".into()) })
        }
        Effect::AskStore(request) => {
            let result = Err(StoreFailure::Store("timed out".into()));
            Some(Input::StoreAnswered { uid: request.job.uid.clone(), number: request.number, result })
        }
        _ => None,
    }
}
