//! Moves the files of an upload or of downloads from their staging folder into a workspace.
//!
//! A file is replaced or deleted only if the same kind of transfer wrote it, and its content has not changed since. Any
//! other file is a step's work. Other tasks may be working in the folder, and this task may be killed at any moment.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::copy::Copier;
use super::record::{Checksums, Record};
use super::tree::{self, At};

/// Deletes the recorded files that no step has changed, and the folders that this leaves empty.
pub fn clear(workspace: &Path, record: &mut Record) -> io::Result<()> {
    for path in record.checksums.paths().filter(|path| record.checksums.matches(workspace, path)) {
        tree::remove(&workspace.join(path))?;
        for parent in tree::parents(path).iter().rev() {
            if fs::remove_dir(workspace.join(parent)).is_err() {
                break;
            }
        }
    }
    record.clear()
}

/// `incoming` describes `staging`. Returns the paths at which the workspace has kept something different.
pub fn place(staging: &Path, incoming: &Checksums, workspace: &Path, record: &mut Record) -> io::Result<Vec<PathBuf>> {
    let outdated: BTreeSet<&Path> = incoming.paths().filter(|path| record.checksums.matches(workspace, path)).collect();

    // A file is recorded before it is moved, so that the record is whole even if the task is killed in between.
    let mut written = Checksums::default();
    written.add(incoming, |path| outdated.contains(path) || !tree::exists(&workspace.join(path)));
    record.add(&written)?;

    // A file is replaced by renaming, since other indexes or ranks may be reading it.
    for path in outdated {
        let file = workspace.join(path);
        fs::rename(staging.join(path), &file).at("replace", &file)?;
    }
    let mut taken = merge(staging, workspace)?;
    taken.retain(|path| !incoming.matches(workspace, path));
    Ok(taken)
}

/// Moves whatever the workspace lacks, and returns the paths that were taken.
fn merge(staging: &Path, workspace: &Path) -> io::Result<Vec<PathBuf>> {
    let mut taken = Vec::new();
    let mut shared_folders = vec![PathBuf::new()];
    while let Some(folder) = shared_folders.pop() {
        for name in tree::names_in(&staging.join(&folder))? {
            let path = folder.join(name);
            let (from, to) = (staging.join(&path), workspace.join(&path));
            let has_moved = match tree::move_if_absent(&from, &to) {
                // A step has linked the folder to another file system.
                Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                    copy_if_absent(&from, &to.with_file_name(staging.file_name().unwrap_or_default()), &to)?
                }
                has_moved => has_moved?,
            };
            if has_moved {
                continue;
            }
            if tree::is_real_folder(&from) && to.is_dir() {
                shared_folders.push(path);
            } else {
                taken.push(path);
            }
        }
    }
    Ok(taken)
}

/// Copies to `aside` first, so that no other task sees half a file.
fn copy_if_absent(from: &Path, aside: &Path, to: &Path) -> io::Result<bool> {
    let has_moved = Copier::default().copy(from, aside).and_then(|()| tree::move_if_absent(aside, to));
    tree::remove(aside)?;
    has_moved
}
