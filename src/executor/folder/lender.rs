//! A job with `workspace.from` that brings files works in a folder of its own, so that its files replace nobody's. That
//! folder has links to the files of the lender, which is the other job's folder beside it.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::record::{self, Checksums, Transfer};
use super::staging;
use super::tree::{self, At, Walk};
use gpujob_contract::sandbox::BYTECODE_FOLDER;

const PACKAGE_FILE: &str = "__init__.py";

pub struct Borrower<'a> {
    pub workspace: &'a Path,
    /// The name of the lender's folder.
    pub lender: &'a str,
}

impl Borrower<'_> {
    /// The link's target, if `path` is a link into the lender.
    pub fn lent_target(&self, path: &Path) -> Option<PathBuf> {
        let target = fs::read_link(path).ok()?;
        target.to_string_lossy().contains(&format!("../{}/", self.lender)).then_some(target)
    }

    /// Removes `path` if it is a link into the lender, so that nothing is written through it.
    fn unlink(&self, path: &Path) -> io::Result<()> {
        if self.lent_target(path).is_none() {
            return Ok(());
        }
        // Another task may have removed the link, or put a folder in its place.
        tolerate_other_tasks(fs::remove_file(path)).at("remove", path)
    }

    /// Keeps a write to the relative `path` from following a link into the lender.
    pub fn unlink_parents(&self, path: &Path) -> io::Result<()> {
        tree::parents(path).iter().try_for_each(|parent| self.unlink(&self.workspace.join(parent)))
    }

    /// Links to whatever the lender has and the workspace lacks.
    pub fn link_all(&self) -> io::Result<()> {
        self.link_into(self.workspace.into(), Path::new("..").join(self.lender))
    }

    /// Links from `folder` to the entries of `source`, which is relative to `folder`, and does the same in the folders
    /// that both have. Python would take the lender's bytecode, or its package NAME, in place of this job's NAME.py, so
    /// those get no link.
    fn link_into(&self, folder: PathBuf, source: PathBuf) -> io::Result<()> {
        let mut unlinked = vec![(folder, source)];
        while let Some((folder, source)) = unlinked.pop() {
            let names = match tree::names_in(&folder.join(&source)) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => continue,
                names => names?,
            };
            for name in names.iter().filter(|name| *name != BYTECODE_FOLDER && !staging::is_own_name(name)) {
                let (path, target) = (folder.join(name), source.join(name));
                let lent = folder.join(&target);
                if has_own_module(&folder, name) && lent.join(PACKAGE_FILE).is_file() {
                    self.unlink(&path)?;
                    self.unlink(&path.join(PACKAGE_FILE))?;
                    continue;
                }
                // A folder that a step has made read-only gets no links.
                tree::tolerate(&[ErrorKind::PermissionDenied], tolerate_other_tasks(symlink(&target, &path)))
                    .at("create", &path)?;
                if tree::is_real_folder(&path) && lent.is_dir() {
                    unlinked.push((path, Path::new("..").join(target)));
                }
            }
        }
        Ok(())
    }

    /// Removes the links that are in the way of the files in `staging`, which `incoming` describes. A link to a folder
    /// becomes a folder of links. A link to a file stays if a step has written that file, since the step may be this
    /// job's own. `adopted` describes an upload that the lender has no record of.
    pub fn make_way(&self, staging: &Path, incoming: &Checksums, adopted: &Checksums) -> io::Result<()> {
        for entry in Walk::new(staging) {
            let (path, metadata) = entry?;
            let path = tree::join(self.workspace, &path);
            let Some(target) = self.lent_target(&path) else { continue };
            if !path.exists() {
                self.unlink(&path)?;
            } else if metadata.is_dir() && path.is_dir() {
                self.unlink(&path)?;
                fs::create_dir_all(&path).at("create", &path)?;
                self.link_into(path, Path::new("..").join(target))?;
            }
        }
        let lender = self.workspace.with_file_name(self.lender);
        let records = [Transfer::Upload, Transfer::Downloads].map(|transfer| record::read(&lender, transfer));
        let mut transferred = Checksums::default();
        for checksums in records.iter().chain([incoming, adopted]) {
            transferred.add(checksums, |path| incoming.has_path(path));
        }
        for path in transferred.paths() {
            let link = self.workspace.join(path);
            if self.lent_target(&link).is_some() && transferred.matches(&lender, path) {
                self.unlink(&link)?;
            }
        }
        Ok(())
    }
}

fn has_own_module(folder: &Path, name: &OsStr) -> bool {
    let mut module = name.to_owned();
    module.push(".py");
    folder.join(module).symlink_metadata().is_ok_and(|metadata| metadata.is_file())
}

/// Ignores the errors that come from another task doing the same work at once.
fn tolerate_other_tasks(result: io::Result<()>) -> io::Result<()> {
    tree::tolerate(&[ErrorKind::AlreadyExists, ErrorKind::NotFound, ErrorKind::IsADirectory], result)
}
