//! The files that a step writes in `$GPUJOB_OUTPUTS`, as they are found in its sandbox.

use std::collections::BTreeMap;

use super::hidden::Hidden;

/// The folder within the sandbox.
pub const OUTPUTS_FOLDER: &str = ".gpujob.task/outputs";
pub const MAX_OUTPUT_BYTES: usize = 32 << 10;
pub const MAX_OUTPUT_BYTES_OF_JOB: usize = 64 << 10;

/// The step's declared outputs that exist as files, by name.
pub type OutputFiles = BTreeMap<String, OutputFile>;

#[derive(Clone, Debug)]
pub enum OutputFile {
    /// The file's first bytes. The file is too large if there are more than `MAX_OUTPUT_BYTES`.
    Bytes(Hidden<Vec<u8>>),
    /// A folder, a pipe, or a link that leads out of the sandbox.
    NotAFile,
}
