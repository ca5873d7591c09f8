//! Applies edits of `timeoutSeconds` to live tasks. With `retries.onTimeout: Continue`, a task that reaches the limit
//! is continued and has not failed.

use std::time::Duration;

use super::outcome::{Outcome, Verdict};
use crate::interface::ReservationTimes;
use gpujob_core::api::{JobStatus, OnTimeout, Reason, StepStatus, TaskRecord};
use gpujob_core::model::time::{Moment, seconds};
use gpujob_core::plan::{Plan, StepPlan};

const DEFAULT_MAX_CONTINUATIONS: u32 = 100;
/// The executor starts its clock for the warning a moment before Mesos reports the start.
const WARNING_SLACK: Duration = seconds(1);

/// Gives each live task its step's current time limit. A longer limit waits while it would delay a reserved step. A
/// shorter limit needs a new edit, so that an upgrade stops no task. `status` must list the steps of `plan`.
pub fn follow_plan(
    status: &mut JobStatus,
    plan: &Plan,
    is_new_edit: bool,
    promises: &dyn ReservationTimes,
    now: Moment,
) {
    for (step, step_plan) in status.steps.iter_mut().zip(&plan.steps) {
        for task in step.tasks.iter_mut().filter(|task| has_other_limit(task, step_plan)) {
            let began = task.start_time.as_ref().map_or(now, Moment::after);
            let new_end = step_plan.timeout.map(|timeout| began + timeout + step_plan.grace);
            let applies = if has_shorter_limit(task, step_plan) {
                !promises.would_break(task, new_end, now)
            } else {
                is_new_edit
            };
            if applies {
                task.warned_after_seconds = warned_after(task, step_plan);
                task.timeout_seconds = limit_of(step_plan);
            }
        }
    }
}

/// Whether the task is live, is not being stopped, and has a time limit other than its step's.
fn has_other_limit(task: &TaskRecord, plan: &StepPlan) -> bool {
    task.is_live() && task.stop_reason.is_none() && !task.is_preparation() && task.timeout_seconds != limit_of(plan)
}

/// Whether the task is live, is not being stopped, and has a shorter time limit than its step.
pub fn has_shorter_limit(task: &TaskRecord, plan: &StepPlan) -> bool {
    let is_shorter = task.timeout_seconds.is_some_and(|own| limit_of(plan).is_none_or(|of_step| own < of_step));
    is_shorter && has_other_limit(task, plan)
}

fn limit_of(plan: &StepPlan) -> Option<u32> {
    plan.timeout.and_then(|timeout| timeout.as_secs().try_into().ok())
}

pub fn is_past_limit_of(task: &TaskRecord, plan: &StepPlan, now: Moment) -> bool {
    match (limit_of(plan), &task.start_time) {
        (Some(limit), Some(start)) => has_other_limit(task, plan) && Moment::after(start) + seconds(limit) <= now,
        _ => false,
    }
}

/// Turns the outcome into a continuation if the task has reached its time limit and the step has
/// `retries.onTimeout: Continue`. `at` is when the task ended.
pub fn continue_if_allowed(
    outcome: Outcome,
    task: &TaskRecord,
    step: &StepStatus,
    plan: &StepPlan,
    at: Moment,
) -> Outcome {
    let has_ended_by_itself = matches!(outcome.reason, Reason::ExitCode | Reason::Signal);
    let is_out_of_time = outcome.reason == Reason::Timeout || has_ended_by_itself && was_warned(task, plan, at);
    if plan.retries.on_timeout != Some(OnTimeout::Continue) || !is_out_of_time {
        return outcome;
    }
    let used = if step.array_size.is_some() { task.continuations } else { step.continuations }.unwrap_or(0);
    let limit = plan.retries.max_continuations.unwrap_or(DEFAULT_MAX_CONTINUATIONS);
    // The limit does not apply to a detached rank, whose step has counted this continuation already.
    let is_attached = step.tasks.iter().any(|own| own.id == task.id);
    if used >= limit && is_attached {
        let detail = format!("reached its time limit, and has used all {limit} of its retries.maxContinuations");
        return Outcome { reason: Reason::Timeout, detail, ..outcome };
    }
    let detail = format!("reached its time limit, and goes on; this is continuation {} of {limit}", used + 1);
    Outcome { verdict: Verdict::Continued, reason: Reason::Continued, detail, ..outcome }
}

fn was_warned(task: &TaskRecord, plan: &StepPlan, at: Moment) -> bool {
    match (warned_after(task, plan), &task.start_time) {
        (Some(delay), Some(start)) => at + WARNING_SLACK >= Moment::from(start) + seconds(delay),
        _ => false,
    }
}

/// How long after its start the task is warned of its time limit. The record overrides the current plan, since the
/// executor uses the plan that it was launched with.
pub fn warned_after(task: &TaskRecord, plan: &StepPlan) -> Option<u32> {
    task.warned_after_seconds.or_else(|| Some(task.timeout_seconds?.saturating_sub(plan.warning?.seconds)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{NOW, live_task, one_step, status_in};

    struct AreBroken(bool);

    impl ReservationTimes for AreBroken {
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

    #[test]
    fn a_task_is_warned_at_the_time_that_it_was_launched_with() {
        let task = TaskRecord { start_time: Some(NOW.stamp()), warned_after_seconds: Some(15), ..live_task("a") };
        for edited in ["", "timeoutSeconds: 600, warning: {signal: USR1, seconds: 5}"] {
            let is_warned_at = |second| was_warned(&task, &one_step(edited).steps[0], NOW + seconds(second));
            assert_eq!([10, 16].map(is_warned_at), [false, true], "{edited}");
        }
    }
}
