//! Each Marathon app becomes a GpuJob of one step.

use serde_json::{Value, json};

use super::fields::Fields;
use super::launch::{self, Image, Secrets};
use super::manifest::Draft;
use super::settings::{self, MAX_RETRIES, listed};
use super::{Namespace, constraints};
use crate::api::quantity::Size;
use crate::api::{Constraint, Fetch, Retries};

const DEFAULT_BACKOFF_SECONDS: u32 = 1;
#[rustfmt::skip]
const STATE: [&str; 12] = [
    "version", "versionInfo", "deployments", "tasks", "tasksStaged", "tasksRunning", "tasksHealthy", "tasksUnhealthy",
    "taskStats", "tasksStats", "lastTaskFailure", "readinessCheckResults",
];

fn defaults() -> Value {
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

/// An app, or a group with all the apps below it. `parent` is the id of the group that it is in.
pub fn convert(mut definition: Fields, parent: &str, namespace: &mut Namespace) -> Result<Vec<Value>, String> {
    if !definition.has("apps") && !definition.has("groups") {
        return Ok(vec![convert_app(definition, parent, namespace)?]);
    }
    convert_group(&mut definition, parent, namespace)
}

fn convert_group(group: &mut Fields, parent: &str, namespace: &mut Namespace) -> Result<Vec<Value>, String> {
    let id = group.text("id")?.map_or(parent.into(), |own| full_id(parent, &own));
    let mut manifests = Vec::new();
    for app in group.objects("apps")? {
        manifests.push(convert_app(app, &id, namespace)?);
    }
    for mut inner in group.objects("groups")? {
        manifests.extend(convert_group(&mut inner, &id, namespace)?);
    }
    group.skip_defaults(&json!({"enforceRole": false}));
    group.skip_state(&["version", "versionInfo"]);
    Ok(manifests)
}

/// An id without a leading slash is relative to its group's.
fn full_id(parent: &str, id: &str) -> String {
    if parent.is_empty() || id.starts_with('/') { id.into() } else { format!("{}/{id}", parent.trim_end_matches('/')) }
}

fn convert_app(mut app: Fields, parent: &str, namespace: &mut Namespace) -> Result<Value, String> {
    let id = full_id(parent, &app.require::<String>("id")?);
    if app.has("containers") {
        return Err(app.about("containers", "this is a pod; only apps can be imported"));
    }
    app.note(
        "id",
        format!(
            "{id} is a service, and a GpuJob is a batch job: it ends when its command succeeds, and has no ports, \
             health checks or rolling updates. A failure is retried {MAX_RETRIES} times, with a pause that doubles"
        ),
    );
    let name = namespace.jobs.claim(id.trim_start_matches('/'), &app, "id");
    let mut draft = Draft::new("marathon", &id);
    draft.read_labels(app.object("labels")?)?;

    let mut secrets = Secrets::new(app.object("secrets")?, &mut namespace.secrets);
    let mut container = app.object("container")?;
    container.choice("type", &[("DOCKER", ()), ("MESOS", ())])?;
    let mut docker = container.object("docker")?;
    docker.skip_defaults(&json!({"forcePullImage": false, "privileged": false, "network": "HOST"}));
    let image = docker.text("image")?.map(|name| Image { name, path: docker.path_of("image") });

    let mut step = launch::step(&mut app, image, &mut secrets)?;
    if docker.has("pullConfig") {
        let secret = secrets.resolve(docker.object("pullConfig")?, "of the type kubernetes.io/dockerconfigjson")?;
        step.settings.image_pull_secret = Some(secret);
    }
    step.settings.resources.get_or_insert_default().shared_memory = shared_memory(&mut container)?;
    step.settings.volumes = listed(settings::volumes(&mut container, ["hostPath", "containerPath"])?);
    step.settings.fetch = listed(downloads(&mut app)?);
    step.settings.constraints = listed(placement(&mut app)?);
    let backoff_seconds = Some(app.take("backoffSeconds")?.unwrap_or(DEFAULT_BACKOFF_SECONDS));
    step.settings.retries = Some(Retries { limit: Some(MAX_RETRIES), backoff_seconds, ..Retries::default() });

    let instances = app.take("instances")?.unwrap_or(1);
    step.array = settings::array(&app, "instances", instances);
    draft.spec.suspend = (instances == 0).then_some(true);
    draft.spec.steps = vec![step];
    app.skip_defaults(&defaults());
    app.skip_state(&STATE);
    draft.manifest(&name, None).map_err(|why| app.about("id", format!("{id} {why}")))
}

fn shared_memory(container: &mut Fields) -> Result<Option<Size>, String> {
    let mut linux = container.object("linuxInfo")?;
    linux.skip_defaults(&json!({"seccomp": {"unconfined": false}}));
    let mut ipc = linux.object("ipcInfo")?;
    let size = ipc.amount("shmSize")?.and_then(settings::size);
    if size.is_some() {
        ipc.skip_defaults(&json!({"mode": "PRIVATE"}));
    }
    Ok(size)
}

/// Older versions of the API repeat each entry of `fetch` in `uris`.
fn downloads(app: &mut Fields) -> Result<Vec<Fetch>, String> {
    let mut downloads = settings::downloads(app, "fetch")?;
    for (index, uri) in app.take::<Vec<String>>("uris")?.into_iter().flatten().enumerate() {
        if downloads.iter().all(|fetch| fetch.uri != uri) {
            let fetch = Fetch { uri, extract: None, executable: None, cache: None, once: None, output_file: None };
            downloads.extend(settings::usable_download(fetch, app, &format!("{}[{index}]", app.path_of("uris"))));
        }
    }
    Ok(downloads)
}

fn placement(app: &mut Fields) -> Result<Vec<Constraint>, String> {
    let mut kept = Vec::new();
    for (index, words) in app.take::<Vec<Vec<String>>>("constraints")?.into_iter().flatten().enumerate() {
        let path = format!("{}[{index}]", app.path_of("constraints"));
        let (constraint, note) = match &words[..] {
            [field, operator] => constraints::of_marathon(field, operator, ""),
            [field, operator, value] => constraints::of_marathon(field, operator, value),
            _ => return Err(format!("{path}: must be a field, an operator and at most one value")),
        };
        kept.extend(constraint);
        note.inspect(|note| app.note_at(&path, note));
    }
    Ok(kept)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::import::System::Marathon;
    use crate::import::tests::{assert_noted, import, noted_paths, sample};

    #[test]
    fn a_full_app_carries_over_and_the_rest_is_named() {
        let imported = import(Marathon, sample("marathon-full"));
        let job = &imported.manifests[0];
        assert_eq!(job["metadata"]["name"], "vision-embedder");
        assert_eq!(job["metadata"]["labels"], json!({"team": "vision", "on": "yes"}));
        let secret = json!({"secretKeyRef": {"name": "vision-store-token", "key": "value"}});
        let step = json!({
            "name": "main",
            "command": ["/bin/sh", "-c", "python embed.py --port $PORT0"],
            "array": {"count": 3, "parallelism": 3},
            "image": "registry.example/vision/embedder:4.2",
            "imagePullSecret": "vision-registry",
            "resources": {"cpu": "2.5", "memory": "6Gi", "disk": "1501Mi", "gpu": 1, "sharedMemory": "512Mi"},
            "env": [
                {"name": "BATCH", "value": "1_000"},
                {"name": "TOKEN", "valueFrom": secret},
                {"name": "VERBOSE", "value": "off"},
            ],
            "fetch": [
                {"uri": "https://files.example/model.tgz", "cache": true, "outputFile": "weights.tgz"},
                {"uri": "https://files.example/words.txt"},
            ],
            "volumes": [{"hostPath": "/data/images", "mountPath": "/images", "readOnly": true}],
            "constraints": [{"attribute": "hostname", "operator": "Matches", "values": ["gpu-[0-9]+"]}],
            "runAsUser": "vision",
            "terminationGracePeriodSeconds": 45,
            "retries": {"limit": 10_000, "backoffSeconds": 5},
        });
        assert_eq!(job["spec"], json!({"steps": [step]}));
        assert_noted(&imported, "app.id", "is a service");
        assert_noted(&imported, "app.cmd", "$PORT0");
        assert_noted(&imported, "app.user", "--allow-user vision");
        assert_noted(&imported, "app.container.volumes[0].hostPath", "--allow-host-path /data/images");
        for path in [
            "app.constraints[1]",
            "app.container.docker.forcePullImage",
            "app.container.volumes[1]",
            "app.env.MESOS_HOME",
            "app.healthChecks",
            "app.portDefinitions",
            "app.secrets.unused",
            "app.uris[2]",
            "app.version, app.tasksRunning",
        ] {
            assert_noted(&imported, path, "not carried over");
        }
        assert!(!noted_paths(&imported).contains(&"app.upgradeStrategy"));
    }

    #[test]
    fn every_app_of_nested_groups_converts_under_its_full_id() {
        let inner = json!({"id": "vision", "apps": [{"id": "embed", "cmd": "x"}], "pods": [{"id": "p"}], "groups": [{"id": "empty"}]});
        let unnamed = json!({"apps": [{"id": "/elsewhere", "cmd": "x"}, {"id": "serve", "cmd": "x"}]});
        let imported = import(Marathon, json!({"id": "/lab", "groups": [inner, unnamed], "dependencies": ["/db"]}));
        let names: Vec<_> = imported.manifests.iter().map(|job| job["metadata"]["name"].clone()).collect();
        assert_eq!(names, ["lab-vision-embed", "elsewhere", "lab-serve"]);
        assert_noted(&imported, "groups[0].pods", "not carried over");
        assert_noted(&imported, "dependencies", "not carried over");
    }

    #[test]
    fn args_are_the_command_or_go_to_the_entrypoint() {
        let plain = import(Marathon, json!({"id": "a", "args": ["ls", "$x y"], "env": {"PATH": "/bin"}}));
        let step = &plain.manifests[0]["spec"]["steps"][0];
        assert_eq!((&step["command"], &step["env"][0]["name"]), (&json!(["ls", "$x y"]), &json!("PATH")));

        let container = json!({"docker": {"image": "tool"}});
        let boxed = import(Marathon, json!({"id": "a", "args": ["-v"], "env": {"PATH": "/x"}, "container": container}));
        let step = &boxed.manifests[0]["spec"]["steps"][0];
        assert_eq!(json!([step["command"], step["args"], step["env"]]), json!([null, ["-v"], null]));
        assert_noted(&boxed, "env.PATH", "set command");
    }

    #[test]
    fn apps_of_a_list_get_distinct_names_and_one_scaled_to_zero_is_suspended() {
        let apps = json!({"apps": [{"id": "/a/b", "cmd": "x"}, {"id": "/a.b", "cmd": "x", "instances": 0}]});
        let imported = import(Marathon, apps);
        let found: Vec<_> =
            imported.manifests.iter().map(|job| json!([job["metadata"]["name"], job["spec"]["suspend"]])).collect();
        assert_eq!(found, [json!(["a-b", null]), json!(["a-b-2", true])]);
        assert_noted(&imported, "apps[1].id", "a-b is taken");
    }
}
