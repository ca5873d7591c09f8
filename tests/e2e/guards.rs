//! What a manifest may not ask for.

use crate::harness::*;

#[test]
fn by_default_no_field_picks_a_user_or_reaches_the_host_and_allowances_are_per_namespace() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let data = bed.dir.open_folder("data");
    bed.dir.write("data/file", "");
    let _controller = bed.controller(&["--allow-host-path", &format!("team={data}"), "--allow-user=team=daemon"]);
    bed.kube.kubectl("create namespace team");
    bed.kube.kubectl("create configmap sly --from-literal=MESOS_AGENT_ENDPOINT=x");
    let step = |fields: &str| format!("steps: [{{name: a, script: MARK, {fields}}}]");
    let cases = [
        ("default", step("runAsUser: root"), "spec.steps[0].runAsUser is not allowed"),
        ("default", format!("defaults: {{runAsUser: daemon}}, {}", step("")), "spec.defaults.runAsUser is not allowed"),
        (
            "default",
            step(&format!("volumes: [{{hostPath: {data}, mountPath: x}}]")),
            "volumes[0].hostPath is not allowed",
        ),
        ("default", step(&format!("fetch: [{{uri: 'file://{data}/file'}}]")), "fetch[0].uri is not allowed"),
        ("default", format!("workspace: {{sharedPath: {data}}}, {}", step("")), "sharedPath is not allowed"),
        ("default", step("envFrom: [{configMapRef: {name: sly}}]"), "MESOS_AGENT_ENDPOINT is reserved"),
        ("team", step("runAsUser: root"), "runAsUser is not allowed"),
        ("team", step(&format!("fetch: [{{uri: {data}-private/file}}]")), "fetch[0].uri is not allowed"),
        ("team", step(&format!("fetch: [{{uri: {data}/../accounts}}]")), "must not contain .."),
        (
            "team",
            step(&format!("fetch: [{{uri: {data}/gpujob_default_job_uid/file}}]")),
            "workspace of another namespace",
        ),
    ];
    for (index, (namespace, spec, expected)) in cases.iter().enumerate() {
        let name = format!("{namespace}/job-{index}");
        bed.submit(&name, spec);
        assert_says(&bed.ends(&name, "Failed")["message"], &[expected]);
    }
    assert_eq!(bed.master.completed_tasks().len() + bed.master.tasks().len(), 0);
    let allowed = format!(
        "{{name: a, script: 'true', runAsUser: daemon}}, {{name: b, script: 'test -e file', fetch: [{{uri: {data}//./file}}]}}"
    );
    bed.submit("team/allowed", &format!("steps: [{allowed}]"));
    bed.ends("team/allowed", "Succeeded");
}

#[test]
fn steps_run_as_the_configured_user() {
    if !testbed::has_root() {
        return;
    }
    let mut bed = Testbed::start(&[]);
    bed.add_isolating_agent(CPU_AGENT, &[]);
    let _controller = bed.controller(&["--task-user=team=daemon", "--allow-user=bin", "--allow-user=no-such-user"]);
    bed.kube.kubectl("create namespace team");
    for (name, fields, user) in
        [("plain", "", "nobody"), ("team/own", "", "daemon"), ("chosen", "runAsUser: bin", "bin")]
    {
        bed.submit(name, &format!("workspace: {{size: 10Mi}}, steps: [{{name: a, script: 'touch file; test $(id -un) = {user}', {fields}}}]"));
        bed.ends(name, "Succeeded");
    }
    let status = bed.status("plain");
    let volume =
        bed.agents[0].folder.join("work/volumes/roles/gpujob").join(status["workspace"]["volumeId"].as_str().unwrap());
    bed.submit("team/nosy", &format!("steps: [{{name: a, command: [cat, {}/run-1/file]}}]", volume.display()));
    assert_says(&bed.ends("team/nosy", "Failed")["steps"][0]["logTail"], &["Permission denied"]);
    bed.submit("unknown", "steps: [{name: a, script: 'true', runAsUser: no-such-user, retries: {limit: 3}}]");
    let step = bed.ends("unknown", "Failed")["steps"][0].clone();
    assert_eq!((&step["reason"], &step["attempts"]), (&json!("UnknownUser"), &json!(1)));
}
