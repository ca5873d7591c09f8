//! The controller's CPU time for each of N things, and for each of ten times as many.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::iter;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::api::{GPU_JOBS, IN_FLIGHT, Object, await_all};
use crate::comparison::ROUNDS;
use crate::ours::{Cluster, array, job, many, step};
use crate::table::{Table, Target};

/// They have 1,000 GPUs.
const AGENTS: usize = 125;
const LAUNCHES: usize = 20;
const INDEXES: usize = 5000;
/// Two of the longest pauses between reads of a missing Secret.
const POLLING_WINDOW: Duration = Duration::from_secs(60);
pub const CRON_JOBS: &str = "/apis/gpujob.dev/v1/namespaces/default/gpucronjobs";
const ALL_GPU_JOBS: &str = "/apis/gpujob.dev/v1/gpujobs";

pub async fn measure(table: &mut Table) {
    let few = namespaces(100).await;
    let all = namespaces(1000).await;
    add_row(table, "1,000 namespaces with a waiting job", all.cpu_for_each, few.cpu_for_each);
    let work = "  CPU ms for another job";
    table.compare(work, all.cpu_for_other_job, "an empty queue", all.cpu_with_empty_queue, Target::AtMost(3.0));

    // Each of these takes only a second of CPU time, which varies by half with the machine. So the sizes take turns.
    let (mut few, mut all) = (IndexFigures::default(), IndexFigures::default());
    for _ in 0..ROUNDS {
        indexes(100, &mut few).await;
        indexes(1000, &mut all).await;
    }
    add_rounds(table, "1,000 indexes under way", all.cpu_to_run, few.cpu_to_run);
    add_rounds(table, "1,000 indexes being stopped", all.cpu_to_stop, few.cpu_to_stop);

    add_row(table, "1,000 GpuCronJobs", cron_jobs(1000).await, cron_jobs(100).await);

    let few = missing_secret(400).await;
    let all = missing_secret(4000).await;
    add_row(table, "4,000 jobs waiting for one Secret", all.cpu_for_each, few.cpu_for_each);
    table.state("  reads a second meanwhile", all.reads_per_second, Target::AtMost(1.0));
}

fn add_row(table: &mut Table, things: &str, cpu_for_each: f64, with_a_tenth: f64) {
    add_rounds(table, things, vec![cpu_for_each], vec![with_a_tenth]);
}

fn add_rounds(table: &mut Table, things: &str, cpu_for_each: Vec<f64>, with_a_tenth: Vec<f64>) {
    let work = format!("{things}, CPU ms for each");
    table.compare_rounds(&work, cpu_for_each, "a tenth as many", with_a_tenth, Target::AtMost(1.5));
}

struct NamespaceFigures {
    cpu_for_each: f64,
    cpu_for_other_job: f64,
    cpu_with_empty_queue: f64,
}

/// The waiting jobs are small enough for every offer, so each round has to go through them.
async fn namespaces(count: usize) -> NamespaceFigures {
    let cluster = Cluster::start(AGENTS).await;
    let api = &cluster.api;
    let run_others = async |prefix: &str| {
        for index in 0..LAUNCHES {
            api.time(GPU_JOBS, &[job(&format!("{prefix}-{index}"), [step("main")])], Object::is_complete).await;
        }
    };
    let cpu_with_empty_queue = cluster.cpu_for(run_others("alone")).await / LAUNCHES as f64;

    let names = || (0..count).map(|index| format!("team-{index}"));
    let create = async |name: String| {
        api.create("/api/v1/namespaces", &json!({"metadata": {"name": name}})).await;
        let mut main = step("main");
        main["agentSelector"] = json!({"gpu_model": "none"});
        api.create(&GPU_JOBS.replace("default", &name), &job(&name, [main])).await;
    };
    let changes = api.watch(ALL_GPU_JOBS, "").await;
    let queue_all = async {
        let explained = await_all(changes, names(), |job| job.has_reason("NoAgentMatches"));
        tokio::join!(iter(names()).for_each_concurrent(IN_FLIGHT, &create), explained)
    };
    let cpu_to_queue = cluster.cpu_for(queue_all).await;
    let cpu_for_others = cluster.cpu_for(run_others("beside")).await;
    NamespaceFigures {
        cpu_for_each: (cpu_to_queue + cpu_for_others) / count as f64,
        cpu_for_other_job: cpu_for_others / LAUNCHES as f64,
        cpu_with_empty_queue,
    }
}

/// One figure for each round.
#[derive(Default)]
struct IndexFigures {
    cpu_to_run: Vec<f64>,
    cpu_to_stop: Vec<f64>,
}

async fn indexes(width: usize, figures: &mut IndexFigures) {
    let cluster = Cluster::start(AGENTS).await;
    let api = &cluster.api;
    let quick = [job("quick", [array("main", INDEXES, width)])];
    let cpu_to_run = cluster.cpu_for(api.time(GPU_JOBS, &quick, Object::is_complete)).await / INDEXES as f64;

    api.create(GPU_JOBS, &job("held", [array("held-all", width, width)])).await;
    cluster.await_held(width).await;
    let changes = api.watch(GPU_JOBS, "").await;
    let suspend = async {
        api.patch(GPU_JOBS, "held", &json!({"spec": {"suspend": true}})).await;
        await_all(changes, ["held".into()].into_iter(), |job| job.status.phase == "Suspended").await;
    };
    let cpu_to_stop = cluster.cpu_for(suspend).await / width as f64;
    assert_eq!(cluster.fleet.held(), 0);
    figures.cpu_to_run.push(cpu_to_run);
    figures.cpu_to_stop.push(cpu_to_stop);
}

pub fn cron_job(name: &str, schedule: &str) -> Value {
    let spec = json!({"schedule": schedule, "jobTemplate": {"spec": {"steps": [step("main")]}}});
    json!({"apiVersion": "gpujob.dev/v1", "kind": "GpuCronJob", "metadata": {"name": name}, "spec": spec})
}

async fn cron_jobs(count: usize) -> f64 {
    let cluster = Cluster::start(1).await;
    let all: Vec<Value> = (0..count).map(|index| cron_job(&format!("cron-{index}"), "0 0 29 2 *")).collect();
    cluster.cpu_for(cluster.api.time(CRON_JOBS, &all, |cron| !cron.status.conditions.is_empty())).await / count as f64
}

struct SecretFigures {
    cpu_for_each: f64,
    reads_per_second: f64,
}

async fn missing_secret(count: usize) -> SecretFigures {
    let cluster = Cluster::start(AGENTS).await;
    let api = &cluster.api;
    let mut jobs = many(count);
    for job in &mut jobs {
        job["spec"]["steps"][0]["envFrom"] = json!([{"secretRef": {"name": "missing"}}]);
    }
    let cpu_to_queue = cluster.cpu_for(api.time(GPU_JOBS, &jobs, |job| job.has_reason("MissingReference"))).await;
    let reads_before = api.reads_of_secrets().await;
    let cpu_to_wait = cluster.cpu_for(async { sleep(POLLING_WINDOW).await }).await;
    SecretFigures {
        cpu_for_each: (cpu_to_queue + cpu_to_wait) / count as f64,
        reads_per_second: (api.reads_of_secrets().await - reads_before) / POLLING_WINDOW.as_secs_f64(),
    }
}
