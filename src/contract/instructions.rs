//! What the executor is to do. Mesos carries this to it as the task's data, in JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::digest::ContentDigest;
use crate::gpu::GpuVendor;
use crate::python::Platform;

/// Raise this with every change to the types in this file or to their meaning. An installed executor refuses the
/// instructions of another version.
pub const VERSION: u32 = 4;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Instructions {
    pub contents: Contents,
    /// `None` for a task that only prepares the workspace.
    pub program: Option<Program>,
    /// The values to mask in the report. No output may contain one.
    pub secrets: Vec<String>,
    /// The time between SIGTERM and SIGKILL.
    pub grace: Duration,
}

/// What the working directory is, and what is put there before the program starts, in the order of these fields.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Contents {
    /// Without a workspace, the working directory is `sandbox::WORK_FOLDER`.
    pub workspace: Option<Workspace>,
    pub upload: Option<Upload>,
    /// Mesos has made downloads for this task.
    pub has_downloads: bool,
    /// The paths in `sandbox::WORK_FOLDER` at which volumes are mounted. With any, Mesos has created that folder.
    pub mounts: Vec<String>,
    pub links: Vec<Link>,
    pub uses: Vec<Use>,
    pub files: Vec<File>,
    /// Certificates in PEM that the store's certificate may be signed with, besides the public authorities.
    pub store_authorities: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Workspace {
    pub location: Location,
    /// The name of this run's folder there, such as `run-1`.
    pub run_folder: String,
    pub lender: Option<Lender>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Location {
    /// A volume or a shared folder, at `sandbox::WORKSPACE_MOUNT`.
    Mounted,
    /// The absolute path of the job's folder on a shared file system.
    Shared(String),
}

/// The other job's folder, beside this run's, whose files this run's folder links to.
#[derive(Clone, Serialize, Deserialize)]
pub struct Lender {
    pub folder: String,
    /// The job has worked in that folder itself, so the folder may have results that an upload must not hide.
    pub has_own_results: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Upload {
    pub present: Given,
    pub earlier: EarlierUpload,
}

/// Another step's artifact.
#[derive(Clone, Serialize, Deserialize)]
pub struct Use {
    /// Relative to the working directory.
    pub path: String,
    pub tree: GivenTree,
}

/// What a task may read in the store.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Given {
    /// An upload that is one tar archive.
    Archive(Source),
    Tree(GivenTree),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct GivenTree {
    pub digest: ContentDigest,
    /// Leads to the tree's root and blobs, and to those of the trees that it lists. A path names a folder in which each
    /// is a file, named by its hexadecimal digest. A URL gives lines that each have such a digest, a space and a URL.
    pub ticket: Source,
}

/// Never show this, since it grants access.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// Absolute, or else relative to the sandbox.
    Path(String),
    Url(String),
}

/// How to tell the files of a workspace's previous upload from files that steps wrote.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum EarlierUpload {
    /// The workspace has a record of the uploaded files, or has had no upload.
    OnRecord,
    /// The workspace has no such record, but that upload can supply one.
    At(Given),
    /// The workspace has no such record, and the store no longer has the upload.
    Gone,
}

/// A link in a workspace to a mount.
#[derive(Clone, Serialize, Deserialize)]
pub struct Link {
    pub path: String,
    /// Relative to the sandbox.
    pub target: String,
}

/// A file that starts with `#!` is made executable.
#[derive(Clone, Serialize, Deserialize)]
pub struct File {
    pub path: String,
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub content: Vec<u8>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Program {
    pub action: Action,
    /// These replace the image's and the agent's variables.
    pub variables: BTreeMap<String, String>,
    /// These are set only if nothing else sets them.
    pub default_variables: BTreeMap<String, String>,
    /// The user's name, for an image that may not know it. Without an image the executor looks the name up, since the
    /// agent may not have switched users.
    pub user_in_image: Option<String>,
    /// The program does not start if `/dev/shm` is smaller.
    pub shared_memory_mib: Option<u64>,
    pub outputs: Vec<String>,
    /// `None` if nothing of the task is saved in the store.
    pub staging: Option<Staging>,
    /// Only for `$GPUJOB_DEADLINE`. The controller stops the task, since an edit can change the limit.
    pub time_limit: Option<Duration>,
    pub warning: Option<Warning>,
    /// Decides how often silence is reported. The controller stops the task, since all ranks of a gang must be silent.
    pub idle_timeout: Option<Duration>,
    /// `None` if memory is not measured.
    pub memory_sample_period: Option<Duration>,
    pub checks: Checks<u16>,
    pub gpus: Gpus,
    pub python: Option<Python>,
}

/// The program runs in the first of these environments whose platform has an interpreter on the program's `PATH`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Python {
    pub environments: Vec<Environment>,
    /// The folder in which the agent keeps environments, which all users may write to. The path is absolute, or else
    /// relative to the sandbox.
    pub cache_folder: String,
    /// How much the task's user may keep there.
    pub cache_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Environment {
    pub platform: Platform,
    pub tree: GivenTree,
}

/// What to leave in the sandbox for the controller to save, as `staging.rs` describes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Staging {
    /// Each artifact's path by its name. A path is relative to the working directory, and may be `.`.
    pub artifacts: BTreeMap<String, String>,
    /// Set if the files that the program makes or changes are staged too, however it ends.
    pub changes: Option<crate::staging::Start>,
    /// The task is an array's index, so its outputs and its value are staged, and its outputs are not reported.
    pub is_index: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpus {
    pub count: u32,
    /// The task's own GPUs, on an agent that does not fence them.
    pub indexes: Option<Vec<u32>>,
    /// `None` if the agent does not name it.
    pub vendor: Option<GpuVendor>,
    /// The agent's operator wants no GPU to count as bad.
    pub skips_checks: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Action {
    Command(Vec<String>),
    Script(Script),
}

impl Default for Action {
    fn default() -> Self {
        Self::Command(Vec::new())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Script {
    pub text: String,
    /// The words of the `#!` line. Without any, the script runs under bash, or else under `/bin/sh`.
    pub interpreter: Vec<String>,
    /// Differs between the tasks that share a working directory.
    pub file_name: String,
    pub place: ScriptPlace,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ScriptPlace {
    /// In the executor's own folder.
    Aside,
    /// The same, with the working directory added to `PYTHONPATH`, so that the script can import the job's modules.
    AsideWithPythonPath,
    /// In the working directory while the step runs, since the script looks for files beside itself.
    WorkingDirectory,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Warning {
    pub signal: WarningSignal,
    /// Counted from the program's start.
    pub after: Duration,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum WarningSignal {
    Usr1,
    Usr2,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checks<Port> {
    pub readiness: Option<Check<Port>>,
    pub liveness: Option<Check<Port>>,
}

impl<Port> Default for Checks<Port> {
    fn default() -> Self {
        Self { readiness: None, liveness: None }
    }
}

/// `Port` is the port's name in a plan, and its number in a launch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check<Port> {
    pub probe: Probe<Port>,
    pub timing: Timing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Probe<Port> {
    Http { port: Port, path: String },
    Tcp { port: Port },
    Command(Vec<String>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timing {
    pub initial_delay: Duration,
    pub period: Duration,
    pub timeout: Duration,
    pub failure_threshold: u32,
    pub success_threshold: u32,
    /// Failures do not count for this long, or until the first success.
    pub startup: Duration,
}

/// The version comes apart from the instructions, so that any executor can read it.
#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    instructions: T,
}

impl Instructions {
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(&Versioned { version: VERSION, instructions: self }).unwrap_or_default()
    }

    /// The error never quotes the data, which has Secrets.
    pub fn decode(data: &[u8]) -> Result<Self, String> {
        let unreadable = |_| "it cannot read its instructions".to_owned();
        let Versioned::<serde::de::IgnoredAny> { version, .. } = serde_json::from_slice(data).map_err(unreadable)?;
        if version != VERSION {
            return Err(format!(
                "it is of version {VERSION}, and the controller needs version {version}; install the controller's own \
                 at --executor-path, with `gpujob executor --write`"
            ));
        }
        Ok(serde_json::from_slice::<Versioned<Self>>(data).map_err(unreadable)?.instructions)
    }
}

fn to_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instructions_of_another_version_are_refused_with_the_fix_and_without_their_text() {
        let refusal = |data: &str| Instructions::decode(data.as_bytes()).err().unwrap();
        assert!(refusal(r#"{"version": 0, "instructions": "hunter2"}"#).contains("gpujob executor --write"));
        assert!(!refusal(&format!(r#"{{"version": {VERSION}, "instructions": "hunter2"}}"#)).contains("hunter2"));
        assert!(Instructions::decode(&Instructions::default().encode()).is_ok());
    }
}
