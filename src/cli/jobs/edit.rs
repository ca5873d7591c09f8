//! `gpujob suspend`, `resume`, `cancel` and `retry`

use anyhow::{Result, ensure};
use clap::Args;

use crate::shared::flags::{KubeFlags, parse_dns_label, parse_job_name};
use crate::shared::output::{self, note};
use crate::shared::question::{agrees, has_terminal};
use gpujob_client::connect::Kubernetes;
use gpujob_client::edit::{Action, LostWork, SpecPatch, patch_for};

#[derive(Args)]
pub struct Flags {
    /// The jobs' names
    #[arg(required = true, value_parser = parse_job_name, value_name = "JOB")]
    jobs: Vec<String>,
}

#[derive(Args)]
pub struct RetryFlags {
    #[command(flatten)]
    jobs: Flags,
    /// Run this step and all that follow from it again, even those that succeeded, and no other
    #[arg(long, value_parser = parse_dns_label, value_name = "STEP")]
    from: Option<String>,
    /// Repeat work that has succeeded or is running without asking
    #[arg(short, long)]
    yes: bool,
}

/// Checks every job first, so that no job is changed unless the action makes sense for all of them.
pub async fn run(action: Action, flags: Flags, kube: &KubeFlags) -> Result<()> {
    let kubernetes = kube.connect().await?;
    let mut patches = Vec::new();
    for name in &flags.jobs {
        let job = kubernetes.job(name).await?;
        patches.push(patch_for(&action, &job)?);
    }
    send(&kubernetes, patches).await
}

async fn send(kubernetes: &Kubernetes, patches: Vec<SpecPatch>) -> Result<()> {
    for patch in patches {
        patch.send(kubernetes).await?;
        output::print([format!("gpujob/{} {}", patch.job.name, patch.confirmation)])?;
    }
    Ok(())
}

/// Asks before throwing away work. No job is changed unless every job's retry is valid and agreed to.
pub async fn retry(flags: RetryFlags, kube: &KubeFlags) -> Result<()> {
    let kubernetes = kube.connect().await?;
    let (action, from) = (Action::Retry { from: flags.from.clone() }, flags.from.as_deref());
    let has_terminal = has_terminal();
    let mut patches = Vec::new();
    for name in &flags.jobs.jobs {
        let job = kubernetes.job(name).await?;
        patches.push(patch_for(&action, &job)?);
        let Some(lost) = LostWork::of_retry(&job, from) else { continue };
        note(format!("a retry of {name} {lost}"));
        // --from counts as consent to repeat finished work. On a terminal the user is still asked about a running task,
        // which is easy to overlook.
        if flags.yes || from.is_some() && (lost.running.is_empty() || !has_terminal) {
            continue;
        }
        ensure!(has_terminal, "nothing was changed; to retry all the same, add --yes");
        ensure!(agrees()?, "nothing was changed");
        let latest = kubernetes.job(name).await?;
        let is_as_shown = (&latest.job.uid, latest.generation) == (&job.job.uid, job.generation)
            && LostWork::of_retry(&latest, from).is_none_or(|now| now.steps().is_subset(&lost.steps()));
        ensure!(is_as_shown, "{name} has changed meanwhile, so nothing was retried; run the command again");
    }
    send(&kubernetes, patches).await
}
