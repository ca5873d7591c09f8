//! Downloads files into a destination's hidden folder, so that no small file costs a request.
//!
//! Stored files, and those that a reader has packed, are cut out of one long stream. A sandbox's other small files come
//! in batches, and its large files one by one.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use futures::{StreamExt, TryStreamExt, stream};

use super::destination::{Destination, UnfinishedFile};
use super::download::{Download, read_frames};
use super::found::{Item, Origin};
use super::pattern::Pattern;
use super::ranges::RangeDownload;
use super::source::{Pick, Source};
use crate::access::frames::{ANSWER_BYTES, Frame};
use crate::access::protocol::{Batch, FilesQuery, ListedFile, MAX_BATCH_ITEMS, MAX_SMALL_FILE_BYTES};
use crate::access::{AccessError, ErrorKind};
use crate::connect::Gateway;
use crate::events::{Event, Outage};
use gpujob_core::inspect::files::{Kind, join};

const FILES_AT_ONCE: usize = 8;
const BATCHES_AT_ONCE: usize = 3;
/// Bounds a batch's paths, so that its request is within the server's limit even if JSON has to escape each byte.
const MAX_BATCH_PATH_BYTES: usize = 256 << 10;
const ARCHIVE_READ_BYTES: u64 = 1 << 20;
const LEAVES: &str = "is a link that leaves what is copied";

pub struct Fetcher<'a> {
    gateway: &'a Gateway,
    source: &'a Source,
    destination: &'a Destination,
    outage: Outage,
    has_resumed: Cell<bool>,
    /// The paths of the items that do not belong in the destination.
    left_out: RefCell<HashSet<String>>,
}

/// A file that is part of a long stream.
struct Piece<'a> {
    item: &'a Item,
    /// How much of the file an earlier try has left.
    bytes_so_far: u64,
    /// How many unwanted bytes the stream has before the rest of this file.
    gap: u64,
}

enum LongStream {
    Stored(RangeDownload),
    Pack(Box<Download>),
}

/// A file that an agent serves.
#[derive(Clone, Copy)]
struct AgentFile<'a> {
    item: &'a Item,
    source: &'a Arc<FilesQuery>,
    listed_path: &'a str,
    bytes_so_far: u64,
}

impl<'a> Fetcher<'a> {
    pub fn new(gateway: &'a Gateway, source: &'a Source, destination: &'a Destination) -> Self {
        let (outage, has_resumed, left_out) = Default::default();
        Self { gateway, source, destination, outage, has_resumed, left_out }
    }

    /// Returns the items that belong in the destination.
    pub async fn fetch_all<'i>(&self, items: &'i [Item]) -> Result<Vec<&'i Item>> {
        let sizes = items.iter().filter(|item| item.entry.kind == Kind::File).map(|file| file.entry.size);
        let _transfer = self.gateway.kubernetes.events.begin_transfer("copying", sizes.fold(0, u64::saturating_add));
        let (mut stored, mut packed, mut small, mut large) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for item in items {
            match item.entry.kind {
                Kind::File => {}
                Kind::Folder => continue,
                Kind::Link if item.entry.is_link_within() => continue,
                Kind::Link | Kind::Other => {
                    self.leave_out(
                        item,
                        if item.entry.kind == Kind::Link { LEAVES } else { "is neither a file nor a folder" },
                    );
                    continue;
                }
            }
            let bytes_so_far = self.bytes_so_far(item)?;
            let piece = Piece { item, bytes_so_far, gap: 0 };
            match &item.origin {
                _ if bytes_so_far == item.entry.size => {
                    self.destination.close(item, self.destination.open(item, bytes_so_far)?)?
                }
                Origin::None => {}
                Origin::Stored { tree, offset } => stored.push((tree, offset.saturating_add(bytes_so_far), piece)),
                Origin::Listed { source, pack_offset: Some(offset), .. } => {
                    packed.push((source, offset.saturating_add(bytes_so_far), piece));
                }
                Origin::Listed { source, entry, pack_offset: None } => {
                    let file = AgentFile { item, source, listed_path: entry, bytes_so_far };
                    let is_small = bytes_so_far == 0 && item.entry.size <= MAX_SMALL_FILE_BYTES;
                    if is_small { small.push(file) } else { large.push(file) }
                }
                Origin::Archive { archive, offset } => self.copy_from_archive(&piece, archive, *offset)?,
            }
        }

        // A view lists its items by path, and a tree has its contents in another order.
        stored.sort_by_key(|(tree, start, _)| (tree.record.as_ref(), Arc::as_ptr(*tree), *start));
        let mut download = RangeDownload::new(&self.source.job);
        for (tree, start, piece) in &mut stored {
            piece.gap = download.add(tree, *start..start.saturating_add(piece.byte_count()));
        }
        self.cut(LongStream::Stored(download), stored.into_iter().map(|(_, _, piece)| piece)).await?;

        // Only a workspace has a pack, so all packed files have one source.
        if let Some(&(source, mut position, _)) = packed.first() {
            let download = Download::of_pack(&self.source.job, source, position);
            for (_, start, piece) in &mut packed {
                piece.gap = start.checked_sub(position).context("the reader's packed files are out of order")?;
                position = start.saturating_add(piece.byte_count());
            }
            self.cut(LongStream::Pack(Box::new(download)), packed.into_iter().map(|(_, _, piece)| piece)).await?;
        }

        let batches = stream::iter(batches(&small)).map(|files| self.fetch_small_files(files));
        large.extend(batches.buffer_unordered(BATCHES_AT_ONCE).try_concat().await?);
        let downloads = stream::iter(large).map(|file| self.fetch_by_itself(file));
        downloads.buffer_unordered(FILES_AT_ONCE).try_collect::<()>().await?;

        let left_out = self.left_out.borrow();
        Ok(items.iter().filter(|item| !left_out.contains(&item.entry.path)).collect())
    }

    fn name(&self, item: &Item) -> String {
        let Source { job, path, pick, .. } = self.source;
        match Pattern::new(path) {
            _ if *pick == Pick::All => item.entry.path.clone(),
            Some(pattern) if !item.entry.path.is_empty() => {
                format!("{job}:{}", join(&pattern.folder, &item.entry.path))
            }
            _ => format!("{job}:{}", join(path, &item.entry.path)),
        }
    }

    fn leave_out(&self, item: &Item, why: &str) {
        self.gateway.kubernetes.events.note(format!("warning: left out {}, which {why}", self.name(item)));
        self.left_out.borrow_mut().insert(item.entry.path.clone());
    }

    fn bytes_so_far(&self, item: &Item) -> Result<u64> {
        let events = &self.gateway.kubernetes.events;
        let byte_count = self.destination.bytes_so_far(item).with_context(|| self.name(item))?;
        if byte_count > 0 {
            events.send(Event::BytesSkipped(byte_count));
            if !self.has_resumed.replace(true) {
                events.note("going on from what was copied before");
            }
        }
        Ok(byte_count)
    }

    fn append(&self, file: &mut UnfinishedFile, bytes: &[u8]) -> Result<()> {
        file.append(bytes)?;
        self.gateway.kubernetes.events.send(Event::BytesMoved(bytes.len() as u64));
        Ok(())
    }

    fn copy_from_archive(&self, piece: &Piece, archive: &File, start: u64) -> Result<()> {
        let mut file = self.destination.open(piece.item, piece.bytes_so_far)?;
        let size = piece.item.entry.size;
        for offset in (piece.bytes_so_far..size).step_by(ARCHIVE_READ_BYTES as usize) {
            let mut bytes = vec![0; ARCHIVE_READ_BYTES.min(size - offset) as usize];
            archive
                .read_exact_at(&mut bytes, start.saturating_add(offset))
                .context("the upload's archive is cut short")?;
            self.append(&mut file, &bytes)?;
        }
        self.destination.close(piece.item, file)
    }

    async fn cut(&self, mut stream: LongStream, pieces: impl Iterator<Item = Piece<'_>>) -> Result<()> {
        let mut unused = Bytes::new();
        for piece in pieces {
            self.cut_piece(&mut stream, &mut unused, &piece).await.with_context(|| self.name(piece.item))?;
        }
        Ok(())
    }

    /// `unused` has the bytes that have arrived and that no earlier piece has taken.
    async fn cut_piece(&self, stream: &mut LongStream, unused: &mut Bytes, piece: &Piece<'_>) -> Result<()> {
        let mut file = self.destination.open(piece.item, piece.bytes_so_far)?;
        let (mut gap, mut left) = (piece.gap, piece.byte_count());
        while left > 0 {
            if unused.is_empty() {
                let bytes = match stream {
                    LongStream::Stored(download) => download.next_bytes(self.gateway, &self.outage).await?,
                    LongStream::Pack(download) => download.next_bytes(self.gateway, &self.outage).await?,
                };
                *unused = bytes.context("the answer is shorter than the files")?;
            }
            let dropped = gap.min(unused.len() as u64);
            unused.advance(dropped as usize);
            gap -= dropped;
            let bytes = unused.split_to(left.min(unused.len() as u64) as usize);
            left -= bytes.len() as u64;
            self.append(&mut file, &bytes)?;
        }
        self.destination.close(piece.item, file)
    }

    /// The files have one source. Returns those that have to be read by themselves.
    async fn fetch_small_files<'f>(&self, mut files: &[AgentFile<'f>]) -> Result<Vec<AgentFile<'f>>> {
        let mut unread = Vec::new();
        while let Some(first) = files.first() {
            let listed = |file: &AgentFile| ListedFile {
                entry: file.listed_path.into(),
                size: file.item.entry.size,
                modified: file.item.entry.modified,
            };
            let batch = Batch::SmallFiles {
                source: FilesQuery::clone(first.source),
                files: files.iter().map(listed).collect(),
            };
            let frames = read_frames(self.gateway, &self.source.job, &batch, files.len(), &self.outage).await;
            let frames = frames.with_context(|| self.name(first.item))?;
            let (answered, rest) = files.split_at(frames.len());
            files = rest;
            for (file, frame) in answered.iter().zip(frames) {
                let Frame::File(bytes) = frame else {
                    unread.push(*file);
                    continue;
                };
                let mut unfinished = self.destination.open(file.item, 0)?;
                self.append(&mut unfinished, &bytes)?;
                self.destination.close(file.item, unfinished)?;
            }
        }
        Ok(unread)
    }

    async fn fetch_by_itself(&self, file: AgentFile<'_>) -> Result<()> {
        let Err(error) = self.download(file).await else { return Ok(()) };
        let is_in_folder = !file.item.entry.path.is_empty();
        match error.downcast_ref::<AccessError>() {
            Some(cause) if cause.kind == ErrorKind::Refused => self.leave_out(file.item, LEAVES),
            Some(cause) if cause.is_missing_file() && is_in_folder => {
                self.leave_out(file.item, "has vanished since it was listed")
            }
            _ => return Err(error.context(self.name(file.item))),
        }
        Ok(())
    }

    async fn download(&self, AgentFile { item, source, listed_path, bytes_so_far }: AgentFile<'_>) -> Result<()> {
        let mut file = self.destination.open(item, bytes_so_far)?;
        let mut download = Download::new(&self.source.job, source, listed_path, &item.entry, bytes_so_far);
        while let Some(bytes) = download.next_bytes(self.gateway, &self.outage).await? {
            self.append(&mut file, &bytes)?;
        }
        self.destination.close(item, file)
    }
}

impl Piece<'_> {
    fn byte_count(&self) -> u64 {
        self.item.entry.size - self.bytes_so_far
    }
}

/// Splits the files into runs that have one source, and that one answer has room for.
fn batches<'a, 'f>(files: &'a [AgentFile<'f>]) -> Vec<&'a [AgentFile<'f>]> {
    let mut batches = Vec::new();
    let (mut start, mut bytes, mut path_bytes) = (0, 0, 0);
    for (position, file) in files.iter().enumerate() {
        bytes += file.item.entry.size;
        path_bytes += file.listed_path.len();
        let is_full = bytes >= ANSWER_BYTES as u64
            || path_bytes >= MAX_BATCH_PATH_BYTES
            || position + 1 - start == MAX_BATCH_ITEMS;
        if is_full || files.get(position + 1).is_none_or(|next| !Arc::ptr_eq(next.source, file.source)) {
            batches.push(&files[start..=position]);
            (start, bytes, path_bytes) = (position + 1, 0, 0);
        }
    }
    batches
}
