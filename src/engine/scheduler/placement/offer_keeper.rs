//! Decides which unused offers to keep for a moment rather than decline.
//!
//! Two gangs cannot deadlock over kept offers, since any step may take a kept offer in the next round.

use std::time::Duration;

use crate::interface::ImminentSteps;
use crate::scheduler::state::Fleet;
use gpujob_core::model::demand::Demand;
use gpujob_core::model::offer::Offer;
use gpujob_core::model::time::{Alarm, Uptime, seconds};

/// How long an offer is kept for a gang: longer than a revive takes to bring the gang's other offers.
const KEPT_FOR_GANG: Duration = seconds(3);
const MAX_SPARE_OFFERS: usize = 8;

#[derive(Default)]
pub struct OfferKeeper {
    /// Gangs for which enough agents have room, so that only their offers are missing.
    pub gangs: Vec<Demand>,
    spares: Option<Spares>,
    spares_kept_this_round: usize,
}

/// Offers for the next steps of a job whose steps are quick.
struct Spares {
    demand: Demand,
    count: usize,
    since: Uptime,
}

impl OfferKeeper {
    pub fn begin_round(&mut self, gangs: Vec<Demand>, now: Uptime) {
        self.gangs = gangs;
        self.spares.take_if(|spares| now.since(spares.since) >= ImminentSteps::WITHIN);
        self.spares_kept_this_round = 0;
    }

    /// Spare offers are kept only for the job that asked last.
    pub fn keep_spares_for(&mut self, steps: ImminentSteps, now: Uptime) {
        let count = steps.count.min(MAX_SPARE_OFFERS);
        self.spares = Some(Spares { demand: Demand::anywhere(steps.next), count, since: now });
    }

    pub fn should_keep(&mut self, offer: &Offer, fleet: &Fleet, alarm: &mut Alarm) -> bool {
        if self.gangs.iter().any(|gang| fleet.fits(gang, offer)) && !alarm.due(offer.received + KEPT_FOR_GANG) {
            return true;
        }
        let Some(spares) = &self.spares else { return false };
        let is_spare = fleet.fits(&spares.demand, offer)
            && !alarm.due(offer.received + ImminentSteps::WITHIN)
            && self.spares_kept_this_round < spares.count;
        if is_spare {
            self.spares_kept_this_round += 1;
        }
        is_spare
    }
}
