//! Makes a tar archive of a tree, for Mesos's fetcher. The same tree always gives the same archive.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::buffered::BufWriter;
use tar::{EntryType, Header};
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;

use super::handle::Space;
use crate::store::error::StoreError;
use crate::store::folder::Durability;
use crate::store::keys;
use crate::store::pins::Pin;
use crate::store::tickets::SIGNATURE_LIFETIME;
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::tree::{Entry, Kind, Root};

/// An older archive is made again before it is given.
pub const ARCHIVE_GIVEN_FOR: Duration = Duration::from_secs(17 * 3600);
/// An archive is kept until the last URL that leads to it has expired.
pub const ARCHIVE_LIFETIME: Duration = ARCHIVE_GIVEN_FOR.saturating_add(SIGNATURE_LIFETIME);
/// With a time of 0, a step could not ZIP the files.
const SECOND_OF_JANUARY_1980: u64 = 315_619_200;
const BLOCK_BYTES: usize = 512;
/// An archive ends with two empty blocks.
static ZEROS: [u8; 2 * BLOCK_BYTES] = [0; 2 * BLOCK_BYTES];
/// Above S3's minimum size for a part, and enough for 80 GB in its 10,000 parts.
const WRITE_BYTES: usize = 8 << 20;
/// Bounds the memory.
static ARCHIVES_AT_ONCE: Semaphore = Semaphore::const_new(2);

/// The blocks that come before an entry's bytes.
fn header_of(entry: &Entry) -> io::Result<Vec<u8>> {
    let mut header = Header::new_gnu();
    header.set_mtime(SECOND_OF_JANUARY_1980);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mode(if matches!(entry.kind, Kind::File { is_executable: false, .. }) { 0o644 } else { 0o755 });
    header.set_size(entry.size());
    header.set_entry_type(match entry.kind {
        Kind::Folder => EntryType::Directory,
        Kind::File { .. } => EntryType::Regular,
        Kind::Link { .. } => EntryType::Symlink,
        Kind::Tree(_) => return Err(io::Error::other("it is an array's artifact")),
    });
    let path = OsStr::from_bytes(&entry.path);
    let mut builder = tar::Builder::new(Vec::new());
    match &entry.kind {
        Kind::Link { target } => builder.append_link(&mut header, path, OsStr::from_bytes(target))?,
        _ => builder.append_data(&mut header, path, io::empty())?,
    }
    Ok(std::mem::take(builder.get_mut()))
}

fn size_of_archive(entries: &[Entry]) -> io::Result<u64> {
    let mut size = ZEROS.len() as u64;
    for entry in entries {
        size += header_of(entry)?.len() as u64 + entry.size().next_multiple_of(BLOCK_BYTES as u64);
    }
    Ok(size)
}

fn cannot_pack(error: io::Error) -> StoreError {
    StoreError::BadTree(format!("the tree cannot be packed: {error}"))
}

impl Space {
    /// Also renews an archive that is too old to be given, which needs no more of the quota.
    pub(super) async fn put_tar_archive(&self, digest: ContentDigest, root: &Root) -> Result<(), StoreError> {
        let key = keys::archive_of_tree(&self.namespace, digest);
        // Any listing of the namespace happens now, since other namespaces need the permit.
        self.read_meter(None, root.content_bytes()).await?.ok();
        let _permit = ARCHIVES_AT_ONCE.acquire().await;
        let entries = self.entries(root).await?;
        let size = size_of_archive(&entries).map_err(cannot_pack)?;
        if !self.has(&key, size).await? {
            self.check_room(size).await?;
            self.charge_at_once(&key, size)?;
        }
        // A collector that has seen the old archive must not delete the new one.
        let pin = Pin::new(&self.store, &self.namespace, &[digest].into()).await?;
        let objects = self.store.open(Durability::Synced).await?;
        let mut writer = BufWriter::with_capacity(objects, key, WRITE_BYTES).with_max_concurrency(1);
        if let Err(error) = self.write_tar_archive(root, entries, &mut writer).await {
            // Ignore a failed abort, and report the original error.
            writer.abort().await.ok();
            return Err(error);
        }
        writer.shutdown().await?;
        pin.release().await;
        Ok(())
    }

    async fn write_tar_archive(
        &self,
        root: &Root,
        entries: Vec<Entry>,
        writer: &mut BufWriter,
    ) -> Result<(), StoreError> {
        let mut contents = self.read_contents(root, 0..root.content_bytes());
        let mut unused = Bytes::new();
        for entry in entries {
            writer.write_all(&header_of(&entry).map_err(cannot_pack)?).await?;
            let mut left = entry.size();
            while left > 0 {
                if unused.is_empty() {
                    let too_short = || cannot_pack(io::ErrorKind::UnexpectedEof.into());
                    unused = contents.try_next().await?.ok_or_else(too_short)?;
                }
                let chunk = unused.split_to(left.min(unused.len() as u64) as usize);
                left -= chunk.len() as u64;
                writer.write_all(&chunk).await?;
            }
            let padding = entry.size().next_multiple_of(BLOCK_BYTES as u64) - entry.size();
            writer.write_all(&ZEROS[..padding as usize]).await?;
        }
        Ok(writer.write_all(&ZEROS).await?)
    }
}
