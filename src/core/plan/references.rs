//! Works out a step's variables and files from the Secrets and ConfigMaps that it names.

use std::collections::BTreeMap;

use serde_json::json;

use super::json_hash::json_hash;
use super::step::StepPlan;
use super::{paths, variables};
use crate::api::{EnvFrom, EnvVar, KeyRef, ObjectRef};
use crate::model::image::DOCKER_CONFIG_KEY;
use crate::model::references::{ReferenceKind, ReferenceName, ReferenceNames, References};
use crate::model::results::UsedArtifact;
use gpujob_contract::instructions::{EarlierUpload, Environment, Given, GivenTree, Upload};

/// Resolving stops at this total, in case a large object is used many times. A launch can carry no more anyway.
const MAX_TAKEN_BYTES: usize = 1 << 20;
/// Bytes that each variable or file adds towards `MAX_TAKEN_BYTES`, besides its name and value.
const ENTRY_OVERHEAD: usize = 32;

/// The values that a launch needs, whether they are written in the spec or come from a Secret or ConfigMap.
#[derive(Clone, Default)]
pub struct Inputs {
    pub environment: BTreeMap<String, String>,
    pub files: BTreeMap<String, Vec<u8>>,
    /// The value of every variable that came from a Secret. A gang has those of all its groups here.
    pub secrets: Vec<String>,
    /// For each of those variables, its Secret and key, as `NAME/KEY`. A gang has none here.
    pub secret_origins: BTreeMap<String, String>,
    pub docker_config: Option<Vec<u8>>,
    pub upload: Option<Upload>,
    pub uses: Vec<GivenArtifact>,
    pub python: PythonInputs,
    /// For a gang, the variables, files and Docker config of each group, in the order of the groups.
    pub of_groups: Vec<Inputs>,
}

impl Inputs {
    /// What the task of that index or rank gets.
    pub fn of_task(&self, step: &StepPlan, index: Option<u32>) -> Self {
        let Some(place) = step.place_of(index) else { return self.clone() };
        let (upload, uses, python) = (self.upload.clone(), self.uses.clone(), self.python.clone());
        Self { upload, uses, python, ..self.of_groups[place.position].clone() }
    }
}

#[derive(Clone, Default)]
pub struct PythonInputs {
    /// For the step's own tasks.
    pub environments: Vec<Environment>,
    /// For a build: what the build for another platform has installed.
    pub earlier_versions: Option<GivenTree>,
    /// For a build: the entries of the Secret for the site's index.
    pub index_login: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct WantedArtifact {
    /// The position in `ResultsPlan::uses`.
    pub position: usize,
    /// The only index that gets the artifact, with `perIndex`.
    pub index: Option<u32>,
    pub artifact: UsedArtifact,
}

impl WantedArtifact {
    pub fn reference_name(&self) -> ReferenceName {
        (ReferenceKind::Artifact, self.artifact.reference_name())
    }
}

#[derive(Clone)]
pub struct GivenArtifact {
    pub path: String,
    pub index: Option<u32>,
    pub tree: GivenTree,
}

#[derive(Default)]
pub struct Resolved {
    pub inputs: Inputs,
    /// The first object or key that does not exist, which the step has to wait for.
    pub missing: Option<Missing>,
}

pub struct Missing {
    pub name: ReferenceName,
    pub description: String,
}

/// Every Secret and ConfigMap that the step refers to.
pub fn wanted(step: &StepPlan) -> ReferenceNames {
    let mut names = environment_sources(step);
    for file in &step.files {
        if let Some(config_map) = &file.config_map {
            names.insert((ReferenceKind::ConfigMap, config_map.clone()));
        }
    }
    if let Some(secret) = step.task_plans().find_map(pull_secret) {
        names.insert((ReferenceKind::Secret, secret.into()));
    }
    names
}

/// The step's upload. `wanted` leaves it out, since the workspace may have the upload already.
pub fn upload(step: &StepPlan) -> Option<ReferenceName> {
    Some((upload_kind(step), step.upload.clone()?))
}

/// Mesos's fetcher unpacks the upload for an entrypoint, and needs an archive. A workspace gets it from the executor.
pub fn upload_kind(step: &StepPlan) -> ReferenceKind {
    let is_fetched = step.workspace.is_none() && step.task_plans().any(StepPlan::is_entrypoint);
    if is_fetched { ReferenceKind::UploadArchive } else { ReferenceKind::Upload }
}

impl Resolved {
    pub fn add_artifact(&mut self, step: &StepPlan, wanted: &WantedArtifact, found: &References) {
        let name = wanted.reference_name();
        let Some(used) = step.results().uses.get(wanted.position) else { return };
        if let Some(Given::Tree(tree)) = found.get(&name).and_then(|contents| contents.given()) {
            self.inputs.uses.push(GivenArtifact { path: used.path.clone(), index: wanted.index, tree });
        } else if self.missing.is_none() {
            let (artifact, source) = (&used.source.artifact, &used.source.step);
            let fix = match &used.job {
                Some(job) => format!("gpujob retry {job} --from {source}, and then this job --from {}", step.name),
                None => format!("gpujob retry --from {source}"),
            };
            let description =
                format!("the artifact {artifact} of {source}, which the store does not have; make it again with {fix}");
            self.missing = Some(Missing { name, description });
        }
    }

    pub fn add_upload(&mut self, name: ReferenceName, wants_earlier: bool, found: &References) {
        let given = |name: &ReferenceName| found.get(name)?.given();
        if let Some(present) = given(&name) {
            let other = found.keys().find(|other| other.0 == ReferenceKind::Upload && **other != name);
            let earlier = match other.and_then(given) {
                Some(other) => EarlierUpload::At(other),
                None if wants_earlier => EarlierUpload::Gone,
                None => EarlierUpload::OnRecord,
            };
            self.inputs.upload = Some(Upload { present, earlier });
        } else if self.missing.is_none() {
            let description = format!(
                "the upload {}, which this namespace's store does not have; send it with gpujob run --upload",
                name.1
            );
            self.missing = Some(Missing { name, description });
        }
    }
}

/// The Secrets whose values the task can print.
pub fn exposed_secrets(step: &StepPlan) -> ReferenceNames {
    environment_sources(step).into_iter().filter(|(kind, _)| *kind == ReferenceKind::Secret).collect()
}

/// A digest of the versions of `exposed_secrets`, which later shows whether one has changed since the launch.
pub fn secret_versions(step: &StepPlan, found: &References) -> Option<String> {
    let secrets = exposed_secrets(step);
    if secrets.is_empty() {
        return None;
    }
    let versions: Vec<_> = secrets.iter().map(|name| found.get(name).map(|contents| &contents.version)).collect();
    Some(json_hash(json!(versions)))
}

/// The error says what is wrong with an object's contents, and never quotes a value.
pub fn resolve(step: &StepPlan, found: &References) -> Result<Resolved, String> {
    if step.gang().is_none() {
        return resolve_for_task(step, found);
    }
    let mut whole = Resolved::default();
    for member in step.task_plans() {
        let own = resolve_for_task(member, found)?;
        whole.inputs.secrets.extend_from_slice(&own.inputs.secrets);
        whole.inputs.of_groups.push(own.inputs);
        whole.missing = whole.missing.or(own.missing);
    }
    whole.inputs.secrets.sort();
    whole.inputs.secrets.dedup();
    Ok(whole)
}

fn resolve_for_task(step: &StepPlan, found: &References) -> Result<Resolved, String> {
    let mut resolver = Resolver { step, found, resolved: Resolved::default(), taken_bytes: 0 };
    // `env` comes second because it wins over `envFrom`.
    resolver.resolve_env_from()?;
    resolver.resolve_env()?;
    resolver.resolve_files()?;
    resolver.resolve_pull_secret();
    Ok(resolver.resolved)
}

fn environment_sources(step: &StepPlan) -> ReferenceNames {
    let mut names = ReferenceNames::new();
    for (kind, reference) in step.task_plans().flat_map(|task| &task.env).filter_map(|variable| key_ref(variable)) {
        names.insert((kind, reference.name.clone()));
    }
    for (kind, reference) in step.env_from.iter().filter_map(|source| object_ref(source)) {
        names.insert((kind, reference.name.clone()));
    }
    names
}

fn key_ref(variable: &EnvVar) -> Option<(ReferenceKind, &KeyRef)> {
    let source = variable.value_from.as_ref()?;
    match (&source.secret_key_ref, &source.config_map_key_ref) {
        (Some(reference), _) => Some((ReferenceKind::Secret, reference)),
        (None, Some(reference)) => Some((ReferenceKind::ConfigMap, reference)),
        (None, None) => None,
    }
}

fn object_ref(source: &EnvFrom) -> Option<(ReferenceKind, &ObjectRef)> {
    match (&source.secret_ref, &source.config_map_ref) {
        (Some(reference), _) => Some((ReferenceKind::Secret, reference)),
        (None, Some(reference)) => Some((ReferenceKind::ConfigMap, reference)),
        (None, None) => None,
    }
}

/// A step without an image pulls nothing, so it does not use its `imagePullSecret`.
fn pull_secret(step: &StepPlan) -> Option<&str> {
    if step.image.is_some() { step.image_pull_secret.as_deref() } else { None }
}

type Data = BTreeMap<String, Vec<u8>>;

struct Resolver<'a> {
    step: &'a StepPlan,
    found: &'a References,
    resolved: Resolved,
    taken_bytes: usize,
}

impl<'a> Resolver<'a> {
    fn resolve_env_from(&mut self) -> Result<(), String> {
        for source in &self.step.env_from {
            let Some((kind, reference)) = object_ref(source) else { continue };
            let Some(data) = self.look_up_object(kind, &reference.name, reference.optional) else { continue };
            let prefix = source.prefix.as_deref().unwrap_or_default();
            for (key, value) in data {
                let name = format!("{prefix}{key}");
                if !variables::is_name(&name) {
                    self.count_taken(&name, &[])?;
                    continue;
                }
                if let Err(problem) = self.step.check_variable(&name) {
                    return Err(format!("cannot use envFrom {kind:?} {}: {problem}", reference.name));
                }
                self.set_variable(name, kind, format!("{}/{key}", reference.name), value)?;
            }
        }
        Ok(())
    }

    fn resolve_env(&mut self) -> Result<(), String> {
        for variable in &self.step.env {
            let name = &variable.name;
            let Some((kind, reference)) = key_ref(variable) else {
                // The size check uses the longest port number, since the real port is known only at launch.
                let value = if variable.port().is_some() { Some(u16::MAX.to_string()) } else { variable.value.clone() };
                self.resolved.inputs.environment.insert(name.clone(), value.unwrap_or_default());
                self.resolved.inputs.secret_origins.remove(name);
                continue;
            };
            if let Some(value) = self.look_up_key(kind, &reference.name, &reference.key, reference.optional) {
                self.set_variable(name.clone(), kind, format!("{}/{}", reference.name, reference.key), value)?;
            }
        }
        Ok(())
    }

    fn resolve_files(&mut self) -> Result<(), String> {
        for file in &self.step.files {
            if let Some(config_map) = &file.config_map {
                self.add_config_map_files(config_map)?;
            } else if let Some(name) = &file.name {
                self.resolved.inputs.files.insert(name.clone(), file.content.clone().unwrap_or_default().into());
            }
        }
        Ok(())
    }

    fn add_config_map_files(&mut self, config_map: &str) -> Result<(), String> {
        let Some(data) = self.look_up_object(ReferenceKind::ConfigMap, config_map, None) else { return Ok(()) };
        for (key, content) in data {
            let name = paths::relative(key)
                .map_err(|problem| format!("cannot use ConfigMap {config_map}: a key {problem}"))?;
            self.count_taken(&name, content)?;
            self.resolved.inputs.files.insert(name, content.clone());
        }
        Ok(())
    }

    fn resolve_pull_secret(&mut self) {
        if let Some(secret) = pull_secret(self.step) {
            let docker_config = self.look_up_key(ReferenceKind::Secret, secret, DOCKER_CONFIG_KEY, None);
            self.resolved.inputs.docker_config = docker_config.cloned();
        }
    }

    fn look_up_object(&mut self, kind: ReferenceKind, name: &str, optional: Option<bool>) -> Option<&'a Data> {
        let data = self.found.get(&(kind, name.into())).map(|contents| &contents.data.0);
        if data.is_none() && optional != Some(true) {
            self.record_missing(kind, name, format!("{kind:?} {name}, which does not exist"));
        }
        data
    }

    fn look_up_key(
        &mut self,
        kind: ReferenceKind,
        name: &str,
        key: &str,
        optional: Option<bool>,
    ) -> Option<&'a Vec<u8>> {
        let value = self.look_up_object(kind, name, optional)?.get(key);
        if value.is_none() && optional != Some(true) {
            self.record_missing(kind, name, format!("key {key} of {kind:?} {name}, which has no such key"));
        }
        value
    }

    fn count_taken(&mut self, name: &str, value: &[u8]) -> Result<(), String> {
        self.taken_bytes += name.len() + value.len() + ENTRY_OVERHEAD;
        if self.taken_bytes > MAX_TAKEN_BYTES {
            return Err(format!(
                "is too large to launch: it takes over {} KiB from Secrets and ConfigMaps; use fetch or an upload for \
                 large content",
                MAX_TAKEN_BYTES / 1024
            ));
        }
        Ok(())
    }

    fn record_missing(&mut self, kind: ReferenceKind, name: &str, description: String) {
        if self.resolved.missing.is_none() {
            self.resolved.missing = Some(Missing { name: (kind, name.into()), description });
        }
    }

    fn set_variable(&mut self, name: String, kind: ReferenceKind, origin: String, value: &[u8]) -> Result<(), String> {
        self.count_taken(&name, value)?;
        let text = match str::from_utf8(value) {
            Ok(text) if !text.contains('\0') => text,
            _ => return Err(format!("cannot set {name}: the {kind:?}'s value is not text; store it in base64")),
        };
        if kind == ReferenceKind::Secret {
            self.resolved.inputs.secrets.push(text.into());
            self.resolved.inputs.secret_origins.insert(name.clone(), origin);
        } else {
            self.resolved.inputs.secret_origins.remove(&name);
        }
        self.resolved.inputs.environment.insert(name, text.into());
        Ok(())
    }
}
