//! Creates and deletes the jobs that GpuCronJobs and GpuServices own. These owners see only jobs, and nothing of Mesos.

mod cron;
mod registry;
mod service;

use self::cron::Cron;
use self::registry::Registry;
use self::service::Service;
use crate::interface::JobView;
use gpujob_core::engine_io::Effect;
use gpujob_core::model::ids::JobUid;
use gpujob_core::model::owners::Owners;
use gpujob_core::model::time::{Alarm, Moment, Uptime};

pub struct Owned {
    pub crons: Registry<Cron>,
    pub services: Registry<Service>,
    owners: Owners,
}

impl Owned {
    pub fn new() -> Self {
        Self { crons: Registry::new(), services: Registry::new(), owners: Owners::default() }
    }

    pub fn job_changed(&mut self, job: &JobView, now: Moment) {
        self.owners.set(&job.id.uid, job.owner);
        self.crons.job_changed(job, now);
        self.services.job_changed(job, now);
    }

    pub fn job_removed(&mut self, job: &JobView, now: Moment) {
        self.job_changed(job, now);
        self.owners.set(&job.id.uid, None);
    }

    pub fn creation_refused(&mut self, owner: &JobUid, why: String, now: Uptime) {
        self.crons.creation_refused(owner, why.clone(), now);
        self.services.creation_refused(owner, why, now);
    }

    pub fn published(&mut self, service: &JobUid, result: Result<(), String>, now: Uptime) {
        if let Some(service) = self.services.change(service) {
            service.publisher.answered(result, now);
        }
    }

    pub fn wall_clock_set(&mut self) {
        self.crons.wall_clock_set();
        self.services.wall_clock_set();
    }

    /// A GpuCronJob's job may be deleted only once its scheduled time is in the GpuCronJob's stored status. Until then the
    /// job is the only record of the run, and a new leader would start that run again.
    pub fn allows_deletion(&self, job: &JobView) -> bool {
        let Some(owner) = job.owner else { return true };
        self.crons.is_listed() && self.crons.get(owner).is_none_or(|cron| cron.has_stored_time_of(job))
    }

    pub fn advance<'a>(
        &mut self,
        view_of: impl Fn(&JobUid) -> Option<JobView<'a>>,
        effects: &mut Vec<Effect>,
        alarm: &mut Alarm,
    ) {
        let jobs_of = |owner: &JobUid| self.owners.jobs_of(owner).filter_map(&view_of).collect();
        self.crons.advance(jobs_of, effects, alarm);
        self.services.advance(jobs_of, effects, alarm);
    }
}
