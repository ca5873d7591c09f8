//! Makes records: of one task, of a whole array from the rows of its indexes, and of a hit in the cache.

use std::collections::BTreeMap;

use crate::api::Indexes;
use crate::model::digest::ContentDigest;
use crate::model::results::{CacheEntry, MAX_BYTES_OF_LINES, Record, RecordPlace, Row};
use crate::model::store_requests::{Gather, StoreAnswer, StoreFailure};
use gpujob_contract::tree::{Entry, Kind, compare_paths};

/// The record of a task that has succeeded. `row` has what the task has left.
pub fn of_task(place: &RecordPlace, paths: &BTreeMap<String, String>, row: Row) -> Record {
    let artifacts = if place.index.is_none() { row.artifacts.clone() } else { BTreeMap::new() };
    let rows = vec![Row { index: place.index, launch: place.launch, ..row }];
    Record { rows, artifacts, paths: paths.clone(), has_failed: false }
}

pub fn of_failed_task(place: &RecordPlace, changes: Option<ContentDigest>, upload: Option<ContentDigest>) -> Record {
    let row = Row { index: place.index, launch: place.launch, changes, upload, ..Row::default() };
    Record { rows: vec![row], has_failed: true, ..Record::default() }
}

/// What to store for a hit, and what to answer once that record is stored.
pub struct Hit {
    pub record: Record,
    pub answer: StoreAnswer,
}

impl Hit {
    /// Every row gets `launch`, so that the hit counts over the step's earlier rows.
    pub fn new(CacheEntry { job, step, mut record }: CacheEntry, launch: u64) -> Self {
        for row in &mut record.rows {
            row.launch = launch;
        }
        let outputs = match &record.rows[..] {
            [row] if row.index.is_none() => row.outputs.clone(),
            _ => BTreeMap::new(),
        };
        Self { answer: StoreAnswer::Hit { job, step, artifacts: record.artifacts.clone(), outputs }, record }
    }
}

/// Collects the row of the highest launch for each wanted index, from a step's records in any order.
pub struct LatestRows {
    wanted: Indexes,
    /// As in `Gather`.
    last_launch: u64,
    rows: BTreeMap<u32, Row>,
    value_bytes: usize,
}

impl LatestRows {
    pub fn new(wanted: Indexes, last_launch: u64) -> Self {
        Self { wanted, last_launch, rows: BTreeMap::new(), value_bytes: 0 }
    }

    /// Whether the record at `place` has to be read. No row has a higher launch than its record's place.
    pub fn could_change(&self, place: &RecordPlace) -> bool {
        match place.index {
            Some(index) => self.takes(index, place.launch),
            None => self.wanted.iter().any(|index| self.takes(index, place.launch)),
        }
    }

    fn takes(&self, index: u32, launch: u64) -> bool {
        launch <= self.last_launch
            && self.wanted.contains(index)
            && self.rows.get(&index).is_none_or(|known| known.launch < launch)
    }

    pub fn add(&mut self, record: Record) {
        if record.has_failed {
            return;
        }
        let value_bytes = |row: &Row| row.value.as_ref().map_or(0, String::len);
        for mut row in record.rows {
            let Some(index) = row.index else { continue };
            if !self.takes(index, row.launch) {
                continue;
            }
            self.value_bytes -= self.rows.get(&index).map_or(0, value_bytes);
            // Values past this limit are dropped, since only indexes that forge their values can reach the limit.
            if (self.value_bytes + value_bytes(&row)) as u64 > MAX_BYTES_OF_LINES {
                row.value = None;
            }
            self.value_bytes += value_bytes(&row);
            self.rows.insert(index, row);
        }
    }

    pub fn row(&self, index: u32) -> Option<&Row> {
        self.rows.get(&index)
    }

    /// Fails with `Gone` if a wanted index has no row.
    pub fn into_whole(self, gather: &Gather) -> Result<Whole, StoreFailure> {
        if let Some(index) = self.wanted.iter().find(|index| !self.rows.contains_key(index)) {
            return Err(StoreFailure::Gone(format!("the store has no result of index {index}")));
        }
        let launch = self.rows.values().map(|row| row.launch).max().unwrap_or(0);
        Ok(Whole {
            place: RecordPlace { run: gather.run, step: gather.step.clone(), index: None, launch },
            record: Record {
                rows: self.rows.into_values().collect(),
                paths: gather.paths.clone(),
                ..Record::default()
            },
        })
    }
}

/// The record of a whole array. The caller stores a tree of `entries` for each artifact, and adds the trees' digests to
/// `record.artifacts`.
pub struct Whole {
    pub place: RecordPlace,
    pub record: Record,
}

impl Whole {
    /// The listing of the artifact's `Shape::Indexes` tree.
    pub fn entries(&self, artifact: &str) -> Result<Vec<Entry>, StoreFailure> {
        let mut entries = Vec::new();
        for row in &self.record.rows {
            let index = row.index.unwrap_or_default();
            let Some(digest) = row.artifacts.get(artifact) else {
                return Err(StoreFailure::Gone(format!("the store has no artifact {artifact} of index {index}")));
            };
            entries.push(Entry { path: index.to_string().into(), kind: Kind::Tree(*digest) });
        }
        entries.sort_by(|one, other| compare_paths(&one.path, &other.path));
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_contract::tree::{Shape, decode_listing, encode_listing};

    fn place(index: Option<u32>, launch: u64) -> RecordPlace {
        RecordPlace { run: 1, step: "train".into(), index, launch }
    }

    fn saved(index: Option<u32>, launch: u64) -> Record {
        let artifacts = [("model".into(), ContentDigest::of(&launch.to_le_bytes()))].into();
        let row = Row { artifacts, outputs: [("loss".into(), "0.5".into())].into(), ..Row::default() };
        of_task(&place(index, launch), &BTreeMap::new(), row)
    }

    fn whole_of(wanted: Indexes, records: impl IntoIterator<Item = Record>) -> Result<Whole, StoreFailure> {
        let mut latest = LatestRows::new(wanted.clone(), u64::MAX);
        records.into_iter().for_each(|record| latest.add(record));
        let paths = [("model".into(), "model.pt".into())].into();
        latest.into_whole(&Gather {
            run: 1,
            step: "train".into(),
            indexes: wanted,
            last_launch: u64::MAX,
            paths,
            cache_key: None,
        })
    }

    #[test]
    fn only_a_step_that_is_no_array_has_artifacts_of_its_own() {
        assert_eq!(saved(None, 1).artifacts.len(), 1);
        assert_eq!(saved(Some(0), 1).artifacts.len(), 0);
    }

    #[test]
    fn a_whole_has_the_latest_success_of_each_wanted_index() {
        let earlier = whole_of(Indexes::below(3), (0..3).map(|index| saved(Some(index), index.into()))).unwrap();
        let failed = of_failed_task(&place(Some(0), 9), None, None);
        let records = [saved(Some(1), 7), earlier.record, failed, saved(None, 8), saved(Some(2), 10)];
        let whole = whole_of(Indexes::below(2), records).unwrap();
        assert_eq!(Vec::from_iter(whole.record.rows.iter().map(|row| row.launch)), [0, 7]);
        assert_eq!(whole.place, place(None, 7));
        assert_eq!(whole_of(Indexes::default(), []).unwrap().place, place(None, 0));
    }

    #[test]
    fn a_missing_index_or_artifact_is_gone() {
        let records = [saved(Some(0), 1), of_failed_task(&place(Some(1), 2), None, None)];
        let gone = |what: &str| Some(StoreFailure::Gone(format!("the store has no {what}")));
        assert_eq!(whole_of(Indexes::below(2), records.clone()).err(), gone("result of index 1"));
        assert_eq!(
            whole_of(Indexes::below(1), records).unwrap().entries("plot").err(),
            gone("artifact plot of index 0")
        );
    }

    #[test]
    fn the_entries_of_a_whole_are_a_valid_listing() {
        let whole = whole_of(Indexes::below(12), (0..12).map(|index| saved(Some(index), 1))).unwrap();
        let entries = whole.entries("model").unwrap();
        assert_eq!(entries[2].path, b"10");
        assert_eq!(decode_listing(&encode_listing(&entries), Shape::Indexes), Ok(entries));
    }

    #[test]
    fn a_record_is_read_only_if_it_could_have_a_later_row() {
        let mut latest = LatestRows::new(Indexes::below(2), 8);
        latest.add(saved(Some(0), 5));
        latest.add(saved(Some(1), 3));
        for (index, launch, is_read) in [
            (Some(0), 5, false),
            (Some(0), 6, true),
            (Some(2), 7, false),
            (Some(0), 9, false),
            (None, 9, false),
            (None, 3, false),
            (None, 4, true),
        ] {
            assert_eq!(latest.could_change(&place(index, launch)), is_read, "{index:?} {launch}");
        }
    }

    #[test]
    fn forged_values_cannot_make_a_whole_of_any_size() {
        let forged = |index| {
            let row = Row { value: Some("x".repeat(6 << 20)), ..Row::default() };
            of_task(&place(Some(index), 1), &BTreeMap::new(), row)
        };
        let whole = whole_of(Indexes::below(4), (0..4).map(forged)).unwrap();
        assert_eq!(whole.record.rows.iter().filter(|row| row.value.is_some()).count(), 2);
    }

    #[test]
    fn a_hit_takes_the_new_launch_and_only_a_step_that_is_no_array_has_outputs() {
        for (index, output_count) in [(None, 1), (Some(0), 0)] {
            let hit = Hit::new(CacheEntry { job: "first".into(), step: "train".into(), record: saved(index, 9) }, 2);
            assert_eq!(hit.record.rows[0].launch, 2);
            assert!(matches!(hit.answer, StoreAnswer::Hit { outputs, .. } if outputs.len() == output_count));
        }
    }
}
