//! Decides which step gets which offer, and why the others wait.
//!
//! It never sees a job. It is told what each job's steps want and what its tasks hold, and answers with grants and with
//! reasons for waiting.

mod explain;
mod gang_layout;
mod kept_room;
mod listing;
mod order;
mod placement;
mod preemption;
mod promises;
mod round;
mod state;
#[cfg(test)]
mod testing;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use self::round::Decisions;

use self::kept_room::claims::Claims;
use self::state::cluster::Cluster;
use self::explain::{Explainer, KeptRoom};
use self::state::fleet::Fleet;
use self::state::hold::Hold;
use self::state::ledger::Ledger;
use self::state::occupancy::Occupancy;
use self::placement::offer_keeper::OfferKeeper;
use self::state::offer_pool::OfferPool;
use self::preemption::Preemptor;
use self::state::queue::Queue;
use self::kept_room::reservations::Reservations;
use self::round::Setting;
use self::state::shares::Shares;
use super::config::Scheduling;
use super::interface::{
    BadAgents, Explanation, GpuTime, ImminentSteps, OfferIndex, Preemption, QueuePosition, StepRequest, Usage,
};
use gpujob_core::engine_io::Effect;
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::demand::Demand;
use gpujob_core::model::forecast::Expectation;
use gpujob_core::model::ids::{AgentId, JobUid, OfferId, StepKey};
use gpujob_core::model::matching::Attribute;
use gpujob_core::model::objects::QuotaObject;
use gpujob_core::model::offer::Offer;
use gpujob_core::model::time::{Alarm, Moment, Now, Uptime};

pub struct Scheduler {
    rules: Scheduling,
    queue: Queue,
    shares: Shares,
    fleet: Fleet,
    offers: OfferPool,
    occupancy: Occupancy,
    reservations: Reservations,
    /// Borrowers are looked over once for each list of the agents.
    may_lack_reservations: bool,
    claims: Claims,
    preemptor: Preemptor,
    keeper: OfferKeeper,
    explainer: Explainer,
}

impl Scheduler {
    pub fn new(rules: Scheduling) -> Self {
        Self {
            rules,
            queue: Queue::default(),
            shares: Shares::default(),
            fleet: Fleet::default(),
            offers: OfferPool::default(),
            occupancy: Occupancy::default(),
            reservations: Reservations::default(),
            may_lack_reservations: false,
            claims: Claims::default(),
            preemptor: Preemptor::default(),
            keeper: OfferKeeper::default(),
            explainer: Explainer::default(),
        }
    }

    // What jobs want and hold.

    /// Replaces the job's earlier requests. Returns the demands that are new.
    pub fn set_requests(&mut self, position: QueuePosition, requests: Vec<StepRequest>, now: Uptime) -> Vec<Demand> {
        self.preemptor.cluster_changed();
        self.queue.replace(position, requests, now)
    }

    pub fn set_usage(&mut self, position: &QueuePosition, usage: Usage) {
        self.shares.replace_usage(&position.namespace, self.occupancy.usage_of(&position.uid), &usage);
        if self.occupancy.set(position, usage) {
            self.reservations.cluster_changed();
            self.preemptor.cluster_changed();
        }
    }

    pub fn remove_job(&mut self, position: &QueuePosition) {
        self.queue.remove(&position.uid);
        self.set_usage(position, Usage::default());
    }

    /// Gives `None` for a job without a live task.
    pub fn usage_of(&self, job: &JobUid) -> Option<&Usage> {
        self.occupancy.usage_of(job)
    }

    pub fn has_waiting_steps(&self) -> bool {
        !self.queue.is_empty()
    }

    // Past use.

    pub fn are_gpus_held(&self) -> bool {
        self.shares.are_gpus_held()
    }

    pub fn live_gpu_times(&self, now: Moment) -> Vec<GpuTime> {
        self.occupancy.gpu_times(now)
    }

    /// Gives `unknown` if the agent or its attribute is.
    pub fn attribute_of(&self, agent_id: &AgentId, name: &str) -> &str {
        match self.fleet.roles_of(agent_id).next().and_then(|agent| agent.attributes.get(name)) {
            Some(Attribute::Values(values)) if !values.is_empty() => &values[0],
            _ => "unknown",
        }
    }

    pub fn set_past_use(&mut self, average_gpus: &BTreeMap<String, f64>) {
        if self.rules.share_half_life.is_some() {
            self.shares.set_past_use(average_gpus);
        }
    }

    // Quotas.

    pub fn set_quotas(&mut self, quotas: Vec<QuotaObject>) {
        self.shares.set_quotas(quotas);
    }

    pub fn set_quota(&mut self, quota: QuotaObject) {
        self.shares.set_quota(quota);
        self.preemptor.cluster_changed();
    }

    pub fn remove_quota(&mut self, namespace: &str, name: &str) {
        self.shares.remove_quota(namespace, name);
    }

    pub fn quota_allows(&self, namespace: &str, more: Amounts) -> bool {
        self.shares.allows(namespace, more)
    }

    pub fn report_quotas(&mut self, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        self.shares.report(&self.queue, effects, alarm);
    }

    // What Mesos has.

    pub fn add_offer(&mut self, offer: Offer, now: Uptime) {
        let offer = Box::new(Offer { received: now, ..offer });
        self.offers.add(offer, |merged| self.fleet.offered(merged, now).has_gpus());
    }

    /// Removes the offer, with those that it was merged with.
    pub fn remove_offer(&mut self, offer_id: &OfferId) -> Option<Offer> {
        self.offers.remove(offer_id)
    }

    pub fn remove_all_offers(&mut self) {
        self.offers = OfferPool::default();
    }

    pub fn has_offers(&self) -> bool {
        !self.offers.is_empty()
    }

    pub fn agent_count(&self) -> usize {
        self.fleet.agent_count()
    }

    /// `run_time` is `None` for a task that never started.
    pub fn task_ended(&mut self, agent_id: &AgentId, freed: Amounts, run_time: Option<Duration>) {
        self.fleet.freed(agent_id, freed);
        if let Some(run_time) = run_time {
            self.occupancy.typical_run.add(run_time);
        }
    }

    pub fn agents_listed(&mut self, reports: Option<Vec<AgentReport>>) {
        self.fleet.listed(reports, &self.occupancy);
        self.reservations.cluster_changed();
        self.preemptor.cluster_changed();
        self.may_lack_reservations = true;
        // An offer's score depends on what its agent has in all.
        for (_, offer) in std::mem::take(&mut self.offers).into_offers() {
            self.offers.put_back(offer, &self.fleet);
        }
    }

    pub fn set_bad_agents(&mut self, bad_agents: BadAgents) {
        self.fleet.set_bad_agents(bad_agents);
    }

    pub fn fits(&self, demand: &Demand, offer: &Offer) -> bool {
        self.fleet.fits(demand, offer)
    }

    /// Whether a step that has joined the queue after `time` could use the offer.
    pub fn fits_step_queued_after(&self, time: Uptime, offer: &Offer) -> bool {
        self.queue.steps().any(|step| step.history.since > time && self.fleet.fits(&step.demand, offer))
    }

    // Rounds.

    /// Decides which tasks have to make room, and keeps that room for the steps that it is for.
    pub fn preempt(&mut self, alarm: &mut Alarm) -> Vec<Preemption> {
        let Self { rules, queue, shares, fleet, offers, occupancy, reservations, .. } = self;
        let ledger = &Ledger::default();
        let cluster = Cluster { now: alarm.now, rules: *rules, fleet, occupancy, offers, ledger };
        if std::mem::take(&mut self.may_lack_reservations) {
            preemption::eviction::restore_reservations(reservations, queue, shares, cluster);
        }
        self.preemptor.run(&preemption::Setting { cluster, queue, shares, reservations }, &mut self.claims, alarm)
    }

    /// Spends all the offers at hand on at most `max_steps` steps.
    pub fn decide(&mut self, max_steps: usize, agents_with_orphans: &[&AgentId], now: Now) -> Decisions {
        let setting = Setting {
            now,
            rules: self.rules,
            max_steps,
            agents_with_orphans,
            fleet: &self.fleet,
            shares: &self.shares,
            queue: &self.queue,
            occupancy: &self.occupancy,
        };
        let decisions = round::run(setting, &mut self.reservations, &mut self.claims, std::mem::take(&mut self.offers));
        self.fleet.end_round();
        decisions
    }

    /// Remembers a round for the explanations and for the next rounds. Returns whether a step waits for a better agent.
    pub fn record(&mut self, decisions: &Decisions, now: Uptime) -> bool {
        for (key, hold) in &decisions.holds {
            if let Some(step) = self.queue.get_mut(key) {
                step.history.last_hold = Some((*hold, now));
            }
        }
        let spent: BTreeSet<OfferIndex> = decisions.grants.values().flatten().map(|grant| grant.offer).collect();
        for index in spent {
            self.fleet.spent(&decisions.offers[index]);
        }
        self.keeper.begin_round(decisions.gangs_lacking_offers.clone(), now);
        decisions.holds.values().any(|hold| *hold == Hold::BetterAgent)
    }

    /// The gangs for which offers are being gathered.
    pub fn gathering_gangs(&self) -> &[Demand] {
        self.keeper.gangs()
    }

    pub fn keep_offers_for(&mut self, namespace: &str, steps: ImminentSteps, now: Uptime) {
        if self.shares.allows(namespace, steps.next.need) {
            self.keeper.keep_spares_for(steps, now);
        }
    }

    /// Keeps an offer that the round did not use for the next round, or else gives it back.
    pub fn keep_or_return(&mut self, offer: Box<Offer>, alarm: &mut Alarm) -> Option<Box<Offer>> {
        if !self.keeper.should_keep(&offer, &self.fleet, alarm) {
            return Some(offer);
        }
        self.offers.put_back(offer, &self.fleet);
        None
    }

    /// See `listing::steps_in_order`.
    pub fn steps_in_order(&self, now: Now) -> Vec<Expectation> {
        let Self { rules, fleet, offers, occupancy, .. } = self;
        let cluster = Cluster { now, rules: *rules, fleet, occupancy, offers, ledger: &Ledger::default() };
        listing::steps_in_order(&self.queue, &self.shares, cluster)
    }

    /// See `Explainer::review`.
    pub fn explain_waits(&mut self, now: Uptime, tell: impl FnMut(&StepKey, Explanation) -> bool) -> bool {
        let kept_room = KeptRoom { claims: &self.claims, reservations: &self.reservations };
        self.explainer.review(&mut self.queue, &self.fleet, &self.shares, kept_room, now, tell)
    }
}
