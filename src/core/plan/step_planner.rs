//! Turns the steps of a spec into their plans.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::action::{Action, ActionFields, check_no_nul, plan_action};
use super::binding::MAX_VALUES_OF_JOB;
use super::expression::{Compiler, StepExpressions};
use super::graph::Graph;
use super::policy::Policy;
use super::results::{NO_RESULTS, ResultsPlan};
use super::serving::{Serving, ServingFields};
use super::settings::{self, Settings, SettingsChecker, StepResources};
use super::step::{ArrayPlan, GangPlan, GroupPlan, Membership, StepKind, StepPlan};
use super::validation::{check_gang, check_planned_step};
use super::workspace::WorkspacePlan;
use super::{digest, variables};
use crate::api::{Array, EnvVar, FieldError, GpuJobSpec, Group, MAX_FAILED, MAX_INDEXES, OnFailure, Step};
use crate::model::demand::Shape;
use crate::model::ids::is_dns_label;
use crate::model::patterns::Patterns;
use crate::model::time::seconds;

const DEFAULT_GRACE_SECONDS: u32 = 30;

pub fn plan_steps(
    spec: &GpuJobSpec,
    graph: &Graph,
    namespace: &str,
    policy: &Policy,
    workspace: Option<&WorkspacePlan>,
) -> Result<Vec<Arc<StepPlan>>, FieldError> {
    let mut checker = SettingsChecker { namespace, policy, patterns: Patterns::default() };
    let defaults = checker.check("spec.defaults", spec.defaults.clone().unwrap_or_default())?;
    let compiler = Compiler::new(spec, graph)?;
    let mut planner = StepPlanner {
        workspace,
        graph,
        after_digest: digest::of_after(spec),
        upload: spec.upload.as_deref(),
        defaults,
        checker,
        compiler,
    };

    let mut names = BTreeSet::new();
    let mut steps = Vec::new();
    let mut values = 0;
    for (index, step) in spec.steps.iter().enumerate() {
        let path = format!("spec.steps[{index}]");
        if !names.insert(&step.name) {
            let message = format!("repeats {:?}; give each step its own", step.name);
            return Err(FieldError::new(format!("{path}.name"), message));
        }
        let plan = planner.plan(&path, index, step)?;
        values += plan.array().map_or(0, |array| array.values.len());
        if values > MAX_VALUES_OF_JOB {
            let message = format!("takes the job's arrays past {MAX_VALUES_OF_JOB} values; split the job");
            return Err(FieldError::new(format!("{path}.array"), message));
        }
        steps.push(Arc::new(plan));
    }
    Ok(steps)
}

struct StepPlanner<'a> {
    workspace: Option<&'a WorkspacePlan>,
    graph: &'a Graph,
    after_digest: Option<String>,
    upload: Option<&'a str>,
    defaults: Settings,
    checker: SettingsChecker<'a>,
    compiler: Compiler<'a>,
}

impl<'a> StepPlanner<'a> {
    fn plan(&mut self, path: &str, position: usize, step: &'a Step) -> Result<StepPlan, FieldError> {
        if !is_dns_label(&step.name) {
            let message = "must be 1 to 63 lower-case letters, digits and dashes";
            return Err(FieldError::new(format!("{path}.name"), message));
        }
        let own = self.checker.check(path, step.settings.clone())?;
        let settings = Settings::merge(self.defaults.clone(), own);

        let mut members = Vec::new();
        for (index, group) in step.groups.iter().flatten().enumerate() {
            members.push(self.plan_member(path, step, index, group, &settings)?);
        }
        // A step with groups is not itself checked for a command or for ports, since only its groups run.
        let task = match members.first() {
            Some(first) => TaskPlan::new(path, first.action.clone(), None, &settings)?,
            None => {
                let has_image = settings.image.is_some();
                let action = plan_action(path, ActionFields::of_step(step), has_image)?;
                let serving = Serving::new(&[serving_of_step(path, step)], matches!(action, Action::Entrypoint(_)))?;
                TaskPlan::new(path, action, serving, &settings)?.with_known_ports(path)?
            }
        };
        let results = ResultsPlan::new(step).map_err(|error| error.within(path))?;
        let values_expression = match &step.array {
            Some(array) if results.values_from.is_none() => array.values_from.as_deref(),
            _ => None,
        };
        let mut expressions = StepExpressions::new(step, values_expression, position, &mut self.compiler)
            .map_err(|error| error.within(path))?;
        let constant_values = expressions.evaluate_constants().map_err(|error| error.within(path))?;
        let kind = match &step.array {
            Some(array) => StepKind::Array(plan_array(path, array, constant_values)?),
            None => StepKind::Single,
        };
        let retries = settings.retries.unwrap_or_default();
        let max_memory_mib = settings::mebibytes(&format!("{path}.retries.maxMemory"), &retries.max_memory)?;
        let run_as_user = settings.run_as_user.as_deref();

        let mut plan = StepPlan {
            name: step.name.clone(),
            when: step.when.unwrap_or_default(),
            action: task.action,
            shape: task.shape,
            kind,
            membership: None,
            serving: task.serving,
            shared_memory_mib: task.shared_memory_mib,
            image: task.image,
            image_pull_policy: settings.image_pull_policy,
            image_pull_secret: settings.image_pull_secret,
            python: settings.python.flatten(),
            env: task.env,
            env_from: settings.env_from,
            files: settings.files,
            fetch: settings.fetch,
            volumes: settings.volumes,
            expressions: if expressions.is_empty() { None } else { Some(Arc::new(expressions)) },
            outputs: plan_outputs(path, step)?,
            results: if results == NO_RESULTS { None } else { Some(Arc::new(results)) },
            workspace: self.workspace.cloned(),
            upload: self.upload.map(Into::into),
            user: run_as_user.map_or_else(|| self.checker.policy.task_user(self.checker.namespace), Into::into),
            timeout: settings.timeout_seconds.map(seconds),
            // A warning from the defaults applies only to steps that have a time limit.
            warning: settings.timeout_seconds.and(settings.warning),
            idle_timeout: settings.idle_timeout_seconds.map(seconds),
            queue_timeout: settings.queue_timeout_seconds.map(seconds),
            grace: seconds(settings.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS)),
            retries,
            max_memory_mib,
            work_hash: String::new(),
            settings_hash: String::new(),
        };
        check_gang(path, step, self.workspace)?;
        if let Some(gang) = plan_gang(step, &plan, members) {
            plan.kind = StepKind::Gang(Box::new(gang));
        }
        plan.work_hash = digest::work_hash(step, &plan, run_as_user);
        // The first steps are the ones that fail if `after` cannot hold, so an edit of `after` revives those steps.
        let is_first = self.graph.node(position).awaited.is_empty();
        let after_digest = if is_first { self.after_digest.as_deref() } else { None };
        plan.settings_hash = digest::settings_hash(step, &plan, after_digest);
        check_planned_step(path, step, &plan)?;
        Ok(plan)
    }

    fn plan_member(
        &mut self,
        step_path: &str,
        step: &Step,
        index: usize,
        group: &Group,
        step_settings: &Settings,
    ) -> Result<TaskPlan, FieldError> {
        let path = &format!("{step_path}.groups[{index}]");
        let own = self.checker.check(path, group.settings())?;
        let settings = Settings::merge(step_settings.clone(), own);
        let has_image = settings.image.is_some();
        let action = plan_action(path, ActionFields::of_group(group, step), has_image)?;
        let own = ServingFields { path, ports: &group.ports, readiness: &group.readiness, liveness: &group.liveness };
        let serving = Serving::new(&[serving_of_step(step_path, step), own], matches!(action, Action::Entrypoint(_)))?;
        TaskPlan::new(path, action, serving, &settings)?.with_known_ports(path)
    }
}

/// The parts of a plan in which the groups of one step can differ.
struct TaskPlan {
    action: Action,
    shape: Shape,
    serving: Option<Arc<Serving>>,
    shared_memory_mib: Option<u64>,
    image: Option<String>,
    env: Vec<Arc<EnvVar>>,
}

impl TaskPlan {
    fn new(path: &str, action: Action, serving: Option<Serving>, settings: &Settings) -> Result<Self, FieldError> {
        let resources = StepResources::parse(&settings.resources).map_err(|error| error.within(path))?;
        let rules = settings.selector.values().chain(&settings.constraints).cloned().collect();
        let mut shape = Shape { need: resources.need, custom: resources.custom, rules: Arc::new(rules) };
        if let Some(serving) = serving.as_ref().filter(|serving| !serving.ports.is_empty()) {
            shape = shape.with_more_ports(serving.ports.len());
        }
        Ok(Self {
            action,
            shape,
            serving: serving.map(Arc::new),
            shared_memory_mib: resources.shared_memory_mib,
            image: settings.image.clone(),
            env: sorted_by_name(&settings.env),
        })
    }

    /// Checks that the task has each port that a variable names.
    fn with_known_ports(self, path: &str) -> Result<Self, FieldError> {
        for variable in &self.env {
            if let Some(port) = variable.port() {
                let field = format!("{path}.env[{}].valueFrom.port", variable.name);
                self.serving.clone().unwrap_or_default().declared_port(&field, port)?;
            }
        }
        Ok(self)
    }
}

fn serving_of_step<'a>(path: &'a str, step: &'a Step) -> ServingFields<'a> {
    ServingFields { path, ports: &step.ports, readiness: &step.readiness, liveness: &step.liveness }
}

/// `plan` is the step's plan as if it were one task, and `members` has an entry for each group.
fn plan_gang(step: &Step, plan: &StepPlan, members: Vec<TaskPlan>) -> Option<GangPlan> {
    let membership = Some(Membership { gang_size: step.gang_size()?, is_node: step.nodes.is_some() });
    let mut groups = Vec::new();
    if let Some(count) = step.nodes {
        groups.push(GroupPlan { name: None, count, is_helper: false, member: StepPlan { membership, ..plan.clone() } });
    }
    for (group, task) in step.groups.iter().flatten().zip(members) {
        let TaskPlan { action, shape, serving, shared_memory_mib, image, env } = task;
        groups.push(GroupPlan {
            name: Some(group.name.clone()),
            count: group.count(),
            is_helper: group.helper == Some(true),
            member: StepPlan { membership, action, shape, serving, shared_memory_mib, image, env, ..plan.clone() },
        });
    }
    Some(GangPlan { groups, same_attribute: step.same_attribute.clone() })
}

/// If a name repeats, the last variable wins, so a step's variables replace the defaults'.
fn sorted_by_name(variables: &[Arc<EnvVar>]) -> Vec<Arc<EnvVar>> {
    let by_name: BTreeMap<&str, &Arc<EnvVar>> =
        variables.iter().map(|variable| (variable.name.as_str(), variable)).collect();
    by_name.into_values().cloned().collect()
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

/// `constant_values` are the values of a `valuesFrom` that uses only parameters.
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
    let continues_after_failure = array.on_failure == Some(OnFailure::Continue);
    Ok(ArrayPlan { size, values: values.into(), parallelism: array.parallelism(), max_failed, continues_after_failure })
}
