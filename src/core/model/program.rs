//! What Mesos is asked to run.

use std::time::Duration;

use super::check::Checks;
use crate::api::{Fetch, Volume};

/// The default user of tasks. The framework always registers as this user, since Mesos ignores a later change.
pub const DEFAULT_USER: &str = "nobody";

#[derive(Clone, Debug, Default)]
pub struct Program {
    /// If `entrypoint` is set, only the arguments for the image's own program.
    pub argv: Vec<String>,
    pub entrypoint: bool,
    pub environment: Vec<(String, String)>,
    pub user: String,
    pub grace: Duration,
    pub image: Option<Image>,
    pub fetch: Vec<Fetch>,
    pub mounts: Vec<Volume>,
    pub shared_memory_mib: Option<u64>,
    pub checks: Checks<u16>,
}

#[derive(Clone, Debug)]
pub struct Image {
    pub name: String,
    /// The registry is asked even if the agent has an image of this name.
    pub always_pull: bool,
    pub docker_config: Option<Vec<u8>>,
}
