//! The step settings that Aurora, Marathon and Metronome write in much the same way.

use super::fields::Fields;
use super::names::PLACEHOLDER_NAMESPACE;
use gpujob_core::api::quantity::{Size, format_mebibytes, format_millis};
use gpujob_core::api::{
    Array, Check, Constraint, FieldError, HttpCheck, MAX_PARALLELISM, MAX_PORTS, Operator, Resources, Volume,
};
use gpujob_core::plan::paths;
use gpujob_core::plan::policy::Policy;

/// The highest `retries.limit`, which stands in for unlimited retries.
pub const MAX_RETRIES: u32 = 10_000;
pub const NO_SPREADING: &str = "tasks are not spread or grouped by attribute";
/// Marathon's and Metronome's default.
const DEFAULT_MEMORY_MEBIBYTES: f64 = 128.0;

pub struct ResourceKeys {
    pub cpu: &'static str,
    pub memory: &'static str,
    pub gpu: &'static str,
    pub memory_units_per_mebibyte: f64,
}

#[derive(Clone, Copy)]
pub struct VolumeKeys {
    pub host_path: &'static str,
    pub mount_path: &'static str,
}

/// An empty list is left out of the manifest.
pub fn non_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    if items.is_empty() { None } else { Some(items) }
}

/// Rounds up to whole mebibytes. Zero gives `None`, since it is not a valid size.
pub fn size(mebibytes: f64) -> Option<Size> {
    (mebibytes > 0.0).then(|| format_mebibytes(mebibytes.ceil() as u64).as_str().into())
}

/// Reads the CPUs, memory and GPUs. Disk is left to the caller, since it may become a workspace.
pub fn resources(source: &mut Fields, keys: ResourceKeys) -> Result<Resources, FieldError> {
    let cpus = source.amount(keys.cpu)?.unwrap_or(1.0);
    let memory_mebibytes = match source.amount(keys.memory)? {
        Some(amount) => amount / keys.memory_units_per_mebibyte,
        None => DEFAULT_MEMORY_MEBIBYTES,
    };
    if cpus == 0.0 {
        source.note(keys.cpu, "a step cannot have none, so it gets the default, 1 CPU");
    }
    if memory_mebibytes == 0.0 {
        source.note(keys.memory, "a step cannot have none, so it gets the default, 1Gi");
    }
    let cpu_millis = (cpus * 1000.0).round().max(1.0) as u64;
    Ok(Resources {
        cpu: (cpus > 0.0).then(|| format_millis(cpu_millis).as_str().into()),
        memory: size(memory_mebibytes),
        gpu: source.take(keys.gpu)?.filter(|gpus| *gpus > 0),
        ..Resources::default()
    })
}

/// Several instances become an array. For 0 instances this only writes a note, and the caller must suspend the job.
pub fn array(source: &Fields, key: &str, instances: u32) -> Option<Array> {
    if instances == 0 {
        source.note(key, "is 0, so the job is suspended");
    }
    if instances <= 1 {
        return None;
    }
    let parallelism = instances.min(MAX_PARALLELISM);
    let note = format!("becomes an array, {parallelism} at a time; once an index has failed for good, no more start");
    source.note(key, note);
    Some(Array { count: Some(instances), parallelism: Some(parallelism), ..Array::default() })
}

/// Returns a check without its timing.
pub fn command_check(command: Vec<String>) -> Check {
    Check { command: Some(command), ..Check::default() }
}

pub fn constraint(attribute: &str, operator: Operator, values: Vec<String>) -> Constraint {
    Constraint { attribute: attribute.into(), operator, values: non_empty(values) }
}

/// Returns a check without its timing.
pub fn http_check(port: String, path: Option<String>) -> Check {
    let path = path.map(|path| if path.starts_with('/') { path } else { format!("/{path}") });
    Check { http: Some(HttpCheck { port, path }), ..Check::default() }
}

pub fn check_port_count(source: &Fields, key: &str, count: usize) -> Result<(), FieldError> {
    if count > MAX_PORTS {
        return Err(source.error(key, format!("has more than the {MAX_PORTS} ports that a task may have")));
    }
    Ok(())
}

pub fn note_user(source: &Fields, key: &str, user: Option<&str>) {
    match user {
        Some(user) => source.note(key, format!("becomes runAsUser, so the controller needs --allow-user {user}")),
        None => source.note(key, "is not set, so the step runs as the controller's --task-user"),
    }
}

/// Reads the list `volumes`. A volume that a step cannot have is left out, with a note.
pub fn volumes(parent: &mut Fields, keys: VolumeKeys) -> Result<Vec<Volume>, FieldError> {
    let mut volumes = Vec::new();
    for source in parent.objects("volumes")? {
        volumes.extend(volume(source, keys)?);
    }
    Ok(volumes)
}

fn volume(mut source: Fields, keys: VolumeKeys) -> Result<Option<Volume>, FieldError> {
    let Some(host_path) = source.text(keys.host_path)? else {
        source.leave_out("only host paths can be mounted; use a workspace for data, and env for a secret");
        return Ok(None);
    };
    let mount_path: String = source.require(keys.mount_path)?;
    let is_read_only = source.choice("mode", &[("RO", true), ("RW", false)])?.unwrap_or(false);
    if let Err(why) = Policy::unlimited().host_path(PLACEHOLDER_NAMESPACE, &host_path) {
        source.leave_out(format!("{} {why}", keys.host_path));
        return Ok(None);
    }
    if let Err(why) = paths::mount_point(&mount_path) {
        source.leave_out(format!("{} {why}", keys.mount_path));
        return Ok(None);
    }
    source.note(keys.host_path, format!("the controller needs --allow-host-path {host_path}"));
    Ok(Some(Volume { host_path, mount_path, read_only: unless_default(is_read_only, false) }))
}

/// A flag that has its default value is left out of the manifest.
pub fn unless_default(value: bool, default: bool) -> Option<bool> {
    if value == default { None } else { Some(value) }
}
