//! Bad agents, and work that only looks as if it had met one.

use serde_json::{Value, json};

use super::{Cluster, job};
use gpujob_core::api::JobPhase;
use gpujob_core::model::time::seconds;

fn sweep(count: u32) -> Value {
    job(1, json!({"array": {"count": count, "maxFailed": count}, "retries": {"limit": 2}}))
}

fn quarantined(cluster: &mut Cluster) -> usize {
    cluster.engine.gauges().quarantined_agents
}

#[test]
fn a_broken_agent_costs_a_sweep_no_index_however_long_the_proof_takes() {
    for run_time in [5, 300] {
        let mut cluster = Cluster::new(3);
        cluster.broken_agents = vec![1];
        cluster.submit("sweep", run_time, sweep(24));
        cluster.pass(4 * run_time + 60);
        assert_eq!(cluster.status("sweep").steps[0].completed_indexes.count(), 24);
        assert_eq!(cluster.runs.iter().filter(|run| run.agent == 1).count(), 4);
        assert_eq!(quarantined(&mut cluster), 1);
    }
}

#[test]
fn attempts_that_a_quarantined_agent_cost_are_given_back() {
    let mut cluster = Cluster::new(2);
    cluster.broken_agents = vec![0];
    cluster.start("slow", 1000, job(1, json!({"retries": {"limit": 1, "backoffSeconds": 100}})));
    cluster.submit("sweep", 5, sweep(3));
    cluster.pass(8);
    assert_eq!(cluster.status("slow").steps[0].retries_used, Some(1));
    cluster.pass(30);
    assert_eq!(cluster.status("slow").steps[0].retries_used, Some(0));
    assert_eq!(cluster.notices.iter().filter(|notice| notice.reason == "AgentQuarantined").count(), 1);
}

#[test]
fn a_quarantine_outlasts_a_restart_and_then_ends() {
    let mut cluster = Cluster::with(2, |config| config.quarantine = Some(seconds(100)));
    cluster.broken_agents = vec![0];
    cluster.submit("sweep", 5, sweep(4));
    cluster.pass(40);
    cluster.restart();
    cluster.broken_agents.clear();
    cluster.start("first", 1000, job(4, json!({})));
    cluster.submit("second", 1000, job(4, json!({})));
    cluster.pass(20);
    assert!(cluster.status("second").message.as_ref().unwrap().contains("quarantined"));
    cluster.await_start("second", 70);
}

#[test]
fn only_a_tenth_of_the_agents_are_quarantined_but_always_one() {
    for (agents, limit) in [(6, 1), (20, 2)] {
        let mut cluster = Cluster::new(agents);
        cluster.broken_agents = vec![0, 1, 2];
        let mut spec = sweep(12);
        spec["steps"][0]["retries"] = json!({"limit": 30, "backoffSeconds": 0});
        cluster.submit("sweep", 5, spec);
        cluster.pass(200);
        assert_eq!(cluster.status("sweep").steps[0].completed_indexes.count(), 12);
        assert_eq!(quarantined(&mut cluster), limit, "{agents} agents");
    }
}

#[test]
fn work_that_fails_everywhere_quarantines_nobody_and_still_ends() {
    for agents in [1, 3] {
        let mut cluster = Cluster::new(agents);
        cluster.broken_agents = (0..agents).collect();
        cluster.submit("sweep", 5, sweep(24));
        cluster.pass(200);
        assert_eq!(cluster.status("sweep").phase, Some(JobPhase::Succeeded));
        assert_eq!((cluster.runs.len(), quarantined(&mut cluster)), (72, 0));
    }
}
