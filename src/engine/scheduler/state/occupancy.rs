//! The live tasks, by job and by agent.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::scheduler::state::typical_run::TypicalRun;
use crate::interface::{GpuTime, LiveTask, QueuePosition, Usage};
use gpujob_core::model::agent::ByAgent;
use gpujob_core::model::amounts::{Amounts, ResourceKind};
use gpujob_core::model::ids::{AgentId, JobUid};
use gpujob_core::model::time::Moment;

#[derive(Default)]
pub struct Occupancy {
    by_job: BTreeMap<JobUid, Arc<RunningJob>>,
    /// A busy array changes its tasks all the time, so this is built only when it is asked for.
    by_agent: OnceCell<ByAgent<TaskOfJob>>,
    pub typical_run: TypicalRun,
}

/// A job that has live tasks.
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

    /// Gives `None` for a job without a live task.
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

    pub fn on(&self, agent_id: &AgentId) -> impl Iterator<Item = Occupant<'_>> {
        let tasks = self.by_agent.get_or_init(|| self.sort_by_agent()).get(agent_id);
        tasks.into_iter().flatten().map(|TaskOfJob { job, index }| Occupant { job, task: &job.usage.tasks[*index] })
    }

    pub fn held_on(&self, agent_id: &AgentId) -> Amounts {
        self.on(agent_id).map(|occupant| occupant.task.amounts).sum()
    }

    /// What the live tasks have held so far.
    pub fn gpu_times(&self, now: Moment) -> Vec<GpuTime> {
        let mut times = Vec::new();
        for job in self.jobs() {
            for task in job.usage.tasks.iter().filter(|task| task.amounts[ResourceKind::Gpu] > 0) {
                times.push(GpuTime {
                    namespace: job.position.namespace.clone(),
                    agent_id: task.agent_id.clone(),
                    gpus: task.amounts[ResourceKind::Gpu] / 1000,
                    from: task.launched,
                    until: now,
                });
            }
        }
        times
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
