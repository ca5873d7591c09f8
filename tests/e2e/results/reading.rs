//! `cp` and `status --outputs` never pass off an outdated result as the latest.

use std::fs;

use super::copied;
use crate::harness::*;

fn assert_no_warning(ran: Ran) {
    assert!(!ran.exits(0).stderr.contains("warning"));
}

#[test]
fn an_edited_array_shows_only_its_present_indexes_while_running_cached_and_deleted() {
    let (bed, _controller, _server) = with_server(&[]);
    let submit = |values: &str| {
        let script = "echo $GPUJOB_VALUE | tee out >$GPUJOB_OUTPUTS/seen; case $GPUJOB_VALUE in held) MARK; HOLD;; bad) exit 1;; esac";
        let fields = "name: a, cache: true, artifacts: {out: out}, outputs: [seen]";
        bed.submit(
            "job",
            &format!("steps: [{{{fields}, array: {{values: [{values}], parallelism: 1}}, script: '{script}'}}]"),
        );
    };
    let seen = || {
        let rows = command(&bed, "status job --outputs -o json").exits(0).json();
        Vec::from_iter(rows.as_array().unwrap().iter().map(|row| row["outputs"]["seen"].as_str().unwrap())).join(" ")
    };
    submit("a, b");
    bed.ends("job", "Succeeded");
    submit("c, held, e, f");
    bed.await_status("job", |status| status["steps"][0]["completedIndexes"] == "0");
    bed.await_marks("job", 1);
    assert_eq!(seen(), "c");
    assert_says(command(&bed, "cp job:out running --all").exits(0).stderr, &["left out indexes 2-3 of a"]);
    bed.release("job");
    bed.ends("job", "Succeeded");

    submit("a, b");
    assert_eq!(bed.ends("job", "Succeeded")["steps"][0]["reason"], "Cached");
    assert_eq!(seen(), "a b");
    assert_no_warning(command(&bed, "cp job:out cached --all"));
    assert_eq!(files_under(&bed, "cached"), ["0/out", "1/out"]);
    command(&bed, "cp job:out . --index 3").exits(3);
    assert_says(command(&bed, "status job").exits(0).text(), &["(cached)", "the result of a of the job job"]);
    assert_says(command(&bed, "logs job").exits(0).stderr, &["a did not run"]);

    submit("g, bad");
    bed.ends("job", "Failed");
    assert_nothing_left(&bed.master);
    bed.kube.kubectl("delete gj job");
    assert_eq!(seen(), "g");
    assert_says(command(&bed, "cp job:out deleted --all").exits(0).stderr, &["left out index 1 of a"]);
    assert_eq!(files_under(&bed, "deleted"), ["0/out"]);
}

#[test]
fn a_file_is_waited_for_while_its_agent_is_away_and_is_called_old_after_a_retry() {
    let (mut bed, _controller, _server) = with_server(&[]);
    bed.submit(
        "job",
        "steps: [{name: pretrain, artifacts: {model: model},
                  script: 'echo first >model; test $GPUJOB_ATTEMPT = 1 || { MARK; HOLD; exit 1; }'},
                 {name: tune, artifacts: {score: score}, script: 'echo tuned >model; echo 1 >score'}]",
    );
    bed.ends("job", "Succeeded");
    assert_nothing_left(&bed.master);
    bed.agents[0].daemon.kill();
    assert_no_warning(command(&bed, "cp job:score ."));
    let copies = [("one", "job:model"), ("whole", "job")].map(|(to, from)| gpujob_daemon(&bed, to, &["cp", from, to]));
    until("both copies to wait", || copies.iter().all(|copy| copy.log().contains("still trying")));
    bed.agents[0].daemon.start();
    until("both copies to end", || copies.iter().all(|copy| copy.log().contains("copied")));
    assert_eq!([copied(&bed, "one"), copied(&bed, "whole/model")], ["tuned\n", "tuned\n"]);

    bed.patch("job", json!({"retryId": "again", "retryFrom": "pretrain"}));
    bed.await_marks("job", 1);
    assert_says(command(&bed, "cp job:model .").exits(0).stderr, &["warning", "tune are from before the last edit"]);
    bed.release("job");
    bed.ends("job", "Failed");
    assert_nothing_left(&bed.master);
    bed.kube.kubectl("delete gj job");
    bed.agents[0].power_off();
    fs::remove_file(bed.dir.path.join("score")).unwrap();
    let ran = command(&bed, "cp job:score . --step tune").exits(0);
    assert_says(ran.stderr, &["warning", "from run 1", "pretrain ran again afterwards (attempt 2)"]);
}
