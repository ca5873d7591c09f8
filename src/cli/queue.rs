//! `gpujob queue`

use clap::Args;

use super::shared::kubernetes::{KubeFlags, Kubernetes};
use super::shared::mesos::Installation;
use super::shared::output::{OutputFlag, note};
use super::view::queue::draw;
use super::view::text::Canvas;
use gpujob_core::inspect::queue::Queue;
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::forecast::Snapshot;
use gpujob_core::model::history::History;
use gpujob_core::model::objects::{JobObject, QuotaObject};
use gpujob_core::model::time::Moment;
use gpujob_edges::kubernetes::reads;
use gpujob_engine::forecast::forecast;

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
    let surroundings = Surroundings::read(&flags.installation, &kubernetes, visible.are_all).await;
    surroundings.problems.iter().for_each(note);
    let now = gpujob_edges::clock::wall();
    let mut queue = surroundings.queue(&visible.jobs, now);
    if kube.namespace.is_some() && !flags.all_namespaces {
        queue.keep_only(&kubernetes.namespace);
    }
    flags.output.print(&queue, || draw(&queue, now, Canvas::of_stdout()))
}

/// What the order and the starts depend on, besides the jobs.
pub struct Surroundings {
    quotas: Vec<QuotaObject>,
    agents: Option<Vec<AgentReport>>,
    pub history: History,
    /// What could not be read.
    pub problems: Vec<String>,
}

impl Surroundings {
    pub async fn read(installation: &Installation, kubernetes: &Kubernetes, sees_all_jobs: bool) -> Self {
        let mut surroundings =
            Self { quotas: Vec::new(), agents: None, history: History::default(), problems: Vec::new() };
        let problems = &mut surroundings.problems;
        let scope = if sees_all_jobs { None } else { Some(kubernetes.namespace.as_str()) };
        match reads::quotas(kubernetes.client.clone(), scope).await {
            Ok(quotas) => surroundings.quotas = quotas,
            Err(error) => problems.push(format!("The order may be wrong, since the GpuQuotas cannot be read: {error}")),
        }
        match installation.history(kubernetes).await {
            Ok(history) => surroundings.history = history,
            Err(error) => problems.push(format!("The order may be wrong, since past use is not known: {error:#}")),
        }
        if sees_all_jobs {
            match list_agents(installation, kubernetes).await {
                Ok(agents) => surroundings.agents = Some(agents),
                Err(error) => problems.push(format!("The agents are not known: {error:#}")),
            }
        }
        surroundings
    }

    /// With a deep queue this takes seconds.
    pub fn queue(self, jobs: &[JobObject], now: Moment) -> Queue {
        let Self { quotas, agents, history, .. } = self;
        let expectations = forecast(Snapshot { now, jobs: jobs.iter().collect(), quotas, agents, history: &history });
        Queue::new(jobs, &expectations, now)
    }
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
