//! Puts another step's artifact at its path in the working directory.
//!
//! In a workspace the path is a link, `PATH -> .gpujob-use-PATH_HASH-DIGEST/NAME`. The hidden folder is at the
//! workspace's top, and gets its name only when it is complete. So tasks share one copy, and any of them can be killed.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use gpujob_contract::digest::ContentDigest;
use gpujob_contract::instructions::Use;
use gpujob_contract::sandbox::OWN_NAME_PREFIX;

use super::lender::Borrower;
use super::store::Store;
use super::tree::{self, At};
use super::{staging, unpack};

/// Replaces whatever is at the path in the task's own folder, except the volumes that are mounted below the path.
pub fn unpack_in_place(used: &Use, store: &Store, directory: &Path, mounts: &[String]) -> io::Result<()> {
    let path = relative_path(used)?;
    if mounts.iter().any(|mount| path.starts_with(mount)) {
        return Err(refusal(used, "a volume is mounted there; choose another path in uses"));
    }
    create_parents(used, directory, &path)?;
    remove_except_mounts(directory, &path, mounts)?;
    unpack::artifact(store.open_tree(&used.tree)?, directory, &path, mounts)
}

fn remove_except_mounts(directory: &Path, path: &Path, mounts: &[String]) -> io::Result<()> {
    let full_path = directory.join(path);
    if mounts.iter().any(|mount| Path::new(mount) == path) {
        return Ok(());
    }
    if !mounts.iter().any(|mount| Path::new(mount).starts_with(path)) || !tree::is_real_folder(&full_path) {
        return tree::remove(&full_path);
    }
    tree::names_in(&full_path)?.iter().try_for_each(|name| remove_except_mounts(directory, &path.join(name), mounts))
}

/// Replaces only a link to another version of the artifact, or a link into the lender. Anything else may be a step's work.
pub fn link_in_workspace(
    used: &Use,
    store: &Store,
    workspace: &Path,
    task_id: &str,
    borrower: Option<Borrower>,
) -> io::Result<()> {
    let versions = Versions { workspace, path: relative_path(used)? };
    create_parents(used, workspace, &versions.path)?;
    let link = workspace.join(&versions.path);
    let linked_version = || -> io::Result<Option<ContentDigest>> {
        let is_lent = || borrower.as_ref().is_some_and(|borrower| borrower.lent_target(&link).is_some());
        // This is asked first, since another task can create the link between any two calls.
        if !tree::exists(&link) || is_lent() {
            return Ok(None);
        }
        let version = fs::read_link(&link).ok().and_then(|target| versions.version_of(&target));
        let fix = "the workspace has other files there; choose another path in uses, or remove those files";
        version.map(Some).ok_or_else(|| refusal(used, fix))
    };
    linked_version()?;
    versions.unpack_once(used, store, task_id)?;

    // The path is checked again, since unpacking can take long.
    let earlier = linked_version()?;
    if earlier == Some(used.tree.digest) {
        return Ok(());
    }
    staging::replace(&link, task_id, |aside| symlink(versions.link_target(used.tree.digest), aside))?;
    match earlier {
        Some(earlier) => staging::discard(&workspace.join(versions.folder_name(earlier)), task_id),
        None => Ok(()),
    }
}

/// The hidden folders for one path of a workspace.
struct Versions<'a> {
    workspace: &'a Path,
    path: PathBuf,
}

impl Versions<'_> {
    fn folder_name(&self, digest: ContentDigest) -> String {
        let path_hash = ContentDigest::of(self.path.as_os_str().as_bytes());
        format!("{OWN_NAME_PREFIX}use-{:.16}-{}", path_hash.hex(), digest.hex())
    }

    /// The artifact has this name in its hidden folder too, since programs that resolve links go by a file's extension.
    fn name(&self) -> &Path {
        Path::new(self.path.file_name().unwrap_or_default())
    }

    fn link_target(&self, digest: ContentDigest) -> PathBuf {
        let way_to_top = PathBuf::from_iter(tree::parents(&self.path).iter().map(|_| ".."));
        way_to_top.join(self.folder_name(digest)).join(self.name())
    }

    fn version_of(&self, target: &Path) -> Option<ContentDigest> {
        let (_, hex) = target.parent()?.to_str()?.rsplit_once('-')?;
        ContentDigest::from_hex(hex).filter(|digest| self.link_target(*digest) == target)
    }

    fn unpack_once(&self, used: &Use, store: &Store, task_id: &str) -> io::Result<()> {
        let folder = self.workspace.join(self.folder_name(used.tree.digest));
        let is_complete = || tree::exists(&folder.join(self.name()));
        if is_complete() {
            return Ok(());
        }
        // The lock only keeps tasks that start together from each taking room for a copy. A file system without locks
        // gives the same result.
        let lock_path = folder.with_added_extension("lock");
        let lock = File::options().append(true).create(true).open(&lock_path);
        if let Ok(lock) = &lock {
            lock.lock().ok();
        }
        let mut unpacked = Ok(());
        if !is_complete() {
            // A step may have emptied the folder.
            fs::remove_dir(&folder).ok();
            let staging = staging::path_in(self.workspace, task_id);
            unpacked = staging::with_temporary_folder(&staging, || {
                unpack::artifact(store.open_tree(&used.tree)?, &staging, self.name(), &[])?;
                // Retries and later steps get the same copy, so a step that changed the copy would change their input.
                tree::make_read_only(&staging)?;
                tree::move_if_absent(&staging, &folder).map(drop)
            });
        }
        fs::remove_file(&lock_path).ok();
        unpacked?;
        if is_complete() { Ok(()) } else { Err(io::Error::from(ErrorKind::AlreadyExists)).at("create", &folder) }
    }
}

fn relative_path(used: &Use) -> io::Result<PathBuf> {
    let path = tree::within(Path::new(&used.path)).filter(|path| path.file_name().is_some());
    path.ok_or_else(|| refusal(used, "that is not within the working directory; choose another path in uses"))
}

fn create_parents(used: &Use, directory: &Path, path: &Path) -> io::Result<()> {
    for parent in tree::parents(path) {
        if !tree::ensure_folder(&directory.join(parent))? {
            let why = format!("{} is a file or a link; choose another path in uses", parent.display());
            return Err(refusal(used, &why));
        }
    }
    Ok(())
}

fn refusal(used: &Use, why: &str) -> io::Error {
    io::Error::other(format!("cannot put an artifact at {}, since {why}", used.path))
}
