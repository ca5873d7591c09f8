//! The work that a watcher waits for. If an edit replaces that work, the job's result is no longer the awaited one.

use gpujob_core::api::GpuJobSpec;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::objects::JobObject;
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;

#[derive(Clone)]
pub struct Awaited {
    pub job: JobRef,
    /// The latest generation that is known to have the awaited work.
    generation: i64,
    /// The spec that was applied, or first seen. `None` if this program cannot decode it.
    spec: Option<GpuJobSpec>,
}

impl Awaited {
    pub fn new(object: &JobObject) -> Self {
        Self { job: object.job.clone(), generation: object.generation, spec: object.spec.clone().ok() }
    }

    pub fn created(job: JobRef, spec: GpuJobSpec) -> Self {
        Self { job, generation: 1, spec: Some(spec) }
    }

    /// Suspending, resuming, adding steps and the like do not count as replacing the work.
    pub fn why_replaced(&mut self, latest: &JobObject) -> Option<String> {
        if latest.generation > self.generation {
            let (Some(awaited), Ok(edited)) = (&self.spec, &latest.spec) else {
                return Some("it has fields that this program does not know".into());
            };
            if let Some(difference) = difference_in_work(awaited, edited, &self.job) {
                return Some(difference);
            }
            self.generation = latest.generation;
        }
        let (awaited, edited, status) = (self.spec.as_ref()?, latest.spec.as_ref().ok()?, latest.status.as_ref().ok()?);
        // A runId or retryId that is removed before the controller has seen it runs nothing. The job then keeps its
        // earlier result, which is not the awaited one.
        let is_withdrawn = |asked: &Option<String>, now: &Option<String>, seen: &Option<String>| {
            asked.is_some() && now.is_none() && seen != asked
        };
        let has_lost_request = is_withdrawn(&awaited.run_id, &edited.run_id, &status.run_id)
            || awaited.retry_from.is_some() && is_withdrawn(&awaited.retry_id, &edited.retry_id, &status.retry_id);
        (latest.has_ended() && has_lost_request).then(|| "the request to run it again was taken back".into())
    }
}

fn difference_in_work(awaited: &GpuJobSpec, edited: &GpuJobSpec, job: &JobRef) -> Option<String> {
    let is_new = |before: &Option<String>, after: &Option<String>| after.is_some() && after != before;
    if edited.upload != awaited.upload {
        return Some("it has another upload".into());
    }
    if edited.parameters != awaited.parameters {
        return Some("it has other parameters".into());
    }
    if is_new(&awaited.run_id, &edited.run_id) {
        return Some("it was started over".into());
    }
    if is_new(&awaited.retry_id, &edited.retry_id)
        && let Some(from) = &edited.retry_from
    {
        return Some(format!("it was started again from {from}"));
    }
    // An invalid edit does not count as other work. The job then fails, and a failure misleads nobody.
    let edited = Plan::new(edited, job, &Policy::unlimited()).ok()?;
    let Ok(awaited) = Plan::new(awaited, job, &Policy::unlimited()) else { return Some("it has other steps".into()) };
    let changed = (0..awaited.steps.len()).find(|position| !has_same_step(&awaited, *position, &edited))?;
    Some(format!("its step {} was changed or removed", awaited.steps[changed].name))
}

/// An array that has only grown at its end counts as the same step, since all awaited indexes still run.
fn has_same_step(awaited: &Plan, position: usize, edited: &Plan) -> bool {
    let step = &awaited.steps[position];
    let Some(edited_position) = edited.position(&step.name) else { return false };
    let edited_step = &edited.steps[edited_position];
    let needs = |plan: &Plan, position| {
        let mut names = Vec::from_iter(plan.graph.node(position).needs.iter().map(|at| plan.steps[at].name.clone()));
        names.sort();
        names
    };
    let has_all_indexes = match (step.array(), edited_step.array()) {
        (Some(array), Some(edited)) => array.size <= edited.size && edited.values.starts_with(&array.values),
        _ => true,
    };
    step.work_hash == edited_step.work_hash
        && has_all_indexes
        && needs(awaited, position) == needs(edited, edited_position)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{stored_job, upload};

    const A: &str = "{name: a, script: x, array: {values: [p, q]}}";
    const B: &str = "{name: b, script: x}";

    fn why_replaced(awaited: &str, edited: &str, phases: &str) -> Option<String> {
        let mut latest = JobObject { generation: 2, ..stored_job(edited, phases) };
        latest.status.as_mut().unwrap().observed_generation = 2;
        Awaited::new(&stored_job(awaited, "r.")).why_replaced(&latest)
    }

    #[test]
    fn only_an_edit_that_changes_or_restarts_the_work_replaces_it() {
        let job = format!("steps: [{A}, {B}]");
        for (edited, is_replaced) in [
            (format!("{job}, suspend: true, priority: 1, retryId: r"), false),
            (format!("{job}, defaults: {{timeoutSeconds: 9}}"), false),
            (format!("steps: [{A}, {B}, {{name: c, script: x}}]"), false),
            (job.replace("p, q", "p, q, r"), false),
            (job.replace("p, q", "p, r"), true),
            (job.replace("b, script: x", "b, script: y"), true),
            (format!("steps: [{A}]"), true),
            (format!("steps: [{B}, {A}]"), true),
            (format!("{job}, {}", upload(1)), true),
            (format!("{job}, parameters: {{lr: '1'}}"), true),
            (format!("{job}, runId: r"), true),
            (format!("{job}, retryId: r, retryFrom: a"), true),
        ] {
            assert_eq!(why_replaced(&job, &edited, "r..").is_some(), is_replaced, "{edited}");
        }
    }

    #[test]
    fn a_request_that_was_removed_before_the_controller_saw_it_has_no_result() {
        let job = format!("steps: [{A}, {B}]");
        let why = why_replaced(&format!("{job}, retryId: r, retryFrom: a"), &job, "++");
        assert_eq!(why.as_deref(), Some("the request to run it again was taken back"));
    }
}
