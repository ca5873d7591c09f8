//! Finds and kills the tasks that no job wants: those of a job that is gone, and those that a job has given up on.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::config::KILL_PERIOD;
use crate::interface::TaskClaim;
use gpujob_core::engine_io::{Call, Effect, MesosState};
use gpujob_core::model::ids::{AgentId, TaskAddress, TaskId};
use gpujob_core::model::time::{Alarm, Uptime, seconds};
use gpujob_core::model::wakeups::Wakeups;

/// A job that cannot say yet whether it wants a task is asked again this often.
const CLAIM_PERIOD: Duration = seconds(1);

pub struct Orphans {
    reconcile_period: Duration,
    agents: BTreeMap<TaskId, AgentId>,
    next_kills: Wakeups<TaskId>,
    /// When next to ask Mesos for all of the framework's tasks.
    next_reconcile: Uptime,
}

impl Orphans {
    pub fn new(reconcile_period: Duration) -> Self {
        Self {
            reconcile_period,
            agents: BTreeMap::new(),
            next_kills: Wakeups::default(),
            next_reconcile: Uptime::default(),
        }
    }

    pub fn add(&mut self, task: TaskAddress) {
        if !self.agents.contains_key(&task.task_id) {
            self.next_kills.set(&task.task_id, Some(Uptime::default()));
            self.agents.insert(task.task_id, task.agent_id);
        }
    }

    /// Takes in an update for a task that no job counts as live.
    pub fn updated(&mut self, task: TaskAddress, state: MesosState) {
        if state.is_active() {
            self.add(task);
        } else {
            self.remove(&task.task_id);
        }
    }

    pub fn contains(&self, task_id: &TaskId) -> bool {
        self.agents.contains_key(task_id)
    }

    pub fn agents(&self) -> Vec<&AgentId> {
        self.agents.values().collect()
    }

    pub fn remove(&mut self, task_id: &TaskId) {
        self.agents.remove(task_id);
        self.next_kills.cancel(task_id);
    }

    pub fn reconcile_soon(&mut self) {
        self.next_reconcile = Uptime::default();
    }

    /// `claim_on` asks the task's job.
    pub fn kill(&mut self, claim_on: impl Fn(&TaskId) -> TaskClaim, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        if alarm.tick(&mut self.next_reconcile, self.reconcile_period) {
            effects.push(Effect::Call(Call::Reconcile(Vec::new())));
        }
        let now = alarm.now.uptime;
        for task_id in self.next_kills.take_due(now) {
            let Some(agent_id) = self.agents.get(&task_id).cloned() else { continue };
            match claim_on(&task_id) {
                TaskClaim::Live => self.remove(&task_id),
                TaskClaim::Undecided => self.next_kills.set(&task_id, Some(now + CLAIM_PERIOD)),
                TaskClaim::Disowned => {
                    self.next_kills.set(&task_id, Some(now + KILL_PERIOD));
                    effects.push(Effect::Call(Call::Kill { task: TaskAddress { task_id, agent_id } }));
                }
            }
        }
        self.next_kills.set_alarm(alarm);
    }
}
