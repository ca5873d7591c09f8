//! A task's output as lines of plain text.

use std::collections::VecDeque;

use super::reader::{CopyError, JobOutput, Reader};
use crate::shared::output;
use crate::view::text::Canvas;
use gpujob_client::access::protocol::{FoundTask, LogPiece};
use gpujob_client::access::{AccessError, ErrorKind};
use gpujob_core::inspect::output::Lines;
use gpujob_core::model::sandbox::{MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_STDERR};

/// With `--tail`, Mesos's stderr is read from this many lines earlier, since that many may be Mesos's own.
const EXTRA_STDERR_LINES: usize = 10_000;
const ERASE_LINE: &str = "\r\x1b[K";

struct Stream<'a> {
    reader: Reader<'a>,
    lines: Lines,
}

impl<'a> Stream<'a> {
    fn new(job: &JobOutput<'a>, task: &FoundTask, file_name: &'static str, tail: Option<usize>) -> Self {
        Self { reader: Reader::new(job, task, file_name, tail), lines: Lines::of_file(file_name) }
    }
}

/// Says whether a task runs under the wrapper script, and so which files hold its output.
#[derive(Clone, Copy, PartialEq)]
enum Wrapper {
    /// The task has written nothing yet that would show it.
    Unknown,
    Present,
    Absent,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Streams {
    Stdout,
    Stderr,
    Both,
}

/// Where finished lines go.
pub type Print<'a> = &'a dyn Fn(Vec<String>) -> anyhow::Result<()>;

pub struct TextOutput<'a> {
    streams: Streams,
    /// The wrapper writes stderr to a file of its own, and both streams to another in the order in which they came.
    own: Stream<'a>,
    /// For a task without the wrapper, Mesos's stdout is printed, and then its stderr.
    mesos_stdout: Stream<'a>,
    mesos_stderr: Stream<'a>,
    wrapper: Wrapper,
    /// The first read prints at most this many lines.
    tail: Option<usize>,
    /// The lines that `tail` holds back. They are kept here so that a read which fails halfway loses none.
    last_lines: VecDeque<String>,
    /// With a prefix, other tasks' lines may come in between. So an unfinished line is then not shown.
    prefix: Option<String>,
    canvas: Canvas,
    shows_unfinished_line: bool,
}

impl<'a> TextOutput<'a> {
    pub fn new(
        job: &JobOutput<'a>,
        task: &FoundTask,
        streams: Streams,
        tail: Option<usize>,
        prefix: Option<String>,
    ) -> Self {
        let stderr_tail = tail.map(|lines| lines.saturating_add(EXTRA_STDERR_LINES));
        Self {
            streams,
            own: Stream::new(job, task, if streams == Streams::Stderr { OWN_STDERR } else { OWN_BOTH }, tail),
            mesos_stdout: Stream::new(job, task, MESOS_STDOUT, tail),
            mesos_stderr: Stream::new(job, task, MESOS_STDERR, stderr_tail),
            // Mesos's stdout has nothing but the step's, whether there is a wrapper or not.
            wrapper: if streams == Streams::Stdout { Wrapper::Absent } else { Wrapper::Unknown },
            tail,
            last_lines: VecDeque::new(),
            prefix,
            canvas: Canvas::of_stdout(),
            shows_unfinished_line: false,
        }
    }

    pub fn readers(&self) -> Vec<&Reader<'a>> {
        vec![&self.own.reader, &self.mesos_stdout.reader, &self.mesos_stderr.reader]
    }

    /// Prints what the task has written since the last call.
    pub async fn print_to_end(
        &mut self,
        has_started: bool,
        will_read_again: bool,
        print: Print<'_>,
    ) -> Result<(), CopyError> {
        if will_read_again && !has_started {
            // Until the command starts, only the fetcher and the executor write. This read just reports whether the
            // sandbox can be reached.
            self.mesos_stderr.reader.peek().await?;
            return Ok(());
        }
        if self.wrapper == Wrapper::Unknown {
            self.wrapper = self.detect_wrapper().await?;
        }
        let prefix = self.prefix.as_deref().unwrap_or_default();
        let mut sink = LineSink { print, prefix, tail: self.tail, last_lines: &mut self.last_lines };
        let streams = match (self.wrapper, self.streams) {
            (Wrapper::Unknown, _) => return Ok(()),
            (Wrapper::Present, _) => vec![&mut self.own],
            (Wrapper::Absent, Streams::Stdout) => vec![&mut self.mesos_stdout],
            (Wrapper::Absent, Streams::Stderr) => vec![&mut self.mesos_stderr],
            (Wrapper::Absent, Streams::Both) => vec![&mut self.mesos_stdout, &mut self.mesos_stderr],
        };
        if self.shows_unfinished_line {
            self.shows_unfinished_line = false;
            output::write(ERASE_LINE).map_err(CopyError::Write)?;
        }
        let mut unfinished = None;
        for Stream { reader, lines } in streams {
            reader.read_to_end(|bytes| sink.push(lines.push(bytes))).await?;
            let Some(line) = lines.unfinished() else { continue };
            if will_read_again {
                unfinished = Some(line);
            } else {
                // The last read is repeated if the next stream fails, and must not print this line twice.
                *lines = Lines::default();
                sink.push(vec![line]).map_err(CopyError::Write)?;
            }
        }
        sink.flush().map_err(CopyError::Write)?;
        self.tail = None;
        // A terminal shows a progress bar as it stands, and a pipe gets it when its line is finished.
        if self.canvas.is_terminal
            && self.prefix.is_none()
            && let Some(line) = unfinished
        {
            output::write(self.canvas.fit(&line.replace('\t', " "))).map_err(CopyError::Write)?;
            self.shows_unfinished_line = true;
        }
        Ok(())
    }

    /// The wrapper creates its file before it passes on any output. So that file is looked for last, and output without
    /// it means that there is no wrapper.
    async fn detect_wrapper(&self) -> Result<Wrapper, AccessError> {
        let stdout = self.mesos_stdout.reader.peek().await?;
        let stderr = self.mesos_stderr.reader.peek().await?;
        let has_output = stdout.file_size > 0 || stderr_has_step_output(&stderr);
        match self.own.reader.peek().await {
            Ok(_) => Ok(Wrapper::Present),
            Err(error) if error.kind == ErrorKind::NotFound && has_output => Ok(Wrapper::Absent),
            Err(error) if error.kind == ErrorKind::NotFound => Ok(Wrapper::Unknown),
            Err(error) => Err(error),
        }
    }
}

/// Mesos writes to stderr too. A file longer than its first chunk is taken to hold more than Mesos's lines.
fn stderr_has_step_output(first_chunk: &LogPiece) -> bool {
    if first_chunk.file_size > first_chunk.bytes.len() as u64 {
        return true;
    }
    let mut lines = Lines::of_file(MESOS_STDERR);
    let complete_lines = lines.push(&first_chunk.bytes);
    !complete_lines.is_empty() || lines.unfinished().is_some()
}

/// Prints lines as they come or, with `--tail`, keeps only the last ones and prints them at the end.
struct LineSink<'a> {
    print: Print<'a>,
    prefix: &'a str,
    tail: Option<usize>,
    last_lines: &'a mut VecDeque<String>,
}

impl LineSink<'_> {
    fn push(&mut self, lines: Vec<String>) -> anyhow::Result<()> {
        self.last_lines.extend(lines);
        let Some(count) = self.tail else { return self.flush() };
        while self.last_lines.len() > count {
            self.last_lines.pop_front();
        }
        Ok(())
    }

    fn flush(&mut self) -> anyhow::Result<()> {
        if self.last_lines.is_empty() {
            return Ok(());
        }
        (self.print)(self.last_lines.drain(..).map(|line| format!("{}{line}", self.prefix)).collect())
    }
}
