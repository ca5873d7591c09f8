//! Reads the selected tasks of one job as they write, and takes up new tasks as they are launched.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};

use super::file::JobOutput;
use super::form::{Form, Output};
use super::selection::Selection;
use super::task::{Outcome, TaskOutput};
use crate::access::AccessError;
use crate::access::protocol::{FoundTask, TaskList};
use crate::connect::{Gateway, RETRY_PAUSE};
use crate::events::Outage;
use gpujob_core::api::{JobStatus, TaskRecord};
use gpujob_core::model::task::TaskLabel;

const INDEXES_READ_AT_ONCE: usize = 8;
/// Keeps searches to a fifth of the time, since each lists all of the job's tasks.
const PAUSE_PER_SEARCH_TIME: u32 = 4;

pub type Sink<'a> = &'a dyn Fn(&TaskLabel, Output) -> Result<()>;

pub struct Follower {
    job: JobOutput,
    selection: Selection,
    form: Form,
    pub(super) has_timestamps: bool,
    /// Each task is read to its end before the next begins. Otherwise the lines of several tasks are mixed.
    pub(super) one_at_a_time: bool,
    pub(super) open: VecDeque<OpenTask>,
    /// The tasks that were read to their end. Filled only if the selection has one index.
    finished: Vec<TaskLabel>,
    pub(super) opened_count: usize,
    /// Every launch up to this one has been opened, or is not wanted.
    accounted_for: u64,
    /// The launches after `accounted_for` that status or a search has shown.
    seen: BTreeSet<u64>,
    next_search: Instant,
    /// The messages already shown about missing output.
    unreadable: BTreeSet<String>,
}

pub struct OpenTask {
    pub output: TaskOutput,
    has_begun: bool,
    outage: Outage,
}

impl Follower {
    /// The follower finds the tasks launched after `last_launch`. Pass earlier tasks to `open`.
    pub fn new(job: JobOutput, selection: Selection, form: Form, last_launch: u64) -> Self {
        Self {
            job,
            selection,
            form,
            has_timestamps: false,
            one_at_a_time: false,
            open: VecDeque::new(),
            finished: Vec::new(),
            opened_count: 0,
            accounted_for: last_launch,
            seen: BTreeSet::new(),
            next_search: Instant::now(),
            unreadable: BTreeSet::new(),
        }
    }

    pub fn open(&mut self, task: FoundTask, tail: Option<usize>) {
        let output = TaskOutput::new(&self.job, task, self.form, self.has_timestamps, tail);
        self.open.push_back(OpenTask { output, has_begun: false, outage: Outage::default() });
        self.opened_count += 1;
    }

    /// If this is true, the command must not exit with 0.
    pub fn has_unreadable_output(&self) -> bool {
        !self.unreadable.is_empty()
    }

    pub(super) fn report_unreadable(&mut self, why: String) {
        if self.unreadable.insert(why.clone()) {
            self.job.gateway.kubernetes.events.note(why);
        }
    }

    /// Passes new output to `sink`. `is_last` means that no other call will follow.
    pub async fn poll(&mut self, status: &JobStatus, is_last: bool, sink: Sink<'_>) -> Result<()> {
        self.open_new_tasks(status, is_last).await;
        // A live record comes last, and so replaces any other record of the same launch.
        let records = status.recorded_tasks().chain(status.live_tasks()).map(|task| (task.id.launch(), task));
        let records = BTreeMap::from_iter(records);
        let gateway = self.job.gateway.clone();
        let read = async |mut task: OpenTask| {
            let record = records.get(&task.output.label().launch).copied();
            anyhow::Ok((task.read(&gateway, record, !is_last, sink).await?, task))
        };
        let at_once = if self.may_mix_indexes() { INDEXES_READ_AT_ONCE } else { 1 };
        let mut unread = std::mem::take(&mut self.open);
        let mut reads = stream::iter(std::iter::from_fn(|| unread.pop_front())).map(read).buffered(at_once);
        while let Some((outcome, task)) = reads.try_next().await? {
            let label = task.output.label().clone();
            match outcome {
                Outcome::More => {
                    self.open.push_back(task);
                    if self.one_at_a_time {
                        break;
                    }
                    continue;
                }
                Outcome::Done => {}
                Outcome::Incomplete(why) | Outcome::Failed(AccessError { message: why, .. }) => {
                    self.report_unreadable(format!("{label}: {why}"));
                }
            }
            if self.selection.index.is_some() && task.output.has_started {
                self.finished.push(label);
            }
        }
        drop(reads);
        self.open.append(&mut unread);
        Ok(())
    }

    /// Only the indexes of one step are read at once, so that the steps of a job stay in order.
    fn may_mix_indexes(&self) -> bool {
        let mut labels = self.open.iter().map(|task| task.output.label()).peekable();
        let step = labels.peek().map(|label| &label.step);
        !self.one_at_a_time && labels.all(|label| label.index.is_some() && Some(&label.step) == step)
    }

    async fn open_new_tasks(&mut self, status: &JobStatus, is_last: bool) {
        let mut found: Vec<FoundTask> = status.recorded_tasks().map(FoundTask::from).collect();
        found.retain(|task| self.is_new(task));
        // Only a search finds an index that is launched and succeeds between two polls, since status drops it.
        let unseen = status.launches.saturating_sub(self.accounted_for).saturating_sub(self.seen.len() as u64);
        if unseen == 0 || self.selection.index.is_some() && self.missing(found.iter(), status, &[]).is_empty() {
            self.account_for(status.launches);
        } else if is_last || Instant::now() >= self.next_search {
            let TaskList { tasks: listed, problems, .. } = self.search().await;
            let (missed, mut known): (Vec<_>, Vec<_>) =
                listed.into_iter().partition(|task| task.label.launch <= status.launches && self.is_new(task));
            // An open task that the search lists counts as found, since it may have run entirely between two polls.
            known.retain(|task| self.open.iter().any(|open| open.output.label().launch == task.label.launch));
            let has_every_launch = missed.len() as u64 >= unseen;
            found.extend(missed);
            let complaints = match self.selection.index {
                Some(_) => self.missing(found.iter().chain(&known), status, &problems),
                None if problems.is_empty() || has_every_launch => Vec::new(),
                None => vec![format!("the output of short tasks may be missing: {}", problems.join("; "))],
            };
            // If the search had problems and tasks are missing, the next poll searches again.
            if is_last || problems.is_empty() || complaints.is_empty() {
                self.account_for(status.launches);
                complaints.into_iter().for_each(|why| self.report_unreadable(why));
            }
        }
        found.retain(|task| self.selection.matches(&task.label));
        found.sort_by_key(|task| task.label.launch);
        found.into_iter().for_each(|task| self.open(task, None));
    }

    /// For a selection with one index: a message for each task that has run but is neither in `new` nor opened.
    fn missing<'a>(
        &'a self,
        new: impl Iterator<Item = &'a FoundTask>,
        status: &JobStatus,
        problems: &[String],
    ) -> Vec<String> {
        let open = self.open.iter().filter(|task| task.output.has_started).map(|task| task.output.label());
        let new = new.map(|task| &task.label).filter(|label| self.selection.matches(label));
        self.selection.missing(&Vec::from_iter(open.chain(&self.finished).chain(new)), status, problems)
    }

    fn is_new(&mut self, task: &FoundTask) -> bool {
        task.label.launch > self.accounted_for && self.seen.insert(task.label.launch)
    }

    fn account_for(&mut self, last_launch: u64) {
        self.accounted_for = self.accounted_for.max(last_launch);
        self.seen.clear();
    }

    async fn search(&mut self) -> TaskList {
        let start = Instant::now();
        let list = self.job.search(self.selection.query()).await;
        self.next_search = Instant::now() + start.elapsed() * PAUSE_PER_SEARCH_TIME;
        list.unwrap_or_else(|error| TaskList { problems: vec![error.message], ..TaskList::default() })
    }
}

impl OpenTask {
    /// Gives `Outcome::Failed` only for an error that is not worth waiting out.
    async fn read(
        &mut self,
        gateway: &Gateway,
        record: Option<&TaskRecord>,
        follows: bool,
        sink: Sink<'_>,
    ) -> Result<Outcome> {
        let label = self.output.label().clone();
        if !std::mem::replace(&mut self.has_begun, true) {
            sink(&label, Output::Begins)?;
        }
        let will_read_again = follows && record.is_some_and(TaskRecord::is_live);
        loop {
            let outcome = self.output.read(record, follows, |output| sink(&label, output)).await?;
            let Outcome::Failed(error) = &outcome else {
                self.outage.end();
                gateway.agent_has_answered(&label.host);
                return Ok(outcome);
            };
            if !(error.is_passing() && (gateway.agent_is_away(&label.host) || will_read_again)) {
                return Ok(outcome);
            }
            self.outage.report(&gateway.kubernetes.events, format!("{label}: {error}"));
            if will_read_again {
                return Ok(Outcome::More);
            }
            // Wait here, since no later poll would read the rest of an ended task.
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}
