//! Decides when to preempt, and for which steps to claim room. This runs in passes, separately from the rounds.

mod eviction;
mod rights;
mod room_search;
mod victims;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::rights::{Holdings, Rights};
use self::room_search::{Clearance, RoomSearch};
use self::victims::Victim;
use super::kept_room::{Claim, ClaimState, KeptRoom};
use super::order;
use super::state::{QueuedStep, RunningJob, Snapshot};
use crate::interface::Preemption;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::{JobUid, StepKey};
use gpujob_core::model::time::{Alarm, Uptime, hours, seconds};

/// The least time between two passes.
const PASS_GAP: Duration = seconds(1);
/// A new step preempts nothing for this long, so that offers and a fresh list of the agents can arrive first.
const PATIENCE: Duration = seconds(3);
/// Room that has been freed is offered well within this time.
const OFFER_TIME: Duration = seconds(30);
/// A step that has lost its freed room this often, say to another framework, preempts nothing for a while.
const MAX_LOSSES: u32 = 3;
const PAUSE_AFTER_LOSSES: Duration = hours(1);
/// A pass ends at either of these limits, since each search reads every agent. The next pass continues.
const FRUITLESS_SEARCHES_PER_PASS: usize = 50;
const CLAIMS_PER_PASS: usize = 100;

#[derive(Default)]
pub struct Preemptor {
    /// `Changes::in_all` at the last pass, or `None` if that pass ended at a limit.
    up_to_date_at: Option<u64>,
    last_pass: Uptime,
    /// The next deadline that the last pass found.
    wake_at: Option<Uptime>,
    losses: BTreeMap<StepKey, Losses>,
    /// The steps for which no room was found. They are skipped until all other steps have had a search.
    fruitless: BTreeSet<StepKey>,
    /// A newly idle task has cleared `fruitless` since all steps last had a search.
    has_started_over: bool,
    /// How many tasks were idle at the last pass.
    idle_tasks: usize,
}

#[derive(Clone, Copy, Default)]
struct Losses {
    count: u32,
    paused_until: Uptime,
}

struct Pass<'p, 'a> {
    snapshot: &'p Snapshot<'a>,
    kept_room: &'p mut KeptRoom,
    holdings: Holdings<'a>,
    /// The urgent steps that could start if they had room. Found only if some task is idle.
    urgent_steps: Vec<&'a QueuedStep>,
    /// More tasks are idle than at the last pass, so earlier searches are outdated.
    has_new_idle_task: bool,
    preemptions: Vec<Preemption>,
    claims_made: usize,
    alarm: Alarm,
}

impl Preemptor {
    pub fn run(&mut self, snapshot: &Snapshot, kept_room: &mut KeptRoom, alarm: &mut Alarm) -> Vec<Preemption> {
        if snapshot.queue.is_empty() && kept_room.claims.is_empty() {
            return Vec::new();
        }
        let changes = Some(snapshot.changes.in_all());
        let is_wanted = self.up_to_date_at != changes || self.wake_at.is_some_and(|time| alarm.due(time));
        if !is_wanted || !alarm.due(self.last_pass + PASS_GAP) {
            return Vec::new();
        }
        self.up_to_date_at = changes;
        self.wake_at = None;
        self.last_pass = alarm.now.uptime;
        let has_work = !kept_room.claims.is_empty()
            || snapshot.shares.has_any_guarantee()
            || snapshot.occupancy.jobs().any(RunningJob::is_preemptible)
            || snapshot.occupancy.all().any(|occupant| occupant.task.idle.is_some());
        if !has_work {
            self.idle_tasks = 0;
            return Vec::new();
        }

        let holdings = Holdings::new(snapshot);
        let has_new_idle_task = holdings.idle_tasks() > std::mem::replace(&mut self.idle_tasks, holdings.idle_tasks());
        let mut urgent_steps = if self.idle_tasks > 0 { order::urgent_steps(snapshot) } else { Vec::new() };
        urgent_steps.retain(|step| snapshot.is_within_quota(step) && snapshot.has_enough_hosts(&step.demand));
        let mut pass = Pass {
            snapshot,
            kept_room,
            holdings,
            urgent_steps,
            has_new_idle_task,
            preemptions: Vec::new(),
            claims_made: 0,
            alarm: Alarm::new(alarm.now),
        };
        self.end_old_claims(&mut pass);
        self.make_claims(&mut pass);
        pass.evict_guests();
        self.wake_at = pass.alarm.next;
        if let Some(time) = self.wake_at {
            alarm.set(time);
        }
        pass.preemptions
    }

    /// Keeps only the claims that may still be met. A pending claim also ends at its `ripe_at`, when it loses a
    /// victim, or when another task has become idle, and `make_claims` then makes it anew.
    fn end_old_claims(&mut self, pass: &mut Pass) {
        let queue = pass.snapshot.queue;
        self.losses.retain(|key, _| queue.get(key).is_some());
        for key in pass.kept_room.claims.steps() {
            let claims = pass.kept_room.claims.take(&key);
            let Some(step) = queue.get(&key) else { continue };
            let mut has_lost_room = false;
            for claim in claims.into_iter().take(step.count as usize) {
                let is_for_this_demand = claim.task_count == step.demand.task_count()
                    && claim.kept.values().copied().sum::<Amounts>() == step.demand.total_need();
                let is_kept = match &claim.state {
                    _ if !is_for_this_demand => false,
                    ClaimState::Pending { ripe_at, victims } => {
                        !pass.alarm.due_by_wall(*ripe_at)
                            && !pass.has_new_idle_task
                            && pass.holdings.rights_of(step).is_some_and(|rights| pass.pick_again(victims, rights))
                    }
                    ClaimState::Freeing { deadline } => {
                        let is_over = pass.alarm.due(*deadline);
                        // A step that is over its quota has not lost the room, since it could not have used it.
                        has_lost_room |= is_over && pass.snapshot.is_within_quota(step);
                        !is_over
                    }
                };
                if is_kept {
                    pass.holdings.add(step.namespace(), step.demand.total_need());
                    pass.kept_room.claims.add(&key, claim);
                }
            }
            if has_lost_room {
                self.losses.entry(key).or_default().add(pass.alarm.now.uptime);
            }
        }
    }

    fn make_claims(&mut self, pass: &mut Pass) {
        let shares = pass.snapshot.shares;
        // The first steps in the order get the first search for newly idle GPUs. The searches start over only once,
        // since the last steps would otherwise have none while task after task becomes idle.
        if pass.has_new_idle_task && !self.has_started_over && !self.fruitless.is_empty() {
            self.has_started_over = true;
            self.fruitless.clear();
        }
        let others = pass.steps_in_order().into_iter().filter(|step| !shares.is_urgent(&step.position));
        let mut fruitless_searches = 0;
        for step in order::urgent_steps(pass.snapshot).into_iter().chain(others) {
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
                self.up_to_date_at = None;
                return pass.alarm.set(pass.alarm.now.uptime + PASS_GAP);
            }
        }
        self.fruitless.clear();
        self.has_started_over = false;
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
    /// Any step may have idle GPUs, so they go by the shares. Steps that could otherwise stop a busy task go first.
    fn steps_in_order(&self) -> Vec<&'a QueuedStep> {
        if self.holdings.idle_tasks() == 0 {
            return self.snapshot.queue.steps().collect();
        }
        let mut steps = order::by_shares(self.snapshot);
        steps.sort_by_cached_key(|step| self.holdings.rights_of(step).is_none_or(|rights| rights.only_reclaims));
        steps
    }

    /// Picks the victims of a pending claim again. Picks none, and returns false, unless all can still be preempted.
    fn pick_again(&mut self, victims: &[(JobUid, u64)], rights: Rights) -> bool {
        let occupancy = self.snapshot.occupancy;
        let found: Option<Vec<Victim>> =
            victims.iter().map(|(job, launch)| rights.victim(occupancy.find(job, *launch)?, true)).collect();
        let Some(found) = found else { return false };
        for victim in &found {
            self.holdings.pick(victim);
        }
        true
    }

    /// Returns false if the step needs room and none could be claimed.
    fn claim_room_for(&mut self, step: &'a QueuedStep) -> bool {
        while self.kept_room.claims.of(&step.key).len() < step.count as usize
            && self.claims_made < CLAIMS_PER_PASS
            && let Some(rights) = self.holdings.rights_of(step)
        {
            let search = RoomSearch {
                snapshot: self.snapshot,
                kept_room: self.kept_room,
                holdings: &self.holdings,
                rights,
                urgent_steps: &self.urgent_steps,
            };
            let is_worth_claiming = |room: &Clearance| {
                // A step that may only reclaim has no right to other room. A step with only a higher priority claims no
                // room that is already free, since the queue's order favours it.
                if rights.only_reclaims {
                    room.takes_idle_gpus()
                } else {
                    room.grace.is_some() || rights.reach_other_namespaces()
                }
            };
            match search.run().filter(is_worth_claiming) {
                Some(room) => self.claim(room, rights),
                None => return !self.kept_room.claims.of(&step.key).is_empty(),
            }
        }
        true
    }

    fn claim(&mut self, room: Clearance<'a>, rights: Rights<'a>) {
        let step = rights.step;
        let ripe_at = room.ripe_at(self.snapshot);
        let is_ripe = self.alarm.due_by_wall(ripe_at);
        for victim in &room.victims {
            let held = self.holdings.of(victim.namespace());
            if is_ripe && let Some(cause) = rights.cause_against(victim, held, self.snapshot.shares) {
                self.preemptions.push(victim.preemption(cause));
            }
            self.holdings.pick(victim);
        }
        let state = if is_ripe {
            let deadline = self.alarm.now.uptime + room.grace.unwrap_or_default() + OFFER_TIME;
            self.alarm.set(deadline);
            ClaimState::Freeing { deadline }
        } else {
            let victims = room.victims.iter().map(|victim| (victim.job.position.uid.clone(), victim.tasks[0].launch));
            ClaimState::Pending { ripe_at, victims: victims.collect() }
        };
        self.holdings.add(step.namespace(), step.demand.total_need());
        let kept = room.needs.into_iter().map(|(agent_id, need)| (agent_id.clone(), need)).collect();
        self.kept_room.claims.add(&step.key, Claim { kept, task_count: step.demand.task_count(), state });
        self.claims_made += 1;
    }

    fn evict_guests(&mut self) {
        let KeptRoom { claims, reservations, .. } = &*self.kept_room;
        for position in reservations.positions() {
            if let Some(step) = reservations.step_at(&position, self.snapshot.queue)
                && claims.of(&step.key).is_empty()
            {
                let due = eviction::due(step, reservations, self.snapshot, &mut self.holdings, &mut self.alarm);
                self.preemptions.extend(due);
            }
        }
    }
}
