//! Reads a task's output from its agent.

use std::time::Duration;

use reqwest::Url;

use super::http::{Http, HttpError};
use super::wire::{self, agent_call};
use crate::engine::io::{Hidden, Log};

/// A result waits for this, so an agent that does not answer must not hold it up for long.
const TIMEOUT: Duration = Duration::from_secs(2);
/// The most that an agent returns in one read.
const TAIL_BYTES: u64 = 64 * 1024;

/// `scheme` is the master's: offers say `http` even under TLS.
pub async fn stderr_tail(
    http: &Http,
    scheme: &str,
    address: &str,
    framework_id: &str,
    task_id: &str,
) -> Result<Log, HttpError> {
    let url = Url::parse(&format!("{scheme}://{address}/api/v1")).map_err(|_| HttpError::Malformed)?;
    let read = async |offset| {
        let path = format!("/frameworks/{framework_id}/executors/{task_id}/runs/latest/stderr");
        let read_file = agent_call::ReadFile { path, offset, length: TAIL_BYTES };
        let call = wire::AgentCall { kind: agent_call::Kind::ReadFile.into(), read_file };
        let reply: wire::AgentReply = http.ask(url.clone(), &call, TIMEOUT, 2 * TAIL_BYTES as usize).await?;
        reply.file.ok_or(HttpError::Malformed)
    };
    let head = read(0).await?;
    let offset = head.size.saturating_sub(TAIL_BYTES);
    let tail = if offset == 0 { head } else { read(offset).await? };
    Ok(Log { bytes: Hidden(tail.data), from_start: offset == 0 })
}
