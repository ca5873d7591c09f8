//! Agents, as the master lists them and as their offers show them.

use std::sync::Arc;

use indexmap::IndexMap;
use smallvec::SmallVec;

use super::amounts::{Amounts, Capacity, ResourceKind};
use super::ids::{AgentId, VolumeId};
use super::matching::Attributes;
use super::offer::Maintenance;
use super::time::Uptime;

/// A value for each role of an agent. Most agents have one role, and each offer is looked up in several of these.
///
/// Agents are in the order in which they were entered, so the hasher's seed has no effect on any decision.
pub type ByAgent<Value> = IndexMap<AgentId, SmallVec<[Value; 1]>, foldhash::fast::RandomState>;

/// What one role can use of one agent, by the master's list.
#[derive(Clone, Debug)]
pub struct AgentReport {
    pub agent_id: AgentId,
    pub role: String,
    /// An operator has drained or deactivated it, so it takes no work.
    pub is_drained: bool,
    pub total: Capacity,
    pub free: Capacity,
    pub installed_gpus: u64,
    pub attributes: Arc<Attributes>,
    pub volumes: Vec<VolumeId>,
}

/// What one role can use of one agent.
#[derive(Default)]
pub struct Agent {
    pub role: String,
    pub total: Capacity,
    pub free: Capacity,
    /// What no task of this controller accounted for, in the last two lists of agents.
    pub unaccounted: [Option<Amounts>; 2],
    /// In thousandths, whatever role they are reserved to.
    pub installed_gpus: u64,
    pub attributes: Arc<Attributes>,
    pub volumes: Vec<VolumeId>,
    pub maintenance: Option<Maintenance>,
    pub last_offer: Uptime,
    /// How many rounds of scheduling there had been by then.
    pub round_of_last_offer: u64,
}

impl Agent {
    /// What other frameworks hold, if this controller's tasks hold `own`.
    ///
    /// An offer can be for a part of what is free, and a list can be older than a task's end. So only what all of them
    /// agree on counts.
    pub fn held_by_others(&self, own: Amounts) -> Amounts {
        let by_latest_report = self.total.amounts.minus(self.free.amounts).minus(own);
        self.unaccounted.into_iter().flatten().fold(by_latest_report, Amounts::least_of)
    }

    pub fn has_gpus(&self) -> bool {
        self.total.amounts[ResourceKind::Gpu] > 0
    }
}
