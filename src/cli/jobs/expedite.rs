//! `gpujob expedite`

use anyhow::{Context, ensure};
use clap::Args;

use crate::shared::flags::{KubeFlags, parse_job_name};
use crate::shared::output;
use gpujob_edges::kubernetes::urgent_jobs::UrgentJobs;

#[derive(Args)]
pub struct Flags {
    /// The job's name
    #[arg(value_parser = parse_job_name)]
    job: String,
    /// Make it an ordinary job again. Until then, any job of that name in the namespace is urgent
    #[arg(long)]
    undo: bool,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let kubernetes = kube.connect().await?;
    let name = &flags.job;
    let urgent_jobs = UrgentJobs::of(kubernetes.client.clone(), &kubernetes.namespace);
    let failure = || format!("cannot change the GpuQuotas of namespace {}", kubernetes.namespace);
    let outcome = if flags.undo {
        if urgent_jobs.remove(name).await.with_context(failure)? { "is no longer urgent" } else { "was not urgent" }
    } else {
        ensure!(!kubernetes.job(name).await?.has_ended(), "{name} has ended, so there is nothing to expedite");
        urgent_jobs.add(name).await.with_context(failure)?;
        "expedited"
    };
    output::print([format!("gpujob/{name} {outcome}")])
}
