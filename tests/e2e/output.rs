//! What a failure shows of a step's output, and `gpujob logs --both`.

use std::process::Command;

use crate::containers::isolating;
use crate::harness::*;

#[test]
fn a_log_tail_and_both_streams_are_the_steps_own_words_as_text() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.kube.kubectl("create secret generic database --from-literal=DB_INDEX=0 --from-literal=PASSWORD=hunter2");
    let mesos_like = "I1226 04:23:56.033844 12 executor.cpp:1] mine";
    let cases = [
        ("timeout", "echo slow >&2; MARK; sleep 9999".into(), "timeoutSeconds: 5", "slow".to_owned()),
        ("silent", "trap '' TERM; sleep 9999".into(), "timeoutSeconds: 1, terminationGracePeriodSeconds: 1", "".into()),
        ("colours", r"printf '\033[31m10%%\r99%%\033[0m\nno break' >&2; false".into(), "", "99%\nno break".into()),
        ("glog", format!("echo '{mesos_like}' >&2; false"), "", mesos_like.into()),
        (
            "short",
            r"printf 'tried 2048 MiB on GPU 0 with %s\n%s\n' $PASSWORD $DB_INDEX >&2; false".into(),
            "envFrom: [{secretRef: {name: database}}]",
            "tried 2048 MiB on GPU 0 with ***\n***".into(),
        ),
    ];
    for (name, script, fields, _) in &cases {
        bed.submit(name, &format!("steps: [{{name: a, script: {}, {fields}}}]", json!(script as &String)));
    }
    bed.submit("tee", "steps: [{name: a, script: 'python3 -c 1/0 2>&1 | tee log'}]");
    for (name, _, _, tail) in &cases {
        assert_eq!(bed.ends(name, "Failed")["steps"][0]["logTail"].as_str().unwrap_or_default(), tail, "{name}");
    }
    let tail = bed.ends("tee", "Failed")["steps"][0]["logTail"].as_str().unwrap().to_owned();
    assert!(tail.starts_with("Traceback") && tail.ends_with("ZeroDivisionError: division by zero"), "{tail}");

    let logs = |line: &str| gpujob(&bed, &format!("logs {line}").split(' ').collect::<Vec<_>>(), "").exits(0).text();
    assert_eq!(logs("timeout a --both"), "slow\n");
    assert_eq!(logs("colours a --both"), "99%\nno break\n");
    assert_eq!(logs("colours a --both --tail 1"), "no break\n");
    assert_eq!(logs("tee a --both"), format!("{tail}\n"));
    assert_eq!(logs("timeout a --stderr"), "slow\n");
    assert!(!logs("timeout a --mesos-stderr").contains("slow"));
}

#[test]
fn following_both_streams_keeps_their_order() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let wait = |name: &str| format!("until test -e @DIR/{name}.released; do sleep 0.1; done");
    let script = format!("echo one; {}; echo two >&2; {}; echo three", wait("one"), wait("two"));
    bed.submit("job", &format!("steps: [{{name: a, script: '{script}'}}]"));
    let mut follower = gpujob_daemon(&bed, "follower", &["logs", "job", "-f", "--both"]);
    let _controller = bed.controller(&[]);
    for line in ["one", "two"] {
        until(line, || follower.log().ends_with(&format!("{line}\n")));
        bed.release(line);
    }
    assert!(follower.wait().success());
    assert_eq!(follower.log(), "==> a, attempt 1, on 127.0.0.1 <==\none\ntwo\nthree\n");
    assert_eq!(gpujob(&bed, &["logs", "job", "a", "--both"], "").text(), "one\ntwo\nthree\n");
}

#[test]
fn an_entrypoint_has_no_log_and_is_still_told_from_mesos() {
    let Some(bed) = isolating(&[]) else { return };
    let _controller = bed.controller(&[]);
    let submit = |name: &str, script: &str| {
        bed.submit(name, &format!("steps: [{{name: a, image: busybox, args: [{}], timeoutSeconds: 5}}]", json!(script)))
    };
    submit("stderr", "echo out\necho err >&2\nexec sh -c 'sleep 9999\n:'");
    submit("stdout", "echo only out; exit 1");
    assert_eq!(bed.ends("stderr", "Failed")["steps"][0]["logTail"], "err");
    assert_eq!(bed.ends("stdout", "Failed")["steps"][0]["logTail"], "only out");
    assert_eq!(gpujob(&bed, &["logs", "stderr", "a", "--both"], "").exits(0).text(), "out\nerr\n");
    assert_eq!(gpujob(&bed, &["logs", "stderr", "a", "--both", "--tail", "1"], "").exits(0).text(), "err\n");
    let without_times = command(&bed, "logs stdout a --timestamps").exits(0);
    assert_eq!(without_times.text(), "only out\n");
    assert_says(without_times.stderr, &["has no timestamps"]);
    assert_says(command(&bed, "ls stdout").exits(0).text(), &["stderr", "stdout"]);
}

#[test]
fn a_failed_download_is_named_with_its_cause_and_without_its_secrets() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let store = bed.dir.open_folder("store");
    let make = "echo junk | tee bad.tgz bad.gz fine >café; tar --format=posix -czf accents.tgz café";
    testbed::run(Command::new("sh").args(["-ec", make]).current_dir(&store), "").unwrap();
    let web = Proxy::http(bed.master.port, |_| Some("404 Not Found".into()));
    let mut controller = bed.controller(&["--allow-host-path", &store]);
    let host = web.address();
    let signed = format!("http://me:hunter2@{host}/data.tgz?sig=hunter3");
    let cases = [
        (signed.clone(), format!("could not download http://{host}/data.tgz: received HTTP return code 404")),
        (format!("{store}/bad.tgz"), format!("could not unpack {store}/bad.tgz: Unrecognized archive format")),
        (format!("{store}/bad.gz"), format!("could not unpack {store}/bad.gz: gzip: stdin: not in gzip format")),
        (format!("{store}/accents.tgz"), "a file name that is not ASCII; set extract: false".into()),
        ("s3://bucket/key".into(), "could not download s3://bucket/key: the agent has no Hadoop client".into()),
    ];
    let submit = |name: &str, uri: &str| {
        bed.submit(name, &format!("steps: [{{name: a, script: x, fetch: [{{uri: {store}/fine}}, {{uri: '{uri}'}}]}}]"))
    };
    for (index, (uri, _)) in cases.iter().enumerate() {
        submit(&format!("job-{index}"), uri);
    }
    for (index, (_, expected)) in cases.iter().enumerate() {
        let status = bed.ends(&format!("job-{index}"), "Failed");
        assert_says(&status["message"], &["a on 127.0.0.1 could not", expected]);
        assert!(!status.to_string().contains("hunter"), "{status}");
    }
    assert_says(command(&bed, "logs job-0 --stderr").exits(0).text(), &["404"]);

    controller.daemon.terminate();
    let _without_logs = bed.controller(&["--allow-host-path", &store, "--log-tail=false"]);
    submit("unread", &signed);
    // Mesos's stderr is read all the same, since it tells the job's downloads from the executor's.
    let status = bed.ends("unread", "Failed");
    let expected = format!("a on 127.0.0.1 could not download http://{host}/data.tgz: received HTTP return code 404");
    assert_eq!((&status["message"], &status["steps"][0]["logTail"]), (&json!(expected), &json!(null)));
}
