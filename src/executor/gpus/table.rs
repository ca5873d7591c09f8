//! Reads the CSV of `nvidia-smi` and `amd-smi`. Columns are found by their names, which differ between the two.

use gpujob_contract::gpu::GpuReading;

const ID: &[&str] = &["index", "gpu"];
const ADDRESS: &[&str] = &["pci.bus_id"];
const UTILIZATION: &[&str] = &["utilization.gpu", "gfx_activity"];
const MEMORY_TRAFFIC: &[&str] = &["utilization.memory", "umc_activity"];
const USED_MEMORY: &[&str] = &["memory.used", "used_vram"];
const TOTAL_MEMORY: &[&str] = &["memory.total", "total_vram"];
const UNCORRECTED_ERRORS: &[&str] = &["ecc.errors.uncorrected.volatile.total", "total_uncorrectable_count"];
const MIG_MODE: &[&str] = &["mig.mode.current"];
/// `nvidia-smi` prints one of these in place of a value.
const LOST: [&str; 2] = ["[GPU is lost]", "[GPU requires reset]"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    /// The tool's own number for the GPU.
    pub id: u32,
    pub address: String,
    pub reading: GpuReading,
    pub uncorrected_errors: u64,
    pub is_in_mig_mode: bool,
    pub is_lost: bool,
}

#[derive(Default)]
pub struct Table {
    /// The names in the latest header, without their units.
    columns: Vec<String>,
}

impl Table {
    pub fn has_header(&self) -> bool {
        !self.columns.is_empty()
    }

    /// Gives `None` for a header, and for the messages that the tools print among their rows.
    pub fn read(&mut self, line: &[u8]) -> Option<Row> {
        let mut reader = csv::ReaderBuilder::new().has_headers(false).trim(csv::Trim::All).from_reader(line);
        let cells = reader.records().next()?.ok()?;
        let names = cells.iter().map(|cell| cell.split(' ').next().unwrap_or_default());
        if names.clone().any(|name| ID.contains(&name)) {
            self.columns = names.map(String::from).collect();
            return None;
        }
        if cells.len() != self.columns.len() {
            return None;
        }
        let cell = |names: &[&str]| cells.get(self.columns.iter().position(|name| names.contains(&name.as_str()))?);
        let number = |names| cell(names)?.parse::<u64>().ok();
        // AMD's firmware gives 65535 for a utilization that it does not know.
        let percent = |names| cell(names)?.parse::<u32>().ok().filter(|value| *value <= 100);
        Some(Row {
            id: cell(ID)?.parse().ok()?,
            address: cell(ADDRESS).unwrap_or_default().into(),
            reading: GpuReading {
                utilization_percent: percent(UTILIZATION),
                memory_traffic_percent: percent(MEMORY_TRAFFIC),
                used_memory_mib: number(USED_MEMORY),
                total_memory_mib: number(TOTAL_MEMORY),
            },
            uncorrected_errors: number(UNCORRECTED_ERRORS).unwrap_or(0),
            is_in_mig_mode: cell(MIG_MODE) == Some("Enabled"),
            is_lost: cells.iter().any(|cell| LOST.contains(&cell)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readings(text: &str) -> Vec<String> {
        let mut table = Table::default();
        let rows = text.lines().filter_map(|line| table.read(line.as_bytes()));
        let shown = |Row { id, reading, .. }: Row| {
            format!("{id} {:?} {:?}", reading.utilization_percent, reading.used_memory_mib)
        };
        rows.map(shown).collect()
    }

    #[test]
    fn a_value_that_nvidia_does_not_give_is_unknown_and_a_message_is_no_row() {
        let text = "0, before, the, header\n\
                    index, utilization.gpu [%], memory.used [MiB], memory.total [MiB]\n\
                    0, 87, 9000, 81559\n\
                    Unable to determine the device handle for GPU1: 0000:3B:00.0: Unknown Error\n\
                    2, [N/A], [Insufficient Permissions], [Insufficient Permissions]\n\
                    3, 0, 1";
        assert_eq!(readings(text), ["0 Some(87) Some(9000)", "2 None None"]);
    }

    #[test]
    fn amds_columns_are_found_among_others_that_hold_commas() {
        let text = "'CTRL' + 'C' to stop watching output:\n\
                    gpu,timestamp,gfx_activity,vcn_activity,total_vram,used_vram\r\n\
                    4,1700000000,12,\"[0, 0, 'N/A']\",196592,283\r\n\n\
                    gpu,used_vram,gfx_activity\r\n\
                    4,N/A,65535\r\n";
        assert_eq!(readings(text), ["4 Some(12) Some(283)", "4 None None"]);
    }
}
