//! Turns offers into launches: each is recorded in status first, and its offer is answered once that is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Engine;
use super::assignment::Planned;
use super::census::Measurement;
use super::diagnosis::OFFER_PATIENCE;
use super::fleet::Agent;
use super::io::{Call, Effect};
use super::job::{Context, Job};
use super::market::REFUSE;
use super::matching::is_unfenced;
use super::outcome::Outcome;
use super::placement::Demand;
use super::resources::{Amounts, Holding, Offer};
use super::round::{BETTER_AGENT, Round};
use super::supervision::Contact;
use super::time::{Alarm, Moment, seconds};
use super::waiting::Waiting;

/// Longer than a revive can take to bring the other offers.
const GATHERING: Duration = seconds(3);

/// One agent's offers, and everything that they will be answered with. An offer can be answered only once.
pub struct Batch {
    left: Offer,
    launches: Vec<Planned>,
    releases: Vec<Holding>,
    made: Moment,
    /// A launch was withdrawn, so more is left over than `left` shows.
    thinned: bool,
}

impl Engine {
    pub(super) fn place(&mut self, alarm: &mut Alarm) {
        let now = alarm.now;
        // Choices depend on the agents' totals, so a connection's first offers wait for the first look at them.
        let Some(session) = self.link.session.as_ref().filter(|_| !self.offers.is_empty() && self.link.surveyed) else {
            return;
        };
        let mut offers: Vec<Offer> = std::mem::take(&mut self.offers).into_values().collect();
        let mut devices = BTreeMap::<_, BTreeSet<u32>>::new();
        if offers.iter().any(|offer| is_unfenced(&offer.attributes)) {
            let running = self.jobs.values().filter(|job| job.counted.0 > 0).flat_map(|job| job.status.live_tasks());
            running.for_each(|task| devices.entry(task.agent_id.clone()).or_default().extend(&task.devices));
        }
        let (fleet, shares, queue, drains) = (&self.fleet, &self.shares, &self.queue, &mut self.drains);
        let round = Round {
            now,
            drain_after: self.config.drain_after,
            fleet,
            shares,
            queue,
            offers: &mut offers,
            drains,
            devices,
        };
        let decisions = round.run();

        let mut planned: Vec<Vec<Planned>> = offers.iter().map(|_| Vec::new()).collect();
        for (place, waiting) in self.queue.values_mut().flatten() {
            waiting.hold = decisions.holds.get(&place.uid).map(|hold| (*hold, now)).or(waiting.hold);
        }
        if decisions.holds.values().any(|hold| *hold == BETTER_AGENT) {
            self.market.revive_soon();
        }
        for (uid, grants) in decisions.grants {
            let launches = self.jobs.get_mut(&uid).and_then(|job| job.record_launches(grants, &offers, session, now));
            launches.into_iter().flatten().for_each(|(offer, launch)| planned[offer].push(launch));
            self.changed.insert(uid);
        }
        offers.iter().for_each(|left| self.fleet.spent(left));
        let gathering = self.gathering(now);
        self.market.want(|hidden| gathering.iter().any(|demand| demand.fits(hidden, &self.fleet)), now);
        for (mut left, launches) in offers.into_iter().zip(planned) {
            let releases = self.take_releases(&mut left, now);
            let is_awaited = launches.is_empty()
                && releases.is_empty()
                && gathering.iter().any(|demand| demand.fits(&left, &self.fleet));
            if is_awaited && !alarm.due(left.received + GATHERING) {
                self.offers.insert(left.pool(), left);
            } else {
                self.batches.push(Batch { left, launches, releases, made: now, thinned: false });
            }
        }
    }

    /// The steps of several nodes for which enough agents have room, so that only their offers are missing. Offers kept
    /// for them belong to no step and any other may take them, which is why two such steps cannot deadlock.
    fn gathering(&self, now: Moment) -> Vec<Demand> {
        let queued = self.queue.iter().flat_map(|(namespace, line)| line.iter().map(move |entry| (namespace, entry)));
        let gathering = queued.filter(|(namespace, (place, Waiting { demand, hold, .. }))| {
            let has_room = |agent: &Agent| agent.could_run(demand) && agent.free.covers(&demand.shape);
            let need = demand.shape.need.times(demand.width() as u64);
            demand.width() > 1
                && self.jobs.get(&place.uid).is_some_and(|job| job.unsent.is_empty())
                && self.shares.refusal(namespace, Amounts::default(), need).is_none()
                && hold.is_none_or(|(_, at)| now.since(at) >= OFFER_PATIENCE)
                && self.fleet.count(has_room) >= demand.width()
        });
        gathering.map(|(_, (_, waiting))| waiting.demand.clone()).collect()
    }

    /// Answers every offer whose launches are all stored or withdrawn.
    pub(super) fn answer_offers(&mut self, now: Moment) {
        let jobs = &self.jobs;
        for batch in &mut self.batches {
            let is_wanted = |planned: &Planned| {
                jobs.get(&planned.uid).is_some_and(|job| job.unsent.contains(&planned.task.task_id))
            };
            batch.thinned |= batch.launches.extract_if(.., |planned| !is_wanted(planned)).count() > 0;
        }
        // A rank that has to wait for another job's write keeps its peers waiting too, and they their offers.
        let (mut ready, mut held, mut stalled) = (std::mem::take(&mut self.batches), Vec::new(), BTreeSet::new());
        loop {
            let waits = |planned: &Planned| {
                stalled.contains(&planned.uid) || !jobs.get(&planned.uid).is_some_and(|job| job.can_launch(planned))
            };
            let waiting: Vec<Batch> = ready.extract_if(.., |batch| batch.launches.iter().any(waits)).collect();
            if waiting.is_empty() {
                break;
            }
            stalled.extend(
                waiting
                    .iter()
                    .flat_map(|batch| &batch.launches)
                    .filter(|planned| planned.has_peers)
                    .map(|planned| planned.uid.clone()),
            );
            held.extend(waiting);
        }
        self.batches = held;
        ready.into_iter().for_each(|batch| self.answer(batch, now));
    }

    fn answer(&mut self, batch: Batch, now: Moment) {
        let Batch { left, launches, releases, made, thinned } = batch;
        let launches = launches.into_iter().filter_map(|planned| {
            let job = self.jobs.get_mut(&planned.uid)?;
            job.unsent.remove(&planned.task.task_id);
            job.contacts.insert(planned.task.task_id.clone(), Contact::launched(left.ids.clone(), now));
            self.changed.insert(planned.uid.clone());
            let (queued, latency) = (now.since(planned.queued), now.since(left.received));
            self.effects.push(Effect::Measure(Measurement::Launched { queued, latency }));
            job.launch(planned)
        });
        let launches: Vec<_> = launches.collect();
        self.effects.push(Effect::Measure(Measurement::OfferAnswered { used: !launches.is_empty() }));
        // After a release, the next offer is the proof that it worked.
        let refuse = if thinned || !releases.is_empty() { Duration::ZERO } else { REFUSE };
        self.effects.push(Effect::Call(Call::Answer { offer_ids: left.ids.clone(), launches, releases, refuse }));
        if !refuse.is_zero() {
            // Steps that joined the queue while this offer was held have not seen it.
            let mut queued =
                self.queue.values().flat_map(BTreeMap::values).take(if made < now { usize::MAX } else { 0 });
            let missed = queued.any(|waiting| waiting.since > made && waiting.demand.fits(&left, &self.fleet));
            self.market.refuse(left, now);
            if missed {
                self.market.revive_soon();
            }
        }
    }

    /// One stale offer would fail the whole answer, so the others that it was merged with go back unused.
    pub(super) fn rescind(&mut self, offer_id: &String, now: Moment) {
        let pooled =
            self.offers.extract_if(.., |_, offer| offer.ids.contains(offer_id)).map(|(_, offer)| (offer, Vec::new()));
        let batched = self
            .batches
            .extract_if(.., |batch| batch.left.ids.contains(offer_id))
            .map(|batch| (batch.left, batch.launches));
        for (mut offer, launches) in pooled.chain(batched).collect::<Vec<_>>() {
            offer.ids.retain(|id| id != offer_id);
            if !offer.ids.is_empty() {
                self.effects.push(Effect::Call(Call::decline(offer.ids, Duration::ZERO)));
            }
            for planned in launches {
                self.with_job(&planned.uid, now, |job, context| job.withdraw(&planned.task.task_id, context));
            }
        }
    }

    /// Offers die with their connection.
    pub(super) fn drop_offers(&mut self, now: Moment) {
        self.offers.clear();
        for planned in std::mem::take(&mut self.batches).into_iter().flat_map(|batch| batch.launches) {
            self.with_job(&planned.uid, now, |job, context| job.withdraw(&planned.task.task_id, context));
        }
    }
}

impl Job {
    fn withdraw(&mut self, task_id: &str, context: &Context) {
        if self.unsent.contains(task_id) {
            self.end_task(task_id, Outcome::never_launched(), context.now, context);
        }
    }
}
