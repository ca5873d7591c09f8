//! Works out from the agents why a demand is not being met, with numbers.

use crate::interface::Wait;
use crate::scheduler::gang_layout::Shortage;
use crate::scheduler::state::{Fleet, OFFER_PATIENCE};
use gpujob_core::api::Reason;
use gpujob_core::api::quantity::format_millis;
use gpujob_core::model::agent::Agent;
use gpujob_core::model::amounts::{Capacity, ResourceKind};
use gpujob_core::model::demand::{Demand, Gang, Group, Shape, Site, StepNeeds};
use gpujob_core::model::time::Uptime;

/// Returns `None` when an offer should be on its way. `is_patient` means that it is too soon to report a lack of
/// offers.
pub fn diagnose(fleet: &Fleet, demand: &Demand, is_patient: bool, now: Uptime) -> Option<Wait> {
    let mut wait = among_active_agents(fleet, demand, is_patient, now)?;
    match fleet.cordoned_hosts_of(demand) {
        0 => {}
        1 => wait.detail += "; an agent that fits it was cordoned or drained",
        count => wait.detail += &format!("; {count} agents that fit it were cordoned or drained"),
    }
    Some(wait)
}

fn among_active_agents(fleet: &Fleet, demand: &Demand, is_patient: bool, now: Uptime) -> Option<Wait> {
    let is_host = |agent: &Agent, part: &Demand| part.could_run_on(agent);
    let has_room = |agent: &Agent, part: &Demand| part.required_free().fits_in(&agent.free) && is_host(agent, part);
    let makes_offers = |agent: &Agent| is_patient || now.since(agent.last_offer) < OFFER_PATIENCE;
    // These two checks come first because they are cheap: they stop at the first agents that will do.
    if let Err(shortage) = fleet.can_take(demand, is_host) {
        return match &demand.gang {
            Some(gang) => why_gang_never(fleet, gang, shortage, is_patient),
            None => why_never(fleet, demand, is_patient),
        };
    }
    if fleet.can_take(demand, |agent, part| has_room(agent, part) && makes_offers(agent)).is_ok() {
        return None;
    }
    for (position, (member, _)) in demand.groups().enumerate() {
        let free = fleet.agents().filter(|agent| is_host(agent, member)).map(|agent| &agent.free);
        if let Some(Shortfall { asked, among, best }) = Shortfall::find(&member.required_free(), free.collect()) {
            let group = demand.gang.as_ref().and_then(|gang| gang.groups[position].name.as_ref());
            let whose = group.map(|name| format!(" for each member of {name}")).unwrap_or_default();
            let place = name_of_candidates(member);
            let detail =
                format!("waits for {asked}{whose}: the cluster is busy; the most free on {place}{among} was {best}");
            return Some(Wait::new(Reason::ClusterBusy, detail));
        }
    }
    if let (Some(gang), Err(shortage)) = (&demand.gang, fleet.can_take(demand, has_room)) {
        let Group { name, count, .. } = &gang.groups[shortage.group];
        let (alike, with_room) = (with_same_attribute(gang), shortage.placed_of_group);
        let detail = match name {
            None => format!(
                "waits for {count} agents{alike} at once: the cluster is busy; the number with room was {with_room}"
            ),
            Some(name) => format!(
                "waits for room for all its members at once: the cluster is busy; agents{alike} had room for {with_room} \
                 of the {count} in {name}"
            ),
        };
        return Some(Wait::new(Reason::ClusterBusy, detail));
    }
    let detail = "gets no offers, though an agent has room: another framework may be holding them, or a Mesos quota \
                  limits the role";
    Some(Wait::new(Reason::NoOffers, detail))
}

fn with_same_attribute(gang: &Gang) -> String {
    gang.same_attribute.as_ref().map(|attribute| format!(" with the same {attribute}")).unwrap_or_default()
}

/// Why the agents could not run the whole gang even if they were idle.
fn why_gang_never(fleet: &Fleet, gang: &Gang, shortage: Shortage, is_patient: bool) -> Option<Wait> {
    let has_host = |group: &&Group| fleet.agents().any(|agent| group.member.could_run_on(agent));
    if let Some(group) = gang.groups.iter().find(|group| !has_host(group)) {
        let mut wait = why_never(fleet, &group.member, is_patient)?;
        if let (Some(name), Reason::NoAgentFits | Reason::NoAgentMatches) = (&group.name, &wait.reason) {
            wait.detail = format!("cannot start: each member of {name} {}", wait.detail);
        }
        return Some(wait);
    }
    if let Some(attribute) = &gang.same_attribute
        && !fleet.agents().any(|agent| agent.attributes.contains_key(attribute))
    {
        let detail = format!("needs agents with the same {attribute}, and no agent has that attribute");
        return Some(Wait::new(Reason::NoAgentMatches, detail));
    }
    let Group { name, count, .. } = &gang.groups[shortage.group];
    let (alike, fitting) = (with_same_attribute(gang), shortage.placed_of_group);
    let beside = if gang.groups.len() > 1 { ", beside the other groups" } else { "" };
    let detail = match name {
        None => format!("needs {count} agents{alike}; the number that fit it is {fitting}"),
        Some(name) => format!(
            "needs room for all its members at once; idle agents{alike} would have room for {fitting} of the {count} in \
             {name}{beside}"
        ),
    };
    Some(Wait::new(Reason::NoAgentFits, detail))
}

/// Why no agent could run one task even if it were idle.
fn why_never(fleet: &Fleet, demand: &Demand, is_patient: bool) -> Option<Wait> {
    if !fleet.agents().any(|agent| demand.is_at_site(agent)) {
        return why_no_agent(fleet, demand, is_patient);
    }
    if let Site::NewVolume { steps, .. } = &demand.site
        && let Some(conflict) = conflict_among(fleet, steps)
    {
        return Some(conflict);
    }
    let required = demand.required_total();
    let mut candidates: Vec<&Agent> = fleet.agents().filter(|agent| demand.is_at_site(agent)).collect();
    for (position, rule) in required.rules.iter().enumerate() {
        candidates.retain(|agent| rule.holds(&agent.attributes));
        if candidates.is_empty() {
            let earlier_rules = &required.rules[..position];
            let passed = fleet.count(|agent| {
                demand.is_at_site(agent) && earlier_rules.iter().all(|rule| rule.holds(&agent.attributes))
            });
            let detail = format!("needs an agent with {}; that holds for 0 of {passed}", rule.describe());
            return Some(Wait::new(Reason::NoAgentMatches, detail));
        }
    }
    let totals = candidates.iter().map(|agent| &agent.total).collect();
    let Shortfall { asked, among, best } = Shortfall::find(&required, totals)?;
    let needs = match demand.site {
        Site::NewVolume { .. } => "needs one agent for the workspace and every step, with",
        Site::Anywhere | Site::Volume(_) | Site::Suiting(_) => "needs",
    };
    let seen = if fleet.is_listed { "on" } else { "ever offered by" };
    let place = name_of_candidates(demand);
    Some(Wait::new(Reason::NoAgentFits, format!("{needs} {asked}; the most {seen} {place}{among} is {best}")))
}

/// Why the demand waits when no agent is known, or none has the job's volume.
fn why_no_agent(fleet: &Fleet, demand: &Demand, is_patient: bool) -> Option<Wait> {
    if let Site::Volume(volume) = &demand.site {
        if let Some(agent_id) = fleet.cordoned_volumes.get(volume) {
            let detail = format!(
                "waits for the agent with its workspace, which is drained; the data is safe, and `gpujob uncordon` or \
                 REACTIVATE_AGENT for {agent_id} brings it back"
            );
            return Some(Wait::new(Reason::WorkspaceUnavailable, detail));
        }
        if is_patient {
            return None;
        }
        let detail = "waits for the agent with its workspace, which is away; start it again, or if it and the data are \
                      gone for good, tell Mesos with MARK_AGENT_GONE";
        return Some(Wait::new(Reason::WorkspaceUnavailable, detail));
    }
    if fleet.is_listed {
        return Some(Wait::new(Reason::NoOffers, "gets no offers: Mesos has no active agent"));
    }
    if is_patient {
        return None;
    }
    Some(Wait::new(Reason::NoOffers, "gets no offers: Mesos has sent none, and does not let its agents be listed"))
}

/// Names the steps that no single agent suits. A volume ties all steps to one agent, so the waiting step need not be
/// the one at fault.
fn conflict_among(fleet: &Fleet, steps: &[StepNeeds]) -> Option<Wait> {
    let needs = "needs one agent for the workspace and every step";
    let position = first_step_that_leaves_no_agent(fleet, steps)?;
    let culprit = &steps[position];
    let suiting_culprit: Vec<&Agent> = fleet.agents().filter(|agent| culprit.shape.suits(agent)).collect();
    if suiting_culprit.is_empty() {
        let alone = why_never(fleet, &Demand::anywhere(culprit.shape.clone()), false)?;
        return Some(Wait::new(alone.reason, format!("{needs}, and {} {}", culprit.name, alone.detail)));
    }
    let rival = steps[..position].iter().find(|step| !suiting_culprit.iter().any(|agent| step.shape.suits(agent)));
    let rival = rival.map_or("the steps before it".into(), StepNeeds::describe);
    let matches_all = |agent: &Agent| steps[..=position].iter().all(|step| step.shape.matches(&agent.attributes));
    let reason = if fleet.agents().any(matches_all) { Reason::NoAgentFits } else { Reason::NoAgentMatches };
    let cure = "let them run on the same kind of agent, or create another GpuJob with workspace.sharedPath";
    Some(Wait::new(reason, format!("{needs}, and none suits both {} and {rival}; {cure}", culprit.describe())))
}

fn first_step_that_leaves_no_agent(fleet: &Fleet, steps: &[StepNeeds]) -> Option<usize> {
    let mut candidates: Vec<&Agent> = fleet.agents().collect();
    for (position, step) in steps.iter().enumerate() {
        candidates.retain(|agent| step.shape.suits(agent));
        if candidates.is_empty() {
            return Some(position);
        }
    }
    None
}

fn name_of_candidates(demand: &Demand) -> &'static str {
    match &demand.site {
        Site::Anywhere | Site::Suiting(_) if !demand.shape.rules.is_empty() => "any matching agent",
        Site::Anywhere | Site::NewVolume { .. } | Site::Suiting(_) => "any agent",
        Site::Volume(_) => "the workspace's agent",
    }
}

/// The parts of a sentence such as "needs 64Gi memory; the most on any agent with 2 gpu is 32Gi".
struct Shortfall {
    asked: String,
    /// The earlier needs that have ruled out some agents, such as " with 2 gpu".
    among: String,
    best: String,
}

impl Shortfall {
    /// Narrows the agents one resource at a time. The resource that leaves none is the one that is short.
    fn find(shape: &Shape, mut agents: Vec<&Capacity>) -> Option<Self> {
        let custom = shape.custom.iter().map(|(name, need)| (name.as_str(), None, *need));
        let standard = ResourceKind::ALL.map(|kind| (kind.name(), Some(kind), shape.need[kind]));
        let mut narrowed_by = Vec::new();
        for (name, kind, need) in custom.chain(standard) {
            let amount_in = |agent: &Capacity| kind.map_or_else(|| agent.custom(name), |kind| agent.amounts[kind]);
            let format = |amount| kind.map_or_else(|| format_millis(amount), |kind| kind.format(amount));
            let asked = format!("{} {name}", format(need));
            let best = agents.iter().map(|agent| amount_in(agent)).max().unwrap_or(0);
            if best < need {
                let among =
                    if narrowed_by.is_empty() { String::new() } else { format!(" with {}", narrowed_by.join(" and ")) };
                return Some(Self { asked, among, best: format(best) });
            }
            let before = agents.len();
            agents.retain(|agent| amount_in(agent) >= need);
            if agents.len() < before {
                narrowed_by.push(asked);
            }
        }
        None
    }
}
