//! Finds the rows that a job's steps have stored, whether the job exists or is deleted.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::timeout;

use super::context::{Access, JobName, no_such_job, status_of};
use super::error::{AccessResult, ErrorKind};
use super::history::{History, StepHistory, Successes};
use super::logs::list_archive;
use super::protocol::{LogQuery, Results, ResultsQuery};
use super::record_file::RecordFile;
use super::rows::{Judge, read_rows, read_rows_of_hit};
use super::sandbox_files::REQUEST_TIME;
use gpujob_core::api::{Indexes, Reason};
use gpujob_core::model::ids::{JobRef, JobUid, is_dns_label};
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::results::RecordPlace;
use gpujob_core::model::task::TaskLabel;
use gpujob_edges::store::{ListedRecord, RecordScope, Space};

const OWN_RECORDS_AT_ONCE: usize = 16;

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
                Some(job) => results_of_existing_job(&space, name, job, query).await,
                None => results_without_status(&space, name, query, None).await,
            }
        };
        timeout(REQUEST_TIME, results).await.map_err(|_| ErrorKind::Failed.error("the store does not answer"))?
    }
}

async fn results_of_existing_job(
    space: &Space,
    name: &JobName,
    job: &JobObject,
    query: &ResultsQuery,
) -> AccessResult<Results> {
    let status = status_of(job)?;
    let run = query.run.unwrap_or(status.run);
    if run != status.run {
        let query = ResultsQuery { uid: Some(job.job.uid.clone()), ..query.clone() };
        return results_without_status(space, name, &query, Some(status.run)).await;
    }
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
    let step = match status.steps.iter().find(|step| step.name == *step_name) {
        Some(step) if stores_something(job, step_name) => step,
        _ => return Ok(results),
    };
    if step.has_reason(&[Reason::Cached]) {
        let listed = space.records(&RecordScope { index: Some(None), ..scope }).await?;
        return read_rows_of_hit(space, &listed, query, step, results).await;
    }
    let listed = match query.index {
        Some(index) => {
            let own = space.records(&RecordScope { index: Some(Some(index)), ..scope }).await?;
            space.records(&RecordScope { index: Some(None), ..scope }).await?.into_iter().chain(own).collect()
        }
        None => space.records(&scope).await?,
    };
    read_rows(space, &listed, query, &Judge::Status { status, step }, results).await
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

/// For a deleted job, or else for a run before `latest_run`.
async fn results_without_status(
    space: &Space,
    name: &JobName,
    query: &ResultsQuery,
    latest_run: Option<u32>,
) -> AccessResult<Results> {
    let scope = RecordScope { job_name: &name.name, job_uid: query.uid.as_ref(), run: None, step: None, index: None };
    let mut listed = space.records(&scope).await?;
    let archived = list_archive(&space.store, name, query.uid.as_ref(), &LogQuery::default(), space.created).await?;
    // The last job of this name may have stored only its output, and an earlier job's results must not pass for its own.
    let mut writes: Vec<(i64, &JobUid)> = listed.iter().map(|record| (record.written.0, &record.job.uid)).collect();
    writes.extend(archived.iter().map(|(uid, archived)| (archived.last_written, uid)));
    let uid = writes.into_iter().max().map(|(_, uid)| uid).or(query.uid.as_ref());
    let uid = uid.ok_or_else(|| no_such_job(name))?.clone();
    listed.retain(|record| record.job.uid == uid);
    let last_run = listed.iter().map(|record| record.place.run).max().unwrap_or(1);
    let run = query.run.unwrap_or(last_run);
    let tasks = match archived {
        Some((archived_uid, archived)) if archived_uid == uid => archived.tasks,
        _ => Vec::new(),
    };
    let results = Results { uid: uid.clone(), run, ..Results::default() };
    let Some(step) = &query.step else {
        listed.retain(|record| record.place.run == run);
        // Archived output does not say which run it is from, so it counts only for the last.
        let tasks = if run == latest_run.unwrap_or(last_run) { &tasks[..] } else { &[] };
        return Ok(Results { steps: steps_by_last_launch(&listed, tasks), ..results });
    };
    let job = JobRef { uid, namespace: name.namespace.clone(), name: name.name.clone() };
    let history = History::new(listed.iter().map(|record| &record.place), &tasks, run, latest_run);
    let history = history_of_step(space, &job, history, step).await?;
    drop(tasks);
    listed.retain(|ListedRecord { place, .. }| {
        place.run == run && place.step == *step && place.launch >= history.first_launch_that_counts
    });
    let results = Results { last_index: history.last_index, ..results };
    read_rows(space, &listed, query, &Judge::History(&history), results).await
}

async fn history_of_step(space: &Space, job: &JobRef, history: History<'_>, step: &str) -> AccessResult<StepHistory> {
    let mut successes = Successes::new();
    loop {
        let unread = match history.of_step(step, &successes) {
            Ok(of_step) => return Ok(of_step),
            Err(unread) => unread,
        };
        // The record of a whole array can be large.
        let at_once = if unread.iter().all(|place| place.index.is_some()) { OWN_RECORDS_AT_ONCE } else { 1 };
        let reads = Vec::from_iter(unread.iter().map(|place| succeeded_indexes(space, job, place)));
        let indexes: Vec<Indexes> = stream::iter(reads).buffered(at_once).try_collect().await?;
        successes.extend(unread.into_iter().cloned().zip(indexes));
    }
}

async fn succeeded_indexes(space: &Space, job: &JobRef, place: &RecordPlace) -> AccessResult<Indexes> {
    let Some(json) = space.record_json(job, place).await? else { return Ok(Indexes::default()) };
    let file = RecordFile::parse(&json)?;
    if file.has_failed {
        return Ok(Indexes::default());
    }
    file.rows().map(|row| Ok(row?.index.unwrap_or(0))).collect()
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
