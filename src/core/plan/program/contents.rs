//! What a task's working directory is and holds, and what Mesos has to mount for that.

use super::attempt::Task;
use super::script;
use crate::api::{Fetch, Volume};
use crate::plan::references::Inputs;
use crate::plan::step::StepPlan;
use gpujob_contract::instructions::{
    Contents, File, Given, GivenTree, Lender, Link, Location, Python, Source, Upload, Use, Workspace,
};
use gpujob_contract::sandbox::{
    ARTIFACT_MOUNT, ENVIRONMENT_MOUNT, PYTHON_CACHE_MOUNT, UPLOAD_MOUNT, WORK_FOLDER, WORKSPACE_MOUNT,
};

pub fn of_preparation(fetch: &[Fetch], upload: Option<&Upload>, task: &Task) -> Contents {
    Contents {
        workspace: workspace_of(task),
        upload: upload.cloned(),
        has_downloads: !fetch.is_empty(),
        ..Contents::default()
    }
}

pub fn of_step(step: &StepPlan, inputs: &Inputs, task: &Task, has_downloads: bool) -> (Contents, Vec<Volume>) {
    let file = |(path, content): (&String, &Vec<u8>)| File {
        path: path.clone(),
        content: script::clean_file(path, content).into(),
    };
    let own_uses = inputs.uses.iter().filter(|used| used.index.is_none() || used.index == task.index);
    let mut contents = Contents {
        workspace: workspace_of(task),
        // A workspace has been given the upload by the task that prepared it.
        upload: if step.workspace.is_some() { None } else { inputs.upload.clone() },
        has_downloads,
        uses: own_uses.map(|used| Use { path: used.path.clone(), tree: used.tree.clone() }).collect(),
        files: inputs.files.iter().map(file).collect(),
        ..Contents::default()
    };
    let mut mounts: Vec<Volume> = step.volumes.iter().map(|volume| Volume::clone(volume)).collect();
    if step.workspace.is_some() {
        for linked in step.workspace_contribution().linked_mounts() {
            mounts[linked.index].mount_path = linked.target();
            contents.links.push(Link { path: linked.link.into(), target: linked.target() });
        }
    } else {
        for mount in mounts.iter_mut().filter(|mount| !mount.mount_path.starts_with('/')) {
            contents.mounts.push(mount.mount_path.clone());
            mount.mount_path = format!("{WORK_FOLDER}/{}", mount.mount_path);
        }
    }
    if step.image.is_some() {
        mount_into_image(&mut contents, &mut mounts);
    }
    (contents, mounts)
}

/// The executor runs inside the image, so it reaches the agent's files only through mounts.
fn mount_into_image(contents: &mut Contents, mounts: &mut Vec<Volume>) {
    if let Some(workspace) = &mut contents.workspace
        && let Location::Shared(host_path) = std::mem::replace(&mut workspace.location, Location::Mounted)
    {
        mounts.push(Volume { host_path, mount_path: WORKSPACE_MOUNT.into(), read_only: None });
    }
    if let Some(Upload { present, .. }) = &mut contents.upload
        && let Given::Archive(Source::Path(path)) | Given::Tree(GivenTree { ticket: Source::Path(path), .. }) = present
    {
        let host_path = std::mem::replace(path, UPLOAD_MOUNT.into());
        mounts.push(Volume { host_path, mount_path: UPLOAD_MOUNT.into(), read_only: Some(true) });
    }
    for (number, used) in contents.uses.iter_mut().enumerate() {
        mount_ticket(&mut used.tree, format!("{ARTIFACT_MOUNT}-{number}"), mounts);
    }
}

pub fn mount_python_into_image(python: &mut Python, mounts: &mut Vec<Volume>) {
    let host_path = std::mem::replace(&mut python.cache_folder, PYTHON_CACHE_MOUNT.into());
    mounts.push(Volume { host_path, mount_path: PYTHON_CACHE_MOUNT.into(), read_only: None });
    for (number, environment) in python.environments.iter_mut().enumerate() {
        mount_ticket(&mut environment.tree, format!("{ENVIRONMENT_MOUNT}-{number}"), mounts);
    }
}

fn mount_ticket(tree: &mut GivenTree, mount_path: String, mounts: &mut Vec<Volume>) {
    if let Source::Path(path) = &mut tree.ticket {
        let host_path = std::mem::replace(path, mount_path.clone());
        mounts.push(Volume { host_path, mount_path, read_only: Some(true) });
    }
}

/// A run's path is absolute on a shared file system, and only the folder's name within a volume.
fn workspace_of(task: &Task) -> Option<Workspace> {
    let run_path = task.run_path.as_deref()?;
    let (location, run_folder) = match run_path.rsplit_once('/') {
        Some((job_folder, run_folder)) => (Location::Shared(job_folder.into()), run_folder),
        None => (Location::Mounted, run_path),
    };
    let lender =
        task.lender_folder.clone().map(|folder| Lender { folder, has_own_results: task.began_in_lender_folder });
    Some(Workspace { location, run_folder: run_folder.into(), lender })
}
