//! Tells the downloads in a sandbox from everything else there, and moves them into the task's own folder.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use gpujob_contract::instructions::{Contents, Location};
use gpujob_contract::sandbox::{
    ARTIFACT_MOUNT, DOWNLOADS_FOLDER, EXECUTOR_FILE, LINKED_MOUNTS, OWN_FOLDER, UPLOAD_MOUNT, WORK_FOLDER,
    WORKSPACE_MOUNT,
};

use super::location::create_folder;
use super::tree::{self, At};

const LOGROTATE_FILES: [&str; 4] =
    ["stdout.logrotate.conf", "stdout.logrotate.state", "stderr.logrotate.conf", "stderr.logrotate.state"];
/// The downloads wait under this name while one of them may still be called `WORK_FOLDER`.
const GATHERING_FOLDER: &str = ".gpujob.task-work";

/// What Mesos has opened as the task's stdout and stderr.
pub struct MesosLogs {
    pub stdout: Option<Metadata>,
    pub stderr: Option<Metadata>,
}

impl MesosLogs {
    pub fn of_this_process() -> Self {
        let describe = |descriptor: BorrowedFd| File::from(descriptor.try_clone_to_owned().ok()?).metadata().ok();
        Self { stdout: describe(io::stdout().as_fd()), stderr: describe(io::stderr().as_fd()) }
    }

    /// An archive may have replaced a log. If Mesos has given the task a pipe, any plain file counts as the log.
    fn includes(&self, name: &OsStr, entry: &Metadata) -> bool {
        let opened = match name.as_bytes() {
            b"stdout" => &self.stdout,
            b"stderr" => &self.stderr,
            _ => return false,
        };
        match opened {
            Some(opened) if opened.is_file() => tree::is_same_file(opened, entry),
            _ => entry.is_file(),
        }
    }
}

/// Creates `WORK_FOLDER` and moves the downloads there. Returns their names.
pub fn gather(sandbox: &Path, contents: &Contents, logs: &MesosLogs) -> io::Result<Vec<OsString>> {
    let work_folder = sandbox.join(WORK_FOLDER);
    if !contents.has_downloads {
        create_folder(&work_folder)?;
        return Ok(Vec::new());
    }
    let set_aside = sandbox.join(DOWNLOADS_FOLDER);
    let set_aside_names = if set_aside.is_dir() { tree::names_in(&set_aside)? } else { Vec::new() };
    let mut names = Vec::new();
    for name in tree::names_in(sandbox)? {
        let entry = sandbox.join(&name).symlink_metadata();
        let is_download = |entry: Metadata| !entry.file_type().is_socket() && !logs.includes(&name, &entry);
        if !is_sandboxs_own(&name, contents) && entry.is_ok_and(is_download) {
            names.push(name);
        }
    }

    let target = if contents.mounts.is_empty() { sandbox.join(GATHERING_FOLDER) } else { work_folder.clone() };
    create_folder(&target)?;
    for name in &set_aside_names {
        merge(set_aside.join(name), target.join(name))?;
    }
    for name in &names {
        let path = sandbox.join(name);
        merge(path.clone(), target.join(name))?;
        // Readers of a sandbox expect Mesos's logs.
        if name == "stdout" || name == "stderr" {
            tree::remove(&path)?;
            File::create_new(&path).at("create", &path)?;
        }
    }
    if contents.mounts.is_empty() {
        tree::remove(&work_folder)?;
        fs::rename(&target, &work_folder).at("create", &work_folder)?;
    }
    names.extend(set_aside_names);
    names.sort();
    names.dedup();
    Ok(names)
}

/// Mesos's `containers` folder is not among these. Only an exec session creates it, and that needs a running step.
fn is_sandboxs_own(name: &OsStr, contents: &Contents) -> bool {
    let has_mounted_workspace = contents.workspace.as_ref().is_some_and(|it| matches!(it.location, Location::Mounted));
    name == OWN_FOLDER
        || [EXECUTOR_FILE, UPLOAD_MOUNT, ARTIFACT_MOUNT]
            .iter()
            .any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
        || LOGROTATE_FILES.iter().any(|file| name == *file)
        || (name == WORK_FOLDER && !contents.mounts.is_empty())
        || (name == WORKSPACE_MOUNT && has_mounted_workspace)
        || (name == LINKED_MOUNTS && !contents.links.is_empty())
}

/// Moves a download, and merges the folders that both sides have. What belongs where a volume is mounted stays behind,
/// so that a download never writes into a volume.
fn merge(from: PathBuf, to: PathBuf) -> io::Result<()> {
    let mut unmoved = vec![(from, to)];
    while let Some((from, to)) = unmoved.pop() {
        let metadata = from.symlink_metadata().at("read", &from)?;
        // Moving a folder needs the right to write to it.
        tree::unlock(&from, &metadata);
        match tree::move_if_absent(&from, &to) {
            Ok(true) if metadata.is_dir() => fs::set_permissions(&to, metadata.permissions()).at("create", &to)?,
            Ok(false) if metadata.is_dir() && tree::is_real_folder(&to) => {
                unmoved.extend(tree::names_in(&from)?.iter().map(|name| (from.join(name), to.join(name))));
            }
            Err(error) if error.kind() != ErrorKind::CrossesDevices => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
