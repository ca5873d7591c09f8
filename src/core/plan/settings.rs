//! Checks the settings of a step, of a group or of `spec.defaults`, and merges them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::action::check_no_nul;
use super::policy::Policy;
use super::{downloads, paths, variables};
use crate::api::quantity::Size;
use crate::api::{
    Constraint, EnvFrom, EnvVar, Fetch, FieldError, File, MAX_GPUS, Operator, PullPolicy, Resources, Retries,
    StepSettings, Volume, Warning,
};
use crate::model::amounts::{Amounts, CustomAmounts, ResourceKind};
use crate::model::matching::Rule;
use crate::model::patterns::Patterns;

const DEFAULT_CPU_MILLIS: u64 = 1000;
const DEFAULT_MEMORY_MIB: u64 = 1024;
const MAX_CUSTOM_NAME_BYTES: usize = 253;
/// Mesos's names for its standard resources, which a step cannot ask for as custom ones.
const STANDARD_NAMES: [&str; 5] = ["cpus", "mem", "disk", "gpus", "ports"];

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
        parse_resources(path, resources)?;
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
    fetch.uri =
        policy.fetch_uri(namespace, &fetch.uri).map_err(|problem| FieldError::new(format!("{path}.uri"), problem))?;
    if let Some(name) = &mut fetch.output_file {
        *name = paths::relative(name).map_err(|problem| FieldError::new(format!("{path}.outputFile"), problem))?;
    } else if downloads::name_from_url(&fetch.uri).is_err() {
        return Err(FieldError::new(format!("{path}.uri"), "does not end in a usable file name; set outputFile"));
    }
    Ok(())
}

fn normalise_volume(path: &str, volume: &mut Volume, namespace: &str, policy: &Policy) -> Result<(), FieldError> {
    volume.host_path = policy
        .host_path(namespace, &volume.host_path)
        .map_err(|problem| FieldError::new(format!("{path}.hostPath"), problem))?;
    volume.mount_path = paths::mount_point(&volume.mount_path)
        .map_err(|problem| FieldError::new(format!("{path}.mountPath"), problem))?;
    Ok(())
}

pub struct StepResources {
    /// The standard resources that the step needs from an offer.
    pub need: Amounts,
    pub custom: CustomAmounts,
    pub shared_memory_mib: Option<u64>,
}

/// `path` is the path of the step, or of the defaults.
pub fn parse_resources(path: &str, resources: &Resources) -> Result<StepResources, FieldError> {
    let field = |name: &str| format!("{path}.resources.{name}");
    let cpu_millis = match &resources.cpu {
        Some(cpu) => cpu.millis().map_err(|problem| FieldError::new(field("cpu"), problem))?,
        None => DEFAULT_CPU_MILLIS,
    };
    let gpus = resources.gpu.unwrap_or(0);
    if gpus > MAX_GPUS {
        return Err(FieldError::new(field("gpu"), format!("must be a whole number from 0 to {MAX_GPUS}")));
    }
    let memory_mib = mebibytes(&field("memory"), &resources.memory)?.unwrap_or(DEFAULT_MEMORY_MIB);
    let disk_mib = mebibytes(&field("disk"), &resources.disk)?.unwrap_or(0);
    let shared_memory_mib = mebibytes(&field("sharedMemory"), &resources.shared_memory)?;
    let need = Amounts::default()
        .with(ResourceKind::Cpu, cpu_millis)
        .with(ResourceKind::Gpu, u64::from(gpus) * 1000)
        .with(ResourceKind::Memory, memory_mib * 1000)
        .with(ResourceKind::Disk, disk_mib * 1000);
    Ok(StepResources { need, custom: parse_custom(path, resources)?, shared_memory_mib })
}

pub fn mebibytes(field: &str, size: &Option<Size>) -> Result<Option<u64>, FieldError> {
    let Some(size) = size else { return Ok(None) };
    let mebibytes = size.mebibytes().map_err(|problem| FieldError::new(field, problem))?;
    Ok(Some(mebibytes))
}

fn parse_custom(path: &str, resources: &Resources) -> Result<CustomAmounts, FieldError> {
    let mut custom = CustomAmounts::new();
    for (name, amount) in resources.custom.iter().flatten() {
        if name.len() > MAX_CUSTOM_NAME_BYTES {
            let message =
                format!("has a name of more than {MAX_CUSTOM_NAME_BYTES} bytes; use the one that the agents have");
            return Err(FieldError::new(format!("{path}.resources.custom"), message));
        }
        let field = format!("{path}.resources.custom.{name}");
        if STANDARD_NAMES.contains(&name.as_str()) {
            return Err(FieldError::new(field, "is not custom; use cpu, memory, disk or gpu"));
        }
        let millis = amount.millis().map_err(|problem| FieldError::new(field, problem))?;
        if millis > 0 {
            custom.insert(name.clone(), millis);
        }
    }
    Ok(custom)
}
