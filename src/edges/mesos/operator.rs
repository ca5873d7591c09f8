//! The operator APIs of masters and agents, which need no subscription.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use reqwest::{StatusCode, Url};

use super::discovery::Masters;
use super::http::{Http, HttpError, MAX_MESSAGE_BYTES};
use super::protocol::agents::{self, gpus_in};
use super::protocol::attributes;
use super::protocol::resources::is_open_to;
use super::protocol::task::ATTEMPT_LABEL;
use super::protocol::volumes::decode_volume;
use super::protocol::wire::{self, agent_call, master_call};
use super::urls;
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::ids::{AgentId, TaskId, VolumeId, host_and_port};
use gpujob_core::model::matching::Attributes;

const TIMEOUT: Duration = Duration::from_secs(15);
const AGENT_TIMEOUT: Duration = Duration::from_secs(5);

pub type Flags = BTreeMap<String, String>;

pub struct Operator {
    pub(super) http: Http,
    pub url: Url,
}

pub struct AgentFacts {
    pub id: AgentId,
    pub host: String,
    pub address: String,
    pub takes_work: bool,
    pub is_deactivated: bool,
    pub attributes: Arc<Attributes>,
    pub gpus: u64,
    pub gpus_held: u64,
    resources: Vec<wire::Resource>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum AgentControl {
    /// The agent gets no new tasks.
    Deactivate,
    /// The agent gets no new tasks, and its running tasks are stopped with their grace periods.
    Drain,
    Reactivate,
}

pub struct FrameworkFacts {
    pub id: String,
    pub name: String,
    pub roles: Vec<String>,
    pub connected: bool,
    pub(super) principal: Option<String>,
}

pub struct TaskFacts {
    pub id: TaskId,
    pub name: String,
    pub attempt: Option<u32>,
    pub framework_id: String,
    pub agent_id: AgentId,
}

impl AgentFacts {
    /// The workspaces on the agent, whichever installation they belong to.
    pub fn volumes(&self) -> Vec<VolumeId> {
        self.resources
            .iter()
            .filter_map(decode_volume)
            .filter(|volume| volume.is_volume)
            .map(|volume| volume.id)
            .collect()
    }

    /// Counts the GPUs that are not reserved to another role.
    pub fn gpus_open_to(&self, roles: &[String]) -> u64 {
        gpus_in(self.resources.iter().filter(|resource| roles.iter().any(|role| is_open_to(resource, role)))).whole()
    }
}

fn decode_flags(reply: Option<wire::Flags>) -> Flags {
    reply.unwrap_or_default().flags.into_iter().map(|flag| (flag.key, flag.value.unwrap_or_default())).collect()
}

impl Operator {
    pub async fn find(masters: &Masters, http: Http) -> Result<Self, String> {
        let mut problems = Vec::new();
        for endpoint in masters.candidates().await? {
            match Self::follow_redirects(&endpoint, &http).await {
                Ok(url) => return Ok(Self { http, url }),
                Err(error) => problems.push(format!("{}: {error}", endpoint.authority())),
            }
        }
        Err(problems.join("; "))
    }

    /// Returns the leader's operator API. A master that does not lead redirects to the one that does.
    async fn follow_redirects(endpoint: &Url, http: &Http) -> Result<Url, HttpError> {
        let call = wire::MasterCall { kind: master_call::Kind::GetHealth.into() };
        let mut url = urls::operator_api(endpoint).ok_or(HttpError::Malformed)?;
        for _ in 0..urls::MAX_REDIRECTS {
            let response = http.post(url.clone(), &call)?.timeout(TIMEOUT).send().await?;
            if response.status() != StatusCode::TEMPORARY_REDIRECT {
                http.check_status(response).await?;
                return Ok(url);
            }
            url = urls::redirect_target(&url, &response).ok_or(HttpError::Status(response.status()))?;
        }
        Err(HttpError::Status(StatusCode::TEMPORARY_REDIRECT))
    }

    async fn call(&self, kind: master_call::Kind) -> Result<wire::MasterReply, HttpError> {
        self.http
            .call_operator(self.url.clone(), &wire::MasterCall { kind: kind.into() }, TIMEOUT, MAX_MESSAGE_BYTES)
            .await
    }

    pub async fn flags(&self) -> Result<Flags, HttpError> {
        Ok(decode_flags(self.call(master_call::Kind::GetFlags).await?.flags))
    }

    pub async fn agents(&self) -> Result<Vec<AgentFacts>, HttpError> {
        let agents = self.call(master_call::Kind::GetAgents).await?.agents.unwrap_or_default().agents;
        let facts = |agent: wire::master_reply::Agent| AgentFacts {
            takes_work: agent.active && !agent.deactivated(),
            is_deactivated: agent.deactivated(),
            address: host_and_port(&agent.info.hostname, agent.info.port()),
            attributes: attributes::decode(&agent.info.attributes, &agent.info.hostname),
            gpus: gpus_in(&agent.total).whole(),
            gpus_held: gpus_in(&agent.allocated).whole(),
            id: agent.info.id.unwrap_or_default().value.into(),
            host: agent.info.hostname,
            resources: agent.total,
        };
        let mut agents: Vec<AgentFacts> = agents.into_iter().map(facts).collect();
        agents.sort_by(|a, b| a.address.cmp(&b.address));
        Ok(agents)
    }

    pub async fn agent_reports(&self, roles: &[String]) -> Result<Vec<AgentReport>, HttpError> {
        Ok(agents::reports(self.call(master_call::Kind::GetAgents).await?, roles))
    }

    pub async fn control_agent(&self, agent_id: &AgentId, control: AgentControl) -> Result<(), HttpError> {
        use wire::agent_control_call::{Agent, Kind};
        let agent = Some(Agent { id: wire::Id { value: agent_id.to_string() } });
        let blank = wire::AgentControlCall::default();
        let call = match control {
            AgentControl::Deactivate => {
                wire::AgentControlCall { kind: Kind::DeactivateAgent.into(), deactivate: agent, ..blank }
            }
            AgentControl::Drain => wire::AgentControlCall { kind: Kind::DrainAgent.into(), drain: agent, ..blank },
            AgentControl::Reactivate => {
                wire::AgentControlCall { kind: Kind::ReactivateAgent.into(), reactivate: agent, ..blank }
            }
        };
        self.http.call_operator(self.url.clone(), &call, TIMEOUT, MAX_MESSAGE_BYTES).await
    }

    pub async fn frameworks(&self) -> Result<Vec<FrameworkFacts>, HttpError> {
        let frameworks = self.call(master_call::Kind::GetFrameworks).await?.frameworks.unwrap_or_default().frameworks;
        let facts = |framework: wire::master_reply::FrameworkState| FrameworkFacts {
            id: framework.info.id.unwrap_or_default().value,
            name: framework.info.name,
            roles: framework.info.roles,
            connected: framework.connected,
            principal: framework.info.principal,
        };
        Ok(frameworks.into_iter().map(facts).collect())
    }

    /// Returns the tasks that run, and as many ended ones as the master remembers.
    pub async fn tasks(&self) -> Result<Vec<TaskFacts>, HttpError> {
        let tasks = self.call(master_call::Kind::GetTasks).await?.tasks.unwrap_or_default();
        Ok(tasks.live.into_iter().chain(tasks.ended).map(task_facts).collect())
    }
}

fn task_facts(task: wire::master_reply::KnownTask) -> TaskFacts {
    let label = task.labels.unwrap_or_default().labels.into_iter().find(|label| label.key == ATTEMPT_LABEL);
    TaskFacts {
        id: task.id.value.into(),
        name: String::from_utf8_lossy(&task.name).into(),
        attempt: label.and_then(|label| label.value?.parse().ok()),
        framework_id: task.framework_id.value,
        agent_id: task.agent_id.value.into(),
    }
}

/// Returns as many ended tasks as the agent remembers, which is its `--max_completed_executors_per_framework`.
pub async fn tasks_ended_on_agent(http: &Http, api: Url) -> Result<Vec<TaskFacts>, HttpError> {
    let call = agent_call::Kind::GetTasks.call();
    let reply: wire::AgentReply = http.call_operator(api, &call, AGENT_TIMEOUT, MAX_MESSAGE_BYTES).await?;
    Ok(reply.tasks.unwrap_or_default().ended.into_iter().map(task_facts).collect())
}

pub async fn agent_flags(http: &Http, api: Url) -> Result<Flags, HttpError> {
    let call = agent_call::Kind::GetFlags.call();
    let reply: wire::AgentReply = http.call_operator(api, &call, AGENT_TIMEOUT, MAX_MESSAGE_BYTES).await?;
    Ok(decode_flags(reply.flags))
}

/// Returns those of a master's or an agent's `paths` that answer without credentials.
///
/// Mesos guards each of its three kinds of endpoint by a separate flag. A plain GET shows whether a path is guarded and
/// changes nothing, because Mesos asks for credentials before it looks at a request.
pub async fn open_endpoints(http: &Http, api: &Url, paths: &[&'static str]) -> Vec<&'static str> {
    let mut open = Vec::new();
    for path in paths {
        let Ok(url) = api.join(&format!("..{path}")) else { continue };
        let Ok(response) = http.anonymous_get(url).timeout(AGENT_TIMEOUT).send().await else { continue };
        if matches!(response.status(), StatusCode::OK | StatusCode::METHOD_NOT_ALLOWED) {
            open.push(*path);
        }
    }
    open
}
