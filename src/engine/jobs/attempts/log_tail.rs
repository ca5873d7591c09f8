//! Takes the end of a task's output into status: why an attempt has failed, or which files an upload has not replaced.
//! The task's sandbox is read only if the task has ended without a report.

use std::sync::Arc;

use super::helpers;
use super::outcome::{Outcome, Verdict};
use crate::config::Config;
use crate::jobs::spec::JobSpec;
use crate::jobs::workspace::kept_files;
use gpujob_core::api::{JobStatus, Reason, StepStatus, TaskRecord};
use gpujob_core::engine_io::Effect;
use gpujob_core::inspect::{fetch_failure, output};
use gpujob_core::model::ids::{JobRef, TaskId};
use gpujob_core::model::references::{ReferenceNames, References};
use gpujob_core::model::report::{Ending, REFUSAL_PREFIX, Report};
use gpujob_core::model::sandbox::{Logs, MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_STDERR};
use gpujob_core::model::{text, upload_address};
use gpujob_core::plan::{StepPlan, references};

/// Limits a job's unanswered reads, since status keeps only a few log tails even if a hundred steps fail.
const MAX_REQUESTS: usize = 8;

/// One job's reads that have not been answered yet. A step has at most one.
#[derive(Default)]
pub struct LogRequests {
    unanswered: Vec<LogRequest>,
}

impl LogRequests {
    pub fn is_empty(&self) -> bool {
        self.unanswered.is_empty()
    }

    /// Records the end of the task's output if `known` has it, and else starts a read. The task's end must be in `status`.
    pub fn serve(
        &mut self,
        job: &JobRef,
        status: &mut JobStatus,
        request: LogRequest,
        known: Option<Known>,
        effects: &mut Vec<Effect>,
    ) {
        let task = &request.task;
        let is_first_of_step = self.unanswered.iter().all(|other| other.task.step != task.step);
        match known {
            Some(known) if is_first_of_step || task.is_preparation() => request.record_known(status, known),
            None if is_first_of_step && self.unanswered.len() < MAX_REQUESTS => {
                effects.push(read_effect(job, task, references::exposed_secrets(&request.plan)));
                self.unanswered.push(request);
            }
            _ => {}
        }
    }

    /// Lets a report stand in for the read that the master's echo of the task's end has started.
    pub fn reported_late(&mut self, status: &mut JobStatus, task_id: &TaskId, report: &Report) {
        if let Some(request) = self.take(task_id) {
            request.record_known(status, Known::Report(report));
        }
    }

    fn take(&mut self, task_id: &TaskId) -> Option<LogRequest> {
        let position = self.unanswered.iter().position(|request| request.task.id == *task_id)?;
        let request = self.unanswered.remove(position);
        self.unanswered.shrink_to_fit();
        Some(request)
    }

    pub fn answered(
        &mut self,
        status: &mut JobStatus,
        task_id: &TaskId,
        logs: Result<Logs, String>,
        secrets: Result<References, String>,
    ) {
        if let Some(request) = self.take(task_id) {
            request.record(status, logs, secrets);
        }
    }

    pub fn step_launched(&mut self, step: &str) {
        self.unanswered.retain(|request| !request.is_outdated_by_launch_of(step));
    }
}

pub fn read_effect(job: &JobRef, task: &TaskRecord, secrets: ReferenceNames) -> Effect {
    Effect::ReadLog {
        job: job.clone(),
        task_id: task.id.clone(),
        framework_id: task.framework_id.clone(),
        address: task.agent_address.clone(),
        secrets,
    }
}

/// What makes a read unnecessary.
pub enum Known<'a> {
    Report(&'a Report),
    /// Mesos's stderr has been read, and the outcome's detail has all that it says.
    Detail,
}

pub struct LogRequest {
    task: TaskRecord,
    plan: Arc<StepPlan>,
    outcome: Outcome,
}

struct Reading {
    tail: String,
    /// Why the task failed, if its output says. This replaces the outcome's detail in the step's message.
    cause: Option<String>,
}

impl LogRequest {
    /// Gives `None` unless status needs the task's output. The task must still be live in `status`.
    pub fn of(
        spec: &JobSpec,
        status: &JobStatus,
        task: &TaskRecord,
        outcome: &Outcome,
        config: &Config,
    ) -> Option<Self> {
        let plan = spec.step(&task.step)?;
        let step = status.steps.iter().find(|step| step.name == task.step)?;
        let is_attached = step.tasks.iter().any(|own| own.id == task.id);
        let has_failed_by_itself = outcome.verdict == Verdict::OwnFailure || outcome.reason == Reason::DeadlineExceeded;
        // Only an array's first failure gets a log tail, and a bad GPU must not take the place of the array's own.
        let has_met_bad_gpu = outcome.reason == Reason::BadGpu && outcome.exit_code.is_some() && plan.array().is_none();
        // A build's output replaces that of an index, since the build ends the whole array.
        let has_room = step.log_tail.is_none() || task.builds_environment;
        let wants_tail = config.log_tail && (has_failed_by_itself || has_met_bad_gpu) && has_room;
        if spec.deleted.is_none() && is_attached && (wants_tail || has_prepared_workspace(task, outcome)) {
            return Some(Self { task: task.clone(), plan: plan.clone(), outcome: outcome.clone() });
        }
        None
    }

    fn record_known(self, status: &mut JobStatus, known: Known) {
        if has_prepared_workspace(&self.task, &self.outcome) {
            if let (Some(workspace), Known::Report(report)) = (&mut status.workspace, known) {
                kept_files::record(workspace, &report.kept_files);
            }
            return;
        }
        let Some(step) = status.steps.iter_mut().find(|step| self.belongs_to(step)) else { return };
        let tail = match known {
            Known::Report(report) => reported_tail(report, &self.plan),
            Known::Detail => text::line(&self.outcome.detail),
        };
        step.log_tail = if tail.is_empty() { None } else { Some(tail) };
    }

    /// Whether a new launch of `step` makes this read useless. A launch clears the step's log tail, unless the step is
    /// an array, which keeps its first failure's tail.
    fn is_outdated_by_launch_of(&self, step: &str) -> bool {
        let is_cleared = self.plan.array().is_none() || self.task.is_preparation();
        self.task.step == step && is_cleared && !has_prepared_workspace(&self.task, &self.outcome)
    }

    fn record(self, status: &mut JobStatus, logs: Result<Logs, String>, secrets: Result<References, String>) {
        if has_prepared_workspace(&self.task, &self.outcome) {
            if let (Some(workspace), Ok(logs)) = (&mut status.workspace, logs) {
                kept_files::record(workspace, &kept_files::named_in(&last_words(&logs)));
            }
            return;
        }
        let Some(step) = status.steps.iter_mut().find(|step| self.belongs_to(step)) else { return };
        let Reading { tail, cause } = match logs {
            Ok(logs) => self.read(&logs, secrets),
            Err(why) => {
                let notice = format!("(stderr could not be read from {}: {why})", self.task.agent_address);
                Reading { tail: text::line(&notice), cause: None }
            }
        };
        step.log_tail = if tail.is_empty() { None } else { Some(tail) };
        let Some(cause) = cause else { return };
        helpers::explain_deferred_end(step, &cause);
        if let Some(message) = &mut step.message {
            *message = text::line(&message.replacen(&self.outcome.detail, &cause, 1));
        }
    }

    /// Whether the output belongs to this step. An edit may have replaced the step since the read began.
    fn belongs_to(&self, step: &StepStatus) -> bool {
        let is_same_work = step.work_hash == self.plan.work_hash && step.attempts > 0;
        step.name == self.plan.name && (is_same_work || self.task.is_preparation())
    }

    fn read(&self, logs: &Logs, secrets: Result<References, String>) -> Reading {
        if self.outcome.reason == Reason::FetchFailed {
            let cause = logs.mesos_stderr.as_ref().and_then(|log| fetch_failure::explain(log, &self.plan.fetch));
            return Reading { tail: cause.as_deref().map(text::line).unwrap_or_default(), cause };
        }
        let lines = last_words(logs);
        if lines.is_empty() {
            return Reading { tail: String::new(), cause: None };
        }
        let Some(mut secrets) = self.secret_values(secrets) else {
            let notice = "(stderr is withheld: a Secret has changed or cannot be read, so it could not be masked)";
            return Reading { tail: notice.into(), cause: None };
        };
        if self.plan.upload.is_some() {
            secrets.extend(fetch_failure::signatures_in(&lines));
        }
        let tail = text::log_tail(&lines, &secrets);
        let cause = tail.strip_prefix(REFUSAL_PREFIX).map(|why| format!("could not start: {why}"));
        Reading { tail, cause }
    }

    /// The values to mask. Gives `None` if a Secret has changed since the launch, because the old values are not kept.
    fn secret_values(&self, found: Result<References, String>) -> Option<Vec<String>> {
        let found = found.ok()?;
        let is_unchanged = references::secret_versions(&self.plan, &found) == self.task.secret_versions;
        if !is_unchanged && !self.task.prepares_workspace() {
            return None;
        }
        let mut secrets = references::resolve(&self.plan, &found).ok()?.inputs.secrets;
        secrets.extend(self.plan.fetch.iter().flat_map(|fetch| fetch_failure::secrets_in(&fetch.uri)));
        Some(secrets)
    }
}

/// The executor has masked the step's Secrets. The addresses of downloads are masked here.
fn reported_tail(report: &Report, plan: &StepPlan) -> String {
    let written = match &report.ending {
        Ending::NotStarted { why } | Ending::NoUpload { why, .. } | Ending::StoreAway { why }
            if report.log_tail.is_empty() =>
        {
            &format!("{REFUSAL_PREFIX}{why}")
        }
        _ => &report.log_tail,
    };
    let lines: Vec<String> = written.split('\n').map(text::readable).collect();
    // The tail is bounded before it is masked, since masking is slow on a long text with many signatures.
    let tail = upload_address::masked_text(text::log_tail(&lines, &[]).as_bytes());
    let lines: Vec<String> = tail.split('\n').map(Into::into).collect();
    let mut secrets: Vec<String> = plan.fetch.iter().flat_map(|fetch| fetch_failure::secrets_in(&fetch.uri)).collect();
    if plan.upload.is_some() {
        secrets.extend(fetch_failure::signatures_in(&lines));
    }
    text::log_tail(&lines, &secrets)
}

fn has_prepared_workspace(task: &TaskRecord, outcome: &Outcome) -> bool {
    task.prepares_workspace() && outcome.verdict == Verdict::Succeeded
}

/// What the step wrote to stderr, or else to stdout.
fn last_words(logs: &Logs) -> Vec<String> {
    let files = if logs.own_stderr.is_some() {
        [(OWN_STDERR, &logs.own_stderr), (OWN_BOTH, &logs.own_stdout)]
    } else {
        [(MESOS_STDERR, &logs.mesos_stderr), (MESOS_STDOUT, &logs.mesos_stdout)]
    };
    for (name, log) in files {
        let lines = log.as_ref().map(|log| output::own_lines(name, log)).unwrap_or_default();
        if lines.iter().any(|line| !line.trim().is_empty()) {
            return lines;
        }
    }
    Vec::new()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::one_step;

    #[test]
    fn a_reported_tail_is_made_plain_bounded_and_masked_again() {
        let plan = one_step("fetch: [{uri: 'https://me:hunter2@files/a'}]");
        for (written, expected) in [
            ("\x1b[31mbad\x07\n1%\r9%\n\n".into(), "bad\n9%".to_owned()),
            ("line\n".repeat(99_999), ["line"; 20].join("\n")),
            ("x".repeat(400_000), "x".repeat(4096)),
            ("me:hunter2 /s/gpujob-ticket-09af".into(), "*** /s/gpujob-ticket-****".into()),
        ] {
            let report = Report { log_tail: written, ..Ending::Exited { code: 1 }.into() };
            assert_eq!(reported_tail(&report, &plan.steps[0]), expected);
        }
    }
}
