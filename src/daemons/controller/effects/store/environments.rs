//! Finds Python environments in the cache, and stores those that tasks have built.

use super::failure::{Failure, LONG_CALL, SHORT_CALL, in_time};
use super::reading::read_range;
use super::save::{LOST_AGAIN, TRIES, put_record};
use super::transfer::Transfer;
use super::worker::Worker;
use gpujob_contract::digest::ContentDigest;
use gpujob_contract::python::Platform;
use gpujob_contract::staging::MANIFEST_FILE;
use gpujob_core::api::Reason;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::python::Environments;
use gpujob_core::model::results::CacheKey;
use gpujob_core::model::store_requests::{FindEnvironment, SaveEnvironment, StoreAnswer, StoreFailure};
use gpujob_core::saving::python::key::{KeyFinder, MAX_LISTING_BYTES, Upload};
use gpujob_core::saving::python::stored::{self, Built};
use gpujob_core::saving::staged::{self, Changes};
use gpujob_edges::mesos::sandbox::staged::StagedFolder;
use gpujob_edges::store::{Object, Space};

pub async fn find(
    worker: &Worker,
    space: &Space,
    job: &JobRef,
    request: &FindEnvironment,
) -> Result<StoreAnswer, Failure> {
    let key = match Box::pin(key_of(worker, space, request)).await {
        // The step waits, since the user can send the upload again.
        Err(Failure(StoreFailure::Gone(_))) => {
            let why = "the store lacks the job's upload; send it with gpujob run --upload";
            return Err(StoreFailure::Store(why.into()).into());
        }
        key => key?,
    };
    let _permits = worker.lanes.lookups.acquire(&space.namespace).await;
    if let Some(found) = cached(space, key).await?
        && put_record(space, job, &request.place, &stored::record_of(&found), None).await?
    {
        in_time(SHORT_CALL, space.note_use(key)).await?;
        return Ok(StoreAnswer::Environments { key, found: Some(found) });
    }
    Ok(StoreAnswer::Environments { key, found: None })
}

async fn key_of(worker: &Worker, space: &Space, request: &FindEnvironment) -> Result<ContentDigest, Failure> {
    let without_reads = |upload| {
        let mut finder = KeyFinder::new(request, upload)?;
        // This only takes in the step's `files`, since no file of an upload is listed.
        finder.next_read();
        Ok(finder.finish())
    };
    let Some(digest) = request.upload else {
        return without_reads(Upload::Listed { entries: Vec::new(), contents: &[] });
    };
    let root = match object(worker, space, digest).await? {
        Object::Tree(root) if root.listing_bytes() <= MAX_LISTING_BYTES => root,
        Object::Tree(_) | Object::Archive { .. } => return without_reads(Upload::Unlisted),
    };
    let _permits = worker.lanes.reads(root.listing_bytes()).acquire(&space.namespace).await;
    let entries = in_time(LONG_CALL, space.entries(&root)).await?;
    let mut finder = KeyFinder::new(request, Upload::Listed { entries, contents: &root.contents })?;
    while let Some(range) = finder.next_read() {
        finder.take(&read_range(space, &root, range).await?);
    }
    Ok(finder.finish())
}

async fn object(worker: &Worker, space: &Space, digest: ContentDigest) -> Result<Object, Failure> {
    let _permits = worker.lanes.lookups.acquire(&space.namespace).await;
    let object = in_time(SHORT_CALL, space.object(digest)).await?;
    Ok(object.ok_or_else(|| StoreFailure::Gone(format!("the store no longer has {digest}")))?)
}

/// The blobs of these environments may be gone.
async fn cached(space: &Space, key: ContentDigest) -> Result<Option<Environments>, Failure> {
    let entry = in_time(SHORT_CALL, space.cache_entry(key)).await?;
    Ok(entry.and_then(|entry| stored::environments_in(&entry.record)))
}

pub async fn save(
    worker: &Worker,
    space: &Space,
    job: &JobRef,
    save: &SaveEnvironment,
) -> Result<StoreAnswer, Failure> {
    match store(worker, space, job, save).await {
        Ok(environments) => Ok(StoreAnswer::Environments { key: save.key, found: Some(environments) }),
        // The step has declared no artifact, so the reasons for artifacts would mislead.
        Err(Failure(StoreFailure::Refused { detail, .. })) => {
            Err(StoreFailure::Refused { reason: Reason::EnvironmentFailed, detail }.into())
        }
        Err(failure) => Err(failure),
    }
}

async fn store(worker: &Worker, space: &Space, job: &JobRef, save: &SaveEnvironment) -> Result<Environments, Failure> {
    if let Some(record) = in_time(SHORT_CALL, space.record(job, &save.place)).await?
        && stored::is_record_of_save(&record, save)
        && let Some(saved) = stored::environments_in(&record)
        && let Some(all) = enter(space, job, save, saved).await?
    {
        return Ok(all);
    }
    let sandbox = worker.sandbox(&save.sandbox)?;
    let transfer = Transfer { worker, space, sandbox: &sandbox, task_id: &save.sandbox.task_id };
    for _ in 0..TRIES {
        let Some(built) = Box::pin(pull(&transfer)).await? else { continue };
        if let Some(all) = enter(space, job, save, stored::with_known(built, save.known.as_ref())?).await? {
            return Ok(all);
        }
    }
    Err(Failure(match save.known {
        Some(_) => StoreFailure::Gone("the store no longer has its Python environments for other platforms".into()),
        None => StoreFailure::Store(LOST_AGAIN.into()),
    }))
}

/// Copies what the task has built to the store. Gives `None` if a collection has taken some of that at once.
async fn pull(transfer: &Transfer<'_>) -> Result<Option<Built>, Failure> {
    let Transfer { worker, space, sandbox, .. } = *transfer;
    let inspecting = worker.lanes.inspections.acquire(&space.namespace, &sandbox.agent_address).await;
    let folder = StagedFolder::list(sandbox).await?;
    let no_manifest =
        || StoreFailure::Gone(format!("its sandbox has no {MANIFEST_FILE}, which lists the files to save"));
    let trees = stored::staged_trees(&staged::parse_manifest(&folder.manifest().await?.ok_or_else(no_manifest)?)?)?;
    let staged_bytes = folder.total_bytes();
    drop((folder, inspecting));

    let digests = transfer.staged(&trees, &Changes::default(), staged_bytes).await?.artifacts;
    let [environment, versions] = digests[..] else { return Ok(None) };
    match platform_of(worker, space, environment).await {
        Ok(platform) => Ok(Some(Built { platform, environment, versions })),
        Err(Failure(StoreFailure::Gone(_))) => Ok(None),
        Err(failure) => Err(failure),
    }
}

async fn platform_of(worker: &Worker, space: &Space, environment: ContentDigest) -> Result<Platform, Failure> {
    let Object::Tree(root) = object(worker, space, environment).await? else {
        return Err(staged::damaged("the environment is no tree").into());
    };
    let _permits = worker.lanes.reads(root.listing_bytes()).acquire(&space.namespace).await;
    let range = stored::description_range(&in_time(LONG_CALL, space.entries(&root)).await?)?;
    Ok(stored::platform_in(&read_range(space, &root, range).await?)?)
}

/// Stores the record and the cache entry, and returns what those name. Gives `None` unless `own` is whole.
async fn enter(
    space: &Space,
    job: &JobRef,
    save: &SaveEnvironment,
    own: Environments,
) -> Result<Option<Environments>, Failure> {
    let cache_key = CacheKey { digest: save.key, parts: Default::default() };
    // The second choice is for a cache entry whose blobs are gone.
    let mut choices = vec![stored::with_cached(own.clone(), cached(space, save.key).await?), own];
    choices.dedup();
    for environments in choices {
        if put_record(space, job, &save.place, &stored::record_of_save(&environments, save), Some(&cache_key)).await? {
            return Ok(Some(environments));
        }
    }
    Ok(None)
}
