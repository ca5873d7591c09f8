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
use gpujob_core::model::ids::AgentId;

const JOBS_AT_ONCE: usize = 32;
/// The server answers this many requests of one namespace at once.
const AGENTS_AT_ONCE: usize = 16;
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
        let mut jobs_by_agent = BTreeMap::<AgentId, Vec<String>>::new();
        for job in kubernetes.jobs(Some(&kubernetes.namespace)).await? {
            if let Ok(status) = &job.status
                && let Some(task) = status.live_tasks().next()
            {
                jobs_by_agent.entry(task.agent_id.clone()).or_default().push(job.job.name.clone());
            }
        }
        names = order_of_requests(&Vec::from_iter(jobs_by_agent.into_values()));
    }
    let mut answers = stream::iter(&names).map(|name| gateway.usage(name)).buffer_unordered(JOBS_AT_ONCE);
    let mut tasks = Vec::new();
    while let Some(answer) = answers.next().await {
        match answer {
            // A job that was deleted after the list was made is left out.
            Err(error) if error.kind == ErrorKind::NotFound && flags.job.is_none() => {}
            answer => tasks.extend(answer?),
        }
    }
    tasks.sort_by(|one, other| one.job.cmp(&other.job));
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

/// Takes a few agents at a time, and their jobs in turns. An agent's first job waits a second for the samples, so those
/// waits should overlap. The agent's other jobs must follow soon, since the samples are reused only briefly.
fn order_of_requests(jobs_by_agent: &[Vec<String>]) -> Vec<String> {
    let mut names = Vec::new();
    for agents in jobs_by_agent.chunks(AGENTS_AT_ONCE) {
        let turns = agents.iter().map(Vec::len).max().unwrap_or(0);
        for turn in 0..turns {
            names.extend(agents.iter().filter_map(|jobs| jobs.get(turn).cloned()));
        }
    }
    names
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
    fn each_agent_of_a_group_is_asked_before_any_is_asked_again_and_before_the_next_group() {
        let jobs_of = |agent: usize| Vec::from_iter((0..=agent % 2).map(|job| format!("{agent}-{job}")));
        let order = order_of_requests(&Vec::from_iter((0..18).map(jobs_of)));
        assert_eq!(order[..16], Vec::from_iter((0..16).map(|agent| format!("{agent}-0"))));
        assert_eq!(order[16..].join(" "), "1-1 3-1 5-1 7-1 9-1 11-1 13-1 15-1 16-0 17-0 17-1");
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
