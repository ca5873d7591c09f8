//! Lists a job's files, and downloads one.
//!
//! A download takes two requests, so that the token stays out of the browser's download history. The first request has
//! the token, waits for the file, and returns an error or a one-time ticket for the second.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::header::{CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;

use super::dashboard::{Dashboard, JobPath, ReadyFile};
use super::guard::new_secret;
use super::problem::{Problem, ProblemKind};
use gpujob_client::access::protocol::{FilesAction, FilesQuery};
use gpujob_client::access::{AccessError, AccessResult, ErrorKind, new_reader_id};
use gpujob_client::connect::Gateway;
use gpujob_client::files::{Found, Pick, SingleFile, Source, browse};
use gpujob_core::inspect::files::{Entry, Kind, normalise};

const MAX_ROWS: usize = 1000;

#[derive(Default, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct FilesAnswer {
    /// Why there is nothing yet. The page then asks again, with the same `reader` in its query.
    waiting: Option<String>,
    /// What is in the folder, or else the file itself with an empty path.
    entries: Vec<Entry>,
    left_out: usize,
    problems: Vec<String>,
    ticket: Option<String>,
}

pub async fn list(
    dashboard: State<Arc<Dashboard>>,
    JobPath(job): JobPath,
    Query(query): Query<FilesQuery>,
) -> Result<Json<FilesAnswer>, Problem> {
    let gateway = dashboard.gateway(&job.namespace).await?;
    // The page sends `Close` if the user leaves while a listing is still waiting.
    if matches!(query.action, FilesAction::Close) {
        close(gateway, job.name, query.reader);
        return Ok(Json(FilesAnswer::default()));
    }
    // Spawned to outlive the request, because only a listing that finishes ends its reader job.
    let reader = query.reader.clone().unwrap_or_else(new_reader_id);
    let listing = tokio::spawn(async move { find(&gateway, job.name, query, &reader, false).await });
    let Found { items, notes, problems, waiting, .. } = listing.await.map_err(anyhow::Error::from)??;
    let mut entries = Vec::from_iter(items.into_iter().map(|item| item.entry));
    entries.retain(|entry| !entry.path.is_empty() || entry.kind != Kind::Folder);
    entries.sort_by(|one, other| (one.kind != Kind::Folder, &one.path).cmp(&(other.kind != Kind::Folder, &other.path)));
    let left_out = entries.len().saturating_sub(MAX_ROWS);
    entries.truncate(MAX_ROWS);
    Ok(Json(FilesAnswer { waiting, entries, left_out, problems: [notes, problems].concat(), ticket: None }))
}

async fn find(
    gateway: &Gateway,
    job: String,
    query: FilesQuery,
    reader: &str,
    is_to_read: bool,
) -> AccessResult<Found> {
    let path = normalise(&query.path).map_err(|problem| ErrorKind::Invalid.error(problem))?;
    // The page shows index 0 of an array until the user names another.
    let index = if query.step.is_some() { query.index.or(Some(0)) } else { query.index };
    let source =
        Source { job, path, step: query.step, pick: index.map_or(Pick::Unnamed, Pick::Index), ..Source::default() };
    browse(gateway, &source, reader, is_to_read).await
}

pub async fn prepare_download(
    dashboard: State<Arc<Dashboard>>,
    JobPath(job): JobPath,
    Json(query): Json<FilesQuery>,
) -> Result<Json<FilesAnswer>, Problem> {
    let gateway = dashboard.gateway(&job.namespace).await?;
    let reader = query.reader.clone().unwrap_or_else(new_reader_id);
    let listing = find(&gateway, job.name.clone(), query, &reader, true).await?;
    if listing.waiting.is_some() {
        return Ok(Json(FilesAnswer { waiting: listing.waiting, ..FilesAnswer::default() }));
    }
    let Some(file) = listing.items.first().filter(|item| item.entry.kind == Kind::File) else {
        close(gateway, job.name, Some(reader));
        return Err(ProblemKind::Failed.because("only a file can be downloaded; `gpujob cp` copies a folder"));
    };
    let ticket = new_secret()?;
    dashboard.downloads.insert(ticket.clone(), ReadyFile { job, file_name: listing.name, file: file.clone(), reader });
    Ok(Json(FilesAnswer { ticket: Some(ticket), ..FilesAnswer::default() }))
}

pub async fn download(dashboard: State<Arc<Dashboard>>, Path(ticket): Path<String>) -> Result<Response, Problem> {
    let download = dashboard.downloads.get(&ticket);
    dashboard.downloads.invalidate(&ticket);
    let ReadyFile { job, file_name, file, reader } =
        download.ok_or_else(|| ProblemKind::NotFound.because("that download has been used; start it again"))?;
    let gateway = dashboard.gateway(&job.namespace).await?;
    let mut transfer = Transfer { gateway, file: SingleFile::new(&job.name, &file)?, job: job.name, reader };
    let first = transfer.next_bytes().await?;
    // The length is sent so that a browser can tell a download that was cut short from a whole one.
    let headers = [
        (CONTENT_TYPE, "application/octet-stream".into()),
        (CONTENT_LENGTH, transfer.file.size().to_string()),
        (
            CONTENT_DISPOSITION,
            format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(&file_name, NON_ALPHANUMERIC)),
        ),
    ];
    let rest = stream::try_unfold(transfer, async |mut transfer| {
        Ok::<_, AccessError>(transfer.next_bytes().await?.map(|bytes| (bytes, transfer)))
    });
    let content = stream::iter(first.map(Ok)).chain(rest);
    Ok((headers, Body::from_stream(content)).into_response())
}

/// Ends the reader job. A failure is ignored, since that job ends by itself in a few minutes.
fn close(gateway: Arc<Gateway>, job: String, reader: Option<String>) {
    let query = FilesQuery { action: FilesAction::Close, reader, ..FilesQuery::default() };
    tokio::spawn(async move { gateway.close_files(&job, &query).await.ok() });
}

/// Dropping this ends the reader job, even if the browser has left halfway.
struct Transfer {
    gateway: Arc<Gateway>,
    file: SingleFile,
    job: String,
    reader: String,
}

impl Transfer {
    async fn next_bytes(&mut self) -> AccessResult<Option<Bytes>> {
        self.file.next_bytes(&self.gateway).await
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        close(self.gateway.clone(), self.job.clone(), Some(self.reader.clone()));
    }
}
