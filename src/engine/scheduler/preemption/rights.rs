//! Which tasks a waiting step may have preempted.

use std::collections::BTreeMap;

use crate::scheduler::state::occupancy::{Occupancy, RunningJob};
use crate::scheduler::state::queue::QueuedStep;
use crate::scheduler::state::shares::Shares;
use crate::scheduler::preemption::victims::{Victim, held_by_namespace};
use crate::interface::PreemptionCause;
use gpujob_core::model::amounts::{Amounts, ResourceKind};

/// What the namespaces will hold once the preemptions and claims so far have taken effect.
pub struct Holdings<'a> {
    pub shares: &'a Shares,
    held: BTreeMap<&'a str, Amounts>,
    /// Of the namespace's preemptible jobs that are running.
    lowest_priority: BTreeMap<&'a str, i32>,
}

#[derive(Clone, Copy)]
pub struct Rights<'a> {
    pub step: &'a QueuedStep,
    pub is_urgent: bool,
    /// With the step, its namespace is still within its guarantee.
    pub is_guaranteed: bool,
}

impl<'a> Holdings<'a> {
    pub fn new(shares: &'a Shares, occupancy: &'a Occupancy) -> Self {
        let mut lowest_priority = BTreeMap::new();
        for job in occupancy.jobs().filter(|job| job.is_preemptible()) {
            let lowest = lowest_priority.entry(job.position.namespace.as_str()).or_insert(i32::MAX);
            *lowest = job.position.priority.0.min(*lowest);
        }
        Self { shares, held: held_by_namespace(occupancy), lowest_priority }
    }

    pub fn of(&self, namespace: &str) -> Amounts {
        self.held.get(namespace).copied().unwrap_or_default()
    }

    pub fn add(&mut self, namespace: &'a str, amounts: Amounts) {
        self.held.insert(namespace, self.of(namespace).plus(amounts));
    }

    pub fn remove(&mut self, victim: &Victim<'a>) {
        self.held.insert(victim.namespace(), self.of(victim.namespace()).minus(victim.amounts()));
    }

    /// What the namespace holds once these victims have gone too.
    pub fn without<'v>(&self, namespace: &str, victims: impl Iterator<Item = &'v Victim<'v>>) -> Amounts {
        self.of(namespace).minus(victims.filter(|victim| victim.namespace() == namespace).map(Victim::amounts).sum())
    }

    /// Gives `None` if the step has no right to anyone's room.
    pub fn rights_of(&self, step: &'a QueuedStep) -> Option<Rights<'a>> {
        if step.position.is_reader() {
            return None;
        }
        let namespace = step.namespace();
        let gpus = step.demand.total_need()[ResourceKind::Gpu];
        let held = self.of(namespace)[ResourceKind::Gpu];
        let is_urgent = self.shares.is_urgent(&step.position);
        let is_guaranteed = gpus > 0 && held.saturating_add(gpus) <= self.shares.guaranteed_gpus(namespace);
        let outranks_one = self.lowest_priority.get(namespace).is_some_and(|lowest| *lowest < step.position.priority.0);
        (is_urgent || is_guaranteed || outranks_one).then_some(Rights { step, is_urgent, is_guaranteed })
    }
}

impl Rights<'_> {
    /// Whether the step goes ahead of other namespaces, and not only of its own.
    pub fn reach_other_namespaces(&self) -> bool {
        self.is_urgent || self.is_guaranteed
    }

    /// Why the step may have tasks of the job preempted, if it may. `held` is what the job's namespace holds.
    pub fn cause_against(&self, job: &RunningJob, held: Amounts, shares: &Shares) -> Option<PreemptionCause> {
        let own = &self.step.position;
        let theirs = &job.position;
        if shares.is_urgent(theirs) {
            None
        } else if self.is_urgent {
            Some(PreemptionCause::UrgentJob)
        } else if theirs.namespace == own.namespace {
            (theirs.priority.0 < own.priority.0 || theirs.is_reader())
                .then(|| PreemptionCause::Priority(own.name.clone()))
        } else {
            let is_above_guarantee = held[ResourceKind::Gpu] > shares.guaranteed_gpus(&theirs.namespace);
            (self.is_guaranteed && (is_above_guarantee || theirs.is_reader())).then_some(PreemptionCause::Guarantee)
        }
    }
}
