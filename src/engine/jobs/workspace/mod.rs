//! The workspace is the folder that a job's steps share. All that a job decides about it is in this module.
//!
//! | Kind | In the spec | What it is | Its rules |
//! |---|---|---|---|
//! | Volume | `workspace.size` | A Mesos persistent volume, which ties the job to one agent | `volume`, `release` |
//! | Shared | `workspace.sharedPath` | A folder on a file system that the agents share | This file |
//! | Borrowed | `workspace.from` | The workspace of another job | `borrowing` |
//!
//! `preparation` puts uploads and downloads into a workspace of any kind.
//!
//! A new kind is a field of `api::Workspace`, named in that type's CEL rules, and a variant of `plan::WorkspacePlan`.
//! `plan::program` says how its tasks reach the folder.
//! Here, `site` says where its tasks may run, and `record_launch` what status keeps of it. Only
//! a kind that uses resources of an agent also needs a new `Site`, which the scheduler places.

pub mod borrowing;
pub mod kept_files;
pub mod preparation;
pub mod release;
pub mod volume;

use self::borrowing::Loans;
use self::preparation::Preparation;
use gpujob_core::api::{JobStatus, TaskRecord, WorkspaceState, WorkspaceStatus};
use gpujob_core::engine_io::VolumeUse;
use gpujob_core::model::demand::{Site, StepNeeds};
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::plan::program::Task;
use gpujob_core::plan::{Plan, StepPlan, WorkspacePlan};

/// Where the workspace lets the job's next task run. Gives `None` while an earlier run's volume is being destroyed.
pub fn site(job: &JobUid, status: &JobStatus, plan: &Plan) -> Option<Site> {
    if let Some(volume) = borrowing::volume_id(status) {
        return Some(Site::Volume(volume));
    }
    match status.volume().map(|volume| volume.state) {
        Some(WorkspaceState::Releasing) => return None,
        Some(WorkspaceState::Ready) => return volume::volume_id(status).map(Site::Volume),
        _ => {}
    }
    let Some(WorkspacePlan::Volume { size, .. }) = plan.workspace else { return Some(Site::Anywhere) };
    let steps = plan.steps.iter().map(|step| StepNeeds { name: step.name.clone(), shape: step.shape.clone() });
    Some(Site::NewVolume { uid: job.clone(), size, envelope: plan.envelope.clone()?, steps: steps.collect() })
}

/// Records the workspace that a task is about to be launched with. Returns where in it the task works.
pub fn record_launch(
    job: &JobUid,
    status: &mut JobStatus,
    plan: &Plan,
    volume: Option<&VolumeUse>,
    task: &TaskRecord,
) -> Task {
    let mut place = Task { index: task.index, ..Task::default() };
    let (Some(kind), false) = (&plan.workspace, task.builds_environment) else { return place };
    if let Some(path) = kind.path_of_run(status.run) {
        let ready = status.workspace.take().filter(|before| before.state == WorkspaceState::Ready);
        let workspace = status.workspace.insert(WorkspaceStatus { path, ..ready.unwrap_or_default() });
        if let Some(volume) = volume {
            workspace.volume_id = Some(volume.id().to_string());
            workspace.host = Some(task.host.clone());
            workspace.agent_id = Some(task.agent_id.clone());
        }
    }
    if let Some(workspace) = &mut status.workspace {
        if task.prepares_workspace() && task.upload.is_some() {
            preparation::begin_unpacking(workspace);
        }
        place.run_path = Some(workspace.path.clone());
        place.lender_folder = workspace.lender_folder.clone();
        place.began_in_lender_folder = workspace.began_in_lender_folder;
    }
    place.borrower = plan.lender().map(|_| job.clone());
    place
}

/// A task that has succeeded has worked in the workspace, which shows that the workspace exists.
pub fn task_succeeded(status: &mut JobStatus) {
    if status.workspace_state() == Some(WorkspaceState::Creating) {
        volume::set_state(status, WorkspaceState::Ready);
    }
}

/// Each run starts with an empty folder. A lost workspace is created anew, and a borrowed one is borrowed anew.
pub fn begin_run(status: &mut JobStatus, plan: &Plan) {
    if is_lost(status) || plan.lender().is_some() {
        status.workspace = None;
    }
    if let Some(workspace) = &mut status.workspace {
        preparation::forget_contents(workspace);
    }
}

pub fn is_lost(status: &JobStatus) -> bool {
    status.workspace_state() == Some(WorkspaceState::Lost)
}

/// Why the step's workspace is lost, as the words after "STEP cannot run:".
pub fn why_lost(step: &StepPlan) -> String {
    match &step.workspace {
        Some(WorkspacePlan::Borrowed(lender)) => format!("the workspace of {lender} is gone"),
        _ => "Mesos says that the workspace's agent is gone for good".into(),
    }
}

/// What the job needs from outside before it can have a workspace, as the words after "STEP waits for".
pub fn prerequisite(status: &JobStatus, plan: &Plan) -> Option<String> {
    let lender = plan.lender().filter(|_| status.workspace.is_none())?;
    Some(format!("a GpuJob {lender} in this namespace to have a workspace"))
}

/// Whether a task creates or fills the workspace. Only one such task of a job runs at a time.
#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    None,
    /// The task creates a shared folder or fetches downloads. Other steps can run meanwhile.
    BesideSteps,
    /// The task waits for every live task, since a live task may be creating the volume, or running code that an upload
    /// would replace.
    Alone,
}

impl Setup {
    pub fn of(site: &Site, preparation: Option<&Preparation>) -> Self {
        match (site, preparation) {
            (Site::NewVolume { .. }, _) | (_, Some(Preparation { upload: Some(_), .. })) => Self::Alone,
            (_, Some(_)) => Self::BesideSteps,
            (_, None) => Self::None,
        }
    }

    /// The tasks of this job or of a borrower that must end first, as the words after "STEP waits for".
    pub fn tasks_in_the_way(self, job: &JobRef, status: &JobStatus, step: &StepPlan, loans: &Loans) -> Option<String> {
        let is_in_the_way = |task: &&TaskRecord| {
            self == Self::Alone && !task.builds_environment || self == Self::BesideSteps && task.prepares_workspace()
        };
        if let Some(task) = status.live_tasks().find(is_in_the_way) {
            if task.prepares_workspace() || !preparation::needs_upload(step, status) {
                return Some(format!("{} to set up the workspace", task.step));
            }
            return Some(format!("{} to end, since a new upload is not unpacked under a running task", task.step));
        }
        if !preparation::replaces_upload(step, status) {
            return None;
        }
        let borrower = loans.running_borrower(job)?;
        Some(format!("the tasks of the GpuJob {borrower} to end, since a new upload would change their files"))
    }
}
