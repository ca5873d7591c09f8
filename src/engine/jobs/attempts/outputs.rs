//! Takes a task's outputs into status, from its executor's report or else from its sandbox.
//!
//! A sandbox is read until that works or has failed for too long. Meanwhile the step stays `Running`, and the task's end
//! is not acknowledged, which keeps its sandbox on the agent. A failed read never runs the step again. Status says which
//! tasks are unread, so a new leader carries on.

use std::collections::BTreeMap;
use std::time::Duration;

use super::end::succeed_if_complete;
use super::saves::forget_unsaved;
use super::stops::detach_peers;
use crate::jobs::context::Context;
use crate::jobs::spec::JobSpec;
use crate::jobs::summary::step::{Failure, set_failed, set_phase, task_on_host};
use gpujob_core::api::{JobStatus, Reason, StepPhase, StepStatus};
use gpujob_core::engine_io::{Effect, Measurement, OutputsFound};
use gpujob_core::model::ids::{JobRef, TaskId};
use gpujob_core::model::outputs::Output;
use gpujob_core::model::report::Report;
use gpujob_core::model::time::{Alarm, Uptime, backoff, seconds};
use gpujob_core::plan::{Plan, StepPlan, references};
use gpujob_core::saving::Refusal;
use gpujob_core::saving::outputs::{self, Room};

const FIRST_PAUSE: Duration = seconds(1);
const MAX_PAUSE: Duration = seconds(15);
/// Reads are repeated for at least this long, which is enough for an agent to restart.
const SHORTEST_PATIENCE: Duration = seconds(30);
/// Outputs are searched for at most this many bytes of Secrets, since the search is slow.
const MAX_SECRET_BYTES: usize = 64 << 10;

/// Returns the text of each named file, if all may be stored. `secrets` are the values that the task was given. A
/// failure's detail follows "STEP on HOST exited with code 0, but".
fn check(
    status: &JobStatus,
    names: &[String],
    files: &BTreeMap<String, Output>,
    secrets: &[String],
) -> Result<BTreeMap<String, String>, Failure> {
    let taken_bytes = status.steps.iter().flat_map(|step| step.outputs.values()).map(String::len).sum();
    let checked = outputs::check(names, files, Room::InStatus { taken_bytes }, secrets);
    checked.map_err(|Refusal { reason, detail }| Failure { reason, detail })
}

/// The position and plan of the step that waits for this task's outputs. Gives `None` if the job has ended, if its spec
/// is invalid, or if an edit that is not applied yet changes the work, which may have other outputs.
fn waiting_step<'a>(spec: &'a JobSpec, status: &JobStatus, task_id: &TaskId) -> Option<(usize, &'a StepPlan)> {
    let position = status.steps.iter().position(|step| step.task_to_read().is_some_and(|task| task.id == *task_id))?;
    let step = &status.steps[position];
    let plan = spec.step(&step.name).filter(|plan| !spec.has_ended_with(status) && plan.work_hash == step.work_hash)?;
    Some((position, plan))
}

/// Takes in the outputs that a task has reported, if its step waits for them. The task's end must be in `status`.
pub fn reported(spec: &JobSpec, status: &mut JobStatus, task_id: &TaskId, report: &Report, context: &mut Context) {
    let Some((position, plan)) = waiting_step(spec, status, task_id) else { return };
    // The executor has searched the outputs for the Secrets that the task was given.
    let result = check(status, &plan.outputs, &report.outputs, &[]);
    record(status, position, result, context);
}

/// The outputs of a cached result count towards this job's limit too.
pub fn check_cached(
    status: &JobStatus,
    plan: &StepPlan,
    texts: BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>, Failure> {
    let files = texts.into_iter().map(|(name, text)| (name, Output::Text(text))).collect();
    check(status, &plan.outputs, &files, &[])
}

/// Stores the outputs of the step at `position`, or fails the step.
fn record(
    status: &mut JobStatus,
    position: usize,
    outputs: Result<BTreeMap<String, String>, Failure>,
    context: &mut Context,
) {
    let step = &mut status.steps[position];
    let Some(read) = step.task_to_read().cloned() else { return };
    forget_unread(step);
    match outputs {
        Ok(outputs) => {
            step.outputs = outputs;
            succeed_if_complete(step, &mut status.detached_tasks);
        }
        Err(Failure { reason, detail }) => {
            context.effects.push(Effect::Measure(Measurement::Failed { reason: reason.clone() }));
            set_failed(
                step,
                reason,
                &format!("{} exited with code 0, but {detail}", task_on_host(&read)),
                context.now.wall,
            );
            step.exit_code = Some(0);
            forget_unsaved(step);
            detach_peers(step, &read.id, &mut status.detached_tasks);
        }
    }
}

fn explain_delay(step: &mut StepStatus, why: &str) {
    if let (Some(task), None) = (step.task_to_read(), step.live_task()) {
        let message = format!("{} succeeded; its outputs cannot be read yet: {why}", task_on_host(task));
        set_phase(step, StepPhase::Running, Reason::ReadingOutputs, &message);
    }
}

/// Stops waiting for the step's outputs, so that its task's end can be acknowledged.
pub fn forget_unread(step: &mut StepStatus) {
    for task in &mut step.tasks {
        task.has_unread_outputs = false;
    }
}

#[derive(Default)]
pub struct OutputReads {
    reads: Vec<Read>,
}

struct Read {
    task_id: TaskId,
    /// `None` while a read is on its way.
    retry_at: Option<Uptime>,
    failures: u32,
    first_failure: Option<Uptime>,
}

impl OutputReads {
    /// Starts the reads that are due. `status` must list the steps of `plan`.
    pub fn start(
        &mut self,
        job: &JobRef,
        plan: &Plan,
        status: &JobStatus,
        effects: &mut Vec<Effect>,
        alarm: &mut Alarm,
    ) {
        let mut before = std::mem::take(&mut self.reads);
        for (step, step_plan) in status.steps.iter().zip(&plan.steps) {
            let Some(task) = step.task_to_read() else { continue };
            let known = before.extract_if(.., |read| read.task_id == task.id).next();
            let mut read = known.unwrap_or_else(|| Read {
                task_id: task.id.clone(),
                retry_at: Some(alarm.now.uptime),
                failures: 0,
                first_failure: None,
            });
            if read.retry_at.take_if(|at| alarm.due(*at)).is_some() {
                effects.push(Effect::ReadOutputs {
                    job: job.clone(),
                    sandbox: task.into(),
                    names: step_plan.outputs.clone(),
                    secrets: references::exposed_secrets(step_plan),
                });
            }
            self.reads.push(read);
        }
    }

    pub fn answered(&mut self, spec: &JobSpec, status: &mut JobStatus, found: OutputsFound, context: &mut Context) {
        let Some(read) = self.reads.iter_mut().find(|read| read.task_id == found.task_id) else { return };
        let now = context.now;
        read.retry_at = Some(now.uptime + backoff(FIRST_PAUSE, read.failures, MAX_PAUSE));
        let Some((position, step_plan)) = waiting_step(spec, status, &read.task_id) else { return };
        let result = match files_and_secrets(found, step_plan) {
            Ok((files, secrets)) => check(status, &step_plan.outputs, &files, &secrets),
            Err(why) => {
                read.failures = read.failures.saturating_add(1);
                let patience = context.config.unreachable_grace.max(SHORTEST_PATIENCE);
                if now.uptime.since(*read.first_failure.get_or_insert(now.uptime)) < patience {
                    return explain_delay(&mut status.steps[position], &why);
                }
                let detail = format!(
                    "its outputs could not be read for {}s: {why}; a new spec.retryId runs the step again",
                    patience.as_secs()
                );
                Err(Failure { reason: Reason::OutputUnavailable, detail })
            }
        };
        record(status, position, result, context);
    }
}

/// Outputs are checked against the Secrets as they are now, so that a Secret replaced during a run does not fail the
/// run.
fn files_and_secrets(found: OutputsFound, plan: &StepPlan) -> Result<(BTreeMap<String, Output>, Vec<String>), String> {
    let files = found.files?.0;
    let resolved = found.secrets.and_then(|secrets| references::resolve(plan, &secrets));
    let resolved = resolved.map_err(|why| format!("they cannot be checked for the step's Secrets: {why}"))?;
    if resolved.inputs.secrets.iter().map(String::len).sum::<usize>() > MAX_SECRET_BYTES {
        return Err("the step has so much text in Secrets that only its executor's report can be checked".into());
    }
    Ok((files, resolved.inputs.secrets))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{status_of, workflow};
    use gpujob_core::model::outputs::{MAX_OUTPUT_BYTES, MAX_OUTPUT_BYTES_OF_JOB};

    fn checked(bytes: &[u8], stored_bytes: usize) -> Result<String, String> {
        let mut status = status_of(&workflow(&["a", "b"], ""));
        status.steps[0].outputs.insert("earlier".into(), "x".repeat(stored_bytes));
        let files = [("best".into(), Output::of_file(bytes))].into();
        let secrets = ["0".into(), "hunter2\n".into()];
        check(&status, &["best".into()], &files, &secrets)
            .map(|all| all["best"].clone())
            .map_err(|failure| failure.detail)
    }

    #[test]
    fn an_output_is_its_text_without_one_last_newline() {
        let largest = "x".repeat(MAX_OUTPUT_BYTES);
        for (written, stored) in [
            ("0\n", "0"),
            ("", ""),
            ("a\nb\n\n", "a\nb\n"),
            ("\u{feff}0.5\r\n", "0.5"),
            ("a.csv\r\nb.csv\r\nc.csv\r\n", "a.csv\nb.csv\nc.csv"),
            (&format!("{largest}\n"), &largest),
        ] {
            assert_eq!(checked(written.as_bytes(), MAX_OUTPUT_BYTES).as_deref(), Ok(stored));
        }
    }

    #[test]
    fn what_cannot_be_stored_is_refused_without_being_quoted() {
        for (written, stored_bytes, problem) in [
            (&b"token=hunter2"[..], 0, "best holds a value from a Secret"),
            (b"hunter\xff", 0, "best is not text"),
            (b"hunter\0", 0, "best is not text"),
            (&[b'x'; MAX_OUTPUT_BYTES + 1], 0, "best is larger than 32 KiB"),
            (b"hunter", MAX_OUTPUT_BYTES_OF_JOB - 5, "past 64 KiB"),
        ] {
            let detail = checked(written, stored_bytes).unwrap_err();
            assert!(detail.contains(problem) && !detail.contains("hunter"), "{detail}");
        }
    }

    #[test]
    fn a_reported_output_is_checked_again_and_an_undeclared_one_is_ignored() {
        let status = status_of(&workflow(&["a"], ""));
        for (output, expected) in [
            (Output::Text("a\n".into()), Ok("a\n")),
            (Output::Text("x".repeat(MAX_OUTPUT_BYTES + 1)), Err("best is larger than")),
            (Output::Text("\0".into()), Err("best is not text")),
            (Output::NotAFile, Err("best is not a plain file")),
            (Output::HoldsSecret, Err("best holds a value from a Secret")),
            (Output::TooLargeTogether, Err("past 64 KiB")),
        ] {
            let files = [("best".into(), output), ("other".into(), Output::Text("x".into()))].into();
            match (check(&status, &["best".into()], &files, &[]), expected) {
                (Ok(stored), Ok(text)) => assert_eq!(stored, [("best".into(), text.into())].into()),
                (Err(failure), Err(problem)) => assert!(failure.detail.contains(problem), "{failure:?}"),
                (result, _) => panic!("{result:?} is not {expected:?}"),
            }
        }
    }
}
