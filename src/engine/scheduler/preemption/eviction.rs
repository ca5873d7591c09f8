//! Takes back the room that preemptible tasks have borrowed from a reservation, in time for the reserved step.

use crate::scheduler::state::cluster::Cluster;
use crate::scheduler::state::occupancy::Occupant;
use crate::scheduler::kept_room::outlook::Borrowers;
use crate::scheduler::state::queue::{Queue, QueuedStep};
use crate::scheduler::kept_room::reservations::{Reservations, ReservedStep};
use crate::scheduler::kept_room::selection::{Candidates, Part, Preference};
use crate::scheduler::state::shares::Shares;
use crate::scheduler::preemption::victims::{Picked, Victim, fewest};
use crate::interface::{LiveTask, Preemption, PreemptionCause};
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::time::{Alarm, Moment};

/// A borrower is stopped one grace period before the last of the other tasks in the step's way has to end.
pub fn due<'a>(
    reserved: &ReservedStep<'a>,
    cluster: Cluster<'a>,
    shares: &Shares,
    picked: &mut Picked<'a>,
    alarm: &mut Alarm,
) -> Vec<Preemption> {
    let demand = &reserved.step.demand;
    let is_urgent = |occupant: Occupant| occupant.task.borrows_room && shares.is_urgent(&occupant.job.position);
    if !shares.allows(reserved.step.namespace(), demand.total_need()) {
        return Vec::new();
    }
    let agent_ids = reserved.agents.iter().copied().filter(|agent_id| !cluster.occupancy.on(agent_id).any(is_urgent));
    let hosts = cluster.fleet.entries_of(agent_ids).filter(|(_, agent)| cluster.could_host(agent, demand));
    let candidates = Candidates::new(hosts, demand, Borrowers::Gone, cluster);
    let Some(chosen) = candidates.select(Preference::Soonest, |slot| !slot.outlook.is_guess) else { return Vec::new() };
    let needed_at = chosen.outlook.time;
    let mut preemptions = Vec::new();
    for (agent_id, Part { agent, need }) in chosen.parts {
        let lack = need.minus(cluster.unused_on(agent_id, agent));
        for victim in borrowers_in_the_way(agent_id, lack, needed_at, picked, cluster) {
            let stop_at = (needed_at - victim.grace()).max(victim.began() + cluster.rules.min_run);
            if alarm.due_by_wall(stop_at) {
                picked.add(&victim);
                preemptions.push(victim.preemption(PreemptionCause::Reservation));
            }
        }
    }
    preemptions
}

fn borrowers_in_the_way<'a>(
    agent_id: &AgentId,
    mut lack: Amounts,
    needed_at: Moment,
    picked: &Picked,
    cluster: Cluster<'a>,
) -> Vec<Victim<'a>> {
    let mut borrowers = Vec::new();
    for occupant in cluster.occupancy.on(agent_id) {
        let ends_in_time = occupant.task.latest_end(cluster.now.wall).is_some_and(|end| end <= needed_at);
        if ends_in_time || occupant.task.is_stopping || picked.contains(occupant) {
            lack = lack.minus(occupant.task.amounts);
        } else if occupant.task.borrows_room {
            let victim = Victim::of(occupant).filter(|victim| !borrowers.iter().any(|other| victim.is_same_as(other)));
            borrowers.extend(victim);
        }
    }
    // What their amounts cannot explain is disk or a custom resource, which any of them may hold.
    fewest(agent_id, lack, borrowers.clone(), |_, _| true).unwrap_or(borrowers)
}

/// A borrower that outlasts its reservation, as it does a change of leader, is still overtaking a step. No round would
/// notice that unless yet another step came to do the same, so the reservation is made again here.
pub fn restore_reservations(reservations: &mut Reservations, queue: &Queue, shares: &Shares, cluster: Cluster) {
    let tasks = cluster.occupancy.jobs().flat_map(|job| &job.usage.tasks);
    let borrowers: Vec<&LiveTask> = tasks.filter(|task| task.borrows_room && !task.is_stopping).collect();
    if borrowers.is_empty() {
        return;
    }
    let mut overdue: Vec<&QueuedStep> =
        queue.steps().filter(|step| step.has_waited(cluster.rules.drain_after, cluster.now.wall)).collect();
    overdue.sort_by_key(|step| step.queued);
    for task in borrowers {
        if reservations.is_reserved(&task.agent_id) {
            continue;
        }
        let is_overtaken = |step: &&&QueuedStep| {
            step.demand.groups().any(|(member, _)| !task.amounts.covers(member.shape.need))
                && cluster.fleet.roles_of(&task.agent_id).any(|agent| cluster.could_host(agent, &step.demand))
                && shares.allows(step.namespace(), step.demand.total_need())
        };
        if let Some(step) = overdue.iter().take_while(|step| step.queued < task.launched).find(is_overtaken)
            && !reservations.try_start(step, cluster)
        {
            return;
        }
    }
}
