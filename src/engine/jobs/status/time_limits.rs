//! Applies an edit of `timeoutSeconds` to the attempts that are live.

use super::continuation;
use crate::interface::Promises;
use gpujob_core::api::{JobStatus, TaskRecord};
use gpujob_core::model::time::{Moment, seconds};
use gpujob_core::plan::{Plan, StepPlan};

/// A task keeps its limit for as long as a longer one would break the time that a reservation was promised. A limit is
/// shortened only by a new edit, so that an upgrade stops no task. `status` must list the steps of `plan`.
pub fn follow_plan(status: &mut JobStatus, plan: &Plan, is_new_edit: bool, promises: &dyn Promises, now: Moment) {
    for (step, step_plan) in status.steps.iter_mut().zip(&plan.steps) {
        let is_outdated = |task: &&mut TaskRecord| has_other_limit(task, step_plan);
        for task in step.tasks.iter_mut().filter(is_outdated) {
            let began = task.start_time.as_ref().map_or(now, Moment::after);
            let new_end = step_plan.timeout.map(|timeout| began + timeout + step_plan.grace);
            let applies = if has_shorter_limit(task, step_plan) {
                !promises.would_break(task, new_end, now)
            } else {
                is_new_edit
            };
            if applies {
                task.warned_after_seconds = continuation::warned_after(task, step_plan);
                task.timeout_seconds = limit_of(step_plan);
            }
        }
    }
}

/// Whether the task is to go on running, under another limit than its step has.
fn has_other_limit(task: &TaskRecord, plan: &StepPlan) -> bool {
    task.is_live() && task.stop_reason.is_none() && !task.prepares_workspace() && task.timeout_seconds != limit_of(plan)
}

/// The same, where the step's limit is the longer one.
pub fn has_shorter_limit(task: &TaskRecord, plan: &StepPlan) -> bool {
    let is_shorter = task.timeout_seconds.is_some_and(|own| limit_of(plan).is_none_or(|of_step| own < of_step));
    is_shorter && has_other_limit(task, plan)
}

fn limit_of(plan: &StepPlan) -> Option<u32> {
    plan.timeout.and_then(|timeout| timeout.as_secs().try_into().ok())
}

/// Whether the task has run for longer than its step's limit.
pub fn is_past_limit_of(task: &TaskRecord, plan: &StepPlan, now: Moment) -> bool {
    match (limit_of(plan), &task.start_time) {
        (Some(limit), Some(start)) => has_other_limit(task, plan) && Moment::after(start) + seconds(limit) <= now,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::status::testing::{NOW, one_step, status_in};

    struct AreBroken(bool);

    impl Promises for AreBroken {
        fn would_break(&self, _: &TaskRecord, _: Option<Moment>, _: Moment) -> bool {
            self.0
        }
    }

    #[test]
    fn a_live_task_takes_the_new_limit_unless_a_longer_one_breaks_a_promise() {
        for (at_launch, fields, is_promised, limit) in [
            (Some(20), "timeoutSeconds: 20", false, Some(20)),
            (Some(20), "timeoutSeconds: 600", false, Some(600)),
            (Some(20), "", false, None),
            (Some(20), "timeoutSeconds: 600", true, Some(20)),
            (Some(20), "", true, Some(20)),
            (Some(20), "timeoutSeconds: 5", true, Some(5)),
            (None, "timeoutSeconds: 5", true, Some(5)),
        ] {
            let mut status = status_in(&one_step(""), "r");
            status.steps[0].tasks[0].timeout_seconds = at_launch;
            follow_plan(&mut status, &one_step(fields), true, &AreBroken(is_promised), NOW);
            assert_eq!(status.steps[0].tasks[0].timeout_seconds, limit, "{fields}");
        }
    }
}
