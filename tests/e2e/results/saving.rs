//! What happens between a program's end and its results being in the store.

use std::fs;

use testbed::S3;

use super::copied;
use crate::harness::*;

#[test]
fn killing_the_controller_the_server_the_agent_and_the_store_in_the_middle_of_saving_loses_nothing() {
    const SOME_BLOBS: u64 = 9 << 20;
    let mut bed = Testbed::start(&[GPU_AGENT]);
    let mut s3 = S3::start(&bed.dir);
    let to_store = Proxy::tcp(s3.port);
    let flags = S3::flags(to_store.port);
    let flags = flags.each_ref().map(String::as_str);
    let (mut controller, mut server) = (bed.controller(&flags), bed.server(&flags));
    let model = noise(160 << 20);
    bed.dir.write("files/model", &model);
    to_store.hold_after(SOME_BLOBS);
    bed.submit(
        "job",
        "steps: [{name: train, resources: {gpu: 4}, artifacts: {model: model}, script: 'MARK; cp @DIR/model model'},
                 {name: check, uses: [{step: train, artifact: model}], script: 'MARK; cmp model @DIR/model'}]",
    );
    for victim in ["controller", "server", "agent", "store"] {
        until("a part of the model to be sent", || to_store.is_holding());
        bed.shows("job", "SavingResults");
        assert_eq!((bed.master.gpus_held(), bed.marks("job").len()), (0.0, 1), "{victim}");
        let daemon = match victim {
            "controller" => &mut controller.daemon,
            "server" => &mut server.daemon,
            "agent" => &mut bed.agents[0].daemon,
            _ => &mut s3.daemon,
        };
        daemon.kill();
        to_store.cut();
        to_store.hold_after(SOME_BLOBS);
        daemon.start();
    }
    to_store.mend();
    bed.ends("job", "Succeeded");
    assert_eq!(bed.marks("job"), ["train:1", "check:1"]);
    assert_nothing_left(&bed.master);
    bed.agents[0].power_off();
    command(&bed, "cp job:model fetched --step train").exits(0);
    assert!(fs::read(bed.dir.path.join("fetched")).unwrap() == model);
}

#[test]
fn a_missing_store_and_a_full_quota_make_a_step_wait_and_never_run_it_again() {
    let bed = Testbed::start(&[GPU_AGENT]);
    let mut controller = bed.controller(&[]);
    quota(&bed, "team", "storage: 1Mi");
    bed.submit(
        "team/job",
        "steps: [{name: a, artifacts: {data: data}, script: 'MARK; head -c 3000000 /dev/urandom >data'}]",
    );
    assert_says(&bed.shows("team/job", "StoreUnavailable")["message"], &["--store"]);
    assert!(bed.marks("job").is_empty());

    controller.daemon.terminate();
    let _controller = bed.controller(&[&bed.folder_store()]);
    let says_why = |status: &serde_json::Value| status["message"].as_str().unwrap().contains("GpuQuota.spec.storage");
    let status = bed.await_status("team/job", says_why);
    assert_eq!(json!([status["phase"], status["steps"][0]["reason"]]), json!(["Running", "SavingResults"]));
    quota(&bed, "team", "storage: 1Gi");
    bed.ends("team/job", "Succeeded");
    assert_eq!(bed.marks("job"), ["a:1"]);
}

#[test]
fn an_artifact_that_is_missing_or_leads_outside_fails_its_step_without_a_retry() {
    let (bed, _controller, _server) = with_server(&[]);
    let jobs = [
        ("missing", "touch out.pt", "ArtifactMissing", "out/model"),
        ("escaping", "mkdir -p out/model; ln -s /etc/passwd out/model/users", "ArtifactInvalid", "users"),
    ];
    for (name, script, ..) in jobs {
        let step = format!("name: a, retries: {{limit: 2}}, artifacts: {{model: out/model}}, script: 'MARK; {script}'");
        bed.submit(
            name,
            &format!(
                "steps: [{{{step}}}, {{name: b, when: Always, uses: [{{step: a, artifact: model}}], script: MARK}}]"
            ),
        );
    }
    for (name, _, reason, path) in jobs {
        let status = bed.ends(name, "Failed");
        assert_eq!(column(&status, "reason"), json!([reason, "ArtifactUnavailable"]));
        assert_says(&status["message"], &["exited with code 0, but", path]);
        assert_eq!(bed.marks(name), ["a:1"]);
    }
    assert_nothing_left(&bed.master);
}

#[test]
fn what_a_command_has_written_is_kept_however_it_ends() {
    let (mut bed, _controller, _server) = with_server(&[]);
    bed.dir.write("project/train.py", "unchanged");
    let run =
        |name, script| gpujob(&bed, &["run", "--name", name, "--upload", "project", "--", "sh", "-c", script], "");
    run("good", "echo good >model").exits(0);
    run("bad", "echo bad >model; exit 1").exits(1);
    // Mesos kills a task's executor with it when the task is out of memory.
    let script = "echo killed >model; kill -9 $(ps -o ppid= $PPID) $PPID";
    bed.submit("killed", &format!("steps: [{{name: main, saveChanges: {{maxSize: 1Mi}}, script: 'test $GPUJOB_ATTEMPT = 1 || sleep 999; {script}'}}]"));
    bed.await_status("killed", |status| status["pastAttempts"].is_array());
    bed.kube.kubectl("delete gj good bad killed");
    assert_nothing_left(&bed.master);
    bed.agents[0].power_off();
    for name in ["good", "bad", "killed"] {
        command(&bed, &format!("cp {name} {name}")).exits(0);
        assert_eq!(files_under(&bed, name), ["model"]);
        assert_eq!(copied(&bed, &format!("{name}/model")), format!("{name}\n"));
    }
    command(&bed, "cp bad code --code").exits(0);
    assert_eq!(copied(&bed, "code/train.py"), "unchanged");
}
