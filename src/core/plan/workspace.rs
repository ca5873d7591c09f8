//! The plan of the folder that a job's steps share.

use std::time::Duration;

use super::host_path::HostPath;
use super::paths;
use super::policy::Policy;
use crate::api::quantity::Size;
use crate::api::{FieldError, Workspace};
use crate::model::ids::{JobRef, shared_folder};
use crate::model::time::seconds;

/// This text follows any advice to change a workspace, since the API server refuses that edit.
pub const WORKSPACE_IS_FIXED: &str =
    " (a workspace cannot be edited, so create a job under another name; deleting this one deletes its volume's files)";

#[derive(Clone, Debug)]
pub enum WorkspacePlan {
    /// A Mesos persistent volume. `size` is in thousandths of a MiB.
    Volume { size: u64, release_after: Option<Duration> },
    /// The absolute path of the job's own folder on a shared file system.
    Shared(String),
    /// The name of the job whose workspace this one uses.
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

    /// The path of a run's folder: absolute on a shared file system, and else within the volume. A borrowed workspace has
    /// no path until its lender is known.
    pub fn path_of_run(&self, run: u32) -> Option<String> {
        match self {
            Self::Volume { .. } => Some(format!("run-{run}")),
            Self::Shared(folder) => Some(format!("{folder}/run-{run}")),
            Self::Borrowed(_) => None,
        }
    }

    fn volume(size: &Size, release_after_seconds: Option<u32>, policy: &Policy) -> Result<Self, FieldError> {
        let field = "spec.workspace.size";
        if policy.cannot_reserve {
            let message = "needs a reservation, which the role * cannot make; change --mesos-role, and then give the \
                           job a new spec.retryId";
            return Err(FieldError::new(field, message));
        }
        let mebibytes = size.mebibytes().map_err(|problem| FieldError::new(field, problem))?;
        Ok(Self::Volume { size: mebibytes * 1000, release_after: release_after_seconds.map(seconds) })
    }

    fn shared(shared_path: &str, job: &JobRef, policy: &Policy) -> Result<Self, FieldError> {
        let field = "spec.workspace.sharedPath";
        if let Err(problem) = shared_path.parse::<HostPath>() {
            return Err(FieldError::new(field, format!("{problem}{WORKSPACE_IS_FIXED}")));
        }
        let parent =
            paths::allowed(shared_path, &job.namespace, policy).map_err(|problem| FieldError::new(field, problem))?;
        let folder = shared_folder(&job.namespace, &job.name, &job.uid);
        Ok(Self::Shared(format!("{}/{folder}", parent.trim_end_matches('/'))))
    }
}
