//! Reads the records of an array's indexes, and gathers them into one.

use std::cell::RefCell;
use std::cmp::Reverse;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::failure::{Failure, LONG_CALL, SHORT_CALL, in_time};
use super::save::TRIES;
use super::worker::Worker;
use gpujob_contract::tree::Shape;
use gpujob_core::api::Indexes;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::results::{RecordPlace, Row};
use gpujob_core::model::store_requests::{Gather, StoreAnswer, StoreFailure};
use gpujob_core::saving::records::LatestRows;
use gpujob_edges::store::{RecordScope, Space, StoreError};

const READS_AT_ONCE: usize = 32;
/// About how much memory an index's row takes.
const ROW_BYTES: u64 = 2 << 10;

pub async fn gather(worker: &Worker, space: &Space, job: &JobRef, gather: &Gather) -> Result<StoreAnswer, Failure> {
    let _permits = worker.lanes.reads(u64::from(gather.indexes.count()) * ROW_BYTES).acquire(&space.namespace).await;
    let mut places = list(space, job, gather.run, &gather.step, None).await?;
    places.sort_by_key(|place| (place.index, Reverse(place.launch)));
    let (of_wholes, of_indexes) = places.split_at(places.partition_point(|place| place.index.is_none()));
    let latest = RefCell::new(LatestRows::new(gather.indexes.clone(), gather.last_launch));
    // Records of the whole array come first, since each spares the reading of all the indexes that it has.
    read(space, job, of_wholes, &latest).await?;
    let reads = of_indexes.chunk_by(|one, other| one.index == other.index).map(|own| read(space, job, own, &latest));
    stream::iter(reads).buffer_unordered(READS_AT_ONCE).try_collect::<()>().await?;
    drop(places);

    let mut whole = latest.into_inner().into_whole(gather)?;
    for _ in 0..TRIES {
        for artifact in gather.paths.keys() {
            let entries = whole.entries(artifact)?;
            let no_contents = stream::empty::<Result<Bytes, StoreError>>();
            let digest = in_time(LONG_CALL, space.put_tree(Shape::Indexes, &entries, no_contents)).await?;
            whole.record.artifacts.insert(artifact.clone(), digest);
        }
        if in_time(LONG_CALL, space.put_record(job, &whole.place, &whole.record, gather.cache_key.as_ref())).await? {
            return Ok(StoreAnswer::Saved { artifacts: whole.record.artifacts, left_out: None });
        }
    }
    Err(StoreFailure::Gone("the store no longer has all the files that its indexes have saved".into()).into())
}

/// The row of the index's last success. After a hit in the cache, only a record of the whole array has that row.
pub async fn latest_row(space: &Space, job: &JobRef, run: u32, step: &str, index: u32) -> Result<Option<Row>, Failure> {
    let (of_index, of_wholes) =
        tokio::try_join!(list(space, job, run, step, Some(Some(index))), list(space, job, run, step, Some(None)))?;
    let mut places = [of_index, of_wholes].concat();
    places.sort_by_key(|place| Reverse(place.launch));
    let latest = RefCell::new(LatestRows::new(Indexes::from_iter([index]), u64::MAX));
    read(space, job, &places, &latest).await?;
    Ok(latest.into_inner().row(index).cloned())
}

/// `index` is as in `RecordScope`.
async fn list(
    space: &Space,
    job: &JobRef,
    run: u32,
    step: &str,
    index: Option<Option<u32>>,
) -> Result<Vec<RecordPlace>, Failure> {
    let scope = RecordScope { job_name: &job.name, job_uid: Some(&job.uid), run: Some(run), step: Some(step), index };
    Ok(in_time(LONG_CALL, space.records(&scope)).await?.into_iter().map(|listed| listed.place).collect())
}

/// Reads the records in turn, and skips those that cannot have a later row. So `places` should start with the latest.
async fn read(
    space: &Space,
    job: &JobRef,
    places: &[RecordPlace],
    latest: &RefCell<LatestRows>,
) -> Result<(), Failure> {
    for place in places {
        if !latest.borrow().could_change(place) {
            continue;
        }
        // A record that has gone is not skipped, since an earlier launch's row would then pass for the result.
        let record = in_time(SHORT_CALL, space.record(job, place)).await?;
        let record =
            record.ok_or_else(|| StoreFailure::Gone("the store has just lost a result of the array".into()))?;
        latest.borrow_mut().add(record);
    }
    Ok(())
}
