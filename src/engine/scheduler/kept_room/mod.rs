//! Decides who may use an agent: room is kept for claims, urgent jobs, reservations and idle GPUs.
//!
//! To add a reason to keep an agent free, add an `Obstacle` with its message, and a rule to `KeptRoom::why_closed`. The
//! first rule that applies decides, so put a rule for every step before the `match` on `Room`. If waiting can never
//! open the agent, also exclude it in `Snapshot::is_worth_waiting_for`, or a step could reserve it.

mod claims;
mod idle_gpus;
mod reservations;
mod soonest_room;

use std::collections::BTreeSet;

pub use self::claims::{Claim, ClaimState};
pub use self::reservations::Reservations;
pub use self::soonest_room::{Candidates, Part, Purpose, has_disk_and_custom};

use self::claims::Claims;
use self::reservations::Access;
use super::state::{HeldBack, QueuedStep, Shares, Snapshot};
use gpujob_core::model::agent::Agent;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::demand::Demand;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::offer::Offer;
use gpujob_core::model::time::Uptime;

#[derive(Default)]
pub struct KeptRoom {
    pub claims: Claims,
    pub reservations: Reservations,
    /// The demands of the urgent steps that the current round could not serve.
    pub urgent_demands: Vec<Demand>,
}

/// The room that a step asks to use on an agent.
#[derive(Clone, Copy)]
pub enum Room<'a> {
    Offered(&'a Offer),
    /// Amounts that are known to be free, but are not on offer.
    Free(Amounts),
    /// The step would preempt tasks. `is_guaranteed` says that it is within its namespace's guarantee.
    ToBeFreed {
        is_guaranteed: bool,
    },
}

/// Why a step may not use room that it fits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    Maintenance,
    Quarantine,
    BadGpu,
    SuspectAgent,
    Claim,
    UrgentJob,
    Reservation,
    TimedReservation,
    GpuWorkFirst,
    // Placement, not `why_closed`, finds this obstacle and the next.
    UnknownDevices,
    BetterAgent,
}

impl KeptRoom {
    /// Why the step may not use the room, or `None` if it may. `part` is all that the agent would run of the step.
    pub fn why_closed(
        &self,
        step: &QueuedStep,
        part: &Demand,
        (agent_id, agent): (&AgentId, &Agent),
        room: Room,
        snapshot: &Snapshot,
    ) -> Option<Obstacle> {
        if let Room::Offered(offer) = room
            && offer.maintenance.is_some_and(|window| window.overlaps(snapshot.now.wall, part.time_limit))
        {
            return Some(Obstacle::Maintenance);
        }
        if snapshot.fleet.shuns(agent_id, &step.demand) {
            if snapshot.fleet.bad_gpus.concerning(agent_id, &step.demand).is_some() {
                return Some(Obstacle::BadGpu);
            }
            let is_quarantined = snapshot.fleet.bad_agents.quarantined.contains(agent_id);
            return Some(if is_quarantined { Obstacle::Quarantine } else { Obstacle::SuspectAgent });
        }
        let free = match room {
            Room::Offered(offer) => offer.amounts(),
            Room::Free(amounts) => amounts,
            // Claims close no agent to a step that preempts, since the step frees its room on top of the claimed room.
            Room::ToBeFreed { is_guaranteed } => {
                let is_closed = self.reservations.is_for_another(step, agent_id)
                    && !self.may_break_reservation(step, is_guaranteed, agent_id, snapshot);
                return is_closed.then_some(Obstacle::Reservation);
            }
        };
        if !free.minus(self.claims.kept_from(&step.key, agent_id)).covers(part.shape.need) {
            return Some(Obstacle::Claim);
        }
        if self.has_first_right(step, agent_id, snapshot) {
            return None;
        }
        if self.urgent_demands.iter().any(|urgent| snapshot.is_worth_waiting_for(agent_id, agent, urgent)) {
            return Some(Obstacle::UrgentJob);
        }
        match self.reservations.access(step, agent_id, snapshot) {
            Access::Own => return None,
            Access::Closed if self.reservations.time_on(agent_id).is_some() => return Some(Obstacle::TimedReservation),
            Access::Closed => return Some(Obstacle::Reservation),
            Access::NotReserved | Access::Backfill | Access::Guest => {}
        }
        if let Room::Offered(offer) = room
            && !step.needs_gpus()
            && idle_gpus::would_be_stranded(part, offer, agent, snapshot)
        {
            return Some(Obstacle::GpuWorkFirst);
        }
        None
    }

    /// An urgent step, or a step with a claim on the agent, yields only to the claims of other steps.
    fn has_first_right(&self, step: &QueuedStep, agent_id: &AgentId, snapshot: &Snapshot) -> bool {
        self.claims.is_on(&step.key, agent_id) || snapshot.shares.is_urgent(&step.position)
    }

    /// An urgent step may preempt on any reserved agent. So may a guaranteed step, unless the reserved step is promoted
    /// or of the same namespace: endless small steps within a guarantee would otherwise starve a large one.
    fn may_break_reservation(
        &self,
        step: &QueuedStep,
        is_guaranteed: bool,
        agent_id: &AgentId,
        snapshot: &Snapshot,
    ) -> bool {
        let is_protected =
            |reserved: &QueuedStep| reserved.namespace() == step.namespace() || snapshot.is_promoted(reserved);
        snapshot.shares.is_urgent(&step.position)
            || is_guaranteed && !self.reservations.step_on(agent_id, snapshot.queue).is_some_and(is_protected)
    }

    /// Whether the step could use this reserved agent only as a guest, which is evicted for the reserved step.
    pub fn would_be_guest(&self, step: &QueuedStep, agent_id: &AgentId, snapshot: &Snapshot) -> bool {
        step.demand.grace_if_preempted.is_some()
            && self.reservations.access(step, agent_id, snapshot) == Access::Guest
            && !self.has_first_right(step, agent_id, snapshot)
    }

    /// The agents that the step should try first, because few other steps may use them: the agents that are kept for
    /// the step, or else the reserved agents that it can backfill.
    pub fn preferred_agents(&self, step: &QueuedStep, snapshot: &Snapshot) -> BTreeSet<&AgentId> {
        let mut own: BTreeSet<_> = self.claims.of(&step.key).iter().flat_map(|claim| claim.kept.keys()).collect();
        own.extend(self.reservations.agents_for(step));
        if !own.is_empty() || step.demand.time_limit.is_none() || !step.needs_gpus() {
            return own;
        }
        let gaps = self.reservations.agents_to_backfill(step, snapshot);
        gaps.filter(|agent_id| step.demand.avoid.as_ref() != Some(agent_id)).collect()
    }

    /// A step that has waited `reserve_after` may reserve agents, unless it has been served, has a claim or is urgent.
    pub fn may_reserve(&self, step: &QueuedStep, snapshot: &Snapshot) -> bool {
        snapshot.is_overdue(step)
            && !snapshot.ledger.has_served(step)
            && self.claims.of(&step.key).is_empty()
            && !snapshot.shares.is_urgent(&step.position)
    }

    pub fn is_kept_for(&self, step: &QueuedStep, shares: &Shares) -> bool {
        self.describe_for(step, shares).is_some()
    }

    /// Says how room is kept for the step, if any is, as the end of the step's message.
    pub fn describe_for(&self, step: &QueuedStep, shares: &Shares) -> Option<&'static str> {
        Some(match self.claims.of(&step.key).first().map(|claim| &claim.state) {
            Some(ClaimState::Pending { .. }) => {
                "; preemptible tasks will make room once they have run for --min-run-seconds"
            }
            Some(ClaimState::Freeing { .. }) => "; room is being freed for it",
            None if shares.is_urgent(&step.position) => "; it is urgent, so all room that it could use is kept for it",
            None if self.reservations.has_one_for(step) => {
                "; agents are reserved for it, and it starts when their tasks have ended"
            }
            None => return None,
        })
    }
}

impl Obstacle {
    pub fn met_at(self, at: Uptime) -> HeldBack {
        let shows_only_in_offers = matches!(self, Self::GpuWorkFirst | Self::UnknownDevices);
        HeldBack { message: self.describe(), shows_only_in_offers, at }
    }

    /// The words that follow the step's name in its message.
    fn describe(self) -> &'static str {
        match self {
            Self::Reservation => "waits: the agents with room are reserved for a larger step that has waited longer",
            Self::TimedReservation => {
                "waits: the agents with room are reserved for a larger step that has waited longer; it could go \
                 first if its timeoutSeconds and grace period ended before that step is due"
            }
            Self::UrgentJob => "waits: the agents with room are being kept for an urgent job",
            Self::Claim => {
                "waits: the room that is free is being kept for a step with a guarantee or a higher priority, or \
                 for which idle GPUs were reclaimed"
            }
            Self::Quarantine => {
                "waits: the agents with room are quarantined, since they fail work that succeeds elsewhere"
            }
            Self::BadGpu => "waits: the agents with room are quarantined, since each has a bad GPU",
            Self::SuspectAgent => {
                "waits for another agent: the one on which it failed has lately failed all that it ran"
            }
            Self::Maintenance => {
                "waits: the agents with room have maintenance ahead; a timeoutSeconds that ends before it would fit"
            }
            Self::GpuWorkFirst => {
                "waits: the CPUs and memory that are free are kept for idle GPUs, for which work is waiting"
            }
            Self::BetterAgent => "waits for the offer of an agent that suits it better",
            Self::UnknownDevices => {
                "waits: on the agents with room, a task with unknown device indexes still holds GPUs"
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::interface::LiveTask;
    use crate::scheduler::testing::*;
    use gpujob_core::model::demand::{Shape, Site};
    use gpujob_core::model::history::GpuQuarantine;

    #[test]
    fn room_is_kept_for_claims_and_urgent_jobs() {
        for (case, quota, small_gpus, expected) in [
            ("no right", "{}", 2, "small on x"),
            ("beside a claim", "guaranteed: {gpu: 6}", 2, "small on x"),
            ("within a claim", "guaranteed: {gpu: 6}", 3, "small: Claim"),
            ("an urgent job", "urgentJobs: [team/big]", 2, "small: UrgentJob"),
        ] {
            let mut scheduler = scheduler("x", &[job("team/big", 2, 8).waited(5), job("small", small_gpus, 0)]);
            set_quota(&mut scheduler, "team", quota);
            start(&mut scheduler, "victim", LiveTask { is_preemptible: true, ..task("x", 4, 0) });
            preempt(&mut scheduler, offer("x", 4, 7));
            assert_eq!(round(&mut scheduler, &[]), expected, "{case}");
        }
    }

    #[test]
    fn a_bad_gpu_closes_its_agent_to_the_reporter_and_locks_no_other_namespace_out() {
        let envelope = Shape { need: amounts(1, 1), ..Shape::default() };
        let site = Site::NewVolume { uid: "uid".into(), size: 0, envelope, steps: Vec::new() };
        let creating_volume = job("own/a", 0, 1).with(|step| step.demand.site = site);
        for (agents, is_for_all, steps, expected) in [
            ("x", false, vec![job("own/a", 1, 1)], "own/a: BadGpu"),
            ("x", false, vec![job("own/a", 1, 1), job("own/b", 0, 8)], "own/b on x, own/a: BadGpu"),
            ("x y", false, vec![job("own/a", 1, 1), job("rest/a", 1, 1)], "rest/a on x, own/a: BadGpu"),
            ("x y", true, vec![job("rest/a", 1, 1)], "rest/a: BadGpu"),
            ("x cpu", true, vec![job("rest/a", 1, 1)], "rest/a on x"),
            ("x", true, vec![creating_volume.clone()], "own/a on x"),
            ("x y", true, vec![creating_volume], "own/a: BadGpu"),
        ] {
            let mut scheduler = scheduler(agents, &steps);
            let quarantine =
                GpuQuarantine { agent_id: "x".into(), namespace: "own".into(), is_for_all, ..GpuQuarantine::default() };
            scheduler.set_gpu_quarantines(&[quarantine]);
            assert_eq!(round(&mut scheduler, &[offer("x", 8, 8)]), expected);
        }
    }
}
