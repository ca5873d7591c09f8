//! Creates and removes the jobs of each GpuCronJob. A job is named after its time, so no time can get two.

mod cron;
mod health;

use std::collections::{BTreeMap, BTreeSet};

use self::cron::Cron;
use super::interface::JobView;
use gpujob_core::engine_io::Effect;
use gpujob_core::model::ids::JobUid;
use gpujob_core::model::objects::CronObject;
use gpujob_core::model::owners::Owners;
use gpujob_core::model::time::{Alarm, Moment, Uptime};
use gpujob_core::model::wakeups::Wakeups;
use gpujob_core::plan::policy::Policy;

#[derive(Default)]
pub struct Crons {
    all: BTreeMap<JobUid, Cron>,
    is_listed: bool,
    owners: Owners,
    wakeups: Wakeups<JobUid>,
}

impl Crons {
    /// Takes in all GpuCronJobs that exist.
    pub fn listed(&mut self, objects: Vec<CronObject>, policy: &Policy, now: Moment) {
        self.is_listed = true;
        let uids: BTreeSet<&JobUid> = objects.iter().map(|object| &object.id.uid).collect();
        self.all.retain(|uid, _| uids.contains(uid));
        for object in objects {
            self.seen(object, policy, now);
        }
    }

    pub fn seen(&mut self, object: CronObject, policy: &Policy, now: Moment) {
        let uid = object.id.uid.clone();
        self.wake(&uid);
        match self.all.get_mut(&uid) {
            Some(cron) => cron.update(object, policy, now),
            None => {
                self.all.insert(uid, Cron::new(object, policy, now));
            }
        }
    }

    pub fn remove(&mut self, uid: &JobUid) {
        self.all.remove(uid);
    }

    pub fn job_changed(&mut self, job: &JobView, now: Moment) {
        self.owners.set(&job.id.uid, job.owner);
        if let Some(owner) = job.owner
            && let Some(cron) = self.all.get_mut(owner)
            && cron.owns(job)
        {
            cron.job_changed(job, now);
            self.wake(owner);
        }
    }

    pub fn job_removed(&mut self, job: &JobView, now: Moment) {
        self.job_changed(job, now);
        self.owners.set(&job.id.uid, None);
    }

    pub fn wall_clock_set(&mut self) {
        for (uid, cron) in &mut self.all {
            cron.wall_clock_set();
            self.wakeups.set(uid, Some(Uptime::default()));
        }
    }

    fn wake(&mut self, uid: &JobUid) {
        self.wakeups.set(uid, Some(Uptime::default()));
    }

    pub fn creation_refused(&mut self, uid: &JobUid, why: String) {
        if let Some(cron) = self.all.get_mut(uid) {
            cron.creation_refused(why);
        }
    }

    /// Until its time is in its GpuCronJob's stored status, the job itself is the only record that it was created.
    pub fn allows_deletion(&self, job: &JobView) -> bool {
        let Some(owner) = job.owner else { return true };
        self.is_listed && self.all.get(owner).is_none_or(|cron| cron.has_stored_time_of(job))
    }

    pub fn advance<'a>(
        &mut self,
        view_of: impl Fn(&JobUid) -> Option<JobView<'a>>,
        effects: &mut Vec<Effect>,
        alarm: &mut Alarm,
    ) {
        for uid in self.wakeups.take_due(alarm.now.uptime) {
            let Some(cron) = self.all.get_mut(&uid) else { continue };
            let mut own_alarm = Alarm::new(alarm.now);
            if cron.needs_turn(&mut own_alarm) {
                let own_jobs = self.owners.jobs_of(&uid).filter_map(&view_of).filter(|job| cron.owns(job)).collect();
                cron.advance(own_jobs, effects, &mut own_alarm);
            }
            self.wakeups.set(&uid, own_alarm.next);
        }
        self.wakeups.set_alarm(alarm);
    }
}
