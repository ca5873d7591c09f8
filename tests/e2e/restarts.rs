//! The controller is killed, replaced or cut off, and every step still runs once.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::harness::*;

const TWO_STEPS: &str = "steps: [{name: a, script: 'MARK; HOLD'}, {name: b, script: MARK}]";

/// Discards every call of one type for as long as the switch is on, and counts them.
fn discarding(bed: &Testbed, call: u64) -> (Proxy, Arc<AtomicBool>, Arc<AtomicUsize>) {
    let (on, count) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicUsize::new(0)));
    let (switch, counter) = (on.clone(), count.clone());
    let link = Proxy::http(bed.master.port, move |request| {
        (request.is(call) && switch.load(SeqCst)).then(|| {
            counter.fetch_add(1, SeqCst);
            "202 Accepted".into()
        })
    });
    (link, on, count)
}

#[test]
fn a_crash_between_record_and_launch_costs_nothing() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let (link, on, discarded) = discarding(&bed, proxy::ACCEPT);
    let mut controller = bed.controller_for(&link.address(), &[]);
    bed.submit("job", TWO_STEPS);
    until("a launch", || discarded.load(SeqCst) > 0);
    controller.daemon.kill();
    assert_eq!(bed.status("job")["steps"][0]["tasks"][0]["state"], "Launching");
    on.store(false, SeqCst);
    bed.release("job");
    controller.daemon.start();
    assert_eq!(bed.ends("job", "Succeeded")["pastAttempts"], json!(null));
    assert_eq!(bed.marks("job"), ["a:1", "b:1"]);
}

#[test]
fn a_crash_after_the_launch_or_before_a_result_is_stored_repeats_nothing() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let api = Arc::new(Proxy::tcp(bed.kube.port));
    let (cut_at_launch, first) = (api.clone(), AtomicBool::new(true));
    let link = Proxy::http(bed.master.port, move |request| {
        if request.is(proxy::ACCEPT) && first.swap(false, SeqCst) {
            cut_at_launch.cut();
        }
        None
    });
    let mut controller = Controller::start(&bed.dir, &bed.kube.kubeconfig_for(api.port, None), &link.address(), &[]);
    bed.submit("job", TWO_STEPS);
    bed.await_marks("job", 1);
    controller.daemon.kill();
    assert_eq!(bed.status("job")["steps"][0]["tasks"][0]["state"], "Launching");
    api.mend();
    controller.daemon.start();
    bed.shows("job", "Running");
    restart(&mut controller);

    api.cut();
    bed.release("job");
    until("the task to finish", || bed.master.tasks().iter().any(|task| task["state"] == "TASK_FINISHED"));
    until("the leader to step down", || !controller.leads());
    controller.daemon.kill();
    assert_eq!(
        (bed.master.tasks().len(), &bed.status("job")["steps"][0]["phase"]),
        (1, &json!("Running")),
        "acknowledged before it was stored"
    );
    api.mend();
    controller.daemon.start();
    bed.ends("job", "Succeeded");
    assert_eq!(bed.marks("job"), ["a:1", "b:1"]);
}

#[test]
fn a_result_that_is_delivered_again_advances_one_step_only() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let (link, on, discarded) = discarding(&bed, proxy::ACKNOWLEDGE);
    on.store(false, SeqCst);
    let mut controller = bed.controller_for(&link.address(), &[]);
    let first_attempt_fails =
        "MARK; test $GPUJOB_ATTEMPT = 2 && HOLD && exit; until test -e @DIR/fail.released; do sleep 0.1; done; exit 1";
    bed.submit("job", &format!("steps: [{{name: a, retries: {{limit: 3, backoffSeconds: 0}}, script: '{first_attempt_fails}'}}, {{name: b, script: MARK}}]"));
    bed.shows("job", "Running");
    until("the update to be acknowledged", || bed.master.metric("master/valid_status_update_acknowledgements") == 1.0);
    on.store(true, SeqCst);
    bed.release("fail");
    bed.await_marks("job", 2);
    for _ in 0..2 {
        let before = discarded.load(SeqCst);
        restart(&mut controller);
        until("the old failure to come again", || discarded.load(SeqCst) >= before + 2);
    }
    bed.release("job");
    on.store(false, SeqCst);
    restart(&mut controller);
    assert_eq!(bed.ends("job", "Succeeded")["steps"][0]["retriesUsed"], 1);
    assert_eq!(bed.marks("job"), ["a:1", "a:2", "b:1"]);
    assert_nothing_left(&bed.master);
}

#[test]
fn sigterm_hands_over_at_once_and_leaves_tasks_running() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let endless_lease = ["--lease-duration-seconds=3600"];
    let mut old = bed.controller(&endless_lease);
    bed.submit("job", TWO_STEPS);
    bed.shows("job", "Running");
    let mut new = bed.controller(&endless_lease);
    until("the standby", || new.daemon.log().contains("standing by"));
    assert_eq!(new.get("/readyz"), "ok\n");
    assert_says(new.get("/metrics"), &["gpujob_leader 0"]);
    assert!(!new.leads());
    assert!(old.daemon.terminate().success());
    until("the standby to take over", || new.subscriptions() == 1);
    bed.release("job");
    bed.ends("job", "Succeeded");
    assert_eq!(bed.marks("job"), ["a:1", "b:1"]);
    assert_eq!(bed.master.metric("master/messages_unregister_framework"), 0.0);
}

#[test]
fn a_leader_that_cannot_renew_stops_before_another_starts() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let api = Proxy::tcp(bed.kube.port);
    let mut first = Controller::start(&bed.dir, &bed.kube.kubeconfig_for(api.port, None), &bed.master.address(), &[]);
    until("a leader", || first.subscriptions() > 0);
    let mut second = bed.controller(&[]);
    api.hold();
    until("the standby to lead", || second.leads());
    assert!(!first.leads());
    api.mend();

    until("the standby to subscribe", || second.subscriptions() > 0);
    second.daemon.pause();
    until("the first to lead again", || first.leads());
    let subscriptions = second.subscriptions();
    second.daemon.resume();
    run_another_job(&bed, "job");
    assert_eq!((second.leads(), second.subscriptions()), (false, subscriptions));
}

#[test]
fn a_launch_or_a_kill_that_vanishes_is_made_good() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let to_discard = Arc::new(Mutex::new(vec![proxy::ACCEPT, proxy::KILL]));
    let left = to_discard.clone();
    let link = Proxy::http(bed.master.port, move |request| {
        left.lock().unwrap().extract_if(.., |call| request.is(*call)).next().map(|_| "202 Accepted".into())
    });
    let _controller = bed.controller_for(&link.address(), &[]);
    bed.submit("job", TWO_STEPS);
    assert_eq!(bed.shows("job", "Running")["attempts"], 1);
    bed.kube.kubectl("delete gj job --timeout=120s");
    assert_nothing_left(&bed.master);
    assert!(to_discard.lock().unwrap().is_empty());
}

#[test]
fn an_offer_that_expires_before_the_launch_is_not_charged_to_the_job() {
    let bed = Testbed::start_in(Workdir::default(), &[("MESOS_OFFER_TIMEOUT", "2secs")], &[CPU_AGENT]);
    let (port, first) = (bed.master.port, AtomicBool::new(true));
    let link = Proxy::http(port, move |request| {
        if request.is(proxy::ACCEPT) && first.swap(false, SeqCst) {
            let rescinded = Master::metric_at(port, "offers/rescinded");
            until("the offer to expire", || Master::metric_at(port, "offers/rescinded") > rescinded);
        }
        None
    });
    let _controller = bed.controller_for(&link.address(), &["--infrastructure-retries=0"]);
    bed.submit("job", "steps: [{name: a, script: MARK, retries: {limit: 0}}]");
    let status = bed.ends("job", "Succeeded");
    assert_eq!((bed.marks("job"), &status["pastAttempts"]), (vec!["a:1".into()], &json!(null)));
    assert!(bed.master.metric("master/tasks_dropped") >= 1.0);
}

#[test]
fn a_stalled_api_server_does_not_stall_the_mesos_stream() {
    let bed = Testbed::start_in(Workdir::default(), &[("MESOS_OFFER_TIMEOUT", "1secs")], &[CPU_AGENT]);
    let api = Proxy::tcp(bed.kube.port);
    let kubeconfig = bed.kube.kubeconfig_for(api.port, None);
    let _controller =
        Controller::start(&bed.dir, &kubeconfig, &bed.master.address(), &["--lease-duration-seconds=600"]);
    bed.submit("job", TWO_STEPS);
    bed.shows("job", "Running");
    api.hold();
    bed.release("job");
    until("offers to be taken up again while writes hang", || bed.master.metric("offers/rescinded") >= 2.0);
    assert_eq!(bed.marks("job"), ["a:1"]);
    api.mend();
    bed.ends("job", "Succeeded");
    assert_eq!(bed.marks("job"), ["a:1", "b:1"]);
}

#[test]
fn finished_work_stays_finished() {
    let mut bed = Testbed::start(&[CPU_AGENT]);
    let mut controller = bed.controller(&[]);
    bed.submit("job", TWO_STEPS);
    bed.shows("job", "Running");
    let old = bed.kube.job("job").unwrap();
    bed.release("job");
    bed.ends("job", "Succeeded");
    let replay = bed.kube.try_kubectl(&["replace", "--subresource=status", "-f", "-"], &old.to_string());
    assert_says(replay.unwrap_err(), &["Conflict"]);
    let force = json!([{"op": "replace", "path": "/status", "value": old["status"]}]).to_string();
    bed.kube.try_kubectl(&["patch", "gj", "job", "--subresource=status", "--type=json", "-p", &force], "").unwrap();
    let status = bed.ends("job", "Succeeded");

    for daemon in [&mut bed.master.daemon, &mut bed.agents[0].daemon] {
        daemon.kill();
        daemon.start();
    }
    restart(&mut controller);
    run_another_job(&bed, "other");
    assert_eq!((bed.status("job"), bed.marks("job").len()), (status, 2));
}

#[test]
fn running_tasks_bring_back_a_deleted_framework_id() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let mut controller = bed.controller(&[]);
    bed.submit("job", TWO_STEPS);
    bed.shows("job", "Running");
    bed.kube.kubectl("delete configmap gpujob-framework");
    restart(&mut controller);
    bed.release("job");
    bed.ends("job", "Succeeded");
    assert_eq!((bed.marks("job").len(), bed.master.frameworks().len()), (2, 1));
}

#[test]
fn a_short_run_of_chaos_loses_and_repeats_nothing() {
    if testbed::ZooKeeper::is_installed() {
        testbed::chaos::run(&testbed::chaos::Settings { jobs: 21, faults: 7, outages: 0, seed: 1 });
    }
}

#[test]
fn a_namespace_that_is_no_longer_watched_keeps_its_tasks_and_their_results() {
    let bed = Testbed::start(&[CPU_AGENT]);
    bed.kube.kubectl("create namespace dropped");
    let mut wide = bed.controller(&[]);
    for name in ["dropped/kept", "orphan"] {
        bed.submit(name, TWO_STEPS);
        bed.shows(name, "Running");
    }
    wide.daemon.terminate();
    bed.kube.kubectl(r#"patch gj orphan --type=merge -p {"metadata":{"finalizers":null}}"#);
    bed.kube.kubectl("delete gj orphan");

    let mut narrow = bed.controller(&["--watch-namespace=default"]);
    until("a warning", || narrow.daemon.log().contains("namespace dropped has tasks and is not watched"));
    until("the orphan to be killed", || bed.master.tasks().len() == 1);
    bed.release("kept");
    until("the task to finish", || bed.master.tasks().iter().any(|task| task["state"] == "TASK_FINISHED"));
    run_another_job(&bed, "other");
    narrow.daemon.terminate();

    wide.daemon.start();
    assert_eq!(bed.ends("dropped/kept", "Succeeded")["pastAttempts"], json!(null));
    assert_eq!(bed.marks("kept"), ["a:1", "b:1"]);
}
