//! Follows how long each task's GPUs have all been idle, warns the task, and says when it may be reclaimed.
//!
//! Only proven idleness counts: a sample proves the time that it names, and a lack of samples proves nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::interface::Turn;
use gpujob_core::api::{JobStatus, TaskRecord, TaskState};
use gpujob_core::model::gpu::LONGEST_SAMPLE_PERIOD;
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::time::{Alarm, Moment, Now, Uptime, seconds};
use gpujob_core::plan::Plan;

/// A sample says what the GPUs are doing now for this long. The sample that tells of new work can be lost.
const FRESH_FOR: Duration = LONGEST_SAMPLE_PERIOD.saturating_mul(2);
/// A warning outlasts a lack of samples for this long, so that a new leader or a short outage does not repeat it.
const WARNING_OUTLASTS_SILENCE: Duration = seconds(300);
const LONGEST_NOTICE: Duration = seconds(600);

#[derive(Default)]
pub struct Idleness {
    by_task: BTreeMap<TaskId, Watch>,
    /// The tasks that may be reclaimed as of the last `review`, and how long their attempt has been idle.
    reclaimable: BTreeMap<TaskId, Duration>,
}

#[derive(Default)]
struct Watch {
    gpus: u32,
    /// The GPUs may have been busy at any time up to this one.
    idle_since: Uptime,
    /// What the latest sample has proved, or `None` if none has come on the present connection to Mesos.
    idle_for: Option<Duration>,
    /// When that sample came, or else when this leader first looked for one.
    heard: Uptime,
    /// When this leader first saw the task's warning in the stored status.
    warning_stored: Option<Uptime>,
}

/// How long before the idle limit a task is warned.
fn notice_of(limit: Duration) -> Duration {
    (limit / 5).min(LONGEST_NOTICE)
}

/// What the length of a task's idleness calls for.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Nothing,
    Warning,
    Reclaiming,
}

impl Stage {
    fn of(idle_for: Duration, limit: Duration) -> Self {
        if idle_for >= limit {
            Self::Reclaiming
        } else if idle_for >= limit - notice_of(limit) {
            Self::Warning
        } else {
            Self::Nothing
        }
    }
}

impl Watch {
    fn fresh_idleness(&self, now: Uptime) -> Option<Duration> {
        if now.since(self.heard) < FRESH_FOR { self.idle_for } else { None }
    }
}

impl Idleness {
    /// `limit` is `None` if the task is never reclaimed. Most samples call for no turn.
    pub fn sampled(&mut self, task: &TaskRecord, claimed: Duration, limit: Option<Duration>, now: Now) -> Turn {
        let watch = self.by_task.entry(task.id.clone()).or_default();
        let before = watch.fresh_idleness(now.uptime);
        // A step can forge a sample, so believe no idleness from before its start, or against an earlier sample.
        let run_time = task.start_time.as_ref().map_or(Duration::ZERO, |start| now.wall.since(Moment::after(start)));
        watch.idle_since = watch.idle_since.max(now.uptime - claimed.min(run_time));
        let idle_for = now.uptime.since(watch.idle_since);
        watch.idle_for = Some(idle_for);
        watch.heard = now.uptime;
        watch.gpus = task.gpus;

        let Some(limit) = limit else { return Turn::NotNeeded };
        let stage = Stage::of(idle_for, limit);
        let stage_before = before.map(|idle_for| Stage::of(idle_for, limit));
        let is_warned = task.idle_limit_seconds.is_some();
        if stage < Stage::Reclaiming && self.reclaimable.contains_key(&task.id) {
            Turn::AtOnce
        } else if stage_before != Some(stage) && (stage > Stage::Nothing || is_warned) {
            Turn::Soon
        } else {
            Turn::NotNeeded
        }
    }

    /// Forgets the samples, since any that were sent without a connection are lost.
    pub fn connection_changed(&mut self) {
        self.by_task.values_mut().for_each(|watch| watch.idle_for = None);
    }

    pub fn task_ends(&mut self, status: &mut JobStatus, task_id: &TaskId) {
        self.by_task.remove(task_id);
        self.reclaimable.remove(task_id);
        // Replace an emptied map: it keeps its last node, which adds up to megabytes over thousands of jobs.
        if self.by_task.is_empty() {
            *self = Self::default();
        }
        if let Some(task) = status.live_tasks_mut().find(|task| task.id == *task_id) {
            task.idle_limit_seconds = None;
        }
    }

    /// The GPUs of the tasks whose GPUs are all idle now, or `None` if no task is being measured.
    pub fn idle_gpus(&self, now: Uptime) -> Option<u64> {
        let of_task = |watch: &Watch| Some(if watch.fresh_idleness(now)?.is_zero() { 0 } else { watch.gpus.into() });
        self.by_task.values().filter_map(of_task).reduce(u64::saturating_add)
    }

    /// For how long the task has been idle, if it may be reclaimed or is being reclaimed.
    pub fn reclaimable_after(&self, task: &TaskRecord) -> Option<Duration> {
        match task.stop_reason {
            None => self.reclaimable.get(&task.id).copied(),
            Some(_) => task.reclaimed_after_seconds.map(seconds),
        }
    }

    /// Sets and clears the warnings, and finds the tasks that may be reclaimed. `status` must have the steps of `plan`.
    /// Without a `plan` or a `limit`, no task is reclaimed.
    pub fn review(
        &mut self,
        status: &mut JobStatus,
        stored: &JobStatus,
        plan: Option<&Plan>,
        limit: Option<Duration>,
        alarm: &mut Alarm,
    ) {
        self.reclaimable.clear();
        let (Some(plan), Some(limit)) = (plan, limit) else {
            status.live_tasks_mut().for_each(|task| task.idle_limit_seconds = None);
            return;
        };
        let is_warned = |task: &&TaskRecord| task.idle_limit_seconds == Some(whole_seconds(limit));
        let stored_warnings: BTreeSet<&TaskId> = stored.live_tasks().filter(is_warned).map(|task| &task.id).collect();
        for (step, step_plan) in status.steps.iter_mut().zip(&plan.steps) {
            let mut live: Vec<&mut TaskRecord> = step.tasks.iter_mut().filter(|task| task.is_live()).collect();
            let tasks_per_attempt = if step_plan.gang().is_some() { live.len().max(1) } else { 1 };
            for attempt in live.chunks_mut(tasks_per_attempt) {
                if attempt.iter().all(|task| task.stop_reason.is_none()) {
                    self.review_warning(attempt, &stored_warnings, limit, alarm);
                    self.review_reclaimable(attempt, limit, alarm);
                }
            }
        }
    }

    /// For how long the attempt's GPUs have all been idle. Gives `None` unless it has GPUs, and all are being measured.
    fn shared_idleness(&self, attempt: &[&mut TaskRecord], now: Uptime) -> Option<Duration> {
        if attempt.iter().any(|task| task.state != TaskState::Running) {
            return None;
        }
        let with_gpus = attempt.iter().filter(|task| task.gpus > 0);
        // `None` sorts first, so one unmeasured member makes the whole attempt unmeasured.
        with_gpus.map(|task| self.by_task.get(&task.id)?.fresh_idleness(now)).min().flatten()
    }

    fn review_warning(
        &mut self,
        attempt: &mut [&mut TaskRecord],
        stored_warnings: &BTreeSet<&TaskId>,
        limit: Duration,
        alarm: &mut Alarm,
    ) {
        let now = alarm.now.uptime;
        let warning = Some(whole_seconds(limit));
        let is_warned = match self.shared_idleness(attempt, now) {
            Some(idle_for) if Stage::of(idle_for, limit) >= Stage::Warning => true,
            _ => attempt.iter().all(|task| task.idle_limit_seconds == warning),
        };
        let is_warned = is_warned && attempt.iter().all(|task| self.may_still_be_idle(task, limit, alarm));
        for task in attempt {
            task.idle_limit_seconds = if is_warned { warning } else { None };
            let Some(watch) = self.by_task.get_mut(&task.id) else { continue };
            if is_warned && stored_warnings.contains(&task.id) {
                watch.warning_stored.get_or_insert(now);
            } else {
                watch.warning_stored = None;
            }
        }
    }

    fn may_still_be_idle(&mut self, task: &TaskRecord, limit: Duration, alarm: &mut Alarm) -> bool {
        let unheard = || Watch { heard: alarm.now.uptime, ..Watch::default() };
        let watch = self.by_task.entry(task.id.clone()).or_insert_with(unheard);
        if task.gpus == 0 {
            return true;
        }
        let was_busy = watch.idle_for.is_some_and(|idle_for| Stage::of(idle_for, limit) == Stage::Nothing);
        !was_busy && !alarm.due(watch.heard + WARNING_OUTLASTS_SILENCE)
    }

    fn review_reclaimable(&mut self, attempt: &[&mut TaskRecord], limit: Duration, alarm: &mut Alarm) {
        let Some(idle_for) = self.shared_idleness(attempt, alarm.now.uptime) else { return };
        let has_had_notice = |task: &&mut TaskRecord| {
            let warning_stored = self.by_task.get(&task.id).and_then(|watch| watch.warning_stored);
            warning_stored.is_some_and(|stored| alarm.due(stored + notice_of(limit)))
        };
        if idle_for < limit || !attempt.iter().all(has_had_notice) {
            return;
        }
        for task in attempt {
            self.reclaimable.insert(task.id.clone(), idle_for);
            if task.gpus > 0
                && let Some(watch) = self.by_task.get(&task.id)
            {
                alarm.set(watch.heard + FRESH_FOR);
            }
        }
    }
}

pub fn whole_seconds(duration: Duration) -> u32 {
    duration.as_secs().try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{NOW, live_task, one_step, status_of};
    use gpujob_core::model::time::hours;

    const LIMIT: Duration = seconds(100);

    /// One task that has started just before second 0.
    struct Bench {
        idleness: Idleness,
        plan: Plan,
        status: JobStatus,
        stored: JobStatus,
    }

    fn at(second: u32) -> Now {
        Now { uptime: Uptime(0) + seconds(second), wall: NOW + seconds(second) }
    }

    impl Bench {
        fn new() -> Self {
            let plan = one_step("");
            let mut status = status_of(&plan);
            let start_time = Some((NOW - seconds(1)).stamp());
            status.steps[0].tasks.push(TaskRecord { gpus: 1, state: TaskState::Running, start_time, ..live_task("a") });
            Self { idleness: Idleness::default(), plan, stored: status.clone(), status }
        }

        fn reclaimable_at_second_120() -> Self {
            let mut bench = Self::new();
            bench.sample(100, seconds(100));
            bench.store(100);
            bench.sample(120, seconds(120));
            assert!(bench.is_reclaimable());
            bench
        }

        fn task(&self) -> &TaskRecord {
            &self.status.steps[0].tasks[0]
        }

        fn review(&mut self, second: u32) {
            let alarm = &mut Alarm::new(at(second));
            self.idleness.review(&mut self.status, &self.stored, Some(&self.plan), Some(LIMIT), alarm);
        }

        fn sample(&mut self, second: u32, idle_for: Duration) -> Turn {
            let turn = self.idleness.sampled(&self.status.steps[0].tasks[0], idle_for, Some(LIMIT), at(second));
            self.review(second);
            turn
        }

        fn store(&mut self, second: u32) {
            self.stored = self.status.clone();
            self.review(second);
        }

        fn is_reclaimable(&self) -> bool {
            self.idleness.reclaimable_after(self.task()).is_some()
        }
    }

    #[test]
    fn only_a_sample_that_changes_something_asks_for_a_turn() {
        let mut bench = Bench::new();
        for (second, idle, turn) in [
            (10, 0, Turn::NotNeeded),
            (25, 15, Turn::NotNeeded),
            (90, 80, Turn::Soon),
            (105, 95, Turn::NotNeeded),
            (120, 110, Turn::Soon),
            (135, 125, Turn::NotNeeded),
            (136, 0, Turn::AtOnce),
        ] {
            assert_eq!(bench.sample(second, seconds(idle)), turn, "second {second}");
            bench.store(second);
        }
    }

    #[test]
    fn the_notice_counts_from_when_the_warning_is_stored() {
        let mut bench = Bench::new();
        for second in [80, 500] {
            bench.sample(second, seconds(second));
            assert_eq!((bench.task().idle_limit_seconds, bench.is_reclaimable()), (Some(100), false));
        }
        bench.store(500);
        for (second, is_reclaimable) in [(519, false), (520, true), (529, true), (530, false)] {
            bench.review(second);
            assert_eq!(bench.is_reclaimable(), is_reclaimable, "second {second}");
        }
        assert!(bench.task().idle_limit_seconds.is_some());
        bench.review(800);
        assert_eq!(bench.task().idle_limit_seconds, None);
    }

    #[test]
    fn no_idleness_is_believed_from_before_the_start_or_before_a_busy_sample() {
        let mut bench = Bench::new();
        for (second, claimed) in [(79, hours(9)), (200, Duration::ZERO), (279, hours(9))] {
            bench.sample(second, claimed);
            assert_eq!(bench.task().idle_limit_seconds, None, "second {second}");
        }
    }

    #[test]
    fn a_sample_from_an_earlier_connection_proves_nothing() {
        let mut bench = Bench::reclaimable_at_second_120();
        bench.idleness.connection_changed();
        bench.review(121);
        assert!(!bench.is_reclaimable());
    }
}
