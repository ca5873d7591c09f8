//! Views of the queue that spare a round from going through all of it for each choice.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use crate::scheduler::state::queue::{Queue, QueuedStep};
use gpujob_core::model::demand::Demand;

/// Each view is built only in the few rounds that ask for it.
pub struct QueueIndex<'q> {
    queue: &'q Queue,
    with_gpus: OnceCell<Vec<&'q QueuedStep>>,
    by_demand: OnceCell<BTreeMap<&'q Demand, Vec<&'q QueuedStep>>>,
}

impl<'q> QueueIndex<'q> {
    pub fn new(queue: &'q Queue) -> Self {
        Self { queue, with_gpus: OnceCell::new(), by_demand: OnceCell::new() }
    }

    pub fn steps_with_gpus(&self) -> &[&'q QueuedStep] {
        self.with_gpus.get_or_init(|| self.queue.steps().filter(|step| step.needs_gpus()).collect())
    }

    pub fn steps_with(&self, demand: &Demand) -> &[&'q QueuedStep] {
        let by_demand = self.by_demand.get_or_init(|| {
            let mut by_demand = BTreeMap::<&Demand, Vec<&QueuedStep>>::new();
            for step in self.queue.steps() {
                by_demand.entry(&step.demand).or_default().push(step);
            }
            by_demand
        });
        by_demand.get(demand).map_or(&[], Vec::as_slice)
    }
}
