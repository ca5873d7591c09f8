//! What a step asks of an agent, and whether an agent or an offer has it.

use std::sync::Arc;
use std::time::Duration;

use super::agent::Agent;
use super::amounts::{Amounts, Capacity, CustomAmounts, ONE_PORT, PORTS, ResourceKind};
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
    pub shape: Shape,
    pub site: Site,
    /// A gang needs this many tasks at once, on different agents.
    pub nodes: Option<u32>,
    /// The longest that a task can hold its agent, with its grace period.
    pub time_limit: Option<Duration>,
    /// Its grace period, if its job is preemptible.
    pub grace_if_preempted: Option<Duration>,
    /// The agent on which the step last failed.
    pub avoid: Option<AgentId>,
}

/// How the job's workspace limits the choice of agent.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Site {
    #[default]
    Anywhere,
    /// The task creates the volume, and its agent will then run every step of the job.
    NewVolume {
        uid: JobUid,
        size: u64,
        /// The most that any of the steps needs.
        envelope: Shape,
        /// The steps one by one, to tell the user which of them no agent suits.
        steps: Vec<StepNeeds>,
    },
    /// The task has to run where this volume is.
    Volume(VolumeId),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepNeeds {
    pub name: String,
    pub shape: Shape,
}

impl StepNeeds {
    /// Its name, with its rules if it has any and else with its amounts.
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
    /// One task that can go to any agent which suits it.
    pub fn anywhere(shape: Shape) -> Self {
        Self { shape, ..Self::default() }
    }

    /// How many agents it needs at once.
    pub fn agent_count(&self) -> usize {
        self.nodes.unwrap_or(1) as usize
    }

    /// What it needs on all of those agents together.
    pub fn total_need(&self) -> Amounts {
        self.shape.need.times(self.agent_count() as u64)
    }

    /// What an agent must have installed.
    pub fn required_total(&self) -> Shape {
        let mut shape = match &self.site {
            Site::NewVolume { size, envelope, .. } => envelope.with_more_disk(*size),
            Site::Anywhere | Site::Volume(_) => self.shape.clone(),
        };
        if self.nodes.is_some() {
            shape.custom.insert(PORTS.into(), ONE_PORT);
        }
        shape
    }

    /// What an agent must have free.
    pub fn required_free(&self) -> Shape {
        match &self.site {
            Site::NewVolume { size, .. } => self.shape.with_more_disk(*size),
            Site::Anywhere | Site::Volume(_) => self.shape.clone(),
        }
    }

    pub fn is_at_site(&self, agent: &Agent) -> bool {
        match &self.site {
            Site::Volume(id) => agent.volumes.contains(id),
            Site::Anywhere | Site::NewVolume { .. } => true,
        }
    }

    /// Whether it could, if nothing else ran there.
    pub fn could_run_on(&self, agent: &Agent) -> bool {
        self.is_at_site(agent) && self.required_total().suits(agent)
    }

    /// The job's volume, if it is in the offer. One left by a launch that never started is used, and not made again.
    pub fn volume_in<'a>(&self, offer: &'a Offer) -> Option<&'a OfferedVolume> {
        offer.volumes.iter().filter(|volume| volume.is_volume).find(|volume| match &self.site {
            Site::Anywhere => false,
            Site::NewVolume { uid, .. } => volume.id.uid == *uid,
            Site::Volume(id) => volume.id == *id,
        })
    }

    /// Whether one task fits the offer. The offer's agent matters only for a new volume.
    pub fn fits(&self, offer: &Offer, agent: Option<&Agent>) -> bool {
        let offered = offer.amounts();
        let has_resources = offered.covers(self.shape.need)
            && self.shape.custom.iter().all(|(name, amount)| offer.custom(name) >= *amount)
            && (self.nodes.is_none() || offer.custom(PORTS) > 0);
        if !has_resources || !self.shape.matches(&offer.attributes) {
            return false;
        }
        match (&self.site, agent) {
            (Site::Anywhere, _) => true,
            (Site::Volume(_), _) => self.volume_in(offer).is_some(),
            (Site::NewVolume { .. }, None) => false,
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
