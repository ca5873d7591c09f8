//! Where a step's volumes and its workspace are mounted.

use super::attempt::Task;
use super::working_directory::shared_folder;
use crate::api::Volume;
use crate::model::sandbox::WORKSPACE_MOUNT;
use crate::plan::paths::LINKED_MOUNTS;
use crate::plan::step::StepPlan;

/// A volume with a relative `mountPath`, in a step with a workspace. It is mounted elsewhere in the sandbox, and the
/// working directory gets a symbolic link to it.
pub struct LinkedMount<'a> {
    /// Its position among the step's volumes.
    index: usize,
    /// The path of the link, within the working directory.
    pub link: &'a str,
}

impl LinkedMount<'_> {
    /// The path of the mount itself, within the sandbox.
    pub fn target(&self) -> String {
        format!("{LINKED_MOUNTS}/{}", self.index)
    }
}

pub fn linked_mounts(step: &StepPlan) -> Vec<LinkedMount<'_>> {
    if step.workspace.is_none() {
        return Vec::new();
    }
    let mut linked = Vec::new();
    for (index, volume) in step.volumes.iter().enumerate() {
        if !volume.mount_path.starts_with('/') {
            linked.push(LinkedMount { index, link: &volume.mount_path });
        }
    }
    linked
}

/// The host paths that Mesos is asked to mount.
pub fn for_mesos(step: &StepPlan, task: &Task) -> Vec<Volume> {
    let mut mounts: Vec<Volume> = step.volumes.iter().map(|volume| Volume::clone(volume)).collect();
    for linked in linked_mounts(step) {
        mounts[linked.index].mount_path = linked.target();
    }
    if let Some(folder) = task.run_path.as_deref().and_then(shared_folder)
        && step.image.is_some()
    {
        mounts.push(Volume { host_path: folder.into(), mount_path: WORKSPACE_MOUNT.into(), read_only: None });
    }
    mounts
}
