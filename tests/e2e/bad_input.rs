//! Bad input is refused at apply, or fails its own job with the field's name, and harms no other.

use crate::harness::*;

#[test]
pub fn the_api_server_refuses_what_it_can_tell_is_wrong() {
    let bed = Testbed::start(&[]);
    let step = |fields: &str| format!("steps: [{{name: a, script: x, {fields}}}]");
    for (spec, expected) in [
        ("steps: []".into(), &["spec.steps", "at least 1"][..]),
        ("runId: x".into(), &["spec.steps", "Required"]),
        ("steps: [{name: a, script: x}, {name: a, script: x}]".into(), &["spec.steps[1]", "Duplicate"]),
        ("steps: [{name: Big_Name, script: x}]".into(), &["spec.steps[0].name"]),
        (step("command: [x]"), &["spec.steps[0]", "either script or command"]),
        (step("resources: {gpu: 0.5}"), &["resources.gpu", "integer"]),
        (step("resources: {gpu: -1}"), &["resources.gpu"]),
        (step("resources: {gpu: 100000}"), &["resources.gpu"]),
        (step("resources: {gpus: 1}"), &["unknown field", "resources.gpus"]),
        (step("resources: {cpu: -1}"), &["resources.cpu"]),
        (step("resources: {cpu: '0'}"), &["resources.cpu"]),
        (step("resources: {cpu: abc}"), &["resources.cpu"]),
        (step("resources: {cpu: 1000000}"), &["resources.cpu"]),
        (step("resources: {memory: 4096}"), &["resources.memory", "512Mi or 4Gi"]),
        (step("resources: {memory: '4096'}"), &["resources.memory", "512Mi or 4Gi"]),
        (step("resources: {memory: 512m}"), &["resources.memory", "512Mi or 4Gi"]),
        (step("resources: {memory: -1Gi}"), &["resources.memory"]),
        (step("resources: {disk: 99999999999999999999Gi}"), &["resources.disk"]),
        (step("terminationGracePeriodSeconds: -1"), &["terminationGracePeriodSeconds"]),
        (step("env: [{name: MESOS_SANDBOX, value: x}]"), &["env[0].name", "reserved"]),
        (step("env: [{name: LIBPROCESS_IP, value: x}]"), &["env[0].name", "reserved"]),
        (step("env: [{name: GPUJOB_GPUS, value: x}]"), &["env[0].name", "reserved"]),
        (step("env: [{name: 'A=$(id)', value: x}]"), &["env[0].name"]),
        (step("envFrom: [{secretRef: {name: other/secret}}]"), &["secretRef.name"]),
        (step("envFrom: [{secretRef: {name: secret, namespace: other}}]"), &["unknown field"]),
        (step("resources: {custom: {gpus: 1}}"), &["resources.custom", "not custom"]),
        (step("array: {count: 100001}"), &["array.count"]),
        (step("array: {count: 2}, nodes: 2"), &["either array or nodes"]),
        (step("groups: [{name: a}, {name: a}]"), &["steps[0].groups", "the same name"]),
        (step("groups: [{name: a, helper: true}]"), &["steps[0].groups", "every group is a helper"]),
        (step("liveness: {periodSeconds: 1}"), &["steps[0].liveness", "one of http, tcp and command"]),
        (step("files: [{name: a}]"), &["files[0]", "name and content"]),
        (step("retries: {memoryGrowthPercent: 50}"), &["retries", "maxMemory"]),
        (format!("defaults: {{env: [{{name: MESOS_X}}]}}, {}", step("")), &["spec.defaults.env[0].name"]),
        (format!("workspace: {{size: 1Gi, sharedPath: /x}}, {}", step("")), &["spec.workspace", "exactly one"]),
    ] {
        let refusal = bed.kube.try_kubectl(&["create", "-f", "-"], &bed.manifest("job", &spec));
        assert_says(refusal.expect_err(&spec), expected);
    }

    bed.submit("job", &format!("workspace: {{size: 1Gi}}, {}", step("")));
    assert_eq!(bed.status("job"), json!({"observedGeneration": -1}));
    for changed in ["workspace: {size: 2Gi},", "workspace: {sharedPath: /x},", ""] {
        let refusal = bed.kube.try_kubectl(
            &["apply", "--server-side", "-f", "-"],
            &bed.manifest("job", &format!("{changed} {}", step(""))),
        );
        assert_says(refusal.unwrap_err(), &["spec.workspace", "once set"]);
    }
    bed.patch("job", json!({"workspace": {"releaseAfterSeconds": 5}}));
    assert_says(bed.kube.kubectl("explain gj.spec.steps.resources.gpu"), &["Whole GPUs"]);
}

#[test]
fn the_rest_fails_the_job_and_names_the_field() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let text = |bytes| "x".repeat(bytes);
    let nested = format!("{}1{}", "{a: ".repeat(300), "}".repeat(300));
    let cases = [
        ("steps: [{name: a, script: x, resources: {cpu: true}}]".into(), "spec.steps[0].resources.cpu must be"),
        ("steps: [{name: a, script: MARK}, {name: b}]".into(), "spec.steps[1] has nothing to run"),
        (r#"steps: [{name: a, command: ["a\0b"]}]"#.into(), "spec.steps[0].command contains a NUL"),
        (format!("steps: [{{name: a, command: [echo, {}]}}]", text(140_000)), "spec.steps[0] is too large"),
        (
            format!("steps: [{{name: a, script: x, env: [{{name: A, value: {}}}]}}]", text(140_000)),
            "the variable A is over",
        ),
        (format!("steps: [{{name: a, script: x, resources: {{cpu: {nested}}}}}]"), "spec cannot be read"),
    ];
    for (index, (spec, expected)) in cases.iter().enumerate() {
        let name = format!("bad-{index}");
        bed.submit(&name, spec);
        eventually(&name, || {
            Some(bed.kube.kubectl(&format!("get gj {name} -o wide")))
                .filter(|row| row.contains("Failed"))
                .map(|row| assert_says(row, &[expected]))
                .ok_or("")
        });
    }
    bed.submit(
        "large",
        &format!(
            "steps: [{{name: a, command: ['true', {}]}}, {{name: b, script: 'true', env: [{{name: A, value: {}}}]}}]",
            text(100_000),
            text(60_000)
        ),
    );
    bed.ends("large", "Succeeded");
    assert_eq!(bed.marks("bad-1"), [""; 0]);
    bed.submit("bad-1", "steps: [{name: a, script: MARK}]");
    bed.ends("bad-1", "Succeeded");
}

#[test]
fn an_undecodable_job_stops_nothing_and_keeps_its_task() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let mut controller = bed.controller(&[]);
    for name in ["bad-spec", "bad-status"] {
        bed.submit(name, "steps: [{name: a, script: 'MARK; HOLD'}]");
        bed.shows(name, "Running");
    }
    controller.daemon.terminate();
    let loose = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let loosen =
        json!([{"op": "replace", "path": "/spec/versions/0/schema/openAPIV3Schema", "value": loose}]).to_string();
    bed.kube.try_kubectl(&["patch", "crd", "gpujobs.gpujob.dev", "--type=json", "-p", &loosen], "").unwrap();
    eventually("the looser schema", || {
        bed.kube.try_kubectl(&["patch", "gj", "bad-spec", "--type=merge", "-p", r#"{"spec":{"steps":"many"}}"#], "")
    });
    bed.kube.kubectl(r#"patch gj bad-status --subresource=status --type=merge -p {"status":{"launches":"some"}}"#);
    ["good-1", "good-2"].iter().for_each(|name| bed.submit(name, "steps: [{name: a, script: 'true'}]"));

    controller.daemon.start();
    ["good-1", "good-2"].iter().for_each(|name| drop(bed.ends(name, "Succeeded")));
    bed.await_status("bad-spec", |status| status["message"].to_string().contains("spec.steps: invalid type"));
    bed.await_status("bad-status", |status| status["message"].to_string().contains("status.launches: invalid type"));
    assert_eq!(bed.master.metric("master/messages_kill_task"), 0.0);
    bed.release("bad-spec");
    assert_eq!(bed.ends("bad-spec", "Failed")["steps"][0]["phase"], "Succeeded");
    bed.kube.kubectl("delete gj bad-spec bad-status --timeout=120s");
    assert_nothing_left(&bed.master);
}
