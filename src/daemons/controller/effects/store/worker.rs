//! What all work on the store's thread shares.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use tokio::sync::OnceCell;

use super::lanes::Lanes;
use crate::controller::metrics::Metrics;
use gpujob_contract::digest::ContentDigest;
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::task::SandboxAddress;
use gpujob_edges::mesos::http::{Http, HttpError};
use gpujob_edges::mesos::sandbox::Sandbox;

/// The parts of an array of 100,000 indexes take about 5 MB.
const REMEMBERED_ARRAYS: u64 = 4;
/// The files are hashed again after this time, since other jobs can have stored the same blobs meanwhile.
const MISSING_BYTES_LIFETIME: Duration = Duration::from_secs(3600);

/// The files that one transfer copies: a task's changed files, with all its artifacts or with none.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct LeftFiles {
    pub task_id: TaskId,
    pub artifact_count: usize,
}

/// Each index's part of an array's artifact.
pub type Parts = BTreeMap<u32, ContentDigest>;

pub struct Worker {
    agent_http: Http,
    agent_scheme: String,
    pub metrics: Arc<Metrics>,
    pub lanes: Lanes,
    /// By the digest of the whole artifact. Otherwise every index that uses its own part would read the whole listing.
    pub parts_of_arrays: Cache<ContentDigest, Arc<OnceCell<Parts>>>,
    /// The room that each waiting save needs. Otherwise every try would pull and hash all the files again.
    pub missing_bytes: Cache<LeftFiles, u64>,
}

impl Worker {
    pub fn new(agent_http: Http, agent_scheme: &str, metrics: Arc<Metrics>) -> Self {
        let parts_of_arrays =
            Cache::builder().max_capacity(REMEMBERED_ARRAYS).eviction_policy(EvictionPolicy::lru()).build();
        let missing_bytes = Cache::builder().time_to_live(MISSING_BYTES_LIFETIME).build();
        Self {
            agent_http,
            agent_scheme: agent_scheme.into(),
            metrics,
            lanes: Lanes::default(),
            parts_of_arrays,
            missing_bytes,
        }
    }

    pub fn sandbox(&self, address: &SandboxAddress) -> Result<Sandbox, HttpError> {
        Sandbox::new(&self.agent_http, &self.agent_scheme, address)
    }
}
