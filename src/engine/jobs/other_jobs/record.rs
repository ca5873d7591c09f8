//! What other jobs can see of one job.

use std::sync::Arc;

use crate::jobs::attempts::bad_rank;
use crate::jobs::summary;
use gpujob_core::api::{JobPhase, JobStatus, Reason, StepPhase, StepStatus};
use gpujob_core::plan::Plan;
use gpujob_core::plan::waits::Wait;

pub struct PublicRecord {
    /// `None` if the spec is invalid.
    pub plan: Option<Arc<Plan>>,
    /// The stored status, if it is readable and describes the present spec. No other status counts, since an unstored
    /// result can be lost, and an edit can undo a stored one.
    pub stored: Option<Arc<JobStatus>>,
    pub is_deleted: bool,
    /// Sorted.
    pub waits: Vec<Wait>,
}

/// How far a job or a step has come. There are few values, since each change costs every waiting job a write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    Pending,
    Running,
    Suspended,
    /// A job that is being deleted has no result, since another of its name may be about to replace it.
    BeingDeleted,
    Succeeded,
    Failed,
    Skipped,
    /// The step's job has ended without running the step as it is now written.
    Abandoned,
}

impl Progress {
    /// Follows the name of the job or the step.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Pending => "has not started",
            Self::Running => "is running",
            Self::Suspended => "is suspended",
            Self::BeingDeleted => "is being deleted",
            Self::Succeeded => "has succeeded",
            Self::Failed => "has failed",
            Self::Skipped => "was skipped",
            Self::Abandoned => "cannot run, since that job has ended",
        }
    }
}

impl PublicRecord {
    pub fn progress_of_job(&self) -> Progress {
        if self.is_deleted {
            return Progress::BeingDeleted;
        }
        match self.stored.as_ref().and_then(|status| status.phase) {
            None | Some(JobPhase::Pending) => Progress::Pending,
            Some(JobPhase::Running) => Progress::Running,
            Some(JobPhase::Suspended) => Progress::Suspended,
            Some(JobPhase::Succeeded) => Progress::Succeeded,
            Some(JobPhase::Failed) => Progress::Failed,
        }
    }

    pub fn progress_of_step(&self, name: &str) -> Progress {
        let of_job = self.progress_of_job();
        if of_job == Progress::BeingDeleted {
            return of_job;
        }
        let step = self.step(name);
        if let (Some(status), Some(step)) = (&self.stored, step) {
            match step.phase {
                StepPhase::Succeeded => return Progress::Succeeded,
                StepPhase::Failed if !bad_rank::may_overturn_failure(status, step) => return Progress::Failed,
                StepPhase::Skipped => return Progress::Skipped,
                _ => {}
            }
        }
        match of_job {
            Progress::Succeeded | Progress::Failed => Progress::Abandoned,
            Progress::Suspended => Progress::Suspended,
            _ if step.is_some_and(|step| step.start_time.is_some()) => Progress::Running,
            _ => Progress::Pending,
        }
    }

    /// The step's stored status, unless that is left from a spec which has since been edited.
    pub fn step(&self, name: &str) -> Option<&StepStatus> {
        let status = self.stored.as_ref()?;
        let step = status.steps.iter().find(|step| step.name == name)?;
        let is_current = match &self.plan {
            Some(plan) => plan.step(name).is_some_and(|planned| planned.work_hash == step.work_hash),
            // A job that has ended keeps its results if the controller's present flags would refuse its spec.
            None => status.is_finished() && summary::last_reason(status) != Some(Reason::InvalidSpec),
        };
        is_current.then_some(step)
    }

    pub fn has_plan_of(&self, other: &Self) -> bool {
        self.plan.as_ref().map(Arc::as_ptr) == other.plan.as_ref().map(Arc::as_ptr)
    }

    pub fn has_status_of(&self, other: &Self) -> bool {
        let is_same = self.stored.as_ref().map(Arc::as_ptr) == other.stored.as_ref().map(Arc::as_ptr);
        is_same && self.is_deleted == other.is_deleted
    }
}
