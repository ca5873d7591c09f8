//! Runs a log's jobs through the real engine, in virtual time.
//!
//! For `BUSY_SECONDS` after each arrival, launch or end, the clock moves by the second and the allocator runs as often.
//! Then it leaps, since the same offers would only be declined again and again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde_json::json;

use crate::allocator::{Allocator, CPUS_PER_GPU, MEBIBYTES_PER_GPU, ROLE};
use crate::api::{JobStatus, decode_spec};
use crate::engine::Engine;
use crate::engine::config::Config;
use crate::engine::io::{Call, Cause, Change, Effect, Input, MesosState, TaskLaunch, Update};
use crate::log::{Job, Machine};
use crate::model::hidden::Hidden;
use crate::model::ids::{JobRef, TaskAddress, TaskId, job_of_task};
use crate::model::objects::JobObject;
use crate::model::time::{Moment, Now, Uptime, seconds};

/// Longer than a decline filter.
const BUSY_SECONDS: u64 = 7;
const LONGEST_LEAP_SECONDS: u64 = 3600;
const EPOCH_SECONDS: u64 = 1_800_000_000;
const YEAR: u32 = 365 * 86_400;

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
    endings: BTreeMap<(u64, TaskId), TaskAddress>,
    arrived: usize,
    starts: Vec<Option<u64>>,
}

impl<'a> Replay<'a> {
    pub fn new(jobs: &'a [Job], machine: Machine) -> Self {
        let config = Config {
            roles: vec![ROLE.into()],
            // No message is lost here, and no task has memory to sample.
            reconcile_period: seconds(YEAR),
            memory_sample_period: None,
            ..Config::default()
        };
        let inbox = [
            Input::JobsListed { uids: BTreeSet::new() },
            Input::Quotas(Ok(Vec::new())),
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
            starts: vec![None; jobs.len()],
        }
    }

    /// Returns how long each job waited for its first start.
    pub fn run(mut self) -> Vec<u64> {
        while self.arrived < self.jobs.len() || !self.objects.is_empty() {
            self.play_second();
            self.second = self.next_second();
        }
        self.starts.iter().zip(self.jobs).map(|(start, job)| start.unwrap() - job.submitted).collect()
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
        next_event.unwrap_or(u64::MAX).clamp(self.second + 1, self.second + LONGEST_LEAP_SECONDS)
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
            let task = entry.remove();
            self.allocator.end_task(&task.task_id);
            self.report(task, MesosState::Finished);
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
            job: JobRef { uid: name.clone(), namespace: format!("tenant-{}", job.tenant), name },
            version: self.version,
            generation: 1,
            created: clocks(self.second).wall,
            deleted: None,
            finalizers: Vec::new(),
            owner: None,
            healthy_when_running: false,
            spec: decode_spec(&json!({"steps": [step]}).to_string()),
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
            Effect::Call(Call::Kill { task }) => panic!("{} was killed", task.task_id),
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
            assert!(self.starts[number].is_some(), "job {number} did not run: {:?}", object.status);
            self.objects.remove(&number);
            self.inbox.push_back(Input::JobRemoved { uid: job.uid });
        }
    }

    fn start_task(&mut self, launch: TaskLaunch) {
        let number: usize = job_of_task(&launch.task.task_id).unwrap().parse().unwrap();
        self.starts[number].get_or_insert(self.second);
        self.busy_until = self.second + BUSY_SECONDS;
        let end = self.second + self.jobs[number].run_time;
        self.endings.insert((end, launch.task.task_id.clone()), launch.task.clone());
        self.report(launch.task, MesosState::Running);
    }

    fn report(&mut self, task: TaskAddress, state: MesosState) {
        let message = Hidden(String::new());
        let update = Update { task, state, cause: Cause::Command, message, at: None, uuid: Some(Vec::new()) };
        self.inbox.push_back(Input::Update(update));
    }
}

fn clocks(second: u64) -> Now {
    let milliseconds = ((EPOCH_SECONDS + second) * 1000).cast_signed();
    Now { uptime: Uptime(milliseconds), wall: Moment(milliseconds) }
}
