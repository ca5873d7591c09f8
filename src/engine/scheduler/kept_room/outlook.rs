//! When an agent will have room for a step, if nothing else starts there.

use std::time::Duration;

use crate::scheduler::state::cluster::Cluster;
use crate::interface::LiveTask;
use gpujob_core::model::agent::Agent;
use gpujob_core::model::amounts::{Amounts, ResourceKind};
use gpujob_core::model::demand::{Demand, Shape};
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::time::{Moment, seconds};

/// A time limit counts from the task's start as status has it, which is this much after the grant at the latest,
/// unless there is something to download.
pub const LAUNCH_TIME: Duration = seconds(2);
const NEVER: Moment = Moment(i64::MAX);

/// Lower is better, and the fields count in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Outlook {
    pub time: Moment,
    /// A task without a time limit is in the way. Otherwise the agent has room by `time` at the latest.
    pub is_guess: bool,
    /// What the agent lacks now.
    pub lack: Amounts,
}

/// How the tasks that borrow room from a reservation are counted.
#[derive(Clone, Copy, PartialEq)]
pub enum Borrowers {
    /// They leave when they have been preempted.
    Evicted,
    Gone,
}

/// The end of one task.
#[derive(Clone, Copy)]
struct Departure {
    amounts: Amounts,
    after: Duration,
    is_guess: bool,
}

impl Outlook {
    pub fn of(agent_id: &AgentId, agent: &Agent, demand: &Demand, borrowers: Borrowers, cluster: Cluster) -> Self {
        let now = cluster.now.wall;
        let required = demand.required_free();
        let lack = required.need.minus(cluster.unused_on(agent_id, agent));
        let mut departures = departures_from(agent_id, borrowers, cluster);
        departures.sort_by_key(|departure| departure.after);
        // Status does not say which tasks hold disk and custom resources, so all of them may have to end.
        let needs_all = !departures.is_empty() && !has_disk_and_custom(&required, agent);
        let mut still_lacking = if needs_all { lack.with(ResourceKind::Disk, 0) } else { lack };

        let mut outlook = Self { time: now, is_guess: false, lack };
        let mut guessed = Duration::ZERO;
        for departure in departures {
            let after_it = still_lacking.minus(departure.amounts);
            if after_it == still_lacking && !needs_all {
                continue;
            }
            still_lacking = after_it;
            // The more tasks have to end, the likelier it is that one of them runs for very long.
            if departure.is_guess {
                guessed += departure.after;
                outlook.is_guess = true;
            }
            outlook.time = now + departure.after.max(guessed);
        }
        let waits_for_others =
            still_lacking != Amounts::default() || !needs_all && !has_disk_and_custom(&required, agent);
        if waits_for_others { Self { time: NEVER, is_guess: true, lack } } else { outlook }
    }
}

pub fn has_disk_and_custom(required: &Shape, agent: &Agent) -> bool {
    agent.free.amounts[ResourceKind::Disk] >= required.need[ResourceKind::Disk]
        && required.custom.iter().all(|(name, amount)| agent.free.custom(name) >= *amount)
}

fn departures_from(agent_id: &AgentId, borrowers: Borrowers, cluster: Cluster) -> Vec<Departure> {
    let mut departures: Vec<Departure> =
        cluster.occupancy.on(agent_id).map(|occupant| departure_of(occupant.task, borrowers, cluster)).collect();
    for granted in cluster.ledger.granted_on(agent_id) {
        let after = match granted.time_limit {
            Some(limit) => LAUNCH_TIME + limit,
            None => guess_time_left(Duration::ZERO, cluster),
        };
        departures.push(Departure { amounts: granted.amounts, after, is_guess: granted.time_limit.is_none() });
    }
    departures
}

fn departure_of(task: &LiveTask, borrowers: Borrowers, cluster: Cluster) -> Departure {
    let now = cluster.now.wall;
    let mut end = task.latest_end(now);
    if task.borrows_room {
        let evicted = match borrowers {
            Borrowers::Evicted => now.max(task.began + cluster.rules.min_run) + task.grace,
            Borrowers::Gone => now,
        };
        end = Some(end.map_or(evicted, |end| end.min(evicted)));
    }
    match end {
        Some(end) => Departure { amounts: task.amounts, after: end.since(now), is_guess: false },
        None => {
            Departure { amounts: task.amounts, after: guess_time_left(now.since(task.began), cluster), is_guess: true }
        }
    }
}

/// In job logs, the longer a task has run, the longer it goes on. But one that has just started is not about to end.
fn guess_time_left(run_so_far: Duration, cluster: Cluster) -> Duration {
    run_so_far + cluster.occupancy.typical_run.duration() + LAUNCH_TIME
}
