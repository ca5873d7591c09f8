//! Going on after a time limit, the warning before it, and steps that hang.

use serde_json::Value;

use crate::harness::*;

fn past_reasons(status: &Value) -> Value {
    status["pastAttempts"].as_array().unwrap().iter().map(|task| task["reason"].clone()).collect()
}

#[test]
fn a_run_continues_through_three_time_limits_with_its_warning_and_shows_no_failure() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let controller = bed.controller(&[]);
    // The first attempt runs on until it is stopped, and the next two exit after the warning.
    let program = bed.dir.write(
        "files/train.py",
        r#"
import os, signal, sys, time
done = len(open("saved").readlines()) if os.path.exists("saved") else 0
def save(*_):
    print("worker" if is_worker else round(int(os.environ["GPUJOB_DEADLINE"]) - time.time()), file=open("saved", "a"))
    if done > 0:
        sys.exit(75)
if done == 3:
    print(*open("saved").read().split())
    sys.exit()
signal.signal(signal.SIGUSR1, save)
is_worker = os.fork() == 0
time.sleep(3600)
"#,
    );
    let limits = "timeoutSeconds: 10, warning: {signal: USR1, seconds: 5}, retries: {onTimeout: Continue}";
    let script = format!("trap : EXIT; python3 {program}; true");
    bed.submit("job", &format!("workspace: {{size: 10Mi}}, steps: [{{name: a, {limits}, script: '{script}'}}]"));
    let status = bed.ends("job", "Succeeded");
    assert_eq!(past_reasons(&status), json!(["Continued", "Continued", "Continued"]));
    let step = &status["steps"][0];
    assert_eq!((&step["continuations"], &step["retriesUsed"]), (&json!(3), &json!(null)));
    let output = command(&bed, "logs job").exits(0).text();
    let seconds_left: Vec<i32> = output.split_whitespace().map(|word| word.parse().unwrap()).collect();
    assert!(seconds_left.len() == 3 && seconds_left.iter().all(|left| (0..=5).contains(left)), "{output}");
    let report = command(&bed, "status job").exits(0).text();
    assert!(report.contains("####") && !report.contains("xx"), "{report}");
    assert!(!controller.get("/metrics").contains("gpujob_attempt_failures_total{"));
    assert_eq!(bed.kube.kubectl("get events --field-selector type=Warning -o name"), "");
}

#[test]
fn continuing_is_bounded_and_retries_no_crash() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let step = |limit: u32, rest: &str| {
        format!(
            "steps: [{{name: a, timeoutSeconds: {limit}, retries: {{onTimeout: Continue, maxContinuations: 1}}, {rest}}}]"
        )
    };
    bed.submit("saves", &step(3, r#"script: 'trap "exit 75" TERM; sleep 999 & wait'"#));
    let warned = r#"warning: {signal: USR2, seconds: 6}, script: 'trap "exit 75" USR2; sleep 999 & wait'"#;
    bed.submit("warned", &step(9, warned));
    bed.submit("crashes", &step(600, "warning: {signal: USR2, seconds: 5}, script: 'exit 75'"));
    bed.submit("deaf", &step(5, "warning: {signal: USR2, seconds: 4}, script: 'exec sleep 999'"));
    let status = bed.ends("saves", "Failed");
    assert_eq!(past_reasons(&status), json!(["Continued", "Timeout"]));
    assert_says(&status["message"], &["used all 1 of its retries.maxContinuations"]);
    assert_eq!(past_reasons(&bed.ends("warned", "Failed")), json!(["Continued", "Timeout"]));
    assert_eq!(past_reasons(&bed.ends("crashes", "Failed")), json!(["ExitCode"]));
    assert_says(&bed.ends("deaf", "Failed")["steps"][0]["logTail"], &["no process has a handler for SIGUSR2"]);
}

#[test]
fn a_hung_gang_is_caught_once_no_rank_writes_or_beats() {
    let bed = Testbed::start(&[CPU_AGENT; 2]);
    let _controller = bed.controller(&[]);
    for (name, sign_of_life) in [("writes", "echo loss"), ("beats", "touch $GPUJOB_HEARTBEAT")] {
        let rank_0 = format!("until test -e @DIR/$GPUJOB_NAME.released; do {sign_of_life}; sleep 0.2; done");
        let script = format!("if test $NODE_RANK = 0; then {rank_0}; fi; sleep 999");
        bed.submit(name, &format!("steps: [{{name: a, nodes: 2, idleTimeoutSeconds: 5, script: '{script}'}}]"));
        bed.shows(name, "Running");
    }
    // It starts later and has a longer limit, so by its end the silent ranks of the others have outlasted theirs.
    bed.submit("silent", "steps: [{name: a, idleTimeoutSeconds: 8, script: 'sleep 999'}]");
    assert_says(&bed.ends("silent", "Failed")["message"], &["no output and no heartbeat", "idleTimeoutSeconds"]);
    for name in ["writes", "beats"] {
        assert_eq!(bed.status(name)["steps"][0]["reason"], "Running");
        bed.release(name);
    }
    for name in ["writes", "beats"] {
        assert_eq!(bed.ends(name, "Failed")["steps"][0]["reason"], "Hung");
    }
    assert_nothing_left(&bed.master);
}

#[test]
fn an_edited_limit_applies_to_the_attempt_that_is_running() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let submit =
        |job, limit| bed.submit(job, &format!("steps: [{{name: a, timeoutSeconds: {limit}, script: 'MARK; HOLD'}}]"));
    submit("raised", 15);
    bed.await_marks("raised", 1);
    submit("raised", 600);
    // This one starts later, so its limit strikes after the first one's old limit would have.
    submit("lowered", 600);
    bed.await_marks("lowered", 1);
    submit("lowered", 16);
    assert_eq!(bed.ends("lowered", "Failed")["steps"][0]["reason"], "Timeout");
    bed.release("raised");
    let step = &bed.ends("raised", "Succeeded")["steps"][0];
    assert_eq!(json!([step["attempts"], step["tasks"][0]["timeoutSeconds"]]), json!([1, 600]));
}
