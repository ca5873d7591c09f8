//! The step settings that the three systems write in much the same way.

use serde::de::DeserializeOwned;
use serde_json::json;

use super::fields::Fields;
use super::names::PLACEHOLDER_NAMESPACE;
use gpujob_core::api::quantity::{Cpu, Size, format_mebibytes, format_millis};
use gpujob_core::api::{Array, Check, Fetch, FieldError, MAX_PARALLELISM, Resources, Volume};
use gpujob_core::plan::policy::Policy;
use gpujob_core::plan::{downloads, paths};

/// The highest `retries.limit`, which is the nearest that a step comes to being retried for ever.
pub const MAX_RETRIES: u32 = 10_000;
/// Marathon and Metronome give this much to a task that names no memory.
const DEFAULT_MEMORY_MEBIBYTES: f64 = 128.0;

/// How a system writes a task's resources.
pub struct ResourceKeys {
    pub cpu: &'static str,
    pub memory: &'static str,
    pub gpu: &'static str,
    pub memory_units_per_mebibyte: f64,
}

/// How a system names the two paths of a volume.
#[derive(Clone, Copy)]
pub struct VolumeKeys {
    pub host_path: &'static str,
    pub mount_path: &'static str,
}

/// Metronome uses the same keys. The unit is Mesos's megabyte, which is a mebibyte.
pub const MARATHON_RESOURCES: ResourceKeys =
    ResourceKeys { cpu: "cpus", memory: "mem", gpu: "gpus", memory_units_per_mebibyte: 1.0 };
/// Metronome uses the same keys.
pub const MARATHON_VOLUME: VolumeKeys = VolumeKeys { host_path: "hostPath", mount_path: "containerPath" };

/// An empty list is left out of the manifest.
pub fn non_empty<T>(items: Vec<T>) -> Option<Vec<T>> {
    if items.is_empty() { None } else { Some(items) }
}

/// Rounds up to whole mebibytes. Zero gives `None`, since it is not a valid size.
pub fn size(mebibytes: f64) -> Option<Size> {
    if mebibytes > 0.0 { quantity(format_mebibytes(mebibytes.ceil() as u64)) } else { None }
}

fn cpu(cpus: f64) -> Option<Cpu> {
    let millis = (cpus * 1000.0).round().max(1.0) as u64;
    if cpus > 0.0 { quantity(format_millis(millis)) } else { None }
}

/// The API's quantities can be made only by deserialising them.
fn quantity<T: DeserializeOwned>(text: String) -> Option<T> {
    serde_json::from_value(json!(text)).ok()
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
    Ok(Resources {
        cpu: cpu(cpus),
        memory: size(memory_mebibytes),
        gpu: source.take(keys.gpu)?.filter(|gpus| *gpus > 0),
        ..Resources::default()
    })
}

/// Several instances become an array. For no instances this only writes the note, and the caller suspends the job.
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

/// Returns a check without its timing, or why there can be none.
pub fn command_check(command: Vec<String>, has_image: bool) -> Result<Check, &'static str> {
    if has_image {
        return Err("a task with an image cannot be checked by a command; give it an http or tcp check");
    }
    Ok(Check { command: Some(command), ..Check::default() })
}

pub fn url_path(written: String) -> String {
    if written.starts_with('/') { written } else { format!("/{written}") }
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
        if let Some(volume) = volume(source, keys)? {
            volumes.push(volume);
        }
    }
    Ok(volumes)
}

fn volume(mut source: Fields, keys: VolumeKeys) -> Result<Option<Volume>, FieldError> {
    let Some(host_path) = source.text(keys.host_path)? else {
        source.abandon("only host paths can be mounted; use a workspace for data, and env for a secret");
        return Ok(None);
    };
    let mount_path: String = source.require(keys.mount_path)?;
    let is_read_only = source.choice("mode", &[("RO", true), ("RW", false)])?.unwrap_or(false);
    if let Err(why) = paths::allowed(&host_path, PLACEHOLDER_NAMESPACE, &Policy::unlimited()) {
        source.abandon(format!("{} {why}", keys.host_path));
        return Ok(None);
    }
    if let Err(why) = paths::mount_point(&mount_path) {
        source.abandon(format!("{} {why}", keys.mount_path));
        return Ok(None);
    }
    source.note(keys.host_path, format!("the controller needs --allow-host-path {host_path}"));
    Ok(Some(Volume { host_path, mount_path, read_only: unless_default(is_read_only, false) }))
}

/// Reads a list of `{uri, extract, executable, cache, destPath}`, whose defaults are the same as a step's.
pub fn downloads(parent: &mut Fields, key: &str) -> Result<Vec<Fetch>, FieldError> {
    let mut downloads = Vec::new();
    for mut source in parent.objects(key)? {
        let fetch = Fetch {
            once: None,
            uri: source.require("uri")?,
            extract: unless_default(source.take("extract")?.unwrap_or(true), true),
            executable: unless_default(source.flag("executable")?, false),
            cache: unless_default(source.flag("cache")?, false),
            output_file: source.text("destPath")?,
        };
        if let Some(fetch) = usable_download(fetch, &source, &source.path_of("uri")) {
            downloads.push(fetch);
        }
    }
    Ok(downloads)
}

/// A flag that has its default value is left out of the manifest.
fn unless_default(value: bool, default: bool) -> Option<bool> {
    if value == default { None } else { Some(value) }
}

/// Returns the download if a step can have it. Notes go to `path`, which is its place in the input.
pub fn usable_download(fetch: Fetch, source: &Fields, path: &str) -> Option<Fetch> {
    let file_name = match &fetch.output_file {
        Some(output_file) => paths::relative(output_file),
        None => downloads::name_from_url(&fetch.uri),
    };
    if let Err(why) = file_name {
        source.note_at(path, format!("the download is not carried over: its file name {why}"));
        return None;
    }
    match paths::fetch_uri(&fetch.uri, PLACEHOLDER_NAMESPACE, &Policy::unlimited()) {
        Ok(uri) => {
            if uri.starts_with('/') {
                source.note_at(path, format!("the controller needs --allow-host-path {uri}"));
            }
            Some(fetch)
        }
        Err(why) => {
            source.note_at(path, format!("the download is not carried over: it {why}"));
            None
        }
    }
}
