//! Finds the room that a step can get by preemption at the least cost to others. The search changes nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use super::rights::{Holdings, Rights};
use super::victims::{Victim, fewest};
use crate::interface::LiveTask;
use crate::scheduler::gang_layout::{self, GroupToPlace, Loads};
use crate::scheduler::kept_room::{KeptRoom, Room, has_disk_and_custom};
use crate::scheduler::state::{Occupant, QueuedStep, Snapshot};
use gpujob_core::model::agent::Agent;
use gpujob_core::model::amounts::{Amounts, ResourceKind};
use gpujob_core::model::demand::Demand;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::time::{Moment, seconds};

/// A task that is being stopped with a longer grace period than this is not counted on to leave.
const LONGEST_AWAITED_GRACE: Duration = seconds(600);

pub struct RoomSearch<'s, 'a> {
    pub snapshot: &'s Snapshot<'a>,
    pub kept_room: &'s KeptRoom,
    pub holdings: &'s Holdings<'a>,
    pub rights: Rights<'a>,
    /// The urgent steps that could start if they had room.
    pub urgent_steps: &'s [&'a QueuedStep],
}

/// Room for one task or one gang, and the victims that must leave it.
#[derive(Default)]
pub struct Clearance<'a> {
    pub needs: BTreeMap<&'a AgentId, Amounts>,
    pub victims: Vec<Victim<'a>>,
    /// The longest grace period of the tasks that have to leave. It is `None` if the room is free now.
    pub grace: Option<Duration>,
    /// A task that is being reclaimed already leaves some of the room. A new leader finds such room unclaimed.
    awaits_idle_task: bool,
}

/// Lower is better, and the fields count in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    is_reserved: bool,
    ripe_at: Moment,
    busy_tasks: usize,
    /// The room takes idle tasks and leaves the step over its quota, for which further tasks would have to stop.
    reclaims_beyond_quota: bool,
    tasks: usize,
    /// How long the victims have run, which is the work that they can lose.
    run_time: Duration,
    has_to_wait: bool,
    /// The tightest fit keeps whole agents free.
    unused: Amounts,
}

impl Clearance<'_> {
    fn stopped_tasks(&self) -> impl Iterator<Item = &LiveTask> {
        self.victims.iter().flat_map(|victim| victim.tasks.iter().copied())
    }

    fn busy_tasks(&self) -> usize {
        self.victims.iter().filter(|victim| !victim.is_idle).map(|victim| victim.tasks.len()).sum()
    }

    pub fn takes_idle_gpus(&self) -> bool {
        self.awaits_idle_task || self.victims.iter().any(|victim| victim.is_idle)
    }

    pub fn ripe_at(&self, snapshot: &Snapshot) -> Moment {
        self.victims.iter().map(|victim| victim.ripe_at(snapshot)).max().unwrap_or(snapshot.now.wall)
    }
}

impl<'a> RoomSearch<'_, 'a> {
    pub fn run(&self) -> Option<Clearance<'a>> {
        let demand = &self.rights.step.demand;
        let orders = gang_layout::orders(demand);
        let mut rooms = Vec::new();
        for hosts in gang_layout::domains(demand, self.snapshot.fleet.entries()) {
            rooms.extend(orders.iter().filter_map(|order| self.room_among(&hosts, order)));
        }
        let cost = |room: &Clearance| (room.ripe_at(self.snapshot), room.busy_tasks(), room.stopped_tasks().count());
        let cheapest = rooms.into_iter().min_by_key(cost);
        self.within_quota(cheapest?)
    }

    /// Gives each member the cheapest room that is left.
    fn room_among(&self, hosts: &[(&'a AgentId, &'a Agent)], order: &[GroupToPlace]) -> Option<Clearance<'a>> {
        let mut whole = Clearance::default();
        let mut loads = Loads::new(&self.rights.step.demand);
        for &GroupToPlace { member, count, .. } in order {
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
                // Search again: earlier members' victims can have freed room here, or used up what may be preempted.
                let Some(room) = room_for_one_more(place, &loads, &whole.victims) else { continue };
                whole.victims.extend(room.victims);
                whole.grace = whole.grace.max(room.grace);
                whole.awaits_idle_task |= room.awaits_idle_task;
                loads.add(hosts[place].0, member);
                placed += 1;
                options.extend(option_at(place, &loads, &whole.victims));
            }
        }
        Some(Clearance { needs: loads.into_amounts(), ..whole })
    }

    /// `part` is all that the agent would run of the step, and `earlier` are the victims for the step's other members.
    fn room_on(
        &self,
        agent_id: &'a AgentId,
        agent: &Agent,
        part: &Demand,
        earlier: &[Victim<'a>],
    ) -> Option<Clearance<'a>> {
        let Rights { step, is_guaranteed, .. } = self.rights;
        let required = part.required_free();
        let to_be_freed = Room::ToBeFreed { is_guaranteed };
        // Nothing is preempted for disk or custom resources, since status does not say which tasks hold them.
        if !part.could_run_on(agent)
            || !self.snapshot.is_worth_waiting_for(agent_id, agent, &step.demand)
            || !has_disk_and_custom(&required, agent)
            || self.kept_room.why_closed(step, part, (agent_id, agent), to_be_freed, self.snapshot).is_some()
        {
            return None;
        }
        let is_wanted_by = |urgent: &&QueuedStep| self.snapshot.is_worth_waiting_for(agent_id, agent, &urgent.demand);
        if self.rights.only_reclaims && self.urgent_steps.iter().any(is_wanted_by) {
            return None;
        }
        let wanted = required.need.plus(self.kept_room.claims.kept_on(agent_id));
        let mut lack = wanted.minus(self.snapshot.unused_on(agent_id, agent));
        let mut room = Clearance::default();
        if lack == Amounts::default() {
            return Some(room);
        }
        let mut staying = Vec::new();
        for occupant in self.snapshot.occupancy.on(agent_id) {
            if self.is_leaving(occupant, earlier) {
                lack = lack.minus(occupant.task.amounts);
                room.grace = room.grace.max(Some(occupant.task.grace));
                room.awaits_idle_task |= occupant.task.is_stopping && self.rights.may_reclaim(occupant);
            } else if occupant.task.is_preemptible || occupant.task.idle.is_some() {
                staying.push(occupant);
            }
        }
        let lacks_gpus = required.need.has_gpus() && lack.has_gpus();
        let mut candidates: Vec<Victim> =
            staying.into_iter().filter_map(|occupant| self.rights.victim(occupant, lacks_gpus)).collect();
        let may_add = |victim: &Victim, others: &[Victim]| self.may_preempt(victim, earlier, others);
        let is_ripe = |victim: &&Victim| victim.ripe_at(self.snapshot) == self.snapshot.now.wall;
        let ripe = candidates.iter().filter(is_ripe).cloned().collect();
        room.victims = fewest(agent_id, lack, ripe, may_add).or_else(|| {
            // Too few victims have had their minimum run time, so add others, the oldest first.
            candidates.sort_by_key(|victim| (!victim.is_idle, victim.began()));
            (1..=candidates.len()).find_map(|count| fewest(agent_id, lack, candidates[..count].to_vec(), may_add))
        })?;
        room.grace = room.grace.max(room.victims.iter().map(Victim::grace).max());
        Some(room)
    }

    fn is_leaving(&self, occupant: Occupant, earlier: &[Victim]) -> bool {
        let is_among = |victim: &Victim| victim.tasks.iter().any(|task| std::ptr::eq(*task, occupant.task));
        // A step that has only a higher priority may not count on room that another namespace gives up.
        let is_for_the_step =
            self.rights.reach_other_namespaces() || occupant.job.position.namespace == self.rights.step.namespace();
        let is_stopping = occupant.task.is_stopping && occupant.task.grace <= LONGEST_AWAITED_GRACE;
        occupant.task.is_preempted
            || is_stopping && is_for_the_step
            || self.holdings.is_picked(occupant)
            || earlier.iter().any(is_among)
    }

    fn may_preempt(&self, victim: &Victim, earlier: &[Victim], others: &[Victim]) -> bool {
        let held = self.holdings.without(victim.namespace(), earlier.iter().chain(others));
        self.rights.cause_against(victim, held, self.snapshot.shares).is_some()
    }

    fn cost(&self, room: &Clearance, agent_id: &AgentId, agent: &Agent) -> Cost {
        Cost {
            is_reserved: !self.rights.is_urgent
                && self.kept_room.reservations.is_for_another(self.rights.step, agent_id),
            ripe_at: room.ripe_at(self.snapshot),
            busy_tasks: room.busy_tasks(),
            reclaims_beyond_quota: room.takes_idle_gpus() && !self.is_within_quota(room),
            tasks: room.stopped_tasks().count(),
            run_time: room.stopped_tasks().map(|task| self.snapshot.now.wall.since(task.began)).sum(),
            has_to_wait: room.grace.is_some(),
            unused: self.snapshot.unused_on(agent_id, agent),
        }
    }

    fn is_within_quota(&self, room: &Clearance) -> bool {
        let step = self.rights.step;
        let held = self.holdings.without(step.namespace(), room.victims.iter());
        self.snapshot.shares.refusal(step.namespace(), held, step.demand.total_need()).is_none()
    }

    /// Adds the youngest victims of the step's own namespace, wherever they run, until its quotas allow the step.
    fn within_quota(&self, mut room: Clearance<'a>) -> Option<Clearance<'a>> {
        let (namespace, need) = (self.rights.step.namespace(), self.rights.step.demand.total_need());
        while !self.is_within_quota(&room) {
            let held = self.holdings.without(namespace, room.victims.iter());
            let exceeded = self.snapshot.shares.exceeded_kind(namespace, held, need)?;
            let occupants =
                self.snapshot.occupancy.all().filter(|occupant| occupant.job.position.namespace == namespace);
            let victim = occupants
                .filter(|occupant| occupant.task.amounts[exceeded] > 0 && !self.is_leaving(*occupant, &room.victims))
                .filter_map(|occupant| self.rights.victim(occupant, exceeded == ResourceKind::Gpu))
                .filter(|victim| self.may_preempt(victim, &room.victims, &[]))
                .min_by_key(|victim| {
                    let ripe_at = victim.ripe_at(self.snapshot);
                    let is_reader = victim.job.position.is_reader();
                    (!is_reader, !victim.is_idle, ripe_at, victim.tasks.len(), Reverse(victim.began()))
                })?;
            room.grace = room.grace.max(Some(victim.grace()));
            room.victims.push(victim);
        }
        Some(room)
    }
}
