//! `gpujob storage`

use testbed::SERVER_API;

use crate::chart::helm;
use crate::harness::*;

/// The kubeconfig of an account that has these roles of the chart's in the namespace `team`.
fn user_with(bed: &Testbed, name: &str, roles: &[&str]) -> String {
    bed.kube.kubectl(&format!("-n team create serviceaccount {name}"));
    let all_roles = bed.kube.kubectl("get clusterrole -o name");
    for role in roles {
        let found = all_roles.lines().find(|line| line.contains("gpujob") && line.ends_with(&format!(":{role}")));
        let (_, found) = found.unwrap().split_once('/').unwrap();
        bed.kube.kubectl(&format!(
            "-n team create rolebinding {name}-{role} --clusterrole={found} --serviceaccount=team:{name}"
        ));
    }
    bed.kube.kubeconfig_for(bed.kube.port, Some(bed.kube.kubectl(&format!("-n team create token {name}")).trim()))
}

#[test]
fn deleting_a_deleted_jobs_results_lets_a_step_that_waits_for_the_quota_finish() {
    let bed = Testbed::start(&[GPU_AGENT]);
    assert_says(command(&bed, "storage").exits(3).stderr, &["needs the gpujob server"]);
    let store = bed.folder_store();
    let (_controller, _server) = (bed.controller(&[&store]), bed.server(&[&store]));
    quota(&bed, "team", "storage: 5Mi");
    bed.kube.apply(
        &helm(&bed, "template gpujob CHART -n team --set mesos.master=127.0.0.1:1 --show-only templates/rbac.yaml")
            .unwrap(),
    );
    let (viewer, editor) = (user_with(&bed, "viewer", &["view"]), user_with(&bed, "editor", &["view", "edit"]));
    let storage = |user: &str, flags: &str| {
        gpujob_as(user, &bed, &Vec::from_iter(format!("-n team storage {flags}").split_whitespace()), "")
    };
    let spec = "steps: [{name: a, artifacts: {a: small, b: large},
                         script: 'MARK; head -c 100000 /dev/urandom >small; head -c 3000000 /dev/urandom >large'}]";
    bed.submit("team/first", spec);
    bed.ends("team/first", "Succeeded");
    bed.submit("team/second", spec);
    until("the quota to stop the save", || {
        bed.kube.kubectl("-n team get events").contains("free room with gpujob storage")
    });

    let usage = storage(&viewer, "-o json").exits(0).json();
    let first = &usage["jobs"][0];
    assert_eq!(json!([usage["quotaBytes"], first["name"], first["exists"]]), json!([5 << 20, "first", true]));
    // The small artifact would fit, but a save writes nothing unless all of it does.
    assert_eq!(usage["otherBytes"], 0, "{usage}");
    assert_says(storage(&editor, "--delete first --yes").exits(3).stderr, &["delete the job first"]);
    let post = ["create", "--raw", &format!("{SERVER_API}/namespaces/team/storage"), "-f", "-"];
    let refusal = bed.kube.try_kubectl(&post, &json!({"jobs": [first["uid"]]}).to_string()).unwrap_err();
    assert_says(refusal, &["delete the job first"]);
    assert_eq!(storage(&editor, "--deleted --cache --uploads -o json").exits(0).json()["freedBytes"], 0);

    bed.kube.kubectl("-n team delete gj first");
    assert_says(storage(&viewer, "").exits(0).text(), &["of the 5.00 MiB", "first  2.96 MiB  deleted"]);
    assert_says(storage(&viewer, "--delete first --yes").exits(3).stderr, &["Forbidden"]);
    assert_says(storage(&editor, "--delete first").exits(3).stderr, &["the deleted job first (2.96 MiB)", "add --yes"]);
    let freed = storage(&editor, "--delete first --yes -o json").exits(0).json();
    assert_eq!(freed["freedBytes"], first["bytes"]);
    bed.ends("team/second", "Succeeded");
    assert_eq!(bed.marks("second"), ["a:1"]);
    assert_eq!(storage(&viewer, "-o json").exits(0).json()["jobs"].as_array().unwrap().len(), 1);
}
