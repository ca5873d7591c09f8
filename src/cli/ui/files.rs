//! Lists a job's files, and downloads one.
//!
//! A download takes two requests. The first has the token, waits for the file and can fail within the page. It gives a
//! ticket that is good once, so the token never enters the browser's record of where a file came from.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::dashboard::{Dashboard, Download, JobPath};
use super::guard::new_secret;
use super::problem::{Problem, ProblemKind};
use crate::shared::gateway::Gateway;
use crate::shared::server_client::TRANSFER_PATIENCE;
use gpujob_client::access::protocol::{FilesAction, FilesQuery};
use gpujob_client::access::{AccessError, Content, ErrorKind};
use gpujob_core::inspect::files::{Entry, Kind, split};

const MAX_ROWS: usize = 1000;
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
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
) -> Result<Json<Answer>, Problem> {
    let gateway = dashboard.gateway(&job.namespace).await?;
    // The page sends this when its user has left while the listing was still waiting.
    if matches!(query.action, FilesAction::Close) {
        close(gateway, job.name, query);
        return Ok(Json(Answer::default()));
    }
    let query = FilesQuery { action: FilesAction::List, ..query };
    // It goes on if the browser leaves, since the reader is ended only once it has answered.
    let listing = tokio::spawn(async move { gateway.list_files(&job.name, &query).await });
    let listing = listing.await.map_err(anyhow::Error::from)??;
    let mut entries = listing.entries;
    entries.retain(|entry| !entry.path.is_empty() || entry.kind != Kind::Folder);
    entries.sort_by(|one, other| (one.kind != Kind::Folder, &one.path).cmp(&(other.kind != Kind::Folder, &other.path)));
    let left_out = entries.len().saturating_sub(MAX_ROWS);
    entries.truncate(MAX_ROWS);
    Ok(Json(Answer { waiting: listing.waiting, entries, left_out, problems: listing.problems, ticket: None }))
}

pub async fn prepare_download(
    dashboard: State<Arc<Dashboard>>,
    JobPath(job): JobPath,
    Json(query): Json<FilesQuery>,
) -> Result<Json<Answer>, Problem> {
    let query = FilesQuery { action: FilesAction::Open, ..query };
    let gateway = dashboard.gateway(&job.namespace).await?;
    let listing = gateway.list_files(&job.name, &query).await?;
    if listing.waiting.is_some() {
        return Ok(Json(Answer { waiting: listing.waiting, ..Answer::default() }));
    }
    let Some(file) = listing.entries.first().filter(|entry| entry.kind == Kind::File) else {
        close(gateway, job.name, listing.source);
        return Err(ProblemKind::Failed.because("only a file can be downloaded; `gpujob cp` copies a folder"));
    };
    let file_name = split(&query.path).1.into();
    let query =
        FilesQuery { action: FilesAction::Read, size: file.size, modified: file.modified, offset: 0, ..listing.source };
    let ticket = new_secret()?;
    dashboard.downloads.insert(ticket.clone(), Download { job, file_name, query });
    Ok(Json(Answer { ticket: Some(ticket), ..Answer::default() }))
}

pub async fn download(dashboard: State<Arc<Dashboard>>, Path(ticket): Path<String>) -> Result<Response, Problem> {
    let download = dashboard.downloads.get(&ticket);
    dashboard.downloads.invalidate(&ticket);
    let Download { job, file_name, query } =
        download.ok_or_else(|| ProblemKind::NotFound.because("that download has been used; start it again"))?;
    let gateway = dashboard.gateway(&job.namespace).await?;
    let mut transfer = Transfer { gateway, job: job.name, query, part: None };
    let first = transfer.next_bytes().await?;
    // With the length, a browser knows a download that was cut short from a whole one.
    let headers = [
        (CONTENT_TYPE, "application/octet-stream".into()),
        (CONTENT_LENGTH, transfer.query.size.to_string()),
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

/// A failure is not reported, since the reader ends by itself in a few minutes.
fn close(gateway: Arc<Gateway>, job: String, source: FilesQuery) {
    let query = FilesQuery { action: FilesAction::Close, ..source };
    tokio::spawn(async move { gateway.close_files(&job, &query).await.ok() });
}

struct Transfer {
    gateway: Arc<Gateway>,
    job: String,
    /// Its offset is the next byte to send.
    query: FilesQuery,
    part: Option<Content>,
}

impl Transfer {
    /// The server ends each answer after a while, so a long file takes several requests even if nothing goes wrong.
    async fn next_bytes(&mut self) -> Result<Option<Bytes>, AccessError> {
        let start = Instant::now();
        while self.query.offset < self.query.size {
            let error = match self.read_from_part().await {
                Ok(Some(bytes)) => {
                    self.query.offset += bytes.len() as u64;
                    return Ok(Some(bytes));
                }
                Ok(None) => ErrorKind::Outage.error("nothing arrives any more"),
                Err(error) => error,
            };
            self.part = None;
            if !error.is_passing() || start.elapsed() > TRANSFER_PATIENCE {
                return Err(error);
            }
            sleep(RETRY_PAUSE).await;
        }
        Ok(None)
    }

    async fn read_from_part(&mut self) -> Result<Option<Bytes>, AccessError> {
        let part = match &mut self.part {
            Some(part) => part,
            none => {
                let part = self.gateway.read_file(&self.job, &self.query).await?;
                // A running step may have replaced the file since it was listed, and the copy is then of the new one.
                self.query.size = part.file_size;
                none.insert(part.content)
            }
        };
        timeout(STALL_TIMEOUT, part.try_next()).await.unwrap_or(Ok(None))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        close(self.gateway.clone(), self.job.clone(), self.query.clone());
    }
}
