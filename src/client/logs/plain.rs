//! Reads a task that has no log: one that runs its image's entrypoint, one whose executor never ran, or one that an
//! earlier release started under its wrapper script. The output of such a task is in plain files.

use anyhow::Result;

use super::file::{CopyError, Cursor, Files, GLANCE_BYTES};
use super::form::{Form, LineQueue, Output, Streams};
use super::skips::DRAWINGS_LEFT_OUT;
use crate::access::protocol::LogPiece;
use crate::access::{AccessResult, ErrorKind};
use gpujob_core::inspect::output::Lines;
use gpujob_core::model::sandbox::{MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_STDERR};

/// With a tail, this many extra lines of Mesos's stderr are read, since Mesos's own lines are dropped.
const EXTRA_STDERR_LINES: usize = 10_000;

pub struct PlainOutput {
    form: Form,
    cursors: Vec<(Cursor, Lines)>,
    queue: LineQueue,
}

/// The wrapper script writes one file with stderr, and another with both streams interleaved.
fn file_names(form: Form, has_wrapper: bool) -> &'static [&'static str] {
    match form.streams() {
        _ if form == Form::Apart => &[MESOS_STDOUT, OWN_STDERR],
        Streams::Stderr if has_wrapper && form != Form::Bytes(Streams::Stderr) => &[OWN_STDERR],
        Streams::Both if has_wrapper => &[OWN_BOTH],
        Streams::Both if form != Form::Latest(Streams::Both) => &[MESOS_STDOUT, MESOS_STDERR],
        Streams::Both | Streams::Stdout => &[MESOS_STDOUT],
        Streams::Stderr | Streams::Mesos => &[MESOS_STDERR],
    }
}

/// Returns no files until the task's output shows whether the task has the wrapper script.
///
/// The wrapper's file is looked for last. The wrapper creates that file before any output, so output without the file
/// means that there is no wrapper.
pub async fn choose_files(files: &impl Files, form: Form, has_stdout: bool) -> AccessResult<&'static [&'static str]> {
    let (with_wrapper, without_wrapper) = (file_names(form, true), file_names(form, false));
    if with_wrapper == without_wrapper {
        return Ok(with_wrapper);
    }
    let has_output = has_stdout || has_step_output(&files.read(MESOS_STDERR, 0, GLANCE_BYTES).await?);
    match files.read(with_wrapper[0], 0, 0).await {
        Ok(_) => Ok(with_wrapper),
        Err(error) if error.kind == ErrorKind::NotFound => Ok(if has_output { without_wrapper } else { &[] }),
        Err(error) => Err(error),
    }
}

/// Assumes that a file longer than this first piece has more than Mesos's own lines.
fn has_step_output(stderr: &LogPiece) -> bool {
    let mut lines = Lines::of_file(MESOS_STDERR);
    stderr.file_size > stderr.bytes.len() as u64
        || !lines.push(&stderr.bytes).is_empty()
        || lines.unfinished().is_some()
}

impl PlainOutput {
    pub fn new(form: Form, names: &[&'static str], tail: Option<usize>) -> Self {
        let cursor_in = |file: &&'static str| {
            let drops_lines = matches!(form, Form::Text(_)) && *file == MESOS_STDERR;
            let extra_lines = if drops_lines { EXTRA_STDERR_LINES } else { 0 };
            let skips_ahead = matches!(form, Form::Latest(_));
            let cursor = Cursor { file, tail, extra_lines, skips_ahead, ..Cursor::default() };
            (cursor, Lines::of_file(file))
        };
        Self { form, cursors: names.iter().map(cursor_in).collect(), queue: LineQueue::new(tail) }
    }

    /// Whether both streams are wanted in one file, but the task has no wrapper script to write that file.
    pub fn lacks_stderr(&self) -> bool {
        self.form == Form::Latest(Streams::Both) && self.cursors.iter().any(|(cursor, _)| cursor.file == MESOS_STDOUT)
    }

    pub fn gap(&self) -> Option<String> {
        self.cursors.iter().find_map(|(cursor, _)| cursor.gap.clone())
    }

    pub async fn copy(
        &mut self,
        files: &impl Files,
        will_read_again: bool,
        write: &mut impl FnMut(Output) -> Result<()>,
    ) -> Result<(), CopyError> {
        if let Form::Text(_) = self.form {
            return self.copy_lines(files, will_read_again, write).await;
        }
        for (cursor, _) in &mut self.cursors {
            let is_stderr = self.form == Form::Apart && cursor.file == OWN_STDERR;
            match copy_bytes(cursor, files, is_stderr, write).await {
                // The wrapper has not created its file yet, or the task has no wrapper.
                Err(CopyError::Read(error)) if is_stderr && error.kind == ErrorKind::NotFound => {}
                copied => copied?,
            }
        }
        Ok(())
    }

    async fn copy_lines(
        &mut self,
        files: &impl Files,
        will_read_again: bool,
        write: &mut impl FnMut(Output) -> Result<()>,
    ) -> Result<(), CopyError> {
        let mut unfinished = None;
        for (cursor, lines) in &mut self.cursors {
            cursor.read_to_end(files, |bytes, _| self.queue.add(lines.push(bytes), write)).await?;
            if will_read_again {
                unfinished = lines.unfinished().or(unfinished);
            } else {
                // Take the line out, so that it is not sent twice if the next file fails and this read repeats.
                self.queue.add(Vec::from_iter(std::mem::take(lines).unfinished()), write)?;
            }
        }
        self.queue.end_tail(0, write)?;
        Ok(unfinished.map_or(Ok(()), |line| write(Output::UnfinishedLine(line)))?)
    }
}

async fn copy_bytes(
    cursor: &mut Cursor,
    files: &impl Files,
    is_stderr: bool,
    write: &mut impl FnMut(Output) -> Result<()>,
) -> Result<(), CopyError> {
    let lacks_drawings = cursor.go_to_tail(files).await?;
    if lacks_drawings {
        write(Output::Shortened(DRAWINGS_LEFT_OUT))?;
    }
    let pass_on = |bytes: &[u8], follows_gap| {
        if follows_gap {
            write(Output::Gap)?;
        }
        write(if is_stderr { Output::StderrBytes(bytes) } else { Output::Bytes(bytes) })
    };
    cursor.read_to_end(files, pass_on).await
}
