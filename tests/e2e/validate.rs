//! `gpujob validate`, held to the verdicts of kubectl, the real API server and the controller.

use crate::harness::*;

const HEAD: &str = "apiVersion: gpujob.dev/v1\nkind: GpuJob\nmetadata: {name: job}\n";

fn job(spec: &str) -> String {
    format!("{HEAD}spec: {{{spec}}}\n")
}

fn step(fields: &str) -> String {
    job(&format!("steps: [{{name: a, script: 'true', {fields}}}]"))
}

fn other(kind: &str, spec: &str) -> String {
    job(spec).replace("GpuJob", kind)
}

fn cron(fields: &str, step: &str) -> String {
    other("GpuCronJob", &format!("{fields}, jobTemplate: {{spec: {{steps: [{{name: a, {step}}}]}}}}"))
}

fn named(metadata: &str) -> String {
    step("").replace("name: job", metadata)
}

#[rustfmt::skip]
fn good() -> Vec<String> {
    let steps = [
        "resources: {cpu: 0.5}", "resources: {cpu: '0.5'}", "resources: {cpu: 500m}", "resources: {cpu: .5}",
        "resources: {gpu: 2.0}", "resources: {gpu: 0x10}", "resources: {gpu: 1_0}", "resources: {gpu: 1e2}",
        "resources: {gpu: 01750}", "resources: {memory: 1.5Gi, disk: 10G}", "resources: {custom: {fpga: 0.5}}",
        "resources: null", "resources: {gpu: -1, <<: {gpu: 1}}", "resources: {<<: [{gpu: 1}, {gpu: -1}]}",
        "resources: {gpu: -1, gpu: 1}", "agentSelector: {a: 2024-01-01, b: 12:30, c: 1.2.3, d: !!str 1, e: yEs, f: null}",
        "agentSelector: {on: x, 1: z}", "fetch: [{uri: 'https://example.org/a', cache: yes, extract: Off}]",
        "env: [{name: A, value: 'no'}, {name: B}]", "array: {values: [a, '1']}", "nodes: 2", "when: Always",
        "retries: {memoryGrowthPercent: 50, maxMemory: 8Gi}", "constraints: [{attribute: a, operator: Exists}]",
    ];
    let block = format!("{HEAD}spec:\n  steps:\n  - &first\n    name: a # one\n    command: [\n  a,\n  b\n ]\n  - <<: *first\n    name: b\n");
    let json = json!({"apiVersion": "gpujob.dev/v1", "kind": "GpuJob", "metadata": {"name": "job"}, "spec": {"steps": [{"name": "a", "script": "x"}]}});
    let whole = [
        block.replace('\n', "\r\n"), format!("\u{feff}{block}"), format!("---\n# nothing\n---\n{block}---\n"), block,
        format!("{json:#}"), format!("\u{feff}{json}"), format!("{json}\n{json}"),
        json!({"apiVersion": "v1", "kind": "List", "items": [json]}).to_string(),
        named("generateName: job-"), named("name: a.b, labels: {example.org/a: B_c, empty: ''}, creationTimestamp: null"),
        step("") + "status: {phase: Failed}\n", job("workspace: {size: 1Gi}, suspend: no, steps: [{name: a, script: x}]"),
        other("GpuQuota", "gpu: 4, cpu: 0.5"), cron("schedule: '@daily', timeZone: Europe/Berlin", "script: x"),
    ];
    steps.map(step).into_iter().chain(whole).collect()
}

#[rustfmt::skip]
fn refused_at_apply() -> Vec<String> {
    let steps = [
        "command: [x]", "args: [x]", "resources: {gpu: 0.5}", "resources: {gpu: '1'}", "resources: {gpu: -1}",
        "resources: {gpu: 1750}", "resources: {gpu: .inf}", "resources: {gpus: 1}", "resources: {mem: 1Gi}", "cpus: 1",
        "resources: {cpu: -1}", "resources: {cpu: abc}", "resources: {cpu: 10000}", "resources: {memory: 4096}",
        "resources: {memory: '4096'}", "resources: {memory: 512m}", "resources: {memory: 4GB}", "resources: {memory: 1.5}",
        "resources: {custom: {gpus: 1}}", "resources: {custom: {fpga: one}}", "resources: [1]",
        "resources: {gpu: 1, <<: {gpu: -1}}", "env: [{name: A, value: yes}]", "env: [{name: A, value: N}]",
        "env: [{name: A, value: 1}]", "env: [{name: A, value: 0xFFFFFFFFFFFFFFFF}]",
        "env: [{name: MESOS_X}]", "env: [{name: 'A B'}]", "env: [null]", "env: {A: b}",
        "env: [{name: A, value: x, valueFrom: {secretKeyRef: {name: a, key: b}}}]", "envFrom: [{}]", "files: [{name: a}]",
        "agentSelector: {cuda: 12.0}", "array: {}", "array: {count: 100001}", "array: {values: [1]}",
        "array: {count: 2}, nodes: 2", "when: always", "retries: {memoryGrowthPercent: 50}", "retries: {onExitCodes: [0]}",
        "constraints: [{attribute: a}]", "image: 'a b'", "typo: null", "timeoutSeconds: 1h", "when: *nowhere",
    ];
    let whole = [
        job("steps: []"), job(""), HEAD.into(), job("steps: [{name: a, script: x}, {name: a, script: x}]"),
        job("steps: [{name: Big, script: x}]"), job("steps: [{script: x}]"), job("steps: [{name: y, script: x}]"),
        job("workspace: {}, steps: [{name: a, script: x}]"), step("") + "extra: 1\n", step("").replace("/v1", "/v2"),
        step("").replace("GpuJob", "GPUJob"), step("").replace("kind: GpuJob\n", ""), step("").replace("spec: ", "spec:\n\t"),
        named("name: Job"), named("name: a_b"), named("name: 7"), named(""), named("name: job, label: {}"),
        named("name: job, labels: {a: 'b c'}"), named("name: job, labels: {a: 1}"), named("name: job, labels: {a/b/c: d}"),
        named(&format!("name: job, annotations: {{a: {}}}", "x".repeat(300_000))),
        step(&format!("files: [{{name: a, content: {}}}]", "x".repeat(4 << 20))),
        other("GpuQuota", "gpus: 4"), other("GpuQuota", "weight: 0"), cron("suspend: true", "script: x"),
        cron("schedule: '@daily'", "script: x, command: [x]"),
    ];
    steps.map(step).into_iter().chain(whole).collect()
}

fn refused_by_the_controller() -> Vec<String> {
    let steps = [
        "resources: {cpu: true}",
        "runAsUser: root",
        "volumes: [{hostPath: /etc, mountPath: etc}]",
        "files: [{name: ../a, content: x}]",
        "constraints: [{attribute: a, operator: Matches, values: ['(']}]",
        &format!("env: [{{name: A, value: {}}}]", "x".repeat(140_000)),
    ];
    steps.map(step).into_iter().chain([job("steps: [{name: a}]")]).collect()
}

/// `judge` gives an error, with its words, for a manifest that it refuses.
fn assert_verdicts(judge: impl Fn(&str) -> Result<(), String>) {
    let mut disagreements = Vec::new();
    for (manifests, is_good) in [(good(), true), (refused_at_apply(), false)] {
        for manifest in manifests {
            let verdict = judge(&manifest);
            if verdict.is_ok() != is_good {
                disagreements.push(format!("{manifest:.400}\n{:.400}", format!("{verdict:?}")));
            }
        }
    }
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n\n"));
}

/// `validate` is held to the same lists below, so it agrees with any server that passes this.
pub fn assert_the_api_servers_verdicts(bed: &Testbed) {
    assert_verdicts(|manifest| {
        let verdict = bed.kube.try_kubectl(&["create", "--dry-run=server", "-f", "-"], manifest);
        verdict.map(drop).map_err(|refusal| refusal.to_string())
    });
}

#[test]
fn validate_gives_the_verdicts_of_the_api_server_and_the_controller() {
    let bed = Testbed::start(&[]);
    assert_the_api_servers_verdicts(&bed);
    assert_verdicts(|manifest| {
        let run = gpujob(&bed, &["validate", "-"], manifest);
        if run.code == Some(0) { Ok(()) } else { Err(run.exits(1).text()) }
    });

    let _controller = bed.controller(&[]);
    for manifest in refused_by_the_controller() {
        bed.kube.apply(&manifest);
        let report = gpujob(&bed, &["validate", "-o", "json", "-"], &manifest).exits(1).json();
        let error = json!({"file": "(stdin)", "line": 4, "message": bed.ends("job", "Failed")["message"]});
        assert_eq!(report["errors"], json!([error]));
    }
    // The API server rounds the schema's minimum down for a whole number, so only the words differ.
    bed.kube.apply(&step("resources: {cpu: 0}"));
    assert_says(&bed.ends("job", "Failed")["message"], &["resources.cpu"]);
    gpujob(&bed, &["validate", "-"], &step("resources: {cpu: 0}")).exits(1);
    let never = cron("schedule: '0 0 30 2 *'", "script: x");
    bed.kube.apply(&never);
    let message =
        gpujob(&bed, &["validate", "-o", "json", "-"], &never).exits(1).json()["errors"][0]["message"].clone();
    until("the same message", || bed.kube.kubectl("get gcj job -o jsonpath={.status.message}") == message);

    gpujob(&bed, &["validate", "--allow-user=root", "-"], &step("runAsUser: root")).exits(0);
    let examples = gpujob(&bed, &["validate", concat!(env!("CARGO_MANIFEST_DIR"), "/examples")], "").exits(0);
    assert_eq!(examples.text(), "3 objects checked, 1 of other kinds skipped: 0 errors\n");
    let file = bed.dir.write("two.yaml", format!("{}---\n{}", step(""), step("resources: {ram: 1Gi}")));
    let expected = format!("{file}:9: error: spec.steps[0].resources.ram is not a field; did you mean memory?");
    assert_says(gpujob(&bed, &["validate", &file], "").exits(1).text(), &[&expected]);
    assert_says(gpujob(&bed, &["validate", "/dev/zero"], "").exits(1).text(), &["larger than 16 MiB"]);
    assert_says(gpujob(&bed, &["validate", "-"], "").exits(3).stderr, &["no object"]);
}
