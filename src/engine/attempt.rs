//! Ends an attempt and decides what becomes of its step.

use std::time::Duration;

use super::config::Config;
use super::outcome::{Outcome, Verdict};
use super::spec::{Plan, StepPlan};
use super::time::{Moment, doubled, seconds};
use super::{text, workspace};
use crate::api::{JobStatus, StepPhase, StepStatus, TaskRecord, TaskState, WorkspaceState, reason};

const DEFAULT_BACKOFF_SECONDS: u32 = 10;
const MAX_BACKOFF: Duration = seconds(360);
const PAST_ATTEMPTS: usize = 20;
/// What an agent allows an executor beyond its task's grace period.
const SHUTDOWN_MARGIN: Duration = seconds(3);

pub fn set(step: &mut StepStatus, phase: StepPhase, reason: &str, message: &str) {
    step.phase = phase;
    step.reason = Some(reason.into());
    step.message = Some(text::line(message));
}

pub fn fail(step: &mut StepStatus, reason: &str, message: &str, now: Moment) {
    set(step, StepPhase::Failed, reason, message);
    step.completion_time = Some(now.stamp());
}

pub fn queue(step: &mut StepStatus) {
    set(step, StepPhase::Pending, reason::QUEUED, &format!("{} waits for an offer", step.name));
}

pub struct Ending<'a> {
    pub outcome: Outcome,
    /// When the task ended, which is long ago if the controller was down.
    pub at: Moment,
    pub now: Moment,
    /// Absent while the spec is invalid.
    pub plan: Option<&'a Plan>,
    pub config: &'a Config,
}

pub fn end(status: &mut JobStatus, task_id: &str, ending: &Ending) {
    let Ending { outcome, at, .. } = ending;
    let Some(task) = status.live_tasks_mut().find(|task| task.id == task_id) else { return };
    let launched = task.launch_time.as_ref().map_or(*at, Moment::from);
    task.state = TaskState::Ended;
    task.end_time = Some(launched.max(*at).stamp());
    task.reason = Some(outcome.reason.clone());
    task.exit_code = outcome.exit_code;
    let task = task.clone();

    if outcome.may_have_run {
        let held = u64::from(task.gpus).saturating_mul(at.since(launched).as_secs());
        status.gpu_seconds = status.gpu_seconds.saturating_add(held);
    }
    if !matches!(outcome.verdict, Verdict::Succeeded | Verdict::NeverLaunched) {
        status.past_attempts.push(task.clone());
        status.past_attempts.drain(..status.past_attempts.len().saturating_sub(PAST_ATTEMPTS));
    }
    if outcome.verdict == Verdict::Succeeded && status.workspace_state() == Some(WorkspaceState::Creating) {
        workspace::set_state(status, WorkspaceState::Ready);
    }
    status.detached_tasks.retain(TaskRecord::is_live);
    if let Some(step) = status.steps.iter_mut().find(|step| step.tasks.contains(&task)) {
        let plan = ending.plan.and_then(|plan| plan.steps.iter().find(|plan| plan.name == step.name));
        settle_step(step, &task, plan.map(AsRef::as_ref), ending);
    }
}

fn settle_step(step: &mut StepStatus, task: &TaskRecord, plan: Option<&StepPlan>, ending: &Ending) {
    let Ending { outcome, at, now, config, .. } = ending;
    let role = if task.prepares_workspace() { "the task that creates the sharedPath folder for " } else { "" };
    let story = format!("{role}{} on {} {}", step.name, task.host, outcome.detail);
    let again = |step: &mut StepStatus, pause: Duration, message: String| {
        set(step, StepPhase::Pending, &outcome.reason, &message);
        // Rounded up, because the stamp drops the fraction and a pause must not end early.
        let rounding = if pause.is_zero() { Duration::ZERO } else { Duration::from_millis(999) };
        step.queued_time = Some((*now + pause + rounding).stamp());
    };
    if outcome.verdict == Verdict::NeverLaunched || outcome.verdict == Verdict::Succeeded && task.prepares_workspace() {
        step.attempts = step.attempts.saturating_sub(u32::from(!task.prepares_workspace()));
        step.tasks.clear();
        return queue(step);
    }
    step.exit_code = outcome.exit_code;
    match outcome.verdict {
        Verdict::Succeeded => {
            set(step, StepPhase::Succeeded, reason::COMPLETED, &story);
            step.start_time = step.start_time.take().or(task.launch_time.clone());
            step.completion_time = task.end_time.clone();
        }
        Verdict::NeverLaunched | Verdict::Interrupted => again(step, Duration::ZERO, story),
        Verdict::Infrastructure => {
            let lost = step.infrastructure_failures.unwrap_or(0).saturating_add(1);
            step.infrastructure_failures = Some(lost);
            if lost > config.infrastructure_retries {
                let message = format!("{story}; {lost} attempts were lost, more than --infrastructure-retries allows");
                return fail(step, &outcome.reason, &message, *at);
            }
            // Mesos reports a removed framework's tasks gone while they are still using their grace period.
            let shutdown =
                plan.filter(|_| outcome.reason == reason::FRAMEWORK_REMOVED).map(|p| p.grace + SHUTDOWN_MARGIN);
            again(step, shutdown.unwrap_or(seconds(1)), format!("{story}; it runs again at no cost to its retries"));
        }
        _ if task.prepares_workspace() => fail(step, reason::WORKSPACE_FAILED, &story, *at),
        Verdict::Own => match plan.filter(|plan| may_retry(plan, step, outcome)) {
            Some(plan) => {
                let used = step.retries_used.unwrap_or(0);
                let first = seconds(plan.retries.backoff_seconds.unwrap_or(DEFAULT_BACKOFF_SECONDS));
                let pause = doubled(first, used, MAX_BACKOFF.max(first));
                step.retries_used = Some(used + 1);
                if outcome.reason == reason::OUT_OF_MEMORY {
                    step.grown_memory_mib = grown_memory(plan, task.memory_mib);
                }
                let limit = plan.retries.limit.unwrap_or(0);
                again(
                    step,
                    pause,
                    format!("{story}; retry {} of {limit} follows after {}s", used + 1, pause.as_secs()),
                );
            }
            None => fail(step, &outcome.reason, &story, *at),
        },
        Verdict::Hopeless => fail(step, &outcome.reason, &story, *at),
    }
}

fn may_retry(plan: &StepPlan, step: &StepStatus, outcome: &Outcome) -> bool {
    let retries = &plan.retries;
    // The exit code of a task that was stopped says nothing about why.
    let code = outcome.exit_code.filter(|_| [reason::EXIT_CODE, reason::SIGNAL].contains(&outcome.reason.as_str()));
    let among = |codes: &Vec<i32>| code.is_some_and(|code| codes.contains(&code));
    let grows = outcome.reason == reason::OUT_OF_MEMORY && retries.memory_growth_percent.is_some();
    let wanted =
        retries.on_exit_codes.as_ref().is_none_or(among) && !retries.except_exit_codes.as_ref().is_some_and(among);
    (grows || wanted) && step.retries_used.unwrap_or(0) < retries.limit.unwrap_or(0)
}

fn grown_memory(plan: &StepPlan, had: u64) -> Option<u64> {
    let grown = had.saturating_mul(100 + u64::from(plan.retries.memory_growth_percent?)).div_ceil(100);
    Some(grown.min(plan.max_memory_mib?).max(had))
}
