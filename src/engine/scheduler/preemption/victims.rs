//! Picks the tasks to preempt on one agent: as few as will do, and of those the youngest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::scheduler::state::occupancy::{Occupancy, Occupant, RunningJob};
use crate::interface::{LiveTask, Preemption, PreemptionCause};
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::{AgentId, JobUid};
use gpujob_core::model::time::Moment;

/// One task, or all the ranks of one gang.
#[derive(Clone)]
pub struct Victim<'a> {
    pub job: &'a RunningJob,
    pub tasks: Vec<&'a LiveTask>,
}

/// The tasks that have been picked already, by their jobs and launch numbers.
#[derive(Default)]
pub struct Picked<'a>(BTreeSet<(&'a JobUid, u64)>);

impl<'a> Picked<'a> {
    pub fn add(&mut self, victim: &Victim<'a>) {
        self.0.extend(victim.tasks.iter().map(|task| (&victim.job.position.uid, task.launch)));
    }

    pub fn contains(&self, occupant: Occupant) -> bool {
        self.0.contains(&(&occupant.job.position.uid, occupant.task.launch))
    }
}

impl<'a> Victim<'a> {
    /// Gives `None` unless all of its tasks can be preempted.
    pub fn of(Occupant { job, task }: Occupant<'a>) -> Option<Self> {
        let mut tasks = vec![task];
        if task.is_rank {
            tasks = job.usage.tasks.iter().filter(|peer| peer.step == task.step && !peer.is_stopping).collect();
        }
        (!task.is_stopping && tasks.iter().all(|task| task.is_preemptible)).then_some(Self { job, tasks })
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.tasks.first().zip(other.tasks.first()).is_some_and(|(own, others)| std::ptr::eq(*own, *others))
    }

    pub fn namespace(&self) -> &'a str {
        &self.job.position.namespace
    }

    pub fn amounts(&self) -> Amounts {
        self.tasks.iter().map(|task| task.amounts).sum()
    }

    pub fn amounts_on(&self, agent_id: &AgentId) -> Amounts {
        self.tasks.iter().filter(|task| task.agent_id == *agent_id).map(|task| task.amounts).sum()
    }

    /// When the last of its tasks began. A reader loses no work, so it counts as having had its minimum run time.
    pub fn began(&self) -> Moment {
        if self.job.position.is_reader() {
            return Moment::default();
        }
        self.tasks.iter().map(|task| task.began).max().unwrap_or_default()
    }

    pub fn grace(&self) -> Duration {
        self.tasks.iter().map(|task| task.grace).max().unwrap_or_default()
    }

    pub fn preemption(&self, cause: PreemptionCause) -> Preemption {
        let launches = self.tasks.iter().map(|task| task.launch).collect();
        Preemption { job: self.job.position.uid.clone(), launches, cause }
    }
}

/// What the namespaces hold, without the tasks that are being stopped.
pub fn held_by_namespace(occupancy: &Occupancy) -> BTreeMap<&str, Amounts> {
    let mut held = BTreeMap::<&str, Amounts>::new();
    for job in occupancy.jobs() {
        let staying = job.usage.tasks.iter().filter(|task| !task.is_stopping).map(|task| task.amounts).sum();
        let total = held.entry(&job.position.namespace).or_default();
        *total = total.plus(staying);
    }
    held
}

/// Gives `None` if the candidates cannot make up for `lack`. `may_add` says whether one more may go, beside others.
pub fn fewest<'a>(
    agent_id: &AgentId,
    lack: Amounts,
    mut candidates: Vec<Victim<'a>>,
    may_add: impl Fn(&Victim, &[Victim]) -> bool,
) -> Option<Vec<Victim<'a>>> {
    let lack_after = |victims: &[Victim]| lack.minus(victims.iter().map(|victim| victim.amounts_on(agent_id)).sum());
    let mut victims = Vec::new();
    while lack_after(&victims) != Amounts::default() {
        let still_lacking = lack_after(&victims);
        let left_by = |victim: &Victim| still_lacking.minus(victim.amounts_on(agent_id));
        candidates.retain(|victim| left_by(victim) != still_lacking && may_add(victim, &victims));
        // A reader comes first, since it loses no work. A gang comes last, since it has to stop on other agents too.
        let best = (0..candidates.len()).min_by_key(|place| {
            let victim = &candidates[*place];
            (!victim.job.position.is_reader(), victim.tasks.len(), left_by(victim), Reverse(victim.began()))
        })?;
        let victim = candidates.remove(best);
        // A gang is a candidate once for each member that it has on this agent.
        candidates.retain(|other| !other.is_same_as(&victim));
        victims.push(victim);
    }
    // A later pick can make an earlier one needless.
    for place in (0..victims.len()).rev() {
        let spared = victims.remove(place);
        if lack_after(&victims) != Amounts::default() {
            victims.insert(place, spared);
        }
    }
    Some(victims)
}
