//! Whether an attempt that did not succeed is followed by another, and when.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::outcome::{Ending, Outcome, Verdict};
use gpujob_core::api::{Reason, Retries, TaskRecord};
use gpujob_core::model::gpu::LONGEST_CHECK_AFTER_STOP;
use gpujob_core::model::time::{Moment, backoff, seconds};
use gpujob_core::plan::{Plan, StepPlan};

const DEFAULT_BACKOFF_SECONDS: u32 = 10;
const MAX_BACKOFF: Duration = seconds(360);
const PAUSE_AFTER_LOSS: Duration = seconds(1);
/// Agents fetch the executor from the controller, and images through the proxy. These pauses grow, so that a short
/// outage of either does not use up `--infrastructure-retries`.
const FIRST_PAUSE_AFTER_FAILED_FETCH: Duration = seconds(5);
const MAX_PAUSE_AFTER_FAILED_FETCH: Duration = seconds(120);
/// The time that an agent gives an executor beyond the task's grace period.
const SHUTDOWN_MARGIN: Duration = LONGEST_CHECK_AFTER_STOP.saturating_add(seconds(3));

/// What a step, or one index of an array, has spent of its budgets.
pub struct Spent<'a> {
    pub retries: &'a mut Option<u32>,
    pub infrastructure_failures: &'a mut Option<u32>,
    pub continuations: &'a mut Option<u32>,
}

#[derive(Default)]
pub struct Decision {
    /// When the next attempt may join the queue. `None` means that the step or index has failed.
    pub next_attempt: Option<Time>,

    /// Appended to the message about how the attempt ended.
    pub remark: String,
}

/// Also adds the attempt to the budget that it spends.
pub fn decide(spent: Spent, plan: Option<&StepPlan>, ending: &Ending) -> Decision {
    let at_once = Decision { next_attempt: Some(ending.now.stamp()), remark: String::new() };
    match (ending.outcome.verdict, plan) {
        (Verdict::NeverLaunched | Verdict::Interrupted, _) => at_once,
        (Verdict::Continued, _) => {
            spend(spent.continuations);
            at_once
        }
        (Verdict::InfrastructureFailure, _) => after_loss(spend(spent.infrastructure_failures), plan, ending),
        (Verdict::OwnFailure, Some(plan)) => after_own_failure(spent.retries, plan, ending),
        (Verdict::Succeeded | Verdict::OwnFailure | Verdict::PermanentFailure, _) => Decision::default(),
    }
}

fn spend(count: &mut Option<u32>) -> u32 {
    *count.insert(count.unwrap_or(0).saturating_add(1))
}

pub fn depends_on_spec(outcome: &Outcome) -> bool {
    outcome.verdict == Verdict::OwnFailure || outcome.reason == Reason::FrameworkRemoved
}

/// Rebuilds the outcome of a task whose decision was postponed, as far as `decide` needs it.
pub fn postponed_outcome(task: &TaskRecord) -> Option<Outcome> {
    let reason = task.reason.clone()?;
    let verdict = if reason == Reason::FrameworkRemoved { Verdict::InfrastructureFailure } else { Verdict::OwnFailure };
    Some(Outcome { exit_code: task.exit_code, ..Outcome::new(verdict, reason, "") })
}

fn after_loss(lost: u32, plan: Option<&StepPlan>, ending: &Ending) -> Decision {
    if lost > ending.infrastructure_retries {
        let remark = format!("; {lost} attempts were lost, more than --infrastructure-retries allows");
        return Decision { next_attempt: None, remark };
    }
    let pause = match plan {
        // The pause covers the grace period, since Mesos reports a removed framework's tasks gone before they end.
        Some(plan) if ending.outcome.reason == Reason::FrameworkRemoved => plan.grace + SHUTDOWN_MARGIN,
        _ if matches!(
            ending.outcome.reason,
            Reason::ExecutorUnavailable | Reason::ImagePullFailed | Reason::StoreUnavailable
        ) =>
        {
            backoff(FIRST_PAUSE_AFTER_FAILED_FETCH, lost.saturating_sub(1), MAX_PAUSE_AFTER_FAILED_FETCH)
        }
        _ => PAUSE_AFTER_LOSS,
    };
    let remark = "; it runs again at no cost to its retries".into();
    Decision { next_attempt: Some(end_of_pause(ending.now, pause)), remark }
}

fn after_own_failure(retries: &mut Option<u32>, plan: &StepPlan, ending: &Ending) -> Decision {
    let used = retries.unwrap_or(0);
    let limit = plan.retries.limit.unwrap_or(0);
    if used >= limit || !is_retried(&plan.retries, &ending.outcome) {
        return Decision::default();
    }
    let first_pause = seconds(plan.retries.backoff_seconds.unwrap_or(DEFAULT_BACKOFF_SECONDS));
    let pause = backoff(first_pause, used, MAX_BACKOFF.max(first_pause));

    let remark = format!("; retry {} of {limit} follows after {}s", spend(retries), pause.as_secs());
    Decision { next_attempt: Some(end_of_pause(ending.now, pause)), remark }
}

/// No attempt of this job is put off for longer. The extra second is for the rounding in `end_of_pause`.
pub fn longest_pause(plan: &Plan) -> Duration {
    let mut longest = MAX_BACKOFF;
    for step in &plan.steps {
        longest = longest.max(seconds(step.retries.backoff_seconds.unwrap_or(0))).max(step.grace + SHUTDOWN_MARGIN);
    }
    longest + seconds(1)
}

/// Rounds up, because a stored time has no fraction and a pause must not end early.
fn end_of_pause(now: Moment, pause: Duration) -> Time {
    if pause.is_zero() { now.stamp() } else { (now + pause + Duration::from_millis(999)).stamp() }
}

fn is_retried(retries: &Retries, outcome: &Outcome) -> bool {
    if outcome.reason == Reason::OutOfMemory && retries.memory_growth_percent.is_some() {
        return true;
    }
    // Exit codes count only if the command ended by itself. A stopped task's code does not show the cause.
    let has_ended_by_itself = matches!(outcome.reason, Reason::ExitCode | Reason::Signal);
    let is_among =
        |codes: &Vec<i32>| has_ended_by_itself && outcome.exit_code.is_some_and(|code| codes.contains(&code));
    retries.on_exit_codes.as_ref().is_none_or(is_among) && !retries.except_exit_codes.as_ref().is_some_and(is_among)
}

/// The memory for the attempt after one that ran out of `memory_mib`, if the step lets it grow.
pub fn grown_memory(plan: &StepPlan, memory_mib: u64) -> Option<u64> {
    let grown = memory_mib.saturating_mul(100 + u64::from(plan.retries.memory_growth_percent?)).div_ceil(100);
    Some(grown.min(plan.max_memory_mib?).max(memory_mib))
}

#[cfg(test)]
mod tests {
    use Verdict::{InfrastructureFailure, Interrupted, NeverLaunched, OwnFailure, PermanentFailure};

    use super::*;
    use crate::jobs::testing::{NOW, ending, one_step};

    /// Returns the pause in seconds, and the retries spent afterwards. Every attempt has exit code 1.
    fn retry(retries: &str, verdict: Verdict, reason: Reason, [own, lost]: [u32; 2]) -> (Option<u64>, [u32; 2]) {
        let plan = one_step(&format!("retries: {{{retries}}}"));
        let [mut own, mut lost] = [Some(own), Some(lost)];
        let spent = Spent { retries: &mut own, infrastructure_failures: &mut lost, continuations: &mut None };
        let outcome = Outcome { exit_code: Some(1), ..Outcome::new(verdict, reason, "") };
        let decision = decide(spent, Some(&plan.steps[0]), &ending(outcome));
        let pause = decision.next_attempt.map(|time| Moment::from(&time).since(NOW).as_secs());
        (pause, [own.unwrap(), lost.unwrap()])
    }

    #[test]
    fn each_kind_of_ending_spends_its_own_budget() {
        for (retries, verdict, reason, before, pause, after) in [
            ("", OwnFailure, Reason::ExitCode, [0, 0], None, [0, 0]),
            ("limit: 9", OwnFailure, Reason::ExitCode, [0, 0], Some(10), [1, 0]),
            ("limit: 9", OwnFailure, Reason::ExitCode, [2, 0], Some(40), [3, 0]),
            ("limit: 9", OwnFailure, Reason::ExitCode, [8, 0], Some(360), [9, 0]),
            ("limit: 9", OwnFailure, Reason::ExitCode, [9, 0], None, [9, 0]),
            ("limit: 9, backoffSeconds: 1000", OwnFailure, Reason::ExitCode, [3, 0], Some(1000), [4, 0]),
            ("limit: 9", PermanentFailure, Reason::UnknownUser, [0, 0], None, [0, 0]),
            ("", InfrastructureFailure, Reason::AgentLost, [0, 1], Some(1), [0, 2]),
            ("limit: 9", InfrastructureFailure, Reason::AgentLost, [0, 2], None, [0, 3]),
            ("", InfrastructureFailure, Reason::FrameworkRemoved, [0, 0], Some(36), [0, 1]),
            ("", InfrastructureFailure, Reason::ExecutorUnavailable, [0, 0], Some(5), [0, 1]),
            ("", InfrastructureFailure, Reason::ExecutorUnavailable, [0, 1], Some(10), [0, 2]),
            ("", Interrupted, Reason::Suspended, [0, 2], Some(0), [0, 2]),
            ("", NeverLaunched, Reason::Queued, [0, 2], Some(0), [0, 2]),
        ] {
            assert_eq!(
                retry(retries, verdict, reason.clone(), before),
                (pause, after),
                "{retries} {reason} {before:?}"
            );
        }
    }

    #[test]
    fn exit_codes_count_only_for_a_command_that_ended_by_itself() {
        for (filter, reason, is_retried) in [
            ("onExitCodes: [1]", Reason::ExitCode, true),
            ("onExitCodes: [2]", Reason::ExitCode, false),
            ("onExitCodes: [1]", Reason::Timeout, false),
            ("exceptExitCodes: [1]", Reason::ExitCode, false),
            ("exceptExitCodes: [1]", Reason::Timeout, true),
            ("onExitCodes: [2], memoryGrowthPercent: 50, maxMemory: 2Gi", Reason::OutOfMemory, true),
        ] {
            let (pause, _) = retry(&format!("limit: 1, {filter}"), OwnFailure, reason.clone(), [0, 0]);
            assert_eq!(pause.is_some(), is_retried, "{filter} {reason}");
        }
    }

    #[test]
    fn memory_grows_up_to_its_limit_and_never_shrinks() {
        let plan = one_step("retries: {memoryGrowthPercent: 50, maxMemory: 2Gi}");
        for (had, next) in [(1001, 1502), (1536, 2048), (4096, 4096)] {
            assert_eq!(grown_memory(&plan.steps[0], had), Some(next));
        }
    }
}
