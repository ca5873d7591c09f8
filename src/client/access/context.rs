//! What all reads share: the clients, a cache of jobs, and finding a task's sandbox.

use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;

use super::error::{AccessError, AccessResult, ErrorKind};
use super::folder_cache::FolderCache;
use super::sample_cache::SampleCache;
use gpujob_core::api::{JobStatus, TaskRecord};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::task::SandboxAddress;
use gpujob_core::model::time::Moment;
use gpujob_edges::kubernetes::{namespaces, reads};
use gpujob_edges::mesos::directory::Directory;
use gpujob_edges::mesos::http::Http;
use gpujob_edges::mesos::sandbox::Sandbox;
use gpujob_edges::store::Store;

/// Jobs are cached, since following an array or copying a folder needs the job hundreds of times a second.
const JOB_LIFETIME: Duration = Duration::from_secs(1);
const JOBS_KEPT: u64 = 32;
/// An agent's samples are cached, since the requests of one `top` arrive a few at a time.
const SAMPLE_LIFETIME: Duration = Duration::from_secs(2);
const FOUND_SANDBOXES_KEPT: u64 = 10_000;
/// Room for the digests of an array of 100,000 indexes, each with a few artifacts.
const RECORD_DIGESTS_KEPT: u64 = 500_000;
const FINDINGS_LIFETIME: Duration = Duration::from_secs(300);

pub struct Settings {
    pub client: Client,
    pub agent_http: Http,
    pub agent_scheme: &'static str,
    /// The error says why no master is known.
    pub directory: Result<Directory, String>,
    /// Takes each agent's address from the master, so that a forged status cannot aim a request elsewhere.
    pub checks_agents: bool,
    pub store: Option<Store>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct JobName {
    pub namespace: String,
    pub name: String,
}

pub struct Access {
    pub(super) settings: Settings,
    jobs: Cache<JobName, Option<Arc<JobObject>>>,
    pub(super) folders: FolderCache,
    pub(super) samples: SampleCache,
    /// The sandboxes that a search of the agents has found.
    pub(super) found_sandboxes: Cache<TaskId, SandboxAddress>,
    /// The sorted digests in each record that was read lately.
    pub(super) record_digests: Cache<RecordKey, Arc<[ContentDigest]>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct RecordKey {
    pub job: JobName,
    pub uid: String,
    pub run: u32,
    pub step: String,
    pub index: Option<u32>,
    pub launch: u64,
}

impl Access {
    pub fn new(settings: Settings) -> Self {
        let jobs = Cache::builder().time_to_live(JOB_LIFETIME).max_capacity(JOBS_KEPT).build();
        let samples = SampleCache::new(settings.agent_http.clone(), settings.agent_scheme, SAMPLE_LIFETIME);
        let found_sandboxes =
            Cache::builder().time_to_live(FINDINGS_LIFETIME).max_capacity(FOUND_SANDBOXES_KEPT).build();
        // A record's key takes about as much memory as ten digests.
        let weight =
            |_: &RecordKey, digests: &Arc<[ContentDigest]>| (digests.len() + 10).try_into().unwrap_or(u32::MAX);
        let record_digests = Cache::builder().eviction_policy(EvictionPolicy::lru()).time_to_live(FINDINGS_LIFETIME);
        let record_digests = record_digests.weigher(weight).max_capacity(RECORD_DIGESTS_KEPT).build();
        Self { settings, jobs, folders: FolderCache::new(), samples, found_sandboxes, record_digests }
    }

    pub(super) async fn recent_job(&self, name: &JobName) -> AccessResult<Option<Arc<JobObject>>> {
        match self.jobs.get(name) {
            Some(job) => Ok(job),
            None => self.current_job(name).await,
        }
    }

    pub(super) async fn current_job(&self, name: &JobName) -> AccessResult<Option<Arc<JobObject>>> {
        let job = reads::job_if_any(self.settings.client.clone(), &name.namespace, &name.name).await?.map(Arc::from);
        self.jobs.insert(name.clone(), job.clone());
        Ok(job)
    }

    pub(super) async fn existing_job(&self, name: &JobName) -> AccessResult<Arc<JobObject>> {
        self.current_job(name).await?.ok_or_else(|| no_such_job(name))
    }

    /// When the namespace was created. Anything older in the store belongs to an earlier namespace of the same name.
    pub async fn namespace_created(&self, namespace: &str) -> AccessResult<Moment> {
        let created = namespaces::creation_time(self.settings.client.clone(), namespace).await?;
        created.ok_or_else(|| ErrorKind::NotFound.error(format!("there is no namespace {namespace}")))
    }

    pub(super) fn directory(&self) -> AccessResult<&Directory> {
        self.settings.directory.as_ref().map_err(|problem| ErrorKind::Failed.error(problem))
    }

    pub(super) fn sandbox_at(&self, address: &SandboxAddress) -> AccessResult<Sandbox> {
        Sandbox::new(&self.settings.agent_http, self.settings.agent_scheme, address)
            .map_err(|error| AccessError::of_agent(&address.agent_address, &error))
    }

    pub(super) async fn sandbox_of(&self, job: &JobObject, task: &TaskRecord) -> AccessResult<Sandbox> {
        check_own_task(job, task)?;
        let mut address = SandboxAddress::from(task);
        if self.settings.checks_agents {
            let agent = self.directory()?.agent(&task.agent_id).await.map_err(master_problem)?;
            address.agent_address = agent.ok_or_else(agent_has_left)?.address;
        }
        self.sandbox_at(&address)
    }

    /// Asks the master if status lacks the task, as it does for a succeeded index or an old attempt.
    pub(super) async fn sandbox_of_launch(&self, job: &JobObject, step: &str, launch: u64) -> AccessResult<Sandbox> {
        let id = TaskId::new(&job.job.uid, step, launch);
        if let Some(task) = status_of(job)?.recorded_tasks().find(|task| task.id == id) {
            return self.sandbox_of(job, task).await;
        }
        match self.directory()?.task(&id).await.map_err(master_problem)? {
            Some(known) if known.has_agent => self.sandbox_at(&known.task.sandbox),
            Some(_) => Err(agent_has_left()),
            None => Err(ErrorKind::NotFound.error("neither status nor the master names that task")),
        }
    }
}

pub fn status_of(job: &JobObject) -> AccessResult<&JobStatus> {
    job.status.as_ref().map_err(|problem| ErrorKind::Failed.error(format!("{}: {problem}", job.job.name)))
}

/// Whoever may write a job's status can name any task in that status.
pub(super) fn check_own_task(job: &JobObject, task: &TaskRecord) -> AccessResult<()> {
    if task.id.job() != Some(&job.job.uid) {
        return Err(ErrorKind::Refused.error("the job's status names a task of another job"));
    }
    Ok(())
}

pub(super) fn no_such_job(name: &JobName) -> AccessError {
    ErrorKind::NotFound.error(format!("there is no GpuJob {} in namespace {}", name.name, name.namespace))
}

pub(super) fn master_problem(problem: String) -> AccessError {
    ErrorKind::Unreachable.error(problem)
}

/// The error is temporary, since a master lacks its agents for a while after a failover.
pub(super) fn agent_has_left() -> AccessError {
    ErrorKind::Unreachable.error("its agent has left the cluster")
}
