//! The status of a step that has live tasks.

use std::time::Duration;

use super::array;
use crate::jobs::attempts::{checks, time_limits};
use crate::jobs::summary::idle_gpus;
use crate::jobs::summary::step::{set_phase, task_on_host, task_title};
use gpujob_core::api::{OnUnreachable, Reason, StepPhase, StepStatus, StopReason, TaskRecord, TaskState};
use gpujob_core::plan::{GangPlan, StepPlan};

/// The step's message is about the task that sorts first: an unreachable task, or else one that is being stopped.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Prominence {
    is_reachable: bool,
    is_left_to_run: bool,
    is_build: bool,
    is_starting: bool,
    is_ready: bool,
}

/// Sets the step's phase and message by the most prominent of its live tasks, if it has any.
pub fn describe(step: &mut StepStatus, plan: &StepPlan, has_branches: bool, unreachable_grace: Duration) {
    let live_tasks = || step.tasks.iter().filter(|task| task.is_live());
    let most_prominent = live_tasks().min_by_key(|task| Prominence {
        is_reachable: task.state != TaskState::Unreachable,
        is_left_to_run: task.stop_reason.is_none(),
        is_build: task.builds_environment,
        is_starting: task.start_time.is_none(),
        is_ready: task.is_ready(),
    });
    let Some(task) = most_prominent else { return };
    let subject = task_on_host(task);
    let is_running = task.start_time.is_some() && !task.is_preparation();

    let (reason, mut message) = if task.state == TaskState::Unreachable {
        (
            Reason::Unreachable,
            format!("{subject} is unreachable and {}", outlook(task, plan, has_branches, unreachable_grace)),
        )
    } else if task.stop_reason == Some(StopReason::Reclaimed) {
        (Reason::Stopping, format!("{subject} is being stopped, {}", idle_gpus::why_reclaimed(task)))
    } else if let Some(why) = &task.stop_reason {
        (Reason::Stopping, format!("{subject} is being stopped ({why})"))
    } else if step.array_size.is_some() && task.index.is_some() {
        (Reason::Running, format!("{}, {} under way", array::tally(step), live_tasks().count()))
    } else if task.builds_environment && task.start_time.is_some() {
        (
            Reason::BuildingEnvironment,
            format!("{} waits while its Python environment is built on {}", plan.name, task.host),
        )
    } else if !is_running {
        (Reason::Starting, format!("{subject} is starting"))
    } else if let Some(why) = checks::why_unready(task) {
        (Reason::Running, format!("{subject} is running, and is not ready: {why}"))
    } else if plan.gang().is_some_and(GangPlan::is_of_nodes) {
        (Reason::Running, format!("{} is running on {} nodes", plan.name, live_tasks().count()))
    } else if plan.gang().is_some() {
        (Reason::Running, format!("{} is running, with {}", plan.name, tally_of_groups(live_tasks())))
    } else {
        let addresses = task.addresses.iter().flat_map(|addresses| addresses.iter());
        let addresses: String = addresses.map(|(name, address)| format!("; {name} is at {address}")).collect();
        (Reason::Running, format!("{subject} is running{addresses}"))
    };
    message += &idle_gpus::remarks(step);
    if let Some(limited) = live_tasks().find(|task| time_limits::has_shorter_limit(task, plan)) {
        message += &format!(
            "; {} keeps its limit of {}s, since a longer one would delay the step for which {} is reserved",
            task_title(limited),
            limited.timeout_seconds.unwrap_or(0),
            limited.host
        );
    }
    if is_running && step.start_time.is_none() {
        step.start_time = task.start_time.clone();
    }
    let phase = if is_running { StepPhase::Running } else { StepPhase::Pending };
    set_phase(step, phase, reason, &message);
}

/// Such as `1 in ps, 4 in worker`.
fn tally_of_groups<'a>(tasks: impl Iterator<Item = &'a TaskRecord>) -> String {
    let groups: Vec<&str> = tasks.filter_map(|task| Some(task.member.as_ref()?.group.as_str())).collect();
    let tallies: Vec<String> =
        groups.chunk_by(PartialEq::eq).map(|same| format!("{} in {}", same.len(), same[0])).collect();
    tallies.join(", ")
}

/// What is known of an unreachable task, and what happens next.
fn outlook(task: &TaskRecord, plan: &StepPlan, has_branches: bool, grace: Duration) -> String {
    let doubt =
        if task.start_time.is_some() { "it may still be running" } else { "whether it started cannot be known" };
    if task.builds_environment || plan.retries.on_unreachable == Some(OnUnreachable::Relaunch) {
        format!("{doubt}; it starts again after {}s", grace.as_secs())
    } else if has_branches {
        // A new retryId is not advised here, since it would retry only another branch's failure, if there is one.
        format!("{doubt}; wait for the agent, or set the step's retries.onUnreachable to Relaunch to start it again")
    } else {
        format!("{doubt}; wait for the agent, or set a new spec.retryId to start the step again")
    }
}
