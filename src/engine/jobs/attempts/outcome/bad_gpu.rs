//! Reads a report that blames a failure on one of the task's GPUs.

use super::{Outcome, Verdict, report_of};
use gpujob_core::api::{Reason, StopReason, TaskRecord};
use gpujob_core::engine_io::{Cause, MesosState, Update};
use gpujob_core::model::report::Ending;

/// Gives `None` unless the update blames a GPU, and a GPU can be the cause.
pub fn blame_gpu(update: &Update, task: &TaskRecord) -> Option<Outcome> {
    let report = report_of(update)?;
    let fault = report.bad_gpu.as_ref()?;
    // A program can hang on a bad GPU. It is then stopped by its liveness check, as hung, or for a peer's crash.
    let is_stopped_for_other_cause = !matches!(task.stop_reason, None | Some(StopReason::Hung | StopReason::PeerEnded));
    let has_failed =
        update.state == MesosState::Failed || update.state == MesosState::Killed && !is_stopped_for_other_cause;
    if task.gpus == 0 || !has_failed || update.cause != Cause::Command {
        return None;
    }
    let cause = fault.describe();
    let outcome = match &report.ending {
        // This costs nothing, so that no job fails by finding out that a GPU is still bad. A program that has run
        // cannot claim it, since its task is reported as running first.
        Ending::NotStarted { .. } if task.start_time.is_none() => {
            let detail = format!("did not start, since {cause}; it runs again at no cost to its retries");
            Outcome::new(Verdict::Interrupted, Reason::BadGpu, detail)
        }
        Ending::NotStarted { .. } | Ending::Exited { .. } | Ending::Signalled { .. } => {
            let exit_code = report.ending.exit_code().map(i32::from);
            let how = exit_code.map(|code| format!(" with exit code {code}")).unwrap_or_default();
            let what = if update.state == MesosState::Killed { "was stopped".into() } else { format!("failed{how}") };
            let detail = format!("{what}, and {cause}");
            Outcome { exit_code, ..Outcome::new(Verdict::InfrastructureFailure, Reason::BadGpu, detail) }
        }
        _ => return None,
    };
    if is_stopped_for_other_cause {
        return Some(outcome.unless_stopped(task));
    }
    Some(Outcome { bad_gpu: Some(fault.clone()), ..outcome })
}

#[cfg(test)]
mod tests {
    use Verdict::{InfrastructureFailure, Interrupted, OwnFailure, Succeeded};

    use super::*;
    use crate::jobs::attempts::outcome::of_update;
    use crate::jobs::testing::{NOW, live_task, update};
    use gpujob_core::engine_io::Cause::{Command, Memory};
    use gpujob_core::engine_io::MesosState::{Failed, Finished, Killed};
    use gpujob_core::model::gpu::GpuFault;
    use gpujob_core::model::hidden::Hidden;
    use gpujob_core::model::report::Report;

    #[test]
    fn a_gpu_is_blamed_only_for_a_failure_that_it_can_have_caused() {
        let starting = TaskRecord { gpus: 1, ..live_task("a") };
        let running = TaskRecord { start_time: Some(NOW.stamp()), ..starting.clone() };
        let without_gpus = TaskRecord { gpus: 0, ..running.clone() };
        let stopped = |reason| TaskRecord { stop_reason: Some(reason), ..running.clone() };
        let [late, peer, hung] = [StopReason::Timeout, StopReason::PeerEnded, StopReason::Hung].map(stopped);
        let (refused, crashed) = (Ending::NotStarted { why: String::new() }, Ending::Exited { code: 3 });
        for (task, state, cause, ending, verdict, reason, says) in [
            (&starting, Failed, Command, &refused, Interrupted, Reason::BadGpu, "not start, since a GPU is missing"),
            (&running, Failed, Command, &refused, InfrastructureFailure, Reason::BadGpu, "a GPU is missing"),
            (&running, Failed, Command, &crashed, InfrastructureFailure, Reason::BadGpu, "code 3, and a GPU is"),
            (&peer, Failed, Command, &crashed, InfrastructureFailure, Reason::BadGpu, "code 3, and a GPU is"),
            (&without_gpus, Failed, Command, &crashed, OwnFailure, Reason::ExitCode, "code 3"),
            (&running, Finished, Command, &crashed, Succeeded, Reason::Completed, "succeeded"),
            (&running, Failed, Memory, &crashed, OwnFailure, Reason::OutOfMemory, "memory"),
            (&late, Failed, Command, &crashed, OwnFailure, Reason::Timeout, "timeoutSeconds"),
            (&peer, Killed, Command, &crashed, InfrastructureFailure, Reason::BadGpu, "was stopped, and a GPU is"),
            (&hung, Killed, Command, &crashed, InfrastructureFailure, Reason::BadGpu, "was stopped, and a GPU is"),
            (&running, Killed, Command, &crashed, InfrastructureFailure, Reason::BadGpu, "was stopped, and a GPU is"),
            (&late, Killed, Command, &crashed, OwnFailure, Reason::Timeout, "timeoutSeconds"),
        ] {
            let report =
                Report { bad_gpu: Some(GpuFault::Missing { address: String::new() }), ..ending.clone().into() };
            let mut update = update(task, state, cause, "");
            update.report = Some(Hidden(Box::new(report)));
            let outcome = blame_gpu(&update, task).or(of_update(&update, task, "")).unwrap();
            assert_eq!((outcome.verdict, &outcome.reason), (verdict, &reason), "{outcome:?}");
            assert_eq!(outcome.bad_gpu.is_some(), reason == Reason::BadGpu, "{outcome:?}");
            assert!(outcome.detail.contains(says), "{outcome:?}");
        }
    }
}
