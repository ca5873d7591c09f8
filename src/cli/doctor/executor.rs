//! The checks on how agents get the executor.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::finding::Finding;
use gpujob_client::connect::Kubernetes;
use gpujob_core::api::{JobStatus, Reason, TaskRecord};
use gpujob_core::inspect::text::{counted, sanitize};
use gpujob_core::model::time::{Moment, hours};
use gpujob_edges::clock;
use gpujob_edges::kubernetes::{ClusterError, reads};
use gpujob_edges::mesos::executor_url;
use gpujob_edges::mesos::http::Http;
use gpujob_edges::mesos::operator::AgentFacts;
use gpujob_edges::mesos::session::ExecutorLocation;

const ROUTE_FIX: &str = "let agents reach that address through any firewall or NetworkPolicy, or set the controller's \
                         --advertise-address (advertiseAddress in the chart)";

/// `location` is what the controller has published.
pub async fn check_location(location: Option<&ExecutorLocation>, agents: &[AgentFacts], http: &Http) -> Vec<Finding> {
    let url = match location {
        Some(ExecutorLocation::Fetched { url }) => url,
        Some(ExecutorLocation::Installed { path }) => {
            return vec![Finding::ok("executor", format!("agents run the one that is installed at {path}"))];
        }
        None => {
            let message = "no ConfigMap of the controller says how agents get it, so that was not checked";
            let fix = "run this as an administrator, once a controller of this release has subscribed to Mesos";
            return vec![Finding::warning("executor", message, fix)];
        }
    };
    let mut findings = vec![Finding::ok("executor", format!("agents fetch it from {url}"))];
    let problem = match executor_url::gives_executor(http, url).await {
        Ok(true) => None,
        Ok(false) => Some("the content does not have the digest in the URL".to_owned()),
        Err(error) => Some(error.to_string()),
    };
    if let Some(problem) = problem {
        let message = format!("that URL does not give the executor from here, and may fail for agents too: {problem}");
        findings.push(Finding::warning("executor", message, ROUTE_FIX));
    }
    findings.extend(check_loopback(url, agents));
    findings
}

/// A controller that reaches its master over loopback advertises a loopback address too.
fn check_loopback(url: &str, agents: &[AgentFacts]) -> Option<Finding> {
    let advertised: SocketAddr = url.parse::<http::Uri>().ok()?.authority()?.as_str().parse().ok()?;
    let is_remote =
        |agent: &&AgentFacts| agent.address.parse().is_ok_and(|address: SocketAddr| !address.ip().is_loopback());
    let remote: Vec<String> = agents.iter().filter(is_remote).map(|agent| sanitize(&agent.address)).collect();
    if !advertised.ip().is_loopback() || remote.is_empty() {
        return None;
    }
    let message = "that URL is on loopback, so only agents on the controller's own machine can fetch the executor";
    let mut finding = Finding::warning("executor", message, "set the controller's --advertise-address");
    finding.agents = remote;
    Some(finding)
}

/// Looks at the jobs of all namespaces, or else at those of the user's own namespace.
pub async fn check_attempts(cluster: &Kubernetes) -> Option<Finding> {
    let mut listed = reads::jobs(cluster.client.clone(), None).await;
    if let Err(ClusterError::Refused { code: 403, .. }) = listed {
        listed = reads::jobs(cluster.client.clone(), Some(&cluster.namespace)).await;
    }
    match listed {
        Ok(jobs) => {
            let statuses: Vec<&JobStatus> = jobs.iter().filter_map(|job| job.status.as_ref().ok()).collect();
            failed_attempts(&statuses, clock::wall() - hours(1))
        }
        Err(error) => {
            let message = format!("recent attempts were not checked, since jobs cannot be listed: {error}");
            Some(Finding::warning("executor", message, "run this as an administrator"))
        }
    }
}

/// An agent's failures are left out once a later task has started on that agent, since the fault has then been mended.
fn failed_attempts(statuses: &[&JobStatus], since: Moment) -> Option<Finding> {
    let last_starts = last_start_by_agent(statuses);
    let is_unmended_failure = |task: &&TaskRecord| {
        let Some(end) = task.end_time.as_ref().map(Moment::from) else { return false };
        let is_mended = last_starts.get(task.agent_address.as_str()).is_some_and(|start| *start >= end);
        task.reason == Some(Reason::ExecutorUnavailable) && end >= since && !is_mended
    };
    let mut attempts = BTreeSet::new();
    let mut agents = BTreeSet::new();
    let mut explanations = BTreeMap::new();
    for status in statuses {
        for task in tasks_of(status).filter(is_unmended_failure) {
            attempts.insert(&task.id);
            agents.insert(sanitize(&task.agent_address));
            explanations.extend(explanation(status, &task.step).map(|text| (&task.end_time, text)));
        }
    }
    if attempts.is_empty() {
        return None;
    }
    let mut message = format!("{} of the last hour ended with ExecutorUnavailable", counted(attempts.len(), "attempt"));
    if let Some((_, latest)) = explanations.last_key_value() {
        message += &format!(": {latest}");
    }
    let fix = "let those agents reach the controller's --advertise-address, or install the executor on them with \
               `gpujob executor --write`, at the controller's --executor-path";
    let mut finding = Finding::error("executor", message, fix);
    finding.agents = Vec::from_iter(agents);
    Some(finding)
}

fn tasks_of(status: &JobStatus) -> impl Iterator<Item = &TaskRecord> {
    status.steps.iter().flat_map(|step| &step.tasks).chain(&status.past_attempts)
}

fn last_start_by_agent<'a>(statuses: &[&'a JobStatus]) -> BTreeMap<&'a str, Moment> {
    let mut last_starts = BTreeMap::new();
    for task in statuses.iter().flat_map(|status| tasks_of(status)) {
        if let Some(start) = task.start_time.as_ref().map(Moment::from)
            && task.reason != Some(Reason::ExecutorUnavailable)
        {
            let last = last_starts.entry(task.agent_address.as_str()).or_insert(start);
            *last = start.max(*last);
        }
    }
    last_starts
}

/// A task's record has no message, so this is its step's message, for as long as that is about the executor.
fn explanation<'a>(status: &'a JobStatus, step_name: &str) -> Option<&'a str> {
    let step = status.steps.iter().find(|step| step.name == step_name)?;
    let message = step.message.as_deref()?;
    let is_about_executor = step.reason == Some(Reason::ExecutorUnavailable) || message.contains("executor");
    is_about_executor.then_some(message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::api::StepStatus;

    fn failure(id: &str, agent: &str, second: i64) -> TaskRecord {
        TaskRecord {
            id: id.into(),
            step: "a".into(),
            agent_address: agent.into(),
            reason: Some(Reason::ExecutorUnavailable),
            end_time: Some(Moment(second * 1000).stamp()),
            ..TaskRecord::default()
        }
    }

    #[test]
    fn recent_failures_are_reported_with_their_message_unless_their_agent_has_since_started_a_task() {
        let started = TaskRecord {
            agent_address: "mended".into(),
            start_time: Some(Moment(30_000).stamp()),
            ..TaskRecord::default()
        };
        let step = StepStatus {
            name: "a".into(),
            reason: Some(Reason::ExecutorUnavailable),
            message: Some("no route".into()),
            tasks: vec![failure("3", "broken", 20), started],
            ..StepStatus::default()
        };
        let past_attempts = vec![failure("1", "long ago", 5), failure("2", "mended", 20), failure("3", "broken", 20)];
        let status = JobStatus { steps: vec![step], past_attempts, ..JobStatus::default() };

        let finding = failed_attempts(&[&status], Moment(10_000)).unwrap();
        assert_eq!(finding.agents, ["broken"]);
        assert_eq!(finding.message, "1 attempt of the last hour ended with ExecutorUnavailable: no route");
        assert!(failed_attempts(&[&status], Moment(21_000)).is_none());
    }
}
