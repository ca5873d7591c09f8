//! Reads a terminal update: what ended the task, and what that costs its step.

mod exit_code;
mod launch_failure;

use self::exit_code::Signal;
use gpujob_core::api::quantity::format_mebibytes;
use gpujob_core::api::{Reason, StopReason, TaskRecord};
use gpujob_core::engine_io::{Cause, MesosState, Update};
use gpujob_core::model::time::Moment;

/// Status stores these names, in a helper's `heldEnd`.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
pub enum Verdict {
    Succeeded,
    /// The task never reached an agent, so it is not counted as an attempt.
    NeverLaunched,
    /// The controller stopped the task for a reason that is no failure. It runs again at no cost.
    Interrupted,
    /// The task has reached its time limit, and the step goes on. It spends one of `retries.maxContinuations`.
    Continued,
    /// The job is not at fault. Spends one of `--infrastructure-retries`.
    InfrastructureFailure,
    /// Spends one of the step's retries.
    OwnFailure,
    /// No retry can mend it.
    PermanentFailure,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    pub verdict: Verdict,
    pub reason: Reason,
    /// Follows "STEP on HOST" in a message.
    pub detail: String,
    pub exit_code: Option<i32>,
    /// False only when it is certain that the command never began.
    pub may_have_run: bool,
}

pub struct Ending {
    pub outcome: Outcome,
    /// When the task ended, which can be long ago if the controller was down.
    pub at: Moment,
    pub now: Moment,
    pub infrastructure_retries: u32,
}

impl Outcome {
    pub fn new(verdict: Verdict, reason: Reason, detail: impl Into<String>) -> Self {
        Self { verdict, reason, detail: detail.into(), exit_code: None, may_have_run: true }
    }

    pub fn never_launched() -> Self {
        Self::new(Verdict::NeverLaunched, Reason::Queued, "was never launched").before_start()
    }

    fn before_start(self) -> Self {
        Self { may_have_run: false, ..self }
    }

    pub fn is_failure(&self) -> bool {
        matches!(self.verdict, Verdict::InfrastructureFailure | Verdict::OwnFailure | Verdict::PermanentFailure)
    }

    /// Attributes the outcome to the task's stop reason, if it has one. Use this only for outcomes that a kill can
    /// cause, not for a command's own success or failure.
    pub fn unless_stopped(self, task: &TaskRecord) -> Self {
        let Some(stop) = task.stop_reason.clone() else { return self };
        let (verdict, detail) = match stop {
            StopReason::Timeout => (Verdict::OwnFailure, "was stopped at its timeoutSeconds"),
            StopReason::Hung => (
                Verdict::OwnFailure,
                "was stopped, since it wrote no output and no heartbeat for its idleTimeoutSeconds",
            ),
            StopReason::DeadlineExceeded => {
                (Verdict::PermanentFailure, "was stopped at the job's activeDeadlineSeconds")
            }
            StopReason::Cancelled => (Verdict::PermanentFailure, "was stopped because the job was cancelled"),
            // `Other` is a stop that a later release asked for, so the job has not failed.
            StopReason::Suspended
            | StopReason::Edited
            | StopReason::PeerEnded
            | StopReason::Deleted
            | StopReason::Other(_) => (Verdict::Interrupted, "was stopped"),
            StopReason::Preempted => (Verdict::Interrupted, "was preempted, and runs again at no cost to its retries"),
        };
        Self { verdict, reason: stop.into(), detail: detail.into(), ..self }
    }
}

/// Returns `None` if the update does not settle the task's end. `framework_id` is the current framework's.
pub fn of_update(update: &Update, task: &TaskRecord, framework_id: &str) -> Option<Outcome> {
    if update.state == MesosState::Finished {
        let success = Outcome::new(Verdict::Succeeded, Reason::Completed, "succeeded");
        return Some(Outcome { exit_code: Some(0), ..success });
    }
    // The master's echo of a failure is ignored. It lacks the cause, and the agent's own update is still to come.
    if !update.state.is_terminal() || update.cause == Cause::Echo {
        return None;
    }
    let mut outcome = of_failure(update, task, framework_id);
    outcome.exit_code = exit_code::parse(&update.message.0);
    if outcome.verdict == Verdict::InfrastructureFailure {
        return Some(outcome.unless_stopped(task));
    }
    Some(outcome)
}

fn of_failure(update: &Update, task: &TaskRecord, framework_id: &str) -> Outcome {
    let message = update.message.0.as_str();
    let said = |what: &str| launch_failure::with_message(what, message);
    let permanent = |reason, detail: &str| Outcome::new(Verdict::PermanentFailure, reason, detail).before_start();
    let lost = |reason, detail: &str| Outcome::new(Verdict::InfrastructureFailure, reason, detail);
    let own = |reason, detail: &str| Outcome::new(Verdict::OwnFailure, reason, detail);
    let was_seen_to_start = task.start_time.is_some();

    match (update.state, update.cause) {
        // The message is left out here, because an agent's refusal quotes the whole task with its secrets.
        (_, Cause::Unauthorized) => {
            permanent(Reason::Unauthorized, "was refused by Mesos's run_tasks ACL; check its user")
        }
        (MesosState::Error, _) => permanent(Reason::TaskInvalid, &said("was refused by Mesos")),
        (MesosState::Gone, Cause::NotKnown) if task.framework_id != framework_id => {
            let detail = "was ended when Mesos removed the framework; whether it had finished cannot be known";
            lost(Reason::FrameworkRemoved, detail)
        }
        // A task that Mesos does not know, and that was never seen to start, never ran. Had it run, Mesos would still
        // have its result, which is acknowledged only after it is stored.
        (MesosState::Gone, Cause::NotKnown) if !was_seen_to_start => Outcome::never_launched(),
        (MesosState::Gone, Cause::NotKnown) => {
            lost(Reason::OutcomeUnknown, "is no longer known to its agent; whether it had finished cannot be known")
        }
        (MesosState::Dropped, Cause::InvalidOffers | Cause::NotKnown) if !was_seen_to_start => {
            Outcome::never_launched()
        }
        (_, Cause::Draining) => lost(Reason::AgentDrained, "was stopped to drain its agent"),
        (_, cause) if cause != Cause::Command && message.contains("No such user") => {
            let detail = "names a user that the agent does not have; create it, or change runAsUser or --task-user";
            permanent(Reason::UnknownUser, detail)
        }
        (MesosState::Dropped | MesosState::Failed, _) if launch_failure::lacks_isolator(message) => {
            own(Reason::MissingIsolator, &said("needs an isolator or image provider that the agent lacks"))
        }
        (MesosState::Dropped, _) => lost(Reason::Dropped, &said("was dropped before it started")).before_start(),
        (_, Cause::Memory) => {
            let memory = format_mebibytes(task.memory_mib);
            own(Reason::OutOfMemory, &format!("ran out of its {memory} of memory; raise resources.memory"))
        }
        (_, Cause::Disk) => own(Reason::OutOfDisk, &said("ran out of disk; raise resources.disk")),
        (_, Cause::WorkspaceDisk) => {
            let what = "filled its workspace; write less there, or create another GpuJob with a larger workspace.size";
            own(Reason::OutOfDisk, &said(what))
        }
        (MesosState::Failed, Cause::LaunchFailed) if !launch_failure::was_cut_short(message) => {
            let failure = launch_failure::explain(message);
            own(failure.reason, &failure.detail)
        }
        (MesosState::Failed, Cause::LaunchFailed | Cause::RegistrationTimeout) => {
            let detail = "did not finish its image pull and downloads in time; raise the agent's \
                          --executor_registration_timeout";
            own(Reason::StartTimeout, detail).unless_stopped(task)
        }
        (MesosState::Failed, Cause::Command) => of_command(message),
        (MesosState::Killed, _) if update.health.is_unhealthy => {
            let detail = "was stopped, since it kept failing its liveness check; if it only starts slowly, raise \
                          liveness.startupSeconds";
            own(Reason::Unhealthy, detail).unless_stopped(task)
        }
        (MesosState::Killed, _) => lost(Reason::AgentLost, &said("was killed by Mesos")),
        _ => lost(Reason::AgentLost, &said("was lost with its agent and may have run, even to its end")),
    }
}

fn of_command(message: &str) -> Outcome {
    let Some(code) = exit_code::parse(message) else {
        let reason = if message.contains("signal") { Reason::Signal } else { Reason::ExitCode };
        return Outcome::new(Verdict::OwnFailure, reason, launch_failure::with_message("failed", message));
    };
    let Some(Signal { name, description }) = exit_code::signal(code) else {
        return Outcome::new(Verdict::OwnFailure, Reason::ExitCode, format!("exited with code {code}"));
    };
    let hint = if name == "KILL" { ", often a sign of too little memory" } else { "" };
    let detail = format!("was ended by SIG{name} ({description}{hint}), exit code {code}");
    Outcome::new(Verdict::OwnFailure, Reason::Signal, detail)
}

#[cfg(test)]
mod tests {
    use MesosState::{Dropped, Error, Failed, Finished, Gone, Killed, Lost, Running, Unreachable};
    use Verdict::{InfrastructureFailure, Interrupted, NeverLaunched, OwnFailure, PermanentFailure, Succeeded};

    use super::*;
    use crate::jobs::testing::{NOW, live_task};
    use gpujob_core::model::hidden::Hidden;
    use gpujob_core::model::ids::TaskAddress;

    fn outcome(task: &TaskRecord, state: MesosState, cause: Cause, message: &str) -> Option<(Verdict, Reason)> {
        let update = Update {
            task: TaskAddress::of(task),
            state,
            cause,
            message: Hidden(message.into()),
            at: None,
            uuid: None,
            health: Default::default(),
        };
        of_update(&update, task, "").map(|outcome| (outcome.verdict, outcome.reason))
    }

    #[test]
    fn an_update_says_whose_fault_an_ending_is() {
        for (state, cause, message, expected) in [
            (Running, Cause::Command, "", None),
            (Unreachable, Cause::Other, "", None),
            (Failed, Cause::Echo, "", None),
            (Finished, Cause::Echo, "", Some((Succeeded, Reason::Completed))),
            (Failed, Cause::Command, "Command exited with status 3", Some((OwnFailure, Reason::ExitCode))),
            (Failed, Cause::Command, "Command exited with status 137", Some((OwnFailure, Reason::Signal))),
            (Failed, Cause::Memory, "", Some((OwnFailure, Reason::OutOfMemory))),
            (Failed, Cause::WorkspaceDisk, "", Some((OwnFailure, Reason::OutOfDisk))),
            (Failed, Cause::LaunchFailed, "Failed to fetch all URIs", Some((OwnFailure, Reason::FetchFailed))),
            (Failed, Cause::LaunchFailed, "no such manifest", Some((OwnFailure, Reason::ImagePullFailed))),
            (Failed, Cause::LaunchFailed, "launch: discarded; more", Some((OwnFailure, Reason::StartTimeout))),
            (Failed, Cause::LaunchFailed, "No such user", Some((PermanentFailure, Reason::UnknownUser))),
            (Error, Cause::Unauthorized, "", Some((PermanentFailure, Reason::Unauthorized))),
            (Error, Cause::Other, "", Some((PermanentFailure, Reason::TaskInvalid))),
            (Dropped, Cause::InvalidOffers, "", Some((NeverLaunched, Reason::Queued))),
            (Dropped, Cause::Other, "", Some((InfrastructureFailure, Reason::Dropped))),
            (Killed, Cause::Draining, "", Some((InfrastructureFailure, Reason::AgentDrained))),
            (Lost, Cause::Other, "", Some((InfrastructureFailure, Reason::AgentLost))),
        ] {
            assert_eq!(outcome(&live_task("a"), state, cause, message), expected, "{state:?} {cause:?} {message}");
        }
    }

    #[test]
    fn an_unknown_task_costs_nothing_only_if_it_cannot_have_run() {
        for (start_time, framework_id, expected) in [
            (None, "", (NeverLaunched, Reason::Queued)),
            (Some(NOW.stamp()), "", (InfrastructureFailure, Reason::OutcomeUnknown)),
            (None, "an earlier one", (InfrastructureFailure, Reason::FrameworkRemoved)),
        ] {
            let task = TaskRecord { start_time, framework_id: framework_id.into(), ..live_task("a") };
            assert_eq!(outcome(&task, Gone, Cause::NotKnown, ""), Some(expected));
        }
    }

    #[test]
    fn a_stop_explains_a_kill_but_does_not_hide_the_commands_own_result() {
        for (stop, state, expected) in [
            (StopReason::Suspended, Killed, (Interrupted, Reason::Suspended)),
            (StopReason::Edited, Lost, (Interrupted, Reason::Edited)),
            (StopReason::Timeout, Killed, (OwnFailure, Reason::Timeout)),
            (StopReason::DeadlineExceeded, Killed, (PermanentFailure, Reason::DeadlineExceeded)),
            (StopReason::Cancelled, Killed, (PermanentFailure, Reason::Cancelled)),
            (StopReason::Other("New".into()), Killed, (Interrupted, Reason::Other("New".into()))),
            (StopReason::Timeout, Finished, (Succeeded, Reason::Completed)),
            (StopReason::Suspended, Failed, (OwnFailure, Reason::ExitCode)),
        ] {
            let task = TaskRecord { stop_reason: Some(stop.clone()), ..live_task("a") };
            assert_eq!(outcome(&task, state, Cause::Command, ""), Some(expected), "{stop} {state:?}");
        }
    }
}
