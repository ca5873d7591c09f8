//! Finds the volumes whose job has vanished.

use std::collections::BTreeMap;

use super::finding::Finding;
use gpujob_client::connect::Kubernetes;
use gpujob_core::inspect::text::sanitize;
use gpujob_core::model::ids::VolumeId;
use gpujob_edges::kubernetes::reads;
use gpujob_edges::mesos::operator::AgentFacts;

/// The agents must have been listed before this reads the jobs. Otherwise a new job's volume could seem to have no job.
pub async fn check(cluster: &Kubernetes, agents: &[AgentFacts], installation: &str) -> Vec<Finding> {
    let mut by_namespace: BTreeMap<String, Vec<(VolumeId, &AgentFacts)>> = BTreeMap::new();
    for agent in agents {
        for volume in agent.volumes().into_iter().filter(|volume| volume.installation == installation) {
            by_namespace.entry(volume.namespace.clone()).or_default().push((volume, agent));
        }
    }
    let mut findings = Vec::new();
    for (namespace, volumes) in by_namespace {
        match reads::job_uids(cluster.client.clone(), &namespace).await {
            Ok(uids) => {
                let leaked = volumes.iter().filter(|(volume, _)| !uids.contains(&volume.uid));
                findings.extend(leaked.map(|(volume, agent)| leaked_volume(volume, agent)));
            }
            Err(error) => {
                let message = format!("those of namespace {namespace} were not checked: {error}");
                findings.push(Finding::warning("volumes", message, "run this as an administrator"));
            }
        }
    }
    findings
}

fn leaked_volume(volume: &VolumeId, agent: &AgentFacts) -> Finding {
    let message = format!(
        "a job of namespace {} has vanished and left its workspace, which the controller destroys after \
         --keep-leaked-volumes-hours",
        volume.namespace
    );
    let fix = format!("to keep the files, copy them from volumes/roles/*/{volume} in the agent's --work_dir");
    let mut finding = Finding::warning("volumes", message, fix);
    finding.agents.push(sanitize(&agent.address));
    finding
}
