//! What a job's live tasks hold and use, and what its ended ones have held.

use std::collections::BTreeMap;
use std::time::Duration;

use super::idleness::Idleness;
use crate::interface::{Device, GpuTime, IdleTask, LiveTask, Usage};
use gpujob_core::api::{JobStatus, MAX_MEMORY_MIB, StopReason, TaskRecord, TaskState};
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::time::{Alarm, Moment, Uptime, seconds};
use gpujob_core::plan::Plan;

const GROWTH_WORTH_A_WRITE_PERCENT: u64 = 10;

/// `plan` is `None` for an invalid spec.
pub fn of(status: &JobStatus, plan: Option<&Plan>, idleness: &Idleness) -> Usage {
    let mut usage = Usage::default();
    for task in status.live_tasks() {
        usage.tasks.push(holding_of(task, plan, idleness));
        usage.amounts = usage.amounts.plus(Amounts::held_by(task));
        for &index in &task.devices {
            usage.devices.push(Device { agent_id: task.agent_id.clone(), index });
        }
    }
    usage
}

fn holding_of(task: &TaskRecord, plan: Option<&Plan>, idleness: &Idleness) -> LiveTask {
    let position = plan.and_then(|plan| plan.position(&task.step));
    let step = plan.zip(position).map(|(plan, position)| &plan.steps[position]);
    // A task that was let onto a reserved agent for being preemptible stays preemptible, whatever becomes of its spec.
    let is_allowed = plan.is_some_and(|plan| plan.preemptible) || task.borrows_room;
    // An unreachable task cannot be stopped, and one that prepares the workspace has no way to save its work.
    let is_preemptible = is_allowed && task.state != TaskState::Unreachable && !task.is_preparation();
    let idle_task = |idle_for| Box::new(IdleTask { step: task.step.clone(), idle_for: rounded_down(idle_for) });
    LiveTask {
        launch: task.id.launch(),
        step: position,
        is_rank: step.is_some_and(|step| step.gang().is_some()),
        is_preemptible,
        borrows_room: is_preemptible && task.borrows_room,
        agent_id: task.agent_id.clone(),
        amounts: Amounts::held_by(task),
        launched: task.launch_time.as_ref().map(Moment::from).unwrap_or_default(),
        began: task.start_time.as_ref().or(task.launch_time.as_ref()).map(Moment::after).unwrap_or_default(),
        timeout: task.timeout_seconds.map(seconds),
        grace: step.map_or(Duration::ZERO, |step| step.grace),
        is_preempted: matches!(task.stop_reason, Some(StopReason::Preempted | StopReason::Reclaimed)),
        is_stopping: task.stop_reason.is_some(),
        idle: idleness.reclaimable_after(task).map(idle_task),
    }
}

/// Rounds down to a power of two of seconds. Every change of a `LiveTask` makes the scheduler search again.
fn rounded_down(time: Duration) -> Duration {
    time.as_secs().checked_ilog2().map_or(Duration::ZERO, |exponent| Duration::from_secs(1 << exponent))
}

/// Gives `None` for a task that is live or had no GPUs.
pub fn gpu_time(namespace: &str, task: &TaskRecord) -> Option<GpuTime> {
    if task.gpus == 0 {
        return None;
    }
    Some(GpuTime {
        from: task.launch_time.as_ref()?.into(),
        until: task.end_time.as_ref()?.into(),
        namespace: namespace.into(),
        agent_id: task.agent_id.clone(),
        gpus: task.gpus.into(),
    })
}

/// The GPU time of every ended task that is on record, each once.
pub fn recorded_gpu_time(namespace: &str, status: &JobStatus) -> Vec<GpuTime> {
    let by_id: BTreeMap<&TaskId, &TaskRecord> = status.recorded_tasks().map(|task| (&task.id, task)).collect();
    by_id.into_values().filter_map(|task| gpu_time(namespace, task)).collect()
}

/// The most memory that each live task has been seen to use. Until a task ends, status follows its peak only in large
/// steps and only once in a period, so that neither creeping memory nor a wide array causes a write at every sample.
#[derive(Default)]
pub struct Peaks {
    mebibytes: BTreeMap<TaskId, u64>,
    /// Some peak is far above the one in status.
    is_status_behind: bool,
    next_update: Uptime,
}

fn is_worth_a_write(peak: u64, task: &TaskRecord) -> bool {
    task.peak_memory_mib
        .is_none_or(|recorded| peak.saturating_sub(recorded) > recorded / 100 * GROWTH_WORTH_A_WRITE_PERCENT)
}

pub fn raise_peak(task: &mut TaskRecord, mebibytes: Option<u64>) {
    task.peak_memory_mib = task.peak_memory_mib.max(mebibytes.map(|peak| peak.min(MAX_MEMORY_MIB)));
}

impl Peaks {
    /// Returns whether status has fallen behind with this sample.
    pub fn sampled(&mut self, task: &TaskRecord, mebibytes: u64) -> bool {
        let peak = self.mebibytes.entry(task.id.clone()).or_default();
        *peak = mebibytes.min(MAX_MEMORY_MIB).max(*peak);
        is_worth_a_write(*peak, task) && !std::mem::replace(&mut self.is_status_behind, true)
    }

    pub fn update_status(&mut self, status: &mut JobStatus, period: Option<Duration>, alarm: &mut Alarm) {
        let Some(period) = period else { return };
        if !self.is_status_behind || !alarm.due(self.next_update) {
            return;
        }
        self.is_status_behind = false;
        self.next_update = alarm.now.uptime + period;
        for task in status.live_tasks_mut() {
            let peak = self.mebibytes.get(&task.id).copied();
            if peak.is_some_and(|peak| is_worth_a_write(peak, task)) {
                raise_peak(task, peak);
            }
        }
    }

    /// Records the exact peak. The task must still be live in `status`.
    pub fn task_ends(&mut self, status: &mut JobStatus, task_id: &TaskId) {
        let Some(peak) = self.mebibytes.remove(task_id) else { return };
        if let Some(task) = status.live_tasks_mut().find(|task| task.id == *task_id) {
            raise_peak(task, Some(peak));
        }
        // Replace an emptied map: it keeps its last node, which adds up to megabytes over thousands of jobs.
        if self.mebibytes.is_empty() {
            self.mebibytes = BTreeMap::new();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{NOW, live_task, one_step, status_of};
    use gpujob_core::model::time::Now;

    #[test]
    fn status_follows_the_peak_in_large_steps_once_in_a_period_and_has_it_exactly_at_the_end() {
        let mut status = status_of(&one_step(""));
        status.steps[0].tasks.push(live_task("a"));
        let mut peaks = Peaks::default();
        for (second, sample, recorded) in [
            (0, 1000, 1000),
            (10, 1050, 1000),
            (20, 400, 1000),
            (30, 1200, 1200),
            (31, 2000, 1200),
            (40, 0, 2000),
            (50, 2050, 2000),
        ] {
            peaks.sampled(&status.steps[0].tasks[0], sample);
            let mut alarm = Alarm::new(Now { uptime: Uptime(second * 1000), wall: NOW });
            peaks.update_status(&mut status, Some(seconds(10)), &mut alarm);
            assert_eq!(status.steps[0].tasks[0].peak_memory_mib, Some(recorded), "second {second}");
        }
        peaks.task_ends(&mut status, &live_task("a").id);
        assert_eq!(status.steps[0].tasks[0].peak_memory_mib, Some(2050));
        raise_peak(&mut status.steps[0].tasks[0], Some(u64::MAX));
        assert_eq!(status.steps[0].tasks[0].peak_memory_mib, Some(MAX_MEMORY_MIB));
    }
}
