//! Finds and kills the tasks that no job wants: those of a job that is gone, and those that a job has given up on.

use std::collections::BTreeMap;
use std::time::Duration;

use super::scope::Scope;
use crate::config::{Config, KILL_PERIOD};
use crate::interface::Ownership;
use gpujob_core::engine_io::{Call, Effect, MesosState, Update};
use gpujob_core::model::ids::{AgentId, JobUid, TaskAddress, TaskId};
use gpujob_core::model::time::{Alarm, Uptime, seconds};
use gpujob_core::model::wakeups::Wakeups;

/// A job that cannot say yet whether it wants a task is asked again this often.
const ASK_AGAIN_PERIOD: Duration = seconds(1);

pub struct Orphans {
    scope: Scope,
    reconcile_period: Duration,
    agents: BTreeMap<TaskId, AgentId>,
    next_kills: Wakeups<TaskId>,
    /// When next to ask Mesos for all of the framework's tasks.
    next_reconcile: Uptime,
}

impl Orphans {
    pub fn new(config: &Config) -> Self {
        Self {
            scope: Scope::new(config.watched.clone()),
            reconcile_period: config.reconcile_period,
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

    /// Takes in an update for a task whose job is not known here. Returns whether the task is an orphan.
    pub fn task_without_job_updated(&mut self, update: &Update, effects: &mut Vec<Effect>) -> bool {
        let Update { task, state, uuid, .. } = update;
        // An update without an id answers a reconciliation. If the task is over or unreachable, there is nothing to kill.
        if uuid.is_none() && !state.is_active() {
            self.remove(&task.task_id);
            return false;
        }
        let is_orphan = self.agents.contains_key(&task.task_id)
            || task.task_id.job().is_none_or(|uid| self.scope.covers(uid, effects));
        // A result in an unwatched namespace is not acknowledged, so its agent keeps it until the namespace is watched.
        if let Some(uuid) = uuid
            && (is_orphan || !state.is_terminal())
        {
            effects.push(Effect::Call(Call::Acknowledge { task: task.clone(), uuid: uuid.clone() }));
        }
        if is_orphan {
            self.updated(task.clone(), *state);
        }
        is_orphan
    }

    pub fn tasks_listed(&mut self, namespaces: Result<BTreeMap<JobUid, String>, String>, effects: &mut Vec<Effect>) {
        if self.scope.tasks_listed(namespaces, effects) {
            self.reconcile_soon();
        }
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

    pub fn advance(&mut self, ask_job: impl Fn(&TaskId) -> Ownership, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        if alarm.tick(&mut self.next_reconcile, self.reconcile_period) {
            effects.push(Effect::Call(Call::Reconcile(Vec::new())));
        }
        let now = alarm.now.uptime;
        for task_id in self.next_kills.take_due(now) {
            let Some(agent_id) = self.agents.get(&task_id).cloned() else { continue };
            match ask_job(&task_id) {
                Ownership::Live => self.remove(&task_id),
                Ownership::Undecided => self.next_kills.set(&task_id, Some(now + ASK_AGAIN_PERIOD)),
                Ownership::Disowned => {
                    self.next_kills.set(&task_id, Some(now + KILL_PERIOD));
                    effects.push(Effect::Call(Call::Kill { task: TaskAddress { task_id, agent_id } }));
                }
            }
        }
        self.next_kills.set_alarm(alarm);
        self.scope.list_tasks(effects, alarm);
    }
}
