//! What a round has granted so far.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::queue::QueuedStep;
use crate::interface::Grant;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::{AgentId, JobUid, StepKey};
use gpujob_core::model::offer::sum_pieces;

#[derive(Default)]
pub struct Ledger {
    /// A gang's grants are in the order of its ranks.
    grants: BTreeMap<StepKey, Vec<Grant>>,
    by_namespace: BTreeMap<String, Amounts>,
    by_agent: BTreeMap<AgentId, Vec<GrantedTask>>,
    /// The jobs that have had an exclusive request served.
    served_exclusively: BTreeSet<JobUid>,
}

pub struct GrantedTask {
    pub amounts: Amounts,
    pub time_limit: Option<Duration>,
}

impl Ledger {
    pub fn add(&mut self, step: &QueuedStep, grant: Grant) {
        let amounts = sum_pieces(&grant.pieces);
        let task = GrantedTask { amounts, time_limit: step.time_limit() };
        self.by_agent.entry(grant.agent_id.clone()).or_default().push(task);
        self.grants.entry(step.key.clone()).or_default().push(grant);
        self.charge(step, amounts);
        if step.is_exclusive {
            self.served_exclusively.insert(step.key.job.clone());
        }
    }

    /// Counts the amounts towards the share and the quotas of the step's namespace.
    pub fn charge(&mut self, step: &QueuedStep, amounts: Amounts) {
        let granted = self.by_namespace.entry(step.namespace().into()).or_default();
        *granted = granted.plus(amounts);
    }

    pub fn tasks_on(&self, agent_id: &AgentId) -> &[GrantedTask] {
        self.by_agent.get(agent_id).map_or(&[], Vec::as_slice)
    }

    pub fn granted_on(&self, agent_id: &AgentId) -> Amounts {
        self.tasks_on(agent_id).iter().map(|task| task.amounts).sum()
    }

    pub fn granted_to(&self, namespace: &str) -> Amounts {
        self.by_namespace.get(namespace).copied().unwrap_or_default()
    }

    pub fn steps_served(&self) -> usize {
        self.grants.len()
    }

    pub fn has_served(&self, step: &QueuedStep) -> bool {
        self.grants.contains_key(&step.key)
    }

    /// How many more times the step wants its demand met.
    pub fn left_to_grant(&self, step: &QueuedStep) -> u64 {
        if step.is_exclusive && self.served_exclusively.contains(&step.key.job) {
            return 0;
        }
        let granted = self.grants.get(&step.key).map_or(0, Vec::len) / step.demand.task_count();
        u64::from(step.count).saturating_sub(granted as u64)
    }

    pub fn into_grants(self) -> BTreeMap<StepKey, Vec<Grant>> {
        self.grants
    }
}
