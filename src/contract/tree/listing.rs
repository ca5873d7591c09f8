//! A tree's listing. Each entry is a letter, a path and a detail, and a NUL ends the path and the detail.
//!
//! | Letter | Entry | Detail |
//! |---|---|---|
//! | `d` | A folder | None |
//! | `f`, `x` | A file, an executable file | Its size, in decimal |
//! | `l` | A symbolic link | Its target |
//! | `t` | Another tree | Its digest, in hexadecimal |

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use crate::digest::ContentDigest;

/// These two bound the memory of whoever reads a tree.
pub const MAX_ENTRIES: usize = 1_000_000;
pub const MAX_LISTING_BYTES: u64 = 128 << 20;
const MAX_PATH_BYTES: usize = 4095;

/// Why a root or a listing cannot be read. The text follows "is damaged: ".
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Damage(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Shape {
    /// One file. The listing has only that file, under its own name.
    File,
    Folder,
    /// An array's artifact. The listing has a `Kind::Tree` for each index, which is named by the index's number and has
    /// one of the other shapes. Each is unpacked as a folder.
    Indexes,
}

/// Owners, times and modes are not kept, so that the same files always give the same tree.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// Relative to the tree, with `/` between its names. A name need not be UTF-8.
    pub path: Vec<u8>,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Folder,
    File { size: u64, is_executable: bool },
    Link { target: Vec<u8> },
    Tree(ContentDigest),
}

impl Entry {
    /// How many bytes of the tree's contents are this entry's.
    pub fn size(&self) -> u64 {
        if let Kind::File { size, .. } = self.kind { size } else { 0 }
    }

    pub(super) fn encode(&self, bytes: &mut Vec<u8>) {
        let (letter, detail) = match &self.kind {
            Kind::Folder => (b'd', Vec::new()),
            Kind::File { size, is_executable: false } => (b'f', size.to_string().into()),
            Kind::File { size, is_executable: true } => (b'x', size.to_string().into()),
            Kind::Link { target } => (b'l', target.clone()),
            Kind::Tree(digest) => (b't', digest.hex().into()),
        };
        bytes.push(letter);
        for field in [&self.path, &detail] {
            bytes.extend_from_slice(field);
            bytes.push(0);
        }
    }
}

/// How many bytes of contents the entries have together. The sum saturates, since a listing can be forged.
pub fn total_size(entries: &[Entry]) -> u64 {
    entries.iter().map(Entry::size).fold(0, u64::saturating_add)
}

/// The order of a listing: by names, so that all that is in a folder directly follows the folder.
pub fn compare_paths(one: &[u8], other: &[u8]) -> Ordering {
    names_of(one).cmp(names_of(other))
}

fn names_of(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/')
}

/// Whether a link at `path` leads to a place within its tree, if all the tree's other links do.
///
/// `..` may come only at the target's start, since after the name of another link it could lead anywhere.
pub fn link_stays_inside(path: &[u8], target: &[u8]) -> bool {
    let mut names = names_of(target).filter(|name| !matches!(*name, b"" | b".")).peekable();
    let mut steps_up = 0;
    while names.next_if(|name| *name == b"..").is_some() {
        steps_up += 1;
    }
    !target.starts_with(b"/") && steps_up < names_of(path).count() && names.all(|name| name != b"..")
}

pub fn encode_listing(entries: &[Entry]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for entry in entries {
        entry.encode(&mut bytes);
    }
    bytes
}

/// Accepts only entries that are in order, and whose parents are listed as folders. So no path repeats, leads out of the
/// tree, or leads through a link. A link's own target is not checked, since an upload may have any.
pub fn decode_listing(mut bytes: &[u8], shape: Shape) -> Result<Vec<Entry>, Damage> {
    let mut entries: Vec<Entry> = Vec::new();
    // The positions of the folders that lead to the last entry.
    let mut open_folders: Vec<usize> = Vec::new();
    while !bytes.is_empty() {
        let entry = read_entry(&mut bytes).ok_or_else(|| Damage("its listing cannot be read".into()))?;
        open_folders.truncate(names_of(&entry.path).count() - 1);
        let parent = entry.path.iter().rposition(|byte| *byte == b'/').map(|slash| &entry.path[..slash]);
        let has_parent = parent == open_folders.last().map(|folder| &entries[*folder].path[..]);
        let is_in_order = entries.last().is_none_or(|last| compare_paths(&last.path, &entry.path).is_lt());
        let has_plain_names = names_of(&entry.path).all(|name| !matches!(name, b"" | b"." | b".."));
        let fits_shape = match shape {
            Shape::File => entries.is_empty() && matches!(entry.kind, Kind::File { .. }),
            Shape::Folder => !matches!(entry.kind, Kind::Tree(_)),
            Shape::Indexes => matches!(entry.kind, Kind::Tree(_)),
        };
        if !(has_parent && is_in_order && has_plain_names && fits_shape) {
            return Err(Damage(format!("its listing has {:.200} out of place", entry.path.escape_ascii().to_string())));
        }
        if entries.len() == MAX_ENTRIES {
            return Err(Damage(format!("it has over {MAX_ENTRIES} entries")));
        }
        if entry.kind == Kind::Folder {
            open_folders.push(entries.len());
        }
        entries.push(entry);
    }
    if shape == Shape::File && entries.is_empty() {
        return Err(Damage("its listing has no file".into()));
    }
    Ok(entries)
}

fn read_entry(rest: &mut &[u8]) -> Option<Entry> {
    let letter = *rest.split_off_first()?;
    let path = read_field(rest)?;
    let detail = read_field(rest)?;
    let kind = match letter {
        b'd' if detail.is_empty() => Kind::Folder,
        b'f' | b'x' => Kind::File { size: str::from_utf8(detail).ok()?.parse().ok()?, is_executable: letter == b'x' },
        b'l' if !detail.is_empty() => Kind::Link { target: detail.into() },
        b't' => Kind::Tree(ContentDigest::from_hex(str::from_utf8(detail).ok()?)?),
        _ => return None,
    };
    Some(Entry { path: path.into(), kind })
}

fn read_field<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = rest.iter().take(MAX_PATH_BYTES + 1).position(|byte| *byte == 0)?;
    Some(&rest.split_off(..=length)?[..length])
}
