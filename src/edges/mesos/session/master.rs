//! Calls to the master that a session is subscribed to.

use std::collections::BTreeMap;
use std::time::Duration;

use reqwest::Url;
use reqwest::header::HeaderValue;

use crate::mesos::http::{Http, HttpError};
use crate::mesos::operator::Operator;
use crate::mesos::protocol::calls;
use crate::mesos::protocol::delivery::Delivery;
use crate::mesos::urls;
use gpujob_core::engine_io::Call;
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::ids::{JobUid, namespace_of_task};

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
    pub(super) async fn send(&self, call: Call, delivery: &Delivery) -> Result<(), HttpError> {
        let message = calls::encode(&call, &self.framework_id, self.principal.as_deref(), delivery);
        let request = self.http.post(self.endpoint.clone(), &message)?.header(STREAM_ID, &self.stream_id);
        let response = request.timeout(CALL_TIMEOUT).send().await?;
        self.http.check_status(response).await?;
        Ok(())
    }

    pub async fn agents(&self, roles: &[String]) -> Result<Vec<AgentReport>, HttpError> {
        self.operator()?.agent_reports(roles).await
    }

    /// Maps each job that has a task on the master to the job's namespace.
    pub async fn namespaces_of_jobs(&self) -> Result<BTreeMap<JobUid, String>, HttpError> {
        let mut namespaces = BTreeMap::new();
        for task in self.operator()?.tasks().await? {
            if task.framework_id == self.framework_id
                && let Some(uid) = task.id.job()
                && let Some(namespace) = namespace_of_task(&task.name)
            {
                namespaces.insert(uid.into(), namespace.into());
            }
        }
        Ok(namespaces)
    }

    /// Returns the principal that the master has assigned from the credentials: the user name, or for a token the one
    /// that the master lists. The master silently drops each reservation of disk that does not name this principal.
    pub(super) async fn assigned_principal(&self) -> Result<Option<String>, HttpError> {
        if let Some((username, _)) = self.http.credentials.login() {
            return Ok(Some(username));
        }
        let frameworks = match self.operator()?.frameworks().await {
            Err(error @ HttpError::Transport(_)) => return Err(error),
            listed => listed.unwrap_or_default(),
        };
        if let Some(own) = frameworks.into_iter().find(|framework| framework.id == self.framework_id) {
            return Ok(own.principal);
        }
        tracing::warn!("the master does not show this framework's principal; workspace.size needs --mesos-principal");
        Ok(None)
    }

    fn operator(&self) -> Result<Operator, HttpError> {
        Ok(Operator { http: self.http.clone(), url: urls::operator_api(&self.endpoint).ok_or(HttpError::Malformed)? })
    }
}
