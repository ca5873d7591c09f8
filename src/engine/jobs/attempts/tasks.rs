//! Reconciles, kills and acknowledges one job's launched tasks.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::config::KILL_PERIOD;
use gpujob_core::api::{TaskRecord, TaskState};
use gpujob_core::engine_io::{Call, Effect, MesosState};
use gpujob_core::model::ids::{OfferId, TaskId};
use gpujob_core::model::time::{Alarm, Moment, Uptime, backoff, seconds};

const FIRST_RECONCILE: Duration = seconds(5);
/// A task counts as unreachable when Mesos has not answered for this long. A new master is silent about a missing agent
/// for 10 minutes, and for ever about an agent that is marked gone.
const LONGEST_SILENCE: Duration = seconds(660);

#[derive(Default)]
pub struct Tasks {
    /// What is known of each task on the present connection to Mesos.
    probes: BTreeMap<TaskId, TaskProbe>,
    /// The acknowledgements of results that are not stored yet. Agents repeat those updates meanwhile.
    unacknowledged: BTreeMap<TaskId, Call>,
}

#[derive(Default)]
struct TaskProbe {
    /// Mesos has confirmed the task's stored state.
    is_confirmed: bool,
    next_reconcile: Uptime,
    /// How often Mesos has been asked since the task was last known to be running.
    reconciles: u32,
    unanswered_since: Option<Uptime>,
    next_kill: Uptime,
    /// The offers that the launch used.
    offer_ids: Vec<OfferId>,
}

/// Timers on whole seconds wake a job at most once a second, however many tasks it has.
fn on_whole_second(time: Uptime) -> Uptime {
    Uptime(time.0 - time.0.rem_euclid(1000))
}

impl Tasks {
    pub fn launched(&mut self, task_id: TaskId, offer_ids: Vec<OfferId>, now: Uptime) {
        let next_reconcile = on_whole_second(now + FIRST_RECONCILE);
        self.probes.insert(task_id, TaskProbe { next_reconcile, offer_ids, ..TaskProbe::default() });
    }

    pub fn updated(&mut self, task_id: &TaskId) {
        let probe = self.probes.entry(task_id.clone()).or_default();
        probe.is_confirmed = true;
        probe.unanswered_since = None;
    }

    pub fn ended(&mut self, task_id: &TaskId) {
        self.probes.remove(task_id);
        // Replace an emptied map: it keeps its last node, which adds up to megabytes over thousands of jobs.
        if self.probes.is_empty() {
            self.probes = BTreeMap::new();
        }
    }

    /// Forgets what the last connection has shown, so that every task is reconciled afresh.
    pub fn connection_changed(&mut self) {
        self.probes.clear();
    }

    pub fn is_confirmed(&self, task_id: &TaskId) -> bool {
        self.probes.get(task_id).is_some_and(|probe| probe.is_confirmed)
    }

    pub fn offers_of(&self, task_id: &TaskId) -> &[OfferId] {
        self.probes.get(task_id).map_or(&[], |probe| &probe.offer_ids)
    }

    /// Returns true, once, when Mesos has left the questions about a task unanswered for too long.
    pub fn give_up_on_answer(&mut self, task_id: &TaskId, now: Uptime) -> bool {
        let Some(probe) = self.probes.get_mut(task_id) else { return false };
        if probe.unanswered_since.is_none_or(|since| now.since(since) < LONGEST_SILENCE) {
            return false;
        }
        probe.is_confirmed = true;
        probe.unanswered_since = None;
        true
    }

    pub fn should_reconcile(&mut self, task: &TaskRecord, period: Duration, alarm: &mut Alarm) -> bool {
        let probe = self.probes.entry(task.id.clone()).or_default();
        let is_running = probe.is_confirmed && task.state == TaskState::Running;
        let pause = if is_running { period } else { backoff(FIRST_RECONCILE, probe.reconciles, period) };
        if !alarm.due(probe.next_reconcile) {
            return false;
        }
        probe.next_reconcile = on_whole_second(alarm.now.uptime + pause);
        alarm.set(probe.next_reconcile);
        probe.reconciles = if is_running { 0 } else { probe.reconciles.saturating_add(1) };
        probe.unanswered_since.get_or_insert(alarm.now.uptime);
        true
    }

    /// Mesos may drop a kill, so it is repeated until the task ends.
    pub fn should_kill(&mut self, task_id: &TaskId, alarm: &mut Alarm) -> bool {
        alarm.tick(&mut self.probes.entry(task_id.clone()).or_default().next_kill, KILL_PERIOD)
    }

    pub fn acknowledge_later(&mut self, task_id: &TaskId, call: Call) {
        self.unacknowledged.insert(task_id.clone(), call);
    }

    pub fn has_unacknowledged(&self) -> bool {
        !self.unacknowledged.is_empty()
    }

    pub fn acknowledge(&mut self, is_result_stored: impl Fn(&TaskId) -> bool, effects: &mut Vec<Effect>) {
        for (task_id, call) in std::mem::take(&mut self.unacknowledged) {
            if is_result_stored(&task_id) {
                effects.push(Effect::Call(call));
            } else {
                self.unacknowledged.insert(task_id, call);
            }
        }
    }
}

/// Takes in an update that does not end the task. `at` is when the agent made it.
pub fn update_task(task: &mut TaskRecord, state: MesosState, at: Moment, now: Moment) {
    if state == MesosState::Unreachable {
        return set_unreachable(task, now);
    }
    task.unreachable_time = None;
    // The master's echo of a failure shows no start, since the launch itself may have failed.
    if !matches!(state, MesosState::Starting | MesosState::Dropped | MesosState::Failed) {
        task.start_time.get_or_insert(at.stamp());
    }
    task.state = if task.start_time.is_some() { TaskState::Running } else { TaskState::Launching };
}

pub fn set_unreachable(task: &mut TaskRecord, now: Moment) {
    task.state = TaskState::Unreachable;
    task.unreachable_time.get_or_insert(now.stamp());
}
