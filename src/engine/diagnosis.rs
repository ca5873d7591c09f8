//! Why a step is not getting an agent, with numbers.

use std::collections::BTreeSet;
use std::time::Duration;

use super::fleet::{Agent, Fleet, Stock};
use super::placement::{Demand, Shape, Site};
use super::resources::Kind;
use super::time::{Moment, seconds};
use crate::api::quantity::format_millis;
use crate::api::reason;

/// Longer than a decline filter and an allocation round together.
pub const OFFER_PATIENCE: Duration = seconds(10);

/// A reason, and a sentence that continues the step's name. `None` when an offer should be on its way. A step is
/// `patient` until it has waited for `OFFER_PATIENCE`.
pub fn diagnose(fleet: &Fleet, demand: &Demand, patient: bool, now: Moment) -> Option<(&'static str, String)> {
    let (whole, at_once, width) = (demand.whole(), demand.at_once(), demand.width());
    let (subject, place) = match &demand.site {
        Site::Anywhere if !whole.rules.is_empty() => ("needs", "any matching agent"),
        Site::Anywhere => ("needs", "any agent"),
        Site::Volume(_) => ("needs", "the workspace's agent"),
        Site::NewVolume { .. } => ("needs one agent for the workspace and every step, with", "any agent"),
    };
    let mut agents: Vec<(&String, &Agent)> = fleet.agents.iter().map(|((id, _), agent)| (id, agent)).collect();
    agents.retain(|(_, agent)| agent.is_site_of(demand));
    if agents.is_empty() {
        let away = "waits for the agent with its workspace, which is away; if it is gone for good, tell Mesos with MARK_AGENT_GONE";
        return match (&demand.site, fleet.listed) {
            (_, false) | (Site::Volume(_), _) if patient => None,
            (Site::Volume(_), _) => Some((reason::WORKSPACE_UNAVAILABLE, away.into())),
            (_, true) => Some((reason::NO_OFFERS, "gets no offers: Mesos has no active agent".into())),
            (_, false) => Some((
                reason::NO_OFFERS,
                "gets no offers: Mesos has sent none, and does not let its agents be listed".into(),
            )),
        };
    }
    for rule in whole.rules.iter() {
        let before = distinct(&agents);
        agents.retain(|(_, agent)| rule.holds(&agent.attributes));
        if agents.is_empty() {
            return Some((
                reason::NO_AGENT_MATCHES,
                format!("needs an agent with {}; that holds for 0 of {before}", rule.describe()),
            ));
        }
    }
    if let Some(Shortfall { asked, among, best }) =
        Shortfall::find(&whole, agents.iter().map(|(_, agent)| &agent.total))
    {
        let seen = if fleet.listed { "on" } else { "ever offered by" };
        return Some((reason::NO_AGENT_FITS, format!("{subject} {asked}; the most {seen} {place}{among} is {best}")));
    }
    agents.retain(|(_, agent)| agent.total.covers(&whole));
    if distinct(&agents) < width {
        return Some((
            reason::NO_AGENT_FITS,
            format!("needs {width} agents; the number that fit it is {}", distinct(&agents)),
        ));
    }
    if let Some(Shortfall { asked, among, best }) =
        Shortfall::find(&at_once, agents.iter().map(|(_, agent)| &agent.free))
    {
        let text = format!("waits for {asked}: the cluster is busy; the most free on {place}{among} was {best}");
        return Some((reason::CLUSTER_BUSY, text));
    }
    agents.retain(|(_, agent)| agent.free.covers(&at_once));
    if distinct(&agents) < width {
        let text = format!(
            "waits for {width} agents at once: the cluster is busy; the number with room was {}",
            distinct(&agents)
        );
        return Some((reason::CLUSTER_BUSY, text));
    }
    agents.retain(|(_, agent)| now.since(agent.last_offer) < OFFER_PATIENCE);
    let text = "gets no offers, though an agent has room: another framework may be holding them, or a Mesos quota limits the role";
    (distinct(&agents) < width && !patient).then(|| (reason::NO_OFFERS, text.into()))
}

/// An agent appears once for each role.
fn distinct(agents: &[(&String, &Agent)]) -> usize {
    agents.iter().map(|(id, _)| id).collect::<BTreeSet<_>>().len()
}

struct Shortfall {
    asked: String,
    among: String,
    best: String,
}

impl Shortfall {
    /// Narrows the agents one resource at a time. The resource that leaves none is the one that is short.
    fn find<'a>(shape: &Shape, agents: impl Iterator<Item = &'a Stock>) -> Option<Self> {
        let mut agents: Vec<&Stock> = agents.collect();
        let mut narrowed_by = Vec::new();
        let mut narrow = |name: &str, need: u64, has: &dyn Fn(&Stock) -> u64, format: &dyn Fn(u64) -> String| {
            let best = agents.iter().map(|agent| has(agent)).max().unwrap_or(0);
            let asked = format!("{} {name}", format(need));
            if best < need {
                let among =
                    if narrowed_by.is_empty() { String::new() } else { format!(" with {}", narrowed_by.join(" and ")) };
                return Some(Self { asked, among, best: format(best) });
            }
            narrowed_by.extend((agents.extract_if(.., |agent| has(agent) < need).count() > 0).then_some(asked));
            None
        };
        let custom = shape
            .custom
            .iter()
            .find_map(|(name, need)| narrow(name, *need, &|stock| stock.custom(name), &format_millis));
        let standard = |kind: Kind| {
            narrow(kind.name(), shape.need[kind], &|stock| stock.amounts[kind], &|amount| kind.format(amount))
        };
        custom.or_else(|| Kind::ALL.into_iter().find_map(standard))
    }
}
