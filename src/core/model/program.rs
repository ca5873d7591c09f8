//! What Mesos is asked to run.

use std::collections::BTreeMap;
use std::time::Duration;

use super::check::Checks;
use crate::api::{Fetch, Volume};
use gpujob_contract::instructions::Instructions;

/// The default user of tasks. The framework always registers as this user, since Mesos ignores a later change.
pub const DEFAULT_USER: &str = "nobody";

#[derive(Clone, Default)]
pub struct Program {
    pub work: Work,
    pub user: String,
    pub grace: Duration,
    pub image: Option<Image>,
    pub fetch: Vec<Fetch>,
    pub mounts: Vec<Volume>,
    pub shared_memory_mib: Option<u64>,
}

#[derive(Clone)]
pub enum Work {
    /// Runs under gpujob's executor.
    Step(Box<Instructions>),
    /// Runs under Mesos's command executor, since only Mesos knows an image's entrypoint.
    Entrypoint(Box<Entrypoint>),
}

impl Default for Work {
    fn default() -> Self {
        Self::Step(Box::default())
    }
}

#[derive(Clone)]
pub struct Entrypoint {
    pub arguments: Vec<String>,
    pub variables: BTreeMap<String, String>,
    pub checks: Checks<u16>,
}

#[derive(Clone, Debug)]
pub struct Image {
    pub name: String,
    /// The registry is asked even if the agent has an image of this name.
    pub always_pull: bool,
    pub docker_config: Option<Vec<u8>>,
}
