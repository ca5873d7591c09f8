//! Picks the tasks to preempt on one agent: idle ones first, as few as will do, and of those the youngest.

use std::cmp::Reverse;
use std::time::Duration;

use crate::interface::{LiveTask, Preemption, PreemptionCause};
use crate::scheduler::state::{Occupant, RunningJob, Snapshot};
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::time::Moment;

/// One task, or all the ranks of one gang.
#[derive(Clone)]
pub struct Victim<'a> {
    pub job: &'a RunningJob,
    pub tasks: Vec<&'a LiveTask>,
    /// The victim is reclaimed for its idle GPUs, so it need be neither preemptible nor ripe.
    pub is_idle: bool,
}

impl<'a> Victim<'a> {
    /// The task, or its whole gang. Returns `None` unless all those tasks can be preempted.
    pub fn of(occupant: Occupant<'a>) -> Option<Self> {
        Self::whole(occupant, false).filter(|victim| victim.tasks.iter().all(|task| task.is_preemptible))
    }

    /// The task, or its whole gang. Returns `None` unless all those tasks can be reclaimed.
    pub fn idle(occupant: Occupant<'a>) -> Option<Self> {
        Self::whole(occupant, true).filter(|victim| victim.tasks.iter().all(|task| task.idle.is_some()))
    }

    fn whole(Occupant { job, task }: Occupant<'a>, is_idle: bool) -> Option<Self> {
        let mut tasks = vec![task];
        if task.is_rank {
            tasks = job.usage.tasks.iter().filter(|peer| peer.step == task.step && !peer.is_stopping).collect();
        }
        (!task.is_stopping).then_some(Self { job, tasks, is_idle })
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

    /// When the last of the tasks began. A job that only reads files loses no work, so it counts as old enough to
    /// preempt.
    pub fn began(&self) -> Moment {
        if self.job.position.is_reader() {
            return Moment::default();
        }
        self.tasks.iter().map(|task| task.began).max().unwrap_or_default()
    }

    /// A victim is ripe once it has had its minimum run time, and is not stopped before. The time is never in the past.
    pub fn ripe_at(&self, snapshot: &Snapshot) -> Moment {
        if self.is_idle {
            return snapshot.now.wall;
        }
        (self.began() + snapshot.rules.min_run).max(snapshot.now.wall)
    }

    pub fn grace(&self) -> Duration {
        self.tasks.iter().map(|task| task.grace).max().unwrap_or_default()
    }

    pub fn preemption(&self, cause: PreemptionCause) -> Preemption {
        let launches = self.tasks.iter().map(|task| task.launch).collect();
        Preemption { job: self.job.position.uid.clone(), launches, cause }
    }
}

/// Returns `None` if the candidates cannot make up for `lack`. `may_add` says whether a candidate may be preempted
/// in addition to the victims so far.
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
        // Prefer a job that only reads files, since it loses no work, and then idle tasks. Pick a gang last, since it
        // stops on other agents too.
        let best = (0..candidates.len()).min_by_key(|place| {
            let victim = &candidates[*place];
            let is_reader = victim.job.position.is_reader();
            (!is_reader, !victim.is_idle, victim.tasks.len(), left_by(victim), Reverse(victim.began()))
        })?;
        let victim = candidates.remove(best);
        // A gang is a candidate once for each member that it has on this agent.
        candidates.retain(|other| !other.is_same_as(&victim));
        victims.push(victim);
    }
    // Spare the victims that later picks have made needless.
    for place in (0..victims.len()).rev() {
        let spared = victims.remove(place);
        if lack_after(&victims) != Amounts::default() {
            victims.insert(place, spared);
        }
    }
    Some(victims)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::testing::*;

    /// The preemptible jobs a, b and c are given by their GPUs and the seconds for which they have run.
    #[test]
    fn the_fewest_and_then_the_youngest_ripe_tasks_are_preempted() {
        for (case, needed_gpus, running, expected) in [
            ("the youngest", 2, [(2, 900), (2, 700), (4, 800)], "b"),
            ("the fewest", 4, [(2, 700), (2, 700), (4, 900)], "c"),
            ("several", 6, [(2, 700), (2, 800), (4, 900)], "ca"),
            ("only the ripe", 2, [(2, 599), (2, 600), (4, 900)], "b"),
            ("none until enough are ripe", 6, [(2, 900), (2, 900), (4, 599)], ""),
        ] {
            let mut scheduler = scheduler("x", &[job("high", needed_gpus, 1).priority(1).waited(5)]);
            for (name, (gpus, run_seconds)) in ["a", "b", "c"].into_iter().zip(running) {
                start(&mut scheduler, name, LiveTask { is_preemptible: true, ..task("x", gpus, run_seconds) });
            }
            assert_eq!(preempt(&mut scheduler, offer("x", 0, 5)), expected, "{case}");
        }
    }
}
