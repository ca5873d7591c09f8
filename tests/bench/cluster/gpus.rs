//! What it costs to measure GPUs, with the testbed's stand-in for `nvidia-smi`.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use testbed::nvidia::Gpu;
use testbed::{Testbed, built, eventually, run};

use crate::milliseconds;
use crate::ours::job;
use crate::table::{Table, Target};

const AGENTS: usize = 7;
const GPUS_PER_AGENT: usize = 16;
/// Younger tasks send samples more often.
const SETTLING_TIME: Duration = Duration::from_secs(60);
const MEASURED_TIME: Duration = Duration::from_secs(60);
const ROUNDS: usize = 3;
/// Longer than the server reuses an agent's samples, so that each timed `top` takes samples of its own.
const PAUSE_BEFORE_TOP: Duration = Duration::from_secs(3);

pub fn measure(table: &mut Table) {
    crate::build_stand_ins();
    let mut bed = Testbed::start_with_own_api_server(&[], &[]);
    for _ in 0..AGENTS {
        bed.add_unfenced_agent("cpus:64;mem:65536;disk:100000", GPUS_PER_AGENT, &[]).set_all(Gpu::Lively);
    }
    let _controller = bed.controller(&[]);
    let _server = bed.server(&[]);
    sampling(table, &bed);
    for count in [10, 100] {
        let [with, without] = [1, 0].map(|gpus| format!("top-{count}-{gpus}"));
        start(&bed, &with, 1, count);
        start(&bed, &without, 0, count);
        let (ours, plain) = (0..ROUNDS).map(|_| (time_top(&bed, &with, count), time_top(&bed, &without, 0))).unzip();
        table.compare_rounds(&format!("`top` of {count} GPU tasks, ms"), ours, "no GPUs", plain, Target::None);
        bed.kube.kubectl("delete gj --all");
    }
}

fn sampling(table: &mut Table, bed: &Testbed) {
    let jobs = [0, 1, 8].map(|gpus| format!("gpus-{gpus}"));
    for (name, gpus) in jobs.iter().zip([0, 1, 8]) {
        start(bed, name, gpus, 1);
    }
    std::thread::sleep(SETTLING_TIME);
    let status = |name: &String| bed.kube.job(name).unwrap()["status"].clone();
    let tasks = jobs.each_ref().map(|name| status(name)["steps"][0]["tasks"][0]["id"].as_str().unwrap().to_owned());
    let writes = || jobs.iter().map(|name| status(name)["revision"].as_f64().unwrap()).sum::<f64>();
    let (writes_before, before) = (writes(), tasks.each_ref().map(|task| cpu_time(task)));
    std::thread::sleep(MEASURED_TIME);
    for (position, work) in ["A task without GPUs", "  with 1 GPU", "  with 8 GPUs"].into_iter().enumerate() {
        let percent = (cpu_time(&tasks[position]) - before[position]).div_duration_f64(MEASURED_TIME) * 100.0;
        table.state(&format!("{work}, % of a core"), percent, Target::AtMost(0.5));
    }
    table.state("  writes of status meanwhile", writes() - writes_before, Target::AtMost(0.0));
    time_top(bed, &jobs[2], 1);
    bed.kube.kubectl("delete gj --all");
}

/// Starts an array whose tasks sleep.
fn start(bed: &Testbed, name: &str, gpus: usize, count: usize) {
    let resources = json!({"gpu": gpus, "cpu": 1, "memory": "128Mi"});
    let step = json!({"name": "a", "array": {"count": count}, "resources": resources, "command": ["sleep", "3600"]});
    bed.kube.apply(&json!(job(name, [step])).to_string());
    eventually("the tasks to be measured", || {
        let tasks = top(bed, name);
        let is_ready = |task: &&Value| gpus == 0 || task["gpu"]["utilizationPercent"].is_number();
        if tasks.iter().filter(is_ready).count() == count { Ok(()) } else { Err(tasks.len()) }
    });
}

fn top(bed: &Testbed, name: &str) -> Vec<Value> {
    let mut command = Command::new(built("gpujob"));
    command.args(["top", name, "-o", "json"]).envs(bed.kube.client_variables());
    run(&mut command, "").map_or(Vec::new(), |text| serde_json::from_str(&text).unwrap())
}

/// In milliseconds. `measured` is the number of tasks that must show their GPUs' use.
fn time_top(bed: &Testbed, name: &str, measured: usize) -> f64 {
    std::thread::sleep(PAUSE_BEFORE_TOP);
    let start = Instant::now();
    let tasks = top(bed, name);
    let time = start.elapsed();
    assert!(!tasks.is_empty());
    assert_eq!(tasks.iter().filter(|task| task["gpu"]["utilizationPercent"].is_number()).count(), measured);
    milliseconds(time)
}

/// The sum over all threads of the task's processes: the executor's, the tool and the program.
fn cpu_time(task_id: &str) -> Duration {
    let variable = format!("MESOS_EXECUTOR_ID={task_id}\0");
    let mut nanoseconds = 0;
    for process in fs::read_dir("/proc").unwrap().flatten() {
        let variables = fs::read(process.path().join("environ")).unwrap_or_default();
        if !String::from_utf8_lossy(&variables).contains(&variable) {
            continue;
        }
        for thread in fs::read_dir(process.path().join("task")).unwrap().flatten() {
            let counters = fs::read_to_string(thread.path().join("schedstat")).unwrap_or_default();
            nanoseconds += counters.split(' ').next().unwrap().parse().unwrap_or(0);
        }
    }
    assert_ne!(nanoseconds, 0, "{task_id} has no process");
    Duration::from_nanos(nanoseconds)
}
