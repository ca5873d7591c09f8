//! `gpujob top`

use std::collections::{BTreeMap, BTreeSet};

use clap::Args;
use futures::{StreamExt, stream};

use crate::shared::flags::{GatewayFlags, KubeFlags, parse_job_name};
use crate::shared::output::{OutputFlag, note};
use crate::view::text::{duration, rows_left_out, table};
use gpujob_client::access::ErrorKind;
use gpujob_client::access::protocol::TaskUsage;
use gpujob_core::api::quantity::{format_mebibytes, format_millis};
use gpujob_core::inspect::text::{counted, sanitize};

const JOBS_AT_ONCE: usize = 32;
/// Each step can make up a problem of its own.
const MAX_GPU_NOTES: usize = 10;

#[derive(Args)]
pub struct Flags {
    /// The job's name [default: all of the namespace's]
    #[arg(value_parser = parse_job_name)]
    job: Option<String>,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    gateway: GatewayFlags,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let gateway = flags.gateway.connect(kube).await?;
    let kubernetes = &gateway.kubernetes;
    let mut names = Vec::from_iter(flags.job.clone());
    if names.is_empty() {
        for job in kubernetes.jobs(Some(&kubernetes.namespace)).await? {
            if job.status.is_ok_and(|status| status.live_tasks().next().is_some()) {
                names.push(job.job.name);
            }
        }
    }
    let mut answers = stream::iter(&names).map(|name| gateway.usage(name)).buffered(JOBS_AT_ONCE);
    let mut tasks = Vec::new();
    while let Some(answer) = answers.next().await {
        match answer {
            // A job that was deleted after the list was made is left out.
            Err(error) if error.kind == ErrorKind::NotFound && flags.job.is_none() => {}
            answer => tasks.extend(answer?),
        }
    }
    if tasks.is_empty() {
        note("No task is running.");
    }
    let header =
        ["JOB", "STEP", "HOST", "GPUS", "CPU", "OF", "MEMORY", "PEAK", "OF", "GPU-BUSY", "GPU-MEMORY", "OF", "IDLE"];
    flags.output.print(&tasks, || table(header, tasks.iter().map(row)))?;
    let problems = tasks.iter().filter_map(|task| Some(format!("{}: {}", task.label.host, task.problem.as_ref()?)));
    BTreeSet::from_iter(problems).into_iter().for_each(note);
    gpu_notes(&tasks).into_iter().for_each(note);
    Ok(())
}

/// One note for each problem, however many tasks have that problem.
fn gpu_notes(tasks: &[TaskUsage]) -> Vec<String> {
    let mut tasks_by_problem = BTreeMap::<&str, Vec<&TaskUsage>>::new();
    for task in tasks {
        // A problem of the whole agent has its note already.
        if let Some(problem) = task.gpu.as_ref().and_then(|gpu| gpu.problem.as_deref())
            && task.problem.as_deref() != Some(problem)
        {
            tasks_by_problem.entry(problem).or_default().push(task);
        }
    }
    let mut notes = Vec::new();
    for (problem, tasks) in tasks_by_problem.iter().take(MAX_GPU_NOTES) {
        let first = format!("{}/{}", tasks[0].job, tasks[0].label.title());
        let others =
            if tasks.len() > 1 { format!(" and {}", counted(tasks.len() - 1, "more task")) } else { String::new() };
        notes.push(format!("The GPU use of {first}{others} is not known: {problem}"));
    }
    notes.extend(rows_left_out(tasks_by_problem.len(), MAX_GPU_NOTES));
    notes
}

fn row(task: &TaskUsage) -> [String; 13] {
    let memory = |mebibytes: Option<u64>| mebibytes.map_or("-".into(), format_mebibytes);
    let gpu = task.gpu.as_ref();
    [
        sanitize(&task.job),
        sanitize(&task.label.title()),
        sanitize(&task.label.host),
        task.gpus.to_string(),
        task.used_cpu_millis.map_or("-".into(), |millis| format!("{:.2}", millis as f64 / 1000.0)),
        format_millis(task.cpu_millis),
        memory(task.used_memory_mib),
        memory(task.peak_memory_mib),
        format_mebibytes(task.memory_mib),
        gpu.and_then(|gpu| gpu.utilization_percent).map_or("-".into(), |percent| format!("{percent}%")),
        memory(gpu.and_then(|gpu| gpu.used_memory_mib)),
        memory(gpu.and_then(|gpu| gpu.total_memory_mib)),
        gpu.and_then(|gpu| gpu.idle_seconds).map_or("-".into(), duration),
    ]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn task(index: u32, gpu_problem: &str) -> TaskUsage {
        let task = json!({"job": "fit", "step": "a", "index": index, "attempt": 1, "launch": index, "host": "h",
            "gpus": 1, "cpuMillis": 1000, "memoryMiB": 1024, "problem": "it is down", "gpu": {"problem": gpu_problem}});
        serde_json::from_value(task).unwrap()
    }

    #[test]
    fn a_thousand_tasks_get_a_note_for_each_problem_and_at_most_ten() {
        let alike: Vec<_> = (0..1000).map(|index| task(index, "no tool")).collect();
        assert_eq!(gpu_notes(&alike), ["The GPU use of fit/a/0 and 999 more tasks is not known: no tool"]);
        let different: Vec<_> = (0..1000).map(|index| task(index, &index.to_string())).collect();
        assert_eq!(gpu_notes(&different)[MAX_GPU_NOTES..], ["and 990 more, which -o json lists"]);
        assert!(gpu_notes(&[task(0, "it is down")]).is_empty());
    }
}
