//! A Unix user serves one namespace.

use crate::harness::*;

fn controller(bed: &Testbed, flags: &[&str]) -> Controller {
    Controller::start_without_trust(&bed.dir, &bed.kube.kubeconfig, &bed.master.address(), flags)
}

const JOB: &str = "steps: [{name: a, script: MARK}]";

#[test]
fn a_second_namespace_waits_until_it_is_trusted_even_after_the_first_has_no_job() {
    let bed = Testbed::start(&[CPU_AGENT]);
    quota(&bed, "other", "");
    let mut first = controller(&bed, &[]);
    run_another_job(&bed, "first");
    bed.kube.kubectl("delete gj first");
    first.daemon.kill();

    bed.submit("other/second", JOB);
    let mut second = controller(&bed, &[]);
    let message = &bed.shows("other/second", "SharedUser")["message"];
    assert_says(message, &["nobody serves the namespace default", "--task-user other=USER"]);
    assert_says(message, &["--trusted-namespaces default,other"]);
    run_another_job(&bed, "third");
    assert!(bed.marks("second").is_empty());
    second.daemon.terminate();

    let _trusting = controller(&bed, &["--trusted-namespaces=default,other"]);
    bed.ends("other/second", "Succeeded");
}

#[test]
fn tasks_that_shared_a_user_before_carry_on_and_the_user_stays_with_the_oldest_job() {
    let bed = Testbed::start(&[CPU_AGENT]);
    quota(&bed, "other", "");
    let mut trusting = bed.controller(&[]);
    let two_steps = "steps: [{name: a, script: 'MARK; HOLD'}, {name: b, script: MARK}]";
    bed.submit("other/old", two_steps);
    bed.await_marks("old", 1);
    let second = jiff::Timestamp::now().as_second();
    until("the next second", || jiff::Timestamp::now().as_second() > second);
    bed.submit("young", two_steps);
    bed.await_marks("young", 1);
    trusting.daemon.terminate();

    let _controller = controller(&bed, &[]);
    bed.release("young");
    assert_eq!(bed.shows("young", "SharedUser")["name"], "b");
    bed.release("old");
    bed.ends("other/old", "Succeeded");
    assert_eq!(bed.marks("young"), ["a:1"]);
}

#[test]
fn each_namespace_can_run_as_the_user_of_its_name() {
    let Some(bed) = crate::containers::isolating(&[]) else { return };
    let _controller = controller(&bed, &["--task-user={namespace}"]);
    for user in ["daemon", "bin", "root"] {
        quota(&bed, user, "");
        bed.submit(&format!("{user}/job"), "steps: [{name: a, script: 'id -un >@DIR/$GPUJOB_NAMESPACE'}]");
    }
    for user in ["daemon", "bin"] {
        bed.ends(&format!("{user}/job"), "Succeeded");
        assert_eq!(bed.file(user).trim(), user);
    }
    assert_eq!(bed.ends("root/job", "Failed")["steps"][0]["reason"], "UnknownUser");
}

#[test]
fn a_new_namespace_does_not_get_the_user_of_a_deleted_one_by_its_name() {
    let bed = Testbed::start(&[CPU_AGENT]);
    bed.kube.kubectl("create namespace team");
    let mut first = controller(&bed, &[]);
    run_another_job(&bed, "team/old");
    use_name_again(&bed, "team");
    bed.submit("team/new", JOB);
    let message = &bed.shows("team/new", "SharedUser")["message"];
    assert_says(
        message,
        &["serves the namespace team (deleted)", "--task-user team=USER", "--trusted-namespaces team"],
    );
    first.daemon.terminate();
    let _trusting = controller(&bed, &["--trusted-namespaces=team"]);
    bed.ends("team/new", "Succeeded");
}
