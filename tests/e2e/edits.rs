//! What an edit runs again, and what it leaves alone.

use crate::harness::*;

fn three_steps(fields: &str, second: &str, third: &str) -> String {
    format!("{fields} steps: [{{name: a, script: MARK}}, {{name: b, {second}}}, {{name: c, {third}}}]")
}

#[test]
fn a_finished_job_runs_again_only_from_the_step_that_changed() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let mut seen = 0;
    let mut apply = |spec: &str, expected: &[&str]| {
        bed.submit("job", spec);
        bed.ends("job", "Succeeded");
        let marks = bed.marks("job");
        assert_eq!(&marks[seen..], expected, "{spec}");
        seen = marks.len();
    };
    let (plain, changed) = ("script: MARK", "script: 'MARK; true'");
    apply(&three_steps("", plain, plain), &["a:1", "b:1", "c:1"]);
    apply(&three_steps("", plain, changed), &["c:1"]);
    bed.kube.kubectl("label gj job team=blue");
    apply(&three_steps("defaults: {timeoutSeconds: 500, resources: {cpu: 2}},", plain, changed), &[]);
    apply(&three_steps("retryId: idle,", plain, changed), &[]);
    apply("steps: [{name: a, script: MARK}, {name: b, script: MARK}]", &[]);
    apply(&three_steps("", plain, plain), &["c:1"]);
    apply(&three_steps("defaults: {env: [{name: A, value: b}]},", plain, plain), &["a:1", "b:1", "c:1"]);
    apply(&three_steps("runId: again, defaults: {env: [{name: A, value: b}]},", plain, plain), &["a:1", "b:1", "c:1"]);
    let last = three_steps("defaults: {env: [{name: A, value: b}]},", plain, plain);
    apply(&last, &[]);
    assert_eq!(
        bed.kube.try_kubectl(&["diff", "--server-side", "-f", "-"], &bed.manifest("job", &last)),
        Ok(String::new())
    );
}

#[test]
fn a_new_retry_id_resumes_at_the_failed_step() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit("job", &three_steps("", "script: 'MARK; test $GPUJOB_ATTEMPT = 2'", "script: MARK"));
    bed.ends("job", "Failed");
    bed.patch("job", json!({"retryId": "1"}));
    assert!(!bed.ends("job", "Succeeded")["conditions"].to_string().contains("Failed"));
    assert_eq!(bed.marks("job"), ["a:1", "b:1", "b:2", "c:1"]);
}

#[test]
fn an_edit_during_a_run_stops_only_a_task_at_or_after_it_and_waits_for_its_end() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let slow_to_stop = "script: 'trap \"HOLD; echo stopped >>@DIR/job.marks; exit\" TERM; MARK; sleep 999 & wait'";
    bed.submit("job", &three_steps("", slow_to_stop, "script: MARK"));
    bed.await_marks("job", 2);
    let task = bed.shows("job", "Running")["tasks"].clone();
    bed.submit("job", &three_steps("", &format!("{slow_to_stop}, resources: {{cpu: 3}}"), "script: 'MARK; true'"));
    assert_eq!(bed.shows("job", "Running")["tasks"], task);

    bed.submit("job", &three_steps("", "script: MARK", "script: MARK"));
    bed.await_status("job", |status| status["message"] == "after the edit, the job waits for b on 127.0.0.1 to end");
    run_another_job(&bed, "other");
    bed.release("job");
    bed.ends("job", "Succeeded");
    assert_eq!(bed.marks("job"), ["a:1", "b:1", "stopped", "b:1", "c:1"]);
}

#[test]
fn cancel_stops_with_grace_and_keeps_the_workspace_and_retry_from_repeats_only_what_follows() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit(
        "job",
        "workspace: {size: 10Mi}, steps: [
           {name: a, array: {count: 2, maxFailed: 1}, script: 'test $GPUJOB_INDEX = 0; MARK'},
           {name: b, retries: {limit: 3}, script: 'test -e saved && exit; trap \"touch saved; exit\" TERM; MARK; HOLD'},
           {name: c, when: Always, script: MARK}]",
    );
    bed.submit("waiting", "suspend: true, steps: [{name: a, script: MARK}]");
    bed.await_marks("job", 2);
    command(&bed, "cancel job waiting").exits(0);
    let status = bed.ends("job", "Failed");
    assert_eq!(column(&status, "reason"), json!(["Completed", "Cancelled", "ConditionNotMet"]));
    assert_eq!(bed.ends("waiting", "Failed")["conditions"][0]["reason"], "Cancelled");
    assert_says(command(&bed, "cancel job").exits(3).stderr, &["has ended"]);
    assert_says(command(&bed, "retry job --from d").exits(3).stderr, &["it has a, b, c"]);

    command(&bed, "retry job --from b").exits(0);
    let status = bed.ends("job", "Succeeded");
    assert_eq!((column(&status, "attempts"), &status["steps"][0]["failedIndexes"]), (json!([2, 2, 1]), &json!("1")));
    command(&bed, "retry job --from c").exits(0);
    bed.ends("job", "Succeeded");
    assert_eq!(bed.marks("job"), ["a:1", "b:1", "c:1", "c:2"]);
}
