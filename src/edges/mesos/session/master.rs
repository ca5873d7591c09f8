//! Calls to the master that a session is subscribed to.

use std::collections::BTreeMap;
use std::time::Duration;

use reqwest::Url;
use reqwest::header::HeaderValue;

use crate::mesos::http::{Http, HttpError, MAX_MESSAGE_BYTES};
use crate::mesos::protocol::{agents, calls, wire};
use crate::mesos::urls;
use gpujob_core::engine_io::Call;
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::ids::{JobUid, job_of_task, namespace_of_task};

/// This header ties a call to its subscription.
pub(super) const STREAM_ID: &str = "Mesos-Stream-Id";
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Master {
    pub(super) http: Http,
    pub endpoint: Url,
    pub framework_id: String,
    pub(super) stream_id: HeaderValue,
    pub(super) principal: Option<String>,
}

impl Master {
    pub(super) async fn send(&self, call: &Call) -> Result<(), HttpError> {
        let message = calls::encode(call, &self.framework_id, self.principal.as_deref());
        let request = self.http.post(self.endpoint.clone(), &message)?.header(STREAM_ID, &self.stream_id);
        let response = request.timeout(CALL_TIMEOUT).send().await?;
        self.http.check_status(response).await?;
        Ok(())
    }

    pub async fn agents(&self, roles: &[String]) -> Result<Vec<AgentReport>, HttpError> {
        let reply = self.call_operator(self.operator_api()?, wire::master_call::Kind::GetAgents).await?;
        Ok(agents::reports(reply, roles))
    }

    /// The namespace of each job of which the master knows a task.
    pub async fn namespaces_of_jobs(&self) -> Result<BTreeMap<JobUid, String>, HttpError> {
        let reply = self.call_operator(self.operator_api()?, wire::master_call::Kind::GetTasks).await?;
        let tasks = reply.tasks.unwrap_or_default();
        let mut namespaces = BTreeMap::new();
        for task in tasks.live.iter().chain(&tasks.ended) {
            if task.framework_id.value == self.framework_id
                && let Some(uid) = job_of_task(&task.id.value)
                && let Some(namespace) = namespace_of_task(&String::from_utf8_lossy(&task.name))
            {
                namespaces.insert(uid.into(), namespace.into());
            }
        }
        Ok(namespaces)
    }

    /// Given credentials and no principal, the master fills one in, and then silently drops each reservation that does
    /// not name it. That principal is the user name, or for a token whatever the master shows.
    pub(super) async fn assigned_principal(&self) -> Result<Option<String>, HttpError> {
        if let Some((username, _)) = self.http.credentials.login() {
            return Ok(Some(username));
        }
        let frameworks = match self.call_operator(self.operator_api()?, wire::master_call::Kind::GetFrameworks).await {
            Ok(reply) => reply.frameworks.unwrap_or_default().frameworks,
            Err(error @ HttpError::Transport(_)) => return Err(error),
            Err(_) => Vec::new(),
        };
        for framework in frameworks {
            if framework.info.id.is_some_and(|id| id.value == self.framework_id) {
                return Ok(framework.info.principal);
            }
        }
        tracing::warn!("the master does not show this framework's principal; workspace.size needs --mesos-principal");
        Ok(None)
    }

    fn operator_api(&self) -> Result<Url, HttpError> {
        urls::operator_api(&self.endpoint).ok_or(HttpError::Malformed)
    }

    async fn call_operator(&self, api: Url, kind: wire::master_call::Kind) -> Result<wire::MasterReply, HttpError> {
        self.http.call_operator(api, &wire::MasterCall { kind: kind.into() }, CALL_TIMEOUT, MAX_MESSAGE_BYTES).await
    }
}
