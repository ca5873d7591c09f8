//! A preparation is a small task that runs before some steps. It creates a shared folder for an image, unpacks the
//! upload, or fetches what is marked `once`.
//!
//! That work has a task of its own because only a task's success shows that the files are whole. None of the step has
//! run by then, so a preparation can safely be repeated. It also leaves the step's GPUs free meanwhile.

use std::collections::BTreeSet;

use gpujob_core::api::{Fetch, JobStatus, Reason, TaskRecord, WorkspaceState, WorkspaceStatus};
use gpujob_core::model::amounts::{Amounts, Gpus, ResourceKind};
use gpujob_core::model::demand::Shape;
use gpujob_core::plan::downloads::{self, Essentials};
use gpujob_core::plan::{Plan, StepPlan, WorkspacePlan};

const FOLDER_CPU: u64 = 100;
const FOLDER_MEMORY: u64 = 32_000;
/// Past this many recorded downloads, status forgets those that edits have removed from the job.
const FETCHED_KEPT: usize = 256;
/// A preparation that fails for one of these reasons is retried. Any other failure of its own fails the step at once.
pub const DOWNLOAD_FAILURES: [Reason; 3] = [Reason::FetchFailed, Reason::StartTimeout, Reason::OutOfDisk];

#[derive(Clone, Debug)]
pub struct Preparation {
    pub downloads: Vec<Fetch>,
    /// The digest of the upload to unpack.
    pub upload: Option<String>,
}

impl Preparation {
    /// `None` when the step itself can be launched.
    pub fn needed(step: &StepPlan, plan: &Plan, status: &JobStatus) -> Option<Self> {
        // Mesos mounts only a folder that exists, and only a task outside the image can create it.
        let lacks_folder = matches!(step.workspace, Some(WorkspacePlan::Shared(_)))
            && step.task_plans().any(|task| task.image.is_some())
            && status.workspace_state() != Some(WorkspaceState::Ready);
        let downloads = missing_downloads(step, plan, status);
        let upload = if step.workspace.is_some() && needs_upload(step, status) { step.upload.clone() } else { None };
        if lacks_folder || !downloads.is_empty() || upload.is_some() { Some(Self { downloads, upload }) } else { None }
    }

    /// What the preparation needs, on an agent that also suits the step.
    pub fn shape(&self, step: &Shape) -> Shape {
        let need = if self.downloads.is_empty() && self.upload.is_none() {
            Amounts::default().with(ResourceKind::Cpu, FOLDER_CPU).with(ResourceKind::Memory, FOLDER_MEMORY)
        } else {
            step.need.with_gpus(Gpus::NONE)
        };
        Shape { need, rules: step.rules.clone(), ..Shape::default() }
    }
}

/// Whether the step's next task has to fetch the upload. Without a workspace, every task does.
pub fn needs_upload(step: &StepPlan, status: &JobStatus) -> bool {
    let unpacked = status.workspace.as_ref().and_then(|workspace| workspace.upload.as_ref());
    step.upload.is_some() && step.upload.as_ref() != unpacked
}

pub fn replaces_upload(step: &StepPlan, status: &JobStatus) -> bool {
    needs_upload(step, status) && status.workspace.as_ref().is_some_and(|workspace| workspace.upload.is_some())
}

/// The digests of the uploads that the step's next task fetches.
pub fn uploads_to_fetch(step: &StepPlan, status: &JobStatus) -> Vec<String> {
    if !needs_upload(step, status) {
        return Vec::new();
    }
    let unrecorded = status.workspace.as_ref().and_then(unrecorded_upload);
    step.upload.iter().chain(unrecorded).cloned().collect()
}

/// The upload that an earlier gpujob release unpacked without recording its files. It is fetched again to record them,
/// or the next upload would mistake those files for a step's work.
fn unrecorded_upload(workspace: &WorkspaceStatus) -> Option<&String> {
    if workspace.has_upload_record { None } else { workspace.upload.as_ref().or(workspace.unrecorded_upload.as_ref()) }
}

/// Records that a task is about to unpack an upload. Until the task ends, neither the old nor the new upload is whole.
pub fn begin_unpacking(workspace: &mut WorkspaceStatus) {
    workspace.unrecorded_upload = unrecorded_upload(workspace).cloned();
    workspace.upload = None;
    workspace.kept_files.clear();
    workspace.kept_file_count = None;
    workspace.has_upload_record = workspace.unrecorded_upload.is_none();
}

/// Notes what the task that prepared the workspace has unpacked. The spec may name another upload by now.
pub fn record_unpacked(status: &mut JobStatus, task: &TaskRecord) {
    if let (Some(workspace), Some(upload)) = (&mut status.workspace, &task.upload) {
        workspace.upload = Some(upload.clone());
        workspace.has_upload_record |= workspace.unrecorded_upload.take().is_some();
    }
}

fn missing_downloads(step: &StepPlan, plan: &Plan, status: &JobStatus) -> Vec<Fetch> {
    let fetched = status.workspace.as_ref().map_or(&[][..], |workspace| &workspace.fetched);
    let mut missing = BTreeSet::new();
    for fetch in &step.fetch {
        if step.fetches_once(fetch) && !fetched.contains(&downloads::identity(fetch)) {
            missing.insert(Essentials::of(fetch));
        }
    }
    if missing.is_empty() {
        return Vec::new();
    }
    // A download is not missing if an ancestor has fetched it, even without `once`.
    let ancestors = plan.position(&step.name).map(|position| plan.graph.node(position).awaited).unwrap_or_default();
    for ancestor in ancestors.iter() {
        if status.steps[ancestor].start_time.is_some() {
            for fetch in &plan.steps[ancestor].fetch {
                missing.remove(&Essentials::of(fetch));
            }
        }
    }
    downloads::for_mesos(&step.fetch, |fetch| step.fetches_once(fetch) && missing.contains(&Essentials::of(fetch)))
}

pub fn record_fetched(status: &mut JobStatus, step: &StepPlan, plan: &Plan) {
    let Some(workspace) = &mut status.workspace else { return };
    for identity in step.downloads_once() {
        if !workspace.fetched.contains(&identity) {
            workspace.fetched.push(identity);
        }
    }
    if workspace.fetched.len() > FETCHED_KEPT {
        let in_use: BTreeSet<String> = plan.downloads_once();
        workspace.fetched.retain(|identity| in_use.contains(identity));
    }
}

pub fn forget_contents(workspace: &mut WorkspaceStatus) {
    workspace.fetched.clear();
    workspace.upload = None;
    workspace.has_upload_record = false;
    workspace.unrecorded_upload = None;
    workspace.kept_files.clear();
    workspace.kept_file_count = None;
}

/// Records the downloads of steps that have begun, in case an edit has just marked them `once`.
pub fn record_downloads_now_marked_once(status: &mut JobStatus, plan: &Plan) {
    for (position, step_plan) in plan.steps.iter().enumerate() {
        let step = &status.steps[position];
        if step.start_time.is_some() && step.settings_hash != step_plan.settings_hash {
            record_fetched(status, step_plan, plan);
        }
    }
}
