//! Reads one file of a task's output, byte for byte, as it grows.

use std::ops::Range;

use gpujob_client::access::AccessError;
use gpujob_client::access::protocol::{FoundTask, LogPiece, LogQuery, MAX_LOG_READ_BYTES};
use gpujob_client::connect::Gateway;

/// A look at the beginning or the end of a file reads this much at a time.
const GLANCE_BYTES: u64 = 64 << 10;

/// Tells the two ends of a copy apart, since a failed read can be retried or skipped and a failed write cannot.
pub enum CopyError {
    Read(AccessError),
    Write(anyhow::Error),
}

impl From<AccessError> for CopyError {
    fn from(error: AccessError) -> Self {
        Self::Read(error)
    }
}

/// The job whose output is read, and the way to it.
#[derive(Clone)]
pub struct JobOutput<'a> {
    pub gateway: &'a Gateway,
    pub name: String,
    pub uid: String,
}

impl JobOutput<'_> {
    pub fn query(&self) -> LogQuery {
        LogQuery { uid: Some(self.uid.clone()), ..LogQuery::default() }
    }
}

pub struct Reader<'a> {
    job: JobOutput<'a>,
    task: FoundTask,
    file_name: &'static str,
    offset: u64,
    /// Reading starts this many lines before the end. It becomes `None` once `offset` points there.
    tail: Option<usize>,
    /// Why bytes that were wanted are missing, if any are.
    pub gap: Option<String>,
}

impl<'a> Reader<'a> {
    pub fn new(job: &JobOutput<'a>, task: &FoundTask, file_name: &'static str, tail: Option<usize>) -> Self {
        Self { job: job.clone(), task: task.clone(), file_name, offset: 0, tail, gap: None }
    }

    /// Passes to `write` what the file has gained since the last call.
    pub async fn read_to_end(&mut self, mut write: impl FnMut(&[u8]) -> anyhow::Result<()>) -> Result<(), CopyError> {
        // The end is fixed at first, so that a task which writes faster than this reads cannot keep the loop going for ever.
        let mut end = None;
        if let Some(lines) = self.tail {
            let last_lines = self.range_of_last_lines(lines).await?;
            self.offset = last_lines.start;
            self.tail = None;
            end = Some(last_lines.end);
        }
        while end.is_none_or(|end| self.offset < end) {
            let piece = self.next_piece(end.map_or(MAX_LOG_READ_BYTES, |end| end - self.offset)).await?;
            if piece.bytes.is_empty() {
                break;
            }
            write(&piece.bytes).map_err(CopyError::Write)?;
            end.get_or_insert(piece.file_size);
        }
        Ok(())
    }

    /// Reads the file's first bytes, without moving the offset.
    pub async fn peek(&self) -> Result<LogPiece, AccessError> {
        self.read(0, GLANCE_BYTES).await
    }

    async fn read(&self, offset: u64, length: u64) -> Result<LogPiece, AccessError> {
        let query = LogQuery { file: Some(self.file_name.into()), offset, length: Some(length), ..self.job.query() };
        self.job.gateway.read_log(&self.job.name, &self.task, query).await
    }

    async fn next_piece(&mut self, length: u64) -> Result<LogPiece, AccessError> {
        let mut piece = self.read(self.offset, length).await?;
        // A file that has shrunk has been rotated by the agent.
        if piece.file_size < self.offset {
            piece = self.read(0, length).await?;
            self.offset = 0;
            self.gap = Some(format!("{} was rotated or emptied while it was read", self.file_name));
        }
        if piece.start > self.offset {
            self.gap = Some(format!("the first {} bytes were too many to archive", piece.start));
        }
        self.offset = piece.start.saturating_add(piece.bytes.len() as u64);
        Ok(piece)
    }

    /// Reads backwards, so the cost does not depend on the file's size.
    async fn range_of_last_lines(&self, count: usize) -> Result<Range<u64>, AccessError> {
        let LogPiece { start: first, file_size, .. } = self.peek().await?;
        if count == 0 {
            return Ok(file_size..file_size);
        }
        let mut line_breaks = 0;
        // A line break at the very end starts no line.
        let mut end = file_size.saturating_sub(1);
        while end > first {
            let start = end.saturating_sub(GLANCE_BYTES).max(first);
            let bytes = self.read(start, end - start).await?.bytes;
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
