//! Unpacks an upload or an artifact as it arrives.

use std::ffi::OsStr;
use std::io::{self, BufReader, Read};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpujob_contract::sandbox::{CALLS_FOLDER, CALLS_OF_INDEXES_FOLDER};
use gpujob_contract::tree::{Entry, Kind, Shape, link_stays_inside};
use tar::{Archive, EntryType};

use super::store::{Opened, StoredTree, Unreadable, damaged};
use super::writer::{Item, Writer};

const BUFFER_BYTES: usize = 256 << 10;
const FOLDER_MODE: u32 = 0o755;
const FILE_MODE: u32 = 0o644;
const PROGRAM_MODE: u32 = 0o755;

/// Adds the upload's entries to `folder`, except those under `mounts`. An upload's links may lead anywhere.
pub fn upload(upload: Opened, folder: &Path, mounts: &[String]) -> io::Result<()> {
    let mut writer = Writer::new(folder, mounts);
    match upload {
        Opened::Archive(archive) => add_archive(archive, &mut writer),
        Opened::Tree(tree) => tree.read(&mut |index, entry, content| {
            writer.add(&path_of(index).join(path_of(&entry.path)), item_of(entry, content))
        }),
    }
}

/// As `upload`, but an array's index fetches no other index's calls. Otherwise a map's cost would grow with the square
/// of its length.
pub fn upload_for(index: Option<u32>, opened: Opened, folder: &Path, mounts: &[String]) -> io::Result<()> {
    match (index, opened) {
        (Some(index), Opened::Tree(tree)) if tree.shape() == Shape::Folder && tree.has(CALLS_FOLDER.as_bytes())? => {
            let mut writer = Writer::new(folder, mounts);
            let is_wanted = |entry: &Entry| indexes_of(entry).is_none_or(|indexes| indexes.contains(&index));
            tree.read_only(&is_wanted, &mut |_, entry, content| {
                writer.add(path_of(&entry.path), item_of(entry, content))
            })
        }
        (_, opened) => upload(opened, folder, mounts),
    }
}

/// `None` unless the entry is a file with the calls of some indexes.
fn indexes_of(entry: &Entry) -> Option<RangeInclusive<u32>> {
    let Kind::File { .. } = entry.kind else { return None };
    let name = path_of(&entry.path).strip_prefix(CALLS_OF_INDEXES_FOLDER).ok()?;
    let (first, last) = name.to_str()?.split_once('-')?;
    Some(first.parse().ok()?..=last.parse().ok()?)
}

/// Makes the artifact the file or the folder at `path`, which is relative to `folder` as `mounts` are.
pub fn artifact(tree: StoredTree, folder: &Path, path: &Path, mounts: &[String]) -> io::Result<()> {
    let mut writer = Writer::new(folder, mounts);
    if tree.shape() == Shape::File {
        return tree.read(&mut |_, entry, content| writer.add(path, item_of(entry, content)));
    }
    writer.add(path, Item::Folder { mode: FOLDER_MODE })?;
    tree.read(&mut |index, entry, content| {
        let name = path_of(index).join(path_of(&entry.path));
        if let Kind::Link { target } = &entry.kind
            && !link_stays_inside(&entry.path, target)
        {
            return Err(damaged(&format!("its link {} leads out of it", name.display())));
        }
        writer.add(&path.join(name), item_of(entry, content))
    })
}

fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

fn item_of<'a>(entry: &'a Entry, content: &'a mut dyn Read) -> Item<'a> {
    match &entry.kind {
        Kind::Folder | Kind::Tree(_) => Item::Folder { mode: FOLDER_MODE },
        Kind::File { is_executable: true, .. } => Item::File { mode: PROGRAM_MODE, content },
        Kind::File { is_executable: false, .. } => Item::File { mode: FILE_MODE, content },
        Kind::Link { target } => Item::Link { target: path_of(target) },
    }
}

fn add_archive(archive: impl Read, writer: &mut Writer) -> io::Result<()> {
    let mut archive = Archive::new(BufReader::with_capacity(BUFFER_BYTES, Unending(archive)));
    for entry in archive.entries().map_err(read_failure)? {
        let mut entry = entry.map_err(read_failure)?;
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            continue;
        }
        let name = entry.path().map_err(read_failure)?.into_owned();
        let mode = entry.header().mode().map_err(read_failure)? & 0o777;
        let target = entry.link_name().map_err(read_failure)?.unwrap_or_default().into_owned();
        let item = match kind {
            EntryType::Directory => Item::Folder { mode },
            EntryType::Symlink => Item::Link { target: &target },
            EntryType::Link => Item::HardLink { original: &target },
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                Item::File { mode, content: &mut entry }
            }
            _ => return Err(damaged(&format!("{} is no file, folder or link", name.display()))),
        };
        writer.add(&name, item)?;
    }
    Ok(())
}

/// Turns the end of the input into an error. A whole archive has an end mark, after which nothing is read. The tar
/// crate would also accept an archive that is cut off between two entries.
struct Unending<R>(R);

impl<R: Read> Read for Unending<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() => Err(damaged("it ends too early")),
            count => Ok(count),
        }
    }
}

/// An error that is not the source's comes from the archive's format.
fn read_failure(error: io::Error) -> io::Error {
    if Unreadable::within(&error).is_some() { error } else { damaged(&error.to_string()) }
}
