use serde_json::{Value, json};

use super::{AS_SERVICES, assert_noted, noted_paths, sample};
use crate::System::{Aurora, Marathon};
use crate::{Imported, convert};

fn app(mut fields: Value) -> Imported {
    fields["id"] = json!("/3d/viewer");
    fields["cmd"] = json!("serve");
    convert(Marathon, AS_SERVICES, fields).unwrap()
}

fn template(imported: &Imported) -> &Value {
    &imported.manifests[0]["spec"]["template"]
}

/// Each variable that is a port, as `NAME=port`.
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
fn an_aurora_service_becomes_one_and_a_batch_job_only_gains_its_ports() {
    let imported = convert(Aurora, AS_SERVICES, sample("aurora-full")).unwrap();
    let [cron, service] = &imported.manifests[..] else { panic!("{imported:?}") };
    assert_eq!(json!([cron["kind"], service["kind"]]), json!(["GpuCronJob", "GpuService"]));
    let steps = cron["spec"]["jobTemplate"]["spec"]["steps"].as_array().unwrap();
    assert_eq!(steps.iter().filter(|step| step["ports"] == json!(["http"])).count(), 1);
    assert_eq!(
        json!([service["spec"]["template"]["ports"], service["spec"]["minReadySeconds"]]),
        json!([["http"], 45])
    );
    assert!(imported.notes.iter().all(|note| !note.contains("left as written") && !note.contains("daemon")));

    let imported = convert(Aurora, AS_SERVICES, sample("aurora-service")).unwrap();
    let liveness = json!({
        "http": {"port": "http", "path": "/health"}, "periodSeconds": 1, "timeoutSeconds": 5, "failureThreshold": 3,
        "startupSeconds": 120,
    });
    assert_eq!(json!([template(&imported)["ports"], template(&imported)["liveness"]]), json!([["http"], liveness]));
    assert_noted(&imported, "task.processes[3]", "no final process");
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
