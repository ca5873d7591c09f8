//! Finds the resource of which no agent has enough.

use gpujob_core::api::quantity::format_millis;
use gpujob_core::model::amounts::{Capacity, ResourceKind};
use gpujob_core::model::demand::Shape;

/// The parts of a sentence such as "needs 64Gi memory; the most on any agent with 2 gpu is 32Gi".
pub struct Shortfall {
    pub asked: String,
    /// The earlier needs that have ruled out some agents, such as " with 2 gpu".
    pub among: String,
    pub best: String,
}

#[derive(Clone, Copy)]
enum Resource<'a> {
    Custom(&'a str),
    Standard(ResourceKind),
}

impl Resource<'_> {
    fn name(&self) -> &str {
        match self {
            Self::Custom(name) => name,
            Self::Standard(kind) => kind.name(),
        }
    }

    fn amount_in(self, capacity: &Capacity) -> u64 {
        match self {
            Self::Custom(name) => capacity.custom(name),
            Self::Standard(kind) => capacity.amounts[kind],
        }
    }

    fn format(self, amount: u64) -> String {
        match self {
            Self::Custom(_) => format_millis(amount),
            Self::Standard(kind) => kind.format(amount),
        }
    }
}

impl Shortfall {
    /// Narrows the agents one resource at a time. The resource that leaves none is the one that is short.
    pub fn find(shape: &Shape, mut agents: Vec<&Capacity>) -> Option<Self> {
        let custom = shape.custom.iter().map(|(name, need)| (Resource::Custom(name), *need));
        let standard = ResourceKind::ALL.map(|kind| (Resource::Standard(kind), shape.need[kind]));
        let mut narrowed_by = Vec::new();
        for (resource, need) in custom.chain(standard) {
            let asked = format!("{} {}", resource.format(need), resource.name());
            let best = agents.iter().map(|agent| resource.amount_in(agent)).max().unwrap_or(0);
            if best < need {
                let among =
                    if narrowed_by.is_empty() { String::new() } else { format!(" with {}", narrowed_by.join(" and ")) };
                return Some(Self { asked, among, best: resource.format(best) });
            }
            let before = agents.len();
            agents.retain(|agent| resource.amount_in(agent) >= need);
            if agents.len() < before {
                narrowed_by.push(asked);
            }
        }
        None
    }
}
