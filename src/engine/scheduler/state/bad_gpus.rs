//! The quarantines of agents' GPUs that are in force, and which demands they concern.

use std::collections::{BTreeMap, BTreeSet};

use gpujob_core::model::demand::{Demand, Site};
use gpujob_core::model::history::GpuQuarantine;
use gpujob_core::model::ids::AgentId;

#[derive(Default)]
pub struct BadGpus {
    by_agent: BTreeMap<AgentId, Vec<GpuQuarantine>>,
    reporters: BTreeSet<String>,
}

impl BadGpus {
    pub fn new(quarantines: &[GpuQuarantine]) -> Self {
        let mut bad_gpus = Self::default();
        for quarantine in quarantines {
            bad_gpus.by_agent.entry(quarantine.agent_id.clone()).or_default().push(quarantine.clone());
            bad_gpus.reporters.insert(quarantine.namespace.clone());
        }
        bad_gpus
    }

    pub fn agents(&self) -> impl Iterator<Item = &AgentId> + Clone {
        self.by_agent.keys()
    }

    /// The value of `Demand::reporter` for a step of this namespace.
    pub fn reporter(&self, namespace: &str) -> Option<String> {
        self.reporters.get(namespace).cloned()
    }

    /// Whether the demand may not use the agent even if it fits no other.
    pub fn bars(&self, agent_id: &AgentId, demand: &Demand) -> bool {
        self.reported_by_own_namespace(agent_id, demand).is_some() && demand.needs_gpus()
    }

    /// The quarantine for which the demand should avoid the agent. A task that creates a volume avoids it too, if the
    /// volume would tie later steps with GPUs to that agent.
    pub fn concerning(&self, agent_id: &AgentId, demand: &Demand) -> Option<&GpuQuarantine> {
        let of_agent = self.by_agent.get(agent_id)?;
        let ties_gpu_steps = matches!(&demand.site, Site::NewVolume { envelope, .. } if envelope.need.has_gpus());
        if !demand.needs_gpus() && !ties_gpu_steps {
            return None;
        }
        let for_all = of_agent.iter().filter(|quarantine| quarantine.is_for_all);
        let own = self.reported_by_own_namespace(agent_id, demand);
        own.into_iter().chain(for_all).max_by_key(|quarantine| quarantine.until)
    }

    fn reported_by_own_namespace(&self, agent_id: &AgentId, demand: &Demand) -> Option<&GpuQuarantine> {
        let namespace = demand.reporter.as_ref()?;
        self.by_agent.get(agent_id)?.iter().find(|quarantine| quarantine.namespace == *namespace)
    }
}
