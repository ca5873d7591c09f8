//! Checks that the parts of a step go together, once the step has its defaults and its workspace.

use super::step::StepPlan;
use super::workspace::WorkspacePlan;
use super::{downloads, paths, program, references};
use crate::api::{FieldError, Group, InField, MAX_GROUPS, MAX_NODES, OnTimeout, Step};
use crate::model::ids::is_dns_label;
use crate::model::references::References;

pub fn check_planned_step(path: &str, step: &Step, plan: &StepPlan) -> Result<(), FieldError> {
    if !plan.outputs.is_empty() && plan.first_worker().is_entrypoint() {
        return Err(FieldError::new(path, "runs its image's entrypoint, which cannot have outputs; set command"));
    }
    check_time_limit(path, step, plan)?;
    check_python(path, plan)?;
    for (index, task) in plan.task_plans().enumerate() {
        let task_path = if step.groups.is_some() { &format!("{path}.groups[{index}]") } else { path };
        check_task(task_path, task)?;
        if task.membership.is_some() || task.array().is_some() {
            task.workspace_contribution().check_for_several_tasks(path)?;
        }
        for name in plan.expressions.iter().flat_map(|expressions| expressions.input_names()) {
            task.check_variable(name).map_err(|problem| FieldError::with_colon(format!("{path}.inputs"), problem))?;
        }
    }
    check_launch_size(plan).in_field(path)
}

fn check_python(path: &str, plan: &StepPlan) -> Result<(), FieldError> {
    let problem = if plan.python.is_none() {
        return Ok(());
    } else if plan.task_plans().any(StepPlan::is_entrypoint) {
        "runs its image's entrypoint, which cannot be given a Python environment; set command, or python: {}"
    } else if plan.task_plans().any(|task| task.image != plan.first_worker().image) {
        "has groups with different images, which cannot share a Python environment; give all one image, or set python: {}"
    } else {
        return Ok(());
    };
    Err(FieldError::new(path, problem))
}

fn check_task(path: &str, plan: &StepPlan) -> Result<(), FieldError> {
    if plan.is_entrypoint() && (plan.workspace.is_some() || !plan.files.is_empty()) {
        let message = "runs its image's entrypoint, which cannot be given a workspace or files; set command";
        return Err(FieldError::new(path, message));
    }
    if plan.is_entrypoint() && plan.warning.is_some() {
        return Err(FieldError::new(path, "runs its image's entrypoint, which cannot be sent a warning; set command"));
    }
    if plan.is_entrypoint() {
        for fetch in &plan.fetch {
            let name = fetch.output_file.clone().or(downloads::name_from_url(&fetch.uri).ok()).unwrap_or_default();
            paths::check_free_in_sandbox(&name).in_field(&format!("{path}.fetch"))?;
        }
        for volume in &plan.volumes {
            paths::check_free_in_sandbox(&volume.mount_path).in_field(&format!("{path}.volumes"))?;
        }
    }
    for variable in &plan.env {
        plan.check_variable(&variable.name)
            .map_err(|problem| FieldError::with_colon(format!("{path}.env"), problem))?;
    }
    Ok(())
}

fn check_time_limit(path: &str, step: &Step, plan: &StepPlan) -> Result<(), FieldError> {
    let own = &step.settings;
    let Some(timeout) = plan.timeout else {
        if own.warning.is_some() {
            return Err(FieldError::new(
                format!("{path}.warning"),
                "needs a time limit to warn of; set timeoutSeconds",
            ));
        }
        if own.retries.as_ref().is_some_and(|retries| retries.on_timeout == Some(OnTimeout::Continue)) {
            return Err(FieldError::new(format!("{path}.retries.onTimeout"), "needs a time limit; set timeoutSeconds"));
        }
        return Ok(());
    };
    let Some(warning) = plan.warning else { return Ok(()) };
    if u64::from(warning.seconds) >= timeout.as_secs() {
        let place = if own.warning.is_some() { path } else { "spec.defaults" };
        let message = format!(
            "is {}, and {} has a timeoutSeconds of {}; make it shorter than that",
            warning.seconds,
            plan.name,
            timeout.as_secs()
        );
        return Err(FieldError::new(format!("{place}.warning.seconds"), message));
    }
    Ok(())
}

pub fn check_gang(path: &str, step: &Step, workspace: Option<&WorkspacePlan>) -> Result<(), FieldError> {
    let name = match (step.nodes, &step.groups) {
        (None, None) if step.same_attribute.is_some() => {
            return Err(FieldError::new(format!("{path}.sameAttribute"), "needs nodes or groups; remove it"));
        }
        (None, None) => return Ok(()),
        (Some(nodes), None) if step.array.is_some() || !(1..=MAX_NODES).contains(&nodes) => {
            let message = format!("must be 1 to {MAX_NODES}, and does not go with array");
            return Err(FieldError::new(format!("{path}.nodes"), message));
        }
        (Some(_), None) => "nodes",
        (_, Some(groups)) => {
            check_groups(&format!("{path}.groups"), step, groups)?;
            "groups"
        }
    };
    workspace.map_or(Ok(()), |workspace| workspace.check_gang(path, name))
}

fn check_groups(field: &str, step: &Step, groups: &[Group]) -> Result<(), FieldError> {
    if step.array.is_some() || step.nodes.is_some() {
        return Err(FieldError::new(field, "go with neither array nor nodes; give each group a count"));
    }
    if !(1..=MAX_GROUPS).contains(&groups.len()) {
        return Err(FieldError::new(field, format!("must list 1 to {MAX_GROUPS} groups")));
    }
    for (index, group) in groups.iter().enumerate() {
        let problem = if !is_dns_label(&group.name) {
            "must be 1 to 63 lower-case letters, digits and dashes".into()
        } else if group.name == "rank" {
            "cannot be rank, since GPUJOB_GROUP_RANK is taken; choose another name".into()
        } else if groups[..index].iter().any(|earlier| earlier.name == group.name) {
            format!("repeats {:?}; give each group its own", group.name)
        } else {
            continue;
        };
        return Err(FieldError::new(format!("{field}[{index}].name"), problem));
    }
    if groups.iter().any(|group| group.count() == 0) || step.gang_size().is_some_and(|size| size > MAX_NODES) {
        return Err(FieldError::new(
            field,
            format!("must each have a count of 1 or more, and {MAX_NODES} in all at most"),
        ));
    }
    if groups.iter().all(|group| group.helper == Some(true)) {
        return Err(FieldError::new(field, "are all helpers, so nothing would end the step; remove helper from one"));
    }
    Ok(())
}

/// Secrets and ConfigMaps have not been read yet, so this counts only what is written in the spec.
pub fn check_launch_size(plan: &StepPlan) -> Result<(), String> {
    program::check_size(plan, &references::resolve(plan, &References::new())?.inputs)
}
