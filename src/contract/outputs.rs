//! The values that a step writes in `$GPUJOB_OUTPUTS`.

use serde::{Deserialize, Serialize};

pub const MAX_OUTPUT_BYTES: usize = 32 << 10;
pub const MAX_OUTPUT_BYTES_OF_JOB: usize = 64 << 10;

/// An output's value, or why it cannot be stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Output {
    Text(String),
    /// A folder, a pipe, or a link that leads out of the sandbox.
    NotAFile,
    NotText,
    TooLarge,
    /// With the step's outputs before it, this one exceeds `MAX_OUTPUT_BYTES_OF_JOB`.
    TooLargeTogether,
    HoldsSecret,
}

impl Output {
    /// `bytes` is the whole file, or at least twice `MAX_OUTPUT_BYTES` of it.
    pub fn of_file(bytes: &[u8]) -> Self {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let bytes = bytes.strip_suffix(b"\r\n").or(bytes.strip_suffix(b"\n")).unwrap_or(bytes);
        if bytes.len() > MAX_OUTPUT_BYTES {
            return Self::TooLarge;
        }
        match str::from_utf8(bytes) {
            // Carriage returns are dropped, or an expression that splits at `\n` would leave one on each line.
            Ok(value) if !value.contains('\0') => Self::Text(value.replace("\r\n", "\n")),
            _ => Self::NotText,
        }
    }
}
