//! Prints the output of the selected tasks one after another, and with `--follow` polls the job for more.

use std::collections::BTreeSet;

use anyhow::{anyhow, bail, ensure};

use super::flags::Flags;
use super::job_poll::{POLL_PERIOD, PolledJob};
use super::reader::JobOutput;
use super::selection::Selection;
use super::task_output::{Form, Outcome, TaskOutput};
use crate::shared::output::{self, note};
use gpujob_client::access::protocol::FoundTask;
use gpujob_core::api::{JobStatus, StepStatus, TaskRecord};
use gpujob_core::model::ids::launch_number;

pub struct Printer<'a> {
    flags: &'a Flags,
    job: PolledJob,
    output: JobOutput<'a>,
    /// How many tasks had been launched when the command began. `--tail` does not apply to later ones.
    launches_at_start: u64,
    printed_launches: BTreeSet<u64>,
    /// No search is needed for these steps: there has been one, or their last task was followed to its end.
    steps_needing_no_search: BTreeSet<String>,
    has_unreadable_output: bool,
}

impl<'a> Printer<'a> {
    pub fn new(flags: &'a Flags, job: PolledJob, output: JobOutput<'a>) -> anyhow::Result<Self> {
        Ok(Self {
            flags,
            launches_at_start: job.status()?.launches,
            job,
            output,
            printed_launches: BTreeSet::new(),
            steps_needing_no_search: BTreeSet::new(),
            has_unreadable_output: false,
        })
    }

    pub async fn print_all(mut self) -> anyhow::Result<()> {
        match self.flags.launch {
            Some(number) => self.print_launch(number).await?,
            None => self.print_steps().await?,
        }
        ensure!(!self.has_unreadable_output, "some of the output could not be read");
        if self.printed_launches.is_empty() {
            bail!("nothing of that has run: {}", self.why_nothing_has_run()?);
        }
        Ok(())
    }

    async fn print_launch(&mut self, number: u64) -> anyhow::Result<()> {
        let job = &self.flags.job;
        let is_it = |task: &FoundTask| task.label.launch == number;
        let mut task = self.job.status()?.recorded_tasks().map(FoundTask::from).find(is_it);
        if task.is_none() {
            task = self.output.gateway.tasks(job, &self.output.query()).await?.tasks.into_iter().find(is_it);
        }
        let task = task.ok_or_else(|| {
            anyhow!("{job} has no launch {number} on record; `gpujob status {job} -o yaml` lists those that it has")
        })?;
        self.print_task(task).await
    }

    async fn print_steps(&mut self) -> anyhow::Result<()> {
        loop {
            if let Some(task) = self.next_task().await? {
                self.print_task(task).await?;
            } else if self.flags.follow && self.more_tasks_may_come()? {
                self.job.poll(POLL_PERIOD).await?;
            } else {
                return Ok(());
            }
        }
    }

    /// Returns the step that the user has named, if there is one and status lists it.
    fn named_step<'s>(&self, status: &'s JobStatus) -> Option<&'s StepStatus> {
        let name = self.flags.step.as_ref()?;
        status.steps.iter().find(|step| step.name == *name)
    }

    fn why_nothing_has_run(&self) -> anyhow::Result<String> {
        let status = self.job.status()?;
        let step = self.named_step(status);
        let index = self.flags.index;
        if step.is_some_and(|step| step.skipped_indexes.contains(index)) {
            return Ok(format!("index {index} was skipped, since it did not succeed in a step that this one needs"));
        }
        let message = step.and_then(|step| step.message.as_deref()).or(status.message.as_deref());
        Ok(message.unwrap_or("no controller has seen the job yet").into())
    }

    fn more_tasks_may_come(&self) -> anyhow::Result<bool> {
        let index = self.flags.index;
        let has_ended = |step: &StepStatus| {
            step.is_finished() || step.has_ended_index(index) || step.skipped_indexes.contains(index)
        };
        let named_step_has_ended = self.job.is_current()? && self.named_step(self.job.status()?).is_some_and(has_ended);
        let named_attempt_is_printed = self.flags.attempt.is_some() && !self.printed_launches.is_empty();
        Ok(!self.job.object.has_ended() && !named_step_has_ended && !named_attempt_is_printed)
    }

    fn selection(&self) -> Selection {
        let all_after_launch = if self.flags.follow { Some(self.launches_at_start) } else { None };
        Selection { index: self.flags.index, attempt: self.flags.attempt, all_after_launch }
    }

    /// Returns the first selected task that has not been printed, in the order of steps and then of launches.
    async fn next_task(&mut self) -> anyhow::Result<Option<FoundTask>> {
        let status = self.job.status()?.clone();
        let selection = self.selection();
        for step in &status.steps {
            if !self.flags.selects_step(&step.name) {
                continue;
            }
            let recorded = selection.find_in_status(&status, step);
            if let Some(task) = recorded.iter().find(|task| !self.is_printed(task)) {
                return Ok(Some(task.clone()));
            }
            if !selection.is_missing_from_status(step, &recorded) || self.steps_needing_no_search.contains(&step.name) {
                continue;
            }
            self.steps_needing_no_search.insert(step.name.clone());
            match selection.search(&self.output, &status, step).await {
                Ok(task) if self.is_printed(&task) => {}
                Ok(task) => return Ok(Some(task)),
                Err(error) => {
                    self.report_unreadable(format!("{}: status does not name that task, and {error}", step.name))?;
                }
            }
        }
        Ok(None)
    }

    fn is_printed(&self, task: &FoundTask) -> bool {
        self.printed_launches.contains(&task.label.launch)
    }

    /// Fails at once if no other output can follow. Otherwise the rest is still printed, and the command fails last.
    fn report_unreadable(&mut self, why: String) -> anyhow::Result<()> {
        let prints_every_step = self.flags.step.is_none();
        let follows_retries = self.flags.follow && self.flags.attempt.is_none();
        let other_output_may_follow = prints_every_step || (follows_retries && self.more_tasks_may_come()?);
        ensure!(other_output_may_follow, "{why}");
        self.has_unreadable_output = true;
        note(why);
        Ok(())
    }

    async fn print_task(&mut self, task: FoundTask) -> anyhow::Result<()> {
        let label = &task.label;
        self.printed_launches.insert(label.launch);
        if self.flags.step.is_none() || self.flags.follow || label.index.is_some() {
            note(format!("==> {label} <=="));
        }
        let tail = if label.launch <= self.launches_at_start { self.flags.tail() } else { None };
        let mut output = TaskOutput::new(&self.output, &task, Form::Plain(self.flags.streams()), tail);
        let is_it = |record: &&TaskRecord| launch_number(&record.id) == label.launch;
        loop {
            let record = self.job.status()?.recorded_tasks().find(is_it);
            match output.print_to_end(record, self.flags.follow, &output::print).await? {
                Outcome::More => self.job.poll(POLL_PERIOD).await?,
                Outcome::Done => break,
                Outcome::Unreadable(why) => return self.report_unreadable(why),
            }
        }
        let has_failed = self.job.status()?.past_attempts.iter().any(|record| is_it(&record));
        if output.has_started && !has_failed {
            self.steps_needing_no_search.insert(task.label.step);
        }
        Ok(())
    }
}
