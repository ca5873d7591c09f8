//! What is known of the agents, and why a step is not getting one.

use std::collections::BTreeMap;
use std::time::Duration;

use super::ids::VolumeId;
use super::io::AgentReport;
use super::placement::{Demand, Site, with_disk};
use super::resources::{Amounts, Kind, Offer, Pool};
use super::time::{Moment, seconds};
use crate::api::reason;

/// Longer than a decline filter and an allocation round together.
const OFFER_PATIENCE: Duration = seconds(10);

#[derive(Default)]
pub struct Fleet {
    agents: BTreeMap<Pool, Agent>,
    /// False while totals are only the most that offers have shown.
    listed: bool,
}

#[derive(Default)]
struct Agent {
    total: Amounts,
    free: Amounts,
    volumes: Vec<VolumeId>,
    last_offer: Moment,
}

impl Fleet {
    pub fn total(&self, pool: &Pool) -> Amounts {
        self.agents.get(pool).map(|agent| agent.total).unwrap_or_default()
    }

    pub fn offered(&mut self, offer: &Offer, now: Moment) {
        let agent = self.agents.entry(offer.pool()).or_default();
        agent.free = offer.amounts();
        agent.total = agent.total.most_of(agent.free);
        agent.volumes = offer.holdings.iter().map(|holding| holding.id.clone()).collect();
        agent.last_offer = now;
    }

    pub fn taken(&mut self, pool: &Pool, amounts: Amounts) {
        if let Some(agent) = self.agents.get_mut(pool) {
            agent.free = agent.free.minus(amounts);
        }
    }

    pub fn list(&mut self, reports: Option<Vec<AgentReport>>) {
        self.listed = reports.is_some();
        let Some(reports) = reports else { return };
        let before = std::mem::take(&mut self.agents);
        for AgentReport { pool, total, free, volumes } in reports {
            let last_offer = before.get(&pool).map(|agent| agent.last_offer).unwrap_or_default();
            self.agents.insert(pool, Agent { total, free, volumes, last_offer });
        }
    }

    /// A reason, and a sentence that continues the step's name. `None` when an offer should be on its way.
    pub fn diagnose(&self, demand: &Demand, since: Moment, now: Moment) -> Option<(&'static str, String)> {
        let (need, whole, place, subject) = match &demand.site {
            Site::Anywhere => (demand.need, demand.need, "any agent", "needs"),
            Site::Volume(_) => (demand.need, demand.need, "the workspace's agent", "needs"),
            Site::NewVolume { size, envelope, .. } => {
                let subject = "needs one agent for the workspace and every step, with";
                (with_disk(demand.need, *size), with_disk(*envelope, *size), "any agent", subject)
            }
        };
        let eligible = |agent: &&Agent| !matches!(&demand.site, Site::Volume(id) if !agent.volumes.contains(id));
        let agents: Vec<&Agent> = self.agents.values().filter(eligible).collect();
        let patient = now.since(since) < OFFER_PATIENCE;
        if agents.is_empty() {
            return match (&demand.site, self.listed) {
                (_, false) | (Site::Volume(_), _) if patient => None,
                (Site::Volume(_), _) => Some((
                    reason::WORKSPACE_UNAVAILABLE,
                    "waits for the agent with its workspace, which is away; if it is gone for good, tell Mesos with MARK_AGENT_GONE".into(),
                )),
                (_, true) => Some((reason::NO_OFFERS, "gets no offers: Mesos has no active agent".into())),
                (_, false) => Some((reason::NO_OFFERS, "gets no offers: Mesos has sent none, and does not let its agents be listed".into())),
            };
        }
        if let Some(short) = Shortfall::find(whole, agents.iter().map(|agent| agent.total)) {
            let seen = if self.listed { "on" } else { "ever offered by" };
            let text = format!("{subject} {}; the most {seen} {place}{} is {}", short.asked, short.among, short.best);
            return Some((reason::NO_AGENT_FITS, text));
        }
        let large_enough = || agents.iter().filter(|agent| agent.total.covers(whole));
        if let Some(short) = Shortfall::find(need, large_enough().map(|agent| agent.free)) {
            let Shortfall { asked, among, best } = short;
            return Some((
                reason::CLUSTER_BUSY,
                format!("waits for {asked}: the cluster is busy; the most free on {place}{among} was {best}"),
            ));
        }
        let silent =
            large_enough().all(|agent| now.since(agent.last_offer) >= OFFER_PATIENCE || !agent.free.covers(need));
        let text = "gets no offers, though an agent has room: another framework may be holding them, or a quota limits the role";
        (silent && !patient).then(|| (reason::NO_OFFERS, text.into()))
    }
}

struct Shortfall {
    asked: String,
    among: String,
    best: String,
}

impl Shortfall {
    /// Narrows the agents one resource at a time. The resource that leaves none is the one that is short.
    fn find(need: Amounts, agents: impl Iterator<Item = Amounts>) -> Option<Self> {
        let mut agents: Vec<Amounts> = agents.collect();
        let mut narrowed_by = Vec::new();
        for kind in Kind::ALL {
            let best = agents.iter().map(|agent| agent[kind]).max().unwrap_or(0);
            let asked = format!("{} {}", kind.format(need[kind]), kind.name());
            if best < need[kind] {
                let among =
                    if narrowed_by.is_empty() { String::new() } else { format!(" with {}", narrowed_by.join(" and ")) };
                return Some(Self { asked, among, best: kind.format(best) });
            }
            if agents.extract_if(.., |agent| agent[kind] < need[kind]).count() > 0 {
                narrowed_by.push(asked);
            }
        }
        None
    }
}
