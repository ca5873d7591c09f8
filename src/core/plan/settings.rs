//! Checks the settings of a step, of a group or of `spec.defaults`, and merges them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::action::check_no_nul;
use super::policy::Policy;
use super::python::PythonPlan;
use super::{downloads, paths, variables};
use crate::api::quantity::{Cpu, Size};
use crate::api::{
    Constraint, EnvFrom, EnvVar, Fetch, FieldError, File, InField, MAX_GPUS, Operator, PullPolicy, Resources, Retries,
    StepSettings, Volume, Warning,
};
use crate::model::amounts::{Amounts, CustomAmounts, Gpus, ResourceKind};
use crate::model::matching::Rule;
use crate::model::patterns::Patterns;

const DEFAULT_CPU_MILLIS: u64 = 1000;
const DEFAULT_MEMORY_MIB: u64 = 1024;
const MAX_CUSTOM_NAME_BYTES: usize = 253;
/// Mesos's names for its standard resources, which a step cannot ask for as custom ones.
const STANDARD_NAMES: [&str; 5] = ["cpus", "mem", "disk", "gpus", "ports"];

/// A checked block of settings. Large parts are in `Arc`s, so that a hundred steps share their defaults without copies.
#[derive(Clone)]
pub struct Settings {
    pub resources: Resources,
    /// An `In` rule for each entry of `agentSelector`.
    pub selector: BTreeMap<String, Rule>,
    pub constraints: Vec<Rule>,
    pub image: Option<String>,
    pub image_pull_policy: Option<PullPolicy>,
    pub image_pull_secret: Option<String>,
    /// The inner `None` is for `{}`.
    pub python: Option<Option<Arc<PythonPlan>>>,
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

pub struct SettingsChecker<'a> {
    pub namespace: &'a str,
    pub policy: &'a Policy,
    pub patterns: Patterns,
}

impl SettingsChecker<'_> {
    /// Checks the block at `path` and normalises its file paths. Blocks are checked before they are merged, so that an
    /// error names the place where the value was written.
    pub fn check(&mut self, path: &str, settings: StepSettings) -> Result<Settings, FieldError> {
        self.normalise(settings).map_err(|error| error.within(path))
    }

    fn normalise(&mut self, mut settings: StepSettings) -> Result<Settings, FieldError> {
        let Self { namespace, policy, patterns } = self;
        if let Some(resources) = &settings.resources {
            StepResources::parse(resources)?;
        }
        if let Some(user) = &settings.run_as_user {
            policy.check_user(namespace, user).in_field("runAsUser")?;
        }
        // An image's name must not work as a path out of a folder, since an agent's registry may be a folder.
        if settings.image.as_ref().is_some_and(|image| image.contains("..") || image.starts_with('/')) {
            return Err(FieldError::new("image", "must be an image's name, such as pytorch/pytorch:2.5.1"));
        }
        for_each_item("env", &mut settings.env, |variable| {
            variables::check(&variable.name).map_err(|problem| FieldError::with_colon("name", problem))?;
            check_no_nul("value", &variable.value)
        })?;
        for_each_item("files", &mut settings.files, |file| {
            file.name = file.name.as_deref().map(paths::relative).transpose().in_field("name")?;
            Ok(())
        })?;
        for_each_item("fetch", &mut settings.fetch, |fetch| {
            fetch.uri = policy.fetch_uri(namespace, &fetch.uri).in_field("uri")?;
            if let Some(name) = &mut fetch.output_file {
                *name = paths::relative(name).in_field("outputFile")?;
            } else if downloads::name_from_url(&fetch.uri).is_err() {
                return Err(FieldError::new("uri", "does not end in a usable file name; set outputFile"));
            }
            Ok(())
        })?;
        for_each_item("volumes", &mut settings.volumes, |volume| {
            volume.host_path = policy.host_path(namespace, &volume.host_path).in_field("hostPath")?;
            volume.mount_path = paths::mount_point(&volume.mount_path).in_field("mountPath")?;
            Ok(())
        })?;
        let mut selector = BTreeMap::new();
        for (attribute, value) in settings.agent_selector.unwrap_or_default() {
            let field = format!("agentSelector.{attribute}");
            let constraint = Constraint { attribute, operator: Operator::In, values: Some(vec![value]) };
            let rule = Rule::new(&constraint, patterns).in_field(&field)?;
            selector.insert(constraint.attribute, rule);
        }
        let mut constraints = Vec::new();
        for_each_item("constraints", &mut settings.constraints, |constraint| {
            constraints.push(Rule::new(constraint, patterns).in_field("values")?);
            Ok(())
        })?;
        Ok(Settings {
            resources: settings.resources.unwrap_or_default(),
            selector,
            constraints,
            image: settings.image,
            image_pull_policy: settings.image_pull_policy,
            image_pull_secret: settings.image_pull_secret,
            python: settings.python.map(|written| PythonPlan::new(&written, policy)).transpose()?,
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
}

/// Stops at the first error, and prefixes the error's path with the item's, such as `env[2]`.
fn for_each_item<T>(
    field: &str,
    items: &mut Option<Vec<T>>,
    mut check: impl FnMut(&mut T) -> Result<(), FieldError>,
) -> Result<(), FieldError> {
    for (index, item) in items.iter_mut().flatten().enumerate() {
        check(item).map_err(|error| error.within(&format!("{field}[{index}]")))?;
    }
    Ok(())
}

impl Settings {
    /// The step's own value wins, maps merge by key, and lists are joined with the defaults first.
    pub fn merge(defaults: Self, own: Self) -> Self {
        Self {
            resources: merge_resources(defaults.resources, own.resources),
            selector: defaults.selector.into_iter().chain(own.selector).collect(),
            constraints: [defaults.constraints, own.constraints].concat(),
            image: own.image.or(defaults.image),
            image_pull_policy: own.image_pull_policy.or(defaults.image_pull_policy),
            image_pull_secret: own.image_pull_secret.or(defaults.image_pull_secret),
            python: own.python.or(defaults.python),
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

pub struct StepResources {
    pub need: Amounts,
    pub custom: CustomAmounts,
    pub shared_memory_mib: Option<u64>,
}

impl StepResources {
    /// An error's path starts at `resources`.
    pub fn parse(resources: &Resources) -> Result<Self, FieldError> {
        let cpu_millis =
            resources.cpu.as_ref().map_or(Ok(DEFAULT_CPU_MILLIS), Cpu::millis).in_field("resources.cpu")?;
        let gpus = resources.gpu.unwrap_or(0);
        if gpus > MAX_GPUS {
            return Err(FieldError::new("resources.gpu", format!("must be a whole number from 0 to {MAX_GPUS}")));
        }
        let memory_mib = mebibytes("resources.memory", &resources.memory)?.unwrap_or(DEFAULT_MEMORY_MIB);
        let disk_mib = mebibytes("resources.disk", &resources.disk)?.unwrap_or(0);
        let shared_memory_mib = mebibytes("resources.sharedMemory", &resources.shared_memory)?;
        let need = Amounts::default()
            .with(ResourceKind::Cpu, cpu_millis)
            .with_gpus(Gpus::from_whole(gpus))
            .with(ResourceKind::Memory, memory_mib * 1000)
            .with(ResourceKind::Disk, disk_mib * 1000);
        Ok(Self { need, custom: parse_custom(resources)?, shared_memory_mib })
    }
}

pub fn mebibytes(field: &str, size: &Option<Size>) -> Result<Option<u64>, FieldError> {
    size.as_ref().map(Size::mebibytes).transpose().in_field(field)
}

fn parse_custom(resources: &Resources) -> Result<CustomAmounts, FieldError> {
    let mut custom = CustomAmounts::new();
    for (name, amount) in resources.custom.iter().flatten() {
        if name.len() > MAX_CUSTOM_NAME_BYTES {
            let message =
                format!("has a name of more than {MAX_CUSTOM_NAME_BYTES} bytes; use the one that the agents have");
            return Err(FieldError::new("resources.custom", message));
        }
        let field = format!("resources.custom.{name}");
        if STANDARD_NAMES.contains(&name.as_str()) {
            return Err(FieldError::new(field, "is not custom; use cpu, memory, disk or gpu"));
        }
        let millis = amount.millis().in_field(&field)?;
        if millis > 0 {
            custom.insert(name.clone(), millis);
        }
    }
    Ok(custom)
}
