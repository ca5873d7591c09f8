//! Decides from one answer of the vendor's tool whether a GPU is bad. Whatever is unclear is no fault.

use super::table::{Row, Table};
use gpujob_contract::gpu::GpuFault;
use gpujob_contract::text;

/// Memory counts as another process's only above both of these, since the driver and a display take some.
const OWN_USE_OF_DRIVER_MIB: u64 = 1024;
const OWN_USE_OF_DRIVER_PERCENT: u64 = 10;
/// `nvidia-smi` says these of a GPU that has fallen off the bus, and of one that is not there.
const NO_HANDLE: &str = "Unable to determine the device handle for ";
const NO_DEVICES: &str = "No devices were found";

/// What the tool has printed, on both streams.
pub struct Listing {
    pub text: String,
    pub has_succeeded: bool,
}

pub struct Finding {
    pub fault: Option<GpuFault>,
    /// The tool's numbers for the task's GPUs, or else why those cannot be measured.
    pub ids: Result<Vec<u32>, String>,
}

impl Finding {
    pub fn unknown(problem: String) -> Self {
        Self { fault: None, ids: Err(problem) }
    }

    fn missing(address: &str) -> Self {
        let fault = GpuFault::Missing { address: address.into() };
        Self { ids: Err(fault.describe()), fault: Some(fault) }
    }
}

/// `count` is the number of the task's GPUs. The error of `listing` says why the tool has not answered.
pub fn judge(listing: Result<Listing, String>, count: usize, must_be_empty: bool) -> Finding {
    let Listing { text, has_succeeded } = match listing {
        Ok(listing) => listing,
        Err(problem) => return Finding::unknown(problem),
    };
    let mut table = Table::default();
    let rows = Vec::from_iter(text.lines().filter_map(|line| table.read(line.as_bytes())));
    if rows.len() > count {
        let problem = "the task can see other GPUs than its own; `gpujob doctor` says how to fence them";
        return Finding::unknown(problem.into());
    }
    if rows.len() == count {
        let fault = rows.iter().find_map(|row| fault_of(row, must_be_empty));
        return Finding { fault, ids: Ok(rows.iter().map(|row| row.id).collect()) };
    }
    if let Some((_, rest)) = text.split_once(NO_HANDLE) {
        return Finding::missing(address_in(rest));
    }
    if text.contains(NO_DEVICES) || has_succeeded && table.has_header() {
        return Finding::missing("");
    }
    let words = text.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("nothing");
    Finding::unknown(format!("the GPUs' tool has failed, and printed {}", text::line(words)))
}

fn fault_of(row: &Row, must_be_empty: bool) -> Option<GpuFault> {
    let address = row.address.clone();
    if row.is_lost {
        return Some(GpuFault::Missing { address });
    }
    if row.uncorrected_errors > 0 {
        return Some(GpuFault::UncorrectedErrors { address, count: row.uncorrected_errors });
    }
    // The other instances of a GPU in MIG mode are other people's by right.
    if !must_be_empty || row.is_in_mig_mode {
        return None;
    }
    let mebibytes = row.reading.used_memory_mib?;
    let own_use = OWN_USE_OF_DRIVER_MIB.max(row.reading.total_memory_mib? / 100 * OWN_USE_OF_DRIVER_PERCENT);
    (mebibytes > own_use).then_some(GpuFault::ForeignMemory { address, mebibytes })
}

/// The message goes on with `GPU 0000:3B:00.0: why`, with the same and no space, or with `GPU1: 0000:3B:00.0: why`.
fn address_in(rest_of_message: &str) -> &str {
    let rest_of_message = rest_of_message.trim_start_matches("GPU").trim_start_matches("gpu");
    let mut words = rest_of_message.split_whitespace().take(2).map(|word| word.trim_end_matches(':'));
    words.find(|word| word.contains(':')).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "index, pci.bus_id, utilization.gpu [%], memory.used [MiB], memory.total [MiB], \
                          ecc.errors.uncorrected.volatile.total, mig.mode.current\n";

    fn finding(text: &str, has_succeeded: bool, must_be_empty: bool) -> Finding {
        judge(Ok(Listing { text: text.replace("HEADER\n", HEADER), has_succeeded }), 1, must_be_empty)
    }

    #[test]
    fn a_gpu_is_bad_if_it_is_missing_has_errors_or_holds_much_memory() {
        let lost = "the GPU at 0000:3B:00.0 is missing";
        for (text, has_succeeded, fault) in [
            ("Unable to determine the device handle for GPU 0000:3B:00.0: GPU is lost.  Reboot", false, lost),
            ("Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error", false, lost),
            ("Unable to determine the device handle for gpu 0000:3B:00.0: Unknown Error", false, lost),
            ("Unable to determine the device handle for GPU1: 0000:3B:00.0: Unknown Error", false, lost),
            ("HEADER\n0, 0000:3B:00.0, [GPU requires reset], 0, 81559, 0, Disabled", true, lost),
            ("No devices were found", false, "a GPU is missing"),
            ("HEADER\n", true, "a GPU is missing"),
            ("HEADER\n0, 3B, 0, 0, 81559, 2, Disabled", true, "the GPU at 3B has 2 uncorrected memory errors"),
            (
                "HEADER\n0, 3B, 0, 9000, 81559, [N/A], [N/A]",
                true,
                "the GPU at 3B holds 9000 MiB of another process's memory",
            ),
        ] {
            assert_eq!(finding(text, has_succeeded, true).fault.map(|fault| fault.describe()).unwrap(), fault);
        }
    }

    #[test]
    fn what_is_unclear_or_another_tasks_is_no_fault() {
        for (text, has_succeeded, can_be_measured) in [
            ("HEADER\n0, 3B, 100, 8000, 81559, 0, Disabled", true, true),
            ("HEADER\n0, 3B, 3, 900, 4096, [N/A], [N/A]", true, true),
            ("HEADER\n0, 3B, [N/A], 40000, 81559, 0, Enabled", true, true),
            (
                "Unable to determine the device handle for GPU0: 0000:1A:00.0: x\nHEADER\n1, 3B, 0, 0, 9, 0, x",
                false,
                true,
            ),
            ("HEADER\n0, 3B, 0, 80000, 81559, 7, Disabled\n1, 5E, 0, 0, 81559, 0, Disabled", true, false),
            ("Failed to initialize NVML: Unknown Error", false, false),
            ("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", false, false),
            ("Field \"mig.mode.current\" is not a valid field to query.", false, false),
            ("HEADER\n", false, false),
            ("", true, false),
        ] {
            let Finding { fault, ids } = finding(text, has_succeeded, true);
            assert_eq!((fault, ids.is_ok()), (None, can_be_measured), "{text}");
        }
        assert_eq!(finding("HEADER\n0, 3B, 0, 80000, 81559, 0, Disabled", true, false).fault, None);
    }
}
