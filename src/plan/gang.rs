//! The plan of a step whose tasks start together and are retried together.

use super::step::StepPlan;

#[derive(Clone, Debug)]
pub struct GangPlan {
    /// Ranks count through them in this order.
    pub groups: Vec<GroupPlan>,
    pub same_attribute: Option<String>,
}

#[derive(Clone, Debug)]
pub struct GroupPlan {
    /// A step with `nodes` has one group, which has no name.
    pub name: Option<String>,
    pub count: u32,
    pub is_helper: bool,
    /// The plan of one member, as if it were a step by itself.
    pub member: StepPlan,
}

/// What a member's own plan knows of its gang.
#[derive(Clone, Copy, Debug)]
pub struct Membership {
    pub gang_size: u32,
    pub is_node: bool,
}

/// Where one rank is among the groups.
pub struct Place<'a> {
    pub position: usize,
    pub group: &'a GroupPlan,
    pub rank_in_group: u32,
}

impl GangPlan {
    pub fn size(&self) -> u32 {
        self.groups.iter().map(|group| group.count).sum()
    }

    /// Nodes never share an agent.
    pub fn is_of_nodes(&self) -> bool {
        self.groups.iter().all(|group| group.name.is_none())
    }

    /// By rank.
    pub fn places(&self) -> impl Iterator<Item = Place<'_>> {
        self.groups.iter().enumerate().flat_map(|(position, group)| {
            (0..group.count).map(move |rank_in_group| Place { position, group, rank_in_group })
        })
    }

    /// The rank whose outputs are the step's.
    pub fn first_worker(&self) -> u32 {
        self.groups.iter().take_while(|group| group.is_helper).map(|group| group.count).sum()
    }
}
