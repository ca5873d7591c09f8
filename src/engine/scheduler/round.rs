//! One round of scheduling, which spends the offers at hand on the queue. It only decides who gets what.

use std::collections::{BTreeMap, VecDeque};

use crate::scheduler::state::by_demand::ByDemand;
use crate::scheduler::kept_room::claims::Claims;
use crate::scheduler::state::cluster::Cluster;
use crate::scheduler::placement::devices::GpuIndexes;
use crate::scheduler::state::fleet::Fleet;
use crate::scheduler::state::hold::Hold;
use crate::scheduler::state::ledger::Ledger;
use crate::scheduler::state::occupancy::Occupancy;
use crate::scheduler::state::offer_pool::OfferPool;
use crate::scheduler::placement::{Choice, Placement};
use crate::scheduler::state::queue::{Queue, QueuedStep};
use crate::scheduler::state::queue_index::QueueIndex;
use crate::scheduler::kept_room::reservations::Reservations;
use crate::scheduler::state::shares::Shares;
use crate::scheduler::order::Turns;
use crate::config::{DECLINE_FILTER, Scheduling};
use crate::interface::{Grant, OfferIndex, VolumeGrant};
use gpujob_core::model::agent::Agent;
use gpujob_core::model::demand::{Demand, Site};
use gpujob_core::model::ids::{AgentId, StepKey};
use gpujob_core::model::matching::{gpu_vendor, is_unfenced};
use gpujob_core::model::offer::Offer;
use gpujob_core::model::time::Now;

pub struct Decisions {
    /// What is left of every offer.
    pub offers: OfferPool,
    pub grants: BTreeMap<StepKey, Vec<Grant>>,
    pub holds: BTreeMap<StepKey, Hold>,
    /// Gangs for which enough agents have room, though not all of them have made an offer.
    pub gangs_lacking_offers: Vec<Demand>,
    /// The round ended because it had served as many steps as it was allowed to.
    pub is_cut_short: bool,
}

/// What a round reads.
pub struct Setting<'a> {
    pub now: Now,
    pub rules: Scheduling,
    /// The most steps that may be served.
    pub max_steps: usize,
    pub agents_with_orphans: &'a [&'a AgentId],
    pub fleet: &'a Fleet,
    pub occupancy: &'a Occupancy,
    pub shares: &'a Shares,
    pub queue: &'a Queue,
}

impl Setting<'_> {
    fn cluster<'a>(&'a self, offers: &'a OfferPool, ledger: &'a Ledger) -> Cluster<'a> {
        Cluster { now: self.now, rules: self.rules, fleet: self.fleet, occupancy: self.occupancy, offers, ledger }
    }
}

struct Round<'a> {
    setting: Setting<'a>,
    /// These two outlast the round.
    reservations: &'a mut Reservations,
    claims: &'a mut Claims,
    /// Steps of urgent jobs for which all room that they could use is kept.
    urgent: Vec<&'a QueuedStep>,
    offers: OfferPool,
    ledger: Ledger,
    holds: BTreeMap<StepKey, Hold>,
    gpu_indexes: GpuIndexes,
    recently_declined: Vec<(&'a AgentId, &'a Agent)>,
    queue_index: QueueIndex<'a>,
    /// Offers only shrink during a round, so a demand that has found nothing need not be tried again.
    unplaceable: ByDemand<Option<Hold>>,
    /// Steps that have waited for `drain_after` and found nothing in this round: those that are promoted, and of the
    /// others the first of each demand.
    overdue: VecDeque<&'a QueuedStep>,
    overdue_demands: ByDemand<()>,
    /// No overdue step is waiting for reservations to end.
    can_reserve: bool,
}

pub fn run<'a>(
    setting: Setting<'a>,
    reservations: &'a mut Reservations,
    claims: &'a mut Claims,
    mut offers: OfferPool,
) -> Decisions {
    offers.sort(setting.occupancy);
    let mut gpu_indexes = GpuIndexes::default();
    if setting.fleet.has_unfenced() {
        for device in setting.occupancy.jobs().flat_map(|job| &job.usage.devices) {
            gpu_indexes.mark_in_use(&device.agent_id, device.index);
        }
        for agent_id in setting.agents_with_orphans {
            gpu_indexes.mark_orphan_on(agent_id);
        }
    }
    let mut round = Round {
        recently_declined: setting.fleet.offered_in_earlier_rounds(setting.now.uptime - DECLINE_FILTER * 2),
        queue_index: QueueIndex::new(setting.queue),
        setting,
        reservations,
        claims,
        urgent: Vec::new(),
        offers,
        ledger: Ledger::default(),
        holds: BTreeMap::new(),
        gpu_indexes,
        unplaceable: ByDemand::new(),
        overdue: VecDeque::new(),
        overdue_demands: ByDemand::new(),
        can_reserve: true,
    };
    round.serve_claims();
    round.serve_urgent_jobs();
    round.serve_reservations();
    let is_cut_short = round.serve_queue();
    Decisions {
        gangs_lacking_offers: round.gangs_lacking_offers(),
        offers: round.offers,
        grants: round.ledger.into_grants(),
        holds: round.holds,
        is_cut_short,
    }
}

impl<'a> Round<'a> {
    fn serve_claims(&mut self) {
        for key in self.claims.steps() {
            let Some(step) = self.setting.queue.get(&key) else {
                self.claims.take(&key);
                continue;
            };
            while !self.claims.of(&key).is_empty() && self.try_grant(step) {}
        }
    }

    fn serve_urgent_jobs(&mut self) {
        for step in self.setting.shares.urgent_steps(self.setting.queue) {
            while self.try_grant(step) {}
            // A claim does not end this, since another agent may have room before the claim's victims can be stopped.
            if self.can_take_more(step) && self.cluster().has_enough_hosts(&step.demand) {
                self.urgent.push(step);
            }
        }
    }

    /// Returns whether the step's demand was met once.
    fn try_grant(&mut self, step: &QueuedStep) -> bool {
        if !self.can_take_more(step) {
            return false;
        }
        let Choice::Offers(chosen) = self.placement().choose(step) else { return false };
        self.grant(step, &chosen);
        true
    }

    /// A step with a reservation goes ahead of the queue. Its reservation ends when it starts or is of no more use.
    fn serve_reservations(&mut self) {
        for position in self.reservations.positions(self.setting.queue) {
            if let Some(step) = self.reservations.step_at(&position, self.setting.queue)
                && self.can_take_more(step)
                && self.reservations.is_still_useful(step, self.cluster())
            {
                let Choice::Offers(chosen) = self.placement().choose(step) else { continue };
                self.grant(step, &chosen);
            }
            self.reservations.remove(&position);
        }
        self.reservations.review(self.setting.queue, self.setting.cluster(&self.offers, &self.ledger));
    }

    /// Serves the namespaces by their shares, and each namespace's steps in order. Returns whether it was cut short.
    fn serve_queue(&mut self) -> bool {
        let queue = self.setting.queue;
        // A full cluster keeps offering its leftovers, which are not worth going through a deep queue for.
        let largest = self.offers.largest();
        if !queue.steps().any(|step| largest.covers(step.demand.shape.need)) {
            return false;
        }
        let mut turns = Turns::new(queue, self.setting.shares, self.cluster());
        while let Some(step) = turns.next(&self.ledger) {
            if self.ledger.steps_served() >= self.setting.max_steps && !self.ledger.has_served(step) {
                return true;
            }
            if !self.can_take_more(step) {
                turns.pass_over(false);
                continue;
            }
            match self.choose(step) {
                // After either of these the choice has to be made again.
                Choice::Offers(chosen) if self.reserve_for_overtaken(&chosen) => {}
                Choice::Offers(_) if self.reservations.has_one_with_time() && turns.put_shortest_first() => {}
                Choice::Offers(chosen) => self.grant(step, &chosen),
                Choice::Nothing(hold) => {
                    self.note_waiting(step, hold, turns.is_promoted(step));
                    turns.pass_over(true);
                }
            }
        }
        false
    }

    fn can_take_more(&self, step: &QueuedStep) -> bool {
        self.ledger.left_to_grant(step) > 0 && self.ledger.is_within_quota(step, self.setting.shares)
    }

    fn choose(&mut self, step: &QueuedStep) -> Choice {
        // What was found for an equal demand does not apply to a step for which room is kept.
        if self.placement().has_precedence(step) {
            return self.placement().choose(step);
        }
        if let Some(hold) = self.unplaceable.get(&step.demand) {
            return Choice::Nothing(*hold);
        }
        let choice = self.placement().choose(step);
        if let Choice::Nothing(hold) = choice {
            self.unplaceable.insert(&step.demand, hold);
        }
        choice
    }

    fn note_waiting(&mut self, step: &'a QueuedStep, hold: Option<Hold>, is_promoted: bool) {
        if let Some(hold) = hold {
            self.holds.insert(step.key.clone(), hold);
        }
        let has_room_kept = !self.claims.of(&step.key).is_empty() || self.setting.shares.is_urgent(&step.position);
        let is_overdue = !has_room_kept
            && step.has_waited(self.setting.rules.drain_after, self.setting.now.wall)
            && !self.ledger.has_served(step);
        if is_overdue && (is_promoted || self.overdue_demands.get(&step.demand).is_none()) {
            self.overdue_demands.insert(&step.demand, ());
            self.overdue.push_back(step);
        }
    }

    /// Tries to reserve agents for an overdue step that could use one of which a later step is about to take a part.
    /// Returns whether there was such a step.
    fn reserve_for_overtaken(&mut self, chosen: &[OfferIndex]) -> bool {
        if !self.can_reserve {
            return false;
        }
        let cluster = self.setting.cluster(&self.offers, &self.ledger);
        let is_overtaken = |step: &&QueuedStep| {
            let mut agents = chosen.iter().filter_map(|index| cluster.fleet.agent_of(&cluster.offers[*index]));
            agents.any(|agent| cluster.could_host(agent, &step.demand))
        };
        let Some(step) = self.overdue.iter().position(is_overtaken).and_then(|place| self.overdue.remove(place)) else {
            return false;
        };
        self.overdue_demands.remove(&step.demand);
        self.can_reserve = self.reservations.try_start(step, cluster);
        true
    }

    fn grant(&mut self, step: &QueuedStep, chosen: &[OfferIndex]) {
        for (member, &index) in step.demand.members().zip(chosen) {
            let offer = &self.offers[index];
            let mut devices = None;
            if is_unfenced(&offer.attributes) {
                devices = self.gpu_indexes.free_for(member, offer, self.setting.fleet);
                for &device in devices.iter().flatten() {
                    self.gpu_indexes.mark_in_use(&offer.agent_id, device);
                }
            }
            let borrows_room = self.placement().would_borrow(step, &offer.agent_id);
            let grant = self.offers.spend(index, |offer| take_grant(offer, index, member, devices));
            self.ledger.add(step, Grant { borrows_room, ..grant });
        }
        if let Some(&first) = chosen.first() {
            self.claims.granted(&step.key, &self.offers[first].agent_id);
        }
    }

    fn gangs_lacking_offers(&self) -> Vec<Demand> {
        let placement = self.placement();
        let lacks_offers = |step: &&QueuedStep| {
            step.demand.task_count() > 1 && self.can_take_more(step) && placement.has_enough_agents_with_room(step)
        };
        self.setting.queue.steps().filter(lacks_offers).map(|step| step.demand.clone()).collect()
    }

    fn cluster(&self) -> Cluster<'_> {
        self.setting.cluster(&self.offers, &self.ledger)
    }

    fn placement(&self) -> Placement<'_, 'a> {
        Placement {
            cluster: self.cluster(),
            queue: &self.queue_index,
            shares: self.setting.shares,
            reservations: self.reservations,
            claims: self.claims,
            urgent: &self.urgent,
            gpu_indexes: &self.gpu_indexes,
            recently_declined: &self.recently_declined,
        }
    }
}

/// Takes one task's share out of an offer.
fn take_grant(offer: &mut Offer, index: OfferIndex, demand: &Demand, devices: Option<Vec<u32>>) -> Grant {
    let volume = match (demand.volume_in(offer), &demand.site) {
        (Some(existing), _) => Some(VolumeGrant::Existing(existing.clone())),
        (None, Site::NewVolume { size, .. }) => offer.take_disk(*size).map(VolumeGrant::New),
        (None, _) => None,
    };
    let mut custom_pieces = Vec::new();
    for (name, amount) in &demand.shape.custom {
        custom_pieces.extend(offer.take_custom(name, *amount));
    }
    Grant {
        offer: index,
        agent_id: offer.agent_id.clone(),
        host: offer.host.clone(),
        agent_address: offer.address.clone(),
        ip: offer.ip,
        pieces: offer.take(demand.shape.need),
        custom_pieces,
        volume,
        devices,
        gpu_vendor: gpu_vendor(&offer.attributes),
        borrows_room: false,
    }
}

#[cfg(test)]
mod tests {
    use crate::interface::{LiveTask, QueuePosition, StepRequest, Usage};
    use crate::scheduler::testing::{
        NOW, Waiter, amounts, job, offer, queue_steps, round, scheduler, step, steps_served,
    };
    use gpujob_core::api::GpuQuotaSpec;
    use gpujob_core::model::objects::QuotaObject;
    use gpujob_core::model::time::seconds;

    #[test]
    fn a_namespace_is_served_by_priority_then_age_then_name() {
        let a = job("a", 1, 1);
        let b = job("b", 1, 1);
        for (case, jobs, served) in [
            ("name", [b.clone(), a.clone()], "a on x"),
            ("age", [a.clone(), Waiter { waited_seconds: 1, ..b.clone() }], "b on x"),
            ("priority", [Waiter { waited_seconds: 1, ..a }, Waiter { priority: 1, ..b.clone() }], "b on x"),
            ("one that does not fit is passed", [job("a", 2, 1), b], "b on x"),
        ] {
            assert_eq!(round(&mut scheduler(&["x"], &jobs), &[offer("x", 1, 8)]), [served], "{case}");
        }
    }

    #[test]
    fn namespaces_get_gpus_by_their_weights_and_within_their_quotas() {
        let quota = |gpu, weight| GpuQuotaSpec { gpu, weight, ..GpuQuotaSpec::default() };
        for (case, held_by_first, quota_of_first, granted) in [
            ("equals", 0, quota(None, None), [3, 3]),
            ("what is held counts", 4, quota(None, None), [1, 5]),
            ("a weight", 0, quota(None, Some(2)), [4, 2]),
            ("a cap", 0, quota(Some(1), None), [1, 5]),
            ("a cap that is used up", 1, quota(Some(1), None), [0, 6]),
        ] {
            let arrays = ["first/a", "second/a"].map(|name| Waiter { count: 10, ..job(name, 1, 1) });
            let mut scheduler = scheduler(&["x"], &arrays);
            let running = QueuePosition { namespace: "first".into(), ..QueuePosition::default() };
            let amounts = amounts(held_by_first, held_by_first);
            scheduler.set_usage(&running, Usage { tasks: vec![LiveTask::default()], amounts, devices: Vec::new() });
            let spec = Ok(quota_of_first);
            scheduler.set_quotas(vec![QuotaObject {
                namespace: "first".into(),
                name: "cap".into(),
                spec,
                status: None,
            }]);
            let lines = round(&mut scheduler, &[offer("x", 6, 8)]);
            let count = |namespace| lines.iter().filter(|line| line.starts_with(namespace)).count();
            assert_eq!([count("first"), count("second")], granted, "{case}");
        }
    }

    #[test]
    fn several_steps_of_one_job_are_served_each_by_itself() {
        let mut scheduler = scheduler(&["x"], &[]);
        queue_steps(&mut scheduler, vec![step("a", 1), step("b", 8), step("c", 2)]);
        assert_eq!(steps_served(&mut scheduler, offer("x", 4, 8)), ["a", "c"]);
    }

    #[test]
    fn a_reservation_is_for_one_step_and_holds_back_the_others_of_its_job() {
        let mut scheduler = scheduler(&["x"], &[]);
        let overdue = StepRequest { queued: NOW.wall - seconds(20), ..step("large", 8) };
        queue_steps(&mut scheduler, vec![step("never", 9), overdue, step("small", 1)]);
        for (free_gpus, served) in [(4, &[][..]), (7, &[]), (8, &["large"])] {
            assert_eq!(steps_served(&mut scheduler, offer("x", free_gpus, 8)), served, "{free_gpus} GPUs");
        }
    }

    #[test]
    fn only_the_first_of_a_jobs_exclusive_steps_that_fits_is_served() {
        let mut scheduler = scheduler(&["x"], &[]);
        let exclusive = |name, gpus| StepRequest { is_exclusive: true, ..step(name, gpus) };
        queue_steps(&mut scheduler, vec![exclusive("a", 8), exclusive("b", 1), exclusive("c", 1), step("d", 1)]);
        assert_eq!(steps_served(&mut scheduler, offer("x", 4, 8)), ["b", "d"]);
    }
}
