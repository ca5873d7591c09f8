//! Keeps each offer that a round has spent until its launches are stored, and then answers the offer.
//!
//! Mesos takes only one answer to an offer, so all launches on that offer go out together.

mod flow;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::flow::OfferFlow;
use crate::config::DECLINE_FILTER;
use crate::interface::{LaunchState, PendingLaunch};
use gpujob_core::engine_io::{Call, Effect, Measurement, TaskLaunch};
use gpujob_core::model::ids::{JobUid, OfferId};
use gpujob_core::model::offer::{Offer, OfferedVolume};
use gpujob_core::model::time::{Now, Uptime};

/// Offers are granted to at most this many jobs at once. More writes would not be stored promptly, and no other
/// framework can use the offers meanwhile.
const MAX_JOBS_BEING_STORED: usize = 256;

#[derive(Default)]
pub struct Offers {
    pub flow: OfferFlow,
    pending: Vec<PendingOffer>,
    /// No offer was added and no job has changed since `take_ready` last searched.
    is_settled: bool,
}

/// An offer, and everything that it will be answered with.
pub struct PendingOffer {
    /// What is left of the offer after the launches.
    pub left: Box<Offer>,
    pub launches: Vec<PendingLaunch>,
    pub volumes_to_destroy: Vec<OfferedVolume>,
    pub granted_at: Uptime,
    /// What is left of the offer is wanted again at once, so it is declined without a filter.
    pub is_wanted_back: bool,
}

impl PendingOffer {
    fn filter(&self) -> Duration {
        // Set no filter after a destroy, because only the next offer shows whether the volume is gone.
        if self.is_wanted_back || !self.volumes_to_destroy.is_empty() { Duration::ZERO } else { DECLINE_FILTER }
    }
}

impl Offers {
    /// How many more jobs may be given offers now.
    pub fn room(&self) -> usize {
        let launches = self.pending.iter().flat_map(|offer| &offer.launches);
        let jobs: BTreeSet<&JobUid> = launches.map(|launch| &launch.key.job).collect();
        MAX_JOBS_BEING_STORED.saturating_sub(jobs.len())
    }

    /// An offer that nothing uses is first shown to `keep_or_return`, which may keep it for the next round.
    pub fn add(&mut self, mut offer: PendingOffer, keep_or_return: impl FnOnce(Box<Offer>) -> Option<Box<Offer>>) {
        if offer.launches.is_empty() && offer.volumes_to_destroy.is_empty() {
            let Some(returned) = keep_or_return(offer.left) else { return };
            offer.left = returned;
        }
        self.pending.push(offer);
        self.is_settled = false;
    }

    pub fn job_changed(&mut self) {
        self.is_settled = false;
    }

    /// Takes the offers whose launches are all ready, after dropping those that were withdrawn. `state_of` asks the job.
    pub fn take_ready(&mut self, state_of: impl Fn(&PendingLaunch) -> LaunchState) -> Vec<PendingOffer> {
        if self.is_settled {
            return Vec::new();
        }
        self.is_settled = true;
        let mut ready = std::mem::take(&mut self.pending);
        for offer in &mut ready {
            let before = offer.launches.len();
            offer.launches.retain(|launch| state_of(launch) != LaunchState::Withdrawn);
            // A withdrawn launch frees resources that `left` does not show, and a filter would hide them.
            offer.is_wanted_back |= offer.launches.len() < before;
        }
        // A gang starts whole, so an offer that waits holds back all offers of each gang with a rank on it. Those
        // offers can hold back further gangs, hence the loop.
        let mut stalled_gangs = BTreeSet::new();
        loop {
            let waits =
                |launch: &PendingLaunch| stalled_gangs.contains(&launch.key) || state_of(launch) != LaunchState::Ready;
            let waiting: Vec<PendingOffer> = ready.extract_if(.., |offer| offer.launches.iter().any(waits)).collect();
            if waiting.is_empty() {
                return ready;
            }
            for launch in waiting.iter().flat_map(|offer| &offer.launches).filter(|launch| launch.is_gang) {
                stalled_gangs.insert(launch.key.clone());
            }
            self.pending.extend(waiting);
        }
    }

    /// Answers the offers from `take_ready`. `dispatch` takes a launch from its job. `fits_step_queued_after` asks whether a
    /// step that joined the queue after a given time could use an offer.
    pub fn answer(
        &mut self,
        ready: Vec<PendingOffer>,
        mut dispatch: impl FnMut(&PendingLaunch, &Offer) -> Option<TaskLaunch>,
        fits_step_queued_after: impl Fn(Uptime, &Offer) -> bool,
        effects: &mut Vec<Effect>,
        now: Now,
    ) {
        if ready.iter().any(|offer| !offer.volumes_to_destroy.is_empty()) {
            effects.extend(self.flow.pause_for_destroy(now.uptime).map(Effect::Call));
        }
        // Unused offers go back after the launches, in one call for each length of filter.
        let mut declined = BTreeMap::<Duration, Vec<OfferId>>::new();
        let (mut used, mut unused) = (0, 0);
        for mut offer in ready {
            let mut launches = Vec::new();
            for launch in &offer.launches {
                let Some(task) = dispatch(launch, &offer.left) else { continue };
                let (queued, latency) = (now.wall.since(launch.queued), now.uptime.since(offer.left.received));
                effects.push(Effect::Measure(Measurement::Launched { queued, latency }));
                launches.push(task);
            }
            if launches.is_empty() {
                unused += 1;
            } else {
                used += 1;
            }
            let refuse = offer.filter();
            let offer_ids = std::mem::take(&mut offer.left.ids);
            let releases = offer.volumes_to_destroy;
            if launches.is_empty() && releases.is_empty() {
                declined.entry(refuse).or_default().extend(offer_ids);
            } else {
                effects.push(Effect::Call(Call::Answer { offer_ids, launches, releases, refuse }));
            }
            if !refuse.is_zero() {
                // The filter must not hide the offer from steps that joined the queue after the round.
                if offer.granted_at < now.uptime && fits_step_queued_after(offer.granted_at, &offer.left) {
                    self.flow.revive_soon();
                }
                self.flow.declined(offer.left, now.uptime);
            }
        }
        for (refuse, offer_ids) in declined {
            effects.push(Effect::Call(Call::decline(offer_ids, refuse)));
        }
        if used + unused > 0 {
            effects.push(Effect::Measure(Measurement::OffersAnswered { used, unused }));
        }
    }

    /// Declines the offers that were merged with a rescinded one, because one stale id would fail a whole answer.
    /// `unspent` is the merged offer if the scheduler still had it. Returns the launches to withdraw.
    pub fn rescinded(&mut self, id: &OfferId, unspent: Option<Offer>, effects: &mut Vec<Effect>) -> Vec<PendingLaunch> {
        self.is_settled = false;
        let spent: Vec<PendingOffer> = self.pending.extract_if(.., |offer| offer.left.ids.contains(id)).collect();
        for merged in unspent.iter().chain(spent.iter().map(|offer| &*offer.left)) {
            let others: Vec<OfferId> = merged.ids.iter().filter(|other| *other != id).cloned().collect();
            if !others.is_empty() {
                effects.push(Effect::Call(Call::decline(others, Duration::ZERO)));
            }
        }
        spent.into_iter().flat_map(|offer| offer.launches).collect()
    }

    /// Offers end with their connection. Returns the launches to withdraw.
    pub fn connection_changed(&mut self) -> Vec<PendingLaunch> {
        self.flow = OfferFlow::default();
        self.pending.drain(..).flat_map(|offer| offer.launches).collect()
    }
}
