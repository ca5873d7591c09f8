//! Uploads and downloads replace no work in a workspace, and status says which code ran.

use serde_json::Value;

use crate::containers::isolating;
use crate::harness::*;

/// Sends the folder `project` to the store, and returns its digest for a manifest that kubectl applies.
fn send(bed: &Testbed, name: &str, files: &[(&str, &str)]) -> String {
    for (path, content) in files {
        bed.dir.write(&format!("{name}/{path}"), content);
    }
    command(bed, &format!("run --name {name} --upload {name} -- true")).exits(0);
    bed.kube.job(name).unwrap()["spec"]["upload"].as_str().unwrap().into()
}

#[test]
fn a_new_upload_keeps_the_newer_checkpoint_and_removes_the_old_package() {
    let (bed, _controller, _server) = with_server(&["--log-tail=false"]);
    let train = "import model, os\nif model.FAILS:\n    open('ckpt', 'w').write('900')\n    raise SystemExit(1)\n";
    let first = send(&bed, "first", &[("train.py", train), ("model/__init__.py", "FAILS = True")]);
    let second = send(&bed, "second", &[("train.py", train), ("model.py", "FAILS = False"), ("ckpt", "10")]);
    let steps = "[{name: prepare, script: MARK}, {name: train, script: 'MARK; python3 train.py; cp ckpt @DIR/'}]";
    for (upload, phase) in [(&first, "Failed"), (&second, "Succeeded")] {
        bed.submit("job", &format!("upload: '{upload}', workspace: {{size: 10Mi}}, steps: {steps}"));
        bed.ends("job", phase);
    }
    assert_eq!(
        (bed.file("ckpt"), bed.marks("job")),
        ("900".into(), ["prepare:1", "train:1", "train:2"].map(Into::into).into())
    );
    let status = bed.status("job");
    assert_eq!(status["workspace"]["keptFiles"], json!(["ckpt"]));
    assert_says(&status["message"], &["prepare ran with an earlier upload", "own ckpt"]);
    let uploads = [&status["steps"][0]["tasks"][0], &status["pastAttempts"][0], &status["steps"][1]["tasks"][0]];
    assert_eq!(uploads.map(|task| task["upload"].as_str().unwrap()), [&first, &first, &second]);
}

#[test]
fn jobs_that_borrow_one_workspace_each_run_their_own_upload() {
    let (bed, _controller, _server) = with_server(&[]);
    let uploads =
        ["0", "1", "2"].map(|rate| send(&bed, &format!("code-{rate}"), &[("config", &format!("lr={rate}\n"))]));
    let prepare = "{name: a, script: 'echo rows >data'}";
    let of_lender = |steps: &str| format!("upload: '{}', workspace: {{size: 10Mi}}, steps: [{steps}]", uploads[0]);
    bed.submit("lender", &of_lender(prepare));
    bed.ends("lender", "Succeeded");
    let report = "script: 'MARK; HOLD; echo $(cat config data) | tee result >@DIR/$GPUJOB_NAME'";
    for (job, upload) in [("one", &uploads[1]), ("two", &uploads[2])] {
        bed.submit(job, &format!("upload: '{upload}', workspace: {{from: lender}}, steps: [{{name: a, {report}}}]"));
        bed.await_marks(job, 1);
    }
    bed.submit("lender", &of_lender(&format!("{prepare}, {{name: b, {report}}}")));
    for (job, expected) in [("one", "lr=1 rows\n"), ("two", "lr=2 rows\n"), ("lender", "lr=0 rows\n")] {
        bed.release(job);
        bed.ends(job, "Succeeded");
        assert_eq!(bed.file(job), expected);
    }
    command(&bed, "cp two:result copied").exits(0);
    assert_eq!(std::fs::read_to_string(bed.dir.path.join("copied")).unwrap(), "lr=2 rows\n");
}

#[test]
fn an_applied_upload_is_not_unpacked_under_a_running_task_and_each_index_names_its_code() {
    let (bed, _controller, _server) = with_server(&[]);
    let uploads = ["v1", "v2"].map(|version| send(&bed, version, &[("code", version)]));
    let steps = "[{name: slow, script: 'MARK; HOLD; cat code >@DIR/slow'},
                  {name: sweep, needs: [], array: {count: 3, parallelism: 1},
                   script: 'MARK; until test -e @DIR/go; do sleep 0.1; done; cat code >>@DIR/sweep'}]";
    let submit = |upload| bed.submit("job", &format!("upload: '{upload}', workspace: {{size: 10Mi}}, steps: {steps}"));
    submit(&uploads[0]);
    bed.await_marks("job", 2);
    submit(&uploads[1]);
    bed.await_status("job", |_| true);
    bed.dir.write("files/go", "");
    let waits = |status: &Value| status["steps"][1]["message"].to_string().contains("waits for slow to end");
    bed.await_status("job", waits);
    bed.release("job");
    let status = bed.ends("job", "Succeeded");
    assert_eq!([bed.file("slow"), bed.file("sweep")], ["v1", "v1v2v2"]);
    let expected = json!([{"upload": uploads[0], "indexes": "0"}, {"upload": uploads[1], "indexes": "1-2"}]);
    assert_eq!(status["steps"][1]["indexesByUpload"], expected);
    assert_says(&status["message"], &["slow, sweep (index 0) ran with an earlier upload"]);
}

#[test]
fn a_retry_in_an_image_goes_on_training_the_model_that_it_has_downloaded() {
    let Some(bed) = isolating(&[]) else { return };
    let model = bed.dir.write("store/model", "base\n");
    let _controller = bed.controller(&["--allow-host-path", &bed.dir.open_folder("store")]);
    let script = "echo epoch >>model; echo $(cat model); test $GPUJOB_ATTEMPT = 2";
    let step = format!("image: busybox, fetch: [{{uri: {model}}}], retries: {{limit: 1, backoffSeconds: 0}}");
    bed.submit("job", &format!("workspace: {{size: 10Mi}}, steps: [{{name: a, {step}, script: '{script}'}}]"));
    bed.ends("job", "Succeeded");
    assert_eq!(command(&bed, "logs job").exits(0).text(), "base epoch epoch\n");
    assert_says(
        command(&bed, "logs job --both").exits(0).text(),
        &["not replaced, since a step has written it: model"],
    );
}

#[test]
fn a_lenders_new_upload_waits_for_the_borrowers_task() {
    let (bed, _controller, _server) = with_server(&[]);
    let uploads = ["v1", "v2"].map(|version| send(&bed, version, &[("code", version)]));
    let lender =
        |upload| format!("upload: '{upload}', workspace: {{size: 10Mi}}, steps: [{{name: a, script: 'grep v2 code'}}]");
    bed.submit("lender", &lender(&uploads[0]));
    bed.ends("lender", "Failed");
    bed.submit("guest", "workspace: {from: lender}, steps: [{name: a, script: 'MARK; HOLD; grep v1 code'}]");
    bed.await_marks("guest", 1);
    bed.submit("lender", &lender(&uploads[1]));
    assert_says(&bed.shows("lender", "WaitingForStep")["message"], &["the GpuJob guest"]);
    bed.release("guest");
    bed.ends("guest", "Succeeded");
    bed.ends("lender", "Succeeded");
}
