//! Brings status in line with an edited spec. Applying the same plan twice changes nothing.

use super::spec::{Plan, StepPlan};
use super::time::Moment;
use super::workspace;
use crate::api::{JobStatus, StepPhase, StepStatus, TaskState, WorkspaceState, reason};

/// Returns the unreachable tasks that a new `retryId` or `runId` gives up on.
pub fn apply(status: &mut JobStatus, plan: &Plan, now: Moment) -> Vec<String> {
    let new_run = is_new(&plan.run_id, &mut status.run_id);
    let new_retry = is_new(&plan.retry_id, &mut status.retry_id);
    if status.is_finished() && workspace::is_gone(status) && !new_run {
        return Vec::new();
    }
    let unreachable = status.live_tasks().filter(|task| task.state == TaskState::Unreachable);
    let given_up = unreachable.filter(|_| new_retry).map(|task| task.id.clone()).collect();

    let same = |(step, plan): &(&StepStatus, &std::sync::Arc<StepPlan>)| {
        step.name == plan.name && step.work_hash == plan.work_hash
    };
    let kept = if new_run { 0 } else { status.steps.iter().zip(&plan.steps).take_while(same).count() };
    if new_run && !status.steps.is_empty() || status.run == 0 {
        status.run = status.run.saturating_add(1);
        if status.workspace_state() == Some(WorkspaceState::Lost) {
            status.workspace = None;
        }
    }
    let mut runs_again = status.steps.get(kept).is_some_and(|step| step.phase != StepPhase::Waiting);
    for step in status.steps.drain(kept..) {
        for mut task in step.tasks.into_iter().filter(|task| task.is_live()) {
            task.stop_reason = Some(reason::EDITED.into());
            status.detached_tasks.push(task);
        }
    }
    if runs_again {
        status.detached_tasks.iter_mut().for_each(|task| task.stop_reason = Some(reason::EDITED.into()));
    }

    let revived = status.steps.iter().zip(&plan.steps).position(|(step, plan)| {
        step.phase == StepPhase::Failed && (new_retry || step.settings_hash != plan.settings_hash)
    });
    if let Some(first) = revived {
        runs_again = true;
        // Later steps were judged on a failure that no longer stands. One that is running is left to end.
        for step in &mut status.steps[first..] {
            status.detached_tasks.extend(step.tasks.drain(..).filter(|task| task.is_live()));
            *step = StepStatus {
                name: step.name.clone(),
                attempts: step.attempts,
                work_hash: step.work_hash.clone(),
                ..StepStatus::default()
            };
        }
    }
    for (step, plan) in status.steps.iter_mut().zip(&plan.steps).filter(|(s, p)| s.settings_hash != p.settings_hash) {
        step.settings_hash = plan.settings_hash.clone();
        step.grown_memory_mib = None;
    }
    status.steps.extend(plan.steps[kept..].iter().map(|plan| StepStatus {
        name: plan.name.clone(),
        work_hash: plan.work_hash.clone(),
        settings_hash: plan.settings_hash.clone(),
        ..StepStatus::default()
    }));

    let has_work = !status.steps.iter().all(StepStatus::is_finished);
    if has_work && (runs_again || status.is_finished()) {
        status.start_time = Some(now.stamp());
        status.completion_time = None;
    }
    given_up
}

/// Removing an id is no request, and neither is bringing the last one back.
fn is_new(asked: &Option<String>, seen: &mut Option<String>) -> bool {
    let new = asked.is_some() && asked != seen;
    if new {
        seen.clone_from(asked);
    }
    new
}
