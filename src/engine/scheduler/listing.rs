//! The whole queue in the order in which its steps would be served if there were room for all.

use std::collections::BTreeSet;

use super::order::{self, ShareOrder};
use super::preemption::Holdings;
use super::state::{QueuedStep, Snapshot};
use gpujob_core::model::amounts::{Amounts, ResourceKind};
use gpujob_core::model::forecast::{Expectation, NoBasis};

pub fn steps_in_order(mut snapshot: Snapshot) -> Vec<Expectation> {
    let mut steps = order::urgent_steps(&snapshot);
    let mut holdings = Holdings::new(&snapshot);
    for step in snapshot.queue.steps() {
        if holdings.rights_of(step).is_some_and(|rights| rights.is_guaranteed && !rights.is_urgent) {
            holdings.add(step.namespace(), step.need_of_all());
            steps.push(step);
        }
    }
    let listed: BTreeSet<_> = steps.iter().map(|step| &step.key).collect();
    for step in &steps {
        snapshot.ledger.charge(step, step.need_of_all());
    }
    let mut order = ShareOrder::new(&snapshot);
    while let Some(step) = order.next(&snapshot) {
        if !listed.contains(&step.key) {
            snapshot.ledger.charge(step, step.need_of_all());
            steps.push(step);
        }
        order.finish_step();
    }

    let expectation = |step: &QueuedStep| {
        let fits_quota = snapshot.shares.refusal(step.namespace(), Amounts::default(), step.demand.total_need());
        let could_start = fits_quota.is_none() && snapshot.has_enough_hosts(&step.demand);
        Expectation {
            key: step.key.clone(),
            gpus: step.need_of_all()[ResourceKind::Gpu] / 1000,
            is_urgent: snapshot.shares.is_urgent(&step.position),
            start: if could_start { Ok(snapshot.now.wall) } else { Err(NoBasis::CannotStart) },
        }
    };
    steps.into_iter().map(expectation).collect()
}
