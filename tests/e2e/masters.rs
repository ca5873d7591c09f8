//! Finding, trusting and losing the master.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use testbed::ZooKeeper;

use crate::harness::*;

const HELD: &str = "steps: [{name: a, script: 'MARK; HOLD', terminationGracePeriodSeconds: 1}]";
const BASIC: [(&str, &str); 2] =
    [("MESOS_AUTHENTICATE_HTTP_FRAMEWORKS", "true"), ("MESOS_HTTP_FRAMEWORK_AUTHENTICATORS", "basic")];

fn framework_id(bed: &Testbed) -> String {
    bed.kube.kubectl("get configmap gpujob-framework -o jsonpath={.data.frameworkId}")
}

#[test]
fn a_step_runs_on_through_a_controller_restart_a_master_failover_and_an_agent_restart() {
    if !ZooKeeper::is_installed() {
        return;
    }
    let dir = Workdir::default();
    let zookeeper = ZooKeeper::start(&dir);
    let flags = [("MESOS_ZK", zookeeper.url.as_str())];
    let mut bed = Testbed::start_in(dir, &flags, &[]);
    until("the first master to lead", || bed.master.leads());
    let second = Master::start(&bed.dir, &flags);
    let mut agent = Agent::start(&bed.dir, &zookeeper.url, GPU_AGENT, &[]);

    // Told only of the master that does not lead, it follows the redirect.
    let mut controller = bed.controller_for(&second.address(), &[]);
    bed.submit("job", "steps: [{name: a, script: 'MARK; HOLD; exit 7', resources: {gpu: 1}}]");
    let task = bed.shows("job", "Running")["tasks"][0]["id"].clone();
    controller.daemon.kill();
    let controller = bed.controller_for(&zookeeper.url, &[]);
    until("the new controller", || controller.subscriptions() > 0);
    bed.master.daemon.kill();
    until("the failover", || controller.daemon.log().contains(&format!("master=\"{}\"", second.address())));
    second.await_agents(1);
    agent.daemon.kill();
    until("the master to notice", || second.agents()[0]["active"] == false);
    agent.daemon.start();
    second.await_agents(1);

    bed.release("job");
    let step = bed.ends("job", "Failed")["steps"][0].clone();
    assert_eq!((&step["exitCode"], &step["tasks"][0]["id"], bed.marks("job").len()), (&json!(7), &task, 1));
}

#[test]
fn a_silent_stream_is_noticed_and_the_list_of_masters_is_tried() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let second = Proxy::http(bed.master.port, |_| None);
    let (subscriptions, elsewhere) = (AtomicUsize::new(0), second.address());
    let first = Proxy::http(bed.master.port, move |request| {
        let again = request.is(proxy::SUBSCRIBE) && subscriptions.fetch_add(1, SeqCst) > 0;
        again.then(|| format!("307 Temporary Redirect\r\nLocation: //{elsewhere}/master/api/v1/scheduler"))
    });
    let list = format!("127.0.0.1:{},http://{}", testbed::free_port(), first.address());
    let controller = bed.controller_for(&list, &["--mesos-silence-seconds=20"]);
    bed.submit("job", HELD);
    bed.shows("job", "Running");
    until("the controller to go idle", || bed.master.metric("master/messages_reconcile_tasks") >= 2.0);
    first.silence();
    bed.release("job");
    bed.ends("job", "Succeeded");
    assert_says(controller.daemon.log(), &["gone silent", &format!("master=\"{}\"", second.address())]);
    run_another_job(&bed, "other");
}

#[test]
fn only_the_removal_of_the_framework_discards_its_id() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let refusals = Arc::new(Mutex::new(Vec::<&str>::new()));
    let pending = refusals.clone();
    let link = Proxy::http(bed.master.port, move |request| {
        request.is(proxy::SUBSCRIBE).then(|| pending.lock().unwrap().pop())?.map(Into::into)
    });
    let controller = bed.controller_for(&link.address(), &[]);
    bed.submit("job", HELD);
    bed.await_marks("job", 1);
    bed.shows("job", "Running");
    let first = framework_id(&bed);
    refusals.lock().unwrap().extend([
        "503 Service Unavailable",
        "401 Unauthorized",
        "403 Forbidden",
        "400 Bad Request",
    ]);
    link.cut();
    link.mend();
    until("a new subscription", || controller.subscriptions() > 1);
    assert_eq!(framework_id(&bed), first);

    bed.master.call(&json!({"type": "TEARDOWN", "teardown": {"framework_id": {"value": first}}}));
    bed.await_marks("job", 2);
    bed.release("job");
    assert_eq!(bed.ends("job", "Succeeded")["pastAttempts"][0]["reason"], "FrameworkRemoved");
    assert_ne!(framework_id(&bed), first);
}

#[test]
fn credentials_are_read_afresh_and_never_shown() {
    let dir = Workdir::default();
    let accounts =
        dir.write("accounts", json!({"credentials": [{"principal": "robot", "secret": "right-hunter2"}]}).to_string());
    let bed = Testbed::start_in(
        dir,
        &[BASIC[0], BASIC[1], ("MESOS_CREDENTIALS", &format!("file://{accounts}"))],
        &[CPU_AGENT],
    );
    let (username, password) = (bed.dir.write("username", "robot\n"), bed.dir.write("password", "wrong-hunter2\n"));
    let mut basic = bed.controller(&["--mesos-username-file", &username, "--mesos-password-file", &password]);
    bed.submit("job", "workspace: {size: 10Mi}, steps: [{name: a, script: 'true'}]");
    let refused = bed.shows("job", "NoMaster");
    assert_says(&refused["message"], &["credentials", "401"]);
    bed.dir.write("password", "right-hunter2\n");
    bed.ends("job", "Succeeded");
    basic.daemon.terminate();

    let encoded = "cm9ib3Q6cmlnaHQtaHVudGVyMg==";
    let header = bed.dir.write("header", format!("Basic {encoded}\n"));
    let ready_made = bed.controller(&["--mesos-authorization-file", &header, "--mesos-principal=robot"]);
    bed.kube.kubectl("delete gj job --timeout=120s");
    assert_nothing_left(&bed.master);
    let shown =
        [refused.to_string(), basic.daemon.log(), ready_made.daemon.log(), bed.kube.kubectl("get events -o json")]
            .concat();
    assert!(!shown.contains("hunter2") && !shown.contains(&encoded[..8]), "{shown}");
}

#[test]
fn tls_works_with_the_stock_ciphers_and_trusts_only_the_given_authority() {
    let dir = Workdir::default();
    let ([trusted, key], [other, _]) = (certificate(&dir, "mesos"), certificate(&dir, "other"));
    let tls =
        [("LIBPROCESS_SSL_ENABLED", "true"), ("LIBPROCESS_SSL_CERT_FILE", &trusted), ("LIBPROCESS_SSL_KEY_FILE", &key)];
    let bed = Testbed::start_in(dir, &tls, &[]);
    let for_executors = json!({
        "LIBPROCESS_SSL_ENABLED": "true",
        "LIBPROCESS_SSL_VERIFY_SERVER_CERT": "true",
        "LIBPROCESS_SSL_CA_FILE": trusted,
    })
    .to_string();
    let agent_flags = [&tls[..], &[("MESOS_EXECUTOR_ENVIRONMENT_VARIABLES", &for_executors)]].concat();
    let _agent = Agent::start(&bed.dir, &bed.master.address(), CPU_AGENT, &agent_flags);
    bed.submit("job", "steps: [{name: a, script: 'echo over tls >&2; exit 4'}]");

    let mut suspicious = bed.controller(&["--mesos-ca-file", &other]);
    assert_says(&bed.shows("job", "NoMaster")["message"], &["certificate verify failed"]);
    suspicious.daemon.terminate();
    let (port, asked) = (bed.master.port, Arc::new(AtomicUsize::new(0)));
    let counter = asked.clone();
    let other_scheme = Proxy::http(port, move |_| {
        counter.fetch_add(1, SeqCst);
        Some(format!("307 Temporary Redirect\r\nLocation: https://127.0.0.1:{port}/api/v1/scheduler"))
    });
    let mut redirected =
        bed.controller_for(&format!("http://{}", other_scheme.address()), &["--mesos-ca-file", &trusted]);
    until("the redirect to be refused twice", || asked.load(SeqCst) >= 2);
    assert_says(redirected.daemon.log(), &["redirects to another scheme"]);
    redirected.daemon.terminate();

    let _controller = bed.controller(&["--mesos-ca-file", &trusted]);
    assert_eq!(bed.ends("job", "Failed")["steps"][0]["logTail"], "over tls");
}

#[test]
fn a_refusal_is_told_in_mesoss_words_and_retry_after_is_waited_out() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let (answer, times) = (Arc::new(Mutex::new(None::<String>)), Arc::new(Mutex::new(Vec::new())));
    let (next, subscriptions) = (answer.clone(), times.clone());
    let link = Proxy::http(bed.master.port, move |request| {
        request.is(proxy::SUBSCRIBE).then(|| {
            let answer = next.lock().unwrap().clone();
            subscriptions.lock().unwrap().push((std::time::Instant::now(), answer.clone().unwrap_or_default()));
            answer
        })?
    });
    let header = bed.dir.write("header", "token=hunter2-token");
    *answer.lock().unwrap() = Some("403 Forbidden\r\n\r\nThe token hunter2-token has expired\n".into());
    let _controller = bed.controller_for(&link.address(), &["--mesos-authorization-file", &header]);
    bed.submit("job", "steps: [{name: a, script: 'true'}]");
    assert_says(&bed.shows("job", "NoMaster")["message"], &["403 Forbidden: The token *** has expired"]);

    *answer.lock().unwrap() = Some("429 Too Many Requests\r\nRetry-After: 7".into());
    let throttled = || times.lock().unwrap().iter().position(|(_, answer)| answer.starts_with("429"));
    until("a throttled subscription", || throttled().is_some());
    *answer.lock().unwrap() = None;
    bed.ends("job", "Succeeded");
    let first = throttled().unwrap();
    let times = times.lock().unwrap();
    assert!((times[first + 1].0 - times[first].0).as_secs() >= 7);
}

#[test]
fn a_principal_that_is_not_the_credentials_is_refused_with_the_reason() {
    let dir = Workdir::default();
    let accounts =
        dir.write("accounts", json!({"credentials": [{"principal": "robot", "secret": "hunter2"}]}).to_string());
    let bed = Testbed::start_in(dir, &[BASIC[0], BASIC[1], ("MESOS_CREDENTIALS", &format!("file://{accounts}"))], &[]);
    let header = bed.dir.write("header", "Basic cm9ib3Q6aHVudGVyMg==");
    let _controller = bed.controller(&["--mesos-authorization-file", &header, "--mesos-principal=other"]);
    bed.submit("job", "steps: [{name: a, script: 'true'}]");
    assert_says(
        &bed.shows("job", "NoMaster")["message"],
        &["400 Bad Request", "'robot' does not match principal 'other'"],
    );
}

#[test]
fn the_documented_acls_suffice_and_credentials_need_no_principal() {
    let dir = Workdir::default();
    let accounts =
        dir.write("accounts", json!({"credentials": [{"principal": "gpujob", "secret": "hunter2"}]}).to_string());
    let guarded = [
        BASIC[0],
        BASIC[1],
        ("MESOS_AUTHENTICATE_HTTP_READWRITE", "true"),
        ("MESOS_AUTHENTICATE_HTTP_READONLY", "true"),
        ("MESOS_CREDENTIALS", &format!("file://{accounts}")),
        ("MESOS_ACLS", include_str!("../../examples/mesos/acls.json")),
    ];
    let bed = Testbed::start_in(dir, &guarded, &[]);
    let agent = Agent::start(&bed.dir, &bed.master.address(), GPU_AGENT, &[]);
    let volumes = || std::fs::read_dir(agent.folder.join("work/volumes/roles/gpujob")).map_or(0, Iterator::count);
    let basic = "Basic Z3B1am9iOmh1bnRlcjI=";
    // A gateway that takes a token, as DC/OS's does. Only the master can say whom that stands for.
    let gateway = Proxy::rewriting(bed.master.port, move |head| head.replace("token=abcdef", basic));
    for (job, master, authorization) in
        [("basic", bed.master.address(), basic), ("token", gateway.address(), "token=abcdef")]
    {
        let header = bed.dir.write(job, authorization);
        let mut controller =
            bed.controller_for(&master, &["--mesos-authorization-file", &header, "--allow-user=daemon"]);
        bed.submit(job, "workspace: {size: 10Mi}, steps: [{name: a, array: {count: 1}, script: 'echo ran'}]");
        bed.ends(job, "Succeeded");
        assert_eq!(volumes(), 1);
        let logs =
            gpujob(&bed, &["logs", job, "a", "--mesos-master", &master, "--mesos-authorization-file", &header], "");
        assert_eq!(logs.exits(0).text(), "ran\n");
        bed.submit("large", "steps: [{name: a, script: x, resources: {gpu: 8}}]");
        assert_says(&bed.shows("large", "NoAgentFits")["message"], &["the most on any agent is 4"]);
        bed.submit("forbidden", "steps: [{name: a, script: x, runAsUser: daemon}]");
        assert_eq!(bed.ends("forbidden", "Failed")["steps"][0]["reason"], "Unauthorized");
        bed.kube.kubectl("delete gj --all --wait=false");
        until("the jobs and the volume to go", || bed.kube.jobs().unwrap().is_empty() && volumes() == 0);
        controller.daemon.terminate();
    }
}
