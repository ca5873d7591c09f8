//! Agents with a bad GPU, and steps that only say so.

use serde_json::{Value, json};

use super::backfill::expected;
use super::{Cluster, ENDLESS, job};
use gpujob_core::api::{JobPhase, Reason, StepPhase};
use gpujob_core::engine_io::MesosState;
use gpujob_core::model::gpu::GpuFault;
use gpujob_core::model::report::{Ending, Report};
use gpujob_core::model::time::seconds;

const CAUSE: &str = "the GPU at 00000000:3B:00.0 is missing";

fn blaming_the_gpu(ending: Ending) -> Report {
    let fault = GpuFault::Missing { address: "00000000:3B:00.0".into() };
    Report { bad_gpu: Some(fault), log_tail: "CUDA error".into(), ..ending.into() }
}

pub fn refusal() -> Report {
    blaming_the_gpu(Ending::NotStarted { why: CAUSE.into() })
}

/// It allows no retry and no failed index.
fn sweep(count: u32) -> Value {
    job(1, json!({"array": {"count": count}}))
}

impl Cluster {
    fn fail(&mut self, run: usize, report: Report) {
        self.runs[run].state = MesosState::Failed;
        self.runs[run].report = Some(report);
        self.end(run);
        self.run_engine();
    }

    fn runs_on(&self, agent: usize) -> usize {
        self.runs.iter().filter(|run| run.agent == agent).count()
    }
}

#[test]
fn lost_gpus_fail_no_index_of_a_sweep_and_are_tried_once() {
    for (agents, lost, quarantine) in [(2, 1, Some(seconds(3600))), (5, 4, Some(seconds(3600))), (3, 1, None)] {
        let mut cluster = Cluster::with(agents, |config| {
            config.quarantine = quarantine;
            config.infrastructure_retries = 0;
        });
        cluster.lost_gpus = (0..lost).collect();
        cluster.submit("sweep", 5, sweep(48));
        cluster.pass(20);
        cluster.restart();
        cluster.pass(120);
        assert_eq!(cluster.status("sweep").steps[0].completed_indexes.count(), 48);
        assert!((0..lost).all(|agent| cluster.runs_on(agent) == 4), "{:?}", cluster.runs);
        assert_eq!(cluster.engine.gauges().quarantined_agents, lost);
        let events: Vec<_> = cluster.notices.iter().filter(|notice| notice.reason == "AgentQuarantined").collect();
        assert!(events.len() == lost && events.iter().all(|event| event.warning && event.message.ends_with(CAUSE)));
    }
}

#[test]
fn a_step_outwaits_the_only_agents_bad_gpu_and_a_cordon_ends_the_wait() {
    let mut cluster = Cluster::with(1, |config| {
        config.quarantine = Some(seconds(50));
        config.infrastructure_retries = 1;
    });
    cluster.lost_gpus = vec![0];
    cluster.start("train", 5, job(4, json!({})));
    cluster.await_message("train", &format!("quarantined until 2027-01-15T08:00:52Z ({CAUSE})"), 10);
    cluster.start("cpu", 5, job(0, json!({"resources": {"cpu": 16}})));
    cluster.pass(10);
    assert_eq!(expected(&cluster), [("train".into(), Ok(52))]);
    for _ in 0..4 {
        cluster.pass(200);
        cluster.restart();
    }
    let starts: Vec<u32> = cluster.runs.iter().filter(|run| run.job == "train").map(|run| run.started).collect();
    let pauses: Vec<u32> = starts.windows(2).map(|pair| (pair[1] - pair[0]) / 10 * 10).collect();
    assert_eq!(pauses, [50, 100, 200, 400]);

    cluster.cordoned = vec![0];
    cluster.lost_gpus.clear();
    cluster.pass(6);
    cluster.cordoned.clear();
    cluster.pass(20);
    assert_eq!(cluster.status("train").phase, Some(JobPhase::Succeeded));
    assert!(cluster.stored.history.gpu_quarantines.is_empty());
}

#[test]
fn another_namespace_waits_for_a_busy_agent_rather_than_try_the_bad_one() {
    let mut cluster = Cluster::new(3);
    cluster.lost_gpus = vec![0];
    cluster.submit("one/sweep", 30, sweep(12));
    cluster.pass(5);
    cluster.submit("two/train", 5, job(1, json!({})));
    cluster.await_message("train", &format!("({CAUSE}), and the other agents are busy"), 10);
    cluster.await_start("train", 40);
    assert_eq!(cluster.runs_on(0), 4);
}

#[test]
fn a_forger_shuts_only_itself_out_and_its_reruns_are_counted() {
    for (agents, left_to_others) in [(1, 1), (2, 2), (4, 3)] {
        let mut cluster = Cluster::with(agents, |config| config.infrastructure_retries = agents as u32 - 1);
        cluster.submit("rogue/forger", ENDLESS, job(1, json!({})));
        for run in 0..agents {
            cluster.pass(10);
            cluster.fail(run, refusal());
        }
        let step = &cluster.status("forger").steps[0];
        assert_eq!((step.phase, &step.reason), (StepPhase::Failed, &Some(Reason::BadGpu)));
        assert_eq!(cluster.engine.gauges().quarantined_agents, agents);

        cluster.start("team/all", 5, job(4, json!({"nodes": agents})));
        cluster.pass(10);
        cluster.submit("team/sweep", ENDLESS, sweep(16));
        cluster.pass(10);
        assert_eq!(cluster.status("sweep").gpus, 4 * left_to_others);
    }
}

#[test]
fn a_gpu_that_fails_under_a_program_costs_no_retry_and_leaves_the_programs_last_words() {
    let mut cluster = Cluster::with(2, |config| config.log_tail = true);
    cluster.start("train", 20, job(1, json!({})));
    cluster.fail(0, blaming_the_gpu(Ending::Exited { code: 3 }));
    let step = &cluster.status("train").steps[0];
    assert!(step.message.as_ref().unwrap().contains(&format!("failed with exit code 3, and {CAUSE}")), "{step:?}");
    assert_eq!((step.exit_code, step.log_tail.as_deref()), (Some(3), Some("CUDA error")));
    cluster.pass(30);
    assert_eq!(cluster.status("train").phase, Some(JobPhase::Succeeded));
    assert_ne!(cluster.runs[0].agent, cluster.runs[1].agent);
}

/// Rank 0 has crashed, the other two are being stopped, and the leader has changed.
fn gang_after_a_crash(retries: u32) -> Cluster {
    let mut cluster = Cluster::new(5);
    let mut spec = job(1, json!({"nodes": 3, "retries": {"limit": retries, "backoffSeconds": 1000}}));
    let steps = spec["steps"].as_array_mut().unwrap();
    steps.push(json!({"name": "next", "command": ["true"]}));
    steps.push(json!({"name": "alert", "command": ["true"], "when": "Failed"}));
    cluster.start("gang", 10, spec);
    cluster.fail(0, Ending::Exited { code: 1 }.into());
    cluster.restart();
    cluster
}

fn phases(cluster: &Cluster) -> Vec<StepPhase> {
    cluster.status("gang").steps.iter().map(|step| step.phase).collect()
}

#[test]
fn a_ranks_bad_gpu_costs_no_retry_even_if_a_peers_crash_is_heard_first() {
    for retries in [0, 1] {
        let mut cluster = gang_after_a_crash(retries);
        for run in [1, 2] {
            cluster.fail(run, blaming_the_gpu(Ending::Signalled { signal: 6 }));
        }
        cluster.pass(50);
        assert_eq!(phases(&cluster), [StepPhase::Succeeded, StepPhase::Succeeded, StepPhase::Skipped]);
        let step = &cluster.status("gang").steps[0];
        assert_eq!((step.attempts, step.retries_used.unwrap_or(0), step.infrastructure_failures), (2, 0, Some(1)));
        assert_eq!(cluster.engine.gauges().quarantined_agents, 2);
    }
}

#[test]
fn a_crash_stands_if_no_rank_finds_a_bad_gpu() {
    let mut cluster = gang_after_a_crash(0);
    cluster.pass(50);
    assert_eq!(phases(&cluster), [StepPhase::Failed, StepPhase::Skipped, StepPhase::Succeeded]);
}
