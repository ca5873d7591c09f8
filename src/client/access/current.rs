//! Tells from a job's status whether a launch is the latest attempt of its step or index.
//!
//! The store and the agents also keep what earlier attempts have left, and that must never pass for the result.

use gpujob_core::api::{JobStatus, StepStatus, TaskRecord, TaskRole};
use gpujob_core::model::results::Record;

/// The first launch of the current or last attempt of a step that is no array.
fn first_launch_of_attempt(step: &StepStatus) -> Option<u64> {
    // Status omits some ranks that have ended. An attempt's ranks are launched together, in order.
    let launch_of_rank_0 = |task: &TaskRecord| task.id.launch().saturating_sub(task.index.unwrap_or(0).into());
    step.tasks.iter().filter(|task| task.role() == TaskRole::Work).map(launch_of_rank_0).min()
}

/// Whether status shows that another attempt has followed this launch. `index` is an array's index, or a rank.
pub fn is_superseded(status: &JobStatus, step: &StepStatus, index: u32, launch: u64) -> bool {
    if step.array_size.is_none() {
        return first_launch_of_attempt(step).is_some_and(|first| launch < first);
    }
    let is_of_index = |task: &&TaskRecord| task.step == step.name && task.index == Some(index);
    let mut known = step.tasks.iter().chain(&status.past_attempts).filter(is_of_index);
    let mut unsuccessful = status.past_attempts.iter().chain(&status.detached_tasks).filter(is_of_index);
    if step.completed_indexes.contains(index) {
        return unsuccessful.any(|task| task.id.launch() >= launch);
    }
    known.any(|task| task.id.launch() > launch)
}

/// Whether the latest stored row for an index is what status has as the latest attempt. The step is not cached.
pub fn row_counts(status: &JobStatus, step: &StepStatus, index: Option<u32>, launch: u64, has_failed: bool) -> bool {
    if step.array_size.is_some() != index.is_some() {
        return false;
    }
    let is_latest = !is_superseded(status, step, index.unwrap_or(0), launch);
    match index {
        None => is_latest && step.attempts > 0 && first_launch_of_attempt(step).is_some(),
        Some(index) if !has_failed => is_latest && step.completed_indexes.contains(index),
        Some(index) => {
            let awaits_retry = step.tasks.iter().any(|task| task.id.launch() == launch);
            is_latest && (step.failed_indexes.contains(index) || awaits_retry)
        }
    }
}

/// Whether the step or index has an attempt since the step was last edited or sent back, and since the run began.
pub fn has_current_attempt(step: &StepStatus, index: u32) -> bool {
    let mut tasks = step.tasks.iter().filter(|task| task.role() == TaskRole::Work);
    if step.array_size.is_none() {
        return tasks.next().is_some();
    }
    step.has_ended_index(index) || tasks.any(|task| task.index == Some(index))
}

/// A record without an index, of a step that is cached.
pub struct HitCandidate {
    pub launch: u64,
    pub row_count: usize,
    /// The record, with only its first row.
    pub first: Record,
}

impl HitCandidate {
    /// Whether the record agrees with all that status says of the hit. A hit has one launch in all its rows.
    pub fn is_hit_of(&self, step: &StepStatus) -> bool {
        let in_status = step.results.iter().flat_map(|results| &results.artifacts);
        let in_record = self.first.artifacts.iter().map(|(name, digest)| (name, digest.to_string()));
        let has_same_artifacts = in_record.eq(in_status.map(|(name, digest)| (name, digest.clone())));
        let has_same_rows = self.row_count == step.array_size.unwrap_or(1) as usize
            && self
                .first
                .rows
                .iter()
                .all(|row| row.launch == self.launch && row.index.is_some() == step.array_size.is_some());
        has_same_artifacts && has_same_rows && !self.first.has_failed
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use gpujob_core::model::digest::ContentDigest;
    use gpujob_core::model::results::Row;

    fn task(launch: u64, index: Option<u32>) -> Value {
        json!({"id": format!("uid.a.{launch}"), "step": "a", "index": index, "attempt": 1})
    }

    #[test]
    fn a_cached_step_takes_only_the_record_that_status_describes() {
        let step = json!({"arraySize": 2, "results": {"artifacts": {"out": ContentDigest::of(b"hit").to_string()}}});
        let step: StepStatus = serde_json::from_value(step).unwrap();
        for (content, row_count, launch_of_row, is_hit) in
            [("hit", 2, 9, true), ("other", 2, 9, false), ("hit", 4, 9, false), ("hit", 2, 8, false)]
        {
            let rows = vec![Row { index: Some(0), launch: launch_of_row, ..Row::default() }];
            let artifacts = [("out".into(), ContentDigest::of(content.as_bytes()))].into();
            let candidate =
                HitCandidate { launch: 9, row_count, first: Record { rows, artifacts, ..Record::default() } };
            assert_eq!(candidate.is_hit_of(&step), is_hit, "{content} {row_count} {launch_of_row}");
        }
    }

    #[test]
    fn a_step_or_index_that_waits_to_run_again_has_no_current_attempt() {
        let array = json!({"attempts": 2, "arraySize": 9, "completedIndexes": "0", "tasks": [task(9, Some(1))]});
        for (step, index, has_one) in [
            (&json!({"attempts": 1}), 0, false),
            (&json!({"attempts": 1, "tasks": [task(6, Some(1))]}), 0, true),
            (&array, 0, true),
            (&array, 1, true),
            (&array, 7, false),
        ] {
            assert_eq!(has_current_attempt(&serde_json::from_value(step.clone()).unwrap(), index), has_one, "{step}");
        }
    }

    #[test]
    fn only_the_row_of_the_latest_attempt_counts() {
        let single = json!({"attempts": 2, "tasks": [task(5, None)]});
        let gang = json!({"attempts": 2, "tasks": [task(6, Some(1))]});
        let array = json!({"attempts": 9, "arraySize": 9, "completedIndexes": "0-1", "failedIndexes": "2",
            "tasks": [task(9, Some(3))]});
        for (step, index, launch, has_failed, counts) in [
            (&single, None, 5, false, true),
            (&single, None, 5, true, true),
            (&single, None, 4, false, false),
            (&single, Some(0), 5, false, false),
            (&json!({"attempts": 0, "tasks": [task(5, None)]}), None, 5, false, false),
            (&json!({"attempts": 1}), None, 5, false, false),
            (&gang, None, 5, false, true),
            (&gang, None, 3, true, false),
            (&array, None, 9, false, false),
            (&array, Some(0), 1, false, true),
            (&array, Some(0), 1, true, false),
            (&array, Some(1), 3, false, false),
            (&array, Some(1), 8, false, true),
            (&array, Some(2), 7, true, true),
            (&array, Some(2), 2, true, false),
            (&array, Some(2), 7, false, false),
            (&array, Some(3), 9, true, true),
            (&array, Some(3), 6, true, false),
            (&array, Some(4), 5, false, false),
        ] {
            let status = json!({"pastAttempts": [task(4, Some(1)), task(7, Some(2))]});
            let status: JobStatus = serde_json::from_value(status).unwrap();
            let decoded = StepStatus { name: "a".into(), ..serde_json::from_value(step.clone()).unwrap() };
            assert_eq!(row_counts(&status, &decoded, index, launch, has_failed), counts, "{step} {index:?} {launch}");
        }
    }
}
