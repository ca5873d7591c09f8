//! The output of one task, in one of the forms in which it can be shown.

use std::collections::VecDeque;

use anyhow::Result;
use serde::Deserialize;

use super::file::{CopyError, Cursor, Files, GLANCE_BYTES, JobOutput, TaskFiles};
use crate::access::protocol::{FoundTask, LogPiece};
use crate::access::{AccessError, AccessResult, ErrorKind};
use gpujob_core::api::TaskRecord;
use gpujob_core::inspect::output::Lines;
use gpujob_core::model::sandbox::{MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_STDERR};
use gpujob_core::model::task::TaskLabel;

/// With a tail, this many extra lines of Mesos's stderr are read, since Mesos's own lines are dropped.
const EXTRA_STDERR_LINES: usize = 10_000;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Streams {
    #[default]
    Both,
    Stdout,
    Stderr,
    /// The step's stderr together with Mesos's notes, which say why a task did not start.
    Mesos,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Bytes(Streams),
    /// Byte for byte, with stdout and stderr kept apart, as if the command ran here.
    Apart,
    /// Lines without Mesos's notes, colours or the earlier states of progress bars.
    Text(Streams),
    /// The bytes of one file, skipping ahead if the viewer falls far behind.
    Latest(Streams),
}

pub enum Output<'a> {
    /// A follower starts on the task.
    Begins,
    Bytes(&'a [u8]),
    /// Only in `Form::Apart`.
    StderrBytes(&'a [u8]),
    /// Bytes are missing before the next ones.
    Gap,
    Lines(Vec<String>),
    /// The last line as it stands, such as a progress bar. It comes again in `Lines` once it is finished.
    UnfinishedLine(String),
}

pub enum Outcome {
    /// The task may still write more.
    More,
    Done,
    /// The task has ended and was read to its end, but some of its output is missing, for this reason.
    Incomplete(String),
    /// The next read resumes where this one failed.
    Failed(AccessError),
}

impl Form {
    /// The wrapper script writes one file with stderr, and another with both streams interleaved.
    fn files(self, has_wrapper: bool) -> &'static [&'static str] {
        let (Self::Bytes(streams) | Self::Text(streams) | Self::Latest(streams)) = self else {
            return &[MESOS_STDOUT, OWN_STDERR];
        };
        match streams {
            Streams::Stderr if has_wrapper => &[OWN_STDERR],
            Streams::Both if has_wrapper => &[OWN_BOTH],
            Streams::Both if self != Self::Latest(streams) => &[MESOS_STDOUT, MESOS_STDERR],
            Streams::Both | Streams::Stdout => &[MESOS_STDOUT],
            Streams::Stderr | Streams::Mesos => &[MESOS_STDERR],
        }
    }
}

pub struct TaskOutput {
    files: TaskFiles,
    form: Form,
    /// Empty until the task's output shows whether the task has the wrapper.
    cursors: Vec<(Cursor, Lines)>,
    /// The first read gives at most this many lines.
    tail: Option<usize>,
    /// Lines wait here until the tail is complete, so that a read which fails halfway loses none.
    unsent_lines: VecDeque<String>,
    /// Remembered here, since a withdrawn launch disappears from status and has no sandbox.
    pub(super) has_started: bool,
}

impl TaskOutput {
    pub fn new(job: &JobOutput, task: FoundTask, form: Form, tail: Option<usize>) -> Self {
        let files = TaskFiles { job: job.clone(), task };
        Self { files, form, cursors: Vec::new(), tail, unsent_lines: VecDeque::new(), has_started: true }
    }

    pub fn label(&self) -> &TaskLabel {
        &self.files.task.label
    }

    /// Whether both streams are wanted in one file, but the task has no wrapper script to write that file.
    pub fn lacks_stderr(&self) -> bool {
        self.form == Form::Latest(Streams::Both) && self.cursors.iter().any(|(cursor, _)| cursor.file == MESOS_STDOUT)
    }

    /// Passes new output to `write`. Only an error of `write` is an `Err`.
    ///
    /// `record` has to be from before this call, so that the last read comes after the task's last write.
    pub async fn read(
        &mut self,
        record: Option<&TaskRecord>,
        follows: bool,
        mut write: impl FnMut(Output) -> Result<()>,
    ) -> Result<Outcome> {
        if let Some(task) = record.filter(|task| task.is_live() || task.start_time.is_some()) {
            self.has_started = task.start_time.is_some();
        }
        let will_read_again = follows && record.is_some_and(TaskRecord::is_live);
        // The dashboard shows only this task, so it has to say why a task that never started has no output.
        let may_lack_sandbox = !self.has_started && (will_read_again || !matches!(self.form, Form::Latest(_)));
        match self.copy(will_read_again, &mut write).await {
            Ok(()) => self.has_started = true,
            Err(CopyError::Read(error)) if error.kind == ErrorKind::NotFound && may_lack_sandbox => {}
            Err(CopyError::Read(error)) => return Ok(Outcome::Failed(error)),
            Err(CopyError::Write(error)) => return Err(error),
        }
        if will_read_again {
            return Ok(Outcome::More);
        }
        Ok(self.cursors.iter().find_map(|(cursor, _)| cursor.gap.clone()).map_or(Outcome::Done, Outcome::Incomplete))
    }

    async fn copy(
        &mut self,
        will_read_again: bool,
        write: &mut impl FnMut(Output) -> Result<()>,
    ) -> Result<(), CopyError> {
        if self.cursors.is_empty() {
            let files = self.choose_files(will_read_again).await?;
            self.cursors = files.iter().map(|file| (self.cursor_in(file), Lines::of_file(file))).collect();
        }
        if let Form::Text(_) = self.form {
            return self.copy_lines(will_read_again, write).await;
        }
        for (cursor, _) in &mut self.cursors {
            let is_stderr = self.form == Form::Apart && cursor.file == OWN_STDERR;
            let pass_on = |bytes: &[u8], follows_gap| {
                if follows_gap {
                    write(Output::Gap)?;
                }
                write(if is_stderr { Output::StderrBytes(bytes) } else { Output::Bytes(bytes) })
            };
            match cursor.read_to_end(&self.files, pass_on).await {
                // The wrapper has not created its file yet, or the command never started.
                Err(CopyError::Read(error)) if is_stderr && error.kind == ErrorKind::NotFound => {}
                copied => copied?,
            }
        }
        Ok(())
    }

    fn cursor_in(&self, file: &'static str) -> Cursor {
        let extra_lines =
            if matches!(self.form, Form::Text(_)) && file == MESOS_STDERR { EXTRA_STDERR_LINES } else { 0 };
        let tail = self.tail.map(|lines| lines.saturating_add(extra_lines));
        Cursor { file, tail, skips_ahead: matches!(self.form, Form::Latest(_)), ..Cursor::default() }
    }

    async fn copy_lines(
        &mut self,
        will_read_again: bool,
        write: &mut impl FnMut(Output) -> Result<()>,
    ) -> Result<(), CopyError> {
        let (unsent, tail) = (&mut self.unsent_lines, self.tail);
        let mut add = |lines: Vec<String>, is_tail_complete: bool| {
            unsent.extend(lines);
            unsent.drain(..unsent.len().saturating_sub(tail.unwrap_or(usize::MAX)));
            if unsent.is_empty() || tail.is_some() && !is_tail_complete {
                return Ok(());
            }
            write(Output::Lines(unsent.drain(..).collect()))
        };
        let mut unfinished = None;
        for (cursor, lines) in &mut self.cursors {
            cursor.read_to_end(&self.files, |bytes, _| add(lines.push(bytes), false)).await?;
            if will_read_again {
                unfinished = lines.unfinished().or(unfinished);
            } else {
                // Take the line out, so that it is not sent twice if the next file fails and this read repeats.
                add(Vec::from_iter(std::mem::take(lines).unfinished()), false).map_err(CopyError::Write)?;
            }
        }
        add(Vec::new(), true).map_err(CopyError::Write)?;
        if !self.cursors.is_empty() {
            self.tail = None;
        }
        unfinished.map_or(Ok(()), |line| write(Output::UnfinishedLine(line))).map_err(CopyError::Write)
    }

    /// Returns no files until the task's output shows whether the task has the wrapper script.
    ///
    /// The wrapper's file is looked for last. The wrapper creates that file before any output, so output without the
    /// file means that there is no wrapper.
    async fn choose_files(&self, will_read_again: bool) -> AccessResult<&'static [&'static str]> {
        let (with_wrapper, without_wrapper) = (self.form.files(true), self.form.files(false));
        if with_wrapper == without_wrapper {
            return Ok(with_wrapper);
        }
        let stderr = self.files.read(MESOS_STDERR, 0, GLANCE_BYTES).await?;
        // Until the command starts, stderr has only the lines of Mesos's fetcher and executor.
        if will_read_again && !self.has_started {
            return Ok(&[]);
        }
        let has_output = has_step_output(&stderr) || self.files.read(MESOS_STDOUT, 0, 0).await?.file_size > 0;
        match self.files.read(with_wrapper[0], 0, 0).await {
            Ok(_) => Ok(with_wrapper),
            Err(error) if error.kind == ErrorKind::NotFound => Ok(if has_output { without_wrapper } else { &[] }),
            Err(error) => Err(error),
        }
    }
}

/// Assumes that a file longer than this first piece has more than Mesos's own lines.
fn has_step_output(stderr: &LogPiece) -> bool {
    let mut lines = Lines::of_file(MESOS_STDERR);
    stderr.file_size > stderr.bytes.len() as u64
        || !lines.push(&stderr.bytes).is_empty()
        || lines.unfinished().is_some()
}
