//! The records of what steps have made.

use std::future::ready;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;

use super::handle::Space;
use crate::store::error::StoreError;
use crate::store::pins::Pin;
use crate::store::requests::Listed;
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::python;
use gpujob_core::model::results::{CacheKey, Record, RecordPlace};
use gpujob_core::model::time::Moment;

/// Takes the place of the index in the key of a record that has no index.
const NO_INDEX: &str = "-";

/// A record as a listing shows it.
pub struct ListedRecord {
    pub job: JobRef,
    pub place: RecordPlace,
    pub written: Moment,
}

/// Which records to list. An optional field counts only if all the fields before it are set.
pub struct RecordScope<'a> {
    pub job_name: &'a str,
    pub job_uid: Option<&'a JobUid>,
    pub run: Option<u32>,
    pub step: Option<&'a str>,
    /// `Some(None)` is for the records that have no index.
    pub index: Option<Option<u32>>,
}

impl RecordScope<'_> {
    pub(super) fn prefix(&self, namespace: &str) -> Path {
        let run = self.run.map(|run| run.to_string());
        let index = self.index.map(|index| index.map_or(NO_INDEX.into(), |index| index.to_string()));
        let narrower = [self.job_uid.map(JobUid::as_str), run.as_deref(), self.step, index.as_deref()];
        Path::from_iter(
            ["records", namespace, self.job_name].into_iter().chain(narrower.into_iter().map_while(|part| part)),
        )
    }
}

impl ListedRecord {
    /// Gives `None` for a key that gpujob did not write.
    pub(super) fn of(object: &Listed) -> Option<Self> {
        let parts: Vec<&str> = object.key.as_ref().split('/').collect();
        let ["records", namespace, name, uid, run, step, index, launch] = parts[..] else { return None };
        let place = RecordPlace {
            run: run.parse().ok()?,
            step: step.into(),
            index: index.parse().ok(),
            launch: launch.parse().ok()?,
        };
        let job = JobRef { uid: uid.into(), namespace: namespace.into(), name: name.into() };
        Some(Self { job, place, written: object.head.written })
    }
}

impl Space {
    pub(super) fn record_key(&self, job: &JobRef, place: &RecordPlace) -> Path {
        let scope = RecordScope {
            job_name: &job.name,
            job_uid: Some(&job.uid),
            run: Some(place.run),
            step: Some(&place.step),
            index: Some(place.index),
        };
        scope.prefix(&self.namespace).join(place.launch.to_string())
    }

    /// Stores the record only if all its artifacts and changes are whole, and so that no collection can take them from
    /// then on. Returns whether they were whole. With `cache_key`, the record also enters the cache, and is the last run.
    pub async fn put_record(
        &self,
        job: &JobRef,
        place: &RecordPlace,
        record: &Record,
        cache_key: Option<&CacheKey>,
    ) -> Result<bool, StoreError> {
        let of_rows = record.rows.iter().flat_map(|row| row.artifacts.values().chain(&row.changes));
        let reach = self.reach(of_rows.chain(record.artifacts.values()).copied().collect()).await?;
        if reach.lacks_tree {
            return Ok(false);
        }
        let mut pin = None;
        let mut digests = reach.digests();
        digests.extend(record.digests());
        if !digests.is_empty() {
            let new_pin = Pin::new(&self.store, &self.namespace, &digests).await?;
            if !self.is_whole(&reach).await? {
                new_pin.release().await;
                return Ok(false);
            }
            new_pin.check()?;
            pin = Some(new_pin);
        }
        self.put_json(&self.record_key(job, place), record).await?;
        if let Some(key) = cache_key {
            self.put_in_cache(job, &place.step, key, record).await?;
        }
        if let Some(pin) = pin {
            pin.release().await;
        }
        Ok(true)
    }

    /// The records are in no particular order. Those of Python environments are left out, since they are no results.
    pub async fn records(&self, scope: &RecordScope<'_>) -> Result<Vec<ListedRecord>, StoreError> {
        let listed = self.store.list(scope.prefix(&self.namespace)).try_filter(|object| ready(self.owns(&object.head)));
        let records = listed.try_filter_map(|object| ready(Ok(ListedRecord::of(&object))));
        records.try_filter(|record| ready(!python::is_record_step(&record.place.step))).try_collect().await
    }

    pub async fn record(&self, job: &JobRef, place: &RecordPlace) -> Result<Option<Record>, StoreError> {
        self.get_json(&self.record_key(job, place)).await
    }

    /// For a caller that needs only some of a large record's rows.
    pub async fn record_json(&self, job: &JobRef, place: &RecordPlace) -> Result<Option<Bytes>, StoreError> {
        self.get_undecoded(&self.record_key(job, place)).await
    }
}
