//! The plans of the ready steps that have `inputs` or `valuesFrom`, with the values worked out.

use std::sync::Arc;

use super::per_index;
use crate::jobs::summary::step::{Failure, set_failed};
use gpujob_core::api::{JobStatus, Reason, StepPhase};
use gpujob_core::model::time::Moment;
use gpujob_core::plan::binding::{self, MAX_VALUES_OF_JOB};
use gpujob_core::plan::{Plan, StepPlan, size_mismatch};

/// Each step's values are worked out once, since an array launches many times. The plans are few, so they are a list.
#[derive(Default)]
pub struct Bindings {
    plans: Vec<Arc<StepPlan>>,
}

impl Bindings {
    /// The plan to launch the step with. Gives `None` if the step needs values and has not been given them.
    pub fn get<'a>(&'a self, step: &'a Arc<StepPlan>) -> Option<&'a Arc<StepPlan>> {
        let has_expressions = step.expressions.as_ref().is_some_and(|expressions| expressions.has_values_to_bind());
        if has_expressions || step.awaits_values() {
            return self.plans.iter().find(|bound| bound.name == step.name);
        }
        Some(step)
    }

    /// Returns the plan to launch a ready step with, and works out its values if needed. If that fails, the step fails.
    /// `lines` are needed if `get` gives `None` for an array whose values are those of an artifact.
    pub fn bind(
        &mut self,
        status: &mut JobStatus,
        plan: &Plan,
        position: usize,
        lines: Option<Arc<[String]>>,
        now: Moment,
    ) -> Option<Arc<StepPlan>> {
        let bound = match self.get(&plan.steps[position]) {
            Some(known) => Ok(known.clone()),
            None => bind_step(status, plan, position, lines).inspect(|bound| self.plans.push(bound.clone())),
        };
        match bound.and_then(|bound| check_sources(status, plan, position).map(|()| bound)) {
            Ok(bound) => Some(bound),
            // A step with a live task does not fail yet. That task was launched with good values, and its result
            // counts.
            Err(_) if status.steps[position].has_tasks_under_way() => None,
            Err(Failure { reason, detail }) => {
                let message = format!("{} cannot run: {detail}", plan.steps[position].name);
                set_failed(&mut status.steps[position], reason, &message, now);
                None
            }
        }
    }

    pub fn forget_finished(&mut self, status: &JobStatus) {
        self.plans.retain(|bound| status.steps.iter().any(|step| !step.is_finished() && step.name == bound.name));
        self.plans.shrink_to_fit();
    }
}

/// Also records the size of an array whose values have just become known.
fn bind_step(
    status: &mut JobStatus,
    plan: &Plan,
    position: usize,
    lines: Option<Arc<[String]>>,
) -> Result<Arc<StepPlan>, Failure> {
    let failure = |detail| Failure { reason: Reason::ExpressionFailed, detail };
    let step_plan = &plan.steps[position];
    let bound = binding::bind(step_plan, &status.steps, lines).map_err(|error| failure(error.to_string()))?;
    if let Some(array) = bound.array()
        && status.steps[position].array_size.is_none()
    {
        let with_values = status.steps.iter().filter(|step| step.values_hash.is_some());
        let others: usize = with_values.filter_map(|step| step.array_size).map(|size| size as usize).sum();
        if others + array.values.len() > MAX_VALUES_OF_JOB {
            return Err(failure(format!(
                "array.valuesFrom takes the job's arrays past {MAX_VALUES_OF_JOB} values; split the job"
            )));
        }
        let step = &mut status.steps[position];
        step.array_size = Some(array.size);
        step.values_hash = array.values_hash(array.size);
    }
    Ok(Arc::new(bound))
}

/// Checks that the array is as large as its `perIndex` sources. Planning cannot check a size that comes from outputs.
fn check_sources(status: &JobStatus, plan: &Plan, position: usize) -> Result<(), Failure> {
    let step = &status.steps[position];
    for source in per_index::sources(plan, position).iter().map(|source| &status.steps[source]) {
        if let (Some(own), Some(other)) = (step.array_size, source.array_size)
            && own != other
            && source.phase != StepPhase::Skipped
        {
            let detail = size_mismatch(&step.name, own, &source.name, other);
            return Err(Failure { reason: Reason::ArraySizeMismatch, detail });
        }
    }
    Ok(())
}
