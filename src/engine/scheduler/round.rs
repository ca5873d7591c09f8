//! One round of scheduling, which spends the offers at hand on the queue. It only decides who gets what.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use super::by_demand::ByDemand;
use super::devices::GpuIndexes;
use super::drains::{Cluster, Drains};
use super::fleet::Fleet;
use super::hold::Hold;
use super::ledger::Ledger;
use super::offer_pool::OfferPool;
use super::placement::{Choice, Placement};
use super::queue::{Queue, QueuedStep};
use super::queue_index::QueueIndex;
use super::shares::{Share, Shares};
use crate::engine::config::DECLINE_FILTER;
use crate::engine::interface::{Grant, OfferIndex, VolumeGrant};
use crate::model::agent::Agent;
use crate::model::amounts::{ONE_PORT, PORTS};
use crate::model::demand::{Demand, Site};
use crate::model::ids::{AgentId, StepKey};
use crate::model::matching::{gpu_vendor, is_unfenced};
use crate::model::offer::Offer;
use crate::model::time::{Moment, Now};

pub struct Decisions {
    /// What is left of every offer.
    pub offers: OfferPool,
    pub grants: BTreeMap<StepKey, Vec<Grant>>,
    pub holds: BTreeMap<StepKey, Hold>,
    /// The round ended because it had served as many steps as it was allowed to.
    pub is_cut_short: bool,
}

/// What a round reads, and the drains, which outlast it.
pub struct Setting<'a> {
    pub now: Now,
    pub drain_after: Duration,
    /// The most steps that may be served.
    pub max_steps: usize,
    pub agents_with_orphans: &'a [&'a AgentId],
    pub fleet: &'a Fleet,
    pub shares: &'a Shares,
    pub queue: &'a Queue,
    pub drains: &'a mut Drains,
}

struct Round<'a> {
    setting: Setting<'a>,
    offers: OfferPool,
    ledger: Ledger,
    holds: BTreeMap<StepKey, Hold>,
    gpu_indexes: GpuIndexes,
    recently_declined: Vec<(&'a AgentId, &'a Agent)>,
    queue_index: QueueIndex<'a>,
    /// Offers only shrink during a round, so a demand that has found nothing need not be tried again.
    unplaceable: ByDemand<Option<Hold>>,
    /// Steps that have waited for `drain_after` and found nothing in this round: the first of each demand.
    overdue: Vec<&'a QueuedStep>,
    overdue_demands: ByDemand<()>,
}

/// The place of a namespace's first step among those of the others. Lower goes first, and the fields count in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    share: Share,
    created: Moment,
    line: usize,
}

pub fn run(setting: Setting, mut offers: OfferPool) -> Decisions {
    offers.sort();
    let mut gpu_indexes = GpuIndexes::default();
    if setting.fleet.has_unfenced() {
        for device in setting.shares.devices_in_use() {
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
        offers,
        ledger: Ledger::default(),
        holds: BTreeMap::new(),
        gpu_indexes,
        unplaceable: ByDemand::new(),
        overdue: Vec::new(),
        overdue_demands: ByDemand::new(),
    };
    round.serve_drains();
    let is_cut_short = round.serve_queue();
    Decisions { offers: round.offers, grants: round.ledger.into_grants(), holds: round.holds, is_cut_short }
}

impl<'a> Round<'a> {
    /// A step for which agents are drained goes ahead of all others. Its drain ends when it starts or is of no more use.
    fn serve_drains(&mut self) {
        for position in self.setting.drains.positions() {
            let has_drain = |step: &&QueuedStep| self.setting.drains.agents_for(step).is_some();
            if let Some(step) = self.setting.queue.steps_at(&position).find(has_drain)
                && self.ledger.is_within_quota(step, self.setting.shares)
                && self.setting.drains.is_still_useful(step, self.cluster())
            {
                let Choice::Offers(chosen) = self.placement().choose(step) else { continue };
                self.grant(step, &chosen);
            }
            self.setting.drains.end(&position);
        }
    }

    /// Serves the namespaces by their shares, and each namespace's steps in order. Returns whether it was cut short.
    fn serve_queue(&mut self) -> bool {
        let queue = self.setting.queue;
        // A full cluster keeps offering its leftovers, which are not worth going through a deep queue for.
        let largest = self.offers.largest();
        if !queue.steps().any(|step| largest.covers(step.demand.shape.need)) {
            return false;
        }
        let mut lines: Vec<_> = queue.lines().map(Iterator::peekable).collect();
        let mut turns = BinaryHeap::with_capacity(lines.len());
        for (line, steps) in lines.iter_mut().enumerate() {
            turns.extend(steps.peek().map(|step| self.turn_of(step, line)));
        }
        while let Some(Reverse(Turn { line, .. })) = turns.pop()
            && let Some(&step) = lines[line].peek()
        {
            if self.ledger.steps_served() >= self.setting.max_steps && !self.ledger.has_served(step) {
                return true;
            }
            // An array stays at the head of its line for as long as it gets something, and shares are compared each time.
            if !self.serve(step) {
                lines[line].next();
            }
            turns.extend(lines[line].peek().map(|step| self.turn_of(step, line)));
        }
        false
    }

    fn turn_of(&self, step: &QueuedStep, line: usize) -> Reverse<Turn> {
        let share = self.setting.shares.share_of(self.ledger.claimant(step));
        Reverse(Turn { share, created: step.position.created, line })
    }

    /// Tries to meet the step's demand once. Returns whether the step should be tried again in this round.
    fn serve(&mut self, step: &'a QueuedStep) -> bool {
        if self.ledger.left_to_grant(step) == 0 || !self.ledger.is_within_quota(step, self.setting.shares) {
            return false;
        }
        match self.choose(step) {
            Choice::Offers(chosen) => {
                match self.take_overtaken(&chosen) {
                    // The drain may take the chosen agent, so the step has to choose again.
                    Some(starving) => {
                        let cluster =
                            Cluster { now: self.setting.now, fleet: self.setting.fleet, offers: &self.offers };
                        self.setting.drains.try_start(starving, cluster);
                    }
                    None => self.grant(step, &chosen),
                }
                true
            }
            Choice::Nothing(hold) => {
                if let Some(hold) = hold {
                    self.holds.insert(step.key.clone(), hold);
                }
                self.note_if_overdue(step);
                false
            }
        }
    }

    fn choose(&mut self, step: &QueuedStep) -> Choice {
        // A drain holds back every step but its own, so what was found for an equal demand does not apply.
        if self.setting.drains.agents_for(step).is_some() {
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

    fn note_if_overdue(&mut self, step: &'a QueuedStep) {
        let is_running = step.has_tasks || self.ledger.has_served(step);
        let has_waited_long = self.setting.now.wall.since(step.queued) >= self.setting.drain_after;
        if !is_running && has_waited_long && self.overdue_demands.get(&step.demand).is_none() {
            self.overdue_demands.insert(&step.demand, ());
            self.overdue.push(step);
        }
    }

    /// Finds an overdue step that could use one of the agents of which a later step is about to take a part.
    fn take_overtaken(&mut self, chosen: &[OfferIndex]) -> Option<&'a QueuedStep> {
        let cluster = self.cluster();
        let position = self.overdue.iter().position(|step| {
            let mut agents = chosen.iter().filter_map(|index| cluster.fleet.agent_of(&cluster.offers[*index]));
            agents.any(|agent| cluster.could_host(agent, &step.demand))
        })?;
        let step = self.overdue.remove(position);
        self.overdue_demands.remove(&step.demand);
        Some(step)
    }

    fn grant(&mut self, step: &QueuedStep, chosen: &[OfferIndex]) {
        for (rank, &index) in chosen.iter().enumerate() {
            let offer = &self.offers[index];
            let mut devices = None;
            if is_unfenced(&offer.attributes) {
                devices = self.gpu_indexes.free_for(&step.demand, offer, self.setting.fleet);
                for &device in devices.iter().flatten() {
                    self.gpu_indexes.mark_in_use(&offer.agent_id, device);
                }
            }
            let grant = self.offers.spend(index, |offer| take_grant(offer, index, &step.demand, rank, devices));
            self.ledger.add(step, grant);
        }
    }

    fn cluster(&self) -> Cluster<'_> {
        Cluster { now: self.setting.now, fleet: self.setting.fleet, offers: &self.offers }
    }

    fn placement(&self) -> Placement<'_, 'a> {
        Placement {
            cluster: self.cluster(),
            queue: &self.queue_index,
            shares: self.setting.shares,
            ledger: &self.ledger,
            drains: self.setting.drains,
            gpu_indexes: &self.gpu_indexes,
            recently_declined: &self.recently_declined,
        }
    }
}

/// Takes one task's share out of an offer.
fn take_grant(offer: &mut Offer, index: OfferIndex, demand: &Demand, rank: usize, devices: Option<Vec<u32>>) -> Grant {
    let volume = match (demand.volume_in(offer), &demand.site) {
        (Some(existing), _) => Some(VolumeGrant::Existing(existing.clone())),
        (None, Site::NewVolume { size, .. }) => offer.take_disk(*size).map(VolumeGrant::New),
        (None, _) => None,
    };
    let mut custom_pieces = Vec::new();
    for (name, amount) in &demand.shape.custom {
        custom_pieces.extend(offer.take_custom(name, *amount));
    }
    // The ranks of a gang meet at a port of the first.
    if demand.nodes.is_some() && rank == 0 {
        custom_pieces.extend(offer.take_custom(PORTS, ONE_PORT));
    }
    Grant {
        offer: index,
        agent_id: offer.agent_id.clone(),
        host: offer.host.clone(),
        agent_address: offer.address.clone(),
        pieces: offer.take(demand.shape.need),
        custom_pieces,
        volume,
        devices,
        gpu_vendor: gpu_vendor(&offer.attributes),
    }
}

#[cfg(test)]
mod tests {
    use crate::api::GpuQuotaSpec;
    use crate::engine::interface::{StepRequest, Usage};
    use crate::engine::scheduler::testing::{
        NOW, Waiter, amounts, job, offer, queue_steps, round, scheduler, step, steps_served,
    };
    use crate::model::ids::JobRef;
    use crate::model::objects::QuotaObject;
    use crate::model::time::seconds;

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
            let running = JobRef { uid: "running".into(), namespace: "first".into(), name: "running".into() };
            let amounts = amounts(held_by_first, held_by_first);
            scheduler.set_usage(&running, Usage { tasks: held_by_first, amounts, devices: Vec::new() });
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
    fn a_drain_is_for_one_step_and_holds_back_the_others_of_its_job() {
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
