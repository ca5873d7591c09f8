//! The jobs by namespace and name, and who waits for whom.

use std::collections::{BTreeMap, BTreeSet};

use super::record::PublicRecord;
use crate::jobs::workspace::borrowing::JobName;
use gpujob_core::api::FieldError;
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::spelling;
use gpujob_core::plan::waits::{self, Origin, Wait, WaitingJob};

/// A missing name is compared with this many names on each side of it in the alphabet. Comparing it with all names, for
/// each waiting job, would take quadratic time.
const NEIGHBOURS: usize = 16;

/// The jobs that wait for one job, by the step that they wait for. `None` stands for the whole job.
type Waiters = BTreeMap<Option<String>, BTreeSet<JobUid>>;

struct Entry {
    name: JobName,
    record: PublicRecord,
}

/// None of this is stored. A new leader rebuilds it from the jobs, and has every stored status before any job's turn.
#[derive(Default)]
pub struct OtherJobs {
    entries: BTreeMap<JobUid, Entry>,
    by_name: BTreeMap<JobName, JobUid>,
    waiters: BTreeMap<JobName, Waiters>,
    /// The jobs that have begun a wait since the last search for cycles.
    with_new_waits: BTreeSet<JobUid>,
    /// What the last search has found. Each of these jobs has its turn right after that search.
    cycles: BTreeMap<JobUid, BTreeMap<Origin, FieldError>>,
}

impl OtherJobs {
    /// The job of this name in the namespace of `asker`.
    pub(super) fn get(&self, asker: &JobRef, name: &str) -> Option<&PublicRecord> {
        Some(&self.entries.get(self.by_name.get(&JobName::new(&asker.namespace, name))?)?.record)
    }

    /// Follows "the GpuJob NAME, which", for a job that does not exist.
    pub(super) fn describe_missing(&self, asker: &JobRef, name: &str) -> String {
        let missing = JobName::new(&asker.namespace, name);
        let before = self.by_name.range(..&missing).rev().take(NEIGHBOURS);
        let near = before.chain(self.by_name.range(&missing..).take(NEIGHBOURS)).map(|(near, _)| near);
        let others = near.filter(|near| near.namespace == asker.namespace && near.name != asker.name);
        match spelling::similar_name(name, &Vec::from_iter(others.map(|other| other.name.as_str()))) {
            Some(similar) => format!("does not exist yet; did you mean {similar}?"),
            None => "does not exist yet in this namespace".into(),
        }
    }

    /// The error, if this wait of the job is part of a cycle.
    pub(super) fn cycle(&self, job: &JobRef, origin: Origin) -> Option<&FieldError> {
        self.cycles.get(&job.uid)?.get(&origin)
    }

    /// Returns the jobs that need a turn because of the change.
    pub fn publish(&mut self, job: &JobRef, record: PublicRecord) -> Vec<JobUid> {
        let before = self.entries.get(&job.uid).map(|entry| &entry.record);
        let has_same_plan = before.is_some_and(|before| before.has_plan_of(&record));
        let old_waits = before.map_or(&[][..], |before| &before.waits);
        if has_same_plan && old_waits == record.waits && before.is_some_and(|before| before.has_status_of(&record)) {
            return Vec::new();
        }
        if record.waits.iter().any(|wait| !has_same_plan || old_waits.binary_search(wait).is_err()) {
            self.with_new_waits.insert(job.uid.clone());
        }
        if !has_same_plan {
            self.cycles.remove(&job.uid);
        }
        let name = JobName::new(&job.namespace, &job.name);
        let woken = self.waiters_affected(&name, before, Some(&record));
        match self.entries.remove(&job.uid) {
            Some(before) => self.forget_waits(job, &before.record.waits),
            // After a missed deletion, a new job can be listed before the old job of its name is known to be gone. The
            // name then stays with the new job.
            None => drop(self.by_name.insert(name.clone(), job.uid.clone())),
        }
        for wait in &record.waits {
            let waiters = self.waiters.entry(JobName::new(&job.namespace, &wait.job)).or_default();
            waiters.entry(wait.step.clone()).or_default().insert(job.uid.clone());
        }
        self.entries.insert(job.uid.clone(), Entry { name, record });
        woken
    }

    /// Returns the jobs that need a turn because this one is gone.
    pub fn remove(&mut self, job: &JobRef) -> Vec<JobUid> {
        let Some(Entry { name, record }) = self.entries.remove(&job.uid) else { return Vec::new() };
        self.forget_waits(job, &record.waits);
        self.with_new_waits.remove(&job.uid);
        if self.by_name.get(&name) == Some(&job.uid) {
            self.by_name.remove(&name);
        }
        self.waiters_affected(&name, Some(&record), None)
    }

    fn forget_waits(&mut self, job: &JobRef, waits: &[Wait]) {
        for wait in waits {
            let name = JobName::new(&job.namespace, &wait.job);
            let Some(waiters) = self.waiters.get_mut(&name) else { continue };
            if let Some(of_step) = waiters.get_mut(&wait.step) {
                of_step.remove(&job.uid);
                if of_step.is_empty() {
                    waiters.remove(&wait.step);
                }
            }
            if waiters.is_empty() {
                self.waiters.remove(&name);
            }
        }
    }

    /// Most writes of a job change nothing that a waiting job can see, and those wake no job.
    fn waiters_affected(
        &self,
        name: &JobName,
        before: Option<&PublicRecord>,
        now: Option<&PublicRecord>,
    ) -> Vec<JobUid> {
        let is_unchanged = |step: &Option<String>| match (before, now, step) {
            (Some(before), Some(now), None) => before.progress_of_job() == now.progress_of_job(),
            (Some(before), Some(now), Some(step)) => {
                before.has_plan_of(now) && before.progress_of_step(step) == now.progress_of_step(step)
            }
            _ => false,
        };
        let affected = self.waiters.get(name).into_iter().flatten().filter(|(step, _)| !is_unchanged(step));
        affected.flat_map(|(_, jobs)| jobs).cloned().collect()
    }

    pub fn has_new_waits(&self) -> bool {
        !self.with_new_waits.is_empty()
    }

    /// Looks for cycles through the waits that are new, and returns the jobs that are in one.
    pub fn find_cycles(&mut self) -> Vec<JobUid> {
        let starts = std::mem::take(&mut self.with_new_waits);
        let mut by_namespace: BTreeMap<&str, BTreeMap<&str, WaitingJob>> = BTreeMap::new();
        for uid in self.possible_members(&starts) {
            if let Some(Entry { name, record: PublicRecord { plan: Some(plan), waits, .. } }) = self.entries.get(uid)
                && self.by_name.get(name) == Some(uid)
            {
                by_namespace.entry(&name.namespace).or_default().insert(&name.name, WaitingJob { plan, waits });
            }
        }
        let mut cycles: BTreeMap<JobUid, BTreeMap<Origin, FieldError>> = BTreeMap::new();
        for (namespace, jobs) in &by_namespace {
            for deadlock in waits::find_deadlocks(jobs) {
                if let Some(uid) = self.by_name.get(&JobName::new(namespace, deadlock.job)) {
                    cycles.entry(uid.clone()).or_default().insert(deadlock.origin, deadlock.error);
                }
            }
        }
        self.cycles = cycles;
        self.cycles.keys().cloned().collect()
    }

    /// A set of jobs that has every cycle through `starts`. The jobs that they wait for, directly or not, are such a set,
    /// and so are the jobs that wait for them. Both sets are walked in step, and the first to be complete is taken, so a
    /// job that joins either end of a long chain costs next to nothing.
    fn possible_members<'a>(&'a self, starts: &'a BTreeSet<JobUid>) -> BTreeSet<&'a JobUid> {
        let mut forwards = Walk::new(starts);
        let mut backwards = Walk::new(starts);
        loop {
            if !forwards.step(|job| self.awaited_by(job)) {
                return forwards.reached;
            }
            if !backwards.step(|job| self.waiting_for(job)) {
                return backwards.reached;
            }
        }
    }

    fn awaited_by(&self, job: &JobUid) -> JobIterator<'_> {
        Box::new(self.entries.get(job).into_iter().flat_map(move |Entry { name, record }| {
            record.waits.iter().filter_map(move |wait| self.by_name.get(&JobName::new(&name.namespace, &wait.job)))
        }))
    }

    fn waiting_for(&self, job: &JobUid) -> JobIterator<'_> {
        let waiters = self.entries.get(job).and_then(|entry| self.waiters.get(&entry.name));
        Box::new(waiters.into_iter().flat_map(BTreeMap::values).flatten())
    }
}

type JobIterator<'a> = Box<dyn Iterator<Item = &'a JobUid> + 'a>;

/// A walk over jobs that follows one wait at a time.
struct Walk<'a> {
    reached: BTreeSet<&'a JobUid>,
    to_visit: Vec<JobIterator<'a>>,
}

impl<'a> Walk<'a> {
    fn new(starts: &'a BTreeSet<JobUid>) -> Self {
        Self { reached: BTreeSet::new(), to_visit: vec![Box::new(starts.iter())] }
    }

    /// Returns false once the walk is complete.
    fn step(&mut self, neighbours: impl Fn(&JobUid) -> JobIterator<'a>) -> bool {
        let Some(jobs) = self.to_visit.last_mut() else { return false };
        match jobs.next() {
            Some(job) if self.reached.insert(job) => self.to_visit.push(neighbours(job)),
            Some(_) => {}
            None => drop(self.to_visit.pop()),
        }
        true
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::jobs::testing::{status_in, workflow};
    use gpujob_core::api::{JobPhase, JobStatus};
    use gpujob_core::plan::Plan;

    pub fn job(name: &str) -> JobRef {
        JobRef { uid: name.into(), namespace: "team".into(), name: name.into() }
    }

    pub fn record(plan: &Arc<Plan>, status: JobStatus) -> PublicRecord {
        PublicRecord { plan: Some(plan.clone()), stored: Some(Arc::new(status)), is_deleted: false, waits: Vec::new() }
    }

    fn waiting(plan: &Arc<Plan>, job: &str, step: Option<&str>) -> PublicRecord {
        let waits = vec![Wait { origin: Origin::After(0), job: job.into(), step: step.map(Into::into) }];
        PublicRecord { waits, ..record(plan, JobStatus::default()) }
    }

    #[test]
    fn a_write_wakes_only_the_jobs_that_can_see_its_change() {
        let plan = Arc::new(workflow(&["a", "b"], ""));
        let mut jobs = OtherJobs::default();
        for (name, step) in [("for-a", Some("a")), ("for-b", Some("b")), ("for-end", None)] {
            jobs.publish(&job(name), waiting(&plan, "other", step));
        }
        jobs.publish(&JobRef { namespace: "elsewhere".into(), ..job("stranger") }, waiting(&plan, "other", None));
        for (phases, phase, woken) in [
            ("..", JobPhase::Running, &["for-end", "for-a", "for-b"][..]),
            ("..", JobPhase::Running, &[]),
            ("+.", JobPhase::Running, &["for-a"]),
            ("++", JobPhase::Succeeded, &["for-end", "for-b"]),
        ] {
            let status = JobStatus { phase: Some(phase), ..status_in(&plan, phases) };
            let woken: Vec<JobUid> = woken.iter().map(|name| job(name).uid).collect();
            assert_eq!(jobs.publish(&job("other"), record(&plan, status)), woken, "{phases}");
        }
    }

    #[test]
    fn a_long_chain_is_cheap_to_build_in_any_order_and_closing_it_fails_every_job() {
        const COUNT: usize = 3000;
        let plan = Arc::new(workflow(&["a"], ""));
        for stride in [1, COUNT - 1, 1231] {
            let mut jobs = OtherJobs::default();
            let mut looked_at = 0;
            for added in 1..=COUNT {
                let number = added * stride % COUNT;
                jobs.publish(&job(&format!("j{number}")), waiting(&plan, &format!("j{}", (number + 1) % COUNT), None));
                looked_at += jobs.possible_members(&jobs.with_new_waits).len();
                assert_eq!(jobs.find_cycles().len(), if added == COUNT { COUNT } else { 0 });
            }
            assert!(looked_at < 15 * COUNT, "{looked_at} with a stride of {stride}");
            let error = jobs.cycle(&job("j7"), Origin::After(0)).unwrap().to_string();
            assert!(error.contains("(j7 -> j8 -> j9 -> j10 -> j11 -> 2995 more -> j7)"), "{error}");
        }
    }
}
