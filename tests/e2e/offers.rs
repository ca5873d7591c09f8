//! How offers are asked for, spent and turned down, and what a job says while it waits for one.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::harness::*;

fn gpu_job(gpus: u32, script: &str) -> String {
    format!("steps: [{{name: train, resources: {{gpu: {gpus}}}, script: '{script}'}}]")
}

fn await_suppressed(master: &Master) {
    until("the framework to be suppressed", || master.metric("roles/gpujob/suppressed") == 1.0);
}

#[test]
fn gpu_agents_are_offered_from_the_start_and_after_a_reconnect() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let link = Proxy::tcp(bed.master.port);
    let controller = bed.controller_for(&link.address(), &[]);
    for (round, name) in ["first", "second"].into_iter().enumerate() {
        until("a subscription", || controller.subscriptions() > round);
        await_suppressed(&bed.master);
        bed.submit(name, &gpu_job(1, "true"));
        bed.ends(name, "Succeeded");
        link.cut();
        link.mend();
    }
    let [framework] = &bed.master.frameworks()[..] else { panic!("not one framework") };
    let info = &framework["framework_info"];
    assert_eq!((&info["checkpoint"], info["failover_timeout"].as_f64()), (&json!(true), Some(604_800.0)));
    let wanted = [
        "GPU_RESOURCES",
        "MULTI_ROLE",
        "RESERVATION_REFINEMENT",
        "SHARED_RESOURCES",
        "PARTITION_AWARE",
        "TASK_KILLING_STATE",
    ];
    assert_says(&info["capabilities"], &wanted);
    assert_eq!(bed.kube.kubectl("get configmap gpujob-framework -o jsonpath={.data.frameworkId}"), info["id"]["value"]);
}

#[test]
fn a_step_gets_exactly_the_gpus_it_asked_for() {
    let mut bed = Testbed::start(&[CPU_AGENT, "cpus:4;mem:4096;gpus:1"]);
    let _controller = bed.controller(&[]);
    bed.submit("job", &gpu_job(2, "HOLD"));
    assert_eq!(bed.shows("job", "NoAgentFits")["attempts"], 0);
    bed.add_agent("cpus:4;mem:4096;gpus:8");
    assert_eq!(bed.shows("job", "Running")["tasks"][0]["agentAddress"], bed.agents[2].address());
    assert_eq!(bed.master.gpus_held(), 2.0);
}

#[test]
fn five_jobs_on_four_gpus_run_four_at_once_and_use_no_offer_twice() {
    let bed = Testbed::start(&["cpus:8;mem:8192;gpus:2"; 2]);
    let used = Arc::new(Mutex::new(Vec::new()));
    let noted = used.clone();
    let link = Proxy::http(bed.master.port, move |request| {
        noted
            .lock()
            .unwrap()
            .extend(request.offer_ids().into_iter().filter(|_| request.is(proxy::ACCEPT)).map(<[u8]>::to_vec));
        None
    });
    let names = ["a", "b", "c", "d", "e"];
    bed.kube.apply(&names.map(|name| bed.manifest(name, &gpu_job(1, "MARK; HOLD"))).concat());
    let _controller = bed.controller_for(&link.address(), &[]);
    let waiting = eventually("four to run and one to wait", || {
        let reasons = names.map(|name| bed.status(name)["steps"][0]["reason"].clone());
        let four_run = reasons.iter().filter(|reason| *reason == "Running").count() == 4;
        reasons.iter().position(|reason| four_run && reason == "ClusterBusy").ok_or(json!(reasons))
    });
    assert_eq!(bed.master.gpus_held(), 4.0);
    assert_eq!(
        bed.status(names[waiting])["message"],
        "train waits for 1 gpu: the cluster is busy; the most free on any agent was 0"
    );
    names.iter().for_each(|name| bed.release(name));
    for name in names {
        assert_eq!(bed.ends(name, "Succeeded")["launches"], 1);
    }
    let used = used.lock().unwrap();
    assert!(used.len() >= 3 && used.iter().collect::<BTreeSet<_>>().len() == used.len());
}

#[test]
fn each_piece_of_a_task_keeps_its_reservation() {
    let bed = Testbed::start(&[
        "cpus(gpujob):1;cpus:1;mem:2048;gpus(gpujob):1;gpus:1",
        "cpus(gpujob):3;mem(gpujob):2048;gpus(gpujob):3",
        "cpus:4;mem:2048;gpus:4",
    ]);
    let largest =
        bed.master.agents().into_iter().find(|agent| agent["agent_info"]["port"] == bed.agents[2].port).unwrap();
    let reservation = json!({"type": "DYNAMIC", "role": "gpujob", "principal": "admin", "labels": {"labels": [{"key": "for", "value": "us"}]}});
    let resources = ["cpus", "gpus"]
        .map(|name| json!({"name": name, "type": "SCALAR", "scalar": {"value": 3}, "reservations": [reservation]}));
    bed.master.call(&json!({"type": "RESERVE_RESOURCES", "reserve_resources": {"agent_id": largest["agent_info"]["id"], "resources": resources}}));
    let _controller = bed.controller(&[]);
    for (name, count, expected) in
        [("dynamic", 4, vec!["DYNAMIC", "none"]), ("whole", 3, vec!["STATIC"]), ("split", 2, vec!["STATIC", "none"])]
    {
        bed.submit(name, &format!("steps: [{{name: a, resources: {{cpu: {count}, gpu: {count}}}, script: HOLD}}]"));
        bed.shows(name, "Running");
        let task = bed.master.tasks().into_iter().find(|task| task["name"] == format!("default/{name}/a")).unwrap();
        let gpus = task["resources"].as_array().unwrap().iter().filter(|resource| resource["name"] == "gpus");
        let kinds: BTreeSet<&str> =
            gpus.map(|piece| piece["reservations"][0]["type"].as_str().unwrap_or("none")).collect();
        assert_eq!(Vec::from_iter(kinds), expected, "{name}");
    }
    assert_eq!(bed.master.gpus_held(), 9.0);
}

#[test]
fn an_idle_controller_holds_no_offers_and_a_burst_of_jobs_costs_few_revives() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    await_suppressed(&bed.master);
    assert_eq!(bed.master.resources("offered_resources"), [] as [serde_json::Value; 0]);
    bed.kube.apply(
        &(0..200).map(|index| bed.manifest(&format!("job-{index}"), &gpu_job(1, "sleep 999"))).collect::<String>(),
    );
    until("every job to run or wait", || {
        let settled = |job: &serde_json::Value| {
            matches!(job["status"]["steps"][0]["reason"].as_str(), Some("Running" | "ClusterBusy"))
        };
        bed.kube.jobs().unwrap().iter().all(settled)
    });
    assert!((1.0..=6.0).contains(&bed.master.metric("master/messages_revive_offers")));
}

#[test]
fn a_lost_revive_is_repeated() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let dropped = Arc::new(AtomicBool::new(false));
    let flag = dropped.clone();
    let link = Proxy::http(bed.master.port, move |request| {
        (request.is(proxy::REVIVE) && !flag.swap(true, SeqCst)).then(|| "202 Accepted".into())
    });
    let _controller = bed.controller_for(&link.address(), &[]);
    await_suppressed(&bed.master);
    run_another_job(&bed, "job");
    assert!(dropped.load(SeqCst));
}

/// Without periodic allocation, only a revive brings an offer, so waiting for a filter to expire would never end.
#[test]
fn a_later_step_does_not_wait_out_the_filter_of_an_earlier_one() {
    let bed = Testbed::start_in(Workdir::default(), &[("MESOS_ALLOCATION_INTERVAL", "1hrs")], &[CPU_AGENT, GPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit("job", "steps: [{name: a, script: 'true'}, {name: b, script: 'true', resources: {gpu: 1}}]");
    bed.ends("job", "Succeeded");
}

#[test]
fn each_kind_of_waiting_reads_differently_and_blocks_nobody() {
    let mut bed = Testbed::start(&[]);
    let link = Proxy::tcp(bed.master.port);
    link.cut();
    let _controller = bed.controller_for(&link.address(), &[]);
    bed.submit("large", &gpu_job(8, "true"));
    assert_says(&bed.shows("large", "NoMaster")["message"], &["no Mesos master can be reached", &link.address()]);
    link.mend();
    assert_eq!(bed.shows("large", "NoOffers")["message"], "train gets no offers: Mesos has no active agent");
    bed.add_agent(GPU_AGENT);
    bed.add_agent("cpus:64;mem:262144");
    bed.submit("mixed", "steps: [{name: a, script: 'true', resources: {gpu: 1, cpu: 32}}]");
    assert_eq!(bed.shows("mixed", "NoAgentFits")["message"], "a needs 32 cpu; the most on any agent with 1 gpu is 16");
    let status =
        bed.await_status("large", |status| status["message"] == "train needs 8 gpu; the most on any agent is 4");
    assert_says(bed.kube.kubectl("describe gj large"), &["train needs 8 gpu; the most on any agent is 4"]);

    let declined = bed.master.metric("master/messages_decline_offers");
    run_another_job(&bed, "small");
    until("more offers to be declined", || bed.master.metric("master/messages_decline_offers") >= declined + 4.0);
    assert_eq!(bed.status("large")["revision"], status["revision"], "a waiting job was written");
}

#[test]
fn without_the_operator_api_a_job_quotes_the_largest_offer() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let link = Proxy::http(bed.master.port, |request| {
        request.head.starts_with("POST /api/v1 ").then(|| "403 Forbidden".into())
    });
    let _controller = bed.controller_for(&link.address(), &[]);
    bed.submit("job", &gpu_job(8, "true"));
    assert_eq!(
        bed.shows("job", "NoAgentFits")["message"],
        "train needs 8 gpu; the most ever offered by any agent is 4"
    );
}

#[test]
fn a_job_says_when_there_is_room_but_no_offer() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let link = Proxy::http(bed.master.port, |request| request.is(proxy::REVIVE).then(|| "202 Accepted".into()));
    let _controller = bed.controller_for(&link.address(), &[]);
    await_suppressed(&bed.master);
    bed.submit("job", &gpu_job(1, "true"));
    assert_says(&bed.shows("job", "NoOffers")["message"], &["though an agent has room"]);
}
