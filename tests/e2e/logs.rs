//! `gpujob logs`

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio_tungstenite::tungstenite;

use crate::harness::*;

#[test]
fn output_arrives_byte_for_byte_from_any_step_attempt_or_index() {
    let mut bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let noise: Vec<u8> = (0..300_000u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 13) as u8).collect();
    bed.dir.write("files/noise", &noise);
    let flaky = "echo $GPUJOB_INDEX:$GPUJOB_ATTEMPT; echo oh >&2; test $GPUJOB_ATTEMPT = 2";
    let steps = format!(
        "defaults: {{retries: {{limit: 1, backoffSeconds: 0}}}}, steps: [{{name: binary, script: 'cat @DIR/noise'}}, \
         {{name: lines, script: 'seq 50000'}}, {{name: flaky, script: '{flaky}'}}, \
         {{name: sweep, array: {{count: 2}}, script: '{flaky}'}}, {{name: never, when: Failed, script: x}}]"
    );
    bed.submit("job", &steps);
    bed.ends("job", "Succeeded");
    let logs =
        |bed: &Testbed, line: &str| gpujob(bed, &format!("logs job {line}").split_whitespace().collect::<Vec<_>>(), "");
    assert!(logs(&bed, "binary").exits(0).stdout == noise);
    let numbers = |from: u32| (from..=50_000).map(|number| format!("{number}\n")).collect::<String>();
    for (line, expected) in [
        ("lines --tail 2", numbers(49_999)),
        ("lines --tail 30000", numbers(20_001)),
        ("lines --tail 99999", numbers(1)),
        ("lines --tail 0", String::new()),
        ("flaky", ":2\n".into()),
        ("flaky --attempt 1", ":1\n".into()),
        ("sweep --index 1", "1:2\n".into()),
        ("sweep --index 1 --attempt 1", "1:1\n".into()),
        ("sweep --index 1 --attempt 2 -f", "1:2\n".into()),
    ] {
        assert!(logs(&bed, line).exits(0).text() == expected, "{line}");
    }
    assert_eq!(logs(&bed, "flaky --stderr").exits(0).text(), "oh\n");
    let all = logs(&bed, "--tail 1").exits(0);
    assert!(all.text().ends_with("50000\n:2\n0:2\n"));
    assert_says(all.stderr, &["==> lines, attempt 1, on 127.0.0.1 <==", "==> sweep/0, attempt 2"]);
    for (line, cause) in [
        ("typo", "it has binary, lines, flaky"),
        ("never", "never did not run"),
        ("flaky --attempt 3", "has run"),
        ("sweep --index 2", "below 2"),
        ("sweep --attempt 3", "the master does not either"),
    ] {
        assert_says(logs(&bed, line).exits(3).stderr, &[cause]);
    }

    let mut reader = Command::new(testbed::built("gpujob"));
    reader.args(["logs", "job", "binary"]).envs(bed.kube.client_variables());
    let mut reader = reader.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(reader.stdout.take());
    let cut_short = reader.wait_with_output().unwrap();
    assert_eq!((cut_short.status.code(), &cut_short.stderr[..]), (Some(141), &[][..]));

    std::fs::remove_dir_all(bed.agents[0].folder.join("work/slaves")).unwrap();
    assert_says(logs(&bed, "lines").exits(3).stderr, &["its sandbox is gone"]);
    bed.agents[0].power_off();
    assert_says(logs(&bed, "lines").exits(3).stderr, &[&bed.agents[0].address(), "is unreachable"]);
}

#[test]
fn following_goes_through_retries_into_the_next_step_with_tls_and_credentials() {
    let dir = Workdir::default();
    let [certificate, key] = certificate(&dir, "mesos");
    let accounts = json!({"credentials": [{"principal": "robot", "secret": "hunter2"}]});
    let accounts = format!("file://{}", dir.write("accounts", accounts.to_string()));
    let tls = [
        ("LIBPROCESS_SSL_ENABLED", "true"),
        ("LIBPROCESS_SSL_CERT_FILE", &certificate),
        ("LIBPROCESS_SSL_KEY_FILE", &key),
    ];
    let bed = Testbed::start_in(dir, &tls, &[]);
    let guarded = [
        ("LIBPROCESS_SSL_SUPPORT_DOWNGRADE", "true"),
        ("MESOS_AUTHENTICATE_HTTP_READWRITE", "true"),
        ("MESOS_HTTP_CREDENTIALS", &accounts),
    ];
    let _agent = Agent::start(&bed.dir, &bed.master.address(), CPU_AGENT, &[tls, guarded].concat());
    let first = "echo begin $GPUJOB_ATTEMPT; HOLD; echo end $GPUJOB_ATTEMPT; test $GPUJOB_ATTEMPT = 2";
    let retries = "retries: {limit: 1, backoffSeconds: 0}";
    bed.submit("job", &format!("steps: [{{name: a, script: '{first}', {retries}}}, {{name: b, script: 'echo last'}}]"));
    let header = bed.dir.write("header", "Basic cm9ib3Q6aHVudGVyMg==");
    let trusting = ["--mesos-ca-file", &certificate];
    let master = bed.master.address();
    let all = [&["logs", "job", "-f", "--mesos-master", &master, "--agent-authorization-file", &header][..], &trusting]
        .concat();
    let mut follower = gpujob_daemon(&bed, "follower", &all);
    let _controller = bed.controller(&trusting);
    until("the first line, while the step runs", || follower.log().contains("begin 1"));
    bed.release("job");
    assert!(follower.wait().success(), "{}", follower.log());
    let header = |step, attempt| format!("==> {step}, attempt {attempt}, on 127.0.0.1 <==\n");
    let expected =
        [&header("a", 1), "begin 1\nend 1\n", &header("a", 2), "begin 2\nend 2\n", &header("b", 1), "last\n"];
    assert_eq!(follower.log(), expected.concat());

    assert_says(gpujob(&bed, &["logs", "job", "b"], "").exits(3).stderr, &["--mesos-ca-file"]);
    let anonymous = gpujob(&bed, &[&["logs", "job", "b"][..], &trusting].concat(), "");
    assert_says(anonymous.exits(3).stderr, &["--agent-authorization-file"]);
}

#[test]
fn a_rank_shows_its_last_attempt_and_an_index_is_followed_without_the_master() {
    let bed = Testbed::start(&[CPU_AGENT; 2]);
    let _controller = bed.controller(&[]);
    // Rank 0 fails once, and then ends first, so that status keeps only its failure.
    let rank = "echo $NODE_RANK:$GPUJOB_ATTEMPT; if test $NODE_RANK = 1; then HOLD; fi; test $GPUJOB_ATTEMPT = 2";
    bed.submit(
        "ranks",
        &format!("steps: [{{name: a, nodes: 2, retries: {{limit: 1, backoffSeconds: 0}}, script: '{rank}'}}]"),
    );
    bed.await_status("ranks", |status| status["steps"][0]["tasks"][0]["reason"] == "Completed");
    bed.release("ranks");
    bed.ends("ranks", "Succeeded");
    assert_eq!(gpujob(&bed, &["logs", "ranks", "a"], "").exits(0).text(), "0:2\n");

    bed.submit("array", "steps: [{name: a, array: {count: 1}, script: 'echo begin; HOLD'}]");
    let mut follower = gpujob_daemon(&bed, "follower", &["logs", "array", "-f", "--controller-namespace=nowhere"]);
    until("the first line", || follower.log().contains("begin"));
    bed.release("array");
    assert!(follower.wait().success(), "{}", follower.log());
}

#[test]
fn attempts_from_before_an_edit_can_be_told_apart_and_read() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    for (step, phase) in [
        ("name: old, script: 'echo renamed; exit 1'", "Failed"),
        ("name: a, script: 'echo CRASH; exit 1'", "Failed"),
        ("name: a, script: 'echo fine'", "Succeeded"),
    ] {
        bed.submit("job", &format!("steps: [{{{step}}}]"));
        bed.ends("job", phase);
    }
    let table = gpujob(&bed, &["status", "job"], "").exits(0).text();
    assert_says(
        table,
        &["old   1 (launch 1)", "a     1 (launch 2)", "a     1 (launch 3)", "gpujob logs job --launch N"],
    );
    for (launch, output) in [("1", "renamed\n"), ("2", "CRASH\n"), ("3", "fine\n")] {
        assert_eq!(gpujob(&bed, &["logs", "job", "--launch", launch], "").exits(0).text(), output);
    }
    assert_says(gpujob(&bed, &["logs", "job", "--launch", "4"], "").exits(3).stderr, &["no launch 4"]);
    let status = bed.status("job");
    assert_eq!(status["steps"][0]["restartTime"], status["startTime"]);
}

/// The numbers that stand on lines of their own.
fn numbers(text: &str) -> Vec<u32> {
    text.lines().filter_map(|line| line.parse().ok()).collect()
}

/// Follows a step's output as the dashboard's page does. Returns the lines and the problems that it is sent.
fn read_dashboard_log(url: &str, has_begun: &AtomicBool) -> (Vec<u32>, Vec<String>) {
    let connection = std::net::TcpStream::connect(url.split('/').nth(2).unwrap()).unwrap();
    connection.set_read_timeout(Some(std::time::Duration::from_secs(240))).unwrap();
    let (mut socket, _) = tungstenite::client(url, connection).unwrap();
    let (mut finished, mut open, mut problems) = (Vec::new(), Vec::new(), Vec::new());
    while let Ok(tungstenite::Message::Text(text)) = socket.read() {
        let report: serde_json::Value = serde_json::from_str(&text).unwrap();
        problems.extend(report["problem"]["message"].as_str().map(String::from));
        if report["lines"].is_object() {
            let numbers_in = |part: &str| -> Vec<u32> {
                let lines = report["lines"][part].as_array().unwrap();
                lines.iter().filter_map(|spans| spans[0]["text"].as_str()?.parse().ok()).collect()
            };
            finished.extend(numbers_in("finished"));
            open = numbers_in("open");
            has_begun.store(true, SeqCst);
        }
    }
    ([finished, open].concat(), problems)
}

/// It writes what tqdm does with `leave=False`, and prints a line for each epoch while the bar is drawn.
const EPOCHS: &str = r#"
import sys
for epoch in range(1, 301):
    for percent in (0, 50, 100):
        sys.stderr.write(f"\r{percent:3}%|{'#' * (percent // 10):10}| {percent}/100")
        sys.stderr.flush()
    print(epoch, flush=True)
    sys.stderr.write("\r" + " " * 30 + "\r")
    sys.stderr.flush()
"#;

#[test]
fn no_line_is_lost_under_a_progress_bar() {
    let (bed, _controller, _server) = with_server(&[]);
    let ran = gpujob(&bed, &["run", "--name", "job", "--", "python3", "-c", EPOCHS], "").exits(0);
    let epochs = String::from_iter((1..=300).map(|epoch| format!("{epoch}\n")));
    assert_eq!((ran.text(), ran.stderr.matches("100/100").count()), (epochs.clone(), 300));
    assert_eq!(command(&bed, "logs job --both").exits(0).text(), epochs);
    assert_eq!(command(&bed, "logs job --both --all --tail 1").exits(0).text(), "[main] 300\n");

    let dashboard = bed.dashboard(&bed.kube.kubeconfig, &[]);
    let uid = bed.kube.job("job").unwrap()["metadata"]["uid"].as_str().unwrap().to_owned();
    let path = format!("/api/jobs/default/job/log?uid={uid}&step=main&token={}", dashboard.token());
    let (lines, problems) = read_dashboard_log(&dashboard.url(&path).replace("http:", "ws:"), &AtomicBool::new(false));
    assert_eq!((lines, problems), (Vec::from_iter(1..=300), Vec::new()));
}

#[test]
fn a_timestamp_says_when_its_line_began() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let before = jiff::Timestamp::now();
    bed.submit("job", "steps: [{name: a, script: 'printf early; HOLD; echo ly; echo late >&2'}]");
    until("the first bytes", || command(&bed, "logs job").text() == "early");
    let between = jiff::Timestamp::now();
    bed.release("job");
    bed.ends("job", "Succeeded");
    let time_of = |flags: &str, line: &str| -> i64 {
        let text = command(&bed, &format!("logs job --timestamps{flags}")).exits(0).text();
        let time = text.lines().find_map(|shown| shown.strip_suffix(&format!("Z {line}"))).expect(&text);
        format!("{time}Z").parse::<jiff::Timestamp>().unwrap().as_millisecond()
    };
    let (first, second) = (time_of("", "earlyly"), time_of(" --stderr", "late"));
    assert!([before.as_millisecond(), first, between.as_millisecond(), second].is_sorted());
    assert_eq!([time_of(" --both", "earlyly"), time_of(" --both", "late")], [first, second]);
}

#[test]
fn every_follower_waits_through_an_agents_restart_and_gets_every_line() {
    let mut bed = Testbed::start(&[]);
    // An agent with a running task stays in its recovery for this long.
    bed.add_agent_with(CPU_AGENT, &[("MESOS_EXECUTOR_REREGISTRATION_TIMEOUT", "6secs")]);
    let (_controller, _server) = (bed.controller(&[]), bed.server(&[]));
    let released = format!("{}/job.released", bed.dir.open_folder("files"));
    let script = format!("seq 23; until test -e {released}; do sleep 0.1; done; seq 24 120");
    let runner = gpujob_daemon(&bed, "runner", &["run", "--name", "job", "--", "sh", "-c", &script]);
    until("the first lines", || numbers(&runner.log()).len() == 23);
    let mut followers = vec![runner];
    for flag in ["--tail=-1", "--direct", "--both"] {
        followers.push(gpujob_daemon(&bed, &format!("follower{flag}"), &["logs", "job", "-f", flag]));
    }
    let dashboard = bed.dashboard(&bed.kube.kubeconfig, &[]);
    let uid = bed.kube.job("job").unwrap()["metadata"]["uid"].as_str().unwrap().to_owned();
    let path = format!("/api/jobs/default/job/log?uid={uid}&step=main&token={}", dashboard.token());
    let url = dashboard.url(&path).replace("http:", "ws:");
    let has_begun = Arc::new(AtomicBool::new(false));
    let page = std::thread::spawn({
        let has_begun = has_begun.clone();
        move || read_dashboard_log(&url, &has_begun)
    });
    until("all to follow", || {
        has_begun.load(SeqCst) && followers.iter().all(|follower| numbers(&follower.log()).len() == 23)
    });

    bed.agents[0].daemon.kill();
    until("all to notice", || followers.iter().all(|follower| follower.log().contains("still trying")));
    bed.agents[0].daemon.start();
    let mut complaints = Vec::new();
    until("the agent to recover", || {
        let ran = command(&bed, "logs job --direct");
        complaints.push(ran.stderr);
        ran.code == Some(0)
    });
    assert!(complaints.iter().all(|text| !text.contains("is gone")), "{complaints:?}");
    assert!(complaints.iter().any(|text| text.contains("is restarting")), "{complaints:?}");

    // The second restart comes after the job's end, and before any follower's last read.
    followers.iter_mut().for_each(testbed::Daemon::pause);
    bed.release("job");
    bed.ends("job", "Succeeded");
    let (lines, problems) = page.join().unwrap();
    assert_eq!(lines, Vec::from_iter(1..=120));
    assert!(!problems.is_empty() && problems.iter().all(|text| !text.contains("is gone")), "{problems:?}");
    bed.agents[0].daemon.kill();
    followers.iter_mut().for_each(testbed::Daemon::resume);
    followers.push(gpujob_daemon(&bed, "late", &["logs", "job", "-f"]));
    until("the last read to fail", || followers[4].log().contains("still trying"));
    bed.agents[0].daemon.start();
    for follower in &mut followers {
        assert!(follower.wait().success(), "{}", follower.log());
        assert_eq!(numbers(&follower.log()), Vec::from_iter(1..=120), "{}", follower.log());
    }
}

#[test]
fn an_agent_without_its_api_is_restarting_and_output_with_a_gap_is_no_success() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let mut controller = bed.controller(&[]);
    let script = "echo first line; HOLD; : >$MESOS_SANDBOX/../.gpujob.task/log";
    bed.submit("job", &format!("steps: [{{name: a, script: '{script}'}}]"));
    let mut follower = gpujob_daemon(&bed, "follower", &["logs", "job", "-f"]);
    until("the first line", || follower.log().contains("first line"));
    bed.release("job");
    assert_eq!(follower.wait().code(), Some(3));
    assert_says(follower.log(), &["its log was emptied while it was read"]);

    // Mesos's HTTP library gives this answer in the moment before the agent's API exists.
    controller.daemon.kill();
    let starting = Proxy::http(bed.agents[0].port, |_| Some("404 Not Found\r\n\r\n404 Not Found.".into()));
    let patch = json!([{"op": "replace", "path": "/status/steps/0/tasks/0/agentAddress", "value": starting.address()}]);
    let patch = ["patch", "gj", "job", "--subresource=status", "--type=json", "-p", &patch.to_string()];
    bed.kube.try_kubectl(&patch, "").unwrap();
    assert_says(command(&bed, "logs job").exits(3).stderr, &["is restarting"]);
}
