//! The engine's state that a job may read, and the lists that collect the job's requests.

use super::equal_work::EqualWork;
use crate::config::Config;
use crate::interface::{BadGpuReport, Evidence, GpuTime, IdleTime, MeasuredTime, ReadRequest, ReservationTimes};
use crate::readiness::Readiness;
use crate::tenants::Tenants;
use gpujob_core::engine_io::{Effect, Measurement, Notice};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::time::Now;

pub struct Context<'a> {
    pub now: Now,
    pub config: &'a Config,
    pub readiness: &'a Readiness,
    pub promises: &'a dyn ReservationTimes,
    pub tenants: &'a mut Tenants,
    pub equal_work: &'a mut EqualWork,
    pub effects: &'a mut Vec<Effect>,
    pub reads: &'a mut Vec<ReadRequest>,
    pub gpu_times: &'a mut Vec<GpuTime>,
    pub idle_times: &'a mut Vec<IdleTime>,
    pub evidence: &'a mut Vec<Evidence>,
    pub bad_gpus: &'a mut Vec<BadGpuReport>,
}

impl Context<'_> {
    /// Passes the time on to the metrics and the history.
    pub fn count_measured(&mut self, job: &JobRef, time: MeasuredTime) {
        let MeasuredTime { agent_id, measured_seconds, idle_seconds } = time;
        if idle_seconds > 0 {
            self.idle_times.push(IdleTime { namespace: job.namespace.clone(), agent_id, gpu_seconds: idle_seconds });
        }
        let namespace = job.namespace.clone();
        self.effects.push(Effect::Measure(Measurement::GpusMeasured { namespace, measured_seconds, idle_seconds }));
    }

    pub fn inform(&mut self, job: &JobRef, reason: &str, message: String) {
        let notice = Notice { warning: false, reason: reason.into(), message };
        self.effects.push(Effect::Notify { job: job.clone(), notice });
    }
}
