use serde_json::json;

use crate::System::Metronome;
use crate::tests::{assert_noted, import, sample};

#[test]
fn each_schedule_becomes_a_cron_job() {
    let imported = import(Metronome, sample("metronome-full"));
    let timings: Vec<_> = (imported.manifests.iter())
        .map(|cron| {
            let spec = &cron["spec"];
            let queue = &spec["jobTemplate"]["spec"]["steps"][0]["queueTimeoutSeconds"];
            let timing = ["schedule", "timeZone", "concurrencyPolicy", "suspend"].map(|key| &spec[key]);
            json!([cron["metadata"]["name"], timing, queue])
        })
        .collect();
    let nightly = json!(["search-reindex-nightly", ["15 3 * * *", "Europe/Lisbon", "Forbid", null], 120]);
    let monthly = json!(["search-reindex-monthly", ["0 6 1-7 * +SUN", null, "Allow", true], 900]);
    assert_eq!(timings[..2], [nightly, monthly]);
    assert_eq!(imported.manifests[2]["kind"], "GpuJob");
    assert_noted(&imported, "[0].schedules[0].concurrencyPolicy", "rather than being skipped");
}

#[test]
fn a_job_for_on_demand_gets_a_warning_and_a_back_off_cap_is_no_timeout() {
    let imported = import(Metronome, json!({"id": "a", "schedules": [], "run": {"cmd": "x", "maxLaunchDelay": 5}}));
    assert_eq!(imported.manifests[0]["spec"]["steps"][0]["queueTimeoutSeconds"], json!(null));
    assert_noted(&imported, "run.maxLaunchDelay", "not carried over");
    assert_noted(&imported, "schedules", "starts when it is applied");
}

#[test]
fn a_run_carries_over_and_the_rest_is_named() {
    let imported = import(Metronome, sample("metronome-full"));
    let secret = json!({"secretKeyRef": {"name": "search-db-password", "key": "value"}});
    let step = json!({
        "name": "main",
        "command": ["/bin/sh", "-c", "./reindex --all"],
        "image": "registry.example/search/indexer:9",
        "resources": {"cpu": "0.25", "memory": "1536Mi", "gpu": 2},
        "env": [{"name": "PASSWORD", "valueFrom": secret}, {"name": "SUFFIX", "value": ""}],
        "fetch": [{"uri": "https://files.example/reindex", "executable": true, "extract": false}],
        "volumes": [{"hostPath": "/data/index", "mountPath": "index"}],
        "constraints": [
            {"attribute": "gpu_model", "operator": "In", "values": ["a100"]},
            {"attribute": "rack", "operator": "NotIn", "values": ["r7", "r8"]},
        ],
        "queueTimeoutSeconds": 120,
        "terminationGracePeriodSeconds": 3,
        "retries": {"limit": 10_000},
    });
    let spec = &imported.manifests[0]["spec"]["jobTemplate"]["spec"];
    assert_eq!(*spec, json!({"steps": [step], "activeDeadlineSeconds": 7200}));
    assert_noted(&imported, "[0].run.env.PASSWORD.secret", "create the Secret search-db-password");
    assert_noted(&imported, "[0].run.restart.activeDeadlineSeconds", "stops a running attempt");
    assert_noted(&imported, "[0].labels.runbook", "becomes an annotation");
    for path in ["[0].run.volumes[1]", "[0].run.networks", "[1].dependencies", "[1].run.docker.parameters"] {
        assert_noted(&imported, path, "not carried over");
    }
}
