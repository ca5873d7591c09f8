//! Says what is new in a job's status, so that the Python package need not know the rules of phases and indexes.

use std::collections::BTreeMap;

use serde::Serialize;

use gpujob_client::edit::has_started;
use gpujob_core::api::{Indexes, JobPhase, JobStatus, Reason, StepPhase, StepStatus, TaskRole, TaskState};
use gpujob_core::inspect::report::Report;
use gpujob_core::inspect::text::sanitize;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::time::Moment;

/// The indexes are those of the job's first step, which counts as index 0 if it is no array.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// `None` until a controller has seen the job.
    message: Option<String>,
    parameters: BTreeMap<String, String>,
    has_started: bool,
    is_running: bool,
    /// The highest index that is known to have been launched.
    last_index: Option<u32>,
    /// These two have only what has ended since the last event.
    succeeded: Vec<u32>,
    failed: BTreeMap<u32, Failure>,
    end: Option<End>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct End {
    /// `None` if the job is deleted.
    report: Option<Report>,
    /// `None` if the job has succeeded.
    failure: Option<Failure>,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct Failure {
    reason: String,
    message: String,
    step: Option<String>,
    log_tail: Option<String>,
    /// The program may have ended by itself, and so may have left word of why.
    may_be_exit: bool,
}

/// The indexes that earlier events have named.
#[derive(Default)]
pub struct Told {
    succeeded: Indexes,
    failed: Indexes,
}

impl Progress {
    pub fn new(job: &JobObject, status: &JobStatus, told: &mut Told, now: Moment) -> Self {
        let report = Report::new(job, now);
        let mut progress = Self {
            message: report.phase.map(|_| report.message.clone()),
            parameters: report.parameters.clone(),
            has_started: has_started(status),
            is_running: status.live_tasks().any(|task| task.state == TaskState::Running),
            ..Self::default()
        };
        // The indexes in an outdated status may be about to run again.
        if let (Some(step), Some(_)) = (status.steps.first(), report.phase) {
            progress.add_indexes(step, status, told);
        }
        if job.has_ended() {
            let failure = (report.phase != Some(JobPhase::Succeeded)).then(|| Failure::of_job(&report, status));
            progress.end = Some(End { report: Some(report), failure });
        }
        progress
    }

    pub fn of_deleted_job() -> Self {
        let failure = Failure {
            reason: Reason::Deleted.to_string(),
            message: "the job was deleted".into(),
            step: None,
            log_tail: None,
            may_be_exit: false,
        };
        Self { end: Some(End { report: None, failure: Some(failure) }), ..Self::default() }
    }

    fn add_indexes(&mut self, step: &StepStatus, status: &JobStatus, told: &mut Told) {
        let succeeded = match (step.array_size, step.phase) {
            (None, StepPhase::Succeeded) => Indexes::below(1),
            _ => step.completed_indexes.clone(),
        };
        self.succeeded = succeeded.without(&told.succeeded).iter().collect();
        for index in step.failed_indexes.without(&told.failed).iter() {
            self.failed.insert(index, Failure::of_index(step, index, status));
        }
        *told = Told { succeeded, failed: step.failed_indexes.clone() };
        let tasks = status.recorded_tasks().filter(|task| task.step == step.name && task.role() == TaskRole::Work);
        self.last_index = tasks.map(|task| task.index.unwrap_or(0)).max();
    }
}

impl Failure {
    fn of_job(report: &Report, status: &JobStatus) -> Self {
        let step = report.steps.iter().find(|step| step.phase == StepPhase::Failed);
        let condition = status.conditions.iter().find(|condition| condition.type_ == "Failed");
        let reason = step.and_then(|step| step.reason.clone());
        let reason = reason.or(condition.map(|condition| sanitize(&condition.reason))).unwrap_or_default();
        Self {
            may_be_exit: reason == Reason::ExitCode.to_string(),
            reason,
            message: report.message.clone(),
            step: step.map(|step| step.name.clone()),
            log_tail: step.and_then(|step| step.log_tail.clone()),
        }
    }

    /// Status keeps only the last attempts that have failed, so the index's own reason may be gone.
    fn of_index(step: &StepStatus, index: u32, status: &JobStatus) -> Self {
        let task = status.tasks_of(&step.name).into_iter().rfind(|task| task.index == Some(index));
        let own_reason = task.and_then(|task| task.reason.clone());
        let message = match task {
            Some(task) => {
                let exit_code = task.exit_code.map(|code| format!(", with exit code {code}")).unwrap_or_default();
                format!("index {index} failed on {}{exit_code}", task.host)
            }
            None => format!("index {index} failed, and status has room only for the reasons of later failures"),
        };
        Self {
            may_be_exit: own_reason.as_ref().is_none_or(|reason| *reason == Reason::ExitCode),
            reason: sanitize(&own_reason.unwrap_or(Reason::IndexesFailed).to_string()),
            message: sanitize(&message),
            step: Some(step.name.clone()),
            log_tail: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(yaml: &str) -> JobStatus {
        serde_yaml::from_str(yaml).unwrap()
    }

    #[test]
    fn each_index_is_named_once_and_with_the_reason_of_its_last_attempt() {
        let mut told = Told::default();
        let mut news = |status: JobStatus| {
            let mut progress = Progress::default();
            progress.add_indexes(&status.steps[0], &status, &mut told);
            let failed = progress.failed.into_iter().map(|(index, failure)| {
                format!("{index} {} {}", failure.reason, if failure.may_be_exit { "read" } else { "skip" })
            });
            (progress.succeeded, Vec::from_iter(failed))
        };
        assert_eq!(news(status("steps: [{name: a, arraySize: 9, completedIndexes: 0-1}]")), (vec![0, 1], vec![]));
        let later = "{steps: [{name: a, arraySize: 9, completedIndexes: '0-2,5', failedIndexes: 3-4}], pastAttempts: [
            {id: u.a.9, step: a, index: 4, attempt: 1, reason: ExitCode},
            {id: u.a.10, step: a, index: 4, attempt: 2, reason: OutOfMemory}]}";
        let failed = vec!["3 IndexesFailed read".into(), "4 OutOfMemory skip".into()];
        assert_eq!(news(status(later)), (vec![2, 5], failed));
        assert_eq!(news(status(later)), (vec![], vec![]));
    }
}
