//! The folder that a job's steps share, and the limits that sharing it puts on them.
//!
//! `program/contents.rs` has what a task does to enter and fill that folder.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::graph::Graph;
use super::paths::HostPath;
use super::policy::Policy;
use crate::api::quantity::Size;
use crate::api::{FieldError, File, InField, Volume, Workspace};
use crate::model::ids::{JobRef, shared_folder};
use crate::model::time::seconds;
use gpujob_contract::sandbox::LINKED_MOUNTS;

/// Append this to any advice to change a workspace, since the API server refuses that edit.
const WORKSPACE_IS_FIXED: &str =
    " (a workspace cannot be edited, so create a job under another name; deleting this one deletes its volume's files)";

#[derive(Clone, Debug)]
pub enum WorkspacePlan {
    /// A Mesos persistent volume. `size` is in thousandths of a MiB.
    Volume { size: u64, release_after: Option<Duration> },
    /// The absolute path of the job's own folder on a shared file system.
    Shared(String),
    /// The name of the lender: the job whose workspace this job borrows.
    Borrowed(String),
}

impl WorkspacePlan {
    pub(super) fn new(workspace: &Workspace, job: &JobRef, policy: &Policy) -> Result<Self, FieldError> {
        match (&workspace.size, &workspace.shared_path, &workspace.from) {
            (Some(size), None, None) => Self::volume(size, workspace.release_after_seconds, policy),
            (None, Some(shared_path), None) => Self::shared(shared_path, job, policy),
            (None, None, Some(from)) if *from == job.name => {
                Err(FieldError::new("spec.workspace.from", format!("must name another job{WORKSPACE_IS_FIXED}")))
            }
            (None, None, Some(from)) => Ok(Self::Borrowed(from.clone())),
            _ => Err(FieldError::new("spec.workspace", "must have exactly one of size and sharedPath, or else from")),
        }
    }

    /// The path of a run's folder: absolute on a shared file system, or else relative to the volume. `None` for another
    /// job's workspace, whose path is not known yet.
    pub fn path_of_run(&self, run: u32) -> Option<String> {
        match self {
            Self::Volume { .. } => Some(format!("run-{run}")),
            Self::Shared(folder) => Some(format!("{folder}/run-{run}")),
            Self::Borrowed(_) => None,
        }
    }

    /// `field` is `nodes` or `groups`, in the step at `path`.
    pub(super) fn check_gang(&self, path: &str, field: &str) -> Result<(), FieldError> {
        if matches!(self, Self::Volume { .. }) {
            let message = format!(
                "does not go with workspace.size, which is on one agent; remove {field}, or use \
                 workspace.sharedPath{WORKSPACE_IS_FIXED}"
            );
            return Err(FieldError::new(format!("{path}.{field}"), message));
        }
        Ok(())
    }

    fn volume(size: &Size, release_after_seconds: Option<u32>, policy: &Policy) -> Result<Self, FieldError> {
        let field = "spec.workspace.size";
        if policy.cannot_reserve {
            let message = "needs a reservation, which the role * cannot make; change --mesos-role, and then give the \
                           job a new spec.retryId";
            return Err(FieldError::new(field, message));
        }
        let mebibytes = size.mebibytes().in_field(field)?;
        Ok(Self::Volume { size: mebibytes * 1000, release_after: release_after_seconds.map(seconds) })
    }

    fn shared(shared_path: &str, job: &JobRef, policy: &Policy) -> Result<Self, FieldError> {
        let field = "spec.workspace.sharedPath";
        if let Err(problem) = shared_path.parse::<HostPath>() {
            return Err(FieldError::new(field, format!("{problem}{WORKSPACE_IS_FIXED}")));
        }
        let parent = policy.host_path(&job.namespace, shared_path).in_field(field)?;
        let folder = shared_folder(&job.namespace, &job.name, &job.uid);
        Ok(Self::Shared(format!("{}/{folder}", parent.trim_end_matches('/'))))
    }
}

/// A volume with a relative `mountPath`, in a step with a workspace. It is mounted elsewhere in the sandbox, and the
/// working directory gets a symbolic link to it.
pub struct LinkedMount<'a> {
    /// The position among the step's volumes.
    pub index: usize,
    /// The path of the link, within the working directory.
    pub link: &'a str,
}

impl LinkedMount<'_> {
    /// The path of the mount itself, within the sandbox.
    pub fn target(&self) -> String {
        format!("{LINKED_MOUNTS}/{}", self.index)
    }
}

/// What one step puts into the workspace before its program starts.
#[derive(Default)]
pub struct Contribution<'a> {
    pub step_name: &'a str,
    pub files: &'a [Arc<File>],
    pub volumes: &'a [Arc<Volume>],
    /// Every task of the step has an image.
    pub has_image: bool,
}

impl<'a> Contribution<'a> {
    pub fn linked_mounts(&self) -> impl Iterator<Item = LinkedMount<'a>> + use<'a> {
        let mounts =
            self.volumes.iter().enumerate().map(|(index, volume)| LinkedMount { index, link: &volume.mount_path });
        mounts.filter(|mount| !mount.link.starts_with('/'))
    }

    /// Refuses links in a step of several tasks without an image, since such a link leads into one task's sandbox.
    pub fn check_for_several_tasks(&self, path: &str) -> Result<(), FieldError> {
        if !self.has_image && self.linked_mounts().next().is_some() {
            let message = "tasks that share a workspace need an absolute mountPath, or an image";
            return Err(FieldError::with_colon(format!("{path}.volumes"), message));
        }
        Ok(())
    }

    fn by_path(&self) -> BTreeMap<&'a str, Placed<'a>> {
        let mut placed = BTreeMap::new();
        for mount in self.linked_mounts() {
            placed.insert(mount.link, Placed::Link { target: mount.target(), has_image: self.has_image });
        }
        for file in self.files {
            if let Some(name) = &file.name {
                placed.insert(name, Placed::File(&file.content));
            }
        }
        placed
    }
}

/// What the executor puts at a path of the workspace before a step's program starts.
enum Placed<'a> {
    File(&'a Option<String>),
    /// A link to a mount. Without an image, the target is in one task's sandbox. With an image, all tasks share the
    /// path.
    Link {
        target: String,
        has_image: bool,
    },
}

impl Placed<'_> {
    fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            // Pointers are compared first, since files from the defaults are shared and can be large.
            (Self::File(one), Self::File(other)) => std::ptr::eq(*one, *other) || one == other,
            (Self::Link { target: one, has_image: true }, Self::Link { target: other, has_image: true }) => {
                one == other
            }
            _ => false,
        }
    }
}

/// Refuses steps that can run at the same time and put different things at one path, since one step would then read
/// what was meant for the other.
pub fn check_conflicts(steps: &[Contribution], graph: &Graph) -> Result<(), FieldError> {
    let mut by_path = BTreeMap::<&str, Vec<(usize, Placed)>>::new();
    for (position, step) in steps.iter().enumerate() {
        for (path, placed) in step.by_path() {
            let others = by_path.entry(path).or_default();
            let conflict =
                others.iter().find(|(other, its)| graph.can_overlap(*other, position) && !its.is_same_as(&placed));
            if let Some((other, _)) = conflict {
                let (field, fix) = match placed {
                    Placed::File(_) => ("files", "give the files different names"),
                    Placed::Link { .. } => ("volumes", "use an absolute mountPath, or a different one in each"),
                };
                let message = format!(
                    "{} and {} can run at the same time, and each needs its own {path} in the workspace; {fix}",
                    steps[*other].step_name, step.step_name
                );
                return Err(FieldError::with_colon(format!("spec.steps[{position}].{field}"), message));
            }
            others.push((position, placed));
        }
    }
    Ok(())
}
