//! Reads the selected output of a job to its end, whether the job runs, has ended or is only in the archive.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::file::JobOutput;
use super::follower::{Follower, Sink};
use super::form::Form;
use super::selection::Selection;
use crate::access::protocol::{FoundTask, TaskList};
use crate::access::status_of;
use crate::connect::{Gateway, Kubernetes};
use crate::events::Outage;
use gpujob_core::api::{GpuJobSpec, JobStatus, MAX_INDEXES, Reason, Step, StepStatus};
use gpujob_core::model::objects::JobObject;
use gpujob_edges::kubernetes::{ClusterError, reads};

const POLL_PERIOD: Duration = Duration::from_millis(500);
/// Holds following to about 50 requests a second, however wide the array is.
const PAUSE_PER_TASK: Duration = Duration::from_millis(20);

pub struct Request {
    pub job: String,
    pub selection: Selection,
    pub form: Form,
    /// Each line starts with the time of its first byte.
    pub has_timestamps: bool,
    /// Each task that has been launched already is read from this many lines before its end.
    pub tail: Option<usize>,
    /// Goes on through retries and later steps, until no selected task can come.
    pub follows: bool,
}

/// `job` is `None` if the job was deleted. If some output is unreadable, passes on the rest and then fails.
pub async fn read(gateway: Gateway, job: Option<Box<JobObject>>, request: &Request, sink: Sink<'_>) -> Result<()> {
    let gateway = Arc::new(if request.follows { gateway.with_patience(Duration::MAX) } else { gateway });
    let Some(mut job) = job else { return read_archived(gateway, request, sink).await };
    if let Ok(spec) = &job.spec {
        check_step_and_index(request, spec)?;
    }
    let output = JobOutput { gateway: gateway.clone(), name: request.job.clone(), uid: job.job.uid.clone() };
    let mut follower = open_launched_tasks(output, request, status_of(&job)?).await?;
    let outage = Outage::default();
    let mut cached_steps = BTreeSet::new();
    loop {
        for step in &status_of(&job)?.steps {
            let is_selected = request.selection.launch.is_none() && request.selection.has_step(&step.name);
            if is_selected && step.has_reason(&[Reason::Cached]) && cached_steps.insert(step.name.clone()) {
                gateway.kubernetes.events.note(cached_step_note(step));
            }
        }
        let is_last = !request.follows || is_over(&job, &request.selection, &follower)?;
        follower.poll(status_of(&job)?, is_last, sink).await?;
        if is_last {
            break;
        }
        tokio::time::sleep(POLL_PERIOD.max(PAUSE_PER_TASK * follower.open.len() as u32)).await;
        refresh(&mut job, &gateway.kubernetes, &outage).await?;
    }
    ensure!(!follower.has_unreadable_output(), "some of the output could not be read");
    if follower.opened_count == 0 && follower.one_at_a_time && cached_steps.is_empty() {
        bail!("nothing of that has run: {}", why_nothing_has_run(status_of(&job)?, &request.selection));
    }
    Ok(())
}

fn cached_step_note(step: &StepStatus) -> String {
    let note = step.results.as_ref().and_then(|results| results.cache_note.as_deref());
    format!("{} did not run, so it has no output: {}", step.name, note.unwrap_or("its result is from the cache"))
}

async fn read_archived(gateway: Arc<Gateway>, request: &Request, sink: Sink<'_>) -> Result<()> {
    let Request { job: name, selection, .. } = request;
    gateway.kubernetes.refuse_service(name).await?;
    ensure!(gateway.has_server(), gateway.kubernetes.no_such_job(name));
    let TaskList { uid, mut tasks, .. } = gateway.tasks(name, &selection.query()).await?;
    // The task that prepared the workspace is shown only if the user has named it.
    tasks.retain(|task| task.label.is_work() || selection.attempt.is_some() || selection.launch.is_some());
    let tasks = selection.pick(tasks, None);
    ensure!(!tasks.is_empty(), "{name} is gone, and the archive has none of that output");
    let mut follower =
        Follower::new(JobOutput { gateway, name: name.clone(), uid }, selection.clone(), request.form, 0);
    follower.has_timestamps = request.has_timestamps;
    follower.one_at_a_time = true;
    tasks.into_iter().for_each(|task| follower.open(task, request.tail));
    follower.poll(&JobStatus::default(), true, sink).await?;
    ensure!(!follower.has_unreadable_output(), "some of the output could not be read");
    Ok(())
}

/// Searches only if status is not enough, so that one task can be read even where the master cannot be reached.
async fn open_launched_tasks(job: JobOutput, request: &Request, status: &JobStatus) -> Result<Follower> {
    let selection = &request.selection;
    let missing = |tasks: &[FoundTask], problems: &[String]| {
        selection.missing(&Vec::from_iter(tasks.iter().map(|task| &task.label)), status, problems)
    };
    let mut tasks = selection.pick(status.recorded_tasks().map(FoundTask::from).collect(), Some(status));
    let mut problems = Vec::new();
    let lacks_named_task = !missing(&tasks, &[]).is_empty() && selection.index.is_some();
    if lacks_named_task || selection.index.is_none() || selection.launch.is_some() && tasks.is_empty() {
        match job.search(selection.query()).await {
            Ok(list) => (tasks, problems) = (selection.pick([tasks, list.tasks].concat(), Some(status)), list.problems),
            Err(error) if lacks_named_task => problems.push(error.message),
            Err(error) => return Err(error.into()),
        }
    }
    if tasks.is_empty()
        && let Some(launch) = selection.launch
    {
        bail!("{0} has no launch {launch} on record; `gpujob status {0} -o yaml` lists those that it has", job.name);
    }
    let mut follower = Follower::new(job, selection.clone(), request.form, status.launches);
    follower.has_timestamps = request.has_timestamps;
    follower.one_at_a_time = selection.index.is_some() || !request.follows;
    missing(&tasks, &problems).into_iter().for_each(|why| follower.report_unreadable(why));
    tasks.into_iter().for_each(|task| follower.open(task, request.tail));
    Ok(follower)
}

/// Whether no selected task can write any more.
fn is_over(job: &JobObject, selection: &Selection, follower: &Follower) -> Result<bool> {
    let status = status_of(job)?;
    let has_ended = |step: &StepStatus| {
        let has_ended_index = |index| step.has_ended_index(index) || step.skipped_indexes.contains(index);
        step.is_finished() || selection.index.is_some_and(has_ended_index)
    };
    let step_has_ended =
        status.observed_generation == job.generation && named_step(status, selection).is_some_and(has_ended);
    let has_named_task = (selection.attempt.is_some() || selection.launch.is_some()) && follower.opened_count > 0;
    let is_open = |launch| follower.open.iter().any(|task| task.output.label().launch == launch);
    let has_live_task = || status.live_tasks().any(|task| is_open(task.id.launch()));
    Ok(job.has_ended() || (step_has_ended || has_named_task) && !has_live_task())
}

/// Keeps the old `job` during an outage of the API server, so that following outlasts the outage.
async fn refresh(job: &mut Box<JobObject>, kubernetes: &Kubernetes, outage: &Outage) -> Result<()> {
    match reads::job_if_any(kubernetes.client.clone(), &job.job.namespace, &job.job.name).await {
        Ok(Some(latest)) if latest.job.uid == job.job.uid => {
            *job = latest;
            outage.end();
        }
        Ok(_) => bail!("{} was deleted", job.job.name),
        Err(error @ ClusterError::Refused { code: 401, .. }) => return Err(error.into()),
        Err(error) => outage.report(&kubernetes.events, error),
    }
    Ok(())
}

fn named_step<'a>(status: &'a JobStatus, selection: &Selection) -> Option<&'a StepStatus> {
    status.steps.iter().find(|step| Some(&step.name) == selection.step.as_ref())
}

fn why_nothing_has_run(status: &JobStatus, selection: &Selection) -> String {
    let step = named_step(status, selection);
    if let Some(index) = selection.index.filter(|index| step.is_some_and(|step| step.skipped_indexes.contains(*index)))
    {
        return format!("index {index} was skipped, since it did not succeed in a step that this one needs");
    }
    let message = step.and_then(|step| step.message.as_deref()).or(status.message.as_deref());
    message.unwrap_or("no controller has seen the job yet").into()
}

fn check_step_and_index(Request { job, selection, .. }: &Request, spec: &GpuJobSpec) -> Result<()> {
    let Some(limit) = spec.steps.iter().filter(|step| selection.has_step(&step.name)).map(task_count).max() else {
        let names: Vec<&str> = spec.steps.iter().map(|step| step.name.as_str()).collect();
        bail!("{job} has no such step; it has {}", names.join(", "));
    };
    ensure!(selection.index.unwrap_or(0) < limit, "--index must be below {limit}");
    Ok(())
}

fn task_count(step: &Step) -> u32 {
    // The size of an array with `valuesFrom` may not be known yet.
    let array_size = step.array.as_ref().map(|array| array.size().unwrap_or(MAX_INDEXES));
    array_size.or(step.gang_size()).unwrap_or(1)
}
