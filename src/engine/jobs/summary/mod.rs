//! What users read of a job. This file derives the job's phase, message and conditions from its steps.

pub mod events;
pub mod idle_gpus;
pub mod step;

use self::step::task_on_host;
use super::context::Context;
use super::spec::JobSpec;
use super::workspace::borrowing::Loans;
use super::workspace::{kept_files, volume};
use gpujob_core::api::{JobPhase, JobStatus, OTHER_STEPS, Reason, StepPhase, StepStatus, StopReason, TaskState};
use gpujob_core::inspect::uploads;
use gpujob_core::model::conditions::{Conditions, READY};
use gpujob_core::model::text;
use gpujob_core::model::time::Moment;

/// Keeps status bounded when a hundred steps fail.
const LOG_TAILS_KEPT: usize = 3;
/// `kubectl get` has one column for the steps that are under way.
const STEPS_NAMED: usize = 3;

struct Summary {
    phase: JobPhase,
    reason: Reason,
    message: String,
}

/// Returns the job's reason, unless its summary has to stay as it is.
pub fn update(
    spec: &JobSpec,
    status: &mut JobStatus,
    stored: &JobStatus,
    loans: &Loans,
    context: &Context,
) -> Option<Reason> {
    let has_ended = spec.has_ended_with(status);
    let is_frozen = if spec.deleted.is_some() {
        // A deletion is not a result, so update a deleted job's summary only to say what the deletion waits for.
        !status.holds_something() && stored.gpus == 0
    } else {
        // The steps do not show a failure by an invalid spec, so a new summary would undo that failure.
        has_ended && last_reason(status) == Some(Reason::InvalidSpec)
    };
    if is_frozen {
        return None;
    }
    let now = context.now.wall;
    let invalid = if has_ended { None } else { spec.plan.as_ref().err().map(String::as_str) };
    let failed = status.steps.iter().find(|step| step.phase == StepPhase::Failed);
    let is_well = invalid.is_none() && failed.is_none();
    status.current_step =
        names_under_way(status).or(status.first_unfinished_step().or(failed).map(|step| step.name.clone()));
    let succeeded = status.steps.iter().filter(|step| step.phase == StepPhase::Succeeded).count();
    status.progress = (!status.steps.is_empty()).then(|| format!("{succeeded}/{}", status.steps.len()));
    status.gpus = status.live_tasks().fold(0, |sum, task| sum.saturating_add(task.gpus));
    status.observed_generation = spec.generation;

    let mut summary = summarise_steps(spec, status, invalid);
    // Deleting a job does not change how it has ended.
    if spec.deleted.is_some() && status.is_finished() {
        summary.phase = status.phase.unwrap_or(summary.phase);
        summary.reason = last_reason(status).unwrap_or(summary.reason);
    }
    add_remarks(&mut summary, spec, status, loans, context);
    status.phase = Some(summary.phase);
    status.message = Some(text::line(&summary.message));
    if status.is_finished() {
        status.completion_time.get_or_insert(now.stamp());
    } else {
        status.completion_time = None;
    }
    let is_healthy =
        summary.phase == JobPhase::Running && spec.healthy_when_running && is_well && !has_unready_task(status);
    set_conditions(status, &summary, summary.phase == JobPhase::Succeeded || is_healthy, now);
    drop_old_log_tails(status);
    Some(summary.reason)
}

fn has_unready_task(status: &JobStatus) -> bool {
    status.live_tasks().any(|task| task.readiness.as_ref().is_some_and(|readiness| !readiness.ready))
}

fn names_under_way(status: &JobStatus) -> Option<String> {
    let count = status.steps_under_way().count();
    if count < 2 {
        return None;
    }
    let mut names: Vec<String> = status.steps_under_way().take(STEPS_NAMED).map(|step| step.name.clone()).collect();
    if count > STEPS_NAMED {
        names.push(format!("+{}", count - STEPS_NAMED));
    }
    Some(names.join(","))
}

/// The job's reason at its last summary. Status has that only in the `Ready` condition. It cannot be worked out again,
/// since a controller with other flags may find a different spec invalid.
pub fn last_reason(status: &JobStatus) -> Option<Reason> {
    let ready = status.conditions.iter().find(|condition| condition.type_ == READY)?;
    Some(Reason::from(ready.reason.as_str()))
}

fn summarise_steps(spec: &JobSpec, status: &JobStatus, invalid: Option<&str>) -> Summary {
    let has_tasks = status.live_tasks().next().is_some();
    let has_begun = status.steps.iter().any(|step| step.start_time.is_some() || step.is_finished());
    let phase = if has_begun || !status.detached_tasks.is_empty() { JobPhase::Running } else { JobPhase::Pending };
    if let Some(problem) = invalid {
        if has_tasks {
            let message = format!("{problem} (the running task goes on, but nothing follows it)");
            return Summary { phase, reason: Reason::InvalidSpec, message };
        }
        let mut message = problem.to_owned();
        if let Some(task) = status.tasks_to_save().next() {
            message += &format!(" (the results of {} are saved only once the spec is valid)", task_on_host(task));
        }
        return Summary { phase: JobPhase::Failed, reason: Reason::InvalidSpec, message };
    }
    // Mention a detached task only while no step runs, since a running step matters more.
    if let Some(task) = status.detached_tasks.first()
        && status.steps.iter().all(|step| step.live_task().is_none())
    {
        let awaited = awaited(status, "until a new spec.retryId gives up on it");
        if matches!(task.stop_reason, None | Some(StopReason::Edited)) {
            let message = format!("after the edit, the job waits for {awaited}");
            return Summary { phase, reason: Reason::Edited, message };
        }
        let has_helped = |step: &StepStatus| step.name == task.step && step.phase == StepPhase::Succeeded;
        if task.is_helper() && status.steps.iter().any(has_helped) {
            let message = format!("{} has succeeded, and the job waits for its helper {awaited}", task.step);
            return Summary { phase, reason: Reason::Stopping, message };
        }
        let message = format!("the attempt is over, and the job waits for {awaited}");
        return Summary { phase, reason: Reason::Stopping, message };
    }
    if let Some(step) = status.first_unfinished_step() {
        if spec.valid_plan().is_some_and(|plan| plan.suspend)
            && !has_tasks
            && status.tasks_to_collect().next().is_none()
        {
            let message = format!("suspended; {} starts when spec.suspend is false", step.name);
            return Summary { phase: JobPhase::Suspended, reason: Reason::Suspended, message };
        }
        return if status.has_branches() { summarise_branches(status, step, phase) } else { quote(step, phase) };
    }
    match status.steps.iter().find(|step| step.phase == StepPhase::Failed) {
        Some(step) => quote(step, JobPhase::Failed),
        None => Summary { phase: JobPhase::Succeeded, reason: Reason::Completed, message: success_message(status) },
    }
}

/// Quotes the step under way that most needs attention, and counts the others.
fn summarise_branches(status: &JobStatus, first_unfinished: &StepStatus, phase: JobPhase) -> Summary {
    let quoted = status.steps_under_way().min_by_key(|step| urgency(step)).unwrap_or(first_unfinished);
    let mut summary = quote(quoted, phase);
    let others = || status.steps_under_way().filter(|step| step.name != quoted.name);
    let running = others().filter(|step| step.phase == StepPhase::Running).count();
    let waiting = others().count() - running;
    let failed = status.steps.iter().filter(|step| step.phase == StepPhase::Failed).count();
    let counts = [(running, "running"), (waiting, "pending"), (failed, "failed")];
    let counts: Vec<String> =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!("{count} {state}")).collect();
    if !counts.is_empty() {
        summary.message += &format!("{OTHER_STEPS}{}", counts.join(", "));
    }
    summary
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    /// The step may stay as it is until somebody acts.
    Trouble,
    Running,
    WaitingForRoom,
    WaitingForStep,
}

fn urgency(step: &StepStatus) -> Urgency {
    match step.reason {
        Some(Reason::Running | Reason::Starting | Reason::ReadingOutputs | Reason::SavingResults) => Urgency::Running,
        Some(Reason::Queued | Reason::ClusterBusy | Reason::HeldBack | Reason::Suspended) => Urgency::WaitingForRoom,
        Some(Reason::WaitingForStep) => Urgency::WaitingForStep,
        _ => Urgency::Trouble,
    }
}

fn quote(step: &StepStatus, phase: JobPhase) -> Summary {
    Summary {
        phase,
        reason: step.reason.clone().unwrap_or(Reason::Queued),
        message: step.message.clone().unwrap_or_default(),
    }
}

fn success_message(status: &JobStatus) -> String {
    let mut remarks = String::new();
    for step in status.steps.iter().filter(|step| !step.failed_indexes.is_empty()) {
        let failed = step.failed_indexes.count();
        let size = step.array_size.unwrap_or(0);
        remarks += &format!("; {failed} of {size} indexes of {} failed, which maxFailed allows", step.name);
    }
    let skipped = status.steps.iter().filter(|step| step.phase == StepPhase::Skipped).count();
    match (remarks.is_empty(), skipped) {
        (true, 0) => "every step succeeded".into(),
        (true, _) => format!("every step that ran succeeded; {skipped} skipped"),
        (false, 0) => format!("succeeded{remarks}"),
        (false, _) => format!("succeeded{remarks}; {skipped} skipped"),
    }
}

fn add_remarks(summary: &mut Summary, spec: &JobSpec, status: &JobStatus, loans: &Loans, context: &Context) {
    let is_deleted = spec.deleted.is_some();
    let has_ended = matches!(summary.phase, JobPhase::Succeeded | JobPhase::Failed);
    if is_deleted && let Some(borrower) = loans.user_of(&spec.id.uid) {
        summary.message = format!("deletion waits for the GpuJob {borrower}, which uses the workspace, to end");
    } else if is_deleted && status.holds_something() {
        summary.message = format!("deletion waits for {}", awaited(status, "for --unreachable-grace-seconds at most"));
    } else if has_ended && status.workspace_is_gone() {
        summary.message = format!("the workspace is gone, so only a new spec.runId runs anything; {}", summary.message);
    }
    if has_ended && !is_deleted {
        let results = uploads::results_of_other_uploads(status, spec.upload.as_deref());
        if !results.is_empty() {
            summary.message += &format!("; {} ran with an earlier upload", uploads::list(&results));
        }
    }
    if let Some(remark) = status.workspace.as_ref().and_then(kept_files::remark) {
        summary.message += &format!("; {remark}");
    }
    let needs_mesos = status.live_tasks().next().is_some() || volume::is_releasing(status);
    if needs_mesos && let Some(outage) = context.readiness.outage(context.now.uptime) {
        summary.message += &format!("; no Mesos master can be reached: {outage}");
    }
}

/// Names the task or volume that the job waits for. `how_long` is appended for an unreachable task.
fn awaited(status: &JobStatus, how_long: &str) -> String {
    match status.live_tasks().next() {
        Some(task) if task.state == TaskState::Unreachable => {
            format!("{}, whose agent is unreachable, {how_long}", task_on_host(task))
        }
        Some(task) => format!("{} to end", task_on_host(task)),
        None => {
            let host = status.volume().and_then(|volume| volume.host.as_deref()).unwrap_or("its agent");
            format!("the workspace on {host} to be offered and destroyed")
        }
    }
}

fn set_conditions(status: &mut JobStatus, summary: &Summary, is_ready: bool, now: Moment) {
    let others: &[&str] = match summary.phase {
        JobPhase::Running if is_ready => &[],
        JobPhase::Pending | JobPhase::Running => &["Reconciling"],
        JobPhase::Suspended => &["Reconciling", "Suspended"],
        JobPhase::Succeeded => &["Complete"],
        JobPhase::Failed => &["Stalled", "Failed"],
    };
    let conditions = Conditions {
        before: &status.conditions,
        reason: &summary.reason,
        message: status.message.as_deref().unwrap_or_default(),
        generation: status.observed_generation,
        now,
    };
    status.conditions = conditions.build(is_ready, others);
}

/// Keeps the first log tail, which shows why the job failed, and the latest ones.
fn drop_old_log_tails(status: &mut JobStatus) {
    let after_first: Vec<_> = status.steps.iter_mut().filter(|step| step.log_tail.is_some()).skip(1).collect();
    for step in after_first.into_iter().rev().skip(LOG_TAILS_KEPT - 1) {
        step.log_tail = None;
    }
}
