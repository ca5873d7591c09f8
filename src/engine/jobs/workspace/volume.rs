//! `workspace.size`: a persistent volume. It is Creating, Ready, Releasing and Released in that order, or else Lost.

use std::time::Duration;

use crate::interface::VolumeGrant;
use crate::jobs::context::Context;
use crate::jobs::spec::JobSpec;
use crate::readiness::Session;
use gpujob_core::api::{JobStatus, WorkspaceState};
use gpujob_core::engine_io::{Call, Cause, Effect, MesosState, Update, VolumeUse};
use gpujob_core::model::ids::{AgentId, JobRef, TaskAddress, TaskId, VolumeId};
use gpujob_core::model::time::{Alarm, Uptime, seconds};

const AGENT_PROBE_PERIOD: Duration = seconds(10);

pub fn set_state(status: &mut JobStatus, state: WorkspaceState) {
    if let Some(workspace) = &mut status.workspace {
        workspace.state = state;
    }
}

/// The id of the job's persistent volume, for as long as that may exist.
pub fn volume_id(status: &JobStatus) -> Option<VolumeId> {
    VolumeId::parse(status.volume()?.volume_id.as_ref()?)
}

/// Gives a new volume its id, which is made from the number of the `launch` that creates the volume.
pub fn name_granted(granted: VolumeGrant, job: &JobRef, session: &Session, launch: u64) -> VolumeUse {
    match granted {
        VolumeGrant::Existing(volume) => VolumeUse::Existing(volume),
        VolumeGrant::New(disk) => {
            let installation = session.installation.clone();
            let id = VolumeId { installation, namespace: job.namespace.clone(), uid: job.uid.clone(), launch };
            VolumeUse::New(id, disk)
        }
    }
}

/// Makes a new volume Ready once an update shows that the launch, and so the volume, has reached the agent. If tied to
/// the agent earlier, the job could wait for ever for a volume that was never made.
pub fn confirm_creation(status: &mut JobStatus, update: &Update) {
    // The master reports a task as starting before any agent has heard of it.
    let is_from_agent = update.uuid.is_some() || update.cause == Cause::Echo && update.state != MesosState::Starting;
    let has_arrived =
        is_from_agent && !matches!(update.state, MesosState::Dropped | MesosState::Error | MesosState::Unreachable);
    let is_creating = status.volume().is_some_and(|volume| volume.state == WorkspaceState::Creating);
    let has_volume = status.live_task(&update.task.task_id).is_some_and(|task| !task.builds_environment);
    if has_arrived && is_creating && has_volume {
        set_state(status, WorkspaceState::Ready);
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

/// Records the volume's agent, since an agent can come back under a new id. Returns whether the id has changed.
pub fn follow_agent(status: &mut JobStatus, id: &VolumeId, agent_id: &AgentId) -> bool {
    let has_moved = status
        .volume()
        .is_some_and(|volume| volume.agent_id.as_ref() != Some(agent_id) && volume.volume_id == Some(id.to_string()));
    if has_moved && let Some(workspace) = &mut status.workspace {
        workspace.agent_id = Some(agent_id.clone());
    }
    has_moved
}

/// Asks Mesos about the volume's agent while the job needs the volume and has no task there. With no task to report
/// on, Mesos would never say that the agent is gone.
pub fn probe_agent(
    spec: &JobSpec,
    status: &JobStatus,
    next_probe: &mut Uptime,
    context: &mut Context,
    alarm: &mut Alarm,
) {
    let Some(volume) = status.volume() else { return };
    let is_needed = volume.state == WorkspaceState::Releasing
        || volume.state == WorkspaceState::Ready && !spec.has_ended_with(status);
    let can_ask = context.readiness.session().is_some();
    if is_needed && can_ask && status.live_tasks().next().is_none() && alarm.tick(next_probe, AGENT_PROBE_PERIOD) {
        let agent_id = volume.agent_id.clone().unwrap_or_default();
        let probe = TaskAddress { task_id: TaskId::agent_probe(&spec.id.uid), agent_id };
        context.effects.push(Effect::Call(Call::Reconcile(vec![probe])));
    }
}

pub fn is_releasing(status: &JobStatus) -> bool {
    status.workspace_state() == Some(WorkspaceState::Releasing)
}

pub fn is_given_up(status: &JobStatus) -> bool {
    is_releasing(status) || status.workspace_state() == Some(WorkspaceState::Released)
}

pub fn destroyed(status: &mut JobStatus) {
    set_state(status, WorkspaceState::Released);
}
