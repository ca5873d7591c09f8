//! Reaches the files of a job's tasks, and reads one of them byte for byte as it grows.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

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
        // Stop at the size in the first answer, or a task that writes fast could keep the loop going for ever.
        let mut end = None;
        let mut start = self.offset;
        if let Some(lines) = self.tail {
            let last_lines = self.range_of_last_lines(files, lines).await?;
            (self.offset, self.tail) = (last_lines.start, None);
            (start, end) = (last_lines.start, Some(last_lines.end));
        } else if self.skips_ahead {
            let size = files.read(self.file, start, 0).await?.file_size;
            if size < start {
                (self.offset, self.is_rotated) = (0, true);
            }
            (start, end) = (self.offset.max(size.saturating_sub(MAX_LOG_READ_BYTES)), Some(size));
        }
        while end.is_none_or(|end| start < end) {
            let piece = self.piece_at(files, start, end.map_or(MAX_LOG_READ_BYTES, |end| end - start)).await?;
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
            piece = files.read(self.file, start, length).await?;
            self.gap = Some(format!("{} was rotated or emptied while it was read", self.file));
        }
        if piece.start > start {
            self.gap = Some(format!("the first {} bytes were too many to archive", piece.start));
        }
        Ok(piece)
    }

    /// Reads backwards, so the cost does not depend on the file's size.
    async fn range_of_last_lines(&self, files: &impl Files, count: usize) -> AccessResult<Range<u64>> {
        let LogPiece { start: first, file_size, .. } = files.read(self.file, 0, GLANCE_BYTES).await?;
        if count == 0 {
            return Ok(file_size..file_size);
        }
        let mut line_breaks = 0;
        // A line break at the very end starts no line.
        let mut end = file_size.saturating_sub(1);
        while end > first {
            let start = end.saturating_sub(GLANCE_BYTES).max(first);
            let bytes = files.read(self.file, start, end - start).await?.bytes;
            for (position, byte) in bytes.iter().enumerate().rev() {
                if *byte == b'\n' {
                    line_breaks += 1;
                }
                if line_breaks == count {
                    return Ok(start + position as u64 + 1..file_size);
                }
            }
            end = start;
        }
        Ok(0..file_size)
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
