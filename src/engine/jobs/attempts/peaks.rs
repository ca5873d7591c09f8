//! The most memory that each live task has been seen to use.
//!
//! The exact figure goes into status when the task ends. Before that, status follows it only in large steps, so that a
//! task whose memory creeps up does not cause a write at every sample.

use std::collections::BTreeMap;

use gpujob_core::api::JobStatus;
use gpujob_core::model::ids::TaskId;

const GROWTH_WORTH_A_WRITE_PERCENT: u64 = 10;

#[derive(Default)]
pub struct Peaks {
    mebibytes: BTreeMap<TaskId, u64>,
}

impl Peaks {
    /// Returns whether the status has changed.
    pub fn sampled(&mut self, status: &mut JobStatus, samples: &BTreeMap<TaskId, u64>) -> bool {
        let mut has_changed = false;
        for task in status.live_tasks_mut() {
            let Some(&sample) = samples.get(&task.id) else { continue };
            let peak = self.mebibytes.entry(task.id.clone()).or_default();
            *peak = sample.max(*peak);
            let is_far_above =
                |recorded: u64| peak.saturating_sub(recorded) > recorded / 100 * GROWTH_WORTH_A_WRITE_PERCENT;
            if task.peak_memory_mib.is_none_or(is_far_above) {
                task.peak_memory_mib = Some(*peak);
                has_changed = true;
            }
        }
        has_changed
    }

    /// It has to be called while the task is still live in `status`.
    pub fn task_ends(&mut self, status: &mut JobStatus, task_id: &TaskId) {
        let Some(peak) = self.mebibytes.remove(task_id) else { return };
        if let Some(task) = status.live_tasks_mut().find(|task| task.id == *task_id) {
            task.peak_memory_mib = task.peak_memory_mib.max(Some(peak));
        }
        // An emptied map keeps its last node, which over thousands of finished jobs is megabytes.
        if self.mebibytes.is_empty() {
            self.mebibytes = BTreeMap::new();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{live_task, one_step, status_of};

    #[test]
    fn status_follows_the_peak_in_large_steps_and_has_it_exactly_at_the_end() {
        let mut status = status_of(&one_step(""));
        let task = live_task("a");
        status.steps[0].tasks.push(task.clone());
        let mut peaks = Peaks::default();
        let writes = [1000, 1050, 400, 1200, 1250, 900]
            .map(|sample| peaks.sampled(&mut status, &[(task.id.clone(), sample)].into()));
        assert_eq!(writes, [true, false, false, true, false, false]);
        assert_eq!(status.steps[0].tasks[0].peak_memory_mib, Some(1200));
        peaks.task_ends(&mut status, &task.id);
        assert_eq!(status.steps[0].tasks[0].peak_memory_mib, Some(1250));
    }
}
