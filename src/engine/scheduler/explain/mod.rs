//! Tells each step in the queue why it still waits, each time the agents have been listed.

mod bad_gpus;
mod diagnosis;

use self::diagnosis::diagnose;
use super::kept_room::KeptRoom;
use super::state::{ByDemand, OFFER_PATIENCE, QueuedStep, Shares, State};
use crate::config::FIRST_EXPLANATION;
use crate::interface::{Explanation, Wait};
use gpujob_core::api::Reason;
use gpujob_core::model::ids::StepKey;
use gpujob_core::model::time::Uptime;

/// A review covers about this many of the steps that already have an explanation, since a diagnosis reads every agent.
const STEPS_PER_REVIEW: usize = 250;

#[derive(Default)]
pub struct Explainer {
    reviews: usize,
}

impl Explainer {
    /// `tell` passes an explanation to the step's job, and returns whether the job took it.
    ///
    /// Returns whether a step was too new to explain, so that the agents should soon be listed again.
    pub fn review(
        &mut self,
        State { queue, fleet, shares, .. }: &mut State,
        kept_room: &KeptRoom,
        now: Uptime,
        mut tell: impl FnMut(&StepKey, Explanation) -> bool,
    ) -> bool {
        self.reviews += 1;
        let batches = queue.steps().count().div_ceil(STEPS_PER_REVIEW).max(1);
        let (mut patient_diagnoses, mut later_diagnoses) = (ByDemand::default(), ByDemand::default());
        let mut has_left_out = false;
        for (place_in_queue, step) in queue.steps_mut().enumerate() {
            let is_in_batch = place_in_queue % batches == self.reviews % batches;
            // A running array gets no explanation, since its message is about its indexes.
            if step.has_tasks || step.history.is_explained && !is_in_batch {
                continue;
            }
            let waited = now.since(step.history.since);
            if waited < FIRST_EXPLANATION {
                has_left_out = true;
                continue;
            }
            let is_patient = waited < OFFER_PATIENCE;
            let known = if is_patient { &mut patient_diagnoses } else { &mut later_diagnoses };
            let diagnosis = known.get_or_insert_with(&step.demand, || {
                bad_gpus::diagnose(fleet, &step.demand).or_else(|| diagnose(fleet, &step.demand, is_patient, now))
            });
            let mut wait = why_waiting(step, diagnosis, shares, now);
            let kept = kept_room.describe_for(step, shares);
            if let (Some(wait), Some(kept)) = (&mut wait, kept)
                && wait.reason == Reason::ClusterBusy
            {
                wait.detail += kept;
            }
            let is_repeat = step.history.is_explained && step.history.explained_kept_room == kept;
            let reserved_agents = kept_room.reservations.agents_for(step).cloned().collect();
            if tell(&step.key, Explanation { wait, is_repeat, reserved_agents }) {
                step.history.is_explained = true;
                step.history.explained_kept_room = kept;
            }
        }
        has_left_out
    }
}

/// Reports the first that applies: a cause that waiting cannot cure, a quota, a bad GPU or a busy cluster, an `Obstacle`.
fn why_waiting(step: &QueuedStep, diagnosis: Option<Wait>, shares: &Shares, now: Uptime) -> Option<Wait> {
    if diagnosis.as_ref().is_some_and(|wait| !matches!(wait.reason, Reason::ClusterBusy | Reason::HeldBack)) {
        return diagnosis;
    }
    if let Some(refusal) = shares.refusal(step.namespace(), shares.held_by(step.namespace()), step.demand.total_need())
    {
        return Some(Wait::new(Reason::QuotaExceeded, refusal));
    }
    diagnosis.or(step.lately_held_back(now).map(|held_back| Wait::new(Reason::HeldBack, held_back.message)))
}

#[cfg(test)]
mod tests {
    use crate::scheduler::testing::*;

    #[test]
    fn a_step_is_told_the_most_lasting_cause_of_its_wait() {
        for (step, quota, expected) in [
            (job("a", 9, 1), "gpu: 1", "needs 9 gpu; the most on any agent is 8"),
            (job("a", 1, 1).nodes(2), "{}", "needs 2 agents; the number that fit it is 1"),
            (job("a", 2, 1), "gpu: 1", "needs 2 gpu; GpuQuota q allows 1 in all"),
            (job("a", 2, 1), "{}", "waits for 2 gpu: the cluster is busy; the most free on any agent was 0"),
            (job("a", 2, 1), "urgentJobs: [a]", "all room that it could use is kept for it"),
        ] {
            let mut scheduler = scheduler("x", &[step.waited(2)]);
            set_quota(&mut scheduler, "", quota);
            let mut told = String::new();
            scheduler.explain_waits(NOW.uptime, |_, explanation| {
                told = explanation.wait.unwrap().detail;
                true
            });
            assert!(told.ends_with(expected), "{told}");
        }
    }
}
