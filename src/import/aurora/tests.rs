use serde_json::{Value, json};

use crate::System::Aurora;
use crate::tests::{AS_SERVICES, assert_noted, import, noted_paths, sample, template};
use crate::{Options, convert};

fn job(names: &[&str], orders: Value) -> Value {
    let processes: Vec<_> = names.iter().map(|name| json!({"name": name, "cmdline": "echo {{name}}"})).collect();
    let constraints: Vec<_> = orders.as_array().unwrap().iter().map(|order| json!({"order": order})).collect();
    let resources = json!({"cpu": 1.0, "ram": 1_048_577, "disk": 1_048_576});
    let task = json!({"processes": processes, "constraints": constraints, "resources": resources});
    json!({"role": "r", "environment": "test", "task": task})
}

fn column(spec: &Value, field: &str) -> Value {
    spec["steps"].as_array().unwrap().iter().map(|step| step[field].clone()).collect()
}

#[test]
fn a_full_job_carries_over_and_the_rest_is_named() {
    let imported = import(Aurora, sample("aurora-full"));
    let cron = &imported.manifests[0];
    assert_eq!(cron["metadata"]["name"], "speech-prod-weekly-tune");
    assert_eq!(json!([cron["spec"]["schedule"], cron["spec"]["concurrencyPolicy"]]), json!(["0 4 * * SAT", "Forbid"]));
    let spec = &cron["spec"]["jobTemplate"]["spec"];
    let defaults = json!({
        "resources": {"cpu": "4", "memory": "16Gi", "gpu": 2},
        "image": "registry.example/speech/tuner:3",
        "volumes": [{"hostPath": "/data/audio", "mountPath": "/audio", "readOnly": true}],
        "constraints": [
            {"attribute": "gpu_model", "operator": "In", "values": ["a100", "h100"]},
            {"attribute": "rack", "operator": "NotIn", "values": ["r9"]},
        ],
        "runAsUser": "speech",
        "env": [{"name": "LOGNAME", "value": "speech"}, {"name": "USER", "value": "speech"}],
    });
    assert_eq!(json!([spec["defaults"], spec["workspace"], spec["priority"]]), json!([defaults, {"size": "20Gi"}, 5]));
    assert_eq!(column(spec, "name"), json!(["get-audio", "get-text", "tune", "report"]));
    assert_eq!(column(spec, "when"), json!([null, null, null, "Always"]));
    assert_eq!(column(spec, "timeoutSeconds"), json!([null, null, null, 45]));
    assert_eq!(spec["steps"][0]["retries"], json!({"limit": 5, "backoffSeconds": 20, "onUnreachable": "Relaunch"}));
    assert_eq!(spec["steps"][3]["retries"], json!({"onUnreachable": "Relaunch"}));
    assert_noted(&imported, "jobs[0].task.processes", "get_audio, get_text, tune, report");
    assert_noted(&imported, "jobs[0].task.processes[1].cmdline", "{{thermos.ports[http]}} is left as written");
    assert_noted(&imported, "jobs[0].cron_schedule", "UTC");
    assert_noted(&imported, "jobs[1].service", "not a service");
    for path in ["jobs[0].constraints.host", "jobs[0].task.processes[4]", "jobs[0].tier", "jobs[1].announce"] {
        assert_noted(&imported, path, "not carried over");
    }
}

#[test]
fn the_defaults_that_inspect_prints_cause_no_notes() {
    let imported = import(Aurora, sample("aurora"));
    let expected = ["instances", "role", "task.resources.disk", "task.processes[1].cmdline", "task.processes[2].final"];
    assert_eq!(noted_paths(&imported), expected);
}

#[test]
fn one_process_needs_no_workspace_and_bytes_round_up() {
    let job = &import(Aurora, job(&["only"], json!([]))).manifests[0];
    assert_eq!(job["metadata"]["name"], "r-test-only");
    assert_eq!(job["spec"]["defaults"]["resources"], json!({"cpu": "1", "memory": "2Mi", "disk": "1Mi"}));
    let step = json!({"name": "only", "command": ["/bin/bash", "-c", "export HOME=\"$PWD\"\necho only"]});
    assert_eq!(json!([job["spec"]["steps"], job["spec"]["workspace"]]), json!([[step], null]));
}

#[test]
fn steps_follow_the_constraints_and_get_distinct_names() {
    let imported = import(Aurora, job(&["a_b", "c", "A.B"], json!([["c", "a_b"], ["A.B", "c"]])));
    assert_eq!(column(&imported.manifests[0]["spec"], "name"), json!(["a-b", "c", "a-b-2"]));
    assert!(!noted_paths(&imported).contains(&"task.processes"));
}

#[test]
fn an_impossible_order_is_refused() {
    for (names, orders, error) in [
        (["a", "b"], json!([["a", "b"], ["b", "a"]]), "task.constraints: the order has a cycle"),
        (["a", "b"], json!([["a", "c"]]), "task.constraints[0].order: there is no process \"c\""),
        (["a", "a"], json!([]), "task.processes[1].name: repeats \"a\""),
    ] {
        assert_eq!(convert(Aurora, Options::default(), job(&names, orders)).unwrap_err(), error);
    }
}

#[test]
fn with_parallel_a_step_needs_only_what_the_constraints_put_before_it() {
    let mut input = job(
        &["tail", "get_a", "get_b", "train", "clean", "mail"],
        json!([["get_a", "tail", "train"], ["get_b", "train"]]),
    );
    input["task"]["processes"][0]["ephemeral"] = true.into();
    input["task"]["processes"][4]["final"] = true.into();
    input["task"]["processes"][5]["final"] = true.into();
    let parallel = |input: &Value| convert(Aurora, Options { parallel: true, service: false }, input.clone()).unwrap();
    let imported = parallel(&input);
    let spec = &imported.manifests[0]["spec"];
    assert_eq!(column(spec, "name"), json!(["get-a", "get-b", "train", "clean", "mail"]));
    assert_eq!(column(spec, "needs"), json!([[], [], ["get-a", "get-b"], ["train"], ["train"]]));
    assert_noted(&imported, "task.processes", "each asks for all of the task's resources");
    assert_eq!(
        column(&import(Aurora, input.clone()).manifests[0]["spec"], "needs"),
        json!([null, null, null, null, null])
    );

    input["task"]["max_concurrency"] = 2.into();
    assert_noted(&parallel(&input), "task.max_concurrency", "not carried over");
    input["task"]["max_concurrency"] = 1.into();
    assert_eq!(parallel(&input).manifests, import(Aurora, input).manifests);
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
