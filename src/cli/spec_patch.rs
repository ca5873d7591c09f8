//! `gpujob suspend`, `resume` and `cancel`, and the patches of the spec that they and `retry` send.

use anyhow::{bail, ensure};
use clap::Args;
use serde_json::{Value, json};

use super::shared::kubernetes::{KubeFlags, Kubernetes, parse_job_name, status_of};
use super::shared::output;
use gpujob_core::api::{JobPhase, JobStatus, StepPhase, StepStatus, TaskState, When};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::objects::JobObject;
use gpujob_edges::kubernetes::apply;

#[derive(Args)]
pub struct Flags {
    /// The jobs' names
    #[arg(required = true, value_parser = parse_job_name, value_name = "JOB")]
    pub jobs: Vec<String>,
}

pub enum Action {
    Suspend,
    Resume,
    Cancel,
    Retry { from: Option<String> },
}

pub struct SpecPatch {
    job: JobRef,
    pub fields: Value,
    /// This is printed after the job's name once the patch is applied.
    confirmation: &'static str,
}

/// Checks every job first, so that no job is changed unless the action makes sense for all of them.
pub async fn run(action: Action, flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let kubernetes = kube.connect().await?;
    let mut patches = Vec::new();
    for name in &flags.jobs {
        let job = kubernetes.job(name).await?;
        patches.push(patch_for(&action, &job)?);
    }
    send(&kubernetes, patches).await
}

pub async fn send(kubernetes: &Kubernetes, patches: Vec<SpecPatch>) -> anyhow::Result<()> {
    for SpecPatch { job, fields, confirmation } in patches {
        apply::amend_spec(kubernetes.client.clone(), &job, fields).await?;
        output::print([format!("gpujob/{} {confirmation}", job.name)])?;
    }
    Ok(())
}

pub fn patch_for(action: &Action, object: &JobObject) -> anyhow::Result<SpecPatch> {
    let job = object.job.clone();
    match action {
        Action::Suspend => {
            status_of(object)?;
            ensure!(!object.has_ended(), "{} has ended, so there is nothing to suspend", job.name);
            Ok(SpecPatch { job, fields: json!({"suspend": true}), confirmation: "suspended" })
        }
        // The field is removed rather than set to false, so that it cannot conflict with the next apply.
        Action::Resume => Ok(SpecPatch { job, fields: json!({"suspend": null}), confirmation: "resumed" }),
        Action::Cancel => {
            status_of(object)?;
            ensure!(!object.has_ended(), "{} has ended, so there is nothing to cancel", job.name);
            Ok(SpecPatch { job, fields: json!({"cancel": true}), confirmation: "cancelled" })
        }
        Action::Retry { from } => retry_patch(object, from.as_deref()),
    }
}

fn retry_patch(object: &JobObject, from: Option<&str>) -> anyhow::Result<SpecPatch> {
    let status = status_of(object)?;
    let name = &object.job.name;
    let has_unreachable_task = status.live_tasks().any(|task| task.state == TaskState::Unreachable);
    match from {
        Some(step) => check_step_would_run(object, status, step)?,
        None if has_unreachable_task || has_failure(status) => {}
        None => {
            bail!("nothing in {name} has failed; --from STEP runs steps again, and a new spec.runId starts it over")
        }
    }
    if status.workspace_is_gone() {
        bail!("the workspace of {name} is gone; only a new spec.runId runs it again");
    }
    let confirmation =
        if has_unreachable_task { "retried; the unreachable attempt may still be running" } else { "retried" };
    let fields = json!({"retryId": new_retry_id(), "retryFrom": from, "cancel": null});
    Ok(SpecPatch { job: object.job.clone(), fields, confirmation })
}

pub fn new_retry_id() -> String {
    jiff::Timestamp::now().to_string()
}

fn has_failure(status: &JobStatus) -> bool {
    let step_has_failure = |step: &StepStatus| step.phase == StepPhase::Failed || !step.failed_indexes.is_empty();
    status.phase == Some(JobPhase::Failed) || status.steps.iter().any(step_has_failure)
}

fn check_step_would_run(object: &JobObject, status: &JobStatus, step: &str) -> anyhow::Result<()> {
    let name = &object.job.name;
    let steps = object.spec.as_ref().map_or(&[][..], |spec| &spec.steps);
    let Some(position) = steps.iter().position(|own| own.name == step) else {
        let names: Vec<&str> = steps.iter().map(|own| own.name.as_str()).collect();
        bail!("{name} has no step {step}; it has {}", names.join(", "));
    };
    if steps[position].when.unwrap_or_default() == When::Succeeded
        && let Some(failed) = status.steps.iter().take(position).find(|earlier| earlier.phase == StepPhase::Failed)
    {
        bail!("{step} would be skipped, since {0} has failed; use --from {0}", failed.name);
    }
    Ok(())
}
