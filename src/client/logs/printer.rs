//! Turns the records of a log into the `Output` of a form.

use anyhow::Result;
use jiff::Timestamp;

use super::form::{Form, LineQueue, Output};
use gpujob_contract::log::{Record, Stream};
use gpujob_core::inspect::output::Lines;

pub struct Printer {
    form: Form,
    has_timestamps: bool,
    /// This many of the next bytes are dropped, since they come before a tail.
    pub unwanted_bytes: usize,
    /// The stream that was written last comes last.
    streams: [StreamState; 2],
    /// Records are passed on together, since a write for each small record would be slow.
    bytes: Vec<u8>,
    are_bytes_stderr: bool,
    lines: Vec<String>,
    queue: LineQueue,
}

struct StreamState {
    stream: Stream,
    lines: Lines,
    /// The time of the first byte of the line that has no line break yet.
    line_began: Option<u64>,
}

impl StreamState {
    fn new(stream: Stream) -> Self {
        Self { stream, lines: Lines::default(), line_began: None }
    }
}

/// Returns the time with a space after it.
fn timestamp(unix_millis: u64) -> String {
    let time = i64::try_from(unix_millis).ok().and_then(|millis| Timestamp::from_millisecond(millis).ok());
    format!("{:.3} ", time.unwrap_or_default())
}

impl Printer {
    pub fn new(form: Form, has_timestamps: bool, tail: Option<usize>) -> Self {
        Self {
            form,
            has_timestamps,
            unwanted_bytes: 0,
            streams: [Stream::Stdout, Stream::Stderr].map(StreamState::new),
            bytes: Vec::new(),
            are_bytes_stderr: false,
            lines: Vec::new(),
            queue: LineQueue::new(tail),
        }
    }

    /// The record may be held back until `flush`.
    pub fn print(&mut self, mut record: Record, write: &mut impl FnMut(Output) -> Result<()>) -> Result<()> {
        if !self.form.streams().has(record.stream) {
            return Ok(());
        }
        let unwanted = self.unwanted_bytes.min(record.bytes.len());
        self.unwanted_bytes -= unwanted;
        record.bytes = &record.bytes[unwanted..];
        if record.bytes.is_empty() {
            return Ok(());
        }
        if self.streams[1].stream != record.stream {
            self.streams.swap(0, 1);
        }
        if let Form::Text(_) = self.form {
            self.add_lines(record);
            return Ok(());
        }
        let is_stderr = record.stream == Stream::Stderr && !matches!(self.form, Form::Bytes(_));
        if is_stderr != self.are_bytes_stderr {
            self.flush(write)?;
            self.are_bytes_stderr = is_stderr;
        }
        self.add_bytes(record);
        Ok(())
    }

    fn add_bytes(&mut self, record: Record) {
        if !self.has_timestamps {
            self.bytes.extend_from_slice(record.bytes);
            return;
        }
        let (state, prefix) = (&mut self.streams[1], timestamp(record.unix_millis));
        for piece in record.bytes.split_inclusive(|byte| *byte == b'\n') {
            if state.line_began.is_none() {
                self.bytes.extend_from_slice(prefix.as_bytes());
                state.line_began = Some(record.unix_millis);
            }
            self.bytes.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                state.line_began = None;
            }
        }
    }

    fn add_lines(&mut self, record: Record) {
        let state = &mut self.streams[1];
        for line in state.lines.push(record.bytes) {
            let began = state.line_began.take().unwrap_or(record.unix_millis);
            self.lines.push(if self.has_timestamps { timestamp(began) + &line } else { line });
        }
        if !record.bytes.ends_with(b"\n") {
            state.line_began.get_or_insert(record.unix_millis);
        }
    }

    pub fn flush(&mut self, write: &mut impl FnMut(Output) -> Result<()>) -> Result<()> {
        if !self.bytes.is_empty() {
            write(if self.are_bytes_stderr { Output::StderrBytes(&self.bytes) } else { Output::Bytes(&self.bytes) })?;
            self.bytes.clear();
        }
        self.queue.add(std::mem::take(&mut self.lines), write)
    }

    /// Says that output is missing here.
    pub fn print_gap(&mut self, write: &mut impl FnMut(Output) -> Result<()>) -> Result<()> {
        // The lines before the gap end here, or they would be joined to the ends of other lines.
        self.end_unfinished_lines();
        self.flush(write)?;
        write(Output::Gap)
    }

    /// Called when a read has reached the log's end.
    pub fn finish_read(&mut self, will_read_again: bool, write: &mut impl FnMut(Output) -> Result<()>) -> Result<()> {
        if !will_read_again {
            self.end_unfinished_lines();
        }
        self.flush(write)?;
        let mut unfinished = self.unfinished_lines();
        self.queue.end_tail(unfinished.len(), write)?;
        unfinished.pop().map_or(Ok(()), |line| write(Output::UnfinishedLine(line)))
    }

    /// Leaves out a line of blanks, which is what a progress bar that has erased itself leaves.
    fn unfinished_lines(&self) -> Vec<String> {
        let line_of = |state: &StreamState| {
            let line = state.lines.unfinished().filter(|line| !line.trim().is_empty())?;
            Some(if self.has_timestamps { timestamp(state.line_began?) + &line } else { line })
        };
        self.streams.iter().filter_map(line_of).collect()
    }

    fn end_unfinished_lines(&mut self) {
        if let Form::Text(_) = self.form {
            self.lines.extend(self.unfinished_lines());
            self.streams.iter_mut().for_each(|state| *state = StreamState::new(state.stream));
        }
    }
}
