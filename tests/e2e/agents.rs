//! Agents that are cut off, rebooted, drained or gone.

use serde_json::Value;

use crate::harness::*;

/// A paused agent is unreachable after about six seconds.
const QUICK_PINGS: [(&str, &str); 2] = [("MESOS_AGENT_PING_TIMEOUT", "2secs"), ("MESOS_MAX_AGENT_PING_TIMEOUTS", "3")];

fn runs_on(bed: &Testbed, job: &str) -> (usize, Value) {
    let task = bed.shows(job, "Running")["tasks"][0].clone();
    (
        bed.agents.iter().position(|agent| task["agentAddress"] == agent.address()).unwrap(),
        json!({"value": task["agentId"]}),
    )
}

#[test]
fn an_unreachable_step_waits_by_default_and_is_relaunched_only_when_asked() {
    let mut bed = Testbed::start_in(Workdir::default(), &QUICK_PINGS, &[CPU_AGENT]);
    let _controller = bed.controller(&["--unreachable-grace-seconds=2"]);
    for (name, policy) in [("patient", "Wait"), ("nudged", "Wait"), ("hasty", "Relaunch")] {
        bed.submit(name, &format!("steps: [{{name: a, script: 'MARK; HOLD', retries: {{onUnreachable: {policy}}}}}]"));
        bed.shows(name, "Running");
    }
    bed.add_agent(CPU_AGENT);
    bed.agents[0].daemon.pause();
    assert_says(&bed.shows("nudged", "Unreachable")["message"], &["may still be running", "spec.retryId"]);
    bed.patch("nudged", json!({"retryId": "now"}));
    bed.await_marks("hasty", 2);
    bed.await_marks("nudged", 2);
    assert_eq!(bed.status("patient")["steps"][0]["reason"], "Unreachable");

    bed.agents[0].daemon.resume();
    bed.shows("patient", "Running");
    until("the two old copies to be killed", || {
        bed.master.completed_tasks().iter().filter(|task| task["state"] == "TASK_KILLED").count() == 2
    });
    for (name, attempts) in [("patient", 1), ("nudged", 2), ("hasty", 2)] {
        bed.release(name);
        let step = bed.ends(name, "Succeeded")["steps"][0].clone();
        assert_eq!((bed.marks(name).len(), &step["retriesUsed"]), (attempts, &json!(null)), "{name}");
    }
    assert_nothing_left(&bed.master);
}

#[test]
fn an_agent_that_returns_within_the_grace_period_keeps_its_attempt() {
    let mut bed = Testbed::start_in(Workdir::default(), &QUICK_PINGS, &[CPU_AGENT, CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit("job", "steps: [{name: a, script: 'MARK; HOLD', retries: {onUnreachable: Relaunch}}]");
    let (agent, _) = runs_on(&bed, "job");
    bed.agents[agent].daemon.pause();
    assert_says(&bed.shows("job", "Unreachable")["message"], &["starts again after 300s"]);
    bed.release("job");
    bed.agents[agent].daemon.resume();
    bed.ends("job", "Succeeded");
    assert_eq!(bed.marks("job"), ["a:1"]);
}

#[test]
fn drains_and_reboots_spend_a_budget_of_their_own() {
    let mut bed = Testbed::start(&[CPU_AGENT; 3]);
    let _controller = bed.controller(&["--infrastructure-retries=2"]);
    bed.submit("job", "steps: [{name: a, script: 'MARK; HOLD'}]");
    let (_, id) = runs_on(&bed, "job");
    bed.await_marks("job", 1);
    bed.master.call(&json!({"type": "DRAIN_AGENT", "drain_agent": {"agent_id": id}}));
    bed.await_marks("job", 2);
    let (rebooted, _) = runs_on(&bed, "job");
    bed.agents[rebooted].power_off();
    bed.agents[rebooted].daemon.start();
    bed.await_marks("job", 3);
    let (_, id) = runs_on(&bed, "job");
    bed.master.call(&json!({"type": "MARK_AGENT_GONE", "mark_agent_gone": {"agent_id": id}}));

    let status = bed.ends("job", "Failed");
    let reasons: Value = status["pastAttempts"].as_array().unwrap().iter().map(|task| task["reason"].clone()).collect();
    assert_eq!(reasons, json!(["AgentDrained", "ExecutorLost", "AgentLost"]));
    assert_says(&status["message"], &["3 attempts were lost", "--infrastructure-retries"]);
    assert_eq!(status["steps"][0]["retriesUsed"], json!(null));
}

#[test]
fn a_workspace_is_waited_for_until_mesos_says_its_agent_is_gone() {
    let mut bed = Testbed::start(&[CPU_AGENT, CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit("job", "workspace: {size: 10Mi}, steps: [{name: a, script: HOLD}, {name: b, script: MARK}, {name: c, script: MARK, when: Always}]");
    let (agent, id) = runs_on(&bed, "job");
    bed.patch("job", json!({"suspend": true}));
    bed.await_status("job", |status| status["phase"] == "Suspended");
    bed.agents[agent].power_off();
    bed.master.await_agents(1);
    bed.patch("job", json!({"suspend": false}));
    bed.shows("job", "WorkspaceUnavailable");
    bed.master.call(&json!({"type": "MARK_AGENT_GONE", "mark_agent_gone": {"agent_id": id}}));
    assert_eq!(
        column(&bed.ends("job", "Failed"), "reason"),
        json!(["WorkspaceLost", "ConditionNotMet", "ConditionNotMet"])
    );

    bed.release("job");
    bed.patch("job", json!({"runId": "afresh"}));
    bed.ends("job", "Succeeded");
}
