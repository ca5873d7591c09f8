//! Writes under a name of the task's own and then renames, since other indexes or ranks may be reading in the folder.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use super::copy::close;
use super::tree::{self, At};
use gpujob_contract::sandbox::OWN_NAME_PREFIX;

/// Where a task writes what is to go into `folder`.
pub fn path_in(folder: &Path, task_id: &str) -> PathBuf {
    folder.join(format!("{OWN_NAME_PREFIX}{task_id}"))
}

/// Whether this names a task's unfinished files, or a running step's script.
pub fn is_own_name(name: &OsStr) -> bool {
    name.as_bytes().starts_with(OWN_NAME_PREFIX.as_bytes())
}

/// Removes the unfinished files of the job's killed tasks. No other task of the job may be running.
pub fn remove_leftovers(folder: &Path, task_id: &str) -> io::Result<()> {
    let job_uid = task_id.split('.').next().unwrap_or_default();
    let prefix = format!("{OWN_NAME_PREFIX}{job_uid}.");
    let mut names = tree::names_in(folder)?;
    names.retain(|name| name.as_bytes().starts_with(prefix.as_bytes()));
    names.iter().try_for_each(|name| tree::remove(&folder.join(name)))
}

/// Removes a folder that others take for complete as long as it has its name. The folder is renamed first, so that
/// nobody finds a part of it under that name.
pub fn discard(folder: &Path, task_id: &str) -> io::Result<()> {
    const TRIES: usize = 10;
    let aside = folder.with_file_name(format!("{OWN_NAME_PREFIX}{task_id}.discarded"));
    tree::tolerate(&[ErrorKind::NotFound], fs::rename(folder, &aside)).at("remove", folder)?;
    // A removal fails if another thread was just adding a file.
    for _ in 1..TRIES {
        if tree::remove(&aside).is_ok() {
            return Ok(());
        }
    }
    tree::remove(&aside)
}

pub fn with_temporary_folder<T>(folder: &Path, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    fs::create_dir(folder).at("create", folder)?;
    let result = work();
    let removed = tree::remove(folder);
    result.and_then(|value| removed.map(|()| value))
}

/// Writes a file at the relative `path`, and makes it executable if it starts with `#!`.
pub fn write_file(directory: &Path, task_id: &str, path: &str, content: &[u8]) -> io::Result<()> {
    let mode = if content.starts_with(b"#!") { 0o777 } else { 0o666 };
    replace(&directory.join(path), task_id, |aside| {
        let mut file = File::options().write(true).create_new(true).mode(mode).open(aside)?;
        file.write_all(content)?;
        close(file)
    })
}

/// Makes `link` lead to a mount. Only another link or an empty folder gives way.
pub fn link_to_mount(link: &Path, task_id: &str, mount: &Path) -> io::Result<()> {
    match link.symlink_metadata() {
        Err(_) => {}
        Ok(metadata) if metadata.is_symlink() => {
            if fs::read_link(link).is_ok_and(|target| target == mount) {
                return Ok(());
            }
        }
        Ok(_) => {
            // The removal also fails if another task has just put its link there.
            if tree::tolerate(&[ErrorKind::NotFound], fs::remove_dir(link)).is_err() && !link.is_symlink() {
                let link = link.display();
                return Err(io::Error::other(format!(
                    "cannot mount a volume at {link}, since the workspace has files there; choose another mountPath"
                )));
            }
        }
    }
    replace(link, task_id, |aside| symlink(mount, aside))
}

/// Has `create` make a file or a link under the task's own name, and renames that to `path`.
pub fn replace(path: &Path, task_id: &str, create: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).at("create", folder)?;
    let aside = path_in(folder, task_id);
    let replaced = create(&aside).and_then(|()| fs::rename(&aside, path));
    if replaced.is_err() {
        fs::remove_file(&aside).ok();
    }
    replaced.at("write", path)
}
