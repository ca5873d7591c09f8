//! Jobs in every phase and of every kind that commit 02203ac has, and what must be true of them after an upgrade.

use testbed::until;

use crate::cluster::Cluster;

/// The jobs whose tasks run through the upgrade, and how many they have.
const UNDER_WAY: [(&str, usize); 6] =
    [("running", 1), ("printing", 1), ("array", 30), ("nodes", 2), ("volume", 1), ("shared", 1)];

/// No controller may run yet, since its first write of the cron job's status could undo the patch.
pub fn submit(cluster: &Cluster) {
    cluster.bed.kube.apply(&cluster.fill_in(include_str!("first_release.yaml")));
    // The latest New Year's Day then counts as a missed run.
    cluster.bed.kube.kubectl(
        r#"patch gcj yearly --subresource=status --type=merge -p {"status":{"lastScheduleTime":"2020-01-01T00:00:00Z"}}"#,
    );
}

/// Returns how many tasks stay running.
pub fn await_rest(cluster: &Cluster) -> usize {
    let kube = &cluster.bed.kube;
    until("the step that is to be suspended", || cluster.marks().contains(&"suspended/second//1".into()));
    kube.kubectl(r#"patch gj suspended --type=merge -p {"spec":{"suspend":true}}"#);
    for (name, phase) in [
        ("succeeded", "Succeeded"),
        ("failed", "Failed"),
        ("invalid", "Failed"),
        ("pending", "Pending"),
        ("suspended", "Suspended"),
        ("nodes", "Running"),
    ] {
        cluster.await_phase(name, phase);
    }
    for name in ["running", "volume", "shared"] {
        cluster.await_job(name, |job| job["status"]["steps"][1]["phase"] == "Running");
    }
    cluster.await_job("array", |job| {
        job["status"]["message"] == "first: 3 of 40 indexes succeeded, 1 failed, 30 under way"
    });
    for (name, _) in UNDER_WAY {
        cluster.await_job(name, |job| job["metadata"]["finalizers"].is_array());
    }
    until("the cron job's run", || !kube.kubectl("get gcj yearly -o jsonpath={.status.lastSuccessfulTime}").is_empty());
    UNDER_WAY.iter().map(|(_, count)| count).sum()
}

/// Returns the marks that the jobs must have left.
pub fn finish(cluster: &Cluster) -> Vec<String> {
    let kube = &cluster.bed.kube;
    kube.kubectl(r#"patch gj suspended --type=merge -p {"spec":{"suspend":false}}"#);
    for name in ["succeeded", "pending", "suspended", "array", "nodes", "volume", "shared"] {
        cluster.await_phase(name, "Succeeded");
    }
    let failed = cluster.await_phase("running", "Failed");
    assert_eq!(failed["status"]["steps"][1]["logTail"], "gave up with ***");

    let cron_run = kube.kubectl("get gj -l from=yearly -o jsonpath={.items[*].metadata.name}");
    let mut marks = vec![format!("{cron_run}/first//1")];
    marks.extend((0..40).map(|index| format!("array/first/{index}/1")));
    let others = "succeeded/first//1 succeeded/values/0/1 succeeded/values/1/1
        failed/first//1 failed/first//2 failed/tidy//1
        pending/first//1
        suspended/first//1 suspended/second//1 suspended/second//2
        running/first//1 running/second//1
        printing/first//1
        nodes/first/0/1 nodes/first/1/1
        volume/first//1 volume/second//1 volume/third//1
        shared/first//1 shared/second//1 shared/third//1";
    marks.extend(others.split_whitespace().map(String::from));
    marks
}
