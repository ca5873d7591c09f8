//! The agents, their offers and their tasks, as they stand at one moment of a round.

use std::time::Duration;

use crate::scheduler::state::fleet::Fleet;
use crate::scheduler::gang_layout::first_fit;
use crate::scheduler::state::ledger::Ledger;
use crate::scheduler::state::occupancy::Occupancy;
use crate::scheduler::state::offer_pool::OfferPool;
use crate::scheduler::state::queue::QueuedStep;
use crate::config::Scheduling;
use gpujob_core::model::agent::Agent;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::demand::Demand;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::offer::Offer;
use gpujob_core::model::time::{Now, seconds};

/// If the agents cannot be listed, one that has made no offer for this long may have left.
const LONGEST_SILENCE: Duration = seconds(30);

#[derive(Clone, Copy)]
pub struct Cluster<'a> {
    pub now: Now,
    pub rules: Scheduling,
    pub fleet: &'a Fleet,
    pub occupancy: &'a Occupancy,
    pub offers: &'a OfferPool,
    pub ledger: &'a Ledger,
}

impl Cluster<'_> {
    pub fn is_promoted(&self, step: &QueuedStep) -> bool {
        step.is_promoted(self.rules, self.now.wall)
    }

    /// Whether the agent could run a task of the demand if it were idle, and finish it before any maintenance.
    pub fn could_host(&self, agent: &Agent, demand: &Demand) -> bool {
        demand.could_run_on(agent)
            && !agent.maintenance.is_some_and(|window| window.overlaps(self.now.wall, demand.time_limit))
    }

    /// Waiting cannot help where an offer has the amounts and still does not fit, such as with disk in several pieces.
    pub fn is_worth_waiting_for(&self, agent_id: &AgentId, agent: &Agent, demand: &Demand) -> bool {
        let is_useless = |offer: &Offer| {
            let has_amounts = |(member, _): (&Demand, usize)| member.required_free().fits_in(&offer.capacity());
            demand.groups().all(has_amounts) && !self.fleet.fits(demand, offer)
        };
        let mut offers = self.offers.of_agent(agent_id).map(|index| &self.offers[index]);
        let is_present = self.fleet.is_listed() || self.now.uptime.since(agent.last_offer) < LONGEST_SILENCE;
        is_present
            && self.could_host(agent, demand)
            && self.fleet.shuns(agent_id, demand).is_none()
            && !offers.any(|offer| offer.role == agent.role && is_useless(offer))
    }

    /// Whether the demand could be met if the agents were idle.
    pub fn has_enough_hosts(&self, demand: &Demand) -> bool {
        self.could_be_met_by(self.fleet.entries(), demand)
    }

    pub fn could_be_met_by<'h>(
        &self,
        hosts: impl Iterator<Item = (&'h AgentId, &'h Agent)> + Clone,
        demand: &Demand,
    ) -> bool {
        let takes = |(agent_id, agent), part: &Demand| {
            part.could_run_on(agent) && self.is_worth_waiting_for(agent_id, agent, demand)
        };
        first_fit(demand, hosts, takes).is_ok()
    }

    /// What no task holds or has been granted, whether or not it is on offer.
    pub fn unused_on(&self, agent_id: &AgentId, agent: &Agent) -> Amounts {
        let own = self.occupancy.held_on(agent_id);
        let granted = self.ledger.granted_on(agent_id).iter().map(|task| task.amounts).sum();
        agent.total.amounts.minus(agent.held_by_others(own)).minus(own).minus(granted)
    }
}
