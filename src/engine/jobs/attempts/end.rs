//! Records the end of a task, and decides what becomes of its step.

use std::sync::Arc;

use super::indexes::{self, is_index};
use super::outcome::{Ending, Outcome, Verdict};
use super::retry::{self, Spent};
use super::stops::detach_peers;
use super::{bad_rank, environment, helpers, time_limits};
use crate::jobs::summary::step::{set_failed, set_pending, set_phase, set_queued, set_succeeded, task_on_host};
use crate::jobs::workspace;
use crate::jobs::workspace::preparation::{self, DOWNLOAD_FAILURES};
use gpujob_core::api::{JobStatus, Reason, StepPhase, StepStatus, TaskRecord, TaskState};
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::text;
use gpujob_core::model::time::Moment;
use gpujob_core::plan::{Plan, StepPlan};

const PAST_ATTEMPTS_KEPT: usize = 20;
const POSTPONED: &str = "; whether it is retried is decided when the spec is valid again";

/// Ends the task's own record, and adds it to the job's totals. Returns a copy of the record.
///
/// Does nothing unless the task is live, so an update that comes twice counts once.
pub fn record_end(status: &mut JobStatus, task_id: &TaskId, ending: &Ending) -> Option<TaskRecord> {
    let outcome = &ending.outcome;
    let task = status.live_tasks_mut().find(|task| task.id == *task_id)?;
    let launched = task.launch_time.as_ref().map_or(ending.at, Moment::from);
    task.state = TaskState::Ended;
    task.end_time = Some(launched.max(ending.at).stamp());
    task.reason = Some(outcome.reason.clone());
    task.exit_code = outcome.exit_code;
    task.has_unread_outputs &= outcome.verdict == Verdict::Succeeded;
    task.has_unsaved_results &= outcome.verdict == Verdict::Succeeded;
    if task.has_unsaved_results {
        // From now on this time says since when the agent has not answered a save.
        task.unreachable_time = None;
    }
    let task = task.clone();

    if outcome.may_have_run {
        let gpu_seconds = u64::from(task.gpus).saturating_mul(ending.at.since(launched).as_secs());
        status.gpu_seconds = status.gpu_seconds.saturating_add(gpu_seconds);
    }
    // For a gang, list only the rank that ended the attempt.
    if !matches!(outcome.verdict, Verdict::Succeeded | Verdict::NeverLaunched) && outcome.reason != Reason::PeerEnded {
        add_past_attempt(&mut status.past_attempts, &task);
    }
    Some(task)
}

fn add_past_attempt(past_attempts: &mut Vec<TaskRecord>, task: &TaskRecord) {
    past_attempts.push(task.clone());
    past_attempts.drain(..past_attempts.len().saturating_sub(PAST_ATTEMPTS_KEPT));
}

/// Ends the attempt of a task whose results have been saved, or never will be. No failure here is retried as the step's
/// own, since the program has done its work.
pub fn apply_save(status: &mut JobStatus, task_id: &TaskId, ending: &Ending) {
    let is_it = |task: &TaskRecord| task.id == *task_id && task.awaits_saving();
    let Some(step) = status.steps.iter_mut().find(|step| step.tasks.iter().any(is_it)) else { return };
    let Some(task) = step.tasks.iter_mut().find(|task| is_it(task)) else { return };
    let outcome = &ending.outcome;
    task.has_unsaved_results = false;
    task.unreachable_time = None;
    task.reason = Some(outcome.reason.clone());
    let task = task.clone();
    let message = format!("{} {}", task_on_host(&task), outcome.detail);
    if outcome.verdict != Verdict::Succeeded {
        add_past_attempt(&mut status.past_attempts, &task);
    }
    if is_index(step, &task) && outcome.verdict == Verdict::OwnFailure {
        // An array's message only counts its indexes.
        step.log_tail.get_or_insert_with(|| text::line(&message));
    }
    if is_index(step, &task) && step.is_finished() {
        indexes::end_late_save(step, &task, outcome.verdict);
    } else if !is_index(step, &task) && outcome.verdict == Verdict::Succeeded {
        succeed_if_complete(step, &mut status.detached_tasks);
    } else {
        decide(step, task, &message, None, ending, &mut status.detached_tasks);
    }
}

/// Lets a step that is no array succeed, once its last rank has ended, its outputs are read and its results are saved.
pub fn succeed_if_complete(step: &mut StepStatus, detached: &mut Vec<TaskRecord>) {
    if !step.has_tasks_under_way()
        && let Some(last) = step.tasks.iter().max_by_key(|task| &task.end_time).cloned()
    {
        set_succeeded(step, &last, &format!("{} succeeded", task_on_host(&last)));
        detach_peers(step, &last.id, detached);
    }
}

/// Applies the `task` from `record_end` to its step. Returns the task and outcome that decided the attempt, if any,
/// which can be a helper that ended earlier. `plan` is `None` for an invalid spec.
pub fn apply_end(
    status: &mut JobStatus,
    plan: Option<&Plan>,
    task: TaskRecord,
    ending: &Ending,
) -> Option<(TaskRecord, Outcome)> {
    let outcome = &ending.outcome;
    let has_succeeded = outcome.verdict == Verdict::Succeeded;
    if has_succeeded && !task.builds_environment {
        workspace::task_succeeded(status);
    }
    status.detached_tasks.retain(TaskRecord::is_live);
    if let (Some(plan), Reason::BadGpu) = (plan, &outcome.reason) {
        bad_rank::overturn_crash(status, plan, &task);
    }
    let Some(position) = status.steps.iter().position(|step| step.tasks.iter().any(|own| own.id == task.id)) else {
        // The task was detached, so its end neither fails a step nor spends a retry.
        if has_succeeded
            && let Some(step) = status.steps.iter_mut().find(|step| step.name == task.step)
            && is_index(step, &task)
        {
            indexes::keep_late_success(step, &task);
        }
        return None;
    };
    let step_plan = plan.and_then(|plan| plan.step(&status.steps[position].name)).map(Arc::as_ref);
    if has_succeeded && task.prepares_workspace() {
        preparation::record_unpacked(status, &task);
        if let (Some(plan), Some(step_plan)) = (plan, step_plan) {
            preparation::record_fetched(status, step_plan, plan);
        }
    }

    let step = &mut status.steps[position];
    if environment::take_end(step, step_plan, &task, outcome) {
        return None;
    }
    let (task, outcome) = helpers::deciding_end(step, task, outcome.clone(), &mut status.detached_tasks)?;
    let ending = Ending { outcome, ..*ending };
    let message = format!("{} {}", task_on_host(&task), ending.outcome.detail);
    if plan.is_none() && retry::depends_on_spec(&ending.outcome) {
        postpone_decision(step, &task, &message, &ending, &mut status.detached_tasks);
    } else {
        decide(step, task.clone(), &message, step_plan, &ending, &mut status.detached_tasks);
    }
    Some((task, ending.outcome))
}

fn decide(
    step: &mut StepStatus,
    task: TaskRecord,
    message: &str,
    plan: Option<&StepPlan>,
    ending: &Ending,
    detached: &mut Vec<TaskRecord>,
) {
    let task_id = task.id.clone();
    if ending.outcome.reason == Reason::OutOfMemory {
        let grown = plan.and_then(|plan| retry::grown_memory(plan, task.memory_mib));
        match (&task.member, grown) {
            (Some(member), Some(grown)) => {
                let by_group = Arc::make_mut(step.grown_memory_mib_by_group.get_or_insert_default());
                by_group.insert(member.group.clone(), grown);
            }
            _ => step.grown_memory_mib = step.grown_memory_mib.max(grown),
        }
    }
    if ending.outcome.verdict == Verdict::Succeeded && !task.is_preparation() {
        step.reclaimed_after_seconds = None;
    } else {
        step.reclaimed_after_seconds = step.reclaimed_after_seconds.max(task.reclaimed_after_seconds);
    }
    if is_index(step, &task) {
        indexes::end_index(step, task, message, plan, ending);
        if !step.is_finished() {
            return;
        }
    } else if ending.outcome.verdict == Verdict::Succeeded && step.live_task().is_some() {
        // A gang succeeds with its last rank.
        return;
    } else if ending.outcome.verdict == Verdict::Succeeded && step.task_to_read().is_some() {
        step.start_time = step.start_time.take().or(task.launch_time);
        let message = format!("{message}; its outputs are being read");
        return set_phase(step, StepPhase::Running, Reason::ReadingOutputs, &message);
    } else if ending.outcome.verdict == Verdict::Succeeded && step.tasks_to_save().next().is_some() {
        step.start_time = step.start_time.take().or(task.launch_time);
        return set_phase(step, StepPhase::Running, Reason::SavingResults, message);
    } else {
        end_attempt(step, &task, message, plan, ending);
        // An array's other records are indexes that await a retry, and those must keep what they have spent.
        if step.array_size.is_some() && !step.is_finished() {
            return;
        }
    }
    detach_peers(step, &task_id, detached);
}

/// Postpones the decision on a retry until the spec is valid. An index stays in its step's tasks without a `retryTime`,
/// and any other step fails with `InvalidSpec`. No gpujob release mistakes either state for a retry.
fn postpone_decision(
    step: &mut StepStatus,
    task: &TaskRecord,
    message: &str,
    ending: &Ending,
    detached: &mut Vec<TaskRecord>,
) {
    if !is_index(step, task) {
        step.exit_code = task.exit_code;
        set_failed(step, Reason::InvalidSpec, &format!("{message}{POSTPONED}"), ending.at);
        detach_peers(step, &task.id, detached);
    }
}

/// Recovers the message given to `postpone_decision`. Only the step's message stores it, and another leader may make
/// the decision.
fn postponed_message(step: &StepStatus) -> String {
    step.message.as_deref().unwrap_or_default().trim_end_matches(POSTPONED).to_owned()
}

/// Decides on the failures that came while the spec was invalid.
pub fn decide_postponed(status: &mut JobStatus, plan: &Plan, now: Moment, infrastructure_retries: u32) {
    for step in &mut status.steps {
        let Some(step_plan) = plan.step(&step.name) else { continue };
        let is_step_postponed = step.phase == StepPhase::Failed && step.reason == Some(Reason::InvalidSpec);
        let is_postponed = |task: &&TaskRecord| {
            let has_no_decision = if is_index(step, task) { task.retry_time.is_none() } else { is_step_postponed };
            !task.is_live() && !task.awaits_saving() && has_no_decision
        };
        let postponed: Vec<TaskRecord> = step.tasks.iter().filter(is_postponed).cloned().collect();
        let message = postponed_message(step);
        for task in postponed {
            let Some(outcome) = retry::postponed_outcome(&task) else { continue };
            let at = task.end_time.as_ref().map_or(now, Moment::from);
            let outcome = time_limits::continue_if_allowed(outcome, &task, step, step_plan, at);
            let ending = Ending { outcome, at, now, infrastructure_retries };
            step.completion_time = None;
            decide(step, task, &message, Some(step_plan), &ending, &mut status.detached_tasks);
        }
    }
}

/// Ends the attempt of a single task, of a gang, or of a preparation.
fn end_attempt(step: &mut StepStatus, task: &TaskRecord, message: &str, plan: Option<&StepPlan>, ending: &Ending) {
    let outcome = &ending.outcome;
    let is_preparation = task.is_preparation();
    // Rank 0 of a gang may have left outputs before another rank ended the attempt.
    if outcome.verdict != Verdict::Succeeded {
        step.outputs.clear();
    }
    if outcome.verdict == Verdict::NeverLaunched || outcome.verdict == Verdict::Succeeded && is_preparation {
        if !is_preparation {
            step.attempts = step.attempts.saturating_sub(1);
        }
        step.tasks.retain(|other| other.id != task.id);
        return set_queued(step);
    }
    if outcome.verdict == Verdict::Succeeded {
        return set_succeeded(step, task, message);
    }
    step.exit_code = outcome.exit_code;
    let is_own_fault = matches!(outcome.verdict, Verdict::OwnFailure | Verdict::PermanentFailure);
    let is_final = is_own_fault && task.stop_reason.is_none() && !DOWNLOAD_FAILURES.contains(&outcome.reason);
    if task.prepares_workspace() && is_final {
        return set_failed(step, Reason::WorkspaceFailed, message, ending.at);
    }
    if outcome.reason == Reason::EnvironmentFailed {
        return set_failed(step, Reason::EnvironmentFailed, message, ending.at);
    }

    let spent = Spent {
        retries: &mut step.retries_used,
        infrastructure_failures: &mut step.infrastructure_failures,
        continuations: &mut step.continuations,
    };
    let decision = retry::decide(spent, plan, ending);
    let message = format!("{message}{}", decision.remark);
    if decision.next_attempt.is_none() {
        return set_failed(step, outcome.reason.clone(), &message, ending.at);
    }
    set_pending(step, outcome.reason.clone(), &message);
    step.queued_time = decision.next_attempt;
    // Drop a preparation's record from an array, where an ended task would be mistaken for an index.
    if step.array_size.is_some() {
        step.tasks.retain(|other| other.id != task.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{NOW, ending, live_task, one_step, status_of};

    #[test]
    fn a_build_neither_spends_nor_renews_the_retries_of_an_array() {
        let plan = one_step("python: {packages: []}, array: {count: 2}, retries: {limit: 3}");
        for (outcome, phase, spent_by_indexes) in [
            (Outcome::never_launched(), StepPhase::Pending, &[2][..]),
            (Outcome::new(Verdict::InfrastructureFailure, Reason::AgentLost, ""), StepPhase::Pending, &[2]),
            (Outcome::new(Verdict::OwnFailure, Reason::EnvironmentFailed, ""), StepPhase::Failed, &[]),
        ] {
            let (state, retry_time) = (TaskState::Ended, Some(NOW.stamp()));
            let index = TaskRecord { index: Some(0), retries_used: Some(2), state, retry_time, ..live_task("a") };
            let build = TaskRecord { id: "uid.a.9".into(), attempt: 0, builds_environment: true, ..live_task("a") };
            let mut status = status_of(&plan);
            status.steps[0].tasks = vec![index, build];
            let ending = ending(outcome);
            let task = record_end(&mut status, &"uid.a.9".into(), &ending).unwrap();
            apply_end(&mut status, Some(&plan), task, &ending);
            let step = &status.steps[0];
            assert_eq!((step.phase, step.retries_used), (phase, None));
            assert_eq!(Vec::from_iter(step.tasks.iter().filter_map(|task| task.retries_used)), spent_by_indexes);
        }
    }
}
