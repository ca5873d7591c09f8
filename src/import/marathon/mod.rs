//! Each Marathon app becomes a GpuJob of one step, or a GpuService.

pub mod constraints;
mod service;
pub mod task;
#[cfg(test)]
mod tests;

use serde_json::{Value, json};

use self::service::Ports;
use self::task::{GivenVariables, Image, MARATHON_VOLUME, Secrets};
use crate::shared::Options;
use crate::shared::draft::Draft;
use crate::shared::fields::Fields;
use crate::shared::names::ObjectNames;
use crate::shared::settings::{self, MAX_RETRIES, non_empty};
use gpujob_core::api::quantity::Size;
use gpujob_core::api::{Constraint, Fetch, FieldError, GpuJobSpec, Retries, Step};

const DEFAULT_BACKOFF_SECONDS: u32 = 1;
/// Marathon's API adds these fields to an app's definition.
#[rustfmt::skip]
const STATE_FIELDS: [&str; 12] = [
    "version", "versionInfo", "deployments", "tasks", "tasksStaged", "tasksRunning", "tasksHealthy", "tasksUnhealthy",
    "taskStats", "tasksStats", "lastTaskFailure", "readinessCheckResults",
];

/// Marathon's defaults for the fields that are not converted. A field with its default value gets no note.
fn marathon_defaults() -> Value {
    json!({
        "acceptedResourceRoles": ["*"],
        "backoffFactor": 1.15,
        "executor": "//cmd",
        "killSelection": "YOUNGEST_FIRST",
        "maxLaunchDelaySeconds": 300,
        "networks": [{"mode": "host"}],
        "requirePorts": false,
        "role": "*",
        "tty": false,
        "unreachableStrategy": {"inactiveAfterSeconds": 0, "expungeAfterSeconds": 0},
        "upgradeStrategy": {"minimumHealthCapacity": 1, "maximumOverCapacity": 1},
    })
}

/// Converts an app, or a group with all the apps below it.
pub fn convert(mut definition: Fields, options: Options, names: &mut ObjectNames) -> Result<Vec<Value>, FieldError> {
    if definition.has("apps") || definition.has("groups") {
        convert_group(&mut definition, "", options, names)
    } else {
        Ok(vec![convert_app(definition, "", options, names)?])
    }
}

/// `parent_id` is the id of the enclosing group, and is empty at the top.
fn convert_group(
    group: &mut Fields,
    parent_id: &str,
    options: Options,
    names: &mut ObjectNames,
) -> Result<Vec<Value>, FieldError> {
    let id = match group.text("id")? {
        Some(own_id) => full_id(parent_id, &own_id),
        None => parent_id.into(),
    };
    let mut manifests = Vec::new();
    for app in group.objects("apps")? {
        manifests.push(convert_app(app, &id, options, names)?);
    }
    for mut inner in group.objects("groups")? {
        manifests.extend(convert_group(&mut inner, &id, options, names)?);
    }
    group.skip_defaults(&json!({"enforceRole": false}));
    group.skip_state(&["version", "versionInfo"]);
    Ok(manifests)
}

/// An id without a leading slash is relative to `parent_id`.
fn full_id(parent_id: &str, id: &str) -> String {
    if parent_id.is_empty() || id.starts_with('/') {
        return id.into();
    }
    format!("{}/{id}", parent_id.trim_end_matches('/'))
}

fn convert_app(
    mut app: Fields,
    parent_id: &str,
    options: Options,
    names: &mut ObjectNames,
) -> Result<Value, FieldError> {
    let id = full_id(parent_id, &app.require::<String>("id")?);
    if app.has("containers") {
        return Err(app.error("containers", "this is a pod; only apps can be imported"));
    }
    let name = if options.service {
        names.jobs.assign_for_service(id.trim_start_matches('/'), &app, "id")
    } else {
        app.note(
            "id",
            format!(
                "{id} is a service, and a GpuJob is a batch job: it ends when its command succeeds, and a failure is \
                 retried {MAX_RETRIES} times, with a pause that doubles; --service keeps its ports, health checks and \
                 rolling updates"
            ),
        );
        names.jobs.assign(id.trim_start_matches('/'), &app, "id")
    };
    let mut draft = Draft::new("marathon", &id);
    draft.read_labels(app.object("labels")?)?;

    let mut secrets = Secrets::new(app.object("secrets")?, &mut names.secrets);
    let mut container = app.object("container")?;
    // Only validate the type, since gpujob runs both types the same way.
    container.choice("type", &[("DOCKER", ()), ("MESOS", ())])?;
    let mut docker = container.object("docker")?;
    let ports = if options.service { Some(Ports::read(&mut app, &mut container, &mut docker)?) } else { None };
    let given = ports.as_ref().map(|ports| ports.variables(&id)).unwrap_or_default();
    let mut step = step(&mut app, &mut container, &mut docker, given, &mut secrets)?;

    let manifest = if let Some(ports) = ports {
        let spec = service::spec(&mut app, &ports, &mut step)?;
        app.skip_defaults(&json!({"backoffSeconds": DEFAULT_BACKOFF_SECONDS}));
        draft.service_manifest(&name, &spec, &step)
    } else {
        draft.spec = batch_job(&mut app, step)?;
        draft.manifest(&name, None)
    };
    app.skip_defaults(&marathon_defaults());
    app.skip_state(&STATE_FIELDS);
    manifest.map_err(|why| app.error("id", format!("{id} {why}")))
}

fn batch_job(app: &mut Fields, mut step: Step) -> Result<GpuJobSpec, FieldError> {
    let backoff_seconds = Some(app.take("backoffSeconds")?.unwrap_or(DEFAULT_BACKOFF_SECONDS));
    step.settings.retries = Some(Retries { limit: Some(MAX_RETRIES), backoff_seconds, ..Retries::default() });
    let instances = app.take("instances")?.unwrap_or(1);
    step.array = settings::array(app, "instances", instances);
    Ok(GpuJobSpec { steps: vec![step], suspend: (instances == 0).then_some(true), ..GpuJobSpec::default() })
}

fn step(
    app: &mut Fields,
    container: &mut Fields,
    docker: &mut Fields,
    given: GivenVariables,
    secrets: &mut Secrets,
) -> Result<Step, FieldError> {
    docker.skip_defaults(&json!({"forcePullImage": false, "privileged": false, "network": "HOST"}));
    let image = docker.text("image")?.map(|name| Image { name, path: docker.path_of("image") });

    let mut step = task::step(app, image, given, secrets)?;
    if docker.has("pullConfig") {
        let secret = secrets.resolve(docker.object("pullConfig")?, "of the type kubernetes.io/dockerconfigjson")?;
        step.settings.image_pull_secret = Some(secret);
    }
    step.settings.resources.get_or_insert_default().shared_memory = shared_memory(container)?;
    step.settings.volumes = non_empty(settings::volumes(container, MARATHON_VOLUME)?);
    step.settings.fetch = non_empty(downloads(app)?);
    step.settings.constraints = non_empty(placement(app)?);
    Ok(step)
}

fn shared_memory(container: &mut Fields) -> Result<Option<Size>, FieldError> {
    let mut linux = container.object("linuxInfo")?;
    linux.skip_defaults(&json!({"seccomp": {"unconfined": false}}));
    let mut ipc = linux.object("ipcInfo")?;
    let size = ipc.amount("shmSize")?.and_then(settings::size);
    if size.is_some() {
        ipc.skip_defaults(&json!({"mode": "PRIVATE"}));
    }
    Ok(size)
}

fn downloads(app: &mut Fields) -> Result<Vec<Fetch>, FieldError> {
    let mut downloads = task::downloads(app, "fetch")?;
    let uris: Vec<String> = app.take("uris")?.unwrap_or_default();
    for (index, uri) in uris.into_iter().enumerate() {
        // Older versions of the API repeat each entry of `fetch` in `uris`.
        if downloads.iter().any(|fetch| fetch.uri == uri) {
            continue;
        }
        let path = app.path_of_item("uris", index);
        downloads.extend(task::usable_download(Fetch { uri, ..Fetch::default() }, app, &path));
    }
    Ok(downloads)
}

fn placement(app: &mut Fields) -> Result<Vec<Constraint>, FieldError> {
    let written: Vec<Vec<String>> = app.take("constraints")?.unwrap_or_default();
    let mut kept = Vec::new();
    for (index, words) in written.iter().enumerate() {
        let path = app.path_of_item("constraints", index);
        let converted = match &words[..] {
            [field, operator] => constraints::convert(field, operator, ""),
            [field, operator, value] => constraints::convert(field, operator, value),
            _ => return Err(FieldError::with_colon(path, "must be a field, an operator and at most one value")),
        };
        kept.extend(converted.with_note_on(app, &path));
    }
    Ok(kept)
}
