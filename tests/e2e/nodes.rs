//! Steps that run on several agents at once.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::harness::*;

#[test]
fn ranks_start_together_know_each_other_and_do_not_deadlock_with_a_rival() {
    let bed = Testbed::start(&[GPU_AGENT; 3]);
    let _controller = bed.controller(&[]);
    bed.submit("blocker", "steps: [{name: a, nodes: 2, script: HOLD, resources: {gpu: 1}}]");
    bed.shows("blocker", "Running");
    let script = "echo $NODE_RANK $NNODES $MASTER_ADDR $GPUJOB_HOSTS $MASTER_PORT >>@DIR/$GPUJOB_NAME; until test $(wc -l <@DIR/$GPUJOB_NAME) = 2; do sleep 0.1; done";
    for name in ["first", "second"] {
        bed.submit(name, &format!("steps: [{{name: a, nodes: 2, resources: {{gpu: 4}}, script: '{script}'}}]"));
    }
    bed.submit("wide", "steps: [{name: a, nodes: 4, script: 'true'}]");
    assert_says(&bed.shows("first", "ClusterBusy")["message"], &["2 agents at once", "with room was 1"]);
    assert_eq!(bed.shows("wide", "NoAgentFits")["message"], "a needs 4 agents; the number that fit it is 3");
    assert_eq!(bed.master.gpus_held(), 2.0);

    bed.release("blocker");
    for name in ["first", "second"] {
        assert_eq!(bed.ends(name, "Succeeded")["steps"][0]["attempts"], 1);
        let told = bed.file(name);
        let port = told.split_whitespace().last().unwrap();
        assert!((31_000..=32_000).contains(&port.parse().unwrap()));
        let expected = [0, 1].map(|rank| format!("{rank} 2 127.0.0.1 127.0.0.1,127.0.0.1 {port}"));
        assert_eq!(told.lines().map(String::from).collect::<BTreeSet<_>>(), expected.into());
    }
}

#[test]
fn one_rank_failing_stops_the_rest_and_the_retry_runs_them_all() {
    let bed = Testbed::start(&[CPU_AGENT; 3]);
    let _controller = bed.controller(&[]);
    let script = "MARK; test $NODE_RANK = 1 || sleep 999; until test $(grep -c :$GPUJOB_ATTEMPT @DIR/job.marks) = 3; do sleep 0.1; done; echo oops >&2; exit 5";
    bed.submit(
        "job",
        &format!("steps: [{{name: a, nodes: 3, retries: {{limit: 1, backoffSeconds: 0}}, script: '{script}'}}]"),
    );
    let status = bed.ends("job", "Failed");
    assert_eq!(
        (&status["message"], &status["steps"][0]["logTail"]),
        (&json!("a/1 on 127.0.0.1 exited with code 5"), &json!("oops"))
    );
    assert_eq!(bed.marks("job"), ["a:1", "a:1", "a:1", "a:2", "a:2", "a:2"]);
    assert!(status["pastAttempts"].as_array().unwrap().iter().all(|task| task["index"] == 1));
    assert_nothing_left(&bed.master);
}

#[test]
fn a_step_that_can_never_start_drains_nothing_and_says_why() {
    let bed = Testbed::start(&["cpus:4;mem:4096;ports(other):[31000-31010]"; 2]);
    let _controller = bed.controller(&["--drain-after-seconds=0", "--mesos-role=gpujob,second"]);
    bed.submit("portless", "steps: [{name: a, nodes: 2, script: 'true'}]");
    assert_says(&bed.shows("portless", "NoAgentFits")["message"], &["1 ports"]);
    run_another_job(&bed, "other");
}

#[test]
#[ignore = "needs GPUJOB_TEST_PYTHON: a folder with bin/torchrun, bin/spark-submit and java"]
fn the_distributed_examples_run_with_real_pytorch_and_spark() {
    let prefix = std::env::var("GPUJOB_TEST_PYTHON").unwrap();
    let environment = json!({"PATH": format!("{prefix}/bin:/usr/bin:/bin"), "GLOO_SOCKET_IFNAME": "lo"}).to_string();
    let mut bed = Testbed::start(&[]);
    (0..3).for_each(|_| bed.add_agent_with(CPU_AGENT, &[("MESOS_EXECUTOR_ENVIRONMENT_VARIABLES", &environment)]));
    let _controller = bed.controller(&["--lease-duration-seconds=60"]);
    for (name, expected) in [("torchrun", "rank 1 of 2 learned 3.000"), ("spark", "the sum is 499500, from 2 workers")]
    {
        let manifest = format!("{}/examples/distributed/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
        bed.kube.try_kubectl(&["apply", "-f", &manifest], "").unwrap();
        testbed::within(Duration::from_secs(600), name, || {
            bed.status(name)["completionTime"].is_string().then_some(()).ok_or("")
        });
        bed.ends(name, "Succeeded");
        assert_says(command(&bed, &format!("logs {name} --all")).exits(0).text(), &[expected]);
    }
}
