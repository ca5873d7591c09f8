//! Mesos's allocator in virtual time, with one framework, and no faults.

use std::collections::BTreeMap;
use std::time::Duration;

use gpujob_core::engine_io::TaskLaunch;
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::amounts::{Amounts, Capacity, ONE_PORT, PORTS, ResourceKind};
use gpujob_core::model::ids::{AgentId, OfferId, TaskId};
use gpujob_core::model::offer::{CustomPiece, Offer, Piece, sum_pieces};
use gpujob_core::model::time::Moment;

pub const ROLE: &str = "gpujob";
pub const CPUS_PER_GPU: u64 = 4;
pub const MEBIBYTES_PER_GPU: u64 = 16_384;

struct Agent {
    id: AgentId,
    free: Amounts,
    /// An offer of all that was free is with the framework.
    is_offered: bool,
    /// What was declined is withheld until then, unless more becomes free.
    filtered_until: Moment,
}

pub struct Allocator {
    total: Amounts,
    agents: Vec<Agent>,
    /// The agent and the resources of each task.
    tasks: BTreeMap<TaskId, (usize, Amounts)>,
    pub is_suppressed: bool,
}

impl Allocator {
    pub fn new(agents: usize, gpus_per_agent: u64) -> Self {
        let total = Amounts::default()
            .with(ResourceKind::Gpu, 1000)
            .with(ResourceKind::Cpu, CPUS_PER_GPU * 1000)
            .with(ResourceKind::Memory, MEBIBYTES_PER_GPU * 1000)
            .times(gpus_per_agent);
        let agent = |index| Agent {
            id: format!("{index:05}").into(),
            free: total,
            is_offered: false,
            filtered_until: Moment(0),
        };
        Self { total, agents: (0..agents).map(agent).collect(), tasks: BTreeMap::new(), is_suppressed: false }
    }

    /// One round of the allocator. An offer has its agent's id.
    pub fn allocate(&mut self, now: Moment) -> Vec<Offer> {
        let mut offers = Vec::new();
        if self.is_suppressed {
            return offers;
        }
        for agent in &mut self.agents {
            if !agent.is_offered && agent.filtered_until <= now && agent.free != Amounts::default() {
                agent.is_offered = true;
                offers.push(offer_of(agent));
            }
        }
        offers
    }

    pub fn revive(&mut self) {
        self.is_suppressed = false;
        for agent in &mut self.agents {
            agent.filtered_until = Moment(0);
        }
    }

    pub fn answer(&mut self, offer_ids: &[OfferId], launches: &[TaskLaunch], refuse: Duration, now: Moment) {
        for offer_id in offer_ids {
            let agent = &mut self.agents[offer_id.parse::<usize>().unwrap()];
            agent.is_offered = false;
            agent.filtered_until = now + refuse;
        }
        for launch in launches {
            let index: usize = launch.task.agent_id.parse().unwrap();
            let used = sum_pieces(&launch.pieces);
            let agent = &mut self.agents[index];
            assert!(agent.free.covers(used), "{} does not fit its agent", launch.name);
            agent.free = agent.free.minus(used);
            self.tasks.insert(launch.task.task_id.clone(), (index, used));
        }
    }

    /// Another framework takes all that is free on the agent, under this task id.
    pub fn give_away(&mut self, agent_id: &AgentId, task_id: TaskId) {
        let index: usize = agent_id.parse().unwrap();
        self.tasks.insert(task_id, (index, std::mem::take(&mut self.agents[index].free)));
    }

    /// The framework's connection has ended, and its offers with it.
    pub fn disconnect(&mut self) {
        self.is_suppressed = false;
        for agent in &mut self.agents {
            agent.is_offered = false;
        }
    }

    pub fn end_task(&mut self, task_id: &TaskId) {
        let (index, used) = self.tasks.remove(task_id).unwrap();
        let agent = &mut self.agents[index];
        agent.free = agent.free.plus(used);
        agent.filtered_until = Moment(0);
    }

    pub fn agents(&self) -> Vec<AgentReport> {
        let capacity = |amounts| Capacity { amounts, custom: [(PORTS.into(), ports().amount)].into() };
        let report = |agent: &Agent| AgentReport {
            agent_id: agent.id.clone(),
            role: ROLE.into(),
            is_drained: false,
            total: capacity(self.total),
            free: capacity(agent.free),
            installed_gpus: self.total.gpus(),
            attributes: Default::default(),
            volumes: Vec::new(),
        };
        self.agents.iter().map(report).collect()
    }
}

fn offer_of(agent: &Agent) -> Offer {
    let piece =
        |kind: ResourceKind| Piece { kind, amount: agent.free[kind], reserved: false, origin: kind.name().into() };
    Offer {
        ids: vec![agent.id.as_str().into()],
        agent_id: agent.id.clone(),
        role: ROLE.into(),
        pieces: [ResourceKind::Gpu, ResourceKind::Cpu, ResourceKind::Memory].map(piece).into(),
        custom_pieces: vec![ports()],
        ip: Some([10, 0, 0, 1].into()),
        ..Offer::default()
    }
}

/// Every offer has the same ones, as if no task held any.
pub fn ports() -> CustomPiece {
    CustomPiece { name: PORTS.into(), amount: 100 * ONE_PORT, port_ranges: vec![31_000..=31_099], ..Default::default() }
}
