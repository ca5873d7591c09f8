//! What the executor finds out about a task's GPUs. A step can forge all of this, as it can a `Report`.
//!
//! A **reading** is one answer of the vendor's tool about one GPU. A GPU is **idle** from one reading to the next if the
//! later one shows no utilization, no memory traffic and no change of the memory in use. Time without readings is
//! neither idle nor busy.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// While its GPUs are measured, a task sends a `Sample` at least this often.
pub const LONGEST_SAMPLE_PERIOD: Duration = Duration::from_secs(15);
/// The executor checks a stopped task's GPUs for no longer than this, since another step may be waiting for them.
pub const LONGEST_CHECK_AFTER_STOP: Duration = Duration::from_secs(3);
/// Where the `gpu/nvidia` isolator mounts the agent's driver in an image.
pub const DRIVER_LIBRARIES: [&str; 2] = ["/usr/local/nvidia/lib", "/usr/local/nvidia/lib64"];
/// As in `00000000:3B:00.0`.
const MAX_ADDRESS_LENGTH: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum GpuVendor {
    Nvidia,
    Amd,
}

/// The use of a task's GPUs since its program started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuTotals {
    /// The time that readings cover, summed over the GPUs.
    pub measured_millis: u64,
    /// The part of that time in which the GPU was idle.
    pub idle_millis: u64,
    /// Over the measured time.
    pub mean_utilization_percent: u32,
    /// The most memory that any one GPU has had in use.
    pub peak_memory_mib: Option<u64>,
    /// The size of that GPU's memory.
    pub total_memory_mib: Option<u64>,
    /// How many of the GPUs were idle at every reading.
    pub never_used: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuSample {
    pub totals: GpuTotals,
    /// For how long all the GPUs have been idle, up to now and without a gap in the readings. When a GPU gets busy or
    /// the readings stop, a sample with 0 is sent at once.
    pub all_idle_millis: u64,
}

/// The content of `sandbox::GPUS_FILE`, in JSON. The executor replaces the file after each round of readings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LiveGpus {
    /// The latest reading of each GPU. It is empty while there are no current readings.
    pub readings: Vec<GpuReading>,
    /// Why there are no readings, or why they have no utilization, as a clause.
    pub problem: Option<String>,
    /// `None` until utilization has been measured.
    pub sample: Option<GpuSample>,
}

/// A value is `None` if the tool does not give it, as for the utilization of a GPU in MIG mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuReading {
    pub utilization_percent: Option<u32>,
    /// The share of time in which memory was read or written. Video engines and copies show only here.
    pub memory_traffic_percent: Option<u32>,
    pub used_memory_mib: Option<u64>,
    pub total_memory_mib: Option<u64>,
}

/// What is wrong with a GPU of the task. `address` is the GPU's PCI address, and is empty if that is unknown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GpuFault {
    Missing { address: String },
    UncorrectedErrors { address: String, count: u64 },
    ForeignMemory { address: String, mebibytes: u64 },
}

impl GpuFault {
    /// A clause that other tenants may read, since a step can put nothing into it but numbers.
    pub fn describe(&self) -> String {
        match self {
            Self::Missing { address } => format!("{} is missing", gpu_at(address)),
            Self::UncorrectedErrors { address, count } => {
                let errors = if *count == 1 { "error" } else { "errors" };
                format!("{} has {count} uncorrected memory {errors}", gpu_at(address))
            }
            Self::ForeignMemory { address, mebibytes } => {
                format!("{} holds {mebibytes} MiB of another process's memory", gpu_at(address))
            }
        }
    }
}

fn gpu_at(address: &str) -> String {
    let is_plain = address.chars().all(|character| character.is_ascii_hexdigit() || ":.".contains(character));
    if is_plain && (1..=MAX_ADDRESS_LENGTH).contains(&address.len()) {
        format!("the GPU at {address}")
    } else {
        "a GPU".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_names_its_gpu_only_by_a_plain_address() {
        let missing = |address: &str| GpuFault::Missing { address: address.into() }.describe();
        assert_eq!(missing("00000000:3B:00.0"), "the GPU at 00000000:3B:00.0 is missing");
        for address in ["", "\x1b[2J", "call 555-0100", &"0".repeat(17)] {
            assert_eq!(missing(address), "a GPU is missing");
        }
    }
}
