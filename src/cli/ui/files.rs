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
use gpujob_client::access::{AccessError, AccessResult};
use gpujob_client::connect::Gateway;
use gpujob_client::events::Outage;
use gpujob_client::files::Download;
use gpujob_core::inspect::files::{Entry, Kind, split};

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
        close(gateway, job.name, query);
        return Ok(Json(FilesAnswer::default()));
    }
    let query = FilesQuery { action: FilesAction::List, ..query };
    // Spawned to outlive the request, because only a listing that finishes ends its reader job.
    let listing = tokio::spawn(async move { gateway.list_files(&job.name, &query).await });
    let listing = listing.await.map_err(anyhow::Error::from)??;
    let mut entries = listing.entries;
    entries.retain(|entry| !entry.path.is_empty() || entry.kind != Kind::Folder);
    entries.sort_by(|one, other| (one.kind != Kind::Folder, &one.path).cmp(&(other.kind != Kind::Folder, &other.path)));
    let left_out = entries.len().saturating_sub(MAX_ROWS);
    entries.truncate(MAX_ROWS);
    Ok(Json(FilesAnswer { waiting: listing.waiting, entries, left_out, problems: listing.problems, ticket: None }))
}

pub async fn prepare_download(
    dashboard: State<Arc<Dashboard>>,
    JobPath(job): JobPath,
    Json(query): Json<FilesQuery>,
) -> Result<Json<FilesAnswer>, Problem> {
    let query = FilesQuery { action: FilesAction::Open, ..query };
    let gateway = dashboard.gateway(&job.namespace).await?;
    let listing = gateway.list_files(&job.name, &query).await?;
    if listing.waiting.is_some() {
        return Ok(Json(FilesAnswer { waiting: listing.waiting, ..FilesAnswer::default() }));
    }
    let Some(file) = listing.entries.first().filter(|entry| entry.kind == Kind::File) else {
        close(gateway, job.name, listing.source);
        return Err(ProblemKind::Failed.because("only a file can be downloaded; `gpujob cp` copies a folder"));
    };
    let file_name = split(&query.path).1.into();
    let ticket = new_secret()?;
    dashboard
        .downloads
        .insert(ticket.clone(), ReadyFile { job, file_name, file: file.clone(), source: listing.source });
    Ok(Json(FilesAnswer { ticket: Some(ticket), ..FilesAnswer::default() }))
}

pub async fn download(dashboard: State<Arc<Dashboard>>, Path(ticket): Path<String>) -> Result<Response, Problem> {
    let download = dashboard.downloads.get(&ticket);
    dashboard.downloads.invalidate(&ticket);
    let ReadyFile { job, file_name, file, source } =
        download.ok_or_else(|| ProblemKind::NotFound.because("that download has been used; start it again"))?;
    let gateway = dashboard.gateway(&job.namespace).await?;
    let mut transfer = Transfer { gateway, download: Download::new(&job.name, &source, &file, 0) };
    let first = transfer.next_bytes().await?;
    // The length is sent so that a browser can tell a download that was cut short from a whole one.
    let headers = [
        (CONTENT_TYPE, "application/octet-stream".into()),
        (CONTENT_LENGTH, transfer.download.query.size.to_string()),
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
fn close(gateway: Arc<Gateway>, job: String, source: FilesQuery) {
    let query = FilesQuery { action: FilesAction::Close, ..source };
    tokio::spawn(async move { gateway.close_files(&job, &query).await.ok() });
}

/// Dropping this ends the reader job, even if the browser has left halfway.
struct Transfer {
    gateway: Arc<Gateway>,
    download: Download,
}

impl Transfer {
    async fn next_bytes(&mut self) -> AccessResult<Option<Bytes>> {
        self.download.next_bytes(&self.gateway, &Outage::default()).await
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        close(self.gateway.clone(), self.download.job.clone(), self.download.query.clone());
    }
}
