//! Which steps may run now. The order of steps is decided only here, and the order of indexes in `per_index`.

use crate::interface::ImminentSteps;
use crate::jobs::attempts::bad_rank;
use crate::jobs::summary::step::{set_failed, set_skipped};
use gpujob_core::api::{JobStatus, Reason, StepPhase, TaskRecord, When};
use gpujob_core::model::time::Moment;
use gpujob_core::plan::{Plan, StepSet};

/// No descendant runs after a failure for one of these reasons, whatever its `when`.
const FATAL: [Reason; 3] = [Reason::Cancelled, Reason::DeadlineExceeded, Reason::WorkspaceLost];

/// The positions of the ready steps, in order. A step is ready if it has not ended and all steps that it awaits have.
pub fn positions(status: &JobStatus, plan: &Plan) -> Vec<usize> {
    let mut finished = StepSet::default();
    let mut ready = Vec::new();
    for (position, step) in status.steps.iter().enumerate().take(plan.steps.len()) {
        if bad_rank::may_overturn_failure(status, step) {
            continue;
        }
        if step.is_finished() {
            finished.insert(position);
        } else if finished.contains_all(plan.graph.node(position).awaited) {
            ready.push(position);
        }
    }
    ready
}

/// How the steps before some position have ended.
#[derive(Default)]
struct Ended {
    all: StepSet,
    failed: StepSet,
    fatally: StepSet,
}

/// Skips the ready steps whose `when` or `if` is not met.
pub fn skip_unmet(status: &mut JobStatus, plan: &Plan, now: Moment) {
    let mut ended = Ended::default();
    for position in 0..status.steps.len().min(plan.steps.len()) {
        let step = &mut status.steps[position];
        let is_at_work = step.has_tasks_under_way();
        if !step.is_finished() && !is_at_work && ended.all.contains_all(plan.graph.node(position).awaited) {
            if let Some(why) = why_when_is_unmet(plan, position, &ended) {
                set_skipped(step, Reason::ConditionNotMet, &why);
            } else if step.phase == StepPhase::Waiting {
                judge_condition(status, plan, position, now);
            }
        }
        let step = &status.steps[position];
        if step.is_finished() && !bad_rank::may_overturn_failure(status, step) {
            ended.all.insert(position);
        }
        if step.phase == StepPhase::Failed {
            ended.failed.insert(position);
            if step.has_reason(&FATAL) {
                ended.fatally.insert(position);
            }
        }
    }
}

/// A step's `if` is judged once, when the step becomes ready. After that only an edit can change the verdict.
fn judge_condition(status: &mut JobStatus, plan: &Plan, position: usize, now: Moment) {
    let Some(expressions) = &plan.steps[position].expressions else { return };
    let verdict = expressions.unmet_condition(&status.steps);
    let step = &mut status.steps[position];
    match verdict {
        Ok(None) => {}
        Ok(Some(why)) => set_skipped(step, Reason::ConditionFalse, &why),
        Err(error) => set_failed(step, Reason::ExpressionFailed, &format!("{} cannot run: {error}", step.name), now),
    }
}

/// An array that the step needs with `perIndex` is not among the `awaited`, since its failure skips only some indexes.
fn why_when_is_unmet(plan: &Plan, position: usize, ended: &Ended) -> Option<String> {
    let awaited = plan.graph.node(position).awaited;
    let when = plan.steps[position].when;
    if when != When::Succeeded
        && let Some(failed) = ended.fatally.within(awaited).first()
    {
        let name = &plan.steps[failed].name;
        return Some(format!(
            "{name} was ended by a cancel, the deadline or a lost workspace, after which no step runs"
        ));
    }
    match ended.failed.within(awaited).first() {
        Some(failed) if when == When::Succeeded => Some(format!("{} failed", plan.steps[failed].name)),
        None if when == When::Failed => Some("no step before it failed".into()),
        _ => None,
    }
}

/// A step waits for its own, its ancestors' and its descendants' detached tasks, which may be using the same files. It
/// also waits for the detached tasks of removed steps.
pub fn detached_task_in_the_way<'a>(status: &'a JobStatus, plan: &Plan, position: usize) -> Option<&'a TaskRecord> {
    status.detached_tasks.iter().find(|task| match plan.position(&task.step) {
        Some(its_position) => plan.graph.are_related(its_position, position),
        None => true,
    })
}

/// The steps that follow the one at `position`. Gives `None` if there are none, or kept offers would not help them.
pub fn imminent_steps(status: &JobStatus, plan: &Plan, position: usize) -> Option<ImminentSteps> {
    // With a volume, only offers of its own agent would be of use.
    if plan.steps[position].array().is_some() || status.volume().is_some() {
        return None;
    }
    let mut later = (position + 1..plan.steps.len()).filter(|later| plan.graph.are_related(position, *later));
    Some(ImminentSteps { next: plan.steps[later.next()?].shape.clone(), count: 1 + later.count() })
}
#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{NOW, phases_of, status_in, workflow};

    #[test]
    fn a_step_waits_only_for_its_ancestors_and_is_judged_only_on_them() {
        let diamond = workflow(&["a", "b", "c, needs: [a]", "d, needs: [b, c]", "e, when: Always"], "");
        let apart = workflow(&["a", "b, needs: []", "c, when: Failed", "d, needs: [a], when: Failed"], "");
        let rows = "array: {count: 2}";
        let per_index = format!("c, {rows}, needs: [{{step: b, perIndex: true}}]");
        let stages = workflow(&["a", &format!("b, {rows}"), &per_index, "d"], "");
        for (plan, before, after, ready) in [
            (&diamond, ".....", ".....", &[0][..]),
            (&diamond, "+....", "+....", &[1, 2]),
            (&diamond, "++r..", "++r..", &[2]),
            (&diamond, "+xr..", "+xr..", &[2]),
            (&diamond, "+x+..", "+x+-.", &[4]),
            (&diamond, "x....", "x---.", &[4]),
            (&apart, "x+..", "x+-.", &[3]),
            (&apart, "rx..", "rx..", &[0, 2]),
            (&stages, "+...", "+...", &[1, 2]),
            (&stages, "+x..", "+x..", &[2]),
            (&stages, "+rx.", "+rx.", &[1]),
            (&stages, "+x+.", "+x+-", &[]),
            (&stages, "x...", "x---", &[]),
        ] {
            let mut status = status_in(plan, before);
            skip_unmet(&mut status, plan, NOW);
            assert_eq!((phases_of(&status).as_str(), &positions(&status, plan)[..]), (after, ready), "{before}");
        }
    }

    #[test]
    fn a_false_condition_skips_only_its_own_step_and_one_that_cannot_be_judged_fails_it() {
        for (condition, after, ready) in [
            ("steps.a.phase == 'Succeeded'", "+..", &[1][..]),
            ("steps.a.phase == 'Skipped'", "+-.", &[2]),
            ("steps.a.exitCode == 0", "+x-", &[]),
        ] {
            let plan = workflow(&["a", &format!("b, if: {condition}"), "c"], "");
            let mut status = status_in(&plan, "+..");
            skip_unmet(&mut status, &plan, NOW);
            assert_eq!((phases_of(&status).as_str(), &positions(&status, &plan)[..]), (after, ready), "{condition}");
        }
    }
}
