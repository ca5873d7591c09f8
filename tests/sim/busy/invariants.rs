//! Random arrivals, held to the promises of `docs/scheduling.md`.

use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{Cluster, DRAIN_AFTER, GPUS_PER_AGENT, GRACE, MIN_RUN, PROMOTE_AFTER, job};
use crate::{has_usual_seeds, run_seeds};
use gpujob_core::api::JobPhase;

const NAMESPACES: [&str; 3] = ["a", "b", "c"];
const LONGEST_RUN: u32 = 60;
/// For an offer to come after a task's end, and for times that status rounds to seconds.
const SLACK: u32 = 5;

/// Returns its run time and its spec.
fn random_job(random: &mut Rng, has_limit: bool, mut extra: Value) -> (u32, Value) {
    let run_time = random.u32(5..LONGEST_RUN);
    if has_limit {
        extra["timeoutSeconds"] = json!(run_time + random.choice([1, 1, 30]).unwrap());
    }
    match random.u8(..8) {
        0 => extra["nodes"] = json!(2),
        2 => extra["groups"] = json!([{"name": "server", "resources": {"gpu": 0}}, {"name": "worker", "count": 2}]),
        1 => extra["array"] = json!({"count": 3}),
        _ => {}
    }
    (run_time, job(random.choice([1, 1, 2, 4]).unwrap(), extra))
}

/// Counts the runs in which what a test is about has happened at all.
pub fn run_and_count(seeds: u64, run: impl Fn(&mut Rng) -> bool + Sync) {
    let count = AtomicU64::new(0);
    run_seeds(seeds, |seed, _| count.fetch_add(run(&mut Rng::with_seed(seed)).into(), Ordering::Relaxed));
    let count = count.into_inner();
    assert!(!has_usual_seeds() || count >= seeds / 4, "only {count} of {seeds} runs tested anything");
}

#[test]
fn only_preemptible_jobs_are_preempted_and_preemptions_stop_once_arrivals_do() {
    run_and_count(40, |random| {
        let mut cluster = Cluster::new(random.usize(2..=3));
        for namespace in NAMESPACES {
            let gpu = random.bool().then_some(8);
            let urgent = [format!("job{}", random.u8(..20))];
            cluster.set_quota(
                namespace,
                json!({"gpu": gpu, "guaranteed": {"gpu": random.u8(..=4)}, "urgentJobs": urgent}),
            );
        }
        let mut preemptible = Vec::new();
        for number in 0..20 {
            let is_preemptible = random.u8(..3) > 0;
            let extra = json!({"preemptible": is_preemptible, "priority": random.u8(..3)});
            let has_limit = random.bool();
            let (run_time, spec) = random_job(random, has_limit, extra);
            cluster.submit(&format!("{}/job{number}", random.choice(NAMESPACES).unwrap()), run_time, spec);
            preemptible.extend(is_preemptible.then(|| format!("job{number}")));
            cluster.pass(random.u32(..10));
            if random.u8(..10) == 0 {
                cluster.restart();
            }
        }
        // A preempted task starts over, so jobs that kept preempting each other would never end.
        let limit = cluster.second + 20 * 3 * LONGEST_RUN;
        while !cluster.kube.jobs.values().all(|job| job.has_ended()) {
            assert!(cluster.second < limit, "the jobs do not end: {:#?}", cluster.runs);
            cluster.pass(10);
        }

        assert!(cluster.killed().len() <= 2 * 20, "{:#?}", cluster.runs);
        for run in &cluster.runs {
            let status = cluster.status(&run.job);
            assert_eq!((status.phase, status.steps[0].retries_used), (Some(JobPhase::Succeeded), None));
            let Some(killed) = run.killed else { continue };
            assert!(preemptible.contains(&run.job), "{run:?} is not preemptible");
            assert!(killed >= run.started + MIN_RUN, "{run:?} was preempted too soon");
            let is_gang = cluster.kube.jobs[run.job.as_str()].spec.as_ref().unwrap().steps[0].gang_size().is_some();
            let mut ranks = cluster.runs.iter().filter(|rank| rank.job == run.job && rank.started == run.started);
            assert!(!is_gang || ranks.all(|rank| rank.killed == run.killed), "{run:?} was preempted without its gang");
        }
        !cluster.killed().is_empty()
    });
}

#[test]
fn backfill_never_delays_a_reservation() {
    run_and_count(60, |random| {
        let agents = random.usize(2..=3);
        let mut cluster = Cluster::new(agents);
        let mut limits = Vec::new();
        for number in 0..agents * GPUS_PER_AGENT as usize {
            let run_time = random.u32(20..150);
            limits.push(run_time + 1 + GRACE);
            cluster.submit(&format!("first{number}"), run_time, job(1, json!({"timeoutSeconds": run_time + 1})));
        }
        cluster.pass(3);
        let nodes = random.usize(1..=2);
        let groups = json!([{"name": "server", "resources": {"gpu": 0}}, {"name": "worker", "count": nodes}]);
        let gang = if random.bool() { json!({"nodes": nodes}) } else { json!({"groups": groups}) };
        cluster.submit("large", 10, job(GPUS_PER_AGENT, gang));
        cluster.pass(DRAIN_AFTER + 1);

        let mut empty_at = vec![0; agents];
        for (number, limit) in limits.into_iter().enumerate() {
            let run = cluster.first_run(&format!("first{number}")).unwrap();
            empty_at[run.agent] = empty_at[run.agent].max(run.started + limit);
        }
        empty_at.sort();
        let promise = empty_at[nodes - 1] + SLACK;
        while cluster.first_run("large").is_none() {
            assert!(cluster.second <= promise, "the large step was due at {promise}: {:#?}", cluster.runs);
            let extra = json!({"preemptible": random.u8(..3) == 0});
            let has_limit = random.bool();
            let (run_time, spec) = random_job(random, has_limit, extra);
            // One without a limit would stay for good if it got in.
            let run_time = if has_limit { run_time } else { super::ENDLESS };
            cluster.submit(&format!("later{}", cluster.second), run_time, spec);
            cluster.pass(2);
        }
        let large = cluster.first_run("large").unwrap();
        cluster.runs.iter().any(|run| run.job.starts_with("later") && run.agent == large.agent)
    });
}

#[test]
fn no_step_starves_under_endless_arrivals() {
    run_and_count(20, |random| {
        let agents = random.usize(2..=3);
        let mut cluster = Cluster::new(agents);
        // Its past use puts the namespace behind the others, and its priority puts each step last in the namespace.
        cluster.start("a/past", 100, job(GPUS_PER_AGENT, json!({"nodes": agents})));
        cluster.pass(90);
        let unlucky = [(GPUS_PER_AGENT, agents), (GPUS_PER_AGENT, 1), (1, 1)];
        for (number, (gpus, nodes)) in unlucky.into_iter().enumerate() {
            cluster.submit(&format!("a/unlucky{number}"), 5, job(gpus, json!({"priority": -1, "nodes": nodes})));
        }
        let submitted = cluster.second;
        // Each may have to wait for another step's reservation to end, and then for its own.
        let limit = submitted + PROMOTE_AFTER + 3 * 2 * (LONGEST_RUN + SLACK);
        while (0..3).any(|number| cluster.first_run(&format!("unlucky{number}")).is_none()) {
            assert!(cluster.second < limit, "a step starves: {:#?}", cluster.runs);
            let has_limit = random.bool();
            let (run_time, spec) = random_job(random, has_limit, json!({}));
            cluster.submit(&format!("{}/job{}", random.choice(NAMESPACES).unwrap(), cluster.second), run_time, spec);
            cluster.pass(3);
        }
        cluster.second >= submitted + PROMOTE_AFTER
    });
}
