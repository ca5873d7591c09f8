//! Works out what an edit means for each step: first by the step itself, then by the steps that it needs.

use std::collections::BTreeSet;

use gpujob_core::api::{JobStatus, Reason, StepPhase, StepStatus};
use gpujob_core::plan::{Plan, StepPlan};

/// A later variant keeps less of what the step has done, and wins over an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    None,
    /// An array may have more indexes to run. Ended indexes do not run again.
    Reopen,
    /// What has failed runs again with fresh retries. Indexes that have succeeded stay done.
    Resume,
    /// The step was run or skipped because of an outdated result. A running task is left to end.
    Reset,
    /// The step runs again, and its tasks are stopped.
    Repeat,
    /// The step is new or does other work, so its attempts count from 1 again too.
    Replace,
}

/// What a user has asked for with a new `runId` or `retryId`.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub is_new_run: bool,
    pub retry_from: &'a [usize],
    pub resumes_failures: bool,
}

/// The change that a step passes on to the steps that need it.
struct Consequence {
    for_whole: Change,
    per_index: Change,
}

/// One change for each step of the plan.
pub fn of_steps(status: &JobStatus, plan: &Plan, request: Request) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut consequences: Vec<Consequence> = Vec::new();
    for (position, step_plan) in plan.steps.iter().enumerate() {
        let node = plan.graph.node(position);
        let same_step = if request.is_new_run { None } else { same_step_in(status, plan, position) };
        let mut change = same_step.map_or(Change::Replace, |step| own_change(status, step, plan, position, request));
        for needed in node.needs.iter() {
            let consequence = &consequences[needed];
            change =
                change.max(if node.per_index.contains(needed) { consequence.per_index } else { consequence.for_whole });
        }
        consequences.push(consequence_of(change, same_step.is_some_and(|step| has_grown(step, step_plan))));
        changes.push(change);
    }
    changes
}

/// The step's status, if the step's work and the steps that it needs are unchanged.
fn same_step_in<'a>(status: &'a JobStatus, plan: &Plan, position: usize) -> Option<&'a StepStatus> {
    let step_plan = &plan.steps[position];
    let old_position = status.steps.iter().position(|step| step.name == step_plan.name)?;
    let old_needs: BTreeSet<&String> =
        status.needs_of(old_position).iter().map(|needed| &status.steps[*needed].name).collect();
    let needs: BTreeSet<&String> =
        plan.graph.node(position).needs.iter().map(|needed| &plan.steps[needed].name).collect();
    let step = &status.steps[old_position];
    if is_same_work(step, step_plan) && old_needs == needs { Some(step) } else { None }
}

/// An array that has grown still does the same work, if its earlier indexes are unchanged.
fn is_same_work(step: &StepStatus, plan: &StepPlan) -> bool {
    let size = step.array_size.unwrap_or(0);
    // Values that come from other steps are not compared, since they change only when those steps run again.
    let has_same_values = plan.awaits_values()
        || plan.array().is_none_or(|array| size <= array.size && step.values_hash == array.values_hash(size));
    step.work_hash == plan.work_hash && has_same_values
}

fn has_grown(step: &StepStatus, plan: &StepPlan) -> bool {
    !plan.awaits_values() && step.array_size != plan.known_size()
}

fn own_change(status: &JobStatus, step: &StepStatus, plan: &Plan, position: usize, request: Request) -> Change {
    let step_plan = &plan.steps[position];
    let has_failed = step.phase == StepPhase::Failed;
    let has_failures = has_failed || !step.failed_indexes.is_empty();
    let has_other_settings = step.settings_hash != step_plan.settings_hash;
    if request.retry_from.contains(&position) || has_other_settings && has_other_verdict(status, step, step_plan) {
        Change::Repeat
    } else if request.resumes_failures && has_failures || has_failed && has_other_settings {
        Change::Resume
    } else if has_grown(step, step_plan) {
        Change::Reopen
    } else {
        Change::None
    }
}

/// Whether the step's `if` now comes out the other way. An edited `if` with the same result repeats nothing.
fn has_other_verdict(status: &JobStatus, step: &StepStatus, plan: &StepPlan) -> bool {
    if step.phase == StepPhase::Waiting
        || step.reason == Some(Reason::ConditionNotMet) && step.skipped_indexes.is_empty()
    {
        return false;
    }
    let is_false =
        plan.expressions.as_ref().is_some_and(|own| matches!(own.unmet_condition(&status.steps), Ok(Some(_))));
    is_false != (step.reason == Some(Reason::ConditionFalse))
}

fn consequence_of(change: Change, has_grown: bool) -> Consequence {
    let mut consequence = match change {
        // Succeeded indexes stay done, so the same indexes of a `perIndex` step do too.
        Change::Reopen | Change::Resume => Consequence { for_whole: Change::Reset, per_index: Change::Reopen },
        Change::None | Change::Reset | Change::Repeat | Change::Replace => {
            Consequence { for_whole: change, per_index: change }
        }
    };
    if has_grown {
        consequence.for_whole = Change::Replace;
    }
    consequence
}
