//! Groups, named ports, and the checks on them.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;
use testbed::isolation::with_own_network;

use crate::harness::*;
use crate::services::testbed_with_own_address;

#[test]
fn groups_share_agents_find_each_other_and_outlast_their_helper() {
    let mut bed = Testbed::start(&[]);
    bed.add_agent_with(
        "cpus:8;mem:8192;gpus:4;ports:[31000-31099]",
        &[("MESOS_ATTRIBUTES", "rack:r1;gpu_isolation:none")],
    );
    bed.add_agent_with("cpus:8;mem:8192;gpus:2;ports:[32000-32099]", &[("MESOS_ATTRIBUTES", "rack:r2")]);
    let _controller = bed.controller(&[]);
    bed.kube.apply("{apiVersion: v1, kind: Secret, metadata: {name: key}, stringData: {key: only-for-ps}}");
    let tell = "echo $GPUJOB_GROUP $GPUJOB_GROUP_RANK $GPUJOB_GPUS:$CUDA_VISIBLE_DEVICES $GPUJOB_PORT $GPUJOB_GROUP_PS \
                $GPUJOB_GROUP_BIG_WORKER $KEY$SIZE >>@DIR/told";
    bed.submit(
        "job",
        &format!(
            "parameters: {{size: large}}, steps: [
              {{name: a, sameAttribute: rack, outputs: [by], inputs: {{SIZE: parameters.size}},
                script: '{tell}; echo $GPUJOB_GROUP $GPUJOB_GROUP_RANK >$GPUJOB_OUTPUTS/by; HOLD',
                groups: [
                  {{name: ps, helper: true, script: 'trap \"MARK; exit 7\" TERM; {tell}; sleep 999 & wait',
                    env: [{{name: KEY, valueFrom: {{secretKeyRef: {{name: key, key: key}}}}}}]}},
                  {{name: big-worker, count: 2, resources: {{gpu: 2}}}}]}},
              {{name: b, script: MARK}}]"
        ),
    );
    let running = bed.await_status("job", |status| status["message"] == "a is running, with 1 in ps, 2 in big-worker");
    assert_eq!(running["gpus"], 4);
    assert_eq!(running["steps"][0]["tasks"][2]["member"], json!({"group": "big-worker", "rank": 1}));
    until("every member to have spoken", || bed.file("told").lines().count() == 3);
    let mut told: Vec<String> = bed.file("told").lines().map(Into::into).collect();
    told.sort();
    let lists = "127.0.0.1:31000 127.0.0.1:31001,127.0.0.1:31002";
    assert_eq!(
        told,
        [
            format!("big-worker 0 2:0,1 31001 {lists} large"),
            format!("big-worker 1 2:2,3 31002 {lists} large"),
            format!("ps 0 0: 31000 {lists} only-for-pslarge"),
        ]
    );

    let workers = |count: u32, gpus: u32, more: &str| {
        format!(
            "steps: [{{name: a, script: 'true', {more} groups: [{{name: ps}}, {{name: w, count: {count}, resources: {{gpu: {gpus}}}}}]}}]"
        )
    };
    bed.submit("busy", &workers(3, 1, ""));
    bed.submit("many", &workers(4, 2, ""));
    bed.submit("large", &workers(1, 5, ""));
    bed.submit("apart", &workers(3, 2, "sameAttribute: rack,"));
    bed.submit("rows", &workers(1, 1, "sameAttribute: row,"));
    for (name, reason, message) in [
        ("busy", "ClusterBusy", "the cluster is busy; agents had room for 2 of the 3 in w"),
        ("many", "NoAgentFits", "idle agents would have room for 3 of the 4 in w, beside the other groups"),
        ("large", "NoAgentFits", "a cannot start: each member of w needs 5 gpu; the most on any agent is 4"),
        ("apart", "NoAgentFits", "idle agents with the same rack would have room for 2 of the 3 in w"),
        ("rows", "NoAgentMatches", "no agent has that attribute"),
    ] {
        assert_says(&bed.shows(name, reason)["message"], &[message]);
    }

    bed.release("job");
    let status = bed.ends("job", "Succeeded");
    assert_eq!(status["steps"][0]["outputs"]["by"], "big-worker 0");
    assert!(status["pastAttempts"].is_null(), "{status:#}");
    // The next step has waited for the helper to end.
    assert_eq!(bed.marks("job"), ["a:1", "b:1"]);
    bed.ends("busy", "Succeeded");

    let groups = "[{name: ps, helper: true, script: 'echo no table >&2; exit 3'}, {name: w, script: 'sleep 999'}]";
    bed.submit("broken", &format!("steps: [{{name: a, groups: {groups}}}]"));
    let status = bed.ends("broken", "Failed");
    assert_eq!(status["message"], "a/0 (ps 0) on 127.0.0.1 exited with code 3");
    assert_eq!(status["steps"][0]["logTail"], "no table");
}

#[test]
fn tasks_answer_on_their_ports_and_ill_health_spends_a_retry() {
    let bed = Testbed::start(&[&with_free_ports(CPU_AGENT, 8)]);
    let shared = bed.dir.open_folder("shared");
    let mut controller = bed.controller(&["--allow-host-path", &shared]);
    let serve = "exec busybox httpd -f -p 127.0.0.1:$GPUJOB_PORT_WEB_UI";
    bed.submit(
        "array",
        &format!(
            "workspace: {{size: 10Mi}}, steps: [{{name: a, array: {{count: 2}}, ports: [spare, web-ui],
              script: 'mkdir $GPUJOB_INDEX; cd $GPUJOB_INDEX; echo $GPUJOB_INDEX >index.html; {serve}',
              readiness: {{tcp: {{port: web-ui}}, periodSeconds: 1}}}}]"
        ),
    );
    let is_ready = |status: &Value, task: usize| status["steps"][0]["tasks"][task]["readiness"]["ready"] == true;
    let status = bed.await_status("array", |status| is_ready(status, 0) && is_ready(status, 1));
    for task in status["steps"][0]["tasks"].as_array().unwrap() {
        assert_eq!(
            http_get(task["addresses"]["web-ui"].as_str().unwrap(), "/").unwrap().trim(),
            task["index"].to_string()
        );
        assert_says(command(&bed, "status array").text(), &[task["addresses"]["spare"].as_str().unwrap()]);
    }

    bed.submit(
        "web",
        &format!(
            "workspace: {{sharedPath: {shared}}}, steps: [{{name: a, ports: [web-ui], env: [{{name: SIGN, value: 'a b'}}],
              script: 'MARK; touch \"$SIGN\"; {serve}', retries: {{limit: 1, backoffSeconds: 0}},
              readiness: {{http: {{port: web-ui, path: /ready}}, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 1}},
              liveness: {{command: [sh, -c, 'test -e \"$SIGN\" && touch checked'], periodSeconds: 1, timeoutSeconds: 20,
                failureThreshold: 2}}}}]"
        ),
    );
    let unready = "a on 127.0.0.1 is running, and is not ready: its readiness check gets HTTP 404";
    let status = bed.await_status("web", |status| status["message"] == unready);
    let folder = PathBuf::from(status["workspace"]["path"].as_str().unwrap());
    // A change that comes while no controller runs is not lost.
    controller.daemon.kill();
    fs::write(folder.join("ready"), "").unwrap();
    controller.daemon.start();
    let status = bed.await_status("web", |status| is_ready(status, 0));
    let address = status["steps"][0]["tasks"][0]["addresses"]["web-ui"].as_str().unwrap();
    assert_eq!(status["message"], format!("a on 127.0.0.1 is running; web-ui is at {address}"));
    for attempt in 1..=2 {
        bed.await_marks("web", attempt);
        // Until a check has passed, its failures do not count.
        fs::remove_file(folder.join("checked")).ok();
        until("the check to pass", || folder.join("checked").exists());
        fs::remove_file(folder.join("a b")).unwrap();
    }
    let step = &bed.ends("web", "Failed")["steps"][0];
    assert_eq!((&step["reason"], &step["attempts"], &step["retriesUsed"]), (&json!("Unhealthy"), &json!(2), &json!(1)));
}

/// Runs one of `examples/distributed` on one agent with four GPUs, and returns what its members printed.
fn run_example(name: &str) -> String {
    let prefix = std::env::var("GPUJOB_TEST_PYTHON").unwrap();
    let mut output = String::new();
    with_own_network(|| {
        let bed = testbed_with_own_address(&json!({"PATH": format!("{prefix}/bin:/usr/bin:/bin")}));
        let _controller = bed.controller(&["--lease-duration-seconds=60"]);
        let manifest = format!("{}/examples/distributed/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
        bed.kube.try_kubectl(&["apply", "-f", &manifest], "").unwrap();
        bed.await_status(name, |status| status["steps"][0]["phase"] == "Running");
        assert_eq!(bed.master.gpus_held(), 2.0);
        testbed::within(Duration::from_secs(600), name, || {
            bed.status(name)["completionTime"].is_string().then_some(()).ok_or("")
        });
        bed.ends(name, "Succeeded");
        output = command(&bed, &format!("logs {name} --index 0")).exits(0).text();
        assert_nothing_left(&bed.master);
    });
    output
}

#[test]
#[ignore = "needs a JDK, and GPUJOB_TEST_PYTHON: a folder whose bin/python3 has apache-flink"]
fn the_flink_example_gives_each_task_manager_its_gpu() {
    let output = run_example("flink");
    assert_says(&output, &["TaskManager 0 with GPU 0 mapped 500", "TaskManager 1 with GPU 1 mapped 500"]);
}

#[test]
#[ignore = "needs GPUJOB_TEST_PYTHON: a folder whose bin/python3 has tensorflow"]
fn the_tensorflow_example_ends_though_its_parameter_server_never_does() {
    assert_says(run_example("tensorflow"), &["2 workers learned 3.000, kept on /job:ps"]);
}

#[test]
#[ignore = "needs GPUJOB_TEST_PYTHON: a folder with bin/ray"]
fn the_ray_example_runs_actors_on_its_workers() {
    assert_says(run_example("ray"), &["the sum is 499500, from 2 workers with 2 GPUs"]);
}
