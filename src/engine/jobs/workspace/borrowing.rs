//! `workspace.from`: one job, the borrower, works in the folder of another, the lender.
//!
//! The borrower's status has no `volumeId`, so the volume is never destroyed as the borrower's own.

use std::collections::{BTreeMap, BTreeSet};

use super::{preparation, volume};
use crate::jobs::spec::JobSpec;
use gpujob_core::api::{JobStatus, TaskRecord, WorkspaceState, WorkspaceStatus};
use gpujob_core::model::ids::{JobRef, JobUid, VolumeId};
use gpujob_core::plan::Plan;

#[derive(Clone, Debug, PartialEq)]
enum Lendable {
    Ready(Folder),
    /// No task has created the workspace yet, or the job is unreadable.
    NotYet,
    Gone,
}

#[derive(Clone, Debug, PartialEq)]
struct Folder {
    path: String,
    host: Option<String>,
    volume_id: Option<String>,
    /// The lender is being deleted. It keeps its volume for its present borrowers, and takes no new one.
    is_closing: bool,
}

/// What a job with a workspace has to lend. A borrower lends what it has borrowed.
fn lendable(status: Option<&JobStatus>, is_deleted: bool) -> Lendable {
    let Some(workspace) = status.and_then(|status| status.workspace.as_ref()) else { return Lendable::NotYet };
    match workspace.state {
        WorkspaceState::Releasing | WorkspaceState::Released | WorkspaceState::Lost => Lendable::Gone,
        // A shared folder is lent once a task has started in it. It is Ready only after a success, which may take a
        // week.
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
    status.recorded_tasks().any(|task| task.start_time.is_some() && !task.builds_environment)
        || status.steps.iter().any(|step| step.start_time.is_some())
}

pub fn volume_id(status: &JobStatus) -> Option<VolumeId> {
    VolumeId::parse(status.workspace.as_ref()?.borrowed_volume_id.as_ref()?)
}

/// Borrows the workspace that `workspace.from` names once there is one, and notices when it is gone.
pub fn follow_lender(spec: &JobSpec, status: &mut JobStatus, plan: &Plan, loans: &Loans) {
    let Some(lender) = plan.lender() else { return };
    let is_new_loan = status.workspace.is_none();
    if is_new_loan {
        let lender = loans.by_name.get(&JobName::new(&spec.id.namespace, lender));
        borrow(status, lender.and_then(|uid| loans.lendable_of(uid)));
    }
    // A job that has begun in the lender's folder stays there until it is edited, since its results are there.
    let is_edited = status.observed_generation != spec.generation;
    let has_new_upload = plan.steps.iter().any(|step| preparation::needs_upload(step, status));
    if (is_new_loan || is_edited || has_new_upload) && plan.brings_files() {
        take_own_folder(status, &spec.id.uid, is_new_loan);
    }
    if let Some(volume) = volume_id(status) {
        check_volume(status, loans.lendable_of(&volume.uid));
    }
}

/// Borrows the lender's folder, if it is available. `lendable` is `None` if no job of that name has a workspace.
fn borrow(status: &mut JobStatus, lendable: Option<&Lendable>) {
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
fn take_own_folder(status: &mut JobStatus, job: &JobUid, is_new_loan: bool) {
    // Do not move during a preparation, or the unpacked files would be recorded for the wrong folder.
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
    preparation::forget_contents(workspace);
    workspace.unrecorded_upload = unrecorded_upload;
}

/// Marks the workspace lost if the borrowed volume is gone. `of_owner` is what the volume's owner has to lend, if the
/// owner exists.
fn check_volume(status: &mut JobStatus, of_owner: Option<&Lendable>) {
    let borrowed = status.workspace.as_ref().and_then(|workspace| workspace.borrowed_volume_id.as_ref());
    let is_gone = match of_owner {
        Some(Lendable::Ready(folder)) => folder.volume_id.as_ref() != borrowed,
        Some(Lendable::NotYet) => false,
        Some(Lendable::Gone) | None => true,
    };
    if is_gone {
        volume::set_state(status, WorkspaceState::Lost);
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobName {
    pub namespace: String,
    pub name: String,
}

impl JobName {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

/// How a borrower depends on another job.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Dependence {
    /// The borrower has not borrowed from this lender yet.
    WaitsFor(JobName),
    /// The borrower has a live task in this lender's workspace.
    RunsAt(JobName),
    /// The borrower may still use this job's volume.
    UsesVolumeOf(JobUid),
}

/// What one job has to lend, and what it needs of other jobs.
#[derive(PartialEq)]
pub struct LoanRecord {
    name: JobName,
    lendable: Lendable,
    dependences: Vec<Dependence>,
}

impl LoanRecord {
    /// Gives `None` for a job without a workspace. An unreadable job has no `status`.
    pub fn of(spec: &JobSpec, status: Option<&JobStatus>) -> Option<Self> {
        if !spec.has_workspace {
            return None;
        }
        let mut dependences = Vec::new();
        if let Some(status) = status {
            let may_launch = spec.deleted.is_none() && !spec.has_ended_with(status);
            let has_tasks = status.live_tasks().next().is_some();
            if let Some(lender) = spec.valid_plan().and_then(Plan::lender) {
                let lender = JobName::new(&spec.id.namespace, lender);
                if may_launch && status.workspace.is_none() {
                    dependences.push(Dependence::WaitsFor(lender.clone()));
                }
                // A job that only reads the files must not delay the lender's next upload.
                if has_tasks && !spec.queue_position().is_reader() {
                    dependences.push(Dependence::RunsAt(lender));
                }
            }
            if may_launch || has_tasks {
                dependences.extend(volume_id(status).map(|volume| Dependence::UsesVolumeOf(volume.uid)));
            }
        }
        let name = JobName::new(&spec.id.namespace, &spec.id.name);
        Some(Self { name, lendable: lendable(status, spec.deleted.is_some()), dependences })
    }
}

/// Who lends a workspace to whom. Jobs do not see each other, so each publishes its record here after every turn.
///
/// None of this is stored. A new leader rebuilds it from the jobs' specs and status, before any job has a turn.
#[derive(Default)]
pub struct Loans {
    records: BTreeMap<JobUid, LoanRecord>,
    by_name: BTreeMap<JobName, JobUid>,
    borrowers: BTreeSet<(Dependence, JobUid)>,
}

impl Loans {
    /// The name of a job that may still use the volume of `owner`.
    pub fn user_of(&self, owner: &JobUid) -> Option<&str> {
        self.name_of_first(Dependence::UsesVolumeOf(owner.clone()))
    }

    /// The name of a job that has a live task in the workspace of `lender`.
    pub fn running_borrower(&self, lender: &JobRef) -> Option<&str> {
        self.name_of_first(Dependence::RunsAt(JobName::new(&lender.namespace, &lender.name)))
    }

    fn lendable_of(&self, job: &JobUid) -> Option<&Lendable> {
        self.records.get(job).map(|record| &record.lendable)
    }

    fn name_of_first(&self, dependence: Dependence) -> Option<&str> {
        Some(&self.records.get(self.borrowers_with(dependence).next()?)?.name.name)
    }

    fn borrowers_with(&self, dependence: Dependence) -> impl Iterator<Item = &JobUid> {
        let pairs = self.borrowers.range((dependence.clone(), JobUid::default())..);
        pairs.take_while(move |(own, _)| *own == dependence).map(|(_, borrower)| borrower)
    }

    /// `None` is for a job that is gone or has no workspace. Returns the jobs that need a turn because of the change.
    pub fn publish(&mut self, job: &JobRef, record: Option<LoanRecord>) -> Vec<JobUid> {
        if self.records.get(&job.uid) == record.as_ref() {
            return Vec::new();
        }
        let name = JobName::new(&job.namespace, &job.name);
        let mut affected = Vec::new();
        if self.lendable_of(&job.uid) != record.as_ref().map(|record| &record.lendable) {
            affected.extend(self.borrowers_with(Dependence::WaitsFor(name.clone())).cloned());
            affected.extend(self.borrowers_with(Dependence::UsesVolumeOf(job.uid.clone())).cloned());
        }
        // After a missed deletion, a new job of this name can be listed before the old one is known to be gone.
        if self.by_name.get(&name) == Some(&job.uid) {
            self.by_name.remove(&name);
        }
        for dependence in self.records.remove(&job.uid).into_iter().flat_map(|before| before.dependences) {
            match &dependence {
                Dependence::WaitsFor(_) => {}
                Dependence::RunsAt(lender) => affected.extend(self.by_name.get(lender).cloned()),
                Dependence::UsesVolumeOf(owner) => affected.push(owner.clone()),
            }
            self.borrowers.remove(&(dependence, job.uid.clone()));
        }
        if let Some(record) = record {
            self.borrowers.extend(record.dependences.iter().map(|dependence| (dependence.clone(), job.uid.clone())));
            self.by_name.insert(name, job.uid.clone());
            self.records.insert(job.uid.clone(), record);
        }
        affected
    }
}
