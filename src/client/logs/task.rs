//! The output of one task, from its log if it has one, and else from its plain files.

use anyhow::Result;

use super::file::{CopyError, Files, JobOutput, TaskFiles};
use super::form::{Form, Output, Progress, Streams};
use super::log::LogOutput;
use super::plain::{PlainOutput, choose_files};
use crate::access::protocol::{FoundTask, LogPiece};
use crate::access::{AccessError, ErrorKind};
use gpujob_contract::sandbox::NOTE_IN_MESOS_STDOUT;
use gpujob_core::api::TaskRecord;
use gpujob_core::model::sandbox::MESOS_STDOUT;
use gpujob_core::model::task::TaskLabel;

pub enum Outcome {
    /// The task may still write more.
    More,
    Done,
    /// The task has ended and was read to its end, but some of its output is missing, for this reason.
    Incomplete(String),
    /// The next read resumes where this one failed.
    Failed(AccessError),
}

pub struct TaskOutput<F = TaskFiles> {
    files: F,
    form: Form,
    has_timestamps: bool,
    /// The first read gives at most this many lines.
    tail: Option<usize>,
    log: LogOutput,
    /// Set once the task is known to have no log, and its files have been chosen.
    plain: Option<PlainOutput>,
    /// Remembered here, since a withdrawn launch disappears from status and has no sandbox.
    pub(super) has_started: bool,
}

impl TaskOutput {
    pub fn new(job: &JobOutput, task: FoundTask, form: Form, has_timestamps: bool, tail: Option<usize>) -> Self {
        Self::of_files(TaskFiles { job: job.clone(), task }, form, has_timestamps, tail)
    }

    pub fn label(&self) -> &TaskLabel {
        &self.files.task.label
    }
}

impl<F: Files> TaskOutput<F> {
    pub(super) fn of_files(files: F, form: Form, has_timestamps: bool, tail: Option<usize>) -> Self {
        let log = LogOutput::new(form, has_timestamps, tail);
        Self { files, form, has_timestamps, tail, log, plain: None, has_started: true }
    }

    /// Whether both streams are wanted, but only stdout can be shown.
    pub fn lacks_stderr(&self) -> bool {
        self.plain.as_ref().is_some_and(PlainOutput::lacks_stderr)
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
        let is_live = record.is_some_and(TaskRecord::is_live);
        let will_read_again = follows && is_live;
        // The dashboard shows only this task, so it has to say why a task that never started has no output.
        let may_lack_sandbox = !self.has_started && (will_read_again || !matches!(self.form, Form::Latest(_)));
        match self.copy(Progress { has_started: self.has_started, is_live, will_read_again }, &mut write).await {
            Ok(()) => self.has_started = true,
            Err(CopyError::Read(error)) if error.kind == ErrorKind::NotFound && may_lack_sandbox => {}
            Err(CopyError::Read(error)) => return Ok(Outcome::Failed(error)),
            Err(CopyError::Write(error)) => return Err(error),
        }
        if will_read_again {
            return Ok(Outcome::More);
        }
        let gap = self.plain.as_ref().map_or(self.log.gap.clone(), PlainOutput::gap);
        Ok(gap.map_or(Outcome::Done, Outcome::Incomplete))
    }

    async fn copy(
        &mut self,
        progress: Progress,
        write: &mut impl FnMut(Output) -> Result<()>,
    ) -> Result<(), CopyError> {
        if let Some(plain) = &mut self.plain {
            return plain.copy(&self.files, progress.will_read_again, write).await;
        }
        let mut has_stdout = false;
        if self.form.streams() != Streams::Mesos {
            match self.log.copy(&self.files, progress, write).await {
                Err(CopyError::Read(error)) if !self.log.exists && means_no_log(&error) => {}
                copied => return copied,
            }
            if progress.will_read_again && !progress.has_started {
                // The log may still come. All that the task will write is new, so no tail applies.
                self.tail = None;
                self.log = LogOutput::new(self.form, self.has_timestamps, None);
                return Err(ErrorKind::NotFound.error("it has not started").into());
            }
            match self.files.read(MESOS_STDOUT, 0, NOTE_IN_MESOS_STDOUT.len() as u64 + 1).await {
                // The log has been created just now, or else the step has removed it, which the next read reports.
                Ok(stdout) if is_executors_note(&stdout) => {
                    self.log.exists = true;
                    return self.log.copy(&self.files, progress, write).await;
                }
                Ok(stdout) => has_stdout = stdout.file_size > 0,
                Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Refused) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let mut names = choose_files(&self.files, self.form, has_stdout).await?.to_vec();
        // The executor of a task that is starting may write its note at any moment.
        if progress.is_live && !progress.has_started && !has_stdout {
            names.retain(|name| *name != MESOS_STDOUT);
        }
        if names.is_empty() {
            return Ok(());
        }
        if self.has_timestamps {
            write(Output::LacksTimes)?;
        }
        let plain = self.plain.insert(PlainOutput::new(self.form, &names, self.tail));
        plain.copy(&self.files, progress.will_read_again, write).await
    }
}

/// The server of an earlier release refuses the log's name as invalid.
fn means_no_log(error: &AccessError) -> bool {
    matches!(error.kind, ErrorKind::NotFound | ErrorKind::Invalid)
}

fn is_executors_note(stdout: &LogPiece) -> bool {
    stdout.file_size == stdout.bytes.len() as u64
        && stdout.bytes.strip_suffix(b"\n") == Some(NOTE_IN_MESOS_STDOUT.as_bytes())
}
