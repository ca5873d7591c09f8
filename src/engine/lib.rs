//! Every decision that the controller makes, with no I/O and no clock.
//!
//! The caller gives any number of inputs to [`Engine::handle`], then carries out what [`Engine::advance`] returns, and
//! calls that again by [`Engine::next_deadline`] at the latest. All that must outlive a crash is in the jobs' status.
//!
//! The engine's parts do not import each other. This file only routes inputs to them, and carries values between them.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]
#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod accounting;
mod agents;
mod cleanup;
pub mod config;
pub mod forecast;
mod interface;
mod jobs;
mod offers;
mod owned;
mod readiness;
mod references;
mod scheduler;
mod tenants;
mod wall_clock;

use std::collections::{BTreeMap, BTreeSet};

pub use self::jobs::preview;

use self::accounting::accountant::Accountant;
use self::accounting::gauges::GaugeCache;
use self::agents::gpu_health::GpuHealth;
use self::agents::health::{AgentHealth, Refund};
use self::agents::polls::AgentPoll;
use self::cleanup::archiver::Archiver;
use self::cleanup::orphans::Orphans;
use self::cleanup::volumes::VolumeCollector;
use self::config::Config;
use self::interface::{
    BadGpuReport, Evidence, GpuTime, Grant, IdleTime, LaunchState, OfferIndex, Ownership, PendingLaunch, ReadRequest,
    ReadTicket, StepRequest,
};
use self::jobs::{Context, EqualWork, Job, Jobs, Source};
use self::offers::{Offers, PendingOffer};
use self::owned::Owned;
use self::readiness::{Readiness, Session};
use self::references::ReferenceReads;
use self::scheduler::{Decisions, Scheduler};
use self::tenants::Tenants;
use self::wall_clock::WallClock;
use gpujob_core::engine_io::{Call, Effect, Gauges, Input, Lineage, Update};
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::{AgentId, JobUid, StepKey, TaskId, VolumeId};
use gpujob_core::model::offer::{Offer, OfferedVolume};
use gpujob_core::model::time::{Alarm, Moment, Now, Uptime};

pub struct Engine {
    config: Config,
    wall_clock: WallClock,
    readiness: Readiness,
    tenants: Tenants,
    jobs: Jobs,
    equal_work: EqualWork,
    scheduler: Scheduler,
    offers: Offers,
    references: ReferenceReads,
    agent_poll: AgentPoll,
    archiver: Archiver,
    accountant: Accountant,
    agent_health: AgentHealth,
    gpu_health: GpuHealth,
    orphans: Orphans,
    volumes: VolumeCollector,
    owned: Owned,
    gauges: GaugeCache,
    /// The jobs' requests for Secrets, ConfigMaps and uploads since the last turn.
    reads: Vec<ReadRequest>,
    /// What the jobs have reported of ended tasks since the last turn.
    gpu_times: Vec<GpuTime>,
    evidence: Vec<Evidence>,
    bad_gpus: Vec<BadGpuReport>,
    /// What the samples have shown since the last turn.
    idle_times: Vec<IdleTime>,
    /// What the next `advance` returns.
    effects: Vec<Effect>,
    next_deadline: Option<Uptime>,
    last_turn: Uptime,
}

impl Engine {
    pub fn new(config: Config, now: Now) -> Self {
        Self {
            wall_clock: WallClock::new(now),
            readiness: Readiness::new(now.uptime),
            tenants: Tenants::new(config.policy.clone()),
            jobs: Jobs::default(),
            equal_work: EqualWork::default(),
            scheduler: Scheduler::new(config.scheduling),
            offers: Offers::default(),
            references: ReferenceReads::default(),
            agent_poll: AgentPoll::default(),
            archiver: Archiver::new(config.has_store),
            accountant: Accountant::default(),
            agent_health: AgentHealth::new(config.quarantine),
            gpu_health: GpuHealth::new(config.quarantine),
            orphans: Orphans::new(&config),
            volumes: VolumeCollector::new(config.keep_leaked_volumes),
            owned: Owned::new(),
            gauges: GaugeCache::default(),
            reads: Vec::new(),
            gpu_times: Vec::new(),
            evidence: Vec::new(),
            bad_gpus: Vec::new(),
            idle_times: Vec::new(),
            effects: Vec::new(),
            next_deadline: None,
            last_turn: now.uptime,
            config,
        }
    }

    /// Takes in one input. Decisions wait for `advance`, so that a burst of inputs is decided together.
    pub fn handle(&mut self, reading: Now, input: Input) {
        let now = self.read_clock(reading);
        match input {
            Input::JobSeen(object) => {
                let (jobs, mut context) = self.jobs_with_context(now);
                jobs.seen(*object, &mut context);
            }
            Input::JobReread(object) => {
                let uid = object.job.uid.clone();
                self.change_job(&uid, now, |job, context| job.observe(*object, Source::Reply, context));
            }
            Input::JobRemoved { uid } => self.remove_job(&uid, now),
            Input::JobsListed { uids } => {
                for uid in self.jobs.list_ended(&uids) {
                    self.remove_job(&uid, now);
                }
            }
            Input::Written { uid, result } => {
                let (jobs, mut context) = self.jobs_with_context(now);
                jobs.written(&uid, result, &mut context);
            }
            Input::ReferenceRead { read, result } => {
                for (ticket, answer) in self.references.read_ended(read, result) {
                    self.change_job(&ticket.job, now, |job, context| {
                        job.references_read(ticket.number, answer, context)
                    });
                }
            }
            Input::LogRead { uid, task_id, logs, secrets } => {
                self.change_job(&uid, now, |job, context| job.log_read(&task_id, logs, secrets, context));
            }
            Input::StoreAnswered { uid, number, result } => {
                self.change_job(&uid, now, |job, context| job.store_answered(number, result, context));
            }
            Input::OutputsRead { uid, found } => {
                self.change_job(&uid, now, |job, context| job.outputs_read(found, context))
            }
            Input::ActivityRead { uid, found } => {
                self.change_job(&uid, now, |job, context| job.activity_read(&found, context))
            }
            Input::Archived { task_id, result } => {
                self.archiver.archived(&task_id, result, &mut self.effects, now.uptime)
            }
            Input::Quotas(quotas) => {
                if self.readiness.quotas_listed(quotas.as_ref().err().cloned()) {
                    self.jobs.change_all();
                }
                self.scheduler.set_quotas(quotas.unwrap_or_default());
            }
            Input::QuotaSeen(quota) => self.scheduler.set_quota(*quota),
            Input::QuotaRemoved { namespace, name } => self.scheduler.remove_quota(&namespace, &name),
            Input::CronJobs(all) => self.owned.crons.listed(all, &self.config.policy, now.wall),
            Input::CronJobSeen(object) => self.owned.crons.seen(*object, &self.config.policy, now.wall),
            Input::CronJobRemoved { uid } => self.owned.crons.remove(&uid),
            Input::Services(all) => self.owned.services.listed(all, &self.config.policy, now.wall),
            Input::ServiceSeen(object) => self.owned.services.seen(*object, &self.config.policy, now.wall),
            Input::ServiceRemoved { uid } => self.owned.services.remove(&uid),
            Input::Published { service_uid, result } => self.owned.published(&service_uid, result, now.uptime),
            Input::CreationRefused { owner_uid, why } => {
                self.owned.creation_refused(&owner_uid, why, now.uptime);
            }
            Input::CrdChecked { missing_fields } => {
                if self.readiness.crd_checked(&missing_fields) {
                    self.jobs.change_all();
                }
            }
            Input::OwnersGone { uids } => {
                let has_their_volume = |offer: &Offer| offer.volumes.iter().any(|volume| uids.contains(&volume.id.uid));
                self.offers.flow.revive_if_withheld(has_their_volume, now.uptime);
                for uid in uids {
                    self.volumes.owner_gone(uid, now);
                }
            }
            Input::Connected { framework_id, installation } => {
                self.forget_connection(now);
                self.readiness.connected(Session { framework_id, installation });
            }
            Input::Disconnected { why } => {
                if self.readiness.disconnected(why, now.uptime) {
                    self.forget_connection(now);
                }
            }
            Input::Offers(offers) => {
                for offer in offers {
                    self.offer_received(offer, now);
                }
            }
            Input::Rescinded { offer_id } => {
                let unspent = self.scheduler.remove_offer(&offer_id);
                let launches = self.offers.rescinded(&offer_id, unspent, &mut self.effects);
                self.withdraw_launches(&launches, now);
            }
            Input::Update(update) => self.task_updated(update, now),
            Input::Sampled { task, sample } => {
                let (jobs, mut context) = self.jobs_with_context(now);
                jobs.sampled(&task, sample, &mut context);
            }
            Input::AgentsListed(reports) => self.agents_listed(reports, now),
            Input::NamespaceRead { namespace, created } => {
                for uid in self.tenants.namespaces.answered(namespace, created, now.uptime) {
                    self.jobs.change(&uid);
                }
            }
            Input::HistoryLoaded(result) => {
                if self.tenants.history_seen(result.as_ref().map(|stored| &stored.history.first_uses)) {
                    self.jobs.change_all();
                }
                if self.accountant.loaded(result, &mut self.effects, now.uptime) {
                    self.scheduler.set_past_use(&self.accountant.history().average_gpus);
                    self.volumes.adopt_leaks(&self.accountant.history().leaked_volumes);
                    self.agent_health.adopt(&self.accountant.history().quarantines, now);
                    self.gpu_health.adopt(&self.accountant.history().gpu_quarantines, now);
                }
            }
            Input::HistoryStored(result) => {
                if self.tenants.history_seen(result.as_ref().map(|_| self.accountant.first_uses_sent())) {
                    self.jobs.change_all();
                }
                self.accountant.stored(result, &mut self.effects, now.uptime);
            }
            Input::TasksListed { namespaces } => self.orphans.tasks_listed(namespaces, &mut self.effects),
        }
    }

    /// Runs one turn. Stages 2 to 9 wait for the first full list of jobs, since until then any task could seem an orphan.
    pub fn advance(&mut self, reading: Now) -> Vec<Effect> {
        let now = self.read_clock(reading);
        let alarm = &mut Alarm::new(now);
        // 1. Wake the jobs whose timers are due. The later stages look only at jobs that are woken or changed.
        self.jobs.wake(now.uptime);
        self.wake_equal_work();
        if self.readiness.check_outage(alarm) {
            self.jobs.change_all();
        }
        if self.jobs.is_listed() {
            if self.tenants.awaits_jobs() {
                self.tenants.jobs_seen(self.jobs.launched_steps());
                self.jobs.change_all();
            }
            // 2. Judge the agents, so that a refunded retry and a new quarantine count in this turn's round.
            self.judge_agents(alarm);
            self.judge_gpus(alarm);
            // 3. Ask the jobs what they want, so that the scheduler's queue is current.
            self.collect_requests(now);
            // 4. Preempt. This stage does not wait for a round, because a full cluster makes no offers.
            self.preempt(alarm);
            // 5. Spend the offers at hand. Each job records its granted tasks in its status.
            let granted = self.schedule(alarm);
            // 6. Answer the offers whose launches an earlier turn has stored, and the offers that stage 5 left unused.
            self.answer_offers(now);
            // 7. Let the jobs kill, acknowledge and write. One write then covers all that stages 2 to 6 have changed.
            self.let_jobs_act(granted, now);
            // 8. Serve the jobs' requests, and let quotas and owners see the jobs as stage 7 has left them.
            self.read_references(alarm);
            self.tenants.namespaces.start_lookups(&mut self.effects, alarm);
            self.scheduler.report_quotas(&mut self.effects, alarm);
            self.owned.advance(|uid| self.jobs.get(uid).map(Job::view), &mut self.effects, alarm);
            // 9. Clean up and poll. Only now is it known whether anything still needs offers.
            if self.readiness.session().is_some() {
                self.clean_up_and_poll(alarm);
            }
        }
        // 10. Keep the history, after every stage that can add to it.
        self.keep_history(alarm);
        // 11. Archive. This stage is last, because it withholds acknowledgements that any earlier stage has added.
        self.archiver.advance(&mut self.effects, alarm);
        self.wake_equal_work();
        self.jobs.set_alarm(alarm);
        self.next_deadline = alarm.next;
        self.last_turn = now.uptime;
        std::mem::take(&mut self.effects)
    }

    pub fn next_deadline(&self) -> Option<Uptime> {
        self.next_deadline
    }

    /// Gives `None` until the first list of jobs has ended.
    pub fn lineage(&self) -> Option<Lineage> {
        self.jobs.lineage()
    }

    pub fn gauges(&mut self) -> Gauges {
        let jobs = self.jobs.iter().map(|job| (job.view(), self.scheduler.usage_of(&job.id().uid)));
        let mut quarantined: BTreeSet<&AgentId> = self.agent_health.quarantines().keys().collect();
        quarantined.extend(self.gpu_health.in_force().iter().map(|quarantine| &quarantine.agent_id));
        Gauges {
            idle_gpus_by_namespace: self.jobs.idle_gpus_by_namespace(self.last_turn),
            connected: self.readiness.session().is_some(),
            quarantined_agents: quarantined.len(),
            ..self.gauges.get(jobs)
        }
    }

    fn read_clock(&mut self, reading: Now) -> Now {
        let (now, jump) = self.wall_clock.read(reading);
        if let Some(jump) = jump {
            self.jobs.wall_clock_set(jump, now.wall);
            self.owned.wall_clock_set();
            self.accountant.wall_clock_set(jump);
            self.volumes.wall_clock_set(jump);
        }
        now
    }

    // The stages of a turn.

    fn wake_equal_work(&mut self) {
        for uid in self.equal_work.take_woken() {
            self.jobs.change(&uid);
        }
    }

    fn judge_agents(&mut self, alarm: &mut Alarm) {
        let agents = self.scheduler.agent_count();
        for evidence in std::mem::take(&mut self.evidence) {
            for Refund { work, host } in self.agent_health.take_in(evidence, agents, &mut self.effects, alarm.now) {
                self.change_job(&work.job.uid, alarm.now, |job, context| job.give_back_attempt(&work, &host, context));
            }
        }
        if let Some(bad_agents) = self.agent_health.review(alarm) {
            self.scheduler.set_bad_agents(bad_agents);
            self.accountant.set_quarantines(self.agent_health.quarantines());
        }
    }

    fn judge_gpus(&mut self, alarm: &mut Alarm) {
        for report in std::mem::take(&mut self.bad_gpus) {
            self.gpu_health.take_in(report, self.scheduler.gpu_agent_count(), &mut self.effects, alarm.now);
        }
        if self.gpu_health.review(alarm) {
            self.scheduler.set_gpu_quarantines(self.gpu_health.in_force());
            self.accountant.set_gpu_quarantines(self.gpu_health.to_store());
        }
    }

    fn collect_requests(&mut self, now: Now) {
        if self.scheduler.has_offers() {
            self.jobs.end_gathering();
        }
        for uid in self.jobs.changed() {
            let (jobs, mut context) = self.jobs_with_context(now);
            if let Some(requests) = jobs.progress(&uid, &mut context) {
                self.publish_job(&uid, requests, now);
            }
        }
    }

    fn preempt(&mut self, alarm: &mut Alarm) {
        if !self.readiness.can_launch() || !self.agent_poll.has_been_answered() {
            return;
        }
        for preemption in self.scheduler.preempt(alarm) {
            self.change_job(&preemption.job, alarm.now, |job, context| job.preempt(&preemption, context));
        }
    }

    /// Runs a round, has each job record its grants, and passes the offers on to be answered.
    ///
    /// Returns the jobs that were granted something. Jobs that share an offer are adjacent, so that their writes end
    /// together and the offer is answered sooner.
    fn schedule(&mut self, alarm: &mut Alarm) -> Vec<JobUid> {
        let now = alarm.now;
        // Placement depends on the agents' totals, so the first offers wait for the first list of agents.
        if self.readiness.session().is_none() || !self.scheduler.has_offers() || !self.agent_poll.has_been_answered() {
            return Vec::new();
        }
        let decisions = self.decide(now);
        if self.scheduler.record(&decisions, now.uptime) {
            self.offers.flow.revive_soon();
        }
        for gang in self.scheduler.gathering_gangs() {
            self.offers.flow.revive_if_withheld(|offer| self.scheduler.fits(gang, offer), now.uptime);
        }
        let mut launches = self.record_launches(decisions.grants, now);
        let granted = launches.values().flatten().map(|launch| launch.key.job.clone()).collect();

        for (index, mut left) in decisions.offers.into_offers() {
            let launches = launches.remove(&index).unwrap_or_default();
            let offer = PendingOffer {
                volumes_to_destroy: self.take_unwanted_volumes(&mut left, now),
                left,
                launches,
                granted_at: now.uptime,
                is_wanted_back: decisions.is_cut_short,
            };
            self.offers.add(offer, |unused| self.scheduler.keep_or_return(unused, alarm));
        }
        granted
    }

    /// Public so that the benchmark can time the round alone.
    pub fn decide(&mut self, now: Now) -> Decisions {
        self.scheduler.decide(self.offers.room(), &self.orphans.agents(), now)
    }

    fn record_launches(
        &mut self,
        grants: BTreeMap<StepKey, Vec<Grant>>,
        now: Now,
    ) -> BTreeMap<OfferIndex, Vec<PendingLaunch>> {
        let mut by_offer = BTreeMap::<OfferIndex, Vec<PendingLaunch>>::new();
        for (key, grants) in grants {
            let Some(job) = self.jobs.get(&key.job) else { continue };
            if let Some(steps) = job.imminent_steps(&key.step, now.uptime) {
                self.scheduler.keep_offers_for(&job.id().namespace, steps, now.uptime);
            }
            self.change_job(&key.job, now, |job, context| {
                for launch in job.record_launches(&key.step, grants, context) {
                    by_offer.entry(launch.offer).or_default().push(launch);
                }
            });
        }
        by_offer
    }

    fn answer_offers(&mut self, now: Now) {
        let ready = self.offers.take_ready(|launch| match self.jobs.get(&launch.key.job) {
            Some(job) => job.launch_state(launch),
            None => LaunchState::Withdrawn,
        });
        self.offers.answer(
            ready,
            |launch, offer| self.jobs.change(&launch.key.job)?.dispatch_launch(launch, &offer.ids, now.uptime),
            |time, offer| self.scheduler.fits_step_queued_after(time, offer),
            &mut self.effects,
            now,
        );
    }

    /// The `granted` jobs go first, since offers wait for their writes.
    fn let_jobs_act(&mut self, granted: Vec<JobUid>, now: Now) {
        let mut reconcile = Vec::new();
        for uid in self.jobs.take_changed(granted) {
            let (jobs, mut context) = self.jobs_with_context(now);
            let Some(acted) = jobs.progress_and_act(&uid, &mut reconcile, &mut context) else { continue };
            if let Some(job) = self.jobs.get(&uid).map(Job::view) {
                if acted.is_due_for_deletion && self.owned.allows_deletion(&job) {
                    self.effects.push(job.deletion());
                }
                self.owned.job_changed(&job, now.wall);
            }
            self.publish_job(&uid, acted.requests, now);
        }
        if !reconcile.is_empty() {
            self.effects.push(Effect::Call(Call::Reconcile(reconcile)));
        }
    }

    /// Tells the other parts what a job now holds and wants.
    fn publish_job(&mut self, uid: &JobUid, requests: Vec<StepRequest>, now: Now) {
        let Some(job) = self.jobs.get(uid) else { return };
        self.gauges.invalidate();
        self.offers.job_changed();
        let position = job.queue_position();
        self.scheduler.set_usage(&position, job.usage());
        for demand in self.scheduler.set_requests(position, requests, now.uptime) {
            if self.scheduler.quota_allows(&job.id().namespace, demand.shape.need) {
                self.offers.flow.revive_if_withheld(|offer| self.scheduler.fits(&demand, offer), now.uptime);
            }
            self.agent_poll.request(now.uptime);
        }
        if !job.is_releasing_volume() {
            self.volumes.end_release(uid);
        } else if self.volumes.start_release(uid, &self.config.roles) {
            self.offers.flow.revive_if_withheld(|offer| offer.has_volume_of(uid), now.uptime);
            self.agent_poll.request(now.uptime);
        }
    }

    fn read_references(&mut self, alarm: &mut Alarm) {
        for request in std::mem::take(&mut self.reads) {
            self.references.request(request, alarm.now.uptime);
        }
        let is_open =
            |ticket: &ReadTicket| self.jobs.get(&ticket.job).is_some_and(|job| job.waits_for_read(ticket.number));
        self.references.start_reads(is_open, &mut self.effects, alarm);
    }

    fn keep_history(&mut self, alarm: &mut Alarm) {
        self.accountant.tasks_ended(std::mem::take(&mut self.gpu_times));
        self.accountant.add_idle_times(std::mem::take(&mut self.idle_times));
        // Wait for the first list of agents: a count needs their GPU models, and is never redone.
        if self.agent_poll.has_been_answered() && self.accountant.is_count_due(self.scheduler.are_gpus_held(), alarm) {
            let live = self.scheduler.live_gpu_times(alarm.now.wall);
            let model_of = |agent_id: &AgentId| self.scheduler.attribute_of(agent_id, &self.config.model_attribute);
            self.accountant.count(live, model_of, self.config.scheduling, alarm);
            self.scheduler.set_past_use(&self.accountant.history().average_gpus);
            // Asking again sets the alarm for the next count.
            self.accountant.is_count_due(self.scheduler.are_gpus_held(), alarm);
        }
        self.accountant.set_leaked_volumes(self.volumes.leaks());
        if let Some(uses) = self.tenants.take_new_uses() {
            self.accountant.set_first_uses(uses.clone());
        }
        self.accountant.load_or_store(&mut self.effects, alarm);
    }

    fn clean_up_and_poll(&mut self, alarm: &mut Alarm) {
        let effects = &mut self.effects;
        let ask_job = |task_id: &TaskId| match task_id.job().and_then(|uid| self.jobs.get(uid)) {
            Some(job) => job.ownership_of(task_id),
            None => Ownership::Disowned,
        };
        self.orphans.advance(ask_job, effects, alarm);
        self.volumes.advance(effects, alarm);
        let has_waiting_steps = self.scheduler.has_waiting_steps();
        // A cordon ends a quarantine of GPUs, and only the list of agents shows a cordon.
        let awaits_cordon = !self.gpu_health.in_force().is_empty();
        self.agent_poll.advance(has_waiting_steps || self.volumes.has_releases() || awaits_cordon, effects, alarm);
        let needs_offers = has_waiting_steps || self.volumes.needs_offers();
        effects.extend(self.offers.flow.next_call(needs_offers, alarm).map(Effect::Call));
    }

    // Inputs that concern several parts.

    /// A job can vanish with live tasks or a volume: before its finalizer is set, or when the finalizer is removed by
    /// force.
    fn remove_job(&mut self, uid: &JobUid, now: Now) {
        let Some(mut job) = self.jobs.remove(uid) else { return };
        self.gauges.invalidate();
        self.offers.job_changed();
        self.equal_work.publish(job.id(), None);
        self.scheduler.remove_job(&job.queue_position());
        self.owned.job_removed(&job.view(), now.wall);
        self.volumes.end_release(uid);
        if job.has_given_up_volume() {
            self.volumes.owner_released(uid.clone());
        }
        if let Some(volume) = job.volume_id() {
            self.volumes.check_owner_soon(&volume, self.readiness.session(), now.uptime);
        }
        for task in job.sent_tasks() {
            self.orphans.add(task);
        }
        // Only Mesos knows which tasks an unreadable job had.
        if job.status().is_none() {
            self.orphans.reconcile_soon();
        }
        job.acknowledge_all(&mut self.effects);
    }

    fn task_updated(&mut self, update: Update, now: Now) {
        let task = &update.task;
        let job = task.task_id.job().and_then(|uid| self.jobs.get(uid));
        // Ignore the update until the job's status is known. The agent repeats an update that is not acknowledged.
        if !self.jobs.is_listed() || job.is_some_and(|job| job.status().is_none()) {
            return;
        }
        let Some(job) = job else {
            if self.orphans.task_without_job_updated(&update, &mut self.effects) {
                self.archiver.task_updated(&update, None, None);
            }
            return;
        };
        let uid = job.id().uid.clone();
        let record = job.status().and_then(|status| status.live_task(&task.task_id));
        let held = record.map(Amounts::held_by);
        let started = record.and_then(|record| record.start_time.as_ref()).map(Moment::from);
        self.archiver.task_updated(&update, Some(job.id()), record);
        let (jobs, mut context) = self.jobs_with_context(now);
        jobs.task_updated(uid, &update, &mut context);
        let Some(held) = held else { return self.orphans.updated(update.task, update.state) };
        if update.state.is_terminal() {
            self.scheduler.task_ended(&task.agent_id, held, started.map(|started| now.wall.since(started)));
            self.offers.flow.task_ended(self.scheduler.agent_count());
        }
        self.orphans.remove(&task.task_id);
    }

    fn offer_received(&mut self, offer: Offer, now: Now) {
        self.offers.flow.offered(&offer, now.uptime);
        for volume in &offer.volumes {
            self.volume_seen(&volume.id, &offer.agent_id, now);
        }
        let gone = self.volumes.take_gone_by_offer(&offer, |uid| self.jobs.get(uid)?.volume_agent(), now.uptime);
        self.volumes_destroyed(gone);
        self.scheduler.add_offer(offer, now.uptime);
    }

    fn withdraw_launches(&mut self, launches: &[PendingLaunch], now: Now) {
        for launch in launches {
            self.change_job(&launch.key.job, now, |job, context| job.withdraw_launch(&launch.task_id, context));
        }
    }

    /// Offers end with their connection, and calls that were on their way may have been lost.
    fn forget_connection(&mut self, now: Now) {
        self.scheduler.remove_all_offers();
        let launches = self.offers.connection_changed();
        self.withdraw_launches(&launches, now);
        self.agent_poll.restart();
        self.orphans.reconcile_soon();
        self.jobs.connection_changed();
    }

    fn agents_listed(&mut self, reports: Option<Vec<AgentReport>>, now: Now) {
        self.agent_poll.answered();
        if let Some(reports) = &reports {
            for agent in reports {
                for volume in &agent.volumes {
                    self.volume_seen(volume, &agent.agent_id, now);
                }
            }
            self.gpu_health.agents_listed(reports, now);
            let gone = self.volumes.take_gone_by_list(reports, |uid| self.jobs.get(uid)?.volume_agent());
            self.volumes_destroyed(gone);
        }
        self.scheduler.agents_listed(reports);
        if self.scheduler.explain_waits(now.uptime, |key, explanation| self.jobs.explain_wait(key, explanation)) {
            self.agent_poll.request(now.uptime);
        }
    }

    // Volumes.

    fn volume_seen(&mut self, id: &VolumeId, agent_id: &AgentId, now: Now) {
        if self.jobs.get(&id.uid).is_some() {
            self.jobs.volume_seen(id, agent_id);
        } else {
            self.volumes.check_owner_soon(id, self.readiness.session(), now.uptime);
        }
    }

    fn take_unwanted_volumes(&mut self, offer: &mut Offer, now: Now) -> Vec<OfferedVolume> {
        let has_given_up = |uid: &JobUid| match self.jobs.get(uid) {
            Some(job) => Some(job.has_given_up_volume()),
            None if self.jobs.is_volume_used_by_another(uid) => Some(false),
            None => None,
        };
        self.volumes.take_unwanted(offer, self.readiness.session(), has_given_up, now.uptime)
    }

    fn volumes_destroyed(&mut self, owners: Vec<JobUid>) {
        for uid in owners {
            if let Some(job) = self.jobs.change(&uid) {
                job.volume_destroyed();
            }
        }
    }

    // Access to jobs.

    fn jobs_with_context(&mut self, now: Now) -> (&mut Jobs, Context<'_>) {
        let context = Context {
            now,
            config: &self.config,
            readiness: &self.readiness,
            promises: &self.scheduler,
            tenants: &mut self.tenants,
            equal_work: &mut self.equal_work,
            effects: &mut self.effects,
            reads: &mut self.reads,
            gpu_times: &mut self.gpu_times,
            idle_times: &mut self.idle_times,
            evidence: &mut self.evidence,
            bad_gpus: &mut self.bad_gpus,
        };
        (&mut self.jobs, context)
    }

    fn change_job(&mut self, uid: &JobUid, now: Now, change: impl FnOnce(&mut Job, &mut Context)) {
        let (jobs, mut context) = self.jobs_with_context(now);
        if let Some(job) = jobs.change(uid) {
            change(job, &mut context);
        }
    }
}
