//! The limits on a step's fields, and the patterns of its names.

/// Ten years. Keeps every sum of times far from overflow.
pub const MAX_SECONDS: u32 = 315_360_000;
pub const MAX_GPUS: u32 = 1024;
pub const MAX_NODES: u32 = 256;
pub const MAX_GROUPS: usize = 8;
pub const MAX_PORTS: usize = 16;
pub const MAX_INDEXES: u32 = 100_000;
pub const MAX_VALUES: usize = 10_000;
pub const MAX_EXPRESSION_LENGTH: usize = 500;
pub const MAX_PARALLELISM: u32 = 1000;
/// The most that `maxFailed` may add up to in one job, since every failed index takes room in status.
pub const MAX_FAILED: u32 = 1000;
/// How many separate ranges of failed indexes a job's status has room for, with `onFailure: Continue`.
pub const MAX_FAILED_RANGES: usize = 10_000;
pub(super) const OBJECT_NAME: &str = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";
/// The name of a parameter or an output.
pub(super) const VALUE_NAME: &str = "^[A-Za-z0-9_][A-Za-z0-9_.-]*$";
/// The name of a step, a group or a port.
pub(super) const LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
pub(super) const IMAGE_NAME: &str = "^[A-Za-z0-9][A-Za-z0-9._:/@-]*$";
pub(super) const VARIABLE_NAME: &str = "^[A-Za-z_][A-Za-z0-9_]*$";
