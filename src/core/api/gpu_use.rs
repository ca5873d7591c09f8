//! How well GPUs were used, as status has it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

/// What was measured of the use of GPUs. Time that was not measured counts neither as busy nor as idle.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuUse {
    /// GPUs multiplied by the seconds for which they were measured.
    pub measured_seconds: u64,
    /// GPUs multiplied by the seconds for which they were measured and idle.
    pub idle_seconds: u64,
    /// The mean utilization of the GPUs over the measured time.
    pub mean_utilization_percent: u32,
    /// The most memory that any one GPU has had in use.
    #[serde(rename = "peakMemoryMiB")]
    pub peak_memory_mib: Option<u64>,
    /// The size of that GPU's memory.
    #[serde(rename = "totalMemoryMiB")]
    pub total_memory_mib: Option<u64>,
    /// How many of the GPUs were never used.
    pub never_used: u32,
}

/// The sum over a step's ended tasks that had GPUs. An array keeps no record of its finished indexes, so this is all
/// that remains of them.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct StepGpuUse {
    /// How many such tasks have run their program.
    pub tasks: u32,
    /// Their GPUs, added up.
    pub gpus: u64,
    /// GPUs multiplied by the seconds for which their programs ran.
    pub held_seconds: u64,
    /// Unset if none was measured. Its neverUsed is added up over the tasks.
    pub measured: Option<GpuUse>,
    /// Each task's measuredSeconds multiplied by its mean utilization, added up. This keeps the step's mean exact.
    pub utilization_percent_seconds: u64,
}
