//! The `GpuQuota` resource.

use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::OBJECT_NAME;
use super::field_error::{FieldError, InField};
use super::quantity::{Cpu, Size};

/// What the namespace's jobs may hold at once, and its share of a busy cluster. Of several, the lowest values apply.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "gpujob.dev",
    version = "v1",
    kind = "GpuQuota",
    plural = "gpuquotas",
    namespaced,
    status = "QuotaStatus",
    doc = "A cap on the GpuJobs of one namespace, written by administrators.",
    printcolumn = r#"{"name":"GPUs","type":"integer","jsonPath":".spec.gpu"}"#,
    printcolumn = r#"{"name":"Used","type":"integer","jsonPath":".status.used.gpu"}"#,
    printcolumn = r#"{"name":"Waiting","type":"integer","jsonPath":".status.waiting.gpu"}"#,
    printcolumn = r#"{"name":"Weight","type":"integer","jsonPath":".spec.weight"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Guaranteed","type":"integer","jsonPath":".spec.guaranteed.gpu","priority":1}"#
)]
#[serde(rename_all = "camelCase")]
pub struct GpuQuotaSpec {
    /// The most GPUs held at once. Lowering a cap stops no task.
    #[schemars(range(min = 0, max = 1_000_000))]
    pub gpu: Option<u32>,
    /// The most CPUs held at once.
    pub cpu: Option<Cpu>,
    /// The most memory held at once, such as 512Gi.
    pub memory: Option<Size>,
    /// The most that the namespace keeps in the store, such as 2Ti. Defaults to the server's --store-quota.
    pub storage: Option<Size>,
    /// While namespaces compete, each gets GPUs in proportion to its weight. Defaults to 1.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub weight: Option<u32>,
    /// What the namespace gets back, by preemption, from namespaces that hold more than their own guarantee.
    pub guaranteed: Option<Guaranteed>,
    /// The names of GpuJobs of this namespace that go before all others. All room that they could use is kept for them
    /// while they wait, and preemptible jobs are stopped for them. gpujob expedite sets this.
    #[schemars(length(max = 100), inner(length(max = 253), pattern(OBJECT_NAME)))]
    pub urgent_jobs: Option<Vec<String>>,
}

impl GpuQuotaSpec {
    pub fn storage_bytes(&self) -> Result<Option<u64>, FieldError> {
        let mebibytes = self.storage.as_ref().map(Size::mebibytes).transpose().in_field("spec.storage")?;
        Ok(mebibytes.map(|mebibytes| mebibytes.saturating_mul(1 << 20)))
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Guaranteed {
    /// Steps that keep the namespace within this many GPUs go first. Only preemptible jobs are stopped for them.
    #[schemars(range(min = 0, max = 1_000_000))]
    pub gpu: Option<u32>,
}

/// The namespace's present use. Written by the controller.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct QuotaStatus {
    /// What its tasks hold.
    pub used: QuotaUsage,
    /// What its queued tasks ask for.
    pub waiting: QuotaUsage,
    /// What is wrong with the spec. While it is, the namespace launches nothing.
    pub message: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct QuotaUsage {
    /// The number of tasks.
    pub tasks: u64,
    /// Their GPUs.
    pub gpu: u64,
    /// Their CPUs.
    pub cpu: String,
    /// Their memory.
    pub memory: String,
}
