//! Builds the step of a Marathon app or a Metronome job. The code is shared, since Metronome launches its tasks with
//! Marathon's code.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::Regex;

use crate::shared::fields::Fields;
use crate::shared::names::{Names, PLACEHOLDER_NAMESPACE};
use crate::shared::settings::{self, ResourceKeys, VolumeKeys, non_empty, unless_default};
use gpujob_core::api::{EnvVar, Fetch, FieldError, KeyRef, Step, StepSettings, ValueFrom};
use gpujob_core::plan::policy::Policy;
use gpujob_core::plan::{downloads, paths, variables};

const STEP_NAME: &str = "main";
const SECRET_KEY: &str = "value";
/// Finds a use of a variable that Marathon sets and a step lacks.
const LOST_VARIABLE: &str = r"\$\{?(MARATHON_\w+|MESOS_TASK_ID|HOST|PORT(?:S|\d*|_\w+))\b";

/// The unit is Mesos's megabyte, which is a mebibyte.
const MARATHON_RESOURCES: ResourceKeys =
    ResourceKeys { cpu: "cpus", memory: "mem", gpu: "gpus", memory_units_per_mebibyte: 1.0 };
pub const MARATHON_VOLUME: VolumeKeys = VolumeKeys { host_path: "hostPath", mount_path: "containerPath" };

pub struct Image {
    pub name: String,
    /// The path of the field that names the image in the input.
    pub path: String,
}

/// The job's `secrets`, which map names to paths in a secret store.
pub struct Secrets<'a> {
    /// The entries not used so far. Each that is never used gets a note.
    unused: Fields,
    /// The path in the secret store of each entry that has been used.
    store_paths: BTreeMap<String, String>,
    names: &'a mut Names,
}

impl<'a> Secrets<'a> {
    pub fn new(declared: Fields, names: &'a mut Names) -> Self {
        Self { unused: declared, store_paths: BTreeMap::new(), names }
    }

    /// Returns the name of the Kubernetes Secret that replaces `reference`, which is an object like `{"secret": "db"}`.
    /// `how_to_create` goes into the note that asks the user to create that Secret.
    pub fn resolve(&mut self, mut reference: Fields, how_to_create: &str) -> Result<String, FieldError> {
        let entry: String = reference.require("secret")?;
        if self.unused.has(&entry) {
            let store_path = self.unused.object(&entry)?.require("source")?;
            self.store_paths.insert(entry.clone(), store_path);
        }
        let Some(store_path) = self.store_paths.get(&entry) else {
            return Err(reference.error("secret", "is not among the job's secrets"));
        };
        let name = self.names.share(store_path);
        let note = format!("create the Secret {name} from {store_path:?}, {how_to_create}; the step waits for it");
        reference.note("secret", note);
        Ok(name)
    }
}

/// The variables that Marathon would have set for a task.
#[derive(Default)]
pub struct GivenVariables {
    /// A variable of the same name in the app's `env` wins.
    pub env: Vec<EnvVar>,
    /// Variables whose values are shell text. They can be set only for a `cmd`, whose shell expands the text.
    pub in_shell: Vec<(&'static str, String)>,
}

/// Builds the only step of an app or a job, from the fields that both systems spell alike.
pub fn step(
    source: &mut Fields,
    image: Option<Image>,
    given: GivenVariables,
    secrets: &mut Secrets,
) -> Result<Step, FieldError> {
    let program_key = if source.has("cmd") { "cmd" } else { "args" };
    let CommandLine { mut command, args } = command_line(source, image.as_ref())?;
    let is_entrypoint = command.is_none();
    let mut env = environment(source.object("env")?, is_entrypoint, secrets)?;
    let mut known: BTreeSet<String> = env.iter().map(|variable| variable.name.clone()).collect();
    env.extend(given.env.into_iter().filter(|variable| known.insert(variable.name.clone())));
    if let ("cmd", Some([.., cmd])) = (program_key, command.as_deref_mut()) {
        *cmd = exports(&given.in_shell, &mut known) + cmd;
    }
    if let Some(words) = command.as_ref().or(args.as_ref()) {
        note_lost_variables(source, program_key, &words.join(" "), &known);
    }
    let mut resources = settings::resources(source, MARATHON_RESOURCES)?;
    resources.disk = source.amount("disk")?.and_then(settings::size);
    let run_as_user = source.text("user")?;
    settings::note_user(source, "user", run_as_user.as_deref());
    let grace = source.amount("taskKillGracePeriodSeconds")?;
    let settings = StepSettings {
        resources: Some(resources),
        image: image.map(|image| image.name),
        env: non_empty(env),
        run_as_user,
        termination_grace_period_seconds: grace.map(|seconds| seconds.ceil() as u32),
        ..StepSettings::default()
    };
    Ok(Step { name: STEP_NAME.into(), command, args, settings, ..Step::default() })
}

/// Returns shell lines that export the variables which are not in `known`, and adds their names to `known`.
pub fn exports(variables: &[(&str, String)], known: &mut BTreeSet<String>) -> String {
    let unknown = variables.iter().filter(|(name, _)| known.insert((*name).into()));
    unknown.map(|(name, value)| format!("export {name}=\"{value}\"\n")).collect()
}

/// A step's `command` and `args`. `script` is never used, since that would run under `bash -eo pipefail`.
struct CommandLine {
    command: Option<Vec<String>>,
    args: Option<Vec<String>>,
}

fn command_line(source: &mut Fields, image: Option<&Image>) -> Result<CommandLine, FieldError> {
    let cmd = source.text("cmd")?;
    let args = source.take("args")?.and_then(non_empty);
    if let Some(image) = image {
        let difference = match (&cmd, &args) {
            (Some(_), _) => ", and the command starts in the step's working directory rather than the image's WORKDIR",
            (None, Some(_)) => ", and args go to its entrypoint; if it has none, move them to command",
            (None, None) => "",
        };
        source.note_at(&image.path, format!("runs under the Mesos containerizer on the agent's network{difference}"));
    }
    match (cmd, args) {
        (Some(_), Some(_)) => Err(source.error("cmd", "cannot be set together with args")),
        (Some(cmd), None) => Ok(CommandLine { command: Some(vec!["/bin/sh".into(), "-c".into(), cmd]), args: None }),
        (None, args) if image.is_some() => Ok(CommandLine { command: None, args }),
        (None, Some(args)) => Ok(CommandLine { command: Some(args), args: None }),
        (None, None) => Err(source.error("cmd", "is missing, and there are no args and no Docker image")),
    }
}

fn environment(mut source: Fields, is_entrypoint: bool, secrets: &mut Secrets) -> Result<Vec<EnvVar>, FieldError> {
    let mut env = Vec::new();
    for name in source.keys() {
        let checked = if is_entrypoint { variables::check_for_entrypoint(&name) } else { variables::check(&name) };
        if let Err(why) = checked {
            // Remove the field, so that it is not reported twice.
            source.take::<serde_json::Value>(&name)?;
            source.note(&name, format!("not carried over: {why}"));
        } else if source.has_object(&name) {
            let secret = secrets.resolve(source.object(&name)?, &format!("under the key {SECRET_KEY}"))?;
            let secret_key_ref = Some(KeyRef { name: secret, key: SECRET_KEY.into(), optional: None });
            let value_from = Some(ValueFrom { secret_key_ref, ..ValueFrom::default() });
            env.push(EnvVar { name, value: None, value_from });
        } else {
            env.push(EnvVar::literal(&name, source.require::<String>(&name)?));
        }
    }
    Ok(env)
}

pub fn note_lost_variables(source: &Fields, key: &str, text: &str, known: &BTreeSet<String>) {
    let Ok(pattern) = Regex::new(LOST_VARIABLE) else { return };
    let used: BTreeSet<_> = pattern.captures_iter(text).filter_map(|found| Some(found.get(1)?.as_str())).collect();
    for name in used {
        if !known.contains(name) {
            source.note(key, format!("uses ${name}, which is not set for a step"));
        }
    }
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
        downloads.extend(usable_download(fetch, &source, &source.path_of("uri")));
    }
    Ok(downloads)
}

/// Returns the download if a step supports it. Notes are written at `path`, the download's place in the input.
pub fn usable_download(fetch: Fetch, source: &Fields, path: &str) -> Option<Fetch> {
    let file_name = match &fetch.output_file {
        Some(output_file) => paths::relative(output_file),
        None => downloads::name_from_url(&fetch.uri),
    };
    if let Err(why) = file_name {
        source.note_at(path, format!("the download is not carried over: its file name {why}"));
        return None;
    }
    match Policy::unlimited().fetch_uri(PLACEHOLDER_NAMESPACE, &fetch.uri) {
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
