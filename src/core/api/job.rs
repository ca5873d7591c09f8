//! The job-level fields of the spec.

use std::collections::BTreeMap;

use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{After, JobStatus, MAX_SECONDS, OBJECT_NAME, Step, StepSettings, quantity::Size};

/// What to run: steps in order, each as a Mesos task with its own resources.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "gpujob.dev",
    version = "v1",
    kind = "GpuJob",
    namespaced,
    shortname = "gj",
    status = "JobStatus",
    doc = "Ordered steps that run as tasks on an Apache Mesos cluster.",
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"Progress","type":"string","jsonPath":".status.progress"}"#,
    printcolumn = r#"{"name":"Step","type":"string","jsonPath":".status.currentStep"}"#,
    printcolumn = r#"{"name":"GPUs","type":"integer","jsonPath":".status.gpus"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.message","priority":1}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(oldSelf.workspace) || has(self.workspace)",
    "message": "workspace cannot be removed once set; create another GpuJob",
    "fieldPath": ".workspace",
}]))]
pub struct GpuJobSpec {
    /// The steps, run one after another in the order written, unless their needs say otherwise. 1 to 100, with unique
    /// names.
    #[schemars(length(min = 1, max = 100), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub steps: Vec<Step>,
    /// Names and texts, which expressions read as parameters.NAME. Quote numbers, true and false. A new value runs again
    /// only the steps that use it, and their descendants.
    #[schemars(extend("maxProperties" = 256))]
    pub parameters: Option<BTreeMap<String, String>>,
    /// Values for every step. A step's own value wins; env, resources and agentSelector merge by key, and files,
    /// fetch, volumes, envFrom and constraints add up.
    pub defaults: Option<StepSettings>,
    /// A folder that all steps share as their working directory. Without it each attempt starts in an empty sandbox.
    pub workspace: Option<Workspace>,
    /// The digest of a folder in this namespace's store, as gpujob run --upload sets it. It is unpacked into each
    /// step's working directory. A new one revives a failed step, and repeats none that has succeeded.
    #[schemars(length(max = 71), pattern("^sha256:[0-9a-f]{64}$"))]
    pub upload: Option<String>,
    /// Other jobs of this namespace that have to end before any step of this job starts.
    #[schemars(length(max = 100))]
    pub after: Option<Vec<After>>,
    /// When true, the running task is stopped, with its grace period, and nothing is launched. Setting it back starts
    /// the interrupted step again at no cost to its retries.
    pub suspend: Option<bool>,
    /// When true, the running task is stopped, with its grace period, and the job fails with the reason Cancelled. Its
    /// status and its workspace stay.
    pub cancel: Option<bool>,
    /// Higher goes first among the namespace's waiting jobs. It stops no running task, unless that is of a preemptible
    /// job with a lower priority. Defaults to 0.
    #[schemars(range(min = -1_000_000_000, max = 1_000_000_000))]
    pub priority: Option<i32>,
    /// When true, its tasks may be stopped, with their grace period, for another namespace's guarantee, an urgent job, or
    /// a higher priority in this namespace. The step then starts again at no cost to its retries. In return the job may
    /// use room that is reserved for a larger step, until that step needs it.
    pub preemptible: Option<bool>,
    /// Fails the job this many seconds after status.startTime, waiting included. Resuming or running again restarts
    /// the count.
    #[schemars(range(min = 1, max = MAX_SECONDS))]
    pub active_deadline_seconds: Option<u32>,
    /// Deletes the job, with its workspace volume, this many seconds after it ends. Under GitOps the job is then created
    /// and run again, so leave it unset there.
    #[schemars(range(min = 0, max = MAX_SECONDS))]
    pub ttl_seconds_after_finished: Option<u32>,
    /// Any string. A new value starts the job over from its first step, in a fresh folder of the workspace.
    #[schemars(length(max = 253))]
    pub run_id: Option<String>,
    /// Any string. A new value resumes the job at its failed steps, and gives up on an unreachable attempt.
    #[schemars(length(max = 253))]
    pub retry_id: Option<String>,
    /// The name of a step, or several with commas, read with each new retryId: those steps and their descendants run
    /// again, and no other.
    #[schemars(length(min = 1, max = 6400))]
    pub retry_from: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "has(self.from) ? !has(self.size) && !has(self.sharedPath) : has(self.size) != has(self.sharedPath)",
        "message": "set exactly one of size and sharedPath, or else from",
    },
    {
        "rule": "has(self.size) || !has(self.releaseAfterSeconds)",
        "message": "releaseAfterSeconds needs size: a sharedPath folder is never deleted",
    },
    {
        "rule": "has(self.from) ? has(oldSelf.from) && self.from == oldSelf.from : has(self.size) ? has(oldSelf.size) && self.size == oldSelf.size : has(self.sharedPath) && has(oldSelf.sharedPath) && self.sharedPath == oldSelf.sharedPath",
        "message": "from, size and sharedPath cannot be changed once set; create another GpuJob",
    },
]))]
pub struct Workspace {
    /// The size of a Mesos persistent volume, such as 50Gi, on one agent that then runs every step. The volume and its
    /// data are deleted with the GpuJob.
    pub size: Option<Size>,
    /// A folder that every agent mounts, such as NFS. The job gets a subfolder of its own, which is never deleted. The
    /// controller must allow the path with --allow-host-path.
    #[schemars(length(max = 1024), pattern("^/"))]
    pub shared_path: Option<String>,
    /// Another GpuJob of this namespace, in whose present folder this job works. That job's volume is not destroyed
    /// until this one has ended.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub from: Option<String>,
    /// Deletes the volume this many seconds after the job ends. From then on only a new runId runs anything.
    #[schemars(range(min = 0, max = MAX_SECONDS))]
    pub release_after_seconds: Option<u32>,
}
