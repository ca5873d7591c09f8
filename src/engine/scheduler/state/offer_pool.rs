//! The offers at hand. A round sorts them once, and then finds a step's best offer without reading the others.

use std::collections::BTreeSet;
use std::ops::Index;

use super::fleet::Fleet;
use super::occupancy::Occupancy;
use crate::interface::OfferIndex;
use gpujob_core::model::agent::{Agent, ByAgent};
use gpujob_core::model::amounts::{Amounts, Gpus};
use gpujob_core::model::demand::{Demand, Site};
use gpujob_core::model::ids::{AgentId, OfferId};
use gpujob_core::model::offer::Offer;
use gpujob_core::model::time::Moment;

const IDLE: Moment = Moment(i64::MAX);

/// How well an agent suits a task that fits it. Lower is better, and the fields count in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score {
    /// The step last failed on this agent.
    pub is_avoided: bool,
    /// Work without GPUs goes to agents without GPUs first.
    pub has_gpus: bool,
    /// The tightest fit keeps whole agents free.
    pub free_gpus: Gpus,
}

impl Score {
    pub fn of_agent(demand: &Demand, agent_id: &AgentId, agent: &Agent) -> Self {
        Self {
            is_avoided: demand.avoid.as_ref() == Some(agent_id),
            has_gpus: agent.has_gpus(),
            free_gpus: agent.free.amounts.gpus(),
        }
    }
}

/// The part of `Score` that is the same for every step, followed by the tie-breakers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    has_gpus: bool,
    free_gpus: Gpus,
    /// The agent with the oldest task is filled first, since it is unlikely to empty soon and the others then can.
    busy_since: Moment,
    index: OfferIndex,
}

#[derive(Default)]
pub struct OfferPool {
    /// In the order of arrival. A rescinded offer is replaced by an empty one, so that the indexes stay valid.
    #[expect(clippy::vec_box, reason = "Offers are large, and each is moved several times before it is answered.")]
    offers: Vec<Box<Offer>>,
    /// One key for each of `offers`.
    keys: Vec<SortKey>,
    /// An agent has at most one offer for each role. Its offers are sorted by role.
    by_agent: ByAgent<OfferIndex>,
    with_volumes: BTreeSet<OfferIndex>,
    largest: Amounts,
    /// Filled by `sort`.
    sorted: BTreeSet<SortKey>,
}

impl OfferPool {
    pub fn is_empty(&self) -> bool {
        self.by_agent.is_empty()
    }

    /// Merges the offer with any earlier one of its agent and role. `agent_has_gpus` is given the merged offer.
    pub fn add(&mut self, offer: Box<Offer>, agent_has_gpus: impl FnOnce(&Offer) -> bool) {
        let index = self.index_for(&offer);
        if !offer.volumes.is_empty() {
            self.with_volumes.insert(index);
        }
        match self.offers.get_mut(index) {
            Some(earlier) => earlier.merge(*offer),
            None => self.offers.push(offer),
        }
        let merged = &self.offers[index];
        let amounts = merged.amounts();
        let free_gpus = amounts.gpus();
        let key = SortKey { has_gpus: agent_has_gpus(merged), free_gpus, busy_since: IDLE, index };
        match self.keys.get_mut(index) {
            Some(earlier) => *earlier = key,
            None => self.keys.push(key),
        }
        self.largest = self.largest.most_of(amounts);
    }

    /// The index of the offer for the same agent and role, or else a new index.
    fn index_for(&mut self, offer: &Offer) -> OfferIndex {
        let of_agent = self.by_agent.entry(offer.agent_id.clone()).or_default();
        match of_agent.binary_search_by(|index| self.offers[*index].role.cmp(&offer.role)) {
            Ok(position) => of_agent[position],
            Err(position) => {
                of_agent.insert(position, self.offers.len());
                self.offers.len()
            }
        }
    }

    /// Adds an offer that the fleet has already noted.
    pub fn put_back(&mut self, offer: Box<Offer>, fleet: &Fleet) {
        self.add(offer, |offer| fleet.agent_of(offer).is_some_and(Agent::has_gpus));
    }

    pub fn remove(&mut self, offer_id: &OfferId) -> Option<Offer> {
        let index = self.offers.iter().position(|offer| offer.ids.contains(offer_id))?;
        let offer = std::mem::take(&mut *self.offers[index]);
        let of_agent = self.by_agent.get_mut(&offer.agent_id)?;
        of_agent.retain(|other| *other != index);
        if of_agent.is_empty() {
            self.by_agent.swap_remove(&offer.agent_id);
        }
        Some(offer)
    }

    pub fn into_offers(self) -> impl Iterator<Item = (OfferIndex, Box<Offer>)> {
        self.offers.into_iter().enumerate().filter(|(_, offer)| !offer.ids.is_empty())
    }

    /// No offer has more of any kind than this.
    pub fn largest(&self) -> Amounts {
        self.largest
    }

    pub fn sort(&mut self, occupancy: &Occupancy) {
        for (key, offer) in self.keys.iter_mut().zip(&self.offers) {
            key.busy_since = occupancy.on(&offer.agent_id).map(|occupant| occupant.task.launched).min().unwrap_or(IDLE);
        }
        self.sorted = self.keys.iter().copied().collect();
    }

    pub fn score(&self, demand: &Demand, index: OfferIndex) -> Score {
        let SortKey { has_gpus, free_gpus, .. } = self.keys[index];
        Score { is_avoided: demand.avoid.as_ref() == Some(&self.offers[index].agent_id), has_gpus, free_gpus }
    }

    pub fn of_agent(&self, agent_id: &AgentId) -> impl Iterator<Item = OfferIndex> + Clone {
        self.by_agent.get(agent_id).into_iter().flatten().copied()
    }

    /// The offers that may fit, best first: those with the job's volume, then those of `preferred_agents`, then the
    /// rest by score. An offer can come twice.
    pub fn candidates(
        &self,
        demand: &Demand,
        preferred_agents: &BTreeSet<&AgentId>,
    ) -> impl Iterator<Item = OfferIndex> + Clone {
        let has_volume = |index: &OfferIndex| demand.volume_in(&self.offers[*index]).is_some();
        let mut preferred: Vec<OfferIndex> =
            preferred_agents.iter().flat_map(|agent_id| self.of_agent(agent_id)).collect();
        if demand.site != Site::Anywhere {
            preferred.extend(self.with_volumes.iter().copied().filter(has_volume));
        }
        preferred.sort_by_key(|index| {
            let is_preferred = preferred_agents.contains(&self.offers[*index].agent_id);
            (!has_volume(index), !is_preferred, self.score(demand, *index), *index)
        });
        let others = if matches!(demand.site, Site::Volume(_)) { None } else { Some(self.by_score(demand)) };
        preferred.into_iter().chain(others.into_iter().flatten())
    }

    /// Skips the offers with too few GPUs without reading them.
    fn by_score(&self, demand: &Demand) -> impl Iterator<Item = OfferIndex> + Clone {
        let free_gpus = demand.shape.need.gpus();
        let with_enough_gpus = move |has_gpus| {
            let first = SortKey { has_gpus, free_gpus, busy_since: Moment(i64::MIN), index: 0 };
            let last = SortKey { has_gpus, free_gpus: Gpus::MAX, busy_since: IDLE, index: OfferIndex::MAX };
            self.sorted.range(first..=last).map(|key| key.index)
        };
        let sorted = with_enough_gpus(false).chain(with_enough_gpus(true));
        let avoided = demand.avoid.iter().flat_map(|agent_id| self.of_agent(agent_id));
        sorted.filter(|index| !self.score(demand, *index).is_avoided).chain(avoided)
    }

    pub fn spend<T>(&mut self, index: OfferIndex, take: impl FnOnce(&mut Offer) -> T) -> T {
        self.sorted.remove(&self.keys[index]);
        let taken = take(&mut self.offers[index]);
        self.keys[index].free_gpus = self.offers[index].amounts().gpus();
        self.sorted.insert(self.keys[index]);
        taken
    }
}

impl Index<OfferIndex> for OfferPool {
    type Output = Offer;

    fn index(&self, index: OfferIndex) -> &Offer {
        &self.offers[index]
    }
}
