//! Asks an agent what its tasks use.

use std::collections::BTreeMap;
use std::time::Duration;

use reqwest::Url;

use super::http::{Http, HttpError};
use super::protocol::wire::{self, agent_call};
use gpujob_core::model::ids::TaskId;

const TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const MAX_REPLY_BYTES: usize = 16 << 20;

/// A figure is missing if the agent has no isolator for it.
#[derive(Clone, Copy)]
pub struct Sample {
    /// In seconds, by the agent's clock.
    pub time: f64,
    pub cpu_seconds: Option<f64>,
    pub resident_mib: Option<u64>,
}

pub async fn sample(http: &Http, api: Url) -> Result<BTreeMap<TaskId, Sample>, HttpError> {
    let call = agent_call::Kind::GetContainers.call();
    // Close the connection, since idle connections to thousands of agents would use up the controller's descriptors.
    let request = http.without_keep_alive().post(api, &call)?.timeout(TIMEOUT);
    let reply: wire::AgentReply = http.reply_to(request, MAX_REPLY_BYTES).await?;
    let mut samples = BTreeMap::new();
    for container in reply.containers.unwrap_or_default().containers {
        let (Some(task), Some(statistics)) = (container.executor_id, container.statistics) else { continue };
        let sample = Sample {
            time: statistics.timestamp,
            cpu_seconds: statistics.user_seconds.map(|user| user + statistics.system_seconds()),
            resident_mib: statistics.resident_bytes.map(|bytes| bytes.div_ceil(1 << 20)),
        };
        samples.insert(task.value.into(), sample);
    }
    Ok(samples)
}
