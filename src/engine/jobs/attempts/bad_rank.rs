//! Blames a gang's failure on a rank's bad GPU, even if a healthy peer's crash is heard first.
//!
//! That order is the usual one: the peers crash as soon as the rank does, and the rank's executor first checks its GPUs.

use gpujob_core::api::{JobStatus, Reason, StepPhase, StepStatus, StopReason, TaskRecord};
use gpujob_core::plan::Plan;

/// Whether another rank's bad GPU can have caused the end of this one.
pub fn may_be_due_to_a_peer(task: &TaskRecord) -> bool {
    matches!(task.reason, Some(Reason::ExitCode | Reason::Signal | Reason::Hung | Reason::Unhealthy))
}

/// Whether the task is a rank with GPUs that was stopped in the step's latest attempt, which a peer's crash or hang
/// has ended.
fn follows_crash(task: &TaskRecord, step: &StepStatus) -> bool {
    let is_stopped_rank = task.step == step.name && step.array_size.is_none() && task.gpus > 0;
    let [peer] = &step.tasks[..] else { return false };
    let has_crashed = may_be_due_to_a_peer(peer);
    let has_crash_decided =
        step.phase == StepPhase::Pending || step.phase == StepPhase::Failed && step.reason == peer.reason;
    is_stopped_rank
        && matches!(task.stop_reason, Some(StopReason::PeerEnded | StopReason::Hung))
        && task.attempt == peer.attempt
        && has_crashed
        && has_crash_decided
}

/// Whether the step has failed, but may yet run again. Its descendants must not be judged on such a failure.
pub fn may_overturn_failure(status: &JobStatus, step: &StepStatus) -> bool {
    step.phase == StepPhase::Failed && status.detached_tasks.iter().any(|task| follows_crash(task, step))
}

/// Undoes what a peer's crash has cost the step, and puts `rank` in that peer's place, so that the rank's end decides
/// the attempt. `rank` must have ended with a bad GPU.
pub fn overturn_crash(status: &mut JobStatus, plan: &Plan, rank: &TaskRecord) {
    let Some(position) = status.steps.iter().position(|step| follows_crash(rank, step)) else { return };
    // An earlier release may have judged a descendant already, and that cannot be undone.
    let mut later = status.steps.iter().enumerate().take(plan.steps.len()).skip(position + 1);
    if later.any(|(other, step)| plan.graph.are_related(position, other) && step.phase != StepPhase::Waiting) {
        return;
    }
    let step = &mut status.steps[position];
    if step.phase == StepPhase::Pending {
        step.retries_used = step.retries_used.map(|used| used.saturating_sub(1));
    }
    step.completion_time = None;
    step.tasks = vec![rank.clone()];
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::attempts::end;
    use crate::jobs::attempts::outcome::{Outcome, Verdict};
    use crate::jobs::testing::{ending, live_task, one_step, status_of};

    #[test]
    fn a_ranks_bad_gpu_excuses_a_peers_crash_or_hang_and_nothing_else() {
        for (first, limit, phase, retries_used) in [
            (Reason::Signal, 0, StepPhase::Pending, 0),
            (Reason::Hung, 0, StepPhase::Pending, 0),
            (Reason::Hung, 1, StepPhase::Pending, 0),
            (Reason::Unhealthy, 1, StepPhase::Pending, 0),
            (Reason::OutOfMemory, 1, StepPhase::Pending, 1),
            (Reason::Timeout, 0, StepPhase::Failed, 0),
        ] {
            let plan = one_step(&format!("nodes: 2, retries: {{limit: {limit}}}"));
            let mut status = status_of(&plan);
            status.steps[0].phase = StepPhase::Running;
            let stop_reason = (first == Reason::Hung).then_some(StopReason::Hung);
            let ranks = [0, 1].map(|rank| TaskRecord {
                id: format!("uid.a.{rank}").into(),
                index: Some(rank),
                gpus: 1,
                stop_reason: stop_reason.clone(),
                ..live_task("a")
            });
            status.steps[0].tasks = ranks.to_vec();
            let outcomes = [
                Outcome::new(Verdict::OwnFailure, first.clone(), ""),
                Outcome::new(Verdict::InfrastructureFailure, Reason::BadGpu, ""),
            ];
            for (rank, outcome) in ranks.iter().zip(outcomes) {
                let ending = ending(outcome);
                let task = end::record_end(&mut status, &rank.id, &ending).unwrap();
                end::apply_end(&mut status, Some(&plan), task, &ending);
            }
            let step = &status.steps[0];
            assert_eq!((step.phase, step.retries_used.unwrap_or(0)), (phase, retries_used), "{first} with {limit}");
        }
    }
}
