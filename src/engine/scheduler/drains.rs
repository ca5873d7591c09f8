//! Reserves agents for a large step that smaller ones keep overtaking. A drained agent takes no other work until that
//! step has started. Nothing that runs there is stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::fleet::Fleet;
use super::offer_pool::OfferPool;
use super::queue::QueuedStep;
use crate::engine::interface::QueuePosition;
use crate::model::agent::Agent;
use crate::model::demand::Demand;
use crate::model::ids::AgentId;
use crate::model::offer::Offer;
use crate::model::time::{Now, seconds};

/// No further drain starts once one agent in this many is drained.
const DRAINED_SHARE: usize = 4;
/// If the agents cannot be listed, one that has made no offer for this long may have left.
const LONGEST_SILENCE: Duration = seconds(30);

#[derive(Default)]
pub struct Drains {
    /// A job has at most one drain, however many of its steps wait.
    by_job: BTreeMap<Arc<QueuePosition>, Drain>,
}

struct Drain {
    step: String,
    agents: BTreeSet<AgentId>,
}

/// The agents and offers as a round sees them.
#[derive(Clone, Copy)]
pub struct Cluster<'a> {
    pub now: Now,
    pub fleet: &'a Fleet,
    pub offers: &'a OfferPool,
}

impl Cluster<'_> {
    /// Whether the agent could run the demand if it were idle, and finish it before any maintenance.
    pub fn could_host(&self, agent: &Agent, demand: &Demand) -> bool {
        demand.could_run_on(agent)
            && !agent.maintenance.is_some_and(|window| window.overlaps(self.now.wall, demand.time_limit))
    }

    /// Draining cannot help where an offer has the amounts and still does not fit, such as with disk in several pieces.
    fn is_worth_draining(&self, agent_id: &AgentId, agent: &Agent, demand: &Demand) -> bool {
        let is_useless =
            |offer: &Offer| demand.required_free().fits_in(&offer.capacity()) && !self.fleet.fits(demand, offer);
        let mut offers = self.offers.of_agent(agent_id).map(|index| &self.offers[index]);
        let is_present = self.fleet.is_listed() || self.now.uptime.since(agent.last_offer) < LONGEST_SILENCE;
        is_present
            && self.could_host(agent, demand)
            && !offers.any(|offer| offer.role == agent.role && is_useless(offer))
    }
}

impl Drains {
    pub fn positions(&self) -> Vec<Arc<QueuePosition>> {
        self.by_job.keys().cloned().collect()
    }

    pub fn agents_for(&self, step: &QueuedStep) -> Option<&BTreeSet<AgentId>> {
        let drain = self.by_job.get(&step.position)?;
        if drain.step == step.key.step { Some(&drain.agents) } else { None }
    }

    pub fn is_drained(&self, agent_id: &AgentId) -> bool {
        self.by_job.values().any(|drain| drain.agents.contains(agent_id))
    }

    /// Whether the step's drain still has the right number of agents, and each of them could still run it.
    pub fn is_still_useful(&self, step: &QueuedStep, cluster: Cluster) -> bool {
        let Some(agents) = self.agents_for(step) else { return false };
        let is_useful = |agent_id: &AgentId| {
            cluster.fleet.roles_of(agent_id).any(|agent| cluster.is_worth_draining(agent_id, agent, &step.demand))
        };
        agents.len() == step.demand.agent_count() && agents.iter().all(is_useful)
    }

    /// Drains the agents that lack the least of what the step needs, unless too many are drained already.
    pub fn try_start(&mut self, step: &QueuedStep, cluster: Cluster) {
        let demand = &step.demand;
        let drained: BTreeSet<&AgentId> = self.by_job.values().flat_map(|drain| &drain.agents).collect();
        let limit = (cluster.fleet.agent_count() / DRAINED_SHARE).max(1);
        if self.by_job.contains_key(&step.position) || drained.len() >= limit {
            return;
        }
        let mut candidates: Vec<(&AgentId, &Agent)> = cluster.fleet.entries().collect();
        candidates.retain(|(agent_id, agent)| {
            !drained.contains(agent_id) && cluster.is_worth_draining(agent_id, agent, demand)
        });
        candidates.sort_by_key(|(_, agent)| demand.shape.need.minus(agent.free.amounts));
        let mut chosen = BTreeSet::new();
        for (agent_id, _) in candidates {
            chosen.insert(agent_id.clone());
            if chosen.len() == demand.agent_count() {
                self.by_job.insert(step.position.clone(), Drain { step: step.key.step.clone(), agents: chosen });
                return;
            }
        }
    }

    pub fn end(&mut self, position: &QueuePosition) {
        self.by_job.remove(position);
    }
}

#[cfg(test)]
mod tests {
    use crate::engine::scheduler::testing::{NOW, Waiter, job, offer, round, scheduler};
    use crate::model::ids::JobRef;
    use crate::model::time::{Now, seconds};

    fn large(name: &'static str, gpus: u64, waited_seconds: u32) -> Waiter {
        Waiter { waited_seconds, ..job(name, gpus, 1) }
    }

    #[test]
    fn a_drain_starts_when_an_overdue_step_is_about_to_be_overtaken() {
        let both = || vec![offer("x", 2, 8), offer("y", 4, 8)];
        let on_y = || vec![offer("y", 4, 8)];
        for (case, waiting, offers, expected) in [
            ("not yet overdue", vec![large("big", 8, 19)], on_y(), &["small on y"][..]),
            ("overdue", vec![large("big", 8, 20)], on_y(), &["small: Drain"]),
            ("too large for any agent", vec![large("big", 9, 20)], on_y(), &["small on y"]),
            ("the agent that lacks the least", vec![large("big", 8, 20)], both(), &["small on x"]),
            ("only a share of the agents", vec![large("big", 8, 21), large("huge", 7, 20)], both(), &["small on x"]),
        ] {
            let jobs = [waiting, vec![job("small", 1, 1)]].concat();
            assert_eq!(round(&mut scheduler(&["x", "y"], &jobs), &offers), expected, "{case}");
        }
    }

    #[test]
    fn a_drain_lasts_until_its_step_starts_or_leaves() {
        for (case, free_gpus, is_removed, expected) in [
            ("still too little", 7, false, &["small: Drain"][..]),
            ("enough at last", 8, false, &["big on x"]),
            ("the job is gone", 7, true, &["small on x"]),
        ] {
            let mut scheduler = scheduler(&["x"], &[large("big", 8, 20), job("small", 1, 1)]);
            assert_eq!(round(&mut scheduler, &[offer("x", 4, 8)]), ["small: Drain"]);
            if is_removed {
                scheduler.remove_job(&JobRef { uid: "big".into(), ..JobRef::default() });
            }
            assert_eq!(round(&mut scheduler, &[offer("x", free_gpus, 8)]), expected, "{case}");
        }
    }

    #[test]
    fn a_gang_is_not_held_back_by_its_own_drain_when_an_equal_gang_is() {
        let mut gang = large("gang", 8, 20);
        gang.demand.nodes = Some(2);
        let twin = Waiter { name: "twin", priority: 1, waited_seconds: 0, ..gang.clone() };
        let mut scheduler = scheduler(&["x", "y"], &[gang, twin, job("small", 1, 1)]);
        assert_eq!(round(&mut scheduler, &[offer("x", 4, 8)]), ["small: Drain"]);
        // No offers are gathered for a gang that is held back, so it would wait for ever.
        assert_eq!(round(&mut scheduler, &[offer("x", 8, 8)]), ["small: Drain", "twin: Drain"]);
    }

    #[test]
    fn without_a_list_of_agents_a_drain_leaves_an_agent_that_has_gone_silent() {
        for (silent_seconds, is_other_agent_drained) in [(29, false), (30, true)] {
            let mut scheduler = scheduler(&["x", "y"], &[large("big", 8, 20), job("small", 1, 1)]);
            scheduler.agents_listed(None);
            assert_eq!(round(&mut scheduler, &[offer("x", 4, 8)]), ["small: Drain"]);
            let later = Now { uptime: NOW.uptime + seconds(silent_seconds), ..NOW };
            scheduler.add_offer(offer("y", 2, 8), later.uptime);
            let grants = scheduler.decide(usize::MAX, &[], later).grants;
            assert_eq!(grants.is_empty(), is_other_agent_drained, "after {silent_seconds} s");
        }
    }
}
