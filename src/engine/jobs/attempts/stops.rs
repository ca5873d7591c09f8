//! Records why tasks must stop. A kill is sent only once its reason is stored, so that a later leader does not mistake
//! the task's end for a failure. No stop is taken back, since the write that stores the stop may already have landed.

use std::collections::BTreeSet;

use super::idleness::{Idleness, whole_seconds};
use crate::interface::{Preemption, PreemptionCause};
use crate::jobs::spec::JobSpec;
use crate::jobs::summary::idle_gpus::why_reclaimed;
use crate::jobs::summary::step::task_on_host;
use gpujob_core::api::{JobStatus, StepStatus, StopReason, TaskRecord};
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::time::{Alarm, Moment, seconds};
use gpujob_core::plan::Plan;

pub fn is_past_deadline(status: &JobStatus, plan: &Plan, alarm: &mut Alarm) -> bool {
    match (plan.deadline, &status.start_time) {
        (Some(deadline), Some(start)) if !plan.suspend => alarm.due_by_wall(Moment::after(start) + deadline),
        _ => false,
    }
}

/// Records a reason for each task that has to stop. A task keeps the first reason that it is given.
pub fn record(spec: &JobSpec, status: &mut JobStatus, is_past_deadline: bool, alarm: &mut Alarm) {
    let for_all = if spec.deleted.is_some() {
        Some(StopReason::Deleted)
    } else if spec.is_cancelled {
        Some(StopReason::Cancelled)
    } else if is_past_deadline {
        Some(StopReason::DeadlineExceeded)
    } else if spec.plan_to_run(status).is_some_and(|plan| plan.suspend) {
        Some(StopReason::Suspended)
    } else {
        None
    };
    for task in status.live_tasks_mut().filter(|task| task.stop_reason.is_none()) {
        let is_late = is_past_timeout(task, alarm);
        if for_all.is_some() {
            task.stop_reason = for_all.clone();
        } else if is_late {
            task.stop_reason = Some(StopReason::Timeout);
        }
    }
}

/// Returns the message for an Event, unless all of the tasks have ended or are being stopped already.
pub fn preempt(status: &mut JobStatus, preemption: &Preemption, idleness: &Idleness) -> Option<String> {
    let is_victim =
        |task: &&mut TaskRecord| task.stop_reason.is_none() && preemption.launches.contains(&task.id.launch());
    let mut stopped = None;
    for task in status.live_tasks_mut().filter(is_victim) {
        if preemption.cause == PreemptionCause::IdleGpus {
            let Some(idle_for) = idleness.reclaimable_after(task) else { continue };
            task.reclaimed_after_seconds = Some(whole_seconds(idle_for));
            task.stop_reason = Some(StopReason::Reclaimed);
        } else {
            task.stop_reason = Some(StopReason::Preempted);
        }
        stopped = Some(task);
    }
    let task = stopped?;
    let is_gang = preemption.launches.len() > 1;
    let subject = if is_gang { task.step.clone() } else { task_on_host(task) };
    // Name no job of another namespace, since readers of this job's Events may not be allowed to know it.
    let beneficiary = match &preemption.cause {
        PreemptionCause::UrgentJob => "an urgent job".into(),
        PreemptionCause::Guarantee => "the guaranteed GPUs of another namespace".into(),
        PreemptionCause::Priority(job) => format!("{job}, which has a higher priority"),
        PreemptionCause::Reservation => "the step for which its agent is reserved".into(),
        PreemptionCause::IdleGpus => return Some(format!("{subject} has to stop, {}", why_reclaimed(task))),
    };
    Some(format!("{subject} has to make room for {beneficiary}"))
}

pub fn stopping(status: &JobStatus) -> BTreeSet<&TaskId> {
    status.live_tasks().filter(|task| task.stop_reason.is_some()).map(|task| &task.id).collect()
}

fn is_past_timeout(task: &TaskRecord, alarm: &mut Alarm) -> bool {
    match (task.timeout_seconds, &task.start_time) {
        (Some(timeout), Some(start)) => alarm.due_by_wall(Moment::after(start) + seconds(timeout)),
        _ => false,
    }
}

/// Takes the tasks that `is_peer` picks out of the step, and stops the live ones. As detached tasks they can no longer
/// fail the step, and what follows the step still waits for them to end.
pub fn detach(step: &mut StepStatus, detached: &mut Vec<TaskRecord>, is_peer: impl Fn(&TaskRecord) -> bool) {
    for mut peer in step.tasks.extract_if(.., |task| is_peer(task)).filter(TaskRecord::is_live) {
        peer.stop_reason.get_or_insert(StopReason::PeerEnded);
        detached.push(peer);
    }
}

/// Detaches and stops all of the step's tasks but the one that `ended` the attempt. An array's indexes that have
/// succeeded are still saved, so that a retry does not repeat them.
pub fn detach_peers(step: &mut StepStatus, ended: &TaskId, detached: &mut Vec<TaskRecord>) {
    let is_array = step.array_size.is_some();
    detach(step, detached, |task| task.id != *ended && !(is_array && task.awaits_saving()));
}
