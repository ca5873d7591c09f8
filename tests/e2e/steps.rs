//! Steps run in order, with what they asked for, and status tells of it.

use crate::harness::*;

#[test]
fn steps_run_in_order_and_hold_gpus_only_while_they_need_them() {
    let bed = Testbed::start(&[CPU_AGENT, GPU_AGENT]);
    let _controller = bed.controller(&[]);
    let gate = |step| format!("MARK; until test -e @DIR/{step}.released; do sleep 0.1; done; MARK");
    let (a, b, c) = (gate("a"), gate("b"), gate("c"));
    bed.submit("job", &format!("steps: [{{name: a, script: '{a}'}}, {{name: b, script: '{b}', resources: {{gpu: 2}}}}, {{name: c, script: '{c}'}}]"));
    for (index, (step, gpus)) in [("a", 0), ("b", 2), ("c", 0)].into_iter().enumerate() {
        let status = bed.await_status("job", |status| status["steps"][index]["phase"] == "Running");
        assert_eq!((bed.master.gpus_held(), &status["gpus"]), (f64::from(gpus), &json!(gpus)), "during {step}");
        // The step before is listed until its result has been acknowledged.
        let running = bed.master.tasks().into_iter().filter(|task| task["state"] == "TASK_RUNNING");
        assert_eq!(running.map(|task| task["name"].clone()).collect::<Vec<_>>(), [format!("default/job/{step}")]);
        let table = bed.kube.kubectl("get gj job -o wide");
        assert_says(
            table.split_whitespace().collect::<Vec<_>>().join(" "),
            &["NAME PHASE PROGRESS STEP GPUS AGE MESSAGE", &format!("job Running {index}/3 {step} {gpus}")],
        );
        assert_says(&status["conditions"], &["Reconciling"]);
        bed.release(step);
    }
    bed.kube.kubectl("wait --for=condition=Complete --timeout=120s gj/job");
    assert_eq!(bed.marks("job"), ["a:1", "a:1", "b:1", "b:1", "c:1", "c:1"]);
    let conditions = bed.status("job")["conditions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|c| format!("{}={}", c["type"], c["status"]))
        .collect::<Vec<_>>();
    assert_eq!(conditions, [r#""Ready"="True""#, r#""Complete"="True""#]);
    until("the Events", || {
        let described = bed.kube.kubectl("describe gj job");
        described.split_once("Events:").is_some_and(|(_, events)| {
            events.contains("b on 127.0.0.1 is starting") && events.contains("every step succeeded")
        })
    });
    assert_nothing_left(&bed.master);
    until("the finalizer to go", || bed.kube.job("job").unwrap()["metadata"]["finalizers"].is_null());
}

#[test]
fn a_failed_step_fails_the_job_and_later_steps_follow_their_when() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit(
        "job",
        "steps: [{name: early, script: MARK, when: Failed}, {name: bad, script: 'echo why >&2; exit 3'}, {name: next, script: MARK},
                 {name: alert, script: MARK, when: Failed}, {name: tidy, script: MARK, when: Always}]",
    );
    bed.kube.kubectl("wait --for=condition=Failed --timeout=120s gj/job");
    let status = bed.status("job");
    assert_eq!(column(&status, "phase"), json!(["Skipped", "Failed", "Skipped", "Succeeded", "Succeeded"]));
    assert_eq!(status["message"], "bad on 127.0.0.1 exited with code 3");
    assert_eq!((&status["steps"][1]["exitCode"], &status["steps"][1]["logTail"]), (&json!(3), &json!("why")));
    assert_says(&status["conditions"], &["Stalled"]);
    assert_eq!(bed.marks("job"), ["alert:1", "tidy:1"]);
}

#[test]
fn a_task_gets_its_arguments_variables_and_amounts_unchanged() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit(
        "job",
        r##"defaults: {resources: {cpu: 2, memory: 6Gi}, env: [{name: A, value: general}, {name: B, value: "it's $(A) `x`\n"}]},
        steps: [
          {name: argv, command: [sh, -c, 'printf "[%s]" "$@" "$A" "$B" >@DIR/argv', sh, "a b"], args: ["", "$(A); '*'"], env: [{name: A, value: own}]},
          {name: vars, resources: {cpu: 0.5, gpu: 1, disk: 1G}, script: 'test "$GPUJOB_WORKSPACE" = "$PWD"; env | grep ^GPUJOB_ | grep -v -e WORKSPACE -e SCRATCH -e UID -e MAR. | sort >@DIR/vars'},
          {name: python, resources: {cpu: 500m}, script: "#!/usr/bin/env python3\r\nopen('@DIR/python', 'w').write('ran')"},
          {name: pipefail, resources: {cpu: "2"}, script: 'false | true; MARK'}]"##,
    );
    assert_eq!(column(&bed.ends("job", "Failed"), "exitCode"), json!([0, 0, 0, 1]));
    assert_eq!(bed.file("argv"), "[a b][][$(A); '*'][own][it's $(A) `x`\n]");
    let given = "ATTEMPT=1 CPUS=0.5 GPUS=1 MEMORY_MIB=6144 NAME=job NAMESPACE=default STEP=vars ";
    assert_eq!(
        bed.file("vars")
            .replace("GPUJOB_", "")
            .replace('\n', " ")
            .split(' ')
            .collect::<std::collections::BTreeSet<_>>(),
        given.split(' ').collect()
    );
    assert_eq!((bed.file("python"), bed.marks("job").len()), ("ran".into(), 0));
    assert_nothing_left(&bed.master);
    let amount = |step: &str, name: &str| {
        let task = bed
            .master
            .completed_tasks()
            .into_iter()
            .find(|task| task["name"] == format!("default/job/{step}"))
            .unwrap();
        task["resources"].as_array().unwrap().iter().find(|resource| resource["name"] == name).unwrap()["scalar"]["value"].as_f64().unwrap()
    };
    assert_eq!(["argv", "vars", "python", "pipefail"].map(|step| amount(step, "cpus")), [2.0, 0.5, 0.5, 2.0]);
    assert_eq!((amount("vars", "mem"), amount("vars", "disk")), (6144.0, 954.0));
}

#[test]
fn deleting_a_job_stops_its_task_with_grace_and_frees_its_gpus() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit(
        "job",
        "steps: [{name: a, resources: {gpu: 4}, script: 'trap \"HOLD; exit\" TERM; MARK; sleep 999 & wait'}]",
    );
    bed.await_marks("job", 1);
    until("the finalizer", || bed.kube.job("job").unwrap()["metadata"]["finalizers"].is_array());
    bed.kube.kubectl("delete gj job --wait=false");
    bed.await_status("job", |status| status["message"] == "deletion waits for a on 127.0.0.1 to end");
    assert_eq!(bed.master.gpus_held(), 4.0);
    bed.release("job");
    bed.vanishes("job");
    assert_nothing_left(&bed.master);
}

#[test]
fn every_example_succeeds() {
    let bed = Testbed::start(&[CPU_AGENT, GPU_AGENT]);
    let _controller = bed.controller(&[]);
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");
    bed.kube.try_kubectl(&["apply", "-f", folder], "").unwrap();
    let jobs = bed.kube.jobs().unwrap();
    assert_eq!(jobs.len(), std::fs::read_dir(folder).unwrap().flatten().filter(|entry| entry.path().is_file()).count());
    jobs.iter().for_each(|job| drop(bed.ends(job["metadata"]["name"].as_str().unwrap(), "Succeeded")));
    assert!(
        include_str!("../../README.md").contains(include_str!("../../examples/train.yaml")),
        "the README's example has drifted"
    );
}
