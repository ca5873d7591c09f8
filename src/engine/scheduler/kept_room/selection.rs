//! Chooses the agents that will have room for a step soonest, if nothing else starts there.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::scheduler::state::cluster::Cluster;
use crate::scheduler::gang_layout::{self, Loads, Turn};
use crate::scheduler::kept_room::outlook::{Borrowers, Outlook};
use gpujob_core::model::agent::Agent;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::demand::Demand;
use gpujob_core::model::ids::AgentId;

pub struct Candidates<'a> {
    demand: &'a Demand,
    borrowers: Borrowers,
    cluster: Cluster<'a>,
    domains: Vec<Domain<'a>>,
}

/// Agents on which the whole step may be.
struct Domain<'a> {
    /// For each group, the room for one member on each agent that gets no other.
    first_slots: Vec<Vec<Slot<'a>>>,
}

/// Room for one task.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub outlook: Outlook,
    pub agent_id: &'a AgentId,
    agent: &'a Agent,
}

/// Agents for a step, and when the last of them will have room.
pub struct Selection<'a> {
    pub parts: BTreeMap<&'a AgentId, Part<'a>>,
    pub outlook: Outlook,
}

/// What the step needs of one agent.
pub struct Part<'a> {
    pub agent: &'a Agent,
    pub need: Amounts,
}

/// Which of the agents to take that have room by the time at which the whole step can start.
#[derive(Clone, Copy, PartialEq)]
pub enum Preference {
    Soonest,
    /// That leaves the idle ones open to any work.
    LatestInTime,
}

impl<'a> Candidates<'a> {
    /// The roles of one agent must come together in `hosts`.
    pub fn new(
        hosts: impl Iterator<Item = (&'a AgentId, &'a Agent)>,
        demand: &'a Demand,
        borrowers: Borrowers,
        cluster: Cluster<'a>,
    ) -> Self {
        let mut candidates = Self { demand, borrowers, cluster, domains: Vec::new() };
        for hosts in gang_layout::domains(demand, hosts) {
            let first_slots = demand.groups().map(|(member, _)| candidates.first_slots(&hosts, member)).collect();
            candidates.domains.push(Domain { first_slots });
        }
        candidates
    }

    /// Each agent comes once, with its best role.
    fn first_slots(&self, hosts: &[(&'a AgentId, &'a Agent)], member: &Demand) -> Vec<Slot<'a>> {
        let mut slots: Vec<Slot> = Vec::new();
        for &(agent_id, agent) in hosts.iter().filter(|(_, agent)| member.could_run_on(agent)) {
            let slot = self.slot(agent_id, agent, member);
            match slots.last_mut() {
                Some(other_role) if other_role.agent_id == agent_id && other_role.outlook <= slot.outlook => {}
                Some(other_role) if other_role.agent_id == agent_id => *other_role = slot,
                _ => slots.push(slot),
            }
        }
        sort_soonest_first(&mut slots);
        slots
    }

    fn slot(&self, agent_id: &'a AgentId, agent: &'a Agent, part: &Demand) -> Slot<'a> {
        Slot { outlook: Outlook::of(agent_id, agent, part, self.borrowers, self.cluster), agent_id, agent }
    }

    /// Gives `None` if too few slots pass the test.
    pub fn select(&self, preference: Preference, test: impl Fn(&Slot) -> bool) -> Option<Selection<'a>> {
        let orders = gang_layout::orders(self.demand);
        let mut selections = Vec::new();
        for domain in &self.domains {
            selections.extend(orders.iter().filter_map(|order| self.select_in_order(domain, order, preference, &test)));
        }
        selections.into_iter().min_by_key(|selection| selection.outlook)
    }

    fn select_in_order(
        &self,
        domain: &Domain<'a>,
        order: &[Turn],
        preference: Preference,
        test: impl Fn(&Slot) -> bool,
    ) -> Option<Selection<'a>> {
        let mut loads = Loads::new(self.demand);
        let mut agents = BTreeMap::new();
        let mut so_far = None;
        for turn in order {
            let mut slots = self.slots_for(turn, &domain.first_slots[turn.position], &loads);
            slots.retain(&test);
            sort_soonest_first(&mut slots);
            let outlook = outlook_of_all(slots.get(..turn.count)?.iter().map(|slot| slot.outlook).chain(so_far))?;
            slots.retain(|slot| slot.outlook.time <= outlook.time && (outlook.is_guess || !slot.outlook.is_guess));
            if preference == Preference::LatestInTime && !outlook.is_guess {
                slots.sort_by_key(|slot| Reverse(slot.outlook.time));
            }
            // A small member should not take a further agent if it fits beside the others.
            slots.sort_by_key(|slot| !agents.contains_key(slot.agent_id));
            for slot in slots.iter().take(turn.count) {
                loads.add(slot.agent_id, turn.member);
                agents.insert(slot.agent_id, slot.agent);
            }
            so_far = Some(outlook);
        }
        let with_agent = |(agent_id, need)| (agent_id, Part { agent: agents[agent_id], need });
        let parts = loads.into_amounts().into_iter().map(with_agent).collect();
        Some(Selection { parts, outlook: so_far? })
    }

    /// An agent has a slot for each member of the group that it could take beside its load.
    fn slots_for(&self, turn: &Turn, first_slots: &[Slot<'a>], loads: &Loads) -> Vec<Slot<'a>> {
        let mut slots = Vec::new();
        for first in first_slots {
            let Some(mut part) = loads.with(first.agent_id, turn.member) else { continue };
            for earlier in 0..loads.most_on_one_agent(turn.count) {
                if earlier > 0 {
                    part = Cow::Owned(part.with_shape(part.shape.beside(&turn.member.shape)));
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
    slots.sort_unstable_by_key(|slot| (slot.outlook, slot.agent_id));
}

/// The latest of them, which is a guess if any is.
fn outlook_of_all(outlooks: impl Iterator<Item = Outlook>) -> Option<Outlook> {
    outlooks.reduce(|one, other| Outlook { is_guess: one.is_guess || other.is_guess, ..one.max(other) })
}
