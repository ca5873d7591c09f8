//! `gpujob capacity`

use clap::Args;

use super::shared::kubernetes::KubeFlags;
use super::shared::mesos::Installation;
use super::shared::output::OutputFlag;
use super::view::capacity::draw;
use super::view::text::Canvas;
use gpujob_core::inspect::capacity::{Agent, Capacity, Gpus, gpu_model};
use gpujob_core::inspect::sanitize::sanitize;
use gpujob_core::model::history::Quarantines;
use gpujob_edges::kubernetes::reads;
use gpujob_edges::mesos::operator::AgentFacts;

#[derive(Args)]
pub struct Flags {
    /// Count the jobs of every namespace, which is the default where that is allowed and -n is not given
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// The agent attribute that names the model
    #[arg(long, default_value = "gpu_model", value_name = "NAME")]
    model_attribute: String,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    installation: Installation,
}

pub async fn run(flags: Flags, kube: &KubeFlags) -> anyhow::Result<()> {
    let kubernetes = kube.connect().await?;
    let operator = flags.installation.operator(&kubernetes).await?;
    // A user who may not read the history still gets all the rest.
    let quarantines = flags.installation.history(&kubernetes).await.unwrap_or_default().quarantines;
    let agents = gpu_agents(&operator.agents().await?, quarantines, &flags.model_attribute);
    let jobs = if flags.all_namespaces {
        reads::jobs(kubernetes.client.clone(), None).await?
    } else if kube.namespace.is_some() {
        reads::jobs(kubernetes.client.clone(), Some(&kubernetes.namespace)).await?
    } else {
        kubernetes.all_jobs_if_allowed().await?.jobs
    };
    let capacity = Capacity::new(agents, &jobs, gpujob_edges::clock::wall());
    flags.output.print(&capacity, || draw(&capacity, Canvas::of_stdout()))
}

pub fn gpu_agents(agents: &[AgentFacts], mut quarantines: Quarantines, model_attribute: &str) -> Vec<Agent> {
    quarantines.retain(|_, quarantine| quarantine.until() > gpujob_edges::clock::wall());
    let describe = |agent: &AgentFacts| Agent {
        id: agent.id.clone(),
        address: sanitize(&agent.address),
        model: gpu_model(&agent.attributes, model_attribute),
        takes_work: agent.takes_work,
        quarantined_until: quarantines.get(&agent.id).map(|quarantine| quarantine.until().stamp()),
        gpus: Gpus::of_agent(agent.gpus, agent.gpus_held, agent.takes_work && !quarantines.contains_key(&agent.id)),
    };
    agents.iter().filter(|agent| agent.gpus > 0 || quarantines.contains_key(&agent.id)).map(describe).collect()
}
