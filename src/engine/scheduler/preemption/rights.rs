//! Decides whose tasks a waiting step may preempt.

use std::collections::{BTreeMap, BTreeSet};

use super::victims::Victim;
use crate::interface::PreemptionCause;
use crate::scheduler::state::{Occupant, QueuedStep, Shares, Snapshot};
use gpujob_core::model::amounts::{Amounts, Gpus};
use gpujob_core::model::ids::JobUid;

/// What the namespaces will hold once the preemptions and claims so far have taken effect.
pub struct Holdings<'a> {
    shares: &'a Shares,
    held: BTreeMap<&'a str, Amounts>,
    /// The tasks of the victims so far, by job and launch number, whether or not they are being stopped yet.
    picked: BTreeSet<(&'a JobUid, u64)>,
    /// The lowest priority among each namespace's running preemptible jobs.
    lowest_priority: BTreeMap<&'a str, i32>,
    /// The tasks that may be reclaimed or are being reclaimed, less the victims so far.
    idle_tasks: usize,
}

#[derive(Clone, Copy)]
pub struct Rights<'a> {
    pub step: &'a QueuedStep,
    pub is_urgent: bool,
    /// The step would keep its namespace within `guaranteed.gpu`.
    pub is_guaranteed: bool,
    /// The step may stop no task but an idle one.
    pub only_reclaims: bool,
}

/// A step that was itself reclaimed takes only GPUs that have been idle at least this many times as long as its own
/// were. Two steps that begin with long work on the CPU could otherwise stop each other for ever.
const IDLENESS_FACTOR: u32 = 2;

impl<'a> Holdings<'a> {
    pub fn new(snapshot: &Snapshot<'a>) -> Self {
        let shares = snapshot.shares;
        let mut holdings = Self {
            shares,
            held: BTreeMap::new(),
            picked: BTreeSet::new(),
            lowest_priority: BTreeMap::new(),
            idle_tasks: 0,
        };
        for job in snapshot.occupancy.jobs() {
            let staying = job.usage.tasks.iter().filter(|task| !task.is_stopping);
            holdings.add(&job.position.namespace, staying.map(|task| task.amounts).sum());
            holdings.idle_tasks += job.usage.tasks.iter().filter(|task| task.idle.is_some()).count();
            if job.is_preemptible() {
                let lowest = holdings.lowest_priority.entry(&job.position.namespace).or_insert(i32::MAX);
                *lowest = job.position.priority.0.min(*lowest);
            }
        }
        holdings
    }

    pub fn of(&self, namespace: &str) -> Amounts {
        self.held.get(namespace).copied().unwrap_or_default()
    }

    pub fn idle_tasks(&self) -> usize {
        self.idle_tasks
    }

    pub fn add(&mut self, namespace: &'a str, amounts: Amounts) {
        self.held.insert(namespace, self.of(namespace).plus(amounts));
    }

    pub fn pick(&mut self, victim: &Victim<'a>) {
        self.held.insert(victim.namespace(), self.of(victim.namespace()).minus(victim.amounts()));
        self.picked.extend(victim.tasks.iter().map(|task| (&victim.job.position.uid, task.launch)));
        if victim.is_idle {
            self.idle_tasks = self.idle_tasks.saturating_sub(victim.tasks.len());
        }
    }

    pub fn is_picked(&self, occupant: Occupant) -> bool {
        self.picked.contains(&(&occupant.job.position.uid, occupant.task.launch))
    }

    /// What the namespace holds once these victims have gone too.
    pub fn without<'v>(&self, namespace: &str, victims: impl Iterator<Item = &'v Victim<'v>>) -> Amounts {
        self.of(namespace).minus(victims.filter(|victim| victim.namespace() == namespace).map(Victim::amounts).sum())
    }

    /// Returns `None` if the step may preempt no task at all.
    pub fn rights_of(&self, step: &'a QueuedStep) -> Option<Rights<'a>> {
        if step.position.is_reader() {
            return None;
        }
        let namespace = step.namespace();
        let gpus = step.demand.total_need().gpus();
        let held = self.of(namespace).gpus();
        let is_urgent = self.shares.is_urgent(&step.position);
        let is_guaranteed = gpus > Gpus::NONE && held.plus(gpus) <= self.shares.guaranteed_gpus(namespace);
        let outranks_one = self.lowest_priority.get(namespace).is_some_and(|lowest| *lowest < step.position.priority.0);
        let only_reclaims = !(is_urgent || is_guaranteed || outranks_one);
        let could_reclaim = gpus > Gpus::NONE && self.idle_tasks > 0;
        (!only_reclaims || could_reclaim).then_some(Rights { step, is_urgent, is_guaranteed, only_reclaims })
    }
}

impl Rights<'_> {
    /// Whether the step goes ahead of other namespaces, and not only of its own.
    pub fn reach_other_namespaces(&self) -> bool {
        self.is_urgent || self.is_guaranteed
    }

    /// Whether the task is idle, and the step may have its GPUs. An array gains nothing from its own indexes.
    pub fn may_reclaim(&self, Occupant { job, task }: Occupant) -> bool {
        let Some(idle) = &task.idle else { return false };
        let is_own = job.position.uid == self.step.key.job && idle.step == self.step.key.step;
        !is_own && task.amounts.has_gpus() && idle.idle_for >= self.step.reclaimed_after * IDLENESS_FACTOR
    }

    /// The task or its gang as the step's victim. It is taken as idle only if the step `lacks_gpus` where it runs.
    pub fn victim<'v>(&self, occupant: Occupant<'v>, lacks_gpus: bool) -> Option<Victim<'v>> {
        if lacks_gpus && self.may_reclaim(occupant) {
            Victim::idle(occupant)
        } else if occupant.task.is_preemptible && !self.only_reclaims {
            Victim::of(occupant)
        } else {
            None
        }
    }

    /// Why the step may stop the victim, if it may. `held` is what the victim's namespace holds.
    pub fn cause_against(&self, victim: &Victim, held: Amounts, shares: &Shares) -> Option<PreemptionCause> {
        let own = &self.step.position;
        let theirs = &victim.job.position;
        if victim.is_idle {
            Some(PreemptionCause::IdleGpus)
        } else if shares.is_urgent(theirs) {
            None
        } else if self.is_urgent {
            Some(PreemptionCause::UrgentJob)
        } else if theirs.namespace == own.namespace {
            (theirs.priority.0 < own.priority.0 || theirs.is_reader())
                .then(|| PreemptionCause::Priority(own.name.clone()))
        } else {
            let is_above_guarantee = held.gpus() > shares.guaranteed_gpus(&theirs.namespace);
            (self.is_guaranteed && (is_above_guarantee || theirs.is_reader())).then_some(PreemptionCause::Guarantee)
        }
    }
}
