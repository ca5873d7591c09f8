//! Copies files and folders with their links, hard links, holes, modes and times.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::sys::stat::{Mode, SFlag, UtimensatFlags, mknod, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{Whence, lseek};

use super::tree::{self, At, Walk};

const CHUNK_BYTES: u64 = 4 << 20;

/// Is called before each file and each chunk. An error ends the copy.
pub type Check<'a> = &'a dyn Fn() -> io::Result<()>;

/// Two names of one file stay one file, even if different calls copy them.
pub struct Copier<'a> {
    check: Check<'a>,
    /// The copy of each file that has several names, by the original's device and inode.
    copies: HashMap<(u64, u64), PathBuf>,
}

impl Default for Copier<'_> {
    fn default() -> Self {
        Self::new(&|| Ok(()))
    }
}

impl<'a> Copier<'a> {
    pub fn new(check: Check<'a>) -> Self {
        Self { check, copies: HashMap::new() }
    }

    /// `to` must not exist.
    pub fn copy(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        mirror(from, to, self.check, |from, to, metadata| self.copy_file(from, to, metadata))
    }

    fn copy_file(&mut self, from: &Path, to: &Path, metadata: &Metadata) -> io::Result<()> {
        let identity = (metadata.dev(), metadata.ino());
        if self.copies.get(&identity).is_some_and(|copy| fs::hard_link(copy, to).is_ok()) {
            return Ok(());
        }
        if metadata.is_symlink() {
            symlink(fs::read_link(from)?, to)?;
        } else if metadata.is_file() {
            copy_content(from, to, self.check)?;
        } else {
            mknod(
                to,
                SFlag::from_bits_truncate(metadata.mode() & SFlag::S_IFMT.bits()),
                Mode::S_IRUSR,
                metadata.rdev(),
            )?;
        }
        copy_attributes(metadata, to);
        if metadata.nlink() > 1 {
            self.copies.insert(identity, to.into());
        }
        Ok(())
    }
}

/// Makes a copy whose files are hard links. That takes no room, but works only within one mount.
pub fn hard_link_all(from: &Path, to: &Path, check: Check) -> io::Result<()> {
    mirror(from, to, check, |from, to, _| fs::hard_link(from, to))
}

/// Creates the folders, and calls `add_file` for everything else.
fn mirror(
    from: &Path,
    to: &Path,
    check: Check,
    mut add_file: impl FnMut(&Path, &Path, &Metadata) -> io::Result<()>,
) -> io::Result<()> {
    let mut folders = Vec::new();
    for entry in Walk::new(from) {
        check()?;
        let (path, metadata) = entry?;
        let (original, copy) = (tree::join(from, &path), tree::join(to, &path));
        if metadata.is_dir() {
            DirBuilder::new().mode(0o700).create(&copy).at("create", &copy)?;
            folders.push((copy, metadata));
            continue;
        }
        match add_file(&original, &copy, &metadata) {
            // A running step has deleted the file.
            Err(error) if error.kind() == ErrorKind::NotFound && !tree::exists(&original) => {}
            added => added.at(&format!("copy {} to", original.display()), &copy)?,
        }
    }
    // Folders get their attributes last, since adding a file needs the right to write and changes the folder's time.
    for (copy, metadata) in folders.iter().rev() {
        copy_attributes(metadata, copy);
    }
    Ok(())
}

fn copy_content(from: &Path, to: &Path, check: Check) -> io::Result<()> {
    let mut original = File::options().read(true).custom_flags(OFlag::O_NOFOLLOW.bits()).open(from)?;
    let metadata = original.metadata()?;
    let mut copy = File::options().write(true).create_new(true).mode(metadata.mode() & 0o777).open(to)?;
    let has_holes = metadata.blocks().saturating_mul(512) < metadata.len();
    let mut offset = 0;
    while offset < metadata.len() {
        check()?;
        let rest = offset..metadata.len();
        let data = if has_holes { first_data_in(&original, rest) } else { rest };
        original.seek(SeekFrom::Start(data.start))?;
        copy.seek(SeekFrom::Start(data.start))?;
        let length = data.end.saturating_sub(data.start).min(CHUNK_BYTES);
        let copied = io::copy(&mut (&original).take(length), &mut copy)?;
        offset = data.start + copied;
        if copied == 0 {
            break;
        }
    }
    if has_holes {
        copy.set_len(offset)?;
    }
    close(copy)
}

/// The first stretch of `range` that is no hole. If the file system cannot tell, that is all of `range`.
fn first_data_in(file: &File, range: Range<u64>) -> Range<u64> {
    let seek = |offset: u64, whence| lseek(file, offset.cast_signed(), whence).map(i64::cast_unsigned);
    match seek(range.start, Whence::SeekData) {
        Ok(start) => start..seek(start, Whence::SeekHole).unwrap_or(range.end).min(range.end),
        Err(Errno::ENXIO) => range.end..range.end,
        Err(_) => range,
    }
}

/// Dropping a file would hide an error, and NFS reports a full disk only when a file is closed.
pub fn close(file: File) -> io::Result<()> {
    Ok(nix::unistd::close(file)?)
}

/// Failures are ignored: only root may give a file away, and some shared file systems keep neither modes nor times.
fn copy_attributes(original: &Metadata, copy: &Path) {
    lchown(copy, Some(original.uid()), Some(original.gid())).ok();
    if !original.is_symlink() {
        fs::set_permissions(copy, original.permissions()).ok();
    }
    let accessed = TimeSpec::new(original.atime(), original.atime_nsec());
    let modified = TimeSpec::new(original.mtime(), original.mtime_nsec());
    utimensat(AT_FDCWD, copy, &accessed, &modified, UtimensatFlags::NoFollowSymlink).ok();
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_sparse_file_is_copied_whole_and_stays_sparse() {
        let dir = testbed::Workdir::default();
        let (from, to) = (dir.path.join("from"), dir.path.join("to"));
        let file = File::create(&from).unwrap();
        file.write_all_at(&vec![7; CHUNK_BYTES as usize + 5], 6 << 20).unwrap();
        file.set_len(20 << 20).unwrap();
        Copier::default().copy(&from, &to).unwrap();
        assert!(fs::read(&from).unwrap() == fs::read(&to).unwrap());
        assert!(to.metadata().unwrap().blocks() < from.metadata().unwrap().blocks() + 2048);
    }
}
