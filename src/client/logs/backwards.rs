//! Finds where to start in a log of which only the end is wanted. The log is read backwards, so the cost does not
//! depend on the log's size.

use bytes::Bytes;

use super::file::Files;
use super::form::Streams;
use crate::access::protocol::MAX_LOG_READ_BYTES;
use crate::access::{AccessResult, ErrorKind};
use gpujob_contract::log::{BLOCK_BYTES, Entries, Entry, Record, Stream};
use gpujob_contract::sandbox::LOG_FILE;
use gpujob_contract::text::readable;

/// The beginning of a line of text is looked for only this far before the line's end, since a progress bar can be one
/// line of gigabytes, and can have that much between two lines of the other stream.
const MAX_LOOK_BACK_BYTES: u64 = 1 << 20;
/// A viewer starts with this much of its streams, if the log's last `MAX_SEARCHED_BYTES` have that much.
const LATEST_BYTES: u64 = 1 << 20;
const MAX_SEARCHED_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub struct Start {
    pub offset: u64,
    /// This many bytes of the wanted stream come after `offset` and before the first wanted line.
    pub unwanted_bytes: usize,
}

struct Block {
    offset: u64,
    bytes: Bytes,
}

impl Block {
    fn bytes_of(&self, streams: Streams) -> Vec<u8> {
        let mut joined = Vec::new();
        for entry in Entries::new(&self.bytes, self.offset) {
            if let Entry::Record(Record { stream, bytes, .. }) = entry
                && streams.has(stream)
            {
                joined.extend_from_slice(bytes);
            }
        }
        joined
    }
}

/// Yields a log's blocks from the last to the first.
pub struct Backwards<'a, F> {
    files: &'a F,
    pub file_size: u64,
    first_kept: u64,
    /// The offset of the block that was yielded last.
    position: u64,
    /// The bytes just before `position` that have been read already.
    buffer: Bytes,
    next_read_bytes: u64,
}

impl<'a, F: Files> Backwards<'a, F> {
    pub async fn open(files: &'a F) -> AccessResult<Self> {
        let head = files.read(LOG_FILE, 0, 0).await?;
        let (file_size, first_kept) = (head.file_size, head.start);
        Ok(Self { files, file_size, first_kept, position: file_size, buffer: Bytes::new(), next_read_bytes: 0 })
    }

    async fn next(&mut self) -> AccessResult<Option<Block>> {
        if self.position <= self.first_kept {
            return Ok(None);
        }
        let offset = (self.position - 1) / BLOCK_BYTES * BLOCK_BYTES;
        if self.buffer.is_empty() {
            let start = offset.saturating_sub(self.next_read_bytes).max(self.first_kept.min(offset));
            let piece = self.files.read(LOG_FILE, start, self.position - start).await?;
            if piece.start > start {
                // The executor has discarded these blocks meanwhile.
                return Ok(None);
            }
            if piece.bytes.len() as u64 != self.position - start {
                return Err(ErrorKind::Unreachable.error("a read of its log was cut short"));
            }
            self.buffer = piece.bytes;
            self.next_read_bytes = (2 * self.next_read_bytes + BLOCK_BYTES).min(MAX_LOG_READ_BYTES - BLOCK_BYTES);
        }
        let bytes = self.buffer.split_off(self.buffer.len() - (self.position - offset) as usize);
        self.position = offset;
        Ok(Some(Block { offset, bytes }))
    }

    /// The end of the last complete record.
    pub async fn end(mut self) -> AccessResult<Start> {
        let Some(block) = self.next().await? else { return Ok(Start::default()) };
        let mut entries = Entries::new(&block.bytes, block.offset);
        entries.by_ref().for_each(drop);
        Ok(Start { offset: entries.next_offset(), unwanted_bytes: 0 })
    }

    /// Exactly where the last `count` lines begin. `count` is at least 1.
    pub async fn last_lines(mut self, streams: Streams, mut count: usize) -> AccessResult<Start> {
        let mut is_at_end = true;
        while let Some(block) = self.next().await? {
            let mut bytes = block.bytes_of(streams);
            // A line break at the very end starts no line.
            if is_at_end && bytes.pop().is_some() {
                is_at_end = false;
            }
            for (position, _) in bytes.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
                count -= 1;
                if count == 0 {
                    return Ok(Start { offset: block.offset, unwanted_bytes: position + 1 });
                }
            }
        }
        Ok(Start::default())
    }

    /// A block from which on the log has at least its last `count` lines of text.
    pub async fn last_lines_of_text(mut self, streams: Streams, count: usize) -> AccessResult<Start> {
        let wanted = [(Stream::Stdout, Streams::Stdout), (Stream::Stderr, Streams::Stderr)];
        // The streams that have a line whose end has been found, and whose beginning has not.
        let mut begun_earlier = Vec::new();
        let mut found = 0;
        while found < count {
            let Some(block) = self.next().await? else { return Ok(Start::default()) };
            for (_, stream) in wanted.into_iter().filter(|(stream, _)| streams.has(*stream)) {
                let bytes = block.bytes_of(stream);
                found += bytes.iter().filter(|byte| **byte == b'\n').count();
                if !bytes.is_empty() && !begun_earlier.contains(&stream) {
                    begun_earlier.push(stream);
                    found += usize::from(ends_with_unfinished_line(&bytes));
                }
            }
        }
        let limit = self.position.saturating_sub(MAX_LOOK_BACK_BYTES);
        while !begun_earlier.is_empty() && self.position > limit {
            let Some(block) = self.next().await? else { break };
            begun_earlier.retain(|stream| !block.bytes_of(*stream).contains(&b'\n'));
        }
        Ok(Start { offset: self.position, unwanted_bytes: 0 })
    }

    /// Where a viewer that has read up to `offset` goes on.
    pub async fn latest(mut self, streams: Streams, offset: u64) -> AccessResult<u64> {
        if self.file_size.saturating_sub(offset) <= LATEST_BYTES {
            return Ok(offset);
        }
        let limit = offset.max(self.file_size.saturating_sub(MAX_SEARCHED_BYTES));
        let mut found = 0;
        while found < LATEST_BYTES && self.position > limit {
            let Some(block) = self.next().await? else { break };
            found += block.bytes_of(streams).len() as u64;
        }
        Ok(self.position.max(offset))
    }
}

/// A progress bar that has erased itself is no line.
fn ends_with_unfinished_line(bytes: &[u8]) -> bool {
    let last_line = bytes.rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
    !readable(&String::from_utf8_lossy(last_line)).trim().is_empty()
}
