use serde_json::json;

use super::{assert_noted, import, noted_paths, sample};
use crate::System::Marathon;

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

#[test]
fn a_download_is_named_by_its_path_whatever_its_query_ends_in() {
    let signed = "https://files.example/model.tgz?signature=x/";
    let imported = import(Marathon, json!({"id": "a", "cmd": "x", "uris": [signed, "https://files.example/"]}));
    assert_eq!(imported.manifests[0]["spec"]["steps"][0]["fetch"], json!([{"uri": signed}]));
    assert_noted(&imported, "uris[1]", "its file name");
}
