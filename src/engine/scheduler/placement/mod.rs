//! Chooses the offers for one step. It changes nothing.

pub mod devices;
pub mod offer_keeper;

use std::collections::BTreeSet;

use crate::scheduler::kept_room::claims::{ClaimState, Claims};
use crate::scheduler::state::cluster::Cluster;
use crate::scheduler::placement::devices::GpuIndexes;
use crate::scheduler::state::hold::Hold;
use crate::scheduler::gang_layout::{Loads, first_fit};
use crate::scheduler::state::offer_pool::Score;
use crate::scheduler::state::precedence::Precedence;
use crate::scheduler::state::queue::QueuedStep;
use crate::scheduler::state::queue_index::QueueIndex;
use crate::scheduler::kept_room::reservations::{Access, Reservations};
use crate::scheduler::state::shares::Shares;
use crate::config::DECLINE_FILTER;
use crate::interface::OfferIndex;
use gpujob_core::model::agent::Agent;
use gpujob_core::model::amounts::{Amounts, ResourceKind};
use gpujob_core::model::demand::Demand;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::matching::is_unfenced;
use gpujob_core::model::offer::Offer;

#[derive(Debug, PartialEq)]
pub enum Choice {
    /// One for each of the step's tasks, by rank. Members of a gang can share one.
    Offers(Vec<OfferIndex>),
    /// With the rule that kept the step from an offer, if one did fit.
    Nothing(Option<Hold>),
}

/// A round as it stands at the moment of one choice.
pub struct Placement<'a, 'q> {
    pub cluster: Cluster<'a>,
    pub queue: &'a QueueIndex<'q>,
    pub shares: &'a Shares,
    pub reservations: &'a Reservations,
    pub claims: &'a Claims,
    /// Steps of urgent jobs that have found nothing in this round.
    pub urgent: &'a [&'q QueuedStep],
    pub gpu_indexes: &'a GpuIndexes,
    /// Agents whose offers were answered a moment ago, and that a revive would bring back.
    pub recently_declined: &'a [(&'a AgentId, &'a Agent)],
}

/// Why the step may use room that others with the same demand may not, if it may.
pub fn precedence_of(
    step: &QueuedStep,
    claims: &Claims,
    reservations: &Reservations,
    shares: &Shares,
) -> Option<Precedence> {
    match claims.of(&step.key).first().map(|claim| &claim.state) {
        Some(ClaimState::Pending { .. }) => Some(Precedence::VictimsTooYoung),
        Some(ClaimState::MetBy(_)) => Some(Precedence::RoomBeingFreed),
        None if shares.is_urgent(&step.position) => Some(Precedence::Urgent),
        None if reservations.has_one_for(step) => Some(Precedence::Reservation),
        None => None,
    }
}

impl Placement<'_, '_> {
    pub fn choose(&self, step: &QueuedStep) -> Choice {
        if !self.cluster.offers.largest().covers(step.demand.shape.need) {
            return Choice::Nothing(None);
        }
        let choice = self.choose_among(step, |offer| !self.would_borrow(step, &offer.agent_id));
        if step.demand.grace_if_preempted.is_none() || choice == Choice::Nothing(Some(Hold::BetterAgent)) {
            return choice;
        }
        match choice {
            Choice::Offers(_) => choice,
            // Borrowed room has to be given back, so it comes last.
            Choice::Nothing(_) => self.choose_among(step, |_| true),
        }
    }

    fn choose_among(&self, step: &QueuedStep, is_considered: impl Fn(&Offer) -> bool) -> Choice {
        let Cluster { fleet, offers, .. } = self.cluster;
        let demand = &step.demand;
        let preferred = self.preferred_agents(step);
        let mut last_hold = None;
        let mut takes = |(_, offer): (OfferIndex, &Offer), part: &Demand| {
            if !fleet.fits(part, offer) || !is_considered(offer) {
                return false;
            }
            let hold = self.hold(step, part, offer);
            last_hold = hold.or(last_hold);
            hold.is_none()
        };
        let candidates = offers.candidates(demand, &preferred).map(|index| (index, &offers[index]));
        let mut layout = first_fit(demand, candidates.clone(), &mut takes);
        // Whether unlike groups fit can depend on the order of the agents, and the diagnosis goes by that of their ids.
        if layout.is_err() && demand.groups().count() > 1 {
            let mut by_agent: Vec<_> = candidates.collect();
            by_agent.sort_by_key(|(_, offer)| &offer.agent_id);
            layout = first_fit(demand, by_agent.iter().copied(), &mut takes);
        }
        let Ok(chosen) = layout else { return Choice::Nothing(last_hold) };
        if let [(index, offer)] = chosen[..] {
            let is_in_a_hurry = self.has_precedence(step) || preferred.contains(&offer.agent_id);
            if !is_in_a_hurry && self.should_wait_for_better(step, index) {
                return Choice::Nothing(Some(Hold::BetterAgent));
            }
        }
        Choice::Offers(chosen.into_iter().map(|(index, _)| index).collect())
    }

    pub fn has_precedence(&self, step: &QueuedStep) -> bool {
        precedence_of(step, self.claims, self.reservations, self.shares).is_some()
    }

    pub fn would_borrow(&self, step: &QueuedStep, agent_id: &AgentId) -> bool {
        step.demand.grace_if_preempted.is_some()
            && self.reservations.access(step, agent_id, self.cluster) == Access::Borrow
            && !self.claims.is_on(&step.key, agent_id)
            && !self.shares.is_urgent(&step.position)
    }

    /// The agents that are kept for the step, or else the gaps that it can fill. Few other steps could use those.
    fn preferred_agents(&self, step: &QueuedStep) -> BTreeSet<&AgentId> {
        let demand = &step.demand;
        let mut own = self.claims.agents_of(&step.key);
        if self.reservations.has_one_for(step) {
            own.extend(self.reservations.agents_with(Access::Own, step, self.cluster));
        }
        if !own.is_empty() || demand.time_limit.is_none() || !step.needs_gpus() {
            return own;
        }
        let gaps = self.reservations.agents_with(Access::Backfill, step, self.cluster);
        gaps.filter(|agent_id| demand.avoid.as_ref() != Some(agent_id)).collect()
    }

    /// Whether the step could start now if every agent made an offer.
    pub fn has_enough_agents_with_room(&self, step: &QueuedStep) -> bool {
        let demand = &step.demand;
        let is_other_hold = |hold| matches!(hold, Hold::GpuWorkFirst | Hold::UnknownDevices);
        if step.recent_hold(self.cluster.now.uptime).is_some_and(is_other_hold) {
            return false;
        }
        let takes = |(agent_id, agent), part: &Demand| self.has_room(step, part, agent_id, agent);
        first_fit(demand, self.cluster.fleet.entries(), takes).is_ok()
    }

    /// Goes by what is known of the agent, which need not have made an offer. `part` is what it would get of the step.
    fn has_room(&self, step: &QueuedStep, part: &Demand, agent_id: &AgentId, agent: &Agent) -> bool {
        if !agent.free.amounts.covers(part.shape.need) {
            return false;
        }
        let granted = self.cluster.ledger.granted_on(agent_id).iter().map(|task| task.amounts).sum();
        let free = agent.free.amounts.minus(granted);
        free.covers(part.shape.need)
            && part.required_free().fits_in(&agent.free)
            && self.cluster.could_host(agent, part)
            && self.closure(step, part, agent_id, agent, free).is_none()
    }

    /// The rule that keeps the step from the agent, whatever that offers, if any does.
    fn closure(
        &self,
        step: &QueuedStep,
        part: &Demand,
        agent_id: &AgentId,
        agent: &Agent,
        free: Amounts,
    ) -> Option<Hold> {
        if let Some(hold) = self.cluster.fleet.shuns(agent_id, &step.demand) {
            return Some(hold);
        }
        if !free.minus(self.claims.kept_from(&step.key, agent_id)).covers(part.shape.need) {
            return Some(Hold::Claim);
        }
        if self.claims.is_on(&step.key, agent_id) {
            return None;
        }
        if self.urgent.iter().any(|urgent| self.cluster.is_worth_waiting_for(agent_id, agent, &urgent.demand))
            && !self.shares.is_urgent(&step.position)
        {
            return Some(Hold::UrgentJob);
        }
        match self.reservations.access(step, agent_id, self.cluster) {
            Access::Closed if self.shares.is_urgent(&step.position) => None,
            Access::Closed if self.reservations.has_time_on(agent_id) => Some(Hold::TimedReservation),
            Access::Closed => Some(Hold::Reservation),
            Access::NotReserved | Access::Own | Access::Backfill | Access::Borrow => None,
        }
    }

    /// The rule that keeps the step from an offer that it fits, if any does.
    fn hold(&self, step: &QueuedStep, part: &Demand, offer: &Offer) -> Option<Hold> {
        let agent = self.cluster.fleet.agent_of(offer)?;
        if offer.maintenance.is_some_and(|window| window.overlaps(self.cluster.now.wall, part.time_limit)) {
            return Some(Hold::Maintenance);
        }
        if let Some(hold) = self.closure(step, part, &offer.agent_id, agent, offer.amounts()) {
            return Some(hold);
        }
        if step.needs_gpus() {
            if is_unfenced(&offer.attributes) && self.gpu_indexes.free_for(part, offer, self.cluster.fleet).is_none() {
                return Some(Hold::UnknownDevices);
            }
        } else if agent.has_gpus() && !self.is_kept_for(step, &offer.agent_id) {
            let left = offer.amounts().minus(part.shape.need);
            let kept = self.needed_to_use_idle_gpus(offer, agent);
            if [ResourceKind::Cpu, ResourceKind::Memory].iter().any(|&kind| left[kind] < kept[kind]) {
                return Some(Hold::GpuWorkFirst);
            }
        }
        None
    }

    fn is_kept_for(&self, step: &QueuedStep, agent_id: &AgentId) -> bool {
        self.reservations.access(step, agent_id, self.cluster) == Access::Own
            || self.claims.is_on(&step.key, agent_id)
            || self.shares.is_urgent(&step.position)
    }

    /// What the waiting steps that could use the offer's GPUs would need in all.
    fn needed_to_use_idle_gpus(&self, offer: &Offer, agent: &Agent) -> Amounts {
        let mut idle_gpus = offer.amounts()[ResourceKind::Gpu];
        let mut needed = Amounts::default();
        for step in self.queue.steps_with_gpus() {
            if idle_gpus == 0 {
                break;
            }
            if !self.could_ever_start_on(step, agent) {
                continue;
            }
            for (member, size) in step.demand.groups().filter(|(member, _)| member.could_run_on(agent)) {
                let gpus = member.shape.need[ResourceKind::Gpu];
                if gpus > 0 {
                    let here = Loads::new(&step.demand).most_on_one_agent(size) as u64;
                    let count = (self.cluster.ledger.left_to_grant(step) * here).min(idle_gpus.div_ceil(gpus));
                    needed = needed.plus(member.shape.need.times(count));
                    idle_gpus = idle_gpus.saturating_sub(gpus * count);
                }
            }
        }
        needed
    }

    fn could_ever_start_on(&self, step: &QueuedStep, agent: &Agent) -> bool {
        let demand = &step.demand;
        self.cluster.could_host(agent, demand)
            && self.cluster.ledger.is_within_quota(step, self.shares)
            && (demand.gang.is_none()
                || self.cluster.fleet.can_take(demand, |agent, part| part.could_run_on(agent)).is_ok())
    }

    /// Offers come back from their filters at different times, so taking the first would make placement a matter of
    /// luck. A step that has just arrived therefore waits for a revive, if that would bring an agent that suits it better.
    fn should_wait_for_better(&self, step: &QueuedStep, best_offer: OfferIndex) -> bool {
        let Cluster { now, offers, .. } = self.cluster;
        let demand = &step.demand;
        let has_just_arrived = now.uptime.since(step.history.since) < DECLINE_FILTER;
        if !has_just_arrived || demand.volume_in(&offers[best_offer]).is_some() {
            return false;
        }
        let best = offers.score(demand, best_offer);
        let mut room_on_tighter_agents = 0u64;
        for (agent_id, agent) in self.recently_declined {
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
        // If the tighter agents cannot take all steps of this kind, one of them is going to need this offer anyway.
        room_on_tighter_agents > 0 && self.has_room_for_all_alike(demand, room_on_tighter_agents)
    }

    fn would_offer_after_revive(&self, step: &QueuedStep, agent_id: &AgentId, agent: &Agent) -> bool {
        step.demand.members().all(|member| self.has_room(step, member, agent_id, agent))
            && !self.would_borrow(step, agent_id)
            && self.cluster.offers.of_agent(agent_id).next().is_none()
    }

    /// Whether no more than `room` tasks with this same demand are waiting.
    fn has_room_for_all_alike(&self, demand: &Demand, room: u64) -> bool {
        let mut waiting = 0;
        for step in self.queue.steps_with(demand) {
            if self.cluster.ledger.is_within_quota(step, self.shares) {
                waiting += self.cluster.ledger.left_to_grant(step);
                if waiting > room {
                    return false;
                }
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::scheduler::testing::{NOW, Waiter, job, nodes, offer, round, scheduler};
    use gpujob_core::model::matching::Attribute;
    use gpujob_core::model::offer::Maintenance;
    use gpujob_core::model::time::seconds;

    fn job_with(change: impl FnOnce(&mut Demand)) -> Waiter {
        let mut job = job("a", 1, 1);
        change(&mut job.demand);
        job
    }

    #[test]
    fn a_step_gets_the_best_offer_that_no_rule_keeps_it_from() {
        let avoiding_x = || job_with(|demand| demand.avoid = Some("x".into()));
        let gang = || nodes(job("a", 1, 1), 2);
        let limited = |limit| job_with(|demand| demand.time_limit = Some(seconds(limit)));
        let maintenance = Some(Maintenance { start: NOW.wall + seconds(100), end: None });
        let going_down = || Offer { maintenance, ..offer("x", 8, 8) };
        let attributes = Arc::new([("gpu_isolation".into(), Attribute::Values(vec!["none".into()]))].into());
        let unfenced = |gpus| Offer { attributes: Arc::clone(&attributes), ..offer("x", gpus, 8) };
        for (case, jobs, offers, expected) in [
            ("the tightest fit", vec![job("a", 2, 1)], vec![offer("x", 8, 8), offer("y", 2, 8)], &["a on y"][..]),
            ("CPU work", vec![job("a", 0, 1)], vec![offer("x", 0, 8), offer("cpu", 0, 8)], &["a on cpu"]),
            ("not where it failed", vec![avoiding_x()], vec![offer("x", 1, 8), offer("y", 8, 8)], &["a on y"]),
            ("unless there is no other", vec![avoiding_x()], vec![offer("x", 1, 8)], &["a on x"]),
            ("a gang", vec![gang()], vec![offer("x", 8, 8), offer("y", 8, 8)], &["a on x", "a on y"]),
            ("half a gang", vec![gang()], vec![offer("x", 8, 8)], &[]),
            ("done before maintenance", vec![limited(100)], vec![going_down()], &["a on x"]),
            ("into maintenance", vec![limited(101)], vec![going_down()], &["a: Maintenance"]),
            ("no time limit", vec![job("a", 1, 1)], vec![going_down()], &["a: Maintenance"]),
            (
                "CPUs for GPUs",
                vec![job("a", 0, 6), job("b", 1, 4)],
                vec![offer("x", 1, 8)],
                &["b on x", "a: GpuWorkFirst"],
            ),
            ("CPUs for both", vec![job("a", 0, 4), job("b", 1, 4)], vec![offer("x", 1, 8)], &["a on x", "b on x"]),
            ("all GPUs accounted for", vec![job("a", 1, 1)], vec![unfenced(8)], &["a on x"]),
            ("one GPU in unknown hands", vec![job("a", 1, 1)], vec![unfenced(7)], &["a: UnknownDevices"]),
        ] {
            assert_eq!(round(&mut scheduler(&["cpu", "x", "y"], &jobs), &offers), expected, "{case}");
        }
    }

    #[test]
    fn only_a_new_step_waits_for_a_better_agent_that_was_just_declined() {
        let old = Waiter { waited_seconds: 5, ..job("a", 1, 1) };
        for (case, jobs, expected) in [
            ("a new step", vec![job("a", 1, 1)], &["a: BetterAgent"][..]),
            ("an older step", vec![old], &["a on y"]),
            ("more than the better agent takes", vec![job("a", 1, 1), job("b", 1, 1)], &["a on y", "b: BetterAgent"]),
        ] {
            let mut scheduler = scheduler(&["x", "y"], &jobs);
            scheduler.add_offer(offer("x", 1, 8), NOW.uptime);
            scheduler.decide(0, &[], NOW);
            assert_eq!(round(&mut scheduler, &[offer("y", 8, 8)]), expected, "{case}");
        }
    }
}
