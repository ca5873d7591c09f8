//! `gpujob queue` and `gpujob usage`.

use serde_json::Value;

use crate::harness::*;

#[test]
fn queue_shows_what_runs_and_what_waits_in_order_and_writes_nothing() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit("running", "steps: [{name: a, script: HOLD, timeoutSeconds: 7200, resources: {gpu: 4}}]");
    bed.shows("running", "Running");
    for (name, priority, step, reason) in [
        ("third", 0, "resources: {gpu: 4}", "ClusterBusy"),
        ("second", 1, "resources: {gpu: 4}", "ClusterBusy"),
        ("first", 2, "resources: {gpu: 4}, timeoutSeconds: 3600", "ClusterBusy"),
        ("oversized", -1, "resources: {gpu: 5}", "NoAgentFits"),
        ("secretive", 9, "envFrom: [{secretRef: {name: absent}}]", "MissingReference"),
    ] {
        let script = "echo $GPUJOB_NAME >>@DIR/order";
        bed.submit(name, &format!("priority: {priority}, steps: [{{name: a, script: '{script}', {step}}}]"));
        bed.shows(name, reason);
    }
    let revisions = || ["first", "second", "third"].map(|name| bed.status(name)["revision"].clone());
    let before = revisions();
    let queue = command(&bed, "queue -o json").exits(0).json();
    let column =
        |field: &str| Value::from_iter(queue["waiting"].as_array().unwrap().iter().map(|step| step[field].clone()));
    assert_eq!(column("job"), json!(["first", "second", "third", "oversized", "secretive"]));
    assert_eq!(column("noEstimate"), json!([null, null, "NoTimeLimit", "CannotStart", null]));
    let second_of = |time: &Value| time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
    let started = second_of(&bed.status("running")["steps"][0]["startTime"]);
    let starts = column("expectedStart");
    assert_eq!([0, 1].map(|place| (second_of(&starts[place]) - started) / 60), [120, 181]);
    assert_says(
        command(&bed, "queue").exits(0).text(),
        &["default/running", "TIME LEFT", "never", "there is no basis"],
    );
    assert_eq!(revisions(), before);

    bed.release("running");
    bed.ends("third", "Succeeded");
    assert_eq!(bed.file("order"), "first\nsecond\nthird\n");
}

#[test]
fn usage_survives_a_restart_and_the_deletion_of_its_jobs() {
    let mut bed = Testbed::start(&[]);
    bed.add_agent_with(GPU_AGENT, &[("MESOS_ATTRIBUTES", "gpu_model:a100")]);
    quota(&bed, "team", "");
    let mut controller = bed.controller(&[]);
    let counted = |flags: &str| {
        let usage = command(&bed, &format!("usage -o json{flags}")).exits(0).json();
        usage["rows"].as_array().unwrap().iter().map(|row| row["gpuSeconds"].as_u64().unwrap()).sum::<u64>()
    };
    let held = |name: &str| {
        let task = bed.ends(name, "Succeeded")["steps"][0]["tasks"][0].clone();
        let second_of = |field: &str| task[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
        2 * (second_of("endTime") - second_of("launchTime")) as u64
    };
    let spec = "steps: [{name: a, script: 'sleep 3', resources: {gpu: 2}}]";
    bed.submit("team/deleted", spec);
    let of_team = held("team/deleted");
    bed.kube.kubectl("-n team delete gj deleted");
    // A count can fall between a task's end and the news of it.
    until("the first job to be counted", || counted("") >= of_team);

    bed.submit("kept", spec);
    let of_default = held("kept");
    restart(&mut controller);
    until("the second job to be counted", || counted(" -n default") >= of_default);
    assert!(counted(" -n team") >= of_team && counted("") < 2 * (of_team + of_default));
    assert_says(command(&bed, "usage --since 7d").exits(0).text(), &["NAMESPACE", "team", "a100", "DAY"]);
    assert_says(command(&bed, "usage --since 2999-01-01").exits(0).text(), &["No GPU use has been counted"]);
    assert_says(command(&bed, "usage --since lately").exits(2).stderr, &["such as 7d"]);
}
