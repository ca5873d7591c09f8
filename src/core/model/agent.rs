//! Agents, as the master lists them and as their offers show them.

use std::sync::Arc;

use indexmap::IndexMap;
use smallvec::SmallVec;

use super::amounts::{Amounts, Capacity, Gpus};
use super::ids::{AgentId, VolumeId};
use super::matching::Attributes;
use super::offer::Maintenance;
use super::time::Uptime;

/// One value for each role of each agent. A hash map with one inline value is used for speed: every offer is looked up
/// in several such maps, and most agents have one role.
///
/// Iteration is in the order of insertion, so the hasher's random seed affects no decision.
pub type ByAgent<Value> = IndexMap<AgentId, SmallVec<[Value; 1]>, foldhash::fast::RandomState>;

/// What one role can use of one agent, by the master's list.
#[derive(Clone, Debug)]
pub struct AgentReport {
    pub agent_id: AgentId,
    pub role: String,
    /// An operator has drained or deactivated the agent, so it takes no work.
    pub is_drained: bool,
    pub total: Capacity,
    pub free: Capacity,
    pub installed_gpus: Gpus,
    pub attributes: Arc<Attributes>,
    pub volumes: Vec<VolumeId>,
}

/// What one role can use of one agent.
#[derive(Default)]
pub struct Agent {
    pub role: String,
    pub total: Capacity,
    pub free: Capacity,
    /// The resources that other frameworks used, by each of the master's last two lists of agents.
    pub unaccounted: [Option<Amounts>; 2],
    /// All of the agent's GPUs, whichever role may use them.
    pub installed_gpus: Gpus,
    pub attributes: Arc<Attributes>,
    pub volumes: Vec<VolumeId>,
    pub maintenance: Option<Maintenance>,
    pub last_offer: Uptime,
    /// The number of scheduling rounds that had run at `last_offer`.
    pub round_of_last_offer: u64,
}

impl Agent {
    /// What other frameworks hold, if this controller's tasks hold `own`.
    ///
    /// Takes the smallest of three estimates, since each can be too high: an offer may have only part of what is free,
    /// and a list of agents may be older than a task's end.
    pub fn held_by_others(&self, own: Amounts) -> Amounts {
        let by_latest_report = self.total.amounts.minus(self.free.amounts).minus(own);
        self.unaccounted.into_iter().flatten().fold(by_latest_report, Amounts::least_of)
    }

    pub fn has_gpus(&self) -> bool {
        self.total.amounts.has_gpus()
    }
}
