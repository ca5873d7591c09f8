//! The work on gpujob, with one real agent.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use testbed::{Agent, Controller, Kube, Master, Testbed, Workdir, built, run, tool, until};
use tokio::runtime::{Builder, Runtime};

use super::SLOTS;
use super::ledger::Ledger;
use crate::api::{Api, GPU_JOBS, Object, await_all};
use crate::ours::job;

#[derive(Clone, Copy, PartialEq)]
pub enum Executor {
    /// From the controller, through Mesos's cache.
    Fetched,
    /// At `--executor-path`.
    Installed,
}

pub struct Cluster {
    api: Api,
    /// The main thread's runtime would connect from outside the network that this cluster is in.
    runtime: Runtime,
    controller: Option<(Executor, Controller)>,
    pub bed: Testbed,
}

fn start_controller(bed: &Testbed, executor: Executor) -> Controller {
    let start = match executor {
        Executor::Fetched => Controller::start_fetching,
        Executor::Installed => Controller::start,
    };
    start(&bed.dir, &bed.kube.kubeconfig, &bed.master.address(), &["--log-level=info", "--lease-duration-seconds=15"])
}

pub fn unique_name() -> String {
    format!("job-{:012x}", fastrand::u64(..) >> 16)
}

impl Cluster {
    /// Starts no controller yet.
    pub fn start(allocation_interval: &str) -> Self {
        let dir = Workdir::default();
        let kube = Kube::start(&dir, &[]);
        kube.install_crd(Testbed::crd());
        let master = Master::start(&dir, &[("MESOS_ALLOCATION_INTERVAL", allocation_interval)]);
        let resources = format!("cpus:{SLOTS};mem:{};disk:100000", SLOTS * 2048);
        let agents = vec![Agent::start(&dir, &master.address(), &resources, &[])];
        master.await_agents(1);

        // A real agent runs no shell script on the way to each task. The testbed needs its script only for images.
        let containerizer = dir.path.join("launcher/mesos-containerizer");
        fs::remove_file(&containerizer).unwrap();
        std::os::unix::fs::symlink(tool("mesos-node"), containerizer).unwrap();

        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let api = runtime.block_on(Api::new(&kube));
        Self { api, runtime, controller: None, bed: Testbed { agents, master, dir, kube } }
    }

    pub fn use_executor(&mut self, executor: Executor) {
        if self.controller.as_ref().is_some_and(|(in_use, _)| *in_use == executor) {
            return;
        }
        if let Some((_, mut controller)) = self.controller.take() {
            assert!(controller.daemon.terminate().success());
        }
        self.controller = Some((executor, start_controller(&self.bed, executor)));
        // After one job, the controller has started up and the agent's cache has the executor.
        self.run_true();
    }

    /// The controller revives offers only about once a second. So a measurement that began just after another would
    /// also time the wait for the next revive.
    fn await_idle(&self) {
        until("offers to be suppressed", || self.bed.master.metric("roles/gpujob/suppressed") == 1.0);
    }

    pub fn one_command(&self) -> Duration {
        self.await_idle();
        self.run_true()
    }

    /// The command exits with 0 only once its job has succeeded.
    fn run_true(&self) -> Duration {
        let mut command = Command::new(built("gpujob"));
        command.args(["run", "--", "true"]).envs(self.bed.kube.client_variables()).current_dir(&self.bed.dir.path);
        let start = Instant::now();
        run(&mut command, "").unwrap();
        start.elapsed()
    }

    /// Returns the time from the start of one `kubectl create` until a watch has shown that all the jobs are complete.
    pub fn run(&self, jobs: &[Value]) -> Duration {
        let manifests = Vec::from_iter(jobs.iter().map(Value::to_string)).join("\n");
        let mut kubectl = Command::new(tool("kubectl"));
        kubectl.args(["create", "-f", &self.bed.dir.write("jobs.json", manifests)]);
        kubectl.envs(self.bed.kube.client_variables()).env("KUBECACHEDIR", self.bed.kube.folder.join("cache"));
        let names = jobs.iter().map(|job| job["metadata"]["name"].as_str().unwrap().to_owned());
        self.runtime.block_on(async {
            let changes = self.api.watch(GPU_JOBS, "").await;
            let start = Instant::now();
            let creating = async { tokio::task::spawn_blocking(move || run(&mut kubectl, "")).await.unwrap().unwrap() };
            let (_, end) = tokio::join!(creating, await_all(changes, names, Object::is_complete));
            end - start
        })
    }

    pub fn jobs_per_second(&self, count: usize) -> f64 {
        let ledger = Ledger::new();
        let jobs = (0..count).map(|number| job(&unique_name(), [step(&ledger, number)]));
        self.await_idle();
        let took = self.run(&Vec::from_iter(jobs));
        ledger.assert_each_ran_once(count);
        count as f64 / took.as_secs_f64()
    }

    pub fn steps_per_second(&self, count: usize) -> f64 {
        let ledger = Ledger::new();
        self.await_idle();
        let took = self.run(&[job(&unique_name(), (0..count).map(|number| step(&ledger, number)))]);
        ledger.assert_each_ran_once_in_order(count);
        count as f64 / took.as_secs_f64()
    }
}

/// A step takes one CPU by default, which is one slot.
fn step(ledger: &Ledger, number: usize) -> Value {
    json!({"name": format!("step-{number}"), "script": ledger.script(number)})
}
