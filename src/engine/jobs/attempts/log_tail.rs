//! Reads the end of a task's output into status: why an attempt has failed, or which files an upload has not replaced.

use std::sync::Arc;

use super::helpers;
use super::outcome::{Outcome, Verdict};
use crate::jobs::context::Context;
use crate::jobs::spec::JobSpec;
use crate::jobs::workspace::kept_files;
use gpujob_core::api::{JobStatus, Reason, StepStatus, TaskRecord};
use gpujob_core::engine_io::Effect;
use gpujob_core::inspect::{fetch_failure, output};
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::references::References;
use gpujob_core::model::sandbox::{Logs, MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_STDERR};
use gpujob_core::model::text;
use gpujob_core::plan::{StepPlan, references};

/// The wrapper begins its line with this when it cannot start the command.
const WRAPPER_REFUSAL: &str = "gpujob: cannot start: ";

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

    /// Starts a read if the task's output is needed. The task must still be live in `status`.
    pub fn task_ends(
        &mut self,
        spec: &JobSpec,
        status: &JobStatus,
        task: &TaskRecord,
        outcome: &Outcome,
        context: &mut Context,
    ) {
        let Some(plan) = spec.step(&task.step) else { return };
        let Some(step) = status.steps.iter().find(|step| step.name == task.step) else { return };
        let has_room =
            self.unanswered.len() < MAX_REQUESTS && self.unanswered.iter().all(|other| other.task.step != task.step);
        let is_attached = step.tasks.iter().any(|own| own.id == task.id);
        let has_failed_by_itself = outcome.verdict == Verdict::OwnFailure || outcome.reason == Reason::DeadlineExceeded;
        // Only an array's first failure gets a log tail.
        let wants_tail = context.config.log_tail && has_failed_by_itself && step.log_tail.is_none();
        if spec.deleted.is_none() && has_room && is_attached && (wants_tail || has_prepared_workspace(task, outcome)) {
            context.effects.push(Effect::ReadLog {
                job: spec.id.clone(),
                task_id: task.id.clone(),
                framework_id: task.framework_id.clone(),
                address: task.agent_address.clone(),
                secrets: references::exposed_secrets(plan),
            });
            self.unanswered.push(LogRequest { task: task.clone(), plan: plan.clone(), outcome: outcome.clone() });
        }
    }

    pub fn answered(
        &mut self,
        status: &mut JobStatus,
        task_id: &TaskId,
        logs: Result<Logs, String>,
        secrets: Result<References, String>,
    ) {
        let Some(position) = self.unanswered.iter().position(|request| request.task.id == *task_id) else { return };
        self.unanswered.remove(position).record(status, logs, secrets);
        self.unanswered.shrink_to_fit();
    }

    pub fn step_launched(&mut self, step: &str) {
        self.unanswered.retain(|request| !request.is_outdated_by_launch_of(step));
    }
}

struct LogRequest {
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
    /// Whether a new launch of `step` makes this read useless. A launch clears the step's log tail, unless the step is
    /// an array, which keeps its first failure's tail.
    fn is_outdated_by_launch_of(&self, step: &str) -> bool {
        let is_cleared = self.plan.array().is_none() || self.task.prepares_workspace();
        self.task.step == step && is_cleared && !has_prepared_workspace(&self.task, &self.outcome)
    }

    fn record(self, status: &mut JobStatus, logs: Result<Logs, String>, secrets: Result<References, String>) {
        if has_prepared_workspace(&self.task, &self.outcome) {
            if let (Some(workspace), Ok(logs)) = (&mut status.workspace, logs) {
                kept_files::record(workspace, &last_words(&logs));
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
        step.name == self.plan.name && (is_same_work || self.task.prepares_workspace())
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
        let cause = tail.strip_prefix(WRAPPER_REFUSAL).map(|why| format!("could not start: {why}"));
        Reading { tail, cause }
    }

    /// The values to mask. Gives `None` if a Secret has changed since the launch, because the old values are not kept.
    fn secret_values(&self, found: Result<References, String>) -> Option<Vec<String>> {
        let found = found.ok()?;
        let is_unchanged = references::secret_versions(&self.plan, &found) == self.task.secret_versions;
        if !is_unchanged && !self.task.prepares_workspace() {
            return None;
        }
        let mut secrets = references::resolve(&self.plan, &found).ok()?.secrets;
        secrets.extend(self.plan.fetch.iter().flat_map(|fetch| fetch_failure::secrets_in(&fetch.uri)));
        Some(secrets)
    }
}

fn has_prepared_workspace(task: &TaskRecord, outcome: &Outcome) -> bool {
    task.prepares_workspace() && outcome.verdict == Verdict::Succeeded
}

/// What the step wrote to stderr, or else to stdout.
fn last_words(logs: &Logs) -> Vec<String> {
    let files = if logs.own_stderr.is_some() {
        [(OWN_STDERR, &logs.own_stderr), (OWN_BOTH, &logs.own_both)]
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
