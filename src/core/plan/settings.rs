//! A block of settings that has been checked, and how a step's own block is merged with `spec.defaults`.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::api::{
    Constraint, EnvFrom, EnvVar, Fetch, FieldError, File, Operator, PullPolicy, Resources, Retries, StepSettings,
    Volume, Warning,
};
use crate::model::matching::Rule;
use crate::model::patterns::Patterns;

/// Whatever can be large is behind an `Arc`, so that a hundred steps share their defaults and do not copy them.
#[derive(Clone)]
pub struct Settings {
    pub resources: Resources,
    /// An `In` rule for each entry of `agentSelector`.
    pub selector: BTreeMap<String, Rule>,
    pub constraints: Vec<Rule>,
    pub image: Option<String>,
    pub image_pull_policy: Option<PullPolicy>,
    pub image_pull_secret: Option<String>,
    pub env: Vec<Arc<EnvVar>>,
    pub env_from: Vec<Arc<EnvFrom>>,
    pub files: Vec<Arc<File>>,
    pub fetch: Vec<Arc<Fetch>>,
    pub volumes: Vec<Arc<Volume>>,
    pub run_as_user: Option<String>,
    pub timeout_seconds: Option<u32>,
    pub warning: Option<Warning>,
    pub idle_timeout_seconds: Option<u32>,
    pub queue_timeout_seconds: Option<u32>,
    pub termination_grace_period_seconds: Option<u32>,
    pub retries: Option<Retries>,
}

impl Settings {
    /// `path` is the path of the step, or of the defaults.
    pub fn new(path: &str, settings: StepSettings, patterns: &mut Patterns) -> Result<Self, FieldError> {
        let mut selector = BTreeMap::new();
        for (attribute, value) in settings.agent_selector.unwrap_or_default() {
            let constraint = Constraint { attribute, operator: Operator::In, values: Some(vec![value]) };
            let rule = Rule::new(&constraint, patterns).map_err(|problem| {
                FieldError::new(format!("{path}.agentSelector.{}", constraint.attribute), problem)
            })?;
            selector.insert(constraint.attribute, rule);
        }
        let mut constraints = Vec::new();
        for (index, constraint) in settings.constraints.iter().flatten().enumerate() {
            let rule = Rule::new(constraint, patterns)
                .map_err(|problem| FieldError::new(format!("{path}.constraints[{index}].values"), problem))?;
            constraints.push(rule);
        }
        Ok(Self {
            resources: settings.resources.unwrap_or_default(),
            selector,
            constraints,
            image: settings.image,
            image_pull_policy: settings.image_pull_policy,
            image_pull_secret: settings.image_pull_secret,
            env: shared(settings.env),
            env_from: shared(settings.env_from),
            files: shared(settings.files),
            fetch: shared(settings.fetch),
            volumes: shared(settings.volumes),
            run_as_user: settings.run_as_user,
            timeout_seconds: settings.timeout_seconds,
            warning: settings.warning,
            idle_timeout_seconds: settings.idle_timeout_seconds,
            queue_timeout_seconds: settings.queue_timeout_seconds,
            termination_grace_period_seconds: settings.termination_grace_period_seconds,
            retries: settings.retries,
        })
    }

    /// The step's own value wins, maps merge by key, and lists are joined with the defaults first.
    pub fn merge(defaults: Self, own: Self) -> Self {
        Self {
            resources: merge_resources(defaults.resources, own.resources),
            selector: defaults.selector.into_iter().chain(own.selector).collect(),
            constraints: [defaults.constraints, own.constraints].concat(),
            image: own.image.or(defaults.image),
            image_pull_policy: own.image_pull_policy.or(defaults.image_pull_policy),
            image_pull_secret: own.image_pull_secret.or(defaults.image_pull_secret),
            env: [defaults.env, own.env].concat(),
            env_from: [defaults.env_from, own.env_from].concat(),
            files: [defaults.files, own.files].concat(),
            fetch: [defaults.fetch, own.fetch].concat(),
            volumes: [defaults.volumes, own.volumes].concat(),
            run_as_user: own.run_as_user.or(defaults.run_as_user),
            timeout_seconds: own.timeout_seconds.or(defaults.timeout_seconds),
            warning: own.warning.or(defaults.warning),
            idle_timeout_seconds: own.idle_timeout_seconds.or(defaults.idle_timeout_seconds),
            queue_timeout_seconds: own.queue_timeout_seconds.or(defaults.queue_timeout_seconds),
            termination_grace_period_seconds: own
                .termination_grace_period_seconds
                .or(defaults.termination_grace_period_seconds),
            retries: own.retries.or(defaults.retries),
        }
    }
}

fn shared<T>(items: Option<Vec<T>>) -> Vec<Arc<T>> {
    items.into_iter().flatten().map(Arc::new).collect()
}

fn merge_resources(defaults: Resources, own: Resources) -> Resources {
    Resources {
        cpu: own.cpu.or(defaults.cpu),
        memory: own.memory.or(defaults.memory),
        gpu: own.gpu.or(defaults.gpu),
        disk: own.disk.or(defaults.disk),
        shared_memory: own.shared_memory.or(defaults.shared_memory),
        custom: Some(defaults.custom.into_iter().chain(own.custom).flatten().collect()),
    }
}
