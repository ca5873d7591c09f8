//! The states of a job's workspace: Creating, Ready, Releasing and Released, or else Lost.

use super::preparation;
use gpujob_core::api::{JobStatus, StepStatus, TaskRecord, WorkspaceState, WorkspaceStatus};
use gpujob_core::engine_io::{Cause, MesosState, Update, VolumeUse};
use gpujob_core::model::ids::{AgentId, VolumeId};
use gpujob_core::model::time::{Alarm, Moment};
use gpujob_core::plan::{Plan, WorkspacePlan};

pub fn set_state(status: &mut JobStatus, state: WorkspaceState) {
    if let Some(workspace) = &mut status.workspace {
        workspace.state = state;
    }
}

/// The id of the job's persistent volume, for as long as that may exist.
pub fn volume_id(status: &JobStatus) -> Option<VolumeId> {
    VolumeId::parse(status.volume()?.volume_id.as_ref()?)
}

/// Records the workspace that a task is about to be launched with.
pub fn record_launch(status: &mut JobStatus, plan: &WorkspacePlan, volume: Option<&VolumeUse>, task: &TaskRecord) {
    if let Some(path) = plan.path_of_run(status.run) {
        let ready = status.workspace.take().filter(|before| before.state == WorkspaceState::Ready);
        let workspace = status.workspace.insert(WorkspaceStatus { path, ..ready.unwrap_or_default() });
        if let Some(volume) = volume {
            workspace.volume_id = Some(volume.id().to_string());
            workspace.host = Some(task.host.clone());
            workspace.agent_id = Some(task.agent_id.clone());
        }
    }
    if let Some(workspace) = &mut status.workspace
        && task.prepares_workspace()
        && task.upload.is_some()
    {
        preparation::begin_unpacking(workspace);
    }
}

/// Forgets what the last folder held, when the job moves to another.
pub fn forget_contents(workspace: &mut WorkspaceStatus) {
    workspace.fetched.clear();
    workspace.upload = None;
    workspace.has_upload_record = false;
    workspace.unrecorded_upload = None;
    workspace.kept_files.clear();
    workspace.kept_file_count = None;
}

/// Only an update from the agent itself shows that the launch arrived, and the volume with it. Until then the job is not
/// tied to that agent, or it could wait for ever for a volume that was never made.
pub fn confirm_creation(status: &mut JobStatus, update: &Update) {
    // The master reports a task as starting before any agent has heard of it.
    let is_from_agent = update.uuid.is_some() || update.cause == Cause::Echo && update.state != MesosState::Starting;
    let has_arrived =
        is_from_agent && !matches!(update.state, MesosState::Dropped | MesosState::Error | MesosState::Unreachable);
    let is_creating = status.volume().is_some_and(|volume| volume.state == WorkspaceState::Creating);
    if has_arrived && is_creating && status.live_task(&update.task.task_id).is_some() {
        set_state(status, WorkspaceState::Ready);
    }
}

/// Whether the job, which `ended` then, has been over for its `releaseAfterSeconds`.
pub fn is_release_due(status: &JobStatus, plan: &Plan, ended: Moment, alarm: &mut Alarm) -> bool {
    // A job that has failed by an invalid edit still has steps to run, and keeps its data for them.
    if !status.steps.iter().all(StepStatus::is_finished) {
        return false;
    }
    match plan.workspace {
        Some(WorkspacePlan::Volume { release_after: Some(delay), .. }) => alarm.due_by_wall(ended + delay),
        _ => false,
    }
}

/// An operator has told Mesos that the agent will never come back.
pub fn agent_gone(status: &mut JobStatus, agent_id: &AgentId) {
    let Some(volume) = status.volume().filter(|volume| volume.agent_id.as_ref() == Some(agent_id)) else { return };
    match volume.state {
        WorkspaceState::Ready => set_state(status, WorkspaceState::Lost),
        WorkspaceState::Releasing => set_state(status, WorkspaceState::Released),
        WorkspaceState::Creating | WorkspaceState::Released | WorkspaceState::Lost => {}
    }
}

/// An agent can come back under a new id, with its volumes. Returns whether it has.
pub fn follow_volume(status: &mut JobStatus, id: &VolumeId, agent_id: &AgentId) -> bool {
    let has_moved = status
        .volume()
        .is_some_and(|volume| volume.agent_id.as_ref() != Some(agent_id) && volume.volume_id == Some(id.to_string()));
    if has_moved && let Some(workspace) = &mut status.workspace {
        workspace.agent_id = Some(agent_id.clone());
    }
    has_moved
}

/// The volume's agent, while the job waits for it with no task there. Mesos has to be asked whether it is gone.
pub fn awaited_agent(status: &JobStatus, has_ended: bool) -> Option<AgentId> {
    let volume = status.volume()?;
    let is_needed = volume.state == WorkspaceState::Releasing || volume.state == WorkspaceState::Ready && !has_ended;
    if !is_needed || status.live_tasks().next().is_some() {
        return None;
    }
    Some(volume.agent_id.clone().unwrap_or_default())
}
