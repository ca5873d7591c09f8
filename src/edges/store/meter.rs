//! What this process remembers of how much each namespace stores.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use moka::sync::Cache;
use object_store::path::Path;
use tokio::sync::Mutex;
use tokio::time::Instant;

use gpujob_core::model::time::Moment;

const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);

/// A listing's total, plus what this process has written since.
pub struct Reading {
    pub bytes: u64,
    /// The uploads in parts whose whole size is in `bytes`.
    pub arriving: BTreeSet<Path>,
    pub began: Instant,
    pub expires: Instant,
}

pub type Meter = Arc<Mutex<Option<Reading>>>;

#[derive(Clone)]
pub struct Meters(Cache<String, Meter>);

impl Default for Meters {
    fn default() -> Self {
        Self(Cache::builder().time_to_idle(FORGOTTEN_AFTER).build())
    }
}

impl Meters {
    pub fn of(&self, namespace: &str, created: Moment) -> Meter {
        self.0.get_with(format!("{namespace} {}", created.0), Meter::default)
    }
}
