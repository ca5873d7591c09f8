//! Describes jobs and agents in a line each, for the table tests.

use std::cmp::Reverse;
use std::sync::Arc;

use super::Scheduler;
use crate::config::Scheduling;
use crate::interface::{LiveTask, QueuePosition, StepRequest, Usage};
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::amounts::{Amounts, Capacity, PORTS, ResourceKind};
use gpujob_core::model::demand::{Demand, Gang, Group, Shape};
use gpujob_core::model::offer::{CustomPiece, Offer, Piece};
use gpujob_core::model::time::{Moment, Now, Uptime, seconds};

pub const NOW: Now = Now { uptime: Uptime(0), wall: Moment(1_800_000_000_000) };

pub fn amounts(gpus: u64, cpus: u64) -> Amounts {
    Amounts::default().with(ResourceKind::Gpu, gpus * 1000).with(ResourceKind::Cpu, cpus * 1000)
}

/// A job with one step in the queue.
#[derive(Clone)]
pub struct Waiter {
    /// `NAMESPACE/NAME`, or a name alone.
    pub name: &'static str,
    pub demand: Demand,
    pub count: u32,
    pub priority: i32,
    pub waited_seconds: u32,
}

pub fn job(name: &'static str, gpus: u64, cpus: u64) -> Waiter {
    let demand = Demand::anywhere(Shape { need: amounts(gpus, cpus), ..Shape::default() });
    Waiter { name, demand, count: 1, priority: 0, waited_seconds: 0 }
}

pub fn nodes(waiter: Waiter, count: usize) -> Waiter {
    let group = Group { name: None, count, member: waiter.demand.clone() };
    let gang = Gang { groups: vec![group], is_spread: true, same_attribute: None };
    Waiter { demand: waiter.demand.with_gang(gang), ..waiter }
}

/// Each group is given by its count, and the GPUs and CPUs of a member. They are named g0, g1 and so on.
pub fn groups(waiter: Waiter, sizes: &[(usize, u64, u64)], same_attribute: Option<&str>) -> Waiter {
    let mut groups = Vec::new();
    for (position, &(count, gpus, cpus)) in sizes.iter().enumerate() {
        groups.push(Group { name: Some(format!("g{position}")), count, member: job("", gpus, cpus).demand });
    }
    let gang = Gang { groups, is_spread: false, same_attribute: same_attribute.map(Into::into) };
    Waiter { demand: waiter.demand.with_gang(gang), ..waiter }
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

/// The agents are busy and have 8 GPUs and 8 CPUs each, but one called `cpu` has no GPUs. A step is overdue after 20 s.
pub fn scheduler(agents: &[&str], jobs: &[Waiter]) -> Scheduler {
    let mut scheduler = Scheduler::new(Scheduling::default());
    let report = |agent: &&str| {
        let total = offer(agent, if *agent == "cpu" { 0 } else { 8 }, 8).capacity();
        AgentReport {
            agent_id: agent.to_string(),
            role: String::new(),
            is_drained: false,
            installed_gpus: total.amounts[ResourceKind::Gpu],
            total,
            free: Capacity::default(),
            attributes: Arc::default(),
            volumes: Vec::new(),
        }
    };
    scheduler.agents_listed(Some(agents.iter().map(report).collect()));
    for job in jobs {
        let queued = NOW.wall - seconds(job.waited_seconds);
        let position = QueuePosition {
            namespace: job.name.split_once('/').map_or("", |(namespace, _)| namespace).into(),
            priority: Reverse(job.priority),
            created: queued,
            name: job.name.into(),
            uid: job.name.into(),
        };
        let request = StepRequest {
            step: "a".into(),
            demand: job.demand.clone(),
            count: job.count,
            has_tasks: false,
            is_exclusive: false,
            queued,
        };
        scheduler.set_requests(position, vec![request], NOW.uptime - seconds(job.waited_seconds));
    }
    scheduler
}

/// Adds a job with one task that has no time limit.
pub fn run_task(scheduler: &mut Scheduler, name: &str, agent: &str, gpus: u64, run_seconds: u32) {
    let began = NOW.wall - seconds(run_seconds);
    let task = LiveTask { agent_id: agent.into(), amounts: amounts(gpus, 1), began, ..LiveTask::default() };
    let usage = Usage { amounts: task.amounts, tasks: vec![task], ..Usage::default() };
    scheduler.set_usage(&QueuePosition { uid: name.into(), ..QueuePosition::default() }, usage);
}

/// Runs a round. Gives `JOB on AGENT` for each grant, and then `JOB: RULE` for each step that a rule has held back.
pub fn round(scheduler: &mut Scheduler, offers: &[Offer]) -> Vec<String> {
    for offer in offers {
        scheduler.add_offer(offer.clone(), NOW.uptime);
    }
    let decisions = scheduler.decide(usize::MAX, &[], NOW);
    let mut lines = Vec::new();
    for (key, grants) in &decisions.grants {
        lines.extend(grants.iter().map(|grant| format!("{} on {}", key.job, grant.agent_id)));
    }
    lines.extend(decisions.obstacles.iter().map(|(key, obstacle)| format!("{}: {obstacle:?}", key.job)));
    lines
}

pub fn step(name: &str, gpus: u64) -> StepRequest {
    StepRequest {
        step: name.into(),
        demand: job("", gpus, 1).demand,
        count: 1,
        has_tasks: false,
        is_exclusive: false,
        queued: NOW.wall,
    }
}

/// The steps are all of one job.
pub fn queue_steps(scheduler: &mut Scheduler, steps: Vec<StepRequest>) {
    scheduler.set_requests(QueuePosition::default(), steps, NOW.uptime);
}

/// Runs a round, and gives the names of the steps that got something.
pub fn steps_served(scheduler: &mut Scheduler, offer: Offer) -> Vec<String> {
    scheduler.add_offer(offer, NOW.uptime);
    scheduler.decide(usize::MAX, &[], NOW).grants.into_keys().map(|key| key.step).collect()
}
