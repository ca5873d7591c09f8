//! How the executor reaches an agent, and what happens when it does not.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::Value;
use testbed::{built, free_port, image, run};

use crate::harness::*;

fn write_executor(path: &str) -> Result<String, String> {
    let mut shell = Command::new("sh");
    run(shell.args(["-c", r#"umask 077; exec "$0" executor --write "$1""#]).arg(built("gpujob")).arg(path), "")
}

fn start_fetching(bed: &Testbed, flags: &[&str]) -> Controller {
    let controller = Controller::start_fetching(&bed.dir, &bed.kube.kubeconfig, &bed.master.address(), flags);
    until("a subscription", || controller.subscriptions() > 0);
    controller
}

/// Agents reach this controller, which listens on `port`, only through `link`.
fn start_behind(bed: &Testbed, link: &Proxy, port: u16, more: &[&str]) -> Controller {
    let (listening, advertised) = (format!("127.0.0.1:{port}"), link.address());
    start_fetching(bed, &[&["--executor-address", &listening, "--advertise-address", &advertised], more].concat())
}

fn published_url(bed: &Testbed) -> String {
    bed.kube.kubectl("get configmap gpujob-framework -o jsonpath={.data.executor}")
}

fn download(bed: &Testbed, url: &str) -> Result<Vec<u8>, String> {
    let file = bed.dir.path.join("downloaded");
    run(Command::new("curl").args(["-sSf", "--noproxy", "*", "-m", "60", url, "-o"]).arg(&file), "")?;
    Ok(fs::read(file).unwrap())
}

/// Doctor's findings of this level about the executor, as one text.
fn findings(bed: &Testbed, level: &str) -> String {
    let all = command(bed, "doctor -o json").json();
    let about_executor = all.as_array().unwrap().iter().filter(|finding| finding["check"] == "executor");
    Value::from_iter(about_executor.filter(|finding| finding["level"] == level).cloned()).to_string()
}

/// Waits until both the job and doctor tell of an attempt without an executor, and name `fix`.
fn await_unavailable(bed: &Testbed, job: &str, fix: &str) {
    bed.await_status(job, |status| {
        let message = status["steps"][0]["message"].as_str().unwrap_or_default();
        status["pastAttempts"][0]["reason"] == "ExecutorUnavailable" && message.contains(fix)
    });
    let parts = ["ended with ExecutorUnavailable: ", fix, &bed.agents[0].address()];
    eventually("doctor to show it", || {
        let found = findings(bed, "error");
        if parts.iter().all(|part| found.contains(part)) { Ok(()) } else { Err(found) }
    });
}

/// No job here has `retries`, so a job that had been charged for an attempt would fail.
fn assert_recover(bed: &Testbed, jobs: &[&str]) {
    for job in jobs {
        let status = bed.ends(job, "Succeeded");
        assert_eq!(status["steps"][0]["retriesUsed"].as_u64().unwrap_or(0), 0, "{status:#}");
        let attempts = status["pastAttempts"].as_array().unwrap();
        assert!(attempts.iter().all(|attempt| attempt["reason"] == "ExecutorUnavailable"), "{status:#}");
    }
    assert_eq!(findings(bed, "error"), "[]");
}

#[test]
fn the_written_executor_is_static_and_small_and_replaces_the_old_file_whole() {
    const INTERPRETER_SEGMENT: usize = 3;
    let dir = Workdir::default();
    let path = dir.write("bin/gpujob-executor", "older");
    let older = fs::File::open(&path).unwrap();
    write_executor(&path).unwrap();
    let written = fs::metadata(&path).unwrap();
    assert_eq!(written.permissions().mode() & 0o7777, 0o755);
    assert_ne!(written.ino(), older.metadata().unwrap().ino());
    assert_eq!(std::io::read_to_string(older).unwrap(), "older");

    let program = fs::read(&path).unwrap();
    assert!(program.starts_with(b"\x7fELF\x02\x01") && program.len() < 5_000_000, "{} bytes", program.len());
    let number =
        |at: usize, size: usize| program[at..at + size].iter().rev().fold(0, |sum, byte| sum << 8 | *byte as usize);
    let (table, entry_size, entries) = (number(0x20, 8), number(0x36, 2), number(0x38, 2));
    let segments: Vec<usize> = (0..entries).map(|entry| number(table + entry * entry_size, 4)).collect();
    assert!(!segments.is_empty() && !segments.contains(&INTERPRETER_SEGMENT), "{segments:?}");

    let folder = dir.open_folder("bin");
    assert_says(write_executor(&folder).unwrap_err(), &["not a regular file"]);
    assert_says(write_executor(&format!("{folder}/missing/x")).unwrap_err(), &["cannot write", "missing/x"]);
    assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
}

#[test]
fn without_any_setting_the_controller_serves_its_executor_and_so_does_a_standby() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let carried = bed.dir.write("carried", "");
    write_executor(&carried).unwrap();
    let carried = fs::read(carried).unwrap();
    let digest: String = openssl::sha::sha256(&carried).iter().map(|byte| format!("{byte:02x}")).collect();
    let path = format!("/sha256/{digest}/gpujob-executor");

    let _leader = start_fetching(&bed, &[]);
    let url = published_url(&bed);
    assert!(url.starts_with("http://127.0.0.1:") && url.ends_with(&path), "{url}");
    assert!(download(&bed, &url).unwrap() == carried);
    assert_says(findings(&bed, "ok"), &[&format!("agents fetch it from {url}")]);
    assert!(!findings(&bed, "warning").contains("URL"));
    run_another_job(&bed, "job");

    let address = format!("127.0.0.1:{}", free_port());
    let flags = ["--advertise-address", &address];
    let mut standby = Controller::start_fetching(&bed.dir, &bed.kube.kubeconfig, &bed.master.address(), &flags);
    assert!(eventually("the standby", || download(&bed, &format!("http://{address}{path}"))) == carried);
    assert!(!standby.leads());
}

#[test]
fn an_agent_downloads_the_executor_once_even_across_a_restart_of_the_controller() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let (port, downloads) = (free_port(), Arc::new(AtomicUsize::new(0)));
    let counter = downloads.clone();
    let link = Proxy::http(port, move |request| {
        counter.fetch_add(request.head.starts_with("GET ").into(), SeqCst);
        None
    });
    let mut controller = start_behind(&bed, &link, port, &[]);
    run_another_job(&bed, "first");
    restart(&mut controller);
    run_another_job(&bed, "second");
    assert_eq!(downloads.load(SeqCst), 1);
}

#[test]
fn an_address_that_agents_cannot_reach_is_named_and_costs_no_retry() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let port = free_port();
    let link = Proxy::tcp(port);
    link.cut();
    let _controller = start_behind(&bed, &link, port, &["--allow-host-path", &bed.dir.open_folder("files")]);
    assert_says(findings(&bed, "warning"), &["does not give the executor from here", "--advertise-address"]);

    bed.dir.write("files/data", "fetched");
    bed.submit("plain", "steps: [{name: a, script: 'true'}]");
    bed.submit("fetching", "steps: [{name: a, fetch: [{uri: '@DIR/data'}], script: 'grep fetched data'}]");
    for job in ["plain", "fetching"] {
        await_unavailable(&bed, job, "--advertise-address");
    }
    link.mend();
    assert_recover(&bed, &["plain", "fetching"]);
}

fn assert_a_missing_file_is_named(bed: &Testbed, spec: &str) {
    let path = format!("{}/gpujob-executor", bed.dir.open_folder("opt"));
    let _controller = bed.controller(&["--executor-path", &path]);
    bed.submit("job", spec);
    await_unavailable(bed, "job", "--executor-path");
    assert_says(findings(bed, "ok"), &[&format!("installed at {path}")]);
    write_executor(&path).unwrap();
    assert_recover(bed, &["job"]);
}

#[test]
fn a_missing_installed_executor_is_named_and_costs_no_retry() {
    assert_a_missing_file_is_named(&Testbed::start(&[CPU_AGENT]), "steps: [{name: a, script: 'true'}]");
}

#[test]
fn a_missing_installed_executor_is_named_for_a_step_with_an_image_too() {
    if !(testbed::has_root() && image::can_build()) {
        return;
    }
    let mut bed = Testbed::start(&[]);
    image::build(&bed.dir);
    bed.add_isolating_agent(CPU_AGENT, &[]);
    assert_a_missing_file_is_named(&bed, "steps: [{name: a, image: busybox, script: 'true'}]");
}

#[test]
fn an_agent_that_authenticates_executors_runs_only_an_installed_one() {
    let dir = Workdir::default();
    let key = dir.write("executor-key", "a key that signs tokens");
    let accounts = dir.write("accounts", r#"{"credentials": [{"principal": "unused", "secret": "unused"}]}"#);
    let flags = [
        ("MESOS_AUTHENTICATE_HTTP_EXECUTORS", "true"),
        ("MESOS_JWT_SECRET_KEY", &key),
        ("MESOS_HTTP_CREDENTIALS", &accounts),
    ];
    let Some(bed) = crate::containers::isolating(&flags) else { return };
    let mut fetching = start_fetching(&bed, &[]);
    assert_says(findings(&bed, "error"), &["authenticates executors", "gpujob executor --write", "--executor-path"]);
    bed.submit("job", "steps: [{name: a, script: MARK}]");
    await_unavailable(&bed, "job", "--executor-path");
    assert_eq!(bed.marks("job").len(), 0);

    fetching.daemon.terminate();
    let path = bed.dir.write("bin/gpujob-executor", "");
    write_executor(&path).unwrap();
    let _installed = bed.controller(&["--executor-path", &path]);
    assert_recover(&bed, &["job"]);
    assert_eq!(bed.marks("job").len(), 1);
}
