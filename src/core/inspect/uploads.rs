//! Which of a job's results were made with an earlier upload.

use crate::api::{Indexes, JobStatus, StepPhase};

/// A step that has succeeded, or some indexes of an array that have.
#[derive(Clone, Debug, PartialEq)]
pub struct EarlierResult {
    pub step: String,
    /// Empty unless the step is an array.
    pub indexes: Indexes,
}

/// The results made with an upload other than `upload`. Results with no upload on record are left out.
pub fn results_of_other_uploads(status: &JobStatus, upload: Option<&str>) -> Vec<EarlierResult> {
    let mut results = Vec::new();
    for step in &status.steps {
        let mut current = step.completed_indexes.clone();
        for run in &step.indexes_by_upload {
            if run.upload.is_none() || run.upload.as_deref() != upload {
                current = current.without(&run.indexes);
            }
        }
        let indexes = step.completed_indexes.without(&current);
        let cached_upload = step.results.as_ref().and_then(|results| results.cached_upload.as_deref());
        let mut used = step.tasks.iter().filter_map(|task| task.upload.as_deref()).chain(cached_upload);
        let has_other_upload = step.phase == StepPhase::Succeeded && used.any(|used| Some(used) != upload);
        if has_other_upload || !indexes.is_empty() {
            results.push(EarlierResult { step: step.name.clone(), indexes });
        }
    }
    results
}

/// Such as `prepare, sweep (indexes 0-3,5)`. Long lists of indexes are given by their count.
pub fn list(results: &[EarlierResult]) -> String {
    const LONGEST_RANGES: usize = 40;
    let mut names = Vec::new();
    for EarlierResult { step, indexes } in results {
        let ranges = String::from(indexes.clone());
        names.push(match indexes.count() {
            0 => step.clone(),
            1 => format!("{step} (index {ranges})"),
            count if ranges.len() > LONGEST_RANGES => format!("{step} ({count} indexes)"),
            _ => format!("{step} (indexes {ranges})"),
        });
    }
    names.join(", ")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn steps_and_indexes_that_succeeded_with_other_code_are_named() {
        let status = serde_json::from_value(json!({"steps": [
            {"name": "unknown", "phase": "Succeeded", "tasks": [{}]},
            {"name": "prepare", "phase": "Succeeded", "tasks": [{"upload": "v1"}]},
            {"name": "sweep", "phase": "Failed", "completedIndexes": "0-4", "indexesByUpload": [
                {"upload": "v1", "indexes": "0-1,3"}, {"upload": "v2", "indexes": "2"},
            ]},
            {"name": "report", "phase": "Failed", "tasks": [{"upload": "v1"}]},
        ]}))
        .unwrap();
        assert_eq!(list(&results_of_other_uploads(&status, Some("v1"))), "sweep (index 2)");
        assert_eq!(list(&results_of_other_uploads(&status, Some("v2"))), "prepare, sweep (indexes 0-1,3)");
    }
}
