//! Finds where to start in a log of which only the end is wanted. The log is read backwards, so the cost does not
//! depend on what comes before the wanted lines.

use bytes::Bytes;

use super::file::Files;
use super::form::Streams;
use super::skips::{DRAWINGS_LEFT_OUT, ProgressBar, Skip, Skips};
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

const BEGINNING_NOT_FOUND: &str = "--tail looks only 1 MiB back for the beginning of a line, so a line may lack its \
                                   beginning; without --tail, every line is whole";

#[derive(Default)]
pub struct Start {
    pub offset: u64,
    /// This many bytes of the wanted stream come after `offset` and before the first wanted line.
    pub unwanted_bytes: usize,
    pub skips: Skips,
    /// Why the tail lacks a part of a line, if it may.
    pub shortened: Option<&'static str>,
}

struct Block {
    offset: u64,
    bytes: Bytes,
}

impl Block {
    fn records(&self) -> impl Iterator<Item = Record<'_>> {
        Entries::new(&self.bytes, self.offset).filter_map(|entry| match entry {
            Entry::Record(record) => Some(record),
            Entry::Gap => None,
        })
    }

    fn bytes_of(&self, streams: Streams) -> Vec<u8> {
        let mut joined = Vec::new();
        for record in self.records().filter(|record| streams.has(record.stream)) {
            joined.extend_from_slice(record.bytes);
        }
        joined
    }

    /// A block that is still being written is never skipped, and neither is a gap, which has to be reported.
    fn skip(&self, skips: &mut Skips, bytes_to_next_drawing: Option<usize>) {
        let has_gap = Entries::new(&self.bytes, self.offset).any(|entry| entry == Entry::Gap);
        if self.bytes.len() as u64 == BLOCK_BYTES && !has_gap {
            skips.add(Skip { range: self.offset..self.offset + BLOCK_BYTES, bytes_to_next_drawing });
        }
    }
}

/// What the search for lines of text knows of one stream.
struct StreamSearch {
    stream: Stream,
    bar: ProgressBar,
    /// The stream has a line whose end has been found, and whose beginning has not.
    has_open_line: bool,
    /// That line is among the wanted ones.
    is_open_line_wanted: bool,
}

impl StreamSearch {
    fn new(stream: Stream) -> Self {
        Self { stream, bar: ProgressBar::default(), has_open_line: false, is_open_line_wanted: false }
    }

    fn bytes_in(&self, block: &Block) -> Vec<u8> {
        block.bytes_of(if self.stream == Stream::Stdout { Streams::Stdout } else { Streams::Stderr })
    }

    /// A progress bar lacks nothing, since text has only the last drawing.
    fn may_lack_beginning(&self) -> bool {
        self.has_open_line && self.is_open_line_wanted && !self.bar.has_drawings()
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
            // A read stays within one of an archive's chunks, so that no chunk is unpacked twice for a long search.
            let earliest = (offset - offset % MAX_LOG_READ_BYTES).max(self.first_kept.min(offset));
            let start = offset.saturating_sub(self.next_read_bytes).max(earliest);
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
        Ok(Start { offset: entries.next_offset(), ..Start::default() })
    }

    /// Exactly where the last `count` lines begin, except for a long progress bar. `count` is at least 1.
    pub async fn last_lines(mut self, streams: Streams, mut count: usize) -> AccessResult<Start> {
        let (mut start, mut bar) = (Start::default(), ProgressBar::default());
        let mut is_at_end = true;
        while let Some(block) = self.next().await? {
            let mut bytes = block.bytes_of(streams);
            match bar.overwrites(&bytes) {
                // The bar is the first wanted line, so nothing before the bar's last drawings is needed.
                Some(bytes_to_next_drawing) if count == 1 => {
                    start.offset = block.offset;
                    start.unwanted_bytes = bytes.len().saturating_add(bytes_to_next_drawing);
                    start.shortened = Some(DRAWINGS_LEFT_OUT);
                    break;
                }
                Some(bytes_to_next_drawing) => block.skip(&mut start.skips, Some(bytes_to_next_drawing)),
                None if bytes.is_empty() => block.skip(&mut start.skips, None),
                None => {}
            }
            // A line break at the very end starts no line.
            if is_at_end && bytes.pop().is_some() {
                is_at_end = false;
            }
            let line_breaks = count_line_breaks(&bytes);
            if line_breaks >= count {
                start.offset = block.offset;
                let unwanted_lines = bytes.split_inclusive(|byte| *byte == b'\n').take(line_breaks - count + 1);
                start.unwanted_bytes = unwanted_lines.map(<[u8]>::len).sum();
                break;
            }
            count -= line_breaks;
        }
        start.skips = start.skips.without_short_ones();
        if start.skips.has_drawings() {
            start.shortened = Some(DRAWINGS_LEFT_OUT);
        }
        Ok(start)
    }

    /// A block from which on the log has at least its last `count` lines of text.
    pub async fn last_lines_of_text(mut self, streams: Streams, count: usize) -> AccessResult<Start> {
        let wanted = [Stream::Stdout, Stream::Stderr].into_iter().filter(|stream| streams.has(*stream));
        let mut searches = Vec::from_iter(wanted.map(StreamSearch::new));
        let mut skips = Skips::default();
        let mut found = 0;
        while found < count {
            let Some(block) = self.next().await? else {
                return Ok(Start { skips: skips.without_short_ones(), ..Start::default() });
            };
            let mut is_needed = false;
            for search in &mut searches {
                let bytes = search.bytes_in(&block);
                if bytes.is_empty() {
                    continue;
                }
                is_needed |= search.bar.overwrites(&bytes).is_none();
                if !std::mem::replace(&mut search.has_open_line, true) && ends_with_unfinished_line(&bytes) {
                    search.is_open_line_wanted = true;
                    found += 1;
                }
            }
            if !is_needed {
                block.skip(&mut skips, None);
                continue;
            }
            for record in Vec::from_iter(block.records()).iter().rev() {
                let line_breaks = count_line_breaks(record.bytes);
                if line_breaks > 0
                    && let Some(search) = searches.iter_mut().find(|search| search.stream == record.stream)
                {
                    found += line_breaks;
                    search.is_open_line_wanted = found <= count;
                }
            }
        }
        let limit = self.position.saturating_sub(MAX_LOOK_BACK_BYTES);
        while searches.iter().any(|search| search.has_open_line) && self.position > limit {
            let Some(block) = self.next().await? else { break };
            for search in searches.iter_mut().filter(|search| search.has_open_line) {
                let bytes = search.bytes_in(&block);
                search.bar.overwrites(&bytes);
                search.has_open_line = !bytes.contains(&b'\n');
            }
        }
        let may_lack_beginning =
            self.position > self.first_kept && searches.iter().any(StreamSearch::may_lack_beginning);
        Ok(Start {
            offset: self.position,
            unwanted_bytes: 0,
            skips: skips.without_short_ones(),
            shortened: may_lack_beginning.then_some(BEGINNING_NOT_FOUND),
        })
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

fn count_line_breaks(bytes: &[u8]) -> usize {
    bytes.iter().filter(|byte| **byte == b'\n').count()
}

/// A progress bar that has erased itself is no line.
fn ends_with_unfinished_line(bytes: &[u8]) -> bool {
    let last_line = bytes.rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
    !readable(&String::from_utf8_lossy(last_line)).trim().is_empty()
}
