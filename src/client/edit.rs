//! Suspends, resumes, cancels and retries a job, each by a patch of its spec.

use std::collections::BTreeSet;
use std::fmt::{self, Debug};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kube::api::{DynamicObject, Patch, PatchParams};
use kube::{Api, CustomResourceExt};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::access::status_of;
use super::connect::Kubernetes;
use gpujob_core::api::{
    GpuJob, GpuJobSpec, JobPhase, JobStatus, StepPhase, StepStatus, TaskRecord, TaskRole, TaskState, When,
};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::objects::JobObject;
use gpujob_edges::kubernetes::{ClusterError, apply};
use gpujob_engine::preview;

const MAX_TRIES: usize = 10;
const PATCH_TIMEOUT: Duration = Duration::from_secs(10);

pub enum Action {
    Suspend,
    Resume,
    Cancel,
    Retry { from: Option<String> },
}

pub struct SpecPatch {
    pub job: JobRef,
    fields: Value,
    /// What the user is told after the job's name, once the patch is applied.
    pub confirmation: &'static str,
}

impl SpecPatch {
    pub async fn send(&self, kubernetes: &Kubernetes) -> Result<(), ClusterError> {
        apply::amend_spec(kubernetes.client.clone(), &self.job, self.fields.clone()).await
    }
}

pub fn patch_for(action: &Action, object: &JobObject) -> Result<SpecPatch> {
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

/// Whether any step's program has been launched. A task that prepares a workspace or an environment does not count.
pub fn has_started(status: &JobStatus) -> bool {
    let has_run = |task: &TaskRecord| task.role() == TaskRole::Work && task.start_time.is_some();
    status.steps.iter().any(|step| step.attempts > 0) || status.recorded_tasks().any(has_run)
}

/// Returns true only if the job is cancelled, and no step's program has run or will.
///
/// The patch is refused if status has changed since it was read. That is enough, since the controller records a task
/// before it launches the task.
pub async fn cancel_unless_started(kubernetes: &Kubernetes, job: &JobRef) -> Result<bool> {
    let api = Api::<DynamicObject>::namespaced_with(kubernetes.client.clone(), &job.namespace, &GpuJob::api_resource());
    let parameters = PatchParams { field_manager: Some("gpujob-cli".into()), ..PatchParams::default() };
    for _ in 0..MAX_TRIES {
        let object = kubernetes.in_namespace(&job.namespace).job_if_any(&job.name).await?;
        let Some(object) = object.filter(|object| object.job.uid == job.uid) else { return Ok(false) };
        if object.has_ended() || has_started(status_of(&object)?) {
            return Ok(false);
        }
        let metadata = json!({"uid": job.uid, "resourceVersion": object.version.to_string()});
        let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"cancel": true}}));
        let answer = timeout(PATCH_TIMEOUT, api.patch(&job.name, &parameters, &patch)).await;
        match answer.map_err(|_| ClusterError::TimedOut)?.map_err(ClusterError::from) {
            Ok(_) => return Ok(true),
            Err(ClusterError::Refused { code: 404 | 409, .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(false)
}

fn retry_patch(object: &JobObject, from: Option<&str>) -> Result<SpecPatch> {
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

fn check_step_would_run(object: &JobObject, status: &JobStatus, step: &str) -> Result<()> {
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

#[derive(Debug, PartialEq)]
pub struct LostWork {
    pub running: BTreeSet<String>,
    succeeded: BTreeSet<String>,
}

impl LostWork {
    /// Gives `None` if the retry repeats only what has failed. A job with an invalid spec repeats nothing.
    pub fn of_retry(job: &JobObject, from: Option<&str>) -> Option<Self> {
        let (retry_id, retry_from) = (Some(new_retry_id()), from.map(String::from));
        let spec = GpuJobSpec { retry_id, retry_from, cancel: None, ..job.spec.clone().ok()? };
        let preview = preview::of_edit(job, &spec, gpujob_edges::clock::wall()).ok()?;
        // An unreachable task does not count as lost work, since giving up on such a task is the purpose of a retry.
        let tasks = preview.stopped.into_iter().chain(preview.discarded);
        let running: BTreeSet<String> =
            tasks.filter(|task| task.state != TaskState::Unreachable).map(|task| task.step).collect();
        let repeated = preview.repeated.into_iter().map(|work| work.step);
        let succeeded: BTreeSet<String> = repeated.filter(|step| !running.contains(step)).collect();
        if running.is_empty() && succeeded.is_empty() { None } else { Some(Self { running, succeeded }) }
    }

    pub fn steps(&self) -> BTreeSet<&String> {
        self.running.union(&self.succeeded).collect()
    }
}

/// The text is worded to follow "a retry".
impl fmt::Display for LostWork {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut parts = Vec::new();
        for (what, steps) in [("throws away the running", &self.running), ("repeats the finished", &self.succeeded)] {
            if !steps.is_empty() {
                parts.push(format!("{what} work of {}", Vec::from_iter(steps.iter().cloned()).join(", ")));
            }
        }
        f.write_str(&parts.join(", and "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::stored_job;

    #[test]
    fn a_retry_names_the_work_that_it_throws_away() {
        let spec = "steps: [{name: sweep, script: x, array: {count: 2, maxFailed: 1}}, {name: train, script: x},
                            {name: report, script: x}]";
        for (phases, has_failed_index, from, expected) in [
            ("+x.", false, None, ""),
            ("+r.", true, None, "throws away the running work of train"),
            ("++r", true, None, "throws away the running work of report, and repeats the finished work of train"),
            ("++x", true, None, "repeats the finished work of train"),
            ("+++", false, Some("train"), "repeats the finished work of report, train"),
        ] {
            let mut job = stored_job(spec, phases);
            if has_failed_index {
                job.status.as_mut().unwrap().steps[0].failed_indexes.insert(1);
            }
            let lost = LostWork::of_retry(&job, from).map(|lost| lost.to_string());
            assert_eq!(lost.unwrap_or_default(), expected, "{phases}");
        }
    }
}
