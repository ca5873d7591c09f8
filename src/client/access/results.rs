//! Finds the rows that a job's steps have stored, whether the job exists or is deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, timeout};

use super::context::{Access, JobName, no_such_job, status_of};
use super::current::row_counts;
use super::error::{AccessResult, ErrorKind};
use super::logs::list_archive;
use super::protocol::{LogQuery, Results, ResultsQuery, StoredRecord};
use super::sandbox_files::REQUEST_TIME;
use gpujob_core::api::{JobStatus, StepStatus};
use gpujob_core::model::ids::{JobUid, is_dns_label};
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::results::Row;
use gpujob_core::model::task::TaskLabel;
use gpujob_edges::store::{ListedRecord, RecordScope, Space};

const RECORDS_AT_ONCE: usize = 32;
/// An answer ends after this many indexes' own records, or after reading them for this long.
const RECORDS_PER_ANSWER: usize = 10_000;
const READING_TIME: Duration = Duration::from_secs(15);

/// What decides whether the row with the highest launch is that of the latest attempt.
enum Judge<'a> {
    /// The latest run of a job that exists.
    Status { status: &'a JobStatus, step: &'a StepStatus },
    /// An earlier run, or a deleted job. This has the highest archived launch of each index, if the run is the last.
    Archive(BTreeMap<u32, u64>),
}

impl Judge<'_> {
    fn accepts(&self, index: Option<u32>, launch: u64, has_failed: bool) -> bool {
        match self {
            Self::Status { status, step } => row_counts(status, step, index, launch, has_failed),
            Self::Archive(_) => true,
        }
    }

    fn knows_later_attempt(&self, row: &Row) -> bool {
        let Self::Archive(launches) = self else { return false };
        launches.get(&row.index.unwrap_or(0)).is_some_and(|launch| *launch > row.launch)
    }
}

impl Access {
    pub(super) async fn space(&self, namespace: &str) -> AccessResult<Space> {
        let no_store =
            "the gpujob server has no store; whoever runs the cluster has to set --store (in Helm, store.url)";
        let store = self.settings.store.clone().ok_or_else(|| ErrorKind::NotFound.error(no_store))?;
        Ok(Space { store, namespace: namespace.into(), created: self.namespace_created(namespace).await?, quota: None })
    }

    pub async fn results(&self, name: &JobName, query: &ResultsQuery) -> AccessResult<Results> {
        if !query.uid.as_deref().into_iter().chain(query.step.as_deref()).all(is_dns_label) {
            return Err(ErrorKind::Invalid.error("step and uid have only lower-case letters, digits and dashes"));
        }
        let job = self.current_job(name).await?;
        let job = job.filter(|job| query.uid.as_ref().is_none_or(|uid| *uid == job.job.uid));
        let space = self.space(&name.namespace).await?;
        let results = async {
            match &job {
                Some(job) => results_of_existing_job(&space, job, query).await,
                None => results_of_deleted_job(&space, name, query).await,
            }
        };
        timeout(REQUEST_TIME, results).await.map_err(|_| ErrorKind::Failed.error("the store does not answer"))?
    }
}

async fn results_of_existing_job(space: &Space, job: &JobObject, query: &ResultsQuery) -> AccessResult<Results> {
    let status = status_of(job)?;
    let run = query.run.unwrap_or(status.run);
    let results = Results { uid: job.job.uid.clone(), run, ..Results::default() };
    let scope = RecordScope {
        job_name: &job.job.name,
        job_uid: Some(&job.job.uid),
        run: Some(run),
        step: query.step.as_deref(),
        index: None,
    };
    let Some(step_name) = &query.step else {
        return Ok(Results { steps: steps_by_last_launch(&space.records(&scope).await?, &[]), ..results });
    };
    let judge = match status.steps.iter().find(|step| step.name == *step_name) {
        _ if run != status.run => Judge::Archive(BTreeMap::new()),
        Some(step) if stores_something(job, step_name) => Judge::Status { status, step },
        _ => return Ok(results),
    };
    let listed = match query.index {
        Some(index) => {
            let own = space.records(&RecordScope { index: Some(Some(index)), ..scope }).await?;
            space.records(&RecordScope { index: Some(None), ..scope }).await?.into_iter().chain(own).collect()
        }
        None => space.records(&scope).await?,
    };
    read_rows(space, &listed, query, &judge, results).await
}

/// If the step stores nothing, then any record of its name is from before an edit.
fn stores_something(job: &JobObject, step_name: &str) -> bool {
    let Ok(spec) = &job.spec else { return true };
    spec.steps.iter().filter(|step| step.name == step_name).any(|step| {
        let has_artifacts = step.artifacts.as_ref().is_some_and(|artifacts| !artifacts.is_empty());
        let has_outputs = step.outputs.as_ref().is_some_and(|outputs| !outputs.is_empty());
        has_artifacts || step.save_changes.is_some() || step.cache == Some(true) || has_outputs && step.array.is_some()
    })
}

async fn results_of_deleted_job(space: &Space, name: &JobName, query: &ResultsQuery) -> AccessResult<Results> {
    let scope = RecordScope { job_name: &name.name, job_uid: query.uid.as_ref(), run: None, step: None, index: None };
    let mut listed = space.records(&scope).await?;
    let of_step = LogQuery { step: query.step.clone(), ..LogQuery::default() };
    let archived = list_archive(&space.store, name, query.uid.as_ref(), &of_step, space.created).await?;
    // The last job of this name may have stored only its output, and an earlier job's results must not pass for its own.
    let mut writes: Vec<(i64, &JobUid)> = listed.iter().map(|record| (record.written.0, &record.job.uid)).collect();
    writes.extend(archived.iter().map(|(uid, archived)| (archived.last_written, uid)));
    let uid = writes.into_iter().max().map(|(_, uid)| uid).or(query.uid.as_ref());
    let uid = uid.ok_or_else(|| no_such_job(name))?.clone();
    listed.retain(|record| record.job.uid == uid);
    let last_run = listed.iter().map(|record| record.place.run).max().unwrap_or(1);
    let run = query.run.unwrap_or(last_run);
    listed
        .retain(|record| record.place.run == run && query.step.as_ref().is_none_or(|step| *step == record.place.step));
    // Archived output does not say which run it is from, so it can be compared only with the last run's records.
    let tasks = match archived {
        Some((archived_uid, archived)) if archived_uid == uid && run == last_run => archived.tasks,
        _ => Vec::new(),
    };
    let results = Results { uid, run, ..Results::default() };
    if query.step.is_none() {
        return Ok(Results { steps: steps_by_last_launch(&listed, &tasks), ..results });
    }
    let mut launches = BTreeMap::new();
    for task in tasks.iter().filter(|task| task.is_work()) {
        let highest = launches.entry(task.index.unwrap_or(0)).or_default();
        *highest = task.launch.max(*highest);
    }
    read_rows(space, &listed, query, &Judge::Archive(launches), results).await
}

fn steps_by_last_launch(records: &[ListedRecord], tasks: &[TaskLabel]) -> Vec<String> {
    let mut launches = Vec::from_iter(records.iter().map(|record| (record.place.launch, &record.place.step)));
    launches.extend(tasks.iter().map(|task| (task.launch, &task.step)));
    launches.sort();
    let mut seen = BTreeSet::new();
    let mut steps =
        Vec::from_iter(launches.iter().rev().filter(|(_, step)| seen.insert(*step)).map(|(_, step)| step.to_string()));
    steps.reverse();
    steps
}

/// `listed` are the records of one step in one run.
async fn read_rows(
    space: &Space,
    listed: &[ListedRecord],
    query: &ResultsQuery,
    judge: &Judge<'_>,
    mut results: Results,
) -> AccessResult<Results> {
    let is_wanted = |index: Option<u32>| {
        index.is_none_or(|index| index >= query.from_index && query.index.is_none_or(|wanted| wanted == index))
    };
    let mut latest: BTreeMap<Option<u32>, &ListedRecord> = BTreeMap::new();
    for record in listed.iter().filter(|record| is_wanted(record.place.index)) {
        if latest.get(&record.place.index).is_none_or(|known| known.place.launch < record.place.launch) {
            latest.insert(record.place.index, record);
        }
    }
    let mut whole = match latest.remove(&None) {
        Some(listed) => read_record(space, listed).await?,
        None => None,
    };
    let whole_launch = whole.as_ref().map_or(0, |whole| whole.place.launch);
    if let Some(whole) = &mut whole {
        let is_replaced = |row: &Row| match row.index {
            Some(_) => latest.get(&row.index).is_some_and(|own| own.place.launch > row.launch),
            // An edit has made the step an array.
            None => latest.values().any(|own| own.place.launch > row.launch),
        };
        let has_failed = whole.record.has_failed;
        whole.record.rows.retain(|row| is_wanted(row.index) && !is_replaced(row));
        let covered = BTreeSet::from_iter(whole.record.rows.iter().map(|row| row.index));
        latest.retain(|index, _| !covered.contains(index) && !covered.contains(&None));
        whole.record.rows.retain(|row| judge.accepts(row.index, row.launch, has_failed));
        if query.first_only {
            whole.record.rows.truncate(1);
        }
    }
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
            matches!(judge, Judge::Archive(_)) && own.place.launch < whole_launch && !own.record.has_failed;
        if !is_outdated && judge.accepts(own.place.index, own.place.launch, own.record.has_failed) {
            results.records.push(own);
            if query.first_only {
                break;
            }
        }
    }
    let has_first_row = query.first_only && !results.records.is_empty();
    results.next_index = if has_first_row { None } else { unread.next().copied() };
    if let Some(mut whole) = whole {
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
    for stored in &mut results.records {
        stored.has_later_attempt = stored.record.rows.iter().any(|row| judge.knows_later_attempt(row));
    }
    Ok(results)
}

async fn read_record(space: &Space, listed: &ListedRecord) -> AccessResult<Option<StoredRecord>> {
    let record = space.record(&listed.job, &listed.place).await?;
    let written = listed.written.0.div_euclid(1000);
    Ok(record.map(|record| StoredRecord { place: listed.place.clone(), written, record, has_later_attempt: false }))
}
