//! Holds offers until their launches are stored. An offer can be answered only once, so all its launches go together.

pub mod flow;

use std::collections::BTreeSet;
use std::time::Duration;

use crate::config::DECLINE_FILTER;
use crate::interface::{LaunchState, PendingLaunch};
use gpujob_core::model::ids::{JobUid, OfferId};
use gpujob_core::model::offer::{Offer, OfferedVolume};
use gpujob_core::model::time::Uptime;

/// No more jobs are given offers than the API server can store in a moment, since the offers are held meanwhile.
const MAX_JOBS_BEING_STORED: usize = 256;

#[derive(Default)]
pub struct Launcher {
    pending: Vec<PendingOffer>,
    /// No offer has been added and no job has changed since all pending offers were found to be waiting.
    is_settled: bool,
}

/// An offer, and everything that it will be answered with.
pub struct PendingOffer {
    /// What is left of the offer after the launches.
    pub left: Box<Offer>,
    pub launches: Vec<PendingLaunch>,
    pub volumes_to_destroy: Vec<OfferedVolume>,
    pub granted_at: Uptime,
    /// What is left is wanted again at once, so it is declined without a filter.
    pub is_wanted_back: bool,
}

impl PendingOffer {
    /// For how long Mesos is to withhold what is left.
    pub fn filter(&self) -> Duration {
        // After a destroy, the next offer is the proof that it worked.
        if self.is_wanted_back || !self.volumes_to_destroy.is_empty() { Duration::ZERO } else { DECLINE_FILTER }
    }
}

impl Launcher {
    /// How many more jobs may be given offers now.
    pub fn room(&self) -> usize {
        let launches = self.pending.iter().flat_map(|offer| &offer.launches);
        let jobs: BTreeSet<&JobUid> = launches.map(|launch| &launch.key.job).collect();
        MAX_JOBS_BEING_STORED.saturating_sub(jobs.len())
    }

    pub fn add(&mut self, offer: PendingOffer) {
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
            // More is free than `left` shows, and a filter would hide it.
            offer.is_wanted_back |= offer.launches.len() < before;
        }
        // A rank that shares its offer with a waiting launch keeps its peers waiting too, and they their offers.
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

    /// Takes the pending offer that contains a rescinded one.
    pub fn take_rescinded(&mut self, offer_id: &OfferId) -> Vec<PendingOffer> {
        self.is_settled = false;
        self.pending.extract_if(.., |offer| offer.left.ids.contains(offer_id)).collect()
    }

    pub fn take_all(&mut self) -> Vec<PendingOffer> {
        std::mem::take(&mut self.pending)
    }
}
