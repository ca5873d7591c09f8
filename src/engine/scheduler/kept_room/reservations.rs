//! Reserves agents for a large step that smaller ones keep overtaking.
//!
//! If the tasks in the step's way all have time limits, the reservation has a time, and work that ends before then may
//! still start on its agents. Otherwise they take no other work until the step has started.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::scheduler::state::cluster::Cluster;
use crate::scheduler::kept_room::outlook::{Borrowers, LAUNCH_TIME};
use crate::scheduler::state::queue::{Queue, QueuedStep};
use crate::scheduler::kept_room::selection::{Candidates, Preference, Selection, Slot};
use crate::interface::QueuePosition;
use gpujob_core::model::amounts::ResourceKind;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::time::{Moment, Uptime, seconds};

/// No further reservation is made once one agent in this many is reserved.
const RESERVED_SHARE: usize = 4;
/// Looking for better agents means looking at all of them, so reservations take turns if there are more than this.
const SEARCHES_PER_ROUND: usize = 8;
/// Where a reservation has no time, a borrower can delay its step by the minimum run time and the grace period.
const LONGEST_BORROWERS_GRACE: Duration = seconds(600);

#[derive(Default)]
pub struct Reservations {
    /// A job has at most one reservation, however many of its steps wait.
    by_job: BTreeMap<Arc<QueuePosition>, Reservation>,
    /// An agent is in at most one reservation.
    by_agent: BTreeMap<AgentId, Arc<QueuePosition>>,
    /// Counts the changes to the agents and their tasks.
    changes: u64,
}

#[derive(Clone)]
struct Reservation {
    step: String,
    /// As many as the step needs. Without a `time` they are never given up on a guess, which bounds the step's wait.
    agents: BTreeSet<AgentId>,
    /// Other agents that now seem likely to have room much sooner.
    spares: BTreeSet<AgentId>,
    /// By then the step has room. It never moves later.
    time: Option<Moment>,
    /// The spares are not replaced before this. Each set stays twice as long as the last, so that one gets to empty.
    spares_stay_until: Uptime,
    spares_stay: Duration,
    /// The value of `changes` when better agents were last looked for.
    searched_at: u64,
    is_beyond_limit: bool,
}

/// What a reservation means to a step that could start on one of its agents.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    NotReserved,
    Own,
    /// The step ends before the reservation's time.
    Backfill,
    /// The step is preemptible, and can be got out of the way in time.
    Borrow,
    Closed,
}

pub struct ReservedStep<'a> {
    pub step: &'a QueuedStep,
    pub agents: Vec<&'a AgentId>,
}

impl Reservation {
    fn all_agents(&self) -> impl Iterator<Item = &AgentId> {
        self.agents.iter().chain(&self.spares)
    }
}

impl Reservations {
    pub fn cluster_changed(&mut self) {
        self.changes += 1;
    }

    /// The step with the most GPUs comes first, and then the one that has waited longest. A smaller step would break
    /// up an agent that has just fallen free, and is sure of its own agents anyway.
    pub fn positions(&self, queue: &Queue) -> Vec<Arc<QueuePosition>> {
        let mut positions: Vec<_> = self.by_job.keys().cloned().collect();
        let rank = |step: &QueuedStep| (Reverse(step.demand.total_need()[ResourceKind::Gpu]), step.queued);
        positions.sort_by_cached_key(|position| self.step_at(position, queue).map(rank));
        positions
    }

    /// The step for which the job at this position has a reservation, if that is still in the queue.
    pub fn step_at<'q>(&self, position: &QueuePosition, queue: &'q Queue) -> Option<&'q QueuedStep> {
        queue.steps_at(position).find(|step| self.has_one_for(step))
    }

    pub fn reserved_steps<'a>(&'a self, queue: &'a Queue) -> impl Iterator<Item = ReservedStep<'a>> {
        self.by_job.iter().filter_map(|(position, reservation)| {
            Some(ReservedStep { step: self.step_at(position, queue)?, agents: reservation.all_agents().collect() })
        })
    }

    pub fn has_one_for(&self, step: &QueuedStep) -> bool {
        self.by_job.get(&step.position).is_some_and(|reservation| reservation.step == step.key.step)
    }

    pub fn agents_for(&self, step: &QueuedStep) -> impl Iterator<Item = &AgentId> {
        let own = self.by_job.get(&step.position).filter(|reservation| reservation.step == step.key.step);
        own.into_iter().flat_map(Reservation::all_agents)
    }

    pub fn is_reserved(&self, agent_id: &AgentId) -> bool {
        self.by_agent.contains_key(agent_id)
    }

    pub fn step_on<'q>(&self, agent_id: &AgentId, queue: &'q Queue) -> Option<&'q QueuedStep> {
        self.step_at(self.by_agent.get(agent_id)?, queue)
    }

    pub fn time_on(&self, agent_id: &AgentId) -> Option<Moment> {
        self.by_job[self.by_agent.get(agent_id)?].time
    }

    pub fn has_time_on(&self, agent_id: &AgentId) -> bool {
        self.time_on(agent_id).is_some()
    }

    pub fn has_one_with_time(&self) -> bool {
        self.by_job.values().any(|reservation| reservation.time.is_some())
    }

    pub fn access(&self, step: &QueuedStep, agent_id: &AgentId, cluster: Cluster) -> Access {
        match self.by_agent.get(agent_id) {
            Some(position) => access_to(position, &self.by_job[position], self.changes, step, cluster),
            None => Access::NotReserved,
        }
    }

    /// The reserved agents to which the step has this kind of access.
    pub fn agents_with(&self, access: Access, step: &QueuedStep, cluster: Cluster) -> impl Iterator<Item = &AgentId> {
        let matching = self
            .by_job
            .iter()
            .filter(move |(position, own)| access_to(position, own, self.changes, step, cluster) == access);
        matching.flat_map(|(_, reservation)| reservation.all_agents())
    }

    /// Reserves the agents that will have room first, unless too many are reserved already.
    ///
    /// Returns false if the step has to wait for other reservations to end. Later steps should then get none either.
    pub fn try_start(&mut self, step: &QueuedStep, cluster: Cluster) -> bool {
        if self.by_job.contains_key(&step.position) || step.position.is_reader() {
            return true;
        }
        let is_beyond_limit = self.by_agent.len() >= (cluster.fleet.agent_count() / RESERVED_SHARE).max(1);
        // Reservations that wait for endless tasks could otherwise use up the limit for good.
        let may_exceed_limit = cluster.is_promoted(step) && !self.by_job.values().any(|other| other.is_beyond_limit);
        if is_beyond_limit && !may_exceed_limit {
            return false;
        }
        let demand = &step.demand;
        let Some(selection) = self.candidates(step, cluster).select(Preference::LatestInTime, |_| true) else {
            return !cluster.has_enough_hosts(demand);
        };
        let spares_stay = cluster.rules.drain_after.max(LAUNCH_TIME);
        let reservation = Reservation {
            step: step.key.step.clone(),
            agents: agents_of(&selection),
            spares: BTreeSet::new(),
            time: (!selection.outlook.is_guess).then_some(selection.outlook.time),
            spares_stay_until: cluster.now.uptime + spares_stay,
            spares_stay,
            searched_at: self.changes,
            is_beyond_limit,
        };
        self.insert(&step.position, reservation);
        true
    }

    /// Whether the agents of the step's reservation could still run it, and each of them is of use for that.
    pub fn is_still_useful(&self, step: &QueuedStep, cluster: Cluster) -> bool {
        let Some(Reservation { agents, .. }) = self.by_job.get(&step.position) else { return false };
        let is_useful = |agent_id: &AgentId| {
            cluster.fleet.roles_of(agent_id).any(|agent| cluster.is_worth_waiting_for(agent_id, agent, &step.demand))
        };
        agents.len() <= step.demand.task_count()
            && agents.iter().all(is_useful)
            && cluster.could_be_met_by(cluster.fleet.entries_of(agents.iter()), &step.demand)
    }

    /// Judges the reservations again that were made or last judged before some task ended.
    pub fn review(&mut self, queue: &Queue, cluster: Cluster) {
        let mut outdated: Vec<&QueuedStep> = Vec::new();
        for (position, reservation) in &self.by_job {
            if reservation.searched_at < self.changes {
                outdated.extend(self.step_at(position, queue));
            }
        }
        outdated.sort_by_key(|step| self.by_job[&step.position].searched_at);
        for step in outdated.into_iter().take(SEARCHES_PER_ROUND) {
            let Some(mut reservation) = self.end(&step.position) else { continue };
            reservation.searched_at = self.changes;
            improve(&mut reservation, &self.candidates(step, cluster), cluster);
            self.insert(&step.position, reservation);
        }
    }

    fn insert(&mut self, position: &Arc<QueuePosition>, reservation: Reservation) {
        for agent_id in reservation.all_agents() {
            self.by_agent.insert(agent_id.clone(), position.clone());
        }
        self.by_job.insert(position.clone(), reservation);
    }

    fn end(&mut self, position: &QueuePosition) -> Option<Reservation> {
        let reservation = self.by_job.remove(position)?;
        for agent_id in reservation.all_agents() {
            self.by_agent.remove(agent_id);
        }
        Some(reservation)
    }

    pub fn remove(&mut self, position: &QueuePosition) {
        self.end(position);
    }

    /// The agents that are not reserved and could run the step.
    fn candidates<'a>(&self, step: &'a QueuedStep, cluster: Cluster<'a>) -> Candidates<'a> {
        let hosts = cluster.fleet.entries().filter(|(agent_id, agent)| {
            !self.is_reserved(agent_id) && cluster.is_worth_waiting_for(agent_id, agent, &step.demand)
        });
        Candidates::new(hosts, &step.demand, Borrowers::Evicted, cluster)
    }
}

/// `changes` shows whether the reservation has been judged since the last task ended.
fn access_to(
    position: &QueuePosition,
    reservation: &Reservation,
    changes: u64,
    step: &QueuedStep,
    cluster: Cluster,
) -> Access {
    if position.uid == step.key.job && reservation.step == step.key.step {
        return Access::Own;
    }
    let ends_in_time =
        |duration| reservation.time.is_some_and(|time| cluster.now.wall + LAUNCH_TIME + duration <= time);
    if step.time_limit().is_some_and(ends_in_time) {
        return Access::Backfill;
    }
    let Some(grace) = step.demand.grace_if_preempted.filter(|_| !step.is_exclusive) else { return Access::Closed };
    // Once only borrowers are left in the step's way the reservation has a time, and so no more are let in.
    let can_be_evicted = match reservation.time {
        Some(_) => ends_in_time(cluster.rules.min_run + grace),
        None => grace <= LONGEST_BORROWERS_GRACE && reservation.searched_at == changes,
    };
    if can_be_evicted { Access::Borrow } else { Access::Closed }
}

fn agents_of(selection: &Selection) -> BTreeSet<AgentId> {
    selection.parts.keys().copied().cloned().collect()
}

/// `candidates` include the reservation's own agents.
fn improve(reservation: &mut Reservation, candidates: &Candidates, cluster: Cluster) {
    let select_among = |test: &dyn Fn(&Slot) -> bool| candidates.select(Preference::LatestInTime, test);
    let is_own = |slot: &Slot| reservation.agents.contains(slot.agent_id) || reservation.spares.contains(slot.agent_id);
    let Some(present) = select_among(&is_own) else { return };

    if let Some(certain) = select_among(&|slot| !slot.outlook.is_guess)
        && (certain.outlook.time <= present.outlook.time || reservation.time.is_some())
    {
        reservation.agents = agents_of(&certain);
        reservation.spares.clear();
        reservation.time = Some(reservation.time.map_or(certain.outlook.time, |time| time.min(certain.outlook.time)));
        return;
    }

    let Some(best) = select_among(&|_| true) else { return };
    let now = cluster.now;
    let is_much_sooner = best.outlook.time.since(now.wall) * 2 < present.outlook.time.since(now.wall);
    if is_much_sooner && now.uptime >= reservation.spares_stay_until {
        reservation.spares = &agents_of(&best) - &reservation.agents;
        reservation.spares_stay = reservation.spares_stay.saturating_mul(2);
        reservation.spares_stay_until = now.uptime + reservation.spares_stay;
    }
}

#[cfg(test)]
mod tests {
    use crate::interface::QueuePosition;
    use crate::scheduler::testing::{NOW, Waiter, groups, job, nodes, offer, round, run_task, scheduler};
    use gpujob_core::model::amounts::Amounts;
    use gpujob_core::model::time::{Now, seconds};

    fn large(name: &'static str, gpus: u64, waited_seconds: u32) -> Waiter {
        Waiter { waited_seconds, ..job(name, gpus, 1) }
    }

    #[test]
    fn a_reservation_starts_when_an_overdue_step_is_about_to_be_overtaken() {
        let both = || vec![offer("x", 2, 8), offer("y", 4, 8)];
        let on_y = || vec![offer("y", 4, 8)];
        for (case, waiting, offers, expected) in [
            ("not yet overdue", vec![large("big", 8, 19)], on_y(), &["small on y"][..]),
            ("overdue", vec![large("big", 8, 20)], on_y(), &["small: Reservation"]),
            ("too large for any agent", vec![large("big", 9, 20)], on_y(), &["small on y"]),
            ("the agent that lacks the least", vec![large("big", 8, 20)], both(), &["small on x"]),
            ("only a share of the agents", vec![large("big", 8, 21), large("huge", 7, 20)], both(), &["small on x"]),
        ] {
            let jobs = [waiting, vec![job("small", 1, 1)]].concat();
            assert_eq!(round(&mut scheduler(&["x", "y"], &jobs), &offers), expected, "{case}");
        }
    }

    #[test]
    fn a_task_that_has_just_started_is_expected_to_run_as_long_as_others_have() {
        for (usual_seconds, expected) in [(1, "small on old"), (600, "small on new")] {
            let mut scheduler = scheduler(&["new", "old"], &[large("big", 8, 20), job("small", 1, 1)]);
            for _ in 0..1000 {
                scheduler.task_ended(&"old".into(), Amounts::default(), Some(seconds(usual_seconds)));
            }
            run_task(&mut scheduler, "one", "old", 4, 100);
            run_task(&mut scheduler, "two", "new", 2, 1);
            run_task(&mut scheduler, "three", "new", 2, 1);
            assert_eq!(round(&mut scheduler, &[offer("new", 4, 4), offer("old", 4, 4)]), [expected]);
        }
    }

    #[test]
    fn a_reservation_lasts_until_its_step_starts_or_leaves() {
        for (case, free_gpus, is_removed, expected) in [
            ("still too little", 7, false, &["small: Reservation"][..]),
            ("enough at last", 8, false, &["big on x"]),
            ("the job is gone", 7, true, &["small on x"]),
        ] {
            let mut scheduler = scheduler(&["x"], &[large("big", 8, 20), job("small", 1, 1)]);
            assert_eq!(round(&mut scheduler, &[offer("x", 4, 8)]), ["small: Reservation"]);
            if is_removed {
                scheduler.remove_job(&QueuePosition { uid: "big".into(), ..QueuePosition::default() });
            }
            assert_eq!(round(&mut scheduler, &[offer("x", free_gpus, 8)]), expected, "{case}");
        }
    }

    #[test]
    fn an_agent_that_falls_free_goes_to_the_largest_reserved_step() {
        let jobs = [large("older", 4, 30), large("larger", 8, 20), job("small", 1, 1)];
        let mut scheduler = scheduler(&["s", "t", "u", "v", "w", "x", "y", "z"], &jobs);
        assert_eq!(round(&mut scheduler, &[offer("x", 1, 8), offer("y", 1, 8)]), ["small: Reservation"]);
        assert_eq!(round(&mut scheduler, &[offer("z", 8, 8)]), ["larger on z"]);
    }

    #[test]
    fn a_gang_is_not_held_back_by_its_own_reservation_when_an_equal_gang_is() {
        let gang = nodes(large("gang", 8, 20), 2);
        let twin = Waiter { name: "twin", priority: 1, waited_seconds: 0, ..gang.clone() };
        let mut scheduler = scheduler(&["x", "y"], &[gang, twin, job("small", 1, 1)]);
        assert_eq!(round(&mut scheduler, &[offer("x", 4, 8)]), ["small: Reservation"]);
        // No offers are gathered for a gang that is held back, so it would wait for ever.
        assert_eq!(round(&mut scheduler, &[offer("x", 8, 8)]), ["small: Reservation", "twin: Reservation"]);
    }

    #[test]
    fn without_a_list_of_agents_a_reservation_leaves_an_agent_that_has_gone_silent() {
        for (silent_seconds, is_other_agent_drained) in [(29, false), (30, true)] {
            let mut scheduler = scheduler(&["x", "y"], &[large("big", 8, 20), job("small", 1, 1)]);
            scheduler.agents_listed(None);
            assert_eq!(round(&mut scheduler, &[offer("x", 4, 8)]), ["small: Reservation"]);
            let later = Now { uptime: NOW.uptime + seconds(silent_seconds), ..NOW };
            scheduler.add_offer(offer("y", 2, 8), later.uptime);
            let grants = scheduler.decide(usize::MAX, &[], later).grants;
            assert_eq!(grants.is_empty(), is_other_agent_drained, "after {silent_seconds} s");
        }
    }

    #[test]
    fn only_as_many_agents_are_reserved_for_groups_as_their_members_fill() {
        let gang = groups(large("gang", 0, 20), &[(1, 0, 1), (4, 4, 1)], None);
        let small = Waiter { count: 3, ..job("small", 1, 1) };
        let mut scheduler = scheduler(&["x", "y", "z"], &[gang, small]);
        let offers = [offer("x", 7, 8), offer("y", 6, 8), offer("z", 1, 8)];
        assert_eq!(round(&mut scheduler, &offers), ["small on z", "small: Reservation"]);
        let granted = round(&mut scheduler, &[offer("x", 8, 8), offer("y", 8, 8)]);
        assert_eq!(granted, ["gang on x", "gang on x", "gang on x", "gang on y", "gang on y"]);
    }
}
