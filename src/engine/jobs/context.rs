//! The engine's state that a job may read, and the lists that collect the job's requests.

use crate::config::Config;
use crate::interface::{BadGpuReport, Evidence, GpuTime, ReadRequest, ReservationTimes};
use crate::readiness::Readiness;
use crate::tenants::Tenants;
use gpujob_core::engine_io::{Effect, Notice};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::time::Now;

pub struct Context<'a> {
    pub now: Now,
    pub config: &'a Config,
    pub readiness: &'a Readiness,
    pub promises: &'a dyn ReservationTimes,
    pub tenants: &'a mut Tenants,
    pub effects: &'a mut Vec<Effect>,
    pub reads: &'a mut Vec<ReadRequest>,
    pub gpu_times: &'a mut Vec<GpuTime>,
    pub evidence: &'a mut Vec<Evidence>,
    pub bad_gpus: &'a mut Vec<BadGpuReport>,
}

impl Context<'_> {
    pub fn inform(&mut self, job: &JobRef, reason: &str, message: String) {
        let notice = Notice { warning: false, reason: reason.into(), message };
        self.effects.push(Effect::Notify { job: job.clone(), notice });
    }
}
