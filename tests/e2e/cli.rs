//! The commands that users run against a cluster.

use serde_json::Value;

use crate::harness::*;

#[test]
fn run_applies_a_file_follows_its_job_and_exits_with_the_result() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/train.yaml");
    let done = gpujob(&bed, &["run", "-f", example], "").exits(0);
    assert_says(&done.stderr, &["secret/tracker applied", "gpujob/train applied"]);
    assert_says(done.text(), &["train/prepare  Succeeded", "exited with code 1", "train  Succeeded  3/3 steps"]);
    assert!(!done.text().contains('\x1b'));
    gpujob(&bed, &["run", "-f", example], "").exits(0);
    assert_eq!(bed.status("train")["launches"], 4, "running it again ran something");

    // Applied by another tool, and then with a step fewer.
    let failing = "{name: a, script: 'MARK; printf \"\\033[2Jno luck\\n\" >&2; exit 3'}";
    let both = bed.manifest("job", &format!("suspend: true, steps: [{{name: gone, script: MARK}}, {failing}]"));
    bed.kube.try_kubectl(&["create", "-f", "-"], &both).unwrap();
    let failed = gpujob(&bed, &["run", "-f", "-"], &bed.manifest("job", &format!("steps: [{failing}]"))).exits(1);
    assert_says(failed.text(), &["exited with code 3", "\n  no luck\n", "job  Failed  0/1 steps"]);
    assert_eq!(bed.marks("job"), ["a:1"]);
    assert_eq!(gpujob(&bed, &["watch", "gj/job", "-o", "json"], "").exits(1).json()["steps"][0]["reason"], "ExitCode");

    for fault in ["labels: {a: 'b c'}", "namspace: team"] {
        let edited = bed.manifest("job", "steps: [{name: new, script: MARK}]").replace("namespace: default", fault);
        gpujob(&bed, &["run", "-f", "-"], &edited).exits(3);
        assert_eq!(bed.kube.job("job").unwrap()["spec"]["steps"][0]["name"], "a", "a refused run changed the job");
    }

    let generated = bed.manifest("x", "steps: [{name: a, script: 'true'}]").replace("name: x", "generateName: try-");
    assert_says(gpujob(&bed, &["run", "-f", "-"], &generated).exits(0).stderr, &["gpujob/try-"]);

    let good = bed.manifest("good", "steps: [{name: a, script: 'true'}]");
    let bad = good.clone() + &bed.manifest("bad", "steps: [{name: a, script: x, resources: {gpus: 1}}]");
    assert_says(gpujob(&bed, &["run", "-f", "-"], &bad).exits(3).stderr, &["(stdin):10:", "did you mean gpu?"]);
    assert_says(gpujob(&bed, &["run", "-n", "other", "-f", "-"], &good).exits(3).stderr, &["-n says other"]);
    assert_says(
        gpujob(&bed, &["watch", "good"], "").exits(3).stderr,
        &["there is no GpuJob good in namespace default"],
    );
}

#[test]
fn a_job_is_watched_suspended_resumed_and_retried() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let _controller = bed.controller(&[]);
    let script = "MARK; HOLD; test $GPUJOB_ATTEMPT = 3";
    bed.submit("job", &format!("steps: [{{name: a, script: '{script}', resources: {{gpu: 2}}}}]"));
    let link = Proxy::tcp(bed.kube.port);
    let kubeconfig = bed.kube.kubeconfig_for(link.port, None);
    let mut watch =
        gpujob_daemon(&bed, "watch", &["--kubeconfig", &kubeconfig, "--context", "testbed", "watch", "job"]);
    until("the watch to show it running", || watch.log().contains("job/a  Running"));
    bed.await_marks("job", 1);
    link.cut();
    until("the watch to notice", || watch.log().contains("cannot be reached"));
    link.mend();
    assert_says(gpujob(&bed, &["retry", "job"], "").exits(3).stderr, &["nothing in job has failed"]);

    assert_eq!(gpujob(&bed, &["suspend", "job"], "").exits(0).text(), "gpujob/job suspended\n");
    until("the watch to show it suspended", || watch.log().contains("job  Suspended"));
    assert_eq!(bed.master.gpus_held(), 0.0);
    bed.release("job");
    gpujob(&bed, &["resume", "job"], "").exits(0);
    assert_eq!(watch.wait().code(), Some(1));
    gpujob(&bed, &["retry", "job"], "").exits(0);
    gpujob(&bed, &["watch", "job"], "").exits(0);
    assert_eq!(bed.marks("job"), ["a:1", "a:2", "a:3"]);

    let status = gpujob(&bed, &["status", "job"], "").exits(0).text();
    assert_says(
        &status,
        &["default/job  Succeeded  1/1 steps", "TIMELINE", "Suspended", "ExitCode (1)", "127.0.0.1", "#"],
    );
    let report = gpujob(&bed, &["status", "job", "-o", "json"], "").exits(0).json();
    let reasons: Vec<&Value> =
        report["steps"][0]["attempts"].as_array().unwrap().iter().map(|one| &one["reason"]).collect();
    assert_eq!(reasons, ["Suspended", "ExitCode", "Completed"]);
    assert_eq!(report["gpuHours"], (bed.status("job")["gpuSeconds"].as_f64().unwrap() / 3.6).round() / 1000.0);
    assert_says(gpujob(&bed, &["status", "job", "-o", "yaml"], "").exits(0).text(), &["phase: Succeeded"]);
    assert_says(gpujob(&bed, &["status", "-A"], "").exits(0).text(), &["default/job  Succeeded"]);
    assert_eq!(gpujob(&bed, &["status", "-n", "kube-public"], "").exits(0).text(), "");

    bed.submit("doomed", "steps: [{name: a, script: HOLD, resources: {gpu: 99}}]");
    let mut watch = gpujob_daemon(&bed, "doomed", &["watch", "doomed"]);
    until("the watch to say why it waits", || watch.log().contains("a needs 99 gpu"));
    bed.kube.kubectl("delete gj doomed");
    assert_eq!(watch.wait().code(), Some(3));
    assert_says(watch.log(), &["doomed was deleted"]);
}

#[test]
fn both_forms_of_run_say_that_a_job_waits_for_a_user_of_its_own() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = Controller::start_without_trust(&bed.dir, &bed.kube.kubeconfig, &bed.master.address(), &[]);
    quota(&bed, "other", "");
    run_another_job(&bed, "first");
    let file = bed.dir.write("job.yaml", bed.manifest("other/job", "steps: [{name: a, script: 'true'}]"));
    for (name, arguments) in [("manifest", ["-f", &file]), ("command", ["--", "true"])] {
        let run = gpujob_daemon(&bed, name, &[&["run", "-n", "other"], &arguments[..]].concat());
        until("the command to name the fix", || run.log().contains("--task-user other=USER"));
    }
    assert_says(command(&bed, "status -n other job").exits(0).text(), &["--task-user other=USER"]);
}

#[test]
fn a_terminal_gets_a_bar_and_colours_unless_they_are_turned_off() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let spec = "steps: [{name: a, array: {count: 4}, script: 'test $GPUJOB_INDEX != 3 || HOLD'}]";
    let file = bed.dir.write("job.yaml", bed.manifest("job", spec));
    let in_terminal = |name: &str, line: &str| {
        let mut script = std::process::Command::new("script");
        let line =
            format!("stty cols 80 rows 24; {}", line.replace("gpujob", testbed::built("gpujob").to_str().unwrap()));
        script.args(["-qefc", &format!("{line} {}", if name == "run" { &file } else { "job" }), "/dev/null"]);
        script.envs(bed.kube.client_variables()).env("TERM", "xterm").env_remove("NO_COLOR");
        bed.dir.daemon(name, script)
    };
    let mut run = in_terminal("run", "gpujob run -f");
    until("a bar with an estimate", || run.log().contains("····· 3/4, ~"));
    bed.release("job");
    assert!(run.wait().success());
    assert_says(run.log(), &["\x1b[32mSucceeded", "A\x1b[J", "4/4"]);

    let mut plain = in_terminal("status", "NO_COLOR=1 gpujob status");
    assert!(plain.wait().success());
    assert_says(plain.log(), &["█", "4 of 4 indexes succeeded"]);
    assert!(!plain.log().contains('\x1b') && plain.log().lines().all(|line| line.chars().count() <= 80));
}

#[test]
fn capacity_shows_who_holds_which_gpus_and_what_waits() {
    let mut bed = Testbed::start(&[CPU_AGENT]);
    bed.add_agent_with(GPU_AGENT, &[("MESOS_ATTRIBUTES", "gpu_model:a100")]);
    bed.add_agent_with("cpus:4;mem:4096;gpus:2", &[("MESOS_ATTRIBUTES", "gpu_model:t4")]);
    assert_says(gpujob(&bed, &["capacity"], "").exits(3).stderr, &["--mesos-master"]);
    let _controller = bed.controller(&[]);
    bed.kube.kubectl("create namespace team");
    let job = "defaults: {resources: {gpu: 3}}, steps: [{name: a, script: HOLD}]";
    bed.submit("team/first", job);
    bed.shows("team/first", "Running");
    bed.submit("second", job);
    bed.shows("second", "ClusterBusy");

    let capacity = gpujob(&bed, &["capacity", "-o", "json"], "").exits(0).json();
    let models = json!({"a100": {"total": 4, "held": 3, "free": 1}, "t4": {"total": 2, "held": 0, "free": 2}});
    assert_eq!((&capacity["models"], capacity["agents"].as_array().unwrap().len()), (&models, 2));
    assert_eq!([&capacity["namespaces"]["team"]["held"], &capacity["namespaces"]["default"]["wanted"]], [3, 3]);
    let text = gpujob(&bed, &["capacity", "-A"], "").exits(0).text();
    assert_says(&text, &[&bed.agents[1].address(), "###.", "default/second", "ClusterBusy"]);
    let own = gpujob(&bed, &["capacity", "-n", "team", "--mesos-master", &bed.master.address()], "").exits(0);
    assert_says(own.text(), &["Nothing waits"]);
}

#[test]
fn it_works_as_a_kubectl_plugin_and_completes_in_bash() {
    let bed = Testbed::start(&[]);
    bed.submit("job", "steps: [{name: a, script: x}]");
    std::os::unix::fs::symlink(testbed::built("gpujob"), bed.dir.path.join("kubectl-gpujob")).unwrap();
    let shell = |line: &str| {
        let path = format!("{}:{}:/usr/bin:/bin", bed.dir.path.display(), testbed::tool("").display());
        let mut bash = std::process::Command::new("bash");
        testbed::run(bash.args(["-ec", line]).env("PATH", path).envs(bed.kube.client_variables()), "").unwrap()
    };
    assert_says(shell("kubectl gpujob status job -n default"), &["no controller has seen"]);
    assert_says(shell("kubectl gpujob logs --help"), &["Usage: kubectl gpujob logs"]);
    let complete = "COMP_WORDS=(gpujob capa) COMP_CWORD=1; _gpujob gpujob capa gpujob; echo $COMPREPLY";
    assert_eq!(shell(&format!("source <(kubectl gpujob completion bash); {complete}")), "capacity\n");
}
