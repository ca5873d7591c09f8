//! The status of a ready step that has no task.

use std::time::Duration;

use super::ready;
use crate::interface::{Explained, Explanation};
use crate::jobs::summary::step::{set_failed, set_pending, set_queued, set_waiting};
use crate::jobs::workspace;
use crate::readiness::Readiness;
use gpujob_core::api::{JobStatus, Reason, StepPhase, StepStatus};
use gpujob_core::model::time::{Alarm, Moment, seconds};
use gpujob_core::plan::{Plan, StepPlan};

/// No step reaches its `queueTimeoutSeconds` this soon after a new leader starts, since offers have yet to arrive.
const SETTLING_TIME: Duration = seconds(5);
/// A reservation can have hundreds of agents, and status has to stay small.
const MAX_RESERVED_AGENTS: usize = 64;
/// Reasons for waiting that `Readiness` sets and clears.
const OBSTACLES: [Reason; 3] = [Reason::NoMaster, Reason::CrdOutdated, Reason::QuotasUnknown];
/// Reasons for waiting that the scheduler sets, and clears when it expects an offer.
const DIAGNOSES: [Reason; 6] = [
    Reason::NoAgentFits,
    Reason::NoAgentMatches,
    Reason::NoOffers,
    Reason::WorkspaceUnavailable,
    Reason::QuotaExceeded,
    Reason::HeldBack,
];

/// Why a job starts no more tasks.
pub enum Halt {
    Cancelled,
    WorkspaceLost,
    DeadlineExceeded,
    Suspended,
    /// The job cannot have its workspace yet. The text says what it waits for.
    NoWorkspaceYet(String),
}

impl Halt {
    pub fn of(status: &JobStatus, plan: &Plan, is_cancelled: bool, is_past_deadline: bool) -> Option<Self> {
        if is_cancelled {
            Some(Self::Cancelled)
        } else if workspace::is_lost(status) {
            Some(Self::WorkspaceLost)
        } else if is_past_deadline {
            Some(Self::DeadlineExceeded)
        } else if plan.suspend {
            Some(Self::Suspended)
        } else {
            workspace::prerequisite(status, plan).map(Self::NoWorkspaceYet)
        }
    }
}

pub fn halt(step: &mut StepStatus, plan: &StepPlan, halt: &Halt, now: Moment) {
    let (reason, detail) = match halt {
        Halt::Cancelled => (Reason::Cancelled, "was still waiting when the job was cancelled".into()),
        Halt::WorkspaceLost => (Reason::WorkspaceLost, format!("cannot run: {}", workspace::why_lost(plan))),
        Halt::DeadlineExceeded => {
            (Reason::DeadlineExceeded, "was still waiting at the job's activeDeadlineSeconds".into())
        }
        Halt::NoWorkspaceYet(what) => return set_waiting(step, Reason::MissingReference, &format!("waits for {what}")),
        Halt::Suspended => {
            // The wait for an offer starts afresh after a suspension, but a retry's backoff still has to pass.
            step.queued_time.take_if(|queued| Moment::from(&*queued) <= now);
            return set_pending(step, Reason::Suspended, &format!("{} waits: the job is suspended", step.name));
        }
    };
    set_failed(step, reason, &format!("{} {detail}", step.name), now);
}

/// Makes the step pending if it has just become ready, or the job has just been resumed.
pub fn begin(step: &mut StepStatus) {
    if step.phase == StepPhase::Waiting || step.reason == Some(Reason::Suspended) {
        set_queued(step);
    }
}

/// A retry's backoff is stored as a `queuedTime` that lies in the future.
pub fn is_backing_off(step: &mut StepStatus, alarm: &mut Alarm) -> bool {
    // A step that has not failed has no backoff, so drop a future time: it is from a leader whose clock was ahead.
    if step.retries_used.is_none() && step.infrastructure_failures.is_none() {
        step.queued_time.take_if(|queued| Moment::from(&*queued) > alarm.now.wall);
    }
    step.queued_time.as_ref().is_some_and(|queued| !alarm.due_by_wall(queued.into()))
}

/// Notes that the step lacks nothing but an offer, and fails it at its `queueTimeoutSeconds`.
pub fn wait_for_offer(step: &mut StepStatus, plan: &StepPlan, readiness: &Readiness, alarm: &mut Alarm) {
    let queued = Moment::after(step.queued_time.get_or_insert(alarm.now.wall.stamp()));
    if let Some(obstacle) = readiness.obstacle(alarm.now.uptime) {
        set_pending(step, obstacle.reason, &format!("{} {}", step.name, obstacle.detail));
    } else if step.has_reason(&[
        Reason::MissingReference,
        Reason::WaitingForStep,
        Reason::SharedUser,
        Reason::StoreUnavailable,
        Reason::SavingResults,
        Reason::BuildingEnvironment,
    ]) || readiness.can_launch() && step.has_reason(&OBSTACLES)
    {
        set_queued(step);
    }
    if let Some(limit) = plan.queue_timeout
        && alarm.due_by_wall(queued + limit)
        && alarm.due(readiness.started() + SETTLING_TIME)
    {
        let last = step.message.clone().unwrap_or_default();
        let message = format!("{} gave up after its queueTimeoutSeconds of {}: {last}", step.name, limit.as_secs());
        set_failed(step, Reason::QueueTimeout, &message, alarm.now.wall);
    }
}

pub fn explain(status: &mut JobStatus, plan: &Plan, name: &str, explanation: Explanation) -> Explained {
    // The step may have stopped being ready since it joined the queue.
    let is_named = |position: &usize| status.steps[*position].name == name;
    let Some(position) = ready::positions(status, plan).into_iter().find(is_named) else { return Explained::No };
    let step = &mut status.steps[position];
    let (old_message, old_agents) = (step.message.clone(), step.reserved_agents.clone());
    if let Some(wait) = explanation.wait {
        // Do not renew a `ClusterBusy` message: free room changes all the time, and each change would cost a write to
        // every waiting job.
        let is_busy = wait.reason == Reason::ClusterBusy;
        if !(explanation.is_repeat && is_busy && step.reason == Some(Reason::ClusterBusy)) {
            set_pending(step, wait.reason, &format!("{name} {}", wait.detail));
        }
        if is_busy {
            step.reserved_agents = explanation.reserved_agents;
            step.reserved_agents.truncate(MAX_RESERVED_AGENTS);
        }
    } else if step.has_reason(&DIAGNOSES) {
        set_queued(step);
    } else {
        return Explained::No;
    }
    if step.message == old_message && step.reserved_agents == old_agents {
        Explained::AsBefore
    } else {
        Explained::Anew
    }
}
