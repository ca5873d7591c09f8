//! Quarantines, and taking an agent out of service by hand.

use crate::harness::*;

#[test]
fn an_agent_that_fails_what_succeeds_elsewhere_is_quarantined_but_work_that_fails_everywhere_blames_nobody() {
    let mut bed = Testbed::start(&[GPU_AGENT; 2]);
    bed.add_agent_with(
        GPU_AGENT,
        &[("MESOS_EXECUTOR_ENVIRONMENT_VARIABLES", r#"{"PATH": "/usr/bin:/bin", "BROKEN": "1"}"#)],
    );
    let mut controller = bed.controller(&[]);
    let sweep = |count: u32, script: &str| {
        let array = format!("array: {{count: {count}, maxFailed: {count}}}, retries: {{limit: 2, backoffSeconds: 1}}");
        format!("steps: [{{name: a, {array}, resources: {{gpu: 1}}, script: '{script}'}}]")
    };
    bed.submit("buggy", &sweep(12, "exit 1"));
    assert_eq!(bed.ends("buggy", "Succeeded")["steps"][0]["attempts"], 36);
    assert!(!controller.daemon.log().contains("quarantined"));

    bed.submit("sweep", &sweep(24, r#"test -z "$BROKEN"; sleep 2"#));
    assert_eq!(bed.ends("sweep", "Succeeded")["steps"][0]["completedIndexes"], "0-23");
    until("the Event", || bed.kube.kubectl("get events").contains("AgentQuarantined"));
    let quarantined = || {
        let capacity = command(&bed, "capacity -o json").exits(0).json();
        let agents = capacity["agents"].as_array().unwrap().iter();
        agents
            .filter(|agent| agent["quarantinedUntil"].is_string())
            .map(|agent| agent["address"].clone())
            .collect::<Vec<_>>()
    };
    until("the quarantine to be stored", || quarantined() == [json!(bed.agents[2].address())]);
    assert_says(command(&bed, "capacity").exits(0).text(), &["quarantined until"]);

    restart(&mut controller);
    until("the metric", || controller.get("/metrics").contains("gpujob_quarantined_agents 1"));
    bed.submit("later", &sweep(12, r#"test -z "$BROKEN""#));
    assert_eq!(bed.ends("later", "Succeeded")["steps"][0]["attempts"], 12);
}

#[test]
fn cordon_and_drain_name_the_workspaces_that_they_strand() {
    let bed = Testbed::start(&[CPU_AGENT; 2]);
    let _controller = bed.controller(&[]);
    bed.submit("job", "workspace: {size: 10Mi}, steps: [{name: a, script: 'MARK; HOLD'}]");
    let address = bed.shows("job", "Running")["tasks"][0]["agentAddress"].as_str().unwrap().to_owned();
    bed.await_marks("job", 1);
    let run = |line: &str| command(&bed, &line.replace("AGENT", &address));
    let deactivated = || bed.master.agents().iter().filter(|agent| agent["deactivated"] == true).count();
    assert_says(run("cordon 127.0.0.1").exits(3).stderr, &["has several agents", &address]);
    assert_says(run("cordon 127.0.0.2").exits(3).stderr, &["did you mean 127.0.0.1?"]);
    assert_says(run("uncordon AGENT").exits(0).text(), &["was not cordoned"]);
    assert_says(run("drain AGENT --dry-run").exits(0).text(), &["(dry run)", "the workspace of default/job"]);
    assert_eq!(deactivated(), 0);

    assert_says(run("cordon AGENT").exits(0).text(), &["the workspace of default/job", "still running: default/job"]);
    assert_eq!(deactivated(), 1);
    assert_says(run("drain AGENT").exits(0).text(), &["stopped, to run again at no cost to its retries: default/job"]);
    assert_says(&bed.shows("job", "WorkspaceUnavailable")["message"], &["gpujob uncordon"]);
    bed.release("job");
    // Mesos refuses for as long as it has not finished draining.
    until("the agent to be back", || run("uncordon AGENT").code == Some(0));
    bed.ends("job", "Succeeded");
    assert_eq!(bed.marks("job"), ["a:1", "a:2"]);
}

#[test]
fn a_job_says_that_the_agent_which_fits_it_is_cordoned() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    until("the agent to be cordoned", || command(&bed, "cordon 127.0.0.1").code == Some(0));
    bed.submit("job", "steps: [{name: a, script: 'true', resources: {gpu: 1}}]");
    assert_says(&bed.shows("job", "NoOffers")["message"], &["an agent that fits it was cordoned or drained"]);
    command(&bed, "uncordon 127.0.0.1").exits(0);
    bed.ends("job", "Succeeded");
}
