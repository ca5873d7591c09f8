//! Which jobs name which GpuCronJob or GpuService as their owner.

use std::collections::{BTreeMap, BTreeSet};

use super::ids::JobUid;

#[derive(Default)]
pub struct Owners {
    owner_by_job: BTreeMap<JobUid, JobUid>,
    /// No set is empty.
    jobs_by_owner: BTreeMap<JobUid, BTreeSet<JobUid>>,
}

impl Owners {
    pub fn set(&mut self, job: &JobUid, owner: Option<&JobUid>) {
        if self.owner_by_job.get(job) == owner {
            return;
        }
        if let Some(former) = self.owner_by_job.remove(job)
            && let Some(jobs) = self.jobs_by_owner.get_mut(&former)
        {
            jobs.remove(job);
            if jobs.is_empty() {
                self.jobs_by_owner.remove(&former);
            }
        }
        if let Some(owner) = owner {
            self.owner_by_job.insert(job.clone(), owner.clone());
            self.jobs_by_owner.entry(owner.clone()).or_default().insert(job.clone());
        }
    }

    pub fn jobs_of(&self, owner: &JobUid) -> impl Iterator<Item = &JobUid> {
        self.jobs_by_owner.get(owner).into_iter().flatten()
    }
}
