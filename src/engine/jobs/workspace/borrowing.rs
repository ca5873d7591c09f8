//! `workspace.from`: a job, the borrower, works in the folder of another, the lender.
//!
//! The borrower's status has no `volumeId`, so nothing can take the volume for its own and destroy it.

use std::collections::{BTreeMap, BTreeSet};

use super::volume;
use gpujob_core::api::{JobStatus, TaskRecord, WorkspaceState, WorkspaceStatus};
use gpujob_core::model::ids::{JobRef, JobUid, VolumeId};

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
    volume::forget_contents(workspace);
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
        volume::set_state(status, WorkspaceState::Lost);
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct JobName {
    namespace: String,
    name: String,
}

impl JobName {
    fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

/// The side of one job that has a workspace.
#[derive(PartialEq)]
pub struct Side {
    pub lendable: Lendable,
    /// The job from which it still waits to borrow.
    pub waits_for: Option<String>,
    /// The job whose volume it may still use.
    pub uses_volume_of: Option<JobUid>,
    /// The job in whose workspace it has a live task.
    pub runs_at: Option<String>,
}

struct Entry {
    name: JobName,
    side: Side,
}

#[derive(Default)]
pub struct Loans {
    entries: BTreeMap<JobUid, Entry>,
    by_name: BTreeMap<JobName, JobUid>,
    /// Each pair is a lender and a borrower.
    waiting: BTreeSet<(JobName, JobUid)>,
    running: BTreeSet<(JobName, JobUid)>,
    using: BTreeSet<(JobUid, JobUid)>,
}

impl Loans {
    pub fn lendable_by_name(&self, namespace: &str, name: &str) -> Option<&Lendable> {
        self.lendable_of(self.by_name.get(&JobName::new(namespace, name))?)
    }

    pub fn lendable_of(&self, job: &JobUid) -> Option<&Lendable> {
        self.entries.get(job).map(|entry| &entry.side.lendable)
    }

    /// The name of a job that may still use this job's volume.
    pub fn user_of(&self, owner: &JobUid) -> Option<&str> {
        let user = self.users_of(owner).next()?;
        self.entries.get(user).map(|entry| entry.name.name.as_str())
    }

    /// The name of a job that has a live task in this job's workspace.
    pub fn running_borrower(&self, lender: &JobRef) -> Option<&str> {
        let name = JobName::new(&lender.namespace, &lender.name);
        let (found, borrower) = self.running.range((name.clone(), JobUid::new())..).next()?;
        if *found == name { Some(&self.entries.get(borrower)?.name.name) } else { None }
    }

    fn users_of(&self, owner: &JobUid) -> impl Iterator<Item = &JobUid> {
        let pairs = self.using.range((owner.clone(), JobUid::new())..);
        pairs.take_while(move |(lender, _)| lender == owner).map(|(_, user)| user)
    }

    fn waiting_for(&self, name: &JobName) -> impl Iterator<Item = &JobUid> {
        let pairs = self.waiting.range((name.clone(), JobUid::new())..);
        pairs.take_while(move |(lender, _)| lender == name).map(|(_, borrower)| borrower)
    }

    /// `None` is for a job that is gone or has no workspace. Returns the jobs that need a turn because of the change.
    pub fn publish(&mut self, job: &JobRef, side: Option<Side>) -> Vec<JobUid> {
        if self.entries.get(&job.uid).map(|entry| &entry.side) == side.as_ref() {
            return Vec::new();
        }
        let name = JobName::new(&job.namespace, &job.name);
        let before = self.remove(job);
        let mut affected = Vec::new();
        if before.as_ref().map(|side| &side.lendable) != side.as_ref().map(|side| &side.lendable) {
            affected.extend(self.waiting_for(&name).chain(self.users_of(&job.uid)).cloned());
        }
        if let Some(lender) = before.as_ref().and_then(|side| side.runs_at.as_ref()) {
            affected.extend(self.by_name.get(&JobName::new(&job.namespace, lender)).cloned());
        }
        affected.extend(before.and_then(|side| side.uses_volume_of));
        if let Some(side) = side {
            if let Some(lender) = &side.waits_for {
                self.waiting.insert((JobName::new(&job.namespace, lender), job.uid.clone()));
            }
            if let Some(lender) = &side.runs_at {
                self.running.insert((JobName::new(&job.namespace, lender), job.uid.clone()));
            }
            if let Some(owner) = &side.uses_volume_of {
                self.using.insert((owner.clone(), job.uid.clone()));
            }
            self.by_name.insert(name.clone(), job.uid.clone());
            self.entries.insert(job.uid.clone(), Entry { name, side });
        }
        affected
    }

    fn remove(&mut self, job: &JobRef) -> Option<Side> {
        let Entry { name, side } = self.entries.remove(&job.uid)?;
        // After a missed deletion, a new job of this name can be listed before the old one is known to be gone.
        if self.by_name.get(&name) == Some(&job.uid) {
            self.by_name.remove(&name);
        }
        if let Some(lender) = &side.waits_for {
            self.waiting.remove(&(JobName::new(&job.namespace, lender), job.uid.clone()));
        }
        if let Some(lender) = &side.runs_at {
            self.running.remove(&(JobName::new(&job.namespace, lender), job.uid.clone()));
        }
        if let Some(owner) = &side.uses_volume_of {
            self.using.remove(&(owner.clone(), job.uid.clone()));
        }
        Some(side)
    }
}
