//! Output through the server: followed live, and read from the store.

use std::fs::{self, File};
use std::time::{Duration, Instant, SystemTime};

use crate::harness::*;

fn numbers(text: &str) -> Vec<u32> {
    text.lines().filter_map(|line| line.parse().ok()).collect()
}

#[test]
fn following_outlasts_the_api_servers_request_timeout_and_restarts_of_the_server_with_every_byte_once() {
    let bed = Testbed::start_with_own_api_server(&["--request-timeout=8s"], &[GPU_AGENT]);
    let store = bed.folder_store();
    let _controller = bed.controller(&[&store]);
    let mut server = bed.server(&[&store]);
    let count = "n=0; until test -e @DIR/job.released; do seq $((n + 1)) $((n + 500)); n=$((n + 500)); sleep 0.2; done; echo $n >@DIR/last";
    bed.submit("job", &format!("steps: [{{name: a, script: '{count}'}}]"));
    let mut follower = gpujob_daemon(&bed, "follower", &["logs", "job", "-f"]);
    let await_more = |follower: &testbed::Daemon| {
        let before = numbers(&follower.log()).len();
        until("more output", || numbers(&follower.log()).len() > before);
    };
    await_more(&follower);
    assert!(command(&bed, "logs job --tail 2").exits(0).text().lines().count() <= 2);
    bed.kube.await_request_timeout();
    await_more(&follower);

    server.daemon.kill();
    until("the follower to notice", || follower.log().contains("still trying"));
    server.daemon.start();
    await_more(&follower);
    // The rest can come only from the archive, which is written while the server is away.
    server.daemon.kill();
    bed.release("job");
    bed.ends("job", "Succeeded");
    assert_nothing_left(&bed.master);
    fs::remove_dir_all(bed.agents[0].folder.join("work/slaves")).unwrap();
    server.daemon.start();
    assert!(follower.wait().success());
    // A read can end in the middle of a line, and a note then lands there.
    let log = follower.log();
    let output: String =
        log.split_inclusive('\n').skip(1).map(|line| line.split("the gpujob server").next().unwrap()).collect();
    let last: u32 = bed.file("last").trim().parse().unwrap();
    assert!(output == (1..=last).map(|number| format!("{number}\n")).collect::<String>());
}

#[test]
fn stderr_is_stored_once_in_the_sandbox_and_compressed_in_the_store() {
    const BYTES: usize = 50_000_000;
    let (mut bed, _controller, _server) = with_server(&[]);
    let script = format!(
        "seq -f \"step %.0f of the run: the loss is finite\" 2000000 >@DIR/text; head -c {BYTES} @DIR/text >&2"
    );
    bed.submit("job", &format!("steps: [{{name: a, script: '{script}; echo done'}}]"));
    bed.ends("job", "Succeeded");
    assert_nothing_left(&bed.master);
    until("the archive", || files_under(&bed, "store/logs").iter().any(|name| !name.contains('#')));
    let bytes_under = |folder: &str| -> usize {
        // A sandbox also has the executor's program.
        let own = files_under(&bed, folder).into_iter().filter(|name| !name.ends_with("executor"));
        own.map(|name| bed.dir.path.join(folder).join(name).symlink_metadata().unwrap().len() as usize).sum()
    };
    let in_sandbox = bytes_under(bed.agents[0].folder.join("work/slaves").to_str().unwrap());
    let in_store = bytes_under("store/logs");
    assert!((BYTES..BYTES + BYTES / 20).contains(&in_sandbox) && in_store < BYTES / 5, "{in_sandbox} {in_store}");

    bed.agents[0].power_off();
    assert!(command(&bed, "logs job --stderr").exits(0).stdout == bed.file("text").as_bytes()[..BYTES]);
    assert_eq!(command(&bed, "logs job").exits(0).text(), "done\n");
}

#[test]
fn an_index_is_readable_after_a_crash_and_after_its_agent_and_its_job_are_gone() {
    assert_index_7_outlives_everything(60);
}

#[test]
#[ignore = "takes four minutes"]
fn index_7_of_2000_is_readable_after_its_agent_and_its_job_are_gone() {
    assert_index_7_outlives_everything(2000);
}

fn assert_index_7_outlives_everything(count: u32) {
    // By the end the master has forgotten the first half, as it has by default with 2,000.
    let remembered = (count / 2).to_string();
    let mut bed = Testbed::start_in(
        Workdir::default(),
        &[("MESOS_MAX_COMPLETED_TASKS_PER_FRAMEWORK", &remembered)],
        &[CPU_AGENT],
    );
    let flag = bed.folder_store();
    let (mut controller, _server) = (bed.controller(&[&flag]), bed.server(&[&flag]));
    // The first indexes end while the store is away, so the controller dies with their output still to archive.
    let (store, away) = (bed.dir.path.join("store"), bed.dir.path.join("away"));
    fs::rename(&store, &away).unwrap();
    let script = "echo out $GPUJOB_INDEX:$GPUJOB_ATTEMPT; echo err >&2; test $GPUJOB_INDEX:$GPUJOB_ATTEMPT != 7:1";
    bed.submit(
        "sweep",
        &format!(
            "steps: [{{name: a, array: {{count: {count}, parallelism: 12}}, resources: {{cpu: 100m, memory: 32Mi}},
                       retries: {{limit: 1, backoffSeconds: 0}}, command: [sh, -c, '{script}']}}]"
        ),
    );
    let done_up_to = |status: &serde_json::Value| {
        status["steps"][0]["completedIndexes"].as_str()?.split(',').next()?.strip_prefix("0-")?.parse::<u32>().ok()
    };
    bed.await_status("sweep", |status| done_up_to(status) >= Some(30));
    controller.daemon.kill();
    fs::rename(&away, &store).unwrap();
    controller.daemon.start();
    bed.ends("sweep", "Succeeded");
    assert_nothing_left(&bed.master);

    bed.agents[0].power_off();
    assert_eq!(command(&bed, "logs sweep a --index 7").exits(0).text(), "out 7:2\n");
    bed.kube.kubectl("delete gj sweep");
    for (flags, output) in [
        ("--index 7", "out 7:2\n"),
        ("a --index 7 --attempt 1", "out 7:1\n"),
        ("a --index 59 --tail 1", "out 59:1\n"),
        ("a --index 7 --both --tail 0", ""),
    ] {
        assert_eq!(command(&bed, &format!("logs sweep {flags}")).exits(0).text(), output, "{flags}");
    }
    let expected: String =
        (0..count).map(|index| format!("[a/{index}] out {index}:{}\n", 1 + u8::from(index == 7))).collect();
    assert!(command(&bed, "logs sweep --all").exits(0).text() == expected);
    assert_says(command(&bed, "logs sweep a --index 2000").exits(3).stderr, &["the archive has none of that"]);
    assert_says(command(&bed, "logs never").exits(3).stderr, &["there is no GpuJob never"]);
}

#[test]
fn every_index_is_followed_with_its_prefix_with_a_server_and_without() {
    let (bed, _controller, _server) = with_server(&[]);
    let script = "echo begin; if test $GPUJOB_INDEX = 0; then HOLD; fi; printf \"\\033[2Jend\"; echo err >&2";
    let manifest =
        bed.manifest("job", &format!("steps: [{{name: a, array: {{count: 20, parallelism: 4}}, script: '{script}'}}]"));
    let mut runner = gpujob_daemon(&bed, "runner", &["run", "--logs", "-f", &bed.dir.write("job.yaml", manifest)]);
    until("the first index", || runner.log().contains("[a/0] begin"));
    let mut followers = [&["logs", "job", "--all", "-f"][..], &["logs", "job", "--all", "-f", "--direct"]]
        .map(|arguments| gpujob_daemon(&bed, &format!("follower-{}", arguments.len()), arguments));
    until("output of the index that runs", || followers.iter().all(|follower| follower.log().contains("[a/0] begin")));
    bed.release("job");
    let mut expected: Vec<String> =
        (0..20).flat_map(|index| ["begin", "end"].map(|word| format!("[a/{index}] {word}"))).collect();
    expected.sort();
    for follower in &mut followers {
        assert!(follower.wait().success(), "{}", follower.log());
        let mut lines: Vec<String> = follower.log().lines().map(Into::into).collect();
        lines.sort();
        assert_eq!(lines, expected);
    }
    assert!(runner.wait().success());
    assert_eq!((runner.log().matches("] begin").count(), runner.log().matches("err").count()), (20, 20));
    assert_eq!(command(&bed, "logs job --all --stderr").exits(0).text().matches("] err\n").count(), 20);
}

#[test]
fn what_no_job_has_named_for_the_retention_time_is_deleted_and_nothing_else() {
    let (bed, _controller, mut server) = with_server(&[]);
    let mut uploads = Vec::new();
    for name in ["kept", "deleted", "cron", "resent"] {
        bed.dir.write(&format!("{name}/file"), name);
        command(&bed, &format!("run --name {name} --upload {name} -- cat file")).exits(0);
        uploads.push(bed.kube.job(name).unwrap()["spec"]["upload"].as_str().unwrap().to_owned());
    }
    let template = json!({"spec": {"upload": uploads[2], "steps": [{"name": "a", "script": "true"}]}});
    let spec = json!({"schedule": "@yearly", "suspend": true, "jobTemplate": template});
    bed.kube.apply(
        &json!({"apiVersion": "gpujob.dev/v1", "kind": "GpuCronJob", "metadata": {"name": "cron"}, "spec": spec})
            .to_string(),
    );
    assert_nothing_left(&bed.master);
    bed.kube.kubectl("delete gj deleted cron resent");
    let foreign = bed.dir.write("store/uploads/notes.txt", "");
    let abandoned = bed.dir.write("store/parts/default.abc.1", "");

    let mut look_after_days = |days: u64| {
        let set_age = |folder: &str, days: u64| {
            for name in files_under(&bed, folder) {
                let file = File::open(bed.dir.path.join(folder).join(name)).unwrap();
                file.set_modified(SystemTime::now() - Duration::from_secs(days * 24 * 3600)).unwrap();
            }
        };
        set_age("store", days);
        let looks = |server: &Server| server.daemon.log().matches("looked for expired").count();
        let before = looks(&server);
        server.daemon.kill();
        server.daemon.start();
        until("the server to look", || looks(&server) > before);
        eventually("the server", || bed.kube.read(testbed::SERVER_API));
        // What is older than its namespace is not that namespace's.
        set_age("store/objects", 0);
        set_age("store/logs", 0);
        let stored = files_under(&bed, "store/objects").join(" ");
        Vec::from_iter(uploads.iter().map(|digest| stored.contains(digest.trim_start_matches("sha256:"))))
    };
    // However old they are, the time counts from the first look that finds them unused.
    assert_eq!(look_after_days(400), [true; 4]);
    assert_eq!(look_after_days(29), [true; 4]);
    assert_eq!(command(&bed, "logs deleted").exits(0).text(), "deleted");
    command(&bed, "run --name briefly --upload resent -- true").exits(0);
    bed.kube.kubectl("delete gj briefly");
    assert_nothing_left(&bed.master);
    assert_eq!(look_after_days(31), [true, false, true, true]);
    command(&bed, "logs deleted").exits(3);
    assert!(files_under(&bed, "store/logs").iter().any(|name| name.starts_with("default/kept/")));
    assert_eq!([foreign, abandoned].map(|path| fs::exists(path).unwrap()), [true, false]);
}

#[test]
#[ignore = "runs 300 tasks; the archiver's own tests check the same rule in no time"]
fn an_agent_that_does_not_answer_keeps_no_other_namespace_from_the_archive() {
    let mut bed = Testbed::start(&[CPU_AGENT]);
    let flag = bed.folder_store();
    let _controller = bed.controller(&[&flag]);
    let (store, away) = (bed.dir.path.join("store"), bed.dir.path.join("away"));
    let array = |count: u32| {
        format!(
            "steps: [{{name: a, array: {{count: {count}, parallelism: 8}}, resources: {{cpu: 100m, memory: 32Mi}}, command: [echo]}}]"
        )
    };
    fs::rename(&store, &away).unwrap();
    bed.submit("stuck", &array(100));
    bed.ends("stuck", "Succeeded");
    bed.add_agent(CPU_AGENT);
    command(&bed, &format!("cordon {} --mesos-master {}", bed.agents[0].address(), bed.master.address())).exits(0);
    bed.agents[0].daemon.pause();
    fs::rename(&away, &store).unwrap();

    bed.kube.kubectl("create namespace other");
    bed.submit("other/job", &array(200));
    bed.ends("other/job", "Succeeded");
    let (end, at_end) = (Instant::now(), files_under(&bed, "store/logs/other").len());
    until("its archives", || files_under(&bed, "store/logs/other").len() == 200);
    eprintln!("{at_end} of 200 were archived when the job ended, and all {:?} later", end.elapsed());
    assert!(at_end >= 180 && files_under(&bed, "store/logs/default").is_empty());
}
