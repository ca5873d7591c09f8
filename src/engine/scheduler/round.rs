//! One round of scheduling: goes through the steps in order, and grants each the offers that placement chooses.

use std::collections::{BTreeMap, VecDeque};

use super::kept_room::{KeptRoom, Obstacle};
use super::order::{self, Ahead, ShareOrder};
use super::placement::{Choice, GpuIndexes, Placement};
use super::state::{ByDemand, OfferPool, QueuedStep, Snapshot};
use crate::interface::{Grant, OfferIndex, QueuePosition, VolumeGrant};
use gpujob_core::model::demand::{Demand, Site};
use gpujob_core::model::ids::{AgentId, StepKey};
use gpujob_core::model::matching::{gpu_vendor, skips_gpu_checks};
use gpujob_core::model::offer::Offer;

pub struct Decisions {
    /// What is left of every offer.
    pub offers: OfferPool,
    pub grants: BTreeMap<StepKey, Vec<Grant>>,
    /// Why steps did not get an offer that they fit.
    pub obstacles: BTreeMap<StepKey, Obstacle>,
    /// Gangs for which enough agents have room, though not all of those agents have made an offer.
    pub gangs_lacking_offers: Vec<Demand>,
    /// The round ended because it had served `max_steps` steps.
    pub is_cut_short: bool,
}

struct Round<'a> {
    snapshot: Snapshot<'a>,
    kept_room: &'a mut KeptRoom,
    gpu_indexes: GpuIndexes,
    obstacles: BTreeMap<StepKey, Obstacle>,
    /// The demands that have found no offer. They are not tried again, since offers only shrink during a round.
    unplaceable: ByDemand<Option<Obstacle>>,
    /// The steps that have waited `reserve_after` and found no offer: all promoted ones, and the first other of each
    /// demand.
    overdue: VecDeque<&'a QueuedStep>,
    overdue_demands: ByDemand<()>,
    /// False once an overdue step has to wait for other reservations to end. Later steps may not reserve ahead of it.
    can_reserve: bool,
}

pub fn run<'a>(
    snapshot: Snapshot<'a>,
    kept_room: &'a mut KeptRoom,
    max_steps: usize,
    agents_with_orphans: &[&AgentId],
) -> Decisions {
    snapshot.offers.sort(snapshot.occupancy);
    kept_room.urgent_demands.clear();
    let mut round = Round {
        gpu_indexes: GpuIndexes::new(&snapshot, agents_with_orphans),
        snapshot,
        kept_room,
        obstacles: BTreeMap::new(),
        unplaceable: ByDemand::default(),
        overdue: VecDeque::new(),
        overdue_demands: ByDemand::default(),
        can_reserve: true,
    };
    for ahead in order::ahead_of_shares(&round.snapshot, round.kept_room) {
        match ahead {
            Ahead::Claims(key) => round.serve_claims(&key),
            Ahead::Urgent(step) => round.serve_urgent(step),
            Ahead::Reservation(position) => round.serve_reservation(&position),
        }
    }
    round.kept_room.reservations.review(&round.snapshot);
    let is_cut_short = round.serve_by_shares(max_steps);
    Decisions {
        gangs_lacking_offers: round.gangs_lacking_offers(),
        offers: std::mem::take(round.snapshot.offers),
        grants: round.snapshot.ledger.into_grants(),
        obstacles: round.obstacles,
        is_cut_short,
    }
}

impl<'a> Round<'a> {
    fn serve_claims(&mut self, key: &StepKey) {
        let Some(step) = self.snapshot.queue.get(key) else {
            self.kept_room.claims.take(key);
            return;
        };
        while !self.kept_room.claims.of(key).is_empty() && self.try_grant(step) {}
    }

    fn serve_urgent(&mut self, step: &QueuedStep) {
        while self.try_grant(step) {}
        // Keep agents for an urgent step even if it has a claim: another agent may have room before its victims stop.
        if self.snapshot.can_take_more(step) && self.snapshot.has_enough_hosts(&step.demand) {
            self.kept_room.urgent_demands.push(step.demand.clone());
        }
    }

    /// A reservation ends when its step starts, leaves the queue, exceeds a quota, or can no longer use the agents.
    fn serve_reservation(&mut self, position: &QueuePosition) {
        if let Some(step) = self.kept_room.reservations.step_at(position, self.snapshot.queue)
            && self.snapshot.can_take_more(step)
            && self.kept_room.reservations.is_still_useful(step, &self.snapshot)
            && !self.try_grant(step)
        {
            return;
        }
        self.kept_room.reservations.remove(position);
    }

    /// Returns whether the step's demand was met once.
    fn try_grant(&mut self, step: &QueuedStep) -> bool {
        if !self.snapshot.can_take_more(step) {
            return false;
        }
        let Choice::Offers(chosen) = self.placement().choose(step) else { return false };
        self.grant(step, &chosen);
        true
    }

    /// Returns whether the round was cut short.
    fn serve_by_shares(&mut self, max_steps: usize) -> bool {
        // Stop early if no step fits any offer. A full cluster keeps offering leftovers, and sorting a queue is costly.
        let largest = self.snapshot.offers.largest();
        if !self.snapshot.queue.steps().any(|step| largest.covers(step.demand.shape.need)) {
            return false;
        }
        let mut order = ShareOrder::new(&self.snapshot);
        while let Some(step) = order.next(&self.snapshot) {
            if self.snapshot.ledger.steps_served() >= max_steps && !self.snapshot.ledger.has_served(step) {
                return true;
            }
            if !self.snapshot.can_take_more(step) {
                order.finish_step();
                continue;
            }
            match self.choose(step) {
                Choice::Offers(chosen) => {
                    // A new reservation can close the chosen agents, and a new order can put another step first.
                    let must_choose_again = self.reserve_for_overtaken(&chosen)
                        || self.kept_room.reservations.has_one_with_time() && order.put_shortest_first(&self.snapshot);
                    if !must_choose_again {
                        self.grant(step, &chosen);
                    }
                }
                Choice::Nothing(obstacle) => {
                    self.note_waiting(step, obstacle);
                    order.leave_step_waiting();
                }
            }
        }
        false
    }

    fn choose(&mut self, step: &QueuedStep) -> Choice {
        // A step for which room is kept may get an offer that other steps with the same demand were refused.
        if self.kept_room.is_kept_for(step, self.snapshot.shares) {
            return self.placement().choose(step);
        }
        if let Some(obstacle) = self.unplaceable.get(&step.demand) {
            return Choice::Nothing(*obstacle);
        }
        let choice = self.placement().choose(step);
        if let Choice::Nothing(obstacle) = choice {
            self.unplaceable.insert(&step.demand, obstacle);
        }
        choice
    }

    fn note_waiting(&mut self, step: &'a QueuedStep, obstacle: Option<Obstacle>) {
        if let Some(obstacle) = obstacle {
            self.obstacles.insert(step.key.clone(), obstacle);
        }
        if self.kept_room.may_reserve(step, &self.snapshot)
            && (self.snapshot.is_promoted(step) || self.overdue_demands.get(&step.demand).is_none())
        {
            self.overdue_demands.insert(&step.demand, ());
            self.overdue.push_back(step);
        }
    }

    /// Tries to reserve agents for the first overdue step that could use an agent of `chosen`, which a later step is
    /// about to take. Returns whether there was such an overdue step.
    fn reserve_for_overtaken(&mut self, chosen: &[OfferIndex]) -> bool {
        if !self.can_reserve {
            return false;
        }
        let snapshot = &self.snapshot;
        let is_overtaken = |step: &&QueuedStep| {
            let mut agents = chosen.iter().filter_map(|index| snapshot.fleet.agent_of(&snapshot.offers[*index]));
            agents.any(|agent| snapshot.could_host(agent, &step.demand))
        };
        let Some(step) = self.overdue.iter().position(is_overtaken).and_then(|place| self.overdue.remove(place)) else {
            return false;
        };
        self.overdue_demands.remove(&step.demand);
        self.can_reserve = self.kept_room.reservations.try_start(step, snapshot);
        true
    }

    fn grant(&mut self, step: &QueuedStep, chosen: &[OfferIndex]) {
        for (member, &index) in step.demand.members().zip(chosen) {
            let offer = &self.snapshot.offers[index];
            let devices = self.gpu_indexes.take(member, offer, self.snapshot.fleet);
            let borrows_room = self.kept_room.would_be_guest(step, &offer.agent_id, &self.snapshot);
            let grant = self.snapshot.offers.spend(index, |offer| take_grant(offer, index, member));
            self.snapshot.ledger.add(step, Grant { devices, borrows_room, ..grant });
        }
        if let Some(&first) = chosen.first() {
            self.kept_room.claims.granted(&step.key, &self.snapshot.offers[first].agent_id);
        }
    }

    fn gangs_lacking_offers(&self) -> Vec<Demand> {
        let lacks_offers = |step: &&QueuedStep| {
            step.demand.task_count() > 1
                && self.snapshot.can_take_more(step)
                && self.placement().has_enough_agents_with_room(step)
        };
        self.snapshot.queue.steps().filter(lacks_offers).map(|step| step.demand.clone()).collect()
    }

    fn placement(&self) -> Placement<'_, 'a> {
        Placement { snapshot: &self.snapshot, kept_room: self.kept_room, gpu_indexes: &self.gpu_indexes }
    }
}

fn take_grant(offer: &mut Offer, index: OfferIndex, demand: &Demand) -> Grant {
    let volume = match (demand.volume_in(offer), &demand.site) {
        (Some(existing), _) => Some(VolumeGrant::Existing(existing.clone())),
        (None, Site::NewVolume { size, .. }) => offer.take_disk(*size).map(VolumeGrant::New),
        (None, _) => None,
    };
    Grant {
        offer: index,
        agent_id: offer.agent_id.clone(),
        host: offer.host.clone(),
        agent_address: offer.address.clone(),
        ip: offer.ip,
        custom_pieces: demand.shape.custom.iter().flat_map(|(name, amount)| offer.take_custom(name, *amount)).collect(),
        pieces: offer.take(demand.shape.need),
        volume,
        devices: None,
        gpu_vendor: gpu_vendor(&offer.attributes),
        skips_gpu_checks: skips_gpu_checks(&offer.attributes),
        borrows_room: false,
    }
}

#[cfg(test)]
mod tests {
    use crate::scheduler::testing::*;

    #[test]
    fn the_steps_of_a_job_are_served_each_by_itself_but_only_one_exclusive_step() {
        let exclusive = |name, gpus| job(name, gpus, 1).with(|step| step.is_exclusive = true);
        for (steps, expected) in [
            (vec![job(".a", 1, 1), job(".b", 8, 1), job(".c", 2, 1)], ".a on x, .c on x"),
            (vec![exclusive(".a", 8), exclusive(".b", 1), exclusive(".c", 1), job(".d", 1, 1)], ".b on x, .d on x"),
        ] {
            assert_eq!(round(&mut scheduler("x", &steps), &[offer("x", 4, 8)]), expected);
        }
    }
}
