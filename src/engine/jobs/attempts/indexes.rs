//! Records the end of one index of an array. Each index has retries of its own.

use super::outcome::{Ending, Verdict};
use super::retry::{self, Spent};
use crate::jobs::summary::step::{set_failed, set_queued};
use gpujob_core::api::{IndexesOfUpload, StepPhase, StepStatus, StopReason, TaskRecord};
use gpujob_core::plan::StepPlan;

/// Only this many recent uploads list their own indexes. Older uploads share one entry, to keep status small.
const UPLOADS_NAMED: usize = 4;

pub fn end_index(step: &mut StepStatus, mut task: TaskRecord, message: &str, plan: Option<&StepPlan>, ending: &Ending) {
    let outcome = &ending.outcome;
    let Some(index) = task.index else { return };
    step.tasks.retain(|other| other.id != task.id);
    match outcome.verdict {
        Verdict::Succeeded => {
            step.start_time = step.start_time.take().or(task.launch_time.clone());
            record_success(step, index, &task);
        }
        // The whole step fails, since every other index would fail in the same way.
        Verdict::PermanentFailure => {
            step.failed_indexes.insert(index);
            return set_failed(step, outcome.reason.clone(), message, ending.at);
        }
        Verdict::NeverLaunched
        | Verdict::Interrupted
        | Verdict::Continued
        | Verdict::InfrastructureFailure
        | Verdict::OwnFailure => {
            let spent = Spent {
                retries: &mut task.retries_used,
                infrastructure_failures: &mut task.infrastructure_failures,
                continuations: &mut task.continuations,
            };
            task.retry_time = retry::decide(spent, plan, ending).next_attempt;
            if outcome.verdict == Verdict::NeverLaunched {
                task.attempt = task.attempt.saturating_sub(1);
                step.attempts = step.attempts.saturating_sub(1);
            }
            if task.retry_time.is_some() {
                step.tasks.push(task);
            } else {
                step.failed_indexes.insert(index);
                step.exit_code = outcome.exit_code;
            }
        }
    }
    if step.live_task().is_none() {
        set_queued(step);
        step.queued_time = None;
    }
}

/// Counts an index that succeeded while it was being stopped for its step's failure, so that a retry does not repeat
/// it.
pub fn keep_late_success(step: &mut StepStatus, task: &TaskRecord) {
    let was_detached_by_edit = matches!(task.stop_reason, None | Some(StopReason::Edited));
    // In any other phase the step has been reset because an ancestor runs again, so the success is outdated.
    let is_failed_or_retried = matches!(step.phase, StepPhase::Failed | StepPhase::Pending);
    if !was_detached_by_edit
        && is_failed_or_retried
        && let Some(index) = task.index
    {
        record_success(step, index, task);
    }
}

/// Ends an index whose array has failed while the index's results were being saved.
pub fn end_late_save(step: &mut StepStatus, task: &TaskRecord, verdict: Verdict) {
    step.tasks.retain(|other| other.id != task.id);
    if let (Verdict::Succeeded, Some(index)) = (verdict, task.index) {
        record_success(step, index, task);
    }
}

/// An index stays under way until its results are saved. Then this also records which upload the index ran with, since
/// the record of its task is dropped.
fn record_success(step: &mut StepStatus, index: u32, task: &TaskRecord) {
    if task.has_unsaved_results {
        return step.tasks.push(task.clone());
    }
    step.completed_indexes.insert(index);
    if task.upload.is_none() {
        return;
    }
    let runs = &mut step.indexes_by_upload;
    match runs.iter_mut().find(|run| run.upload == task.upload) {
        Some(run) => run.indexes.insert(index),
        None => runs.push(IndexesOfUpload { upload: task.upload.clone(), indexes: [index].into_iter().collect() }),
    }
    if runs.len() > UPLOADS_NAMED + 1 {
        let second_oldest = runs.remove(1);
        runs[0].upload = None;
        for index in second_oldest.indexes.iter() {
            runs[0].indexes.insert(index);
        }
    }
}

/// Whether the task runs an index of an array. A rank of a gang has an `index` too.
pub fn is_index(step: &StepStatus, task: &TaskRecord) -> bool {
    step.array_size.is_some() && !task.is_preparation()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::attempts::outcome::Outcome;
    use crate::jobs::testing::{NOW, array_plan, array_step, ending};
    use gpujob_core::api::{Reason, TaskState};

    fn picture_of(step: &StepStatus) -> String {
        let state = |index| match step.tasks.iter().find(|task| task.index == Some(index)) {
            Some(task) if task.is_live() => 'r',
            Some(task) if task.retry_time == Some(NOW.stamp()) => 'd',
            Some(_) => 'b',
            None if step.completed_indexes.end_of(index).is_some() => '+',
            None if step.failed_indexes.end_of(index).is_some() => 'x',
            None => '.',
        };
        (0..5).map(state).collect()
    }

    #[test]
    fn each_index_has_retries_of_its_own() {
        for (verdict, retries_used, picture, has_step_failed) in [
            (Verdict::Succeeded, 0, "+r...", false),
            (Verdict::OwnFailure, 0, "br...", false),
            (Verdict::OwnFailure, 1, "xr...", false),
            (Verdict::Interrupted, 1, "dr...", false),
            (Verdict::NeverLaunched, 1, "dr...", false),
            (Verdict::PermanentFailure, 0, "xr...", true),
        ] {
            let mut step = array_step("rr...");
            let task =
                TaskRecord { state: TaskState::Ended, retries_used: Some(retries_used), ..step.tasks[0].clone() };
            let ending = ending(Outcome::new(verdict, Reason::ExitCode, ""));
            end_index(&mut step, task, "", Some(&array_plan().steps[0]), &ending);
            assert_eq!((picture_of(&step).as_str(), step.is_finished()), (picture, has_step_failed), "{verdict:?}");
        }
    }

    #[test]
    fn an_array_remembers_the_upload_of_each_index_within_a_bound() {
        let mut step = StepStatus::default();
        for (index, upload) in (0..).zip(["a", "b", "a", "c", "d", "e", "f", "f"]) {
            record_success(&mut step, index, &TaskRecord { upload: Some(upload.into()), ..TaskRecord::default() });
        }
        let describe =
            |run: IndexesOfUpload| format!("{}:{}", run.upload.unwrap_or_default(), String::from(run.indexes));
        assert_eq!(
            Vec::from_iter(step.indexes_by_upload.into_iter().map(describe)),
            [":0-2", "c:3", "d:4", "e:5", "f:6-7"]
        );
    }
}
