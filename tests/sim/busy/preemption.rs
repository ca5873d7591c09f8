//! Who is preempted, for whom, and who gets the room.

use serde_json::{Value, json};

use super::{Cluster, ENDLESS, GRACE, MIN_RUN, PROMOTE_AFTER, job};
use gpujob_core::model::time::seconds;

fn preemptible(gpus: u64) -> Value {
    job(gpus, json!({"preemptible": true}))
}

fn guarantee(gpus: u64) -> Value {
    json!({"guaranteed": {"gpu": gpus}})
}

#[test]
fn only_a_guarantee_an_urgent_job_or_a_higher_priority_at_home_preempts() {
    let urgent = || json!({"urgentJobs": ["new", "old"]});
    let none = || json!({});
    for (case, new, priority, own_quota, other_quota, preempts) in [
        ("a guarantee", "b/new", 0, guarantee(4), none(), true),
        ("beyond the guarantee", "b/new", 0, guarantee(3), none(), false),
        ("the victim's own guarantee", "b/new", 0, guarantee(4), guarantee(4), false),
        ("an urgent job", "b/new", 0, urgent(), guarantee(4), true),
        ("an urgent victim", "b/new", 0, urgent(), urgent(), false),
        ("a priority at home", "a/new", 1, none(), none(), true),
        ("an equal priority", "a/new", 0, none(), none(), false),
        ("a priority abroad", "b/new", 1, none(), none(), false),
        ("over the quota", "b/new", 0, json!({"gpu": 3, "guaranteed": {"gpu": 4}}), none(), false),
    ] {
        let mut cluster = Cluster::new(1);
        cluster.set_quota("a", other_quota);
        cluster.set_quota("b", own_quota);
        cluster.start("a/old", ENDLESS, preemptible(4));
        cluster.submit(new, ENDLESS, job(4, json!({"priority": priority})));
        cluster.pass(MIN_RUN + GRACE + 5);
        assert_eq!((!cluster.killed().is_empty(), cluster.first_run("new").is_some()), (preempts, preempts), "{case}");
    }
}

#[test]
fn the_fewest_and_then_the_youngest_tasks_go() {
    for (gpus, victims) in [(1, &["young"][..]), (2, &["pair"]), (3, &["pair", "young"]), (4, &["whole"])] {
        let mut cluster = Cluster::new(2);
        // One task has an agent to itself. Only the largest step may preempt it.
        let namespace = if gpus == 4 { "a" } else { "b" };
        cluster.set_quota("b", guarantee(8));
        cluster.start(&format!("{namespace}/whole"), ENDLESS, preemptible(4));
        for (name, gpus) in [("a/pair", 2), ("a/old", 1), ("a/young", 1)] {
            cluster.start(name, ENDLESS, preemptible(gpus));
            cluster.pass(2);
        }
        cluster.pass(MIN_RUN);
        cluster.submit("b/new", ENDLESS, job(gpus, json!({})));
        cluster.await_start("new", 15);
        cluster.pass(100);
        assert_eq!(cluster.killed(), victims, "{gpus} GPUs");
    }
}

#[test]
fn freed_room_goes_to_the_step_that_it_was_for_even_across_a_restart() {
    for restarts in [false, true] {
        let mut cluster = Cluster::new(1);
        cluster.set_quota("b", guarantee(4));
        cluster.start("a/sweep", ENDLESS, job(1, json!({"preemptible": true, "array": {"count": 4}})));
        // It is older, and its namespace holds nothing, so it is first in the order.
        cluster.submit("c/rival", ENDLESS, job(1, json!({})));
        cluster.pass(1);
        cluster.submit("b/new", ENDLESS, job(4, json!({})));
        while cluster.killed().is_empty() {
            cluster.pass(1);
        }
        if restarts {
            cluster.restart();
        }
        cluster.await_start("new", GRACE + 3);
        assert!(cluster.first_run("rival").is_none());
    }
}

#[test]
fn freed_room_does_not_go_to_a_step_whose_own_victim_is_too_young() {
    let mut cluster = Cluster::new(1);
    cluster.set_quota("b", guarantee(2));
    cluster.set_quota("c", guarantee(2));
    cluster.start("a/old", ENDLESS, preemptible(2));
    cluster.pass(MIN_RUN);
    cluster.start("a/young", ENDLESS, preemptible(2));
    cluster.submit("b/served-first", ENDLESS, job(2, json!({})));
    cluster.submit("c/later", ENDLESS, job(2, json!({})));
    cluster.await_start("served-first", GRACE + 8);
    assert!(cluster.first_run("later").is_none());
    cluster.await_start("later", MIN_RUN);
}

#[test]
fn a_new_leader_preempts_no_second_victim_while_the_first_uses_a_long_grace_period() {
    let mut cluster = Cluster::new(2);
    cluster.set_quota("b", guarantee(4));
    for name in ["a/one", "a/other"] {
        cluster.start(name, ENDLESS, job(4, json!({"preemptible": true, "terminationGracePeriodSeconds": 900})));
    }
    cluster.pass(MIN_RUN);
    cluster.submit("b/new", ENDLESS, job(4, json!({})));
    while cluster.killed().is_empty() {
        cluster.pass(1);
    }
    cluster.runs.iter_mut().find(|run| run.killed.is_some()).unwrap().ends = cluster.second + 900;
    cluster.restart();
    cluster.await_start("new", 905);
    assert_eq!(cluster.killed().len(), 1);
}

#[test]
fn an_array_gets_its_whole_guarantee_at_once_and_no_more() {
    let mut cluster = Cluster::new(2);
    cluster.set_quota("b", guarantee(6));
    cluster.start("a/old", ENDLESS, job(1, json!({"preemptible": true, "array": {"count": 8}})));
    cluster.pass(MIN_RUN);
    cluster.submit("b/new", ENDLESS, job(1, json!({"array": {"count": 20}})));
    cluster.pass(12);
    assert_eq!(cluster.runs.iter().filter(|run| run.job == "new").count(), 6);
    cluster.pass(100);
    assert_eq!(cluster.killed().len(), 6);
}

#[test]
fn a_higher_priority_gets_its_namespaces_quota_back() {
    let mut cluster = Cluster::new(2);
    cluster.set_quota("default", json!({"gpu": 2}));
    cluster.start("low", ENDLESS, preemptible(2));
    cluster.submit("high", ENDLESS, job(2, json!({"priority": 1})));
    cluster.await_start("high", MIN_RUN + GRACE + 8);
}

#[test]
fn a_step_that_keeps_losing_the_room_to_another_framework_stops_preempting() {
    let mut cluster = Cluster::new(8);
    cluster.has_rival = true;
    cluster.set_quota("b", guarantee(4));
    cluster.start("a/old", ENDLESS, job(4, json!({"preemptible": true, "array": {"count": 8}})));
    cluster.submit("b/new", ENDLESS, job(4, json!({})));
    cluster.pass(1000);
    assert_eq!(cluster.killed().len(), 3);
}

#[test]
fn room_that_is_freed_bit_by_bit_is_kept_for_an_urgent_job() {
    let mut cluster = Cluster::new(2);
    cluster.set_quota("b", json!({"urgentJobs": ["urgent"]}));
    for (number, run_time) in [30, 40, 50, 60, 20, ENDLESS, ENDLESS, ENDLESS].into_iter().enumerate() {
        cluster.start(&format!("a/old{number}"), run_time, job(1, json!({})));
    }
    cluster.submit("c/rival", ENDLESS, job(1, json!({})));
    cluster.submit("b/urgent", ENDLESS, job(4, json!({})));
    assert!(cluster.await_start("urgent", 70) <= cluster.await_start("rival", 10));
}

#[test]
fn room_is_kept_for_an_urgent_job_while_its_victim_is_too_young() {
    let mut cluster = Cluster::new(2);
    cluster.set_quota("b", json!({"urgentJobs": ["urgent"]}));
    cluster.start("a/ending", MIN_RUN - 2, job(3, json!({})));
    cluster.start("a/victim", ENDLESS, job(4, json!({"preemptible": true, "terminationGracePeriodSeconds": 60})));
    cluster.submit("b/urgent", ENDLESS, job(4, json!({})));
    cluster.pass(10);
    cluster.submit("c/rival", ENDLESS, job(1, json!({})));
    cluster.await_start("urgent", MIN_RUN);
    assert_eq!(cluster.first_run("urgent").unwrap().agent, cluster.first_run("ending").unwrap().agent);
}

#[test]
fn a_step_says_that_it_waits_for_a_preemption() {
    let mut cluster = Cluster::with(1, |config| config.scheduling.min_run = seconds(100));
    cluster.set_quota("b", guarantee(4));
    cluster.start("a/old", ENDLESS, preemptible(4));
    cluster.submit("b/new", ENDLESS, job(4, json!({})));
    cluster.await_message("new", "preemptible tasks will make room once they have run", 60);
}

#[test]
fn endless_small_steps_within_a_guarantee_do_not_starve_a_large_one() {
    let mut cluster = Cluster::new(1);
    cluster.set_quota("a", guarantee(2));
    cluster.start("a/first", 30, job(1, json!({})));
    cluster.submit("b/large", 10, job(4, json!({})));
    while cluster.first_run("large").is_none() {
        assert!(cluster.second < PROMOTE_AFTER + 60);
        cluster.submit(&format!("a/small{}", cluster.second), 30, job(1, json!({})));
        cluster.pass(20);
    }
}

#[test]
fn a_gang_counts_once_however_many_of_its_members_share_the_agent() {
    for (second_is_preemptible, stopped) in [(false, 0), (true, 4)] {
        let mut cluster = Cluster::new(1);
        cluster.set_quota("b", guarantee(4));
        let gang = |preemptible| job(1, json!({"preemptible": preemptible, "groups": [{"name": "pair", "count": 2}]}));
        cluster.start("a/first", ENDLESS, gang(true));
        cluster.start("a/second", ENDLESS, gang(second_is_preemptible));
        cluster.submit("b/new", ENDLESS, job(4, json!({})));
        cluster.pass(MIN_RUN + GRACE + 8);
        assert_eq!((cluster.killed().len(), cluster.first_run("new").is_some()), (stopped, stopped > 0));
    }
}

#[test]
fn a_reader_preempts_nothing_and_is_preempted_first() {
    let reader = || job(1, json!({"preemptible": true, "priority": 1_000_000_000}));
    for quota in [json!({}), json!({"gpu": 3})] {
        let mut cluster = Cluster::new(1);
        let gpus = quota["gpu"].as_u64().unwrap_or(4);
        cluster.set_quota("default", quota);
        cluster.start("training", ENDLESS, preemptible(gpus - 1));
        cluster.pass(MIN_RUN);
        cluster.start("gpujob-reader-1", ENDLESS, reader());
        cluster.submit("gpujob-reader-2", ENDLESS, reader());
        cluster.pass(MIN_RUN + GRACE + 30);
        assert!(cluster.killed().is_empty());
        cluster.kube.change("gpujob-reader-2", |job| {
            job.generation += 1;
            job.spec.as_mut().unwrap().cancel = Some(true);
        });
        cluster.submit("important", ENDLESS, job(1, json!({"priority": 1})));
        cluster.pass(GRACE + 10);
        assert_eq!(cluster.killed(), ["gpujob-reader-1"]);
    }
}
