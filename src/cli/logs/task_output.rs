//! The output of one task, in one of the forms in which it can be shown.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use super::reader::{CopyError, JobOutput, Reader};
use super::text::{Print, Streams, TextOutput};
use crate::shared::output::{self, note};
use gpujob_client::access::ErrorKind;
use gpujob_client::access::protocol::FoundTask;
use gpujob_client::connect::Gateway;
use gpujob_core::api::{JobStatus, TaskRecord};
use gpujob_core::inspect::text::sanitize;
use gpujob_core::model::ids::launch_number;
use gpujob_core::model::sandbox::{MESOS_STDERR, MESOS_STDOUT, OWN_STDERR};
use gpujob_core::model::task::TaskLabel;

const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub enum Form {
    /// One stream byte for byte, or both as text.
    Plain(Streams),
    /// As text, with the task's name before each line.
    Prefixed { streams: Streams, has_job_name: bool },
    /// Byte for byte, with stdout on stdout and stderr on stderr, as if the command ran here.
    Apart,
}

enum Files<'a> {
    Raw(Reader<'a>),
    Text(Box<TextOutput<'a>>),
    Apart { stdout: Reader<'a>, stderr: Box<Reader<'a>> },
}

pub struct TaskOutput<'a> {
    pub label: TaskLabel,
    gateway: &'a Gateway,
    files: Files<'a>,
    /// A launch that never happened disappears from status and has no sandbox, so the last that was known is kept.
    pub has_started: bool,
    has_reported_outage: bool,
}

/// Where things stand after a read.
pub enum Outcome {
    More,
    Done,
    Unreadable(String),
}

pub fn records_by_launch(status: &JobStatus) -> BTreeMap<u64, &TaskRecord> {
    // A live record comes last, and so replaces any other of the same launch.
    status.recorded_tasks().chain(status.live_tasks()).map(|task| (launch_number(&task.id), task)).collect()
}

impl<'a> TaskOutput<'a> {
    pub fn new(job: &JobOutput<'a>, task: &FoundTask, form: Form, tail: Option<usize>) -> Self {
        let reader = |file_name| Reader::new(job, task, file_name, tail);
        let text = |streams, prefix| Files::Text(Box::new(TextOutput::new(job, task, streams, tail, prefix)));
        let files = match form {
            Form::Plain(Streams::Stdout) => Files::Raw(reader(MESOS_STDOUT)),
            Form::Plain(Streams::Stderr) => Files::Raw(reader(MESOS_STDERR)),
            Form::Plain(Streams::Both) => text(Streams::Both, None),
            Form::Prefixed { streams, has_job_name } => {
                let job_name = if has_job_name { format!("{}/", job.name) } else { String::new() };
                text(streams, Some(format!("[{job_name}{}] ", sanitize(&task.label.title()))))
            }
            Form::Apart => Files::Apart { stdout: reader(MESOS_STDOUT), stderr: Box::new(reader(OWN_STDERR)) },
        };
        Self { label: task.label.clone(), gateway: job.gateway, files, has_started: true, has_reported_outage: false }
    }

    /// Prints what has come since the last call. `record` has to be from before this call, so that the last read comes
    /// after the task's last write.
    pub async fn print_to_end(
        &mut self,
        record: Option<&TaskRecord>,
        follows: bool,
        print: Print<'_>,
    ) -> anyhow::Result<Outcome> {
        let is_live = record.is_some_and(TaskRecord::is_live);
        if let Some(task) = record
            && (is_live || task.start_time.is_some())
        {
            self.has_started = task.start_time.is_some();
        }
        let will_read_again = follows && is_live;
        loop {
            match self.copy(will_read_again, print).await {
                Ok(()) => {
                    self.has_started = true;
                    self.has_reported_outage = false;
                    self.gateway.agent_has_answered(&self.label.host);
                }
                Err(CopyError::Write(error)) => return Err(error),
                Err(CopyError::Read(error)) if error.kind == ErrorKind::NotFound && !self.has_started => {}
                Err(CopyError::Read(error)) => {
                    let is_awaited =
                        error.is_passing() && (self.gateway.agent_is_away(&self.label.host) || will_read_again);
                    if !is_awaited {
                        return Ok(Outcome::Unreadable(format!("{}: {error}", self.label)));
                    }
                    if !std::mem::replace(&mut self.has_reported_outage, true) {
                        note(format!("{}: {error}; still trying", self.label));
                    }
                    // No later call would read the rest, so this one waits.
                    if !will_read_again {
                        tokio::time::sleep(RETRY_PAUSE).await;
                        continue;
                    }
                }
            }
            return Ok(match self.gap() {
                _ if will_read_again => Outcome::More,
                Some(gap) => Outcome::Unreadable(format!("{}: {gap}", self.label)),
                None => Outcome::Done,
            });
        }
    }

    fn gap(&self) -> Option<&str> {
        let readers = match &self.files {
            Files::Raw(reader) => vec![reader],
            Files::Text(text) => text.readers(),
            Files::Apart { stdout, stderr } => vec![stdout, stderr],
        };
        readers.into_iter().find_map(|reader| reader.gap.as_deref())
    }

    async fn copy(&mut self, will_read_again: bool, print: Print<'_>) -> Result<(), CopyError> {
        match &mut self.files {
            Files::Raw(reader) => reader.read_to_end(|bytes| output::write(bytes)).await,
            Files::Text(text) => text.print_to_end(self.has_started, will_read_again, print).await,
            Files::Apart { stdout, stderr } => {
                stdout.read_to_end(|bytes| output::write(bytes)).await?;
                match stderr.read_to_end(|bytes| Ok(std::io::stderr().write_all(bytes)?)).await {
                    // The wrapper has not created it yet, or the command never started.
                    Err(CopyError::Read(error)) if error.kind == ErrorKind::NotFound => Ok(()),
                    copied => copied,
                }
            }
        }
    }
}
