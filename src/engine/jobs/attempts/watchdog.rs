//! Finds attempts that have been silent for their `idleTimeoutSeconds`.
//!
//! Only proven silence counts. An executor's sample proves the silence that it names, and a lack of samples proves
//! nothing. An image's entrypoint has no such executor, so its sandbox is polled: its silence counts from this leader's
//! first poll, and not while the sandbox is unreadable.

use std::collections::BTreeMap;
use std::time::Duration;

use gpujob_core::api::{JobStatus, StopReason, TaskRecord, TaskState};
use gpujob_core::engine_io::{Effect, Notice};
use gpujob_core::model::ids::{JobRef, TaskId};
use gpujob_core::model::sandbox::Activity;
use gpujob_core::model::task::SandboxAddress;
use gpujob_core::model::time::{Alarm, Uptime, seconds};
use gpujob_core::plan::{Plan, StepPlan};

const SHORTEST_PERIOD: Duration = seconds(1);
const LONGEST_PERIOD: Duration = seconds(60);
/// Sandboxes are polled this often per timeout. A hang is noticed at most two polls late.
const LOOKS_PER_TIMEOUT: u32 = 8;

#[derive(Default)]
pub struct Watchdog {
    /// What each task's latest sample has proved. The task may have written since, as no sample tells of that.
    sampled: BTreeMap<TaskId, Silence>,
    sightings: BTreeMap<TaskId, Sighting>,
    last_look: Uptime,
    /// The tasks in the unanswered poll.
    asked: Vec<TaskId>,
    has_warned: bool,
}

/// A time during which a task is known to have been silent.
#[derive(Clone, Copy)]
struct Silence {
    since: Uptime,
    until: Uptime,
}

struct Sighting {
    activity: Activity,
    /// From the answer that first showed this activity to the start of the latest poll that still found it.
    silence: Silence,
}

fn is_watched(task: &TaskRecord) -> bool {
    task.state == TaskState::Running && task.stop_reason.is_none() && !task.is_preparation()
}

impl Watchdog {
    /// Returns whether the task has been silent for so long that its attempt may have hung.
    pub fn sampled(&mut self, task: &TaskRecord, plan: &StepPlan, silent: Duration, now: Uptime) -> bool {
        let Some(timeout) = plan.idle_timeout else { return false };
        // A sample about memory or GPUs names no silence, and must not replace the proof of one.
        if !is_watched(task) || silent.is_zero() {
            return false;
        }
        self.sampled.insert(task.id.clone(), Silence { since: now - silent, until: now });
        silent >= timeout
    }

    /// Forgets the samples. A shorter timeout must not be applied to a silence that may have ended long ago.
    pub fn spec_edited(&mut self) {
        self.sampled = BTreeMap::new();
    }

    /// A rank's end also forgets the samples of its peers. A peer may have been silent only while that rank worked.
    pub fn task_ended(&mut self, task_id: &TaskId, is_rank: bool) {
        self.sampled.remove(task_id);
        if is_rank {
            self.sampled.retain(|other, _| other.step() != task_id.step());
        }
        // Replace an emptied map: it keeps its last node, which adds up to megabytes over thousands of jobs.
        if self.sampled.is_empty() {
            self.sampled = BTreeMap::new();
        }
    }

    pub fn look(
        &mut self,
        job: &JobRef,
        plan: &Plan,
        status: &JobStatus,
        effects: &mut Vec<Effect>,
        alarm: &mut Alarm,
    ) {
        let mut tasks = Vec::new();
        let mut period = LONGEST_PERIOD;
        for (step, step_plan) in status.steps.iter().zip(&plan.steps) {
            let is_polled = |task: &&TaskRecord| is_watched(task) && step_plan.plan_of_task(task.index).is_entrypoint();
            if let Some(timeout) = step_plan.idle_timeout
                && step_plan.task_plans().any(StepPlan::is_entrypoint)
                && step.tasks.iter().any(|task| is_polled(&task))
            {
                tasks.extend(step.tasks.iter().filter(is_polled));
                period = period.min(timeout / LOOKS_PER_TIMEOUT).max(SHORTEST_PERIOD);
            }
        }
        if tasks.is_empty() {
            self.sightings = BTreeMap::new();
        } else if self.asked.is_empty() && alarm.due(self.last_look + period) {
            self.last_look = alarm.now.uptime;
            self.asked = tasks.iter().map(|task| task.id.clone()).collect();
            let sandboxes = tasks.into_iter().map(SandboxAddress::from).collect();
            effects.push(Effect::ReadActivity { uid: job.uid.clone(), sandboxes });
        }
    }

    pub fn answered(
        &mut self,
        job: &JobRef,
        found: &BTreeMap<TaskId, Activity>,
        effects: &mut Vec<Effect>,
        now: Uptime,
    ) {
        let mut before = std::mem::take(&mut self.sightings);
        let mut has_missed_one = false;
        for task_id in std::mem::take(&mut self.asked) {
            let sighting = match (before.remove(&task_id), found.get(&task_id)) {
                (Some(old), Some(activity)) if old.activity == *activity => {
                    Sighting { silence: Silence { until: self.last_look, ..old.silence }, ..old }
                }
                (_, Some(&activity)) => Sighting { activity, silence: Silence { since: now, until: now } },
                (old, None) => {
                    has_missed_one = true;
                    let Some(old) = old else { continue };
                    old
                }
            };
            self.sightings.insert(task_id, sighting);
        }
        if has_missed_one && !std::mem::replace(&mut self.has_warned, true) {
            let message = "idleTimeoutSeconds is not enforced while the controller cannot read a task's sandbox; \
                           `gpujob doctor` checks that it can reach the agents";
            let notice = Notice { warning: true, reason: "Obstructed".into(), message: message.into() };
            effects.push(Effect::Notify { job: job.clone(), notice });
        }
    }

    /// Records the reason to stop each attempt that has hung. `status` must have the steps of `plan`.
    pub fn stop_hung(&self, plan: &Plan, status: &mut JobStatus) {
        for (step, step_plan) in status.steps.iter_mut().zip(&plan.steps) {
            let Some(timeout) = step_plan.idle_timeout else { continue };
            let mut live: Vec<&mut TaskRecord> = step.tasks.iter_mut().filter(|task| task.is_live()).collect();
            let tasks_per_attempt = if step_plan.gang().is_some() { live.len().max(1) } else { 1 };
            for attempt in live.chunks_mut(tasks_per_attempt) {
                if self.shared_silence(attempt).is_some_and(|silence| silence >= timeout) {
                    for task in attempt {
                        task.stop_reason = Some(StopReason::Hung);
                    }
                }
            }
        }
    }

    /// For how long all of the tasks are known to have been silent at once.
    fn shared_silence(&self, tasks: &[&mut TaskRecord]) -> Option<Duration> {
        let mut since = Uptime::default();
        let mut until = Uptime(i64::MAX);
        for task in tasks {
            if !is_watched(task) {
                return None;
            }
            let polled = self.sightings.get(&task.id).map(|sighting| &sighting.silence);
            let silence = polled.or(self.sampled.get(&task.id))?;
            since = since.max(silence.since);
            until = until.min(silence.until);
        }
        Some(until.since(since))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{alarm, live_task, one_step, plan, status_of};

    fn with_two_tasks(plan: &Plan) -> JobStatus {
        let mut status = status_of(plan);
        for index in 0..2 {
            let id = format!("uid.a.{index}").into();
            status.steps[0].tasks.push(TaskRecord {
                id,
                index: Some(index),
                state: TaskState::Running,
                ..live_task("a")
            });
        }
        status
    }

    fn sample(watchdog: &mut Watchdog, plan: &Plan, task: &TaskRecord, second: i64, silent: u32) {
        watchdog.sampled(task, &plan.steps[0], seconds(silent), Uptime(second * 1000));
    }

    fn hung(watchdog: &Watchdog, plan: &Plan, status: &mut JobStatus) -> Vec<bool> {
        watchdog.stop_hung(plan, status);
        status.steps[0].tasks.iter().map(|task| task.stop_reason.is_some()).collect()
    }

    /// Each sample is a task's index, the second of the sample's arrival, and the seconds of silence.
    #[test]
    fn an_index_hangs_by_itself_and_a_gang_when_its_ranks_silences_overlap_for_the_timeout() {
        for (kind, samples, expected) in [
            ("array: {count: 2}", &[(0, 100, 60), (1, 100, 59)][..], [true, false]),
            ("array: {count: 2}", &[(0, 100, 50), (0, 120, 50)], [false, false]),
            ("nodes: 2", &[(0, 100, 99)], [false, false]),
            ("nodes: 2", &[(0, 100, 70), (1, 200, 120)], [false, false]),
            ("nodes: 2", &[(0, 100, 70), (1, 105, 65)], [true, true]),
            ("nodes: 2", &[(0, 100, 70), (0, 102, 0), (1, 105, 65)], [true, true]),
            ("array: {count: 2}", &[(0, 100, 60), (0, 100, 0)], [true, false]),
        ] {
            let plan = one_step(&format!("idleTimeoutSeconds: 60, {kind}"));
            let mut status = with_two_tasks(&plan);
            let mut watchdog = Watchdog::default();
            for &(index, second, silent) in samples {
                sample(&mut watchdog, &plan, &status.steps[0].tasks[index], second, silent);
            }
            assert_eq!(hung(&watchdog, &plan, &mut status), expected, "{kind} {samples:?}");
        }
    }

    #[test]
    fn a_rank_that_was_silent_while_its_peer_worked_has_not_hung_when_the_peer_ends() {
        let plan = one_step("idleTimeoutSeconds: 60, nodes: 2");
        let mut status = with_two_tasks(&plan);
        let mut watchdog = Watchdog::default();
        sample(&mut watchdog, &plan, &status.steps[0].tasks[0], 100, 90);
        status.steps[0].tasks[1].state = TaskState::Ended;
        watchdog.task_ended(&status.steps[0].tasks[1].id, true);
        assert_eq!(hung(&watchdog, &plan, &mut status), [false, false]);
        sample(&mut watchdog, &plan, &status.steps[0].tasks[0], 110, 100);
        assert_eq!(hung(&watchdog, &plan, &mut status), [true, false]);
    }

    #[test]
    fn only_entrypoints_are_polled() {
        for (action, polls) in [("script: x", 0), ("image: x", 1)] {
            let plan = plan(&format!("steps: [{{name: a, {action}, idleTimeoutSeconds: 60, nodes: 2}}]"));
            let mut effects = Vec::new();
            Watchdog::default().look(&JobRef::default(), &plan, &with_two_tasks(&plan), &mut effects, &mut alarm());
            assert_eq!(effects.len(), polls, "{action}");
        }
    }
}
