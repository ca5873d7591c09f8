//! Finds where a step with a right to room can have it at the least cost to others. It changes nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use crate::scheduler::kept_room::claims::Claims;
use crate::scheduler::state::cluster::Cluster;
use crate::scheduler::gang_layout::{self, Loads, Turn};
use crate::scheduler::state::occupancy::Occupant;
use crate::scheduler::kept_room::outlook::has_disk_and_custom;
use crate::scheduler::state::queue::{Queue, QueuedStep};
use crate::scheduler::kept_room::reservations::{Access, Reservations};
use crate::scheduler::preemption::rights::{Holdings, Rights};
use crate::scheduler::preemption::victims::{Picked, Victim, fewest};
use crate::interface::LiveTask;
use gpujob_core::model::agent::Agent;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::demand::Demand;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::time::{Moment, seconds};

/// A task that is being stopped with a longer grace period than this is not counted on to leave.
pub const LONGEST_AWAITED_GRACE: Duration = seconds(600);

pub struct RoomSearch<'s, 'a> {
    pub cluster: Cluster<'a>,
    pub queue: &'a Queue,
    pub reservations: &'s Reservations,
    pub claims: &'s Claims,
    pub holdings: &'s Holdings<'a>,
    /// The victims for the claims so far, whether or not they are being stopped yet.
    pub picked: &'s Picked<'a>,
    pub rights: Rights<'a>,
}

/// Room for one task, or for one gang.
#[derive(Default)]
pub struct Room<'a> {
    pub needs: BTreeMap<&'a AgentId, Amounts>,
    pub victims: Vec<Victim<'a>>,
    /// The longest grace period of the tasks that have to leave. It is `None` if the room is free now.
    pub grace: Option<Duration>,
}

/// Lower is better, and the fields count in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    is_reserved: bool,
    /// When all the victims will have had their minimum run time.
    ripe_at: Moment,
    tasks: usize,
    /// The time for which the victims have run, which is what they can lose.
    run_time: Duration,
    has_to_wait: bool,
    /// The tightest fit keeps whole agents free.
    unused: Amounts,
}

impl Room<'_> {
    fn stopped_tasks(&self) -> impl Iterator<Item = &LiveTask> {
        self.victims.iter().flat_map(|victim| victim.tasks.iter().copied())
    }

    pub fn ripe_at(&self, cluster: Cluster) -> Moment {
        self.victims.iter().map(|victim| victim.began() + cluster.rules.min_run).fold(cluster.now.wall, Moment::max)
    }
}

impl<'a> RoomSearch<'_, 'a> {
    pub fn run(&self) -> Option<Room<'a>> {
        let demand = &self.rights.step.demand;
        let orders = gang_layout::orders(demand);
        let mut rooms = Vec::new();
        for hosts in gang_layout::domains(demand, self.cluster.fleet.entries()) {
            rooms.extend(orders.iter().filter_map(|order| self.room_among(&hosts, order)));
        }
        let cheapest = rooms.into_iter().min_by_key(|room| (room.ripe_at(self.cluster), room.stopped_tasks().count()));
        self.within_quota(cheapest?)
    }

    /// Gives each member the cheapest room that is left.
    fn room_among(&self, hosts: &[(&'a AgentId, &'a Agent)], order: &[Turn]) -> Option<Room<'a>> {
        let mut whole = Room::default();
        let mut loads = Loads::new(&self.rights.step.demand);
        for &Turn { member, count, .. } in order {
            let room_for_one_more = |place: usize, loads: &Loads, earlier: &[Victim<'a>]| {
                let (agent_id, agent) = hosts[place];
                self.room_on(agent_id, agent, &*loads.with(agent_id, member)?, earlier)
            };
            let option_at = |place: usize, loads: &Loads, earlier: &[Victim<'a>]| {
                let (agent_id, agent) = hosts[place];
                Some(Reverse((self.cost(&room_for_one_more(place, loads, earlier)?, agent_id, agent), place)))
            };
            let mut options: BinaryHeap<_> =
                (0..hosts.len()).filter_map(|place| option_at(place, &loads, &whole.victims)).collect();
            let mut placed = 0;
            while placed < count {
                let Reverse((_, place)) = options.pop()?;
                // The victims for earlier members can have freed room here too, or have used up what may be taken.
                let Some(room) = room_for_one_more(place, &loads, &whole.victims) else { continue };
                whole.victims.extend(room.victims);
                whole.grace = whole.grace.max(room.grace);
                loads.add(hosts[place].0, member);
                placed += 1;
                options.extend(option_at(place, &loads, &whole.victims));
            }
        }
        Some(Room { needs: loads.into_amounts(), ..whole })
    }

    /// `part` is all that the agent would get of the step, and `earlier` are the victims for its other members.
    fn room_on(&self, agent_id: &'a AgentId, agent: &Agent, part: &Demand, earlier: &[Victim<'a>]) -> Option<Room<'a>> {
        let demand = &self.rights.step.demand;
        let required = part.required_free();
        // Status does not say which tasks hold disk and custom resources, so no preemption could be sure to free them.
        if !part.could_run_on(agent)
            || !self.cluster.is_worth_waiting_for(agent_id, agent, demand)
            || !has_disk_and_custom(&required, agent)
            || self.is_reserved(agent_id) && !self.may_break_reservation(agent_id)
        {
            return None;
        }
        let wanted = required.need.plus(self.claims.kept_on(agent_id));
        let mut lack = wanted.minus(self.cluster.unused_on(agent_id, agent));
        let mut room = Room::default();
        if lack == Amounts::default() {
            return Some(room);
        }
        let mut candidates = Vec::new();
        for occupant in self.cluster.occupancy.on(agent_id) {
            if self.is_leaving(occupant, earlier) {
                lack = lack.minus(occupant.task.amounts);
                room.grace = room.grace.max(Some(occupant.task.grace));
            } else if occupant.task.is_preemptible {
                candidates.extend(Victim::of(occupant));
            }
        }
        let may_add = |victim: &Victim, others: &[Victim]| self.may_preempt(victim, earlier, others);
        let is_ripe = |victim: &&Victim| victim.began() + self.cluster.rules.min_run <= self.cluster.now.wall;
        let ripe = candidates.iter().filter(is_ripe).cloned().collect();
        room.victims = fewest(agent_id, lack, ripe, may_add).or_else(|| {
            // Of those that have not had their minimum run time, the oldest will have had it first.
            candidates.sort_by_key(Victim::began);
            (1..=candidates.len()).find_map(|count| fewest(agent_id, lack, candidates[..count].to_vec(), may_add))
        })?;
        room.grace = room.grace.max(room.victims.iter().map(Victim::grace).max());
        Some(room)
    }

    fn is_leaving(&self, occupant: Occupant, earlier: &[Victim]) -> bool {
        let is_among = |victim: &Victim| victim.tasks.iter().any(|task| std::ptr::eq(*task, occupant.task));
        // A higher priority gives no right to what another namespace gives up.
        let is_for_the_step =
            self.rights.reach_other_namespaces() || occupant.job.position.namespace == self.rights.step.namespace();
        let is_stopping = occupant.task.is_stopping && occupant.task.grace <= LONGEST_AWAITED_GRACE;
        occupant.task.is_preempted
            || is_stopping && is_for_the_step
            || self.picked.contains(occupant)
            || earlier.iter().any(is_among)
    }

    fn may_preempt(&self, victim: &Victim, earlier: &[Victim], others: &[Victim]) -> bool {
        let held = self.holdings.without(victim.namespace(), earlier.iter().chain(others));
        self.rights.cause_against(victim.job, held, self.holdings.shares).is_some()
    }

    fn is_reserved(&self, agent_id: &AgentId) -> bool {
        !matches!(self.reservations.access(self.rights.step, agent_id, self.cluster), Access::NotReserved | Access::Own)
    }

    /// Endless small steps within a guarantee would otherwise starve a large one.
    fn may_break_reservation(&self, agent_id: &AgentId) -> bool {
        let is_protected = |reserved: &QueuedStep| {
            reserved.namespace() == self.rights.step.namespace() || self.cluster.is_promoted(reserved)
        };
        self.rights.is_urgent
            || self.rights.is_guaranteed && !self.reservations.step_on(agent_id, self.queue).is_some_and(is_protected)
    }

    fn cost(&self, room: &Room, agent_id: &AgentId, agent: &Agent) -> Cost {
        Cost {
            is_reserved: !self.rights.is_urgent && self.is_reserved(agent_id),
            ripe_at: room.ripe_at(self.cluster),
            tasks: room.stopped_tasks().count(),
            run_time: room.stopped_tasks().map(|task| self.cluster.now.wall.since(task.began)).sum(),
            has_to_wait: room.grace.is_some(),
            unused: self.cluster.unused_on(agent_id, agent),
        }
    }

    /// Adds the youngest victims of the step's own namespace, wherever they run, until its quotas allow the step.
    fn within_quota(&self, mut room: Room<'a>) -> Option<Room<'a>> {
        let step = self.rights.step;
        let is_allowed = |victims: &[Victim]| {
            let held = self.holdings.without(step.namespace(), victims.iter());
            self.holdings.shares.refusal_when_holding(step.namespace(), held, step.demand.total_need()).is_none()
        };
        while !is_allowed(&room.victims) {
            let own_jobs = self.cluster.occupancy.jobs().filter(|job| job.position.namespace == step.namespace());
            let occupants = own_jobs.flat_map(|job| job.usage.tasks.iter().map(move |task| Occupant { job, task }));
            let held = self.holdings.without(step.namespace(), room.victims.iter());
            let exceeded = self.holdings.shares.exceeded_kind(step.namespace(), held, step.demand.total_need())?;
            let victim = occupants
                .filter(|occupant| occupant.task.amounts[exceeded] > 0 && !self.is_leaving(*occupant, &room.victims))
                .filter_map(Victim::of)
                .filter(|victim| self.may_preempt(victim, &room.victims, &[]))
                .min_by_key(|victim| {
                    let ripe_at = (victim.began() + self.cluster.rules.min_run).max(self.cluster.now.wall);
                    (!victim.job.position.is_reader(), ripe_at, victim.tasks.len(), Reverse(victim.began()))
                })?;
            room.grace = room.grace.max(Some(victim.grace()));
            room.victims.push(victim);
        }
        Some(room)
    }
}
