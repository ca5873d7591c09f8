//! The name of an uploaded archive.

use std::fmt;
use std::str::FromStr;

use serde_with::{DeserializeFromStr, SerializeDisplay};

const PREFIX: &str = "sha256:";
/// The size of every part of an upload but the last. Uploads are split since the API server ends a request after 60 s.
pub const PART_BYTES: u64 = 4 << 20;

/// The SHA-256 of an archive's bytes, written as `sha256:` and 64 hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct UploadDigest(String);

impl UploadDigest {
    pub fn from_hash(hash: &[u8]) -> Self {
        Self(hash.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    pub fn hex(&self) -> &str {
        &self.0
    }
}

impl FromStr for UploadDigest {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_hex = |hex: &str| hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        match text.strip_prefix(PREFIX) {
            Some(hex) if hex.len() == 64 && is_hex(hex) => Ok(Self(hex.into())),
            _ => Err("must be sha256: and 64 lower-case hexadecimal digits, as gpujob run --upload sets it"),
        }
    }
}

impl fmt::Display for UploadDigest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{PREFIX}{}", self.0)
    }
}
