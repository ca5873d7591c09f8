//! The working directory as staging sees it: which parts are the task's alone, and where a link may lead.

use std::path::{Path, PathBuf};

use gpujob_contract::instructions::Contents;

use crate::folder::tree;

pub struct Area {
    /// Canonical.
    pub directory: PathBuf,
    is_workspace: bool,
    /// The relative paths of the volumes, which in a workspace are links.
    mounts: Vec<PathBuf>,
    /// The directory, and the other folders whose files the executor has made a part of the directory.
    own_folders: Vec<PathBuf>,
}

impl Area {
    /// Call this before the program starts, since the program can change the links to volumes.
    pub fn new(directory: &Path, contents: &Contents) -> Self {
        let mounts = contents.mounts.iter().chain(contents.links.iter().map(|link| &link.path));
        let mounts = Vec::from_iter(mounts.filter_map(|path| tree::within(Path::new(path))));
        let mut own_folders = vec![directory.to_owned()];
        own_folders.extend(mounts.iter().filter_map(|mount| directory.join(mount).canonicalize().ok()));
        if let Some(lender) = contents.workspace.as_ref().and_then(|workspace| workspace.lender.as_ref()) {
            own_folders.push(directory.with_file_name(&lender.folder));
        }
        Self { directory: directory.into(), is_workspace: contents.workspace.is_some(), mounts, own_folders }
    }

    /// A canonical path relative to the directory, or else as it is. Joining the result to the directory undoes this.
    pub fn shorten<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.directory).unwrap_or(path)
    }

    pub fn contains(&self, canonical: &Path) -> bool {
        self.own_folders.iter().any(|folder| canonical.starts_with(folder))
    }

    pub fn is_in_volume(&self, shortened: &Path) -> bool {
        self.mounts.iter().any(|mount| shortened.starts_with(mount))
    }

    /// Whether no other task can change the file.
    pub fn is_private(&self, shortened: &Path) -> bool {
        !self.is_workspace && shortened.is_relative() && !self.is_in_volume(shortened)
    }
}

/// A path for a message, short enough to leave room for the fix.
pub fn shown(path: &Path) -> String {
    if path == Path::new("") { ".".into() } else { format!("{:.120}", path.to_string_lossy()) }
}

/// The first few paths, and the number of the others.
pub fn shown_briefly(paths: &[PathBuf]) -> String {
    const MAX_NAMED: usize = 3;
    let named = Vec::from_iter(paths.iter().take(MAX_NAMED).map(|path| format!("{:.60}", shown(path)))).join(", ");
    if paths.len() > MAX_NAMED { format!("{named} and {} more", paths.len() - MAX_NAMED) } else { named }
}
