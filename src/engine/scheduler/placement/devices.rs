//! Hands out GPU indexes on agents that count their GPUs but let every task open all of them.

use std::collections::{BTreeMap, BTreeSet};

use crate::scheduler::state::fleet::Fleet;
use gpujob_core::model::amounts::ResourceKind;
use gpujob_core::model::demand::Demand;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::offer::Offer;

#[derive(Default)]
pub struct GpuIndexes {
    in_use: BTreeMap<AgentId, BTreeSet<u32>>,
    agents_with_orphans: BTreeSet<AgentId>,
}

impl GpuIndexes {
    pub fn mark_in_use(&mut self, agent_id: &AgentId, index: u32) {
        self.in_use.entry(agent_id.clone()).or_default().insert(index);
    }

    pub fn mark_orphan_on(&mut self, agent_id: &AgentId) {
        self.agents_with_orphans.insert(agent_id.clone());
    }

    /// The indexes for one task, if they can be known to be free.
    ///
    /// Mesos offers a GPU again before its task's end is reported, and a task that was given up on holds indexes that no
    /// status names. So indexes are handed out only while status accounts for every GPU that is not on offer.
    pub fn free_for(&self, demand: &Demand, offer: &Offer, fleet: &Fleet) -> Option<Vec<u32>> {
        let agent = fleet.agent_of(offer)?;
        let wanted = usize::try_from(demand.shape.need[ResourceKind::Gpu] / 1000).ok()?;
        let in_use = self.in_use.get(&offer.agent_id);
        let accounted_for = offer.amounts()[ResourceKind::Gpu] / 1000 + in_use.map_or(0, BTreeSet::len) as u64;
        let usable = agent.total.amounts[ResourceKind::Gpu] / 1000;
        // A GPU that is on offer and still in status counts twice, which can hide one that an orphan holds.
        let is_in_doubt = accounted_for < usable || self.agents_with_orphans.contains(&offer.agent_id);
        if wanted > 0 && is_in_doubt {
            return None;
        }
        let installed =
            if fleet.has_ever_been_listed() { agent.installed_gpus / 1000 } else { usable.max(accounted_for) };
        let is_free = |index: &u32| in_use.is_none_or(|in_use| !in_use.contains(index));
        let free: Vec<u32> = (0..u32::try_from(installed).ok()?).filter(is_free).take(wanted).collect();
        (free.len() == wanted).then_some(free)
    }
}
