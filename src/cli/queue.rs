//! `gpujob queue`

use clap::Args;

use super::shared::kubernetes::{KubeFlags, Kubernetes};
use super::shared::mesos::Installation;
use super::shared::output::{OutputFlag, note};
use super::view::queue::draw;
use super::view::text::Canvas;
use crate::cluster::reads;
use crate::engine::forecast::forecast;
use crate::inspect::queue::Queue;
use crate::model::agent::AgentReport;
use crate::model::forecast::Snapshot;

#[derive(Args)]
pub struct Flags {
    /// Show the jobs of every namespace, which is the default where that is allowed and -n is not given
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    installation: Installation,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let kubernetes = kube.connect().await?;
    // Even one namespace's places and starts depend on all the others.
    let visible = kubernetes.all_jobs_if_allowed().await?;
    let scope = (!visible.are_all).then_some(kubernetes.namespace.as_str());
    let quotas = reads::quotas(kubernetes.client.clone(), scope).await.unwrap_or_else(|error| {
        note(format!("The order may be wrong, since the GpuQuotas cannot be read: {error}"));
        Vec::new()
    });
    let history = flags.installation.history(&kubernetes).await.unwrap_or_else(|error| {
        note(format!("The order may be wrong, since past use is not known: {error:#}"));
        Default::default()
    });
    let mut agents = None;
    if visible.are_all {
        let listed = list_agents(&flags.installation, &kubernetes).await;
        agents = listed.inspect_err(|error| note(format!("The agents are not known: {error:#}"))).ok();
    }

    let now = crate::clock::wall();
    let expectations =
        forecast(Snapshot { now, jobs: visible.jobs.iter().collect(), quotas, agents, history: &history });
    let mut queue = Queue::new(&visible.jobs, &expectations, now);
    if kube.namespace.is_some() && !flags.all_namespaces {
        queue.keep_only(&kubernetes.namespace);
    }
    flags.output.print(&queue, || draw(&queue, now, Canvas::of_stdout()))
}

async fn list_agents(installation: &Installation, kubernetes: &Kubernetes) -> anyhow::Result<Vec<AgentReport>> {
    let operator = installation.operator(kubernetes).await?;
    let name = &installation.mesos.framework_name;
    let frameworks = operator.frameworks().await?;
    let own =
        frameworks.into_iter().filter(|framework| framework.name == *name).max_by_key(|framework| framework.connected);
    let framework = own.ok_or_else(|| anyhow::anyhow!("Mesos has no framework {name}; set --framework-name"))?;
    Ok(operator.agent_reports(&framework.roles).await?)
}
