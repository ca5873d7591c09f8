//! The `GpuService` resource.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{MAX_PORTS, MAX_SECONDS, Step, TaskId};

pub const MAX_REPLICAS: u32 = 1000;
/// Leaves room for the suffix in a replica's name.
pub const MAX_SERVICE_NAME: usize = 50;
/// Every replica has this label, with the name of its GpuService.
pub const SERVICE_LABEL: &str = "gpujob.dev/service";
/// The fields of a step that have no meaning in a template.
pub const NOT_IN_TEMPLATE: [&str; 11] =
    ["name", "needs", "when", "if", "inputs", "array", "outputs", "artifacts", "cache", "saveChanges", "after"];

/// How many copies of one step to keep running.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "gpujob.dev",
    version = "v1",
    kind = "GpuService",
    namespaced,
    shortname = "gs",
    status = "ServiceStatus",
    doc = "Keeps replicas of one step running as GpuJobs, and publishes those that are ready as a Service.",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn = r#"{"name":"Replicas","type":"integer","jsonPath":".spec.replicas"}"#,
    printcolumn = r#"{"name":"Ready","type":"integer","jsonPath":".status.readyReplicas"}"#,
    printcolumn = r#"{"name":"Up-to-date","type":"integer","jsonPath":".status.updatedReplicas"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.message","priority":1}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.maxUnavailable) || self.maxUnavailable > 0 || has(self.maxSurge) && self.maxSurge > 0",
    "message": "with maxUnavailable 0, an edit can only be rolled out if maxSurge is 1 or more",
    "fieldPath": ".maxUnavailable",
}]))]
pub struct GpuServiceSpec {
    /// How many replicas to run. Defaults to 1.
    #[schemars(range(min = 0, max = MAX_REPLICAS))]
    pub replicas: Option<u32>,
    /// What each replica runs: a step without name, needs, when, if, inputs, array and outputs. Any change to it replaces
    /// the replicas, a few at a time.
    #[schemars(with = "Step")]
    pub template: Map<String, Value>,
    /// The digest of an archive in this namespace's store, as gpujob run --upload sets it. It is unpacked into each
    /// replica's working directory. A new one replaces the replicas, as a change to the template does.
    #[schemars(length(max = 71), pattern("^sha256:[0-9a-f]{64}$"))]
    pub upload: Option<String>,
    /// How many fewer than replicas may be available while an edit is rolled out. Defaults to 1.
    #[schemars(range(min = 0, max = MAX_REPLICAS))]
    pub max_unavailable: Option<u32>,
    /// How many more than replicas may exist meanwhile. Defaults to 0, since each holds GPUs.
    #[schemars(range(min = 0, max = MAX_REPLICAS))]
    pub max_surge: Option<u32>,
    /// A replica is available, and a rollout goes on, once it has been ready for this long. Defaults to 10.
    #[schemars(range(min = 0, max = MAX_SECONDS))]
    pub min_ready_seconds: Option<u32>,
    /// The time between taking a replica out of the endpoints and stopping it, in which clients can notice. Defaults to 5.
    #[schemars(range(min = 0, max = MAX_SECONDS))]
    pub stop_delay_seconds: Option<u32>,
    /// The service counts as stalled while a running replica has not been ready for this long. Defaults to 600.
    #[schemars(range(min = 1, max = MAX_SECONDS))]
    pub progress_deadline_seconds: Option<u32>,
    /// The Service's port number for each of the template's ports, by name. By default they are 80, 81 and so on.
    #[schemars(extend(
        "maxProperties" = MAX_PORTS,
        "additionalProperties" = {"type": "integer", "minimum": 1, "maximum": 65535},
    ))]
    pub service_ports: Option<BTreeMap<String, u16>>,
}

/// How the replicas are doing. Written by the controller.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ServiceStatus {
    /// The generation of the spec that this status describes, or -1 until the controller has seen the service.
    pub observed_generation: i64,
    /// The replicas that exist, ready or not.
    pub replicas: u32,
    /// Those that are in the endpoints.
    pub ready_replicas: u32,
    /// Those that have the present template.
    pub updated_replicas: u32,
    /// The label of the replicas' jobs. A HorizontalPodAutoscaler refuses to scale anything without a selector.
    pub selector: Option<String>,
    /// One entry for each ready replica.
    pub endpoints: Vec<Endpoint>,
    /// The replicas that have been replaced, and have not been ready for a minute since.
    pub restarts: Vec<Restarts>,
    /// One line on how the service is doing, and what it waits for.
    pub message: Option<String>,
    /// Ready, Reconciling and Stalled, as kstatus reads them.
    pub conditions: Vec<Condition>,
}

/// One ready replica.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Endpoint {
    /// The name of its GpuJob.
    pub job: String,
    /// The id of the task that serves.
    pub task: TaskId,
    /// The host and port for each name in the template's ports.
    pub addresses: BTreeMap<String, String>,
    /// Since when it is ready.
    pub ready_time: Option<Time>,
    /// Whether it is known to have its EndpointSlice.
    pub published: bool,
}

/// One replica that keeps ending.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct Restarts {
    /// The name of its GpuJob, which each replacement takes over.
    pub job: String,
    /// How often it has been replaced in a row. Each time doubles the next pause.
    pub count: u32,
    /// How it last ended.
    pub message: String,
}
