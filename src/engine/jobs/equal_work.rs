//! Knows which cached steps of a namespace do the same work, and which steps need the same Python environment, so that
//! only one of them runs or builds at a time.
//!
//! Nothing is stored for this, since each step's status has its key. Only a step that has begun keeps others waiting. A
//! step that is merely queued does not, since it may never get an agent.

use std::collections::{BTreeMap, BTreeSet};

use gpujob_core::api::{JobStatus, Reason, StepStatus};
use gpujob_core::model::ids::{JobRef, JobUid};

#[derive(Default)]
pub struct EqualWork {
    groups: BTreeMap<Work, Group>,
    /// What each job has last published. A job with no unfinished cached step has no entry.
    published: BTreeMap<JobUid, BTreeSet<CachedStep>>,
    /// How often any step has stopped working.
    ends: u64,
    woken: BTreeSet<JobUid>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Work {
    namespace: String,
    key: String,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct CachedStep {
    work: Work,
    name: Worker,
    is_at_work: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Worker {
    pub job: JobRef,
    pub step: String,
}

#[derive(Default)]
struct Group {
    at_work: BTreeSet<Worker>,
    waiting: BTreeSet<Worker>,
    /// The value of `ends` when one of these steps last stopped working.
    last_end: u64,
}

/// A point in the order of the steps' ends.
#[derive(Clone, Copy)]
pub struct Mark(u64);

impl EqualWork {
    /// `status` is `None` for a job that is gone.
    pub fn publish(&mut self, job: &JobRef, status: Option<&JobStatus>) {
        let steps = status.into_iter().flat_map(|status| &status.steps);
        let present: BTreeSet<CachedStep> =
            steps.flat_map(|step| [cached_step(job, step), build(job, step)]).flatten().collect();
        let before = self.published.remove(&job.uid).unwrap_or_default();
        for step in present.difference(&before) {
            let group = self.groups.entry(step.work.clone()).or_default();
            if step.is_at_work {
                group.at_work.insert(step.name.clone());
                self.woken.extend(group.waiting.iter().map(|other| other.job.uid.clone()));
            } else {
                group.waiting.insert(step.name.clone());
            }
        }
        for step in before.difference(&present) {
            let Some(group) = self.groups.get_mut(&step.work) else { continue };
            if step.is_at_work {
                group.at_work.remove(&step.name);
                self.ends += 1;
                group.last_end = self.ends;
                self.woken.extend(group.waiting.iter().map(|other| other.job.uid.clone()));
            } else {
                group.waiting.remove(&step.name);
            }
            if group.at_work.is_empty() && group.waiting.is_empty() {
                self.groups.remove(&step.work);
            }
        }
        if !present.is_empty() {
            self.published.insert(job.uid.clone(), present);
        }
    }

    /// The jobs that need a turn, since a step that does their work has begun or stopped.
    pub fn take_woken(&mut self) -> BTreeSet<JobUid> {
        std::mem::take(&mut self.woken)
    }

    /// Another step that is doing this step's work now.
    pub fn other_worker(&self, job: &JobRef, step: &StepStatus) -> Option<&Worker> {
        self.other_at(&work_of(job, step)?, job, step)
    }

    /// Another step that is building this step's environment now.
    pub fn other_builder(&self, job: &JobRef, step: &StepStatus) -> Option<&Worker> {
        self.other_at(&environment_of(job, step)?, job, step)
    }

    fn other_at(&self, work: &Work, job: &JobRef, step: &StepStatus) -> Option<&Worker> {
        self.groups.get(work)?.at_work.iter().find(|worker| worker.job.uid != job.uid || worker.step != step.name)
    }

    pub fn mark(&self) -> Mark {
        Mark(self.ends)
    }

    /// Whether a step with this work has stopped since `mark`, and so may have added its result to the cache.
    pub fn has_any_ended_since(&self, job: &JobRef, step: &StepStatus, mark: Mark) -> bool {
        work_of(job, step).is_some_and(|work| self.has_ended_since(&work, mark))
    }

    /// The same for the builds of the step's environment.
    pub fn has_any_build_ended_since(&self, job: &JobRef, step: &StepStatus, mark: Mark) -> bool {
        environment_of(job, step).is_some_and(|work| self.has_ended_since(&work, mark))
    }

    fn has_ended_since(&self, work: &Work, mark: Mark) -> bool {
        self.groups.get(work).is_some_and(|group| group.last_end > mark.0)
    }
}

impl Worker {
    pub fn name_as_seen_from(&self, job: &JobRef) -> String {
        if self.job.uid == job.uid { self.step.clone() } else { format!("{} of the job {}", self.step, self.job.name) }
    }
}

fn environment_of(job: &JobRef, step: &StepStatus) -> Option<Work> {
    Some(Work { namespace: job.namespace.clone(), key: step.python.as_ref()?.key.clone()? })
}

fn build(job: &JobRef, step: &StepStatus) -> Option<CachedStep> {
    if step.is_finished() || !step.python.as_ref()?.needs_build() {
        return None;
    }
    let name = Worker { job: job.clone(), step: step.name.clone() };
    Some(CachedStep { work: environment_of(job, step)?, name, is_at_work: step.is_building() })
}

fn work_of(job: &JobRef, step: &StepStatus) -> Option<Work> {
    Some(Work { namespace: job.namespace.clone(), key: step.results.as_ref()?.cache_key.clone()? })
}

fn cached_step(job: &JobRef, step: &StepStatus) -> Option<CachedStep> {
    if step.is_finished() {
        return None;
    }
    Some(CachedStep {
        work: work_of(job, step)?,
        name: Worker { job: job.clone(), step: step.name.clone() },
        is_at_work: is_at_work(step),
    })
}

/// Whether the step is on its way to a result that will enter the cache. Between two indexes an array counts too, unless
/// it waits for something that may never come.
fn is_at_work(step: &StepStatus) -> bool {
    let will_publish =
        step.failed_indexes.is_empty() && step.results.as_ref().is_some_and(|results| !results.has_mixed_keys);
    let goes_on =
        step.has_reason(&[Reason::Queued, Reason::ClusterBusy, Reason::SavingResults, Reason::WaitingForStep]);
    will_publish && (step.has_tasks_under_way() || !step.completed_indexes.is_empty() && goes_on)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{array_step, status_in, workflow};

    fn job(namespace: &str, name: &str) -> JobRef {
        JobRef { uid: name.into(), namespace: namespace.into(), name: name.into() }
    }

    fn status(picture: &str) -> JobStatus {
        let mut status = status_in(&workflow(&["a"], ""), picture);
        status.steps[0].results_mut().cache_key = Some("key".into());
        status
    }

    #[test]
    fn only_a_step_of_the_same_namespace_that_has_begun_keeps_another_waiting() {
        for (namespace, picture, waits) in [("n", "r", true), ("n", ".", false), ("n", "+", false), ("m", "r", false)] {
            let mut work = EqualWork::default();
            work.publish(&job(namespace, "first"), Some(&status(picture)));
            let found = work.other_worker(&job("n", "second"), &status(".").steps[0]);
            assert_eq!(found.is_some(), waits, "{namespace} {picture}");
        }
    }

    #[test]
    fn an_array_that_is_stuck_or_has_a_failed_index_keeps_nobody_waiting() {
        for (picture, reason, expected) in [
            ("+....", Reason::Queued, true),
            ("+....", Reason::NoAgentFits, false),
            ("+....", Reason::Suspended, false),
            ("+r...", Reason::Running, true),
            ("xr...", Reason::Running, false),
        ] {
            let step = StepStatus { reason: Some(reason), results: Some(Box::default()), ..array_step(picture) };
            assert_eq!(is_at_work(&step), expected, "{picture} {:?}", step.reason);
        }
    }

    #[test]
    fn a_workers_end_wakes_the_others_and_outdates_their_lookups() {
        let (first, second, waiting) = (job("n", "first"), job("n", "second"), status("."));
        let mut work = EqualWork::default();
        work.publish(&first, Some(&status("r")));
        work.publish(&second, Some(&waiting));
        let mark = work.mark();
        assert!(!work.has_any_ended_since(&second, &waiting.steps[0], mark));
        work.publish(&first, Some(&status("+")));
        assert!(work.has_any_ended_since(&second, &waiting.steps[0], mark));
        assert_eq!(work.take_woken(), [second.uid.clone()].into());
        work.publish(&second, None);
        assert!(work.groups.is_empty() && work.published.is_empty());
    }
}
