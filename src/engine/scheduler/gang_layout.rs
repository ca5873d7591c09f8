//! Spreads a gang's members over agents. A single task counts as a gang of one.
//!
//! Finding the best layout is bin packing, so the groups are placed one by one, in only a few orders.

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
    fn identity(self) -> (&'a AgentId, &'a Attributes);
}

impl<'a> Host<'a> for (&'a AgentId, &'a Agent) {
    fn identity(self) -> (&'a AgentId, &'a Attributes) {
        (self.0, &self.1.attributes)
    }
}

impl<'a> Host<'a> for (OfferIndex, &'a Offer) {
    fn identity(self) -> (&'a AgentId, &'a Attributes) {
        (&self.1.agent_id, &self.1.attributes)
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

    /// The agent's load plus this member, as one demand. `None` if the agent may take no more members.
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

#[derive(Clone, Copy)]
pub struct GroupToPlace<'d> {
    /// The group's position in the gang.
    pub position: usize,
    pub member: &'d Demand,
    pub count: usize,
}

/// The orders in which to try the groups. The first order starts with the group that is hardest to place. Each later
/// order moves one of the other groups to the front.
pub fn orders(demand: &Demand) -> Vec<Vec<GroupToPlace<'_>>> {
    let to_place = |(position, (member, count))| GroupToPlace { position, member, count };
    let mut groups: Vec<_> = demand.groups().enumerate().map(to_place).collect();
    groups.sort_by_key(|group| Reverse((group.member.shape.rules.len(), group.member.shape.need)));
    let with_first = |first: usize| {
        let mut order = groups.clone();
        order[..=first].rotate_right(1);
        order
    };
    (0..groups.len()).map(with_first).collect()
}

/// Splits the hosts by their value of the gang's `same_attribute`, keeping their order. The whole gang must be
/// placed within one such domain.
pub fn domains<'a, H: Host<'a>>(demand: &Demand, hosts: impl Iterator<Item = H>) -> Vec<Vec<H>> {
    let Some(attribute) = same_attribute(demand) else { return vec![hosts.collect()] };
    let mut domains: Vec<Vec<H>> = Vec::new();
    let mut by_value = BTreeMap::new();
    for host in hosts {
        let (_, attributes) = host.identity();
        let Some(value) = attributes.get(attribute) else { continue };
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

/// How far the best of the failed layouts got.
#[derive(Clone, Copy, Default)]
pub struct Shortage {
    /// The position of the group that found too little room.
    pub group: usize,
    /// How many members of that group did find room.
    pub placed_of_group: usize,
    placed_in_all: usize,
}

/// Returns the host of each rank, filling the hosts in their order. `takes` says whether a host can run a part of the
/// gang. A part is always all that the host's agent would run.
pub fn first_fit<'a, H: Host<'a>>(
    demand: &Demand,
    mut hosts: impl Iterator<Item = H> + Clone,
    mut takes: impl FnMut(H, &Demand) -> bool,
) -> Result<Vec<H>, Shortage> {
    if demand.gang.is_none() {
        return hosts.find(|host| takes(*host, demand)).map(|host| vec![host]).ok_or_else(Shortage::default);
    }
    let orders = orders(demand);
    if same_attribute(demand).is_none() {
        return first_success(orders.iter().map(|order| fit_in_order(demand, order, hosts.clone(), &mut takes)));
    }
    let domains = domains(demand, hosts);
    let attempts = domains.iter().flat_map(|domain| orders.iter().map(move |order| (domain, order)));
    first_success(attempts.map(|(domain, order)| fit_in_order(demand, order, domain.iter().copied(), &mut takes)))
}

fn first_success<T>(attempts: impl Iterator<Item = Result<T, Shortage>>) -> Result<T, Shortage> {
    let mut furthest = Shortage::default();
    for attempt in attempts {
        match attempt {
            Ok(layout) => return Ok(layout),
            Err(shortage) if shortage.placed_in_all > furthest.placed_in_all => furthest = shortage,
            Err(_) => {}
        }
    }
    Err(furthest)
}

fn fit_in_order<'a, H: Host<'a>>(
    demand: &Demand,
    order: &[GroupToPlace],
    hosts: impl Iterator<Item = H> + Clone,
    takes: &mut impl FnMut(H, &Demand) -> bool,
) -> Result<Vec<H>, Shortage> {
    let mut loads = Loads::new(demand);
    let mut by_group: Vec<Vec<H>> = vec![Vec::new(); order.len()];
    for &GroupToPlace { position, member, count } in order {
        let placed = &mut by_group[position];
        for host in hosts.clone() {
            let (agent_id, _) = host.identity();
            while placed.len() < count && loads.with(agent_id, member).is_some_and(|part| takes(host, &part)) {
                loads.add(agent_id, member);
                placed.push(host);
            }
            if placed.len() == count {
                break;
            }
        }
        if placed.len() < count {
            let placed_of_group = placed.len();
            let placed_in_all = by_group.iter().map(Vec::len).sum();
            return Err(Shortage { group: position, placed_of_group, placed_in_all });
        }
    }
    Ok(by_group.concat())
}

#[cfg(test)]
mod tests {
    use crate::scheduler::testing::*;

    #[test]
    fn members_are_laid_out_in_the_order_of_their_groups() {
        let groups = |sizes: &[_]| job("a", 0, 0).groups(sizes, None);
        let same = |attribute, size| job("a", 0, 0).groups(&[size], Some(attribute));
        let in_rack = |rack, agent, gpus| with_attribute("rack", rack, offer(agent, gpus, 8));
        let racks = || vec![in_rack("1", "x", 2), in_rack("2", "y", 2), in_rack("2", "z", 4)];
        let x = || offer("x", 8, 8);
        for (case, gang, offers, expected) in [
            ("one agent", groups(&[(1, 0, 1), (2, 4, 1)]), vec![x()], "x, x, x"),
            ("no GPU for the server", groups(&[(1, 0, 1), (2, 4, 1)]), vec![x(), offer("cpu", 0, 8)], "cpu, x, x"),
            ("the tightest first", groups(&[(3, 2, 1)]), vec![x(), offer("y", 4, 8)], "y, y, x"),
            ("one CPU short", groups(&[(1, 0, 7), (2, 4, 1)]), vec![x()], ""),
            ("another order", groups(&[(1, 4, 1), (1, 3, 8)]), vec![offer("x", 4, 8), offer("y", 8, 1)], "y, x"),
            ("one rack", same("rack", (3, 2, 1)), racks(), "y, z, z"),
            ("no rack has room", same("rack", (4, 2, 1)), racks(), ""),
            ("any rack", groups(&[(4, 2, 1)]), racks(), "x, y, z, z"),
            ("no agent has the attribute", same("row", (1, 1, 1)), racks(), ""),
            ("nodes", job("a", 1, 1).nodes(2), vec![x(), offer("y", 8, 8)], "x, y"),
            ("nodes never share an agent", job("a", 1, 1).nodes(2), vec![x()], ""),
        ] {
            assert_eq!(round(&mut scheduler("cpu x y z", &[gang]), &offers).replace("a on ", ""), expected, "{case}");
        }
    }
}
