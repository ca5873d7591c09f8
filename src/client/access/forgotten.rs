//! Finds a task and its sandbox, even after status and the master have forgotten the task.
//!
//! Status drops an index that has succeeded, and the master keeps only its last 1,000 ended tasks. The archived output
//! and the agents can still name the task, and the agent that has the sandbox is found by asking each.

use futures::{StreamExt, stream};

use super::context::{Access, JobName, master_problem, status_of};
use super::current::is_superseded;
use super::error::{AccessResult, ErrorKind, explain};
use super::logs::list_archive;
use super::protocol::LogQuery;
use gpujob_core::api::StepStatus;
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::task::{SandboxAddress, TaskLabel};
use gpujob_core::model::time::Moment;
use gpujob_edges::mesos::directory::{AgentPlace, describe};
use gpujob_edges::mesos::operator::tasks_ended_on_agent;
use gpujob_edges::mesos::sandbox::{Sandbox, agent_api};

const AGENTS_AT_ONCE: usize = 32;

impl Access {
    /// The launch of the latest task of a step's index or rank. A step that has neither has index 0.
    pub(super) async fn last_launch(
        &self,
        name: &JobName,
        job: &JobObject,
        step: &StepStatus,
        index: u32,
    ) -> AccessResult<u64> {
        let status = status_of(job)?;
        let latest = |tasks: Vec<TaskLabel>| {
            let is_match =
                |task: &TaskLabel| task.step == step.name && task.is_work() && task.index.unwrap_or(0) == index;
            let launches = tasks.into_iter().filter(is_match).map(|task| task.launch);
            launches.filter(|launch| !is_superseded(status, step, index, *launch)).max()
        };
        if let Some(launch) = latest(step.tasks.iter().map(TaskLabel::from).collect()) {
            return Ok(launch);
        }
        let mut known = Vec::from_iter(status.recorded_tasks().map(TaskLabel::from));
        known.extend(self.tasks_on_master(job).await?.into_iter().map(|task| task.label));
        if let Some(launch) = latest(known) {
            return Ok(launch);
        }
        // An index that has not ended is in status if it has run at all, so older tasks are of an earlier spec or run.
        let has_run = if step.array_size.is_some() { step.has_ended_index(index) } else { !step.tasks.is_empty() };
        if !has_run {
            return Err(ErrorKind::NotFound.error(format!("index {index} of {} has not run", step.name)));
        }
        if let Some(store) = &self.settings.store {
            let query = LogQuery { step: Some(step.name.clone()), index: Some(index), ..LogQuery::default() };
            let archived = list_archive(store, name, Some(&job.job.uid), &query, Moment(i64::MIN)).await?;
            if let Some(launch) = archived.and_then(|(_, archived)| latest(archived.tasks)) {
                return Ok(launch);
            }
        }
        let agents = self.directory()?.all_agents().await.map_err(master_problem)?;
        let questions = Vec::from_iter(agents.iter().map(|agent| self.tasks_ended_on(agent, job)));
        latest(stream::iter(questions).buffer_unordered(AGENTS_AT_ONCE).concat().await).ok_or_else(|| {
            let nobody = "neither status, the master nor any agent names";
            ErrorKind::NotFound.error(format!("{nobody} index {index} of {}", step.name))
        })
    }

    /// An agent that does not answer counts as having none, since its sandboxes cannot be read either.
    async fn tasks_ended_on(&self, agent: &AgentPlace, job: &JobObject) -> Vec<TaskLabel> {
        let Ok(api) = agent_api(self.settings.agent_scheme, &agent.address) else { return Vec::new() };
        let tasks = tasks_ended_on_agent(&self.settings.agent_http, api).await.unwrap_or_default();
        let own = tasks.iter().filter(|task| task.id.job() == Some(&job.job.uid));
        own.filter_map(|task| Some(describe(task, Some(agent))?.task.label)).collect()
    }

    pub(super) async fn find_sandbox(&self, job: &JobObject, step: &str, launch: u64) -> AccessResult<Sandbox> {
        let task_id = TaskId::new(&job.job.uid, step, launch);
        if let Some(address) = self.found_sandboxes.get(&task_id) {
            return self.sandbox_at(&address);
        }
        match self.sandbox_of_launch(job, step, launch).await {
            Err(error) if error.kind == ErrorKind::NotFound && launch <= status_of(job)?.launches => {}
            known => return known,
        }
        let address = self.search_agents(&task_id).await?;
        self.found_sandboxes.insert(task_id, address.clone());
        self.sandbox_at(&address)
    }

    async fn search_agents(&self, task_id: &TaskId) -> AccessResult<SandboxAddress> {
        let directory = self.directory()?;
        let framework_ids = directory.framework_ids().await.map_err(master_problem)?;
        let mut questions = Vec::new();
        for agent in directory.all_agents().await.map_err(master_problem)? {
            for framework_id in &framework_ids {
                questions.push(self.check_sandbox(SandboxAddress {
                    agent_address: agent.address.clone(),
                    framework_id: framework_id.clone(),
                    task_id: task_id.clone(),
                }));
            }
        }
        let mut answers = stream::iter(questions).buffer_unordered(AGENTS_AT_ONCE);
        let mut problem = ErrorKind::NotFound.error("no agent has its sandbox any more");
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(address) => return Ok(address),
                Err(error) if error.kind == ErrorKind::NotFound => {}
                Err(_) if problem.kind == ErrorKind::Unreachable => {}
                Err(error) => {
                    // An agent that is away may have the sandbox, so the caller has to be able to wait.
                    let kind = if error.kind == ErrorKind::Unreachable { error.kind } else { ErrorKind::NotFound };
                    problem = kind.error(format!("no agent that answers has its sandbox, and {error}"));
                }
            }
        }
        Err(problem)
    }

    async fn check_sandbox(&self, address: SandboxAddress) -> AccessResult<SandboxAddress> {
        let sandbox = self.sandbox_at(&address)?;
        sandbox.list_only("", &[""]).await.map_err(explain(&sandbox))?;
        Ok(address)
    }
}
