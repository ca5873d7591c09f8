//! Finds the steps that a change to a ConfigMap would reach. A step reads its ConfigMaps at each launch, and no digest
//! covers them, so the controller would not notice the change.

use std::collections::BTreeSet;

use gpujob_core::model::objects::JobObject;
use gpujob_core::model::references::ReferenceKind;
use gpujob_core::plan::policy::Policy;
use gpujob_core::plan::{Plan, StepPlan, references};

/// The first of the `changed` ConfigMaps that the step uses.
pub fn used_by(step: &StepPlan, changed: &BTreeSet<&str>) -> Option<String> {
    let config_maps = references::wanted(step).into_iter().filter(|(kind, _)| *kind == ReferenceKind::ConfigMap);
    config_maps.map(|(_, name)| name).find(|name| changed.contains(name.as_str()))
}

/// Refuses the change if it would reach a step of a job that this command does not submit. The jobs of a GpuCronJob or a
/// GpuService are meant to follow their ConfigMaps.
pub fn check_other_job(other: &JobObject, changed: &BTreeSet<&str>) -> Result<(), String> {
    let (Ok(spec), Ok(status)) = (&other.spec, &other.status) else { return Ok(()) };
    if other.has_ended() || other.deleted.is_some() || other.owner.is_some() {
        return Ok(());
    }
    let Ok(plan) = Plan::new(spec, &other.job, &Policy::unlimited()) else { return Ok(()) };
    let is_finished = |step: &StepPlan| status.steps.iter().any(|own| own.name == step.name && own.is_finished());
    match plan.steps.iter().filter(|step| !is_finished(step)).find_map(|step| used_by(step, changed)) {
        Some(config_map) => Err(format!(
            "this changes the ConfigMap {config_map}, which {0} still has to run with; give the ConfigMap another name, or \
             wait for {0} to end",
            other.job.name
        )),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::stored_job;

    #[test]
    fn only_a_step_that_may_still_be_launched_is_in_the_way() {
        let steps = "steps: [{name: a, script: x, files: [{configMap: code}]}, {name: b, script: x}]";
        for (phases, changed, is_refused) in [
            ("p.", "code", true),
            ("r.", "code", true),
            ("r.", "other", false),
            ("+r", "code", false),
            ("x+", "code", false),
        ] {
            assert_eq!(check_other_job(&stored_job(steps, phases), &[changed].into()).is_err(), is_refused, "{phases}");
        }
    }
}
