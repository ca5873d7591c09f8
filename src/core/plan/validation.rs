//! The checks of a step that the CRD's schema cannot make: first of each block of settings, then of the planned step.

use super::nul::check_no_nul;
use super::policy::Policy;
use super::settings::Settings;
use super::step::{GangPlan, StepPlan};
use super::workspace::{WORKSPACE_IS_FIXED, WorkspacePlan};
use super::{downloads, paths, program, references, resources, variables};
use crate::api::{
    EnvVar, Fetch, FieldError, File, Group, MAX_GROUPS, MAX_NODES, OnTimeout, Step, StepSettings, Volume,
};
use crate::model::ids::is_dns_label;
use crate::model::patterns::Patterns;
use crate::model::references::References;

/// Checks one block of settings and normalises its paths. This comes before the merge with the defaults, so that an
/// error names the place where the value was written.
pub fn normalise_settings(
    path: &str,
    mut settings: StepSettings,
    namespace: &str,
    policy: &Policy,
    patterns: &mut Patterns,
) -> Result<Settings, FieldError> {
    if let Some(resources) = &settings.resources {
        resources::parse(path, resources)?;
    }
    if let Some(user) = &settings.run_as_user {
        check_user(path, user, namespace, policy)?;
    }
    if let Some(image) = &settings.image {
        check_image(path, image)?;
    }
    for (index, variable) in settings.env.iter().flatten().enumerate() {
        check_env_var(&format!("{path}.env[{index}]"), variable)?;
    }
    for (index, file) in settings.files.iter_mut().flatten().enumerate() {
        normalise_file(&format!("{path}.files[{index}]"), file)?;
    }
    for (index, fetch) in settings.fetch.iter_mut().flatten().enumerate() {
        normalise_fetch(&format!("{path}.fetch[{index}]"), fetch, namespace, policy)?;
    }
    for (index, volume) in settings.volumes.iter_mut().flatten().enumerate() {
        normalise_volume(&format!("{path}.volumes[{index}]"), volume, namespace, policy)?;
    }
    Settings::new(path, settings, patterns)
}

fn check_user(path: &str, user: &str, namespace: &str, policy: &Policy) -> Result<(), FieldError> {
    if !policy.allows_user(namespace, user) {
        let message = format!(
            "is not allowed; the controller needs --allow-user {namespace}={user}, and then the job a new spec.retryId"
        );
        return Err(FieldError::new(format!("{path}.runAsUser"), message));
    }
    Ok(())
}

fn check_image(path: &str, image: &str) -> Result<(), FieldError> {
    // An agent's registry may be a folder, and the image's name is then a path that must not lead out of it.
    if image.contains("..") || image.starts_with('/') {
        return Err(FieldError::new(format!("{path}.image"), "must be an image's name, such as pytorch/pytorch:2.5.1"));
    }
    Ok(())
}

fn check_env_var(path: &str, variable: &EnvVar) -> Result<(), FieldError> {
    variables::check(&variable.name).map_err(|problem| FieldError::with_colon(format!("{path}.name"), problem))?;
    check_no_nul(&format!("{path}.value"), &variable.value)
}

fn normalise_file(path: &str, file: &mut File) -> Result<(), FieldError> {
    if let Some(name) = &mut file.name {
        *name = paths::relative(name).map_err(|problem| FieldError::new(format!("{path}.name"), problem))?;
    }
    Ok(())
}

fn normalise_fetch(path: &str, fetch: &mut Fetch, namespace: &str, policy: &Policy) -> Result<(), FieldError> {
    fetch.uri = paths::fetch_uri(&fetch.uri, namespace, policy)
        .map_err(|problem| FieldError::new(format!("{path}.uri"), problem))?;
    if let Some(name) = &mut fetch.output_file {
        *name = paths::relative(name).map_err(|problem| FieldError::new(format!("{path}.outputFile"), problem))?;
    } else if downloads::name_from_url(&fetch.uri).is_err() {
        return Err(FieldError::new(format!("{path}.uri"), "does not end in a usable file name; set outputFile"));
    }
    Ok(())
}

fn normalise_volume(path: &str, volume: &mut Volume, namespace: &str, policy: &Policy) -> Result<(), FieldError> {
    volume.host_path = paths::allowed(&volume.host_path, namespace, policy)
        .map_err(|problem| FieldError::new(format!("{path}.hostPath"), problem))?;
    volume.mount_path = paths::mount_point(&volume.mount_path)
        .map_err(|problem| FieldError::new(format!("{path}.mountPath"), problem))?;
    Ok(())
}

/// Checks that the parts of a step go together, now that it has the defaults and the workspace.
pub fn check_planned_step(path: &str, step: &Step, plan: &StepPlan) -> Result<(), FieldError> {
    let writer = plan.plan_of_task(plan.gang().map(GangPlan::first_worker));
    if !plan.outputs.is_empty() && writer.is_entrypoint() {
        return Err(FieldError::new(path, "runs its image's entrypoint, which cannot have outputs; set command"));
    }
    if !plan.outputs.is_empty() && step.array.is_some() {
        let message = "an array has no outputs; write its results to the workspace, and read them in a later step";
        return Err(FieldError::with_colon(path, message));
    }
    check_time_limit(path, step, plan)?;
    for (index, task) in plan.task_plans().enumerate() {
        let task_path = if step.groups.is_some() { &format!("{path}.groups[{index}]") } else { path };
        check_task(task_path, task)?;
        check_linked_mounts(path, task)?;
        for name in plan.expressions.iter().flat_map(|expressions| expressions.input_names()) {
            task.check_variable(name).map_err(|problem| FieldError::with_colon(format!("{path}.inputs"), problem))?;
        }
    }
    check_launch_size(path, plan)
}

fn check_task(path: &str, plan: &StepPlan) -> Result<(), FieldError> {
    if plan.is_entrypoint() && (plan.workspace.is_some() || !plan.files.is_empty()) {
        let message = "runs its image's entrypoint, which cannot be given a workspace or files; set command";
        return Err(FieldError::new(path, message));
    }
    if plan.is_entrypoint() && plan.warning.is_some() {
        return Err(FieldError::new(path, "runs its image's entrypoint, which cannot be sent a warning; set command"));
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

/// Checks `nodes`, `groups` and `sameAttribute`.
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
    if matches!(workspace, Some(WorkspacePlan::Volume { .. })) {
        let message = format!(
            "does not go with workspace.size, which is on one agent; remove {name}, or use \
             workspace.sharedPath{WORKSPACE_IS_FIXED}"
        );
        return Err(FieldError::new(format!("{path}.{name}"), message));
    }
    Ok(())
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

/// A link in the shared working directory can lead into the sandbox of only one task.
fn check_linked_mounts(path: &str, plan: &StepPlan) -> Result<(), FieldError> {
    let has_several_tasks = plan.membership.is_some() || plan.array().is_some();
    if has_several_tasks && plan.image.is_none() && !program::linked_mounts(plan).is_empty() {
        let message = "tasks that share a workspace need an absolute mountPath, or an image";
        return Err(FieldError::with_colon(format!("{path}.volumes"), message));
    }
    Ok(())
}

/// Secrets and ConfigMaps have not been read yet, so this counts only what is written in the spec.
pub fn check_launch_size(path: &str, plan: &StepPlan) -> Result<(), FieldError> {
    let resolved = references::resolve(plan, &References::new()).map_err(|problem| FieldError::new(path, problem))?;
    program::check_size(plan, &resolved.inputs).map_err(|problem| FieldError::new(path, problem))
}
