//! Looks up agents and tasks on the master. The master can only list them all, so lookups share each list.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::discovery::Masters;
use super::http::Http;
use super::operator::{Operator, TaskFacts};
use gpujob_core::model::ids::{AgentId, JobUid, TaskId, parse_task_name};
use gpujob_core::model::task::{LaunchedTask, SandboxAddress, TaskLabel};

/// The shortest time between two requests for the same list, however many lookups miss.
const SHORTEST_GAP: Duration = Duration::from_millis(500);

pub struct Directory {
    masters: Masters,
    http: Http,
    agents: SharedList<AgentId, AgentPlace>,
    tasks: SharedList<TaskId, Arc<TaskFacts>>,
}

#[derive(Clone)]
pub struct AgentPlace {
    pub host: String,
    pub address: String,
}

/// A task that the master remembers.
pub struct KnownTask {
    pub task: LaunchedTask,
    /// The task's agent is still in the cluster. If not, the task's host and agent address are empty.
    pub has_agent: bool,
}

impl Directory {
    pub fn new(masters: Masters, http: Http) -> Self {
        Self { masters, http, agents: SharedList::default(), tasks: SharedList::default() }
    }

    /// `None` means that the agent has left the cluster.
    pub async fn agent(&self, id: &AgentId) -> Result<Option<AgentPlace>, String> {
        self.agents.find(id, self.list_agents()).await
    }

    pub async fn task(&self, id: &TaskId) -> Result<Option<KnownTask>, String> {
        let Some(facts) = self.tasks.find(id, self.list_tasks()).await? else { return Ok(None) };
        Ok(describe(&facts, self.agent(&facts.agent_id).await?.as_ref()))
    }

    pub async fn tasks_of_job(&self, uid: &JobUid) -> Result<Vec<KnownTask>, String> {
        let (tasks, agents) =
            tokio::try_join!(self.tasks.fresh(self.list_tasks()), self.agents.fresh(self.list_agents()))?;
        let prefix = format!("{uid}.");
        let own = tasks.range(TaskId::from(prefix.as_str())..).take_while(|(id, _)| id.starts_with(&prefix));
        Ok(own.filter_map(|(_, facts)| describe(facts, agents.get(&facts.agent_id))).collect())
    }

    pub async fn all_agents(&self) -> Result<Vec<AgentPlace>, String> {
        Ok(self.agents.fresh(self.list_agents()).await?.values().cloned().collect())
    }

    pub async fn framework_ids(&self) -> Result<Vec<String>, String> {
        let frameworks = self.operator().await?.frameworks().await;
        let frameworks = frameworks.map_err(|error| format!("the master does not list its frameworks: {error}"))?;
        Ok(frameworks.into_iter().map(|framework| framework.id).collect())
    }

    async fn operator(&self) -> Result<Operator, String> {
        let found = Operator::find(&self.masters, self.http.clone()).await;
        found.map_err(|problem| format!("no Mesos master can be used: {problem}"))
    }

    async fn list_agents(&self) -> Result<BTreeMap<AgentId, AgentPlace>, String> {
        let agents = self.operator().await?.agents().await;
        let agents = agents.map_err(|error| format!("the master does not list its agents: {error}"))?;
        Ok(agents
            .into_iter()
            .map(|agent| (agent.id, AgentPlace { host: agent.host, address: agent.address }))
            .collect())
    }

    async fn list_tasks(&self) -> Result<BTreeMap<TaskId, Arc<TaskFacts>>, String> {
        let tasks = self.operator().await?.tasks().await;
        let tasks = tasks.map_err(|error| format!("the master does not list its tasks: {error}"))?;
        Ok(tasks.into_iter().map(|task| (task.id.clone(), Arc::new(task))).collect())
    }
}

/// Gives `None` for a task of another framework, whose name or id has another form.
pub fn describe(facts: &TaskFacts, agent: Option<&AgentPlace>) -> Option<KnownTask> {
    let (job, step, index) = parse_task_name(&facts.name, &facts.id)?;
    let label = TaskLabel {
        step,
        index,
        attempt: facts.attempt.unwrap_or(1),
        launch: facts.id.launch(),
        host: agent.map(|agent| agent.host.clone()).unwrap_or_default(),
    };
    let sandbox = SandboxAddress {
        agent_address: agent.map(|agent| agent.address.clone()).unwrap_or_default(),
        framework_id: facts.framework_id.clone(),
        task_id: facts.id.clone(),
    };
    Some(KnownTask { task: LaunchedTask { job, label, sandbox }, has_agent: agent.is_some() })
}

type List<Id, T> = Arc<BTreeMap<Id, T>>;

struct SharedList<Id, T> {
    /// The last list that arrived. Its entries never go stale, because what an id stands for never changes.
    last_good: Mutex<List<Id, T>>,
    last_request: tokio::sync::Mutex<Option<Request<Id, T>>>,
}

struct Request<Id, T> {
    sent: Instant,
    answer: Result<List<Id, T>, String>,
}

impl<Id, T> Default for SharedList<Id, T> {
    fn default() -> Self {
        Self { last_good: Mutex::default(), last_request: tokio::sync::Mutex::default() }
    }
}

impl<Id: Ord, T: Clone> SharedList<Id, T> {
    async fn find(
        &self,
        id: &Id,
        list: impl Future<Output = Result<BTreeMap<Id, T>, String>>,
    ) -> Result<Option<T>, String> {
        let known = self.last_good.lock().unwrap_or_else(PoisonError::into_inner).get(id).cloned();
        if known.is_some() {
            return Ok(known);
        }
        Ok(self.fresh(list).await?.get(id).cloned())
    }

    /// Returns a list that was asked for after this call began.
    async fn fresh(&self, list: impl Future<Output = Result<BTreeMap<Id, T>, String>>) -> Result<List<Id, T>, String> {
        let wanted = Instant::now();
        let mut last_request = self.last_request.lock().await;
        if let Some(last) = &*last_request {
            if last.sent >= wanted {
                return last.answer.clone();
            }
            sleep_until(last.sent + SHORTEST_GAP).await;
        }
        let sent = Instant::now();
        let answer = Box::pin(list).await.map(Arc::new);
        if let Ok(list) = &answer {
            *self.last_good.lock().unwrap_or_else(PoisonError::into_inner) = list.clone();
        }
        *last_request = Some(Request { sent, answer: answer.clone() });
        answer
    }
}
