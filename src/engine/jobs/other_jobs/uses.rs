//! `uses[].job`: a step waits for a step of another job, and then keeps the digest of that step's artifact.

use super::index::OtherJobs;
use super::record::Progress;
use crate::jobs::summary::step::{Failure, set_failed, set_queued, set_waiting};
use gpujob_core::api::{Reason, StepStatus};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::spelling;
use gpujob_core::model::time::Moment;
use gpujob_core::plan::results::{ArtifactName, UsePlan};
use gpujob_core::plan::waits::Origin;
use gpujob_core::plan::{Plan, StepPlan};

/// The uses of other jobs whose digest the step does not have yet, each with its job's name.
pub fn lacking<'a>(step: &StepStatus, plan: &'a StepPlan) -> impl Iterator<Item = (&'a str, &'a UsePlan)> {
    let is_known = |path| step.results.as_ref().is_some_and(|results| results.used_of_other_jobs.contains_key(path));
    let unknown = plan.results().uses.iter().filter(move |used| !is_known(&used.path));
    unknown.filter_map(|used| Some((used.job.as_deref()?, used)))
}

/// Returns whether `results.usedOfOtherJobs` has a digest for each of the step's uses of another job. If not, the step
/// waits or has failed. The step must have no live task.
pub fn take_digests(
    job: &JobRef,
    step: &mut StepStatus,
    plan: &StepPlan,
    position: usize,
    other_jobs: &OtherJobs,
    now: Moment,
) -> bool {
    let mut first_awaited = None;
    for (name, used) in Vec::from_iter(lacking(step, plan)) {
        match look_up(job, name, &used.source, other_jobs) {
            Ok(Some(digest)) => {
                step.results.get_or_insert_default().used_of_other_jobs.insert(used.path.clone(), digest.into());
            }
            Ok(None) => first_awaited = first_awaited.or(Some((name, &used.source.step))),
            Err(Failure { reason, detail }) => {
                let message = format!("{} cannot run: spec.steps[{position}].uses names {detail}", step.name);
                set_failed(step, reason, &message, now);
                return false;
            }
        }
    }
    let Some((name, source)) = first_awaited else {
        if step.reason == Some(Reason::WaitingForJob) {
            set_queued(step);
        }
        return true;
    };
    if let Some(cycle) = other_jobs.cycle(job, Origin::Step(position)) {
        set_failed(step, Reason::OtherJobFailed, &format!("{} cannot run: {cycle}", step.name), now);
        return false;
    }
    let state = match other_jobs.get(job, name) {
        Some(other) => other.progress_of_step(source).describe().into(),
        None => other_jobs.describe_missing(job, name),
    };
    set_waiting(
        step,
        Reason::WaitingForJob,
        &format!("waits for the step {source} of the GpuJob {name}, which {state}"),
    );
    false
}

/// Gives `None` while the artifact may still come. A failure's detail follows "uses names".
fn look_up<'a>(
    asker: &JobRef,
    name: &str,
    source: &ArtifactName,
    other_jobs: &'a OtherJobs,
) -> Result<Option<&'a str>, Failure> {
    let Some(other) = other_jobs.get(asker, name).filter(|other| !other.is_deleted) else { return Ok(None) };
    let ArtifactName { step, artifact } = source;
    let unavailable = |detail| Failure { reason: Reason::ArtifactUnavailable, detail };
    if let Some(plan) = &other.plan {
        check_is_declared(name, plan, source).map_err(unavailable)?;
    }
    match other.progress_of_step(step) {
        Progress::Succeeded => match other.step(step).and_then(|step| step.results.as_ref()?.artifacts.get(artifact)) {
            Some(digest) => Ok(Some(digest)),
            None => Err(unavailable(format!(
                "the artifact {artifact}, which {step} of the GpuJob {name} has not stored; run gpujob retry {name} --from \
                 {step}, and then retry this job"
            ))),
        },
        end @ (Progress::Failed | Progress::Skipped | Progress::Abandoned) => Err(Failure {
            reason: Reason::OtherJobFailed,
            detail: format!(
                "the step {step} of the GpuJob {name}, which {}; have that step succeed, and then retry this job",
                end.describe()
            ),
        }),
        Progress::Pending | Progress::Running | Progress::Suspended | Progress::BeingDeleted => Ok(None),
    }
}

fn check_is_declared(job: &str, plan: &Plan, source: &ArtifactName) -> Result<(), String> {
    let ArtifactName { step, artifact } = source;
    let Some(step_plan) = plan.step(step) else {
        let known: Vec<&str> = plan.steps.iter().map(|known| known.name.as_str()).collect();
        return Err(format!("the step {step}, which the GpuJob {job} lacks; {}", spelling::suggestion(step, &known)));
    };
    let known: Vec<&str> = step_plan.results().artifacts.keys().map(String::as_str).collect();
    if known.contains(&artifact.as_str()) {
        return Ok(());
    }
    let fix = if known.is_empty() {
        format!("give that step artifacts: {{{artifact}: PATH}}, and then retry this job")
    } else {
        spelling::suggestion(artifact, &known)
    };
    Err(format!("the artifact {artifact}, which {step} of the GpuJob {job} lacks; {fix}"))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::jobs::other_jobs::index::tests::{job, record};
    use crate::jobs::testing::{NOW, one_step, status_in, status_of, workflow};
    use gpujob_core::api::JobStatus;

    /// The job `other`, whose step `make` is in this phase. The artifact `table` is stored, and `lost` is not.
    fn with_other(phase: &str, change: fn(&mut JobStatus)) -> OtherJobs {
        let plan = Arc::new(workflow(&["make, artifacts: {table: t, lost: l}"], ""));
        let mut status = status_in(&plan, phase);
        status.steps[0].results.get_or_insert_default().artifacts.insert("table".into(), "sha256:1".into());
        change(&mut status);
        let mut jobs = OtherJobs::default();
        jobs.publish(&job("other"), record(&plan, status));
        jobs
    }

    #[test]
    fn a_step_waits_or_fails_by_the_other_jobs_step() {
        for ([name, source, artifact], phase, reason, message) in [
            (["other", "make", "table"], ".", Reason::WaitingForJob, "make of the GpuJob other, which has not started"),
            (["ohter", "make", "table"], "+", Reason::WaitingForJob, "did you mean other?"),
            (["other", "maek", "table"], ".", Reason::ArtifactUnavailable, "did you mean make?"),
            (["other", "make", "tabel"], ".", Reason::ArtifactUnavailable, "did you mean table?"),
            (["other", "make", "lost"], "+", Reason::ArtifactUnavailable, "has not stored"),
            (["other", "make", "table"], "x", Reason::OtherJobFailed, "which has failed"),
            (["other", "make", "table"], "-", Reason::OtherJobFailed, "which was skipped"),
        ] {
            let plan = one_step(&format!("uses: [{{job: {name}, step: {source}, artifact: {artifact}}}]"));
            let mut step = status_of(&plan).steps.remove(0);
            assert!(!take_digests(&job("own"), &mut step, &plan.steps[0], 0, &with_other(phase, |_| {}), NOW));
            assert_eq!(step.reason, Some(reason), "{message}");
            assert!(step.message.as_ref().unwrap().contains(message), "{:?}", step.message);
        }
    }

    #[test]
    fn only_a_result_of_the_present_spec_is_taken_and_it_is_kept() {
        let plan = one_step("uses: [{job: other, step: make, artifact: table, path: data}]");
        let mut step = status_of(&plan).steps.remove(0);
        let mut take = |jobs: OtherJobs| take_digests(&job("own"), &mut step, &plan.steps[0], 0, &jobs, NOW);
        assert!(!take(with_other("+", |status| status.steps[0].work_hash = "earlier".into())));
        assert!(take(with_other("+", |_| {})));
        assert!(take(with_other("x", |_| {})) && take(OtherJobs::default()));
        assert_eq!(step.reason, Some(Reason::Queued));
        assert_eq!(step.results.unwrap().used_of_other_jobs["data"], "sha256:1");
    }
}
