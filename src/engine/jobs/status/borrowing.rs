//! `workspace.from`: a job, the borrower, works in the folder of another, the lender.
//!
//! The borrower's status has no `volumeId`, so nothing can take the volume for its own and destroy it.

use super::workspace;
use gpujob_core::api::{JobStatus, TaskRecord, WorkspaceState, WorkspaceStatus};
use gpujob_core::model::ids::{JobUid, VolumeId};

/// What a job has to lend.
#[derive(Clone, Debug, PartialEq)]
pub enum Lendable {
    Ready(Folder),
    /// No task has created it yet, or the job is unreadable.
    NotYet,
    Gone,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Folder {
    pub path: String,
    pub host: Option<String>,
    pub volume_id: Option<String>,
    /// A job that is being deleted keeps its volume for those that use it already, and takes no new borrower.
    pub is_closing: bool,
}

/// What a job with a workspace has to lend. One that borrows passes on what it has borrowed.
pub fn lendable(status: Option<&JobStatus>, is_deleted: bool) -> Lendable {
    let Some(workspace) = status.and_then(|status| status.workspace.as_ref()) else { return Lendable::NotYet };
    match workspace.state {
        WorkspaceState::Releasing | WorkspaceState::Released | WorkspaceState::Lost => Lendable::Gone,
        // A shared folder counts as ready only after a success, and a job's first step may run for a week.
        WorkspaceState::Creating if workspace.volume_id.is_some() || !status.is_some_and(has_started) => {
            Lendable::NotYet
        }
        WorkspaceState::Creating | WorkspaceState::Ready => Lendable::Ready(Folder {
            path: workspace.path.clone(),
            host: workspace.host.clone(),
            volume_id: workspace.volume_id.clone().or(workspace.borrowed_volume_id.clone()),
            is_closing: is_deleted,
        }),
    }
}

fn has_started(status: &JobStatus) -> bool {
    status.recorded_tasks().any(|task| task.start_time.is_some())
        || status.steps.iter().any(|step| step.start_time.is_some())
}

pub fn volume_id(status: &JobStatus) -> Option<VolumeId> {
    VolumeId::parse(status.workspace.as_ref()?.borrowed_volume_id.as_ref()?)
}

/// Takes the folder of the job that `workspace.from` names, if that is to be had. `None` means that no such job has a
/// workspace.
pub fn borrow(status: &mut JobStatus, lendable: Option<&Lendable>) {
    match lendable {
        Some(Lendable::Ready(folder)) if !folder.is_closing => {
            status.workspace = Some(WorkspaceStatus {
                state: WorkspaceState::Ready,
                path: folder.path.clone(),
                host: folder.host.clone(),
                borrowed_volume_id: folder.volume_id.clone(),
                ..WorkspaceStatus::default()
            });
        }
        Some(Lendable::Gone) => {
            status.workspace = Some(WorkspaceStatus { state: WorkspaceState::Lost, ..WorkspaceStatus::default() });
        }
        Some(Lendable::Ready(_) | Lendable::NotYet) | None => {}
    }
}

/// Moves a borrower that brings files to a folder of its own, beside the lender's. Otherwise its files would replace
/// those of the lender and of other borrowers. See `borrowing.sh`.
pub fn take_own_folder(status: &mut JobStatus, job: &JobUid, is_new_loan: bool) {
    // What that task unpacks would be recorded for the wrong folder.
    let is_being_prepared = !is_new_loan && status.live_tasks().any(TaskRecord::prepares_workspace);
    let Some(workspace) = &mut status.workspace else { return };
    if is_being_prepared || workspace.lender_folder.is_some() || workspace.state != WorkspaceState::Ready {
        return;
    }
    let name_start = workspace.path.rfind('/').map_or(0, |slash| slash + 1);
    workspace.lender_folder = Some(workspace.path.split_off(name_start));
    workspace.path += &format!("job-{job}-run-{}", status.run);
    workspace.began_in_lender_folder = !is_new_loan;
    let unrecorded_upload = workspace.upload.take();
    workspace::forget_contents(workspace);
    workspace.unrecorded_upload = unrecorded_upload;
}

/// Notices that the borrowed volume is gone. `of_owner` is what the job that owns it has now, if that job exists.
pub fn check_volume(status: &mut JobStatus, of_owner: Option<&Lendable>) {
    let borrowed = status.workspace.as_ref().and_then(|workspace| workspace.borrowed_volume_id.as_ref());
    let is_gone = match of_owner {
        Some(Lendable::Ready(folder)) => folder.volume_id.as_ref() != borrowed,
        Some(Lendable::NotYet) => false,
        Some(Lendable::Gone) | None => true,
    };
    if is_gone {
        workspace::set_state(status, WorkspaceState::Lost);
    }
}
