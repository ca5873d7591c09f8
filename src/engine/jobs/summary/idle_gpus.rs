//! What a step's message and Events say about idle GPUs.
//!
//! The words depend only on status, so a new leader keeps them. They name no time that grows, since each change of a
//! message costs a write.

use std::collections::BTreeSet;

use k8s_openapi::jiff::SignedDuration;

use super::step::{task_on_host, task_title};
use gpujob_core::api::{GpuUse, StepStatus, TaskRecord};
use gpujob_core::engine_io::Notice;
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::text;

/// GPUs that were never used get a warning after they have been measured for this long.
const PATIENCE_SECONDS: u64 = 3600;

pub fn is_measured_for_long(task: &TaskRecord, used: &GpuUse) -> bool {
    used.measured_seconds >= PATIENCE_SECONDS * u64::from(task.gpus)
}

/// How many of the task's GPUs deserve a warning, if `used` is its use.
pub fn unused_gpus(task: &TaskRecord, used: Option<&GpuUse>) -> u32 {
    match used {
        Some(used) if is_measured_for_long(task, used) => used.never_used,
        _ => 0,
    }
}

/// The live task that the step's message names for its unused GPUs, and how many those are.
pub fn first_with_unused_gpus(step: &StepStatus) -> Option<(&TaskRecord, u32)> {
    let live = step.tasks.iter().filter(|task| task.is_live());
    live.map(|task| (task, unused_gpus(task, task.gpu.as_deref()))).find(|(_, unused)| *unused > 0)
}

/// The clauses to append to the message of a step that has live tasks.
pub fn remarks(step: &StepStatus) -> String {
    let warned: Vec<&TaskRecord> = warned_tasks(step).collect();
    let remarks = [reclaim_warning(step, &warned), unused_warning(step)];
    remarks.into_iter().flatten().map(|remark| format!("; {remark}")).collect()
}

/// The Events for the warnings that `after` has, and `before` had not.
pub fn notices(before: Option<&StepStatus>, after: &StepStatus) -> Vec<Notice> {
    let mut notices = Vec::new();
    let mut warn = |reason: &str, message: String| {
        notices.push(Notice { warning: true, reason: reason.into(), message: text::line(&message) });
    };
    if after.was_warned_of_unused_gpus
        && !before.is_some_and(|before| before.was_warned_of_unused_gpus)
        && let Some(message) = unused_warning(after)
    {
        warn("IdleGpus", message);
    }
    let had_warning = before.iter().flat_map(|step| &step.tasks).filter(|task| task.idle_limit_seconds.is_some());
    let had_warning: BTreeSet<&TaskId> = had_warning.map(|task| &task.id).collect();
    let newly_warned: Vec<&TaskRecord> = warned_tasks(after).filter(|task| !had_warning.contains(&task.id)).collect();
    if let Some(message) = reclaim_warning(after, &newly_warned) {
        warn("ReclaimWarning", message);
    }
    notices
}

/// Follows words such as "is being stopped,".
pub fn why_reclaimed(task: &TaskRecord) -> String {
    let idle_for = spelled(task.reclaimed_after_seconds.unwrap_or(0));
    format!("since its GPUs were idle for {idle_for} and another step was waiting for them")
}

fn warned_tasks(step: &StepStatus) -> impl Iterator<Item = &TaskRecord> {
    step.tasks.iter().filter(|task| task.idle_limit_seconds.is_some() && task.stop_reason.is_none())
}

fn reclaim_warning(step: &StepStatus, warned: &[&TaskRecord]) -> Option<String> {
    let first = warned.first()?;
    let limit = spelled(first.idle_limit_seconds?);
    let subject = match (step.array_size, warned.len()) {
        (None, _) => step.name.clone(),
        (Some(_), 1) => task_title(first),
        (Some(_), count) => format!("each of {} and {} more", task_title(first), count - 1),
    };
    Some(format!(
        "{subject} has left its GPUs idle, and after {limit} of that it will be stopped if another step needs them"
    ))
}

fn unused_warning(step: &StepStatus) -> Option<String> {
    let (task, unused) = first_with_unused_gpus(step)?;
    let which = match task.gpus {
        1 => "its GPU".into(),
        gpus if gpus == unused => format!("any of its {gpus} GPUs"),
        gpus => format!("{unused} of its {gpus} GPUs"),
    };
    Some(format!(
        "{} has run for over an hour and never used {which}: check the program, or lower resources.gpu",
        task_on_host(task)
    ))
}

/// Such as `1h 30m`.
fn spelled(seconds: u32) -> String {
    format!("{:#}", SignedDuration::from_secs(seconds.into()))
}
