//! What the API server is known to have stored of one job, and the one write that may be on its way.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::shared_status::SharedStatus;
use gpujob_core::api::{FINALIZER, JobStatus};
use gpujob_core::engine_io::Change;
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::time::{Alarm, Uptime, backoff, seconds};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = seconds(8);
/// The finalizer stays this long after the job's last task, which saves two writes between close steps.
const FINALIZER_LINGER: Duration = seconds(3);

#[derive(Default)]
pub struct StatusWriter {
    version: u64,
    stored: SharedStatus,
    finalizers: Vec<String>,
    /// The status that was last sent. It is repeated unchanged until it is stored or refused, so that a write that
    /// lands late is recognised.
    unconfirmed: Option<Arc<JobStatus>>,
    /// The last status whose write went unanswered. That write can still land after a repeat of it has been refused.
    unanswered: Option<Arc<JobStatus>>,
    /// The API server seems to have a status other than `stored`, so the status has to be written again.
    is_overwritten: bool,
    is_in_flight: bool,
    /// How many writes in a row have failed.
    failures: u32,
    retry_at: Uptime,
    /// A refused finalizer has a timer of its own, so that it delays no status and no launch.
    finalizer_retry_at: Option<Uptime>,
    keep_finalizer_until: Uptime,
}

/// The parts of a job object that the controller writes.
pub struct Snapshot {
    pub version: u64,
    pub finalizers: Vec<String>,
    pub status: JobStatus,
}

/// Where a snapshot came from.
///
/// The API server leaves out fields that the CRD lacks, and an open watch still does so for a moment after the CRD is
/// updated. So a status that contradicts what was written is believed only when it comes in a reply.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Watch,
    Reply,
}

#[derive(Debug, PartialEq)]
pub enum Observation {
    NothingNew,
    OwnWrite {
        replaced: SharedStatus,
    },
    /// Another leader wrote the status, so all that this leader has decided and not stored is void.
    ForeignWrite,
}

impl StatusWriter {
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Launches, kills and acknowledgements depend on this status, never on an unwritten one.
    pub fn stored(&self) -> &SharedStatus {
        &self.stored
    }

    /// Accepts the snapshot as what is stored, and forgets any write that was sent.
    pub fn adopt(&mut self, snapshot: Snapshot) {
        self.version = snapshot.version;
        self.finalizers = snapshot.finalizers;
        self.stored = snapshot.status.into();
        self.unconfirmed = None;
        self.unanswered = None;
        self.is_overwritten = false;
    }

    /// Takes in a snapshot that is newer than `version`.
    pub fn observe(&mut self, snapshot: Snapshot, source: Source) -> Observation {
        let is_own = [&self.unconfirmed, &self.unanswered].iter().any(|sent| sent.as_deref() == Some(&snapshot.status));
        let is_unexpected = !is_own && snapshot.status != *self.stored;
        if is_unexpected && source == Source::Watch {
            // Distrust the watch and write the status again. The reply to that write shows the truth.
            self.is_overwritten = true;
            return Observation::NothingNew;
        }
        self.version = snapshot.version;
        self.finalizers = snapshot.finalizers;
        // The version has moved on, so a write that is not in this snapshot can no longer land.
        self.unconfirmed = None;
        self.unanswered = None;
        self.is_overwritten = false;
        if is_own {
            // The status is cloned to drop its spare capacity, since it is kept for as long as the job.
            let replaced = std::mem::replace(&mut self.stored, snapshot.status.clone().into());
            return Observation::OwnWrite { replaced };
        }
        if snapshot.status.revision > self.stored.revision {
            self.stored = snapshot.status.into();
            return Observation::ForeignWrite;
        }
        // Write a wiped or rolled-back status again rather than believe it.
        self.is_overwritten = is_unexpected;
        Observation::NothingNew
    }

    /// The API server has answered with the job as it stands, whether or not it took the write.
    pub fn answered(&mut self) {
        self.is_in_flight = false;
        self.failures = 0;
    }

    /// The write may have been stored, or may yet be, so the same one is made again.
    pub fn went_unanswered(&mut self, now: Uptime) {
        if self.unconfirmed.is_some() {
            self.unanswered.clone_from(&self.unconfirmed);
        }
        self.back_off(now);
    }

    pub fn status_refused(&mut self, now: Uptime) {
        self.unconfirmed = None;
        self.back_off(now);
    }

    fn back_off(&mut self, now: Uptime) {
        self.is_in_flight = false;
        self.retry_at = now + backoff(FIRST_PAUSE, self.failures, MAX_PAUSE);
        self.failures = self.failures.saturating_add(1);
    }

    /// Returns whether this is the job's first such refusal.
    pub fn finalizer_refused(&mut self, now: Uptime) -> bool {
        self.is_in_flight = false;
        self.finalizer_retry_at.replace(now + MAX_PAUSE).is_none()
    }

    pub fn is_writing_status(&self) -> bool {
        self.unconfirmed.is_some()
    }

    pub fn is_failing(&self) -> bool {
        self.failures > 0
    }

    /// No write is on its way, or due to be made again.
    pub fn is_idle(&self) -> bool {
        !self.is_in_flight && !self.is_failing() && !self.is_overwritten && self.unconfirmed.is_none()
    }

    pub fn has_finalizer(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
    }

    /// The finalizer keeps a job visible while it has a task or a volume on Mesos. An unreadable job has no `status`.
    pub fn wants_finalizer(&mut self, status: Option<&JobStatus>, is_deleted: bool, alarm: &mut Alarm) -> bool {
        let is_set = self.has_finalizer();
        // Deleting an unreadable job is the way to be rid of it. Its tasks are then killed as orphans.
        let Some(status) = status else { return is_set && !is_deleted };
        if status.holds_something() {
            self.keep_finalizer_until = alarm.now.uptime + FINALIZER_LINGER;
            // The API server allows no new finalizer once deletion has begun.
            return is_set || !is_deleted;
        }
        is_set && !is_deleted && !status.is_finished() && !alarm.due(self.keep_finalizer_until)
    }

    /// Gives a test of whether a task's end and its outputs are stored: the stored status has counted the launch, and
    /// has the task neither as live nor as still to be read.
    pub fn stored_end_test(&self) -> impl Fn(&TaskId) -> bool {
        let builds = self.stored.steps.iter().filter_map(|step| step.build_to_save());
        let open = self.stored.live_tasks().chain(self.stored.tasks_to_collect()).chain(builds);
        let open: BTreeSet<&TaskId> = open.map(|task| &task.id).collect();
        move |task_id| task_id.launch() <= self.stored.launches && !open.contains(task_id)
    }

    /// Sets the two counters in `status` that only the writer uses, so that it can be compared with what is stored.
    pub fn set_counters(&self, status: &mut JobStatus) {
        status.revision = self.stored.revision;
        status.records = status.count_records();
    }

    /// Whether `status` has to be written. Its counters must have been set.
    pub fn is_behind(&self, status: &JobStatus) -> bool {
        *status != *self.stored || self.is_overwritten
    }

    /// Status is written before a change of the finalizer. So adding the finalizer never delays a launch, and the
    /// finalizer is removed only after the last result is stored.
    pub fn next_write(
        &mut self,
        status: Option<&mut JobStatus>,
        wants_finalizer: bool,
        alarm: &mut Alarm,
    ) -> Option<Change> {
        if self.is_in_flight || self.is_failing() && !alarm.due(self.retry_at) {
            return None;
        }
        if self.unconfirmed.is_none()
            && let Some(status) = status
        {
            self.set_counters(status);
            if self.is_behind(status) {
                status.revision = status.revision.saturating_add(1);
                self.unconfirmed = Some(Arc::new(status.clone()));
            }
        }
        let change = match &self.unconfirmed {
            Some(status) => Some(Change::Status(status.clone())),
            None => self.finalizer_change(wants_finalizer, alarm),
        };
        self.is_in_flight = change.is_some();
        if change.is_none() && self.is_failing() {
            // The write had landed after all. The job was kept out of the queue meanwhile, and needs another turn.
            self.failures = 0;
            alarm.set_for_now();
        }
        change
    }

    fn finalizer_change(&self, is_wanted: bool, alarm: &mut Alarm) -> Option<Change> {
        if is_wanted == self.has_finalizer() || self.finalizer_retry_at.is_some_and(|at| !alarm.due(at)) {
            return None;
        }
        let mut finalizers = self.finalizers.clone();
        finalizers.retain(|name| name != FINALIZER);
        if is_wanted {
            finalizers.push(FINALIZER.into());
        }
        Some(Change::Finalizers(finalizers))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::model::time::{Moment, Now};

    fn status(revision: u64, launches: u64) -> JobStatus {
        JobStatus { revision, launches, ..JobStatus::default() }
    }

    /// What the writer sends at that second, for a job that has made `launches` and wants its finalizer.
    fn write(writer: &mut StatusWriter, launches: u64, second: i64) -> String {
        let mut alarm = Alarm::new(Now { uptime: Uptime(second * 1000), wall: Moment::default() });
        match writer.next_write(Some(&mut status(0, launches)), true, &mut alarm) {
            Some(Change::Status(status)) => format!("revision {} with {} launches", status.revision, status.launches),
            Some(Change::Finalizers(all)) => all.join(" "),
            None => "nothing".into(),
        }
    }

    fn snapshot(version: u64, status: JobStatus) -> Snapshot {
        Snapshot { version, finalizers: vec!["theirs".into()], status }
    }

    /// A writer that has stored revision 5 with one launch, and is writing a second launch.
    fn writing() -> StatusWriter {
        let mut writer = StatusWriter::default();
        writer.adopt(snapshot(1, status(5, 1)));
        assert_eq!(write(&mut writer, 2, 0), "revision 6 with 2 launches");
        writer
    }

    #[test]
    fn only_its_own_write_or_a_newer_one_in_a_reply_is_believed() {
        let own = || Observation::OwnWrite { replaced: status(5, 1).into() };
        for (case, seen, source, observation, stored_launches) in [
            ("its write in the reply", status(6, 2), Source::Reply, own(), 2),
            ("its write in the watch", status(6, 2), Source::Watch, own(), 2),
            ("a change of labels", status(5, 1), Source::Reply, Observation::NothingNew, 1),
            ("another leader's in the reply", status(6, 9), Source::Reply, Observation::ForeignWrite, 9),
            ("another leader's in the watch", status(6, 9), Source::Watch, Observation::NothingNew, 1),
            ("a rollback", status(3, 0), Source::Reply, Observation::NothingNew, 1),
        ] {
            let mut writer = writing();
            assert_eq!(writer.observe(snapshot(2, seen), source), observation, "{case}");
            assert_eq!(writer.stored().launches, stored_launches, "{case}");
        }
    }

    #[test]
    fn an_unanswered_write_is_known_as_its_own_after_later_ones_were_refused() {
        let mut writer = writing();
        writer.went_unanswered(Uptime(0));
        assert_eq!(write(&mut writer, 3, 10), "revision 6 with 2 launches");
        writer.status_refused(Uptime(10_000));
        assert_eq!(write(&mut writer, 3, 20), "revision 6 with 3 launches");
        writer.status_refused(Uptime(20_000));
        let observation = writer.observe(snapshot(2, status(6, 2)), Source::Watch);
        assert_eq!(observation, Observation::OwnWrite { replaced: status(5, 1).into() });
    }

    #[test]
    fn the_next_write_depends_on_the_fate_of_the_last() {
        type Fate = fn(&mut StatusWriter);
        let in_flight: Fate = |_| {};
        let unanswered: Fate = |writer| writer.went_unanswered(Uptime(0));
        let refused: Fate = |writer| writer.status_refused(Uptime(0));
        let stored: Fate = |writer| {
            writer.answered();
            writer.observe(snapshot(2, status(6, 2)), Source::Reply);
        };
        let rolled_back: Fate = |writer| {
            writer.answered();
            writer.observe(snapshot(2, status(3, 0)), Source::Reply);
        };
        for (case, fate, launches, second, next) in [
            ("in flight", in_flight, 3, 60, "nothing"),
            ("unanswered a moment ago", unanswered, 3, 0, "nothing"),
            ("unanswered", unanswered, 3, 1, "revision 6 with 2 launches"),
            ("refused", refused, 3, 1, "revision 6 with 3 launches"),
            ("stored, with more to say", stored, 3, 0, "revision 7 with 3 launches"),
            ("stored", stored, 2, 0, "theirs gpujob.dev/mesos"),
            ("rolled back", rolled_back, 1, 0, "revision 6 with 1 launches"),
        ] {
            let mut writer = writing();
            fate(&mut writer);
            assert_eq!(write(&mut writer, launches, second), next, "{case}");
        }
    }
}
