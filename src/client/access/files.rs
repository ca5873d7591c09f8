//! A job's files: those of its workspace, or else those of a step's sandbox.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::context::{Access, JobName, no_such_job, status_of};
use super::error::{AccessResult, ErrorKind};
use super::protocol::{Batch, FilesQuery, Listing, MAX_BATCH_ITEMS};
use super::reader_job::{self, RunFolders};
use super::sandbox_files::{Content, FilePart};
use gpujob_contract::reader::{COPY_LINK, PACK_FILE};
use gpujob_contract::sandbox::WORK_FOLDER;
use gpujob_core::api::{GpuJobSpec, Reason, StepStatus};
use gpujob_core::inspect::files::{file_name, join, normalise};
use gpujob_core::model::ids::is_dns_label;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::sandbox::WORKSPACE_MOUNT;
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
                let step = step_that_has_run(&job, &query)?;
                let launch = match query.launch {
                    Some(launch) => launch,
                    None => self.last_launch(name, &job, step, query.index.unwrap_or(0)).await?,
                };
                self.list_task(&job, &step.name, launch, query).await
            }
        }
    }

    pub async fn read_file(&self, name: &JobName, query: &FilesQuery) -> AccessResult<FilePart> {
        let entry = checked(&query.entry)?;
        let (sandbox, top) = self.listed_place(name, query).await?;
        if query.pack && query.reader.is_some() {
            // No listing has the pack's size and time, and the pack never changes.
            let pack = self.folders.stat(&sandbox, PACK_FILE, false).await?;
            let query = FilesQuery { size: pack.size, modified: pack.modified, ..query.clone() };
            return self.read_sandbox_file(&sandbox, PACK_FILE, &query).await;
        }
        self.read_sandbox_file(&sandbox, &join(&top, &entry), query).await
    }

    pub async fn read_batch(&self, name: &JobName, batch: Batch) -> AccessResult<Content> {
        let item_count = match &batch {
            Batch::SmallFiles { files, .. } => files.len(),
            Batch::Listings(trees) => trees.len(),
            Batch::Contents(trees) => trees.iter().map(|tree| tree.ranges.len().max(1)).sum(),
        };
        if item_count > MAX_BATCH_ITEMS {
            return Err(ErrorKind::TooLarge.error(format!("one request reads at most {MAX_BATCH_ITEMS} things")));
        }
        match batch {
            Batch::SmallFiles { source, mut files } => {
                let (sandbox, top) = self.listed_place(name, &source).await?;
                for file in &mut files {
                    file.entry = join(&top, &checked(&file.entry)?);
                }
                self.read_small_files(&sandbox, &files).await
            }
            Batch::Listings(trees) => self.read_listings(name, &trees).await,
            Batch::Contents(trees) => self.read_contents(name, trees).await,
        }
    }

    /// Returns the sandbox that serves the entries of a listing with this source, and the listed path within it.
    async fn listed_place(&self, name: &JobName, source: &FilesQuery) -> AccessResult<(Sandbox, String)> {
        if let Some(id) = &source.reader {
            let gone = || ErrorKind::Failed.error("the job that read the workspace is gone; run the command again");
            let reader = self.reader(name, id, true).await?.ok_or_else(gone)?;
            let Some(sandbox) = self.sandbox_of_reader(&reader).await? else {
                // Temporary: another server replica saw the reader start, and this replica's cache is behind.
                return Err(ErrorKind::Unreachable.error("the job that reads the workspace has no task"));
            };
            return Ok((sandbox, COPY_LINK.into()));
        }
        let (Some(step), Some(launch)) = (source.step.as_deref().filter(|step| is_dns_label(step)), source.launch)
        else {
            return Err(ErrorKind::Invalid.error("a read needs the source of a listing: reader, or step and launch"));
        };
        let job = self.recent_job(name).await?.ok_or_else(|| no_such_job(name))?;
        let sandbox = self.find_sandbox(&job, step, launch).await?;
        let path = self.path_in_sandbox(&sandbox, &source.path).await?;
        Ok((sandbox, path))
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

    async fn list_task(&self, job: &JobObject, step: &str, launch: u64, query: FilesQuery) -> AccessResult<Listing> {
        let sandbox = self.find_sandbox(job, step, launch).await?;
        let path = self.path_in_sandbox(&sandbox, &query.path).await?;
        let listing = self.list_sandbox(&sandbox, &path, query.is_open()).await?;
        let source = FilesQuery { step: Some(step.into()), launch: Some(launch), reader: None, ..query };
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
            let folders = readable_workspace(job, query.run)?;
            if !self.start_reader(name, spec, &folders, &id, &query).await? {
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
        let folders = readable_workspace(job, query.run)?;
        let folder = join(WORKSPACE_MOUNT, folders.earlier.as_deref().unwrap_or(folders.present));
        let sandbox = self.sandbox_of(job, task).await?;
        if workspace.path.starts_with('/') || self.folders.list(&sandbox, &folder).await.is_err() {
            return Ok(None);
        }
        let path = format!("/{}", join(&folder, &query.path));
        self.list_task(job, &task.step, task.id.launch(), FilesQuery { path, ..query.clone() }).await.map(Some)
    }
}

/// The step that the query names, or else the last step that has run.
fn step_that_has_run<'a>(job: &'a JobObject, query: &FilesQuery) -> AccessResult<&'a StepStatus> {
    let status = status_of(job)?;
    if query.run.is_some_and(|run| run != status.run) {
        return Err(ErrorKind::NotFound.error("only the sandboxes of the latest run can be read"));
    }
    let is_wanted = |step: &&StepStatus| step.attempts > 0 && query.step.as_ref().is_none_or(|name| *name == step.name);
    status.steps.iter().rfind(is_wanted).ok_or_else(|| ErrorKind::NotFound.error("no such step has run"))
}

fn readable_workspace(job: &JobObject, run: Option<u32>) -> AccessResult<RunFolders<'_>> {
    let status = status_of(job)?;
    let missing = |problem: &str| Err(ErrorKind::NotFound.error(problem));
    let workspace = match &status.workspace {
        _ if job.deleted.is_some() => return missing("the job is being deleted"),
        _ if status.workspace_is_gone() => return missing("the workspace is gone"),
        None => return missing("the workspace does not exist yet, since no step has started"),
        Some(workspace) => workspace,
    };
    let mut folders = RunFolders { present: &workspace.path, earlier: None };
    if let Some(run) = run.filter(|run| *run != status.run) {
        let declared = job.spec.as_ref().ok().and_then(|spec| spec.workspace.as_ref());
        let works_in_lenders_folder =
            declared.is_some_and(|own| own.from.is_some()) && workspace.lender_folder.is_none();
        match file_name(&workspace.path).strip_suffix(&format!("run-{}", status.run)) {
            Some(start) if !works_in_lenders_folder => folders.earlier = Some(format!("{start}run-{run}")),
            _ => return missing("the job works in another job's folder, so its runs have no folders of their own"),
        }
    }
    Ok(folders)
}
