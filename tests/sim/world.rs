//! Carries messages between the engine and the models, badly.

use std::sync::Arc;
use std::time::Duration;

use super::archive::Archive;
use super::audit::Audit;
use super::images::{self, MovingTag};
use super::kube::Kube;
use super::machine::{clocks, true_clocks};
use super::mesos::Mesos;
use super::paths::{Path, Paths};
use super::transcript::Transcript;
use gpujob_core::api::{GpuQuotaSpec, JobStatus};
use gpujob_core::engine_io::{Call, Effect, Input, WriteError};
use gpujob_core::model::ids::VolumeId;
use gpujob_core::model::matching::Attribute;
use gpujob_core::model::objects::{JobObject, QuotaObject};
use gpujob_core::model::references::{ReferenceKind, References};
use gpujob_core::model::time::{Jump, Moment, Now, seconds};
use gpujob_core::plan::policy::{Policy, TrustedNamespace};
use gpujob_engine::Engine;
use gpujob_engine::config::{Config, Scheduling};

pub const NAMESPACES: [&str; 3] = ["default", "vision", "language"];
const FAULTY_STEPS: usize = 350;
const CALM_TIME: Duration = seconds(1800);

pub struct World {
    pub random: fastrand::Rng,
    pub now: Moment,
    /// How wrong the engine's wall clock is.
    skew: Jump,
    upsets: Upsets,
    pub kube: Kube,
    pub audit: Audit,
    pub mesos: Mesos,
    /// The jobs have branches, and are edited as such.
    pub has_workflows: bool,
    /// With a proxy, every step has an image.
    pub image_proxy: Option<MovingTag>,
    engine: Engine,
    /// Served in any order.
    requests: Vec<Effect>,
    /// Writes that their sender has given up on, or has died after. They may still land.
    stragglers: Vec<Effect>,
    /// `None` without a store.
    archive: Option<Archive>,
    /// Messages that will be delivered a second time, late.
    echoes: Vec<Input>,
    /// Out of a thousand messages, how many go wrong.
    fault_rate: u32,
    inputs: u64,
    crash_after: u64,
    /// Out of a hundred inputs, how many are followed by another before the engine's next turn.
    burst_rate: u8,
    inputs_since_turn: u32,
    transcript: Transcript,
}

/// What happens to the engine's machine in a run.
#[derive(Clone, Copy, PartialEq)]
enum Upsets {
    Crashes,
    ClockJumps,
    Both,
}

/// What is left of a run.
pub struct Run {
    pub digest: u64,
    pub paths: Paths,
}

pub fn config() -> Config {
    Config {
        unreachable_grace: seconds(4),
        scheduling: Scheduling { reserve_after: seconds(5), ..Scheduling::default() },
        infrastructure_retries: 1000,
        memory_sample_period: None,
        keep_leaked_volumes: seconds(20),
        policy: Policy { trusted_namespaces: vec![TrustedNamespace::All], ..Policy::default() },
        ..Config::default()
    }
}

/// Each namespace has a Unix user of its own, so its first launch waits for the history.
fn config_of_world(roles: Vec<String>, has_store: bool, has_image_proxy: bool) -> Config {
    let policy = Policy { task_users: vec!["{namespace}".parse().unwrap()], ..Policy::default() };
    let image_proxy = has_image_proxy.then(images::proxy);
    Config { roles, has_store, policy, image_proxy, memory_sample_period: Some(seconds(10)), ..config() }
}

pub fn engine(now: Now) -> Engine {
    Engine::new(config(), now)
}

impl World {
    pub fn new(seed: u64, is_traced: bool) -> Self {
        Self::start(seed, is_traced, None)
    }

    pub fn with_image_proxy(seed: u64, is_traced: bool) -> Self {
        Self::start(seed, is_traced, Some(MovingTag::default()))
    }

    fn start(seed: u64, is_traced: bool, image_proxy: Option<MovingTag>) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let now = Moment(1_800_000_000_000);
        let mut roles = config().roles;
        if random.u8(..3) == 0 {
            roles.push("second".into());
        }
        let mut mesos = Mesos::new(random.usize(1..=3), roles.clone());
        let foreign =
            VolumeId { installation: "other".into(), namespace: "default".into(), uid: "theirs".into(), launch: 1 };
        mesos.agents.get_mut("agent-0").unwrap().volumes.insert(foreign, roles[0].clone());
        let has_store = seed % 2 == 1;
        let burst_rate = random.choice([0, 30, 80]).unwrap();
        let mut world = Self {
            random,
            now,
            skew: Jump::default(),
            upsets: Upsets::Crashes,
            kube: Kube::default(),
            audit: Audit::default(),
            mesos,
            has_workflows: seed % 5 >= 3,
            engine: Engine::new(config_of_world(roles, has_store, image_proxy.is_some()), true_clocks(now)),
            image_proxy,
            archive: has_store.then(Archive::default),
            requests: Vec::new(),
            stragglers: Vec::new(),
            echoes: Vec::new(),
            fault_rate: 0,
            inputs: 0,
            crash_after: u64::MAX,
            burst_rate,
            inputs_since_turn: 0,
            transcript: Transcript::new(is_traced),
        };
        for namespace in NAMESPACES {
            if world.random.bool() {
                world.audit.gpu_quotas.insert(namespace.into(), 4);
            }
        }
        if world.random.bool() {
            world.mesos.attributes =
                Arc::new([("gpu_isolation".into(), Attribute::Values(vec!["none".into()]))].into());
        }
        for _ in 0..world.random.u8(1..=4) {
            world.create_job();
        }
        world.list();
        world
    }

    pub fn run_with_faults(mut self) -> Run {
        self.fault_rate = self.random.u32(10..120);
        self.upsets = self.random.choice([Upsets::Crashes, Upsets::Crashes, Upsets::ClockJumps, Upsets::Both]).unwrap();
        // A new engine cannot know that the clock was set after the times in status were written.
        self.audit.may_strike_early = self.upsets == Upsets::Both;
        for _ in 0..FAULTY_STEPS {
            self.step();
            if self.goes_wrong() {
                self.strike();
            }
        }
        self.fault_rate = 0;
        self.outlast_patience_for_outputs();
        self.finish();
        let mut paths = self.audit.paths;
        paths.add(self.kube.paths);
        Run { digest: self.transcript.finish(), paths }
    }

    /// Few partitions last as long by chance as the engine waits for a step's outputs.
    fn outlast_patience_for_outputs(&mut self) {
        let statuses = self.kube.jobs.values().flat_map(|job| &job.status);
        let Some(task) = statuses.flat_map(JobStatus::tasks_to_read).next().cloned() else { return };
        self.mesos.partition(&task.agent_id, true, &mut self.audit);
        let until = self.now + seconds(60);
        while self.now < until {
            self.step();
        }
    }

    /// Returns how many inputs the run took.
    pub fn run_with_crash(mut self, after: u64) -> u64 {
        self.crash_after = after;
        self.finish();
        self.inputs
    }

    fn finish(&mut self) {
        for agent in self.mesos.agents.keys().cloned().collect::<Vec<_>>() {
            self.mesos.partition(&agent, false, &mut self.audit);
        }
        let uids = |world: &Self| world.kube.jobs.keys().cloned().collect::<Vec<_>>();
        // Only where it is needed, since an edit would also wake a job that the engine has forgotten.
        for uid in uids(self) {
            self.mend_spec(&uid);
            if self.kube.jobs[&uid].spec.as_ref().unwrap().suspend == Some(true) {
                self.edit_spec(&uid, |spec| spec.suspend = None);
            }
        }
        self.settle("every job to end", |world| {
            let has_ended = |job: &JobObject| job.deleted.is_none() && job.has_ended();
            world.mesos.tasks.is_empty() && world.kube.jobs.values().all(has_ended)
        });
        self.kube.jobs.iter().for_each(|(uid, job)| self.audit.check_result(uid, job.status.as_ref().unwrap()));
        uids(self).iter().for_each(|uid| self.delete_job(uid, false));
        self.settle("nothing to be left", |world| {
            let volumes = world.mesos.agents.values().flat_map(|agent| &agent.volumes);
            world.kube.jobs.is_empty() && world.mesos.tasks.is_empty() && volumes.count() == 1 && world.mesos.suppressed
        });
    }

    fn settle(&mut self, what: &str, done: impl Fn(&Self) -> bool) {
        let limit = self.now + CALM_TIME;
        while !done(self) {
            assert!(
                self.now < limit,
                "waited in vain for {what}: {:#?}",
                self.kube.jobs.values().map(|job| &job.status).collect::<Vec<_>>()
            );
            self.step();
        }
    }

    fn goes_wrong(&mut self) -> bool {
        self.random.u32(..1000) < self.fault_rate
    }

    fn note(&self, what: impl FnOnce() -> String) {
        self.transcript.note(self.clocks(), what);
    }

    fn strike(&mut self) {
        let agent = self.random.choice(self.mesos.agents.keys()).unwrap().clone();
        let fault = self.random.u8(..14);
        self.note(|| format!("fault {fault} ({agent})"));
        match fault {
            0..=2 if self.upsets == Upsets::ClockJumps => self.set_clock(),
            0 if self.upsets == Upsets::Both => self.set_clock(),
            0..=2 => self.crash(),
            3 => {
                self.mesos.disconnect();
                self.deliver(Input::Disconnected { why: "cut".into() });
            }
            4 => self.mesos.rescind(&agent),
            5..=7 => self.mesos.partition(&agent, fault == 5, &mut self.audit),
            8 => self.mesos.reboot(&agent, self.now, &mut self.audit),
            9 => self.list(),
            10 if self.audit.jobs.len() < 6 => self.create_job(),
            _ => self.act_as_a_user(),
        }
    }

    fn clocks(&self) -> Now {
        clocks(self.now, self.skew)
    }

    fn set_clock(&mut self) {
        let before = self.skew.seconds;
        self.skew.seconds = self.random.choice([-600, 0, 600]).unwrap();
        if self.skew.seconds != before && !self.mesos.tasks.is_empty() {
            self.audit.paths.reach(if self.skew.seconds > before { Path::ClockSetForward } else { Path::ClockSetBack });
        }
    }

    fn crash(&mut self) {
        self.note(|| "crash".into());
        // Calls that had already left still arrive, before the next subscription.
        for _ in 0..self.random.usize(..=self.mesos.calls.len()) {
            self.serve_call();
        }
        self.mesos.disconnect();
        self.stragglers.append(&mut self.requests);
        self.echoes.clear();
        self.now = self.now + Duration::from_millis(self.random.u64(..5000));
        let config = config_of_world(self.mesos.roles.clone(), self.archive.is_some(), self.image_proxy.is_some());
        self.engine = Engine::new(config, self.clocks());
        self.list();
    }

    /// Quotas have a watch of their own, which may be the slower one.
    fn list(&mut self) {
        self.kube.list();
        let mut quotas = Vec::new();
        for (namespace, weight) in NAMESPACES.into_iter().zip(1..) {
            let gpu = self.audit.gpu_quotas.get(namespace).map(|gpus| *gpus as u32);
            let spec = Ok(GpuQuotaSpec { gpu, weight: Some(weight), ..GpuQuotaSpec::default() });
            quotas.push(QuotaObject { namespace: namespace.into(), name: "cap".into(), spec, status: None });
        }
        self.kube.watch.insert(self.random.usize(..=self.kube.watch.len()), Input::Quotas(Ok(quotas)));
    }

    fn is_idle(&self) -> bool {
        self.kube.watch.is_empty()
            && self.requests.is_empty()
            && self.mesos.calls.is_empty()
            && self.mesos.events.is_empty()
    }

    fn step(&mut self) {
        if self.inputs_since_turn > 0 && (self.is_idle() || self.random.u8(..100) >= self.burst_rate) {
            self.advance();
        }
        let idle = self.is_idle();
        self.now =
            self.now + Duration::from_millis(if idle { self.random.u64(500..3000) } else { self.random.u64(1..40) });
        if idle || self.random.u8(..4) == 0 {
            self.mesos.tick(self.now, &mut self.audit);
        }
        if self.engine.next_deadline().is_some_and(|at| at <= self.clocks().uptime) {
            self.advance();
        }
        if !self.mesos.connected && self.random.bool() && self.engine.lineage().is_some() {
            self.mesos.connect();
        }
        let lanes = [
            self.kube.watch.len(),
            self.mesos.events.len(),
            self.mesos.calls.len(),
            self.requests.len(),
            self.stragglers.len() + self.echoes.len(),
        ];
        let input = match self.random.choice((0..lanes.len()).filter(|lane| lanes[*lane] > 0).collect::<Vec<_>>()) {
            Some(0) => self.kube.watch.pop_front().map(|event| self.prune(event)),
            Some(1) => self.mesos.events.pop_front(),
            Some(2) => return self.serve_call(),
            Some(3) => {
                let request = self.requests.swap_remove(self.random.usize(..self.requests.len()));
                self.serve(request)
            }
            Some(_) if self.random.u8(..4) == 0 => {
                self.stragglers.pop().map(|late| self.answer(&late)).map_or_else(|| self.echo(), |_| None)
            }
            _ => None,
        };
        if let Some(input) = input {
            let repeatable =
                matches!(&input, Input::Update(update) if update.uuid.is_some()) || matches!(input, Input::JobSeen(_));
            if repeatable && self.goes_wrong() {
                self.echoes.push(input.clone());
            }
            self.deliver(input);
        }
    }

    /// As an outdated CRD does, and an open watch for a moment after the CRD is updated.
    fn prune(&mut self, mut event: Input) -> Input {
        if let (true, Input::JobSeen(job)) = (self.goes_wrong(), &mut event) {
            job.status.iter_mut().flat_map(|status| &mut status.steps).for_each(|step| step.tasks.clear());
        }
        event
    }

    /// A watch never brings back an object whose removal it has told.
    fn echo(&mut self) -> Option<Input> {
        self.echoes
            .pop()
            .filter(|echo| !matches!(echo, Input::JobSeen(object) if !self.kube.jobs.contains_key(&object.job.uid)))
    }

    fn serve_call(&mut self) {
        let can_be_overtaken = |call: &&Call| matches!(call, Call::Kill { .. } | Call::Reconcile(_));
        let slow = self.mesos.calls.iter().take_while(can_be_overtaken).count();
        let position = self.random.usize(..=slow.min(self.mesos.calls.len().saturating_sub(1)));
        if let Some(call) = self.mesos.calls.remove(position) {
            // Nothing shows the engine that a SUPPRESS was lost, and it costs only declined offers.
            if self.goes_wrong() && !matches!(call, Call::Suppress) {
                return self.note(|| format!("discarded {call:?}"));
            }
            self.mesos.receive(call, self.now, &mut self.audit, &mut self.random);
        }
    }

    fn serve(&mut self, request: Effect) -> Option<Input> {
        let failed = match &request {
            _ if !self.goes_wrong() => return self.answer(&request),
            Effect::Write { job, .. } if self.random.u8(..4) == 0 => {
                return Some(Input::Written { uid: job.uid.clone(), result: Err(WriteError::Refused("no".into())) });
            }
            Effect::Write { job, .. } => Input::Written { uid: job.uid.clone(), result: Err(WriteError::Unknown) },
            Effect::ReadReference(read) => {
                let result = if self.random.bool() { Ok(None) } else { Err("timed out".into()) };
                Input::ReferenceRead { read: read.clone(), result }
            }
            Effect::ReadOutputs { job, sandbox, .. } => {
                self.read_outputs(job.uid.clone(), sandbox.task_id.clone(), true)
            }
            Effect::Archive { task_id, .. } => Input::Archived { task_id: task_id.clone(), result: Err("full".into()) },
            // Device indexes are safe from tasks that no status names only with the operator API.
            Effect::ListAgents if self.mesos.attributes.is_empty() => Input::AgentsListed(None),
            _ => return self.answer(&request),
        };
        self.stragglers.extend(self.random.bool().then_some(request));
        Some(failed)
    }

    fn answer(&mut self, request: &Effect) -> Option<Input> {
        Some(match request.clone() {
            Effect::Write { job, version, change, .. } => {
                let had_ended = self.kube.jobs.get(&job.uid).is_some_and(JobObject::has_ended);
                let result = self.kube.write(&job.uid, version, &change);
                if !had_ended {
                    self.audit.jobs.get_mut(&job.uid).unwrap().last_written = self.now;
                }
                Input::Written { result, uid: job.uid }
            }
            Effect::ReadReference(read) if read.name.0 == ReferenceKind::Image => {
                self.image_proxy.as_mut().unwrap().answer(read)
            }
            Effect::ReadReference(read) => Input::ReferenceRead { read, result: Ok(Some(Default::default())) },
            Effect::ReadLog { job, task_id, .. } => {
                Input::LogRead { uid: job.uid, task_id, logs: Err("no".into()), secrets: Ok(References::new()) }
            }
            Effect::ReadOutputs { job, sandbox, .. } => self.read_outputs(job.uid, sandbox.task_id, false),
            Effect::Archive { task_id, .. } => {
                self.archive.as_mut().unwrap().add(&task_id);
                Input::Archived { task_id, result: Ok(()) }
            }
            Effect::Reread { job } => Input::JobReread(Box::new(self.kube.jobs.get(&job.uid)?.clone())),
            Effect::CheckOwners { uids, .. } => self.kube.check_owners(uids),
            Effect::ReadNamespace { namespace } => Input::NamespaceRead { namespace, created: Ok(Moment(0)) },
            Effect::LoadHistory => Input::HistoryLoaded(Ok(Default::default())),
            Effect::StoreHistory(_) => Input::HistoryStored(Ok("1".into())),
            Effect::ListAgents => Input::AgentsListed(Some(self.mesos.report())),
            _ => return None,
        })
    }

    fn deliver(&mut self, input: Input) {
        self.note(|| match &input {
            Input::JobSeen(job) | Input::Written { result: Ok(job), .. } => {
                format!("<- {} at version {}, generation {}", job.job.uid, job.version, job.generation)
            }
            other => format!("<- {other:?}"),
        });
        if let Input::JobSeen(job) | Input::JobReread(job) | Input::Written { result: Ok(job), .. } = &input {
            let delivered = &mut self.audit.jobs.get_mut(job.job.uid.as_str()).unwrap().generation_delivered;
            *delivered = job.generation.max(*delivered);
        }
        if let (Some(archive), Input::Update(update)) = (&mut self.archive, &input) {
            archive.note_update(update);
        }
        self.engine.handle(self.clocks(), input);
        self.inputs_since_turn += 1;
        if self.random.u8(..100) >= self.burst_rate {
            self.advance();
        }
        self.inputs += 1;
        if self.inputs == self.crash_after {
            self.crash();
        }
    }

    fn advance(&mut self) {
        if self.inputs_since_turn >= 5 {
            self.audit.paths.reach(Path::Burst);
        }
        self.inputs_since_turn = 0;
        let now = self.clocks();
        let effects = self.transcript.advance(&mut self.engine, now);
        let launches = effects.iter().flat_map(|effect| {
            if let Effect::Call(Call::Answer { launches, .. }) = effect { &launches[..] } else { &[] }
        });
        let launches: Vec<_> = launches.collect();
        self.audit.sent(&launches);
        if let Some(proxy) = &mut self.image_proxy {
            proxy.check(&launches, &self.audit);
        }
        for effect in effects {
            if let Some(archive) = &self.archive {
                archive.check(&effect);
            }
            if let Effect::Call(Call::Acknowledge { task, uuid }) = &effect
                && uuid == b"Finished"
            {
                self.check_acknowledgement_of_success(&task.task_id);
            }
            match effect {
                Effect::Call(call) => self.mesos.calls.extend(self.mesos.connected.then_some(call)),
                Effect::Notify { job, notice } if notice.reason == "AttemptGivenBack" => {
                    self.audit.attempt_given_back(&job.uid, &notice.message);
                }
                Effect::Notify { .. } | Effect::Measure(_) | Effect::ReportQuota { .. } => {}
                request => self.requests.push(request),
            }
        }
    }
}
