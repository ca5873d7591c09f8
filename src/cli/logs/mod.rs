//! `gpujob logs`

mod flags;
mod follower;
mod job_poll;
mod listed;
mod printer;
mod reader;
mod selection;
mod task_output;
mod text;

use std::time::Duration;

use anyhow::{bail, ensure};

use self::job_poll::PolledJob;
use self::printer::Printer;
use super::shared::flags::KubeFlags;
use gpujob_core::api::{GpuJobSpec, MAX_INDEXES, Step};

pub use flags::Flags;
pub use follower::Follower;
pub use reader::JobOutput;
pub use task_output::Form;
pub use text::Streams;

pub async fn run(mut flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let mut gateway = flags.gateway.clone().connect(kube).await?;
    let kubernetes = gateway.kubernetes.clone();
    let job = kubernetes.job_if_any(&flags.job).await?;
    if flags.follow {
        gateway = gateway.with_patience(Duration::MAX);
    }
    let Some(job) = job else {
        kubernetes.refuse_service(&flags.job).await?;
        ensure!(gateway.has_server(), kubernetes.no_such_job(&flags.job));
        return listed::print_archived(&flags, &gateway).await;
    };
    if let Ok(spec) = &job.spec {
        check_step_and_index(&flags, spec)?;
        // Following one task at a time would hide a whole branch until another has ended.
        let has_branches = spec.steps.iter().any(|step| step.needs.is_some());
        if has_branches && flags.follow && flags.step.is_none() && flags.launch.is_none() && flags.index == 0 {
            flags.all = true;
        }
    }
    let output = JobOutput { gateway: &gateway, name: flags.job.clone(), uid: job.job.uid.clone() };
    let job = PolledJob::new(kubernetes, job);
    if flags.all {
        return listed::print_every_index(&flags, job, output).await;
    }
    Printer::new(&flags, job, output)?.print_all().await
}

fn check_step_and_index(flags: &Flags, spec: &GpuJobSpec) -> anyhow::Result<()> {
    let selected = spec.steps.iter().filter(|step| flags.selects_step(&step.name));
    let Some(limit) = selected.map(task_count).max() else {
        let names: Vec<&str> = spec.steps.iter().map(|step| step.name.as_str()).collect();
        bail!("{} has no such step; it has {}", flags.job, names.join(", "));
    };
    ensure!(flags.index < limit, "--index must be below {limit}");
    Ok(())
}

fn task_count(step: &Step) -> u32 {
    // The size of an array with `valuesFrom` may not be known yet.
    let array_size = step.array.as_ref().map(|array| array.size().unwrap_or(MAX_INDEXES));
    array_size.or(step.gang_size()).unwrap_or(1)
}
