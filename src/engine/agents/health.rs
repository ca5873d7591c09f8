//! Quarantines bad agents. A failure counts against an agent only if the same work then succeeds on another agent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::interface::{BadAgents, Evidence, Finding, Work};
use gpujob_core::engine_io::{Effect, Notice};
use gpujob_core::model::history::{Quarantine, Quarantines};
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::time::{Alarm, Moment, Now, Uptime, hours};

/// An agent is quarantined after failing this many different steps or indexes in a row. Fewer may be chance.
const STRIKES: usize = 3;
/// At most one agent in this many is quarantined, but one always may be.
const QUARANTINED_SHARE: usize = 10;
/// An agent's failures are forgotten this long after its latest failure.
const MEMORY: Duration = hours(6);
const MAX_FAILURES_PER_AGENT: usize = 64;

pub struct AgentHealth {
    /// How long a quarantine lasts. `None` turns quarantines and suspicion off.
    duration: Option<Duration>,
    /// Only the agents whose last task failed.
    records: BTreeMap<AgentId, Record>,
    quarantines: Quarantines,
    /// When `review` must next work out the bad agents.
    next_review: Option<Uptime>,
}

struct Record {
    failures: Vec<Failure>,
    last_failure: Uptime,
    host: String,
}

struct Failure {
    work: Work,
    has_spent_retry: bool,
    has_succeeded_elsewhere: bool,
}

/// A retry that a job should get back.
pub struct Refund {
    pub work: Work,
    pub host: String,
}

impl Record {
    fn count_work(&self, test: impl Fn(&Failure) -> bool) -> usize {
        self.failures.iter().filter(|failure| test(failure)).map(|failure| &failure.work).collect::<BTreeSet<_>>().len()
    }
}

impl AgentHealth {
    pub fn new(duration: Option<Duration>) -> Self {
        Self { duration, records: BTreeMap::new(), quarantines: Quarantines::new(), next_review: None }
    }

    pub fn quarantines(&self) -> &Quarantines {
        &self.quarantines
    }

    /// Takes over an earlier leader's quarantines. Each is cut to this leader's duration, since the earlier leader's
    /// clock or flags may have differed.
    pub fn adopt(&mut self, stored: &Quarantines, now: Now) {
        let Some(duration) = self.duration else { return };
        for (agent_id, quarantine) in stored {
            let until = quarantine.until().min(now.wall + duration);
            self.quarantines.entry(agent_id.clone()).or_insert(Quarantine { until: until.0 / 1000 });
        }
        self.changed(now);
    }

    pub fn take_in(&mut self, evidence: Evidence, agents: usize, effects: &mut Vec<Effect>, now: Now) -> Vec<Refund> {
        let Some(duration) = self.duration else { return Vec::new() };
        let Finding::Failed { has_spent_retry } = evidence.finding else {
            if self.records.remove(&evidence.agent_id).is_some() {
                self.changed(now);
            }
            if evidence.finding == Finding::RankSucceeded {
                return Vec::new();
            }
            let mut refunds = Vec::new();
            for agent_id in self.convicted_by(&evidence.work) {
                if self.quarantines.len() < (agents / QUARANTINED_SHARE).max(1) {
                    refunds.extend(self.quarantine(agent_id, &evidence.work, now.wall + duration, effects));
                    self.changed(now);
                }
            }
            return refunds;
        };
        let Evidence { agent_id, host, launched, work, .. } = evidence;
        if let Some(quarantine) = self.quarantines.get(&agent_id) {
            // Refund only tasks that were launched before the quarantine. Work that fits no other agent is still
            // launched here, and refunds would retry that work for ever.
            let was_launched_before = launched + duration <= quarantine.until();
            return if has_spent_retry && was_launched_before { vec![Refund { work, host }] } else { Vec::new() };
        }
        let blank = Record { failures: Vec::new(), last_failure: now.uptime, host };
        let record = self.records.entry(agent_id).or_insert(blank);
        record.last_failure = now.uptime;
        if record.failures.len() == MAX_FAILURES_PER_AGENT {
            record.failures.remove(0);
        }
        record.failures.push(Failure { work, has_spent_retry, has_succeeded_elsewhere: false });
        self.changed(now);
        Vec::new()
    }

    /// Notes a success, and returns the agents that have now failed `STRIKES` pieces of work that succeeded elsewhere.
    fn convicted_by(&mut self, work: &Work) -> Vec<AgentId> {
        let mut convicted = Vec::new();
        for (agent_id, record) in &mut self.records {
            let mut has_failed_it = false;
            for failure in record.failures.iter_mut().filter(|failure| failure.work == *work) {
                failure.has_succeeded_elsewhere = true;
                has_failed_it = true;
            }
            if has_failed_it && record.count_work(|failure| failure.has_succeeded_elsewhere) >= STRIKES {
                convicted.push(agent_id.clone());
            }
        }
        convicted
    }

    fn quarantine(&mut self, agent_id: AgentId, proof: &Work, until: Moment, effects: &mut Vec<Effect>) -> Vec<Refund> {
        let Some(Record { failures, host, .. }) = self.records.remove(&agent_id) else { return Vec::new() };
        let message = format!(
            "agent {host} is quarantined until {}: it failed {} attempts in a row, and that work succeeds elsewhere",
            until.stamp().0,
            failures.len()
        );
        effects.push(Effect::Warn(format!("{message} (its id is {agent_id})")));
        let notice = Notice { warning: true, reason: "AgentQuarantined".into(), message };
        effects.push(Effect::Notify { job: proof.job.clone(), notice });
        self.quarantines.insert(agent_id, Quarantine { until: until.0 / 1000 });
        let spent = failures.into_iter().filter(|failure| failure.has_spent_retry);
        spent.map(|failure| Refund { work: failure.work, host: host.clone() }).collect()
    }

    fn changed(&mut self, now: Now) {
        self.next_review = Some(now.uptime);
    }

    /// Drops expired failures and quarantines. Returns the bad agents if they may have changed since the last call.
    pub fn review(&mut self, alarm: &mut Alarm) -> Option<BadAgents> {
        if !alarm.due(self.next_review?) {
            return None;
        }
        let mut expiries = Alarm::new(alarm.now);
        self.records.retain(|_, record| !expiries.due(record.last_failure + MEMORY));
        self.quarantines.retain(|_, quarantine| !expiries.due_by_wall(quarantine.until()));
        self.next_review = expiries.next;
        if let Some(time) = self.next_review {
            alarm.set(time);
        }
        let suspects = self.records.iter().filter(|(_, record)| record.count_work(|_| true) >= STRIKES);
        Some(BadAgents {
            quarantined: self.quarantines.keys().cloned().collect(),
            suspect: suspects.map(|(agent_id, _)| agent_id.clone()).collect(),
        })
    }
}
