//! Reads a terminal update: what ended the task, and what that costs its step.

pub mod bad_gpu;
mod exit_code;
mod launch_failure;
pub mod start_failure;

use self::exit_code::Signal;
use crate::jobs::summary::idle_gpus::why_reclaimed;
use gpujob_core::api::quantity::format_mebibytes;
use gpujob_core::api::{Reason, StopReason, TaskRecord};
use gpujob_core::engine_io::{Cause, MesosState, Update};
use gpujob_core::model::gpu::GpuFault;
use gpujob_core::model::report::{self, Report};
use gpujob_core::model::time::Moment;
use gpujob_core::model::{text, upload_address};

/// A process's name is cut to this length, so that the message has room for the fix.
const MAX_PROCESS_CHARS: usize = 100;

/// Status stores these names, in a helper's `heldEnd`.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
pub enum Verdict {
    Succeeded,
    /// The task never reached an agent, so it is not counted as an attempt.
    NeverLaunched,
    /// The controller stopped the task for a reason that is no failure, or a bad GPU kept its program from starting. It
    /// runs again at no cost.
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
    /// The cause of the reason `BadGpu`, as the task has reported it.
    pub bad_gpu: Option<GpuFault>,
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
        Self { verdict, reason, detail: detail.into(), exit_code: None, may_have_run: true, bad_gpu: None }
    }

    pub fn never_launched() -> Self {
        Self::new(Verdict::NeverLaunched, Reason::Queued, "was never launched").before_start()
    }

    fn before_start(self) -> Self {
        Self { may_have_run: false, ..self }
    }

    pub fn is_failure(&self) -> bool {
        matches!(self.verdict, Verdict::InfrastructureFailure | Verdict::OwnFailure | Verdict::PermanentFailure)
            || self.reason == Reason::BadGpu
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
            StopReason::Reclaimed => (
                Verdict::Interrupted,
                &*format!("was stopped, {}; it runs again at no cost to its retries", why_reclaimed(task)),
            ),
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
    outcome.exit_code = exit_code_of(update);
    if outcome.verdict == Verdict::InfrastructureFailure {
        return Some(outcome.unless_stopped(task));
    }
    Some(outcome)
}

pub fn report_of(update: &Update) -> Option<&Report> {
    update.report.as_ref().map(|report| &*report.0)
}

fn exit_code_of(update: &Update) -> Option<i32> {
    match report_of(update).map(|report| &report.ending) {
        None => exit_code::parse(&update.message.0),
        Some(report::Ending::NotStarted { .. }) => Some(1),
        Some(report::Ending::LeftUnfinished { .. }) => Some(0),
        Some(ending) => ending.exit_code().map(i32::from),
    }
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
        (MesosState::Failed, Cause::Command) => {
            let reported = report_of(update).and_then(|report| of_ending(&report.ending, was_seen_to_start));
            reported.unwrap_or_else(|| of_command(exit_code_of(update), message))
        }
        (MesosState::Failed, Cause::ExecutorTerminated) if was_seen_to_start => executor_lost(),
        (MesosState::Killed, _) if update.health.is_unhealthy => {
            let detail = "was stopped, since it kept failing its liveness check; if it only starts slowly, raise \
                          liveness.startupSeconds";
            own(Reason::Unhealthy, detail).unless_stopped(task)
        }
        (MesosState::Killed, _) => lost(Reason::AgentLost, &said("was killed by Mesos")),
        _ => lost(Reason::AgentLost, &said("was lost with its agent and may have run, even to its end")),
    }
}

fn executor_lost() -> Outcome {
    let detail = "lost its executor, which was killed or ended with a reboot of the host; the step may have run, even to \
                  its end";
    Outcome::new(Verdict::InfrastructureFailure, Reason::ExecutorLost, detail)
}

fn executor_unavailable(detail: &str) -> Outcome {
    Outcome::new(Verdict::InfrastructureFailure, Reason::ExecutorUnavailable, detail)
}

/// Gives `None` if the exit code says all, or if the ending cannot be true: a task that has started had a working
/// executor and its upload.
fn of_ending(ending: &report::Ending, was_seen_to_start: bool) -> Option<Outcome> {
    use report::Ending::{ExecutorKilled, LeftUnfinished, NoDriver, NoUpload, NotStarted, Signalled, Unusable};

    let plain = |words: &str| upload_address::masked_text(text::line(words).as_bytes());
    let own = |reason, detail: String| Outcome::new(Verdict::OwnFailure, reason, detail);
    let outcome = match ending {
        Signalled { signal } => {
            let code = i32::from(ending.exit_code()?);
            if exit_code::signal(code).is_some() {
                return None;
            }
            own(Reason::Signal, format!("was ended by signal {signal}, exit code {code}"))
        }
        LeftUnfinished { process } => {
            let detail = format!(
                "exited with code 0, but {:.MAX_PROCESS_CHARS$} was still reading its output, and did next to nothing \
                 for terminationGracePeriodSeconds; `wait` for that process or write a plain pipeline, or if it is a \
                 daemon, stop it or give it </dev/null",
                plain(process)
            );
            own(Reason::LeftoverProcess, detail)
        }
        NotStarted { why } => own(Reason::ExitCode, format!("could not start: {}", plain(why))),
        NoDriver { why } => own(Reason::NoDriver, format!("could not start: {}", plain(why))),
        NoUpload { why, has_expired: true } if !was_seen_to_start => Outcome::new(
            Verdict::InfrastructureFailure,
            Reason::UploadExpired,
            format!("could not start: {}", plain(why)),
        ),
        report::Ending::StoreAway { why } if !was_seen_to_start => Outcome::new(
            Verdict::InfrastructureFailure,
            Reason::StoreUnavailable,
            format!("could not start: {}", plain(why)),
        ),
        NoUpload { why, .. } if !was_seen_to_start => {
            own(Reason::FetchFailed, format!("could not start: {}", plain(why)))
        }
        report::Ending::OtherPlatform if !was_seen_to_start => {
            let detail = "found no Python that its environment is built for, so one is built for that agent";
            Outcome::new(Verdict::InfrastructureFailure, Reason::OtherPlatform, detail).before_start()
        }
        Unusable { why } if !was_seen_to_start => {
            executor_unavailable(&format!("could not use gpujob's executor: {}", plain(why)))
        }
        ExecutorKilled => {
            let detail = "was ended because its executor was killed; the step may have run, even to its end";
            Outcome::new(Verdict::InfrastructureFailure, Reason::ExecutorLost, detail)
        }
        _ => return None,
    };
    Some(outcome)
}

fn of_command(code: Option<i32>, message: &str) -> Outcome {
    let Some(code) = code else {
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
    use crate::jobs::testing::{NOW, live_task, update};
    use gpujob_core::model::hidden::Hidden;

    fn outcome(task: &TaskRecord, state: MesosState, cause: Cause, message: &str) -> Option<(Verdict, Reason)> {
        of_update(&update(task, state, cause, message), task, "").map(|outcome| (outcome.verdict, outcome.reason))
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

    #[test]
    fn a_report_explains_a_failure_as_far_as_it_can_be_true() {
        use report::Ending::{
            ExecutorKilled, Exited, LeftUnfinished, NoDriver, NoUpload, NotStarted, Signalled, Unusable,
        };

        let why = || "no\x1b room at gpujob-ticket-09af".to_owned();
        let expired = || NoUpload { why: why(), has_expired: true };
        let forbidden = NoUpload { why: why(), has_expired: false };
        let leftover = LeftUnfinished { process: "x".repeat(9999) };
        for (ending, has_started, verdict, reason, code, says) in [
            (Exited { code: 3 }, true, OwnFailure, Reason::ExitCode, Some(3), "code 3"),
            (Exited { code: 0 }, true, OwnFailure, Reason::ExitCode, Some(0), "code 0"),
            (Signalled { signal: 11 }, true, OwnFailure, Reason::Signal, Some(139), "SIGSEGV"),
            (Signalled { signal: 40 }, true, OwnFailure, Reason::Signal, Some(168), "signal 40"),
            (Signalled { signal: 200 }, true, OwnFailure, Reason::ExitCode, None, "failed"),
            (leftover, true, OwnFailure, Reason::LeftoverProcess, Some(0), "</dev/null"),
            (NotStarted { why: why() }, false, OwnFailure, Reason::ExitCode, Some(1), "could not start: no  room"),
            (NoDriver { why: why() }, false, OwnFailure, Reason::NoDriver, None, "could not start: no  room"),
            (forbidden, false, OwnFailure, Reason::FetchFailed, None, "ticket-****"),
            (expired(), false, InfrastructureFailure, Reason::UploadExpired, None, "could not start"),
            (expired(), true, OwnFailure, Reason::ExitCode, None, "failed"),
            (Unusable { why: why() }, false, InfrastructureFailure, Reason::ExecutorUnavailable, None, "no  room"),
            (Unusable { why: why() }, true, OwnFailure, Reason::ExitCode, None, "failed"),
            (ExecutorKilled, true, InfrastructureFailure, Reason::ExecutorLost, None, "killed"),
        ] {
            let task = TaskRecord { start_time: has_started.then(|| NOW.stamp()), ..live_task("a") };
            let mut update = update(&task, Failed, Cause::Command, "Command exited with status 1");
            update.report = Some(Hidden(Box::new(ending.into())));
            let outcome = of_update(&update, &task, "").unwrap();
            assert_eq!((outcome.verdict, &outcome.reason, outcome.exit_code), (verdict, &reason, code), "{outcome:?}");
            assert!(text::line(&outcome.detail).contains(says) && outcome.may_have_run, "{outcome:?}");

            update.state = Finished;
            assert_eq!(of_update(&update, &task, "").unwrap().verdict, Succeeded);
        }
    }

    #[test]
    fn an_executor_that_ends_under_a_running_step_is_lost() {
        let task = TaskRecord { start_time: Some(NOW.stamp()), ..live_task("a") };
        assert_eq!(
            outcome(&task, Failed, Cause::ExecutorTerminated, ""),
            Some((InfrastructureFailure, Reason::ExecutorLost))
        );
    }
}
