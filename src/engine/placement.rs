//! Chooses an offer for a step. Pure functions over integers.

use super::fleet::Fleet;
use super::ids::VolumeId;
use super::resources::{Amounts, Holding, Kind, Offer};

#[derive(Clone, Debug, PartialEq)]
pub struct Demand {
    pub need: Amounts,
    pub site: Site,
    /// The agent on which the step last failed.
    pub avoid: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Site {
    Anywhere,
    /// The agent will run every step of the job, so its totals must cover `envelope`.
    NewVolume {
        uid: String,
        size: u64,
        envelope: Amounts,
    },
    Volume(VolumeId),
}

impl Demand {
    /// The job's volume, if it is in the offer. One left by a launch that never started is used rather than doubled.
    pub fn volume_in<'a>(&self, offer: &'a Offer) -> Option<&'a Holding> {
        offer.holdings.iter().filter(|holding| holding.is_volume).find(|holding| match &self.site {
            Site::Anywhere => false,
            Site::NewVolume { uid, .. } => holding.id.uid == *uid,
            Site::Volume(id) => holding.id == *id,
        })
    }

    pub fn fits(&self, offer: &Offer, fleet: &Fleet) -> bool {
        let offered = offer.amounts();
        offered.covers(self.need)
            && match &self.site {
                Site::Anywhere => true,
                Site::Volume(_) => self.volume_in(offer).is_some(),
                Site::NewVolume { size, envelope, .. } => {
                    let total = fleet.total(&offer.pool());
                    let room = offer.disk_for_volume(*size).is_some()
                        && offered.covers(with_disk(self.need, *size))
                        && total.covers(with_disk(*envelope, *size));
                    room || self.volume_in(offer).is_some() && total.covers(*envelope)
                }
            }
    }
}

pub fn with_disk(amounts: Amounts, more: u64) -> Amounts {
    amounts.with(Kind::Disk, amounts[Kind::Disk].saturating_add(more))
}

/// Prefers, in this order: the job's own volume, an agent where the step has not just failed, and the fewest free
/// GPUs, which packs GPU steps and sends the others to agents without any.
pub fn choose(demand: &Demand, offers: &[Offer], fleet: &Fleet) -> Option<usize> {
    let fitting = offers.iter().enumerate().filter(|(_, offer)| demand.fits(offer, fleet));
    let rank = |offer: &Offer| {
        let avoided = demand.avoid.as_ref() == Some(&offer.agent_id);
        (demand.volume_in(offer).is_none(), avoided, offer.amounts()[Kind::Gpu], fleet.total(&offer.pool())[Kind::Gpu])
    };
    fitting.min_by_key(|(_, offer)| rank(offer)).map(|(index, _)| index)
}
