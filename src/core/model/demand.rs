//! What a step asks of an agent, and whether an agent or an offer has it.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use super::agent::Agent;
use super::amounts::{Amounts, Capacity, CustomAmounts, ONE_PORT, PORTS, ResourceKind, in_whole_items};
use super::ids::{AgentId, JobUid, VolumeId};
use super::matching::{Attributes, Rule};
use super::offer::{Offer, OfferedVolume};

/// What one task needs of its agent.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub need: Amounts,
    pub custom: CustomAmounts,
    pub rules: Arc<Vec<Rule>>,
}

impl Shape {
    pub fn fits_in(&self, capacity: &Capacity) -> bool {
        capacity.amounts.covers(self.need) && self.custom.iter().all(|(name, amount)| capacity.custom(name) >= *amount)
    }

    pub fn matches(&self, attributes: &Attributes) -> bool {
        self.rules.iter().all(|rule| rule.holds(attributes))
    }

    /// Whether the agent is large enough and has the attributes, however busy it is.
    pub fn suits(&self, agent: &Agent) -> bool {
        self.fits_in(&agent.total) && self.matches(&agent.attributes)
    }

    /// The shape of both tasks together on one agent, with only the rules of `self`.
    pub fn beside(&self, other: &Self) -> Self {
        let mut both = Self { need: self.need.plus(other.need), ..self.clone() };
        for (name, amount) in &other.custom {
            // Both amounts are rounded up, in case the resource is a set, of which each task takes whole items.
            let sum = match self.custom.get(name) {
                Some(own) => in_whole_items(*own).saturating_add(in_whole_items(*amount)),
                None => *amount,
            };
            both.custom.insert(name.clone(), sum);
        }
        both
    }

    pub fn with_more_ports(&self, count: usize) -> Self {
        self.beside(&Self { custom: [(PORTS.into(), ONE_PORT * count as u64)].into(), ..Self::default() })
    }

    fn with_more_disk(&self, size: u64) -> Self {
        Self { need: self.need.plus(disk(size)), ..self.clone() }
    }
}

fn disk(size: u64) -> Amounts {
    Amounts::default().with(ResourceKind::Disk, size)
}

/// Everything that decides where a step's next task, or next gang of tasks, can go.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand {
    /// For a gang, only the smallest amounts among the members. `gang` has each member's shape.
    pub shape: Shape,
    pub site: Site,
    pub gang: Option<Arc<Gang>>,
    /// The longest that a task can hold its resources, including its grace period.
    pub time_limit: Option<Duration>,
    /// The step's grace period, if the job is preemptible.
    pub grace_if_preempted: Option<Duration>,
    /// The agent on which the step last failed.
    pub avoid: Option<AgentId>,
    /// The step's namespace, while a bad GPU that the namespace has reported is quarantined. The scheduler sets this.
    /// It is otherwise unset, so that the demands of different namespaces can be equal.
    pub reporter: Option<String>,
}

/// Tasks that start together or not at all.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gang {
    /// Ranks are numbered through the groups in this order.
    pub groups: Vec<Group>,
    /// No two members may share an agent.
    pub is_spread: bool,
    /// The members' agents must all have the same value for this attribute.
    pub same_attribute: Option<String>,
}

/// Members of a gang that are alike.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    /// `None` for the single group of a step with `nodes`.
    pub name: Option<String>,
    pub count: usize,
    /// The demand of one member by itself.
    pub member: Demand,
}

/// What limits the choice of agent, besides the task's own shape.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Site {
    #[default]
    Anywhere,
    /// The task creates the volume, and its agent will then run every step of the job.
    NewVolume {
        uid: JobUid,
        size: u64,
        /// The most of each resource that any step of the job needs.
        envelope: Shape,
        /// Each step's own needs, for telling the user which step no agent suits.
        steps: Vec<StepNeeds>,
    },
    /// The task has to run where this volume is.
    Volume(VolumeId),
    /// The agent must also suit this larger shape, of the task that this one prepares for.
    Suiting(Shape),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepNeeds {
    pub name: String,
    pub shape: Shape,
}

impl StepNeeds {
    /// The step's name with its rules, or with its amounts if it has no rules.
    pub fn describe(&self) -> String {
        let mut needs: Vec<String> = self.shape.rules.iter().map(Rule::describe).collect();
        if needs.is_empty() {
            for kind in ResourceKind::ALL {
                if self.shape.need[kind] > 0 {
                    needs.push(format!("{} {}", kind.format(self.shape.need[kind]), kind.name()));
                }
            }
            needs.extend(self.shape.custom.keys().cloned());
        }
        format!("{} ({:.120})", self.name, needs.join(", "))
    }
}

impl Demand {
    pub fn anywhere(shape: Shape) -> Self {
        Self { shape, ..Self::default() }
    }

    pub fn with_shape(&self, shape: Shape) -> Self {
        Self {
            shape,
            gang: None,
            site: self.site.clone(),
            avoid: self.avoid.clone(),
            reporter: self.reporter.clone(),
            ..*self
        }
    }

    pub fn with_gang(self, gang: Gang) -> Self {
        let least = gang.groups.iter().map(|group| group.member.shape.need).reduce(Amounts::least_of);
        Self {
            shape: Shape { need: least.unwrap_or_default(), ..Shape::default() },
            gang: Some(Arc::new(gang)),
            ..self
        }
    }

    /// The demand of one member of each group, with the group's size. A single task counts as a group of one.
    pub fn groups(&self) -> impl Iterator<Item = (&Demand, usize)> {
        let of_gang = self.gang.iter().flat_map(|gang| &gang.groups).map(|group| (&group.member, group.count));
        of_gang.chain(self.gang.is_none().then_some((self, 1)))
    }

    /// The demand of each task, in the order of ranks.
    pub fn members(&self) -> impl Iterator<Item = &Demand> {
        self.groups().flat_map(|(member, count)| std::iter::repeat_n(member, count))
    }

    pub fn task_count(&self) -> usize {
        self.groups().map(|(_, count)| count).sum()
    }

    pub fn needs_gpus(&self) -> bool {
        self.groups().any(|(member, _)| member.shape.need.has_gpus())
    }

    pub fn total_need(&self) -> Amounts {
        self.groups().map(|(member, count)| member.shape.need.times(count as u64)).sum()
    }

    /// What an agent must have installed for one task.
    pub fn required_total(&self) -> Cow<'_, Shape> {
        match &self.site {
            Site::NewVolume { size, envelope, .. } => Cow::Owned(envelope.with_more_disk(*size)),
            Site::Suiting(shape) => Cow::Borrowed(shape),
            Site::Anywhere | Site::Volume(_) => Cow::Borrowed(&self.shape),
        }
    }

    /// What an agent must have free for one task.
    pub fn required_free(&self) -> Cow<'_, Shape> {
        match &self.site {
            Site::NewVolume { size, .. } => Cow::Owned(self.shape.with_more_disk(*size)),
            Site::Anywhere | Site::Volume(_) | Site::Suiting(_) => Cow::Borrowed(&self.shape),
        }
    }

    pub fn is_at_site(&self, agent: &Agent) -> bool {
        match &self.site {
            Site::Volume(id) => agent.volumes.contains(id),
            Site::Anywhere | Site::NewVolume { .. } | Site::Suiting(_) => true,
        }
    }

    /// Whether one of the tasks could run on the agent if nothing else ran there.
    pub fn could_run_on(&self, agent: &Agent) -> bool {
        self.is_at_site(agent) && self.groups().any(|(member, _)| member.required_total().suits(agent))
    }

    /// The job's volume, if the offer has it. A volume left by a launch that never started is reused, not created
    /// again.
    pub fn volume_in<'a>(&self, offer: &'a Offer) -> Option<&'a OfferedVolume> {
        offer.volumes.iter().filter(|volume| volume.is_volume).find(|volume| match &self.site {
            Site::Anywhere | Site::Suiting(_) => false,
            Site::NewVolume { uid, .. } => volume.id.uid == *uid,
            Site::Volume(id) => volume.id == *id,
        })
    }

    /// Whether one of the tasks fits the offer. `agent` matters only for `Site::NewVolume` and `Site::Suiting`.
    pub fn fits(&self, offer: &Offer, agent: Option<&Agent>) -> bool {
        if let Some(gang) = &self.gang {
            return gang.groups.iter().any(|group| group.member.fits(offer, agent));
        }
        let offered = offer.amounts();
        let has_resources = offered.covers(self.shape.need)
            && self.shape.custom.iter().all(|(name, amount)| offer.custom(name) >= *amount);
        if !has_resources || !self.shape.matches(&offer.attributes) {
            return false;
        }
        match (&self.site, agent) {
            (Site::Anywhere, _) => true,
            (Site::Volume(_), _) => self.volume_in(offer).is_some(),
            (Site::NewVolume { .. } | Site::Suiting(_), None) => false,
            (Site::Suiting(shape), Some(agent)) => shape.suits(agent),
            (Site::NewVolume { size, envelope, .. }, Some(agent)) => {
                let can_create = offer.disk_for_volume(*size).is_some()
                    && offered.covers(self.shape.need.plus(disk(*size)))
                    && self.could_run_on(agent);
                let can_reuse = self.volume_in(offer).is_some() && envelope.suits(agent);
                can_create || can_reuse
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_halves_of_a_custom_resource_need_two_items() {
        let half = Shape { custom: [("fpga".into(), 500)].into(), ..Shape::default() };
        assert_eq!(Shape::default().beside(&half).custom["fpga"], 500);
        assert_eq!(half.beside(&half).custom["fpga"], 2000);
    }
}
