//! Decides which step gets which offer, which tasks are preempted, and why the other steps wait.
//!
//! The scheduler never sees a job. The engine tells it what each job's steps want and what the job's tasks hold.

mod explain;
mod gang_layout;
mod kept_room;
mod order;
mod placement;
mod preemption;
mod round;
mod state;
#[cfg(test)]
mod testing;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use self::round::Decisions;

use self::explain::Explainer;
use self::kept_room::{KeptRoom, Obstacle};
use self::placement::OfferKeeper;
use self::preemption::Preemptor;
use self::state::{BadGpus, OfferPool, State};
use crate::config::Scheduling;
use crate::interface::{
    BadAgents, Explanation, GpuTime, ImminentSteps, OfferIndex, Preemption, QueuePosition, ReservationTimes,
    StepRequest, Usage,
};
use gpujob_core::api::TaskRecord;
use gpujob_core::engine_io::Effect;
use gpujob_core::model::agent::{Agent, AgentReport};
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::demand::Demand;
use gpujob_core::model::forecast::Expectation;
use gpujob_core::model::history::GpuQuarantine;
use gpujob_core::model::ids::{AgentId, JobUid, OfferId, StepKey};
use gpujob_core::model::matching::Attribute;
use gpujob_core::model::objects::QuotaObject;
use gpujob_core::model::offer::Offer;
use gpujob_core::model::time::{Alarm, Moment, Now, Uptime};

#[derive(Default)]
pub struct Scheduler {
    state: State,
    kept_room: KeptRoom,
    preemptor: Preemptor,
    keeper: OfferKeeper,
    explainer: Explainer,
}

impl Scheduler {
    pub fn new(rules: Scheduling) -> Self {
        Self { state: State { rules, ..State::default() }, ..Self::default() }
    }

    /// Replaces the job's earlier requests. Returns the demands that are new.
    pub fn set_requests(
        &mut self,
        position: QueuePosition,
        mut requests: Vec<StepRequest>,
        now: Uptime,
    ) -> Vec<Demand> {
        for request in &mut requests {
            request.demand.reporter = self.state.fleet.bad_gpus.reporter(&position.namespace);
        }
        if !self.state.queue.holds(&position, &requests) {
            self.state.changes.requests += 1;
        }
        self.state.queue.replace(position, requests, now)
    }

    pub fn set_usage(&mut self, position: &QueuePosition, usage: Usage) {
        let State { shares, occupancy, changes, .. } = &mut self.state;
        shares.replace_usage(&position.namespace, occupancy.usage_of(&position.uid), &usage);
        if occupancy.set(position, usage) {
            changes.tasks += 1;
        }
    }

    pub fn remove_job(&mut self, position: &QueuePosition) {
        self.state.queue.remove(&position.uid);
        self.set_usage(position, Usage::default());
    }

    /// Returns `None` for a job without a live task.
    pub fn usage_of(&self, job: &JobUid) -> Option<&Usage> {
        self.state.occupancy.usage_of(job)
    }

    pub fn has_waiting_steps(&self) -> bool {
        !self.state.queue.is_empty()
    }

    pub fn are_gpus_held(&self) -> bool {
        self.state.shares.are_gpus_held()
    }

    pub fn live_gpu_times(&self, now: Moment) -> Vec<GpuTime> {
        self.state.occupancy.gpu_times(now)
    }

    /// Returns "unknown" if the agent is not known or lacks the attribute.
    pub fn attribute_of(&self, agent_id: &AgentId, name: &str) -> &str {
        match self.state.fleet.roles_of(agent_id).next().and_then(|agent| agent.attributes.get(name)) {
            Some(Attribute::Values(values)) if !values.is_empty() => &values[0],
            _ => "unknown",
        }
    }

    pub fn set_past_use(&mut self, average_gpus: &BTreeMap<String, f64>) {
        if self.state.rules.share_half_life.is_some() {
            self.state.shares.set_past_use(average_gpus);
        }
    }

    pub fn set_quotas(&mut self, quotas: Vec<QuotaObject>) {
        self.state.shares.set_quotas(quotas);
    }

    pub fn set_quota(&mut self, quota: QuotaObject) {
        self.state.shares.set_quota(quota);
        self.state.changes.quotas += 1;
    }

    pub fn remove_quota(&mut self, namespace: &str, name: &str) {
        self.state.shares.remove_quota(namespace, name);
    }

    pub fn quota_allows(&self, namespace: &str, more: Amounts) -> bool {
        self.state.shares.refusal(namespace, self.state.shares.held_by(namespace), more).is_none()
    }

    pub fn report_quotas(&mut self, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        self.state.shares.report(&self.state.queue, effects, alarm);
    }

    pub fn add_offer(&mut self, offer: Offer, now: Uptime) {
        let offer = Box::new(Offer { received: now, ..offer });
        self.state.offers.add(offer, |merged| self.state.fleet.offered(merged, now).has_gpus());
    }

    /// Removes the offer, and the offers that were merged with it.
    pub fn remove_offer(&mut self, offer_id: &OfferId) -> Option<Offer> {
        self.state.offers.remove(offer_id)
    }

    pub fn remove_all_offers(&mut self) {
        self.state.offers = OfferPool::default();
    }

    pub fn has_offers(&self) -> bool {
        !self.state.offers.is_empty()
    }

    pub fn agent_count(&self) -> usize {
        self.state.fleet.agent_count()
    }

    pub fn gpu_agent_count(&self) -> usize {
        self.state.fleet.count(Agent::has_gpus)
    }

    /// `run_time` is `None` for a task that never started.
    pub fn task_ended(&mut self, agent_id: &AgentId, freed: Amounts, run_time: Option<Duration>) {
        self.state.fleet.freed(agent_id, freed);
        if let Some(run_time) = run_time {
            self.state.occupancy.note_run_time(run_time);
        }
    }

    /// `reports` is `None` if the agents could not be listed.
    pub fn agents_listed(&mut self, reports: Option<Vec<AgentReport>>) {
        let State { fleet, offers, occupancy, changes, .. } = &mut self.state;
        fleet.listed(reports, occupancy);
        changes.agent_lists += 1;
        // Score the offers again, since a score depends on whether the agent has GPUs at all.
        for (_, offer) in std::mem::take(offers).into_offers() {
            offers.put_back(offer, fleet);
        }
    }

    pub fn set_bad_agents(&mut self, bad_agents: BadAgents) {
        self.state.fleet.bad_agents = bad_agents;
    }

    pub fn set_gpu_quarantines(&mut self, in_force: &[GpuQuarantine]) {
        let State { fleet, queue, .. } = &mut self.state;
        fleet.bad_gpus = BadGpus::new(in_force);
        for step in queue.steps_mut() {
            step.demand.reporter = fleet.bad_gpus.reporter(step.namespace());
        }
    }

    pub fn fits(&self, demand: &Demand, offer: &Offer) -> bool {
        self.state.fleet.fits(demand, offer)
    }

    /// Whether a step that joined the queue after `time` could use the offer.
    pub fn fits_step_queued_after(&self, time: Uptime, offer: &Offer) -> bool {
        self.state.queue.steps().any(|step| step.history.since > time && self.fits(&step.demand, offer))
    }

    /// Decides which tasks must stop to make room, and claims that room for the steps that need it.
    pub fn preempt(&mut self, alarm: &mut Alarm) -> Vec<Preemption> {
        let snapshot = self.state.snapshot(alarm.now);
        self.kept_room.reservations.restore(&snapshot);
        self.preemptor.run(&snapshot, &mut self.kept_room, alarm)
    }

    /// Runs a round, which spends the offers at hand on at most `max_steps` steps.
    pub fn decide(&mut self, max_steps: usize, agents_with_orphans: &[&AgentId], now: Now) -> Decisions {
        let decisions = round::run(self.state.snapshot(now), &mut self.kept_room, max_steps, agents_with_orphans);
        self.state.fleet.end_round();
        decisions
    }

    /// Remembers a round, for the explanations and the next rounds. Returns whether a step waits for a better agent.
    pub fn record(&mut self, decisions: &Decisions, now: Uptime) -> bool {
        for (key, obstacle) in &decisions.obstacles {
            if let Some(step) = self.state.queue.get_mut(key) {
                step.history.held_back = Some(obstacle.met_at(now));
            }
        }
        let spent: BTreeSet<OfferIndex> = decisions.grants.values().flatten().map(|grant| grant.offer).collect();
        for index in spent {
            self.state.fleet.spent(&decisions.offers[index]);
        }
        self.keeper.begin_round(decisions.gangs_lacking_offers.clone(), now);
        decisions.obstacles.values().any(|obstacle| *obstacle == Obstacle::BetterAgent)
    }

    pub fn gathering_gangs(&self) -> &[Demand] {
        &self.keeper.gangs
    }

    pub fn keep_offers_for(&mut self, namespace: &str, steps: ImminentSteps, now: Uptime) {
        if self.quota_allows(namespace, steps.next.need) {
            self.keeper.keep_spares_for(steps, now);
        }
    }

    /// Keeps an unused offer for the next round, or returns it to be declined.
    pub fn keep_or_return(&mut self, offer: Box<Offer>, alarm: &mut Alarm) -> Option<Box<Offer>> {
        if !self.keeper.should_keep(&offer, &self.state.fleet, alarm) {
            return Some(offer);
        }
        self.state.offers.put_back(offer, &self.state.fleet);
        None
    }

    /// The whole queue in order. A step that could ever start is expected to start now.
    pub fn steps_in_order(&mut self, now: Now) -> Vec<Expectation> {
        order::whole_queue(self.state.snapshot(now), &self.kept_room)
    }

    /// See `Explainer::review`.
    pub fn explain_waits(&mut self, now: Uptime, tell: impl FnMut(&StepKey, Explanation) -> bool) -> bool {
        self.explainer.review(&mut self.state, &self.kept_room, now, tell)
    }
}

impl ReservationTimes for Scheduler {
    fn would_break(&self, task: &TaskRecord, end: Option<Moment>, now: Moment) -> bool {
        self.kept_room.reservations.would_be_delayed_by(task, end, &self.state, now)
    }
}
