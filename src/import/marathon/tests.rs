use serde_json::{Value, json};

use crate::System::Marathon;
use crate::tests::{AS_SERVICES, assert_noted, import, noted_paths, sample, template};
use crate::{Imported, convert};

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

fn app(mut fields: Value) -> Imported {
    fields["id"] = json!("/3d/viewer");
    fields["cmd"] = json!("serve");
    convert(Marathon, AS_SERVICES, fields).unwrap()
}

fn port_variables(imported: &Imported) -> Vec<String> {
    let describe =
        |variable: &Value| Some(format!("{}={}", variable["name"].as_str()?, variable["valueFrom"]["port"].as_str()?));
    template(imported)["env"].as_array().unwrap().iter().filter_map(describe).collect()
}

#[test]
fn a_full_app_keeps_its_ports_check_instances_and_strategy() {
    let imported = convert(Marathon, AS_SERVICES, sample("marathon-full")).unwrap();
    let mut spec = imported.manifests[0]["spec"].as_object().unwrap().clone();
    let step = spec.remove("template").unwrap();
    assert_eq!(json!(spec), json!({"replicas": 3, "maxUnavailable": 0, "maxSurge": 3, "servicePorts": {"api": 10101}}));
    assert_eq!(port_variables(&imported), ["PORT=api", "PORT0=api", "PORT_API=api", "PORT_10101=api"]);
    let liveness = json!({
        "http": {"port": "api", "path": "/ready"}, "initialDelaySeconds": 15, "periodSeconds": 60, "timeoutSeconds": 20,
        "failureThreshold": 3, "startupSeconds": 300,
    });
    assert_eq!(
        json!([step["liveness"], step["readiness"]["failureThreshold"], step["retries"]]),
        json!([liveness, 1, null])
    );
    assert_noted(&imported, "app.upgradeStrategy", "waits until the GPUs");
    for path in ["app.cmd", "app.healthChecks", "app.portDefinitions", "app.instances"] {
        assert!(!noted_paths(&imported).contains(&path), "{path}");
    }
}

#[test]
fn ports_come_from_whichever_field_the_app_has() {
    assert_eq!(app(json!({})).manifests[0]["metadata"]["name"], "app-3d-viewer");
    assert_eq!(port_variables(&app(json!({}))), ["PORT=port0", "PORT0=port0"]);
    assert_eq!(template(&app(json!({"portDefinitions": [], "ports": []})))["ports"], json!(null));
    let own = app(json!({"ports": [0, 81], "env": {"PORT": "1", "HOST": "h"}}));
    assert_eq!(port_variables(&own), ["PORT0=port0", "PORT1=port1", "PORT_81=port1"]);
    assert_eq!(template(&own)["command"][2], "export PORTS=\"$GPUJOB_PORT_PORT0,$GPUJOB_PORT_PORT1\"\nserve");

    let mapped =
        app(json!({"container": {"portMappings": [{"containerPort": 80, "servicePort": 9, "name": "Web_UI"}]}}));
    assert_eq!(port_variables(&mapped), ["PORT=web-ui", "PORT0=web-ui", "PORT_WEB_UI=web-ui", "PORT_80=web-ui"]);
    assert_eq!(mapped.manifests[0]["spec"]["servicePorts"], json!({"web-ui": 9}));
    assert_noted(&mapped, "container.portMappings[0].containerPort", "listen on $PORT0, not on 80");
}

#[test]
fn the_first_usable_health_check_is_taken_and_the_rest_named() {
    let checks = json!([{"portIndex": 1}, {"protocol": "COMMAND", "command": {"value": "ask $HOST $MESOS_TASK_ID"}, "maxConsecutiveFailures": 0}, {}]);
    let imported = app(json!({"healthChecks": checks}));
    let line = "export HOST=\"$GPUJOB_HOST\"\nexport PORTS=\"$GPUJOB_PORT_PORT0\"\nask $HOST $MESOS_TASK_ID";
    assert_eq!(template(&imported)["readiness"]["command"], json!(["/bin/sh", "-c", line]));
    assert_noted(&imported, "healthChecks[1].command", "uses $MESOS_TASK_ID");
    assert_eq!(template(&imported)["liveness"], json!(null));
    assert_noted(&imported, "healthChecks[0]", "its port is not one of the app's");
    assert_noted(&imported, "healthChecks[2]", "an earlier one was taken");

    let check = json!({"protocol": "COMMAND", "command": {"value": "ask"}});
    let in_image = |cmd: Option<&str>| {
        let app = json!({"id": "a", "cmd": cmd, "container": {"docker": {"image": "i"}}, "healthChecks": [check]});
        convert(Marathon, AS_SERVICES, app).unwrap()
    };
    assert!(template(&in_image(Some("serve")))["readiness"]["command"].is_array());
    assert_noted(&in_image(None), "healthChecks[0]", "entrypoint cannot be checked by a command");

    let both = app(
        json!({"portDefinitions": [{"name": "http-api"}], "healthChecks": [{"protocol": "TCP"}], "readinessChecks": [{"path": "up"}]}),
    );
    assert_eq!(template(&both)["readiness"]["http"], json!({"port": "http-api", "path": "/up"}));
    assert_eq!(template(&both)["liveness"]["tcp"], json!({"port": "http-api"}));
}

#[test]
fn an_upgrade_strategy_is_rounded_as_marathon_rounds_it() {
    for (instances, healthy, over, bounds) in
        [(5, 0.5, 0.5, [2, 2]), (5, 1.0, 0.0, [0, 1]), (5, 0.0, 0.0, [5, 0]), (0, 1.0, 1.0, [0, 1])]
    {
        let strategy = json!({"minimumHealthCapacity": healthy, "maximumOverCapacity": over});
        let spec = &app(json!({"instances": instances, "upgradeStrategy": strategy})).manifests[0]["spec"];
        assert_eq!(json!([spec["maxUnavailable"], spec["maxSurge"]]), json!(bounds));
    }
}

#[test]
fn a_variable_that_would_steer_an_entrypoints_http_check_is_left_out_and_named() {
    let container = json!({"docker": {"image": "web"}});
    let fields =
        json!({"id": "web", "container": container, "env": {"no_proxy": "x", "KEPT": "y"}, "healthChecks": [{}]});
    let imported = convert(Marathon, AS_SERVICES, fields).unwrap();
    assert_eq!(template(&imported)["env"][0]["name"], "KEPT");
    assert_noted(&imported, "env", "no_proxy would steer the http check");
}
