//! What a job holds and wants by its stored status alone, for the forecast.

use crate::interface::{ReadyStep, Standing};
use crate::jobs::attempts::idleness::Idleness;
use crate::jobs::attempts::usage;
use crate::jobs::spec::JobSpec;
use crate::jobs::steps::{demand, ready};
use crate::jobs::{edits, other_jobs, summary};
use gpujob_core::api::{JobStatus, Reason};
use gpujob_core::model::ids::JobUid;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::time::{Alarm, Moment, Now, Uptime};
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;

/// A step with one of these reasons waits for something other than room.
const NOT_IN_THE_QUEUE: [Reason; 8] = [
    Reason::StoreUnavailable,
    Reason::SavingResults,
    Reason::BuildingEnvironment,
    Reason::MissingReference,
    Reason::SharedUser,
    Reason::WaitingForStep,
    Reason::ReadingOutputs,
    Reason::InvalidSpec,
];

/// Gives `None` for a job that has ended, or whose status cannot be read.
pub fn standing(object: &JobObject, now: Moment) -> Option<Standing> {
    let mut status = object.status.as_ref().ok().filter(|_| !object.has_ended())?.clone();
    // The controller's policy is not known here, but a job that the policy refuses has said so in its status.
    let spec = JobSpec::new(object, &Policy::unlimited(), Uptime::default());
    let is_refused = summary::last_reason(&status) == Some(Reason::InvalidSpec);
    let mut steps = Vec::new();
    if let Some(plan) = spec.plan_to_run(&status).filter(|plan| !plan.suspend && !spec.is_cancelled && !is_refused) {
        edits::apply(&mut status, plan, now);
        let positions = ready::positions(&status, plan);
        let parallelism = demand::parallelism_per_array(plan, &positions);
        for position in positions {
            steps.extend(ready_step(&spec.id.uid, &mut status, plan, position, parallelism, now));
        }
    }
    // Only the leader has the samples, so the forecast reclaims no further task.
    let usage = usage::of(&status, spec.valid_plan(), &Idleness::default());
    Some(Standing { position: spec.queue_position(), usage, steps })
}

fn ready_step(
    job: &JobUid,
    status: &mut JobStatus,
    plan: &Plan,
    position: usize,
    parallelism: u32,
    now: Moment,
) -> Option<ReadyStep> {
    let step = &status.steps[position];
    let is_backing_off = step.queued_time.as_ref().is_some_and(|queued| Moment::from(queued) > now);
    if step.has_reason(&NOT_IN_THE_QUEUE) || is_backing_off || other_jobs::keep_waiting(status, plan, position) {
        return None;
    }
    let next = demand::next_task(job, status, plan, position)?;
    let mut unused = Alarm::new(Now { uptime: Uptime(0), wall: now });
    let count = demand::count_launches(status, plan, &plan.steps[position], position, parallelism, &mut unused);
    let step = &status.steps[position];
    let builds_environment = next.builds_environment;
    let request = next.request(step, count, now);
    let live = step.tasks.iter().filter(|task| task.is_live()).count() as u32;
    let launches_indexes = plan.steps[position].array().is_some() && !request.is_exclusive && !builds_environment;
    let later_indexes = if launches_indexes { step.unfinished_indexes().saturating_sub(live + count) } else { 0 };
    Some(ReadyStep { position, request, later_indexes })
}
