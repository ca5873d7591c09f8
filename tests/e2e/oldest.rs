//! The tests that lean most on the API server, again on the oldest Kubernetes that is supported.

use testbed::{OLDEST_KUBERNETES, use_oldest_kubernetes};

use crate::harness::*;
use crate::{bad_input, chart, kubernetes, released, validate, workspaces};

#[test]
fn the_crds_install_and_the_chart_and_the_readme_state_the_version() {
    use_oldest_kubernetes();
    let bed = Testbed::start(&[]);
    assert_says(&bed.kube.read("/version").unwrap()["gitVersion"], &[&format!("v{OLDEST_KUBERNETES}.")]);
    bed.kube.kubectl("delete crd --all");
    bed.kube.try_kubectl(&["apply", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/crds")], "").unwrap();
    assert_says(include_str!("../../README.md"), &[&format!("Kubernetes {OLDEST_KUBERNETES} or later")]);
    let refusal = chart::helm(&bed, "template CHART --set mesos.master=x --kube-version 1.28.9").unwrap_err();
    assert_says(refusal, &[&format!(">={OLDEST_KUBERNETES}.0")]);
}

#[test]
fn bad_input_is_refused() {
    use_oldest_kubernetes();
    bad_input::the_api_server_refuses_what_it_can_tell_is_wrong();
}

#[test]
fn validate_agrees_with_the_api_server() {
    use_oldest_kubernetes();
    validate::assert_the_api_servers_verdicts(&Testbed::start(&[]));
}

#[test]
fn the_chart_works() {
    use_oldest_kubernetes();
    chart::the_chart_installs_upgrades_and_uninstalls_and_its_permissions_suffice();
}

#[test]
fn released_objects_are_kept_whole() {
    use_oldest_kubernetes();
    released::todays_crds_keep_every_field_of_a_released_object();
}

#[test]
fn an_outdated_crd_loses_no_task() {
    use_oldest_kubernetes();
    kubernetes::a_task_that_an_outdated_crd_hides_is_neither_killed_nor_repeated();
}

#[test]
fn the_readme_example_runs() {
    use_oldest_kubernetes();
    workspaces::the_readme_example_does_each_piece_of_work_once_through_reapplying_and_a_restart();
}
