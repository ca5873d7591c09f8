//! Reads a job's output, files and usage: through the gpujob server if there is one, and else from the agents.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use http::{Method, Response};

use super::installation::Installation;
use super::kubernetes::Kubernetes;
use super::server::{ServerClient, TRANSFER_PATIENCE, unexpected_answer};
use crate::access::protocol::{
    Batch, FilesQuery, FoundTask, Listing, LogPiece, LogQuery, Results, ResultsQuery, SIZE_HEADER, START_HEADER,
    TaskList, TaskUsage,
};
use crate::access::{Access, AccessResult, Content, ErrorKind, FilePart, JobName, Settings};
use gpujob_core::model::objects::JobObject;
use gpujob_edges::kubernetes::reads;

pub struct Gateway {
    pub kubernetes: Kubernetes,
    route: Route,
    agent_patience: Duration,
    /// When each host's reads began to fail. All tasks of a dead agent share one wait.
    agents_away: Mutex<BTreeMap<String, Instant>>,
}

enum Route {
    Server(Box<ServerClient>),
    Direct(Box<Access>),
}

impl Gateway {
    /// With `direct`, the agents are reached from this machine even if the cluster has a gpujob server.
    pub async fn connect(installation: &Installation, direct: bool) -> anyhow::Result<Self> {
        let kubernetes = installation.kubernetes.clone();
        let server = if direct { None } else { ServerClient::find(&kubernetes).await };
        let route = match server {
            Some(server) => Route::Server(Box::new(server)),
            None => Route::Direct(Box::new(Access::new(Settings {
                client: kubernetes.client.clone(),
                agent_http: installation.mesos.agent_http()?,
                agent_scheme: installation.agent_scheme().await,
                directory: installation.directory().await.map_err(|error| error.to_string()),
                checks_agents: false,
                store: None,
            }))),
        };
        Ok(Self { kubernetes, route, agent_patience: Duration::ZERO, agents_away: Mutex::default() })
    }

    /// For what only the server has. `None` if the cluster has no server.
    pub async fn of_server(kubernetes: &Kubernetes) -> Option<Self> {
        let route = Route::Server(Box::new(ServerClient::find(kubernetes).await?));
        Some(Self {
            kubernetes: kubernetes.clone(),
            route,
            agent_patience: Duration::ZERO,
            agents_away: Mutex::default(),
        })
    }

    pub fn has_server(&self) -> bool {
        matches!(self.route, Route::Server(_))
    }

    /// Sets how long to wait for an unreachable server, or for an agent that has an ended task's output.
    pub fn with_patience(mut self, patience: Duration) -> Self {
        // Always bound the wait for an agent, which may never return and holds up later tasks' output.
        self.agent_patience = patience.min(TRANSFER_PATIENCE);
        if let Route::Server(server) = &mut self.route {
            server.patience = patience;
        }
        self
    }

    fn agents_away(&self) -> MutexGuard<'_, BTreeMap<String, Instant>> {
        self.agents_away.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records that the host's agent is away. Returns whether the agent is still worth waiting for.
    pub fn agent_is_away(&self, host: &str) -> bool {
        self.agents_away().entry(host.into()).or_insert_with(Instant::now).elapsed() < self.agent_patience
    }

    pub fn agent_has_answered(&self, host: &str) {
        self.agents_away().remove(host);
    }

    fn name(&self, job: &str) -> JobName {
        JobName { namespace: self.kubernetes.namespace.clone(), name: job.into() }
    }

    /// `None` if the job is deleted, or has never existed.
    pub async fn job_if_any(&self, job: &str) -> AccessResult<Option<Box<JobObject>>> {
        Ok(reads::job_if_any(self.kubernetes.client.clone(), &self.kubernetes.namespace, job).await?)
    }

    pub async fn tasks(&self, job: &str, query: &LogQuery) -> AccessResult<TaskList> {
        match &self.route {
            Route::Direct(access) => access.tasks(&self.name(job), query).await,
            Route::Server(server) => server.get_json(&server.job_uri(job, "log", query)).await,
        }
    }

    pub async fn read_log(&self, job: &str, task: &FoundTask, query: LogQuery) -> AccessResult<LogPiece> {
        let server = match &self.route {
            Route::Direct(access) => return access.read_log_of(task, &query).await,
            Route::Server(server) => server,
        };
        let label = &task.label;
        let query =
            LogQuery { step: Some(label.step.clone()), index: label.index, launch: Some(label.launch), ..query };
        let response = server.get(&server.job_uri(job, "log", &query)).await?;
        let start = number_in(&response, START_HEADER)?;
        let file_size = number_in(&response, SIZE_HEADER)?;
        Ok(LogPiece { start, file_size, bytes: response.into_body() })
    }

    pub async fn list_files(&self, job: &str, query: &FilesQuery) -> AccessResult<Listing> {
        match &self.route {
            Route::Direct(access) => Box::pin(access.list_files(&self.name(job), query)).await,
            Route::Server(server) => server.get_json(&server.job_uri(job, "files", query)).await,
        }
    }

    pub async fn read_file(&self, job: &str, query: &FilesQuery) -> AccessResult<FilePart> {
        match &self.route {
            Route::Direct(access) => Box::pin(access.read_file(&self.name(job), query)).await,
            Route::Server(server) => {
                let response = server.stream(Method::GET, &server.job_uri(job, "files", query), Vec::new()).await?;
                Ok(FilePart { file_size: number_in(&response, SIZE_HEADER)?, content: response.into_body() })
            }
        }
    }

    pub async fn read_batch(&self, job: &str, batch: &Batch) -> AccessResult<Content> {
        match &self.route {
            Route::Direct(access) => Box::pin(access.read_batch(&self.name(job), batch.clone())).await,
            Route::Server(server) => {
                let body = serde_json::to_vec(batch).map_err(|error| ErrorKind::Invalid.error(error))?;
                Ok(server.stream(Method::POST, &server.job_uri(job, "files", &()), body).await?.into_body())
            }
        }
    }

    /// Asks again until the answer has all the rows.
    pub async fn results(&self, job: &str, query: ResultsQuery) -> AccessResult<Results> {
        self.results_up_to(job, query, u32::MAX).await
    }

    /// Asks again until the answer has the rows up to `last_index`. It may have later rows too.
    pub async fn results_up_to(&self, job: &str, mut query: ResultsQuery, last_index: u32) -> AccessResult<Results> {
        let Route::Server(server) = &self.route else {
            return Err(ErrorKind::NotFound.error("only the gpujob server reads the store"));
        };
        let mut results: Results = server.get_json(&server.job_uri(job, "results", &query)).await?;
        while let Some(from_index) = results.next_index.take().filter(|next| *next <= last_index) {
            query = ResultsQuery { uid: Some(results.uid.clone()), from_index, ..query };
            let more: Results = server.get_json(&server.job_uri(job, "results", &query)).await?;
            if more.run != results.run {
                return Err(ErrorKind::Failed.error("the job has begun another run; run the command again"));
            }
            results.records.extend(more.records);
            results.next_index = more.next_index;
        }
        Ok(results)
    }

    pub async fn close_files(&self, job: &str, query: &FilesQuery) -> AccessResult<()> {
        match &self.route {
            Route::Direct(access) => access.close_files(&self.name(job), query).await,
            Route::Server(server) => server.get(&server.job_uri(job, "files", query)).await.map(drop),
        }
    }

    pub async fn usage(&self, job: &str) -> AccessResult<Vec<TaskUsage>> {
        match &self.route {
            Route::Direct(access) => access.usage(&self.name(job)).await,
            Route::Server(server) => server.get_json(&server.job_uri(job, "usage", &())).await,
        }
    }
}

fn number_in<T>(response: &Response<T>, header: &str) -> AccessResult<u64> {
    let number = response.headers().get(header).and_then(|value| value.to_str().ok()?.parse().ok());
    number.ok_or_else(unexpected_answer)
}
