//! `gpujob top`

use std::collections::BTreeSet;

use clap::Args;
use futures::{StreamExt, stream};

use crate::shared::flags::{GatewayFlags, KubeFlags, parse_job_name};
use crate::shared::output::{OutputFlag, note};
use crate::view::text::table;
use gpujob_client::access::ErrorKind;
use gpujob_client::access::protocol::TaskUsage;
use gpujob_core::api::quantity::{format_mebibytes, format_millis};
use gpujob_core::inspect::text::sanitize;

const JOBS_AT_ONCE: usize = 32;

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
    let header = ["JOB", "STEP", "HOST", "GPUS", "CPU", "OF", "MEMORY", "PEAK", "OF"];
    flags.output.print(&tasks, || table(header, tasks.iter().map(row)))?;
    let problems = tasks.iter().filter_map(|task| Some(format!("{}: {}", task.label.host, task.problem.as_ref()?)));
    BTreeSet::from_iter(problems).into_iter().for_each(note);
    Ok(())
}

fn row(task: &TaskUsage) -> [String; 9] {
    let memory = |mebibytes: Option<u64>| mebibytes.map_or("-".into(), format_mebibytes);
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
    ]
}
