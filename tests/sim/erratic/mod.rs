//! A world that makes no sense: any spec, any edit, and any word from Mesos at any time.
//!
//! No result can be checked here. It reaches the branches that the orderly world does not, and checks that the engine
//! never panics, launches a task only once and only after its record was stored, and bounds what it keeps of a report.

mod inputs;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;

use super::kube::Kube;
use super::machine::{clocks, true_clocks};
use super::transcript::Transcript;
use super::world::{NAMESPACES, config};
use gpujob_core::engine_io::{Call, Effect, Input, OutputsFound, VolumeUse, WriteError};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::{AgentId, JobRef, JobUid, OfferId, TaskAddress, TaskId, VolumeId};
use gpujob_core::model::objects::{CronObject, JobObject, Owner, QuotaObject};
use gpujob_core::model::outputs::Output;
use gpujob_core::model::time::{Jump, Moment, Now};
use gpujob_core::plan::policy::Policy;
use gpujob_engine::Engine;
use gpujob_engine::config::Config;

const STEPS: usize = 500;

struct Volume {
    agent_id: AgentId,
    role: String,
}

pub struct Erratic {
    random: Rng,
    now: Moment,
    skew: Jump,
    config: Config,
    engine: Engine,
    transcript: Transcript,
    kube: Kube,
    jobs_created: usize,
    /// Jobs whose status reaches the engine damaged.
    damaged: BTreeSet<JobUid>,
    quotas: Vec<QuotaObject>,
    cron: Option<CronObject>,
    /// A name serves as the UID, which must never come back.
    cron_jobs: BTreeSet<String>,
    requests: Vec<Effect>,
    /// The role of each offer that has not been answered.
    offers: BTreeMap<OfferId, String>,
    volumes: BTreeMap<VolumeId, Volume>,
    stored_tasks: BTreeSet<TaskId>,
    launched: Vec<TaskAddress>,
}

impl Erratic {
    /// Returns the digest of the effects.
    pub fn run(seed: u64, is_traced: bool) -> u64 {
        let mut random = Rng::with_seed(seed);
        let now = Moment(1_800_000_000_000);
        let mut config = Config { infrastructure_retries: 2, policy: Policy::unlimited(), ..config() };
        config.has_store = random.u8(..4) > 0;
        config.log_tail = random.u8(..8) > 0;
        config.memory_sample_period = random.bool().then_some(Duration::from_secs(10));
        config.reclaim_idle_after = random.bool().then_some(Duration::from_secs(1));
        if random.u8(..4) == 0 {
            config.roles.push("second".into());
        }
        let mut world = Self {
            random,
            now,
            skew: Jump::default(),
            engine: Engine::new(config.clone(), true_clocks(now)),
            config,
            transcript: Transcript::new(is_traced),
            kube: Kube::default(),
            jobs_created: 0,
            damaged: BTreeSet::new(),
            quotas: Vec::new(),
            cron: None,
            cron_jobs: BTreeSet::new(),
            requests: Vec::new(),
            offers: BTreeMap::new(),
            volumes: BTreeMap::new(),
            stored_tasks: BTreeSet::new(),
            launched: Vec::new(),
        };
        // A crowd has more to write than there are slots for.
        let jobs = if world.random.u8(..12) == 0 { 16 } else { world.random.u8(1..6) };
        for _ in 0..jobs {
            world.create_job();
        }
        world.mend();
        for _ in 0..STEPS {
            world.step();
        }
        world.transcript.finish()
    }

    fn clocks(&self) -> Now {
        clocks(self.now, self.skew)
    }

    fn step(&mut self) {
        let longest_pause = match self.random.u16(..400) {
            0 => 900_000,
            1..50 => 5000,
            _ => 60,
        };
        self.now = self.now + Duration::from_millis(self.random.u64(..longest_pause));
        if self.random.u16(..300) == 0 {
            self.skew.seconds = self.random.choice([-1_700_000_000, -600, -1, 0, 1, 600, 100_000_000]).unwrap();
        }
        let now = self.clocks();
        match self.random.u8(..100) {
            0..20 => self.deliver_watch(),
            20..55 => self.serve_request(),
            55..72 => self.make_offers(),
            72..88 => self.send_update(),
            88..93 => self.act_as_a_user(),
            93 | 94 => self.strike(),
            95..98 => self.mend(),
            _ => self.transcript.question(&mut self.engine, now),
        }
        if self.random.u8(..4) > 0 {
            for effect in self.transcript.advance(&mut self.engine, now) {
                self.take_effect(effect);
            }
        }
    }

    fn deliver(&mut self, mut input: Input) {
        if let Input::JobSeen(job) | Input::JobReread(job) | Input::Written { result: Ok(job), .. } = &mut input
            && self.damaged.contains(job.job.uid.as_str())
        {
            match &mut job.status {
                Ok(status) if job.version % 2 == 0 => status.records += 1,
                status => *status = Err("status.phase: unknown variant".into()),
            }
        }
        self.transcript.note(self.clocks(), || format!("<- {input:?}"));
        self.engine.handle(self.clocks(), input);
    }

    fn deliver_watch(&mut self) {
        for _ in 0..self.random.u8(1..6) {
            let Some(event) = self.kube.watch.pop_front() else { return };
            self.deliver(event);
        }
    }

    fn take_effect(&mut self, effect: Effect) {
        match effect {
            Effect::Call(Call::Answer { offer_ids, launches, releases, .. }) => {
                let roles: Vec<String> = offer_ids.iter().filter_map(|id| self.offers.remove(id.as_str())).collect();
                for launch in launches {
                    let task = launch.task;
                    assert!(self.stored_tasks.contains(task.task_id.as_str()), "{task:?} was launched unrecorded");
                    assert!(!self.launched.contains(&task), "{task:?} was launched twice");
                    if let Some(VolumeUse::New(id, _)) = launch.volume {
                        self.volumes.insert(id, Volume { agent_id: task.agent_id.clone(), role: roles[0].clone() });
                    }
                    self.launched.push(task);
                }
                for volume in releases {
                    self.volumes.remove(&volume.id);
                }
            }
            Effect::Call(_) | Effect::Measure(_) | Effect::Notify { .. } | Effect::NotifyOwner { .. } => {}
            // The engine repeats these until they show.
            Effect::ReportCron { .. } | Effect::ReportQuota { .. } if self.requests.len() > 5 => {}
            request => self.requests.push(request),
        }
    }

    fn serve_request(&mut self) {
        if self.requests.is_empty() {
            return;
        }
        let request = self.requests.swap_remove(self.random.usize(..self.requests.len()));
        let fails = self.random.u8(..20) == 0;
        if let Some(answer) = self.answer(request, fails) {
            self.deliver(answer);
        }
    }

    fn answer(&mut self, request: Effect, fails: bool) -> Option<Input> {
        match request {
            Effect::Write { job, .. } if fails && self.random.bool() => {
                Some(Input::Written { uid: job.uid, result: Err(WriteError::Refused("too large".into())) })
            }
            Effect::Write { job, version, change, .. } => {
                let result = self.kube.write(&job.uid, version, &change);
                if let Ok(JobObject { status: Ok(status), .. }) = result.as_deref() {
                    inputs::check_bounds(status);
                    self.stored_tasks.extend(status.live_tasks().map(|task| task.id.clone()));
                }
                Some(Input::Written { uid: job.uid, result: if fails { Err(WriteError::Unknown) } else { result } })
            }
            Effect::Reread { job } => Some(Input::JobReread(Box::new(self.kube.jobs.get(job.uid.as_str())?.clone()))),
            Effect::ReadReference(read) => {
                Some(Input::ReferenceRead { read, result: inputs::reference(&mut self.random) })
            }
            Effect::ReadLog { job, task_id, secrets, .. } => {
                let logs = inputs::logs(&mut self.random);
                let secrets = inputs::references(&mut self.random, secrets);
                Some(Input::LogRead { uid: job.uid, task_id, logs, secrets })
            }
            Effect::ReadOutputs { job, sandbox, names, .. } => {
                let text = self.random.choice(["", "a", "a\nb\nc", "\0"]).unwrap();
                let file = |name| (name, Output::of_file(text.as_bytes()));
                let files = if fails { Err("no".into()) } else { Ok(Hidden(names.into_iter().map(file).collect())) };
                let found = OutputsFound { task_id: sandbox.task_id, files, secrets: Ok(Default::default()) };
                Some(Input::OutputsRead { uid: job.uid, found })
            }
            Effect::AskStore(request) => {
                let result = inputs::store_answer(&mut self.random, Some(&request.action));
                Some(Input::StoreAnswered { uid: request.job.uid, number: request.number, result })
            }
            Effect::Archive { task_id, .. } => {
                Some(Input::Archived { task_id, result: if fails { Err("full".into()) } else { Ok(()) } })
            }
            Effect::CheckOwners { uids, .. } => Some(self.kube.check_owners(uids)),
            Effect::ListAgents if fails => Some(Input::AgentsListed(None)),
            Effect::ListAgents => {
                let mut reports = Vec::new();
                for agent in self.random.usize(..=1)..inputs::AGENTS {
                    for role in &self.config.roles {
                        let volumes = self.volumes_on(agent, role);
                        reports.push(inputs::report(&mut self.random, agent, role, volumes));
                    }
                }
                Some(Input::AgentsListed(Some(reports)))
            }
            Effect::Delete { job, .. } => {
                self.kube.change(&job.uid, |job| job.deleted = job.deleted.or(Some(self.now)));
                None
            }
            Effect::CreateJob { owner, .. } if self.random.u8(..4) == 0 => {
                Some(Input::CreationRefused { owner_uid: owner.id.uid, why: "over quota".into() })
            }
            Effect::CreateJob { owner: Owner { id: cron, .. }, name, template }
                if self.cron_jobs.insert(name.clone()) =>
            {
                self.kube.create(&name, serde_json::from_value(template["spec"].clone()).unwrap(), self.now);
                self.kube.change(&name, |job| job.owner = Some(cron.uid));
                None
            }
            Effect::ReportCron { status, .. } => {
                self.cron.as_mut()?.status = status;
                Some(Input::CronJobs(self.cron.iter().cloned().collect()))
            }
            Effect::ReportQuota { namespace, status, .. } => {
                self.quotas.iter_mut().find(|quota| quota.namespace == namespace)?.status = Some(status);
                Some(Input::Quotas(Ok(self.quotas.clone())))
            }
            _ => None,
        }
    }

    fn volumes_on(&self, agent: usize, role: &str) -> Vec<VolumeId> {
        let agent_id = inputs::agent_id(agent);
        let here = self.volumes.iter().filter(|(_, volume)| volume.agent_id == agent_id && volume.role == role);
        here.map(|(id, _)| id.clone()).collect()
    }

    fn make_offers(&mut self) {
        let mut offers = Vec::new();
        for _ in 0..self.random.u8(1..5) {
            let agent = self.random.usize(..inputs::AGENTS);
            let role = self.random.choice(&self.config.roles).unwrap().clone();
            let volumes = self.volumes_on(agent, &role);
            let offer = inputs::offer(&mut self.random, agent, &role, volumes, self.now);
            self.offers.insert(offer.ids[0].clone(), role);
            offers.push(offer);
        }
        self.deliver(Input::Offers(offers));
    }

    fn send_update(&mut self) {
        let statuses = self.kube.jobs.values().filter_map(|job| job.status.as_ref().ok());
        let live = statuses.flat_map(|status| status.live_tasks());
        let mut tasks: Vec<TaskAddress> =
            live.map(|task| TaskAddress { task_id: task.id.clone(), agent_id: task.agent_id.clone() }).collect();
        tasks.extend(self.random.choice(&self.launched).cloned());
        if let Some(task) = self.random.choice(tasks) {
            if self.random.u8(..4) == 0 {
                let sample = inputs::sample(&mut self.random);
                self.deliver(Input::Sampled { task: task.clone(), sample });
            }
            let update = inputs::update(&mut self.random, task, self.now);
            self.deliver(Input::Update(update));
        }
    }

    fn create_job(&mut self) {
        let uid = format!("job{}", self.jobs_created);
        self.jobs_created += 1;
        let namespace = self.random.choice(&NAMESPACES[..2]).unwrap();
        self.kube.create_in(namespace, &uid, inputs::spec(&mut self.random).unwrap(), self.now);
    }

    fn act_as_a_user(&mut self) {
        let Some(uid) = self.random.choice(self.kube.jobs.keys()).cloned() else { return self.create_job() };
        let action = self.random.u8(..20);
        if action < 5 {
            return self.create_job();
        }
        self.kube.change(&uid, |job| match action {
            5 => job.healthy_when_running = true,
            6 | 7 => job.deleted = job.deleted.or(Some(self.now)),
            8 => job.finalizers.clear(),
            _ => {
                job.generation += 1;
                job.spec = inputs::edited(&mut self.random, &job.spec);
            }
        });
    }

    fn strike(&mut self) {
        match self.random.u8(..14) {
            0 | 1 => {
                self.engine = Engine::new(self.config.clone(), self.clocks());
                // A write of the old leader can still land.
                if let Some(request) = self.requests.pop() {
                    self.answer(request, false);
                }
                self.requests.clear();
                self.kube.list();
            }
            2 => {
                let why = self.random.choice(["cut", "silent"]).unwrap().into();
                self.deliver(Input::Disconnected { why });
            }
            3 => self.deliver(Input::Connected { framework_id: "another".into(), installation: "own".into() }),
            4 => self.deliver(Input::CrdChecked { missing_fields: vec!["status.steps.tasks".into()] }),
            5 => self.deliver(Input::Quotas(Err("Forbidden".into()))),
            6 => {
                let Some(uid) = self.random.choice(self.kube.jobs.keys()) else { return };
                self.damaged.insert(uid.clone());
            }
            7 => {
                let Some(offer_id) = self.random.choice(self.offers.keys()).cloned() else { return };
                self.deliver(Input::Rescinded { offer_id });
            }
            8 => {
                let Some(volume) = self.random.choice(self.volumes.values_mut()) else { return };
                volume.agent_id = inputs::agent_id(self.random.usize(..inputs::AGENTS));
            }
            9 => self.set_quota(),
            10 | 11 => {
                let Some(uid) = self.random.choice(self.kube.jobs.keys()).cloned() else { return };
                let (number, result) = (self.random.u64(..8), inputs::store_answer(&mut self.random, None));
                self.deliver(Input::StoreAnswered { uid, number, result });
            }
            _ => self.set_cron(),
        }
    }

    fn set_quota(&mut self) {
        let specs = [json!({"gpu": 2, "weight": 3}), json!({"cpu": 2}), json!({"memory": "1"})];
        let spec = Ok(serde_json::from_value(self.random.choice(specs).unwrap()).unwrap());
        self.quotas = vec![QuotaObject { namespace: "default".into(), name: "cap".into(), spec, status: None }];
    }

    fn set_cron(&mut self) {
        let spec = json!({
            "schedule": self.random.choice(["* * * * *", "* * * * *", "*/2 * * * *", "soon"]),
            "concurrencyPolicy": self.random.choice(["Allow", "Forbid", "Replace"]),
            "startingDeadlineSeconds": self.random.bool().then_some(10),
            "suspend": self.random.u8(..8) == 0,
            "successfulJobsHistoryLimit": self.random.u8(..2),
            "failedJobsHistoryLimit": self.random.u8(..2),
            "jobTemplate": {"spec": inputs::spec(&mut self.random).unwrap()},
        });
        let before = self.cron.take();
        self.cron = Some(CronObject {
            id: JobRef { uid: "cron".into(), namespace: "default".into(), name: "cron".into() },
            version: 1,
            generation: before.as_ref().map_or(1, |cron| cron.generation + 1),
            created: Moment(1_799_999_900_000),
            deleted: false,
            template: spec["jobTemplate"].clone(),
            spec: Ok(serde_json::from_value(spec).unwrap()),
            status: before.map(|cron| cron.status).unwrap_or_default(),
        });
    }

    /// Ends every fault that lasts.
    fn mend(&mut self) {
        if self.random.bool() {
            self.damaged.clear();
        }
        if self.engine.lineage().is_none() {
            self.kube.list();
        }
        self.deliver(Input::CrdChecked { missing_fields: Vec::new() });
        self.deliver(Input::Quotas(Ok(self.quotas.clone())));
        self.deliver(Input::CronJobs(self.cron.iter().cloned().collect()));
        if !self.engine.gauges().connected {
            self.deliver(Input::Connected { framework_id: "framework".into(), installation: "own".into() });
        }
    }
}
