//! What the scheduler knows, and the snapshot of that knowledge from which every decision is made.

mod bad_gpus;
mod fleet;
mod ledger;
mod occupancy;
mod offer_pool;
mod queue;
mod shares;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::time::Duration;

pub use self::bad_gpus::BadGpus;
pub use self::fleet::Fleet;
pub use self::ledger::Ledger;
pub use self::occupancy::{Occupancy, Occupant, RunningJob};
pub use self::offer_pool::{OfferPool, Score};
pub use self::queue::{ByDemand, HeldBack, OFFER_PATIENCE, Queue, QueuedStep};
pub use self::shares::{Share, Shares};

use super::gang_layout::first_fit;
use crate::config::{DECLINE_FILTER, Scheduling};
use gpujob_core::model::agent::Agent;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::demand::Demand;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::offer::Offer;
use gpujob_core::model::time::{Now, seconds};

/// If the agents cannot be listed, an agent that has made no offer for this long may have left.
const LONGEST_SILENCE: Duration = seconds(30);

#[derive(Default)]
pub struct State {
    pub rules: Scheduling,
    pub queue: Queue,
    pub shares: Shares,
    pub fleet: Fleet,
    pub occupancy: Occupancy,
    pub offers: OfferPool,
    pub changes: Changes,
}

/// Counts the changes to the state. A costly search remembers the count at which it ran, and runs again only when
/// the count has grown.
#[derive(Clone, Copy, Default)]
pub struct Changes {
    pub agent_lists: u64,
    pub tasks: u64,
    pub requests: u64,
    pub quotas: u64,
}

impl Changes {
    /// The changes that affect when an agent will have room.
    pub fn to_room(self) -> u64 {
        self.agent_lists + self.tasks
    }

    pub fn in_all(self) -> u64 {
        self.to_room() + self.requests + self.quotas
    }
}

/// The state at one moment. A round takes its grants out of `offers` and enters them in `ledger`. Nothing else changes.
pub struct Snapshot<'a> {
    pub now: Now,
    pub rules: Scheduling,
    pub changes: Changes,
    pub queue: &'a Queue,
    pub shares: &'a Shares,
    pub fleet: &'a Fleet,
    pub occupancy: &'a Occupancy,
    pub offers: &'a mut OfferPool,
    pub ledger: Ledger,
    // Built on first use, so that a round need not read the whole queue or fleet for each step.
    steps_with_gpus: OnceCell<Vec<&'a QueuedStep>>,
    steps_by_demand: OnceCell<BTreeMap<&'a Demand, Vec<&'a QueuedStep>>>,
    recently_declined: OnceCell<Vec<(&'a AgentId, &'a Agent)>>,
}

impl State {
    pub fn snapshot(&mut self, now: Now) -> Snapshot<'_> {
        Snapshot {
            now,
            rules: self.rules,
            changes: self.changes,
            queue: &self.queue,
            shares: &self.shares,
            fleet: &self.fleet,
            occupancy: &self.occupancy,
            offers: &mut self.offers,
            ledger: Ledger::default(),
            steps_with_gpus: OnceCell::new(),
            steps_by_demand: OnceCell::new(),
            recently_declined: OnceCell::new(),
        }
    }
}

impl<'a> Snapshot<'a> {
    pub fn steps_with_gpus(&self) -> &[&'a QueuedStep] {
        self.steps_with_gpus.get_or_init(|| self.queue.steps().filter(|step| step.needs_gpus()).collect())
    }

    pub fn steps_with(&self, demand: &Demand) -> &[&'a QueuedStep] {
        let by_demand = self.steps_by_demand.get_or_init(|| {
            let mut by_demand = BTreeMap::<&Demand, Vec<&QueuedStep>>::new();
            for step in self.queue.steps() {
                by_demand.entry(&step.demand).or_default().push(step);
            }
            by_demand
        });
        by_demand.get(demand).map_or(&[], Vec::as_slice)
    }

    /// The agents whose offers were answered a moment ago, and which a revive would bring back.
    pub fn recently_declined(&self) -> &[(&'a AgentId, &'a Agent)] {
        let since = self.now.uptime - DECLINE_FILTER * 2;
        self.recently_declined.get_or_init(|| self.fleet.offered_in_earlier_rounds(since))
    }

    /// A step that has waited this long is overdue: it may reserve agents.
    pub fn reserve_after(&self) -> Duration {
        self.rules.reserve_after
    }

    pub fn is_overdue(&self, step: &QueuedStep) -> bool {
        step.has_waited(self.reserve_after(), self.now.wall)
    }

    /// Whether the step has waited so long that it goes ahead of higher priorities and smaller shares.
    pub fn is_promoted(&self, step: &QueuedStep) -> bool {
        self.rules.promote_after.is_some_and(|duration| step.has_waited(duration, self.now.wall))
    }

    /// What the namespace holds, with what the round has granted it.
    pub fn held_by(&self, namespace: &str) -> Amounts {
        self.shares.held_by(namespace).plus(self.ledger.granted_to(namespace))
    }

    /// Whether the quotas let the step's demand be met once more.
    pub fn is_within_quota(&self, step: &QueuedStep) -> bool {
        self.shares.refusal(step.namespace(), self.held_by(step.namespace()), step.demand.total_need()).is_none()
    }

    pub fn can_take_more(&self, step: &QueuedStep) -> bool {
        self.ledger.left_to_grant(step) > 0 && self.is_within_quota(step)
    }

    /// Whether the agent, if idle, could run a task of the demand and finish before any maintenance.
    pub fn could_host(&self, agent: &Agent, demand: &Demand) -> bool {
        demand.could_run_on(agent)
            && !agent.maintenance.is_some_and(|window| window.overlaps(self.now.wall, demand.time_limit))
    }

    /// Whether the agent could take a task of the demand once other tasks end. Waiting cannot help if the agent's offer
    /// has the amounts and still does not fit, as when its disk is in several pieces.
    pub fn is_worth_waiting_for(&self, agent_id: &AgentId, agent: &Agent, demand: &Demand) -> bool {
        let is_useless = |offer: &Offer| {
            let has_amounts = |(member, _): (&Demand, usize)| member.required_free().fits_in(&offer.capacity());
            demand.groups().all(has_amounts) && !self.fleet.fits(demand, offer)
        };
        let mut offers = self.offers.of_agent(agent_id).map(|index| &self.offers[index]);
        let is_present = self.fleet.is_listed || self.now.uptime.since(agent.last_offer) < LONGEST_SILENCE;
        is_present
            && self.could_host(agent, demand)
            && !self.fleet.shuns(agent_id, demand)
            && !offers.any(|offer| offer.role == agent.role && is_useless(offer))
    }

    /// Whether the demand could be met if all agents were idle.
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

    /// What no task holds or has been granted on the agent, whether or not it is on offer.
    pub fn unused_on(&self, agent_id: &AgentId, agent: &Agent) -> Amounts {
        let own = self.occupancy.held_on(agent_id);
        agent.total.amounts.minus(agent.held_by_others(own)).minus(own).minus(self.ledger.granted_on(agent_id))
    }
}
