//! The steps that wait for an offer, in one line for each namespace.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::interface::{QueuePosition, StepRequest};
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::demand::{Demand, Site};
use gpujob_core::model::ids::{JobUid, StepKey};
use gpujob_core::model::time::{Moment, Uptime, seconds};

/// An offer that is on its way arrives within this time, which exceeds a decline filter plus an allocation round.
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
    pub queued: Moment,
    pub reclaimed_after: Duration,
    pub history: History,
}

#[derive(Clone, Copy, Default)]
pub struct History {
    /// When this engine first saw the step's demand.
    pub since: Uptime,
    pub held_back: Option<HeldBack>,
    /// The step's message is about the current demand.
    pub is_explained: bool,
    /// What the step's message said about room that is kept for the step.
    pub explained_kept_room: Option<&'static str>,
}

/// The last obstacle that kept a step from an offer.
#[derive(Clone, Copy)]
pub struct HeldBack {
    pub message: &'static str,
    /// The list of agents does not show the obstacle, so gathering more offers would not help.
    pub shows_only_in_offers: bool,
    pub at: Uptime,
}

impl QueuedStep {
    fn is_for(&self, request: &StepRequest) -> bool {
        let StepRequest { step, demand, count, has_tasks, is_exclusive, queued, reclaimed_after } = request;
        self.key.step == *step
            && self.demand == *demand
            && self.count == *count
            && self.has_tasks == *has_tasks
            && self.is_exclusive == *is_exclusive
            && self.queued == *queued
            && self.reclaimed_after == *reclaimed_after
    }

    pub fn namespace(&self) -> &str {
        &self.position.namespace
    }

    pub fn needs_gpus(&self) -> bool {
        self.demand.needs_gpus()
    }

    /// An array with running indexes does not count as waiting.
    pub fn has_waited(&self, duration: Duration, now: Moment) -> bool {
        !self.has_tasks && now.since(self.queued) >= duration
    }

    /// The total need of all tasks that the step could launch now.
    pub fn need_of_all(&self) -> Amounts {
        self.demand.total_need().times(self.count.into())
    }

    /// The longest that the next task can run. Setting up a workspace has no limit, since downloads have none.
    pub fn time_limit(&self) -> Option<Duration> {
        if self.is_exclusive { None } else { self.demand.time_limit }
    }

    pub fn lately_held_back(&self, now: Uptime) -> Option<HeldBack> {
        self.history.held_back.filter(|held_back| now.since(held_back.at) < OFFER_PATIENCE)
    }
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Whether the job has exactly these steps in the queue, at this position.
    pub fn holds(&self, position: &QueuePosition, requests: &[StepRequest]) -> bool {
        let Some(known) = self.positions.get(&position.uid) else { return requests.is_empty() };
        **known == *position
            && self.steps_at(position).count() == requests.len()
            && self.steps_at(position).zip(requests).all(|(step, request)| step.is_for(request))
    }

    /// Replaces all the steps that a job has in the queue. Returns the demands that the job did not have before.
    pub fn replace(&mut self, position: QueuePosition, requests: Vec<StepRequest>, now: Uptime) -> Vec<Demand> {
        let before = self.remove(&position.uid);
        if requests.is_empty() {
            return Vec::new();
        }
        let position = Arc::new(position);
        let mut new_demands = Vec::new();
        let mut steps = Vec::with_capacity(requests.len());
        for StepRequest { step, demand, count, has_tasks, is_exclusive, queued, reclaimed_after } in requests {
            // A step keeps its own history, or else inherits that of an earlier step of the job with the same demand.
            let own = before.iter().find(|old| old.key.step == step && old.demand == demand);
            let history = match own.or_else(|| before.iter().find(|old| old.demand == demand)) {
                Some(old) => old.history,
                None => {
                    new_demands.push(demand.clone());
                    History { since: now, ..History::default() }
                }
            };
            let key = StepKey { job: position.uid.clone(), step };
            let position = position.clone();
            steps.push(QueuedStep {
                key,
                position,
                demand,
                count,
                has_tasks,
                is_exclusive,
                queued,
                reclaimed_after,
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

    pub fn lines(&self) -> impl Iterator<Item = impl Iterator<Item = &QueuedStep>> {
        self.lines.values().map(|line| line.values().flatten())
    }

    pub fn line_of(&self, namespace: &str) -> impl Iterator<Item = &QueuedStep> {
        self.lines.get(namespace).into_iter().flat_map(Line::values).flatten()
    }
}

/// Caches a result for each demand, since many steps of a deep queue ask for the same.
#[derive(Default)]
pub struct ByDemand<V>(BTreeMap<Demand, V>);

impl<V: Clone> ByDemand<V> {
    pub fn get(&self, demand: &Demand) -> Option<&V> {
        self.0.get(demand)
    }

    /// A demand that involves a volume is not cached, since only one job has it.
    pub fn insert(&mut self, demand: &Demand, value: V) {
        if matches!(demand.site, Site::Anywhere | Site::Suiting(_)) {
            self.0.insert(demand.clone(), value);
        }
    }

    pub fn get_or_insert_with(&mut self, demand: &Demand, work_out: impl FnOnce() -> V) -> V {
        self.get(demand).cloned().unwrap_or_else(|| {
            let value = work_out();
            self.insert(demand, value.clone());
            value
        })
    }

    pub fn remove(&mut self, demand: &Demand) {
        self.0.remove(demand);
    }
}
