//! The API server: versioned objects, fenced writes, finalizers and a watch.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::paths::{Path, Paths};
use gpujob_core::api::{GpuJobSpec, JobStatus, StepStatus, decode_status, pack};
use gpujob_core::engine_io::{Change, Input, WriteError};
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::time::Moment;

#[derive(Default)]
pub struct Kube {
    pub jobs: BTreeMap<JobUid, JobObject>,
    pub watch: VecDeque<Input>,
    pub paths: Paths,
    version: u64,
}

/// The steps of a job that has ended, without what may still change since it had the status `ended`: an array that has
/// failed counts its last indexes once they are saved.
fn final_steps(status: &JobStatus, ended: &JobStatus) -> Vec<StepStatus> {
    let mut steps = status.steps.clone();
    for (step, before) in steps.iter_mut().zip(&ended.steps) {
        if before.array_size.is_some() && before.tasks_to_save().next().is_some() {
            let StepStatus { name, phase, reason, completion_time, .. } = std::mem::take(step);
            *step = StepStatus { name, phase, reason, completion_time, ..StepStatus::default() };
        }
    }
    steps
}

impl Kube {
    pub fn create(&mut self, uid: &str, spec: GpuJobSpec, now: Moment) {
        self.create_in("default", uid, spec, now);
    }

    pub fn create_in(&mut self, namespace: &str, uid: &str, spec: GpuJobSpec, now: Moment) {
        let job = JobRef { uid: uid.into(), namespace: namespace.into(), name: uid.into() };
        let status = Ok(JobStatus { observed_generation: -1, ..JobStatus::default() });
        let object = JobObject {
            job,
            version: 0,
            generation: 1,
            created: now,
            deleted: None,
            finalizers: Vec::new(),
            owner: None,
            healthy_when_running: false,
            spec: Ok(spec),
            status,
        };
        self.jobs.insert(uid.into(), object);
        self.change(uid, |_| {});
    }

    /// Takes in a job as another API server had stored it.
    pub fn restore(&mut self, object: JobObject) {
        let uid = object.job.uid.clone();
        self.jobs.insert(uid.clone(), object);
        self.change(&uid, |_| {});
    }

    pub fn change(&mut self, uid: &str, change: impl FnOnce(&mut JobObject)) -> Option<Box<JobObject>> {
        let job = self.jobs.get_mut(uid)?;
        change(job);
        self.version += 1;
        job.version = self.version;
        let job = Box::new(job.clone());
        if job.deleted.is_some() && job.finalizers.is_empty() {
            self.jobs.remove(uid);
            self.watch.push_back(Input::JobRemoved { uid: uid.into() });
        } else {
            self.watch.push_back(Input::JobSeen(job.clone()));
        }
        Some(job)
    }

    pub fn write(&mut self, uid: &str, version: u64, change: &Change) -> Result<Box<JobObject>, WriteError> {
        let job = self.jobs.get(uid).ok_or(WriteError::Unknown)?;
        if job.version != version {
            return Ok(Box::new(job.clone()));
        }
        let changed = match change {
            Change::Finalizers(all) => {
                let is_added = all.len() > job.finalizers.len();
                assert!(job.deleted.is_none() || !is_added, "a finalizer was added during deletion");
                self.change(uid, |job| job.finalizers.clone_from(all))
            }
            Change::Status(new) => {
                let old = job.status.as_ref().unwrap();
                assert!(new.launches >= old.launches, "the launch counter went back");
                if job.has_ended() {
                    assert_eq!(
                        (old.phase, final_steps(old, old), &old.completion_time),
                        (new.phase, final_steps(new, old), &new.completion_time),
                        "a final state changed by itself"
                    );
                }
                self.paths.status_stored(old, new);
                let stored = self.through_json(new);
                self.change(uid, |job| job.status = Ok(stored))
            }
        };
        changed.ok_or(WriteError::Unknown)
    }

    /// The engine recognises its own write by comparing statuses, so storing one must not change it.
    fn through_json(&mut self, status: &JobStatus) -> JobStatus {
        let packed = pack(status.clone());
        if packed.packed_tasks.is_some() {
            self.paths.reach(Path::PackedTasks);
        }
        let stored = decode_status(&serde_json::to_string(&packed).unwrap()).unwrap();
        assert_eq!(stored, *status, "a status changed by being stored");
        stored
    }

    pub fn check_owners(&self, mut uids: BTreeSet<JobUid>) -> Input {
        uids.retain(|uid| !self.jobs.contains_key(uid));
        Input::OwnersGone { uids }
    }

    pub fn list(&mut self) {
        let objects = self.jobs.values().map(|job| Input::JobSeen(Box::new(job.clone())));
        self.watch = objects.chain([Input::JobsListed { uids: self.jobs.keys().cloned().collect() }]).collect();
    }
}
