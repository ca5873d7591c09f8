//! The names that tie things on Mesos to their job. They are stored, so their formats never change.

use std::fmt;

use crate::api::TaskRecord;
pub use crate::api::{AgentId, JobUid, OfferId, TaskId};

/// Starts the name of each reader: a job that reads a volume's files for `ls` and `cp`.
pub const READER_PREFIX: &str = "gpujob-reader-";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepKey {
    pub job: JobUid,
    pub step: String,
}

/// A GpuJob, a GpuCronJob or a GpuService.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct JobRef {
    pub uid: JobUid,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TaskAddress {
    pub task_id: TaskId,
    pub agent_id: AgentId,
}

impl TaskAddress {
    pub fn of(task: &TaskRecord) -> Self {
        Self { task_id: task.id.clone(), agent_id: task.agent_id.clone() }
    }
}

/// `NAMESPACE/JOB/STEP`, with `/INDEX` for an array's index or a rank.
pub fn task_name(job: &JobRef, step: &str, index: Option<u32>) -> String {
    let index = index.map(|index| format!("/{index}")).unwrap_or_default();
    format!("{}/{}/{step}{index}", job.namespace, job.name)
}

/// The reverse of `task_name`. The job's UID comes from `task_id`.
pub fn parse_task_name(name: &str, task_id: &TaskId) -> Option<(JobRef, String, Option<u32>)> {
    let (namespace, job, step, index) = match name.split('/').collect::<Vec<_>>()[..] {
        [namespace, job, step] => (namespace, job, step, None),
        [namespace, job, step, index] => (namespace, job, step, Some(index.parse().ok()?)),
        _ => return None,
    };
    let job = JobRef { uid: task_id.job()?.into(), namespace: namespace.into(), name: job.into() };
    Some((job, step.into(), index))
}

pub fn namespace_of_task(task_name: &str) -> Option<&str> {
    let (namespace, _) = task_name.split_once('/')?;
    is_dns_label(namespace).then_some(namespace)
}

/// A volume's persistence id. It names the owning job and, to be unique, the launch that created the volume.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VolumeId {
    pub installation: String,
    pub namespace: String,
    pub uid: JobUid,
    pub launch: u64,
}

impl VolumeId {
    pub fn parse(text: &str) -> Option<Self> {
        let ["gpujob", installation, namespace, uid, launch] = text.split('_').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            installation: installation.into(),
            namespace: namespace.into(),
            uid: uid.into(),
            launch: launch.parse().ok()?,
        })
    }
}

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "gpujob_{}_{}_{}_{}", self.installation, self.namespace, self.uid, self.launch)
    }
}

/// A job's own folder under `workspace.sharedPath`.
pub fn shared_folder(namespace: &str, name: &str, uid: &JobUid) -> String {
    format!("gpujob_{namespace}_{name:.63}_{uid}")
}

/// The namespace that owns a shared folder or a volume's folder of this name.
pub fn folder_namespace(folder: &str) -> Option<&str> {
    match folder.split('_').collect::<Vec<_>>()[..] {
        ["gpujob", namespace, _, _] | ["gpujob", _, namespace, _, _] => Some(namespace),
        _ => None,
    }
}

/// `host:port`, with an IPv6 address in brackets.
pub fn host_and_port(host: &str, port: impl fmt::Display) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && is_name_part(text)
}

/// Whether the text is a DNS subdomain, as most Kubernetes names must be.
pub fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_name_part)
}

fn is_name_part(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
        && text.trim_matches('-') == text
}
