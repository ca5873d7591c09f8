//! Who lends a workspace to whom. Jobs do not see each other, so each publishes its side here after every turn.
//!
//! None of this is stored. A new leader has it all again from the jobs' specs and status, before any of them has a turn.

use std::collections::{BTreeMap, BTreeSet};

use super::status::borrowing::Lendable;
use gpujob_core::model::ids::{JobRef, JobUid};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct JobName {
    namespace: String,
    name: String,
}

impl JobName {
    fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

/// The side of one job that has a workspace.
#[derive(PartialEq)]
pub struct Side {
    pub lendable: Lendable,
    /// The job from which it still waits to borrow.
    pub waits_for: Option<String>,
    /// The job whose volume it may still use.
    pub uses_volume_of: Option<JobUid>,
    /// The job in whose workspace it has a live task.
    pub runs_at: Option<String>,
}

struct Entry {
    name: JobName,
    side: Side,
}

#[derive(Default)]
pub struct Loans {
    entries: BTreeMap<JobUid, Entry>,
    by_name: BTreeMap<JobName, JobUid>,
    /// Each pair is a lender and a borrower.
    waiting: BTreeSet<(JobName, JobUid)>,
    running: BTreeSet<(JobName, JobUid)>,
    using: BTreeSet<(JobUid, JobUid)>,
}

impl Loans {
    pub fn lendable_by_name(&self, namespace: &str, name: &str) -> Option<&Lendable> {
        self.lendable_of(self.by_name.get(&JobName::new(namespace, name))?)
    }

    pub fn lendable_of(&self, job: &JobUid) -> Option<&Lendable> {
        self.entries.get(job).map(|entry| &entry.side.lendable)
    }

    /// The name of a job that may still use this job's volume.
    pub fn user_of(&self, owner: &JobUid) -> Option<&str> {
        let user = self.users_of(owner).next()?;
        self.entries.get(user).map(|entry| entry.name.name.as_str())
    }

    /// The name of a job that has a live task in this job's workspace.
    pub fn running_borrower(&self, lender: &JobRef) -> Option<&str> {
        let name = JobName::new(&lender.namespace, &lender.name);
        let (found, borrower) = self.running.range((name.clone(), JobUid::new())..).next()?;
        if *found == name { Some(&self.entries.get(borrower)?.name.name) } else { None }
    }

    fn users_of(&self, owner: &JobUid) -> impl Iterator<Item = &JobUid> {
        let pairs = self.using.range((owner.clone(), JobUid::new())..);
        pairs.take_while(move |(lender, _)| lender == owner).map(|(_, user)| user)
    }

    fn waiting_for(&self, name: &JobName) -> impl Iterator<Item = &JobUid> {
        let pairs = self.waiting.range((name.clone(), JobUid::new())..);
        pairs.take_while(move |(lender, _)| lender == name).map(|(_, borrower)| borrower)
    }

    /// `None` is for a job that is gone or has no workspace. Returns the jobs that need a turn because of the change.
    pub fn publish(&mut self, job: &JobRef, side: Option<Side>) -> Vec<JobUid> {
        if self.entries.get(&job.uid).map(|entry| &entry.side) == side.as_ref() {
            return Vec::new();
        }
        let name = JobName::new(&job.namespace, &job.name);
        let before = self.remove(job);
        let mut affected = Vec::new();
        if before.as_ref().map(|side| &side.lendable) != side.as_ref().map(|side| &side.lendable) {
            affected.extend(self.waiting_for(&name).chain(self.users_of(&job.uid)).cloned());
        }
        if let Some(lender) = before.as_ref().and_then(|side| side.runs_at.as_ref()) {
            affected.extend(self.by_name.get(&JobName::new(&job.namespace, lender)).cloned());
        }
        affected.extend(before.and_then(|side| side.uses_volume_of));
        if let Some(side) = side {
            if let Some(lender) = &side.waits_for {
                self.waiting.insert((JobName::new(&job.namespace, lender), job.uid.clone()));
            }
            if let Some(lender) = &side.runs_at {
                self.running.insert((JobName::new(&job.namespace, lender), job.uid.clone()));
            }
            if let Some(owner) = &side.uses_volume_of {
                self.using.insert((owner.clone(), job.uid.clone()));
            }
            self.by_name.insert(name.clone(), job.uid.clone());
            self.entries.insert(job.uid.clone(), Entry { name, side });
        }
        affected
    }

    fn remove(&mut self, job: &JobRef) -> Option<Side> {
        let Entry { name, side } = self.entries.remove(&job.uid)?;
        // After a missed deletion, a new job of this name can be listed before the old one is known to be gone.
        if self.by_name.get(&name) == Some(&job.uid) {
            self.by_name.remove(&name);
        }
        if let Some(lender) = &side.waits_for {
            self.waiting.remove(&(JobName::new(&job.namespace, lender), job.uid.clone()));
        }
        if let Some(lender) = &side.runs_at {
            self.running.remove(&(JobName::new(&job.namespace, lender), job.uid.clone()));
        }
        if let Some(owner) = &side.uses_volume_of {
            self.using.remove(&(owner.clone(), job.uid.clone()));
        }
        Some(side)
    }
}
