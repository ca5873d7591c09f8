//! Decides when the job releases its volume. `VolumeCollector` destroys the volume once the release is stored.

use std::time::Duration;

use super::borrowing::Loans;
use super::volume;
use crate::jobs::context::Context;
use crate::jobs::spec::JobSpec;
use gpujob_core::api::{JobStatus, StepStatus, WorkspaceState};
use gpujob_core::model::time::{Alarm, Moment, Uptime, seconds};
use gpujob_core::plan::{Plan, WorkspacePlan};

/// A deleted job waits at least this long for its volume to be destroyed.
const SHORTEST_WAIT_FOR_DESTRUCTION: Duration = seconds(30);

#[derive(Default)]
pub struct Release {
    /// Another job was using the volume at the last turn.
    is_lent: bool,
    /// When the last borrower stopped using the volume.
    returned: Option<Uptime>,
}

impl Release {
    /// Releases a volume that no task or borrower uses, if the job is deleted or `ended` its `releaseAfterSeconds` ago.
    pub fn advance(
        &mut self,
        spec: &JobSpec,
        status: &mut JobStatus,
        ended: Option<Moment>,
        loans: &Loans,
        context: &Context,
        alarm: &mut Alarm,
    ) {
        if status.volume().is_none() || status.live_tasks().next().is_some() {
            return;
        }
        if status.workspace_state() == Some(WorkspaceState::Ready) && loans.user_of(&spec.id.uid).is_some() {
            self.is_lent = true;
            return;
        }
        if std::mem::take(&mut self.is_lent) {
            self.returned = Some(alarm.now.uptime);
        }
        if let Some(deleted) = spec.deleted {
            // A deleted job waits only so long, so that an agent that never returns cannot block a namespace's
            // deletion. If the agent does return, its volume is found to have no owner, and is destroyed then.
            let patience = context.config.unreachable_grace.max(SHORTEST_WAIT_FOR_DESTRUCTION);
            let has_waited = alarm.due(deleted.max(self.returned.unwrap_or(deleted)) + patience);
            let gives_up = has_waited && context.readiness.session().is_some();
            return volume::set_state(
                status,
                if gives_up { WorkspaceState::Released } else { WorkspaceState::Releasing },
            );
        }
        // A job that has failed by an invalid edit still has steps to run, and keeps its data for them.
        if spec.has_ended_with(status)
            && status.steps.iter().all(StepStatus::is_finished)
            && let Some(Plan { workspace: Some(WorkspacePlan::Volume { release_after: Some(delay), .. }), .. }) =
                spec.valid_plan()
            && ended.is_some_and(|ended| alarm.due_by_wall(ended + *delay))
        {
            volume::set_state(status, WorkspaceState::Releasing);
        }
    }
}
