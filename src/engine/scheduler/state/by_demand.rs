//! A cache of what has been worked out for each demand, since much of a deep queue asks for the same.

use std::collections::BTreeMap;

use gpujob_core::model::demand::{Demand, Site};

pub struct ByDemand<V>(BTreeMap<Demand, V>);

impl<V> ByDemand<V> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn get(&self, demand: &Demand) -> Option<&V> {
        self.0.get(demand)
    }

    /// A demand for a volume is one job's alone, and is not kept.
    pub fn insert(&mut self, demand: &Demand, value: V) {
        if demand.site == Site::Anywhere {
            self.0.insert(demand.clone(), value);
        }
    }

    pub fn remove(&mut self, demand: &Demand) {
        self.0.remove(demand);
    }
}
