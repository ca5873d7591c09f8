//! Describes jobs and agents in a line each, for the table tests.

use std::cmp::Reverse;
use std::sync::Arc;

use super::Scheduler;
use crate::config::Scheduling;
use crate::interface::{LiveTask, QueuePosition, StepRequest, Usage};
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::amounts::{Amounts, Capacity, Gpus, PORTS, ResourceKind};
use gpujob_core::model::demand::{Demand, Gang, Group, Shape};
use gpujob_core::model::ids::StepKey;
use gpujob_core::model::matching::Attribute;
use gpujob_core::model::objects::QuotaObject;
use gpujob_core::model::offer::{CustomPiece, Offer, Piece};
use gpujob_core::model::time::{Alarm, Moment, Now, Uptime, seconds};

pub const NOW: Now = Now { uptime: Uptime(1_000_000), wall: Moment(1_800_000_000_000) };

pub fn amounts(gpus: u64, cpus: u64) -> Amounts {
    Amounts::default().with_gpus(Gpus::from_whole(gpus)).with(ResourceKind::Cpu, cpus * 1000)
}

#[derive(Clone)]
pub struct Waiter {
    job: &'static str,
    priority: i32,
    pub request: StepRequest,
}

/// `name` is `[NAMESPACE/]JOB[.STEP]`.
pub fn job(name: &'static str, gpus: u64, cpus: u64) -> Waiter {
    let (job, step) = name.split_at(name.find('.').unwrap_or(name.len()));
    let demand = Demand::anywhere(Shape { need: amounts(gpus, cpus), ..Shape::default() });
    let request = StepRequest {
        step: step.into(),
        demand,
        count: 1,
        has_tasks: false,
        is_exclusive: false,
        queued: NOW.wall,
        reclaimed_after: seconds(0),
    };
    Waiter { job, priority: 0, request }
}

impl Waiter {
    pub fn with(mut self, change: impl FnOnce(&mut StepRequest)) -> Self {
        change(&mut self.request);
        self
    }

    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    pub fn waited(self, time: u32) -> Self {
        self.with(|step| step.queued = NOW.wall - seconds(time))
    }

    pub fn limit(self, time: u32) -> Self {
        self.with(|step| step.demand.time_limit = Some(seconds(time)))
    }

    pub fn nodes(self, count: usize) -> Self {
        let groups = vec![Group { name: None, count, member: self.request.demand.clone() }];
        self.gang(Gang { groups, is_spread: true, same_attribute: None })
    }

    /// Each group is given by its count, and the GPUs and CPUs of a member.
    pub fn groups(self, sizes: &[(usize, u64, u64)], same_attribute: Option<&str>) -> Self {
        let group =
            |&(count, gpus, cpus)| Group { name: Some("g".into()), count, member: job("", gpus, cpus).request.demand };
        let groups = sizes.iter().map(group).collect();
        self.gang(Gang { groups, is_spread: false, same_attribute: same_attribute.map(Into::into) })
    }

    fn gang(self, gang: Gang) -> Self {
        self.with(|step| step.demand = Demand::default().with_gang(gang))
    }
}

pub fn offer(agent: &str, gpus: u64, cpus: u64) -> Offer {
    let free = amounts(gpus, cpus);
    let piece = |kind: ResourceKind| Piece { kind, amount: free[kind], reserved: false, origin: kind.name().into() };
    let port =
        CustomPiece { name: PORTS.into(), amount: 100_000, port_ranges: vec![31_000..=31_099], ..Default::default() };
    Offer {
        ids: vec![agent.into()],
        agent_id: agent.into(),
        pieces: ResourceKind::ALL.map(piece).into(),
        custom_pieces: vec![port],
        ..Offer::default()
    }
}

pub fn with_attribute(name: &str, value: &str, offer: Offer) -> Offer {
    Offer { attributes: Arc::new([(name.into(), Attribute::Values(vec![value.into()]))].into()), ..offer }
}

/// The agents are busy and have 8 GPUs and 8 CPUs each, but one called `cpu` has no GPUs. A step is overdue after 20 s.
pub fn scheduler(agents: &str, waiters: &[Waiter]) -> Scheduler {
    let mut scheduler = Scheduler::new(Scheduling::default());
    let report = |agent: &str| {
        let total = offer(agent, if agent == "cpu" { 0 } else { 8 }, 8).capacity();
        AgentReport {
            agent_id: agent.into(),
            role: String::new(),
            is_drained: false,
            installed_gpus: total.amounts.gpus(),
            total,
            free: Capacity::default(),
            attributes: Arc::default(),
            volumes: Vec::new(),
        }
    };
    scheduler.agents_listed(Some(agents.split(' ').map(report).collect()));
    for steps in waiters.chunk_by(|one, next| one.job == next.job) {
        let created = steps[0].request.queued;
        let position = QueuePosition { priority: Reverse(steps[0].priority), created, ..position(steps[0].job) };
        let requests = steps.iter().map(|step| step.request.clone()).collect();
        scheduler.set_requests(position, requests, NOW.uptime - NOW.wall.since(created));
    }
    scheduler
}

pub fn position(job: &str) -> QueuePosition {
    let namespace = job.split_once('/').map_or("", |(namespace, _)| namespace).into();
    QueuePosition { namespace, name: job.into(), uid: job.into(), ..QueuePosition::default() }
}

/// A task without a time limit.
pub fn task(agent: &str, gpus: u64, run_seconds: u32) -> LiveTask {
    LiveTask {
        agent_id: agent.into(),
        amounts: amounts(gpus, 1),
        began: NOW.wall - seconds(run_seconds),
        ..LiveTask::default()
    }
}

pub fn start(scheduler: &mut Scheduler, job: &str, task: LiveTask) {
    scheduler.set_usage(&position(job), Usage { amounts: task.amounts, tasks: vec![task], devices: Vec::new() });
}

pub fn set_quota(scheduler: &mut Scheduler, namespace: &str, yaml: &str) {
    let spec = Ok(serde_yaml::from_str(yaml).unwrap());
    scheduler.set_quota(QuotaObject { namespace: namespace.into(), name: "q".into(), spec, status: None });
}

/// Runs a pass of preemption with the offer at hand, and names the jobs that must stop a task.
pub fn preempt(scheduler: &mut Scheduler, offer: Offer) -> String {
    scheduler.add_offer(offer, NOW.uptime);
    scheduler.preempt(&mut Alarm::new(NOW)).into_iter().map(|preemption| preemption.job.to_string()).collect()
}

/// Runs a round. Says `STEP on AGENT` for each grant, and then `STEP: OBSTACLE` for each step that was held back.
pub fn round(scheduler: &mut Scheduler, offers: &[Offer]) -> String {
    for offer in offers {
        scheduler.add_offer(offer.clone(), NOW.uptime);
    }
    let decisions = scheduler.decide(usize::MAX, &[], NOW);
    let mut lines = Vec::new();
    for (StepKey { job, step }, grants) in &decisions.grants {
        lines.extend(grants.iter().map(|grant| format!("{job}{step} on {}", grant.agent_id)));
    }
    lines.extend(decisions.obstacles.iter().map(|(StepKey { job, step }, why)| format!("{job}{step}: {why:?}")));
    lines.join(", ")
}
