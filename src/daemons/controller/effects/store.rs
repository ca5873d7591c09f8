//! Carries out the effects that need the store: finding an upload, and archiving a task's output.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, future, stream};
use tokio::time::timeout;

use crate::controller::context::Controller;
use gpujob_contract::log::first_kept;
use gpujob_contract::sandbox::LOG_FILE;
use gpujob_core::engine_io::{Input, ReferenceRead};
use gpujob_core::model::ids::{JobRef, TaskId};
use gpujob_core::model::references::Contents;
use gpujob_core::model::sandbox::{MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_FOLDER, OWN_STDERR};
use gpujob_core::model::task::LaunchedTask;
use gpujob_core::model::time::Moment;
use gpujob_edges::clock;
use gpujob_edges::kubernetes::{ClusterError, namespaces, reads, spaces};
use gpujob_edges::mesos::http::HttpError;
use gpujob_edges::mesos::sandbox::{Chunk, PlainFile, Sandbox};
use gpujob_edges::store::logs::ArchivedFile;
use gpujob_edges::store::{Store, StoreError};

/// Short, because a Mesos offer may be held until the answer comes.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(8);
const ARCHIVE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// Only the end of a longer plain file is archived, so that one task cannot fill the store. A log bounds itself.
const MAX_ARCHIVED_BYTES: u64 = 1 << 30;
/// For output newer than this, skip the check for a reused namespace name: no namespace is recreated so fast.
const LATE_AFTER: Duration = Duration::from_secs(4);
const NO_STORE: &str = "the controller has no --store";

pub async fn read_upload(controller: &Controller, read: ReferenceRead) -> Option<Input> {
    let found = timeout(UPLOAD_TIMEOUT, find_upload(controller, &read)).await;
    let result = found.unwrap_or_else(|_| Err("the store does not answer".into()));
    Some(Input::ReferenceRead { read, result })
}

async fn find_upload(controller: &Controller, read: &ReferenceRead) -> Result<Option<Contents>, String> {
    let store = controller.store.as_ref().ok_or(NO_STORE)?;
    let digest = read.name.1.parse()?;
    let space = spaces::space_of(&controller.client, store, &read.namespace).await;
    let Some(space) = space.map_err(|error| error.to_string())? else { return Ok(None) };
    let given = space.give(digest, clock::wall()).await.map_err(|error| error.to_string())?;
    Ok(given.as_ref().map(Contents::of_given))
}

#[derive(Debug, thiserror::Error)]
enum ArchiveError {
    #[error("its agent cannot be read: {0}")]
    Agent(#[from] HttpError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("its namespace cannot be read: {0}")]
    Cluster(#[from] ClusterError),
}

pub async fn archive(controller: &Controller, task_id: TaskId, known: Option<Box<LaunchedTask>>) -> Option<Input> {
    let archived = timeout(ARCHIVE_TIMEOUT, Box::pin(find_and_archive(controller, &task_id, known))).await;
    let result = archived.unwrap_or_else(|_| Err("the copy did not end in time".into()));
    Some(Input::Archived { task_id, result })
}

async fn find_and_archive(
    controller: &Controller,
    task_id: &TaskId,
    known: Option<Box<LaunchedTask>>,
) -> Result<(), String> {
    let store = controller.store.as_ref().ok_or(NO_STORE)?;
    let task = match known {
        Some(task) => *task,
        // If the master has forgotten the task, its output is archived already: the master keeps a task until its end
        // is acknowledged.
        None => match controller.directory.task(task_id).await? {
            Some(known) if known.has_agent => known.task,
            Some(_) | None => return Ok(()),
        },
    };
    let copied = copy_output(controller, store, &task).await;
    if matches!(copied, Err(ArchiveError::Store(_))) {
        store.make_room(clock::wall()).await;
    }
    copied.map_err(|error| error.to_string())
}

async fn copy_output(controller: &Controller, store: &Store, task: &LaunchedTask) -> Result<(), ArchiveError> {
    let sandbox = Sandbox::new(&controller.agent_http, controller.masters.scheme(), &task.sandbox)?;
    let mut sources = sandbox.plain_files("", &[MESOS_STDOUT, MESOS_STDERR]).await?;
    sources.extend(sandbox.plain_files(OWN_FOLDER, &[LOG_FILE, OWN_STDERR, OWN_BOTH]).await?);
    let first_chunks = future::try_join_all(sources.iter().map(PlainFile::first_chunk)).await?;
    let mut files = Vec::new();
    let mut contents = Vec::new();
    for (source, chunk) in sources.iter().zip(first_chunks) {
        let Some(Chunk { bytes, file_size }) = chunk else { continue };
        let skipped = if source.path() == LOG_FILE {
            first_kept(file_size)
        } else {
            file_size.saturating_sub(MAX_ARCHIVED_BYTES)
        };
        files.push(ArchivedFile { name: source.path().into(), size: file_size - skipped, skipped });
        if bytes.len() as u64 == file_size {
            contents.push(stream::iter([Ok(bytes)]).boxed());
        } else {
            contents.push(source.read_range(skipped..file_size).boxed());
        }
    }
    let last_written = Moment(sources.iter().map(|source| source.modified).max().unwrap_or(0).saturating_mul(1000));
    // Write no empty archive. The sandbox may be gone, and the archive of an earlier try would be overwritten.
    if files.is_empty() || is_of_earlier_namespace(controller, &task.job, last_written).await? {
        return Ok(());
    }
    store.archive_output(&task.job, &task.label, &files, stream::iter(contents).flatten().err_into()).await
}

/// Whether the job's namespace has been deleted and its name reused. Such output must not be archived, because the new
/// namespace may read every archive that is written after its creation.
async fn is_of_earlier_namespace(
    controller: &Controller,
    job: &JobRef,
    last_written: Moment,
) -> Result<bool, ClusterError> {
    if clock::wall().since(last_written) < LATE_AFTER {
        return Ok(false);
    }
    let client = &controller.client;
    let created = namespaces::creation_time(client.clone(), &job.namespace).await?;
    if created.is_none_or(|created| created <= last_written) {
        return Ok(false);
    }
    // A job that still exists is in the current namespace. Times alone can mislead if the agent's clock is behind.
    let present = reads::job_if_any(client.clone(), &job.namespace, &job.name).await?;
    Ok(present.is_none_or(|present| present.job.uid != job.uid))
}
