//! Turns a GpuQuota's spec into amounts.

use super::settings::mebibytes;
use crate::api::quantity::Cpu;
use crate::api::{FieldError, GpuQuotaSpec, InField};
use crate::model::amounts::{Amounts, Gpus, ResourceKind};
use crate::model::objects::QuotaObject;

pub const CAPPED: [ResourceKind; 3] = [ResourceKind::Gpu, ResourceKind::Cpu, ResourceKind::Memory];
const NO_CAP: u64 = u64::MAX;

/// Takes `QuotaObject::spec` and passes on its decoding error, so that callers have one error to report.
pub fn caps(spec: &Result<GpuQuotaSpec, String>) -> Result<Amounts, FieldError> {
    let spec = spec.as_ref().map_err(FieldError::without_path)?;
    let gpu = spec.gpu.map_or(Gpus::MAX, Gpus::from_whole);
    let cpu = spec.cpu.as_ref().map_or(Ok(NO_CAP), Cpu::millis).in_field("spec.cpu")?;
    let memory = mebibytes("spec.memory", &spec.memory)?.map_or(NO_CAP, |mib| mib * 1000);
    storage_bytes(spec)?;
    Ok(Amounts::default().with_gpus(gpu).with(ResourceKind::Cpu, cpu).with(ResourceKind::Memory, memory))
}

pub fn storage_bytes(spec: &GpuQuotaSpec) -> Result<Option<u64>, FieldError> {
    Ok(mebibytes("spec.storage", &spec.storage)?.map(|mib| mib.saturating_mul(1 << 20)))
}

/// The lowest `spec.storage`. A value that cannot be read sets no limit, since it already keeps all steps from starting.
pub fn lowest_storage(quotas: &[QuotaObject]) -> Option<u64> {
    quotas.iter().filter_map(|quota| storage_bytes(quota.spec.as_ref().ok()?).ok().flatten()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_storage_holds_and_a_bad_value_names_its_field() {
        let quotas = ["2Ti", "3Gi", "lots"].map(|storage| QuotaObject {
            namespace: "a".into(),
            name: storage.into(),
            spec: Ok(serde_json::from_value(serde_json::json!({"storage": storage})).unwrap()),
            status: None,
        });
        assert_eq!(lowest_storage(&quotas), Some(3 << 30));
        assert!(caps(&quotas[2].spec).unwrap_err().to_string().starts_with("spec.storage"));
    }
}
