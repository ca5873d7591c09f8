//! Brings status in line with an edited spec. Applying the same plan twice changes nothing.

use super::preparation;
use crate::api::{Indexes, JobStatus, StepPhase, StepStatus, StopReason, TaskRecord, TaskState, WorkspaceState};
use crate::model::ids::TaskId;
use crate::model::time::Moment;
use crate::plan::{Plan, StepPlan};

/// Returns the unreachable tasks that a new `retryId` gives up on.
pub fn apply(status: &mut JobStatus, plan: &Plan, now: Moment) -> Vec<TaskId> {
    let is_new_run = take_new_id(&plan.run_id, &mut status.run_id);
    let is_new_retry = take_new_id(&plan.retry_id, &mut status.retry_id);
    // A job that has failed by an invalid edit still has open steps, and those must match the plan.
    let has_run_to_its_end = status.is_finished() && status.steps.iter().all(StepStatus::is_finished);
    // Without the earlier steps' files, only a whole new run makes sense.
    if has_run_to_its_end && status.workspace_is_gone() && !is_new_run {
        return Vec::new();
    }
    let given_up = if is_new_retry { unreachable_tasks(status) } else { Vec::new() };

    let kept = if is_new_run { 0 } else { count_steps_that_stand(status, plan) };
    if status.run == 0 || is_new_run && !status.steps.is_empty() {
        begin_run(status, plan);
    }
    record_downloads_now_marked_once(status, plan, kept);
    let repeats_work = drop_steps_from(status, kept);
    let retry_from = if is_new_retry { plan.retry_from } else { None };
    let repeats_steps = retry_from.is_some_and(|position| repeat_steps_from(status, position));
    let resumes_failures = is_new_retry && retry_from.is_none();
    let revived = first_to_revive(status, plan, resumes_failures);
    if let Some(position) = revived {
        revive(&mut status.steps[position], &plan.steps[position], resumes_failures);
        reset_steps_after(status, position);
    }
    list_steps_of_plan(status, plan);
    if repeats_work || repeats_steps || revived.is_some() || status.is_finished() {
        restart_clock(status, now);
    }
    given_up
}

/// Removing an id is no request, and neither is bringing the last one back.
fn take_new_id(asked: &Option<String>, seen: &mut Option<String>) -> bool {
    let is_new = asked.is_some() && asked != seen;
    if is_new {
        seen.clone_from(asked);
    }
    is_new
}

fn unreachable_tasks(status: &JobStatus) -> Vec<TaskId> {
    status.live_tasks().filter(|task| task.state == TaskState::Unreachable).map(|task| task.id.clone()).collect()
}

/// Results stand up to the first step whose work differs. An array that has grown is the last whose results stand.
fn count_steps_that_stand(status: &JobStatus, plan: &Plan) -> usize {
    let mut count = 0;
    for (step, plan) in status.steps.iter().zip(&plan.steps) {
        if !is_same_work(step, plan) {
            break;
        }
        count += 1;
        if has_grown(step, plan) {
            break;
        }
    }
    count
}

/// For an array, this is about the indexes that it had before.
fn is_same_work(step: &StepStatus, plan: &StepPlan) -> bool {
    let size = step.array_size.unwrap_or(0);
    let has_same_values =
        plan.array().is_none_or(|array| size <= array.size && step.values_hash == array.values_hash(size));
    step.name == plan.name && step.work_hash == plan.work_hash && has_same_values
}

fn has_grown(step: &StepStatus, plan: &StepPlan) -> bool {
    step.array_size != plan.array().map(|array| array.size)
}

fn begin_run(status: &mut JobStatus, plan: &Plan) {
    status.run = status.run.saturating_add(1);
    // A new run borrows the folder that the other job has by then.
    if status.workspace_state() == Some(WorkspaceState::Lost) || plan.lender().is_some() {
        status.workspace = None;
    }
    // Each run has a folder of its own.
    if let Some(workspace) = &mut status.workspace {
        workspace.fetched.clear();
        workspace.upload = None;
    }
}

/// The edit may have added `once` to what a step has already fetched.
fn record_downloads_now_marked_once(status: &mut JobStatus, plan: &Plan, kept: usize) {
    for (position, step_plan) in plan.steps[..kept].iter().enumerate() {
        let step = &status.steps[position];
        if step.start_time.is_some() && step.settings_hash != step_plan.settings_hash {
            preparation::record_fetched(status, step_plan, plan);
        }
    }
}

/// Forgets the steps from `position` on, and stops their tasks. Returns whether the first of them had had its turn.
fn drop_steps_from(status: &mut JobStatus, position: usize) -> bool {
    let had_begun = status.steps.get(position).is_some_and(|step| step.phase != StepPhase::Waiting);
    for step in status.steps.drain(position..) {
        status.detached_tasks.extend(step.tasks.into_iter().filter(TaskRecord::is_live));
    }
    for task in &mut status.detached_tasks {
        // Any other reason would let an index's late success count for the step that has taken its step's name.
        let is_of_dropped_step = !status.steps.iter().any(|step| step.name == task.step);
        // Tasks that an earlier edit had left to end are not worth waiting for either.
        let was_left_to_end = had_begun && task.stop_reason.is_none();
        if is_of_dropped_step || was_left_to_end {
            task.stop_reason = Some(StopReason::Edited);
        }
    }
    had_begun
}

/// Sends the steps from `position` on back to waiting, and stops their tasks. Returns whether any had had its turn.
fn repeat_steps_from(status: &mut JobStatus, position: usize) -> bool {
    let mut had_begun = false;
    for step in status.steps.iter_mut().skip(position) {
        let before = reset(step);
        had_begun |= before.phase != StepPhase::Waiting;
        status.detached_tasks.extend(before.tasks.into_iter().filter(TaskRecord::is_live));
        // Any other reason would let an index's late success count, and that index would not run again.
        for task in status.detached_tasks.iter_mut().filter(|task| task.step == step.name) {
            task.stop_reason = Some(StopReason::Edited);
        }
    }
    had_begun
}

fn first_to_revive(status: &JobStatus, plan: &Plan, resumes_failures: bool) -> Option<usize> {
    status.steps.iter().zip(&plan.steps).position(|(step, plan)| {
        let has_failures = step.phase == StepPhase::Failed || !step.failed_indexes.is_empty();
        resumes_failures && has_failures
            || has_failed_with_other_settings(step, plan)
            || step.is_finished() && has_grown(step, plan)
    })
}

fn has_failed_with_other_settings(step: &StepStatus, plan: &StepPlan) -> bool {
    step.phase == StepPhase::Failed && step.settings_hash != plan.settings_hash
}

/// Lets the step run again with fresh retries. Indexes that have succeeded stay done.
fn revive(step: &mut StepStatus, plan: &StepPlan, resumes_failures: bool) {
    // An array that is still under way only gets its failed indexes back.
    if !step.is_finished() {
        step.failed_indexes = Indexes::default();
        return;
    }
    let retries_failed_indexes = resumes_failures || has_failed_with_other_settings(step, plan);
    let before = reset(step);
    step.completed_indexes = before.completed_indexes;
    if !retries_failed_indexes {
        step.failed_indexes = before.failed_indexes;
    }
}

/// The later steps were run or skipped on a result that no longer stands. One that is running is left to end.
fn reset_steps_after(status: &mut JobStatus, position: usize) {
    for step in &mut status.steps[position + 1..] {
        let before = reset(step);
        status.detached_tasks.extend(before.tasks.into_iter().filter(TaskRecord::is_live));
    }
}

/// Keeps only the step's name and its count of attempts. Returns the step as it was.
fn reset(step: &mut StepStatus) -> StepStatus {
    let blank = StepStatus { name: step.name.clone(), attempts: step.attempts, ..StepStatus::default() };
    std::mem::replace(step, blank)
}

/// Afterwards status has the plan's steps, in the same positions and with their digests.
fn list_steps_of_plan(status: &mut JobStatus, plan: &Plan) {
    status.steps.reserve_exact(plan.steps.len().saturating_sub(status.steps.len()));
    status.steps.resize_with(plan.steps.len(), StepStatus::default);
    for (step, plan) in status.steps.iter_mut().zip(&plan.steps) {
        if step.settings_hash != plan.settings_hash {
            step.grown_memory_mib = None;
        }
        step.name = plan.name.clone();
        step.work_hash = plan.work_hash.clone();
        step.settings_hash = plan.settings_hash.clone();
        step.array_size = plan.array().map(|array| array.size);
        step.values_hash = plan.array().and_then(|array| array.values_hash(array.size));
    }
}

/// The job's deadline counts from here, if the edit has left it anything to run.
fn restart_clock(status: &mut JobStatus, now: Moment) {
    let Some(next) = status.steps.iter_mut().find(|step| !step.is_finished()) else { return };
    if next.phase == StepPhase::Waiting {
        next.restart_time = Some(now.stamp());
    }
    status.start_time = Some(now.stamp());
    status.completion_time = None;
}

#[cfg(test)]
mod tests {
    use StepPhase::{Failed, Running, Skipped, Succeeded, Waiting};

    use super::*;
    use crate::api::JobPhase;
    use crate::engine::jobs::status::testing::{NOW, live_task, plan, status_of};

    const A: &str = "{name: a, script: x}";
    const B: &str = "{name: b, script: x}";
    const C: &str = "{name: c, script: x}";
    const B_WITH_OTHER_WORK: &str = "{name: b, script: y}";
    const B_WITH_OTHER_SETTINGS: &str = "{name: b, script: x, timeoutSeconds: 9}";

    fn job(steps: &[&str], fields: &str) -> Plan {
        plan(&format!("{{steps: [{}], {fields}}}", steps.join(", ")))
    }

    fn status_in(phases: [StepPhase; 3]) -> JobStatus {
        let mut status = status_of(&job(&[A, B, C], ""));
        for (step, phase) in status.steps.iter_mut().zip(phases) {
            step.phase = phase;
            if phase == Running {
                step.tasks.push(live_task(&step.name));
            }
        }
        status
    }

    #[test]
    fn an_edit_runs_again_what_it_has_changed_and_all_after_that() {
        let done = [Succeeded; 3];
        let failed = [Succeeded, Failed, Skipped];
        let from_b = &[Succeeded, Waiting, Waiting][..];
        for (case, before, edited, after) in [
            ("no change", done, job(&[A, B, C], ""), &done[..]),
            ("other work", done, job(&[A, B_WITH_OTHER_WORK, C], ""), from_b),
            ("steps moved", done, job(&[A, C, B], ""), from_b),
            ("a step removed", done, job(&[A, C], ""), &[Succeeded, Waiting]),
            ("the last step removed", done, job(&[A, B], ""), &[Succeeded; 2]),
            (
                "a step added",
                done,
                job(&[A, B, C, "{name: d, script: x}"], ""),
                &[Succeeded, Succeeded, Succeeded, Waiting],
            ),
            ("settings of a success", done, job(&[A, B_WITH_OTHER_SETTINGS, C], ""), &done),
            ("settings of a failure", failed, job(&[A, B_WITH_OTHER_SETTINGS, C], ""), from_b),
            ("a field of the job", failed, job(&[A, B, C], "priority: 1"), &failed),
            ("retryId after a failure", failed, job(&[A, B, C], "retryId: r"), from_b),
            ("retryId after success", done, job(&[A, B, C], "retryId: r"), &done),
            ("retryFrom", done, job(&[A, B, C], "retryId: r, retryFrom: b"), from_b),
            ("retryFrom alone", failed, job(&[A, B, C], "retryFrom: a"), &failed),
            ("retryFrom before a failure", failed, job(&[A, B, C], "retryId: r, retryFrom: a"), &[Waiting; 3]),
            (
                "retryFrom after a failure",
                failed,
                job(&[A, B, C], "retryId: r, retryFrom: c"),
                &[Succeeded, Failed, Waiting],
            ),
            ("runId", done, job(&[A, B, C], "runId: r"), &[Waiting; 3]),
        ] {
            let mut status = status_in(before);
            apply(&mut status, &edited, NOW);
            assert_eq!(Vec::from_iter(status.steps.iter().map(|step| step.phase)), after, "{case}");
            let once = status.clone();
            apply(&mut status, &edited, NOW);
            assert_eq!(status, once, "{case}, applied twice");
        }
    }

    #[test]
    fn only_other_work_or_retry_from_stops_a_running_task() {
        let running = [Succeeded, Running, Waiting];
        for (case, before, edited, detached) in [
            ("other work", running, job(&[A, B_WITH_OTHER_WORK, C], ""), &[Some(StopReason::Edited)][..]),
            ("other settings", running, job(&[A, B_WITH_OTHER_SETTINGS, C], ""), &[]),
            ("retryFrom", running, job(&[A, B, C], "retryId: r, retryFrom: a"), &[Some(StopReason::Edited)]),
            ("retryFrom a later step", running, job(&[A, B, C], "retryId: r, retryFrom: c"), &[]),
            ("a later step removed", running, job(&[A, B], ""), &[]),
            ("an earlier step revived", [Succeeded, Failed, Running], job(&[A, B, C], "retryId: r"), &[None]),
        ] {
            let mut status = status_in(before);
            apply(&mut status, &edited, NOW);
            let stops = Vec::from_iter(status.detached_tasks.iter().map(|task| task.stop_reason.clone()));
            assert_eq!(stops, detached, "{case}");
        }
    }

    #[test]
    fn an_array_keeps_the_results_that_still_stand() {
        let array =
            |values: &str, fields| job(&[&format!("{{name: a, script: x, array: {{values: [{values}]}}}}")], fields);
        for (case, edited, completed, failed) in [
            ("grown", array("p, q, r", ""), "0", "1"),
            ("retryId", array("p, q", "retryId: r"), "0", ""),
            ("retryFrom", array("p, q", "retryId: r, retryFrom: a"), "", ""),
            ("a value changed", array("p, z", ""), "", ""),
            ("shrunk", array("p", ""), "", ""),
        ] {
            let mut status = status_of(&array("p, q", ""));
            status.steps[0].phase = Succeeded;
            status.steps[0].completed_indexes.insert(0);
            status.steps[0].failed_indexes.insert(1);
            apply(&mut status, &edited, NOW);
            let step = status.steps.remove(0);
            let indexes = [step.completed_indexes, step.failed_indexes].map(String::from);
            assert_eq!((step.phase, indexes), (Waiting, [completed, failed].map(String::from)), "{case}");
        }
    }

    #[test]
    fn without_its_workspace_a_finished_job_follows_only_a_new_run_id() {
        for (fields, phase_of_b) in [("retryId: r", Failed), ("runId: r", Waiting)] {
            let mut status = status_in([Succeeded, Failed, Skipped]);
            status.phase = Some(JobPhase::Failed);
            status.workspace.get_or_insert_default().state = WorkspaceState::Released;
            apply(&mut status, &job(&[A, B, C], fields), NOW);
            assert_eq!(status.steps[1].phase, phase_of_b, "{fields}");
        }
    }
}
