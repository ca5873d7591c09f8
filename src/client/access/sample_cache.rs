//! Shares an agent's samples of its tasks.
//!
//! An agent can only sample all of its tasks at once, so a request for each job would cost the square of the number of
//! jobs. The samples cover every namespace, and a caller gets those of the tasks that it names.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use tokio::sync::Mutex;

use super::error::{AccessError, AccessResult};
use gpujob_core::api::{TaskRecord, TaskState};
use gpujob_core::model::ids::TaskId;
use gpujob_edges::mesos::containers::{self, Sample};
use gpujob_edges::mesos::http::{Http, HttpError};
use gpujob_edges::mesos::sandbox::agent_api;

/// An agent reports only total CPU time, so a rate takes two samples.
const TIME_BETWEEN_SAMPLES: Duration = Duration::from_secs(1);
const AGENTS_KEPT: u64 = 4096;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);

/// A sample is missing if the agent did not run the task at that time.
#[derive(Clone, Copy, Default)]
pub struct TaskSamples {
    pub earlier: Option<Sample>,
    pub later: Option<Sample>,
}

struct Measurement {
    began: Instant,
    ended: Instant,
    tasks: AccessResult<BTreeMap<TaskId, TaskSamples>>,
}

impl Measurement {
    /// `asked` is when the request for `tasks` was made.
    fn serves(&self, tasks: &[&TaskRecord], asked: Instant, lifetime: Duration) -> bool {
        if self.began >= asked {
            return true;
        }
        if asked.saturating_duration_since(self.ended) > lifetime {
            return false;
        }
        // A failure is shared too, or each job on a dead agent would wait for a timeout of its own.
        let Ok(sampled) = &self.tasks else { return true };
        // A running task without an earlier sample may have started since the measurement began.
        let mut running = tasks.iter().filter(|task| task.state == TaskState::Running);
        running.all(|task| sampled.get(&task.id).is_some_and(|samples| samples.earlier.is_some()))
    }

    fn samples_of(&self, tasks: &[&TaskRecord]) -> AccessResult<Vec<TaskSamples>> {
        let sampled = self.tasks.as_ref().map_err(AccessError::clone)?;
        Ok(tasks.iter().map(|task| sampled.get(&task.id).copied().unwrap_or_default()).collect())
    }
}

pub struct SampleCache {
    http: Http,
    scheme: &'static str,
    /// A finished measurement is reused for this long.
    lifetime: Duration,
    /// The last measurement by the agent's address. The lock is held while the agent is measured.
    agents: Cache<String, Arc<Mutex<Option<Measurement>>>>,
}

impl SampleCache {
    pub fn new(http: Http, scheme: &'static str, lifetime: Duration) -> Self {
        let agents = Cache::builder().eviction_policy(EvictionPolicy::lru()).time_to_idle(FORGOTTEN_AFTER);
        Self { http, scheme, lifetime, agents: agents.max_capacity(AGENTS_KEPT).build() }
    }

    /// Gives an entry for each task. The caller must have checked that its user may see every one of the tasks.
    pub async fn samples_of(&self, address: &str, tasks: &[&TaskRecord]) -> AccessResult<Vec<TaskSamples>> {
        let asked = Instant::now();
        let mut last = self.agents.get_with_by_ref(address, Arc::default).lock_owned().await;
        if let Some(measurement) = last.as_ref()
            && measurement.serves(tasks, asked, self.lifetime)
        {
            return measurement.samples_of(tasks);
        }
        let began = Instant::now();
        let sampled = self.sample_twice(address).await.map_err(|error| AccessError::of_agent(address, &error));
        last.insert(Measurement { began, ended: Instant::now(), tasks: sampled }).samples_of(tasks)
    }

    async fn sample_twice(&self, address: &str) -> Result<BTreeMap<TaskId, TaskSamples>, HttpError> {
        let api = agent_api(self.scheme, address)?;
        let mut tasks = BTreeMap::<TaskId, TaskSamples>::new();
        for (task, sample) in containers::sample(&self.http, api.clone()).await? {
            tasks.entry(task).or_default().earlier = Some(sample);
        }
        tokio::time::sleep(TIME_BETWEEN_SAMPLES).await;
        for (task, sample) in containers::sample(&self.http, api).await? {
            tasks.entry(task).or_default().later = Some(sample);
        }
        Ok(tasks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIFETIME: Duration = Duration::from_secs(2);

    #[test]
    fn a_measurement_serves_while_it_is_recent_and_has_every_running_task() {
        let began = Instant::now();
        let ended = began + TIME_BETWEEN_SAMPLES;
        let sample = Some(Sample { time: 0.0, cpu_seconds: None, resident_mib: None });
        let tasks = BTreeMap::from([
            ("old".into(), TaskSamples { earlier: sample, later: sample }),
            ("new".into(), TaskSamples { earlier: None, later: sample }),
        ]);
        let measurement = Measurement { began, ended, tasks: Ok(tasks) };
        for (id, state, asked, serves) in [
            ("old", TaskState::Running, ended + LIFETIME, true),
            ("old", TaskState::Running, ended + 2 * LIFETIME, false),
            ("new", TaskState::Running, ended, false),
            ("absent", TaskState::Running, ended, false),
            ("absent", TaskState::Launching, ended, true),
            ("absent", TaskState::Running, began, true),
        ] {
            let task = TaskRecord { id: id.into(), state, ..TaskRecord::default() };
            assert_eq!(measurement.serves(&[&task], asked, LIFETIME), serves, "{id} {state:?}");
        }
    }
}
