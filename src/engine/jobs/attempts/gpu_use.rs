//! Keeps what tasks report of their use of GPUs, and puts it into status without causing a write.

use std::collections::BTreeMap;

use super::outcome::{Outcome, Verdict};
use crate::interface::MeasuredTime;
use crate::jobs::summary::idle_gpus;
use gpujob_core::api::{GpuUse, JobStatus, MAX_MEMORY_MIB, Reason, StepStatus, TaskRecord};
use gpujob_core::model::gpu::GpuTotals;
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::time::Moment;

/// In a status with more tasks than this, an ended task's use is kept only in its step's sum. A job of a hundred wide
/// gangs would otherwise make its status too large to read.
const MAX_TASKS_WITH_OWN_USE: usize = 2048;

#[derive(Default)]
pub struct GpuMeters {
    /// The use of each live task so far, all of which has been counted or belongs to an earlier leader's term.
    by_task: BTreeMap<TaskId, GpuUse>,
}

impl GpuMeters {
    /// No other leader can have counted any use of a task that this leader launches.
    pub fn launched(&mut self, task_id: TaskId) {
        self.by_task.insert(task_id, GpuUse::default());
    }

    /// Takes in the totals of a live task, and returns the time that is new. The first totals of a task that another
    /// leader has launched give none, since that leader may have counted any part of them.
    pub fn take_in(&mut self, task: &TaskRecord, totals: &GpuTotals, now: Moment) -> Option<MeasuredTime> {
        if task.gpus == 0 || task.is_preparation() {
            return None;
        }
        let mut latest = bounded(totals, task, now);
        let mut new_time = None;
        if let Some(before) = self.by_task.get(&task.id) {
            // Totals may only move one way. A step could otherwise have the same time counted again, or change its
            // message with every sample.
            latest.measured_seconds = latest.measured_seconds.max(before.measured_seconds);
            latest.idle_seconds = latest.idle_seconds.max(before.idle_seconds);
            if idle_gpus::is_measured_for_long(task, before) {
                latest.never_used = latest.never_used.min(before.never_used);
            }
            new_time = Some(MeasuredTime {
                agent_id: task.agent_id.clone(),
                measured_seconds: latest.measured_seconds - before.measured_seconds,
                idle_seconds: latest.idle_seconds - before.idle_seconds,
            });
        }
        self.by_task.insert(task.id.clone(), latest);
        new_time
    }

    /// How many of the task's GPUs deserve a warning, by the latest that is known.
    pub fn unused_gpus(&self, task: &TaskRecord) -> u32 {
        idle_gpus::unused_gpus(task, self.measured(&task.id).or(task.gpu.as_deref()))
    }

    fn measured(&self, task_id: &TaskId) -> Option<&GpuUse> {
        self.by_task.get(task_id).filter(|used| used.measured_seconds > 0)
    }

    /// Call this only if status is about to be written anyway.
    pub fn refresh(&self, status: &mut JobStatus) {
        if !self.by_task.is_empty() {
            status.live_tasks_mut().for_each(|task| self.refresh_task(task));
        }
    }

    fn refresh_task(&self, task: &mut TaskRecord) {
        if let Some(used) = self.measured(&task.id) {
            task.gpu = Some(Box::new(used.clone()));
        }
    }

    /// Refreshes the records of each step whose message has something new to say about unused GPUs.
    pub fn note_unused(&self, status: &mut JobStatus) {
        if self.by_task.is_empty() {
            return;
        }
        for step in &mut status.steps {
            let first_live_with_unused = step.tasks.iter().find(|task| task.is_live() && self.unused_gpus(task) > 0);
            let latest = first_live_with_unused.map(|task| (&task.id, self.unused_gpus(task)));
            let shown = idle_gpus::first_with_unused_gpus(step).map(|(task, unused)| (&task.id, unused));
            if latest != shown {
                step.was_warned_of_unused_gpus |= latest.is_some();
                step.tasks.iter_mut().for_each(|task| self.refresh_task(task));
            }
        }
    }

    /// Records the task's use, and adds it to its step's. The task must still be live in `status`, so it is added once.
    pub fn task_ends(&mut self, status: &mut JobStatus, task_id: &TaskId, outcome: &Outcome, at: Moment) {
        let latest = self.measured(task_id).cloned();
        self.by_task.remove(task_id);
        // Replace an emptied map: it keeps its last node, which adds up to megabytes over thousands of jobs.
        if self.by_task.is_empty() {
            self.by_task = BTreeMap::new();
        }
        let keeps_own_use = has_room_for_use(status);
        let Some(task) = status.live_tasks_mut().find(|task| task.id == *task_id) else { return };
        let held_seconds = held_seconds(task, at);
        let used = latest.or(task.gpu.take().map(|stored| *stored)).map(|used| within(used, held_seconds));
        let used = used.filter(|used| used.measured_seconds > 0);
        task.gpu = if keeps_own_use { used.clone().map(Box::new) } else { None };

        let has_run = task.start_time.is_some() || outcome.verdict == Verdict::Succeeded || used.is_some();
        if task.gpus == 0 || task.is_preparation() || !has_run {
            return;
        }
        let gpus = u64::from(task.gpus);
        // A step without attempts has replaced the task's own step, in an edit.
        let is_own = |step: &&mut StepStatus| Some(step.name.as_str()) == task_id.step() && step.attempts > 0;
        let Some(step) = status.steps.iter_mut().find(is_own) else { return };
        let sum = step.gpu.get_or_insert_default();
        sum.tasks = sum.tasks.saturating_add(1);
        sum.gpus = sum.gpus.saturating_add(gpus);
        sum.held_seconds = sum.held_seconds.saturating_add(held_seconds);
        if let Some(used) = used {
            sum.add_use(&used);
        }
    }
}

/// Corrects the use of a task that the master's echo of its success has ended before its report came.
pub fn reported_late(status: &mut JobStatus, task_id: &TaskId, totals: &GpuTotals) {
    if !has_room_for_use(status) {
        return;
    }
    for step in &mut status.steps {
        let has_succeeded = |task: &&mut TaskRecord| task.id == *task_id && task.reason == Some(Reason::Completed);
        let Some(task) = step.tasks.iter_mut().find(has_succeeded) else { continue };
        let (Some(sum), Some(ended)) = (&mut step.gpu, &task.end_time) else { return };
        let reported = bounded(totals, task, ended.into());
        let before = task.gpu.as_deref().cloned().unwrap_or_default();
        if reported.measured_seconds > before.measured_seconds {
            sum.replace_use(&before, &reported);
            task.gpu = Some(Box::new(reported));
        }
    }
}

fn has_room_for_use(status: &JobStatus) -> bool {
    status.steps.iter().map(|step| step.tasks.len()).sum::<usize>() <= MAX_TASKS_WITH_OWN_USE
}

/// The task's GPUs multiplied by the seconds for which its program has run.
fn held_seconds(task: &TaskRecord, until: Moment) -> u64 {
    let began = task.start_time.as_ref().or(task.launch_time.as_ref()).map_or(until, Moment::from);
    u64::from(task.gpus).saturating_mul(until.since(began).as_secs())
}

/// What can be true of the totals, which a step can forge.
fn bounded(totals: &GpuTotals, task: &TaskRecord, until: Moment) -> GpuUse {
    let total_memory_mib = totals.total_memory_mib.map(|total| total.min(MAX_MEMORY_MIB));
    let claimed = GpuUse {
        measured_seconds: totals.measured_millis / 1000,
        idle_seconds: totals.idle_millis.min(totals.measured_millis) / 1000,
        mean_utilization_percent: totals.mean_utilization_percent.min(100),
        peak_memory_mib: totals.peak_memory_mib.map(|peak| peak.min(total_memory_mib.unwrap_or(MAX_MEMORY_MIB))),
        total_memory_mib,
        never_used: totals.never_used.min(task.gpus),
    };
    within(claimed, held_seconds(task, until))
}

/// Shortens the measured time to `held_seconds`. The idle part shrinks in proportion, so a busy task stays busy.
fn within(used: GpuUse, held_seconds: u64) -> GpuUse {
    if used.measured_seconds <= held_seconds {
        return used;
    }
    let idle = u128::from(used.idle_seconds) * u128::from(held_seconds) / u128::from(used.measured_seconds);
    GpuUse { measured_seconds: held_seconds, idle_seconds: idle.try_into().unwrap_or(held_seconds), ..used }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{NOW, live_task};
    use gpujob_core::api::StepGpuUse;
    use gpujob_core::model::time::{hours, seconds};

    fn task_of_two_gpus() -> TaskRecord {
        TaskRecord { gpus: 2, start_time: Some(NOW.stamp()), ..live_task("a") }
    }

    fn totals(measured_seconds: u64, idle_seconds: u64) -> GpuTotals {
        GpuTotals { measured_millis: measured_seconds * 1000, idle_millis: idle_seconds * 1000, ..GpuTotals::default() }
    }

    #[test]
    fn forged_totals_are_cut_to_what_can_be_true() {
        let forged = GpuTotals {
            measured_millis: u64::MAX,
            idle_millis: u64::MAX,
            mean_utilization_percent: u32::MAX,
            peak_memory_mib: Some(u64::MAX),
            total_memory_mib: Some(80),
            never_used: u32::MAX,
        };
        let expected = GpuUse {
            measured_seconds: 20,
            idle_seconds: 20,
            mean_utilization_percent: 100,
            peak_memory_mib: Some(80),
            total_memory_mib: Some(80),
            never_used: 2,
        };
        assert_eq!(bounded(&forged, &task_of_two_gpus(), NOW + seconds(10)), expected);
        assert_eq!(bounded(&totals(40, 20), &task_of_two_gpus(), NOW + seconds(10)).idle_seconds, 10);
    }

    #[test]
    fn no_time_is_new_twice_and_none_from_before_this_leader() {
        for (is_own_launch, expected) in [(true, [4, 0, 2]), (false, [0, 0, 2])] {
            let task = task_of_two_gpus();
            let mut meters = GpuMeters::default();
            if is_own_launch {
                meters.launched(task.id.clone());
            }
            let new_idle = [totals(10, 4), totals(2, 0), totals(20, 6)]
                .map(|totals| meters.take_in(&task, &totals, NOW + hours(1)).map_or(0, |time| time.idle_seconds));
            assert_eq!(new_idle, expected);
        }
    }

    #[test]
    fn many_short_tasks_move_the_mean_of_their_step() {
        let used = |measured_seconds, mean_utilization_percent| GpuUse {
            measured_seconds,
            mean_utilization_percent,
            ..GpuUse::default()
        };
        let mut sum = StepGpuUse::default();
        sum.add_use(&used(10_000, 90));
        for _ in 0..1000 {
            sum.add_use(&used(10, 10));
        }
        assert_eq!(sum.measured, Some(used(20_000, 50)));
    }
}
