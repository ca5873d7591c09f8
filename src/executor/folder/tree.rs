//! Walks, moves and removes files. Nothing here follows a link, and every error names its path.

use std::ffi::OsString;
use std::fs::{self, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};

const OWNER_ALL: u32 = 0o700;

pub trait At<T> {
    /// Rewords an error as "cannot VERB PATH: CAUSE", and keeps its kind.
    fn at(self, verb: &str, path: &Path) -> io::Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, verb: &str, path: &Path) -> io::Result<T> {
        self.map_err(|error| io::Error::new(error.kind(), format!("cannot {verb} {}: {error}", path.display())))
    }
}

/// Counts an error of one of these kinds as a success.
pub fn tolerate(kinds: &[ErrorKind], result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if kinds.contains(&error.kind()) => Ok(()),
        other => other,
    }
}

/// True for a dangling link too.
pub fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// False for a link to a folder.
pub fn is_real_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

/// Creates a folder unless its name is taken. Returns false if a file or a link has the name.
pub fn ensure_folder(path: &Path) -> io::Result<bool> {
    tolerate(&[ErrorKind::AlreadyExists], fs::create_dir(path)).at("create", path)?;
    Ok(is_real_folder(path))
}

pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// The path without its `.` parts, or `None` if it is absolute or has a `..`.
pub fn within(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

/// The folders that lead to a relative path, outermost first: `a` and `a/b` for `a/b/c`.
pub fn parents(path: &Path) -> Vec<&Path> {
    let mut parents: Vec<&Path> = path.ancestors().skip(1).filter(|parent| *parent != Path::new("")).collect();
    parents.reverse();
    parents
}

/// Unlike `Path::join`, adds no slash for an empty path. A file cannot be named with a slash at its end.
pub fn join(top: &Path, relative: &Path) -> PathBuf {
    if relative == Path::new("") { top.into() } else { top.join(relative) }
}

pub fn names_in(folder: &Path) -> io::Result<Vec<OsString>> {
    let names = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    names.at("read", folder)
}

/// Yields the relative path of `top`, which is empty, and of everything below it. An entry that vanishes meanwhile is
/// left out, and the walk can go on after an error.
///
/// A folder is read only after it has been yielded, so the caller can make it readable first.
pub struct Walk {
    top: PathBuf,
    has_begun: bool,
    unread_folders: Vec<PathBuf>,
    open_folder: Option<(PathBuf, fs::ReadDir)>,
    is_recursive: bool,
}

impl Walk {
    pub fn new(top: &Path) -> Self {
        Self { top: top.into(), has_begun: false, unread_folders: Vec::new(), open_folder: None, is_recursive: true }
    }

    /// Yields only `top` and what is directly in it.
    pub fn shallow(top: &Path) -> Self {
        Self { is_recursive: false, ..Self::new(top) }
    }

    fn next_path(&mut self) -> io::Result<Option<PathBuf>> {
        loop {
            if let Some((folder, mut entries)) = self.open_folder.take()
                && let Some(entry) = entries.next()
            {
                let path = folder.join(entry.at("read", &join(&self.top, &folder))?.file_name());
                self.open_folder = Some((folder, entries));
                return Ok(Some(path));
            }
            let Some(folder) = self.unread_folders.pop() else { return Ok(None) };
            let path = join(&self.top, &folder);
            match fs::read_dir(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                entries => self.open_folder = Some((folder, entries.at("read", &path)?)),
            }
        }
    }

    fn next_entry(&mut self) -> io::Result<Option<(PathBuf, Metadata)>> {
        if !self.has_begun {
            self.has_begun = true;
            let metadata = self.top.symlink_metadata().at("read", &self.top)?;
            if metadata.is_dir() {
                self.unread_folders.push(PathBuf::new());
            }
            return Ok(Some((PathBuf::new(), metadata)));
        }
        while let Some(relative) = self.next_path()? {
            let path = self.top.join(&relative);
            let metadata = match path.symlink_metadata() {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                metadata => metadata.at("read", &path)?,
            };
            if self.is_recursive && metadata.is_dir() {
                self.unread_folders.push(relative.clone());
            }
            return Ok(Some((relative, metadata)));
        }
        Ok(None)
    }
}

impl Iterator for Walk {
    type Item = io::Result<(PathBuf, Metadata)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_entry().transpose()
    }
}

/// Gives a folder's owner all rights to it. A failure is left for the next operation on the folder to report.
pub fn unlock(folder: &Path, metadata: &Metadata) {
    if metadata.is_dir() && metadata.mode() & OWNER_ALL != OWNER_ALL {
        fs::set_permissions(folder, Permissions::from_mode(metadata.mode() | OWNER_ALL)).ok();
    }
}

/// Files keep their modes, since a hard link shares its mode with the original.
pub fn unlock_folders(top: &Path) {
    for (path, metadata) in Walk::new(top).flatten() {
        unlock(&join(top, &path), &metadata);
    }
}

/// Protects everything below `folder`. The folder itself stays writable, since only then can it move to another parent.
pub fn make_read_only(folder: &Path) -> io::Result<()> {
    for found in Walk::new(folder) {
        let (path, metadata) = found?;
        if !metadata.is_symlink() && !path.as_os_str().is_empty() {
            let path = folder.join(path);
            fs::set_permissions(&path, Permissions::from_mode(metadata.mode() & 0o555)).at("protect", &path)?;
        }
    }
    Ok(())
}

/// Removes a file, a link or a whole folder, if it exists.
pub fn remove(path: &Path) -> io::Result<()> {
    let removed = if is_real_folder(path) {
        unlock_folders(path);
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    };
    tolerate(&[ErrorKind::NotFound], removed).at("remove", path)
}

/// Renames `from`, unless `to` exists. Returns whether it has.
pub fn move_if_absent(from: &Path, to: &Path) -> io::Result<bool> {
    if exists(to) {
        return Ok(false);
    }
    let moved = match renameat2(AT_FDCWD, from, AT_FDCWD, to, RenameFlags::RENAME_NOREPLACE) {
        Err(Errno::EINVAL | Errno::ENOSYS | Errno::EOPNOTSUPP) => move_without_flag(from, to),
        moved => moved.map_err(io::Error::from),
    };
    match moved {
        Ok(()) => Ok(true),
        Err(_) if exists(to) && exists(from) => Ok(false),
        Err(error) => Err(error).at("create", to),
    }
}

/// NFS lacks `RENAME_NOREPLACE`. Making a hard link never replaces a file either, and renaming a folder can replace
/// only an empty one.
fn move_without_flag(from: &Path, to: &Path) -> io::Result<()> {
    match fs::hard_link(from, to) {
        Ok(()) => fs::remove_file(from),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(error),
        Err(_) => fs::rename(from, to),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_system_without_the_flag_gets_a_move_that_replaces_nothing() {
        let dir = testbed::Workdir::default();
        let [new, taken, _, _] = ["new", "taken", "folder/a", "full/b"].map(|name| dir.write(name, name));
        let move_to = |from: &str, to: &str| move_without_flag(&dir.path.join(from), &dir.path.join(to)).is_ok();
        assert!(!move_to("new", "taken") && !move_to("folder", "full"));
        assert_eq!(fs::read_to_string(taken).unwrap(), "taken");
        assert!(move_to("new", "free") && move_to("folder", "moved"));
        assert!(!exists(Path::new(&new)) && exists(&dir.path.join("free")) && exists(&dir.path.join("moved/a")));
    }
}
