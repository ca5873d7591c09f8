//! Carries out the effects that need the store: finding an upload, and archiving a task's output.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, future, stream};
use reqwest::StatusCode;
use tokio::time::timeout;

use super::context::Controller;
use crate::engine::io::{Input, ReferenceRead};
use crate::mesos::http::HttpError;
use crate::mesos::sandbox::{Chunk, Sandbox};
use crate::model::hidden::Hidden;
use crate::model::ids::TaskId;
use crate::model::references::{Contents, UPLOAD_URI};
use crate::model::sandbox::OUTPUT_FILES;
use crate::model::task::LaunchedTask;
use crate::store::logs::ArchivedFile;
use crate::store::uploads::UploadKey;
use crate::store::{Store, StoreError};

/// An offer may be held for the answer.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(8);
const ARCHIVE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// Of a longer file only the end is archived, so that one task cannot fill the store.
const MAX_ARCHIVED_BYTES: u64 = 1 << 30;
const NO_STORE: &str = "the controller has no --store";

pub async fn read_upload(controller: &Controller, read: ReferenceRead) -> Option<Input> {
    let found = timeout(UPLOAD_TIMEOUT, find_upload(controller, &read)).await;
    let result = found.unwrap_or_else(|_| Err("the store does not answer".into()));
    Some(Input::ReferenceRead { read, result })
}

async fn find_upload(controller: &Controller, read: &ReferenceRead) -> Result<Option<Contents>, String> {
    let store = controller.store.as_ref().ok_or(NO_STORE)?;
    let key = UploadKey { namespace: read.namespace.clone(), digest: read.name.1.parse()? };
    let uri = store.upload_uri(&key).await.map_err(|error| error.to_string())?;
    Ok(uri.map(|uri| Contents { version: String::new(), data: Hidden([(UPLOAD_URI.into(), uri.into())].into()) }))
}

#[derive(Debug, thiserror::Error)]
enum ArchiveError {
    #[error("its agent cannot be read: {0}")]
    Agent(#[from] HttpError),
    #[error(transparent)]
    Store(#[from] StoreError),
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
        // The master keeps a task until its end is acknowledged. So one that it lacks has been archived before.
        None => match controller.directory.task(task_id).await? {
            Some(known) if known.has_agent => known.task,
            Some(_) | None => return Ok(()),
        },
    };
    copy_output(controller, store, &task).await.map_err(|error| error.to_string())
}

async fn copy_output(controller: &Controller, store: &Store, task: &LaunchedTask) -> Result<(), ArchiveError> {
    let sandbox = Sandbox::new(&controller.agent_http, controller.masters.scheme(), &task.sandbox)?;
    let first_chunks = future::try_join_all(OUTPUT_FILES.map(|name| first_chunk(&sandbox, name))).await?;
    let mut files = Vec::new();
    let mut contents = Vec::new();
    for (name, chunk) in OUTPUT_FILES.into_iter().zip(first_chunks) {
        let Some(Chunk { bytes, file_size }) = chunk else { continue };
        let skipped = file_size.saturating_sub(MAX_ARCHIVED_BYTES);
        files.push(ArchivedFile { name: name.into(), size: file_size - skipped, skipped });
        if bytes.len() as u64 == file_size {
            contents.push(stream::iter([Ok(bytes)]).boxed());
        } else {
            contents.push(sandbox.read_range(name, skipped..file_size).boxed());
        }
    }
    // The task never had a sandbox, or that is gone. An archive from an earlier try is not to be replaced then.
    if files.is_empty() {
        return Ok(());
    }
    store.archive_output(&task.job, &task.label, &files, stream::iter(contents).flatten().err_into()).await
}

/// Gives `None` for a file that is missing, or that the task has replaced with something unreadable.
async fn first_chunk(sandbox: &Sandbox, name: &str) -> Result<Option<Chunk>, HttpError> {
    match sandbox.read(name, 0).await {
        Ok(chunk) => Ok(Some(chunk)),
        Err(HttpError::Status(StatusCode::NOT_FOUND)) => Ok(None),
        Err(error) if error.is_bad_request() => Ok(None),
        Err(error) => Err(error),
    }
}
