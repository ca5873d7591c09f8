//! Reads the rows that count, from the records of one step in one run.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::current::{HitCandidate, row_counts};
use super::error::AccessResult;
use super::history::StepHistory;
use super::protocol::{Results, ResultsQuery, StoredRecord};
use super::record_file::RecordFile;
use gpujob_core::api::{JobStatus, StepStatus};
use gpujob_core::model::results::{Record, Row};
use gpujob_edges::store::{ListedRecord, Space};

const RECORDS_AT_ONCE: usize = 32;
/// An answer ends after this many indexes' own records, or after reading them for this long.
const RECORDS_PER_ANSWER: usize = 10_000;
const READING_TIME: Duration = Duration::from_secs(15);
/// An answer also ends after this many rows of a whole array's record. A row takes about 1.5 kB of memory.
const ROWS_PER_ANSWER: usize = 10_000;

/// What decides whether the row with the highest launch is that of the latest attempt.
pub enum Judge<'a> {
    /// The latest run of a job that exists.
    Status { status: &'a JobStatus, step: &'a StepStatus },
    /// An earlier run, or a deleted job.
    History(&'a StepHistory),
}

impl Judge<'_> {
    fn accepts(&self, index: Option<u32>, launch: u64, has_failed: bool) -> bool {
        match self {
            Self::Status { status, step } => row_counts(status, step, index, launch, has_failed),
            Self::History(_) => true,
        }
    }
}

impl ResultsQuery {
    fn wants(&self, index: Option<u32>) -> bool {
        index.is_none_or(|index| index >= self.from_index && self.index.is_none_or(|wanted| wanted == index))
    }
}

/// The rows that one answer takes from a record without an index.
struct Page<'a> {
    query: &'a ResultsQuery,
    rows: Vec<Row>,
    /// The first index that the answer has no room for.
    end: Option<u32>,
}

impl<'a> Page<'a> {
    fn new(query: &'a ResultsQuery) -> Self {
        Self { query, rows: Vec::new(), end: None }
    }

    fn add(&mut self, row: Row) {
        if self.rows.len() < if self.query.first_only { 1 } else { ROWS_PER_ANSWER } {
            self.rows.push(row);
        } else {
            self.end = row.index;
        }
    }
}

fn stored(listed: &ListedRecord, record: Record) -> StoredRecord {
    StoredRecord { place: listed.place.clone(), written: listed.written.unix_seconds(), record, later_attempt: None }
}

/// A cached step has only the rows of its hit, whatever else the step has stored before or since.
pub async fn read_rows_of_hit(
    space: &Space,
    listed: &[ListedRecord],
    query: &ResultsQuery,
    step: &StepStatus,
    mut results: Results,
) -> AccessResult<Results> {
    let mut candidates = Vec::from_iter(listed.iter().filter(|record| record.place.index.is_none()));
    candidates.sort_by_key(|record| Reverse(record.place.launch));
    for listed in candidates {
        let Some(json) = space.record_json(&listed.job, &listed.place).await? else { continue };
        let file = RecordFile::parse(&json)?;
        let first = file.with_rows(file.rows().take(1).collect::<AccessResult<_>>()?);
        if !(HitCandidate { launch: listed.place.launch, row_count: file.row_count(), first }).is_hit_of(step) {
            continue;
        }
        let mut page = Page::new(query);
        for row in file.rows() {
            let row = row?;
            if query.wants(row.index) {
                page.add(row);
            }
            if page.end.is_some() {
                break;
            }
        }
        results.next_index = if query.first_only { None } else { page.end };
        if !page.rows.is_empty() {
            results.records.push(stored(listed, file.with_rows(page.rows)));
        }
        break;
    }
    Ok(results)
}

/// The latest record of each index. `None` stands for the record that has no index.
type Latest<'a> = BTreeMap<Option<u32>, &'a ListedRecord>;

struct Whole {
    stored: StoredRecord,
    /// As in `Page`.
    end: Option<u32>,
}

/// Also removes from `own_records` those that this answer does not need.
async fn read_whole(
    space: &Space,
    listed: &ListedRecord,
    own_records: &mut Latest<'_>,
    query: &ResultsQuery,
    judge: &Judge<'_>,
) -> AccessResult<Option<Whole>> {
    let Some(json) = space.record_json(&listed.job, &listed.place).await? else { return Ok(None) };
    let file = RecordFile::parse(&json)?;
    let mut page = Page::new(query);
    let mut covered = BTreeSet::new();
    for row in file.rows() {
        let row = row?;
        let is_replaced = match row.index {
            Some(_) => own_records.get(&row.index).is_some_and(|own| own.place.launch > row.launch),
            // An edit has made the step an array.
            None => own_records.values().any(|own| own.place.launch > row.launch),
        };
        if !query.wants(row.index) || is_replaced {
            continue;
        }
        covered.insert(row.index);
        if judge.accepts(row.index, row.launch, file.has_failed) {
            page.add(row);
        }
        if page.end.is_some() {
            break;
        }
    }
    let Page { rows, end, .. } = page;
    own_records
        .retain(|index, _| !covered.contains(index) && !covered.contains(&None) && (end.is_none() || *index < end));
    Ok(Some(Whole { stored: stored(listed, file.with_rows(rows)), end }))
}

pub async fn read_rows(
    space: &Space,
    listed: &[ListedRecord],
    query: &ResultsQuery,
    judge: &Judge<'_>,
    mut results: Results,
) -> AccessResult<Results> {
    let mut latest = Latest::new();
    for record in listed.iter().filter(|record| query.wants(record.place.index)) {
        if latest.get(&record.place.index).is_none_or(|known| known.place.launch < record.place.launch) {
            latest.insert(record.place.index, record);
        }
    }
    let whole = match latest.remove(&None) {
        Some(listed) => read_whole(space, listed, &mut latest, query, judge).await?,
        None => None,
    };
    let whole_launch = whole.as_ref().map_or(0, |whole| whole.stored.place.launch);
    latest.retain(|index, own| [false, true].iter().any(|failed| judge.accepts(*index, own.place.launch, *failed)));

    let start = Instant::now();
    let reads = Vec::from_iter(latest.values().take(RECORDS_PER_ANSWER).map(|listed| read_record(space, listed)));
    let mut reads = stream::iter(reads).buffered(if query.first_only { 1 } else { RECORDS_AT_ONCE });
    let mut unread = latest.keys().flatten();
    while start.elapsed() < READING_TIME
        && let Some(own) = reads.try_next().await?
    {
        unread.next();
        let Some(own) = own else { continue };
        // A success from before the array was gathered, and not gathered with it, is from before an edit.
        let is_outdated =
            matches!(judge, Judge::History(_)) && own.place.launch < whole_launch && !own.record.has_failed;
        if !is_outdated && judge.accepts(own.place.index, own.place.launch, own.record.has_failed) {
            results.records.push(own);
            if query.first_only {
                break;
            }
        }
    }
    let has_first_row = query.first_only && !results.records.is_empty();
    results.next_index = if has_first_row { None } else { unread.next().copied() };
    if let Some(Whole { stored: mut whole, end: end_of_page }) = whole {
        results.next_index = results.next_index.or(if query.first_only { None } else { end_of_page });
        let end = if has_first_row { results.records[0].place.index } else { results.next_index };
        whole.record.rows.retain(|row| end.is_none() || row.index < end);
        if !whole.record.rows.is_empty() {
            if query.first_only {
                results.records.clear();
                results.next_index = None;
            }
            results.records.push(whole);
        }
    }
    if let Judge::History(history) = judge {
        for StoredRecord { place, record, later_attempt, .. } in &mut results.records {
            *later_attempt =
                record.rows.iter().find_map(|row| history.later_attempt(&place.step, row.index, row.launch));
        }
    }
    Ok(results)
}

async fn read_record(space: &Space, listed: &ListedRecord) -> AccessResult<Option<StoredRecord>> {
    Ok(space.record(&listed.job, &listed.place).await?.map(|record| stored(listed, record)))
}
