//! The whole queue in the order in which its steps would be served if there were room for all.

use std::collections::BTreeSet;

use crate::scheduler::state::cluster::Cluster;
use crate::scheduler::state::ledger::Ledger;
use crate::scheduler::state::queue::{Queue, QueuedStep};
use crate::scheduler::preemption::rights::Holdings;
use crate::scheduler::state::shares::Shares;
use crate::scheduler::order::Turns;
use gpujob_core::model::amounts::{Amounts, ResourceKind};
use gpujob_core::model::forecast::{Expectation, NoBasis};

/// The start of a step that could ever start is given as now.
pub fn steps_in_order(queue: &Queue, shares: &Shares, cluster: Cluster) -> Vec<Expectation> {
    let mut first = shares.urgent_steps(queue);
    let mut holdings = Holdings::new(shares, cluster.occupancy);
    for step in queue.steps() {
        if holdings.rights_of(step).is_some_and(|rights| rights.is_guaranteed && !rights.is_urgent) {
            holdings.add(step.namespace(), all_of(step));
            first.push(step);
        }
    }
    let listed: BTreeSet<_> = first.iter().map(|step| &step.key).collect();
    let mut ledger = Ledger::default();
    for step in &first {
        ledger.charge(step, all_of(step));
    }

    let mut rest = Vec::new();
    let mut turns = Turns::new(queue, shares, Cluster { ledger: &ledger, ..cluster });
    while let Some(step) = turns.next(&ledger) {
        if !listed.contains(&step.key) {
            ledger.charge(step, all_of(step));
            rest.push(step);
        }
        turns.pass_over(false);
    }

    let expectation = |step: &QueuedStep| {
        let fits_quota = shares.refusal_when_holding(step.namespace(), Amounts::default(), step.demand.total_need());
        let could_start = fits_quota.is_none() && cluster.has_enough_hosts(&step.demand);
        Expectation {
            key: step.key.clone(),
            gpus: all_of(step)[ResourceKind::Gpu] / 1000,
            is_urgent: shares.is_urgent(&step.position),
            start: if could_start { Ok(cluster.now.wall) } else { Err(NoBasis::CannotStart) },
        }
    };
    first.iter().chain(&rest).map(|step| expectation(step)).collect()
}

fn all_of(step: &QueuedStep) -> Amounts {
    step.demand.total_need().times(step.count.into())
}
