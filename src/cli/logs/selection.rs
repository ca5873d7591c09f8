//! Finds the tasks of a step that the user has asked for: in status if it still names them, or else by a search.

use anyhow::{Context, ensure};

use super::reader::JobOutput;
use gpujob_client::access::protocol::{FoundTask, LogQuery};
use gpujob_core::api::{JobStatus, StepStatus, TaskRecord};
use gpujob_core::model::ids::launch_number;

#[derive(Clone, Copy)]
pub struct Selection {
    pub index: u32,
    /// `None` selects the latest attempt.
    pub attempt: Option<u32>,
    /// Every attempt with a higher launch number is selected, and not only the latest.
    pub all_after_launch: Option<u64>,
}

impl Selection {
    /// Returns the tasks in the order of their launches.
    pub fn find_in_status(self, status: &JobStatus, step: &StepStatus) -> Vec<FoundTask> {
        let mut tasks = status.tasks_of(&step.name);
        tasks.retain(|task| self.matches(task, step));
        let latest_id = match tasks.last() {
            Some(last) if self.attempt.is_some() || !self.is_superseded(last, step) => Some(&last.id),
            _ => None,
        };
        let is_selected = |task: &TaskRecord| Some(&task.id) == latest_id || self.is_later_launch(task);
        tasks.iter().copied().filter(|task| is_selected(task)).map(FoundTask::from).collect()
    }

    fn matches(self, task: &TaskRecord, step: &StepStatus) -> bool {
        // If an edit has sent the step back to waiting, all its attempts on record are from before the edit.
        let is_of_current_spec = step.attempts > 0 || task.prepares_workspace();
        is_of_current_spec
            && task.index.is_none_or(|index| index == self.index)
            && self.attempt.is_none_or(|attempt| attempt == task.attempt)
    }

    /// Says whether the last task on record was followed by one that status does not keep.
    fn is_superseded(self, task: &TaskRecord, step: &StepStatus) -> bool {
        if step.array_size.is_none()
            && let Some(last_attempt) = step.tasks.first()
        {
            // Status does not keep every rank of a multi-node step's last attempt.
            return last_attempt.attempt != task.attempt || last_attempt.launch_time != task.launch_time;
        }
        // Status does not keep the attempt with which an index succeeded.
        self.index_has_succeeded(step)
    }

    fn is_later_launch(self, task: &TaskRecord) -> bool {
        self.attempt.is_none() && self.all_after_launch.is_some_and(|number| launch_number(&task.id) > number)
    }

    fn index_has_succeeded(self, step: &StepStatus) -> bool {
        step.completed_indexes.end_of(self.index).is_some()
    }

    /// Says whether a selected task has run that status no longer names. `recorded` comes from `find_in_status`.
    pub fn is_missing_from_status(self, step: &StepStatus, recorded: &[FoundTask]) -> bool {
        if step.array_size.is_some() {
            if self.attempt.is_none() && self.index_has_succeeded(step) {
                return true;
            }
            return recorded.is_empty() && step.has_ended_index(self.index);
        }
        if let Some(attempt) = self.attempt {
            return recorded.is_empty() && attempt <= step.attempts;
        }
        // Of a multi-node attempt, status keeps only the rank that ended it.
        let is_recorded = |attempt: u32| recorded.iter().any(|task| task.label.attempt == attempt);
        step.tasks.iter().any(|task| task.index.is_some() && !is_recorded(task.attempt))
    }

    /// The errors are worded to follow "status does not name that task, and".
    pub async fn search(self, job: &JobOutput<'_>, status: &JobStatus, step: &StepStatus) -> anyhow::Result<FoundTask> {
        let has_indexes = step.array_size.is_some() || step.tasks.iter().any(|task| task.index.is_some());
        let index = has_indexes.then_some(self.index);
        let query = LogQuery { step: Some(step.name.clone()), index: Some(self.index), ..job.query() };
        let list = job.gateway.tasks(&job.name, &query).await?;
        let is_match = |task: &FoundTask| {
            // Status has an earlier attempt that failed, and that must not pass for the one which is missing.
            let has_failed = status.past_attempts.iter().any(|past| launch_number(&past.id) == task.label.launch);
            let is_superseded =
                has_failed && self.attempt.is_none() && step.failed_indexes.end_of(self.index).is_none();
            task.label.index == index
                && self.attempt.is_none_or(|attempt| task.label.attempt == attempt)
                && !is_superseded
        };
        let last = list.tasks.into_iter().rfind(is_match);
        ensure!(last.is_some() || list.problems.is_empty(), "{}", list.problems.join("; "));
        last.context(
            "the master does not either; it remembers --max_completed_tasks_per_framework tasks, until it restarts",
        )
    }
}
