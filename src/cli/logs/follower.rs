//! Prints the output of many tasks as it comes: every index of an array, or all that a `run` starts.

use std::collections::BTreeSet;
use std::time::Instant;

use futures::{StreamExt, TryStreamExt, stream};

use super::reader::JobOutput;
use super::task_output::{Form, Outcome, TaskOutput, records_by_launch};
use super::text::Print;
use crate::shared::output::note;
use gpujob_client::access::protocol::{FoundTask, LogQuery};
use gpujob_core::api::JobStatus;

const TASKS_READ_AT_ONCE: usize = 8;
/// A search lists all of the job's tasks, so searches take at most a fifth of the time.
const PAUSE_PER_SEARCH_TIME: u32 = 4;

pub struct Follower<'a> {
    job: JobOutput<'a>,
    form: Form,
    step: Option<String>,
    open: Vec<TaskOutput<'a>>,
    /// Every launch up to this one has been opened, or is not wanted.
    accounted_for: u64,
    /// The later launches that status has shown.
    seen: BTreeSet<u64>,
    next_search: Instant,
    /// Some output is missing, and a note has said why. The command must then not exit with 0.
    pub has_unreadable_output: bool,
}

impl<'a> Follower<'a> {
    /// It finds by itself the tasks that are launched after `last_launch`, of one step or of all.
    pub fn new(job: JobOutput<'a>, form: Form, step: Option<String>, last_launch: u64) -> Self {
        Self {
            job,
            form,
            step,
            open: Vec::new(),
            accounted_for: last_launch,
            seen: BTreeSet::new(),
            next_search: Instant::now(),
            has_unreadable_output: false,
        }
    }

    pub fn open(&mut self, task: &FoundTask, tail: Option<usize>) {
        if self.step.as_ref().is_none_or(|step| *step == task.label.step) {
            self.open.push(TaskOutput::new(&self.job, task, self.form, tail));
        }
    }

    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    /// Prints what has come since the last call. `is_last` says that there will be no other.
    pub async fn poll(&mut self, status: &JobStatus, is_last: bool, print: Print<'_>) -> anyhow::Result<()> {
        self.open_new_tasks(status, is_last).await;
        let records = records_by_launch(status);
        // One task after another keeps the steps of a job in order.
        let has_one_step = self.open.windows(2).all(|pair| pair[0].label.step == pair[1].label.step);
        let has_indexes = self.open.iter().all(|task| task.label.index.is_some());
        let at_once = if has_one_step && has_indexes { TASKS_READ_AT_ONCE } else { 1 };
        let read = async |mut task: TaskOutput<'a>| {
            let outcome = task.print_to_end(records.get(&task.label.launch).copied(), !is_last, print).await?;
            anyhow::Ok((task, outcome))
        };
        let mut reads = stream::iter(std::mem::take(&mut self.open)).map(read).buffered(at_once);
        while let Some((task, outcome)) = reads.try_next().await? {
            match outcome {
                Outcome::More => self.open.push(task),
                Outcome::Done => {}
                Outcome::Unreadable(why) => self.report_unreadable(&why),
            }
        }
        Ok(())
    }

    fn report_unreadable(&mut self, why: &str) {
        self.has_unreadable_output = true;
        note(why);
    }

    async fn open_new_tasks(&mut self, status: &JobStatus, is_last: bool) {
        let mut found: Vec<FoundTask> = status.recorded_tasks().map(FoundTask::from).collect();
        found.retain(|task| self.is_new(task));
        let unseen = status.launches.saturating_sub(self.accounted_for).saturating_sub(self.seen.len() as u64);
        // An index that succeeds between two looks at status is in neither of them.
        if unseen > 0 && (is_last || Instant::now() >= self.next_search) {
            let (mut missed, problems) = self.search().await;
            missed.retain(|task| task.label.launch <= status.launches && self.is_new(task));
            // One source's problem does not matter if another has named every task. Otherwise the search is made again.
            let may_lack_tasks = !problems.is_empty() && (missed.len() as u64) < unseen;
            found.extend(missed);
            if !may_lack_tasks {
                self.account_for(status.launches);
            } else if is_last {
                self.report_unreadable(&format!("the output of short tasks may be missing: {}", problems.join("; ")));
            }
        } else if unseen == 0 {
            self.account_for(status.launches);
        }
        found.sort_by_key(|task| task.label.launch);
        for task in &found {
            self.open(task, None);
        }
    }

    fn is_new(&mut self, task: &FoundTask) -> bool {
        task.label.launch > self.accounted_for && self.seen.insert(task.label.launch)
    }

    fn account_for(&mut self, last_launch: u64) {
        self.accounted_for = self.accounted_for.max(last_launch);
        self.seen.clear();
    }

    /// Also returns why some source could not be asked.
    async fn search(&mut self) -> (Vec<FoundTask>, Vec<String>) {
        let start = Instant::now();
        let query = LogQuery { step: self.step.clone(), ..self.job.query() };
        let list = self.job.gateway.tasks(&self.job.name, &query).await;
        self.next_search = Instant::now() + start.elapsed() * PAUSE_PER_SEARCH_TIME;
        match list {
            Ok(list) => (list.tasks, list.problems),
            Err(error) => (Vec::new(), vec![error.message]),
        }
    }
}
