//! Runs a scheduler in virtual time, as if every task used its whole time limit and no other job arrived.
//!
//! The forecast is no part of a running engine. It stands in for both `Engine` and Mesos.

use std::collections::BTreeMap;

use super::config::Scheduling;
use super::interface::{BadAgents, Device, Grant, LiveTask, Preemption, Standing};
use super::jobs::standing;
use super::scheduler::Scheduler;
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::amounts::ResourceKind;
use gpujob_core::model::forecast::{Expectation, NoBasis, Snapshot};
use gpujob_core::model::history::GpuQuarantine;
use gpujob_core::model::ids::{AgentId, JobUid, StepKey};
use gpujob_core::model::offer::{CustomPiece, Offer, OfferedVolume, Piece, sum_pieces};
use gpujob_core::model::time::{Alarm, Moment, Now, Uptime, seconds};

/// Limits the rounds so that a forecast takes a few seconds. A round's cost grows with the agents and jobs.
const MAX_ROUNDS_TIMES_SIZE: usize = 1_000_000;

struct VirtualCluster {
    scheduler: Scheduler,
    now: Moment,
    jobs: BTreeMap<JobUid, Standing>,
    /// Only the largest role of each agent, since the roles share the agent's resources.
    agents: BTreeMap<AgentId, AgentReport>,
    /// Starts far above the launch number of any real task.
    next_launch: u64,
    starts: BTreeMap<StepKey, Moment>,
    /// Each is taken to be its agent's last.
    gpu_quarantines: Vec<GpuQuarantine>,
}

/// Puts the waiting steps in order, and says when each will start.
pub fn forecast(snapshot: Snapshot) -> Vec<Expectation> {
    let Snapshot { now, jobs, quotas, agents, history } = snapshot;
    let mut scheduler = Scheduler::new(history.rules.map_or_else(Scheduling::default, Into::into));
    scheduler.set_quotas(quotas);
    scheduler.set_past_use(&history.average_gpus);
    let quarantines = history.quarantines.iter().filter(|(_, quarantine)| quarantine.until() > now);
    let quarantined = quarantines.map(|(agent_id, _)| agent_id.clone()).collect();
    scheduler.set_bad_agents(BadAgents { quarantined, ..BadAgents::default() });

    let is_cluster_seen = agents.is_some();
    let mut reports = agents.unwrap_or_default();
    reports.sort_by_key(|report| report.total.amounts);
    let standings = jobs.into_iter().filter_map(|job| standing(job, now));
    let mut cluster = VirtualCluster {
        scheduler,
        now,
        jobs: standings.map(|job| (job.position.uid.clone(), job)).collect(),
        agents: reports.into_iter().map(|report| (report.agent_id.clone(), report)).collect(),
        next_launch: u64::MAX / 2,
        starts: BTreeMap::new(),
        gpu_quarantines: history.gpu_quarantines.clone(),
    };
    for uid in cluster.jobs.keys().cloned().collect::<Vec<_>>() {
        cluster.publish(&uid);
    }

    // Claims on room are not stored, so preempt again to rebuild them before listing the order.
    let alarm = cluster.preempt();
    let mut expectations = cluster.scheduler.steps_in_order(cluster.clocks());
    let otherwise = if is_cluster_seen { cluster.run(&expectations, alarm) } else { NoBasis::ClusterNotSeen };
    for expectation in &mut expectations {
        if !is_cluster_seen || expectation.start.is_ok() {
            expectation.start = cluster.starts.get(&expectation.key).copied().ok_or(otherwise);
        }
    }
    expectations
}

impl VirtualCluster {
    fn clocks(&self) -> Now {
        Now { uptime: Uptime(self.now.0), wall: self.now }
    }

    /// Runs rounds until every step that can start has started. Returns why any remaining step has no estimate.
    fn run(&mut self, expectations: &[Expectation], mut alarm: Alarm) -> NoBasis {
        let mut awaited: Vec<&StepKey> =
            expectations.iter().filter(|step| step.start.is_ok()).map(|step| &step.key).collect();
        for _ in 0..MAX_ROUNDS_TIMES_SIZE / (self.agents.len() + self.jobs.len()).max(1) {
            let next_reopening = self.apply_gpu_quarantines();
            let has_granted = self.schedule();
            awaited.retain(|key| !self.starts.contains_key(key));
            if awaited.is_empty() {
                break;
            }
            let tasks = self.jobs.values().flat_map(|job| &job.usage.tasks);
            let next_end = tasks.filter_map(|task| task.latest_end(self.now)).min();
            // Run again after a grant, which can move a reservation off agents that other steps could use.
            let next_round = has_granted.then(|| self.now + seconds(1));
            let next_alarm = alarm.next.map(|time| Moment(time.0));
            let Some(next) = [next_end, next_round, next_alarm, next_reopening].into_iter().flatten().min() else {
                return NoBasis::NoTimeLimit;
            };
            self.end_tasks_until(next.max(self.now + seconds(1)));
            alarm = self.preempt();
        }
        NoBasis::TooFarBack
    }

    /// Tells the scheduler of the quarantines that are still in force. Returns when the first of them ends.
    fn apply_gpu_quarantines(&mut self) -> Option<Moment> {
        if !self.gpu_quarantines.is_empty() {
            self.gpu_quarantines.retain(|quarantine| quarantine.until() > self.now);
            self.scheduler.set_gpu_quarantines(&self.gpu_quarantines);
        }
        self.gpu_quarantines.iter().map(GpuQuarantine::until).min()
    }

    /// Runs a pass of preemption. The alarm says when the next pass is due.
    fn preempt(&mut self) -> Alarm {
        self.scheduler.agents_listed(Some(self.agents.values().cloned().collect()));
        let mut alarm = Alarm::new(self.clocks());
        for preemption in self.scheduler.preempt(&mut alarm) {
            self.stop(&preemption);
        }
        alarm
    }

    fn publish(&mut self, uid: &JobUid) {
        let Some(job) = self.jobs.get(uid) else { return };
        self.scheduler.set_usage(&job.position, job.usage.clone());
        let requests = job.steps.iter().map(|step| &step.request).filter(|request| request.count > 0);
        self.scheduler.set_requests(job.position.clone(), requests.cloned().collect(), Uptime::default());
    }

    /// Gives the victims a time limit that has just run out. Unlike real victims, they do not rejoin the queue.
    fn stop(&mut self, preemption: &Preemption) {
        let Some(job) = self.jobs.get_mut(&preemption.job) else { return };
        for task in job.usage.tasks.iter_mut().filter(|task| preemption.launches.contains(&task.launch)) {
            task.is_stopping = true;
            task.is_preempted = true;
            task.timeout = Some(self.now.since(task.began));
        }
        self.publish(&preemption.job);
    }

    /// Returns whether anything was granted.
    fn schedule(&mut self) -> bool {
        let now = self.clocks();
        for agent in self.agents.values().filter(|agent| !agent.is_drained) {
            self.scheduler.add_offer(offer_of(agent), now.uptime);
        }
        let grants = self.scheduler.decide(usize::MAX, &[], now).grants;
        let has_granted = !grants.is_empty();
        for (key, grants) in grants {
            self.start(&key, grants);
            self.publish(&key.job);
            self.starts.entry(key).or_insert(self.now);
        }
        has_granted
    }

    fn start(&mut self, key: &StepKey, grants: Vec<Grant>) {
        let Some(Standing { usage, steps, .. }) = self.jobs.get_mut(&key.job) else { return };
        let Some(step) = steps.iter_mut().find(|step| step.request.step == key.step) else { return };
        let demand = &step.request.demand;
        let grace = demand.grace_if_preempted.unwrap_or_default();
        step.request.count = step.request.count.saturating_sub((grants.len() / demand.task_count()) as u32);
        step.request.has_tasks = true;
        for Grant { agent_id, pieces, devices, borrows_room, .. } in grants {
            let amounts = sum_pieces(&pieces);
            if let Some(agent) = self.agents.get_mut(&agent_id) {
                agent.free.amounts = agent.free.amounts.minus(amounts);
            }
            usage.amounts = usage.amounts.plus(amounts);
            let device = |index| Device { agent_id: agent_id.clone(), index };
            usage.devices.extend(devices.into_iter().flatten().map(device));
            self.next_launch += 1;
            usage.tasks.push(LiveTask {
                launch: self.next_launch,
                step: Some(step.position),
                is_rank: demand.gang.is_some(),
                agent_id,
                amounts,
                launched: self.now,
                began: self.now,
                timeout: demand.time_limit.map(|limit| limit.saturating_sub(grace)),
                grace,
                is_preemptible: demand.grace_if_preempted.is_some(),
                borrows_room,
                ..LiveTask::default()
            });
        }
    }

    fn end_tasks_until(&mut self, time: Moment) {
        let before = std::mem::replace(&mut self.now, time);
        let mut changed = Vec::new();
        for (uid, Standing { usage, steps, .. }) in &mut self.jobs {
            let has_ended = |task: &mut LiveTask| task.latest_end(before).is_some_and(|end| end <= time);
            for task in usage.tasks.extract_if(.., has_ended) {
                if let Some(agent) = self.agents.get_mut(&task.agent_id) {
                    agent.free.amounts = agent.free.amounts.plus(task.amounts).least_of(agent.total.amounts);
                }
                usage.amounts = usage.amounts.minus(task.amounts);
                let gpus = task.amounts.gpus().whole() as usize;
                usage.devices.extract_if(.., |device| device.agent_id == task.agent_id).take(gpus).for_each(drop);
                if let Some(step) =
                    steps.iter_mut().find(|step| Some(step.position) == task.step && step.later_indexes > 0)
                {
                    step.later_indexes -= 1;
                    step.request.count += 1;
                }
                changed.push(uid.clone());
            }
        }
        changed.dedup();
        for uid in changed {
            self.publish(&uid);
        }
    }
}

fn offer_of(agent: &AgentReport) -> Offer {
    let origin = bytes::Bytes::new;
    let piece = |kind| Piece { kind, amount: agent.free.amounts[kind], reserved: false, origin: origin() };
    let custom_piece =
        |(name, amount): (&String, &u64)| CustomPiece { name: name.clone(), amount: *amount, ..CustomPiece::default() };
    let volume = |id| OfferedVolume { id, is_volume: true, origin: origin() };
    Offer {
        ids: vec![agent.agent_id.as_str().into()],
        agent_id: agent.agent_id.clone(),
        role: agent.role.clone(),
        pieces: ResourceKind::ALL.map(piece).into(),
        custom_pieces: agent.free.custom.iter().map(custom_piece).collect(),
        volumes: agent.volumes.iter().cloned().map(volume).collect(),
        attributes: agent.attributes.clone(),
        ..Offer::default()
    }
}
