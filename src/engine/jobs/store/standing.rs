//! What a job holds and wants, going only by what is stored.

use std::cmp::Reverse;

use crate::interface::{QueuePosition, ReadyStep, Standing, StepRequest};
use crate::jobs::attempts::usage;
use crate::jobs::edits;
use crate::jobs::steps::array::{self, Limits};
use crate::jobs::steps::{demand, ready};
use crate::jobs::workspace::Setup;
use gpujob_core::api::{JobStatus, MAX_PARALLELISM, Reason};
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::time::{Alarm, Moment, Now, Uptime};
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;

/// A step with one of these reasons waits for something other than room.
const NOT_IN_THE_QUEUE: [Reason; 5] =
    [Reason::MissingReference, Reason::SharedUser, Reason::WaitingForStep, Reason::ReadingOutputs, Reason::InvalidSpec];

/// Gives `None` for a job that has ended, or whose status cannot be read.
pub fn standing(object: &JobObject, now: Moment) -> Option<Standing> {
    let mut status = object.status.as_ref().ok().filter(|_| !object.has_ended())?.clone();
    let spec = object.spec.as_ref().ok();
    // The controller's policy is not known here, but a job that it refuses has said so in its status.
    let plan = spec.and_then(|spec| Plan::new(spec, &object.job, &Policy::unlimited()).ok());
    let is_halted = object.deleted.is_some()
        || spec.is_some_and(|spec| spec.suspend == Some(true) || spec.cancel == Some(true))
        || status.conditions.iter().any(|condition| condition.reason == Reason::InvalidSpec.to_string());
    let mut steps = Vec::new();
    if let (Some(plan), false) = (&plan, is_halted) {
        edits::apply(&mut status, plan, now);
        for position in ready::positions(&status, plan) {
            steps.extend(ready_step(&object.job.uid, &mut status, plan, position, now));
        }
    }
    let JobRef { uid, namespace, name } = object.job.clone();
    let priority = Reverse(plan.as_ref().map_or(0, |plan| plan.priority));
    let position = QueuePosition { namespace, priority, created: object.created, name, uid };
    Some(Standing { position, usage: usage::of(&status, plan.as_ref()), steps })
}

fn ready_step(job: &JobUid, status: &mut JobStatus, plan: &Plan, position: usize, now: Moment) -> Option<ReadyStep> {
    let next = demand::next_task(job, status, plan, position)?;
    let limits = Limits::new(status, plan, position, MAX_PARALLELISM);
    let step = &mut status.steps[position];
    let queued = step.queued_time.as_ref().map_or(now, Moment::from);
    if step.has_reason(&NOT_IN_THE_QUEUE) || queued > now {
        return None;
    }
    let live = step.tasks.iter().filter(|task| task.is_live()).count() as u32;
    let mut count = u32::from(live == 0);
    let mut later_indexes = 0;
    if let (Some(array), false) = (plan.steps[position].array(), next.setup != Setup::None) {
        let mut unused = Alarm::new(Now { uptime: Uptime(0), wall: now });
        count = array::advance(step, array, &limits, &[], &mut unused);
        later_indexes = step.unfinished_indexes().saturating_sub(live + count);
    }
    let request = StepRequest {
        step: step.name.clone(),
        demand: next.demand,
        count,
        has_tasks: live > 0,
        is_exclusive: next.setup != Setup::None,
        queued,
    };
    Some(ReadyStep { position, request, later_indexes })
}
