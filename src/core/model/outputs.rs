//! The files that a step writes in `$GPUJOB_OUTPUTS`, as they are found in its sandbox.

use std::collections::BTreeMap;

use super::hidden::Hidden;

/// The folder within the sandbox.
pub const OUTPUTS_FOLDER: &str = ".gpujob.task/outputs";
pub const MAX_OUTPUT_BYTES: usize = 32 << 10;
pub const MAX_OUTPUT_BYTES_OF_JOB: usize = 64 << 10;

/// Those of the named files that exist.
pub type OutputFiles = BTreeMap<String, OutputFile>;

#[derive(Clone, Debug)]
pub enum OutputFile {
    /// The file's first bytes, which are more than `MAX_OUTPUT_BYTES` if it is too large.
    Bytes(Hidden<Vec<u8>>),
    /// It is a folder, a pipe, or a link that leads out of the sandbox.
    NotAFile,
}
