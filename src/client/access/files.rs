//! A job's files: those of its workspace, or else those of a step's sandbox.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::context::{Access, JobName, no_such_job, status_of};
use super::error::{AccessResult, ErrorKind};
use super::protocol::{FilesQuery, Listing};
use super::reader_job;
use super::sandbox_files::FilePart;
use gpujob_contract::reader::COPY_LINK;
use gpujob_contract::sandbox::WORK_FOLDER;
use gpujob_core::api::{GpuJobSpec, Reason, StepStatus};
use gpujob_core::inspect::files::{join, normalise};
use gpujob_core::model::ids::is_dns_label;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::sandbox::WORKSPACE_MOUNT;
use gpujob_core::model::task::TaskLabel;
use gpujob_edges::mesos::sandbox::Sandbox;

/// After this long, a request stops waiting for the reader job and answers with the reason for the delay.
const WAIT_FOR_READER: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const NO_ROOM: [Reason; 3] = [Reason::ClusterBusy, Reason::QuotaExceeded, Reason::HeldBack];

fn checked(path: &str) -> AccessResult<String> {
    normalise(path).map_err(|problem| ErrorKind::Invalid.error(problem))
}

impl Access {
    pub async fn list_files(&self, name: &JobName, query: &FilesQuery) -> AccessResult<Listing> {
        let query = FilesQuery { path: checked(&query.path)?, ..query.clone() };
        let job = self.existing_job(name).await?;
        match &job.spec {
            Ok(spec) if spec.workspace.is_some() && query.step.is_none() => {
                if query.index.is_some() {
                    return Err(
                        ErrorKind::Invalid.error("all indexes share the workspace; for one's sandbox, add --step")
                    );
                }
                self.list_workspace(name, &job, spec, query).await
            }
            _ => {
                let task = self.last_task(&job, &query).await?;
                self.list_task(&job, &task, query).await
            }
        }
    }

    pub async fn read_file(&self, name: &JobName, query: &FilesQuery) -> AccessResult<FilePart> {
        let entry = checked(&query.entry)?;
        if let Some(id) = &query.reader {
            let gone = || ErrorKind::Failed.error("the job that read the workspace is gone; run the command again");
            let reader = self.reader(name, id, true).await?.ok_or_else(gone)?;
            let Some(sandbox) = self.sandbox_of_reader(&reader).await? else {
                // Temporary: another server replica saw the reader start, and this replica's cache is behind.
                return Err(ErrorKind::Unreachable.error("the job that reads the workspace has no task"));
            };
            return self.read_sandbox_file(&sandbox, &join(COPY_LINK, &entry), query).await;
        }
        let (Some(step), Some(launch)) = (query.step.as_deref().filter(|step| is_dns_label(step)), query.launch) else {
            return Err(ErrorKind::Invalid.error("a read needs the source of a listing: reader, or step and launch"));
        };
        let job = self.recent_job(name).await?.ok_or_else(|| no_such_job(name))?;
        let sandbox = self.sandbox_of_launch(&job, step, launch).await?;
        let path = self.path_in_sandbox(&sandbox, &query.path).await?;
        self.read_sandbox_file(&sandbox, &join(&path, &entry), query).await
    }

    /// Turns a query's path into one that is relative to the sandbox itself.
    async fn path_in_sandbox(&self, sandbox: &Sandbox, path: &str) -> AccessResult<String> {
        if let Some(mounted) = path.strip_prefix('/').filter(|rest| rest.split('/').next() == Some(WORKSPACE_MOUNT)) {
            return checked(mounted);
        }
        let path = checked(path)?;
        Ok(if self.folders.has_log(sandbox).await? { join(WORK_FOLDER, &path) } else { path })
    }

    pub async fn close_files(&self, name: &JobName, query: &FilesQuery) -> AccessResult<()> {
        if let Some(id) = &query.reader
            && let Some(reader) = self.reader(name, id, false).await?
        {
            self.stop_reader(&reader).await;
        }
        Ok(())
    }

    /// The latest task of the step that the query names, or else of the last step that has run.
    async fn last_task(&self, job: &JobObject, query: &FilesQuery) -> AccessResult<TaskLabel> {
        let status = status_of(job)?;
        let is_wanted =
            |step: &&StepStatus| step.attempts > 0 && query.step.as_ref().is_none_or(|name| *name == step.name);
        let step =
            status.steps.iter().rfind(is_wanted).ok_or_else(|| ErrorKind::NotFound.error("no such step has run"))?;
        let index = query.index.unwrap_or(0);
        let is_match = |task: &TaskLabel| task.step == step.name && task.is_work() && task.index.unwrap_or(0) == index;
        let is_current = |task: &TaskLabel| step.tasks.iter().any(|own| own.id.launch() == task.launch);
        let mut tasks: Vec<TaskLabel> = status.recorded_tasks().map(TaskLabel::from).filter(is_match).collect();
        if !tasks.iter().any(is_current) {
            tasks.extend(self.tasks_on_master(job).await?.into_iter().map(|task| task.label).filter(is_match));
        }
        let last = tasks.into_iter().max_by_key(|task| task.launch);
        last.ok_or_else(|| {
            ErrorKind::NotFound.error(format!("neither status nor the master names index {index} of {}", step.name))
        })
    }

    async fn list_task(&self, job: &JobObject, task: &TaskLabel, query: FilesQuery) -> AccessResult<Listing> {
        let sandbox = self.sandbox_of_launch(job, &task.step, task.launch).await?;
        let path = self.path_in_sandbox(&sandbox, &query.path).await?;
        let listing = self.list_sandbox(&sandbox, &path, query.is_open()).await?;
        let source = FilesQuery { step: Some(task.step.clone()), launch: Some(task.launch), reader: None, ..query };
        Ok(Listing { source, ..listing })
    }

    async fn list_workspace(
        &self,
        name: &JobName,
        job: &JobObject,
        spec: &GpuJobSpec,
        mut query: FilesQuery,
    ) -> AccessResult<Listing> {
        let id = query.reader.get_or_insert_with(reader_job::new_id).clone();
        let waiting =
            |why: &str| Ok(Listing { waiting: Some(why.into()), source: query.clone(), ..Listing::default() });
        if self.reader(name, &id, false).await?.is_none() {
            let run_path = readable_workspace(job)?;
            if !self.start_reader(name, spec, run_path, &id, &query).await? {
                sleep(WAIT_FOR_READER).await;
                return waiting("too many others are reading workspaces in this namespace");
            }
        }
        let start = Instant::now();
        loop {
            let reader = self.reader(name, &id, false).await?;
            let reader =
                reader.ok_or_else(|| ErrorKind::Failed.error("the job that reads the workspace was deleted"))?;
            let answer = self.answer_of(job, &reader, &query).await;
            // Keep the reader job only while its answer is awaited or its files are to be read.
            let is_needed = match &answer {
                Ok(Some(listing)) => query.is_open() && listing.source.reader.is_some(),
                Ok(None) => true,
                Err(error) => error.is_passing(),
            };
            if !is_needed {
                self.stop_reader(&reader).await;
            }
            if let Some(listing) = answer? {
                return Ok(listing);
            }
            if start.elapsed() > WAIT_FOR_READER {
                return waiting(status_of(&reader)?.message.as_deref().unwrap_or("no controller has seen it yet"));
            }
            sleep(FIRST_PAUSE + start.elapsed() / 10).await;
        }
    }

    async fn answer_of(
        &self,
        job: &JobObject,
        reader: &JobObject,
        query: &FilesQuery,
    ) -> AccessResult<Option<Listing>> {
        if let Some(sandbox) = self.sandbox_of_reader(reader).await? {
            let listing = reader_job::read_answer(&sandbox).await?;
            return Ok(listing.map(|listing| Listing { source: query.clone(), ..listing }));
        }
        if !status_of(reader)?.steps.iter().any(|step| step.has_reason(&NO_ROOM)) {
            return Ok(None);
        }
        // The reader job has no room, and the job's task may fill the agent for a week. So read the workspace through
        // that task's sandbox, which works if the agent mounts volumes.
        let status = status_of(job)?;
        let (Some(task), Some(workspace)) = (status.live_tasks().next(), &status.workspace) else { return Ok(None) };
        let folder = join(WORKSPACE_MOUNT, &workspace.path);
        let sandbox = self.sandbox_of(job, task).await?;
        if workspace.path.starts_with('/') || self.folders.list(&sandbox, &folder).await.is_err() {
            return Ok(None);
        }
        let path = format!("/{}", join(&folder, &query.path));
        self.list_task(job, &task.into(), FilesQuery { path, ..query.clone() }).await.map(Some)
    }
}

fn readable_workspace(job: &JobObject) -> AccessResult<&str> {
    let status = status_of(job)?;
    let problem = match &status.workspace {
        _ if job.deleted.is_some() => "the job is being deleted",
        _ if status.workspace_is_gone() => "the workspace is gone",
        None => "the workspace does not exist yet, since no step has started",
        Some(workspace) => return Ok(&workspace.path),
    };
    Err(ErrorKind::NotFound.error(problem))
}
