//! Whose turn it is: shares, quotas, priority, large steps, and other frameworks.

mod users;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::Value;
use testbed::recordio::{events, post};

use crate::harness::*;

fn running_in(bed: &Testbed, namespace: &str) -> usize {
    let is_running =
        |task: &&Value| task["name"].as_str().unwrap().starts_with(namespace) && task["state"] != "TASK_FINISHED";
    bed.master.tasks().iter().filter(is_running).count()
}

fn seconds_between(status: &Value, from: &str, to: &str) -> i64 {
    let time = |pointer: &str| {
        status.pointer(pointer).unwrap().as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second()
    };
    time(to) - time(from)
}

#[test]
fn a_large_step_gets_an_agent_drained_while_small_ones_use_the_rest() {
    let bed = Testbed::start(&[GPU_AGENT, "cpus:16;mem:65536;gpus:1"]);
    let _controller = bed.controller(&[]);
    let small = |index: usize| {
        bed.manifest(
            &format!("small-{index:03}"),
            &format!("steps: [{{name: a, resources: {{gpu: 1}}, script: 'sleep {}'}}]", 3 + index % 4),
        )
    };
    bed.submit("impossible", "steps: [{name: a, script: 'true', resources: {gpu: 16}}]");
    // One that ends only once the drain is under way keeps the agent from falling free by chance.
    bed.submit("anchor", "steps: [{name: a, script: HOLD, resources: {gpu: 2}}]");
    bed.shows("anchor", "Running");
    bed.submit("large", "steps: [{name: a, script: HOLD, resources: {gpu: 4}}]");
    // Applying them all at once could take until the drain.
    bed.kube.apply(&(0..10).map(small).collect::<String>());
    let on_agent = |index: usize| {
        let id = bed
            .master
            .agents()
            .into_iter()
            .find(|agent| agent["agent_info"]["port"] == bed.agents[index].port)
            .unwrap()["agent_info"]["id"]
            .clone();
        bed.master.tasks().iter().filter(|task| task["agent_id"] == id).count()
    };
    until("small jobs to pass the large one", || on_agent(0) == 3);
    bed.kube.apply(&(10..150).map(small).collect::<String>());
    until("the drain", || on_agent(0) == 1 && bed.status("small-149")["steps"][0]["reason"] == "HeldBack");
    let done = bed.master.completed_tasks().len();
    until("the other agent to go on working", || bed.master.completed_tasks().len() > done);
    assert_eq!(on_agent(0), 1);
    bed.release("anchor");
    bed.shows("large", "Running");
    println!("the large step waited {}s", seconds_between(&bed.status("large"), "/startTime", "/steps/0/startTime"));
    assert_eq!(
        (&bed.status("small-149")["steps"][0]["attempts"], &bed.status("impossible")["steps"][0]["reason"]),
        (&json!(0), &json!("NoAgentFits"))
    );
}

#[test]
fn priority_then_age_decide_within_a_namespace_from_step_to_step_and_across_a_restart() {
    let bed = Testbed::start(&["cpus:16;mem:65536;gpus:1"]);
    let mut controller = bed.controller(&[]);
    bed.submit("blocker", "steps: [{name: a, script: HOLD, resources: {gpu: 1}}]");
    bed.shows("blocker", "Running");
    let turn = "{name: b, resources: {gpu: 1}, script: 'echo $GPUJOB_NAME >>@DIR/order'}";
    bed.submit("old", &format!("steps: [{{name: a, script: HOLD}}, {turn}]"));
    bed.shows("old", "Running");
    for (name, priority) in [("young", 0), ("urgent", 5)] {
        bed.submit(name, &format!("priority: {priority}, steps: [{turn}]"));
        bed.shows(name, "ClusterBusy");
    }
    bed.release("old");
    bed.shows("old", "ClusterBusy");
    restart(&mut controller);
    bed.release("blocker");
    bed.ends("young", "Succeeded");
    assert_eq!(bed.file("order"), "urgent\nold\nyoung\n");
}

#[test]
fn namespaces_share_by_weight_and_another_framework_still_gets_offers() {
    let bed = Testbed::start(&["cpus:16;mem:65536;gpus:8"]);
    for (namespace, weight) in [("heavy", 3), ("light", 1)] {
        quota(&bed, namespace, &format!("weight: {weight}"));
        let script = "echo $GPUJOB_NAMESPACE/$GPUJOB_NAME >>@DIR/turns; HOLD";
        let spec = format!("steps: [{{name: a, resources: {{gpu: 1}}, script: '{script}'}}]");
        let manifest = |index| bed.manifest(&format!("{namespace}/{namespace}-{index}"), &spec);
        bed.kube.apply(&(0..100).map(manifest).collect::<String>());
    }
    let _controller = bed.controller(&[]);
    // A share is of the GPUs that are held, so turns are counted only while no task can end by itself.
    for turns_before in (0..80).step_by(8) {
        until("every GPU to be taken", || bed.file("turns").lines().count() == turns_before + 8);
        let turns = bed.file("turns");
        let holders: Vec<&str> = turns.lines().skip(turns_before).collect();
        assert_eq!(holders.iter().filter(|job| job.starts_with("heavy/")).count(), 6, "{holders:?}");
        // Mesos can offer a GPU before it reports the end of a task whose start has not been reported yet.
        for job in &holders {
            bed.shows(job, "Running");
        }
        for job in &holders {
            bed.release(job);
        }
    }

    let url = format!("http://{}/api/v1/scheduler", bed.master.address());
    let info = json!({"user": "nobody", "name": "neighbour", "roles": ["other"], "capabilities": [{"type": "MULTI_ROLE"}, {"type": "GPU_RESOURCES"}]});
    let response = post(&url, None, &json!({"type": "SUBSCRIBE", "subscribe": {"framework_info": info}})).unwrap();
    let stream_id = response.headers()["Mesos-Stream-Id"].to_str().unwrap().to_owned();
    let offers = events(response.into_body()).take(30).filter_map(|event| event.pointer("/offers/offers/0").cloned());
    let declined = offers.take(3).map(|offer| {
        post(
            &url,
            Some(&stream_id),
            &json!({"type": "DECLINE", "framework_id": offer["framework_id"], "decline": {"offer_ids": [offer["id"]]}}),
        )
        .unwrap()
    });
    assert_eq!(declined.count(), 3);
}

#[test]
fn a_quota_is_never_exceeded_across_a_restart_and_shows_its_use() {
    let bed = Testbed::start(&["cpus:16;mem:65536;gpus:8"]);
    quota(&bed, "team", "gpu: 3, cpu: 10, memory: 20Gi");
    let mut controller = bed.controller(&[]);
    bed.submit("team/sweep", "steps: [{name: a, array: {count: 12}, resources: {gpu: 1}, script: 'HOLD; sleep 1'}]");
    until("three to run", || running_in(&bed, "team") == 3);
    bed.submit("team/next", "steps: [{name: a, script: 'true', resources: {gpu: 1}}]");
    bed.submit("team/never", "steps: [{name: a, script: 'true', resources: {cpu: 11}}]");
    assert_says(
        &bed.shows("team/next", "QuotaExceeded")["message"],
        &["waits for 1 gpu", "3 that GpuQuota share allows"],
    );
    assert_eq!(bed.shows("team/never", "QuotaExceeded")["message"], "a needs 11 cpu; GpuQuota share allows 10 in all");
    until("the quota's status", || {
        bed.kube.kubectl("-n team get gpuquota share -o jsonpath={.status.used.gpu}/{.status.waiting.gpu}") == "3/10"
    });

    restart(&mut controller);
    run_another_job(&bed, "unlimited");
    let most = AtomicUsize::new(running_in(&bed, "team"));
    bed.release("sweep");
    until("the work to end", || {
        most.fetch_max(bed.master.gpus_held() as usize, SeqCst);
        ["team/sweep", "team/next"].iter().all(|name| bed.status(name)["phase"] == "Succeeded")
    });
    assert_eq!(most.into_inner(), 3);
}

#[test]
fn an_endless_task_on_the_nearest_agent_does_not_starve_a_large_step() {
    let bed = Testbed::start(&["cpus:16;mem:65536;gpus:8"; 2]);
    let _controller = bed.controller(&["--drain-after-seconds=3"]);
    bed.submit("endless", "steps: [{name: a, script: HOLD, resources: {gpu: 1}}]");
    bed.shows("endless", "Running");
    let script = "sleep $((2 + GPUJOB_INDEX % 3))";
    bed.submit(
        "short",
        &format!("steps: [{{name: a, array: {{count: 5000}}, resources: {{gpu: 1}}, script: '{script}'}}]"),
    );
    bed.await_status("short", |status| status["gpus"] == 15);
    bed.submit("large", "priority: 1, steps: [{name: a, script: 'true', resources: {gpu: 8}}]");
    bed.ends("large", "Succeeded");
    assert_eq!(bed.status("endless")["steps"][0]["reason"], "Running");
}

#[test]
fn a_step_whose_time_limit_ends_in_time_fills_the_gap_before_a_reservation() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&["--drain-after-seconds=0"]);
    bed.submit("blocker", "steps: [{name: a, script: HOLD, timeoutSeconds: 3600, resources: {gpu: 1}}]");
    bed.shows("blocker", "Running");
    bed.submit("large", "steps: [{name: a, script: 'true', resources: {gpu: 4}}]");
    bed.shows("large", "ClusterBusy");
    for (name, limit) in [("too-long", 4000), ("within", 600)] {
        bed.submit(
            name,
            &format!("steps: [{{name: a, script: 'true', timeoutSeconds: {limit}, resources: {{gpu: 1}}}}]"),
        );
    }
    bed.ends("within", "Succeeded");
    bed.shows("too-long", "HeldBack");
    bed.release("blocker");
    bed.ends("large", "Succeeded");
    bed.ends("too-long", "Succeeded");
}
