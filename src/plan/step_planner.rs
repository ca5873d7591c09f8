//! Turns one step of a spec into its plan.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::expression::Compiler;
use super::policy::Policy;
use super::settings::Settings;
use super::step::{Action, ArrayPlan, StepKind, StepPlan};
use super::step_expressions::StepExpressions;
use super::validation::{check_no_nul, check_planned_step, normalise_settings};
use super::workspace::WorkspacePlan;
use super::{digest, resources, variables};
use crate::api::{Array, EnvVar, FieldError, MAX_FAILED, MAX_INDEXES, Step};
use crate::model::demand::Shape;
use crate::model::ids::is_dns_label;
use crate::model::patterns::Patterns;
use crate::model::time::seconds;

const DEFAULT_GRACE_SECONDS: u32 = 30;

/// Holds what all the steps of a job have in common.
pub struct StepPlanner<'a> {
    pub namespace: &'a str,
    pub policy: &'a Policy,
    pub workspace: Option<&'a WorkspacePlan>,
    pub upload: Option<&'a str>,
    /// `spec.defaults`, already checked and normalised.
    pub defaults: Settings,
    pub patterns: Patterns,
    pub compiler: Compiler<'a>,
}

impl<'a> StepPlanner<'a> {
    pub fn plan(&mut self, position: usize, step: &'a Step) -> Result<StepPlan, FieldError> {
        let path = &format!("spec.steps[{position}]");
        if !is_dns_label(&step.name) {
            let message = "must be 1 to 63 lower-case letters, digits and dashes";
            return Err(FieldError::new(format!("{path}.name"), message));
        }
        let own = normalise_settings(path, step.settings.clone(), self.namespace, self.policy, &mut self.patterns)?;
        let settings = Settings::merge(self.defaults.clone(), own);

        let action = plan_action(path, step, settings.image.is_some())?;
        let rules = settings.selector.into_values().chain(settings.constraints).collect();
        let resources = resources::parse(path, &settings.resources)?;
        let mut expressions =
            StepExpressions::new(step, position, &mut self.compiler).map_err(|error| error.within(path))?;
        let constant_values = expressions.evaluate_constants().map_err(|error| error.within(path))?;
        let kind = plan_kind(path, step, constant_values)?;
        let retries = settings.retries.unwrap_or_default();
        let max_memory_mib = resources::mebibytes(&format!("{path}.retries.maxMemory"), &retries.max_memory)?;
        let run_as_user = settings.run_as_user.as_deref();

        let mut plan = StepPlan {
            name: step.name.clone(),
            when: step.when.unwrap_or_default(),
            action,
            shape: Shape { need: resources.need, custom: resources.custom, rules: Arc::new(rules) },
            kind,
            shared_memory_mib: resources.shared_memory_mib,
            image: settings.image,
            image_pull_policy: settings.image_pull_policy,
            image_pull_secret: settings.image_pull_secret,
            env: sorted_by_name(&settings.env),
            env_from: settings.env_from,
            files: settings.files,
            fetch: settings.fetch,
            volumes: settings.volumes,
            expressions: if expressions.is_empty() { None } else { Some(Arc::new(expressions)) },
            outputs: plan_outputs(path, step)?,
            workspace: self.workspace.cloned(),
            upload: self.upload.map(Into::into),
            user: run_as_user.unwrap_or(self.policy.task_user(self.namespace)).into(),
            timeout: settings.timeout_seconds.map(seconds),
            // A warning in the defaults is for the steps that have a time limit.
            warning: settings.timeout_seconds.and(settings.warning),
            idle_timeout: settings.idle_timeout_seconds.map(seconds),
            queue_timeout: settings.queue_timeout_seconds.map(seconds),
            grace: seconds(settings.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS)),
            retries,
            max_memory_mib,
            work_hash: String::new(),
            settings_hash: String::new(),
        };
        plan.work_hash = digest::work_hash(step, &plan, run_as_user);
        plan.settings_hash = digest::settings_hash(&plan);
        check_planned_step(path, step, &plan)?;
        Ok(plan)
    }
}

/// The last variable of a name wins, so the step's own replace those of the defaults.
fn sorted_by_name(variables: &[Arc<EnvVar>]) -> Vec<Arc<EnvVar>> {
    let by_name: BTreeMap<&str, &Arc<EnvVar>> =
        variables.iter().map(|variable| (variable.name.as_str(), variable)).collect();
    by_name.into_values().cloned().collect()
}

fn plan_action(path: &str, step: &Step, has_image: bool) -> Result<Action, FieldError> {
    check_no_nul(&format!("{path}.script"), &step.script)?;
    check_no_nul(&format!("{path}.command"), step.command.iter().flatten())?;
    check_no_nul(&format!("{path}.args"), step.args.iter().flatten())?;
    let args = step.args.clone().unwrap_or_default();

    if let Some(script) = &step.script {
        if step.command.is_some() || !args.is_empty() {
            return Err(FieldError::new(path, "must have either script, or command and args, not both"));
        }
        return Ok(Action::Script(script.clone()));
    }
    if let Some(command) = &step.command {
        if command.first().is_none_or(|program| program.is_empty() || program.starts_with('-')) {
            return Err(FieldError::new(format!("{path}.command"), "must start with a program's name"));
        }
        return Ok(Action::Command([command.clone(), args].concat()));
    }
    if has_image {
        return Ok(Action::Entrypoint(args));
    }
    Err(FieldError::new(path, "has nothing to run; set script, command or image"))
}

fn plan_outputs(path: &str, step: &Step) -> Result<Vec<String>, FieldError> {
    let mut names = BTreeSet::new();
    for (index, name) in step.outputs.iter().flatten().enumerate() {
        let field = format!("{path}.outputs[{index}]");
        variables::check_value_name(name).map_err(|problem| FieldError::with_colon(&field, problem))?;
        if !names.insert(name.clone()) {
            return Err(FieldError::new(field, format!("repeats {name}; name each output once")));
        }
    }
    Ok(names.into_iter().collect())
}

/// A step with both `nodes` and `array` is refused later, with the other checks of `nodes`.
fn plan_kind(path: &str, step: &Step, constant_values: Option<Vec<String>>) -> Result<StepKind, FieldError> {
    let array = match &step.array {
        Some(array) => Some(plan_array(path, array, constant_values)?),
        None => None,
    };
    Ok(match (step.nodes, array) {
        (Some(nodes), _) => StepKind::Gang { nodes },
        (None, Some(array)) => StepKind::Array(array),
        (None, None) => StepKind::Single,
    })
}

/// `constant_values` are those of a `valuesFrom` that uses only parameters.
fn plan_array(path: &str, array: &Array, constant_values: Option<Vec<String>>) -> Result<ArrayPlan, FieldError> {
    let values = array.values.clone().or(constant_values).unwrap_or_default();
    check_no_nul(&format!("{path}.array.values"), &values)?;
    let size = match (array.size(), &array.values_from) {
        (Some(size @ 1..=MAX_INDEXES), None) => size,
        (None, Some(_)) if array.count.is_none() => values.len() as u32,
        _ => {
            let message = format!("must have either count, up to {MAX_INDEXES}, or values, or else valuesFrom");
            return Err(FieldError::new(format!("{path}.array"), message));
        }
    };
    let max_failed = array.max_failed.unwrap_or(0).min(MAX_FAILED);
    Ok(ArrayPlan { size, values: values.into(), parallelism: array.parallelism(), max_failed })
}
