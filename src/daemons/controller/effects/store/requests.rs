//! Answers a job's requests to the store.

use super::failure::{Failure, LONG_CALL, SHORT_CALL, in_time};
use super::reading::read_range;
use super::worker::Worker;
use super::{arrays, environments, save};
use gpujob_contract::digest::ContentDigest;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::results::{CacheKey, RecordPlace};
use gpujob_core::model::store_requests::{StoreAction, StoreAnswer, StoreFailure};
use gpujob_core::saving::lines;
use gpujob_core::saving::records::Hit;
use gpujob_edges::store::{Object, Space};

pub async fn answer(
    worker: &Worker,
    space: &Space,
    job: &JobRef,
    action: &StoreAction,
) -> Result<StoreAnswer, Failure> {
    // Each future is boxed, so that a small request does not take the memory of the largest.
    match action {
        StoreAction::Save(request) => Box::pin(save::save(worker, space, job, request)).await,
        StoreAction::Gather(request) => Box::pin(arrays::gather(worker, space, job, request)).await,
        StoreAction::LookUp { place, key } => Box::pin(look_up(worker, space, job, place, key)).await,
        StoreAction::ReadLines(digest) => Box::pin(read_lines(worker, space, *digest)).await,
        StoreAction::FindEnvironment(request) => Box::pin(environments::find(worker, space, job, request)).await,
        StoreAction::SaveEnvironment(request) => Box::pin(environments::save(worker, space, job, request)).await,
    }
}

async fn look_up(
    worker: &Worker,
    space: &Space,
    job: &JobRef,
    place: &RecordPlace,
    key: &CacheKey,
) -> Result<StoreAnswer, Failure> {
    let _permits = worker.lanes.lookups.acquire(&space.namespace).await;
    if let Some(entry) = in_time(SHORT_CALL, space.cache_entry(key.digest)).await? {
        let hit = Hit::new(entry, place.launch);
        if in_time(LONG_CALL, space.put_record(job, place, &hit.record, None)).await? {
            in_time(SHORT_CALL, space.note_hit(job, &place.step, key)).await?;
            worker.metrics.count_cache_lookup("hit");
            return Ok(hit.answer);
        }
    }
    let last_run = in_time(SHORT_CALL, space.last_run(&job.name, &place.step)).await?;
    worker.metrics.count_cache_lookup("miss");
    Ok(StoreAnswer::Miss { last_run })
}

async fn read_lines(worker: &Worker, space: &Space, digest: ContentDigest) -> Result<StoreAnswer, Failure> {
    let permits = worker.lanes.lookups.acquire(&space.namespace).await;
    let Some(Object::Tree(root)) = in_time(SHORT_CALL, space.object(digest)).await? else {
        return Err(StoreFailure::Gone("the store no longer has the artifact".into()).into());
    };
    drop(permits);
    let size = root.content_bytes();
    lines::check_tree(root.shape, size)?;
    let _permits = worker.lanes.reads(size).acquire(&space.namespace).await;
    Ok(StoreAnswer::Lines(lines::values_of(&read_range(space, &root, 0..size).await?)?))
}
