//! A job's metadata, and its spec as a plan.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use crate::config::Config;
use crate::interface::QueuePosition;
use gpujob_core::api::JobStatus;
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::time::{Moment, Uptime, seconds};
use gpujob_core::plan::policy::Policy;
use gpujob_core::plan::{Plan, StepPlan};

pub struct JobSpec {
    pub id: JobRef,
    pub created: Moment,
    /// When this engine learnt of the deletion.
    pub deleted: Option<Uptime>,
    /// The GpuCronJob or GpuService that created the job.
    pub owner: Option<JobUid>,
    pub healthy_when_running: bool,
    pub generation: i64,
    /// The error says why the spec is invalid.
    pub plan: Result<Arc<Plan>, String>,
    /// `ttl` and `is_cancelled` are not part of the plan, since they apply to an invalid job too.
    pub ttl: Option<Duration>,
    pub is_cancelled: bool,
    pub has_workspace: bool,
    pub upload: Option<String>,
}

impl JobSpec {
    pub fn new(object: &JobObject, policy: &Policy, now: Uptime) -> Self {
        let plan = match &object.spec {
            Ok(spec) => Plan::new(spec, &object.job, policy).map(Arc::new).map_err(|problem| problem.to_string()),
            Err(problem) => Err(problem.clone()),
        };
        let spec = object.spec.as_ref().ok();
        Self {
            id: object.job.clone(),
            created: object.created,
            deleted: object.deleted.map(|_| now),
            owner: object.owner.clone(),
            healthy_when_running: object.healthy_when_running,
            generation: object.generation,
            plan,
            ttl: spec.and_then(|spec| spec.ttl_seconds_after_finished).map(seconds),
            is_cancelled: spec.is_some_and(|spec| spec.cancel == Some(true)),
            has_workspace: spec.is_none_or(|spec| spec.workspace.is_some()),
            upload: spec.and_then(|spec| spec.upload.clone()),
        }
    }

    /// Returns whether the spec has changed, and not just the metadata.
    pub fn update(&mut self, object: &JobObject, policy: &Policy, now: Uptime) -> bool {
        let deleted = self.deleted.or(object.deleted.map(|_| now));
        let is_edited = object.generation > self.generation;
        if is_edited {
            *self = Self::new(object, policy, now);
        }
        self.deleted = deleted;
        self.owner = object.owner.clone();
        self.healthy_when_running = object.healthy_when_running;
        is_edited
    }

    pub fn queue_position(&self) -> QueuePosition {
        let JobRef { uid, namespace, name } = self.id.clone();
        let priority = Reverse(self.valid_plan().map_or(0, |plan| plan.priority));
        QueuePosition { namespace, priority, created: self.created, name, uid }
    }

    /// How long the job's tasks may leave their GPUs idle while another step waits, or `None` if there is no limit.
    /// A GpuService's replica has none: a server is idle between requests, and stopping it could be an outage.
    pub fn idle_limit(&self, config: &Config) -> Option<Duration> {
        let is_replica = self.owner.is_some() && self.healthy_when_running;
        if is_replica { None } else { config.reclaim_idle_after }
    }

    pub fn valid_plan(&self) -> Option<&Plan> {
        self.plan.as_deref().ok()
    }

    /// Gives `None` for a job that starts nothing, because it is invalid, is deleted or has ended.
    pub fn plan_to_run(&self, status: &JobStatus) -> Option<&Plan> {
        if self.deleted.is_some() || self.has_ended_with(status) { None } else { self.valid_plan() }
    }

    /// Steps are found by name, since their positions in plan and status differ until an edit is applied.
    pub fn step(&self, name: &str) -> Option<&Arc<StepPlan>> {
        self.valid_plan()?.step(name)
    }

    /// Whether the job has ended under this spec. Such a job stays unchanged until the next edit, even under a newer
    /// controller or other flags.
    pub fn has_ended_with(&self, status: &JobStatus) -> bool {
        status.is_finished() && status.observed_generation == self.generation
    }
}
