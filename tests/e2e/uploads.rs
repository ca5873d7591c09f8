//! `gpujob run --upload`, and the store behind it.

mod lost_work;
mod second_run;
mod stored;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use testbed::S3;

use crate::containers::isolating;
use crate::harness::*;

fn run_manifest(bed: &Testbed, name: &str, spec: &str) -> Ran {
    gpujob(bed, &["run", "-f", "-", "--upload", "project", "--logs"], &bed.manifest(name, spec))
}

#[test]
fn a_folder_arrives_as_git_would_see_it_and_is_sent_only_once() {
    let (bed, _controller, _server) = with_server(&[]);
    let long_name = format!("{}/{}", "d".repeat(120), "f".repeat(200));
    let kept = [".env.example", "a b/naïve 数据.py", &long_name, "keep.log", "run.sh", "sub/.gitignore", "sub/code.py"];
    for name in kept.iter().chain(&[".git/config", "data/big", "debug.log", "sub/local", "weights.pt"]) {
        bed.dir.write(&format!("project/{name}"), "#!/bin/sh\necho ran; echo warned >&2\n");
    }
    bed.dir.write("project/.gitignore", "\u{feff}*.log\r\n/data/\r\n");
    bed.dir.write("project/.gpujobignore", "*.pt\n!keep.log\n.g*ignore\n!sub/.gitignore");
    bed.dir.write("project/sub/.gitignore", "local\n");
    let project = bed.dir.path.join("project");
    fs::set_permissions(project.join("run.sh"), Permissions::from_mode(0o700)).unwrap();
    symlink(bed.dir.write("elsewhere", "secret"), project.join("outside")).unwrap();

    let listing =
        gpujob(&bed, &["run", "--upload", "project", "--", "find", ".", "-type", "f", "-printf", "%P\\n"], "").exits(0);
    assert_says(&listing.stderr, &["outside is sent as a link", "uploaded 8 files"]);
    let text = listing.text();
    let mut arrived: Vec<&str> = text.lines().collect();
    arrived.sort();
    assert_eq!(arrived, kept);

    bed.dir.write("project/sub/code.py", fs::read(project.join("sub/code.py")).unwrap());
    let again = command(&bed, "run --name again --gpu 1 --cpu 2 --memory 64Mi --upload project -- ./run.sh").exits(0);
    assert_eq!(again.text(), "ran\n");
    assert_says(again.stderr, &["the store has these 8 files", "warned\n"]);
    let task = &bed.status("again")["steps"][0]["tasks"][0];
    assert_eq!(json!([task["gpus"], task["cpuMillis"], task["memoryMiB"]]), json!([1, 2000, 64]));
    assert_says(command(&bed, "run --name again -- true").exits(3).stderr, &["there is a GpuJob again already"]);
    assert_says(command(&bed, "run -- ./absent").exits(1).stderr, &["./absent", "exited with code 127"]);
    assert_says(command(&bed, "run --memory 4096 -- true").exits(2).stderr, &["write 4096Mi"]);
    command(&bed, "run -f job.yaml --gpu 1").exits(2);

    let utf16: Vec<u8> = "\u{feff}*.log\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    bed.dir.write("project/.gitignore", utf16);
    assert_says(command(&bed, "run --upload project -- true").exits(3).stderr, &["--upload", "saved as UTF-8"]);
}

#[test]
fn a_new_upload_revives_the_failed_step_and_repeats_no_other() {
    let (bed, _controller, _server) = with_server(&[]);
    bed.dir.write("project/config", "original\n");
    let spec = "workspace: {size: 10Mi}, steps: [{name: a, script: 'MARK; echo tuned >config'},
                {name: b, script: 'MARK; cat config; python3 -c \"import main\"'}]";
    // The versions have one size, so only its time tells Python that the file has changed.
    let run = |code: u8| {
        bed.dir.write("project/main.py", format!("print('version {code}'); raise SystemExit({code})"));
        let second = jiff::Timestamp::now().as_second();
        until("the next second", || jiff::Timestamp::now().as_second() > second);
        run_manifest(&bed, "job", spec)
    };
    assert_says(run(1).exits(1).text(), &["[b] tuned", "[b] version 1"]);
    assert_says(run(2).exits(1).text(), &["[b] tuned", "[b] version 2"]);
    assert_says(run(1).exits(1).text(), &["[b] version 1"]);
    let mended = run(0).exits(0);
    assert_says(mended.text() + &mended.stderr, &["[b] version 0", "the results of a are from earlier code"]);
    assert_says(run(3).exits(3).stderr, &["nothing ran", "a new upload", "--name", "--from STEP"]);
    assert_eq!(bed.marks("job"), ["a:1", "b:1", "b:2", "b:3", "b:4"]);
    gpujob(&bed, &["run", "-f", "-", "--upload", "project", "--from", "b"], &bed.manifest("job", spec)).exits(1);
    assert_eq!(bed.ends("job", "Failed")["steps"][1]["exitCode"], 3);
    let forgetful = gpujob(&bed, &["run", "-f", "-"], &bed.manifest("job", spec));
    assert_says(forgetful.exits(3).stderr, &["this removes the upload of job"]);
}

#[test]
fn an_upload_reaches_images_and_entrypoints_and_their_user_can_list_nothing_in_the_store() {
    let Some(bed) = isolating(&[]) else { return };
    let store = bed.folder_store();
    let (_controller, _server) = (bed.controller(&[&store]), bed.server(&[&store]));
    bed.dir.write("project/sub/input", "42");
    let folder = bed.dir.path.join("store").display().to_string();
    let steps = format!(
        "steps: [{{name: a, image: busybox, script: 'cat sub/input; touch sub/input'}},
                 {{name: b, image: busybox, args: ['cat $MESOS_SANDBOX/sub/input']}},
                 {{name: c, script: 'for name in objects uploads logs; do ls {folder}/$name && exit 1; done; true'}}]"
    );
    assert_says(run_manifest(&bed, "job", &steps).exits(0).text(), &["[a] 42", "[b] 42", "Permission denied"]);
}

#[test]
fn an_upload_goes_on_after_a_cut_and_after_the_command_and_the_server_were_killed() {
    const MIB: u64 = 1 << 20;
    let (bed, _controller, mut server) = with_server(&[]);
    let data = noise(60 * MIB as usize);
    bed.dir.write("project/data", &data);
    let proxy = Proxy::tcp(bed.kube.port);
    let kubeconfig = bed.kube.kubeconfig_for(proxy.port, None);
    let compare =
        format!("--kubeconfig {kubeconfig} run --upload project -- cmp data {}/project/data", bed.dir.path.display());
    proxy.hold_after(20 * MIB);
    let mut first = gpujob_daemon(&bed, "first", &compare.split(' ').collect::<Vec<_>>());
    until("a part of it to be sent", || proxy.is_holding());
    proxy.cut();
    until("the command to notice", || first.log().contains("still trying"));
    proxy.hold_after(20 * MIB);
    until("more of it to be sent", || proxy.is_holding());
    first.kill();
    server.daemon.kill();
    proxy.cut();
    proxy.mend();
    server.daemon.start();

    eventually("the server", || bed.kube.read(testbed::SERVER_API));
    let before = proxy.passed_bytes();
    assert_says(command(&bed, &compare).exits(0).stderr, &["going on after the"]);
    assert!(proxy.passed_bytes() - before < 56 * MIB);
}

#[test]
fn a_tar_archive_that_is_sent_in_parts_runs() {
    let (bed, _controller, _server) = with_server(&[]);
    let data = bed.dir.write("project/data", noise(5 << 20));
    let archive = bed.dir.write("project.tar", "");
    let mut tar = std::process::Command::new("tar");
    testbed::run(tar.args(["-cf", &archive, "-C", "project", "data"]).current_dir(&bed.dir.path), "").unwrap();
    let upload = stored::send_archive(&bed, &archive);
    bed.submit("job", &format!("upload: '{upload}', steps: [{{name: a, script: 'cmp data {data}'}}]"));
    bed.ends("job", "Succeeded");
    until("the parts to be deleted", || files_under(&bed, "store/parts").is_empty());
}

#[test]
fn s3_holds_uploads_and_output_and_its_signatures_stay_with_the_agent() {
    let mut bed = Testbed::start(&[GPU_AGENT]);
    let s3 = S3::start(&bed.dir);
    let proxy = Proxy::tcp(s3.port);
    let [store, endpoint] = S3::flags(proxy.port);
    let controller = bed.controller(&[&store, &endpoint]);
    let server = bed.server(&[&store, &endpoint]);
    let data = bed.dir.write("project/data", noise(21 << 20));
    let printed =
        run_manifest(&bed, "job", &format!("steps: [{{name: a, script: 'cmp data {data} && cat data'}}]")).exits(0);
    assert_says(printed.stderr, &["uploaded 1 file"]);
    let nosy = "steps: [{name: a, script: 'cat ../stderr /proc/$PPID/{cmdline,environ} >&2; env >&2; exit 1'}]";
    let seen = run_manifest(&bed, "nosy", nosy).exits(1).text();
    assert!(seen.contains("GPUJOB_NAME=nosy") && !seen.contains("X-Amz-"), "{seen}");

    let wrong = format!("{}/namespaces/default/uploads", testbed::SERVER_API);
    let digest = format!("sha256:{:064}", 0);
    bed.kube
        .try_kubectl(
            &["replace", "--validate=false", "--raw", &format!("{wrong}/{digest}?part=0&size=1"), "-f", "-"],
            "x",
        )
        .unwrap();
    let request = json!({"digest": digest, "size": 1}).to_string();
    assert_says(
        bed.kube.try_kubectl(&["create", "--raw", &wrong, "-f", "-"], &request).unwrap_err(),
        &["have the digest"],
    );

    // The store answers the controller, and refuses the agent.
    let upload = bed.kube.job("job").unwrap()["spec"]["upload"].clone();
    assert_nothing_left(&bed.master);
    let first_log = controller.daemon.log();
    drop(controller);
    let refusing =
        Proxy::http(s3.port, |request| request.head.contains("X-Amz-Signature").then(|| "403 Forbidden".into()));
    let [_, refusing_endpoint] = S3::flags(refusing.port);
    let controller = bed.controller(&[&store, &refusing_endpoint, "--infrastructure-retries=0"]);
    bed.submit("refused", &format!("upload: {upload}, steps: [{{name: a, script: 'true'}}]"));
    assert_says(&bed.ends("refused", "Failed")["message"], &["upload", "403"]);
    let events = eventually("the Event", || {
        let events = bed.kube.kubectl("get events -o json");
        if events.contains("UploadExpired") { Ok(events) } else { Err(events) }
    });
    for told in
        [events, json!(bed.kube.jobs().unwrap()).to_string(), first_log, controller.daemon.log(), server.daemon.log()]
    {
        assert!(!told.contains("X-Amz-") && !told.contains("testbed-secret-key"), "{told}");
    }

    bed.agents[0].power_off();
    assert!(command(&bed, "logs job").exits(0).stdout == fs::read(data).unwrap());
    proxy.cut();
    assert_says(command(&bed, "run --upload project -- true").exits(3).stderr, &["the store cannot be used"]);
    let without_keys = format!("controller --mesos-master 127.0.0.1:1 {store} {endpoint}");
    assert_says(command(&bed, &without_keys).exits(3).stderr, &["AWS_ACCESS_KEY_ID", "--store-cloud-credentials"]);
}

#[test]
fn an_absent_store_is_named_stops_no_other_job_and_gets_the_output_when_it_is_back() {
    let (bed, controller, _server) = with_server(&[]);
    bed.dir.write("project/input", "42");
    command(&bed, "run --name first --upload project -- true").exits(0);
    let upload = bed.kube.job("first").unwrap()["spec"]["upload"].clone();
    let needing = format!("upload: {upload}, steps: [{{name: a, script: 'cat input'}}]");
    assert_nothing_left(&bed.master);
    let (store, away) = (bed.dir.path.join("store"), bed.dir.path.join("away"));
    fs::rename(&store, &away).unwrap();

    let complaint = ["the store cannot be used", "No such file or directory"];
    assert_says(command(&bed, "run --upload project -- true").exits(3).stderr, &complaint);
    bed.submit("needing", &needing);
    assert_says(&bed.shows("needing", "MissingReference")["message"], &complaint);
    assert_eq!(command(&bed, "run --name other -- echo unharmed").exits(0).text(), "unharmed\n");
    until("the Event", || bed.kube.kubectl("get events").contains("OutputNotArchived"));
    assert!(!store.exists());

    fs::rename(&away, &store).unwrap();
    bed.ends("needing", "Succeeded");
    assert_nothing_left(&bed.master);
    bed.kube.kubectl("delete gj other");
    assert_eq!(command(&bed, "logs other").exits(0).text(), "unharmed\n");

    drop(controller);
    let _without_store = bed.controller(&[]);
    bed.submit("storeless", &needing);
    assert_says(&bed.shows("storeless", "MissingReference")["message"], &["the controller has no --store"]);
}

#[test]
fn a_full_store_is_named_and_stops_no_other_job() {
    if !testbed::has_root() {
        return;
    }
    // The folder's watchdog starts first, so it never sees the mount and can remove the folder.
    let dir = Workdir::default();
    testbed::isolation::mount_small_disk(&dir.open_folder("store"), "1M");
    let bed = Testbed::start_in(dir, &[], &[GPU_AGENT]);
    let store = bed.folder_store();
    let (_controller, _server) = (bed.controller(&[&store]), bed.server(&[&store]));
    bed.dir.write("project/data", noise(2 << 20));
    assert_says(
        command(&bed, "run --upload project -- true").exits(3).stderr,
        &["the store cannot be used", "No space left"],
    );
    assert_eq!(command(&bed, "run -- head -c 2000000 /dev/urandom").exits(0).stdout.len(), 2_000_000);
    until("the Event", || bed.kube.kubectl("get events").contains("No space left"));
}

#[test]
fn a_manifest_can_create_the_namespace_of_its_upload() {
    let (bed, _controller, _server) = with_server(&[]);
    bed.dir.write("project/code", "arrived\n");
    let namespace = "---\n{apiVersion: v1, kind: Namespace, metadata: {name: new}}\n";
    let manifests = namespace.to_owned() + &bed.manifest("new/job", "steps: [{name: a, script: cat code}]");
    assert_says(
        gpujob(&bed, &["run", "-f", "-", "--upload", "project", "--logs"], &manifests).exits(0).text(),
        &["arrived"],
    );
}
