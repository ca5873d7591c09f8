//! Finds a job's tasks and reads their output, from the sandbox or from the archive.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use tokio::time::timeout;

use super::context::{Access, JobName, agent_has_left, master_problem, no_such_job, status_of};
use super::error::{AccessResult, ErrorKind, explain};
use super::protocol::{FoundTask, LogPiece, LogQuery, MAX_LOG_READ_BYTES, TaskList};
use gpujob_contract::log::first_kept;
use gpujob_contract::sandbox::LOG_FILE;
use gpujob_core::model::ids::{JobUid, TaskId, is_dns_label};
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::sandbox::{MESOS_STDOUT, OUTPUT_FILES};
use gpujob_core::model::task::TaskLabel;
use gpujob_core::model::time::Moment;
use gpujob_core::model::upload_address;
use gpujob_edges::mesos::sandbox::Sandbox;
use gpujob_edges::store::Store;
use gpujob_edges::store::logs::{Archive, Scope};

/// Keeps a store that hangs from blocking the read from the sandbox.
const ARCHIVE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Archived {
    pub tasks: Vec<TaskLabel>,
    pub last_written: i64,
}

enum InArchive {
    NoArchive,
    /// The task had no such file.
    NoFile,
    Piece(LogPiece),
    /// The archive lacks the file's beginning, which the sandbox may still have.
    PieceOfEnd(LogPiece),
}

impl LogQuery {
    pub(crate) fn selects(&self, task: &TaskLabel) -> bool {
        self.step.as_ref().is_none_or(|step| *step == task.step)
            && (self.index.is_none() || task.index.is_none() || task.index == self.index)
    }

    fn check(&self) -> AccessResult<()> {
        if !self.uid.as_deref().into_iter().chain(self.step.as_deref()).all(is_dns_label) {
            return Err(ErrorKind::Invalid.error("step and uid have only lower-case letters, digits and dashes"));
        }
        if !OUTPUT_FILES.contains(&self.file()) {
            return Err(ErrorKind::Invalid.error(format!("file must be one of {}", OUTPUT_FILES.join(", "))));
        }
        Ok(())
    }

    fn file(&self) -> &str {
        self.file.as_deref().unwrap_or(MESOS_STDOUT)
    }

    /// The log is never masked. Mesos's fetcher does not write there, and a mask could change a record's header.
    fn is_for_log(&self) -> bool {
        self.file() == LOG_FILE
    }

    fn starting_no_earlier_than(&self, offset: u64) -> Self {
        Self { offset: self.offset.max(offset), ..self.clone() }
    }

    fn length(&self) -> u64 {
        self.length.unwrap_or(u64::MAX).min(MAX_LOG_READ_BYTES)
    }

    /// Reading starts before the offset, so that an upload's address that straddles the offset is still masked.
    fn context_start(&self) -> u64 {
        if self.length() == 0 || self.is_for_log() {
            self.offset
        } else {
            self.offset.saturating_sub(upload_address::CONTEXT_BYTES)
        }
    }

    fn end(&self) -> u64 {
        self.offset.saturating_add(self.length())
    }

    /// Cuts `bytes`, which begin at `start`, to the query's range, and masks any upload's address in them.
    fn piece(&self, start: u64, mut bytes: Vec<u8>, file_size: u64) -> LogPiece {
        bytes.truncate(self.end().saturating_sub(start) as usize);
        if !self.is_for_log() {
            upload_address::mask(&mut bytes);
        }
        let context = self.offset.saturating_sub(start).min(bytes.len() as u64) as usize;
        LogPiece { start: start.max(self.offset), bytes: Bytes::from(bytes).slice(context..), file_size }
    }

    fn is_about(&self, job: &JobObject) -> bool {
        self.uid.as_ref().is_none_or(|uid| *uid == job.job.uid)
    }
}

impl Access {
    /// Lists the tasks that status, the master or the archive knows of.
    pub async fn tasks(&self, name: &JobName, query: &LogQuery) -> AccessResult<TaskList> {
        query.check()?;
        let job = self.current_job(name).await?.filter(|job| query.is_about(job));
        let mut uid = query.uid.clone().or(job.as_ref().map(|job| job.job.uid.clone()));
        let mut problems = Vec::new();
        let mut tasks = BTreeMap::new();
        // A task moves from status to the master's memory to the archive. Asking in that order misses no task.
        if let Some(job) = &job {
            for task in status_of(job)?.recorded_tasks() {
                let found = FoundTask::from(task);
                tasks.insert(found.label.launch, found);
            }
            match self.tasks_on_master(job).await {
                Ok(known) => {
                    for task in known {
                        tasks.entry(task.label.launch).or_insert(task);
                    }
                }
                Err(error) => problems.push(error.message),
            }
        }
        if let Some(store) = &self.settings.store {
            let since = self.archives_count_since(name, job.is_some()).await?;
            match list_archive(store, name, uid.as_ref(), query, since).await {
                Ok(Some((archived_uid, archived))) => {
                    uid = Some(archived_uid);
                    for label in archived.tasks {
                        tasks.insert(label.launch, FoundTask { label, sandbox: None });
                    }
                }
                Ok(None) => {}
                Err(error) if job.is_none() => return Err(error),
                Err(error) => problems.push(error.message),
            }
        }
        let uid = uid.ok_or_else(|| no_such_job(name))?;
        Ok(TaskList { uid, tasks: tasks.into_values().filter(|task| query.selects(&task.label)).collect(), problems })
    }

    /// A job that exists owns all archives under its UID. For a deleted job, archives older than the namespace are left
    /// out, since they are from an earlier namespace of the same name.
    async fn archives_count_since(&self, name: &JobName, job_exists: bool) -> AccessResult<Moment> {
        if job_exists { Ok(Moment(i64::MIN)) } else { self.namespace_created(&name.namespace).await }
    }

    pub(super) async fn tasks_on_master(&self, job: &JobObject) -> AccessResult<Vec<FoundTask>> {
        let known = self.directory()?.tasks_of_job(&job.job.uid).await.map_err(master_problem)?;
        let found = known.into_iter().map(|known| FoundTask {
            label: known.task.label,
            sandbox: if known.has_agent { Some(known.task.sandbox) } else { None },
        });
        Ok(found.collect())
    }

    pub async fn read_log(&self, name: &JobName, query: &LogQuery) -> AccessResult<LogPiece> {
        query.check()?;
        let (Some(step), Some(launch)) = (&query.step, query.launch) else {
            return Err(ErrorKind::Invalid.error("launch needs step, and index if the task has one"));
        };
        let mut job = self.recent_job(name).await?;
        let has_launch =
            |job: &JobObject| query.is_about(job) && status_of(job).is_ok_and(|status| status.launches >= launch);
        if !job.as_deref().is_some_and(has_launch) {
            job = self.current_job(name).await?.filter(|job| query.is_about(job));
        }
        let uid = query.uid.as_ref().or(job.as_ref().map(|job| &job.job.uid)).ok_or_else(|| no_such_job(name))?;
        let status = job.as_deref().and_then(|job| job.status.as_ref().ok());
        let is_live = status.is_some_and(|status| status.live_task(&TaskId::new(uid, step, launch)).is_some());

        // Try the archive first, since a read from a dead agent takes seconds to fail.
        let archived = match &self.settings.store {
            Some(store) if !is_live => {
                let since = self.archives_count_since(name, job.is_some()).await?;
                let read = timeout(ARCHIVE_TIMEOUT, read_archive(store, name, uid, query, since)).await;
                read.unwrap_or_else(|_| Err(ErrorKind::Failed.error("the store does not answer")))
            }
            Some(_) | None => Ok(InArchive::NoArchive),
        };
        let archived = match archived {
            Ok(InArchive::Piece(piece)) => return Ok(piece),
            Ok(InArchive::NoFile) => {
                return Err(
                    ErrorKind::NotFound.error(format!("its sandbox had no {} when it was archived", query.file()))
                );
            }
            other => other,
        };
        let from_sandbox = match &job {
            Some(job) => {
                async { self.read_sandbox_log(&self.sandbox_of_launch(job, step, launch).await?, query).await }.await
            }
            None => Err(ErrorKind::NotFound.error("the job is gone, and that output was not archived")),
        };
        match (from_sandbox, archived) {
            (Ok(piece), _) | (Err(_), Ok(InArchive::PieceOfEnd(piece))) => Ok(piece),
            (Err(error), Ok(_)) => Err(error),
            (Err(error), Err(of_store)) => Err(error.kind.error(format!("{error}; and {of_store}"))),
        }
    }

    /// For a command without a server, which has the sandbox's address from the job's status.
    pub async fn read_log_of(&self, task: &FoundTask, query: &LogQuery) -> AccessResult<LogPiece> {
        let address = task.sandbox.as_ref().ok_or_else(agent_has_left)?;
        self.read_sandbox_log(&self.sandbox_at(address)?, query).await
    }

    async fn read_sandbox_log(&self, sandbox: &Sandbox, query: &LogQuery) -> AccessResult<LogPiece> {
        let (file, listed_size) = self.folders.output_file(sandbox, query.file()).await?;
        let query = query.starting_no_earlier_than(if query.is_for_log() { first_kept(listed_size) } else { 0 });
        let start = query.context_start();
        let first = file.read(start).await.map_err(explain(sandbox))?;
        let end = first.file_size.min(query.end());
        let mut bytes = Vec::with_capacity(end.saturating_sub(start) as usize);
        bytes.extend_from_slice(&first.bytes);
        let mut chunks = std::pin::pin!(file.read_range(start.saturating_add(bytes.len() as u64)..end));
        // An error after the first chunk only shortens the piece. The caller asks for the rest, and meets the error
        // again if it lasts.
        while let Ok(Some(chunk)) = chunks.try_next().await {
            bytes.extend_from_slice(&chunk);
        }
        Ok(query.piece(start, bytes, first.file_size))
    }
}

/// Lists a job's archived tasks. Without a UID, the job is the one of this name that was archived last.
pub(super) async fn list_archive(
    store: &Store,
    name: &JobName,
    job_uid: Option<&JobUid>,
    query: &LogQuery,
    since: Moment,
) -> AccessResult<Option<(JobUid, Archived)>> {
    let step = query.step.as_deref();
    let indexes = match (job_uid, step, query.index) {
        (Some(_), Some(_), Some(index)) => vec![Some(Some(index)), Some(None)],
        _ => vec![None],
    };
    let mut by_uid = BTreeMap::<JobUid, Archived>::new();
    for index in indexes {
        let scope = Scope { namespace: &name.namespace, job_name: &name.name, job_uid, step, index };
        let mut archives = store.archives(&scope).await?;
        while let Some(archive) = archives.try_next().await? {
            if archive.written() < since {
                continue;
            }
            let of_job = by_uid.entry(archive.job_uid.clone()).or_default();
            of_job.last_written = of_job.last_written.max(archive.written().0);
            if query.selects(&archive.task) {
                of_job.tasks.push(archive.task);
            }
        }
    }
    Ok(by_uid.into_iter().max_by_key(|(_, archived)| archived.last_written))
}

async fn read_archive(
    store: &Store,
    name: &JobName,
    uid: &JobUid,
    query: &LogQuery,
    since: Moment,
) -> AccessResult<InArchive> {
    let scope = Scope {
        namespace: &name.namespace,
        job_name: &name.name,
        job_uid: Some(uid),
        step: query.step.as_deref(),
        index: Some(query.index),
    };
    let archives: Vec<_> = store.archives(&scope).await?.try_collect().await?;
    let is_it = |archive: &&Archive| Some(archive.task.launch) == query.launch && archive.written() >= since;
    let Some(archive) = archives.iter().find(is_it) else { return Ok(InArchive::NoArchive) };
    let start = query.context_start();
    let Some((file, bytes)) = store.read_archive(archive, query.file(), start, query.end() - start).await? else {
        return Ok(InArchive::NoFile);
    };
    // Report a size of at least the offset. Mesos adds lines to stderr after archiving, and a caller who has read those
    // lines would take a smaller size for a rotation.
    let file_size = file.skipped.saturating_add(file.size).max(query.offset);
    let piece = query.starting_no_earlier_than(file.skipped).piece(start.max(file.skipped), bytes.into(), file_size);
    // The archive has as much of a log as the sandbox.
    Ok(if file.skipped == 0 || query.is_for_log() { InArchive::Piece(piece) } else { InArchive::PieceOfEnd(piece) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_has_exactly_the_bytes_that_were_asked_for() {
        for (offset, length, expected) in [(0, None, "abcdef"), (2, Some(3), "cde"), (4, Some(9), "ef"), (9, None, "")]
        {
            let piece = LogQuery { offset, length, ..LogQuery::default() }.piece(0, b"abcdef".into(), 6);
            assert_eq!((piece.start, &piece.bytes[..]), (offset, expected.as_bytes()));
        }
    }

    #[test]
    fn mesoss_files_are_masked_and_the_log_is_not() {
        for (file, expected) in [("stderr", "gpujob-ticket-****"), (LOG_FILE, "gpujob-ticket-09af")] {
            let query = LogQuery { file: Some(file.into()), ..LogQuery::default() };
            assert_eq!(query.piece(0, b"gpujob-ticket-09af".into(), 18).bytes, expected);
        }
    }

    #[test]
    fn a_query_can_name_no_path_but_an_output_file() {
        for (step, file, is_valid) in [("a", "stderr", true), ("a", "../stderr", false), ("a/..", "stderr", false)] {
            let query = LogQuery { step: Some(step.into()), file: Some(file.into()), ..LogQuery::default() };
            assert_eq!(query.check().is_ok(), is_valid, "{step} {file}");
        }
    }
}
