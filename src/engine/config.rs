//! The operator's settings, and the durations that several parts of the engine share.

use std::time::Duration;

use gpujob_core::model::history::StoredRules;
use gpujob_core::model::image::ImageProxy;
use gpujob_core::model::time::{hours, seconds};
use gpujob_core::plan::policy::Policy;

#[derive(Clone, Debug)]
pub struct Config {
    pub unreachable_grace: Duration,
    pub scheduling: Scheduling,
    /// A task whose GPUs have all been idle for this long is stopped for any step that waits for them.
    pub reclaim_idle_after: Option<Duration>,
    pub infrastructure_retries: u32,
    /// Mesos is asked about running tasks this often, since a call or an update can be lost without an error.
    pub reconcile_period: Duration,
    /// How long a quarantine lasts. `None` turns quarantines off, but for a short pause after a bad GPU.
    pub quarantine: Option<Duration>,
    /// How long to keep a volume whose job has vanished without releasing it.
    pub keep_leaked_volumes: Duration,
    pub log_tail: bool,
    pub has_store: bool,
    /// How often executors measure memory, and how often at most a job's status follows. `None` turns both off.
    pub memory_sample_period: Option<Duration>,
    /// The agent attribute by which the history tells GPUs apart.
    pub model_attribute: String,
    pub image_proxy: Option<ImageProxy>,
    pub roles: Vec<String>,
    /// The namespaces whose jobs are run. If it is empty, all are.
    pub watched: Vec<String>,
    pub policy: Policy,
}

#[derive(Clone, Copy, Debug)]
pub struct Scheduling {
    /// Agents are reserved for a step that has waited this long, so that smaller steps stop overtaking it.
    pub reserve_after: Duration,
    /// A step that has waited this long goes ahead of younger ones, whatever their priority.
    pub promote_after: Option<Duration>,
    /// No task is preempted before it has run this long.
    pub min_run: Duration,
    /// `None` if past use does not affect the order of the queue.
    pub share_half_life: Option<Duration>,
}

impl Default for Scheduling {
    fn default() -> Self {
        Self {
            reserve_after: seconds(20),
            promote_after: Some(hours(40)),
            min_run: seconds(600),
            share_half_life: Some(hours(168)),
        }
    }
}

impl From<StoredRules> for Scheduling {
    fn from(rules: StoredRules) -> Self {
        let unless_zero = |count| (count > 0).then(|| hours(count));
        Self {
            reserve_after: seconds(rules.drain_after_seconds),
            promote_after: unless_zero(rules.promote_after_hours),
            min_run: seconds(rules.min_run_seconds),
            share_half_life: unless_zero(rules.share_half_life_hours),
        }
    }
}

impl From<Scheduling> for StoredRules {
    fn from(rules: Scheduling) -> Self {
        let count =
            |duration: Duration, unit: Duration| (duration.as_secs() / unit.as_secs()).try_into().unwrap_or(u32::MAX);
        Self {
            drain_after_seconds: count(rules.reserve_after, seconds(1)),
            promote_after_hours: count(rules.promote_after.unwrap_or_default(), hours(1)),
            min_run_seconds: count(rules.min_run, seconds(1)),
            share_half_life_hours: count(rules.share_half_life.unwrap_or_default(), hours(1)),
        }
    }
}

/// These are the defaults of the controller's flags.
impl Default for Config {
    fn default() -> Self {
        Self {
            unreachable_grace: seconds(300),
            scheduling: Scheduling::default(),
            reclaim_idle_after: None,
            infrastructure_retries: 10,
            reconcile_period: seconds(60),
            quarantine: Some(hours(1)),
            keep_leaked_volumes: hours(168),
            log_tail: true,
            has_store: false,
            memory_sample_period: Some(seconds(10)),
            model_attribute: "gpu_model".into(),
            image_proxy: None,
            roles: vec!["gpujob".into()],
            watched: Vec::new(),
            policy: Policy::default(),
        }
    }
}

/// How long Mesos is asked to withhold declined resources.
pub const DECLINE_FILTER: Duration = seconds(5);
/// A step is told why it waits only after this long. An explanation needs a list of the agents, and most steps are
/// launched sooner.
pub const FIRST_EXPLANATION: Duration = Duration::from_millis(1500);
/// A kill is repeated this often until its task has ended.
pub const KILL_PERIOD: Duration = seconds(5);
