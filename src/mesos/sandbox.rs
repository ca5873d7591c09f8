//! Reads a task's output from its agent.

use std::time::Duration;

use reqwest::{StatusCode, Url};

use super::http::{Http, HttpError};
use super::wire::{self, agent_call};
use crate::model::hidden::Hidden;
use crate::model::sandbox::{Log, Logs, MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_STDERR};

/// A result waits for its log, so an agent that does not answer must not hold it up for long.
const TAIL_TIMEOUT: Duration = Duration::from_secs(2);
/// An agent returns at most this much in one read.
pub const CHUNK_BYTES: u64 = 64 * 1024;

/// `scheme` must be the master's, because offers say `http` even under TLS.
pub fn agent_api(scheme: &str, address: &str) -> Result<Url, HttpError> {
    Url::parse(&format!("{scheme}://{address}/api/v1")).map_err(|_| HttpError::Malformed)
}

/// A file in a task's sandbox.
pub struct OutputFile<'a> {
    http: &'a Http,
    api: Url,
    path: String,
}

pub struct Chunk {
    pub bytes: Vec<u8>,
    pub file_size: u64,
}

impl<'a> OutputFile<'a> {
    pub fn new(http: &'a Http, api: Url, framework_id: &str, task_id: &str, name: &str) -> Self {
        Self { http, api, path: format!("/frameworks/{framework_id}/executors/{task_id}/runs/latest/{name}") }
    }

    /// Reads through the operator API, since `/files/read` answers in JSON and mangles what is not text.
    pub async fn read(&self, offset: u64, timeout: Duration) -> Result<Chunk, HttpError> {
        let read_file = Some(agent_call::ReadFile { path: self.path.clone(), offset, length: CHUNK_BYTES });
        let call = wire::AgentCall { kind: agent_call::Kind::ReadFile.into(), read_file, list_files: None };
        let reply: wire::AgentReply =
            self.http.call_operator(self.api.clone(), &call, timeout, 2 * CHUNK_BYTES as usize).await?;
        let file = reply.file.ok_or(HttpError::Malformed)?;
        Ok(Chunk { bytes: file.data, file_size: file.size })
    }

    /// Returns the last chunk, or `None` if there is no such file.
    async fn tail(&self) -> Result<Option<Log>, HttpError> {
        let head = match self.read(0, TAIL_TIMEOUT).await {
            Err(HttpError::Status(StatusCode::NOT_FOUND)) => return Ok(None),
            other => other?,
        };
        let offset = head.file_size.saturating_sub(CHUNK_BYTES);
        let tail = if offset == 0 { head } else { self.read(offset, TAIL_TIMEOUT).await? };
        Ok(Some(Log { bytes: Hidden(tail.bytes), from_start: offset == 0 }))
    }
}

pub async fn tails(http: &Http, api: &Url, framework_id: &str, task_id: &str) -> Result<Logs, HttpError> {
    let tail = async |name| OutputFile::new(http, api.clone(), framework_id, task_id, name).tail().await;
    let (own_stderr, own_both, mesos_stdout, mesos_stderr) =
        tokio::try_join!(tail(OWN_STDERR), tail(OWN_BOTH), tail(MESOS_STDOUT), tail(MESOS_STDERR))?;
    Ok(Logs { own_stderr, own_both, mesos_stdout, mesos_stderr })
}
