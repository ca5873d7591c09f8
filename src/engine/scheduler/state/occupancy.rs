//! The live tasks, by job and by agent, and how long tasks typically run.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::interface::{GpuTime, LiveTask, QueuePosition, Usage};
use gpujob_core::model::agent::ByAgent;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::{AgentId, JobUid};
use gpujob_core::model::time::Moment;

/// The typical run time follows about this many of the latest tasks.
const RECENT_TASKS: f64 = 100.0;

#[derive(Default)]
pub struct Occupancy {
    by_job: BTreeMap<JobUid, Arc<RunningJob>>,
    /// Built on first use after a change, since a busy array changes its tasks all the time.
    by_agent: OnceCell<ByAgent<TaskOfJob>>,
    /// A moving mean of the logarithms of run times. A few runs of a week would dominate a plain mean.
    log_run_seconds: f64,
}

pub struct RunningJob {
    pub position: QueuePosition,
    pub usage: Usage,
}

impl RunningJob {
    pub fn is_preemptible(&self) -> bool {
        self.usage.tasks.iter().any(|task| task.is_preemptible)
    }
}

struct TaskOfJob {
    job: Arc<RunningJob>,
    index: usize,
}

#[derive(Clone, Copy)]
pub struct Occupant<'a> {
    pub job: &'a RunningJob,
    pub task: &'a LiveTask,
}

impl Occupancy {
    /// Returns whether anything has changed.
    pub fn set(&mut self, position: &QueuePosition, usage: Usage) -> bool {
        let is_unchanged = match self.by_job.get(&position.uid) {
            Some(job) => job.usage.tasks == usage.tasks && job.position == *position,
            None => usage.tasks.is_empty(),
        };
        if is_unchanged {
            return false;
        }
        self.by_agent.take();
        if usage.tasks.is_empty() {
            self.by_job.remove(&position.uid);
        } else {
            self.by_job.insert(position.uid.clone(), Arc::new(RunningJob { position: position.clone(), usage }));
        }
        true
    }

    pub fn usage_of(&self, job: &JobUid) -> Option<&Usage> {
        self.by_job.get(job).map(|job| &job.usage)
    }

    pub fn find(&self, job: &JobUid, launch: u64) -> Option<Occupant<'_>> {
        let job = self.by_job.get(job)?;
        Some(Occupant { job, task: job.usage.tasks.iter().find(|task| task.launch == launch)? })
    }

    pub fn jobs(&self) -> impl Iterator<Item = &RunningJob> {
        self.by_job.values().map(Arc::as_ref)
    }

    pub fn all(&self) -> impl Iterator<Item = Occupant<'_>> {
        self.jobs().flat_map(|job| job.usage.tasks.iter().map(move |task| Occupant { job, task }))
    }

    pub fn on(&self, agent_id: &AgentId) -> impl Iterator<Item = Occupant<'_>> {
        let tasks = self.by_agent.get_or_init(|| self.sort_by_agent()).get(agent_id);
        tasks.into_iter().flatten().map(|TaskOfJob { job, index }| Occupant { job, task: &job.usage.tasks[*index] })
    }

    pub fn held_on(&self, agent_id: &AgentId) -> Amounts {
        self.on(agent_id).map(|occupant| occupant.task.amounts).sum()
    }

    pub fn gpu_times(&self, now: Moment) -> Vec<GpuTime> {
        let time_so_far = |Occupant { job, task }: Occupant| GpuTime {
            namespace: job.position.namespace.clone(),
            agent_id: task.agent_id.clone(),
            gpus: task.amounts.gpus().whole(),
            from: task.launched,
            until: now,
        };
        self.all().filter(|occupant| occupant.task.amounts.has_gpus()).map(time_so_far).collect()
    }

    pub fn note_run_time(&mut self, run_time: Duration) {
        let log_seconds = run_time.as_secs_f64().max(1.0).ln();
        self.log_run_seconds += (log_seconds - self.log_run_seconds) / RECENT_TASKS;
    }

    /// One second until any task has ended.
    pub fn typical_run_time(&self) -> Duration {
        Duration::from_secs(self.log_run_seconds.exp().round() as u64)
    }

    fn sort_by_agent(&self) -> ByAgent<TaskOfJob> {
        let mut by_agent = ByAgent::default();
        for job in self.by_job.values() {
            for (index, task) in job.usage.tasks.iter().enumerate() {
                let entry = TaskOfJob { job: job.clone(), index };
                by_agent.entry(task.agent_id.clone()).or_default().push(entry);
            }
        }
        by_agent
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::model::time::{hours, seconds};

    #[test]
    fn the_typical_run_time_follows_the_recent_tasks_and_not_one_long_run() {
        let mut occupancy = Occupancy::default();
        for (count, run_time, expected) in [(1000, seconds(60), 60), (1, hours(168), 66), (1000, Duration::ZERO, 1)] {
            for _ in 0..count {
                occupancy.note_run_time(run_time);
            }
            assert_eq!(occupancy.typical_run_time(), seconds(expected));
        }
    }
}
