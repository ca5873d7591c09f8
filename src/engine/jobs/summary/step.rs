//! Sets a step's phase together with the reason and the message that explain it.

use gpujob_core::api::{Reason, StepPhase, StepStatus, TaskRecord};
use gpujob_core::model::text;
use gpujob_core::model::time::Moment;

pub fn set_phase(step: &mut StepStatus, phase: StepPhase, reason: Reason, message: &str) {
    step.phase = phase;
    step.reason = Some(reason);
    step.message = Some(text::line(message));
    step.reserved_agents.clear();
}

pub fn set_pending(step: &mut StepStatus, reason: Reason, message: &str) {
    set_phase(step, StepPhase::Pending, reason, message);
}

pub fn set_queued(step: &mut StepStatus) {
    set_pending(step, Reason::Queued, &format!("{} waits for an offer", step.name));
}

/// Takes the step out of the queue, so that this wait does not count towards its `queueTimeoutSeconds`. `detail`
/// follows the step's name.
pub fn set_waiting(step: &mut StepStatus, reason: Reason, detail: &str) {
    set_pending(step, reason, &format!("{} {detail}", step.name));
    step.queued_time = None;
}

/// `last` is the step's only task, or the last of its ranks to end.
pub fn set_succeeded(step: &mut StepStatus, last: &TaskRecord, message: &str) {
    set_phase(step, StepPhase::Succeeded, Reason::Completed, message);
    step.exit_code = Some(0);
    step.start_time = step.start_time.take().or(last.launch_time.clone());
    step.completion_time = last.end_time.clone();
}

pub fn set_skipped(step: &mut StepStatus, reason: Reason, why: &str) {
    set_phase(step, StepPhase::Skipped, reason, &format!("{} did not run: {why}", step.name));
}

pub fn set_failed(step: &mut StepStatus, reason: Reason, message: &str, now: Moment) {
    set_phase(step, StepPhase::Failed, reason, message);
    step.completion_time = Some(now.stamp());
    // Indexes that were waiting for a retry will not get it.
    step.tasks.retain(|task| task.retry_time.is_none());
}

pub fn task_title(task: &TaskRecord) -> String {
    match (task.index, &task.member) {
        (Some(index), Some(member)) => format!("{}/{index} ({} {})", task.step, member.group, member.rank),
        (Some(index), None) => format!("{}/{index}", task.step),
        (None, _) if task.prepares_workspace() => format!("the task that prepares the workspace for {}", task.step),
        (None, _) if task.builds_environment => {
            format!("the task that builds the Python environment for {}", task.step)
        }
        (None, _) => task.step.clone(),
    }
}

pub fn task_on_host(task: &TaskRecord) -> String {
    format!("{} on {}", task_title(task), task.host)
}

/// Why a step fails. Each function that returns one says which words precede `detail`.
#[derive(Debug)]
pub struct Failure {
    pub reason: Reason,
    pub detail: String,
}
