//! Decides where the files that a source names come from.
//!
//! The workspace comes first, unless a step is named. For a step, the store comes first if it has all of the path, and
//! otherwise the sandbox does, since only a sandbox has the files that were not stored. Last come the other steps.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};

use super::code::view_of_upload;
use super::found::{Found, Item};
use super::listing::Lister;
use super::pattern::Pattern;
use super::source::{Pick, Source};
use super::stored::{self, StoredFiles, StoredStep};
use super::view::{Extent, Wanted};
use crate::access::protocol::{FilesQuery, LogQuery, Results, ResultsQuery, StoredTree};
use crate::access::{AccessError, AccessResult, ErrorKind, status_of};
use crate::connect::Gateway;
use crate::logs::Selection;
use gpujob_core::api::{Group, Indexes, JobStatus, Reason, Step, StepStatus, TaskRecord};
use gpujob_core::model::objects::JobObject;

const STEPS_AT_ONCE: usize = 2;
const SANDBOXES_AT_ONCE: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Only what is directly in a folder is wanted.
    List,
    Copy,
}

/// Why stored files may not be what the user expects.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Caveat {
    StoreOnly,
    Failed,
    LaterAttempt,
}

struct OfTask {
    found: Found,
    caveats: Vec<Caveat>,
}

pub struct Search<'a> {
    lister: &'a Lister<'a>,
    source: &'a Source,
    /// `None` if the job is deleted.
    job: Option<&'a JobObject>,
    /// Set if the wanted run is the latest of a job that exists. Only that run's sandboxes are known.
    status: Option<&'a JobStatus>,
    wanted: Wanted<'a>,
    purpose: Purpose,
}

/// Finds a path for a caller that does its own waiting, as a web page does: no agent is waited for, and `Found::waiting`
/// may be set. The path is no pattern. The caller must close `reader` if it has asked to read the files.
pub async fn browse(gateway: &Gateway, source: &Source, reader: &str, is_to_read: bool) -> AccessResult<Found> {
    let job = gateway.job_if_any(&source.job).await?;
    let lister = Lister::new(gateway, &source.job, Some(reader));
    let purpose = if is_to_read { Purpose::Copy } else { Purpose::List };
    Search::new(&lister, source, job.as_deref(), None, purpose)?.find().await
}

fn not_found(message: impl ToString) -> AccessError {
    ErrorKind::NotFound.error(message)
}

fn is_cached(step: &StepStatus) -> bool {
    step.has_reason(&[Reason::Cached])
}

fn describe(indexes: &Indexes) -> String {
    format!("{} {}", if indexes.count() == 1 { "index" } else { "indexes" }, String::from(indexes.clone()))
}

impl<'a> Search<'a> {
    pub fn new(
        lister: &'a Lister<'a>,
        source: &'a Source,
        job: Option<&'a JobObject>,
        pattern: Option<&'a Pattern>,
        purpose: Purpose,
    ) -> AccessResult<Self> {
        let mut status = job.map(status_of).transpose()?;
        if let (Some(latest), Some(run)) = (status, source.run) {
            if run > latest.run {
                return Err(not_found(format!("the job has no run {run}; its latest is {}", latest.run)));
            }
            status = status.filter(|status| status.run == run);
        }
        let wanted = Wanted { path: &source.path, pattern, is_recursive: purpose == Purpose::Copy };
        Ok(Self { lister, source, job, status, wanted, purpose })
    }

    pub async fn find(&self) -> AccessResult<Found> {
        if self.source.is_code {
            return self.find_in_code().await;
        }
        if !self.defaults_to_workspace() {
            return self.find_in_steps().await;
        }
        let error = if self.source.pick == Pick::Unnamed {
            let workspace = FilesQuery { run: self.source.run, ..FilesQuery::default() };
            match self.lister.find(&workspace, &self.wanted, true).await {
                Err(error) if error.kind == ErrorKind::NotFound => error,
                listed => return listed,
            }
        } else {
            ErrorKind::Invalid.error("all indexes share the workspace; for one's sandbox, add --step")
        };
        match self.find_in_steps().await {
            Ok(mut found) => {
                if error.kind == ErrorKind::NotFound {
                    found.notes.insert(0, format!("taken from the store, and not from the workspace: {error}"));
                }
                Ok(found)
            }
            Err(of_store) if of_store.kind == ErrorKind::NotFound => Err(error),
            Err(of_store) if of_store.kind == ErrorKind::Invalid => Err(of_store),
            Err(of_store) => Err(error.kind.error(format!("{error}; and {of_store}"))),
        }
    }

    fn has_workspace(&self) -> bool {
        self.job.is_some_and(|job| job.spec.as_ref().is_ok_and(|spec| spec.workspace.is_some()))
    }

    fn defaults_to_workspace(&self) -> bool {
        self.has_workspace() && self.source.step.is_none()
    }

    fn step_status(&self, name: &str) -> Option<&'a StepStatus> {
        self.status?.steps.iter().find(|step| step.name == name)
    }

    /// The present spec says nothing of an earlier run.
    fn declared(&self, name: &str) -> Option<&'a Step> {
        self.status?;
        self.job?.spec.as_ref().ok()?.steps.iter().find(|step| step.name == name)
    }

    fn gang_size(&self, name: &str) -> Option<u32> {
        self.declared(name)?.gang_size()
    }

    fn has_sandboxes(&self, name: &str) -> bool {
        !self.defaults_to_workspace() && self.step_status(name).is_some_and(|step| !is_cached(step))
    }

    fn is_running(&self, name: &str, index: u32) -> bool {
        let is_it = |task: &TaskRecord| task.is_live() && task.index.unwrap_or(0) == index;
        self.step_status(name).is_some_and(|step| step.tasks.iter().any(is_it))
    }

    async fn results(&self, step: Option<&str>) -> AccessResult<Results> {
        let query = ResultsQuery {
            uid: self.job.map(|job| job.job.uid.clone()),
            run: self.source.run,
            step: step.map(Into::into),
            index: self.source.pick.index(),
            first_only: self.source.pick == Pick::Unnamed,
            from_index: 0,
        };
        self.lister.gateway.results(&self.source.job, query).await
    }

    /// Returns the step that is named or is the default, and then the other steps that have run.
    async fn steps(&self) -> AccessResult<(String, Vec<String>)> {
        let mut steps = match self.status {
            Some(status) => {
                let have_run = status.steps.iter().filter(|step| step.attempts > 0 || is_cached(step));
                Vec::from_iter(have_run.map(|step| step.name.clone()))
            }
            None => match self.results(None).await {
                Err(error) if error.kind == ErrorKind::NotFound && self.job.is_none() => {
                    return Err(not_found(self.lister.gateway.kubernetes.no_such_job(&self.source.job)));
                }
                results => results?.steps,
            },
        };
        if steps.is_empty() {
            let why = if self.status.is_some() { "no such step has run" } else { "the store has nothing of that run" };
            return Err(not_found(why));
        }
        if let Some(named) = &self.source.step {
            if !steps.contains(named) {
                let which = if self.status.is_some() { "has run" } else { "is in the store" };
                return Err(not_found(format!("no such step {which}; there is {}", steps.join(", "))));
            }
            return Ok((named.clone(), Vec::new()));
        }
        let has_several_tasks = |name: &String| {
            self.step_status(name).is_some_and(|step| step.array_size.is_some()) || self.gang_size(name).is_some()
        };
        let mut position = steps.len() - 1;
        if self.source.pick.needs_several_tasks() {
            position = steps.iter().rposition(has_several_tasks).unwrap_or(position);
        }
        Ok((steps.remove(position), steps))
    }

    async fn stored_by(&self, step: &str) -> AccessResult<StoredStep> {
        let mut stored = match self.results(Some(step)).await {
            // The cluster has no server, or no store.
            Err(error) if error.kind == ErrorKind::NotFound => StoredStep::default(),
            results => stored::search(self.lister.gateway, &self.source.job, &results?, &self.wanted).await?,
        };
        stored.is_array |= self.step_status(step).is_some_and(|step| step.array_size.is_some());
        if !stored.is_array && self.source.pick.needs_several_tasks() && self.gang_size(step).is_none() {
            stored.files.clear();
        }
        // The row of a step with groups is that of its first member that is no helper.
        if self.source.pick != Pick::Unnamed
            && let Some(groups) = self.declared(step).and_then(|step| step.groups.as_ref())
            && let Some(files) = stored.files.remove(&0)
        {
            let helpers = groups.iter().take_while(|group| group.helper == Some(true));
            stored.files.insert(helpers.map(Group::count).fold(0, u32::saturating_add), files);
        }
        Ok(stored)
    }

    async fn find_in_steps(&self) -> AccessResult<Found> {
        let (step, others) = self.steps().await?;
        let is_array = self.step_status(&step).is_some_and(|step| step.array_size.is_some());
        let nothing_stored = || StoredStep { is_array, ..StoredStep::default() };
        let is_running = match self.source.pick {
            Pick::Index(index) => self.is_running(&step, index),
            Pick::Unnamed => !is_array && self.is_running(&step, 0),
            Pick::All => false,
        };
        // A store that fails must not keep a sandbox from being read.
        let mut store_error = None;
        let stored = if is_running {
            nothing_stored()
        } else {
            self.stored_by(&step).await.unwrap_or_else(|error| {
                store_error = Some(error);
                nothing_stored()
            })
        };
        let lacks_index = self.lacks_index(&step, &stored);
        let mut error = match self.find_in_step(&step, stored, is_running).await {
            Ok(found) => return lacks_index.map_or(Ok(found), Err),
            Err(error) => error,
        };
        if let Some(store_error) = &store_error {
            if !self.has_sandboxes(&step) {
                return Err(store_error.clone());
            }
        } else if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Unreachable)
            // The whole folder of one step is no stand-in for that of another.
            && !(self.source.path.is_empty() && self.has_sandboxes(&step))
            && !(is_running && error.kind == ErrorKind::Unreachable)
            && let Some(found) = self.find_in_other_steps(&step, &others).await?
        {
            return Ok(found);
        }
        if let Some(lacks_index) = lacks_index {
            return Err(lacks_index);
        }
        // An ended task's agent is waited for only now that nothing else has the files.
        if error.kind == ErrorKind::Unreachable && !is_running && self.source.pick != Pick::All {
            error = match self.find_in_step(&step, nothing_stored(), true).await {
                Err(error) => error,
                found => return found,
            };
        }
        Err(match store_error {
            Some(of_store) => error.kind.error(format!("{error}; and the store cannot be read: {of_store}")),
            None => error,
        })
    }

    /// The error for a copy of an array that does not say which indexes are meant.
    fn lacks_index(&self, step: &str, stored: &StoredStep) -> Option<AccessError> {
        if !stored.is_array || self.source.pick != Pick::Unnamed || self.purpose != Purpose::Copy {
            return None;
        }
        Some(
            ErrorKind::Invalid
                .error(format!("{step} is an array; add --index N for one index's files, or --all for each one's")),
        )
    }

    /// Looks only in the store. Gives `None` if no other step has stored the path.
    async fn find_in_other_steps(&self, last: &str, others: &[String]) -> AccessResult<Option<Found>> {
        let searches = Vec::from_iter(others.iter().map(|step| self.stored_by(step)));
        let outcomes: Vec<_> = stream::iter(searches).buffered(STEPS_AT_ONCE).collect().await;
        let mut holders = BTreeMap::new();
        for (step, stored) in others.iter().zip(outcomes) {
            let stored = stored?;
            let fits_pick = stored.is_array || self.source.pick == Pick::Unnamed;
            if fits_pick && !stored.files.is_empty() {
                holders.insert(step.as_str(), stored);
            }
        }
        if holders.len() > 1 {
            let names = Vec::from_iter(holders.into_keys()).join(", ");
            return Err(
                ErrorKind::Invalid.error(format!("several steps have stored it: {names}; name one with --step"))
            );
        }
        let Some((step, stored)) = holders.pop_first() else { return Ok(None) };
        if let Some(error) = self.lacks_index(step, &stored) {
            return Err(error);
        }
        let mut found = self.find_in_step(step, stored, false).await?;
        found.notes.insert(0, format!("found in the step {step}, and not in {last}"));
        Ok(Some(found))
    }

    async fn find_in_step(&self, step: &str, mut stored: StoredStep, waits_for_agent: bool) -> AccessResult<Found> {
        let index = match self.source.pick {
            Pick::All => return self.find_in_all_indexes(step, stored).await,
            Pick::Index(index) => index,
            Pick::Unnamed if self.purpose == Purpose::List && self.has_sandboxes(step) => 0,
            Pick::Unnamed => stored.indexes.first().copied().unwrap_or(0),
        };
        let task = FilesQuery { step: Some(step.into()), index: Some(index), ..FilesQuery::default() };
        let of_task = self.find_in_task(task, stored.files.remove(&index), waits_for_agent).await;
        let OfTask { mut found, caveats } = of_task.map_err(|error| match stored.refusals.remove(&index) {
            Some(refusal) if error.kind == ErrorKind::NotFound => refusal,
            _ => error,
        })?;
        let subject = if stored.is_array { format!("index {index} of {step}") } else { format!("the step {step}") };
        if stored.is_array && self.source.pick == Pick::Unnamed {
            found.notes.push(format!("this is {subject}; --index and --all show the others"));
        }
        found.notes.extend(caveats.into_iter().map(|caveat| self.explain(caveat, step, &subject)));
        Ok(found)
    }

    async fn find_in_task(
        &self,
        task: FilesQuery,
        stored: Option<StoredFiles>,
        waits_for_agent: bool,
    ) -> AccessResult<OfTask> {
        // With a workspace, a stored path is relative to that, so the same path in the sandbox is another file.
        let is_whole =
            stored.as_ref().is_some_and(|stored| stored.selected.extent == Extent::Whole) && !self.has_workspace();
        let step = task.step.as_deref().unwrap_or_default();
        if !is_whole && self.has_sandboxes(step) {
            match self.lister.find(&task, &self.wanted, waits_for_agent).await {
                Ok(found) => return Ok(OfTask { found, caveats: Vec::new() }),
                Err(error) if stored.is_none() || error.kind == ErrorKind::TooLarge => return Err(error),
                Err(_) => {}
            }
        }
        let missing = || not_found(format!("the step {step} has not stored such a file or folder"));
        let StoredFiles { selected, has_failed, has_later_attempt } = stored.ok_or_else(missing)?;
        let mut caveats = Vec::new();
        if selected.extent == Extent::Part {
            caveats.push(Caveat::StoreOnly);
        }
        if has_failed {
            caveats.push(Caveat::Failed);
        }
        if has_later_attempt {
            caveats.push(Caveat::LaterAttempt);
        }
        Ok(OfTask { found: selected.found, caveats })
    }

    fn explain(&self, caveat: Caveat, step: &str, subject: &str) -> String {
        match caveat {
            Caveat::StoreOnly => {
                let left_out = self.step_status(step).and_then(|step| step.results.as_ref()?.left_out.as_ref());
                let left_out = left_out.map(|clause| format!("; {clause}")).unwrap_or_default();
                format!(
                    "these files of {subject} come from the store only, which may not have all that was there{left_out}"
                )
            }
            Caveat::Failed => format!("warning: these files of {subject} are from an attempt that did not succeed"),
            Caveat::LaterAttempt => {
                format!(
                    "warning: these files of {subject} are from an earlier attempt; the last one has stored nothing"
                )
            }
        }
    }

    async fn find_in_all_indexes(&self, step: &str, mut stored: StoredStep) -> AccessResult<Found> {
        let mut indexes = std::mem::take(&mut stored.indexes);
        match (self.step_status(step), self.gang_size(step)) {
            (_, Some(size)) => indexes.extend(0..size),
            _ if !stored.is_array => return Err(not_found(format!("{step} is no array, so --all does not apply"))),
            (Some(status), None) => {
                indexes.extend(status.completed_indexes.iter().chain(status.failed_indexes.iter()));
                indexes.extend(status.tasks.iter().filter(|task| task.attempt > 0).filter_map(|task| task.index));
            }
            (None, None) => {}
        }
        let is_all_stored = indexes
            .iter()
            .all(|index| stored.files.get(index).is_some_and(|files| files.selected.extent == Extent::Whole));
        let launches = if is_all_stored { BTreeMap::new() } else { self.known_launches(step).await };
        let mut searches = Vec::new();
        for &index in &indexes {
            let launch = launches.get(&index).copied();
            let task = FilesQuery { step: Some(step.into()), index: Some(index), launch, ..FilesQuery::default() };
            searches.push((task, stored.files.remove(&index), self.is_running(step, index)));
        }
        let mut outcomes = stream::iter(searches)
            .map(|(task, stored, is_running)| self.find_in_task(task, stored, is_running))
            .buffered(SANDBOXES_AT_ONCE);

        let mut all = Found { items: vec![Item::folder(String::new(), 0)], ..Found::default() };
        let mut caveats: BTreeMap<Caveat, Indexes> = BTreeMap::new();
        let mut lacking = Indexes::default();
        let mut unreadable: BTreeMap<String, Indexes> = BTreeMap::new();
        let mut last_error = not_found(format!("no index of {step} has run"));
        for &index in &indexes {
            match outcomes.next().await {
                Some(Ok(of_task)) => {
                    all.add_index(index, of_task.found);
                    of_task.caveats.into_iter().for_each(|caveat| caveats.entry(caveat).or_default().insert(index));
                }
                Some(Err(error)) => {
                    let has_failed = self.step_status(step).is_some_and(|step| step.failed_indexes.contains(index));
                    let is_absent = error.kind == ErrorKind::NotFound && (has_failed || !self.has_sandboxes(step));
                    if is_absent || error.is_missing_file() {
                        lacking.insert(index);
                    } else {
                        unreadable.entry(error.message.clone()).or_default().insert(index);
                    }
                    last_error = error;
                }
                None => {}
            }
        }
        if all.items.len() == 1 {
            return Err(last_error);
        }
        if !lacking.is_empty() {
            all.notes.push(format!(
                "warning: left out {} of {step}, where there is no such file or folder",
                describe(&lacking)
            ));
        }
        for (caveat, indexes) in caveats {
            all.notes.push(self.explain(caveat, step, &format!("{} of {step}", describe(&indexes))));
        }
        all.problems.extend(unreadable.iter().map(|(why, indexes)| format!("{} of {step}: {why}", describe(indexes))));
        Ok(all)
    }

    /// The latest launch of each index, as far as one search finds it. The server looks for the others one by one.
    async fn known_launches(&self, step: &str) -> BTreeMap<u32, u64> {
        let query = LogQuery { step: Some(step.into()), ..LogQuery::default() };
        if self.has_sandboxes(step)
            && let Ok(list) = self.lister.gateway.tasks(&self.source.job, &query).await
        {
            let latest = Selection { step: Some(step.into()), ..Selection::default() }.pick(list.tasks, self.status);
            return latest.iter().filter_map(|task| Some((task.label.index?, task.label.launch))).collect();
        }
        BTreeMap::new()
    }

    async fn find_in_code(&self) -> AccessResult<Found> {
        if !self.lister.gateway.has_server() {
            return Err(ErrorKind::Failed.error("--code reads the store, which only the gpujob server does"));
        }
        let (upload, modified) = self.upload().await?;
        let view = view_of_upload(self.lister.gateway, &self.source.job, upload, modified).await?;
        let selected = view.select(&self.wanted)?;
        Ok(selected.ok_or_else(|| not_found("the upload has no such file or folder"))?.found)
    }

    /// Returns the upload that the step ran with, and a time for its files.
    async fn upload(&self) -> AccessResult<(StoredTree, i64)> {
        let named_by_job = |digest: Option<&String>| {
            let (job, digest) = (self.job?, digest?.parse().ok()?);
            Some((StoredTree { uid: job.job.uid.clone(), record: None, digest }, job.created.0.div_euclid(1000)))
        };
        let (step, others) = match self.steps().await {
            Err(error) if self.status.is_some() && self.source.step.is_none() => {
                return named_by_job(self.job.and_then(|job| job.spec.as_ref().ok()?.upload.as_ref())).ok_or(error);
            }
            steps => steps?,
        };
        if let Some(status) = self.step_status(&step) {
            let is_picked = |index: u32| self.source.pick.index().is_none_or(|picked| picked == index);
            let tasks =
                status.tasks.iter().filter(|task| status.array_size.is_none() || task.index.is_some_and(is_picked));
            let mut uploads = BTreeSet::from_iter(tasks.filter_map(|task| task.upload.as_ref()));
            let of_indexes = status.indexes_by_upload.iter().filter(|group| group.indexes.iter().any(is_picked));
            uploads.extend(of_indexes.filter_map(|group| group.upload.as_ref()));
            if uploads.len() > 1 {
                let several = format!("the indexes of {step} ran with different uploads; name one with --index");
                return Err(ErrorKind::Invalid.error(several));
            }
            if let Some(upload) = named_by_job(uploads.pop_first()) {
                return Ok(upload);
            }
        }
        // Only records name the uploads of a deleted job or an earlier run, and the last step may have none.
        let earlier_steps = if self.status.is_none() { &others[..] } else { &[] };
        for step in [&step].into_iter().chain(earlier_steps.iter().rev()) {
            let results = self.results(Some(step)).await?;
            for stored in &results.records {
                if let Some(digest) = stored.record.rows.iter().find_map(|row| row.upload) {
                    return Ok((
                        StoredTree { uid: results.uid.clone(), record: Some(stored.place.clone()), digest },
                        stored.written,
                    ));
                }
            }
        }
        Err(not_found(format!("there is no record of an upload that {step} ran with")))
    }
}
