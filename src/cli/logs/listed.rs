//! Prints tasks that are picked from a list of them all: with `--all`, and of a job that is gone.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::ensure;

use super::flags::Flags;
use super::follower::Follower;
use super::job_poll::{POLL_PERIOD, PolledJob};
use super::reader::JobOutput;
use super::task_output::{Form, Outcome, TaskOutput, records_by_launch};
use crate::shared::output::{self, note};
use gpujob_client::access::protocol::{FoundTask, LogQuery};
use gpujob_client::connect::Gateway;
use gpujob_core::api::JobStatus;

/// Following a wide array makes about 50 requests a second, however wide it is.
const PAUSE_PER_TASK: Duration = Duration::from_millis(20);

fn form(flags: &Flags) -> Form {
    if flags.all {
        Form::Prefixed { streams: flags.streams(), has_job_name: false }
    } else {
        Form::Plain(flags.streams())
    }
}

/// The last selected attempt of each step and index. Steps come in the order in which they last began.
fn pick(mut tasks: Vec<FoundTask>, flags: &Flags) -> Vec<FoundTask> {
    tasks.retain(|FoundTask { label, .. }| match flags.launch {
        Some(launch) => label.launch == launch,
        None => flags.attempt.map_or(label.attempt > 0, |attempt| label.attempt == attempt),
    });
    let mut by_step = BTreeMap::<String, BTreeMap<Option<u32>, FoundTask>>::new();
    for task in tasks {
        by_step.entry(task.label.step.clone()).or_default().insert(task.label.index, task);
    }
    let mut steps: Vec<_> = by_step.into_values().collect();
    steps.sort_by_key(|tasks| tasks.values().map(|task| task.label.launch).min());
    steps.into_iter().flat_map(BTreeMap::into_values).collect()
}

/// Returns whether all of it could be read.
async fn print_each(
    tasks: &[FoundTask],
    job: &JobOutput<'_>,
    status: &JobStatus,
    flags: &Flags,
) -> anyhow::Result<bool> {
    let records = records_by_launch(status);
    let mut is_complete = true;
    for task in tasks {
        if !flags.all {
            note(format!("==> {} <==", task.label));
        }
        let mut output = TaskOutput::new(job, task, form(flags), flags.tail());
        if let Outcome::Unreadable(why) =
            output.print_to_end(records.get(&task.label.launch).copied(), false, &output::print).await?
        {
            note(why);
            is_complete = false;
        }
    }
    Ok(is_complete)
}

pub async fn print_archived(flags: &Flags, gateway: &Gateway) -> anyhow::Result<()> {
    let index = if flags.all || flags.launch.is_some() { None } else { Some(flags.index) };
    let list = gateway.tasks(&flags.job, &LogQuery { step: flags.step.clone(), index, ..LogQuery::default() }).await?;
    let tasks = pick(list.tasks, flags);
    ensure!(!tasks.is_empty(), "{} is gone, and the archive has none of that output", flags.job);
    let job = JobOutput { gateway, name: flags.job.clone(), uid: list.uid };
    ensure!(print_each(&tasks, &job, &JobStatus::default(), flags).await?, "some of the output could not be read");
    Ok(())
}

pub async fn print_every_index(flags: &Flags, mut job: PolledJob, output: JobOutput<'_>) -> anyhow::Result<()> {
    let mut list = output.gateway.tasks(&flags.job, &LogQuery { step: flags.step.clone(), ..output.query() }).await?;
    let status = job.status()?;
    list.tasks.retain(|task| is_of_present_spec(task, status));
    let tasks = pick(list.tasks, flags);
    let missing = count_missing(&tasks, status, flags);
    if missing > 0 {
        let causes =
            if list.problems.is_empty() { "only a store keeps them all".into() } else { list.problems.join("; ") };
        note(format!("the tasks of {missing} indexes that have ended cannot be found: {causes}"));
    }
    if !flags.follow || flags.attempt.is_some() {
        ensure!(!tasks.is_empty(), "nothing of that has run: {}", status.message.as_deref().unwrap_or_default());
        ensure!(
            print_each(&tasks, &output, status, flags).await? && missing == 0,
            "some of the output could not be read"
        );
        return Ok(());
    }
    let mut follower = Follower::new(output, form(flags), flags.step.clone(), status.launches);
    tasks.iter().for_each(|task| follower.open(task, flags.tail()));
    loop {
        let status = job.status()?;
        let is_step_over =
            status.steps.iter().any(|step| Some(&step.name) == flags.step.as_ref() && step.is_finished());
        let is_last = job.object.has_ended() || job.is_current()? && is_step_over;
        follower.poll(status, is_last, &output::print).await?;
        if is_last {
            ensure!(!follower.has_unreadable_output && missing == 0, "some of the output could not be read");
            return Ok(());
        }
        job.poll(POLL_PERIOD.max(PAUSE_PER_TASK * follower.open_count() as u32)).await?;
    }
}

/// The list also has the tasks of steps and indexes that an edit has removed, and those launched since `status`.
fn is_of_present_spec(task: &FoundTask, status: &JobStatus) -> bool {
    let label = &task.label;
    let Some(step) = status.steps.iter().find(|step| step.name == label.step && step.attempts > 0) else {
        return false;
    };
    let is_on_record = || step.tasks.iter().any(|own| own.index == label.index);
    label.launch <= status.launches
        && match (step.array_size, label.index) {
            (Some(_), Some(index)) => step.has_ended_index(index) || is_on_record(),
            (Some(_), None) => false,
            (None, index) => step.tasks.iter().all(|own| own.index.is_some() == index.is_some()),
        }
}

fn count_missing(tasks: &[FoundTask], status: &JobStatus, flags: &Flags) -> usize {
    let mut missing = 0;
    for step in status.steps.iter().filter(|step| flags.attempt.is_none() && flags.selects_step(&step.name)) {
        let has_ended = |task: &&FoundTask| {
            task.label.step == step.name && task.label.index.is_some_and(|index| step.has_ended_index(index))
        };
        let ended = (step.completed_indexes.count() + step.failed_indexes.count()) as usize;
        missing += ended.saturating_sub(tasks.iter().filter(has_ended).count());
    }
    missing
}
