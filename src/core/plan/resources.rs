//! Parses a step's `resources` into amounts.

use crate::api::quantity::Size;
use crate::api::{FieldError, MAX_GPUS, Resources};
use crate::model::amounts::{Amounts, CustomAmounts, ResourceKind};

const DEFAULT_CPU_MILLIS: u64 = 1000;
const DEFAULT_MEMORY_MIB: u64 = 1024;
const MAX_CUSTOM_NAME_BYTES: usize = 253;
/// Mesos's names for its standard resources, which a step cannot ask for as custom ones.
const STANDARD_NAMES: [&str; 5] = ["cpus", "mem", "disk", "gpus", "ports"];

pub struct StepResources {
    /// The standard resources that the step needs from an offer.
    pub need: Amounts,
    pub custom: CustomAmounts,
    pub shared_memory_mib: Option<u64>,
}

/// `path` is the path of the step, or of the defaults.
pub fn parse(path: &str, resources: &Resources) -> Result<StepResources, FieldError> {
    let field = |name: &str| format!("{path}.resources.{name}");
    let cpu_millis = match &resources.cpu {
        Some(cpu) => cpu.millis().map_err(|problem| FieldError::new(field("cpu"), problem))?,
        None => DEFAULT_CPU_MILLIS,
    };
    let gpus = resources.gpu.unwrap_or(0);
    if gpus > MAX_GPUS {
        return Err(FieldError::new(field("gpu"), format!("must be a whole number from 0 to {MAX_GPUS}")));
    }
    let memory_mib = mebibytes(&field("memory"), &resources.memory)?.unwrap_or(DEFAULT_MEMORY_MIB);
    let disk_mib = mebibytes(&field("disk"), &resources.disk)?.unwrap_or(0);
    let shared_memory_mib = mebibytes(&field("sharedMemory"), &resources.shared_memory)?;
    let need = Amounts::default()
        .with(ResourceKind::Cpu, cpu_millis)
        .with(ResourceKind::Gpu, u64::from(gpus) * 1000)
        .with(ResourceKind::Memory, memory_mib * 1000)
        .with(ResourceKind::Disk, disk_mib * 1000);
    Ok(StepResources { need, custom: parse_custom(path, resources)?, shared_memory_mib })
}

pub fn mebibytes(field: &str, size: &Option<Size>) -> Result<Option<u64>, FieldError> {
    let Some(size) = size else { return Ok(None) };
    let mebibytes = size.mebibytes().map_err(|problem| FieldError::new(field, problem))?;
    Ok(Some(mebibytes))
}

fn parse_custom(path: &str, resources: &Resources) -> Result<CustomAmounts, FieldError> {
    let mut custom = CustomAmounts::new();
    for (name, amount) in resources.custom.iter().flatten() {
        if name.len() > MAX_CUSTOM_NAME_BYTES {
            let message =
                format!("has a name of more than {MAX_CUSTOM_NAME_BYTES} bytes; use the one that the agents have");
            return Err(FieldError::new(format!("{path}.resources.custom"), message));
        }
        let field = format!("{path}.resources.custom.{name}");
        if STANDARD_NAMES.contains(&name.as_str()) {
            return Err(FieldError::new(field, "is not custom; use cpu, memory, disk or gpu"));
        }
        let millis = amount.millis().map_err(|problem| FieldError::new(field, problem))?;
        if millis > 0 {
            custom.insert(name.clone(), millis);
        }
    }
    Ok(custom)
}
