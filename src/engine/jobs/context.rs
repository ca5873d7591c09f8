//! What a job may read of the engine, and where it puts what it wants done.

use crate::engine::config::Config;
use crate::engine::interface::{Evidence, GpuTime, Promises, ReadRequest};
use crate::engine::io::Effect;
use crate::engine::readiness::Readiness;
use crate::engine::tenants::Tenants;
use crate::model::time::Now;

pub struct Context<'a> {
    pub now: Now,
    pub config: &'a Config,
    pub readiness: &'a Readiness,
    pub promises: &'a dyn Promises,
    pub tenants: &'a mut Tenants,
    pub effects: &'a mut Vec<Effect>,
    pub reads: &'a mut Vec<ReadRequest>,
    pub gpu_times: &'a mut Vec<GpuTime>,
    pub evidence: &'a mut Vec<Evidence>,
}
