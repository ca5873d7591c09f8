//! How the helpers of a gang end.
//!
//! A helper often fails only because the workers have finished, and its update can come before theirs. So a helper's
//! end stops the workers, and is deferred: it decides the attempt only if a worker does not succeed.

use super::outcome::{Outcome, Verdict};
use super::{bad_rank, stops};
use gpujob_core::api::{HelperEnd, Reason, StepStatus, StopReason, TaskRecord};
use gpujob_core::model::text;

/// Returns the task whose end decides the attempt, with its outcome, or `None` if that is not known yet.
pub fn deciding_end(
    step: &mut StepStatus,
    task: TaskRecord,
    outcome: Outcome,
    detached: &mut Vec<TaskRecord>,
) -> Option<(TaskRecord, Outcome)> {
    let is_live_helper = |task: &TaskRecord| task.is_live() && task.is_helper();
    let has_worker_left = step.tasks.iter().any(|own| own.is_live() && !own.is_helper());
    if outcome.verdict == Verdict::Succeeded {
        if !has_worker_left && task.member.is_some() {
            stops::detach(step, detached, is_live_helper);
            take_deferred_end(step);
        }
        return Some((task, outcome));
    }
    if task.is_helper() && has_worker_left && outcome.verdict != Verdict::NeverLaunched {
        defer_end(step, &task, &outcome);
        stops::detach(step, detached, is_live_helper);
        for worker in step.tasks.iter_mut().filter(|own| own.is_live()) {
            worker.stop_reason.get_or_insert(StopReason::PeerEnded);
        }
        return None;
    }
    // A new retryId has given up on this task, and asks for another attempt whatever became of the helper.
    let is_given_up = outcome.verdict == Verdict::Interrupted && outcome.reason == Reason::Unreachable;
    // A worker's bad GPU may be what ended the helper.
    let is_the_cause = |helper: &TaskRecord| outcome.reason == Reason::BadGpu && bad_rank::may_be_due_to_a_peer(helper);
    match take_deferred_end(step) {
        Some((helper, its_outcome)) if !is_given_up && !is_the_cause(&helper) => {
            step.tasks.push(helper.clone());
            Some((helper, its_outcome))
        }
        _ => Some((task, outcome)),
    }
}

fn defer_end(step: &mut StepStatus, helper: &TaskRecord, outcome: &Outcome) {
    if let Some(member) = step.tasks.iter_mut().find(|own| own.id == helper.id).and_then(|own| own.member.as_mut()) {
        member.held_end = Some(HelperEnd { verdict: outcome.verdict.to_string(), detail: text::line(&outcome.detail) });
    }
}

/// Takes the helper whose end was deferred out of the step's tasks.
fn take_deferred_end(step: &mut StepStatus) -> Option<(TaskRecord, Outcome)> {
    let position =
        step.tasks.iter().position(|own| own.member.as_ref().is_some_and(|member| member.held_end.is_some()))?;
    let mut helper = step.tasks.remove(position);
    let HelperEnd { verdict, detail } = helper.member.as_mut()?.held_end.take()?;
    let outcome = Outcome::new(verdict.parse().unwrap_or(Verdict::OwnFailure), helper.reason.clone()?, detail);
    let exit_code = helper.exit_code;
    Some((helper, Outcome { exit_code, ..outcome }))
}

/// Replaces the detail of a deferred end with the cause that the task's output has shown.
pub fn explain_deferred_end(step: &mut StepStatus, detail: &str) {
    for end in step.tasks.iter_mut().filter_map(|task| task.member.as_mut()?.held_end.as_mut()) {
        end.detail = text::line(detail);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::attempts::end;
    use crate::jobs::testing::{ending, live_task, one_step, status_of};
    use gpujob_core::api::{JobStatus, Member, StepPhase};

    /// Each end is a rank and its fate. Ranks 0 and 1 are workers, and 2 and 3 are helpers.
    fn step_after(ends: &[(u32, &str)]) -> StepStatus {
        let plan = one_step("retries: {limit: 1}, groups: [{name: w, count: 2}, {name: h, count: 2, helper: true}]");
        let mut status = status_of(&plan);
        status.steps[0].phase = StepPhase::Running;
        for rank in 0..4 {
            let member = Member { group: "g".into(), rank, helper: rank > 1, held_end: None };
            let id = format!("uid.a.{rank}").into();
            status.steps[0].tasks.push(TaskRecord {
                id,
                index: Some(rank),
                member: Some(member.into()),
                ..live_task("a")
            });
        }
        for (rank, what) in ends {
            let task = status.live_tasks().find(|task| task.index == Some(*rank)).unwrap().clone();
            let outcome = match *what {
                "succeeds" => Outcome::new(Verdict::Succeeded, Reason::Completed, *what),
                "fails" => Outcome::new(Verdict::OwnFailure, Reason::ExitCode, *what),
                "lacks memory" => Outcome::new(Verdict::OwnFailure, Reason::OutOfMemory, *what),
                "has a bad GPU" => Outcome::new(Verdict::InfrastructureFailure, Reason::BadGpu, *what),
                _ => Outcome::new(Verdict::InfrastructureFailure, Reason::AgentLost, *what).unless_stopped(&task),
            };
            let ending = ending(outcome);
            let task = end::record_end(&mut status, &task.id, &ending).unwrap();
            end::apply_end(&mut status, Some(&plan), task, &ending);
            // The leader can change after any end.
            status = serde_json::from_value::<JobStatus>(serde_json::json!(status)).unwrap();
            assert!(*what == "succeeds" || status.live_tasks().all(|task| task.stop_reason.is_some()), "{ends:?}");
        }
        status.steps.remove(0)
    }

    #[test]
    fn work_that_has_succeeded_is_kept_even_if_a_helpers_end_is_heard_first() {
        for ends in [
            &[(2, "fails"), (0, "succeeds"), (1, "succeeds")][..],
            &[(0, "succeeds"), (2, "is lost"), (3, "fails"), (1, "succeeds")],
            &[(0, "succeeds"), (1, "succeeds"), (2, "fails")],
        ] {
            let step = step_after(ends);
            assert_eq!((step.phase, step.retries_used), (StepPhase::Succeeded, None), "{ends:?}");
        }
    }

    #[test]
    fn a_helpers_end_decides_an_attempt_that_it_has_cut_short() {
        for (ends, message, retries, losses) in [
            (&[(2, "fails"), (0, "is killed")][..], "a/2 (g 2) on  fails; retry 1 of 1", Some(1), None),
            (&[(2, "fails"), (3, "fails"), (0, "succeeds"), (1, "fails")], "a/2 (g 2) on  fails", Some(1), None),
            (&[(2, "fails"), (1, "has a bad GPU")], "a/1 (g 1) on  has a bad GPU; it runs again", None, Some(1)),
            (&[(2, "lacks memory"), (1, "has a bad GPU")], "a/2 (g 2) on  lacks memory", Some(1), None),
            (&[(3, "is lost"), (1, "fails"), (0, "fails")], "a/3 (g 3) on  is lost; it runs again", None, Some(1)),
        ] {
            let step = step_after(ends);
            assert!(step.message.as_ref().unwrap().starts_with(&text::line(message)), "{step:#?}");
            assert_eq!(
                (step.phase, step.retries_used, step.infrastructure_failures),
                (StepPhase::Pending, retries, losses)
            );
        }
    }
}
