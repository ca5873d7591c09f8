//! Which indexes of an array start next, and when the array has ended.
//!
//! An index that has ended for good is in `completedIndexes`, `failedIndexes` or `skippedIndexes`. The step's `tasks`
//! are the indexes under way: each is live, or has ended and waits for its `retryTime`. All others have not begun.

use super::per_index::{self, Clearance};
use crate::jobs::attempts::saves;
use crate::jobs::summary::step::{set_failed, set_pending, set_phase, set_skipped};
use gpujob_core::api::{Indexes, JobStatus, MAX_FAILED_RANGES, Reason, StepPhase, StepStatus, TaskRecord};
use gpujob_core::model::time::{Alarm, Moment};
use gpujob_core::plan::{ArrayPlan, Plan, StepPlan};

/// What the job's other steps allow an array.
pub struct Limits {
    /// This array's portion of the job's limit on indexes under way.
    pub parallelism: u32,
    /// This array's portion of the ranges of failed indexes that fit in status.
    pub failed_ranges: usize,
    pub clearance: Option<Clearance>,
    /// The step does not end with its last index, but when `stored_arrays` has gathered their records.
    pub has_records_to_gather: bool,
}

impl Limits {
    pub fn new(status: &JobStatus, plan: &Plan, position: usize, parallelism: u32) -> Self {
        // A failed index is listed again, as skipped, by each later stage that needs its array with `perIndex`.
        let arrays = (0..plan.steps.len()).filter(|position| plan.steps[*position].array().is_some());
        let lists: usize = arrays.map(|position| 1 + per_index::sources(plan, position).iter().count()).sum();
        let clearance = per_index::clearance(status, plan, position);
        let has_records_to_gather = has_records_to_gather(&status.steps[position], &plan.steps[position]);
        Self { parallelism, failed_ranges: MAX_FAILED_RANGES / lists.max(1), clearance, has_records_to_gather }
    }
}

/// Whether every index has a record, and the step succeeds only once those are gathered. `cache` can be set while the
/// array is under way, and the earlier indexes then have no record, but the step then has no key to publish either.
fn has_records_to_gather(step: &StepStatus, plan: &StepPlan) -> bool {
    !plan.results().artifacts.is_empty() || !plan.outputs.is_empty() || saves::key_to_publish(step).is_some()
}

/// Ends the step if nothing is left to wait for. Returns how many indexes could be launched now.
pub fn advance(
    step: &mut StepStatus,
    array: &ArrayPlan,
    limits: &Limits,
    past_attempts: &[TaskRecord],
    alarm: &mut Alarm,
) -> u32 {
    if let Some(clearance) = &limits.clearance {
        step.skipped_indexes.clone_from(&clearance.skipped);
    }
    let failed = step.failed_indexes.count();
    let is_out_of_room = step.failed_indexes.range_count() > limits.failed_ranges;
    let left = step.unfinished_indexes();
    let would_go_on = array.continues_after_failure && left > 0;
    if failed > array.max_failed && (!would_go_on || is_out_of_room) {
        // The array has failed. Running indexes are left to end, and no other starts.
        step.tasks.retain(|task| task.is_live() || task.awaits_saving());
        if step.tasks.is_empty() {
            let cause = last_failure(step, past_attempts).unwrap_or_default();
            let mut message =
                format!("{failed} indexes of {} failed, and maxFailed is {}", step.name, array.max_failed);
            if would_go_on {
                message += &format!("; {left} did not run, since status has no room to list more failures");
            }
            message += &cause;
            set_failed(step, Reason::IndexesFailed, &message, alarm.now.wall);
        }
        return 0;
    }
    if left == 0 {
        if !limits.has_records_to_gather || is_all_skipped(step) {
            finish(step, alarm.now.wall);
        }
        return 0;
    }
    let parallelism = array.parallelism.min(limits.parallelism);
    let live = step.tasks.iter().filter(|task| task.is_live()).count() as u32;
    let retry_times = step.tasks.iter().filter_map(|task| task.retry_time.as_ref());
    let retries_due = retry_times.filter(|time| alarm.due_by_wall(Moment::from(*time))).count() as u32;
    let may_run = match &limits.clearance {
        Some(clearance) => not_ended(step, &clearance.cleared).count(),
        None => left,
    };
    // An index that awaits a retry counts towards `parallelism`, so `parallelism` bounds the tasks in status.
    let new = may_run.min(parallelism).saturating_sub(step.tasks.len() as u32);
    let launchable = (retries_due + new).min(parallelism.saturating_sub(live));
    if launchable == 0 && live == 0 && step.reason != Some(Reason::Suspended) {
        match limits.clearance.as_ref().and_then(|clearance| clearance.awaited_step.as_ref()) {
            Some(source) if step.tasks.is_empty() => {
                set_pending(step, Reason::WaitingForStep, &format!("{}; the rest wait for {source}", tally(step)));
            }
            _ => set_pending(step, Reason::Queued, &format!("{}; the rest wait for a retry", tally(step))),
        }
    }
    launchable
}

fn is_all_skipped(step: &StepStatus) -> bool {
    !step.skipped_indexes.is_empty() && step.completed_indexes.is_empty() && step.failed_indexes.is_empty()
}

pub fn finish(step: &mut StepStatus, now: Moment) {
    if is_all_skipped(step) {
        return set_skipped(step, Reason::ConditionNotMet, "none of the indexes that it needs succeeded");
    }
    set_phase(step, StepPhase::Succeeded, Reason::Completed, &tally(step));
    step.exit_code = Some(0);
    step.completion_time = Some(now.stamp());
}

fn not_ended(step: &StepStatus, among: &Indexes) -> Indexes {
    among.without(&step.completed_indexes).without(&step.failed_indexes)
}

fn last_failure(step: &StepStatus, past_attempts: &[TaskRecord]) -> Option<String> {
    let task = past_attempts.iter().rfind(|task| task.step == step.name)?;
    Some(format!("; the last was {} on {} ({})", task.index?, task.host, task.reason.as_ref()?))
}

pub fn tally(step: &StepStatus) -> String {
    let size = step.array_size.unwrap_or(0);
    let completed = step.completed_indexes.count();
    let mut tally =
        format!("{}: {completed} of {size} indexes succeeded, {} failed", step.name, step.failed_indexes.count());
    if !step.skipped_indexes.is_empty() {
        tally += &format!(", {} skipped", step.skipped_indexes.count());
    }
    tally
}

/// Blank records for the next `count` indexes to launch: those due for another attempt, then new ones in order.
pub fn next_indexes(step: &mut StepStatus, count: usize, clearance: Option<Clearance>, now: Moment) -> Vec<TaskRecord> {
    let under_way: Indexes = step.tasks.iter().filter_map(|task| task.index).collect();
    let is_due = |task: &mut TaskRecord| task.retry_time.as_ref().is_some_and(|time| Moment::from(time) <= now);
    let mut records = Vec::new();
    for last in step.tasks.extract_if(.., is_due).take(count) {
        records.push(TaskRecord {
            index: last.index,
            attempt: last.attempt.saturating_add(1),
            retries_used: last.retries_used,
            infrastructure_failures: last.infrastructure_failures,
            continuations: last.continuations,
            ..TaskRecord::default()
        });
    }
    let cleared = clearance.map_or_else(|| Indexes::below(step.array_size.unwrap_or(0)), |clearance| clearance.cleared);
    for index in not_ended(step, &cleared).without(&under_way).iter().take(count - records.len()) {
        records.push(TaskRecord { index: Some(index), attempt: 1, ..TaskRecord::default() });
    }
    records
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{NOW, alarm, array_plan, array_step, one_step};

    #[test]
    fn retries_go_first_and_parallelism_and_max_failed_hold() {
        for (picture, phase, launched) in [
            (".....", StepPhase::Pending, &[0, 1][..]),
            ("+r+..", StepPhase::Pending, &[3]),
            ("rr...", StepPhase::Pending, &[]),
            ("+.+d.", StepPhase::Pending, &[3, 1]),
            ("b....", StepPhase::Pending, &[1]),
            ("x+++.", StepPhase::Pending, &[4]),
            ("x++++", StepPhase::Succeeded, &[]),
            ("xxr..", StepPhase::Pending, &[]),
            ("xxd..", StepPhase::Failed, &[]),
        ] {
            let mut step = array_step(picture);
            let indexes = launch(&mut step, None);
            assert_eq!((step.phase, &indexes[..]), (phase, launched), "{picture}");
        }
    }

    fn launch(step: &mut StepStatus, clearance: Option<Clearance>) -> Vec<u32> {
        let limits =
            Limits { parallelism: u32::MAX, failed_ranges: usize::MAX, clearance, has_records_to_gather: false };
        let count = advance(step, array_plan().steps[0].array().unwrap(), &limits, &[], &mut alarm());
        next_indexes(step, count as usize, limits.clearance, NOW).iter().filter_map(|task| task.index).collect()
    }

    #[test]
    fn with_per_index_only_cleared_indexes_start_and_skipped_ones_are_not_waited_for() {
        for (picture, cleared, skipped, reason, launched) in [
            (".....", "", "0", Some(Reason::WaitingForStep), &[][..]),
            (".....", "3", "0", None, &[3]),
            ("..+r.", "2-4", "0", None, &[4]),
            ("..++.", "2-3", "0-1,4", Some(Reason::Completed), &[]),
            (".....", "", "0-4", Some(Reason::ConditionNotMet), &[]),
        ] {
            let [cleared, skipped] = [cleared, skipped].map(|ranges| ranges.to_owned().try_into().unwrap());
            let mut step = array_step(picture);
            let indexes = launch(&mut step, Some(Clearance { cleared, skipped, awaited_step: Some("z".into()) }));
            assert_eq!((step.reason, &indexes[..]), (reason, launched), "{picture}");
        }
    }

    #[test]
    fn with_continue_every_index_runs_before_the_step_fails() {
        let plan = one_step("array: {count: 5, maxFailed: 1, onFailure: Continue}");
        for (picture, failed_ranges, launchable, phase, says) in [
            ("xx...", 1, 3, StepPhase::Pending, ""),
            ("xx++r", 1, 0, StepPhase::Pending, ""),
            ("xx++d", 1, 1, StepPhase::Pending, ""),
            ("xx+++", 1, 0, StepPhase::Failed, "2 indexes of a failed, and maxFailed is 1"),
            ("x++++", 1, 0, StepPhase::Succeeded, "1 failed"),
            ("x+x..", 1, 0, StepPhase::Failed, "2 did not run, since status has no room"),
        ] {
            let mut step = array_step(picture);
            let limits = Limits { parallelism: u32::MAX, failed_ranges, clearance: None, has_records_to_gather: false };
            let count = advance(&mut step, plan.steps[0].array().unwrap(), &limits, &[], &mut alarm());
            assert_eq!((count, step.phase), (launchable, phase), "{picture}");
            assert!(step.message.unwrap_or_default().contains(says), "{picture}");
        }
    }
}
