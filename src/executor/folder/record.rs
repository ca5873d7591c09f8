//! The record of what uploads, or downloads, have written into a workspace.
//!
//! It is the file `.FOLDER.upload` or `.FOLDER.downloads` beside the run's folder, and its format never changes. Each
//! file has a line as `sha256sum` prints it: `CHECKSUM  ./PATH`. A link's checksum starts with `@`, and is that of its
//! target and a line break. A name that cannot stand on such a line is in no record, and so its file is never replaced.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::copy::close;
use super::tree::{self, At, Walk};

/// Enough for two million files. The files on later lines count as a step's work.
const MAX_RECORD_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy)]
pub enum Transfer {
    Upload,
    Downloads,
}

/// Relative paths, each with the checksum of every version that has been written there.
#[derive(Default)]
pub struct Checksums(BTreeMap<PathBuf, BTreeSet<String>>);

impl Checksums {
    pub fn of_folder(folder: &Path) -> io::Result<Self> {
        let mut checksums = Self::default();
        for entry in Walk::new(folder) {
            let (path, _) = entry?;
            let fits_on_a_line = !path.as_os_str().as_bytes().iter().any(|b| b.is_ascii_control() || *b == b'\\');
            if fits_on_a_line && let Some(checksum) = checksum_of(&folder.join(&path)) {
                checksums.insert(&path, &checksum);
            }
        }
        Ok(checksums)
    }

    fn insert(&mut self, path: &Path, checksum: &str) {
        self.0.entry(path.into()).or_default().insert(checksum.into());
    }

    fn contains(&self, path: &Path, checksum: &str) -> bool {
        self.0.get(path).is_some_and(|versions| versions.contains(checksum))
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(PathBuf::as_path)
    }

    fn lines(&self) -> impl Iterator<Item = (&Path, &str)> {
        self.0.iter().flat_map(|(path, versions)| versions.iter().map(|checksum| (path.as_path(), checksum.as_str())))
    }

    /// Adds the other's checksums for the paths that pass `is_wanted`.
    pub fn add(&mut self, other: &Self, is_wanted: impl Fn(&Path) -> bool) {
        for (path, checksum) in other.lines().filter(|(path, _)| is_wanted(path)) {
            self.insert(path, checksum);
        }
    }

    pub fn has_path(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    /// Whether the file in `folder` has one of its checksums. A path behind a link never has, since the link may lead
    /// to someone else's files.
    pub fn matches(&self, folder: &Path, path: &Path) -> bool {
        self.has_path(path)
            && !tree::parents(path).iter().any(|parent| folder.join(parent).is_symlink())
            && checksum_of(&folder.join(path)).is_some_and(|checksum| self.contains(path, &checksum))
    }
}

/// `None` unless the path is a link or a readable file.
fn checksum_of(path: &Path) -> Option<String> {
    let metadata = path.symlink_metadata().ok()?;
    let mut hash = Sha256::new();
    if metadata.is_symlink() {
        hash.update(fs::read_link(path).ok()?.as_os_str().as_bytes());
        hash.update("\n");
        Some(format!("@{:x}", hash.finalize()))
    } else if metadata.is_file() {
        io::copy(&mut BufReader::with_capacity(64 << 10, File::open(path).ok()?), &mut hash).ok()?;
        Some(format!("{:x}", hash.finalize()))
    } else {
        None
    }
}

/// A record that is missing or unreadable counts as empty.
pub fn read(folder: &Path, transfer: Transfer) -> Checksums {
    let mut checksums = Checksums::default();
    let Ok(file) = File::open(path_of(folder, transfer)) else { return checksums };
    for line in BufReader::new(file.take(MAX_RECORD_BYTES)).split(b'\n').map_while(Result::ok) {
        if let Some((path, checksum)) = parse_line(&line) {
            checksums.insert(&path, checksum);
        }
    }
    checksums
}

fn parse_line(line: &[u8]) -> Option<(PathBuf, &str)> {
    let (checksum, rest) = line.split_at(line.iter().position(|byte| *byte == b' ')?);
    let path = tree::within(Path::new(OsStr::from_bytes(rest.strip_prefix(b"  ./")?)))?;
    Some((path, str::from_utf8(checksum).ok()?))
}

fn path_of(folder: &Path, transfer: Transfer) -> PathBuf {
    let mut name = OsString::from(".");
    name.push(folder.file_name().unwrap_or_default());
    name.push(match transfer {
        Transfer::Upload => ".upload",
        Transfer::Downloads => ".downloads",
    });
    folder.with_file_name(name)
}

/// A record that is open for changes.
pub struct Record {
    /// `None` if this user cannot write the record. Such a user replaces and deletes nothing.
    path: Option<PathBuf>,
    pub checksums: Checksums,
}

impl Record {
    pub fn open(folder: &Path, transfer: Transfer) -> Self {
        let path = path_of(folder, transfer);
        if File::options().append(true).create(true).open(&path).is_err() {
            return Self { path: None, checksums: Checksums::default() };
        }
        Self { path: Some(path), checksums: read(folder, transfer) }
    }

    /// Appends in one write, since other tasks may be appending too.
    pub fn add(&mut self, new: &Checksums) -> io::Result<()> {
        let Some(record) = &self.path else { return Ok(()) };
        let mut text = Vec::new();
        for (path, checksum) in new.lines().filter(|(path, checksum)| !self.checksums.contains(path, checksum)) {
            text.extend([checksum.as_bytes(), b"  ./", path.as_os_str().as_bytes(), b"\n"].concat());
        }
        append(record, text).at("write", record)?;
        self.checksums.add(new, |_| true);
        Ok(())
    }

    pub fn clear(&mut self) -> io::Result<()> {
        if let Some(record) = &self.path {
            File::create(record).at("write", record)?;
        }
        self.checksums = Checksums::default();
        Ok(())
    }
}

fn append(record: &Path, mut text: Vec<u8>) -> io::Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let mut file = File::options().read(true).append(true).open(record)?;
    // A task that was killed while it appended has left half a line, which must not swallow the next line.
    let mut last_byte = [b'\n'];
    file.read_at(&mut last_byte, file.metadata()?.len().saturating_sub(1))?;
    if last_byte != [b'\n'] {
        text.insert(0, b'\n');
    }
    file.write_all(&text)?;
    close(file)
}
