//! The resources as they are stored. Doc comments on fields become the text of `kubectl explain`.

mod check;
mod crd;
mod cron;
mod decode;
mod editor_schema;
mod field_error;
mod gpu_use;
mod ids;
mod indexes;
mod job;
mod limits;
mod packing;
mod python;
pub mod quantity;
mod quota;
mod reason;
mod results;
mod service;
mod settings;
mod status;
mod step;
mod value_count;

pub use check::*;
pub use crd::{API_VERSION, SCHEMA, all_crds, missing_fields};
pub use cron::*;
pub use decode::{check_spec_size, decode_field, decode_spec, decode_status, decode_value};
pub use editor_schema::editor_schema;
pub use field_error::{FieldError, InField};
pub use gpu_use::{GpuUse, StepGpuUse};
pub use ids::{AgentId, JobUid, OfferId, TaskId};
pub use indexes::Indexes;
pub use job::*;
pub use limits::*;
pub use packing::pack;
pub use python::Python;
pub use quota::*;
pub use reason::{Reason, StopReason};
pub use results::*;
pub use service::*;
pub use settings::*;
pub use status::*;
pub use step::*;

/// Keeps a deleted job visible while it still has a task or a volume on Mesos.
pub const FINALIZER: &str = "gpujob.dev/mesos";
/// An annotation. Set to `Running`, it makes a job `Ready` once it runs, so a GitOps sync need not wait for the end.
pub const HEALTHY_WHEN: &str = "gpujob.dev/healthy-when";
