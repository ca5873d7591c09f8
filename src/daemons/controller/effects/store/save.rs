//! Stores what a task has left, and then the task's record.

use std::collections::BTreeMap;

use super::failure::{Failure, LONG_CALL, SHORT_CALL, in_time};
use super::transfer::{StoredChanges, StoredTrees, Transfer};
use super::worker::Worker;
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::staging::{MANIFEST_FILE, Manifest};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::results::{CacheKey, Record, RecordPlace, Row};
use gpujob_core::model::store_requests::{Save, StoreAnswer, StoreFailure};
use gpujob_core::model::task::LaunchedTask;
use gpujob_core::saving::staged::{self, Changes, Declared};
use gpujob_core::saving::{Refusal, records};
use gpujob_edges::mesos::sandbox::Sandbox;
use gpujob_edges::mesos::sandbox::staged::{StagedFolder, Started, read_start};
use gpujob_edges::store::Space;

/// A collection can take a blob between the blob's writing and the record's. The next try writes that blob again.
pub const TRIES: usize = 2;
pub const LOST_AGAIN: &str = "the store loses files as soon as they are saved; check that nothing else deletes from it";

/// Where a task's changed files are.
enum ChangeSource {
    Staged {
        changes: Changes,
        staged_bytes: u64,
    },
    /// The executor was killed before it had staged the files.
    WorkingDirectory(Started),
}

/// What a sandbox has to be saved.
struct Left {
    declared: Result<Declared, Refusal>,
    changes: ChangeSource,
}

pub async fn save(worker: &Worker, space: &Space, job: &JobRef, save: &Save) -> Result<StoreAnswer, Failure> {
    let sandbox = save.sandbox.as_ref().map(|address| worker.sandbox(address)).transpose()?;
    let transfer = match (&sandbox, &save.sandbox) {
        (Some(sandbox), Some(address)) => Some(Transfer { worker, space, sandbox, task_id: &address.task_id }),
        _ => None,
    };
    // The sandbox is read before the store, so that a missing artifact is told even while the store is away.
    let left = match &transfer {
        Some(transfer) => inspect(transfer, save).await,
        None => Ok(left_by(&Manifest::default(), 0, save)),
    };
    let left = match left {
        Ok(Left { declared: Ok(declared), changes }) => Ok((declared, changes)),
        Ok(Left { declared: Err(refusal), changes }) => {
            if let (Some(transfer), ChangeSource::Staged { changes: Changes { tree: Some(_), .. }, .. }) =
                (&transfer, &changes)
                && let Err(failure) = save_as_failed(transfer, job, &save.place, &changes, save.upload).await
            {
                tracing::warn!(
                    job.namespace,
                    job.name,
                    "a failed step's changes are not saved: {}",
                    failure.into_text()
                );
            }
            return Err(refusal.into());
        }
        Err(refused @ Failure(StoreFailure::Refused { .. })) => return Err(refused),
        Err(failure) => Err(failure),
    };

    let is_index = save.place.index.is_some();
    let left_out_if_empty = match &left {
        Ok((_, ChangeSource::Staged { changes: Changes { tree: None, left_out, .. }, .. })) => Some(left_out.clone()),
        _ => None,
    };
    match (store(space, job, save, transfer.as_ref(), left).await, left_out_if_empty) {
        // A command that has changed no file has nothing to lose, so its success does not wait for the store.
        (Err(Failure(StoreFailure::Store(_))), Some(left_out))
            if staged::wants_only_changes(save) && !is_index && save.cache_key.is_none() =>
        {
            Ok(StoreAnswer::Saved { artifacts: BTreeMap::new(), left_out })
        }
        (result, _) => result,
    }
}

/// The agent's failure in `left` counts only if no earlier try has stored the record.
async fn store(
    space: &Space,
    job: &JobRef,
    save: &Save,
    transfer: Option<&Transfer<'_>>,
    left: Result<(Declared, ChangeSource), Failure>,
) -> Result<StoreAnswer, Failure> {
    if let Some(record) = in_time(SHORT_CALL, space.record(job, &save.place)).await?
        && !record.has_failed
        && put_record(space, job, &save.place, &record, save.cache_key.as_ref()).await?
    {
        let left_out = match left {
            Ok((_, ChangeSource::Staged { changes, .. })) => changes.left_out,
            _ => None,
        };
        return Ok(StoreAnswer::Saved { artifacts: record.artifacts, left_out });
    }

    let (declared, changes) = left?;
    for _ in 0..TRIES {
        let stored = match transfer {
            Some(transfer) => store_trees(transfer, &declared, &changes).await?,
            None => StoredTrees::default(),
        };
        let names = declared.artifacts.iter().filter_map(|tree| tree.artifact.clone());
        let row = Row {
            value: declared.value.clone(),
            outputs: declared.outputs.clone(),
            artifacts: names.zip(stored.artifacts).collect(),
            changes: stored.changes.digest,
            upload: save.upload,
            ..Row::default()
        };
        let record = records::of_task(&save.place, &save.paths, row);
        if put_record(space, job, &save.place, &record, save.cache_key.as_ref()).await? {
            return Ok(StoreAnswer::Saved { artifacts: record.artifacts, left_out: stored.changes.left_out });
        }
    }
    Err(StoreFailure::Store(LOST_AGAIN.into()).into())
}

/// Saves the changed files of a task that has not succeeded. Returns which files were left out, and why.
pub async fn save_failed_task(worker: &Worker, space: &Space, task: &LaunchedTask) -> Result<Option<String>, Failure> {
    let sandbox = worker.sandbox(&task.sandbox)?;
    let transfer = Transfer { worker, space, sandbox: &sandbox, task_id: &task.sandbox.task_id };
    let Some(started) = read_start(&sandbox).await? else { return Ok(None) };
    let label = &task.label;
    let place =
        RecordPlace { run: started.start.run, step: label.step.clone(), index: label.index, launch: label.launch };
    if in_time(SHORT_CALL, space.record(&task.job, &place)).await?.is_some() {
        return Ok(None);
    }
    let upload = started.start.upload.as_deref().and_then(|digest| digest.parse().ok());
    let folder = StagedFolder::list(&sandbox).await?;
    // An executor that is killed while it writes the manifest can leave half of one.
    let changes = match folder.manifest().await?.as_deref().map(staged::parse_manifest) {
        Some(Ok(manifest)) => {
            ChangeSource::Staged { changes: Changes::of(&manifest), staged_bytes: folder.total_bytes() }
        }
        Some(Err(_)) | None => ChangeSource::WorkingDirectory(started),
    };
    drop(folder);
    save_as_failed(&transfer, &task.job, &place, &changes, upload).await
}

async fn save_as_failed(
    transfer: &Transfer<'_>,
    job: &JobRef,
    place: &RecordPlace,
    changes: &ChangeSource,
    upload: Option<ContentDigest>,
) -> Result<Option<String>, Failure> {
    for _ in 0..TRIES {
        let StoredChanges { digest, left_out } = store_trees(transfer, &Declared::default(), changes).await?.changes;
        if put_record(transfer.space, job, place, &records::of_failed_task(place, digest, upload), None).await? {
            return Ok(left_out);
        }
    }
    Err(StoreFailure::Store(LOST_AGAIN.into()).into())
}

async fn inspect(transfer: &Transfer<'_>, save: &Save) -> Result<Left, Failure> {
    let sandbox: &Sandbox = transfer.sandbox;
    let _permits = transfer.worker.lanes.inspections.acquire(&transfer.space.namespace, &sandbox.agent_address).await;
    let folder = StagedFolder::list(sandbox).await?;
    if let Some(bytes) = folder.manifest().await? {
        return Ok(left_by(&staged::parse_manifest(&bytes)?, folder.total_bytes(), save));
    }
    if !staged::wants_only_changes(save) {
        return Err(
            StoreFailure::Gone(format!("its sandbox has no {MANIFEST_FILE}, which lists the files to save")).into()
        );
    }
    let Some(started) = read_start(sandbox).await? else {
        let left_out = Some("all files, since the sandbox no longer shows when the program started".into());
        return Ok(left_by(&Manifest { left_out, ..Manifest::default() }, 0, save));
    };
    Ok(Left { declared: Declared::of(&Manifest::default(), save), changes: ChangeSource::WorkingDirectory(started) })
}

fn left_by(manifest: &Manifest, staged_bytes: u64, save: &Save) -> Left {
    let changes = ChangeSource::Staged { changes: Changes::of(manifest), staged_bytes };
    Left { declared: Declared::of(manifest, save), changes }
}

async fn store_trees(
    transfer: &Transfer<'_>,
    declared: &Declared,
    changes: &ChangeSource,
) -> Result<StoredTrees, Failure> {
    match changes {
        ChangeSource::Staged { changes, staged_bytes } => {
            transfer.staged(&declared.artifacts, changes, *staged_bytes).await
        }
        ChangeSource::WorkingDirectory(started) => {
            Ok(StoredTrees { artifacts: Vec::new(), changes: transfer.unstaged(started).await? })
        }
    }
}

pub async fn put_record(
    space: &Space,
    job: &JobRef,
    place: &RecordPlace,
    record: &Record,
    cache_key: Option<&CacheKey>,
) -> Result<bool, Failure> {
    in_time(LONG_CALL, Box::pin(space.put_record(job, place, record, cache_key))).await
}
