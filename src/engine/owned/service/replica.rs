use super::rollout::{Stage, Standing};
use crate::interface::JobView;
use gpujob_core::api::{Endpoint, JobStatus, TaskRecord};
use gpujob_core::model::publication::{Slice, can_be_published};
use gpujob_core::model::time::Moment;

pub struct Replica<'a> {
    pub job: JobView<'a>,
    pub is_current: bool,
    pub stage: Stage,
    /// The replica is retired, or its job is being deleted.
    pub is_leaving: bool,
    pub is_published: bool,
    pub ready_since: Option<Moment>,
    pub unready_since: Option<Moment>,
}

impl<'a> Replica<'a> {
    /// The stage is at most `Ready` here, since only the service knows whether a replica is `Available`.
    pub fn new(job: JobView<'a>, is_current: bool, is_retired: bool) -> Self {
        let tasks = || job.status.into_iter().flat_map(|status| &status.steps).flat_map(|step| &step.tasks);
        let live = || tasks().filter(|task| task.is_live());
        let stage = if job.has_ended {
            Stage::Ended
        } else if !live().any(|task| task.start_time.is_some()) {
            Stage::NotRunning
        } else if live().all(TaskRecord::is_ready) {
            Stage::Ready
        } else {
            Stage::Unready
        };
        Self {
            job,
            is_current,
            stage,
            is_leaving: is_retired || job.is_deleted,
            is_published: false,
            ready_since: None,
            unready_since: None,
        }
    }

    pub fn name(&self) -> &'a str {
        &self.job.id.name
    }

    pub fn standing(&self) -> Standing {
        Standing { is_current: self.is_current, stage: self.stage }
    }

    pub fn is_serving(&self) -> bool {
        self.stage >= Stage::Ready && !self.is_leaving
    }

    /// The first live task that has ports, or else the first live task.
    pub fn serving_task(&self) -> Option<&'a TaskRecord> {
        let live = || self.job.status.into_iter().flat_map(JobStatus::live_tasks);
        live().find(|task| task.addresses.is_some()).or(live().next())
    }

    pub fn endpoint(&self) -> Option<Endpoint> {
        let task = self.serving_task().filter(|_| self.is_serving())?;
        Some(Endpoint {
            job: self.name().into(),
            task: task.id.clone(),
            addresses: task.addresses.as_deref().cloned().unwrap_or_default(),
            ready_time: self.ready_since.map(Moment::stamp),
            published: self.is_published,
        })
    }

    /// Gives `None` unless the replica is serving, has ports, and has an address that an EndpointSlice accepts.
    pub fn slice(&self) -> Option<Slice> {
        let task = self.serving_task().filter(|_| self.is_serving())?;
        Some(Slice {
            job_uid: self.job.id.uid.clone(),
            ip: task.host_ip.filter(|ip| can_be_published(*ip))?,
            ports: task.ports().map(|(name, port)| (name.into(), port)).collect(),
        })
    }

    pub fn message(&self) -> &'a str {
        self.job.status.and_then(|status| status.message.as_deref()).unwrap_or("its status cannot be read")
    }

    pub fn ended(&self) -> Option<Moment> {
        self.job.status?.completion_time.as_ref().filter(|_| self.stage == Stage::Ended).map(Moment::after)
    }
}
