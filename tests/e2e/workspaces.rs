//! Workspaces carry files from step to step, and are destroyed only when they should be.

mod transfers;

use crate::harness::*;

#[test]
pub fn the_readme_example_does_each_piece_of_work_once_through_reapplying_and_a_restart() {
    let bed = Testbed::start(&[CPU_AGENT, GPU_AGENT]);
    let mut controller = bed.controller(&[]);
    // Each step creates its files exclusively, so work done twice would fail the job.
    let example = include_str!("../../examples/train.yaml");
    let apply_until = |holds: &dyn Fn(&serde_json::Value) -> bool| {
        until("the example", || {
            bed.kube.apply(example);
            holds(&bed.status("train"))
        })
    };
    apply_until(&|status| status["steps"][1]["startTime"].is_string());
    restart(&mut controller);
    apply_until(&|status| status["completionTime"].is_string());
    let status = bed.ends("train", "Succeeded");
    assert_eq!(column(&status, "attempts"), json!([1, 2, 1]));
    assert!(status["gpuSeconds"].as_u64().unwrap() >= 12);
    let workspace = |field: &str| status["workspace"][field].as_str().unwrap();
    let folder =
        bed.agents[1].folder.join("work/volumes/roles/gpujob").join(workspace("volumeId")).join(workspace("path"));
    assert_eq!(std::fs::read_to_string(folder.join("report.txt")).unwrap(), "the sum is 5050\n");
    let uid = bed.kube.job("train").unwrap()["metadata"]["uid"].to_string();
    assert_says(&bed.master.holdings()[0]["reservations"][0]["labels"], &["gpujob.dev/installation", "default", &uid]);
}

#[test]
fn deleting_twenty_jobs_with_the_controller_killed_midway_leaves_no_reservation() {
    let bed = Testbed::start(&["cpus:3;mem:16384;disk(gpujob):30", "cpus:20;mem:32768;disk:170"]);
    let mut controller = bed.controller(&["--keep-leaked-volumes-hours=0"]);
    let spec = |index| {
        format!(
            "workspace: {{size: 10Mi}}, steps: [{{name: a, script: 'sleep {}'}}]",
            if index % 2 == 0 { 0 } else { 999 }
        )
    };
    bed.kube.apply(&(0..20).map(|index| bed.manifest(&format!("job-{index}"), &spec(index))).collect::<String>());
    until("twenty workspaces", || {
        bed.kube
            .jobs()
            .unwrap()
            .iter()
            .all(|job| job["status"]["workspace"]["state"] == "Ready" && job["metadata"]["finalizers"].is_array())
    });
    assert_eq!(bed.master.holdings().len(), 20);
    bed.kube.kubectl(&format!(
        "delete gj --wait=false {}",
        (0..12).map(|index| format!("job-{index}")).collect::<Vec<_>>().join(" ")
    ));
    until("the first volume to go", || bed.master.holdings().len() < 20);
    controller.daemon.kill();
    bed.kube.kubectl("delete gj --all --wait=false");
    bed.kube.kubectl(r#"patch gj job-19 --type=merge -p {"metadata":{"finalizers":null}}"#);
    controller.daemon.start();
    until("every job to go", || bed.kube.jobs().unwrap().is_empty());
    assert_nothing_left(&bed.master);
}

#[test]
fn another_installations_volume_is_never_swept() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let volume_job = "workspace: {size: 10Mi}, steps: [{name: a, script: 'true'}]";
    let mut theirs = bed.controller(&["--framework-name=theirs"]);
    bed.submit("theirs", volume_job);
    let kept = bed.ends("theirs", "Succeeded")["workspace"]["volumeId"].clone();
    theirs.daemon.terminate();
    bed.kube.kubectl(r#"patch gj theirs --type=merge -p {"metadata":{"finalizers":null}}"#);
    bed.kube.kubectl("delete gj theirs");

    let _ours = bed.controller(&["--keep-leaked-volumes-hours=0"]);
    bed.submit("ours", volume_job);
    bed.ends("ours", "Succeeded");
    bed.kube.kubectl("delete gj ours --timeout=120s");
    run_another_job(&bed, "other");
    let left: Vec<_> = bed.master.holdings().iter().map(|held| held["disk"]["persistence"]["id"].clone()).collect();
    assert_eq!(left, [kept]);
}

#[test]
fn a_released_workspace_allows_only_a_new_run() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let spec = |fields: &str, script: &str| {
        format!("{fields} workspace: {{size: 10Mi, releaseAfterSeconds: 1}}, steps: [{{name: a, script: '{script}'}}]")
    };
    bed.submit("job", &spec("", "MARK; mkdir once"));
    bed.await_status("job", |status| status["workspace"]["state"] == "Released");
    assert_nothing_left(&bed.master);
    bed.submit("job", &spec("retryId: x,", "mkdir once; MARK"));
    assert_says(&bed.ends("job", "Succeeded")["message"], &["only a new spec.runId"]);
    assert_eq!(bed.marks("job").len(), 1);
    bed.submit("job", &spec("runId: x,", "mkdir once; MARK"));
    assert_eq!((&bed.ends("job", "Succeeded")["workspace"]["path"], bed.marks("job").len()), (&json!("run-2"), 2));
}

#[test]
fn a_volume_is_found_again_under_a_new_agent_id() {
    let mut bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit("job", "workspace: {size: 10Mi}, steps: [{name: a, script: 'touch kept'}]");
    let before = bed.ends("job", "Succeeded")["workspace"].clone();
    bed.agents[0].power_off();
    std::fs::remove_file(bed.agents[0].folder.join("work/meta/slaves/latest")).unwrap();
    bed.agents[0].daemon.start();
    // Any job's wait brings offers, and with them word of the volume.
    run_another_job(&bed, "other");
    bed.await_status("job", |status| status["workspace"]["agentId"] != before["agentId"]);
    bed.submit(
        "job",
        "workspace: {size: 10Mi}, steps: [{name: a, script: 'touch kept'}, {name: b, script: 'test -e kept'}]",
    );
    let after = bed.ends("job", "Succeeded")["workspace"].clone();
    assert!(after["volumeId"] == before["volumeId"] && after["agentId"] != before["agentId"], "{before} {after}");
}

#[test]
fn a_mounted_volume_has_one_absolute_path_for_steps_without_an_image_and_one_for_steps_with() {
    let Some(bed) = crate::containers::isolating(&[]) else { return };
    let _controller = bed.controller(&["--allow-user=daemon"]);
    let steps = json!([
        {"name": "a", "script": "echo 900 >ckpt; ln -s $PWD/ckpt last"},
        {"name": "b", "image": "busybox", "script": "ln -s $PWD/ckpt last-in-image"},
        {"name": "c", "script": "grep 900 last"},
        {"name": "d", "image": "busybox", "script": "grep 900 last-in-image"},
    ]);
    bed.submit("job", &format!("workspace: {{size: 10Mi}}, defaults: {{runAsUser: daemon}}, steps: {steps}"));
    bed.ends("job", "Succeeded");
    command(&bed, "cp job:last .").exits(0);
    assert_eq!(std::fs::read_to_string(bed.dir.path.join("last")).unwrap(), "900\n");
}

#[test]
fn a_shared_path_spans_agents_and_outlives_the_job() {
    let bed = Testbed::start(&["cpus:16;mem:4096", "cpus:2;mem:4096;gpus:1"]);
    let shared = bed.dir.open_folder("nfs");
    let _controller = bed.controller(&["--allow-host-path", &format!("default={shared}")]);
    let steps = "[{name: a, script: 'mkdir once', resources: {cpu: 8}}, {name: b, script: 'pwd >once/where', resources: {gpu: 1}}]";
    let folders = ["first", "second"].map(|run| {
        bed.submit("job", &format!("runId: {run}, workspace: {{sharedPath: {shared}}}, steps: {steps}"));
        bed.ends("job", "Succeeded")["workspace"]["path"].as_str().unwrap().to_owned()
    });
    bed.kube.kubectl("delete gj job");
    for folder in folders {
        assert_eq!(std::fs::read_to_string(format!("{folder}/once/where")).unwrap().trim(), folder);
    }
}

#[test]
fn the_steps_that_cannot_share_a_volumes_agent_are_named() {
    let mut bed = Testbed::start(&[]);
    for model in ["a100", "h100"] {
        bed.add_agent_with(GPU_AGENT, &[("MESOS_ATTRIBUTES", &format!("gpu_model:{model}"))]);
    }
    let _controller = bed.controller(&[]);
    let spec = |train: &str, serve: &str| {
        format!(
            "workspace: {{size: 10Mi}}, steps: [{{name: prepare, script: 'true'}}, {{name: train, script: 'true', {train}}},
               {{name: report, script: 'true'}}, {{name: serve, script: 'true', {serve}}}]"
        )
    };
    let (a100, h100) = ("agentSelector: {gpu_model: a100}", "agentSelector: {gpu_model: h100}");
    bed.submit("models", &spec(a100, h100));
    bed.submit("large", &spec("", "resources: {gpu: 8}"));
    let message = &bed.shows("models", "NoAgentMatches")["message"];
    assert_says(message, &["none suits both serve (gpu_model In h100) and train (gpu_model In a100)"]);
    assert_says(&bed.shows("large", "NoAgentFits")["message"], &["and serve needs 8 gpu; the most on any agent is 4"]);
    bed.submit("models", &spec(h100, h100));
    bed.ends("models", "Succeeded");
}

#[test]
fn a_workspace_on_a_drained_agent_is_waited_for_with_the_way_to_bring_it_back() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    bed.submit(
        "job",
        "workspace: {size: 10Mi}, steps: [{name: a, script: 'touch kept'}, {name: b, script: 'MARK; HOLD; ls kept'}]",
    );
    bed.await_marks("job", 1);
    let id = bed.master.agents()[0]["agent_info"]["id"].clone();
    bed.master.call(&json!({"type": "DRAIN_AGENT", "drain_agent": {"agent_id": id}}));
    let message = bed.shows("job", "WorkspaceUnavailable")["message"].to_string();
    assert_says(&message, &["is drained", &format!("REACTIVATE_AGENT for {}", id["value"].as_str().unwrap())]);
    assert!(!message.contains("GONE"), "{message}");
    bed.release("job");
    bed.master.call(&json!({"type": "REACTIVATE_AGENT", "reactivate_agent": {"agent_id": id}}));
    bed.ends("job", "Succeeded");
}

#[test]
fn a_full_disk_names_the_workspace_or_the_sandbox() {
    let quota = [
        ("MESOS_ISOLATION", "filesystem/linux,docker/runtime,disk/du"),
        ("MESOS_ENFORCE_CONTAINER_DISK_QUOTA", "true"),
        ("MESOS_CONTAINER_DISK_WATCH_INTERVAL", "200ms"),
    ];
    let Some(bed) = crate::containers::isolating(&quota) else { return };
    let _controller = bed.controller(&[]);
    for (job, folder, advice) in
        [("workspace", ".", "larger workspace.size"), ("sandbox", "$GPUJOB_SCRATCH", "raise resources.disk")]
    {
        let script = format!("head -c 60000000 /dev/zero >{folder}/file; sleep 9999");
        bed.submit(
            job,
            &format!("workspace: {{size: 20Mi}}, steps: [{{name: a, resources: {{disk: 10Mi}}, script: '{script}'}}]"),
        );
        let step = bed.ends(job, "Failed")["steps"][0].clone();
        assert_eq!(step["reason"], "OutOfDisk");
        assert_says(&step["message"], &[advice, "exceeds quota"]);
    }
}

#[test]
fn each_piece_of_advice_on_nodes_with_a_volume_can_be_followed() {
    let bed = Testbed::start(&[CPU_AGENT; 2]);
    let shared = bed.dir.open_folder("nfs");
    let _controller = bed.controller(&["--allow-host-path", &shared]);
    let spec = |workspace: &str, nodes: &str| {
        format!("workspace: {{{workspace}}}, steps: [{{name: a, script: 'true', {nodes}}}]")
    };
    for job in ["edited", "replaced"] {
        bed.submit(job, &spec("size: 10Mi", "nodes: 2"));
        assert_says(
            &bed.ends(job, "Failed")["message"],
            &["remove nodes", "sharedPath", "create a job under another name", "deletes its volume"],
        );
    }
    bed.submit("edited", &spec("size: 10Mi", ""));
    bed.kube.kubectl("delete gj replaced");
    bed.submit("replaced", &spec(&format!("sharedPath: {shared}"), "nodes: 2"));
    bed.ends("edited", "Succeeded");
    bed.ends("replaced", "Succeeded");
}

#[test]
fn a_job_works_in_anothers_workspace_whose_deletion_waits_for_it() {
    let bed = Testbed::start(&[CPU_AGENT; 2]);
    let _controller = bed.controller(&[]);
    bed.submit(
        "borrower",
        "workspace: {from: lender}, steps: [{name: a, script: 'MARK; HOLD'}, {name: b, script: 'cp data @DIR/'}]",
    );
    assert_says(&bed.shows("borrower", "MissingReference")["message"], &["a GpuJob lender in this namespace"]);
    bed.submit("lender", "workspace: {size: 10Mi}, steps: [{name: a, script: 'echo 42 >data'}]");
    bed.ends("lender", "Succeeded");
    bed.await_marks("borrower", 1);
    bed.submit("wide", "workspace: {from: borrower}, steps: [{name: a, nodes: 2, script: 'true'}]");
    assert_says(&bed.shows("wide", "NoAgentFits")["message"], &["2"]);
    bed.kube.kubectl("delete gj wide");

    bed.kube.kubectl("delete gj lender --wait=false");
    bed.await_status("lender", |status| status["message"].to_string().contains("waits for the GpuJob borrower"));
    bed.release("borrower");
    bed.ends("borrower", "Succeeded");
    assert_eq!(bed.file("data"), "42\n");
    bed.vanishes("lender");
    assert_nothing_left(&bed.master);
    command(&bed, "retry borrower --from b").exits(0);
    assert_says(&bed.ends("borrower", "Failed")["message"], &["the workspace of lender is gone"]);
}

#[test]
fn the_volume_of_a_job_that_has_vanished_is_kept_until_its_hours_are_over() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let mut controller = bed.controller(&[]);
    let spec = "workspace: {size: 10Mi}, steps: [{name: a, script: 'echo weights >model'}]";
    bed.submit("job", spec);
    let volume = bed.ends("job", "Succeeded")["workspace"]["volumeId"].clone();
    let uid = bed.kube.job("job").unwrap()["metadata"]["uid"].as_str().unwrap().to_owned();
    // A restore from a backup makes the same job with a new UID.
    controller.daemon.terminate();
    bed.kube.kubectl(r#"patch gj job --type=merge -p {"metadata":{"finalizers":null}}"#);
    bed.kube.kubectl("delete gj job");
    bed.submit("job", spec);
    controller.daemon.start();
    bed.ends("job", "Succeeded");
    until("the leak to be noted", || {
        bed.kube.try_kubectl(&["get", "cm", "gpujob-history", "-o=json"], "").is_ok_and(|map| map.contains(&uid))
    });
    bed.kube.kubectl("delete gj job --timeout=120s");
    run_another_job(&bed, "other");
    let folder = bed.agents[0].folder.join("work/volumes/roles/gpujob").join(volume.as_str().unwrap());
    assert_eq!(std::fs::read_to_string(folder.join("run-1/model")).unwrap(), "weights\n");

    controller.daemon.terminate();
    let _impatient = bed.controller(&["--keep-leaked-volumes-hours=0"]);
    assert_nothing_left(&bed.master);
}

#[test]
fn a_cron_jobs_default_history_limits_delete_no_volume() {
    let bed = Testbed::start(&[CPU_AGENT]);
    let _controller = bed.controller(&[]);
    let cron = |limit: &str| {
        bed.kube.apply(&format!(
            "---\n{{apiVersion: gpujob.dev/v1, kind: GpuCronJob, metadata: {{name: nightly}}, spec: {{schedule: '@yearly', {limit}
               jobTemplate: {{spec: {{steps: [{{name: a, script: 'true'}}]}}}}}}}}"
        ))
    };
    cron("");
    let uid = bed.kube.kubectl("get gcj nightly -o jsonpath={.metadata.uid}");
    let owner =
        format!("[{{apiVersion: gpujob.dev/v1, kind: GpuCronJob, name: nightly, uid: {uid}, controller: true}}]");
    for (night, workspace) in (1..).zip(["workspace: {size: 10Mi},", "", "", "", ""]) {
        let name = format!("nightly-{night}");
        let manifest = bed.manifest(&name, &format!("{workspace} steps: [{{name: a, script: 'true'}}]"));
        bed.kube.apply(&manifest.replace("metadata: {", &format!("metadata: {{ownerReferences: {owner}, ")));
        bed.ends(&name, "Succeeded");
    }
    bed.vanishes("nightly-2");
    assert!(bed.kube.job("nightly-1").unwrap()["metadata"]["deletionTimestamp"].is_null());
    cron("successfulJobsHistoryLimit: 3,");
    bed.vanishes("nightly-1");
}
