//! Reservations, the gaps that they leave, and what `gpujob queue` expects.

use serde_json::json;

use super::{Cluster, DRAIN_AFTER, ENDLESS, MIN_RUN, PROMOTE_AFTER, START, job};
use gpujob_core::model::forecast::{NoBasis, Snapshot};
use gpujob_engine::forecast::forecast;

/// One agent, on which an overdue step of four GPUs waits for a task of one.
fn blocked(time_limit: Option<u32>) -> Cluster {
    let mut cluster = Cluster::new(1);
    cluster.start("blocker", 100, job(1, json!({"timeoutSeconds": time_limit})));
    cluster.submit("large", 10, job(4, json!({"timeoutSeconds": 50})));
    cluster.pass(DRAIN_AFTER + 1);
    cluster
}

#[test]
fn a_gap_takes_only_what_is_sure_to_leave_it_in_time() {
    for (case, blockers_limit, filler, fills) in [
        ("a short limit", Some(101), json!({"timeoutSeconds": 50}), true),
        ("a long limit", Some(101), json!({"timeoutSeconds": 100}), false),
        ("no limit", Some(101), json!({}), false),
        ("a gap of unknown length", None, json!({"timeoutSeconds": 50}), false),
        ("preemptible", Some(101), json!({"preemptible": true}), true),
        ("preemptible, in a gap of unknown length", None, json!({"preemptible": true}), true),
        ("too slow to stop", Some(101), json!({"preemptible": true, "terminationGracePeriodSeconds": 90}), false),
    ] {
        let mut cluster = blocked(blockers_limit);
        let run_time = if filler["timeoutSeconds"].is_null() { ENDLESS } else { 40 };
        cluster.submit("filler", run_time, job(1, filler));
        cluster.pass(10);
        assert_eq!(cluster.first_run("filler").is_some(), fills, "{case}");
        assert!(cluster.await_start("large", 100) <= 108, "{case}");
    }
}

#[test]
fn both_sides_of_a_reservation_are_told_of_it() {
    for blockers_limit in [None, Some(101)] {
        let mut cluster = blocked(blockers_limit);
        cluster.submit("small", ENDLESS, job(1, json!({})));
        cluster.await_message("large", "agents are reserved for it", 40);
        cluster.await_message("small", "for a larger step", 40);
        let message = cluster.status("small").message.clone().unwrap();
        assert_eq!(message.contains("timeoutSeconds"), blockers_limit.is_some(), "{message}");
    }
}

#[test]
fn status_names_the_reserved_agents_only_while_the_step_waits() {
    let mut cluster = blocked(None);
    cluster.submit("small", ENDLESS, job(1, json!({})));
    cluster.await_message("large", "agents are reserved for it", 40);
    assert_eq!(cluster.status("large").steps[0].reserved_agents, ["00000"]);
    cluster.await_message("small", "for a larger step", 40);
    assert!(cluster.status("small").steps[0].reserved_agents.is_empty());
    cluster.await_start("large", 100);
    assert!(cluster.status("large").steps[0].reserved_agents.is_empty());
}

#[test]
fn borrowed_room_is_given_back_after_a_restart_too() {
    let mut cluster = blocked(None);
    cluster.start("borrower", ENDLESS, job(1, json!({"preemptible": true})));
    cluster.pass(MIN_RUN);
    cluster.restart();
    assert!(cluster.await_start("large", 100) <= 108);
    assert_eq!(cluster.killed(), ["borrower"]);
}

#[test]
fn the_shortest_limit_fills_a_gap_first() {
    let mut cluster = blocked(Some(101));
    cluster.submit("longer", 5, job(3, json!({"timeoutSeconds": 40})));
    cluster.submit("shorter", 5, job(3, json!({"timeoutSeconds": 20})));
    assert!(cluster.await_start("shorter", 30) < cluster.await_start("longer", 30));
}

#[test]
fn an_endless_task_on_the_reserved_agent_does_not_starve_the_step() {
    for short_limit in [None, Some(11)] {
        let mut cluster = Cluster::new(2);
        cluster.start("endless", ENDLESS, job(1, json!({})));
        cluster.start("short", 10, job(1, json!({"timeoutSeconds": short_limit, "array": {"count": 5000}})));
        cluster.submit("large", 10, job(4, json!({"priority": 1})));
        cluster.await_start("large", 150);
    }
}

#[test]
fn a_reservation_that_waits_for_ever_does_not_starve_another_step() {
    let mut cluster = Cluster::new(2);
    cluster.start("first-endless", ENDLESS, job(1, json!({})));
    cluster.start("filler", 30, job(3, json!({})));
    cluster.pass(20);
    cluster.start("second-endless", ENDLESS, job(1, json!({})));
    cluster.submit("hopeless", 10, job(4, json!({"priority": 2})));
    cluster.pass(15);
    // They overlap, so the agent that is not reserved never has three GPUs free.
    for number in 0..(PROMOTE_AFTER + 60) / 10 {
        cluster.submit(&format!("small{number}"), 25, job(1, json!({})));
        cluster.pass(10);
        if number == 1 {
            cluster.submit("large", 10, job(3, json!({"priority": 1})));
        }
    }
    assert!(cluster.first_run("large").is_some_and(|run| run.started > PROMOTE_AFTER), "{:#?}", cluster.runs);
}

#[test]
fn no_borrower_is_evicted_for_a_step_that_its_quota_holds_back() {
    let mut cluster = blocked(Some(101));
    cluster.start("other/borrower", ENDLESS, job(3, json!({"preemptible": true, "terminationGracePeriodSeconds": 30})));
    cluster.set_quota("default", json!({"gpu": 3}));
    cluster.pass(150);
    assert_eq!(cluster.killed(), [""; 0]);
}

#[test]
fn a_newcomer_does_not_wait_for_a_backlog_that_has_been_promoted() {
    let mut cluster = Cluster::new(1);
    for number in 0..60 {
        cluster.submit(&format!("old/job{number}"), 50, job(1, json!({})));
    }
    cluster.pass(PROMOTE_AFTER + 10);
    cluster.submit("new/newcomer", 50, job(1, json!({})));
    cluster.await_start("newcomer", 55);
}

/// Each waiting job in order, with the second of its expected start.
pub fn expected(cluster: &Cluster) -> Vec<(String, Result<u32, NoBasis>)> {
    let expectations = forecast(Snapshot {
        now: cluster.clocks().wall,
        jobs: cluster.kube.jobs.values().collect(),
        quotas: cluster.quota_objects(),
        agents: Some(cluster.allocator.agents()),
        history: &cluster.stored.history,
    });
    let second_of = |start: gpujob_core::model::time::Moment| start.since(START).as_secs() as u32;
    expectations.into_iter().map(|step| (step.key.job.into(), step.start.map(second_of))).collect()
}

#[test]
fn jobs_that_use_their_limits_start_when_and_in_the_order_expected() {
    let mut cluster = Cluster::new(1);
    let limited = |gpus, extra: serde_json::Value| {
        let mut spec = job(gpus, extra);
        spec["steps"][0]["timeoutSeconds"] = json!(100);
        spec["steps"][0]["terminationGracePeriodSeconds"] = json!(0);
        spec
    };
    cluster.start("blocker", 99, limited(4, json!({})));
    cluster.set_quota("default", json!({"urgentJobs": ["urgent"]}));
    cluster.submit("last", 99, limited(4, json!({"priority": -1})));
    cluster.submit("sweep", 99, limited(2, json!({"array": {"count": 4, "parallelism": 2}})));
    cluster.submit("urgent", 99, limited(4, json!({"priority": -2})));
    cluster.config.scheduling.promote_after = None;
    cluster.restart();
    cluster.pass(10);
    let expectations = expected(&cluster);
    assert_eq!(Vec::from_iter(expectations.iter().map(|(job, _)| job)), ["urgent", "sweep", "last"]);
    for (job, start) in expectations {
        assert!(cluster.await_start(&job, 500).abs_diff(start.unwrap()) <= 5, "{job} was expected at {start:?}");
    }
}

#[test]
fn there_is_no_estimate_without_a_basis() {
    let mut cluster = blocked(None);
    cluster.submit("oversized", 10, job(5, json!({})));
    let reasons = [("large".into(), Err(NoBasis::NoTimeLimit)), ("oversized".into(), Err(NoBasis::CannotStart))];
    assert_eq!(expected(&cluster), reasons);
}

#[test]
fn a_borrower_cannot_keep_the_room_by_ceasing_to_be_preemptible() {
    let mut cluster = blocked(Some(101));
    cluster.start("borrower", ENDLESS, job(1, json!({"preemptible": true})));
    cluster.kube.change("borrower", |job| {
        job.generation += 1;
        job.spec.as_mut().unwrap().preemptible = None;
    });
    assert!(cluster.await_start("large", 110) <= 108);
}

#[test]
fn groups_start_if_they_fit_in_the_order_that_the_diagnosis_tries() {
    let mut cluster = Cluster::new(3);
    for (name, cpus) in [("leaves-7", 9), ("leaves-4", 12), ("leaves-8", 8)] {
        cluster.start(name, ENDLESS, job(0, json!({"resources": {"cpu": cpus}})));
    }
    // The tightest agent for the odd one leaves no room for the eighth of the others.
    let groups =
        json!([{"name": "odd", "resources": {"cpu": 3}}, {"name": "even", "count": 8, "resources": {"cpu": 2}}]);
    cluster.submit("gang", ENDLESS, job(0, json!({"groups": groups})));
    cluster.await_start("gang", 10);
}

#[test]
fn a_raised_limit_is_held_back_only_where_it_would_delay_a_reservation() {
    for (gpus_of_large, raised, is_held_back) in [(4, "blocker", true), (4, "filler", true), (3, "filler", false)] {
        let mut cluster = Cluster::new(1);
        cluster.start("blocker", ENDLESS, job(2, json!({"timeoutSeconds": 100})));
        cluster.start("filler", ENDLESS, job(1, json!({"timeoutSeconds": 90})));
        cluster.submit("large", 10, job(gpus_of_large, json!({})));
        cluster.pass(DRAIN_AFTER + 1);
        cluster.submit("small", ENDLESS, job(1, json!({})));
        cluster.await_message("large", "agents are reserved for it", 40);
        cluster.kube.change(raised, |job| {
            job.generation += 1;
            job.spec.as_mut().unwrap().steps[0].settings.timeout_seconds = Some(5000);
        });
        cluster.pass(1);
        let message = cluster.status(raised).message.clone().unwrap();
        assert_eq!(message.contains("keeps its limit of"), is_held_back, "{message}");
        assert!(cluster.await_start("large", 120) <= 112);
        assert_eq!(cluster.killed().contains(&raised), is_held_back, "{raised} {gpus_of_large}");
    }
}
