//! Blames a gang's failure on a rank's bad GPU, even if a healthy peer's crash is heard first.
//!
//! That order is the usual one: the peers crash as soon as the rank does, and the rank's executor first checks its GPUs.

use gpujob_core::api::{JobStatus, Reason, StepPhase, StepStatus, StopReason, TaskRecord};
use gpujob_core::plan::Plan;

/// Whether the task is a rank with GPUs that was stopped in the step's latest attempt, which a peer's crash or hang
/// has ended.
fn follows_crash(task: &TaskRecord, step: &StepStatus) -> bool {
    let is_stopped_rank = task.step == step.name && step.array_size.is_none() && task.gpus > 0;
    let [peer] = &step.tasks[..] else { return false };
    let has_crashed = matches!(peer.reason, Some(Reason::ExitCode | Reason::Signal | Reason::Hung | Reason::Unhealthy));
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
