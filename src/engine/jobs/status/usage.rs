//! What a job's live tasks hold, for the scheduler.

use std::time::Duration;

use crate::api::{JobStatus, TaskRecord};
use crate::engine::interface::{Device, LiveTask, Usage};
use crate::model::amounts::Amounts;
use crate::model::time::{Moment, seconds};
use crate::plan::Plan;

/// An invalid spec has no `plan`.
pub fn of(status: &JobStatus, plan: Option<&Plan>) -> Usage {
    let mut usage = Usage::default();
    for task in status.live_tasks() {
        usage.tasks.push(live_task(task, plan));
        usage.amounts = usage.amounts.plus(Amounts::held_by(task));
        for &index in &task.devices {
            usage.devices.push(Device { agent_id: task.agent_id.clone(), index });
        }
    }
    usage
}

fn live_task(task: &TaskRecord, plan: Option<&Plan>) -> LiveTask {
    let step = plan.and_then(|plan| plan.step(&task.step));
    LiveTask {
        agent_id: task.agent_id.clone(),
        amounts: Amounts::held_by(task),
        began: task.start_time.as_ref().or(task.launch_time.as_ref()).map(Moment::after).unwrap_or_default(),
        timeout: task.timeout_seconds.map(seconds),
        grace: step.map_or(Duration::ZERO, |step| step.grace),
        is_stopping: task.stop_reason.is_some(),
    }
}
