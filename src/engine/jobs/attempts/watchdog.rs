//! Finds attempts that have been silent for their `idleTimeoutSeconds`.
//!
//! Only observed silence counts: none from before this leader's first poll, or while a sandbox is unreadable.

use std::collections::BTreeMap;
use std::time::Duration;

use gpujob_core::api::{JobStatus, StopReason, TaskRecord, TaskState};
use gpujob_core::engine_io::{Effect, Notice};
use gpujob_core::model::ids::{JobRef, TaskId};
use gpujob_core::model::sandbox::Activity;
use gpujob_core::model::task::SandboxAddress;
use gpujob_core::model::time::{Alarm, Uptime, seconds};
use gpujob_core::plan::Plan;

const SHORTEST_PERIOD: Duration = seconds(1);
const LONGEST_PERIOD: Duration = seconds(60);
/// Sandboxes are polled this often per timeout. A hang is noticed at most two polls late.
const LOOKS_PER_TIMEOUT: u32 = 8;
/// An agent gives the time of a file in whole seconds.
const HEARTBEAT_PRECISION: Duration = seconds(1);

#[derive(Default)]
pub struct Watchdog {
    sightings: BTreeMap<TaskId, Sighting>,
    last_look: Uptime,
    /// The tasks in the unanswered poll.
    asked: Vec<TaskId>,
    has_warned: bool,
}

struct Sighting {
    activity: Activity,
    /// When a poll's answer first showed this activity.
    since: Uptime,
    /// The start of the latest poll that still found this activity.
    until: Uptime,
}

fn is_watched(task: &TaskRecord) -> bool {
    task.state == TaskState::Running && task.stop_reason.is_none() && !task.prepares_workspace()
}

impl Watchdog {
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
            if let Some(timeout) = step_plan.idle_timeout
                && step.tasks.iter().any(is_watched)
            {
                tasks.extend(step.tasks.iter().filter(|task| is_watched(task)));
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
                (Some(old), Some(activity)) if old.activity == *activity => Sighting { until: self.last_look, ..old },
                (_, Some(&activity)) => Sighting { activity, since: now, until: now },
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
                if self.shared_silence(attempt).is_some_and(|silence| silence >= timeout + HEARTBEAT_PRECISION) {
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
            let sighting = self.sightings.get(&task.id).filter(|_| is_watched(task))?;
            since = since.max(sighting.since);
            until = until.min(sighting.until);
        }
        Some(until.since(since))
    }
}
