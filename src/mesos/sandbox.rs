//! Reads a task's files from its agent.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use reqwest::{StatusCode, Url};

use super::http::{Http, HttpError};
use super::wire::{self, agent_call};
use crate::model::hidden::Hidden;
use crate::model::sandbox::{Log, Logs, MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_STDERR};
use crate::model::task::SandboxAddress;

const TIMEOUT: Duration = Duration::from_secs(10);
/// A result waits for its log, so an agent that does not answer must not hold it up for long.
const TAIL_TIMEOUT: Duration = Duration::from_secs(2);
/// An agent returns at most this much in one read.
pub const CHUNK_BYTES: u64 = 64 * 1024;
const READS_AT_ONCE: usize = 8;
/// This is room for about 100,000 names.
const MAX_LISTING_BYTES: usize = 24 << 20;

/// `scheme` must be the master's, because offers say `http` even under TLS.
pub fn agent_api(scheme: &str, address: &str) -> Result<Url, HttpError> {
    Url::parse(&format!("{scheme}://{address}/api/v1")).map_err(|_| HttpError::Malformed)
}

/// Paths are relative to the sandbox. The agent follows links, and refuses those that lead out of it.
#[derive(Clone)]
pub struct Sandbox {
    http: Http,
    api: Url,
    root: String,
    pub agent_address: String,
}

pub struct Chunk {
    pub bytes: Bytes,
    pub file_size: u64,
}

/// What `stat` says of one name in a folder.
#[derive(Hash)]
pub struct FileInfo {
    pub name: Vec<u8>,
    pub mode: u32,
    pub size: u64,
    /// In Unix time.
    pub modified: i64,
}

impl Sandbox {
    pub fn new(http: &Http, scheme: &str, address: &SandboxAddress) -> Result<Self, HttpError> {
        let SandboxAddress { agent_address, framework_id, task_id } = address;
        if framework_id.contains('/') || task_id.contains('/') {
            return Err(HttpError::Malformed);
        }
        Ok(Self {
            http: http.clone(),
            api: agent_api(scheme, agent_address)?,
            root: format!("/frameworks/{framework_id}/executors/{task_id}/runs/latest"),
            agent_address: agent_address.clone(),
        })
    }

    pub fn path_on_agent(&self, path: &str) -> String {
        format!("{}/{path}", self.root)
    }

    pub async fn read(&self, path: &str, offset: u64) -> Result<Chunk, HttpError> {
        self.read_within(path, offset, TIMEOUT).await
    }

    /// Reads through the operator API, since `/files/read` answers in JSON and mangles what is not text.
    async fn read_within(&self, path: &str, offset: u64, timeout: Duration) -> Result<Chunk, HttpError> {
        let read_file = Some(agent_call::ReadFile { path: self.path_on_agent(path), offset, length: CHUNK_BYTES });
        let call = wire::AgentCall { kind: agent_call::Kind::ReadFile.into(), read_file, ..Default::default() };
        let reply: wire::AgentReply =
            self.http.call_operator(self.api.clone(), &call, timeout, 2 * CHUNK_BYTES as usize).await?;
        let file = reply.file.ok_or(HttpError::Malformed)?;
        Ok(Chunk { bytes: file.data.into(), file_size: file.size })
    }

    /// Yields exactly the bytes of the range, or else an error.
    pub fn read_range(&self, path: &str, range: Range<u64>) -> impl Stream<Item = Result<Bytes, HttpError>> + use<> {
        let (sandbox, path, end) = (self.clone(), path.to_owned(), range.end);
        let read = move |offset: u64| {
            let (sandbox, path) = (sandbox.clone(), path.clone());
            async move {
                let length = (end - offset).min(CHUNK_BYTES) as usize;
                let bytes = sandbox.read(&path, offset).await?.bytes;
                if bytes.len() < length { Err(HttpError::Shrunk) } else { Ok(bytes.slice(..length)) }
            }
        };
        stream::iter(range.step_by(CHUNK_BYTES as usize)).map(read).buffered(READS_AT_ONCE)
    }

    /// Returns the file's size and its bytes. This is faster than `read_range`, but an agent serves only whole files so.
    pub async fn download(
        &self,
        path: &str,
    ) -> Result<(u64, impl Stream<Item = Result<Bytes, HttpError>> + use<>), HttpError> {
        let mut url = self.api.join("/files/download").map_err(|_| HttpError::Malformed)?;
        url.query_pairs_mut().append_pair("path", &self.path_on_agent(path));
        let sent = tokio::time::timeout(TIMEOUT, self.http.get(url)?.send()).await;
        let response = sent.map_err(|_| HttpError::Transport("it did not answer in time".into()))??;
        let response = self.http.check_status(response).await?;
        Ok((response.content_length().ok_or(HttpError::Malformed)?, response.bytes_stream().err_into()))
    }

    pub async fn list(&self, folder: &str) -> Result<Vec<FileInfo>, HttpError> {
        let list_files = Some(agent_call::ListFiles { path: self.path_on_agent(folder) });
        let call = wire::AgentCall { kind: agent_call::Kind::ListFiles.into(), list_files, ..Default::default() };
        let reply: wire::AgentReply =
            self.http.call_operator(self.api.clone(), &call, TIMEOUT, MAX_LISTING_BYTES).await?;
        let decode = |file: wire::agent_reply::FileInfo| FileInfo {
            name: file.path.rsplit(|byte| *byte == b'/').next().unwrap_or_default().to_vec(),
            mode: file.mode(),
            size: file.size(),
            modified: file.modified.map_or(0, |time| time.count / 1_000_000_000),
        };
        Ok(reply.folder.unwrap_or_default().files.into_iter().map(decode).collect())
    }

    /// Returns the last chunk, or `None` if there is no such file.
    async fn tail(&self, path: &str) -> Result<Option<Log>, HttpError> {
        let head = match self.read_within(path, 0, TAIL_TIMEOUT).await {
            Err(HttpError::Status(StatusCode::NOT_FOUND)) => return Ok(None),
            other => other?,
        };
        let offset = head.file_size.saturating_sub(CHUNK_BYTES);
        let tail = if offset == 0 { head } else { self.read_within(path, offset, TAIL_TIMEOUT).await? };
        Ok(Some(Log { bytes: Hidden(tail.bytes.into()), from_start: offset == 0 }))
    }

    pub async fn tails(&self) -> Result<Logs, HttpError> {
        let (own_stderr, own_both, mesos_stdout, mesos_stderr) = tokio::try_join!(
            self.tail(OWN_STDERR),
            self.tail(OWN_BOTH),
            self.tail(MESOS_STDOUT),
            self.tail(MESOS_STDERR)
        )?;
        Ok(Logs { own_stderr, own_both, mesos_stdout, mesos_stderr })
    }
}
