//! gpujob beside itself, at ten times the size and more.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::api::{GPU_JOBS, Object, await_all};
use crate::ours::{Cluster, array, job, many};
use crate::table::{Table, Target};
use crate::{AGENTS, AT_ONCE, JOBS, dashboard, milliseconds, usage};

/// Several of the controller's longest frequent period.
const IDLE_WINDOW: Duration = Duration::from_secs(30);
const LARGEST_ARRAY: usize = 100_000;

struct QueueFigures {
    cpu_per_job: Duration,
    peak_megabytes: f64,
    idle_writes: f64,
    idle_percent: f64,
    listing: Duration,
    first_launch: Duration,
    dashboard: dashboard::Figures,
}

pub async fn deep_queue(table: &mut Table) {
    let (small, large) = (queue(1).await, queue(10).await);
    let (cpu, small_cpu) = (milliseconds(large.cpu_per_job), milliseconds(small.cpu_per_job));
    table.compare("10,000 waiting on 1,000 agents, CPU ms a job", cpu, "a tenth of it", small_cpu, Target::AtMost(1.5));
    table.state("  peak memory, MB", large.peak_megabytes, Target::AtMost(250.0));
    table.state("  writes while nothing can be placed", large.idle_writes, Target::AtMost(0.0));
    table.state("  percent of a core meanwhile", large.idle_percent, Target::AtMost(2.0));
    let (first, listing) = (large.first_launch.as_secs_f64(), large.listing.as_secs_f64());
    table.compare("  restart to first launch, s", first, "listing the jobs", listing, Target::AtMost(2.0));
    dashboard::report(table, &large.dashboard, &small.dashboard);
}

/// Every GPU is taken while the jobs arrive, and is freed while the controller restarts. Then all jobs run.
async fn queue(scale: usize) -> QueueFigures {
    let (agents, mut jobs) = (AGENTS * scale, many(JOBS * scale));
    // No two alike, so that nothing worked out for one serves for another.
    for (index, job) in jobs.iter_mut().enumerate() {
        job["spec"]["steps"][0]["resources"]["memory"] = format!("{}Mi", 1024 + index).into();
    }
    let mut cluster = Cluster::start(agents).await;
    let mut hog = array("held-all", agents, agents);
    hog["resources"]["gpu"] = 8.into();
    cluster.api.create(GPU_JOBS, &job("hog", [hog])).await;
    cluster.await_held(agents).await;
    cluster.await_idle().await;

    let cpu = |cluster: &Cluster| usage::cpu_time(&cluster.controller.daemon);
    let before = cpu(&cluster);
    cluster.api.time(GPU_JOBS, &jobs, |job| job.has_reason("ClusterBusy")).await;
    cluster.api.settle().await;
    let (queued, writes) = (cpu(&cluster), cluster.api.writes().await);
    sleep(IDLE_WINDOW).await;
    let (idle, later_writes) = (cpu(&cluster) - queued, cluster.api.writes().await);
    let first_peak = usage::peak_megabytes(&cluster.controller.daemon);

    cluster.controller.daemon.terminate();
    cluster.fleet.release();
    cluster.fleet.take_launches();
    let changes = cluster.api.watch(GPU_JOBS, "").await;
    let start = Instant::now();
    assert_eq!(cluster.api.list(GPU_JOBS).await.0, jobs.len() + 1);
    let (listing, restart) = (start.elapsed(), Instant::now());
    cluster.controller.daemon.start();
    let names = jobs.iter().map(|job| job["metadata"]["name"].as_str().unwrap().to_owned());
    await_all(changes, names, Object::is_complete).await;
    let launches = cluster.fleet.take_launches();
    assert_eq!(launches.len(), jobs.len());
    cluster.api.settle().await;
    QueueFigures {
        cpu_per_job: (queued - before + cpu(&cluster)) / jobs.len() as u32,
        peak_megabytes: usage::peak_megabytes(&cluster.controller.daemon).max(first_peak),
        idle_writes: later_writes.objects + later_writes.events - writes.objects - writes.events,
        idle_percent: idle.as_secs_f64() / IDLE_WINDOW.as_secs_f64() * 100.0,
        listing,
        first_launch: launches[0] - restart,
        dashboard: dashboard::measure(&cluster).await,
    }
}

pub async fn large_array(table: &mut Table) {
    let cluster = Cluster::start(AGENTS).await;
    let peak = || usage::peak_megabytes(&cluster.controller.daemon);
    let (jobs, mut launched, mut early_peak) = ([job("array", [array("main", LARGEST_ARRAY, AT_ONCE)])], 0, 0.0);
    let first_tenth = async {
        while launched < LARGEST_ARRAY / 10 {
            sleep(Duration::from_secs(1)).await;
            launched += cluster.fleet.take_launches().len();
        }
        early_peak = peak();
    };
    let (took, ()) = tokio::join!(cluster.run(&jobs), first_tenth);
    assert_eq!(launched + cluster.fleet.take_launches().len(), LARGEST_ARRAY);
    table.state("Array of 100,000, tasks/s", LARGEST_ARRAY as f64 / took.as_secs_f64(), Target::None);
    table.compare("  peak memory, MB", peak(), "after a tenth", early_peak, Target::AtMost(1.25));
}
