//! Finds the digest of the tree that has the same files as a stored archive.
//!
//! Earlier releases of `gpujob run` sent archives. With that digest, the command can tell that a job's folder is
//! unchanged. Only the kinds of entry that those releases wrote are understood.

use std::io::{self, Read};

use bytes::{Buf, Bytes};
use futures::StreamExt;
use futures::stream::BoxStream;
use tar::{Archive, EntryType};
use tokio::runtime::Handle;

use gpujob_client::access::{AccessResult, ErrorKind};
use gpujob_contract::tree::{Entry, Kind, MAX_ENTRIES, Root, Shape};
use gpujob_core::model::digest::ContentDigest;
use gpujob_edges::store::{Space, StoreError};

/// These two bound the memory that an archive's names take.
const MAX_NAME_BYTES: u64 = 4096;
const MAX_BYTES_OF_NAMES: usize = 128 << 20;

/// Gives `None` if no tree equals the archive. Stores nothing.
pub async fn tree_of_archive(space: Space, digest: ContentDigest) -> AccessResult<Option<ContentDigest>> {
    let runtime = Handle::current();
    let read = move || {
        let open = || {
            let _entered = runtime.enter();
            StoredBytes { runtime: runtime.clone(), pieces: space.read_archive(digest, 0), piece: Bytes::new() }
        };
        match digest_of_tree(open).map_err(io::Error::downcast::<StoreError>) {
            Ok(tree) => Ok(Some(tree)),
            Err(Ok(of_store)) => Err(of_store.into()),
            Err(Err(_of_archive)) => Ok(None),
        }
    };
    tokio::task::spawn_blocking(read).await.map_err(|error| ErrorKind::Failed.error(error))?
}

/// Reads the archive twice, since a tree's cuts depend on all of its entries.
fn digest_of_tree<R: Read>(open: impl Fn() -> R) -> io::Result<ContentDigest> {
    let entries = entries_of(&mut Archive::new(open()))?;
    let mut archive = Archive::new(open());
    let contents = Contents { members: archive.entries()?.raw(true), file: None };
    let root = Root::build(Shape::Folder, &entries, contents, |_, _| Ok(()))?;
    Ok(ContentDigest::of(&root.encode()))
}

/// Reads the raw members, because the `tar` crate would take a long name of any size into memory.
fn entries_of(archive: &mut Archive<impl Read>) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut bytes_of_names = 0;
    let (mut long_path, mut long_target) = (None, None);
    for member in archive.entries()?.raw(true) {
        let member = member?;
        let header = member.header();
        let kind = match header.entry_type() {
            EntryType::GNULongName => {
                long_path = Some(long_name(member)?);
                continue;
            }
            EntryType::GNULongLink => {
                long_target = Some(long_name(member)?);
                continue;
            }
            EntryType::Directory => Kind::Folder,
            EntryType::Regular => Kind::File { size: member.size(), is_executable: header.mode()? & 0o100 != 0 },
            EntryType::Symlink => {
                let target = long_target.take().unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
                bytes_of_names += target.len();
                Kind::Link { target }
            }
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        let path = long_path.take().unwrap_or_else(|| header.path_bytes().into());
        bytes_of_names += path.len();
        if entries.len() == MAX_ENTRIES || bytes_of_names > MAX_BYTES_OF_NAMES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        entries.push(Entry { path, kind });
    }
    Ok(entries)
}

fn long_name(member: impl Read) -> io::Result<Vec<u8>> {
    let mut name = Vec::new();
    member.take(MAX_NAME_BYTES).read_to_end(&mut name)?;
    if name.pop() == Some(0) && !name.contains(&0) { Ok(name) } else { Err(io::ErrorKind::InvalidData.into()) }
}

/// The bytes of an archive's files, one after another.
struct Contents<'a, R: Read> {
    members: tar::Entries<'a, R>,
    file: Option<tar::Entry<'a, R>>,
}

impl<R: Read> Read for Contents<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(file) = &mut self.file {
                let count = file.read(buffer)?;
                if count > 0 || buffer.is_empty() {
                    return Ok(count);
                }
            }
            let Some(member) = self.members.next().transpose()? else { return Ok(0) };
            self.file = if member.header().entry_type() == EntryType::Regular { Some(member) } else { None };
        }
    }
}

/// Reads a stream of the store on a thread that may block.
struct StoredBytes {
    runtime: Handle,
    pieces: BoxStream<'static, Result<Bytes, StoreError>>,
    piece: Bytes,
}

impl Read for StoredBytes {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            let Some(piece) = self.runtime.block_on(self.pieces.next()) else { return Ok(0) };
            self.piece = piece.map_err(io::Error::other)?;
        }
        (&mut self.piece).reader().read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_gives_the_tree_of_its_files_with_their_long_names() {
        let (folder, target) = ("d".repeat(120), "t".repeat(150));
        let file = format!("{folder}/run.sh");
        let mut archive = tar::Builder::new(Vec::new());
        let header = |kind, mode, size| {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_size(size);
            header
        };
        archive.append_data(&mut header(EntryType::Directory, 0o755, 0), &folder, io::empty()).unwrap();
        archive.append_data(&mut header(EntryType::Regular, 0o755, 4), &file, &b"true"[..]).unwrap();
        archive.append_link(&mut header(EntryType::Symlink, 0o755, 0), "far", &target).unwrap();
        archive.append_link(&mut header(EntryType::Symlink, 0o755, 0), "near", "./far").unwrap();
        archive.append_data(&mut header(EntryType::Regular, 0o644, 1), "z", &b"z"[..]).unwrap();
        let archive = archive.into_inner().unwrap();
        let entries = [
            Entry { path: folder.into(), kind: Kind::Folder },
            Entry { path: file.into(), kind: Kind::File { size: 4, is_executable: true } },
            Entry { path: "far".into(), kind: Kind::Link { target: target.into() } },
            Entry { path: "near".into(), kind: Kind::Link { target: "./far".into() } },
            Entry { path: "z".into(), kind: Kind::File { size: 1, is_executable: false } },
        ];
        let root = Root::build(Shape::Folder, &entries, &b"truez"[..], |_, _| Ok(())).unwrap();
        assert_eq!(digest_of_tree(|| &archive[..]).unwrap(), ContentDigest::of(&root.encode()));
        assert!(digest_of_tree(|| &archive[..3074]).is_err());
    }
}
