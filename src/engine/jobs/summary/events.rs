//! The Kubernetes Events that a stored change of status deserves.

use super::idle_gpus;
use gpujob_core::api::{JobPhase, JobStatus, Reason, StepPhase, StepStatus};
use gpujob_core::engine_io::Notice;

/// These reasons are too brief or too frequent to get an Event.
const UNREMARKABLE: [Reason; 6] = [
    Reason::SavingResults,
    Reason::Queued,
    Reason::Running,
    Reason::ReadingOutputs,
    Reason::WaitingForStep,
    Reason::ConditionNotMet,
];
/// An Event for any other reason is a warning.
const HARMLESS: [Reason; 11] = [
    Reason::BuildingEnvironment,
    Reason::OtherPlatform,
    Reason::WaitingForJob,
    Reason::Starting,
    Reason::Completed,
    Reason::Cached,
    Reason::ClusterBusy,
    Reason::Stopping,
    Reason::Suspended,
    Reason::Preempted,
    Reason::Continued,
];

pub fn between(before: &JobStatus, after: &JobStatus) -> Vec<Notice> {
    let mut notices = Vec::new();
    for (position, step) in after.steps.iter().enumerate() {
        // Find the step by name if an edit has moved it.
        let is_it = |old: &&StepStatus| old.name == step.name;
        let old = before.steps.get(position).filter(is_it).or_else(|| before.steps.iter().find(is_it));
        notices.extend(idle_gpus::notices(old, step));
        let is_unchanged = old.is_some_and(|old| {
            // A new attempt gets an Event, except in an array, which counts an attempt for every index.
            old.reason == step.reason && (old.attempts == step.attempts || step.array_size.is_some())
        });
        let is_told_by_job = step.phase == StepPhase::Succeeded && after.phase == Some(JobPhase::Succeeded);
        if is_unchanged || is_told_by_job || step.phase == StepPhase::Skipped || step.has_reason(&UNREMARKABLE) {
            continue;
        }
        if let (Some(reason), Some(message)) = (&step.reason, &step.message) {
            let warning = !HARMLESS.contains(reason);
            notices.push(Notice { warning, reason: reason.to_string(), message: message.clone() });
        }
    }
    if let Some(phase @ (JobPhase::Suspended | JobPhase::Succeeded | JobPhase::Failed)) = after.phase
        && before.phase != after.phase
    {
        let message = after.message.clone().unwrap_or_default();
        notices.push(Notice { warning: phase == JobPhase::Failed, reason: format!("{phase:?}"), message });
    }
    notices
}
