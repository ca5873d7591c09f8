//! Estimates when each agent will have room for a step if nothing else starts there, and selects the soonest agents.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::interface::LiveTask;
use crate::scheduler::gang_layout::{self, GroupToPlace, Loads};
use crate::scheduler::state::Snapshot;
use gpujob_core::model::agent::Agent;
use gpujob_core::model::amounts::{Amounts, ResourceKind};
use gpujob_core::model::demand::{Demand, Shape};
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::time::{Moment, seconds};

/// The longest time from a grant until the task's time limit starts to count, not counting downloads.
pub const LAUNCH_TIME: Duration = seconds(2);
const NEVER: Moment = Moment(i64::MAX);

pub struct Candidates<'a, 's> {
    demand: &'a Demand,
    purpose: Purpose,
    snapshot: &'a Snapshot<'s>,
    /// For each domain and each group, the room for one member on each agent that gets no other member.
    domains: Vec<Vec<Vec<Slot<'a>>>>,
}

#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub ready: RoomEstimate,
    pub agent_id: &'a AgentId,
    agent: &'a Agent,
}

/// Agents for a step, and when the last of them will have room.
pub struct Selection<'a> {
    pub parts: BTreeMap<&'a AgentId, Part<'a>>,
    pub ready: RoomEstimate,
}

impl Selection<'_> {
    pub fn agents(&self) -> BTreeSet<AgentId> {
        self.parts.keys().copied().cloned().collect()
    }
}

pub struct Part<'a> {
    pub agent: &'a Agent,
    pub need: Amounts,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Guest tasks leave after their minimum run time and grace period. Of the agents that have room in time, the
    /// latest are selected, which leaves idle agents open to other work.
    Reserve,
    /// Guests count as gone, which shows when the other tasks leave room. The soonest agents are selected.
    Evict,
}

impl<'a, 's> Candidates<'a, 's> {
    /// The roles of one agent must be adjacent in `hosts`.
    pub fn new(
        hosts: impl Iterator<Item = (&'a AgentId, &'a Agent)>,
        demand: &'a Demand,
        purpose: Purpose,
        snapshot: &'a Snapshot<'s>,
    ) -> Self {
        let mut candidates = Self { demand, purpose, snapshot, domains: Vec::new() };
        for hosts in gang_layout::domains(demand, hosts) {
            let first_slots = demand.groups().map(|(member, _)| candidates.first_slots(&hosts, member)).collect();
            candidates.domains.push(first_slots);
        }
        candidates
    }

    /// One slot for each agent, in the role that has room first.
    fn first_slots(&self, hosts: &[(&'a AgentId, &'a Agent)], member: &Demand) -> Vec<Slot<'a>> {
        let mut slots: Vec<Slot> = Vec::new();
        for &(agent_id, agent) in hosts.iter().filter(|(_, agent)| member.could_run_on(agent)) {
            let slot = self.slot(agent_id, agent, member);
            match slots.last_mut() {
                Some(other_role) if other_role.agent_id == agent_id && other_role.ready <= slot.ready => {}
                Some(other_role) if other_role.agent_id == agent_id => *other_role = slot,
                _ => slots.push(slot),
            }
        }
        sort_soonest_first(&mut slots);
        slots
    }

    fn slot(&self, agent_id: &'a AgentId, agent: &'a Agent, part: &Demand) -> Slot<'a> {
        Slot { ready: RoomEstimate::of(agent_id, agent, part, self.purpose, self.snapshot), agent_id, agent }
    }

    /// Returns `None` if too few slots pass the test.
    pub fn select(&self, test: impl Fn(&Slot) -> bool) -> Option<Selection<'a>> {
        let orders = gang_layout::orders(self.demand);
        let mut selections = Vec::new();
        for domain in &self.domains {
            selections.extend(orders.iter().filter_map(|order| self.select_in_order(domain, order, &test)));
        }
        selections.into_iter().min_by_key(|selection| selection.ready)
    }

    fn select_in_order(
        &self,
        first_slots: &[Vec<Slot<'a>>],
        order: &[GroupToPlace],
        test: impl Fn(&Slot) -> bool,
    ) -> Option<Selection<'a>> {
        let mut loads = Loads::new(self.demand);
        let mut agents = BTreeMap::new();
        let mut so_far = None;
        for group in order {
            let mut slots = self.slots_for(group, &first_slots[group.position], &loads);
            slots.retain(&test);
            sort_soonest_first(&mut slots);
            let ready = latest_of(slots.get(..group.count)?.iter().map(|slot| slot.ready).chain(so_far))?;
            slots.retain(|slot| slot.ready.time <= ready.time && (ready.is_guess || !slot.ready.is_guess));
            if self.purpose == Purpose::Reserve && !ready.is_guess {
                slots.sort_by_key(|slot| Reverse(slot.ready.time));
            }
            // Prefer agents that are already selected, so that a small member takes no further agent.
            slots.sort_by_key(|slot| !agents.contains_key(slot.agent_id));
            for slot in slots.iter().take(group.count) {
                loads.add(slot.agent_id, group.member);
                agents.insert(slot.agent_id, slot.agent);
            }
            so_far = Some(ready);
        }
        let with_agent = |(agent_id, need)| (agent_id, Part { agent: agents[agent_id], need });
        let parts = loads.into_amounts().into_iter().map(with_agent).collect();
        Some(Selection { parts, ready: so_far? })
    }

    /// An agent gets one slot for each further member of the group that it could take.
    fn slots_for(&self, group: &GroupToPlace, first_slots: &[Slot<'a>], loads: &Loads) -> Vec<Slot<'a>> {
        let mut slots = Vec::new();
        for first in first_slots {
            let Some(mut part) = loads.with(first.agent_id, group.member) else { continue };
            for earlier in 0..loads.most_on_one_agent(group.count) {
                if earlier > 0 {
                    part = Cow::Owned(part.with_shape(part.shape.beside(&group.member.shape)));
                }
                match &part {
                    Cow::Borrowed(_) => slots.push(*first),
                    Cow::Owned(part) if part.could_run_on(first.agent) => {
                        slots.push(self.slot(first.agent_id, first.agent, part));
                    }
                    Cow::Owned(_) => break,
                }
            }
        }
        slots
    }
}

fn sort_soonest_first(slots: &mut [Slot]) {
    slots.sort_unstable_by_key(|slot| (slot.ready, slot.agent_id));
}

/// The latest estimate, which counts as a guess if any of the estimates is a guess.
fn latest_of(estimates: impl Iterator<Item = RoomEstimate>) -> Option<RoomEstimate> {
    estimates.reduce(|one, other| RoomEstimate { is_guess: one.is_guess || other.is_guess, ..one.max(other) })
}

/// When an agent will have room. Lower is better, and the fields count in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RoomEstimate {
    pub time: Moment,
    /// A task without a time limit is in the way. Otherwise the agent has room by `time` at the latest.
    pub is_guess: bool,
    /// What the agent lacks now.
    lack: Amounts,
}

struct Departure {
    amounts: Amounts,
    after: Duration,
    is_guess: bool,
}

impl RoomEstimate {
    fn of(agent_id: &AgentId, agent: &Agent, demand: &Demand, purpose: Purpose, snapshot: &Snapshot) -> Self {
        let now = snapshot.now.wall;
        let required = demand.required_free();
        let lack = required.need.minus(snapshot.unused_on(agent_id, agent));
        let mut departures = departures_from(agent_id, purpose, snapshot);
        departures.sort_by_key(|departure| departure.after);
        // If disk or a custom resource is short, all tasks may have to end: status does not say which tasks hold them.
        let needs_all = !departures.is_empty() && !has_disk_and_custom(&required, agent);
        let mut still_lacking = if needs_all { lack.with(ResourceKind::Disk, 0) } else { lack };

        let mut ready = Self { time: now, is_guess: false, lack };
        let mut guessed = Duration::ZERO;
        for departure in departures {
            let after_it = still_lacking.minus(departure.amounts);
            if after_it == still_lacking && !needs_all {
                continue;
            }
            still_lacking = after_it;
            // Add the guesses up: the more tasks have to end, the likelier it is that one runs for very long.
            if departure.is_guess {
                guessed += departure.after;
                ready.is_guess = true;
            }
            ready.time = now + departure.after.max(guessed);
        }
        let waits_for_other_frameworks =
            still_lacking != Amounts::default() || !needs_all && !has_disk_and_custom(&required, agent);
        if waits_for_other_frameworks { Self { time: NEVER, is_guess: true, lack } } else { ready }
    }
}

pub fn has_disk_and_custom(required: &Shape, agent: &Agent) -> bool {
    agent.free.amounts[ResourceKind::Disk] >= required.need[ResourceKind::Disk]
        && required.custom.iter().all(|(name, amount)| agent.free.custom(name) >= *amount)
}

fn departures_from(agent_id: &AgentId, purpose: Purpose, snapshot: &Snapshot) -> Vec<Departure> {
    let mut departures: Vec<Departure> =
        snapshot.occupancy.on(agent_id).map(|occupant| departure_of(occupant.task, purpose, snapshot)).collect();
    for granted in snapshot.ledger.tasks_on(agent_id) {
        let after = match granted.time_limit {
            Some(limit) => LAUNCH_TIME + limit,
            None => guess_time_left(Duration::ZERO, snapshot),
        };
        departures.push(Departure { amounts: granted.amounts, after, is_guess: granted.time_limit.is_none() });
    }
    departures
}

fn departure_of(task: &LiveTask, purpose: Purpose, snapshot: &Snapshot) -> Departure {
    let now = snapshot.now.wall;
    let mut end = task.latest_end(now);
    if task.borrows_room {
        let evicted = match purpose {
            Purpose::Reserve => now.max(task.began + snapshot.rules.min_run) + task.grace,
            Purpose::Evict => now,
        };
        end = Some(end.map_or(evicted, |end| end.min(evicted)));
    }
    let after = end.map_or_else(|| guess_time_left(now.since(task.began), snapshot), |end| end.since(now));
    Departure { amounts: task.amounts, after, is_guess: end.is_none() }
}

/// A task without a time limit is expected to run as long again as it has, as job logs show. The typical run time is
/// added, since a task that has just started is not about to end.
fn guess_time_left(run_so_far: Duration, snapshot: &Snapshot) -> Duration {
    run_so_far + snapshot.occupancy.typical_run_time() + LAUNCH_TIME
}
