//! gpujob, on a real master with hollow agents.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use testbed::hollow::{Ending, Fleet};
use testbed::{Controller, Master, Testbed, until};
use tokio::time::sleep;

use crate::api::{Api, GPU_JOBS, Object};
use crate::comparison::Figures;
use crate::{AGENTS, ARRAY_RUNS, AT_ONCE, INDEXES, JOBS, SINGLE_RUNS, STEPS, gaps, median, milliseconds, usage};

/// Long enough for the controller to have let go of all offers and suppressed them.
const LONG_STEP: Duration = Duration::from_secs(3);

pub struct Cluster {
    pub api: Api,
    pub fleet: Fleet,
    pub controller: Controller,
    pub bed: Testbed,
}

/// Agents of 8 GPUs, on which every task ends at once, but for those of a step named `held-...`.
pub fn fleet(master: &Master, agents: usize) -> Fleet {
    let resources = [("cpus", 64.0), ("mem", 524_288.0), ("disk", 1e6), ("gpus", 8.0)];
    let fleet =
        Fleet::start(master.port, agents, &resources, |name, _| (!name.contains("/held-")).then(|| Ending::exit(0)));
    until("the agents to register", || fleet.registered() == agents);
    fleet
}

pub fn step(name: &str) -> Value {
    json!({"name": name, "command": ["true"], "resources": {"cpu": 1, "memory": "1Gi", "gpu": 1}})
}

pub fn array(name: &str, count: usize, parallelism: usize) -> Value {
    let mut step = step(name);
    step["array"] = json!({"count": count, "parallelism": parallelism});
    step
}

pub fn job(name: &str, steps: impl IntoIterator<Item = Value>) -> Value {
    let steps = Vec::from_iter(steps);
    json!({"apiVersion": "gpujob.dev/v1", "kind": "GpuJob", "metadata": {"name": name}, "spec": {"steps": steps}})
}

pub fn many(count: usize) -> Vec<Value> {
    (0..count).map(|index| job(&format!("job-{index}"), [step("main")])).collect()
}

impl Cluster {
    pub async fn start(agents: usize) -> Self {
        let bed = Testbed::start_with_own_api_server(&[], &[]);
        let fleet = fleet(&bed.master, agents);
        let controller = bed.controller(&["--log-level=info", "--lease-duration-seconds=15"]);
        let cluster = Self { api: Api::new(&bed.kube).await, fleet, controller, bed };
        cluster.await_idle().await;
        cluster
    }

    pub async fn await_idle(&self) {
        self.api.settle().await;
        until("offers to be suppressed", || self.bed.master.metric("roles/gpujob/suppressed") == 1.0);
    }

    pub async fn run(&self, jobs: &[Value]) -> Duration {
        self.await_idle().await;
        self.fleet.take_launches();
        self.api.time(GPU_JOBS, jobs, Object::is_complete).await
    }

    /// The controller's CPU time in milliseconds, from the start of `work` until nothing more is written.
    pub async fn cpu_for<T>(&self, work: impl Future<Output = T>) -> f64 {
        self.api.settle().await;
        let before = usage::cpu_time(&self.controller.daemon);
        work.await;
        self.api.settle().await;
        milliseconds(usage::cpu_time(&self.controller.daemon) - before)
    }

    pub async fn await_held(&self, count: usize) {
        while self.fleet.held() < count {
            sleep(Duration::from_millis(20)).await;
        }
    }

    async fn gap_after_long_steps(&self) -> Duration {
        let jobs = [job("long", (0..=SINGLE_RUNS).map(|index| step(&format!("held-{index}"))))];
        let end_each = async {
            let mut ends = Vec::new();
            for _ in 0..=SINGLE_RUNS {
                self.await_held(1).await;
                sleep(LONG_STEP).await;
                ends.push(Instant::now());
                self.fleet.release();
            }
            ends
        };
        let (_, ends) = tokio::join!(self.run(&jobs), end_each);
        median(ends.iter().zip(&self.fleet.take_launches()[1..]).map(|(end, launch)| *launch - *end).collect())
    }
}

pub async fn measure() -> Figures {
    let cluster = Cluster::start(AGENTS).await;
    let mut singles = Vec::new();
    for index in 0..SINGLE_RUNS {
        singles.push(cluster.run(&[job(&format!("single-{index}"), [step("main")])]).await);
    }
    cluster.run(&[job("chain", (0..=STEPS).map(|index| step(&format!("step-{index}"))))]).await;
    // A step ends as soon as it is launched.
    let step_gaps = gaps(&cluster.fleet.take_launches());
    let gap_after_long_step = cluster.gap_after_long_steps().await;

    cluster.await_idle().await;
    let before = cluster.api.writes().await;
    let took = cluster.run(&many(JOBS)).await;
    cluster.api.settle().await;
    let (after, peak_megabytes) = (cluster.api.writes().await, usage::peak_megabytes(&cluster.controller.daemon));
    assert_eq!(cluster.fleet.take_launches().len(), JOBS);
    let mut arrays = Vec::new();
    for index in 0..ARRAY_RUNS {
        arrays.push(cluster.run(&[job(&format!("array-{index}"), [array("main", INDEXES, AT_ONCE)])]).await);
        assert_eq!(cluster.fleet.take_launches().len(), INDEXES);
    }
    Figures {
        jobs_per_second: JOBS as f64 / took.as_secs_f64(),
        writes_per_job: (after.objects - before.objects) / JOBS as f64 - 1.0,
        events_per_job: (after.events - before.events) / JOBS as f64,
        peak_megabytes,
        tasks_per_second: INDEXES as f64 / median(arrays).as_secs_f64(),
        single_job: median(singles),
        step_gaps,
        gap_after_long_step,
    }
}
