//! What a step leaves in its sandbox hangs no agent, and shows nothing of other users' files.

use crate::harness::*;

#[test]
fn a_pipe_in_the_place_of_a_log_or_an_output_is_never_opened() {
    let (bed, _controller, _server) = with_server(&[]);
    let swap = "cd $MESOS_SANDBOX; mkfifo pipe; ln -s pipe link; rm ../stdout ../stderr ../.gpujob.task/log;
                mkfifo ../stdout ../.gpujob.task/log; ln -s $PWD/pipe ../stderr; ln -s /dev/zero ../.gpujob.task/both";
    bed.submit("live", &format!("steps: [{{name: a, script: 'echo begin; HOLD; {swap}; MARK; sleep 999'}}]"));
    let mut follower = gpujob_daemon(&bed, "follower", &["logs", "live", "-f"]);
    until("the first line", || follower.log().contains("begin"));
    // A swap between a listing and its read cannot be seen, so the follower makes no request meanwhile.
    follower.pause();
    assert_eq!(command(&bed, "logs live").exits(0).text(), "begin\n");
    bed.release("live");
    bed.await_marks("live", 1);
    follower.resume();
    until("the follower to refuse it", || {
        follower.log().contains("replaced .gpujob.task/log with what is no plain file")
    });
    for line in
        ["logs live", "logs live --stderr", "logs live --mesos-stderr", "logs live --both", "logs live --direct"]
    {
        assert_says(command(&bed, line).exits(3).stderr, &["no plain file"]);
    }
    for name in ["pipe", "link"] {
        assert_says(command(&bed, &format!("cp live:{name} .")).exits(3).stderr, &["no file or folder"]);
    }
    bed.kube.kubectl("delete gj live");

    // The executor reads a finished task's outputs, and the controller both tasks' files for the archive.
    bed.submit("failed", &format!("steps: [{{name: a, script: '{swap}; exit 1'}}]"));
    bed.submit(
        "output",
        &format!("steps: [{{name: a, outputs: [x], script: '{swap}; ln -s $PWD/pipe $GPUJOB_OUTPUTS/x'}}]"),
    );
    for job in ["failed", "output"] {
        bed.ends(job, "Failed");
    }
    assert_nothing_left(&bed.master);
    assert_eq!(command(&bed, "run --direct -- echo unharmed").exits(0).text(), "unharmed\n");
}

#[test]
fn a_link_shows_neither_the_size_nor_the_time_of_another_users_file() {
    if !testbed::has_root() {
        return;
    }
    let (bed, _controller, _server) = with_server(&[]);
    let theirs = bed.dir.write("theirs", noise(12_345));
    std::os::unix::fs::chown(&theirs, Some(1), Some(1)).unwrap();
    bed.submit("job", &format!("steps: [{{name: a, script: 'echo own >a; ln -s {theirs} link'}}]"));
    bed.ends("job", "Succeeded");
    let listing = command(&bed, "ls job -o json").exits(0).json();
    let entry = |name: &str| listing.as_array().unwrap().iter().find(|entry| entry["path"] == name).unwrap().clone();
    let link = entry("link");
    assert_eq!(json!([link["kind"], link["size"], link["modified"], entry("a")["size"]]), json!(["link", 0, 0, 4]));
}
