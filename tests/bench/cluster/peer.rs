//! Kubernetes' Job controller and scheduler, with their rate limits lifted, and nodes on which a pod succeeds at once.

use std::cell::RefCell;
use std::process::Command;
use std::time::Instant;

use futures::StreamExt;
use serde_json::{Value, json};
use testbed::{Daemon, Kube, Workdir, tool};

use crate::api::{Api, IN_FLIGHT, Object, await_all};
use crate::comparison::Figures;
use crate::{AGENTS, AT_ONCE, INDEXES, JOBS, SINGLE_RUNS, gaps, median, usage};

const BATCH_JOBS: &str = "/apis/batch/v1/namespaces/default/jobs";
const PODS: &str = "/api/v1/namespaces/default/pods";
const NODES: &str = "/api/v1/nodes";
/// The Jobs of a chain know nothing of each other, so a short chain has the same gaps as a long one.
const CHAIN_GAPS: usize = 10;

fn job(name: &str) -> Value {
    let limits = json!({"cpu": "1", "memory": "1Gi", "nvidia.com/gpu": "1"});
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": "none", "resources": {"limits": limits}}]});
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": {"template": {"spec": pod}}})
}

async fn add_nodes(api: &Api) {
    let size = json!({"cpu": "64", "memory": "512Gi", "nvidia.com/gpu": "8", "pods": "110"});
    let status = json!({"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]});
    for name in (0..AGENTS).map(|index| format!("node-{index}")) {
        api.create(NODES, &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status}))
            .await;
        // A new node is tainted as not ready.
        api.patch(NODES, &name, &json!({"spec": {"taints": null}})).await;
    }
}

pub async fn measure() -> Figures {
    let dir = Workdir::default();
    let kube = Kube::start(&dir, &[]);
    kube.kubectl("create serviceaccount default");
    let api = Api::new(&kube).await;
    add_nodes(&api).await;
    let start = |name: &str, own: &[&str]| {
        let mut command = Command::new(tool(name));
        command.args(["--kubeconfig", &kube.kubeconfig, "--leader-elect=false", "--secure-port=0"]);
        command.args(["--kube-api-qps=5000", "--kube-api-burst=5000"]).args(own);
        dir.daemon(name, command)
    };
    let programs = [
        start("kube-controller-manager", &["--controllers=job", "--concurrent-job-syncs=50"]),
        start("kube-scheduler", &[]),
    ];

    let bindings = RefCell::new(Vec::new());
    let (bound, succeeded) = (api.watch(PODS, "spec.nodeName!=").await, json!({"status": {"phase": "Succeeded"}}));
    let kubelets = bound.for_each_concurrent(IN_FLIGHT, async |pod| {
        if pod.status.phase == "Pending" {
            bindings.borrow_mut().push(Instant::now());
            api.patch(PODS, &pod.metadata.name, &succeeded).await;
        }
    });
    tokio::select! {
        () = kubelets => panic!("the watch of pods has ended"),
        figures = work(&api, &programs, &bindings) => figures,
    }
}

async fn work(api: &Api, programs: &[Daemon], bindings: &RefCell<Vec<Instant>>) -> Figures {
    let run = async |jobs: &[Value]| {
        api.settle().await;
        bindings.take();
        api.time(BATCH_JOBS, jobs, Object::is_complete).await
    };
    let mut singles = Vec::new();
    for index in 0..SINGLE_RUNS {
        singles.push(run(&[job(&format!("single-{index}"))]).await);
    }
    bindings.take();
    let mut changes = api.watch(BATCH_JOBS, "").await;
    for name in (0..=CHAIN_GAPS).map(|index| format!("chain-{index}")) {
        api.create(BATCH_JOBS, &job(&name)).await;
        await_all(&mut changes, [name].into_iter(), Object::is_complete).await;
    }
    drop(changes);
    let step_gaps = gaps(&bindings.take());

    api.settle().await;
    let before = api.writes().await;
    let took = run(&(0..JOBS).map(|index| job(&format!("job-{index}"))).collect::<Vec<_>>()).await;
    api.settle().await;
    let (after, peak_megabytes) = (api.writes().await, programs.iter().map(usage::peak_megabytes).sum());
    let kubelet_writes = bindings.take().len() as f64;
    let mut array = job("array");
    let indexed = json!({"completionMode": "Indexed", "completions": INDEXES, "parallelism": AT_ONCE});
    array["spec"].as_object_mut().unwrap().extend(indexed.as_object().unwrap().clone());
    Figures {
        jobs_per_second: JOBS as f64 / took.as_secs_f64(),
        writes_per_job: (after.objects - before.objects - kubelet_writes) / JOBS as f64 - 1.0,
        events_per_job: (after.events - before.events) / JOBS as f64,
        peak_megabytes,
        tasks_per_second: INDEXES as f64 / run(&[array]).await.as_secs_f64(),
        single_job: median(singles),
        gap_after_long_step: median(step_gaps.clone()),
        step_gaps,
    }
}
