//! `retries.onTimeout: Continue`, which makes a time limit the end of a slice of the work and no failure.

use std::time::Duration;

use super::outcome::{Outcome, Verdict};
use gpujob_core::api::{JobStatus, OnTimeout, Reason, StepStatus, TaskRecord};
use gpujob_core::model::time::{Moment, seconds};
use gpujob_core::plan::StepPlan;

const DEFAULT_MAX_CONTINUATIONS: u32 = 100;
/// The wrapper starts its clock for the warning a moment before Mesos reports the start.
const WARNING_SLACK: Duration = seconds(1);

/// Gives the outcome as it is, unless the task has reached its time limit and the step is to go on. `at` is its end.
pub fn apply(outcome: Outcome, task: &TaskRecord, status: &JobStatus, plan: &StepPlan, at: Moment) -> Outcome {
    match status.steps.iter().find(|step| step.name == task.step) {
        Some(step) => apply_in_step(outcome, task, step, plan, at),
        None => outcome,
    }
}

pub fn apply_in_step(outcome: Outcome, task: &TaskRecord, step: &StepStatus, plan: &StepPlan, at: Moment) -> Outcome {
    let has_ended_by_itself = matches!(outcome.reason, Reason::ExitCode | Reason::Signal);
    let is_out_of_time = outcome.reason == Reason::Timeout || has_ended_by_itself && was_warned(task, plan, at);
    if plan.retries.on_timeout != Some(OnTimeout::Continue) || !is_out_of_time {
        return outcome;
    }
    let used = if step.array_size.is_some() { task.continuations } else { step.continuations }.unwrap_or(0);
    let limit = plan.retries.max_continuations.unwrap_or(DEFAULT_MAX_CONTINUATIONS);
    // A rank that has been detached decides nothing, and its step has counted this attempt already.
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

/// A task times its own warning, by the plan that it was launched with. So the task's record wins over the present plan.
pub fn warned_after(task: &TaskRecord, plan: &StepPlan) -> Option<u32> {
    task.warned_after_seconds.or_else(|| Some(task.timeout_seconds?.saturating_sub(plan.warning?.seconds)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::status::testing::{NOW, live_task, one_step};

    #[test]
    fn a_task_is_warned_at_the_time_that_it_was_launched_with() {
        let task = TaskRecord { start_time: Some(NOW.stamp()), warned_after_seconds: Some(15), ..live_task("a") };
        for edited in ["", "timeoutSeconds: 600, warning: {signal: USR1, seconds: 5}"] {
            let is_warned_at = |second| was_warned(&task, &one_step(edited).steps[0], NOW + seconds(second));
            assert_eq!([10, 16].map(is_warned_at), [false, true], "{edited}");
        }
    }
}
