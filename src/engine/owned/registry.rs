//! Keeps the owners of one kind, and gives each a pass over its jobs when something has changed or its timer is due.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::interface::JobView;
use gpujob_core::api::Reason;
use gpujob_core::engine_io::{Effect, Notice};
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::objects::{Owner, OwnerKind};
use gpujob_core::model::time::{Alarm, Moment, Uptime, seconds};
use gpujob_core::model::wakeups::Wakeups;
use gpujob_core::plan::policy::Policy;

/// An owner repeats its effects this often, until the watch shows their result.
pub const REPEAT_PERIOD: Duration = seconds(2);
/// The condition type of an owner that has a `Fault`.
pub const STALLED: &str = "Stalled";

/// A problem that lasts until a person acts.
#[derive(Clone, PartialEq)]
pub struct Fault {
    pub reason: Reason,
    pub message: String,
}

/// A GpuCronJob or a GpuService.
pub trait JobOwner {
    const KIND: OwnerKind;
    /// The object as the watch delivers it.
    type Object;

    fn uid_of(object: &Self::Object) -> &JobUid;
    fn new(object: Self::Object, policy: &Policy, now: Moment) -> Self;
    fn update(&mut self, object: Self::Object, policy: &Policy, now: Moment);
    fn id(&self) -> &JobRef;
    fn own_job_changed(&mut self, job: &JobView, now: Moment);
    fn creation_refused(&mut self, why: String, now: Uptime);
    fn wall_clock_set(&mut self) {}
    /// After a change, the owner is woken no earlier than this.
    fn earliest_pass(&self) -> Uptime;
    fn needs_pass(&self, alarm: &mut Alarm) -> bool;
    fn run_pass(&mut self, own_jobs: Vec<JobView>, effects: &mut Vec<Effect>, alarm: &mut Alarm);

    /// A job of another namespace is never owned, since anyone can write any UID into an owner reference.
    fn owns(&self, job: &JobView) -> bool {
        job.owner == Some(&self.id().uid) && job.id.namespace == self.id().namespace
    }

    fn as_owner(&self) -> Owner {
        Owner { kind: Self::KIND, id: self.id().clone() }
    }

    fn warning(&self, reason: impl ToString, message: String) -> Effect {
        let notice = Notice { warning: true, reason: reason.to_string(), message };
        Effect::NotifyOwner { owner: self.as_owner(), notice }
    }
}

pub struct Registry<O> {
    all: BTreeMap<JobUid, O>,
    is_listed: bool,
    wakeups: Wakeups<JobUid>,
}

impl<O: JobOwner> Registry<O> {
    pub fn new() -> Self {
        Self { all: BTreeMap::new(), is_listed: false, wakeups: Wakeups::default() }
    }

    pub fn listed(&mut self, objects: Vec<O::Object>, policy: &Policy, now: Moment) {
        self.is_listed = true;
        let uids: BTreeSet<&JobUid> = objects.iter().map(O::uid_of).collect();
        self.all.retain(|uid, _| uids.contains(uid));
        for object in objects {
            self.seen(object, policy, now);
        }
    }

    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub fn seen(&mut self, object: O::Object, policy: &Policy, now: Moment) {
        let uid = O::uid_of(&object).clone();
        if let Some(owner) = self.change(&uid) {
            return owner.update(object, policy, now);
        }
        let owner = O::new(object, policy, now);
        self.wakeups.set_at_latest(&uid, owner.earliest_pass());
        self.all.insert(uid, owner);
    }

    pub fn remove(&mut self, uid: &JobUid) {
        self.all.remove(uid);
    }

    pub fn get(&self, uid: &JobUid) -> Option<&O> {
        self.all.get(uid)
    }

    /// Returns an owner for the caller to change, and schedules a pass for that owner.
    pub fn change(&mut self, uid: &JobUid) -> Option<&mut O> {
        let owner = self.all.get_mut(uid)?;
        self.wakeups.set_at_latest(uid, owner.earliest_pass());
        Some(owner)
    }

    pub fn job_changed(&mut self, job: &JobView, now: Moment) {
        if let Some(owner) = job.owner.and_then(|uid| self.change(uid))
            && owner.owns(job)
        {
            owner.own_job_changed(job, now);
        }
    }

    pub fn creation_refused(&mut self, uid: &JobUid, why: String, now: Uptime) {
        if let Some(owner) = self.all.get_mut(uid) {
            owner.creation_refused(why, now);
        }
    }

    pub fn wall_clock_set(&mut self) {
        for (uid, owner) in &mut self.all {
            owner.wall_clock_set();
            self.wakeups.set_at_latest(uid, owner.earliest_pass());
        }
    }

    /// `jobs_of` returns the jobs that name a UID as their owner.
    pub fn advance<'a>(
        &mut self,
        jobs_of: impl Fn(&JobUid) -> Vec<JobView<'a>>,
        effects: &mut Vec<Effect>,
        alarm: &mut Alarm,
    ) {
        for uid in self.wakeups.take_due(alarm.now.uptime) {
            let Some(owner) = self.all.get_mut(&uid) else { continue };
            let mut own_alarm = Alarm::new(alarm.now);
            if owner.needs_pass(&mut own_alarm) {
                let mut jobs = jobs_of(&uid);
                jobs.retain(|job| owner.owns(job));
                owner.run_pass(jobs, effects, &mut own_alarm);
            }
            self.wakeups.set(&uid, own_alarm.next);
        }
        self.wakeups.set_alarm(alarm);
    }
}
