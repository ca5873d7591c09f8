//! Which idle tasks are stopped, for whom, and what is counted of them. `gpus` audits each of these kills too.

use fastrand::Rng;
use serde_json::{Value, json};

use super::gpus::{BUSY_PERCENT, Habit, SampleLoss, USED_MIB};
use super::invariants::run_and_count;
use super::{Cluster, ENDLESS, GPUS_PER_AGENT, GRACE, job};
use gpujob_core::api::{JobPhase, Reason};
use gpujob_core::model::time::seconds;
use simulation::allocator::CPUS_PER_GPU;

const LIMIT: u32 = 60;
/// By this age an idle task has had its warning and its notice, and a sample has proved the limit.
const RECLAIMABLE: u32 = LIMIT + 30;
/// From a step's arrival to its start in an idle task's place.
const HANDOVER: u32 = GRACE + 8;

fn cluster(agents: usize) -> Cluster {
    Cluster::with(agents, |config| {
        config.reclaim_idle_after = Some(seconds(LIMIT));
        config.scheduling.min_run = seconds(10_000);
    })
}

fn plain(gpus: u64) -> Value {
    job(gpus, json!({}))
}

impl Cluster {
    fn start_with(&mut self, habit: Habit, name: &str, run_time: u32, spec: Value) {
        self.habits.insert(name.rsplit('/').next().unwrap().into(), habit);
        self.start(name, run_time, spec);
    }

    fn events(&self, reason: &str) -> Vec<&str> {
        self.notices.iter().filter(|notice| notice.reason == reason).map(|notice| notice.message.as_str()).collect()
    }
}

#[test]
fn an_idle_task_is_warned_runs_on_until_a_step_waits_and_then_yields_at_no_cost() {
    let mut cluster = cluster(1);
    cluster.start_with(Habit::Idle, "a/idle", ENDLESS, job(4, json!({"priority": 9})));
    let warning = "main has left its GPUs idle, and after 1m of that it will be stopped if another step needs them";
    cluster.await_message("idle", warning, LIMIT + 5);
    let revision = cluster.status("idle").revision;
    cluster.pass(100);
    cluster.restart();
    cluster.pass(200);
    assert_eq!((cluster.killed().len(), cluster.status("idle").revision), (0, revision));
    assert_eq!(cluster.events("ReclaimWarning"), [warning]);
    assert_eq!(cluster.engine.gauges().idle_gpus_by_namespace, [("a".into(), 4)].into());

    cluster.submit("a/new", 20, plain(1));
    cluster.await_start("new", HANDOVER);
    for reason in ["Reclaiming", "Stopping", "Reclaimed"] {
        let events = cluster.events(reason);
        assert!(events.len() == 1 && events[0].contains("since its GPUs were idle for 5m "), "{reason}: {events:?}");
    }
    cluster.pass(30);
    let status = cluster.status("idle");
    let step = &status.steps[0];
    assert_eq!(status.past_attempts[0].reason, Some(Reason::Reclaimed));
    assert_eq!((step.attempts, step.retries_used, step.infrastructure_failures), (2, None, None));
    assert!(!status.message.as_ref().unwrap().contains("idle"), "{status:?}");
}

#[test]
fn only_a_task_that_is_known_to_be_idle_now_yields() {
    for (habit, yields) in [
        (Habit::Idle, true),
        (Habit::BusyUntil(100), true),
        (Habit::Busy, false),
        (Habit::Unmeasured, false),
        (Habit::IdleUntil(200), false),
        (Habit::MeasuredUntil(200), false),
    ] {
        let mut cluster = cluster(1);
        cluster.start_with(habit, "a/old", ENDLESS, plain(4));
        cluster.pass(199);
        cluster.submit("b/new", ENDLESS, plain(4));
        cluster.pass(200);
        assert_eq!((!cluster.killed().is_empty(), cluster.first_run("new").is_some()), (yields, yields), "{habit:?}");
        assert!(!cluster.status("old").message.as_ref().unwrap().contains("will be stopped"), "{habit:?}");
    }
}

#[test]
fn nothing_is_reclaimed_without_fresh_samples() {
    for restarts in [false, true] {
        let mut cluster = cluster(1);
        cluster.start_with(Habit::Idle, "a/idle", ENDLESS, plain(4));
        cluster.pass(RECLAIMABLE);
        cluster.sample_loss.percent = 100;
        if restarts {
            cluster.restart();
        } else {
            cluster.pass(30);
        }
        cluster.submit("b/new", ENDLESS, plain(4));
        cluster.pass(100);
        assert!(cluster.killed().is_empty());
        cluster.sample_loss.percent = 0;
        cluster.await_start("new", 15 + HANDOVER);
    }
}

#[test]
fn nothing_is_reclaimed_with_the_flag_off_or_from_a_service() {
    for is_replica in [false, true] {
        let mut cluster = if is_replica { cluster(1) } else { Cluster::new(1) };
        cluster.start_with(Habit::Idle, "a/idle", ENDLESS, plain(4));
        if is_replica {
            cluster.kube.change("idle", |job| (job.owner, job.healthy_when_running) = (Some("service".into()), true));
        }
        cluster.submit("b/new", ENDLESS, plain(4));
        cluster.pass(3 * RECLAIMABLE);
        assert!(cluster.killed().is_empty() && cluster.events("ReclaimWarning").is_empty());
    }
}

#[test]
fn a_step_reclaims_only_if_it_lacks_gpus_and_could_then_start() {
    let with_all_cpus = |gpus| {
        let mut spec = plain(gpus);
        spec["steps"][0]["resources"]["cpu"] = json!(CPUS_PER_GPU * GPUS_PER_AGENT);
        spec
    };
    for (case, waiting, quota, reclaims) in [
        ("GPUs", plain(3), json!({}), true),
        ("no GPU", with_all_cpus(0), json!({}), false),
        ("a free GPU, and CPUs", with_all_cpus(1), json!({}), false),
        ("more than the agent has", plain(5), json!({}), false),
        ("more than its quota", plain(3), json!({"gpu": 2}), false),
    ] {
        let mut cluster = cluster(1);
        cluster.set_quota("b", quota);
        cluster.start_with(Habit::Idle, "a/idle", ENDLESS, plain(2));
        cluster.submit("b/new", ENDLESS, waiting);
        cluster.pass(RECLAIMABLE + HANDOVER);
        assert_eq!((!cluster.killed().is_empty(), cluster.first_run("new").is_some()), (reclaims, reclaims), "{case}");
        assert!(
            reclaims || case.contains("more") || cluster.status("new").steps[0].reason == Some(Reason::ClusterBusy)
        );
    }
}

#[test]
fn a_step_at_its_quota_reclaims_from_its_own_namespace_alone() {
    let mut cluster = cluster(2);
    cluster.set_quota("b", json!({"gpu": 4}));
    cluster.start_with(Habit::Idle, "b/own", ENDLESS, plain(4));
    cluster.pass(5);
    cluster.start_with(Habit::Idle, "a/foreign", ENDLESS, plain(4));
    cluster.pass(RECLAIMABLE);
    cluster.submit("b/new", ENDLESS, plain(4));
    cluster.await_start("new", HANDOVER);
    assert_eq!(cluster.killed(), ["own"]);
}

#[test]
fn a_gang_yields_whole_and_only_if_every_member_with_gpus_is_idle() {
    let with_server = json!({"groups": [{"name": "server", "resources": {"gpu": 0}}, {"name": "worker", "count": 2}]});
    for (habit, gang, stopped) in [
        (Habit::Idle, json!({"nodes": 2}), 2),
        (Habit::Idle, with_server, 3),
        (Habit::BusyOnlyOnAgent(0), json!({"nodes": 2}), 0),
    ] {
        let mut cluster = cluster(2);
        cluster.start_with(habit, "a/gang", ENDLESS, job(4, gang));
        cluster.submit("b/new", ENDLESS, plain(1));
        cluster.pass(2 * RECLAIMABLE);
        assert_eq!((cluster.killed().len(), cluster.events("ReclaimWarning").len()), (stopped, stopped.min(1)));
    }
}

#[test]
fn idle_tasks_go_before_busy_preemptible_ones() {
    for agents in [1, 2] {
        let mut cluster = Cluster::with(agents, |config| config.reclaim_idle_after = Some(seconds(LIMIT)));
        let gpus = agents as u64;
        cluster.set_quota("b", json!({"guaranteed": {"gpu": 4}}));
        cluster.start_with(Habit::Idle, "a/idle", ENDLESS, job(gpus, json!({"array": {"count": 2}})));
        cluster.pass(5);
        cluster.start_with(Habit::Busy, "a/busy", ENDLESS, job(2 * gpus, json!({"preemptible": true})));
        cluster.pass(RECLAIMABLE);
        cluster.submit("b/new", ENDLESS, plain(2 * gpus));
        cluster.await_start("new", HANDOVER);
        assert_eq!(cluster.killed(), ["idle", "idle"]);
    }
}

#[test]
fn reclaimed_gpus_go_to_the_smallest_share_even_across_a_restart() {
    for restarts in [false, true] {
        let mut cluster = cluster(2);
        cluster.start_with(Habit::Busy, "a/busy", ENDLESS, plain(4));
        cluster.start_with(Habit::Idle, "b/idle", ENDLESS, plain(4));
        cluster.submit("a/heavy", ENDLESS, plain(4));
        cluster.submit("c/light", ENDLESS, plain(4));
        cluster.await_message("idle", "is being stopped", RECLAIMABLE);
        if restarts {
            cluster.restart();
        }
        cluster.await_start("light", HANDOVER);
    }
}

#[test]
fn a_step_gets_the_gpus_of_an_older_job_of_its_namespace_even_across_a_restart() {
    let mut cluster = cluster(1);
    cluster.start_with(Habit::Idle, "idle", ENDLESS, plain(4));
    cluster.submit("new", ENDLESS, plain(4));
    cluster.await_message("idle", "is being stopped", RECLAIMABLE);
    cluster.restart();
    cluster.await_start("new", HANDOVER);
}

#[test]
fn no_step_reclaims_on_an_agent_that_is_kept_for_an_urgent_job() {
    let mut cluster = cluster(1);
    cluster.set_quota("b", json!({"urgentJobs": ["urgent"]}));
    cluster.start_with(Habit::Idle, "a/idle", ENDLESS, plain(2));
    cluster.start_with(Habit::Busy, "a/busy", 2 * RECLAIMABLE, plain(2));
    cluster.submit("b/urgent", ENDLESS, plain(4));
    cluster.submit("c/small", ENDLESS, plain(2));
    cluster.await_start("urgent", 2 * RECLAIMABLE + HANDOVER);
    assert!(cluster.first_run("small").is_none());
}

#[test]
fn an_array_takes_nothing_from_its_own_indexes() {
    let mut cluster = cluster(1);
    cluster.start_with(Habit::Idle, "sweep", ENDLESS, job(2, json!({"array": {"count": 5}})));
    cluster.pass(3 * RECLAIMABLE);
    assert!(cluster.killed().is_empty());
    let warning = "each of main/0 and 1 more has left its GPUs idle";
    assert!(cluster.status("sweep").message.as_ref().unwrap().contains(warning), "{:?}", cluster.status("sweep"));
}

#[test]
fn two_steps_that_begin_with_long_idleness_both_finish() {
    let mut cluster = cluster(1);
    for name in ["one", "other"] {
        cluster.habits.insert(name.into(), Habit::IdleUntil(5 * LIMIT));
        cluster.submit(name, 6 * LIMIT, plain(4));
    }
    cluster.pass(25 * LIMIT);
    assert!(cluster.kube.jobs.values().all(|job| job.has_ended()), "{:#?}", cluster.runs);
    assert!((1..=3).contains(&cluster.killed().len()), "{:#?}", cluster.runs);
}

#[test]
fn two_arrays_whose_indexes_begin_with_long_idleness_both_finish() {
    for (agents, large, count) in [(1, 3, 2), (2, 4, 9)] {
        let mut cluster = cluster(agents);
        for (name, gpus) in [("large", large), ("small", 1)] {
            cluster.habits.insert(name.into(), Habit::IdleUntil(5 * LIMIT));
            cluster.submit(&format!("{name}/{name}"), 6 * LIMIT, job(gpus, json!({"array": {"count": count}})));
        }
        cluster.pass(150 * LIMIT);
        let has_ended = cluster.kube.jobs.values().all(|job| job.has_ended());
        assert!(has_ended, "arrays of {count} were stopped {} times", cluster.killed().len());
    }
}

#[test]
fn a_step_remembers_its_reclaiming_until_a_success_or_an_edit() {
    for is_edited in [false, true] {
        let mut cluster = cluster(1);
        cluster.start_with(Habit::Idle, "a/idle", 3 * LIMIT, plain(4));
        cluster.submit("b/new", 10, plain(4));
        cluster.pass(RECLAIMABLE + HANDOVER + 30);
        let step = &cluster.status("idle").steps[0];
        assert!(step.attempts == 2 && step.reclaimed_after_seconds >= Some(LIMIT), "{step:?}");
        if is_edited {
            cluster.kube.change("idle", |object| {
                object.spec = Ok(serde_json::from_value(job(4, json!({"timeoutSeconds": 9000}))).unwrap());
                object.generation += 1;
            });
        }
        cluster.pass(if is_edited { 2 } else { 3 * LIMIT });
        assert_eq!(cluster.status("idle").steps[0].reclaimed_after_seconds, None);
    }
}

#[test]
fn a_step_deep_in_the_queue_gets_its_search_while_task_after_task_becomes_idle() {
    let mut cluster = cluster(15);
    for number in 0..60 {
        cluster.habits.insert(format!("idle{number}"), Habit::Idle);
        cluster.submit(&format!("a/idle{number}"), ENDLESS, plain(1));
        cluster.pass(1);
    }
    for number in 0..120 {
        cluster.submit(&format!("b/large{number}"), ENDLESS, plain(GPUS_PER_AGENT + 1));
    }
    cluster.pass(RECLAIMABLE - 60);
    cluster.submit("b/deep", ENDLESS, plain(1));
    cluster.await_start("deep", HANDOVER + 6);
}

#[test]
fn idle_tasks_that_no_step_can_use_cost_little_more_as_many_jobs_than_as_one() {
    const TASKS: u32 = 30;
    let bytes_allocated = |jobs: u32| {
        let mut cluster = cluster(TASKS as usize);
        for number in 0..jobs {
            let array = json!({"array": {"count": TASKS / jobs}});
            cluster.start_with(Habit::Idle, &format!("a/idle{number}"), ENDLESS, job(4, array));
        }
        cluster.pass(1100);
        for number in 0..10 {
            cluster.submit(&format!("b/wide{number}"), ENDLESS, job(4, json!({"nodes": TASKS + 1})));
        }
        cluster.pass(30);
        let cost = allocation_counter::measure(|| cluster.pass(120));
        assert!(cluster.killed().is_empty());
        cost.bytes_total
    };
    let (as_one, as_many) = (bytes_allocated(1), bytes_allocated(TASKS));
    assert!(as_many < as_one * 3 / 2, "{as_many} bytes against {as_one}");
}

#[test]
fn a_busy_an_idle_and_an_unmeasured_task_each_give_their_receipt() {
    let mut cluster = Cluster::new(2);
    let habits = [("busy", Habit::Busy), ("idle", Habit::Idle), ("unmeasured", Habit::Unmeasured)];
    for (name, habit) in habits {
        cluster.start_with(habit, name, 100, plain(2));
    }
    cluster.pass(120);
    let receipts = habits.map(|(name, _)| {
        cluster.audit_receipt(name, 0);
        let step = &cluster.status(name).steps[0];
        assert_eq!(step.tasks[0].gpu.as_deref(), step.gpu.as_ref().unwrap().measured.as_ref());
        step.tasks[0].gpu.as_ref().map(|used| (used.mean_utilization_percent, used.never_used, used.peak_memory_mib))
    });
    assert_eq!(receipts, [Some((BUSY_PERCENT, 0, Some(USED_MIB))), Some((0, 2, Some(0))), None]);
    assert_eq!(cluster.stored_and_true_idle_time(), (200, 200));
}

#[test]
fn idle_time_is_counted_while_a_task_runs_and_never_twice_wherever_a_restart_falls() {
    for restart_at in (1..200).step_by(13) {
        let mut cluster = Cluster::new(1);
        cluster.start_with(Habit::IdleUntil(250), "job", ENDLESS, plain(1));
        cluster.pass(restart_at);
        cluster.restart();
        cluster.pass(400 - restart_at);
        let (stored, truth) = cluster.stored_and_true_idle_time();
        // The old leader had up to a minute uncounted, and the new leader counts from its first sample.
        assert!((truth - 75..=truth).contains(&stored), "{stored} of {truth} with a restart at {restart_at}");
    }
}

fn random_habit(random: &mut Rng) -> Habit {
    let second = random.u32(1..3 * LIMIT);
    let habits = [Habit::Busy, Habit::Unmeasured, Habit::BusyUntil(second), Habit::MeasuredUntil(second)];
    if random.bool() { Habit::IdleUntil(second) } else { random.choice(habits).unwrap() }
}

#[test]
fn idle_tasks_yield_and_no_others_whatever_samples_and_leaders_are_lost() {
    run_and_count(40, |random| {
        let mut cluster = cluster(2);
        cluster.sample_loss = SampleLoss { random: random.fork(), percent: random.choice([0, 10, 40]).unwrap() };
        let mut finite = Vec::new();
        for number in 0..8 {
            let name = format!("job{number}");
            let never_ends = number < 2;
            let extra = match random.u8(..6) {
                0 => json!({"nodes": 2}),
                1 => json!({"array": {"count": 3}}),
                _ => json!({"priority": random.u8(..3)}),
            };
            let spec = job(random.choice([0, 1, 2, 4, 4]).unwrap().max(never_ends.into()), extra);
            let run_time = if never_ends { ENDLESS } else { random.u32(5..4 * LIMIT) };
            cluster.habits.insert(name.clone(), if never_ends { Habit::Idle } else { random_habit(random) });
            cluster.submit(&format!("{}/{name}", random.choice(["a", "b"]).unwrap()), run_time, spec);
            finite.extend((!never_ends).then_some(name));
            cluster.pass(random.u32(..LIMIT));
        }
        // The endless tasks are idle, so the other jobs end only if idle tasks yield.
        while !finite.iter().all(|name| cluster.kube.jobs[name.as_str()].has_ended()) {
            assert!(cluster.second < 150 * LIMIT, "the jobs do not end: {:#?}", cluster.runs);
            if random.u8(..25) == 0 {
                cluster.restart();
            }
            cluster.pass(7);
        }
        for name in &finite {
            let status = cluster.status(name);
            assert_eq!((status.phase, status.steps[0].retries_used), (Some(JobPhase::Succeeded), None));
            cluster.audit_receipt(name, 1);
        }
        let (stored, truth) = cluster.stored_and_true_idle_time();
        assert!(stored <= truth, "{stored} idle GPU seconds are counted, of {truth}");
        !cluster.killed().is_empty()
    });
}
