//! Decides when to preempt, and for which steps to keep room.

pub mod eviction;
pub mod rights;
pub mod room_search;
pub mod victims;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::scheduler::kept_room::claims::{Claim, ClaimState, Claims};
use crate::scheduler::state::cluster::Cluster;
use crate::scheduler::state::queue::{Queue, QueuedStep};
use crate::scheduler::kept_room::reservations::Reservations;
use crate::scheduler::preemption::rights::{Holdings, Rights};
use crate::scheduler::preemption::room_search::{Room, RoomSearch};
use crate::scheduler::state::shares::Shares;
use crate::scheduler::preemption::victims::{Picked, Victim};
use crate::scheduler::state::occupancy::RunningJob;
use crate::interface::Preemption;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::{JobUid, StepKey};
use gpujob_core::model::time::{Alarm, Uptime, hours, seconds};

const PASS_GAP: Duration = seconds(1);
/// A step that has just arrived first gives offers, and a fresh list of the agents, the time to come.
const PATIENCE: Duration = seconds(3);
/// Room that has been freed is offered well within this.
const OFFER_TIME: Duration = seconds(30);
/// Another framework can take the room. After this many losses a step preempts nothing for `PAUSE_AFTER_LOSSES`.
const MAX_LOSSES: u32 = 3;
const PAUSE_AFTER_LOSSES: Duration = hours(1);
/// A search looks at every agent, so in a long queue the steps take turns.
const FRUITLESS_SEARCHES_PER_PASS: usize = 50;
const CLAIMS_PER_PASS: usize = 100;

#[derive(Default)]
pub struct Preemptor {
    /// Something has changed since the last pass.
    is_stale: bool,
    last_pass: Uptime,
    /// The time that the last pass was waiting for.
    wake_at: Option<Uptime>,
    losses: BTreeMap<StepKey, Losses>,
    /// The steps for which no room was found. They are left out until all the others have had a turn.
    fruitless: BTreeSet<StepKey>,
}

#[derive(Clone, Copy, Default)]
struct Losses {
    count: u32,
    paused_until: Uptime,
}

/// What a pass reads.
pub struct Setting<'a> {
    pub cluster: Cluster<'a>,
    pub queue: &'a Queue,
    pub shares: &'a Shares,
    pub reservations: &'a Reservations,
}

struct Pass<'p, 'a> {
    setting: &'p Setting<'a>,
    claims: &'p mut Claims,
    holdings: Holdings<'a>,
    picked: Picked<'a>,
    preemptions: Vec<Preemption>,
    claims_made: usize,
    alarm: Alarm,
}

impl Preemptor {
    pub fn cluster_changed(&mut self) {
        self.is_stale = true;
    }

    pub fn run(&mut self, setting: &Setting, claims: &mut Claims, alarm: &mut Alarm) -> Vec<Preemption> {
        if setting.queue.is_empty() && claims.is_empty() {
            return Vec::new();
        }
        let is_wanted = self.is_stale || self.wake_at.is_some_and(|time| alarm.due(time));
        if !is_wanted || !alarm.due(self.last_pass + PASS_GAP) {
            return Vec::new();
        }
        self.is_stale = false;
        self.wake_at = None;
        self.last_pass = alarm.now.uptime;
        let has_work = !claims.is_empty()
            || setting.shares.has_any_guarantee()
            || setting.cluster.occupancy.jobs().any(RunningJob::is_preemptible);
        if !has_work {
            return Vec::new();
        }

        let mut pass = Pass {
            setting,
            claims,
            holdings: Holdings::new(setting.shares, setting.cluster.occupancy),
            picked: Picked::default(),
            preemptions: Vec::new(),
            claims_made: 0,
            alarm: Alarm::new(alarm.now),
        };
        self.end_old_claims(&mut pass);
        self.make_claims(&mut pass);
        for reserved in setting.reservations.reserved_steps(setting.queue) {
            if pass.claims.of(&reserved.step.key).is_empty() {
                pass.preemptions.extend(eviction::due(
                    &reserved,
                    setting.cluster,
                    setting.shares,
                    &mut pass.picked,
                    &mut pass.alarm,
                ));
            }
        }
        self.wake_at = pass.alarm.next;
        if let Some(time) = self.wake_at {
            alarm.set(time);
        }
        pass.preemptions
    }

    /// Keeps the claims that may still be met. A pending one is made anew when it is ripe, or has lost a victim.
    fn end_old_claims(&mut self, pass: &mut Pass) {
        let queue = pass.setting.queue;
        self.losses.retain(|key, _| queue.get(key).is_some());
        for key in pass.claims.steps() {
            let claims = pass.claims.take(&key);
            let Some(step) = queue.get(&key) else { continue };
            let mut has_lost_room = false;
            for claim in claims.into_iter().take(step.count as usize) {
                let is_for_this_demand = claim.task_count == step.demand.task_count()
                    && claim.kept.values().copied().sum::<Amounts>() == step.demand.total_need();
                let is_kept = match &claim.state {
                    _ if !is_for_this_demand => false,
                    ClaimState::Pending { ripe_at, victims } => {
                        !pass.alarm.due_by_wall(*ripe_at)
                            && pass.holdings.rights_of(step).is_some()
                            && pass.pick_again(victims)
                    }
                    ClaimState::MetBy(time) => {
                        let is_over = pass.alarm.due(*time);
                        // Nobody has taken the room from a step that still waits for its quota.
                        has_lost_room |=
                            is_over && pass.setting.shares.allows(step.namespace(), step.demand.total_need());
                        !is_over
                    }
                };
                if is_kept {
                    pass.holdings.add(step.namespace(), step.demand.total_need());
                    pass.claims.add(&key, claim);
                }
            }
            if has_lost_room {
                self.losses.entry(key).or_default().add(pass.alarm.now.uptime);
            }
        }
    }

    fn make_claims(&mut self, pass: &mut Pass) {
        let Setting { queue, shares, .. } = *pass.setting;
        let others = queue.steps().filter(|step| !shares.is_urgent(&step.position));
        let mut fruitless_searches = 0;
        for step in shares.urgent_steps(queue).into_iter().chain(others) {
            if pass.holdings.rights_of(step).is_none() || self.fruitless.contains(&step.key) {
                continue;
            }
            let is_paused = self.losses.get(&step.key).is_some_and(|losses| !pass.alarm.due(losses.paused_until));
            if is_paused || !step.has_tasks && !pass.alarm.due_by_wall(step.queued + PATIENCE) {
                continue;
            }
            if !pass.claim_room_for(step) && !shares.is_urgent(&step.position) {
                self.fruitless.insert(step.key.clone());
                fruitless_searches += 1;
            }
            if fruitless_searches == FRUITLESS_SEARCHES_PER_PASS || pass.claims_made == CLAIMS_PER_PASS {
                self.is_stale = true;
                return pass.alarm.set(pass.alarm.now.uptime + PASS_GAP);
            }
        }
        self.fruitless.clear();
    }
}

impl Losses {
    fn add(&mut self, now: Uptime) {
        self.count += 1;
        if self.count.is_multiple_of(MAX_LOSSES) {
            self.paused_until = now + PAUSE_AFTER_LOSSES;
        }
    }
}

impl<'a> Pass<'_, 'a> {
    /// Returns false, and picks none, unless all of a pending claim's victims can still be preempted.
    fn pick_again(&mut self, victims: &[(JobUid, u64)]) -> bool {
        let occupancy = self.setting.cluster.occupancy;
        let found: Option<Vec<Victim>> =
            victims.iter().map(|(job, launch)| Victim::of(occupancy.find(job, *launch)?)).collect();
        let Some(found) = found else { return false };
        for victim in &found {
            self.holdings.remove(victim);
            self.picked.add(victim);
        }
        true
    }

    /// Returns false if the step needs room and none could be claimed.
    fn claim_room_for(&mut self, step: &'a QueuedStep) -> bool {
        while self.claims.of(&step.key).len() < step.count as usize
            && self.claims_made < CLAIMS_PER_PASS
            && let Some(rights) = self.holdings.rights_of(step)
        {
            let search = RoomSearch {
                cluster: self.setting.cluster,
                queue: self.setting.queue,
                reservations: self.setting.reservations,
                claims: self.claims,
                holdings: &self.holdings,
                picked: &self.picked,
                rights,
            };
            // Who gets room that is free anyway is for the order to say, and there a priority counts already.
            let is_worth_claiming = |room: &Room| room.grace.is_some() || rights.reach_other_namespaces();
            match search.run().filter(is_worth_claiming) {
                Some(room) => self.claim(room, rights),
                None => return !self.claims.of(&step.key).is_empty(),
            }
        }
        true
    }

    fn claim(&mut self, room: Room<'a>, rights: Rights<'a>) {
        let step = rights.step;
        let ripe_at = room.ripe_at(self.setting.cluster);
        let is_ripe = self.alarm.due_by_wall(ripe_at);
        for victim in &room.victims {
            let held = self.holdings.of(victim.namespace());
            if is_ripe && let Some(cause) = rights.cause_against(victim.job, held, self.setting.shares) {
                self.preemptions.push(victim.preemption(cause));
            }
            self.holdings.remove(victim);
            self.picked.add(victim);
        }
        let state = if is_ripe {
            let met_by = self.alarm.now.uptime + room.grace.unwrap_or_default() + OFFER_TIME;
            self.alarm.set(met_by);
            ClaimState::MetBy(met_by)
        } else {
            let victims = room.victims.iter().map(|victim| (victim.job.position.uid.clone(), victim.tasks[0].launch));
            ClaimState::Pending { ripe_at, victims: victims.collect() }
        };
        self.holdings.add(step.namespace(), step.demand.total_need());
        let kept = room.needs.into_iter().map(|(agent_id, need)| (agent_id.clone(), need)).collect();
        self.claims.add(&step.key, Claim { kept, task_count: step.demand.task_count(), state });
        self.claims_made += 1;
    }
}
