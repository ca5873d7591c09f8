//! How a task mounts, enters and fills its job's workspace.

use super::attempt::Task;
use super::wrapper::Wrapper;
use crate::api::{Fetch, Volume};
use crate::model::program::Program;
use crate::model::sandbox::WORKSPACE_MOUNT;
use crate::plan::downloads;
use crate::plan::references::{EarlierUpload, UploadUris};
use crate::plan::step::StepPlan;

/// The job's folder on a shared file system. `None` if `run_path` is within a volume.
fn shared_folder(run_path: &str) -> Option<&str> {
    run_path.rsplit_once('/').map(|(folder, _)| folder)
}

/// The program of the task that prepares the workspace for a step: only the wrapper, outside the step's image.
pub fn prepare_workspace(step: &StepPlan, downloads: &[Fetch], upload: Option<&UploadUris>, task: &Task) -> Program {
    let mut wrapper = Wrapper::default();
    let has_image = false;
    enter_workspace(&mut wrapper, task, has_image);
    let mut fetch = downloads.to_vec();
    if let Some(upload) = upload {
        let has_wrapper = true;
        fetch.push(downloads::of_upload(&upload.present, has_wrapper));
        if let EarlierUpload::At(uri) = &upload.earlier {
            fetch.push(downloads::of_unrecorded_upload(uri));
        }
        place_upload(&mut wrapper, task, &upload.earlier);
    }
    if !downloads.is_empty() {
        place_downloads(&mut wrapper, task);
    }
    Program { argv: wrapper.into_argv(), user: step.user.clone(), fetch, ..Program::default() }
}

/// Adds the instructions that create the run's folder and change into it.
pub fn enter_workspace(wrapper: &mut Wrapper, task: &Task, has_image: bool) {
    let Some(run_path) = task.run_path.as_deref() else { return };
    let directory = match shared_folder(run_path) {
        Some(folder) if !has_image => {
            wrapper.add("folder", &[folder]);
            run_path.to_owned()
        }
        _ => format!("./{WORKSPACE_MOUNT}/{}", run_path.rsplit('/').next().unwrap_or_default()),
    };
    wrapper.add("folder", &[&directory]);
    wrapper.add("enter", &[&directory]);
    wrapper.workspace = directory;
    if let Some(folder) = &task.lender_folder {
        wrapper.add("lender", &[folder]);
    }
}

/// Adds the instructions that replace the previous upload's files with the new upload's. See `placing.sh`.
fn place_upload(wrapper: &mut Wrapper, task: &Task, earlier: &EarlierUpload) {
    begin_placing(wrapper, task, "upload");
    if matches!(earlier, EarlierUpload::At(_)) {
        wrapper.add("adopt", &[]);
    }
    wrapper.add("clear", &[]);
    wrapper.add("unpack", &["aside"]);
    place(wrapper, task);
    if *earlier == EarlierUpload::Gone {
        wrapper.add("keptnone", &[]);
    }
}

pub fn place_downloads(wrapper: &mut Wrapper, task: &Task) {
    begin_placing(wrapper, task, "downloads");
    wrapper.add("downloads", &[]);
    place(wrapper, task);
}

/// Links to the lending job's files are made before the previous upload's files are deleted. Otherwise links to that
/// job's older versions would replace the deleted files.
fn begin_placing(wrapper: &mut Wrapper, task: &Task, kind: &str) {
    wrapper.add("record", &[kind]);
    if task.began_in_lender_folder {
        wrapper.add("linkall", &[]);
    }
}

fn place(wrapper: &mut Wrapper, task: &Task) {
    if task.lender_folder.is_some() {
        wrapper.add("unlinkall", &[]);
    }
    wrapper.add("place", &[]);
}

/// Adds the instructions that keep a write to `path` from following a link into the lending job's folder.
pub fn unlink_parents(wrapper: &mut Wrapper, task: &Task, path: &str) {
    if task.lender_folder.is_some() {
        for (end, _) in path.match_indices('/') {
            wrapper.add("unlink", &[&format!("./{}", &path[..end])]);
        }
    }
}

pub fn mounts(step: &StepPlan, task: &Task) -> Vec<Volume> {
    let mut mounts: Vec<Volume> = step.volumes.iter().map(|volume| Volume::clone(volume)).collect();
    for linked in step.workspace_contribution().linked_mounts() {
        mounts[linked.index].mount_path = linked.target();
    }
    if let Some(folder) = task.run_path.as_deref().and_then(shared_folder)
        && step.image.is_some()
    {
        mounts.push(Volume { host_path: folder.into(), mount_path: WORKSPACE_MOUNT.into(), read_only: None });
    }
    mounts
}
