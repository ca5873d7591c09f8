//! Turns a GpuQuota's spec into amounts.

use super::settings::mebibytes;
use crate::api::quantity::Cpu;
use crate::api::{FieldError, GpuQuotaSpec, InField};
use crate::model::amounts::{Amounts, Gpus, ResourceKind};

pub const CAPPED: [ResourceKind; 3] = [ResourceKind::Gpu, ResourceKind::Cpu, ResourceKind::Memory];
const NO_CAP: u64 = u64::MAX;

/// Takes `QuotaObject::spec` and passes on its decoding error, so that callers have one error to report.
pub fn caps(spec: &Result<GpuQuotaSpec, String>) -> Result<Amounts, FieldError> {
    let spec = spec.as_ref().map_err(FieldError::without_path)?;
    let gpu = spec.gpu.map_or(Gpus::MAX, Gpus::from_whole);
    let cpu = spec.cpu.as_ref().map_or(Ok(NO_CAP), Cpu::millis).in_field("spec.cpu")?;
    let memory = mebibytes("spec.memory", &spec.memory)?.map_or(NO_CAP, |mib| mib * 1000);
    spec.storage_bytes()?;
    Ok(Amounts::default().with_gpus(gpu).with(ResourceKind::Cpu, cpu).with(ResourceKind::Memory, memory))
}
