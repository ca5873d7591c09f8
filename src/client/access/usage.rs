//! What a job's live tasks use.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use super::context::{Access, JobName, status_of};
use super::error::{AccessError, AccessResult, ErrorKind, explain};
use super::live_gpus;
use super::protocol::TaskUsage;
use gpujob_core::api::{TaskRecord, TaskState};
use gpujob_core::model::ids::{AgentId, TaskId};
use gpujob_core::model::objects::JobObject;
use gpujob_edges::mesos::containers::{self, Sample};
use gpujob_edges::mesos::sandbox::agent_api;
use gpujob_edges::mesos::sandbox::gpus::{self, GpusFile};

/// An agent reports only total CPU time, so a rate takes two samples.
const TIME_BETWEEN_SAMPLES: Duration = Duration::from_secs(1);
const AGENTS_AT_ONCE: usize = 64;
const READS_AT_ONCE_PER_AGENT: usize = 4;
/// The time for all reads on one agent. A step can slow its read down, by filling the folder that is listed.
const TIME_FOR_READS: Duration = Duration::from_secs(5);

type Samples = BTreeMap<TaskId, Sample>;

impl Access {
    pub async fn usage(&self, name: &JobName) -> AccessResult<Vec<TaskUsage>> {
        let job = self.existing_job(name).await?;
        let mut by_agent = BTreeMap::<&AgentId, Vec<&TaskRecord>>::new();
        for task in status_of(&job)?.live_tasks() {
            by_agent.entry(&task.agent_id).or_default().push(task);
        }
        let requests: Vec<_> = by_agent.values().map(|tasks| self.usage_on_agent(&job, tasks)).collect();
        let mut usage = stream::iter(requests).buffer_unordered(AGENTS_AT_ONCE).concat().await;
        usage.sort_by_key(|task| (task.label.index, task.label.launch));
        Ok(usage)
    }

    /// `tasks` must not be empty, and all must be on one agent.
    async fn usage_on_agent(&self, job: &JobObject, tasks: &[&TaskRecord]) -> Vec<TaskUsage> {
        let (samples, gpus_files) = tokio::join!(self.sample_twice(job, tasks[0]), self.read_gpus_files(job, tasks));
        let describe = |(task, gpus_file): (&&TaskRecord, Option<AccessResult<GpusFile>>)| {
            let [earlier, later] =
                samples.as_ref().map_or([None; 2], |both| both.each_ref().map(|all| all.get(&task.id)));
            let used_memory_mib = later.and_then(|sample| sample.resident_mib);
            let problem = match &samples {
                Err(error) => Some(error.message.clone()),
                Ok(_) if used_memory_mib.is_none() && later.is_some() => {
                    Some("its agent has neither the isolator cgroups/mem nor posix/mem".into())
                }
                Ok(_) => None,
            };
            let gpu = match gpus_file {
                Some(Ok(file)) => Some(live_gpus::of_file(file, task.gpus, later.map(|sample| sample.time))),
                Some(Err(error)) => Some(live_gpus::unknown(&error.message)),
                None if task.gpus > 0 => Some(live_gpus::unknown("the task has not started yet")),
                None => None,
            };
            TaskUsage {
                job: job.job.name.clone(),
                label: (*task).into(),
                gpus: task.gpus,
                cpu_millis: task.cpu_millis,
                used_cpu_millis: earlier.zip(later).and_then(|(earlier, later)| cpu_millis(earlier, later)),
                memory_mib: task.memory_mib,
                used_memory_mib,
                peak_memory_mib: task.peak_memory_mib.max(used_memory_mib),
                problem,
                gpu,
            }
        };
        tasks.iter().zip(gpus_files).map(describe).collect()
    }

    /// Gives an entry for each task, which is `None` if the task has no GPUs or has not started.
    async fn read_gpus_files(&self, job: &JobObject, tasks: &[&TaskRecord]) -> Vec<Option<AccessResult<GpusFile>>> {
        let deadline = Instant::now() + TIME_FOR_READS;
        let reads: Vec<_> = tasks.iter().map(|task| self.read_gpus_file(job, task, deadline)).collect();
        stream::iter(reads).buffered(READS_AT_ONCE_PER_AGENT).collect().await
    }

    async fn read_gpus_file(
        &self,
        job: &JobObject,
        task: &TaskRecord,
        deadline: Instant,
    ) -> Option<AccessResult<GpusFile>> {
        if task.gpus == 0 || task.state == TaskState::Launching {
            return None;
        }
        let read = async {
            let sandbox = self.sandbox_of(job, task).await?;
            gpus::read(&sandbox).await.map_err(explain(&sandbox))
        };
        let too_slow = |_| Err(ErrorKind::Unreachable.error("the agent has not answered in time"));
        Some(timeout_at(deadline, read).await.unwrap_or_else(too_slow))
    }

    async fn sample_twice(&self, job: &JobObject, task: &TaskRecord) -> AccessResult<[Samples; 2]> {
        let address = self.sandbox_of(job, task).await?.agent_address;
        let sample = async {
            let api = agent_api(self.settings.agent_scheme, &address)?;
            let earlier = containers::sample(&self.settings.agent_http, api.clone()).await?;
            tokio::time::sleep(TIME_BETWEEN_SAMPLES).await;
            Ok([earlier, containers::sample(&self.settings.agent_http, api).await?])
        };
        sample.await.map_err(|error| AccessError::of_agent(&address, &error))
    }
}

/// The cast turns a negative rate into 0. Without cgroups, total CPU time falls when a process ends.
fn cpu_millis(earlier: &Sample, later: &Sample) -> Option<u64> {
    let rate = (later.cpu_seconds? - earlier.cpu_seconds?) / (later.time - earlier.time);
    rate.is_finite().then_some((rate * 1000.0) as u64)
}
