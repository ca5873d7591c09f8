//! Owns the jobs, and knows which of them need a turn.
//!
//! `job` joins the folders. Each may import only those after it: `store`, `edits`, `steps`, `other_jobs`, `attempts`,
//! `summary`, `workspace`.

mod attempts;
mod context;
mod edits;
mod equal_work;
mod job;
mod other_jobs;
mod spec;
mod steps;
mod store;
mod summary;
#[cfg(test)]
mod testing;
mod workspace;

pub use self::context::Context;
pub use self::edits::preview;
pub use self::equal_work::EqualWork;
pub use self::job::Job;
pub use self::store::standing::standing;
pub use self::store::writer::Source;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::other_jobs::OtherJobs;
use self::store::pacing::WriteSlots;
use self::workspace::borrowing::Loans;
use crate::interface::{Explained, Explanation, StepRequest, Turn};
use gpujob_core::api::JobStatus;
use gpujob_core::engine_io::{Lineage, Update, WriteError};
use gpujob_core::model::ids::{AgentId, JobUid, StepKey, TaskAddress, VolumeId};
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::report::Sample;
use gpujob_core::model::time::{Alarm, Jump, Moment, Uptime};
use gpujob_core::model::wakeups::Wakeups;
use gpujob_core::plan::{Plan, StepPlan};

/// A job's turn looks at all of its tasks, so an array's updates are gathered for this long and share one turn.
const GATHERING_TIME: Duration = Duration::from_millis(20);
const SAMPLE_GATHERING_TIME: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Jobs {
    all: BTreeMap<JobUid, Box<Job>>,
    /// The first full list has ended, so a job that is not here does not exist.
    is_listed: bool,
    /// The jobs that need a turn in the next `advance`.
    changed: BTreeSet<JobUid>,
    /// The jobs whose turn is delayed by `GATHERING_TIME`, to collect more updates.
    gathering: BTreeSet<JobUid>,
    wakeups: Wakeups<JobUid>,
    write_slots: WriteSlots,
    loans: Loans,
    other_jobs: OtherJobs,
}

impl Jobs {
    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    /// Ends a full list of jobs. Returns the known jobs that the list lacked, which are gone.
    pub fn list_ended(&mut self, listed: &BTreeSet<JobUid>) -> Vec<JobUid> {
        self.is_listed = true;
        self.all.keys().filter(|uid| !listed.contains(*uid)).cloned().collect()
    }

    pub fn get(&self, uid: &str) -> Option<&Job> {
        self.all.get(uid).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Job> {
        self.all.values().map(Box::as_ref)
    }

    /// Gives a job to be changed, and marks it as needing a turn.
    pub fn change(&mut self, uid: &str) -> Option<&mut Job> {
        let job = self.all.get_mut(uid)?;
        self.changed.insert(job.id().uid.clone());
        Some(job)
    }

    pub fn change_all(&mut self) {
        self.changed.extend(self.all.keys().cloned());
    }

    pub fn seen(&mut self, object: JobObject, context: &mut Context) {
        let uid = object.job.uid.clone();
        if let Some(job) = self.change(&uid) {
            job.observe(object, Source::Watch, context);
        } else {
            self.all.insert(uid.clone(), Box::new(Job::new(object, context)));
            self.changed.insert(uid.clone());
        }
        self.publish(&uid);
    }

    /// Tells the other jobs what they can see of this one, and marks those that then need a turn.
    fn publish(&mut self, uid: &JobUid) {
        if let Some(job) = self.all.get(uid) {
            self.changed.extend(self.loans.publish(job.id(), job.loan_record()));
            self.changed.extend(self.other_jobs.publish(job.id(), job.public_record()));
        }
    }

    /// Whether another job may still use the volume of an `owner` that is gone. That can be a borrower, if the owner's
    /// finalizer was removed by force. Or it is the same job under a new UID, after a restore from a backup.
    pub fn is_volume_used_by_another(&self, owner: &JobUid) -> bool {
        self.loans.user_of(owner).is_some() || self.iter().filter_map(Job::volume_id).any(|volume| volume.uid == *owner)
    }

    pub fn written(&mut self, uid: &JobUid, result: Result<Box<JobObject>, WriteError>, context: &mut Context) {
        self.write_slots.free(uid);
        if let Some(job) = self.change(uid) {
            job.written(result, context);
        }
        self.publish(uid);
    }

    pub fn task_updated(&mut self, uid: JobUid, update: &Update, context: &mut Context) {
        let Some(job) = self.all.get_mut(&uid) else { return };
        job.task_updated(update, context);
        if job.can_gather_updates() {
            self.wakeups.set_at_latest(&uid, context.now.uptime + GATHERING_TIME);
            self.gathering.insert(uid);
        } else {
            self.changed.insert(uid);
        }
    }

    /// Gives the jobs with gathered updates their turn now, since a round must know what each job wants and holds.
    pub fn end_gathering(&mut self) {
        self.changed.extend(std::mem::take(&mut self.gathering));
    }

    pub fn remove(&mut self, uid: &JobUid) -> Option<Box<Job>> {
        self.gathering.remove(uid);
        self.wakeups.cancel(uid);
        let job = self.all.remove(uid)?;
        self.changed.extend(self.loans.publish(job.id(), None));
        self.changed.extend(self.other_jobs.remove(job.id()));
        Some(job)
    }

    pub fn connection_changed(&mut self) {
        for job in self.all.values_mut() {
            job.connection_changed();
        }
        self.change_all();
    }

    pub fn wall_clock_set(&mut self, jump: Jump, now: Moment) {
        for job in self.all.values_mut() {
            job.wall_clock_set(jump, now);
        }
        self.change_all();
    }

    /// Returns whether the step's message is now about its present demand.
    pub fn explain_wait(&mut self, key: &StepKey, explanation: Explanation) -> bool {
        let Some(job) = self.all.get_mut(&key.job) else { return false };
        let explained = job.explain_wait(&key.step, explanation);
        if explained == Explained::Anew {
            self.changed.insert(key.job.clone());
        }
        explained != Explained::No
    }

    pub fn volume_seen(&mut self, id: &VolumeId, agent_id: &AgentId) {
        if self.all.get_mut(&id.uid).is_some_and(|job| job.volume_seen(id, agent_id)) {
            self.changed.insert(id.uid.clone());
        }
    }

    /// The namespace and the steps of each job that has launched a task. Jobs that run come first, and then the oldest.
    pub fn launched_steps(&self) -> impl Iterator<Item = (&str, &StepPlan)> {
        let mut jobs: Vec<(&Job, &Plan)> = self.iter().filter_map(|job| Some((job, job.launched_plan()?))).collect();
        jobs.sort_by_cached_key(|(job, _)| (job.usage().tasks.is_empty(), job.queue_position().created));
        jobs.into_iter().flat_map(|(job, plan)| plan.steps.iter().map(|step| (job.id().namespace.as_str(), &**step)))
    }

    /// A sample gives its job a turn at once only to save a task from being reclaimed. So a flood of samples costs only
    /// a few turns a second.
    pub fn sampled(&mut self, task: &TaskAddress, sample: Sample, context: &mut Context) {
        let Some(job) = task.task_id.job().and_then(|uid| self.all.get_mut(uid)) else { return };
        match job.sampled(task, sample, context) {
            Turn::NotNeeded => {}
            Turn::Soon => self.wakeups.set_at_latest(&job.id().uid, context.now.uptime + SAMPLE_GATHERING_TIME),
            Turn::AtOnce => {
                self.changed.insert(job.id().uid.clone());
            }
        }
    }

    pub fn idle_gpus_by_namespace(&self, now: Uptime) -> BTreeMap<String, u64> {
        let mut by_namespace = BTreeMap::new();
        for job in self.iter() {
            if let Some(gpus) = job.idle_gpus(now) {
                *by_namespace.entry(job.id().namespace.clone()).or_default() += gpus;
            }
        }
        by_namespace
    }

    /// Marks the jobs whose deadline has come, or for which a write slot has become free.
    pub fn wake(&mut self, now: Uptime) {
        self.changed.extend(self.wakeups.take_due(now));
        self.changed.extend(self.write_slots.next_jobs());
    }

    pub fn changed(&self) -> Vec<JobUid> {
        self.changed.iter().cloned().collect()
    }

    /// Takes the changed jobs, each once. Those among `first` come first, in that order.
    pub fn take_changed(&mut self, mut first: Vec<JobUid>) -> Vec<JobUid> {
        // The first part of the turn has published what the jobs wait for, so the second part can fail a cycle.
        self.changed.extend(self.other_jobs.find_cycles());
        first.retain(|uid| self.changed.remove(uid));
        first.extend(std::mem::take(&mut self.changed));
        first
    }

    /// The first part of a job's turn. Returns what the job's steps ask of the scheduler.
    pub fn progress(&mut self, uid: &JobUid, context: &mut Context) -> Option<Vec<StepRequest>> {
        // This alarm is dropped, since `progress_and_act` runs `progress` again and sets the timers.
        let mut unused = Alarm::new(context.now);
        let requests = self.all.get_mut(uid)?.progress(&self.loans, &self.other_jobs, context, &mut unused);
        self.publish(uid);
        Some(requests)
    }

    /// The second part of a job's turn, which also talks to Mesos and writes. The tasks to ask Mesos about are added to
    /// `reconcile`.
    pub fn progress_and_act(
        &mut self,
        uid: &JobUid,
        reconcile: &mut Vec<TaskAddress>,
        context: &mut Context,
    ) -> Option<Acted> {
        let job = self.all.get_mut(uid)?;
        let mut alarm = Alarm::new(context.now);
        let requests = job.progress(&self.loans, &self.other_jobs, context, &mut alarm);
        job.supervise(reconcile, context, &mut alarm);
        job.store(&self.loans, &mut self.write_slots, context, &mut alarm);
        let is_due_for_deletion = job.is_due_for_deletion(&mut alarm);
        self.gathering.remove(uid);
        self.wakeups.set(uid, alarm.next);
        self.publish(uid);
        Some(Acted { requests, is_due_for_deletion })
    }

    pub fn set_alarm(&self, alarm: &mut Alarm) {
        // A job that is still in `changed` needs a turn at once. One job's turn can add another, such as its borrower.
        let has_work = !self.changed.is_empty() || self.other_jobs.has_new_waits();
        if self.is_listed && (self.write_slots.can_serve_a_waiting_job() || has_work) {
            alarm.set_for_now();
        }
        self.wakeups.set_alarm(alarm);
    }

    /// Gives `None` until the first list has ended.
    pub fn lineage(&self) -> Option<Lineage> {
        if !self.is_listed {
            return None;
        }
        let live_tasks = self.iter().filter_map(Job::status).flat_map(JobStatus::live_tasks);
        let newest = live_tasks.max_by_key(|task| &task.launch_time);
        Some(Lineage {
            framework_id: newest.map(|task| task.framework_id.clone()),
            installation: self.iter().find_map(Job::volume_id).map(|id| id.installation),
        })
    }
}

pub struct Acted {
    pub requests: Vec<StepRequest>,
    pub is_due_for_deletion: bool,
}
