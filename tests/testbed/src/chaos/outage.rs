//! Keeps an agent down until the master has marked it unreachable, while steps finish on that agent.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::ledger::{Ledger, Run};
use super::{Cluster, manifest};
use crate::{eventually, within};

/// The master marks an agent unreachable after 75 to 90 s, and Mesos's own executor drops a result after 60 s.
const OUTAGE: Duration = Duration::from_secs(120);
/// Each outage brings this many jobs of its own.
pub const JOBS: usize = 4;

/// Returns how many steps finished on the absent agent. Fails if none did, or if one of them runs again.
///
/// No other fault is dealt meanwhile. A new master would wait ten minutes for the agent, and a power cut just after the
/// agent's return could rightly lose a result.
pub fn suffer(cluster: &mut Cluster, number: usize, ledger: &Ledger, random: &mut fastrand::Rng) -> usize {
    let gate = cluster.dir.path.join(format!("outage-{number}"));
    let waiting = format!("until test -e {}; do sleep 0.2; done", gate.display());
    let names = Vec::from_iter((0..JOBS).map(|index| format!("outage-{number}-{index}")));
    let jobs = names.iter().enumerate().map(|(index, name)| manifest(name, index, &waiting, ledger, random));
    cluster.submit(&Vec::from_iter(jobs));
    let started = eventually("the outage's steps to start", || {
        cluster.restart_the_dead();
        let mut started = ledger.starts();
        started.retain(|run| names.contains(&run.job));
        if started.len() >= JOBS { Ok(started) } else { Err(started.len()) }
    });
    let sandbox = &started[random.usize(..started.len())].sandbox;
    let victim = cluster.agents.iter().position(|agent| sandbox.starts_with(&agent.folder)).unwrap();

    cluster.absent_agent = Some(victim);
    cluster.agents[victim].daemon.kill();
    let killed_at = Instant::now();
    let earlier_ends = ledger.ends().len();
    fs::write(gate, "").unwrap();
    eventually("the master to mark the agent's tasks unreachable", || {
        let leader = cluster.leading_master();
        let states = Vec::from_iter(cluster.masters[leader].tasks().into_iter().map(|task| task["state"].clone()));
        if states.iter().any(|state| state == "TASK_UNREACHABLE") { Ok(()) } else { Err(states) }
    });
    sleep(OUTAGE.saturating_sub(killed_at.elapsed()));
    let mut finished = ledger.ends().split_off(earlier_ends);
    finished.retain(|run| run.sandbox.starts_with(&cluster.agents[victim].folder));
    assert!(!finished.is_empty(), "no step finished while its agent was down, so the outage has tested nothing");

    cluster.absent_agent = None;
    for run in &finished {
        assert_result_counts(cluster, run);
    }
    finished.len()
}

fn assert_result_counts(cluster: &mut Cluster, run: &Run) {
    let (step, job) = within(Duration::from_secs(300), "the result of a step that finished in an outage", || {
        cluster.restart_the_dead();
        let job = cluster.kube.job(&run.job)?;
        let mut steps = job["status"]["steps"].as_array().into_iter().flatten();
        let step = steps.find(|step| step["name"] == run.step).cloned().unwrap_or_default();
        if step["phase"] == "Succeeded" { Ok((step, job)) } else { Err(job["status"].to_string()) }
    });
    assert_eq!(step["attempts"], run.attempt, "{} finished while its agent was down, and ran again: {job:#}", run.step);
}
