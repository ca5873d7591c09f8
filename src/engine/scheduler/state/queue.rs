//! The steps that wait for an offer, in one line for each namespace.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::scheduler::state::hold::Hold;
use crate::scheduler::state::precedence::Precedence;
use crate::config::Scheduling;
use crate::interface::{QueuePosition, StepRequest};
use gpujob_core::model::amounts::ResourceKind;
use gpujob_core::model::demand::Demand;
use gpujob_core::model::ids::{JobUid, StepKey};
use gpujob_core::model::time::{Moment, Uptime, seconds};

/// An offer that is on its way arrives within this. It is longer than a decline filter and an allocation round together.
pub const OFFER_PATIENCE: Duration = seconds(10);

/// The steps of each job, in the order in which the jobs are served.
type Line = BTreeMap<Arc<QueuePosition>, Vec<QueuedStep>>;

#[derive(Default)]
pub struct Queue {
    /// No line is empty.
    lines: BTreeMap<String, Line>,
    positions: BTreeMap<JobUid, Arc<QueuePosition>>,
}

pub struct QueuedStep {
    pub key: StepKey,
    pub position: Arc<QueuePosition>,
    pub demand: Demand,
    pub count: u32,
    pub has_tasks: bool,
    pub is_exclusive: bool,
    /// Since when the step has waited, by its status.
    pub queued: Moment,
    pub history: History,
}

/// What has happened to a demand while it was in the queue.
#[derive(Clone, Copy)]
pub struct History {
    /// Since when this engine has known the demand.
    pub since: Uptime,
    /// The last rule that kept it from an offer, and when.
    pub last_hold: Option<(Hold, Uptime)>,
    /// The numbers in the step's message are about this demand.
    pub is_explained: bool,
    pub explained_precedence: Option<Precedence>,
}

impl QueuedStep {
    pub fn namespace(&self) -> &str {
        &self.position.namespace
    }

    pub fn needs_gpus(&self) -> bool {
        self.demand.groups().any(|(member, _)| member.shape.need[ResourceKind::Gpu] > 0)
    }

    /// An array of which some indexes are running has not been waiting.
    pub fn has_waited(&self, duration: Duration, now: Moment) -> bool {
        !self.has_tasks && now.since(self.queued) >= duration
    }

    pub fn is_promoted(&self, rules: Scheduling, now: Moment) -> bool {
        rules.promote_after.is_some_and(|duration| self.has_waited(duration, now))
    }

    /// The longest that its next task can hold an agent. Setting up a workspace takes as long as the downloads do.
    pub fn time_limit(&self) -> Option<Duration> {
        if self.is_exclusive { None } else { self.demand.time_limit }
    }

    /// The rule that has kept the step from an offer lately.
    pub fn recent_hold(&self, now: Uptime) -> Option<Hold> {
        let (hold, at) = self.history.last_hold?;
        (now.since(at) < OFFER_PATIENCE).then_some(hold)
    }
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Replaces all that a job has in the queue. Returns the demands that it did not have there before.
    pub fn replace(&mut self, position: QueuePosition, requests: Vec<StepRequest>, now: Uptime) -> Vec<Demand> {
        let before = self.remove(&position.uid);
        if requests.is_empty() {
            return Vec::new();
        }
        let position = Arc::new(position);
        let mut new_demands = Vec::new();
        let mut steps = Vec::with_capacity(requests.len());
        for StepRequest { step, demand, count, has_tasks, is_exclusive, queued } in requests {
            // A step's own history comes first, but one that takes over another's demand takes over its history too.
            let own = before.iter().find(|old| old.key.step == step && old.demand == demand);
            let history = match own.or_else(|| before.iter().find(|old| old.demand == demand)) {
                Some(old) => old.history,
                None => {
                    new_demands.push(demand.clone());
                    History { since: now, last_hold: None, is_explained: false, explained_precedence: None }
                }
            };
            let key = StepKey { job: position.uid.clone(), step };
            steps.push(QueuedStep {
                key,
                position: position.clone(),
                demand,
                count,
                has_tasks,
                is_exclusive,
                queued,
                history,
            });
        }
        self.positions.insert(position.uid.clone(), position.clone());
        self.lines.entry(position.namespace.clone()).or_default().insert(position, steps);
        new_demands
    }

    pub fn remove(&mut self, job: &JobUid) -> Vec<QueuedStep> {
        let Some(position) = self.positions.remove(job) else { return Vec::new() };
        let Some(line) = self.lines.get_mut(&position.namespace) else { return Vec::new() };
        let steps = line.remove(&position).unwrap_or_default();
        if line.is_empty() {
            self.lines.remove(&position.namespace);
        }
        steps
    }

    pub fn get(&self, key: &StepKey) -> Option<&QueuedStep> {
        self.steps_at(self.positions.get(&key.job)?).find(|step| step.key == *key)
    }

    pub fn get_mut(&mut self, key: &StepKey) -> Option<&mut QueuedStep> {
        let position = self.positions.get(&key.job)?;
        self.lines.get_mut(&position.namespace)?.get_mut(position)?.iter_mut().find(|step| step.key == *key)
    }

    /// The steps of the job at this position.
    pub fn steps_at(&self, position: &QueuePosition) -> impl Iterator<Item = &QueuedStep> {
        self.lines.get(&position.namespace).and_then(|line| line.get(position)).into_iter().flatten()
    }

    pub fn steps(&self) -> impl Iterator<Item = &QueuedStep> {
        self.lines().flatten()
    }

    pub fn steps_mut(&mut self) -> impl Iterator<Item = &mut QueuedStep> {
        self.lines.values_mut().flat_map(Line::values_mut).flatten()
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.lines.keys().map(String::as_str)
    }

    /// The steps of each namespace, in order.
    pub fn lines(&self) -> impl Iterator<Item = impl Iterator<Item = &QueuedStep>> {
        self.lines.values().map(|line| line.values().flatten())
    }

    pub fn line_of(&self, namespace: &str) -> impl Iterator<Item = &QueuedStep> {
        self.lines.get(namespace).into_iter().flat_map(Line::values).flatten()
    }
}
