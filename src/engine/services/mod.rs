//! Keeps the replicas of each GpuService running and published. A replica is a GpuJob, and is never edited.

mod backoff;
mod publisher;
mod replica;
mod report;
mod rollout;
mod service;

use std::collections::{BTreeMap, BTreeSet};

use self::service::Service;
use super::interface::JobView;
use gpujob_core::engine_io::Effect;
use gpujob_core::model::ids::JobUid;
use gpujob_core::model::objects::ServiceObject;
use gpujob_core::model::owners::Owners;
use gpujob_core::model::time::{Alarm, Uptime};
use gpujob_core::model::wakeups::Wakeups;
use gpujob_core::plan::policy::Policy;

#[derive(Default)]
pub struct Services {
    all: BTreeMap<JobUid, Service>,
    owners: Owners,
    wakeups: Wakeups<JobUid>,
}

impl Services {
    /// Takes in all GpuServices that exist.
    pub fn listed(&mut self, objects: Vec<ServiceObject>, policy: &Policy) {
        let uids: BTreeSet<&JobUid> = objects.iter().map(|object| &object.id.uid).collect();
        self.all.retain(|uid, _| uids.contains(uid));
        for object in objects {
            self.seen(object, policy);
        }
    }

    pub fn seen(&mut self, object: ServiceObject, policy: &Policy) {
        let uid = object.id.uid.clone();
        match self.all.get_mut(&uid) {
            Some(service) => service.update(object, policy),
            None => {
                self.all.insert(uid.clone(), Service::new(object, policy));
            }
        }
        self.change(&uid);
    }

    pub fn remove(&mut self, uid: &JobUid) {
        self.all.remove(uid);
    }

    pub fn job_changed(&mut self, job: &JobView) {
        self.owners.set(&job.id.uid, job.owner);
        if let Some(service) = job.owner.and_then(|owner| self.change(owner)) {
            service.job_seen(job);
        }
    }

    pub fn job_removed(&mut self, job: &JobView) {
        self.job_changed(job);
        self.owners.set(&job.id.uid, None);
    }

    pub fn wall_clock_set(&mut self) {
        for (uid, service) in &self.all {
            self.wakeups.set_at_latest(uid, service.earliest_turn());
        }
    }

    pub fn creation_refused(&mut self, uid: &JobUid, why: String, now: Uptime) {
        if let Some(service) = self.all.get_mut(uid) {
            service.creation_refused(why, now);
        }
    }

    pub fn published(&mut self, uid: &JobUid, result: Result<(), String>, now: Uptime) {
        if let Some(service) = self.change(uid) {
            service.published(result, now);
        }
    }

    /// Gives a service to be changed, and sees to it that it gets a turn afterwards.
    fn change(&mut self, uid: &JobUid) -> Option<&mut Service> {
        let service = self.all.get_mut(uid)?;
        self.wakeups.set_at_latest(uid, service.earliest_turn());
        Some(service)
    }

    pub fn advance<'a>(
        &mut self,
        view_of: impl Fn(&JobUid) -> Option<JobView<'a>>,
        effects: &mut Vec<Effect>,
        alarm: &mut Alarm,
    ) {
        for uid in self.wakeups.take_due(alarm.now.uptime) {
            let Some(service) = self.all.get_mut(&uid) else { continue };
            let mut own_alarm = Alarm::new(alarm.now);
            service.advance(self.owners.jobs_of(&uid).filter_map(&view_of).collect(), effects, &mut own_alarm);
            self.wakeups.set(&uid, own_alarm.next);
        }
        self.wakeups.set_alarm(alarm);
    }
}
