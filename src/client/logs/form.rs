//! The forms in which a task's output can be shown, and the pieces in which a caller gets that output.

use std::collections::VecDeque;

use anyhow::Result;
use serde::Deserialize;

use gpujob_contract::log::Stream;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Streams {
    #[default]
    Both,
    Stdout,
    Stderr,
    /// Mesos's own `stderr` file, whose notes say why a task did not start. If the task has no log, the step's stderr
    /// is in that file too.
    Mesos,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Bytes(Streams),
    /// Byte for byte, with stdout and stderr kept apart, as if the command ran here.
    Apart,
    /// Lines without Mesos's notes, colours or the earlier states of progress bars.
    Text(Streams),
    /// Like `Apart`, but skipping ahead if the viewer falls far behind.
    Latest(Streams),
}

pub enum Output<'a> {
    /// A follower starts on the task.
    Begins,
    /// Timestamps were asked for, and the task has recorded no times.
    LacksTimes,
    /// The tail that follows leaves out a part of a line, or may do so. The text tells the user why.
    Shortened(&'static str),
    Bytes(&'a [u8]),
    /// Only in `Form::Apart` and `Form::Latest`.
    StderrBytes(&'a [u8]),
    /// Bytes are missing before the next ones.
    Gap,
    Lines(Vec<String>),
    /// The last line as it stands, such as a progress bar. It comes again in `Lines` once it is finished.
    UnfinishedLine(String),
}

/// How far a task had got before a read began.
#[derive(Clone, Copy)]
pub struct Progress {
    pub has_started: bool,
    pub is_live: bool,
    pub will_read_again: bool,
}

impl Streams {
    pub fn has(self, stream: Stream) -> bool {
        matches!((self, stream), (Self::Both, _) | (Self::Stdout, Stream::Stdout) | (Self::Stderr, Stream::Stderr))
    }
}

impl Form {
    pub fn streams(self) -> Streams {
        match self {
            Self::Bytes(streams) | Self::Text(streams) | Self::Latest(streams) => streams,
            Self::Apart => Streams::Both,
        }
    }
}

/// Holds a tail's lines back until the tail is complete, so that a read which fails halfway loses none.
pub struct LineQueue {
    /// Without a tail, lines are passed on at once.
    tail: Option<usize>,
    held: VecDeque<String>,
}

impl LineQueue {
    pub fn new(tail: Option<usize>) -> Self {
        Self { tail, held: VecDeque::new() }
    }

    pub fn add(&mut self, lines: Vec<String>, write: &mut impl FnMut(Output) -> Result<()>) -> Result<()> {
        if let Some(tail) = self.tail {
            self.held.extend(lines);
            self.keep_last(tail);
        } else if !lines.is_empty() {
            write(Output::Lines(lines))?;
        }
        Ok(())
    }

    /// Passes the tail on. `unfinished_count` of the tail's lines are still being written, and come later.
    pub fn end_tail(&mut self, unfinished_count: usize, write: &mut impl FnMut(Output) -> Result<()>) -> Result<()> {
        let Some(tail) = self.tail.take() else { return Ok(()) };
        self.keep_last(tail.saturating_sub(unfinished_count));
        let lines = std::mem::take(&mut self.held).into();
        self.add(lines, write)
    }

    fn keep_last(&mut self, count: usize) {
        self.held.drain(..self.held.len().saturating_sub(count));
    }
}
