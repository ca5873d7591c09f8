//! Runs a log's jobs through the real engine, in virtual time.
//!
//! For `BUSY_SECONDS` after each arrival, launch or end, the clock moves by the second and the allocator runs as often.
//! Then it leaps, since the same offers would only be declined again and again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde_json::json;

use gpujob_core::api::{JobStatus, decode_spec};
use gpujob_core::engine_io::{Call, Cause, Change, Effect, Input, MesosState, TaskLaunch, Update};
use gpujob_core::model::forecast::{NoBasis, Snapshot};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::history::History;
use gpujob_core::model::ids::{JobRef, TaskAddress, TaskId};
use gpujob_core::model::objects::{JobObject, QuotaObject};
use gpujob_core::model::time::{Moment, Now, Uptime, seconds};
use gpujob_core::plan::policy::{Policy, TrustedNamespace};
use gpujob_engine::Engine;
use gpujob_engine::config::Config;
use gpujob_engine::forecast::forecast;
use simulation::allocator::{Allocator, CPUS_PER_GPU, MEBIBYTES_PER_GPU, ROLE};
use simulation::job_logs::log::{Job, Machine};

/// Longer than a decline filter.
const BUSY_SECONDS: u64 = 7;
const LONGEST_LEAP_SECONDS: u64 = 3600;
const EPOCH_SECONDS: u64 = 1_800_000_000;
const YEAR: u32 = 365 * 86_400;

/// A preempted job takes this long to save a checkpoint, which is the default grace period. It then goes on from there.
const SAVING_SECONDS: u64 = 30;
/// With guarantees, the engine has to be woken for tasks that reach their minimum run time.
const LONGEST_LEAP_WHILE_WAITING: u64 = 10;
/// Of the jobs that are still waiting this long after their arrival, every `FORECAST_EVERY`th is given an estimate.
const FORECAST_AFTER_SECONDS: u64 = BUSY_SECONDS;
const FORECAST_EVERY: usize = 10;

/// What became of one job. All times are seconds from the log's start.
#[derive(Clone, Default)]
pub struct Record {
    pub first_start: Option<u64>,
    /// With it and all else that its namespace had running or waiting, the namespace was within its guarantee.
    pub fitted_guarantee: bool,
    pub estimate: Option<Result<u64, NoBasis>>,
    pub preemptions: u64,
    /// What it had run when it was last preempted.
    pub seconds_done: u64,
    pub seconds_saving: u64,
    last_start: u64,
}

struct Ending {
    task: TaskAddress,
    state: MesosState,
}

pub struct Replay<'a> {
    jobs: &'a [Job],
    machine: Machine,
    second: u64,
    busy_until: u64,
    engine: Engine,
    allocator: Allocator,
    inbox: VecDeque<Input>,
    /// The engine has asked for the list of agents, and gets it with the next second that is played.
    owes_agents: bool,
    /// The jobs that have arrived and not ended, by their numbers.
    objects: BTreeMap<usize, JobObject>,
    version: u64,
    /// By the second at which they end.
    endings: BTreeMap<(u64, TaskId), Ending>,
    /// The tasks that have been sent a kill.
    killed: BTreeSet<TaskId>,
    arrived: usize,
    /// The jobs before this one have been considered for an estimate.
    forecast_from: usize,
    waiters_seen: usize,
    /// With this, every job is preemptible and every namespace has a guarantee of so many GPUs.
    guarantee: Option<u64>,
    /// By tenant, the GPUs of the jobs that run or wait.
    wanted_gpus: BTreeMap<usize, u64>,
    records: Vec<Record>,
}

impl<'a> Replay<'a> {
    pub fn new(jobs: &'a [Job], machine: Machine, guarantee: Option<u64>) -> Self {
        let config = Config {
            roles: vec![ROLE.into()],
            // No message is lost here, and no task has memory to sample.
            reconcile_period: seconds(YEAR),
            memory_sample_period: None,
            policy: Policy { trusted_namespaces: vec![TrustedNamespace::All], ..Policy::default() },
            ..Config::default()
        };
        let inbox = [
            Input::JobsListed { uids: BTreeSet::new() },
            Input::Quotas(Ok(guarantee.map_or(Vec::new(), |gpus| quotas(jobs, gpus)))),
            Input::Connected { framework_id: "framework".into(), installation: "replay".into() },
        ];
        Self {
            jobs,
            machine,
            second: 0,
            busy_until: 0,
            engine: Engine::new(config, clocks(0)),
            allocator: Allocator::new(machine.agents, machine.gpus_per_agent),
            inbox: inbox.into(),
            owes_agents: false,
            objects: BTreeMap::new(),
            version: 0,
            endings: BTreeMap::new(),
            arrived: 0,
            forecast_from: 0,
            waiters_seen: 0,
            guarantee,
            wanted_gpus: BTreeMap::new(),
            killed: BTreeSet::new(),
            records: vec![Record::default(); jobs.len()],
        }
    }

    pub fn run(mut self) -> Vec<Record> {
        while self.arrived < self.jobs.len() || !self.objects.is_empty() {
            self.play_second();
            self.make_estimates();
            self.second = self.next_second();
        }
        self.records
    }

    /// Asks what `gpujob queue` would say.
    fn make_estimates(&mut self) {
        while self.forecast_from < self.arrived
            && self.jobs[self.forecast_from].submitted + FORECAST_AFTER_SECONDS <= self.second
        {
            let number = self.forecast_from;
            self.forecast_from += 1;
            if self.records[number].first_start.is_some() || self.guarantee.is_some() {
                continue;
            }
            self.waiters_seen += 1;
            if !self.waiters_seen.is_multiple_of(FORECAST_EVERY) {
                continue;
            }
            let expectations = forecast(Snapshot {
                now: clocks(self.second).wall,
                jobs: self.objects.values().collect(),
                quotas: Vec::new(),
                agents: Some(self.allocator.agents()),
                history: &History::default(),
            });
            let own = expectations.iter().find(|expectation| expectation.key.job == self.objects[&number].job.uid);
            self.records[number].estimate = own.map(|own| own.start.map(|start| start.since(clocks(0).wall).as_secs()));
        }
    }

    fn next_second(&self) -> u64 {
        if self.second < self.busy_until {
            return self.second + 1;
        }
        let next_arrival = self.jobs.get(self.arrived).map(|job| job.submitted);
        let next_end = self.endings.keys().next().map(|(end, _)| *end);
        let next_event = next_arrival.into_iter().chain(next_end).min();
        let is_stuck = next_event.is_none() && self.second > self.busy_until + 2 * LONGEST_LEAP_SECONDS;
        assert!(!is_stuck, "{} jobs wait on an idle cluster", self.objects.len());
        let may_preempt = self.guarantee.is_some() && self.objects.values().any(is_waiting);
        let leap = if may_preempt { LONGEST_LEAP_WHILE_WAITING } else { LONGEST_LEAP_SECONDS };
        next_event.unwrap_or(u64::MAX).clamp(self.second + 1, self.second + leap)
    }

    fn play_second(&mut self) {
        // The allocator goes first, so what a task frees is offered a second later.
        self.offer();
        if std::mem::take(&mut self.owes_agents) {
            self.inbox.push_back(Input::AgentsListed(Some(self.allocator.agents())));
        }
        self.run_engine();
        while let Some(entry) = self.endings.first_entry()
            && entry.key().0 <= self.second
        {
            let Ending { task, state } = entry.remove();
            self.killed.remove(&task.task_id);
            self.allocator.end_task(&task.task_id);
            self.report(task, state);
        }
        while self.jobs.get(self.arrived).is_some_and(|job| job.submitted <= self.second) {
            self.submit(self.arrived);
            self.arrived += 1;
        }
        if !self.inbox.is_empty() {
            self.busy_until = self.second + BUSY_SECONDS;
            self.run_engine();
        }
    }

    fn offer(&mut self) {
        let offers = self.allocator.allocate(clocks(self.second).wall);
        if !offers.is_empty() {
            self.inbox.push_back(Input::Offers(offers));
        }
    }

    fn submit(&mut self, number: usize) {
        let job = &self.jobs[number];
        let gpus = self.machine.gpus_per_node(job);
        let nodes = self.machine.nodes_for(job);
        let wanted = self.wanted_gpus.entry(job.tenant).or_default();
        *wanted += gpus * nodes as u64;
        self.records[number].fitted_guarantee = self.guarantee.is_some_and(|guarantee| *wanted <= guarantee);
        let step = json!({
            "name": "main",
            "command": ["true"],
            "resources": {"gpu": gpus, "cpu": gpus * CPUS_PER_GPU, "memory": format!("{}Mi", gpus * MEBIBYTES_PER_GPU)},
            "nodes": (nodes > 1).then_some(nodes),
            "timeoutSeconds": job.time_limit,
        });
        let name = format!("{number:09}");
        self.version += 1;
        let object = JobObject {
            job: JobRef { uid: name.as_str().into(), namespace: namespace_of(job.tenant), name },
            version: self.version,
            generation: 1,
            created: clocks(self.second).wall,
            deleted: None,
            finalizers: Vec::new(),
            owner: None,
            healthy_when_running: false,
            spec: decode_spec(&json!({"steps": [step], "preemptible": self.guarantee.is_some()}).to_string()),
            status: Ok(JobStatus::default()),
        };
        self.inbox.push_back(Input::JobSeen(Box::new(object.clone())));
        self.objects.insert(number, object);
    }

    fn run_engine(&mut self) {
        let now = clocks(self.second);
        loop {
            while let Some(input) = self.inbox.pop_front() {
                self.engine.handle(now, input);
            }
            for effect in self.engine.advance(now) {
                self.carry_out(effect);
            }
            if self.inbox.is_empty() {
                return;
            }
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Write { job, change, .. } => self.write(job, change),
            // Storing it is left unanswered, since the engine goes by what it has in memory.
            Effect::LoadHistory => self.inbox.push_back(Input::HistoryLoaded(Ok(Default::default()))),
            Effect::ListAgents => self.owes_agents = true,
            Effect::Call(Call::Answer { offer_ids, launches, refuse, .. }) => {
                self.allocator.answer(&offer_ids, &launches, refuse, clocks(self.second).wall);
                for launch in launches {
                    self.start_task(launch);
                }
            }
            Effect::Call(Call::Revive) => {
                self.allocator.revive();
                self.offer();
            }
            Effect::Call(Call::Reconcile(tasks)) => {
                for task in tasks {
                    self.report(task, MesosState::Running);
                }
            }
            Effect::Call(Call::Suppress) => self.allocator.is_suppressed = true,
            Effect::Call(Call::Kill { task }) => self.kill(task),
            _ => {}
        }
    }

    /// A job is deleted as soon as it has ended.
    fn write(&mut self, job: JobRef, change: Change) {
        let number = job.uid.parse().unwrap();
        let Some(object) = self.objects.get_mut(&number) else { return };
        match change {
            Change::Status(status) => object.status = Ok(JobStatus::clone(&status)),
            Change::Finalizers(finalizers) => object.finalizers = finalizers,
        }
        self.version += 1;
        object.version = self.version;
        self.inbox.push_back(Input::Written { uid: job.uid.clone(), result: Ok(Box::new(object.clone())) });
        if object.has_ended() {
            assert!(self.records[number].first_start.is_some(), "job {number} did not run: {:?}", object.status);
            let ended = &self.jobs[number];
            *self.wanted_gpus.entry(ended.tenant).or_default() -=
                self.machine.gpus_per_node(ended) * self.machine.nodes_for(ended) as u64;
            self.objects.remove(&number);
            self.inbox.push_back(Input::JobRemoved { uid: job.uid });
        }
    }

    fn start_task(&mut self, launch: TaskLaunch) {
        let number = number_of(&launch.task);
        let record = &mut self.records[number];
        record.first_start.get_or_insert(self.second);
        record.last_start = self.second;
        let end = self.second + self.jobs[number].run_time - record.seconds_done;
        let ending = Ending { task: launch.task.clone(), state: MesosState::Finished };
        self.endings.insert((end, launch.task.task_id.clone()), ending);
        self.busy_until = self.second + BUSY_SECONDS;
        self.report(launch.task, MesosState::Running);
    }

    fn kill(&mut self, task: TaskAddress) {
        assert!(self.guarantee.is_some(), "{} was killed", task.task_id);
        let is_it = |(_, task_id): &(u64, TaskId), _: &mut Ending| *task_id == task.task_id;
        if self.killed.contains(&task.task_id) || self.endings.extract_if(.., is_it).next().is_none() {
            return;
        }
        let number = number_of(&task);
        let is_first_rank = !self.killed.iter().any(|other| other.job() == task.task_id.job());
        if is_first_rank {
            let record = &mut self.records[number];
            record.preemptions += 1;
            record.seconds_done += self.second - record.last_start;
            record.seconds_saving += SAVING_SECONDS;
        }
        self.killed.insert(task.task_id.clone());
        let end = self.second + SAVING_SECONDS;
        self.endings.insert((end, task.task_id.clone()), Ending { task, state: MesosState::Killed });
    }

    fn report(&mut self, task: TaskAddress, state: MesosState) {
        let message = Hidden(String::new());
        let update = Update {
            task,
            state,
            cause: Cause::Command,
            message,
            at: None,
            uuid: Some(Vec::new()),
            health: Default::default(),
            report: None,
        };
        self.inbox.push_back(Input::Update(update));
    }
}

fn number_of(task: &TaskAddress) -> usize {
    task.task_id.job().unwrap().parse().unwrap()
}

fn is_waiting(job: &JobObject) -> bool {
    job.status.as_ref().is_ok_and(|status| status.live_tasks().next().is_none())
}

fn namespace_of(tenant: usize) -> String {
    format!("tenant-{tenant}")
}

fn quotas(jobs: &[Job], guaranteed_gpus: u64) -> Vec<QuotaObject> {
    let quota = |tenant| QuotaObject {
        namespace: namespace_of(tenant),
        name: "share".into(),
        spec: Ok(serde_json::from_value(json!({"guaranteed": {"gpu": guaranteed_gpus}})).unwrap()),
        status: None,
    };
    jobs.iter().map(|job| job.tenant).collect::<BTreeSet<_>>().into_iter().map(quota).collect()
}

fn clocks(second: u64) -> Now {
    let milliseconds = ((EPOCH_SECONDS + second) * 1000).cast_signed();
    Now { uptime: Uptime(milliseconds), wall: Moment(milliseconds) }
}
