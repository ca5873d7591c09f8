//! The input and the result of a forecast of when waiting steps will start.

use serde::Serialize;

use super::agent::AgentReport;
use super::history::History;
use super::ids::StepKey;
use super::objects::{JobObject, QuotaObject};
use super::time::Moment;

/// The cluster at one moment, as far as the user who asks may read it.
pub struct Snapshot<'a> {
    pub now: Moment,
    pub jobs: Vec<&'a JobObject>,
    pub quotas: Vec<QuotaObject>,
    /// `None` if the agents, or the jobs of other namespaces, cannot be seen.
    pub agents: Option<Vec<AgentReport>>,
    pub history: &'a History,
}

pub struct Expectation {
    pub key: StepKey,
    /// The GPUs of all the tasks that the step could launch now.
    pub gpus: u64,
    pub is_urgent: bool,
    /// When the step starts if every task uses its whole time limit and no other job arrives.
    pub start: Result<Moment, NoBasis>,
}

/// Why there is no estimate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum NoBasis {
    NoTimeLimit,
    CannotStart,
    TooFarBack,
    ClusterNotSeen,
}
