//! How an upload that is one archive is sent.

/// The size of every part of an upload but the last. Uploads are split since the API server ends a request after 60 s.
pub const PART_BYTES: u64 = 4 << 20;
