//! Reads the log of a task under gpujob's executor as it grows, and notices gaps.

use anyhow::Result;
use futures::future::join_all;

use super::backwards::Backwards;
use super::file::{CopyError, Files};
use super::form::{Form, Output, Progress};
use super::printer::Printer;
use super::skips::Skips;
use crate::access::AccessResult;
use crate::access::protocol::{LogPiece, MAX_LOG_READ_BYTES};
use gpujob_contract::log::{Entries, Entry};
use gpujob_contract::sandbox::LOG_FILE;

/// All of these reads end before any is passed on. A read under way would time out while a pager blocks the output.
const READS_AT_ONCE: u64 = 4;
const DAMAGED: &str = "a part of its log is missing, since the agent's disk was full or the file was changed";

pub struct LogOutput {
    form: Form,
    /// The start of a block or of a record.
    offset: u64,
    /// Reading starts this many lines before the end. It becomes `None` once `offset` points there.
    tail: Option<usize>,
    /// The parts of the tail that are not read.
    skips: Skips,
    printer: Printer,
    /// The task is known to have had a log.
    pub exists: bool,
    /// Why output that was wanted is missing, if any is.
    pub gap: Option<String>,
}

impl LogOutput {
    pub fn new(form: Form, has_timestamps: bool, tail: Option<usize>) -> Self {
        let printer = Printer::new(form, has_timestamps, tail);
        Self { form, offset: 0, tail, skips: Skips::default(), printer, exists: false, gap: None }
    }

    pub async fn copy(
        &mut self,
        files: &impl Files,
        progress: Progress,
        write: &mut impl FnMut(Output) -> Result<()>,
    ) -> Result<(), CopyError> {
        let mut limit = u64::MAX;
        if let Some(count) = self.tail {
            limit = self.go_to_tail(files, count, write).await?;
        } else if let Form::Latest(streams) = self.form {
            let latest = Backwards::open(files).await?.latest(streams, self.offset).await?;
            if std::mem::replace(&mut self.offset, latest) != latest {
                self.printer.print_gap(write)?;
            }
        }
        self.copy_past_skips(files, write).await?;
        let mut first = read_piece(files, self.offset, limit).await?;
        self.exists = true;
        if first.file_size < self.offset {
            self.report_gap("its log was emptied while it was read".into(), write)?;
            self.offset = 0;
            first = read_piece(files, 0, u64::MAX).await?;
        }
        // Stop at the size in the first answer, or a task that writes fast could keep the loop going for ever.
        let end = first.file_size.min(limit);
        self.print(&first, write)?;
        while self.offset < end {
            let before = self.offset;
            self.copy_some(files, end, write).await?;
            if self.offset == before {
                // The last record is incomplete. A live task may be writing it just now.
                if !progress.is_live {
                    self.report_gap(DAMAGED.into(), write)?;
                }
                break;
            }
        }
        Ok(self.printer.finish_read(progress.will_read_again, write)?)
    }

    /// Returns the size of the log whose lines were counted. Reading on to a later size would give more lines.
    async fn go_to_tail(
        &mut self,
        files: &impl Files,
        count: usize,
        write: &mut impl FnMut(Output) -> Result<()>,
    ) -> Result<u64, CopyError> {
        let log = Backwards::open(files).await?;
        let size = log.file_size;
        let start = match self.form {
            _ if count == 0 => log.end().await?,
            Form::Text(streams) => log.last_lines_of_text(streams, count).await?,
            form => log.last_lines(form.streams(), count).await?,
        };
        self.offset = start.offset;
        self.printer.unwanted_bytes = start.unwanted_bytes;
        self.skips = start.skips;
        self.tail = None;
        self.exists = true;
        if let Some(why) = start.shortened {
            write(Output::Shortened(why))?;
        }
        Ok(size)
    }

    async fn copy_past_skips(
        &mut self,
        files: &impl Files,
        write: &mut impl FnMut(Output) -> Result<()>,
    ) -> Result<(), CopyError> {
        while let Some(skip) = self.skips.first() {
            let before = self.offset;
            if before < skip.range.start {
                self.copy_some(files, skip.range.start, write).await?;
                if self.offset == before {
                    // The log has changed since the search. Reading on without skips reports what is missing.
                    self.skips = Skips::default();
                }
                continue;
            }
            if before < skip.range.end {
                self.offset = skip.range.end;
                if let Some(count) = skip.bytes_to_next_drawing {
                    self.printer.unwanted_bytes = count;
                }
            }
            self.skips.remove_first();
        }
        Ok(())
    }

    async fn copy_some(
        &mut self,
        files: &impl Files,
        end: u64,
        write: &mut impl FnMut(Output) -> Result<()>,
    ) -> Result<(), CopyError> {
        let mut offsets = vec![self.offset];
        let mut next = end_of_piece(self.offset);
        while next < end && (offsets.len() as u64) < READS_AT_ONCE {
            offsets.push(next);
            next = end_of_piece(next);
        }
        let mut reads = Vec::new();
        for offset in &offsets {
            reads.push(read_piece(files, *offset, end));
        }
        for (piece, offset) in join_all(reads).await.into_iter().zip(offsets) {
            // If a piece was short or began later than asked, the pieces after it do not follow on.
            if offset != self.offset {
                break;
            }
            self.print(&piece?, write)?;
        }
        Ok(())
    }

    fn print(&mut self, piece: &LogPiece, write: &mut impl FnMut(Output) -> Result<()>) -> Result<()> {
        if piece.start > self.offset {
            self.report_gap(format!("the first {} bytes of its log were too many to keep", piece.start), write)?;
        }
        let mut entries = Entries::new(&piece.bytes, piece.start);
        for entry in &mut entries {
            match entry {
                Entry::Record(record) => self.printer.print(record, write)?,
                Entry::Gap => self.report_gap(DAMAGED.into(), write)?,
            }
        }
        self.offset = self.offset.max(entries.next_offset());
        self.printer.flush(write)
    }

    fn report_gap(&mut self, why: String, write: &mut impl FnMut(Output) -> Result<()>) -> Result<()> {
        self.gap = Some(why);
        self.printer.print_gap(write)
    }
}

/// Pieces end where an archive's chunks and the log's blocks do, so no chunk is unpacked twice and no record is cut.
fn end_of_piece(offset: u64) -> u64 {
    (offset - offset % MAX_LOG_READ_BYTES).saturating_add(MAX_LOG_READ_BYTES)
}

async fn read_piece(files: &impl Files, offset: u64, end: u64) -> AccessResult<LogPiece> {
    files.read(LOG_FILE, offset, end_of_piece(offset).min(end) - offset).await
}
