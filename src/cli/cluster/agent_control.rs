//! `gpujob cordon`, `uncordon` and `drain`

use anyhow::{Context, bail};
use clap::Args;

use crate::shared::flags::{InstallationFlags, KubeFlags};
use crate::shared::output::{self, note};
use gpujob_client::connect::Kubernetes;
use gpujob_core::inspect::text::sanitize;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::spelling;
use gpujob_edges::mesos::operator::{AgentControl, AgentFacts};

#[derive(Args)]
pub struct Flags {
    /// The agent's host name, its HOST:PORT, or its Mesos id
    host: String,
    /// Only say what would happen
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    installation: InstallationFlags,
}

pub async fn run(control: AgentControl, flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let installation = flags.installation.connect(kube).await?;
    let kubernetes = &installation.kubernetes;
    let operator = installation.operator().await?;
    let agents = operator.agents().await?;
    let agent = find_agent(&agents, &flags.host)?;
    let consequences = match control {
        AgentControl::Reactivate => Vec::new(),
        AgentControl::Deactivate | AgentControl::Drain => consequences(control, agent, kubernetes).await,
    };

    // Mesos refuses to reactivate an agent that is active.
    let has_nothing_to_do = control == AgentControl::Reactivate && !agent.is_deactivated;
    if !flags.dry_run && !has_nothing_to_do {
        operator.control_agent(&agent.id, control).await.context("Mesos did not do it")?;
    }
    let outcome = match control {
        AgentControl::Deactivate => "cordoned",
        AgentControl::Drain => "is being drained",
        AgentControl::Reactivate if has_nothing_to_do => "was not cordoned",
        AgentControl::Reactivate => "uncordoned",
    };
    let summary = format!("agent {} {outcome}{}", agent.address, if flags.dry_run { " (dry run)" } else { "" });
    output::print([summary].into_iter().chain(consequences).map(|line| sanitize(&line)))
}

fn find_agent<'a>(agents: &'a [AgentFacts], name: &str) -> anyhow::Result<&'a AgentFacts> {
    let is_named = |agent: &&AgentFacts| [&agent.host, &agent.address, agent.id.as_str()].contains(&name);
    match agents.iter().filter(is_named).collect::<Vec<_>>()[..] {
        [agent] => Ok(agent),
        [] => match spelling::similar_name(name, &Vec::from_iter(agents.iter().map(|agent| agent.host.as_str()))) {
            Some(host) => bail!("Mesos has no agent {name}; did you mean {host}?"),
            None => bail!("Mesos has no agent {name}; `gpujob capacity` lists those with GPUs"),
        },
        ref several => {
            let names: Vec<String> = several.iter().map(|agent| format!("{} ({})", agent.address, agent.id)).collect();
            bail!("{name} has several agents; name one of {}", names.join(", "))
        }
    }
}

/// One line for each workspace on the agent, and for each job that has tasks there.
async fn consequences(control: AgentControl, agent: &AgentFacts, kubernetes: &Kubernetes) -> Vec<String> {
    let jobs = match kubernetes.all_jobs_if_allowed().await {
        Ok(visible) => visible.jobs,
        Err(error) => {
            note(format!("The jobs cannot be listed: {error}"));
            Vec::new()
        }
    };
    let mut lines = Vec::new();
    for volume in agent.volumes() {
        let owner = jobs.iter().find(|job| job.job.uid == volume.uid);
        let name = owner.map_or(format!("the job with UID {}", volume.uid), |job| job.job.name.clone());
        lines.push(format!("stranded until uncordon: the workspace of {}/{name}", volume.namespace));
    }
    let has_task_there = |job: &&JobObject| {
        job.status.as_ref().is_ok_and(|status| status.live_tasks().any(|task| task.agent_id == agent.id))
    };
    let is_drain = control == AgentControl::Drain;
    let fate = if is_drain { "stopped, to run again at no cost to its retries" } else { "still running" };
    for job in jobs.iter().filter(has_task_there) {
        lines.push(format!("{fate}: {}/{}", job.job.namespace, job.job.name));
    }
    lines
}
