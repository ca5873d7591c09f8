//! `spec.after`: no step of a run starts until other jobs have ended as it says.
//!
//! The steps stay in the phase `Waiting` meanwhile, so that none is judged by its `when` or `if` before its time.

use std::collections::BTreeMap;

use super::index::OtherJobs;
use super::record::{Progress, PublicRecord};
use crate::jobs::summary::step::{set_failed, set_phase, set_skipped};
use gpujob_core::api::{AfterStatus, JobStatus, Reason, StepPhase, StepStatus, When};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::time::Moment;
use gpujob_core::plan::waits::Origin;
use gpujob_core::plan::{Plan, StepSet};

/// A run that has begun does not wait either, if an edit gives it an `after`.
pub fn has_held(status: &JobStatus, plan: &Plan) -> bool {
    let has_begun =
        |step: &StepStatus| step.attempts > 0 || !step.tasks.is_empty() || step.reason == Some(Reason::Cached);
    plan.after.is_empty()
        || of_this_run(status).is_some_and(|after| after.has_held)
        || status.steps.iter().any(has_begun)
}

fn of_this_run(status: &JobStatus) -> Option<&AfterStatus> {
    status.after.as_deref().filter(|after| after.run == status.run)
}

/// Returns whether the job's steps may go on. If not, their status says why.
pub fn advance(job: &JobRef, status: &mut JobStatus, plan: &Plan, other_jobs: &OtherJobs, now: Moment) -> bool {
    if !has_held(status, plan) {
        let Findings { ended_jobs, first_wait, failure } = examine(job, status, plan, other_jobs);
        let others = plan.after.len().saturating_sub(ended_jobs.len() + 1);
        status.after = Some(Box::new(AfterStatus { run: status.run, has_held: false, ended_jobs }));
        match (failure, first_wait) {
            (Some(why), _) if !plan.suspend => {
                fail(status, plan, &why, now);
                return false;
            }
            // A suspended job does not fail, since the other job may be retried before this one is resumed.
            (Some(_), None) => {
                wait(status, plan, "the end of its suspension");
                return false;
            }
            (_, Some(what)) => {
                let more =
                    if others > 0 { format!("{} jobs in spec.after, first for ", others + 1) } else { String::new() };
                wait(status, plan, &format!("{more}{what}"));
                return false;
            }
            (None, None) => {}
        }
    }
    if !plan.after.is_empty() && !of_this_run(status).is_some_and(|after| after.has_held) {
        status.after = Some(Box::new(AfterStatus { run: status.run, has_held: true, ..AfterStatus::default() }));
    }
    if status.after.is_some() {
        for step in status.steps.iter_mut().filter(|step| step.phase == StepPhase::Waiting) {
            if step.reason == Some(Reason::WaitingForJob) {
                step.reason = None;
                step.message = None;
            }
        }
        // An edit has removed `after` before it held, or a new run has none.
        if !of_this_run(status).is_some_and(|after| after.has_held) {
            status.after = None;
        }
    }
    true
}

#[derive(Default)]
struct Findings {
    /// The jobs whose condition holds, each with whether it has succeeded.
    ended_jobs: BTreeMap<String, bool>,
    /// Follows "waits for".
    first_wait: Option<String>,
    /// Why a condition can never hold.
    failure: Option<String>,
}

fn examine(job: &JobRef, status: &JobStatus, plan: &Plan, other_jobs: &OtherJobs) -> Findings {
    let mut findings = Findings::default();
    for (position, after) in plan.after.iter().enumerate() {
        let (name, when) = (&after.job, after.when.unwrap_or_default());
        let progress = other_jobs.get(job, name).map(PublicRecord::progress_of_job);
        let has_succeeded = match progress {
            Some(Progress::Succeeded) => Some(true),
            Some(Progress::Failed) => Some(false),
            // An end that was seen still counts once its job is deleted, as by `ttlSecondsAfterFinished`.
            None | Some(Progress::BeingDeleted) => {
                let seen = of_this_run(status).and_then(|after| after.ended_jobs.get(name).copied());
                seen.filter(|has_succeeded| is_met(when, *has_succeeded))
            }
            Some(_) => None,
        };
        let state =
            || progress.map_or_else(|| other_jobs.describe_missing(job, name), |progress| progress.describe().into());
        if let Some(has_succeeded) = has_succeeded {
            if is_met(when, has_succeeded) {
                findings.ended_jobs.insert(name.clone(), has_succeeded);
            } else {
                let end = if has_succeeded { "fail" } else { "succeed" };
                findings.failure.get_or_insert(format!(
                    "spec.after[{position}] needs the GpuJob {name} to {end}, but it {}; run that job again and then retry \
                     this one, or edit spec.after",
                    state()
                ));
            }
        } else if let Some(cycle) = other_jobs.cycle(job, Origin::After(position)) {
            findings.failure = Some(cycle.to_string());
        } else {
            findings.first_wait.get_or_insert_with(|| format!("the GpuJob {name}, which {}", state()));
        }
    }
    findings
}

fn is_met(when: When, has_succeeded: bool) -> bool {
    match when {
        When::Succeeded => has_succeeded,
        When::Failed => !has_succeeded,
        When::Always => true,
    }
}

/// Calls `change` for each step that has not ended, and tells it whether the step would be ready but for `after`.
fn for_open_steps(status: &mut JobStatus, plan: &Plan, mut change: impl FnMut(&mut StepStatus, bool)) {
    let mut open = StepSet::default();
    for (position, step) in status.steps.iter_mut().enumerate().take(plan.steps.len()) {
        if !step.is_finished() {
            change(step, open.within(plan.graph.node(position).awaited).is_empty());
            open.insert(position);
        }
    }
}

fn wait(status: &mut JobStatus, plan: &Plan, what: &str) {
    for_open_steps(status, plan, |step, is_ready| {
        if is_ready {
            set_phase(step, StepPhase::Waiting, Reason::WaitingForJob, &format!("{} waits for {what}", step.name));
            step.queued_time = None;
        }
    });
}

fn fail(status: &mut JobStatus, plan: &Plan, why: &str, now: Moment) {
    for_open_steps(status, plan, |step, is_ready| {
        if is_ready {
            set_failed(step, Reason::OtherJobFailed, &format!("{} cannot run: {why}", step.name), now);
        } else {
            set_skipped(step, Reason::ConditionNotMet, "spec.after cannot hold");
        }
    });
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::jobs::other_jobs::index::tests::{job, record};
    use crate::jobs::testing::{NOW, phases_of, status_in, status_of, workflow};
    use gpujob_core::api::JobPhase;

    fn with_other(name: &str, phase: JobPhase) -> OtherJobs {
        let mut jobs = OtherJobs::default();
        let status = JobStatus { phase: Some(phase), ..JobStatus::default() };
        jobs.publish(&job(name), record(&Arc::new(workflow(&["a"], "")), status));
        jobs
    }

    #[test]
    fn a_condition_holds_waits_or_fails_every_step_by_how_the_other_job_has_ended() {
        for (after, phase, may_go_on, phases, message) in [
            ("job: prepare", JobPhase::Running, false, "...", "a waits for the GpuJob prepare, which is running"),
            ("job: prepaer", JobPhase::Running, false, "...", "does not exist yet; did you mean prepare?"),
            ("job: prepare", JobPhase::Succeeded, true, "...", ""),
            ("job: prepare", JobPhase::Failed, false, "x-x", "needs the GpuJob prepare to succeed, but it has failed"),
            ("job: prepare, when: Failed", JobPhase::Failed, true, "...", ""),
            ("job: prepare, when: Failed", JobPhase::Succeeded, false, "x-x", "to fail, but it has succeeded"),
            ("job: prepare, when: Always", JobPhase::Failed, true, "...", ""),
            ("job: x}, {job: prepare", JobPhase::Pending, false, "...", "2 jobs in spec.after, first for the GpuJob x"),
            ("job: x}, {job: prepare", JobPhase::Failed, false, "x-x", "spec.after[1] needs"),
        ] {
            let plan =
                workflow(&["a", "b, when: Always", "c, needs: [], when: Failed"], &format!("after: [{{{after}}}]"));
            let mut status = status_of(&plan);
            let went_on = advance(&job("own"), &mut status, &plan, &with_other("prepare", phase), NOW);
            assert_eq!((went_on, phases_of(&status).as_str()), (may_go_on, phases), "{after} {phase:?}");
            let found = status.steps[0].message.clone().unwrap_or_default();
            assert!(found.contains(message) && found.is_empty() == may_go_on, "{found}");
        }
    }

    #[test]
    fn an_end_counts_after_its_job_is_deleted_but_not_while_that_job_runs_again() {
        let plan = workflow(&["a"], "after: [{job: first}, {job: second}]");
        for (last_phase_of_first, may_go_on) in [(JobPhase::Succeeded, true), (JobPhase::Running, false)] {
            let mut status = status_of(&plan);
            for phase in [JobPhase::Succeeded, last_phase_of_first] {
                assert!(!advance(&job("own"), &mut status, &plan, &with_other("first", phase), NOW));
            }
            let only_second = with_other("second", JobPhase::Succeeded);
            assert_eq!(advance(&job("own"), &mut status, &plan, &only_second, NOW), may_go_on);
        }
    }

    #[test]
    fn a_run_that_has_begun_does_not_wait() {
        let plan = workflow(&["a", "b"], "after: [{job: missing}]");
        assert!(advance(&job("own"), &mut status_in(&plan, "r."), &plan, &OtherJobs::default(), NOW));
    }
}
