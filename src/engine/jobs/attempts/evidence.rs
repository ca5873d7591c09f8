//! What the end of a task says about its agent, and giving back an attempt that a bad agent has cost.

use super::indexes;
use super::outcome::{Outcome, Verdict};
use crate::interface::{BadGpuReport, Evidence, Finding, Work};
use gpujob_core::api::{JobStatus, Reason, StepPhase, StepStatus, TaskRecord};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::task::EXIT_TRY_AGAIN;
use gpujob_core::model::time::Moment;

/// The failures that a broken driver, disk or network can cause. Reaching a limit that the job set is not among them.
const AGENT_MAY_CAUSE: [Reason; 12] = [
    Reason::ExitCode,
    Reason::Signal,
    Reason::Hung,
    Reason::Unhealthy,
    Reason::FetchFailed,
    Reason::ImagePullFailed,
    Reason::StartTimeout,
    Reason::MissingIsolator,
    Reason::NoDriver,
    Reason::LaunchFailed,
    Reason::Dropped,
    Reason::ExecutorUnavailable,
];

/// `status` must have taken in the task's end, and the task must not have been detached before it ended.
pub fn of(job: &JobRef, status: &JobStatus, task: &TaskRecord, outcome: &Outcome) -> Option<Evidence> {
    let step = status.steps.iter().find(|step| step.name == task.step)?;
    let is_index = indexes::is_index(step, task);
    let finding = match outcome.verdict {
        Verdict::Succeeded if !is_index && step.live_task().is_some() => Finding::RankSucceeded,
        Verdict::Succeeded if !task.is_preparation() => Finding::WorkSucceeded,
        _ if outcome.exit_code == Some(EXIT_TRY_AGAIN) => return None,
        verdict if AGENT_MAY_CAUSE.contains(&outcome.reason) => {
            Finding::Failed { has_spent_retry: verdict == Verdict::OwnFailure }
        }
        _ => return None,
    };
    let work = Work {
        job: job.clone(),
        step: step.name.clone(),
        index: if is_index { task.index } else { None },
        edition: edition_of(status, step),
    };
    let launched = task.launch_time.as_ref().map(Moment::from).unwrap_or_default();
    Some(Evidence { agent_id: task.agent_id.clone(), host: task.host.clone(), launched, work, finding })
}

/// A detached task's report counts too.
pub fn of_bad_gpu(job: &JobRef, task: &TaskRecord, outcome: &Outcome) -> Option<BadGpuReport> {
    let fault = outcome.bad_gpu.clone()?;
    Some(BadGpuReport { job: job.clone(), agent_id: task.agent_id.clone(), host: task.host.clone(), fault })
}

fn edition_of(status: &JobStatus, step: &StepStatus) -> String {
    format!("{} {} {}", status.run, step.work_hash, step.settings_hash)
}

/// Returns whether a retry was refunded. A step or index that has ended gets none: its user allowed no more runs.
pub fn give_back_attempt(status: &mut JobStatus, work: &Work) -> bool {
    let is_it = |step: &StepStatus| step.name == work.step && edition_of(status, step) == work.edition;
    let Some(position) = status.steps.iter().position(is_it) else { return false };
    let step = &mut status.steps[position];
    if !matches!(step.phase, StepPhase::Pending | StepPhase::Running) {
        return false;
    }
    let retries_used = match work.index {
        Some(_) => {
            step.tasks.iter_mut().find(|task| task.index == work.index).and_then(|task| task.retries_used.as_mut())
        }
        None => step.retries_used.as_mut(),
    };
    match retries_used {
        Some(used) if *used > 0 => {
            *used -= 1;
            true
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{one_step, status_of};

    #[test]
    fn an_exit_that_asks_for_another_run_is_no_evidence_against_the_agent() {
        let status = status_of(&one_step(""));
        let task = TaskRecord { step: status.steps[0].name.clone(), attempt: 1, ..TaskRecord::default() };
        for (code, is_evidence) in [(1, true), (EXIT_TRY_AGAIN, false)] {
            let outcome = Outcome { exit_code: Some(code), ..Outcome::new(Verdict::OwnFailure, Reason::ExitCode, "") };
            assert_eq!(of(&JobRef::default(), &status, &task, &outcome).is_some(), is_evidence, "exit code {code}");
        }
    }
}
