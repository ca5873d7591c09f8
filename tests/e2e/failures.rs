//! Each failure has its own reason, and retries, timeouts and suspension do what they say.

use testbed::hollow::{self, Ending};

use crate::harness::*;

#[test]
fn each_way_to_fail_has_its_own_reason() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&["--allow-host-path=/no/such", "--allow-host-path=/etc"]);
    let cases = [
        ("code", "script: 'seq 100000 >&2; exit 3'", "ExitCode", "exited with code 3", "99999\n100000"),
        ("signal", "command: [sh, -c, 'echo dying >&2; kill -SEGV $$']", "Signal", "SIGSEGV", "dying"),
        ("absent", "command: [no-such-program]", "ExitCode", "code 127", "no-such-program"),
        ("timeout", "script: 'echo slow >&2; sleep 999', timeoutSeconds: 2", "Timeout", "timeoutSeconds", "slow"),
        (
            "fetch",
            "script: 'true', fetch: [{uri: /no/such/file}]",
            "FetchFailed",
            "could not download /no/such/file",
            "No such file or directory",
        ),
        ("image", "script: 'true', image: any", "MissingIsolator", "image provider", ""),
        ("volume", "script: 'true', volumes: [{hostPath: /etc, mountPath: data}]", "MissingIsolator", "Volumes", ""),
    ];
    for (name, fields, ..) in cases {
        bed.submit(name, &format!("steps: [{{name: a, {fields}}}, {{name: b, script: MARK}}]"));
    }
    for (name, _, reason, message, log) in cases {
        let status = bed.ends(name, "Failed");
        let step = &status["steps"][0];
        assert_eq!((&step["reason"], &status["steps"][1]["phase"]), (&json!(reason), &json!("Skipped")), "{status:#}");
        assert_says(&step["message"], &["a on 127.0.0.1", message]);
        assert_says(step["logTail"].as_str().unwrap_or_default(), &[log]);
        assert_says(&step["tasks"][0], &[".a.1", &bed.agents[0].address()]);
        assert!(step["logTail"].as_str().unwrap_or_default().lines().count() <= 20);
    }
}

#[test]
fn running_out_of_memory_is_named_and_more_memory_mends_it() {
    let bed = Testbed::start(&[]);
    hollow::start(bed.master.port, |_, memory| match memory {
        ..2000.0 => Ending(
            hollow::FAILED,
            Some(hollow::REASON_MEMORY),
            "Memory limit exceeded: Requested: 1GB\n\nMEMORY STATISTICS".into(),
        ),
        _ => Ending::exit(0),
    });
    let _controller = bed.controller(&[]);
    let spec = |fields: &str| {
        format!("steps: [{{name: a, script: x, resources: {{memory: 2Gi}}}}, {{name: b, script: x, {fields}}}]")
    };
    bed.submit("edited", &spec(""));
    let status = bed.ends("edited", "Failed");
    assert_eq!(status["steps"][1]["reason"], "OutOfMemory");
    assert_says(&status["message"], &["ran out of its 1Gi of memory"]);
    bed.submit("edited", &spec("resources: {memory: 2Gi}"));
    assert_eq!(column(&bed.ends("edited", "Succeeded"), "attempts"), json!([1, 2]));

    bed.submit("grown", &spec("retries: {limit: 5, backoffSeconds: 0, memoryGrowthPercent: 50, maxMemory: 2100Mi}"));
    let status = bed.ends("grown", "Succeeded");
    let memory = |task: &serde_json::Value| task["memoryMiB"].as_u64().unwrap();
    assert_eq!(
        [&status["pastAttempts"][0], &status["pastAttempts"][1], &status["steps"][1]["tasks"][0]].map(memory),
        [1024, 1536, 2100]
    );
}

#[test]
fn the_largest_job_can_fail_everywhere_with_huge_messages_and_stay_small() {
    let bed = Testbed::start_in(Workdir::default(), &[("MESOS_ALLOCATION_INTERVAL", "20ms")], &[]);
    hollow::start(bed.master.port, |_, _| Ending(hollow::FAILED, None, "é<😀".repeat(15_000)));
    let _controller = bed.controller(&[]);
    // Each write of so large a status is costly, so only enough steps retry to fill the list of past attempts.
    let retries: Vec<u32> = (0..100).map(|index| u32::from(index >= 90)).collect();
    let step = |(index, limit)| {
        format!("{{name: s{index:062}, script: x, when: Always, retries: {{limit: {limit}, backoffSeconds: 0}}}}")
    };
    let steps: Vec<String> = retries.iter().enumerate().map(step).collect();
    bed.submit("job", &format!("steps: [{}]", steps.join(",")));
    let attempts: Vec<u32> = retries.iter().map(|limit| limit + 1).collect();
    assert_eq!(column(&bed.ends("job", "Failed"), "attempts"), json!(attempts));
    let stored = bed.kube.kubectl("get --raw /apis/gpujob.dev/v1/namespaces/default/gpujobs/job");
    println!("the stored object has {} bytes", stored.len());
    assert!(stored.len() < 256 * 1024 && !stored.contains('\u{fffd}'), "{} bytes", stored.len());
}

#[test]
fn retries_follow_their_limit_and_exit_codes() {
    let bed = Testbed::start(&[CPU_AGENT, CPU_AGENT]);
    let _controller = bed.controller(&["--log-tail=false"]);
    let cases = [("limit", "", 3), ("listed", "onExitCodes: [1]", 2), ("excepted", "exceptExitCodes: [1]", 1)];
    for (name, filter, _) in cases {
        bed.submit(name, &format!("steps: [{{name: a, script: 'MARK; echo no >&2; exit $GPUJOB_ATTEMPT', retries: {{limit: 2, backoffSeconds: 1, {filter}}}}}]"));
    }
    for (name, _, attempts) in cases {
        let step = bed.ends(name, "Failed")["steps"][0].clone();
        assert_eq!(
            (bed.marks(name).len(), &step["exitCode"], &step["logTail"]),
            (attempts, &json!(attempts), &json!(null)),
            "{name}"
        );
    }
}

#[test]
fn waiting_and_the_whole_job_have_limits_of_their_own() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit(
        "queued",
        "steps: [{name: a, script: 'true', resources: {gpu: 1}, queueTimeoutSeconds: 1, timeoutSeconds: 1}]",
    );
    assert_eq!(bed.ends("queued", "Failed")["steps"][0]["reason"], "QueueTimeout");
    bed.submit("late", "activeDeadlineSeconds: 5, steps: [{name: a, script: HOLD, retries: {limit: 9}}, {name: b, script: MARK, when: Always}]");
    assert_eq!(column(&bed.ends("late", "Failed"), "reason"), json!(["DeadlineExceeded", "ConditionNotMet"]));
    assert_nothing_left(&bed.master);
}

#[test]
fn suspending_frees_the_gpus_and_resuming_costs_no_retry() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit("job", "steps: [{name: a, script: MARK}, {name: b, script: 'MARK; HOLD', resources: {gpu: 4}}]");
    bed.await_marks("job", 2);
    bed.patch("job", json!({"suspend": true}));
    bed.kube.kubectl("wait --for=condition=Suspended --timeout=120s gj/job");
    assert_nothing_left(&bed.master);
    assert_eq!(bed.status("job")["pastAttempts"][0]["reason"], "Suspended");
    bed.release("job");
    bed.patch("job", json!({"suspend": false}));
    assert_eq!(bed.ends("job", "Succeeded")["steps"][1]["retriesUsed"], json!(null));
    assert_eq!(bed.marks("job"), ["a:1", "b:1", "b:2"]);
}
