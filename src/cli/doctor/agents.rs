//! The checks on each agent. A finding that applies to several agents is reported once.

use std::collections::BTreeMap;

use futures::StreamExt;

use super::agent_flags::{check_fetched_executor, check_flags, check_tenant_isolation};
use super::finding::Finding;
use super::infiniband;
use gpujob_client::connect::Kubernetes;
use gpujob_core::inspect::text::{counted, sanitize};
use gpujob_core::model::ids::VolumeId;
use gpujob_core::model::matching::is_unfenced;
use gpujob_edges::kubernetes::reads;
use gpujob_edges::mesos::http::{Http, HttpError};
use gpujob_edges::mesos::operator::{AgentFacts, agent_flags, open_endpoints};
use gpujob_edges::mesos::sandbox::agent_api;

const CONCURRENT_CHECKS: usize = 32;

pub struct ControllerFacts<'a> {
    /// Empty if the roles are not known.
    pub roles: &'a [String],
    /// The controller is known to have no `--executor-path`.
    pub serves_executor: bool,
}

pub fn listing_failure(error: &HttpError) -> Finding {
    Finding::warning("agents", format!("they cannot be listed: {error}"), "allow GET_AGENTS on the master")
}

pub async fn check(agents: &[AgentFacts], scheme: &str, http: &Http, controller: &ControllerFacts<'_>) -> Vec<Finding> {
    let checks = agents.iter().map(|agent| check_agent(agent, scheme, http, controller));
    let findings_by_agent: Vec<Vec<Finding>> =
        futures::stream::iter(checks).buffered(CONCURRENT_CHECKS).collect().await;

    let mut findings = vec![check_some_take_work(agents)];
    for (agent, agent_findings) in agents.iter().zip(findings_by_agent) {
        for finding in agent_findings {
            merge(&mut findings, finding, sanitize(&agent.address));
        }
    }
    findings
}

fn merge(findings: &mut Vec<Finding>, mut finding: Finding, agent_address: String) {
    if let Some(earlier) = findings.iter_mut().find(|earlier| earlier.message == finding.message) {
        earlier.agents.push(agent_address);
    } else {
        finding.agents.push(agent_address);
        findings.push(finding);
    }
}

fn check_some_take_work(agents: &[AgentFacts]) -> Finding {
    let working = agents.iter().filter(|agent| agent.takes_work).count();
    if working == 0 {
        return Finding::error("agents", "none takes work", "start an agent, or reactivate one");
    }
    let gpus: u64 = agents.iter().map(|agent| agent.gpus).sum();
    let message = format!("{working} of {} take work; they have {}", agents.len(), counted(gpus as usize, "GPU"));
    Finding::ok("agents", message)
}

async fn check_agent(agent: &AgentFacts, scheme: &str, http: &Http, controller: &ControllerFacts<'_>) -> Vec<Finding> {
    let mut findings = Vec::from_iter(check_roles(agent, controller.roles));
    let api = match agent_api(scheme, &agent.address) {
        Ok(api) => api,
        Err(error) => {
            findings.push(unreadable_flags(&error));
            return findings;
        }
    };
    let open = open_endpoints(http, &api, &["/api/v1", "/flags"]).await;
    if !open.is_empty() {
        let message = format!(
            "anyone who can reach the agent may use {}, and so read tasks' secrets and output",
            open.join(", ")
        );
        let fix = "start it with --http_credentials, --authenticate_http_readonly and --authenticate_http_readwrite";
        findings.push(Finding::error("authentication", message, fix));
    }
    match agent_flags(http, api).await {
        Ok(flags) => {
            findings.extend(check_tenant_isolation(&flags));
            findings.extend(check_flags(&flags, agent.gpus > 0, is_unfenced(&agent.attributes)));
            if agent.gpus > 0 {
                findings.extend(infiniband::check(&flags));
            }
            if controller.serves_executor {
                findings.extend(check_fetched_executor(&flags));
            }
        }
        Err(error) => findings.push(unreadable_flags(&error)),
    }
    findings
}

fn check_roles(agent: &AgentFacts, roles: &[String]) -> Option<Finding> {
    if roles.is_empty() || agent.gpus_open_to(roles) >= agent.gpus {
        return None;
    }
    let fix = "unreserve them, or add their role to the controller's --mesos-role";
    Some(Finding::warning("role", "GPUs are reserved to a role that the controller does not have", fix))
}

fn unreadable_flags(error: &HttpError) -> Finding {
    let fix = match error {
        HttpError::Unauthorized => "give --agent-authorization-file and --mesos-master",
        _ => "run this where the agents' ports can be reached, as `gpujob logs` needs too",
    };
    Finding::warning("agents", format!("the flags cannot be read, so they were not checked: {error}"), fix)
}

/// Finds the volumes whose job has vanished.
///
/// List `agents` before this call reads the jobs, or a new job's volume could seem to have no job.
pub async fn check_volumes(cluster: &Kubernetes, agents: &[AgentFacts], installation: &str) -> Vec<Finding> {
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
