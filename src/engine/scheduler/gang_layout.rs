//! Spreads a gang's members over agents. One task is the simplest case.
//!
//! Finding the best layout is bin packing, so this goes group by group and tries only a few orders of the groups.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::interface::OfferIndex;
use gpujob_core::model::agent::Agent;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::demand::{Demand, Shape};
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::matching::Attributes;
use gpujob_core::model::offer::Offer;

/// A place for members: an agent, or one of its offers.
pub trait Host<'a>: Copy {
    fn agent_id(self) -> &'a AgentId;
    fn attributes(self) -> &'a Attributes;
}

impl<'a> Host<'a> for (&'a AgentId, &'a Agent) {
    fn agent_id(self) -> &'a AgentId {
        self.0
    }

    fn attributes(self) -> &'a Attributes {
        &self.1.attributes
    }
}

impl<'a> Host<'a> for (OfferIndex, &'a Offer) {
    fn agent_id(self) -> &'a AgentId {
        &self.1.agent_id
    }

    fn attributes(self) -> &'a Attributes {
        &self.1.attributes
    }
}

/// What the members that have been placed so far need of each agent.
pub struct Loads<'a> {
    is_spread: bool,
    by_agent: BTreeMap<&'a AgentId, Shape>,
}

impl<'a> Loads<'a> {
    pub fn new(demand: &Demand) -> Self {
        Self { is_spread: demand.gang.as_ref().is_none_or(|gang| gang.is_spread), by_agent: BTreeMap::new() }
    }

    /// All that the agent would have to run if it took this member too, as the demand of one task. Gives `None` if it may
    /// take no more.
    pub fn with<'d>(&self, agent_id: &AgentId, member: &'d Demand) -> Option<Cow<'d, Demand>> {
        match self.by_agent.get(agent_id) {
            None => Some(Cow::Borrowed(member)),
            Some(_) if self.is_spread => None,
            Some(load) => Some(Cow::Owned(member.with_shape(member.shape.beside(load)))),
        }
    }

    pub fn add(&mut self, agent_id: &'a AgentId, member: &Demand) {
        let load = self.by_agent.entry(agent_id).or_default();
        *load = load.beside(&member.shape);
    }

    /// The most members of a group of this size that one agent may take.
    pub fn most_on_one_agent(&self, count: usize) -> usize {
        if self.is_spread { 1 } else { count }
    }

    pub fn into_amounts(self) -> BTreeMap<&'a AgentId, Amounts> {
        self.by_agent.into_iter().map(|(agent_id, load)| (agent_id, load.need)).collect()
    }
}

/// One group's turn at being placed.
#[derive(Clone, Copy)]
pub struct Turn<'d> {
    /// Among the gang's groups.
    pub position: usize,
    pub member: &'d Demand,
    pub count: usize,
}

/// The orders in which to try the groups. Those that are hardest to place go first, and in later orders each of the
/// others gets to go ahead of them.
pub fn orders(demand: &Demand) -> Vec<Vec<Turn<'_>>> {
    let mut turns: Vec<Turn> =
        demand.groups().enumerate().map(|(position, (member, count))| Turn { position, member, count }).collect();
    turns.sort_by_key(|turn| Reverse((turn.member.shape.rules.len(), turn.member.shape.need)));
    let with_first = |first: usize| {
        let mut order = turns.clone();
        order[..=first].rotate_right(1);
        order
    };
    (0..turns.len()).map(with_first).collect()
}

/// The sets of hosts within one of which all members have to be. The hosts keep their order, and so do the sets by their
/// first hosts.
pub fn domains<'a, H: Host<'a>>(demand: &Demand, hosts: impl Iterator<Item = H>) -> Vec<Vec<H>> {
    let Some(attribute) = same_attribute(demand) else { return vec![hosts.collect()] };
    let mut domains: Vec<Vec<H>> = Vec::new();
    let mut by_value = BTreeMap::new();
    for host in hosts {
        let Some(value) = host.attributes().get(attribute) else { continue };
        let position = *by_value.entry(value).or_insert(domains.len());
        match domains.get_mut(position) {
            Some(domain) => domain.push(host),
            None => domains.push(vec![host]),
        }
    }
    domains
}

fn same_attribute(demand: &Demand) -> Option<&String> {
    demand.gang.as_ref()?.same_attribute.as_ref()
}

/// How far the best of the failed layouts has got.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shortage {
    /// The position of the group that found too little room.
    pub group: usize,
    /// How many of its members did find room.
    pub placed_of_group: usize,
    placed_in_all: usize,
}

impl Shortage {
    fn further_of(self, other: Self) -> Self {
        if other.placed_in_all > self.placed_in_all { other } else { self }
    }
}

/// Gives the host of each rank, filling the hosts in their order. `takes` says whether a host can run the given part of
/// the gang, which is all that its agent would get.
pub fn first_fit<'a, H: Host<'a>>(
    demand: &Demand,
    mut hosts: impl Iterator<Item = H> + Clone,
    mut takes: impl FnMut(H, &Demand) -> bool,
) -> Result<Vec<H>, Shortage> {
    if demand.gang.is_none() {
        return hosts.find(|host| takes(*host, demand)).map(|host| vec![host]).ok_or_else(Shortage::default);
    }
    if same_attribute(demand).is_none() {
        return fit_in_some_order(demand, hosts, &mut takes);
    }
    let mut shortage = Shortage::default();
    for domain in domains(demand, hosts) {
        match fit_in_some_order(demand, domain.iter().copied(), &mut takes) {
            Ok(layout) => return Ok(layout),
            Err(own) => shortage = shortage.further_of(own),
        }
    }
    Err(shortage)
}

fn fit_in_some_order<'a, H: Host<'a>>(
    demand: &Demand,
    hosts: impl Iterator<Item = H> + Clone,
    takes: &mut impl FnMut(H, &Demand) -> bool,
) -> Result<Vec<H>, Shortage> {
    let mut shortage = Shortage::default();
    for order in orders(demand) {
        match fit_in_order(demand, &order, hosts.clone(), takes) {
            Ok(layout) => return Ok(layout),
            Err(own) => shortage = shortage.further_of(own),
        }
    }
    Err(shortage)
}

fn fit_in_order<'a, H: Host<'a>>(
    demand: &Demand,
    order: &[Turn],
    hosts: impl Iterator<Item = H> + Clone,
    takes: &mut impl FnMut(H, &Demand) -> bool,
) -> Result<Vec<H>, Shortage> {
    let mut loads = Loads::new(demand);
    let mut by_group: Vec<Vec<H>> = vec![Vec::new(); order.len()];
    for &Turn { position, member, count } in order {
        let placed = &mut by_group[position];
        for host in hosts.clone() {
            while placed.len() < count && loads.with(host.agent_id(), member).is_some_and(|part| takes(host, &part)) {
                loads.add(host.agent_id(), member);
                placed.push(host);
            }
            if placed.len() == count {
                break;
            }
        }
        if placed.len() < count {
            let placed_of_group = placed.len();
            return Err(Shortage {
                group: position,
                placed_of_group,
                placed_in_all: by_group.iter().map(Vec::len).sum(),
            });
        }
    }
    Ok(by_group.concat())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::scheduler::testing::{Waiter, groups, job, nodes, offer, round, scheduler};
    use gpujob_core::model::matching::Attribute;

    fn in_rack(rack: &str, offer: Offer) -> Offer {
        Offer { attributes: Arc::new([("rack".into(), Attribute::Values(vec![rack.into()]))].into()), ..offer }
    }

    fn hosts_of(waiter: Waiter, offers: &[Offer]) -> String {
        round(&mut scheduler(&["cpu", "x", "y", "z"], &[waiter]), offers).join(" ").replace("a on ", "")
    }

    #[test]
    fn members_share_agents_and_are_given_in_the_order_of_their_groups() {
        for (case, members, offers, expected) in [
            ("one agent", &[(1, 0, 1), (2, 4, 1)][..], vec![offer("x", 8, 8)], "x x x"),
            ("no GPU for the server", &[(1, 0, 1), (2, 4, 1)], vec![offer("x", 8, 8), offer("cpu", 0, 8)], "cpu x x"),
            ("the tightest first", &[(3, 2, 1)], vec![offer("x", 8, 8), offer("y", 4, 8)], "y y x"),
            ("one CPU short", &[(1, 0, 7), (2, 4, 1)], vec![offer("x", 8, 8)], ""),
            ("another order", &[(1, 4, 1), (1, 3, 8)], vec![offer("x", 4, 8), offer("y", 8, 1)], "y x"),
        ] {
            assert_eq!(hosts_of(groups(job("a", 0, 0), members, None), &offers), expected, "{case}");
        }
    }

    #[test]
    fn members_stay_within_one_value_of_the_attribute() {
        let offers = [in_rack("1", offer("x", 2, 8)), in_rack("2", offer("y", 2, 8)), in_rack("2", offer("z", 4, 8))];
        assert_eq!(hosts_of(groups(job("a", 0, 0), &[(3, 2, 1)], Some("rack")), &offers), "y z z");
        assert_eq!(hosts_of(groups(job("a", 0, 0), &[(4, 2, 1)], Some("rack")), &offers), "");
        assert_eq!(hosts_of(groups(job("a", 0, 0), &[(4, 2, 1)], None), &offers), "x y z z");
        assert_eq!(hosts_of(groups(job("a", 0, 0), &[(1, 1, 1)], Some("row")), &offers), "");
    }

    #[test]
    fn nodes_never_share_an_agent() {
        assert_eq!(hosts_of(nodes(job("a", 1, 1), 2), &[offer("x", 8, 8)]), "");
    }
}
