//! The fields of a step that `spec.defaults` can set too. None has a default in the schema, since the API server would
//! write that into each step, where it would override `spec.defaults`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::limits::{IMAGE_NAME, MAX_GPUS, MAX_SECONDS, OBJECT_NAME, VARIABLE_NAME};
use super::python::Python;
use super::quantity::{Amount, Cpu, Size};

/// One condition on the agent.
#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Constraint {
    /// A Mesos agent attribute, or hostname.
    #[schemars(length(min = 1, max = 253))]
    pub attribute: String,
    /// In, NotIn, Exists, DoesNotExist, Gt or Lt (numbers and dotted versions), or Matches (a regular expression for
    /// the whole value).
    pub operator: Operator,
    /// What to compare with: none for Exists and DoesNotExist, one for Gt and Lt, and otherwise one or more.
    #[schemars(length(max = 256), inner(length(max = 512)))]
    pub values: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    Matches,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StepSettings {
    /// What the task is given. Defaults to 1 cpu, 1Gi of memory and no GPU.
    pub resources: Option<Resources>,
    /// Attributes that the agent must have, such as {gpu_model: a100}. hostname counts as one.
    #[schemars(extend("maxProperties" = 32))]
    pub agent_selector: Option<BTreeMap<String, String>>,
    /// Further conditions on the agent, all of which must hold.
    #[schemars(length(max = 32))]
    pub constraints: Option<Vec<Constraint>>,
    /// A Docker image to run in, under the Mesos containerizer. Without it the step uses the agent's own programs.
    #[schemars(length(max = 512), pattern(IMAGE_NAME))]
    pub image: Option<String>,
    /// Always asks the registry at each launch, and IfNotPresent uses the agent's copy if it has one. Defaults to Always
    /// for an image with the tag latest or with none, and otherwise to IfNotPresent.
    pub image_pull_policy: Option<PullPolicy>,
    /// The name of a kubernetes.io/dockerconfigjson Secret in the job's namespace, for pulling the image.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub image_pull_secret: Option<String>,
    /// The Python packages that the step needs: one of project, requirements, script and packages, or {} for none. They
    /// are installed once, in a task without GPUs, and their environment is first on PATH.
    pub python: Option<Python>,
    /// Environment variables. They win over envFrom.
    #[schemars(length(max = 256))]
    pub env: Option<Vec<EnvVar>>,
    /// Secrets and ConfigMaps whose keys all become variables. Keys that are not variable names are left out.
    #[schemars(length(max = 32))]
    pub env_from: Option<Vec<EnvFrom>>,
    /// Small files, about 100Ki in all, written to the working directory before each attempt. Use fetch for more.
    #[schemars(length(max = 64))]
    pub files: Option<Vec<File>>,
    /// Downloads, which end up in the working directory before each attempt.
    #[schemars(length(max = 64))]
    pub fetch: Option<Vec<Fetch>>,
    /// Folders of the agent to mount. The controller must allow each with --allow-host-path.
    #[schemars(length(max = 32))]
    pub volumes: Option<Vec<Volume>>,
    /// The Unix user to run as, which the controller must allow with --allow-user. Defaults to its --task-user.
    #[schemars(length(max = 64), pattern("^[A-Za-z0-9_][A-Za-z0-9_.@-]*$"))]
    pub run_as_user: Option<String>,
    /// The longest one attempt may run, not counting waiting, image pulls or downloads. At the limit it gets SIGTERM
    /// and its grace period. GPUJOB_DEADLINE has the limit in Unix time. A step with a limit can start sooner, in gaps that
    /// are reserved for larger steps.
    #[schemars(range(min = 1, max = MAX_SECONDS))]
    pub timeout_seconds: Option<u32>,
    /// A signal that the program gets some time before its timeoutSeconds, so that it can save its work.
    pub warning: Option<Warning>,
    /// Fails an attempt, with the reason Hung, when for this long it has neither written output nor touched the file
    /// $GPUJOB_HEARTBEAT. With nodes or groups, one member that does either is enough.
    #[schemars(range(min = 1, max = MAX_SECONDS))]
    pub idle_timeout_seconds: Option<u32>,
    /// Fails the step when an attempt has waited this long for resources.
    #[schemars(range(min = 1, max = MAX_SECONDS))]
    pub queue_timeout_seconds: Option<u32>,
    /// The time between SIGTERM and SIGKILL when the step is stopped. Defaults to 30.
    #[schemars(range(min = 0, max = MAX_SECONDS))]
    pub termination_grace_period_seconds: Option<u32>,
    /// When and how a failed attempt is repeated. By default it is not.
    pub retries: Option<Retries>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Resources {
    /// CPUs, as 2, 0.5, "0.5" or 500m. Defaults to 1.
    pub cpu: Option<Cpu>,
    /// Memory with a unit, such as 512Mi or 4Gi, rounded up to MiB. Defaults to 1Gi.
    pub memory: Option<Size>,
    /// Whole GPUs. The task gets exactly this many. Defaults to 0.
    #[schemars(range(min = 0, max = MAX_GPUS))]
    pub gpu: Option<u32>,
    /// Disk for the task's sandbox, such as 10Gi. By default none is set aside.
    pub disk: Option<Size>,
    /// The size of a private /dev/shm, such as 8Gi. What is used of it counts towards memory.
    pub shared_memory: Option<Size>,
    /// Other Mesos resources by name, such as {fpga: 1}. From a set resource the task gets that many items, listed in
    /// GPUJOB_RESOURCE_<NAME>.
    #[schemars(extend("maxProperties" = 16, "x-kubernetes-validations" = [{
        "rule": "!['cpus', 'mem', 'disk', 'gpus', 'ports'].exists(name, name in self)",
        "message": "cpus, mem, disk, gpus and ports are not custom; use cpu, memory, disk and gpu",
    }]))]
    pub custom: Option<BTreeMap<String, Amount>>,
}

/// One variable.
#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "!(has(self.value) && has(self.valueFrom))", "message": "set either value or valueFrom, not both"},
]))]
pub struct EnvVar {
    /// The variable's name. Names that start with MESOS_, LIBPROCESS_ or GPUJOB_ are reserved.
    #[schemars(length(max = 253), pattern(VARIABLE_NAME), extend("x-kubernetes-validations" = [{
        "rule": "!self.startsWith('MESOS_') && !self.startsWith('LIBPROCESS_') && !self.startsWith('GPUJOB_') && self != 'CUDA_VISIBLE_DEVICES' && self != 'ROCR_VISIBLE_DEVICES'",
        "message": "MESOS_*, LIBPROCESS_*, GPUJOB_*, CUDA_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES are reserved; choose another name",
    }]))]
    pub name: String,
    /// The value, passed unchanged.
    pub value: Option<String>,
    /// Takes the value from one of the task's ports, or from a Secret or ConfigMap in the job's namespace, read at each launch.
    pub value_from: Option<ValueFrom>,
}

impl EnvVar {
    pub fn literal(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { name: name.into(), value: Some(value.into()), value_from: None }
    }

    /// The name in `valueFrom.port`.
    pub fn port(&self) -> Option<&String> {
        self.value_from.as_ref()?.port.as_ref()
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.port) ? !has(self.secretKeyRef) && !has(self.configMapKeyRef) : has(self.secretKeyRef) != has(self.configMapKeyRef)",
    "message": "set exactly one of secretKeyRef, configMapKeyRef and port",
}]))]
pub struct ValueFrom {
    /// A key of a Secret.
    pub secret_key_ref: Option<KeyRef>,
    /// A key of a ConfigMap.
    pub config_map_key_ref: Option<KeyRef>,
    /// One of the names in ports. The value is the number that the task was given.
    #[schemars(length(min = 1, max = 63))]
    pub port: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct KeyRef {
    /// The object's name.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub name: String,
    /// The key within it.
    #[schemars(length(min = 1, max = 253))]
    pub key: String,
    /// When true, a missing object or key leaves the variable unset. Otherwise the step waits for it.
    pub optional: Option<bool>,
}

/// One Secret or ConfigMap.
#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.secretRef) != has(self.configMapRef)",
    "message": "set exactly one of secretRef and configMapRef",
}]))]
pub struct EnvFrom {
    /// Put in front of every key.
    #[schemars(length(max = 253), pattern(VARIABLE_NAME))]
    pub prefix: Option<String>,
    /// A Secret in the job's namespace.
    pub secret_ref: Option<ObjectRef>,
    /// A ConfigMap in the job's namespace.
    pub config_map_ref: Option<ObjectRef>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ObjectRef {
    /// The object's name.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub name: String,
    /// When true, a missing object adds nothing. Otherwise the step waits for it.
    pub optional: Option<bool>,
}

/// One file, or all files of one ConfigMap. A file that starts with #! is made executable.
#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.configMap) ? !has(self.name) && !has(self.content) : has(self.name) && has(self.content)",
    "message": "set either configMap, or name and content",
}]))]
pub struct File {
    /// A ConfigMap in the job's namespace, read at each launch. Each key becomes a file.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub config_map: Option<String>,
    /// The file's path within the working directory.
    #[schemars(length(min = 1, max = 255))]
    pub name: Option<String>,
    /// The file's text.
    pub content: Option<String>,
}

/// One download.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Fetch {
    /// An http, https, ftp or ftps URL, or a path on the agent that the controller allows. An hdfs, s3, s3a, s3n or gs
    /// URL needs a Hadoop client on the agent.
    #[schemars(length(min = 1, max = 4096))]
    pub uri: String,
    /// Unpacks tar, zip and gzip archives. Defaults to true.
    pub extract: Option<bool>,
    /// Makes the file executable, and does not unpack it. Defaults to false.
    pub executable: Option<bool>,
    /// Keeps the download in the agent's cache, which never refreshes it. Defaults to false.
    pub cache: Option<bool>,
    /// In a workspace, downloads it only if no earlier attempt or step of this run has, so that it undoes nobody's
    /// work. Defaults to false.
    pub once: Option<bool>,
    /// The file's path within the working directory. Defaults to the last part of the URL's path.
    #[schemars(length(min = 1, max = 255))]
    pub output_file: Option<String>,
}

/// One mount.
#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    /// The absolute path on the agent.
    #[schemars(length(max = 1024), pattern("^/"))]
    pub host_path: String,
    /// Where it appears: relative to the working directory, or absolute. Without an image, an absolute path must
    /// already exist on the agent.
    #[schemars(length(min = 1, max = 1024))]
    pub mount_path: String,
    /// Mounts it read-only. Defaults to false.
    pub read_only: Option<bool>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {
        "rule": "!(has(self.onExitCodes) && has(self.exceptExitCodes))",
        "message": "set either onExitCodes or exceptExitCodes, not both",
    },
    {
        "rule": "has(self.memoryGrowthPercent) == has(self.maxMemory)",
        "message": "set memoryGrowthPercent and maxMemory together",
    },
]))]
pub struct Retries {
    /// How many failed attempts are repeated. Failures that are not the job's own do not count. Defaults to 0.
    #[schemars(range(min = 0, max = 10_000))]
    pub limit: Option<u32>,
    /// The pause before the first retry. It doubles each time, up to 6 minutes. Defaults to 10.
    #[schemars(range(min = 0, max = MAX_SECONDS))]
    pub backoff_seconds: Option<u32>,
    /// Retries only these exit codes. Death by signal N counts as 128+N.
    #[schemars(length(min = 1, max = 255), inner(range(min = 1, max = 255)))]
    pub on_exit_codes: Option<Vec<i32>>,
    /// Retries every failure but these exit codes.
    #[schemars(length(min = 1, max = 255), inner(range(min = 1, max = 255)))]
    pub except_exit_codes: Option<Vec<i32>>,
    /// After running out of memory, the retry gets this many percent more.
    #[schemars(range(min = 1, max = 1000))]
    pub memory_growth_percent: Option<u32>,
    /// The most memory that memoryGrowthPercent may lead to.
    pub max_memory: Option<Size>,
    /// What to do when the agent cannot be reached and the attempt may still be running: Wait (the default), or
    /// Relaunch after the controller's grace period, at the risk of two copies running for a while.
    pub on_unreachable: Option<OnUnreachable>,
    /// What an attempt's timeoutSeconds means: Fail (the default), or Continue, which starts the step again at no cost to
    /// limit. With Continue, a non-zero exit after the warning counts as reaching the time limit.
    pub on_timeout: Option<OnTimeout>,
    /// How often onTimeout: Continue starts the step again. Defaults to 100.
    #[schemars(range(min = 0, max = 10_000))]
    pub max_continuations: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum OnTimeout {
    Fail,
    Continue,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Warning {
    /// USR1 or USR2. It goes to the processes that have a handler for it, but not to those of their children.
    pub signal: WarningSignal,
    /// How long before the time limit it is sent.
    #[schemars(range(min = 1, max = MAX_SECONDS))]
    pub seconds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum WarningSignal {
    Usr1,
    Usr2,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum OnUnreachable {
    Wait,
    Relaunch,
}
