//! What is known of the agents, from the master's list of them and from their offers.

use std::collections::BTreeMap;

use super::bad_gpus::BadGpus;
use super::occupancy::Occupancy;
use crate::interface::BadAgents;
use crate::scheduler::gang_layout::{Shortage, first_fit};
use gpujob_core::model::agent::{Agent, AgentReport, ByAgent};
use gpujob_core::model::amounts::{Amounts, Gpus};
use gpujob_core::model::demand::{Demand, Site};
use gpujob_core::model::ids::{AgentId, VolumeId};
use gpujob_core::model::matching::is_unfenced;
use gpujob_core::model::offer::Offer;
use gpujob_core::model::time::Uptime;

#[derive(Default)]
pub struct Fleet {
    agents: ByAgent<Agent>,
    /// The agents that an operator has cordoned or drained. They are not among `agents`.
    cordoned: ByAgent<Agent>,
    /// The volumes on the `cordoned` agents.
    pub cordoned_volumes: BTreeMap<VolumeId, AgentId>,
    /// The last listing of the agents worked. Otherwise an agent's total may be only the most that offers have shown.
    pub is_listed: bool,
    pub has_ever_been_listed: bool,
    /// An offer has come from an agent that lets every task open all of its GPUs.
    pub has_unfenced: bool,
    pub bad_agents: BadAgents,
    pub bad_gpus: BadGpus,
    rounds: u64,
}

impl Fleet {
    pub fn agent_count(&self) -> usize {
        self.agents.len()
    }

    pub fn usable_gpus(&self) -> Gpus {
        let of_agent = |roles: &[Agent]| roles.iter().map(|agent| agent.total.amounts.gpus()).max();
        self.agents.values().filter_map(|roles| of_agent(roles)).fold(Gpus::NONE, Gpus::plus)
    }

    /// An agent appears once for each role.
    pub fn entries(&self) -> impl Iterator<Item = (&AgentId, &Agent)> + Clone {
        self.agents.iter().flat_map(|(agent_id, roles)| roles.iter().map(move |agent| (agent_id, agent)))
    }

    pub fn roles_of(&self, agent_id: &AgentId) -> impl Iterator<Item = &Agent> + Clone {
        self.agents.get(agent_id).into_iter().flatten()
    }

    pub fn entries_of<'a>(
        &'a self,
        agent_ids: impl Iterator<Item = &'a AgentId> + Clone,
    ) -> impl Iterator<Item = (&'a AgentId, &'a Agent)> + Clone {
        agent_ids.flat_map(|agent_id| self.roles_of(agent_id).map(move |agent| (agent_id, agent)))
    }

    /// Whether all tasks of the demand find an agent. `test` says whether an agent can take a part of the demand.
    pub fn can_take(&self, demand: &Demand, test: impl Fn(&Agent, &Demand) -> bool) -> Result<(), Shortage> {
        first_fit(demand, self.entries(), |(_, agent), part| test(agent, part)).map(drop)
    }

    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.agents.values().flatten()
    }

    pub fn agent_of(&self, offer: &Offer) -> Option<&Agent> {
        self.roles_of(&offer.agent_id).find(|agent| agent.role == offer.role)
    }

    /// Whether the demand must avoid the agent: the agent is quarantined, or is suspect and the step last failed there.
    /// A bad agent is still used if the good agents could never meet the demand, unless the step's own namespace has
    /// reported a bad GPU there.
    pub fn shuns(&self, agent_id: &AgentId, demand: &Demand) -> bool {
        if self.bad_gpus.bars(agent_id, demand) {
            return true;
        }
        let is_bad = |agent_id: &AgentId| {
            self.bad_agents.quarantined.contains(agent_id)
                || self.bad_gpus.concerning(agent_id, demand).is_some()
                || demand.avoid.as_ref() == Some(agent_id) && self.bad_agents.suspect.contains(agent_id)
        };
        let good = self.entries().filter(|(other_id, _)| !is_bad(other_id));
        is_bad(agent_id) && first_fit(demand, good, |(_, agent), part| part.could_run_on(agent)).is_ok()
    }

    pub fn cordoned_hosts_of(&self, demand: &Demand) -> usize {
        self.cordoned.values().filter(|roles| roles.iter().any(|agent| demand.could_run_on(agent))).count()
    }

    pub fn fits(&self, demand: &Demand, offer: &Offer) -> bool {
        // Look the agent up only if the site asks about it, since this runs for every candidate offer.
        let agent =
            if matches!(demand.site, Site::NewVolume { .. } | Site::Suiting(_)) { self.agent_of(offer) } else { None };
        demand.fits(offer, agent)
    }

    /// Counts each agent once, however many of its roles pass the test.
    pub fn count(&self, test: impl Fn(&Agent) -> bool) -> usize {
        self.agents.values().filter(|roles| roles.iter().any(&test)).count()
    }

    pub fn offered(&mut self, offer: &Offer, now: Uptime) -> &Agent {
        self.has_unfenced |= is_unfenced(&offer.attributes);
        let agent = get_or_add(&mut self.agents, &offer.agent_id, &offer.role);
        agent.free = offer.capacity();
        agent.total.amounts = agent.total.amounts.most_of(agent.free.amounts);
        for (name, amount) in &agent.free.custom {
            agent.total.custom.insert(name.clone(), agent.total.custom(name).max(*amount));
        }
        agent.attributes = offer.attributes.clone();
        agent.volumes = offer.volumes.iter().map(|volume| volume.id.clone()).collect();
        agent.maintenance = offer.maintenance;
        agent.last_offer = now;
        agent.round_of_last_offer = self.rounds;
        agent
    }

    /// The agents that have made an offer since `time`, but none since the last round.
    pub fn offered_in_earlier_rounds(&self, time: Uptime) -> Vec<(&AgentId, &Agent)> {
        let is_earlier = |agent: &Agent| agent.round_of_last_offer < self.rounds && agent.last_offer > time;
        self.entries().filter(|(_, agent)| is_earlier(agent)).collect()
    }

    pub fn end_round(&mut self) {
        self.rounds += 1;
    }

    /// Notes what is left of an offer once a round has spent some of it.
    pub fn spent(&mut self, left: &Offer) {
        for agent in self.agents.get_mut(&left.agent_id).into_iter().flatten().filter(|agent| agent.role == left.role) {
            agent.free = left.capacity();
        }
    }

    /// Notes what an ended task has freed, before an offer shows it.
    pub fn freed(&mut self, agent_id: &AgentId, amounts: Amounts) {
        for agent in self.agents.get_mut(agent_id).into_iter().flatten() {
            agent.free.amounts = agent.free.amounts.plus(amounts).least_of(agent.total.amounts);
        }
    }

    pub fn listed(&mut self, reports: Option<Vec<AgentReport>>, occupancy: &Occupancy) {
        self.is_listed = reports.is_some();
        let Some(reports) = reports else { return };
        self.has_ever_been_listed = true;
        let mut before = std::mem::take(&mut self.agents);
        self.cordoned_volumes.clear();
        self.cordoned.clear();
        for AgentReport { agent_id, role, is_drained, total, free, installed_gpus, attributes, volumes } in reports {
            if is_drained {
                self.cordoned_volumes.extend(volumes.into_iter().map(|volume| (volume, agent_id.clone())));
                let agent = get_or_add(&mut self.cordoned, &agent_id, &role);
                agent.total = total;
                agent.attributes = attributes;
                continue;
            }
            let known = std::mem::take(get_or_add(&mut before, &agent_id, &role));
            let unaccounted_now = total.amounts.minus(free.amounts).minus(occupancy.held_on(&agent_id));
            let unaccounted = [Some(unaccounted_now), known.unaccounted[0]];
            *get_or_add(&mut self.agents, &agent_id, &role) =
                Agent { total, free, unaccounted, installed_gpus, attributes, volumes, ..known };
        }
        // Ties between agents must not depend on the order in which the master lists them.
        self.agents.sort_keys();
    }
}

fn get_or_add<'a>(agents: &'a mut ByAgent<Agent>, agent_id: &AgentId, role: &str) -> &'a mut Agent {
    let roles = agents.entry(agent_id.clone()).or_default();
    let position = roles.iter().position(|agent| agent.role == role).unwrap_or(roles.len());
    if position == roles.len() {
        roles.push(Agent { role: role.into(), ..Agent::default() });
    }
    &mut roles[position]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_counts_once_however_many_of_its_roles_do() {
        let mut fleet = Fleet::default();
        for (id, role, gpus) in [("a", "x", 1_u32), ("a", "y", 0), ("a", "z", 1), ("b", "x", 0), ("c", "y", 1)] {
            get_or_add(&mut fleet.agents, &id.into(), role).installed_gpus = Gpus::from_whole(gpus);
        }
        let has_gpus = |agent: &Agent| agent.installed_gpus > Gpus::NONE;
        assert_eq!(fleet.count(has_gpus), 2);
    }
}
