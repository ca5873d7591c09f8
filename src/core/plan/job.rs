//! The plan of a whole job.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::branches;
use super::graph::{Graph, MAX_STEPS};
use super::policy::Policy;
use super::result_checks;
use super::step::StepPlan;
use super::step_planner::plan_steps;
use super::workspace::WorkspacePlan;
use crate::api::{After, FieldError, GpuJobSpec, InField, MAX_FAILED};
use crate::model::amounts::{Amounts, CustomAmounts};
use crate::model::demand::Shape;
use crate::model::digest::ContentDigest;
use crate::model::ids::JobRef;
use crate::model::time::seconds;

/// Bounds the work of planning, since the defaults are checked and digested again for each step.
const MAX_DEFAULTS_TIMES_STEPS: usize = 12 << 20;
/// Limits the downloads with `once`, since each takes room in status.
const MAX_DOWNLOADS_ONCE: usize = 128;
/// Limits the digests of artifacts, and of the artifacts that steps use, since status has them.
const MAX_BYTES_OF_DIGESTS: usize = 64 << 10;
const MAX_AFTER: usize = 100;

#[derive(Debug)]
pub struct Plan {
    pub steps: Vec<Arc<StepPlan>>,
    pub graph: Graph,
    pub workspace: Option<WorkspacePlan>,
    /// For a job with a volume, what its one agent must have to run every step.
    pub envelope: Option<Shape>,
    /// Each job only once.
    pub after: Vec<After>,
    pub priority: i32,
    pub preemptible: bool,
    pub suspend: bool,
    pub deadline: Option<Duration>,
    pub run_id: Option<String>,
    pub retry_id: Option<String>,
    /// The positions of the steps from which a new `retry_id` runs the job again.
    pub retry_from: Vec<usize>,
}

impl Plan {
    /// Stops at the first error, which names the field and the fix.
    pub fn new(spec: &GpuJobSpec, job: &JobRef, policy: &Policy) -> Result<Self, FieldError> {
        if !(1..=MAX_STEPS).contains(&spec.steps.len()) {
            return Err(FieldError::new("spec.steps", format!("must list 1 to {MAX_STEPS} steps")));
        }
        check_size_of_defaults(spec)?;
        if let Some(upload) = &spec.upload {
            upload.parse::<ContentDigest>().in_field("spec.upload")?;
        }
        let workspace = spec.workspace.as_ref().map(|written| WorkspacePlan::new(written, job, policy)).transpose()?;
        let graph = Graph::new(&spec.steps)?;
        let steps = plan_steps(spec, &graph, &job.namespace, policy, workspace.as_ref())?;
        branches::check(&steps, &graph)?;
        result_checks::check(&spec.steps, &steps, &graph, &job.name, policy)?;
        let has_volume = matches!(workspace, Some(WorkspacePlan::Volume { .. }));
        let plan = Self {
            envelope: has_volume.then(|| envelope(&steps)),
            steps,
            graph,
            workspace,
            after: plan_after(spec, job)?,
            priority: spec.priority.unwrap_or(0),
            preemptible: spec.preemptible.unwrap_or(false),
            suspend: spec.suspend.unwrap_or(false),
            deadline: spec.active_deadline_seconds.map(seconds),
            run_id: spec.run_id.clone(),
            retry_id: spec.retry_id.clone(),
            retry_from: retry_from(spec)?,
        };
        plan.check_status_limits()?;
        Ok(plan)
    }

    pub fn step(&self, name: &str) -> Option<&Arc<StepPlan>> {
        self.steps.iter().find(|step| step.name == name)
    }

    pub fn position(&self, step: &str) -> Option<usize> {
        self.steps.iter().position(|own| own.name == step)
    }

    /// The job that `workspace.from` names.
    pub fn lender(&self) -> Option<&str> {
        match &self.workspace {
            Some(WorkspacePlan::Borrowed(name)) => Some(name),
            _ => None,
        }
    }

    /// Whether the spec puts anything into the working directory, besides the scripts of steps.
    pub fn brings_files(&self) -> bool {
        self.steps.iter().any(|step| {
            let has_links = step.workspace_contribution().linked_mounts().next().is_some();
            step.upload.is_some() || !step.files.is_empty() || !step.fetch.is_empty() || has_links
        })
    }

    /// The `downloads::identity` of each download with `once`.
    pub fn downloads_once(&self) -> BTreeSet<String> {
        self.steps.iter().flat_map(|step| step.downloads_once()).collect()
    }

    /// Limits, over all steps together, the things that take room in status.
    fn check_status_limits(&self) -> Result<(), FieldError> {
        let max_failed: u32 = self.steps.iter().filter_map(|step| step.array()).map(|array| array.max_failed).sum();
        if max_failed > MAX_FAILED {
            let message = format!("array.maxFailed may add up to {MAX_FAILED} at most");
            return Err(FieldError::with_colon("spec.steps", message));
        }
        if self.downloads_once().len() > MAX_DOWNLOADS_ONCE {
            let message = format!("at most {MAX_DOWNLOADS_ONCE} downloads may have once; pack them into archives");
            return Err(FieldError::with_colon("spec.steps", message));
        }
        if self.steps.iter().map(|step| step.results().status_bytes()).sum::<usize>() > MAX_BYTES_OF_DIGESTS {
            let message = format!(
                "the digests of artifacts and uses would take more than {} KiB of status; name whole folders, shorten \
                 the paths, or split the job",
                MAX_BYTES_OF_DIGESTS >> 10
            );
            return Err(FieldError::with_colon("spec.steps", message));
        }
        Ok(())
    }
}

fn plan_after(spec: &GpuJobSpec, job: &JobRef) -> Result<Vec<After>, FieldError> {
    let written = spec.after.as_deref().unwrap_or_default();
    if written.len() > MAX_AFTER {
        return Err(FieldError::new("spec.after", format!("must list {MAX_AFTER} jobs at most")));
    }
    for (index, after) in written.iter().enumerate() {
        let field = format!("spec.after[{index}].job");
        if after.job == job.name {
            return Err(FieldError::new(
                field,
                format!("is {}, this job itself; name another, or remove it", job.name),
            ));
        }
        if written[..index].iter().any(|earlier| earlier.job == after.job) {
            return Err(FieldError::new(field, format!("repeats {}; name each job once", after.job)));
        }
    }
    Ok(written.to_vec())
}

fn retry_from(spec: &GpuJobSpec) -> Result<Vec<usize>, FieldError> {
    let Some(names) = &spec.retry_from else { return Ok(Vec::new()) };
    let position_of = |name: &str| {
        spec.steps.iter().position(|step| step.name == name).ok_or_else(|| {
            FieldError::new("spec.retryFrom", format!("is {name:?}, which is no step; name one, or remove it"))
        })
    };
    names.split(',').map(str::trim).map(position_of).collect()
}

fn check_size_of_defaults(spec: &GpuJobSpec) -> Result<(), FieldError> {
    let bytes = serde_json::to_vec(&spec.defaults).map_or(0, |json| json.len());
    // A group counts as a step, since the defaults are merged into each group too.
    let steps: usize = spec.steps.iter().map(|step| step.groups.as_ref().map_or(1, |groups| groups.len().max(1))).sum();
    let limit = MAX_DEFAULTS_TIMES_STEPS / steps;
    if bytes > limit {
        let message = format!(
            "takes {} KiB, and with {steps} steps it may take {} KiB; set on each step only what it needs, or download large \
             content with fetch",
            bytes.div_ceil(1024),
            limit / 1024
        );
        return Err(FieldError::new("spec.defaults", message));
    }
    Ok(())
}

/// The most of each resource that any step needs, with the placement rules of all steps.
fn envelope(steps: &[Arc<StepPlan>]) -> Shape {
    let mut need = Amounts::default();
    let mut custom = CustomAmounts::new();
    let mut rules = Vec::new();
    let mut known_rules = BTreeSet::new();
    for step in steps {
        need = need.most_of(step.shape.need);
        for (name, &amount) in &step.shape.custom {
            let largest = custom.entry(name.clone()).or_default();
            *largest = amount.max(*largest);
        }
        rules.extend(step.shape.rules.iter().filter(|rule| known_rules.insert(*rule)).cloned());
    }
    Shape { need, custom, rules: Arc::new(rules) }
}
