//! Where `cp` writes. A job controls its own listing, so no path or link in a listing is trusted to stay inside.
//!
//! Files are first written to a hidden folder, and moved into place when all are whole. So no partial file ever has its
//! real name, and an interrupted copy goes on from the hidden folder.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fmt::Debug;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::found::Item;
use super::placement::{Placed, Placer};
use super::record::Fingerprint;
use gpujob_core::inspect::files::{Kind, normalise, parent};
use gpujob_core::model::digest::ContentDigest;

/// `cp` writes into a folder whose name starts like this, and `--upload` leaves such a folder out.
pub const UNFINISHED_COPY_PREFIX: &str = ".gpujob-cp-";

pub struct Destination {
    /// Where the listed path is copied to. Absolute, with no link before its last part.
    top: PathBuf,
    unfinished: PathBuf,
    /// Keeps a second command from appending to the same unfinished files.
    lock: File,
    /// The hidden folder is from an earlier try.
    is_resumed: bool,
    /// The files that this try has written from their first byte to their last, by their entries' paths.
    written: RefCell<HashMap<String, Written>>,
}

struct Written {
    path: PathBuf,
    fingerprint: Fingerprint,
}

pub struct UnfinishedFile {
    file: File,
    path: PathBuf,
    /// `None` if the file has bytes from an earlier try.
    hasher: Option<Sha256>,
}

impl UnfinishedFile {
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if let Some(hasher) = &mut self.hasher {
            hasher.update(bytes);
        }
        self.file.write_all(bytes).context("cannot write the copy")
    }
}

#[derive(Debug, Default)]
pub struct Copied {
    /// The number of local files that now equal the job's, and their total size.
    pub files: usize,
    pub bytes: u64,
    /// The local paths that differ from the job's, and were left as they are.
    pub refused: BTreeSet<PathBuf>,
    /// Why some of the job's files could not be listed.
    pub problems: Vec<String>,
}

fn short_hash(bytes: impl AsRef<[u8]>) -> String {
    ContentDigest::of(bytes.as_ref()).hex()[..24].into()
}

impl Destination {
    /// As with Unix cp, the copy is `given/name` if `given` is a folder, and otherwise `given`. `origin` identifies the
    /// source, so that only the same copy resumes from the hidden folder.
    pub fn prepare(given: &Path, name: &str, origin: &str, items: &[Item]) -> Result<Self> {
        for Item { entry, .. } in items {
            ensure!(
                normalise(&entry.path).is_ok_and(|path| path == entry.path),
                "the listing has the path {:?}",
                entry.path
            );
        }
        let is_folder = items.first().is_some_and(|top| top.entry.kind == Kind::Folder);
        if !is_folder && !given.is_dir() && given.as_os_str().as_encoded_bytes().ends_with(b"/") {
            fs::create_dir_all(given).with_context(|| format!("cannot create {}", given.display()))?;
        }
        let top = if given.is_dir() { within(&given.canonicalize()?, name) } else { in_real_folder(given)? };
        if is_folder && top.symlink_metadata().is_err() {
            fs::create_dir(&top).with_context(|| format!("cannot create {}", top.display()))?;
        }
        let beside = if is_folder && is_real_folder(&top) {
            &top
        } else {
            top.parent().context("the destination has no folder")?
        };
        let copy_id = short_hash(format!("{origin} {}", top.display()));
        let unfinished = beside.join(format!("{UNFINISHED_COPY_PREFIX}{copy_id}"));
        let is_resumed = is_real_folder(&unfinished);
        if !is_resumed {
            fs::create_dir(&unfinished).with_context(|| format!("cannot create {}", unfinished.display()))?;
        }
        let lock = File::options().create(true).append(true).open(unfinished.join("lock"))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("another gpujob cp is making the same copy in {}; wait for it to end", beside.display());
        }
        Ok(Self { top, unfinished, lock, is_resumed, written: RefCell::default() })
    }

    /// The name depends on the file's size, time and version, so a file that has changed since the last try starts afresh.
    fn unfinished_file(&self, item: &Item) -> PathBuf {
        let description = format!("{} {} {}\0", item.entry.size, item.entry.modified, item.entry.path);
        self.unfinished.join(short_hash([description.into_bytes(), item.version()].concat()))
    }

    /// How many of the file's bytes an earlier try has left.
    pub fn bytes_so_far(&self, item: &Item) -> io::Result<u64> {
        if !self.is_resumed {
            return Ok(0);
        }
        let path = self.unfinished_file(item);
        match path.symlink_metadata() {
            Ok(metadata) if metadata.is_file() && metadata.len() <= item.entry.size => Ok(metadata.len()),
            // An unfinished file that is longer than the listed one is from another version, so the download starts again.
            Ok(_) => fs::remove_file(&path).map(|()| 0),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
            Err(error) => Err(error),
        }
    }

    /// `offset` is what `bytes_so_far` has said.
    pub fn open(&self, item: &Item, offset: u64) -> Result<UnfinishedFile> {
        let path = self.unfinished_file(item);
        let mode = if item.entry.executable { 0o777 } else { 0o666 };
        let file = File::options().create(true).append(true).mode(mode).open(&path).context("cannot write the copy")?;
        Ok(UnfinishedFile { file, path, hasher: if offset == 0 { Some(Sha256::new()) } else { None } })
    }

    /// Call this once the file is whole.
    pub fn close(&self, item: &Item, file: UnfinishedFile) -> Result<()> {
        let modified =
            SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(item.entry.modified.max(0).unsigned_abs()));
        file.file.set_modified(modified.unwrap_or(SystemTime::UNIX_EPOCH)).context("cannot write the copy")?;
        if let Some(hasher) = file.hasher {
            let written = Written { path: file.path, fingerprint: Fingerprint::of_contents(hasher) };
            self.written.borrow_mut().insert(item.entry.path.clone(), written);
        }
        Ok(())
    }

    /// Moves the items into place. Nothing is written through a link, and nothing below a folder that was refused.
    pub fn finish(self, items: &[&Item], placer: &mut Placer) -> Result<Copied> {
        let mut outcome = Copied::default();
        // Each entry that replaces a file, and that file, passes through this name. The name is random, so that a user's
        // replaced file is never taken for an unfinished download.
        let new = self.unfinished.join(format!("placing-{:016x}", fastrand::u64(..)));
        // The folder that the last item was placed in. Only an item outside that folder can replace that folder.
        let mut real_folder = None;
        for item in items {
            let entry = &item.entry;
            let folder = if entry.kind == Kind::Folder { &entry.path } else { parent(&entry.path) };
            let cannot_write = || format!("cannot write {}", within(&self.top, &entry.path).display());
            if entry.path.is_empty() && entry.kind != Kind::Folder {
                real_folder = None;
            } else if real_folder != Some(folder) {
                let is_real =
                    self.place_folders(folder, &new, placer, &mut outcome.refused).with_context(cannot_write)?;
                real_folder = if is_real { Some(folder) } else { None };
                if !is_real {
                    continue;
                }
            }
            if self.place(item, &new, placer, &mut outcome.refused).with_context(cannot_write)?
                && entry.kind == Kind::File
            {
                outcome.files += 1;
                outcome.bytes = outcome.bytes.saturating_add(entry.size);
            }
        }
        // The lock is closed first, because NFS cannot remove a folder in which a file is open.
        drop(self.lock);
        fs::remove_dir_all(&self.unfinished)?;
        Ok(outcome)
    }

    /// Places a file or a link, whose folder must be real. Returns whether the local path now equals the job's entry.
    fn place(&self, item: &Item, new: &Path, placer: &mut Placer, refused: &mut BTreeSet<PathBuf>) -> io::Result<bool> {
        let entry = &item.entry;
        let place = within(&self.top, &entry.path);
        match (entry.kind, &entry.target) {
            (Kind::File, _) => {
                if let Some(written) = self.written.borrow_mut().remove(&entry.path)
                    && placer.place_if_free(&written.path, &place, written.fingerprint)?
                {
                    return Ok(true);
                }
                fs::rename(self.unfinished_file(item), new)?;
            }
            (Kind::Link, Some(target)) if entry.is_link_within() => symlink(target, new)?,
            _ => return Ok(false),
        }
        if placer.place(new, &place)? == Placed::Refused {
            refused.insert(place);
            return Ok(false);
        }
        Ok(true)
    }

    /// Makes `self.top` and each part of `path` a real folder. Returns false if something stays in the way.
    fn place_folders(
        &self,
        path: &str,
        new: &Path,
        placer: &mut Placer,
        refused: &mut BTreeSet<PathBuf>,
    ) -> io::Result<bool> {
        let mut folder = self.top.clone();
        for name in [""].into_iter().chain(path.split_terminator('/')) {
            folder = within(&folder, name);
            if refused.contains(&folder) {
                return Ok(false);
            }
            if !is_real_folder(&folder) {
                fs::create_dir(new)?;
                if placer.place(new, &folder)? == Placed::Refused {
                    refused.insert(folder);
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

/// Joins without adding a slash for an empty path, because a slash at the end makes the system follow a link.
fn within(folder: &Path, path: &str) -> PathBuf {
    if path.is_empty() { folder.into() } else { folder.join(path) }
}

/// Resolves the links in all but the last part of `path`.
fn in_real_folder(path: &Path) -> Result<PathBuf> {
    let absolute = std::path::absolute(path)?;
    let (Some(folder), Some(name)) = (absolute.parent(), absolute.file_name()) else {
        bail!("there is no folder {}", path.display());
    };
    let real = folder.canonicalize().ok().filter(|real| real.is_dir());
    Ok(real.with_context(|| format!("there is no folder {}", folder.display()))?.join(name))
}

fn is_real_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

#[cfg(test)]
mod tests {
    use testbed::Workdir;

    use super::*;
    use crate::files::found::Origin;
    use crate::files::record::Record;
    use gpujob_core::inspect::files::Entry;

    fn item(entry: Entry) -> Item {
        Item { entry, origin: Origin::None }
    }

    /// `PATH=TEXT` is a file, `PATH>TARGET` a link, and anything else a folder.
    fn parse(item: &str) -> (Entry, &str) {
        let entry = |path: &str, mode, text: &str| Entry::new(path.into(), mode, text.len() as u64, 0);
        match (item.split_once('='), item.split_once('>')) {
            (Some((path, text)), _) => (entry(path, 0o100_644, text), text),
            (_, Some((path, target))) => (Entry { target: Some(target.into()), ..entry(path, 0o120_777, "") }, ""),
            _ => (entry(item, 0o040_755, ""), ""),
        }
    }

    fn copy(dir: &Workdir, given: &str, items: &[&str], force: bool) -> Result<Copied> {
        let (entries, texts): (Vec<Entry>, Vec<&str>) = items.iter().map(|item| parse(item)).unzip();
        let entries = Vec::from_iter(entries.into_iter().map(item));
        let destination = Destination::prepare(&dir.path.join(given), "", "job", &entries)?;
        for (file, text) in entries.iter().zip(texts).filter(|(item, _)| item.entry.kind == Kind::File) {
            let mut unfinished = destination.open(file, 0)?;
            unfinished.append(text.as_bytes())?;
            destination.close(file, unfinished)?;
        }
        let mut placer = Placer { record: Record::new(Some(dir.path.join("state"))), force };
        let outcome = destination.finish(&Vec::from_iter(&entries), &mut placer)?;
        placer.record.save().map(|()| outcome)
    }

    fn write_by_hand(top: &Path, item: &str) {
        let (entry, text) = parse(item);
        let path = top.join(&entry.path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::remove_file(&path).ok();
        match entry.target {
            Some(target) => symlink(target, path).unwrap(),
            None => {
                fs::write(&path, text).unwrap();
                // An edit must be noticed even with the same time as the job's file.
                File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
            }
        }
    }

    fn describe(top: &Path, path: &str) -> String {
        let full = top.join(path);
        if let Ok(target) = fs::read_link(&full) {
            return format!("{path}>{}", target.display());
        }
        let Ok(entries) = fs::read_dir(&full) else { return format!("{path}={}", fs::read_to_string(full).unwrap()) };
        let names = BTreeSet::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        Vec::from_iter(names.iter().map(|name| describe(top, &gpujob_core::inspect::files::join(path, name)))).join(" ")
    }

    #[test]
    fn only_an_unchanged_earlier_copy_is_replaced_without_force() {
        // Each row has the edits and copies in order, and then the files that the last copy leaves.
        for (history, left, is_refused) in [
            (&["edit a=1", "cp a=2"][..], "a=1", true),
            (&["edit a=1", "cp a=1"], "a=1", false),
            (&["edit a=1", "force a=2"], "a=2", false),
            (&["cp a=1", "cp a=2", "cp a=3"], "a=3", false),
            (&["cp a=1", "cp b=1", "cp a=2"], "a=2 b=1", false),
            (&["cp a=1", "edit a=2", "cp a=1"], "a=2", true),
            (&["cp a=1", "cp a=2", "edit a=1", "cp a=3"], "a=1", true),
            (&["edit a=1", "cp a=1", "cp a=2"], "a=1", true),
            (&["edit a=1", "force a=1", "cp a=2"], "a=1", true),
            (&["edit a=1", "cp a>b"], "a=1", true),
            (&["edit a>b", "cp a=b"], "a>b", true),
            (&["edit a>b", "cp a>c"], "a>b", true),
            (&["edit a>b", "cp a>b"], "a>b", false),
            (&["cp a>b", "cp a>c", "cp a=1"], "a=1", false),
            (&["edit a=1", "cp a/b=2"], "a=1", true),
            (&["edit a=1", "force a/b=2"], "a/b=2", false),
            (&["cp a=1", "cp a/b=2"], "a/b=2", false),
            (&["cp a/b/c=1", "cp a=2"], "a=2", false),
            (&["cp a/b=1", "edit a/c=1", "cp a=2"], "a/b=1 a/c=1", true),
            (&["edit a/b=1", "force a=2"], "a=2", false),
        ] {
            let dir = Workdir::default();
            let top = PathBuf::from(dir.open_folder("project"));
            let mut outcome = Copied::default();
            for event in history {
                match event.split_once(' ').unwrap() {
                    ("edit", item) => write_by_hand(&top, item),
                    (verb, item) => outcome = copy(&dir, "project", &["", item], verb == "force").unwrap(),
                }
            }
            assert_eq!((describe(&top, "").as_str(), !outcome.refused.is_empty()), (left, is_refused), "{history:?}");
        }
    }

    #[test]
    fn the_rule_holds_for_a_single_file_and_for_the_top_of_a_folder() {
        let dir = Workdir::default();
        let top = PathBuf::from(dir.open_folder("project"));
        dir.write("project/a", "mine");
        for (given, items, force, left) in [
            ("project/a", &["=1"][..], false, "a=mine"),
            ("project/a", &["", "b=1"], false, "a=mine"),
            ("project/a", &["=1"], true, "a=1"),
            ("project/../project/a", &["=2"], false, "a=2"),
            ("project/a", &["", "b=3"], false, "a/b=3"),
        ] {
            let outcome = copy(&dir, given, items, force).unwrap();
            assert_eq!(describe(&top, ""), left);
            assert_eq!((outcome.files, outcome.refused.len()), if left == "a=mine" { (0, 1) } else { (1, 0) });
        }
    }

    #[test]
    fn two_commands_cannot_make_the_same_copy_at_once() {
        let dir = Workdir::default();
        let prepare = || Destination::prepare(&dir.path, "a", "job", &[item(parse("=1").0)]);
        let _first = prepare().unwrap();
        assert!(prepare().is_err_and(|error| error.to_string().contains("another gpujob cp")));
    }

    #[test]
    fn no_listing_and_no_link_that_is_there_already_gets_anything_written_outside() {
        let dir = Workdir::default();
        let victim = dir.write("outside/victim", "mine");
        for force in [false, true] {
            for (number, (items, succeeds)) in [
                (&["../outside/victim=x"][..], false),
                (&[&format!("{victim}=x")], false),
                (&["old-link/victim=x"], true),
                (&["old-link/victim>x"], true),
                (&["old-file-link=x"], true),
                (&["new>../outside", "new/victim=x"], true),
                (&["old-link", "old-link/victim=x"], true),
                (&["here", "here>.", "here/up>../outside"], true),
            ]
            .into_iter()
            .enumerate()
            {
                let name = format!("{number}-{force}");
                let given = PathBuf::from(dir.open_folder(&name));
                symlink("../outside", given.join("old-link")).unwrap();
                symlink(&victim, given.join("old-file-link")).unwrap();
                let result = copy(&dir, &name, &[&[""], items].concat(), force);
                assert_eq!(result.is_ok(), succeeds, "case {name}: {result:?}");
                assert_eq!(fs::read_to_string(&victim).unwrap(), "mine");
                assert_eq!(fs::read_dir(dir.path.join("outside")).unwrap().count(), 1);
                assert!(!given.join("new").is_symlink() && !given.join("up").is_symlink());
            }
        }
    }
}
