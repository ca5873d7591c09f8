//! The `GpuJob` resource as it is stored. Doc comments on fields become the text of `kubectl explain`.

mod crd;
mod decode;
mod job;
pub mod quantity;
pub mod reason;
mod status;
mod step;

pub use crd::{crd, missing_fields};
pub use decode::{decode_spec, decode_status};
pub use job::*;
pub use status::*;
pub use step::*;

/// Keeps a deleted job visible while it still has a task or a volume on Mesos.
pub const FINALIZER: &str = "gpujob.dev/mesos";
