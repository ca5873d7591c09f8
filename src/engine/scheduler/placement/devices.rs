//! Hands out GPU indexes on agents that count their GPUs but let every task open all of them.

use std::collections::{BTreeMap, BTreeSet};

use crate::scheduler::state::{Fleet, Snapshot};
use gpujob_core::model::demand::Demand;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::matching::is_unfenced;
use gpujob_core::model::offer::Offer;

#[derive(Default)]
pub struct GpuIndexes {
    in_use: BTreeMap<AgentId, BTreeSet<u32>>,
    agents_with_orphans: BTreeSet<AgentId>,
}

impl GpuIndexes {
    pub fn new(snapshot: &Snapshot, agents_with_orphans: &[&AgentId]) -> Self {
        let mut indexes = Self::default();
        if snapshot.fleet.has_unfenced {
            for device in snapshot.occupancy.jobs().flat_map(|job| &job.usage.devices) {
                indexes.in_use.entry(device.agent_id.clone()).or_default().insert(device.index);
            }
            indexes.agents_with_orphans.extend(agents_with_orphans.iter().copied().cloned());
        }
        indexes
    }

    /// Marks the indexes for one task as used. Returns `None` on an agent that fences its GPUs.
    pub fn take(&mut self, demand: &Demand, offer: &Offer, fleet: &Fleet) -> Option<Vec<u32>> {
        if !is_unfenced(&offer.attributes) {
            return None;
        }
        let free = self.free_for(demand, offer, fleet)?;
        self.in_use.entry(offer.agent_id.clone()).or_default().extend(&free);
        Some(free)
    }

    /// Free indexes for one task, but only while the jobs' statuses account for every GPU that is not on offer. A task
    /// that was given up on holds indexes that no status names.
    pub fn free_for(&self, demand: &Demand, offer: &Offer, fleet: &Fleet) -> Option<Vec<u32>> {
        let agent = fleet.agent_of(offer)?;
        let wanted = usize::try_from(demand.shape.need.gpus().whole()).ok()?;
        let in_use = self.in_use.get(&offer.agent_id);
        let accounted_for = offer.amounts().gpus().whole() + in_use.map_or(0, BTreeSet::len) as u64;
        let usable = agent.total.amounts.gpus().whole();
        // On an agent with an orphaned task, the free indexes are unknown. Mesos offers a GPU again before reporting
        // its task's end, so that GPU counts twice and can hide the orphan's GPU.
        let is_in_doubt = accounted_for < usable || self.agents_with_orphans.contains(&offer.agent_id);
        if wanted > 0 && is_in_doubt {
            return None;
        }
        let installed =
            if fleet.has_ever_been_listed { agent.installed_gpus.whole() } else { usable.max(accounted_for) };
        let is_free = |index: &u32| in_use.is_none_or(|in_use| !in_use.contains(index));
        let free: Vec<u32> = (0..u32::try_from(installed).ok()?).filter(is_free).take(wanted).collect();
        (free.len() == wanted).then_some(free)
    }
}
