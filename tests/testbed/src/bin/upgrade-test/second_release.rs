//! What commit 188dff8 added, and what must be true of it after an upgrade.

use serde_json::Value;
use testbed::until;

use crate::cluster::Cluster;

/// The jobs whose tasks run through the upgrade, besides the service's replicas, and how many they have.
const UNDER_WAY: [(&str, usize); 3] = [("workflow", 4), ("groups", 3), ("team/neighbour", 1)];
const REPLICAS: usize = 2;

const MENDED: &str = "---
{apiVersion: gpujob.dev/v1, kind: GpuJob, metadata: {name: mended}, spec: {workspace: {size: 10Mi},
 steps: [{name: first, script: MARK}, {name: second, script: 'MARK; sh -e train.sh'}]}}";
/// It changes a file of its own upload and writes another, and then fails.
const FAULTY_CODE: &str = "echo 900 >checkpoint; echo 0.5 >loss; echo faulty code; exit 3";
const MENDED_CODE: &str = "echo mended code; cat checkpoint loss";
/// It waits for an agent until after the upgrade.
const UPLOADED: &str = "---
{apiVersion: gpujob.dev/v1, kind: GpuJob, metadata: {name: uploaded}, spec: {upload: DIGEST,
 steps: [{name: first, script: 'MARK; grep faulty train.sh', agentSelector: {gpu_model: h100}}]}}";

pub fn submit(cluster: &Cluster) {
    let bed = &cluster.bed;
    bed.kube.apply(&cluster.fill_in(include_str!("second_release.yaml")));
    bed.dir.write("mended.yaml", cluster.fill_in(MENDED));
    bed.dir.write("project/train.sh", FAULTY_CODE);
    bed.dir.write("project/checkpoint", "10\n");
    let ran = cluster.gpujob("run -f mended.yaml --upload project");
    assert_eq!(ran.status.code(), Some(1), "{ran:?}");
    let digest = bed.kube.kubectl("get gj mended -o jsonpath={.spec.upload}");
    bed.kube.apply(&cluster.fill_in(UPLOADED).replace("DIGEST", &format!("'{digest}'")));
}

/// Returns how many tasks stay running.
pub fn await_rest(cluster: &Cluster) -> usize {
    let kube = &cluster.bed.kube;
    for (name, count) in UNDER_WAY {
        cluster.await_job(name, |job| started_tasks(job) == count && job["metadata"]["finalizers"].is_array());
    }
    cluster.await_phase("uploaded", "Pending");
    kube.kubectl("wait gs model --for=condition=Ready --timeout=300s");

    cluster.await_phase("deleted", "Succeeded");
    until("the use of a GPU to be stored", || gpu_seconds(cluster) > 0);
    // The controller acknowledges a task's end only once the output is archived.
    until("the archives", || cluster.bed.master.tasks().iter().all(|task| task["state"] == "TASK_RUNNING"));
    kube.kubectl("delete gj deleted");
    UNDER_WAY.iter().map(|(_, count)| count).sum::<usize>() + REPLICAS
}

/// Counts the tasks that have started and not ended.
fn started_tasks(job: &Value) -> usize {
    let steps = job["status"]["steps"].as_array().into_iter().flatten();
    let running_steps = steps.filter(|step| step["phase"] == "Running");
    let tasks = running_steps.flat_map(|step| step["tasks"].as_array().into_iter().flatten());
    tasks.filter(|task| task["startTime"].is_string()).count()
}

/// What the history has for the default namespace, over all days and models.
fn gpu_seconds(cluster: &Cluster) -> u64 {
    let Ok(map) = cluster.bed.kube.read("/api/v1/namespaces/default/configmaps/gpujob-history") else { return 0 };
    let history: Value = serde_json::from_str(map["data"]["history.json"].as_str().unwrap()).unwrap();
    let days = history["gpuSeconds"].as_object().into_iter().flat_map(|days| days.values());
    days.filter_map(|day| day["default"].as_object()).flat_map(|models| models.values()).filter_map(Value::as_u64).sum()
}

/// Returns the marks that the jobs must have left.
pub fn finish(cluster: &mut Cluster) -> Vec<String> {
    // The neighbour's running task has carried on. Its next step needs the changelog's step for a shared Unix user.
    cluster.await_job("team/neighbour", |job| job["status"]["steps"][1]["reason"] == "SharedUser");
    cluster.start_daemons(&["--trusted-namespaces=default,team"]);

    let kube = &cluster.bed.kube;
    for name in ["workflow", "groups", "team/neighbour", "uploaded"] {
        cluster.await_phase(name, "Succeeded");
    }
    assert_eq!(printed(cluster, "logs deleted"), "archived\n");
    assert!(printed(cluster, "logs deleted --stderr").lines().any(|line| line == "warned"));
    assert!(["archived\nwarned\n", "warned\narchived\n"].contains(&printed(cluster, "logs deleted --both").as_str()));
    assert_eq!(printed(cluster, "logs mended second"), "faulty code\n");
    mend_with_a_new_upload(cluster);
    kube.kubectl("wait gs model --for=condition=Ready --timeout=300s");

    let replicas = kube.kubectl("get gj -l gpujob.dev/service=model -o jsonpath={.items[*].metadata.name}");
    let mut marks: Vec<String> = replicas.split(' ').map(|replica| format!("{replica}/serve//1")).collect();
    let others = "workflow/split//1 workflow/align/0/1 workflow/align/1/1 workflow/infer/0/1 workflow/infer/1/1
        workflow/tables/0/1 workflow/baseline//1 workflow/report//1
        groups/first//1 groups/first//1 groups/first//1
        neighbour/first//1 neighbour/second//1
        deleted/first//1 uploaded/first//1
        mended/first//1 mended/second//1 mended/second//2";
    marks.extend(others.split_whitespace().map(String::from));
    marks
}

/// The release kept no record of what its upload wrote. Even so the code must be replaced, and the step's files kept.
fn mend_with_a_new_upload(cluster: &Cluster) {
    cluster.bed.dir.write("project/train.sh", MENDED_CODE);
    cluster.bed.dir.write("project/checkpoint", "20\n");
    printed(cluster, "run -f mended.yaml --upload project");
    assert_eq!(printed(cluster, "logs mended second"), "mended code\n900\n0.5\n");
}

#[track_caller]
fn printed(cluster: &Cluster, arguments: &str) -> String {
    let ran = cluster.gpujob(arguments);
    assert!(ran.status.success(), "gpujob {arguments}: {ran:?}");
    String::from_utf8(ran.stdout).unwrap()
}
