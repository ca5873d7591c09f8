//! The working directory of a step that has a workspace.

use super::attempt::Task;
use super::wrapper::Wrapper;
use crate::model::sandbox::WORKSPACE_MOUNT;
use crate::plan::references::EarlierUpload;

/// The job's own folder on a shared file system, if that is where the run's folder is.
pub fn shared_folder(run_path: &str) -> Option<&str> {
    run_path.rsplit_once('/').map(|(folder, _)| folder)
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

/// Adds the instructions that put the upload in place of the last one. See `placing.sh`.
pub fn place_upload(wrapper: &mut Wrapper, task: &Task, earlier: &EarlierUpload) {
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

/// The links come before the last upload's files are deleted. Otherwise older versions would take those files' places.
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

/// Adds the instructions that keep a file at `path` from being written through a link to the lender's folder.
pub fn unlink_parents(wrapper: &mut Wrapper, task: &Task, path: &str) {
    if task.lender_folder.is_some() {
        for (end, _) in path.match_indices('/') {
            wrapper.add("unlink", &[&format!("./{}", &path[..end])]);
        }
    }
}
