//! Where `cp` writes. A listing comes from a job's own files, so nothing in it is trusted to stay inside.
//!
//! Files are first written to a hidden folder, and moved into place when all are whole. After a cut that folder is where
//! the next try goes on from, and no half file ever has its real name.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use sha2::{Digest, Sha256};

use crate::inspect::files::{Entry, Kind, normalise, split};

pub struct Destination {
    /// What the path that was listed becomes.
    top: PathBuf,
    unfinished: PathBuf,
}

fn short_hash(text: &str) -> String {
    Sha256::digest(text)[..12].iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Destination {
    /// As with cp, something is copied into a folder that exists, and otherwise gets the `given` name. `name` is its own,
    /// and `origin` tells this copy from any other.
    pub fn prepare(given: &Path, name: &str, origin: &str, entries: &[Entry]) -> anyhow::Result<Self> {
        for entry in entries {
            ensure!(
                normalise(&entry.path).is_ok_and(|path| path == entry.path),
                "the listing has the path {:?}",
                entry.path
            );
        }
        let is_folder = entries.first().is_some_and(|top| top.kind == Kind::Folder);
        if !is_folder && !given.is_dir() && given.as_os_str().as_encoded_bytes().ends_with(b"/") {
            fs::create_dir_all(given).with_context(|| format!("cannot create {}", given.display()))?;
        }
        let top = if given.is_dir() { given.canonicalize()?.join(name) } else { given.to_owned() };
        if is_folder {
            create_real_folder(&top)?;
        }
        let beside = if is_folder { &top } else { top.parent().context("the destination has no folder")? };
        ensure!(beside.as_os_str().is_empty() || beside.is_dir(), "there is no folder {}", beside.display());
        let unfinished = beside.join(format!(".gpujob-cp-{}", short_hash(origin)));
        create_real_folder(&unfinished)?;
        Ok(Self { top, unfinished })
    }

    /// A file that has changed since the last try has another name here, and so starts afresh.
    fn unfinished_file(&self, entry: &Entry) -> PathBuf {
        self.unfinished.join(short_hash(&format!("{} {} {}", entry.size, entry.modified, entry.path)))
    }

    /// Returns the file, open at its end, and how much it has already.
    pub fn open(&self, entry: &Entry) -> io::Result<(File, u64)> {
        let path = self.unfinished_file(entry);
        if path.is_symlink() {
            fs::remove_file(&path)?;
        }
        let mode = if entry.executable { 0o777 } else { 0o666 };
        let file = File::options().create(true).append(true).mode(mode).open(path)?;
        // A longer one is the beginning of a file that has replaced the listed one.
        if file.metadata()?.len() > entry.size {
            file.set_len(0)?;
        }
        let size = file.metadata()?.len();
        Ok((file, size))
    }

    /// Links come last, so nothing is written through one. Unless `force` is set, it leaves the files that were edited here
    /// and returns their paths.
    pub fn finish(self, entries: &[&Entry], force: bool) -> anyhow::Result<Vec<PathBuf>> {
        let mut edited = Vec::new();
        let of_kind = |kind| entries.iter().filter(move |entry| entry.kind == kind);
        for entry in of_kind(Kind::Folder) {
            self.create_folders(&entry.path)?;
        }
        for entry in of_kind(Kind::File) {
            let file = self.unfinished_file(entry);
            let place = self.top.join(&entry.path);
            if !force && !entry.path.is_empty() && is_edited(&place, entry, &file)? {
                edited.push(place);
                continue;
            }
            let modified =
                SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(entry.modified.max(0).unsigned_abs()));
            File::open(&file)?.set_modified(modified.unwrap_or(SystemTime::UNIX_EPOCH))?;
            self.move_into_place(&file, entry)?;
        }
        for entry in of_kind(Kind::Link) {
            let (Some(target), true) = (&entry.target, entry.is_link_within()) else { continue };
            let link = self.unfinished_file(entry);
            fs::remove_file(&link).ok();
            symlink(target, &link)?;
            self.move_into_place(&link, entry)?;
        }
        fs::remove_dir_all(&self.unfinished)?;
        Ok(edited)
    }

    /// A rename replaces a link that is there, and does not follow it.
    fn move_into_place(&self, file: &Path, entry: &Entry) -> anyhow::Result<()> {
        let place = if entry.path.is_empty() { self.top.clone() } else { self.top.join(&entry.path) };
        self.create_folders(split(&entry.path).0)?;
        fs::rename(file, &place).with_context(|| format!("cannot write {}", place.display()))
    }

    fn create_folders(&self, path: &str) -> anyhow::Result<()> {
        let mut folder = self.top.clone();
        for name in path.split('/').filter(|name| !name.is_empty()) {
            folder.push(name);
            create_real_folder(&folder)?;
        }
        Ok(())
    }
}

/// A workspace has the code that was uploaded, so copying it into the project would undo every edit since.
fn is_edited(local: &Path, entry: &Entry, copy: &Path) -> io::Result<bool> {
    if !local.symlink_metadata().is_ok_and(|own| own.is_file() && own.mtime() > entry.modified) {
        return Ok(false);
    }
    let hash = |path: &Path| {
        let mut hasher = Sha256::new();
        io::copy(&mut File::open(path)?, &mut hasher).map(|_| hasher.finalize())
    };
    Ok(hash(local)? != hash(copy)?)
}

fn create_real_folder(path: &Path) -> anyhow::Result<()> {
    match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => Ok(()),
        Ok(_) => bail!("{} is in the way: it is a link or a file, and a folder has to go there", path.display()),
        Err(_) => fs::create_dir(path).with_context(|| format!("cannot create {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn entry(path: &str, mode: u32) -> Entry {
        Entry::new(path.into(), mode, 1, 0)
    }

    fn copy(given: &Path, entries: &[Entry]) -> anyhow::Result<()> {
        let destination = Destination::prepare(given, "", "job", entries)?;
        for file in entries.iter().filter(|entry| entry.kind == Kind::File) {
            destination.open(file)?.0.write_all(b"x")?;
        }
        destination.finish(&Vec::from_iter(entries), true).map(drop)
    }

    #[test]
    fn no_listing_and_no_link_that_is_there_already_gets_anything_written_outside() {
        let file = |path: &str| entry(path, 0o100_644);
        let link = |path: &str, target: &str| Entry { target: Some(target.into()), ..entry(path, 0o120_777) };
        let dir = testbed::Workdir::default();
        let victim = dir.write("outside/victim", "mine");
        for (number, (entries, succeeds)) in [
            (vec![file("../outside/victim")], false),
            (vec![file(&victim)], false),
            (vec![file("old-link/victim")], false),
            (vec![link("old-link/victim", "x")], false),
            (vec![file("old-file-link")], true),
            (vec![link("new", "../outside"), file("new/victim")], true),
            (vec![link("here", "."), link("here/up", "../outside")], false),
        ]
        .into_iter()
        .enumerate()
        {
            let given = PathBuf::from(dir.open_folder(&number.to_string()));
            symlink("../outside", given.join("old-link")).unwrap();
            symlink(&victim, given.join("old-file-link")).unwrap();
            let result = copy(&given, &[vec![entry("", 0o040_755)], entries].concat());
            assert_eq!(result.is_ok(), succeeds, "case {number}: {result:?}");
            assert_eq!(fs::read_to_string(&victim).unwrap(), "mine");
            assert_eq!(fs::read_dir(dir.path.join("outside")).unwrap().count(), 1);
            assert!(!given.join("new").is_symlink() && !given.join("up").is_symlink());
        }
    }
}
