//! GPU work goes first: a step without GPUs must leave the CPUs and memory that an agent's idle GPUs need.

use crate::scheduler::gang_layout::Loads;
use crate::scheduler::state::Snapshot;
use gpujob_core::model::agent::Agent;
use gpujob_core::model::amounts::{Amounts, Gpus, ResourceKind};
use gpujob_core::model::demand::Demand;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::offer::Offer;

/// Whether a task without GPUs would leave too little of the offer for the waiting steps that could use its GPUs.
pub fn would_be_stranded(task: &Demand, offer: &Offer, agent: &Agent, snapshot: &Snapshot) -> bool {
    if !agent.has_gpus() {
        return false;
    }
    let left = offer.amounts().minus(task.shape.need);
    let needed = needed_to_use(offer.amounts().gpus(), &offer.agent_id, agent, snapshot);
    [ResourceKind::Cpu, ResourceKind::Memory].into_iter().any(|kind| left[kind] < needed[kind])
}

/// The total need of the first waiting steps that could fill the agent's idle GPUs.
fn needed_to_use(idle_gpus: Gpus, agent_id: &AgentId, agent: &Agent, snapshot: &Snapshot) -> Amounts {
    let mut needed = Amounts::default();
    for step in snapshot.steps_with_gpus() {
        if needed.gpus() >= idle_gpus {
            break;
        }
        let demand = &step.demand;
        let could_start = snapshot.could_host(agent, demand)
            && !snapshot.fleet.shuns(agent_id, demand)
            && snapshot.is_within_quota(step)
            && (demand.gang.is_none()
                || snapshot.fleet.can_take(demand, |agent, part| part.could_run_on(agent)).is_ok());
        if !could_start {
            continue;
        }
        for (member, size) in demand.groups().filter(|(member, _)| member.could_run_on(agent)) {
            let need = member.shape.need;
            if need.has_gpus() {
                let here = Loads::new(demand).most_on_one_agent(size) as u64;
                let to_fill = idle_gpus.minus(needed.gpus()).div_ceil(need.gpus());
                let count = (snapshot.ledger.left_to_grant(step) * here).min(to_fill);
                needed = needed.plus(need.times(count));
            }
        }
    }
    needed
}

#[cfg(test)]
mod tests {
    use crate::scheduler::testing::*;

    #[test]
    fn a_step_without_gpus_leaves_the_cpus_that_waiting_gpu_steps_need() {
        for (case, cpus, gpus, expected) in [
            ("CPUs for GPUs", 6, 1, "b on x, a: GpuWorkFirst"),
            ("CPUs for both", 4, 1, "a on x, b on x"),
            ("the GPU step could never start", 6, 9, "a on x"),
        ] {
            let jobs = [job("a", 0, cpus), job("b", gpus, 4)];
            assert_eq!(round(&mut scheduler("x", &jobs), &[offer("x", 1, 8)]), expected, "{case}");
        }
    }
}
