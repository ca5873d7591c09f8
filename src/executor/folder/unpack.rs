//! Unpacks an upload's tar archive as it arrives.
//!
//! Files get the present time, or Python would keep the bytecode of an earlier version of the same size.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use tar::{Archive, Entry, EntryType};

use super::copy::close;
use super::store::NoUpload;
use super::tree::{self, At};

const BUFFER_BYTES: usize = 256 << 10;

/// An entry replaces a file or a link of its name. Nothing is written through a link, or outside `folder`.
///
/// Entries under `mounts` are left out, since they would replace the files of a volume.
pub fn unpack(archive: impl Read, folder: &Path, mounts: &[String]) -> io::Result<()> {
    let mut archive = Archive::new(BufReader::with_capacity(BUFFER_BYTES, Unending(archive)));
    let mut unpacker = Unpacker { folder, mounts, checked_parent: PathBuf::new(), buffer: vec![0; BUFFER_BYTES] };
    for entry in archive.entries().map_err(read_failure)? {
        unpacker.add(entry.map_err(read_failure)?)?;
    }
    Ok(())
}

/// Turns the end of the input into an error. A whole archive has an end mark, after which nothing is read. The tar
/// crate would also accept an archive that is cut off between two entries.
struct Unending<R>(R);

impl<R: Read> Read for Unending<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => Err(NoUpload::damaged("it ends too early")),
            count => Ok(count),
        }
    }
}

/// An error that is not the source's comes from the archive's format.
fn read_failure(error: io::Error) -> io::Error {
    if NoUpload::within(&error).is_some() { error } else { NoUpload::damaged(&error.to_string()) }
}

struct Unpacker<'a> {
    folder: &'a Path,
    mounts: &'a [String],
    /// A relative path that is known to lead through folders only. No entry can replace a folder.
    checked_parent: PathBuf,
    buffer: Vec<u8>,
}

impl Unpacker<'_> {
    fn add(&mut self, mut entry: Entry<impl Read>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let name = entry.path().map_err(read_failure)?.into_owned();
        if tree::within(&name).is_some_and(|path| self.mounts.iter().any(|mount| path.starts_with(mount))) {
            return Ok(());
        }
        let path = self.make_way_to(&name)?;
        let mode = entry.header().mode().map_err(read_failure)? & 0o777;
        if let Ok(existing) = path.symlink_metadata() {
            if kind.is_dir() && existing.is_dir() {
                tree::unlock(&path, &existing);
                return Ok(());
            }
            fs::remove_file(&path).at("replace", &path)?;
        }
        let target = entry.link_name().map_err(read_failure)?.unwrap_or_default().into_owned();
        match kind {
            EntryType::Directory => DirBuilder::new().mode(mode | 0o700).create(&path).at("create", &path),
            EntryType::Symlink => symlink(target, &path).at("create", &path),
            EntryType::Link => fs::hard_link(self.make_way_to(&target)?, &path).at("create", &path),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => self.write(&mut entry, &path, mode),
            _ => Err(NoUpload::damaged(&format!("{} is no file, folder or link", name.display()))),
        }
    }

    /// Creates the folders that lead to an entry, and returns the entry's full path.
    fn make_way_to(&mut self, name: &Path) -> io::Result<PathBuf> {
        let leaves = || NoUpload::damaged(&format!("{} leads out of the folder or through a link", name.display()));
        let path = tree::within(name).ok_or_else(leaves)?;
        for parent in tree::parents(&path) {
            if self.checked_parent.starts_with(parent) {
                continue;
            }
            let folder = self.folder.join(parent);
            tree::tolerate(&[ErrorKind::AlreadyExists], fs::create_dir(&folder)).at("create", &folder)?;
            if !tree::is_real_folder(&folder) {
                return Err(leaves());
            }
            self.checked_parent = parent.into();
        }
        Ok(tree::join(self.folder, &path))
    }

    fn write(&mut self, content: &mut impl Read, path: &Path, mode: u32) -> io::Result<()> {
        let mut file = File::options().write(true).create_new(true).mode(mode).open(path).at("create", path)?;
        loop {
            match content.read(&mut self.buffer).map_err(read_failure)? {
                0 => return close(file).at("write", path),
                count => file.write_all(&self.buffer[..count]).at("write", path)?,
            }
        }
    }
}
