//! Chooses the offers for one step. Choosing changes nothing: the round takes the grants.

mod devices;
mod offer_keeper;

pub use self::devices::GpuIndexes;
pub use self::offer_keeper::OfferKeeper;

use super::gang_layout::first_fit;
use super::kept_room::{KeptRoom, Obstacle, Room};
use super::state::{QueuedStep, Score, Snapshot};
use crate::config::DECLINE_FILTER;
use crate::interface::OfferIndex;
use gpujob_core::model::agent::Agent;
use gpujob_core::model::demand::Demand;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::matching::is_unfenced;
use gpujob_core::model::offer::Offer;

#[derive(PartialEq)]
pub enum Choice {
    /// An offer for each of the step's tasks, by rank. Members of a gang can share an offer.
    Offers(Vec<OfferIndex>),
    /// No offer was chosen. Holds the obstacle, if an offer did fit.
    Nothing(Option<Obstacle>),
}

pub struct Placement<'s, 'a> {
    pub snapshot: &'s Snapshot<'a>,
    pub kept_room: &'s KeptRoom,
    pub gpu_indexes: &'s GpuIndexes,
}

impl Placement<'_, '_> {
    pub fn choose(&self, step: &QueuedStep) -> Choice {
        if !self.snapshot.offers.largest().covers(step.demand.shape.need) {
            return Choice::Nothing(None);
        }
        let is_preemptible = step.demand.grace_if_preempted.is_some();
        // Use another step's reserved agent as a guest only if no other agent has room, since a guest can be evicted.
        match self.choose_among(step, |offer| !self.kept_room.would_be_guest(step, &offer.agent_id, self.snapshot)) {
            Choice::Nothing(obstacle) if is_preemptible && obstacle != Some(Obstacle::BetterAgent) => {
                self.choose_among(step, |_| true)
            }
            choice => choice,
        }
    }

    fn choose_among(&self, step: &QueuedStep, is_considered: impl Fn(&Offer) -> bool) -> Choice {
        let Snapshot { fleet, offers, shares, .. } = self.snapshot;
        let demand = &step.demand;
        let preferred = self.kept_room.preferred_agents(step, self.snapshot);
        let mut last_obstacle = None;
        let mut takes = |(_, offer): (OfferIndex, &Offer), part: &Demand| {
            if !fleet.fits(part, offer) || !is_considered(offer) {
                return false;
            }
            let obstacle = self.obstacle(step, part, offer);
            last_obstacle = obstacle.or(last_obstacle);
            obstacle.is_none()
        };
        let candidates = offers.candidates(demand, &preferred).map(|index| (index, &offers[index]));
        let mut layout = first_fit(demand, candidates.clone(), &mut takes);
        // Also try the agents in the order of their ids, as the diagnosis does. Whether unlike groups fit can depend on
        // the order, and a gang must start if the diagnosis finds room for it.
        if layout.is_err() && demand.groups().count() > 1 {
            let mut by_agent: Vec<_> = candidates.collect();
            by_agent.sort_by_key(|(_, offer)| &offer.agent_id);
            layout = first_fit(demand, by_agent.iter().copied(), &mut takes);
        }
        let Ok(chosen) = layout else { return Choice::Nothing(last_obstacle) };
        if let [(index, offer)] = chosen[..] {
            let is_in_a_hurry = self.kept_room.is_kept_for(step, shares) || preferred.contains(&offer.agent_id);
            if !is_in_a_hurry && self.should_wait_for_better(step, index) {
                return Choice::Nothing(Some(Obstacle::BetterAgent));
            }
        }
        Choice::Offers(chosen.into_iter().map(|(index, _)| index).collect())
    }

    fn obstacle(&self, step: &QueuedStep, part: &Demand, offer: &Offer) -> Option<Obstacle> {
        let fleet = self.snapshot.fleet;
        let host = (&offer.agent_id, fleet.agent_of(offer)?);
        self.kept_room.why_closed(step, part, host, Room::Offered(offer), self.snapshot).or_else(|| {
            let needs_indexes = step.needs_gpus() && is_unfenced(&offer.attributes);
            let lacks_indexes = needs_indexes && self.gpu_indexes.free_for(part, offer, fleet).is_none();
            lacks_indexes.then_some(Obstacle::UnknownDevices)
        })
    }

    /// Whether the step could start now if every agent made an offer.
    pub fn has_enough_agents_with_room(&self, step: &QueuedStep) -> bool {
        if step.lately_held_back(self.snapshot.now.uptime).is_some_and(|held_back| held_back.shows_only_in_offers) {
            return false;
        }
        let takes = |(agent_id, agent), part: &Demand| self.has_room(step, part, agent_id, agent);
        first_fit(&step.demand, self.snapshot.fleet.entries(), takes).is_ok()
    }

    /// Whether the agent has room for `part` of the step, by what is known of the agent without an offer.
    fn has_room(&self, step: &QueuedStep, part: &Demand, agent_id: &AgentId, agent: &Agent) -> bool {
        if !agent.free.amounts.covers(part.shape.need) {
            return false;
        }
        let free = agent.free.amounts.minus(self.snapshot.ledger.granted_on(agent_id));
        free.covers(part.shape.need)
            && part.required_free().fits_in(&agent.free)
            && self.snapshot.could_host(agent, part)
            && self.kept_room.why_closed(step, part, (agent_id, agent), Room::Free(free), self.snapshot).is_none()
    }

    /// A step that has just arrived waits for a revive, if the revive would bring a better agent. Declined offers come
    /// back at different times, so taking the first offer would leave placement to luck.
    fn should_wait_for_better(&self, step: &QueuedStep, best_offer: OfferIndex) -> bool {
        let Snapshot { now, offers, .. } = self.snapshot;
        let demand = &step.demand;
        let has_just_arrived = now.uptime.since(step.history.since) < DECLINE_FILTER;
        if !has_just_arrived || demand.volume_in(&offers[best_offer]).is_some() {
            return false;
        }
        let best = offers.score(demand, best_offer);
        let mut room_on_tighter_agents = 0u64;
        for (agent_id, agent) in self.snapshot.recently_declined() {
            let score = Score::of_agent(demand, agent_id, agent);
            if score >= best || !self.would_offer_after_revive(step, agent_id, agent) {
                continue;
            }
            let is_only_tighter = score.is_avoided == best.is_avoided && score.has_gpus == best.has_gpus;
            if !is_only_tighter {
                return true;
            }
            room_on_tighter_agents =
                room_on_tighter_agents.saturating_add(agent.free.amounts.room_for(demand.shape.need));
        }
        // Wait for tighter-fitting agents only if they can take all steps with this demand, or some step needs this
        // offer.
        room_on_tighter_agents > 0 && self.has_room_for_all_alike(demand, room_on_tighter_agents)
    }

    fn would_offer_after_revive(&self, step: &QueuedStep, agent_id: &AgentId, agent: &Agent) -> bool {
        step.demand.members().all(|member| self.has_room(step, member, agent_id, agent))
            && !self.kept_room.would_be_guest(step, agent_id, self.snapshot)
            && self.snapshot.offers.of_agent(agent_id).next().is_none()
    }

    /// Whether no more than `room` tasks with this demand are waiting.
    fn has_room_for_all_alike(&self, demand: &Demand, room: u64) -> bool {
        let mut waiting = 0;
        for step in self.snapshot.steps_with(demand).iter().filter(|step| self.snapshot.is_within_quota(step)) {
            waiting += self.snapshot.ledger.left_to_grant(step);
            if waiting > room {
                return false;
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::testing::*;
    use gpujob_core::model::offer::Maintenance;
    use gpujob_core::model::time::seconds;

    #[test]
    fn a_step_gets_the_best_offer_that_is_open_to_it() {
        let a = |gpus| job("a", gpus, 1);
        let avoiding_x = || a(1).with(|step| step.demand.avoid = Some("x".into()));
        let maintenance = Some(Maintenance { start: NOW.wall + seconds(100), end: None });
        let going_down = || vec![Offer { maintenance, ..offer("x", 8, 8) }];
        let unfenced = |gpus| vec![with_attribute("gpu_isolation", "none", offer("x", gpus, 8))];
        for (case, job, offers, expected) in [
            ("the tightest fit", a(2), vec![offer("x", 8, 8), offer("y", 2, 8)], "a on y"),
            ("CPU work", a(0), vec![offer("x", 0, 8), offer("cpu", 0, 8)], "a on cpu"),
            ("not where it failed", avoiding_x(), vec![offer("x", 1, 8), offer("y", 8, 8)], "a on y"),
            ("unless there is no other", avoiding_x(), vec![offer("x", 1, 8)], "a on x"),
            ("done before maintenance", a(1).limit(100), going_down(), "a on x"),
            ("into maintenance", a(1).limit(101), going_down(), "a: Maintenance"),
            ("no time limit", a(1), going_down(), "a: Maintenance"),
            ("all GPUs accounted for", a(1), unfenced(8), "a on x"),
            ("one GPU in unknown hands", a(1), unfenced(7), "a: UnknownDevices"),
        ] {
            assert_eq!(round(&mut scheduler("cpu x y", &[job]), &offers), expected, "{case}");
        }
    }

    #[test]
    fn only_a_new_step_waits_for_a_better_agent_that_was_just_declined() {
        for (case, jobs, expected) in [
            ("a new step", vec![job("a", 1, 1)], "a: BetterAgent"),
            ("an older step", vec![job("a", 1, 1).waited(5)], "a on y"),
            ("more than the better agent takes", vec![job("a", 1, 1), job("b", 1, 1)], "a on y, b: BetterAgent"),
        ] {
            let mut scheduler = scheduler("x y", &jobs);
            scheduler.add_offer(offer("x", 1, 8), NOW.uptime);
            scheduler.decide(0, &[], NOW);
            assert_eq!(round(&mut scheduler, &[offer("y", 8, 8)]), expected, "{case}");
        }
    }
}
