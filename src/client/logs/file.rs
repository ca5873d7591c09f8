//! Reaches the files of a job's tasks, and reads one of them byte for byte as it grows.

use std::fmt::Debug;
use std::sync::Arc;

use super::skips::{ProgressBar, Skip, Skips};
use crate::access::protocol::{FoundTask, LogPiece, LogQuery, MAX_LOG_READ_BYTES, TaskList};
use crate::access::{AccessError, AccessResult};
use crate::connect::Gateway;
use gpujob_core::model::ids::JobUid;

/// The size of one read when probing a file's beginning or end.
pub const GLANCE_BYTES: u64 = 64 << 10;

/// A failed read can be retried or skipped, whereas a failed write ends the command.
#[derive(Debug)]
pub enum CopyError {
    Read(AccessError),
    Write(anyhow::Error),
}

impl From<AccessError> for CopyError {
    fn from(error: AccessError) -> Self {
        Self::Read(error)
    }
}

impl From<anyhow::Error> for CopyError {
    fn from(error: anyhow::Error) -> Self {
        Self::Write(error)
    }
}

#[derive(Default)]
pub struct Cursor {
    pub file: &'static str,
    pub offset: u64,
    /// Reading starts this many lines before the end. It becomes `None` once `offset` points there.
    pub tail: Option<usize>,
    /// This many more lines are read before a tail, since the caller drops some lines.
    pub extra_lines: usize,
    /// The file's size when the tail's lines were counted. Reading on to a later size would give more lines.
    pub(super) end_of_tail: Option<u64>,
    /// The parts of the tail that are not read.
    pub(super) skips: Skips,
    /// Skip to the file's end if more is unread than one request returns.
    pub skips_ahead: bool,
    /// Why bytes that were wanted are missing, if any are.
    pub gap: Option<String>,
    /// Skipping ahead has found the file rotated, and nothing of the new file has been passed on yet.
    pub(super) is_rotated: bool,
}

impl Cursor {
    /// Passes the file's new bytes to `write`, with a flag that says whether bytes are missing just before them.
    pub async fn read_to_end(
        &mut self,
        files: &impl Files,
        mut write: impl FnMut(&[u8], bool) -> anyhow::Result<()>,
    ) -> Result<(), CopyError> {
        self.go_to_tail(files).await?;
        // Stop at the size in the first answer, or a task that writes fast could keep the loop going for ever.
        let mut end = self.end_of_tail.take();
        let mut start = self.offset;
        if self.skips_ahead && end.is_none() {
            let size = files.read(self.file, start, 0).await?.file_size;
            if size < start {
                (self.offset, self.is_rotated) = (0, true);
            }
            (start, end) = (self.offset.max(size.saturating_sub(MAX_LOG_READ_BYTES)), Some(size));
        }
        while end.is_none_or(|end| start < end) {
            let mut length = end.map_or(MAX_LOG_READ_BYTES, |end| end - start);
            if let Some(Skip { range, bytes_to_next_drawing }) = self.skips.first() {
                if start >= range.start {
                    start = start.max(range.end.saturating_add(bytes_to_next_drawing.unwrap_or(0) as u64));
                    self.offset = start;
                    self.skips.remove_first();
                    continue;
                }
                length = length.min(range.start - start);
            }
            let piece = self.piece_at(files, start, length).await?;
            let follows_gap = piece.start != self.offset;
            start = piece.start.saturating_add(piece.bytes.len() as u64);
            self.offset = start;
            if piece.bytes.is_empty() {
                break;
            }
            write(&piece.bytes, std::mem::take(&mut self.is_rotated) || follows_gap)?;
            end.get_or_insert(piece.file_size);
        }
        Ok(())
    }

    /// Starts again at 0 if the file has shrunk, which it does when the agent rotates it.
    async fn piece_at(&mut self, files: &impl Files, mut start: u64, length: u64) -> AccessResult<LogPiece> {
        let mut piece = files.read(self.file, start, length).await?;
        if piece.file_size < start {
            start = 0;
            self.skips = Skips::default();
            piece = files.read(self.file, start, length).await?;
            self.gap = Some(format!("{} was rotated or emptied while it was read", self.file));
        }
        if piece.start > start {
            self.gap = Some(format!("the first {} bytes were too many to archive", piece.start));
        }
        Ok(piece)
    }

    /// Does nothing unless a tail has yet to be found. Returns whether the tail lacks drawings of a progress bar.
    pub async fn go_to_tail(&mut self, files: &impl Files) -> AccessResult<bool> {
        let Some(count) = self.tail else { return Ok(false) };
        let LogPiece { start: first, file_size, .. } = files.read(self.file, 0, GLANCE_BYTES).await?;
        let mut search = TailSearch::new(count, self.extra_lines);
        if search.line_breaks_to_find == 0 {
            search.start = Some(file_size);
        }
        // A line break at the very end starts no line.
        let mut end = file_size.saturating_sub(1);
        let mut length = GLANCE_BYTES;
        while end > first && search.start.is_none() {
            let start = end.saturating_sub(length).max(first);
            search.add(&files.read(self.file, start, end - start).await?.bytes, start);
            end = start;
            length = (2 * length).min(MAX_LOG_READ_BYTES);
        }
        self.offset = search.start.unwrap_or(0);
        self.skips = search.skips.without_short_ones();
        self.end_of_tail = Some(file_size);
        self.tail = None;
        Ok(search.starts_within_bar || self.skips.has_drawings())
    }
}

/// Takes a plain file's pieces from the last to the first, until `start` is set.
#[derive(Default)]
struct TailSearch {
    wants_one_line: bool,
    line_breaks_to_find: usize,
    bar: ProgressBar,
    skips: Skips,
    start: Option<u64>,
    starts_within_bar: bool,
}

impl TailSearch {
    fn new(count: usize, extra_lines: usize) -> Self {
        Self { wants_one_line: count <= 1, line_breaks_to_find: count.saturating_add(extra_lines), ..Self::default() }
    }

    fn add(&mut self, bytes: &[u8], offset: u64) {
        for (number, piece) in bytes.chunks(GLANCE_BYTES as usize).enumerate().rev() {
            let start = offset + number as u64 * GLANCE_BYTES;
            let end = start + piece.len() as u64;
            if let Some(bytes_to_next_drawing) = self.bar.overwrites(piece) {
                // A progress bar is never one of the lines that the caller drops, so one line needs no extra lines.
                if self.line_breaks_to_find == 1 || self.wants_one_line {
                    self.start = Some(end + bytes_to_next_drawing as u64);
                    self.starts_within_bar = true;
                    return;
                }
                self.skips.add(Skip { range: start..end, bytes_to_next_drawing: Some(bytes_to_next_drawing) });
                continue;
            }
            for (position, _) in piece.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
                self.line_breaks_to_find -= 1;
                if self.line_breaks_to_find == 0 {
                    self.start = Some(start + position as u64 + 1);
                    return;
                }
            }
        }
    }
}

#[derive(Clone)]
pub struct JobOutput {
    pub gateway: Arc<Gateway>,
    pub name: String,
    pub uid: JobUid,
}

impl JobOutput {
    /// Lists the tasks that status, the master or the archive knows of. This is slow for a wide array.
    pub async fn search(&self, query: LogQuery) -> AccessResult<TaskList> {
        self.gateway.tasks(&self.name, &LogQuery { uid: Some(self.uid.clone()), ..query }).await
    }
}

pub trait Files {
    fn read(&self, name: &str, offset: u64, length: u64) -> impl Future<Output = AccessResult<LogPiece>> + Send;
}

pub struct TaskFiles {
    pub job: JobOutput,
    pub task: FoundTask,
}

impl Files for TaskFiles {
    async fn read(&self, name: &str, offset: u64, length: u64) -> AccessResult<LogPiece> {
        let (uid, file) = (Some(self.job.uid.clone()), Some(name.into()));
        let query = LogQuery { uid, file, offset, length: Some(length), ..LogQuery::default() };
        self.job.gateway.read_log(&self.job.name, &self.task, query).await
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    /// A file's text. Dots at its start stand for bytes that the archive lacks.
    impl Files for &str {
        async fn read(&self, _: &str, offset: u64, length: u64) -> AccessResult<LogPiece> {
            let start = offset.max((self.len() - self.trim_start_matches('.').len()) as u64);
            let bytes = self.bytes().skip(start as usize).take(length as usize).collect();
            Ok(LogPiece { start, bytes, file_size: self.len() as u64 })
        }
    }

    #[test]
    fn each_byte_is_read_once_and_missing_bytes_are_reported() {
        let last_mebibyte = "b".repeat(MAX_LOG_READ_BYTES as usize);
        // Each row has the file's versions in order. `|` marks where bytes are missing.
        for (tail, skips_ahead, versions, expected, has_gap) in [
            (None, false, &["", "a", "a", "abc"][..], "abc", false),
            (None, false, &["abc", "d", "de"], "abc|de", true),
            (None, false, &["..c"], "|c", true),
            (Some(0), false, &["a\n", "a\nb"], "b", false),
            (Some(2), false, &["a\nb\nc\n"], "b\nc\n", false),
            (Some(9), false, &["a\nb"], "a\nb", false),
            (Some(1), false, &["..a\nb\n"], "b\n", false),
            (Some(2), false, &["..a\nb\n"], "|a\nb\n", true),
            (None, true, &["abc", "d"], "abc|d", false),
            (None, true, &["abc", "", "defg"], "abc|defg", false),
            (None, true, &["a", &format!("aa{last_mebibyte}")], &format!("a|{last_mebibyte}"), false),
        ] {
            let (mut cursor, mut text) = (Cursor { tail, skips_ahead, ..Cursor::default() }, String::new());
            for version in versions {
                let read = cursor.read_to_end(version, |bytes, follows_gap| {
                    text.extend([if follows_gap { "|" } else { "" }, str::from_utf8(bytes)?]);
                    Ok(())
                });
                read.now_or_never().unwrap().unwrap();
            }
            assert_eq!((text.as_str(), cursor.gap.is_some()), (expected, has_gap));
        }
    }
}
