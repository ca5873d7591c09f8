//! Tells each step in the queue why it is still there, whenever the agents have been listed.

pub mod diagnosis;
pub mod shortfall;

use crate::scheduler::state::by_demand::ByDemand;
use crate::scheduler::kept_room::claims::Claims;
use crate::scheduler::explain::diagnosis::diagnose;
use crate::scheduler::state::fleet::Fleet;
use crate::scheduler::placement::precedence_of;
use crate::scheduler::state::queue::{OFFER_PATIENCE, Queue, QueuedStep};
use crate::scheduler::kept_room::reservations::Reservations;
use crate::scheduler::state::shares::{Claimant, Shares};
use crate::config::FIRST_EXPLANATION;
use crate::interface::{Explanation, Wait};
use gpujob_core::api::Reason;
use gpujob_core::model::ids::StepKey;
use gpujob_core::model::time::Uptime;

/// A diagnosis looks at every agent, so in a longer queue the steps that have had one take turns to get the next.
const REVIEWS_AT_ONCE: usize = 250;

#[derive(Default)]
pub struct Explainer {
    reviews: usize,
}

/// The room that is being kept for steps in the queue.
pub struct KeptRoom<'a> {
    pub claims: &'a Claims,
    pub reservations: &'a Reservations,
}

impl Explainer {
    /// `tell` passes an explanation to the step's job, and returns whether the job took it.
    ///
    /// Returns whether a step was left out for being too new, so that the agents should soon be listed again.
    pub fn review(
        &mut self,
        queue: &mut Queue,
        fleet: &Fleet,
        shares: &Shares,
        kept_room: KeptRoom,
        now: Uptime,
        mut tell: impl FnMut(&StepKey, Explanation) -> bool,
    ) -> bool {
        self.reviews += 1;
        let groups = queue.steps().count().div_ceil(REVIEWS_AT_ONCE).max(1);
        let mut diagnoses = Diagnoses { while_patient: ByDemand::new(), afterwards: ByDemand::new() };
        let mut has_left_out = false;
        for (place_in_queue, step) in queue.steps_mut().enumerate() {
            let is_its_turn = place_in_queue % groups == self.reviews % groups;
            // A running array's message is about its indexes.
            if step.has_tasks || step.history.is_explained && !is_its_turn {
                continue;
            }
            if now.since(step.history.since) < FIRST_EXPLANATION {
                has_left_out = true;
                continue;
            }
            let mut wait = why_waiting(step, diagnoses.of(step, fleet, now), shares, now);
            let precedence = precedence_of(step, kept_room.claims, kept_room.reservations, shares);
            if let (Some(wait), Some(precedence)) = (&mut wait, precedence)
                && wait.reason == Reason::ClusterBusy
            {
                wait.detail += precedence.describe();
            }
            let is_repeat = step.history.is_explained && step.history.explained_precedence == precedence;
            let reserved_agents = kept_room.reservations.agents_for(step).cloned().collect();
            if tell(&step.key, Explanation { wait, is_repeat, reserved_agents }) {
                step.history.is_explained = true;
                step.history.explained_precedence = precedence;
            }
        }
        has_left_out
    }
}

/// What will never pass by itself comes first, then a quota, a busy cluster, and a rule of placement.
fn why_waiting(step: &QueuedStep, diagnosis: Option<Wait>, shares: &Shares, now: Uptime) -> Option<Wait> {
    if diagnosis.as_ref().is_some_and(|wait| wait.reason != Reason::ClusterBusy) {
        return diagnosis;
    }
    let claimant = Claimant::between_rounds(step.namespace());
    if let Some(refusal) = shares.refusal(claimant, step.demand.total_need()) {
        return Some(Wait::new(Reason::QuotaExceeded, refusal));
    }
    diagnosis.or(step.recent_hold(now).map(|hold| Wait::new(Reason::HeldBack, hold.describe())))
}

/// The diagnoses of one review.
struct Diagnoses {
    while_patient: ByDemand<Option<Wait>>,
    afterwards: ByDemand<Option<Wait>>,
}

impl Diagnoses {
    fn of(&mut self, step: &QueuedStep, fleet: &Fleet, now: Uptime) -> Option<Wait> {
        let is_patient = now.since(step.history.since) < OFFER_PATIENCE;
        let known = if is_patient { &mut self.while_patient } else { &mut self.afterwards };
        if let Some(diagnosis) = known.get(&step.demand) {
            return diagnosis.clone();
        }
        let diagnosis = diagnose(fleet, &step.demand, is_patient, now);
        known.insert(&step.demand, diagnosis.clone());
        diagnosis
    }
}
