//! Reserves agents for a large step that smaller steps keep overtaking.
//!
//! If all tasks in the step's way have time limits, the reservation has a time, and steps that end by then may still
//! start on its agents. That is backfill. A preemptible step may also start there as a guest, which is evicted when the
//! reserved step needs the room. `LiveTask::borrows_room` marks a guest.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::soonest_room::{Candidates, LAUNCH_TIME, Purpose, Slot};
use crate::interface::{LiveTask, QueuePosition};
use crate::scheduler::state::{Occupant, Queue, QueuedStep, Snapshot, State};
use gpujob_core::api::TaskRecord;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::time::{Moment, Now, Uptime, seconds};

/// No further reservation is made once one agent in this many is reserved.
const RESERVED_SHARE: usize = 4;
/// A round looks for better agents for at most this many reservations, since each search reads every agent.
const SEARCHES_PER_ROUND: usize = 8;
/// A reservation without a promised time admits no guest with a longer grace period, since guests can delay its step.
const LONGEST_GUEST_GRACE: Duration = seconds(600);

#[derive(Default)]
pub struct Reservations {
    /// A job has at most one reservation, however many of its steps wait.
    by_job: BTreeMap<Arc<QueuePosition>, Reservation>,
    /// An agent is in at most one reservation.
    by_agent: BTreeMap<AgentId, Arc<QueuePosition>>,
    /// `Changes::agent_lists` at the last `restore`.
    restored_at: u64,
}

pub struct Reservation {
    step: String,
    /// As many agents as the step needs. To bound the step's wait, they are never swapped for agents that only seem
    /// sooner.
    agents: BTreeSet<AgentId>,
    /// Further reserved agents, which seem likely to have room much sooner.
    spares: BTreeSet<AgentId>,
    /// The time by which the step is promised room. It never moves later.
    time: Option<Moment>,
    spares_stay_until: Uptime,
    /// How long spares are kept. It doubles each time they are replaced, or none might stay long enough to empty.
    spares_stay: Duration,
    /// `Changes::to_room` at the last search for agents.
    searched_at: u64,
    /// The reservation was made for a promoted step, although `RESERVED_SHARE` had been reached.
    is_beyond_limit: bool,
}

/// What the reservation on an agent means to a step.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    NotReserved,
    Own,
    /// The step ends before the reservation's time.
    Backfill,
    /// The step is preemptible, and can be evicted in time.
    Guest,
    Closed,
}

impl Reservations {
    pub fn positions(&self) -> Vec<Arc<QueuePosition>> {
        self.by_job.keys().cloned().collect()
    }

    /// The reserved step of the job at this position, if that step is still in the queue.
    pub fn step_at<'q>(&self, position: &QueuePosition, queue: &'q Queue) -> Option<&'q QueuedStep> {
        queue.steps_at(position).find(|step| self.has_one_for(step))
    }

    pub fn step_on<'q>(&self, agent_id: &AgentId, queue: &'q Queue) -> Option<&'q QueuedStep> {
        self.step_at(self.by_agent.get(agent_id)?, queue)
    }

    fn of(&self, step: &QueuedStep) -> Option<&Reservation> {
        self.by_job.get(&step.position).filter(|reservation| reservation.step == step.key.step)
    }

    pub fn has_one_for(&self, step: &QueuedStep) -> bool {
        self.of(step).is_some()
    }

    pub fn agents_for(&self, step: &QueuedStep) -> impl Iterator<Item = &AgentId> + Clone + use<'_> {
        self.of(step).into_iter().flat_map(Reservation::all_agents)
    }

    pub fn is_for_another(&self, step: &QueuedStep, agent_id: &AgentId) -> bool {
        self.by_agent.get(agent_id).is_some_and(|position| !self.by_job[position].is_for(position, step))
    }

    pub fn time_on(&self, agent_id: &AgentId) -> Option<Moment> {
        self.by_job[self.by_agent.get(agent_id)?].time
    }

    pub fn has_one_with_time(&self) -> bool {
        self.by_job.values().any(|reservation| reservation.time.is_some())
    }

    pub fn access(&self, step: &QueuedStep, agent_id: &AgentId, snapshot: &Snapshot) -> Access {
        match self.by_agent.get(agent_id) {
            Some(position) => self.by_job[position].access(position, step, snapshot),
            None => Access::NotReserved,
        }
    }

    pub fn agents_to_backfill(&self, step: &QueuedStep, snapshot: &Snapshot) -> impl Iterator<Item = &AgentId> {
        let with_gap =
            self.by_job.iter().filter(|(position, it)| it.access(position, step, snapshot) == Access::Backfill);
        with_gap.flat_map(|(_, reservation)| reservation.all_agents())
    }

    /// Reserves the agents that will have room first. Returns false if other reservations have to end first.
    pub fn try_start(&mut self, step: &QueuedStep, snapshot: &Snapshot) -> bool {
        if self.by_job.contains_key(&step.position) || step.position.is_reader() {
            return true;
        }
        let is_beyond_limit = self.by_agent.len() >= (snapshot.fleet.agent_count() / RESERVED_SHARE).max(1);
        // One promoted step may exceed the limit, since reservations that wait for endless tasks could fill it for
        // good.
        let may_exceed_limit = snapshot.is_promoted(step) && !self.by_job.values().any(|other| other.is_beyond_limit);
        if is_beyond_limit && !may_exceed_limit {
            return false;
        }
        let Some(selection) = self.candidates(step, snapshot).select(|_| true) else {
            return !snapshot.has_enough_hosts(&step.demand);
        };
        let spares_stay = snapshot.reserve_after().max(LAUNCH_TIME);
        let reservation = Reservation {
            step: step.key.step.clone(),
            agents: selection.agents(),
            spares: BTreeSet::new(),
            time: (!selection.ready.is_guess).then_some(selection.ready.time),
            spares_stay_until: snapshot.now.uptime + spares_stay,
            spares_stay,
            searched_at: snapshot.changes.to_room(),
            is_beyond_limit,
        };
        self.insert(&step.position, reservation);
        true
    }

    /// After each list of the agents, reserves again for the steps that a guest task is overtaking. A guest can outlast
    /// its reservation, as at a change of leader, and a round reserves only when a further step is about to overtake.
    pub fn restore(&mut self, snapshot: &Snapshot) {
        if self.restored_at == snapshot.changes.agent_lists {
            return;
        }
        self.restored_at = snapshot.changes.agent_lists;
        let tasks = snapshot.occupancy.all().map(|occupant| occupant.task);
        let guests: Vec<&LiveTask> = tasks.filter(|task| task.borrows_room && !task.is_stopping).collect();
        if guests.is_empty() {
            return;
        }
        let mut overdue: Vec<&QueuedStep> = snapshot.queue.steps().filter(|step| snapshot.is_overdue(step)).collect();
        overdue.sort_by_key(|step| step.queued);
        for guest in guests {
            let is_overtaken = |step: &&&QueuedStep| {
                step.demand.groups().any(|(member, _)| !guest.amounts.covers(member.shape.need))
                    && snapshot.fleet.roles_of(&guest.agent_id).any(|agent| snapshot.could_host(agent, &step.demand))
                    && snapshot.is_within_quota(step)
            };
            if !self.by_agent.contains_key(&guest.agent_id)
                && let Some(step) = overdue.iter().take_while(|step| step.queued < guest.launched).find(is_overtaken)
                && !self.try_start(step, snapshot)
            {
                return;
            }
        }
    }

    /// Whether the step's reserved agents could still run it together, and each of them could take a part.
    pub fn is_still_useful(&self, step: &QueuedStep, snapshot: &Snapshot) -> bool {
        let Some(Reservation { agents, .. }) = self.of(step) else { return false };
        let is_useful = |agent_id: &AgentId| {
            snapshot.fleet.roles_of(agent_id).any(|agent| snapshot.is_worth_waiting_for(agent_id, agent, &step.demand))
        };
        agents.len() <= step.demand.task_count()
            && agents.iter().all(is_useful)
            && snapshot.could_be_met_by(snapshot.fleet.entries_of(agents.iter()), &step.demand)
    }

    /// Looks for better agents for the reservations whose last search is out of date, the oldest search first.
    pub fn review(&mut self, snapshot: &Snapshot) {
        let changes = snapshot.changes.to_room();
        let outdated = self.by_job.iter().filter(|(_, reservation)| reservation.searched_at < changes);
        let mut steps: Vec<_> = outdated.filter_map(|(position, _)| self.step_at(position, snapshot.queue)).collect();
        steps.sort_by_key(|step| self.by_job[&step.position].searched_at);
        for step in steps.into_iter().take(SEARCHES_PER_ROUND) {
            // Removing the reservation makes its own agents candidates.
            let Some(mut reservation) = self.remove(&step.position) else { continue };
            reservation.searched_at = changes;
            reservation.improve(&self.candidates(step, snapshot), snapshot.now);
            self.insert(&step.position, reservation);
        }
    }

    /// Whether a reserved step would miss its time if the task ran until `end`. `None` stands for no limit.
    pub fn would_be_delayed_by(&self, task: &TaskRecord, end: Option<Moment>, state: &State, now: Moment) -> bool {
        let agent_id = &task.agent_id;
        let (Some(step), Some(time)) = (self.step_on(agent_id, &state.queue), self.time_on(agent_id)) else {
            return false;
        };
        if end.is_some_and(|end| end <= time) {
            return false;
        }
        let mut needed = step.demand.total_need().plus(Amounts::held_by(task));
        for Occupant { job, task: live } in state.occupancy.on(agent_id) {
            let is_this_task = Some(job.position.uid.as_str()) == task.id.job() && live.launch == task.id.launch();
            let stays = !live.borrows_room && live.latest_end(now).is_none_or(|end| end > time);
            // A later end changes nothing if the task outlasts the reservation's time anyway, or is an evictable guest.
            if is_this_task && (stays || live.borrows_room) {
                return false;
            }
            if stays {
                needed = needed.plus(live.amounts);
            }
        }
        !state.fleet.roles_of(agent_id).any(|agent| agent.total.amounts.covers(needed))
    }

    fn insert(&mut self, position: &Arc<QueuePosition>, reservation: Reservation) {
        for agent_id in reservation.all_agents() {
            self.by_agent.insert(agent_id.clone(), position.clone());
        }
        self.by_job.insert(position.clone(), reservation);
    }

    pub fn remove(&mut self, position: &QueuePosition) -> Option<Reservation> {
        let reservation = self.by_job.remove(position)?;
        for agent_id in reservation.all_agents() {
            self.by_agent.remove(agent_id);
        }
        Some(reservation)
    }

    fn candidates<'s, 'a>(&self, step: &'s QueuedStep, snapshot: &'s Snapshot<'a>) -> Candidates<'s, 'a> {
        let hosts = snapshot.fleet.entries().filter(|(agent_id, agent)| {
            !self.by_agent.contains_key(*agent_id) && snapshot.is_worth_waiting_for(agent_id, agent, &step.demand)
        });
        Candidates::new(hosts, &step.demand, Purpose::Reserve, snapshot)
    }
}

impl Reservation {
    fn all_agents(&self) -> impl Iterator<Item = &AgentId> + Clone {
        self.agents.iter().chain(&self.spares)
    }

    fn is_for(&self, owner: &QueuePosition, step: &QueuedStep) -> bool {
        owner.uid == step.key.job && self.step == step.key.step
    }

    fn access(&self, owner: &QueuePosition, step: &QueuedStep, snapshot: &Snapshot) -> Access {
        if self.is_for(owner, step) {
            return Access::Own;
        }
        let ends_in_time = |duration| self.time.is_some_and(|time| snapshot.now.wall + LAUNCH_TIME + duration <= time);
        if step.time_limit().is_some_and(ends_in_time) {
            return Access::Backfill;
        }
        let Some(grace) = step.demand.grace_if_preempted.filter(|_| !step.is_exclusive) else { return Access::Closed };
        let can_be_evicted = match self.time {
            Some(_) => ends_in_time(snapshot.rules.min_run + grace),
            // Admit guests only while the last search is current. A new search may find that only guests are left in
            // the step's way, and then sets a time, so guests cannot follow each other for ever.
            None => grace <= LONGEST_GUEST_GRACE && self.searched_at == snapshot.changes.to_room(),
        };
        if can_be_evicted { Access::Guest } else { Access::Closed }
    }

    /// Moves to agents that are certain to have room no later. Failing that, adds spare agents that seem twice as
    /// quick.
    fn improve(&mut self, candidates: &Candidates, now: Now) {
        let is_own = |slot: &Slot| self.agents.contains(slot.agent_id) || self.spares.contains(slot.agent_id);
        let Some(present) = candidates.select(is_own) else { return };

        if let Some(certain) = candidates.select(|slot| !slot.ready.is_guess)
            && (certain.ready.time <= present.ready.time || self.time.is_some())
        {
            self.agents = certain.agents();
            self.spares.clear();
            self.time = Some(self.time.map_or(certain.ready.time, |time| time.min(certain.ready.time)));
            return;
        }

        let Some(best) = candidates.select(|_| true) else { return };
        let is_much_sooner = best.ready.time.since(now.wall) * 2 < present.ready.time.since(now.wall);
        if is_much_sooner && now.uptime >= self.spares_stay_until {
            self.spares = &best.agents() - &self.agents;
            self.spares_stay = self.spares_stay.saturating_mul(2);
            self.spares_stay_until = now.uptime + self.spares_stay;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::testing::*;

    fn big(gpus: u64, waited: u32) -> Waiter {
        job("big", gpus, 1).waited(waited)
    }

    fn small() -> Waiter {
        job("small", 1, 1)
    }

    /// Each round lists the free GPUs of the agents x, y and z (0 is no offer), and its outcome.
    #[test]
    fn a_reservation_lasts_from_when_an_overdue_step_would_be_overtaken_until_it_starts() {
        const HELD: &str = "small: Reservation";
        let gang = |name| job(name, 8, 1).nodes(2);
        for (case, agents, jobs, rounds) in [
            ("not yet overdue", "x y", vec![big(8, 19), small()], &[([0, 4, 0], "small on y")][..]),
            ("overdue", "x y", vec![big(8, 20), small()], &[([0, 4, 0], HELD)]),
            ("too large for any agent", "x y", vec![big(9, 20), small()], &[([0, 4, 0], "small on y")]),
            ("the agent that lacks the least", "x y", vec![big(8, 20), small()], &[([2, 4, 0], "small on x")]),
            ("a limit", "x y", vec![big(8, 21), job("huge", 7, 1).waited(20), small()], &[([2, 4, 0], "small on x")]),
            (
                "its end",
                "x",
                vec![big(8, 20), small()],
                &[([4, 0, 0], HELD), ([7, 0, 0], HELD), ([8, 0, 0], "big on x")],
            ),
            (
                "a free agent goes to the largest reserved step",
                "s t u v w x y z",
                vec![job("older", 4, 1).waited(30), big(8, 20), small()],
                &[([1, 1, 0], HELD), ([0, 0, 8], "big on z")],
            ),
            (
                "it is for one step of a job",
                "x",
                vec![job(".never", 9, 1), job(".big", 8, 1).waited(20), job(".s", 1, 1)],
                &[([4, 0, 0], ".s: Reservation"), ([7, 0, 0], ".s: Reservation"), ([8, 0, 0], ".big on x")],
            ),
            (
                "a gang is not held back with an equal gang, or no offers would be gathered for it",
                "x y",
                vec![gang("gang").waited(20), gang("twin").priority(1), small()],
                &[([4, 0, 0], HELD), ([8, 0, 0], "small: Reservation, twin: Reservation")],
            ),
            (
                "groups reserve only the agents that they fill",
                "x y z",
                vec![
                    job("g", 0, 1).waited(20).groups(&[(1, 0, 1), (4, 4, 1)], None),
                    small().with(|step| step.count = 3),
                ],
                &[([7, 6, 1], "small on z, small: Reservation"), ([8, 8, 0], "g on x, g on x, g on x, g on y, g on y")],
            ),
        ] {
            let mut scheduler = scheduler(agents, &jobs);
            for (free_gpus, expected) in rounds {
                let offering = ["x", "y", "z"].into_iter().zip(*free_gpus).filter(|(_, gpus)| *gpus > 0);
                let offers: Vec<_> = offering.map(|(agent, gpus)| offer(agent, gpus, 8)).collect();
                assert_eq!(round(&mut scheduler, &offers), *expected, "{case}");
            }
        }
    }

    #[test]
    fn a_reserved_agent_takes_only_steps_that_will_leave_in_time() {
        let guest = |grace| small().with(|step| step.demand.grace_if_preempted = Some(seconds(grace)));
        for (case, blockers_limit, filler, expected) in [
            ("backfill", Some(700), small().limit(698), "small on x"),
            ("a second too long", Some(700), small().limit(699), "small: TimedReservation"),
            ("a gap of unknown length", None, small().limit(1), "small: Reservation"),
            ("a guest", Some(700), guest(98), "small on x"),
            ("a guest that stops too slowly", Some(700), guest(99), "small: TimedReservation"),
        ] {
            let mut scheduler = scheduler("x", &[big(8, 20), filler]);
            start(&mut scheduler, "blocker", LiveTask { timeout: blockers_limit.map(seconds), ..task("x", 4, 0) });
            assert_eq!(round(&mut scheduler, &[offer("x", 4, 7)]), expected, "{case}");
        }
    }

    #[test]
    fn a_task_that_has_just_started_is_expected_to_run_as_long_as_others_have() {
        for (usual_seconds, expected) in [(1, "small on old"), (600, "small on new")] {
            let mut scheduler = scheduler("new old", &[big(8, 20), small()]);
            for _ in 0..1000 {
                scheduler.task_ended(&"old".into(), Amounts::default(), Some(seconds(usual_seconds)));
            }
            start(&mut scheduler, "one", task("old", 4, 100));
            start(&mut scheduler, "two", task("new", 2, 1));
            start(&mut scheduler, "three", task("new", 2, 1));
            assert_eq!(round(&mut scheduler, &[offer("new", 4, 4), offer("old", 4, 4)]), expected);
        }
    }

    #[test]
    fn a_reservation_ends_when_its_job_is_gone_or_its_unlisted_agent_is_silent() {
        for (case, is_removed, agent, after, is_small_granted) in [
            ("the job is gone", true, "x", 0, true),
            ("x is still reserved, so y is open", false, "y", 29, true),
            ("x is silent, so y is reserved", false, "y", 30, false),
        ] {
            let mut scheduler = scheduler("x y", &[big(8, 20), small()]);
            scheduler.agents_listed(None);
            assert_eq!(round(&mut scheduler, &[offer("x", 4, 8)]), "small: Reservation");
            if is_removed {
                scheduler.remove_job(&position("big"));
            }
            let later = Now { uptime: NOW.uptime + seconds(after), ..NOW };
            scheduler.add_offer(offer(agent, 2, 8), later.uptime);
            assert_eq!(scheduler.decide(usize::MAX, &[], later).grants.len(), usize::from(is_small_granted), "{case}");
        }
    }
}
