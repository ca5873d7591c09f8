//! A busy cluster without faults, second by second, for the rules of scheduling. It is judged only by what ran when.

mod backfill;
mod bad_gpus;
mod gpus;
mod history;
mod invariants;
mod preemption;
mod quarantine;
mod reclaiming;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use self::gpus::{Habit, Meter, SampleLoss};
use super::kube::Kube;
use super::machine::true_clocks;
use super::script::update;
use gpujob_core::api::JobStatus;
use gpujob_core::engine_io::{Call, Effect, Input, MesosState, Notice, StoredHistory, TaskLaunch};
use gpujob_core::model::ids::TaskAddress;
use gpujob_core::model::objects::QuotaObject;
use gpujob_core::model::offer::sum_pieces;
use gpujob_core::model::report::Report;
use gpujob_core::model::time::{Moment, Now, seconds};
use gpujob_engine::Engine;
use gpujob_engine::config::{Config, Scheduling};
use simulation::allocator::Allocator;

const GPUS_PER_AGENT: u64 = 4;
const DRAIN_AFTER: u32 = 5;
const MIN_RUN: u32 = 20;
const PROMOTE_AFTER: u32 = 200;
/// Every task that is killed uses all of it.
const GRACE: u32 = 3;
const ENDLESS: u32 = 1_000_000;
const START: Moment = Moment(1_800_000_000_000);

/// One task that was launched. All times are seconds from `START`.
#[derive(Clone, Debug)]
struct Run {
    task: TaskAddress,
    job: String,
    agent: usize,
    gpus: u64,
    started: u32,
    ends: u32,
    state: MesosState,
    report: Option<Report>,
    killed: Option<u32>,
    is_over: bool,
    meter: Meter,
}

struct Cluster {
    second: u32,
    config: Config,
    engine: Engine,
    kube: Kube,
    allocator: Allocator,
    quotas: BTreeMap<String, Value>,
    stored: StoredHistory,
    history_writes: u32,
    refuses_history: bool,
    /// How long each task of a job takes. A preempted one starts over.
    run_times: BTreeMap<String, u32>,
    /// Every task fails there within a second.
    broken_agents: Vec<usize>,
    /// The executor starts no program with GPUs there.
    lost_gpus: Vec<usize>,
    /// Only the list of agents shows these.
    cordoned: Vec<usize>,
    /// Another framework takes all that a killed task leaves.
    has_rival: bool,
    /// How the tasks of a job use their GPUs. A job that is not listed sends no samples.
    habits: BTreeMap<String, Habit>,
    sample_loss: SampleLoss,
    runs: Vec<Run>,
    notices: Vec<Notice>,
}

/// A job of one step. `extra` has further fields of either.
fn job(gpus: u64, extra: Value) -> Value {
    let mut step = json!({
        "name": "main",
        "command": ["true"],
        "resources": {"gpu": gpus},
        "terminationGracePeriodSeconds": GRACE,
    });
    let mut spec = json!({});
    for (field, value) in extra.as_object().unwrap() {
        let owner = if ["preemptible", "priority"].contains(&field.as_str()) { &mut spec } else { &mut step };
        owner[field] = value.clone();
    }
    spec["steps"] = json!([step]);
    spec
}

impl Cluster {
    fn new(agents: usize) -> Self {
        Self::with(agents, |_| {})
    }

    fn with(agents: usize, change: impl FnOnce(&mut Config)) -> Self {
        let scheduling = Scheduling {
            reserve_after: seconds(DRAIN_AFTER),
            min_run: seconds(MIN_RUN),
            promote_after: Some(seconds(PROMOTE_AFTER)),
            ..Scheduling::default()
        };
        let mut config = Config { scheduling, memory_sample_period: None, log_tail: false, ..Config::default() };
        config.policy.trusted_namespaces = vec![gpujob_core::plan::policy::TrustedNamespace::All];
        change(&mut config);
        let mut cluster = Self {
            second: 0,
            engine: Engine::new(config.clone(), true_clocks(START)),
            config,
            kube: Kube::default(),
            allocator: Allocator::new(agents, GPUS_PER_AGENT),
            quotas: BTreeMap::new(),
            stored: StoredHistory::default(),
            history_writes: 0,
            refuses_history: false,
            run_times: BTreeMap::new(),
            broken_agents: Vec::new(),
            lost_gpus: Vec::new(),
            cordoned: Vec::new(),
            has_rival: false,
            habits: BTreeMap::new(),
            sample_loss: SampleLoss { random: fastrand::Rng::with_seed(0), percent: 0 },
            runs: Vec::new(),
            notices: Vec::new(),
        };
        cluster.restart();
        cluster
    }

    fn clocks(&self) -> Now {
        true_clocks(START + seconds(self.second))
    }

    fn restart(&mut self) {
        self.engine = Engine::new(self.config.clone(), self.clocks());
        self.allocator.disconnect();
        self.kube.list();
        self.list_quotas();
        self.give(Input::Connected { framework_id: "framework".into(), installation: "own".into() });
        self.run_engine();
    }

    fn give(&mut self, input: Input) {
        self.kube.watch.push_back(input);
    }

    fn set_quota(&mut self, namespace: &str, spec: Value) {
        self.quotas.insert(namespace.into(), spec);
        self.list_quotas();
    }

    fn list_quotas(&mut self) {
        self.give(Input::Quotas(Ok(self.quota_objects())));
    }

    fn quota_objects(&self) -> Vec<QuotaObject> {
        let quota = |(namespace, spec): (&String, &Value)| QuotaObject {
            namespace: namespace.clone(),
            name: "share".into(),
            spec: Ok(serde_json::from_value(spec.clone()).unwrap()),
            status: None,
        };
        self.quotas.iter().map(quota).collect()
    }

    /// `name` is `NAMESPACE/NAME`, or a name alone.
    fn submit(&mut self, name: &str, run_time: u32, spec: Value) {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        self.run_times.insert(name.into(), run_time);
        self.kube.create_in(namespace, name, serde_json::from_value(spec).unwrap(), self.clocks().wall);
    }

    /// Submits a job, and waits until it has started.
    fn start(&mut self, name: &str, run_time: u32, spec: Value) {
        self.submit(name, run_time, spec);
        self.await_start(name.rsplit('/').next().unwrap(), 10);
    }

    /// Returns the second of the job's first start.
    #[track_caller]
    fn await_start(&mut self, job: &str, patience: u32) -> u32 {
        for _ in 0..patience {
            if self.first_run(job).is_none() {
                self.pass(1);
            }
        }
        self.first_run(job).unwrap_or_else(|| panic!("{job} has not started: {:#?}", self.status(job))).started
    }

    fn first_run(&self, job: &str) -> Option<&Run> {
        self.runs.iter().find(|run| run.job == job)
    }

    fn status(&self, job: &str) -> &JobStatus {
        self.kube.jobs[job].status.as_ref().unwrap()
    }

    /// Waits until the job's message has these words.
    fn await_message(&mut self, job: &str, words: &str, patience: u32) {
        let limit = self.second + patience;
        while !self.status(job).message.as_ref().is_some_and(|message| message.contains(words)) {
            assert!(self.second < limit, "{job} does not say {words:?}: {:?}", self.status(job).message);
            self.pass(1);
        }
    }

    /// One name for each task that was killed.
    fn killed(&self) -> Vec<&str> {
        self.runs.iter().filter(|run| run.killed.is_some()).map(|run| run.job.as_str()).collect()
    }

    fn pass(&mut self, count: u32) {
        for _ in 0..count {
            self.second += 1;
            self.measure_gpus();
            self.offer();
            self.run_engine();
            for place in 0..self.runs.len() {
                if !self.runs[place].is_over && self.runs[place].ends <= self.second {
                    self.end(place);
                }
            }
            self.run_engine();
            self.note_warnings();
        }
    }

    fn offer(&mut self) {
        let offers = self.allocator.allocate(self.clocks().wall);
        if !offers.is_empty() {
            self.give(Input::Offers(offers));
        }
    }

    fn end(&mut self, place: usize) {
        self.runs[place].is_over = true;
        let Run { task, killed, .. } = self.runs[place].clone();
        self.allocator.end_task(&task.task_id);
        if self.has_rival && killed.is_some() {
            self.allocator.give_away(&task.agent_id, format!("rival-{place}").into());
        }
        self.give(self.runs[place].last_update());
    }

    fn run_engine(&mut self) {
        let now = self.clocks();
        while !self.kube.watch.is_empty() || self.engine.next_deadline().is_some_and(|time| time <= now.uptime) {
            while let Some(input) = self.kube.watch.pop_front() {
                self.engine.handle(now, input);
            }
            for effect in self.engine.advance(now) {
                self.carry_out(effect);
            }
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Write { job, version, change, .. } => {
                let result = self.kube.write(&job.uid, version, &change);
                self.give(Input::Written { uid: job.uid, result });
            }
            Effect::Notify { notice, .. } => self.notices.push(notice),
            Effect::ListAgents => {
                let mut agents = self.allocator.agents();
                for agent in &self.cordoned {
                    agents[*agent].is_drained = true;
                }
                self.give(Input::AgentsListed(Some(agents)));
            }
            Effect::LoadHistory if self.refuses_history => self.give(Input::HistoryLoaded(Err("forbidden".into()))),
            Effect::LoadHistory => self.give(Input::HistoryLoaded(Ok(self.stored.clone()))),
            Effect::StoreHistory(new) if self.refuses_history || new.version != self.stored.version => {
                self.give(Input::HistoryStored(Err("refused".into())));
            }
            Effect::StoreHistory(new) => {
                self.history_writes += 1;
                self.stored = StoredHistory { version: Some(self.history_writes.to_string()), ..new };
                self.give(Input::HistoryStored(Ok(self.history_writes.to_string())));
            }
            Effect::Call(call) => self.call(call),
            _ => {}
        }
    }

    fn call(&mut self, call: Call) {
        match call {
            Call::Answer { offer_ids, launches, refuse, .. } => {
                self.allocator.answer(&offer_ids, &launches, refuse, self.clocks().wall);
                for launch in launches {
                    self.launch(launch);
                }
            }
            Call::Revive => {
                self.allocator.revive();
                self.offer();
            }
            Call::Suppress => self.allocator.is_suppressed = true,
            Call::Reconcile(tasks) => {
                for task in tasks {
                    let run = self.runs.iter().find(|run| run.task.task_id == task.task_id).unwrap();
                    self.give(if run.is_over { run.last_update() } else { update(task, MesosState::Running) });
                }
            }
            Call::Kill { task } => self.kill(&task),
            Call::Acknowledge { .. } => {}
        }
    }

    fn launch(&mut self, launch: TaskLaunch) {
        let job = launch.task.task_id.job().unwrap().to_owned();
        let agent = launch.task.agent_id.parse().unwrap();
        let gpus = sum_pieces(&launch.pieces).gpus().whole();
        let is_refused = gpus > 0 && self.lost_gpus.contains(&agent);
        let is_broken = is_refused || self.broken_agents.contains(&agent);
        self.runs.push(Run {
            task: launch.task.clone(),
            agent,
            gpus,
            started: self.second,
            ends: self.second + if is_broken { 1 } else { self.run_times[&job] },
            state: if is_broken { MesosState::Failed } else { MesosState::Finished },
            report: is_refused.then(bad_gpus::refusal),
            killed: None,
            is_over: false,
            meter: Meter::default(),
            job,
        });
        if !is_refused {
            self.give(update(launch.task, MesosState::Running));
        }
    }

    fn kill(&mut self, task: &TaskAddress) {
        let stored = self.status(task.task_id.job().unwrap()).live_task(&task.task_id);
        assert!(
            stored.is_some_and(|task| task.stop_reason.is_some()),
            "{} was killed before that was stored",
            task.task_id
        );
        let place = self.runs.iter().position(|run| run.task.task_id == task.task_id).unwrap();
        if self.runs[place].killed.is_none() && !self.runs[place].is_over {
            self.audit_reclaiming(&self.runs[place]);
            let run = &mut self.runs[place];
            run.killed = Some(self.second);
            run.ends = self.second + GRACE;
            run.state = MesosState::Killed;
        }
    }
}
