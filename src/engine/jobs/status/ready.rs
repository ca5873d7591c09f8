//! Which steps may run now. The rest of the engine takes any number of them, so the order of steps is decided only here.

use super::step::set_phase;
use crate::api::{JobStatus, Reason, StepPhase, When};
use crate::plan::Plan;

/// No later step runs after a failure for one of these reasons, whatever its `when`.
const FATAL: [Reason; 3] = [Reason::Cancelled, Reason::DeadlineExceeded, Reason::WorkspaceLost];

/// The positions of the steps whose turn has come and that have not ended. Steps run in order, so there is at most one.
pub fn positions(status: &JobStatus, plan: &Plan) -> Vec<usize> {
    let first_open = status.steps.iter().take(plan.steps.len()).position(|step| !step.is_finished());
    first_open.into_iter().collect()
}

/// Skips the steps whose `when` does not hold, up to the first that is to run.
pub fn skip_unmet(status: &mut JobStatus, plan: &Plan) {
    let mut first_failure = None;
    let mut is_fatal = false;
    for (step, plan) in status.steps.iter_mut().zip(&plan.steps) {
        if step.phase == StepPhase::Failed {
            first_failure = first_failure.or(Some(&plan.name));
            is_fatal |= step.has_reason(&FATAL);
        }
        if step.is_finished() {
            continue;
        }
        if step.live_task().is_some() {
            return;
        }
        let why = match first_failure {
            Some(failed) if is_fatal || plan.when == When::Succeeded => format!("{failed} failed"),
            None if plan.when == When::Failed => "no step before it failed".into(),
            _ => return,
        };
        set_phase(step, StepPhase::Skipped, Reason::ConditionNotMet, &format!("{} did not run: {why}", plan.name));
    }
}
