//! Copies an ended task's output from its sandbox to the store.

use futures::{StreamExt, TryStreamExt, future, stream};

use super::failure::Failure;
use gpujob_contract::log::first_kept;
use gpujob_contract::sandbox::LOG_FILE;
use gpujob_contract::staging::START_FILE;
use gpujob_core::model::sandbox::{MESOS_STDERR, MESOS_STDOUT, OWN_BOTH, OWN_FOLDER, OWN_STDERR};
use gpujob_core::model::store_requests::StoreFailure;
use gpujob_core::model::task::LaunchedTask;
use gpujob_core::model::time::Moment;
use gpujob_edges::clock;
use gpujob_edges::mesos::http::HttpError;
use gpujob_edges::mesos::sandbox::{Chunk, PlainFile, Sandbox};
use gpujob_edges::store::Store;
use gpujob_edges::store::logs::ArchivedFile;

/// Only the end of a longer plain file is archived, so that one task cannot fill the store. A log bounds itself.
const MAX_ARCHIVED_BYTES: u64 = 1 << 30;

/// The output files of a sandbox.
pub struct Output {
    sources: Vec<PlainFile>,
    /// The task saves the files that its program has changed.
    pub saves_changes: bool,
    /// `None` if the sandbox is gone.
    pub last_written: Option<Moment>,
}

pub async fn find(sandbox: &Sandbox) -> Result<Output, HttpError> {
    let mut sources = sandbox.plain_files("", &[MESOS_STDOUT, MESOS_STDERR]).await?;
    sources.extend(sandbox.plain_files(OWN_FOLDER, &[LOG_FILE, OWN_STDERR, OWN_BOTH, START_FILE]).await?);
    let last_written = sources.iter().map(|source| Moment(source.modified.saturating_mul(1000))).max();
    let saves_changes = sources.pop_if(|source| source.path() == START_FILE).is_some();
    Ok(Output { sources, saves_changes, last_written })
}

pub async fn copy(store: &Store, task: &LaunchedTask, Output { sources, .. }: Output) -> Result<(), Failure> {
    let first_chunks =
        future::try_join_all(sources.iter().map(PlainFile::first_chunk)).await.map_err(Failure::of_agent)?;
    let mut files = Vec::new();
    let mut contents = Vec::new();
    for (source, chunk) in sources.iter().zip(first_chunks) {
        let Some(Chunk { bytes, file_size }) = chunk else { continue };
        let skipped = if source.path() == LOG_FILE {
            first_kept(file_size)
        } else {
            file_size.saturating_sub(MAX_ARCHIVED_BYTES)
        };
        files.push(ArchivedFile { name: source.path().into(), size: file_size - skipped, skipped });
        if bytes.len() as u64 == file_size {
            contents.push(stream::iter([Ok(bytes)]).boxed());
        } else {
            contents.push(source.read_range(skipped..file_size).boxed());
        }
    }
    // Write no empty archive. The sandbox may be gone, and the archive of an earlier try would be overwritten.
    if files.is_empty() {
        return Ok(());
    }
    let contents = stream::iter(contents).flatten().map_err(Failure::of_agent);
    let copied = store.archive_output(&task.job, &task.label, &files, contents).await;
    if matches!(copied, Err(Failure(StoreFailure::Store(_)))) {
        store.make_room(clock::wall()).await;
    }
    copied
}
