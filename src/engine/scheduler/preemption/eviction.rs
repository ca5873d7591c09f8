//! Evicts the preemptible tasks that were let onto reserved agents (guests), in time for the reserved step.

use super::rights::Holdings;
use super::victims::{Victim, fewest};
use crate::interface::{Preemption, PreemptionCause};
use crate::scheduler::kept_room::{Candidates, Part, Purpose, Reservations};
use crate::scheduler::state::{Occupant, QueuedStep, Snapshot};
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::time::{Alarm, Moment};

/// A guest is stopped one grace period before the last of the other tasks in the step's way has to end.
pub fn due<'a>(
    step: &QueuedStep,
    reservations: &Reservations,
    snapshot: &Snapshot<'a>,
    holdings: &mut Holdings<'a>,
    alarm: &mut Alarm,
) -> Vec<Preemption> {
    if !snapshot.is_within_quota(step) {
        return Vec::new();
    }
    // An urgent job is never preempted, so an agent with an urgent guest cannot be counted on.
    let is_urgent_guest = |it: Occupant| it.task.borrows_room && snapshot.shares.is_urgent(&it.job.position);
    let agent_ids = reservations.agents_for(step).filter(|id| !snapshot.occupancy.on(id).any(is_urgent_guest));
    let hosts = snapshot.fleet.entries_of(agent_ids).filter(|(_, agent)| snapshot.could_host(agent, &step.demand));
    let candidates = Candidates::new(hosts, &step.demand, Purpose::Evict, snapshot);
    let Some(chosen) = candidates.select(|slot| !slot.ready.is_guess) else { return Vec::new() };
    let needed_at = chosen.ready.time;
    let mut preemptions = Vec::new();
    for (agent_id, Part { agent, need }) in chosen.parts {
        let lack = need.minus(snapshot.unused_on(agent_id, agent));
        for victim in guests_in_the_way(agent_id, lack, needed_at, holdings, snapshot) {
            if alarm.due_by_wall((needed_at - victim.grace()).max(victim.ripe_at(snapshot))) {
                holdings.pick(&victim);
                preemptions.push(victim.preemption(PreemptionCause::Reservation));
            }
        }
    }
    preemptions
}

fn guests_in_the_way<'a>(
    agent_id: &AgentId,
    mut lack: Amounts,
    needed_at: Moment,
    holdings: &Holdings,
    snapshot: &Snapshot<'a>,
) -> Vec<Victim<'a>> {
    let mut guests = Vec::new();
    for occupant in snapshot.occupancy.on(agent_id) {
        let ends_in_time = occupant.task.latest_end(snapshot.now.wall).is_some_and(|end| end <= needed_at);
        if ends_in_time || occupant.task.is_stopping || holdings.is_picked(occupant) {
            lack = lack.minus(occupant.task.amounts);
        } else if occupant.task.borrows_room {
            let victim = Victim::of(occupant).filter(|victim| !guests.iter().any(|other| victim.is_same_as(other)));
            guests.extend(victim);
        }
    }
    // Evict all guests if their amounts cannot cover `lack`: the rest is disk, which any guest may hold.
    fewest(agent_id, lack, guests.clone(), |_, _| true).unwrap_or(guests)
}
