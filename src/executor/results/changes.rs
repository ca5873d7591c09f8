//! Finds and stages the files that the program has made or changed. Whatever cannot be staged is left out and named.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpujob_contract::sandbox::BYTECODE_FOLDER;
use gpujob_contract::staging::StagedTree;
use gpujob_contract::tree::{MAX_ENTRIES, Shape, link_stays_inside};
use nix::unistd::{AccessFlags, access};

use super::area::{Area, shown_briefly};
use super::pack::{Failure, Pack, Source};
use crate::folder::{is_own_name, tree};

/// The clock for files' times advances at least this often.
const LONGEST_CLOCK_TICK: Duration = Duration::from_millis(10);
/// The tree is packed again without a file that has changed meanwhile, up to this many times.
const MAX_REPACKS: usize = 8;

/// What the working directory held before the program started, as a fingerprint of each entry.
pub struct Snapshot(HashSet<u64>);

fn fingerprint(path: &Path, file: &Metadata) -> u64 {
    let mut hasher = DefaultHasher::new();
    path.as_os_str().hash(&mut hasher);
    (file.ino(), file.len(), file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()).hash(&mut hasher);
    hasher.finish()
}

impl Snapshot {
    pub fn take(area: &Area) -> Self {
        let mut fingerprints = HashSet::new();
        scan(area, &mut |path, metadata| {
            fingerprints.insert(fingerprint(&path, metadata));
        });
        // A file that the program rewrote within the tick in which it was unpacked would keep its times.
        if !fingerprints.is_empty() {
            std::thread::sleep(LONGEST_CLOCK_TICK);
        }
        Self(fingerprints)
    }

    /// Call this before any file is staged, since a hard link makes a file look changed.
    pub fn compare(self, area: &Area, max_bytes: u64) -> Changes {
        let mut changes = Changes::default();
        let unreadable = scan(area, &mut |path, metadata| {
            if !self.0.contains(&fingerprint(&path, metadata)) {
                changes.add(area, path, metadata);
            }
        });
        for path in unreadable {
            changes.leave_out(path, Why::Unreadable);
        }
        changes.keep_smallest(max_bytes, MAX_ENTRIES);
        changes
    }
}

/// Visits each file and link, and returns the paths that cannot be read.
fn scan(area: &Area, visit: &mut dyn FnMut(PathBuf, &Metadata)) -> Vec<PathBuf> {
    let mut unreadable = Vec::new();
    let mut unread_folders = vec![PathBuf::new()];
    while let Some(folder) = unread_folders.pop() {
        let read = fs::read_dir(area.directory.join(&folder)).and_then(|entries| {
            for entry in entries {
                let entry = entry?;
                let name = entry.file_name();
                let path = folder.join(&name);
                if name == BYTECODE_FOLDER || is_own_name(&name) || area.is_in_volume(&path) {
                    continue;
                }
                match entry.metadata() {
                    Ok(metadata) if metadata.is_dir() => unread_folders.push(path),
                    Ok(metadata) if metadata.is_file() || metadata.is_symlink() => visit(path, &metadata),
                    Err(error) if error.kind() != ErrorKind::NotFound => unreadable.push(path),
                    _ => {}
                }
            }
            Ok(())
        });
        if read.is_err_and(|error| error.kind() != ErrorKind::NotFound) {
            unreadable.push(folder);
        }
    }
    unreadable
}

enum Change {
    File(Source),
    Link { path: PathBuf, target: PathBuf },
}

impl Change {
    fn path(&self) -> &Path {
        match self {
            Self::File(Source { path, .. }) | Self::Link { path, .. } => path,
        }
    }

    fn size(&self) -> u64 {
        if let Self::File(source) = self { source.size } else { 0 }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Why {
    OverBytes(u64),
    OverEntries,
    LeadsOutside,
    Unreadable,
    StillChanging,
    DiskFull,
    Unwritable,
}

impl Why {
    fn describe(self) -> String {
        match self {
            Self::OverBytes(limit) if limit >= 1 << 20 => format!("over the limit of {} MiB in all", limit >> 20),
            Self::OverBytes(limit) => format!("over the limit of {limit} bytes in all"),
            Self::OverEntries => format!("over the limit of {MAX_ENTRIES} files and folders"),
            Self::LeadsOutside => "linked to a place outside the working directory, or by an absolute path".into(),
            Self::Unreadable => "unreadable".into(),
            Self::StillChanging => "other processes were still writing".into(),
            Self::DiskFull => "the disk is full; ask for more resources.disk".into(),
            Self::Unwritable => "the sandbox cannot be written to".into(),
        }
    }
}

struct LeftOut {
    why: Why,
    paths: Vec<PathBuf>,
}

#[derive(Default)]
pub struct Changes {
    /// After `keep_smallest`, in the order of their sizes.
    kept: Vec<Change>,
    left_out: Vec<LeftOut>,
}

impl Changes {
    fn add(&mut self, area: &Area, path: PathBuf, metadata: &Metadata) {
        let full_path = area.directory.join(&path);
        if metadata.is_file() {
            return match access(&full_path, AccessFlags::R_OK) {
                Ok(()) => self.kept.push(Change::File(Source::new(&path, metadata))),
                Err(_) => self.leave_out(path, Why::Unreadable),
            };
        }
        match fs::read_link(full_path) {
            // Another task of the workspace has linked to an artifact that it uses.
            Ok(target) if target.iter().any(is_own_name) => {}
            Ok(target) if link_stays_inside(path.as_os_str().as_bytes(), target.as_os_str().as_bytes()) => {
                self.kept.push(Change::Link { path, target });
            }
            Ok(_) => self.leave_out(path, Why::LeadsOutside),
            Err(_) => self.leave_out(path, Why::Unreadable),
        }
    }

    fn leave_out(&mut self, path: PathBuf, why: Why) {
        match self.left_out.iter_mut().find(|group| group.why == why) {
            Some(group) => group.paths.push(path),
            None => self.left_out.push(LeftOut { why, paths: vec![path] }),
        }
    }

    /// Leaves out all but the first `count` changes, and names the largest first.
    fn keep_first(&mut self, count: usize, why: Why) {
        for change in self.kept.split_off(count).iter().rev() {
            self.leave_out(change.path().into(), why);
        }
    }

    fn keep_smallest(&mut self, max_bytes: u64, max_entries: usize) {
        self.kept
            .sort_unstable_by(|one, other| one.size().cmp(&other.size()).then_with(|| one.path().cmp(other.path())));
        let mut bytes: u64 = 0;
        let mut folders = HashSet::new();
        for (position, change) in self.kept.iter().enumerate() {
            bytes = bytes.saturating_add(change.size());
            folders.extend(tree::parents(change.path()));
            if bytes > max_bytes {
                return self.keep_first(position, Why::OverBytes(max_bytes));
            }
            if position + 1 + folders.len() > max_entries {
                return self.keep_first(position, Why::OverEntries);
            }
        }
    }

    /// Stages the manifest's `tree`th tree. Gives `None` if no change is left to stage.
    pub fn stage(&mut self, sandbox: &Path, area: &Area, tree: usize) -> Option<StagedTree> {
        let mut repacks = 0;
        while !self.kept.is_empty() {
            let (path, why) = match self.pack(sandbox, area, tree) {
                Ok(listing_bytes) => return Some(StagedTree { artifact: None, shape: Shape::Folder, listing_bytes }),
                Err(Failure::Changed(path)) => (path, Why::StillChanging),
                Err(Failure::Unreadable { path, .. }) => (path, Why::Unreadable),
                Err(Failure::DiskFull) => {
                    self.make_room(area);
                    continue;
                }
                Err(Failure::Unwritable(_)) => {
                    self.keep_first(0, Why::Unwritable);
                    continue;
                }
            };
            self.kept.retain(|change| change.path() != path);
            self.leave_out(path, why);
            repacks += 1;
            if repacks > MAX_REPACKS {
                self.keep_first(0, Why::StillChanging);
            }
        }
        None
    }

    /// Leaves out the largest files that are copied, until at most half as many bytes are copied. A hard link stays, since
    /// it takes no room.
    fn make_room(&mut self, area: &Area) {
        let copied_bytes = |change: &Change| match change {
            Change::File(source) if !source.is_linked(area) => source.size,
            _ => 0,
        };
        let all_bytes: u64 = self.kept.iter().map(copied_bytes).sum();
        if all_bytes == 0 {
            return self.keep_first(0, Why::DiskFull);
        }
        let mut bytes = 0;
        let is_over_half = |change: &mut Change| {
            bytes += copied_bytes(change);
            copied_bytes(change) > 0 && bytes > all_bytes / 2
        };
        for change in Vec::from_iter(self.kept.extract_if(.., is_over_half)).iter().rev() {
            self.leave_out(change.path().into(), Why::DiskFull);
        }
    }

    fn pack(&self, sandbox: &Path, area: &Area, tree: usize) -> Result<u64, Failure> {
        let mut changes = Vec::from_iter(&self.kept);
        // Paths are compared name by name, which is the order of a listing.
        changes.sort_unstable_by(|one, other| one.path().cmp(other.path()));
        let mut pack = Pack::create(sandbox, area, tree)?;
        let mut previous = Path::new("");
        for change in changes {
            for parent in tree::parents(change.path()) {
                if !previous.starts_with(parent) {
                    pack.add_folder(parent)?;
                }
            }
            match change {
                Change::File(source) => pack.add_file(&source.path, source.clone())?,
                Change::Link { path, target } => pack.add_link(path, target)?,
            }
            previous = change.path();
        }
        pack.finish()
    }

    /// Says which changes are left out and why, as in `a.bin, b.bin (over the limit of 100 MiB in all); c (unreadable)`.
    pub fn describe_left_out(&self) -> Option<String> {
        if self.left_out.is_empty() {
            return None;
        }
        let describe = |group: &LeftOut| format!("{} ({})", shown_briefly(&group.paths), group.why.describe());
        Some(Vec::from_iter(self.left_out.iter().map(describe)).join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_count_towards_the_most_entries() {
        let link = |path: &str| Change::Link { path: path.into(), target: "x".into() };
        let mut changes = Changes { kept: ["a/b/1", "a/b/2", "c/3"].map(link).into(), left_out: Vec::new() };
        changes.keep_smallest(0, 5);
        assert_eq!(changes.kept.len(), 2);
        assert!(changes.describe_left_out().unwrap().starts_with("c/3 (over the limit of 1000000 files"));
    }
}
