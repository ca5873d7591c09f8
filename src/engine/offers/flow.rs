//! Turns the flow of offers on and off with REVIVE and SUPPRESS, so that other frameworks get what is not needed here.

use std::time::Duration;

use crate::config::DECLINE_FILTER;
use gpujob_core::engine_io::Call;
use gpujob_core::model::agent::ByAgent;
use gpujob_core::model::offer::Offer;
use gpujob_core::model::time::{Alarm, Uptime, backoff, seconds};

/// The least average time between two REVIVE calls, on all but a small cluster.
const REVIVE_GAP: Duration = seconds(1);
/// A revive costs the master an offer from every agent, so a small cluster can afford one after this time for each agent.
const REVIVE_GAP_PER_AGENT: Duration = Duration::from_millis(20);
const SHORTEST_REVIVE_GAP: Duration = Duration::from_millis(50);
/// This many revives may be sent at once, so that a job's next step need not wait for `REVIVE_GAP`.
const REVIVE_BURST: u32 = 3;
/// Offers keep flowing for this long after the last need. A trickle of jobs would otherwise cost two calls each.
const LINGER: Duration = seconds(2);
/// No revive is sent for this long after a DESTROY, because the master replies before it has destroyed the volume.
const PAUSE_AFTER_DESTROY: Duration = Duration::from_millis(250);
/// A revive that brings no offer may have been lost, and is repeated with a backoff.
const FIRST_REPEAT: Duration = seconds(2);
const MAX_REPEAT: Duration = seconds(60);
/// The flow is revived again if no offer has come for this long.
const LONGEST_SILENCE: Duration = seconds(20);

/// Replaced at each new connection to Mesos.
#[derive(Default)]
pub struct OfferFlow {
    is_suppressed: bool,
    paused_until: Uptime,
    /// The resources declined on each agent. Mesos withholds them until the filter expires, or until a revive.
    filters: ByAgent<Filter>,
    /// No further revive is wanted. This starts as `false`, because filters outlive a connection.
    is_revive_done: bool,
    last_revive: Option<Uptime>,
    /// Token bucket for REVIVE calls: the time at which it is full again.
    bucket_full_at: Uptime,
    /// The time in which the bucket gains a token. It is `REVIVE_GAP` until a task has ended.
    token_period: Option<Duration>,
    revives_since_offer: u32,
    last_offer: Uptime,
    tasks_ended_since_offer: usize,
    idle_since: Option<Uptime>,
}

struct Filter {
    declined: Box<Offer>,
    until: Uptime,
}

impl OfferFlow {
    pub fn offered(&mut self, offer: &Offer, now: Uptime) {
        self.last_offer = now;
        self.revives_since_offer = 0;
        self.tasks_ended_since_offer = 0;
        if let Some(filters) = self.filters.get_mut(&offer.agent_id) {
            filters.retain(|filter| filter.declined.role != offer.role);
        }
    }

    /// Notes the rest of an offer that was answered with `DECLINE_FILTER`.
    pub fn declined(&mut self, left: Box<Offer>, now: Uptime) {
        let filters = self.filters.entry(left.agent_id.clone()).or_default();
        filters.retain(|filter| filter.declined.role != left.role);
        filters.push(Filter { declined: left, until: now + DECLINE_FILTER });
    }

    /// Revives once as many tasks have ended without an offer as there are agents. A revive gets freed resources
    /// offered before the master's next allocation, but it costs an offer from every agent.
    pub fn task_ended(&mut self, agent_count: usize) {
        let for_all_agents = REVIVE_GAP_PER_AGENT.saturating_mul(agent_count.try_into().unwrap_or(u32::MAX));
        self.token_period = Some(for_all_agents.clamp(SHORTEST_REVIVE_GAP, REVIVE_GAP));
        self.tasks_ended_since_offer += 1;
        if self.tasks_ended_since_offer >= agent_count {
            self.tasks_ended_since_offer = 0;
            self.is_revive_done = false;
        }
    }

    pub fn revive_soon(&mut self) {
        self.is_revive_done = false;
    }

    /// Revives only if a filter is withholding something that is wanted.
    pub fn revive_if_withheld(&mut self, is_wanted: impl Fn(&Offer) -> bool, now: Uptime) {
        let withholds_it = |filter: &Filter| filter.until > now && is_wanted(&filter.declined);
        if self.is_revive_done && self.filters.values().flatten().any(withholds_it) {
            self.revive_soon();
        }
    }

    /// Returns the SUPPRESS that must precede a DESTROY. The master aborts if its allocator offers a shared volume
    /// again while that volume is being destroyed.
    pub fn pause_for_destroy(&mut self, now: Uptime) -> Option<Call> {
        self.paused_until = now + PAUSE_AFTER_DESTROY;
        self.suppress()
    }

    pub fn next_call(&mut self, needs_offers: bool, alarm: &mut Alarm) -> Option<Call> {
        if !needs_offers {
            let idle_since = *self.idle_since.get_or_insert(alarm.now.uptime);
            if self.is_suppressed || !alarm.due(idle_since + LINGER) {
                return None;
            }
            return self.suppress();
        }
        self.idle_since = None;
        if !alarm.due(self.paused_until) || !self.is_revive_due(alarm) {
            return None;
        }
        Some(self.revive(alarm))
    }

    fn suppress(&mut self) -> Option<Call> {
        if self.is_suppressed {
            return None;
        }
        self.is_suppressed = true;
        Some(Call::Suppress)
    }

    fn is_revive_due(&self, alarm: &mut Alarm) -> bool {
        let gap = if self.is_suppressed || !self.is_revive_done {
            if self.revives_since_offer == 0 { Duration::ZERO } else { REVIVE_GAP }
        } else if self.revives_since_offer > 0 {
            backoff(FIRST_REPEAT, self.revives_since_offer - 1, MAX_REPEAT)
        } else if alarm.due(self.last_offer + LONGEST_SILENCE) {
            // Revive again after a long silence. The last revive may have been lost even though an offer followed it,
            // since that offer may date from before the suppress.
            REVIVE_GAP
        } else {
            return false;
        };
        let next_token = self.bucket_full_at - self.token_period.unwrap_or(REVIVE_GAP) * (REVIVE_BURST - 1);
        self.last_revive.is_none_or(|last| alarm.due((last + gap).max(next_token)))
    }

    fn revive(&mut self, alarm: &mut Alarm) -> Call {
        self.revives_since_offer = if self.is_suppressed { 1 } else { self.revives_since_offer.saturating_add(1) };
        self.is_suppressed = false;
        self.is_revive_done = true;
        self.filters.clear();
        self.last_revive = Some(alarm.now.uptime);
        self.bucket_full_at = self.bucket_full_at.max(alarm.now.uptime) + self.token_period.unwrap_or(REVIVE_GAP);
        alarm.set(alarm.now.uptime + FIRST_REPEAT);
        Call::Revive
    }
}
