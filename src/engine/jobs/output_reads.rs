//! Has the outputs of tasks read from their sandboxes, again and again until that works or has failed for too long.
//!
//! Status says which tasks are to be read, so a new leader carries on. Their ends are not acknowledged meanwhile, which
//! keeps their sandboxes on the agents.

use std::time::Duration;

use super::context::Context;
use super::status::outputs::{self, Refusal};
use gpujob_core::api::{JobStatus, Reason};
use gpujob_core::engine_io::{Effect, Measurement, OutputsFound};
use gpujob_core::model::ids::{JobRef, TaskId};
use gpujob_core::model::outputs::OutputFiles;
use gpujob_core::model::time::{Alarm, Uptime, backoff, seconds};
use gpujob_core::plan::{Plan, StepPlan, references};

const FIRST_PAUSE: Duration = seconds(1);
const MAX_PAUSE: Duration = seconds(15);
/// An agent that is only being restarted is back within this, however short `--unreachable-grace-seconds` is.
const SHORTEST_PATIENCE: Duration = seconds(30);
/// No launch carries more, so the task was not given a value that has grown past this. Searching for it would be slow.
const MAX_SECRET_BYTES: usize = 64 << 10;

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

    /// An invalid spec has no `plan`. The answer is then dropped, since the step's Secrets are not known.
    pub fn answered(
        &mut self,
        plan: Option<&Plan>,
        status: &mut JobStatus,
        found: OutputsFound,
        context: &mut Context,
    ) {
        let Some(read) = self.reads.iter_mut().find(|read| read.task_id == found.task_id) else { return };
        let now = context.now;
        read.retry_at = Some(now.uptime + backoff(FIRST_PAUSE, read.failures, MAX_PAUSE));
        let Some(position) =
            status.steps.iter().position(|step| step.task_to_read().is_some_and(|task| task.id == read.task_id))
        else {
            return;
        };
        let step = &mut status.steps[position];
        // An edit that has not been applied yet may name other outputs.
        let Some(step_plan) = plan.and_then(|plan| plan.step(&step.name)).filter(|own| own.work_hash == step.work_hash)
        else {
            return;
        };
        let result = match files_and_secrets(found, step_plan) {
            Ok((files, secrets)) => outputs::check(status, &step_plan.outputs, &files, &secrets),
            Err(why) => {
                read.failures = read.failures.saturating_add(1);
                let patience = context.config.unreachable_grace.max(SHORTEST_PATIENCE);
                if now.uptime.since(*read.first_failure.get_or_insert(now.uptime)) < patience {
                    return outputs::explain_delay(step, &why);
                }
                let detail = format!(
                    "its outputs could not be read for {}s: {why}; a new spec.retryId runs the step again",
                    patience.as_secs()
                );
                Err(Refusal { reason: Reason::OutputUnavailable, detail })
            }
        };
        if let Err(refusal) = &result {
            context.effects.push(Effect::Measure(Measurement::Failed { reason: refusal.reason.clone() }));
        }
        outputs::record(status, position, result, now.wall);
    }
}

/// The Secrets are taken as they are now. One that was replaced during a week's run must not cost that run.
fn files_and_secrets(found: OutputsFound, plan: &StepPlan) -> Result<(OutputFiles, Vec<String>), String> {
    let files = found.files?;
    let resolved = found.secrets.and_then(|secrets| references::resolve(plan, &secrets));
    let resolved = resolved.map_err(|why| format!("they cannot be checked for the step's Secrets: {why}"))?;
    let mut secrets = resolved.secrets;
    secrets.sort_by_key(String::len);
    let mut bytes = 0;
    secrets.retain(|secret| {
        bytes += secret.len();
        bytes <= MAX_SECRET_BYTES
    });
    Ok((files, secrets))
}
