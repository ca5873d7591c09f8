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

impl StepGpuUse {
    pub fn add_use(&mut self, used: &GpuUse) {
        self.replace_use(&GpuUse::default(), used);
    }

    /// Takes one task's `old` use out of the sum, and puts its `new` use in.
    pub fn replace_use(&mut self, old: &GpuUse, new: &GpuUse) {
        let replace =
            |total: u64, part_of: fn(&GpuUse) -> u64| total.saturating_sub(part_of(old)).saturating_add(part_of(new));
        self.utilization_percent_seconds = replace(self.utilization_percent_seconds, |used| {
            used.measured_seconds.saturating_mul(used.mean_utilization_percent.into())
        });
        let measured = self.measured.get_or_insert_default();
        measured.measured_seconds = replace(measured.measured_seconds, |used| used.measured_seconds);
        measured.idle_seconds = replace(measured.idle_seconds, |used| used.idle_seconds);
        measured.never_used = measured.never_used.saturating_sub(old.never_used).saturating_add(new.never_used);
        let mean = self.utilization_percent_seconds as f64 / measured.measured_seconds as f64;
        measured.mean_utilization_percent = (mean.round() as u32).min(100);
        if new.peak_memory_mib > measured.peak_memory_mib {
            measured.peak_memory_mib = new.peak_memory_mib;
            measured.total_memory_mib = new.total_memory_mib;
        }
    }
}
