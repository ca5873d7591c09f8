//! When a job's status is written.
//!
//! A write that a launch, a kill or a result waits for goes at once. Any other write waits a moment, since a short job
//! will have more to say by then. A write that only explains a wait also needs one of a few slots, so that ten thousand
//! explanations never delay a launch.

use std::collections::BTreeSet;
use std::time::Duration;

use super::writer::StatusWriter;
use crate::jobs::attempts::stops::stopping;
use crate::jobs::spec::JobSpec;
use gpujob_core::api::JobStatus;
use gpujob_core::model::ids::JobUid;
use gpujob_core::model::time::{Alarm, Uptime, seconds};

const USUAL_DELAY: Duration = seconds(1);
/// A queued job delays its write longer, since an offer or an explanation usually comes in this time.
const DELAY_WHILE_QUEUED: Duration = seconds(4);
/// Lets the results of several tasks share a write, and a success be written with its outputs.
const DELAY_FOR_RESULTS: Duration = Duration::from_millis(250);
const SLOTS: usize = 6;

/// A job's status, and how it differs from what is stored.
pub struct Backlog<'a> {
    pub spec: &'a JobSpec,
    pub status: &'a JobStatus,
    pub writer: &'a StatusWriter,
    pub wants_finalizer: bool,
    /// An acknowledgement waits for a task's result to be stored.
    pub has_unacknowledged: bool,
    pub is_queued: bool,
}

impl Backlog<'_> {
    fn is_empty(&self) -> bool {
        !self.writer.is_behind(self.status) && self.wants_finalizer == self.writer.has_finalizer()
    }

    fn is_urgent(&self) -> bool {
        let (status, stored) = (self.status, self.writer.stored());
        let has_launch = status.launches != stored.launches;
        let has_new_stop = !stopping(status).is_subset(&stopping(stored));
        let has_tasks = status.live_tasks().next().is_some();
        let awaits_results = status.tasks_to_collect().next().is_some();
        let has_last_result =
            !has_tasks && !awaits_results && (stored.live_tasks().next().is_some() || self.has_unacknowledged);
        let answers_edit = stored.revision > 0 && stored.observed_generation != self.spec.generation;
        let is_volume_unguarded = status.volume().is_some() && !self.writer.has_finalizer();
        has_launch
            || has_new_stop
            || has_last_result
            || answers_edit
            || is_volume_unguarded
            || status.workspace != stored.workspace
            || status.is_finished()
            || self.spec.deleted.is_some() && !has_tasks
    }
}

#[derive(Default)]
pub struct Pacer {
    /// Since when the job has had something to write that can wait.
    behind_since: Option<Uptime>,
}

impl Pacer {
    /// Without a `backlog` there is nothing to delay.
    pub fn may_write(&mut self, backlog: Option<Backlog>, slots: &mut WriteSlots, alarm: &mut Alarm) -> bool {
        let Some(backlog) = backlog.filter(|backlog| !backlog.is_empty() && !backlog.is_urgent()) else {
            self.behind_since = None;
            return true;
        };
        let since = *self.behind_since.get_or_insert(alarm.now.uptime);
        if backlog.has_unacknowledged {
            return alarm.due(since + DELAY_FOR_RESULTS);
        }
        let delay = if backlog.is_queued { DELAY_WHILE_QUEUED } else { USUAL_DELAY };
        // A job with live tasks needs no slot, since a later leader must know which of them have started.
        let needs_slot = backlog.status.live_tasks().next().is_none() && backlog.writer.is_behind(backlog.status);
        alarm.due(since + delay) && (!needs_slot || slots.take(&backlog.spec.id.uid, since))
    }
}

/// Limits the writes in flight that nothing waits for, across all jobs.
#[derive(Default)]
pub struct WriteSlots {
    taken: BTreeSet<JobUid>,
    /// The jobs that wait for a slot, each with the time since which it has needed a write.
    waiting: BTreeSet<(Uptime, JobUid)>,
}

impl WriteSlots {
    fn take(&mut self, job: &JobUid, behind_since: Uptime) -> bool {
        if self.taken.len() < SLOTS {
            self.taken.insert(job.clone());
            return true;
        }
        self.waiting.insert((behind_since, job.clone()));
        false
    }

    pub fn free(&mut self, job: &JobUid) {
        self.taken.remove(job);
    }

    pub fn can_serve_a_waiting_job(&self) -> bool {
        self.taken.len() < SLOTS && !self.waiting.is_empty()
    }

    /// As many of the waiting jobs as there are free slots, longest waiting first.
    pub fn next_jobs(&mut self) -> Vec<JobUid> {
        let mut jobs = Vec::new();
        while self.taken.len() + jobs.len() < SLOTS
            && let Some((_, job)) = self.waiting.pop_first()
        {
            jobs.push(job);
        }
        jobs
    }
}
