//! Guarantees, urgent jobs, and the preemptible jobs that make room for them.

use crate::harness::*;

#[test]
fn a_preempted_step_saves_a_checkpoint_and_resumes_at_no_cost() {
    let bed = Testbed::start(&[GPU_AGENT]);
    quota(&bed, "owner", "guaranteed: {gpu: 4}");
    let _controller = bed.controller(&["--min-run-seconds=2"]);
    let program = bed.dir.write(
        "files/train.py",
        r#"
import os, signal, sys, time
if os.path.exists("checkpoint"):
    print("resumed from", open("checkpoint").read())
    sys.exit()
def save(*_):
    time.sleep(1)
    open("checkpoint", "w").write("epoch 7")
    sys.exit()
signal.signal(signal.SIGTERM, save)
open(sys.argv[1], "w").write("ready")
time.sleep(3600)
"#,
    );
    let step = format!("{{name: a, resources: {{gpu: 4}}, script: 'python3 {program} @DIR/guest.marks; true'}}");
    bed.submit("guest", &format!("preemptible: true, workspace: {{size: 10Mi}}, steps: [{step}]"));
    bed.await_marks("guest", 1);
    bed.submit("owner/own", "steps: [{name: a, script: HOLD, resources: {gpu: 3}}]");
    bed.shows("owner/own", "Running");
    assert_eq!(bed.status("guest")["pastAttempts"][0]["reason"], "Preempted");
    eventually("the Event", || {
        let events = bed.kube.kubectl("get events");
        events.contains("has to make room for the guaranteed GPUs of another namespace").then_some(()).ok_or(events)
    });

    bed.release("own");
    let step = bed.ends("guest", "Succeeded")["steps"][0].clone();
    assert_eq!((&step["attempts"], &step["retriesUsed"]), (&json!(2), &json!(null)));
    assert_says(command(&bed, "logs guest").exits(0).text(), &["resumed from epoch 7"]);
}

#[test]
fn room_that_an_administrator_frees_goes_to_the_expedited_job() {
    let bed = Testbed::start(&[GPU_AGENT]);
    quota(&bed, "other", "");
    let _controller = bed.controller(&[]);
    bed.submit("running", "steps: [{name: a, script: HOLD, resources: {gpu: 4}}]");
    bed.shows("running", "Running");
    bed.submit("other/small", "steps: [{name: a, script: MARK, resources: {gpu: 1}}]");
    bed.shows("other/small", "ClusterBusy");
    bed.submit("urgent", "steps: [{name: a, script: HOLD, resources: {gpu: 4}}]");
    assert_says(command(&bed, "expedite urgnet").exits(3).stderr, &["there is no GpuJob urgnet"]);
    assert_eq!(command(&bed, "expedite urgent").exits(0).text(), "gpujob/urgent expedited\n");
    until("the controller to know", || {
        bed.kube.kubectl("get gpuquota urgent-jobs -o jsonpath={.status.waiting.gpu}") == "4"
    });
    assert_eq!(command(&bed, "queue -o json").exits(0).json()["waiting"][0]["job"], "urgent");

    command(&bed, "suspend running").exits(0);
    bed.shows("urgent", "Running");
    assert!(bed.marks("small").is_empty());
    assert_says(command(&bed, "expedite urgent --undo").exits(0).text(), &["is no longer urgent"]);
    assert_eq!(bed.kube.kubectl("get gpuquota urgent-jobs -o jsonpath={.spec.urgentJobs}"), "[]");
}

#[test]
fn reading_a_workspace_on_a_full_agent_preempts_nothing() {
    let (bed, _controller, _server) = with_server(&["--min-run-seconds=0", "--drain-after-seconds=0"]);
    bed.submit("done", "workspace: {size: 10Mi}, steps: [{name: a, script: 'touch model'}]");
    bed.ends("done", "Succeeded");
    bed.submit("training", "preemptible: true, steps: [{name: a, script: 'MARK; HOLD', resources: {cpu: 16}}]");
    bed.await_marks("training", 1);
    let mut ls = gpujob_daemon(&bed, "ls", &["ls", "done"]);
    // A step that may preempt does so after three seconds in the queue.
    until("the reader to have waited", || {
        bed.kube.jobs().unwrap().iter().any(|job| {
            let queued = job["status"]["steps"][0]["queuedTime"].as_str().map(|time| time.parse::<jiff::Timestamp>());
            job["metadata"]["labels"]["gpujob.dev/reader"] == "true"
                && queued.is_some_and(|time| time.unwrap().as_second() + 7 < jiff::Timestamp::now().as_second())
        }) || !ls.is_running()
    });
    bed.release("training");
    assert!(ls.wait().success() && ls.log().contains("model"), "{}", ls.log());
    assert_eq!(bed.ends("training", "Succeeded")["steps"][0]["attempts"], 1);
}
