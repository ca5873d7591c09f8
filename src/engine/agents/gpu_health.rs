//! Quarantines an agent's GPUs when a task reports that one of them is bad.
//!
//! A step can forge that report. So a report always binds the reporter's own namespace, and keeps other namespaces off
//! only a few agents.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::interface::BadGpuReport;
use gpujob_core::engine_io::{Effect, Notice};
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::gpu::GpuFault;
use gpujob_core::model::history::GpuQuarantine;
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::time::{Alarm, Moment, Now, Uptime, backoff, hours, seconds};

/// With quarantines off, a namespace still pauses this long, since its tasks would otherwise fail there without end.
const PAUSE_WITHOUT_QUARANTINES: Duration = seconds(300);
/// Another process's memory can go away by itself, so it is looked for again after at most this long.
const PAUSE_FOR_FOREIGN_MEMORY: Duration = seconds(300);
/// Each further report doubles a quarantine's length, up to this many times.
const MAX_DOUBLINGS: u32 = 3;
/// A quarantine is remembered this long after its end, so that the next one can be longer.
const MEMORY: Duration = hours(6);
/// The history has room for this many. A quarantine that a new leader lacks costs only a task that does not start.
const MAX_STORED: usize = 200;

pub struct GpuHealth {
    /// The length of a first quarantine. `None` means that quarantines are off.
    duration: Option<Duration>,
    /// By agent, then by the reporting namespace. This includes the quarantines that have lately ended.
    by_agent: BTreeMap<AgentId, BTreeMap<String, GpuQuarantine>>,
    /// The quarantines that had not ended at the last review.
    in_force: Vec<GpuQuarantine>,
    next_review: Option<Uptime>,
}

/// How many agents may be quarantined for all namespaces. In a cluster of one or two, that would be all or half of it.
fn most_for_all(gpu_agents: usize) -> usize {
    if gpu_agents <= 2 { 0 } else { (gpu_agents / 10).max(1) }
}

/// Rounds up, so that a quarantine never ends early.
fn unix_time(moment: Moment) -> i64 {
    moment.0.saturating_add(999) / 1000
}

impl GpuHealth {
    pub fn new(duration: Option<Duration>) -> Self {
        Self { duration, by_agent: BTreeMap::new(), in_force: Vec::new(), next_review: None }
    }

    pub fn in_force(&self) -> &[GpuQuarantine] {
        &self.in_force
    }

    /// Prefers the quarantines for all namespaces, and then those that end last.
    pub fn to_store(&self) -> Vec<GpuQuarantine> {
        let mut all: Vec<&GpuQuarantine> = self.all().collect();
        all.sort_by_key(|quarantine| Reverse((quarantine.is_for_all, quarantine.until)));
        all.into_iter().take(MAX_STORED).cloned().collect()
    }

    /// Takes over an earlier leader's quarantines.
    pub fn adopt(&mut self, stored: &[GpuQuarantine], now: Now) {
        for quarantine in stored {
            let is_for_all = quarantine.is_for_all && self.duration.is_some();
            let of_agent = self.by_agent.entry(quarantine.agent_id.clone()).or_default();
            of_agent.entry(quarantine.namespace.clone()).or_insert(GpuQuarantine { is_for_all, ..quarantine.clone() });
        }
        self.changed(now);
    }

    pub fn take_in(&mut self, report: BadGpuReport, gpu_agents: usize, effects: &mut Vec<Effect>, now: Now) {
        let BadGpuReport { job, agent_id, host, fault } = report;
        let repeats = match self.by_agent.get(&agent_id).and_then(|of_agent| of_agent.get(&job.namespace)) {
            // This task was launched before the quarantine began, so its report is no news.
            Some(earlier) if earlier.until() > now.wall => return,
            Some(earlier) => earlier.repeats.saturating_add(1),
            None => 0,
        };
        let mut length = self.length(repeats);
        if matches!(fault, GpuFault::ForeignMemory { .. }) {
            length = self.length(0).min(PAUSE_FOR_FOREIGN_MEMORY);
        }
        let quarantine = GpuQuarantine {
            is_for_all: self.may_be_for_all(&agent_id, gpu_agents, now.wall),
            agent_id,
            host,
            namespace: job.namespace.clone(),
            cause: fault.describe(),
            until: unix_time(now.wall + length),
            repeats,
        };
        let whom = if quarantine.is_for_all { String::new() } else { format!(" for namespace {}", job.namespace) };
        let message = format!(
            "the GPUs of agent {} are quarantined{whom} until {}: {}",
            quarantine.host,
            quarantine.until().stamp().0,
            quarantine.cause
        );
        effects.push(Effect::Warn(format!(
            "{message} (its id is {}, and {}/{} has reported this); cordon the agent, mend it and uncordon it",
            quarantine.agent_id, job.namespace, job.name
        )));
        self.by_agent.entry(quarantine.agent_id.clone()).or_default().insert(job.namespace.clone(), quarantine);
        let notice = Notice { warning: true, reason: "AgentQuarantined".into(), message };
        effects.push(Effect::Notify { job, notice });
        self.changed(now);
    }

    /// Forgets the reports about cordoned agents, so that an operator who has mended an agent can put it back at once.
    pub fn agents_listed(&mut self, agents: &[AgentReport], now: Now) {
        for agent in agents.iter().filter(|agent| agent.is_drained) {
            if self.by_agent.remove(&agent.agent_id).is_some() {
                self.changed(now);
            }
        }
    }

    /// Ends the quarantines that are over. Returns whether any quarantine may have changed since the last call.
    pub fn review(&mut self, alarm: &mut Alarm) -> bool {
        if !self.next_review.is_some_and(|time| alarm.due(time)) {
            return false;
        }
        let mut expiries = Alarm::new(alarm.now);
        let mut by_agent = std::mem::take(&mut self.by_agent);
        self.in_force.clear();
        for of_agent in by_agent.values_mut() {
            of_agent.retain(|_, quarantine| !expiries.due_by_wall(quarantine.until() + MEMORY));
            for quarantine in of_agent.values_mut() {
                // No more than a whole length is left, even if the clock was set or an earlier leader had other flags.
                quarantine.until = quarantine.until.min(unix_time(alarm.now.wall + self.length(quarantine.repeats)));
                if !expiries.due_by_wall(quarantine.until()) {
                    self.in_force.push(quarantine.clone());
                }
            }
        }
        by_agent.retain(|_, of_agent| !of_agent.is_empty());
        self.by_agent = by_agent;
        self.next_review = expiries.next;
        if let Some(time) = self.next_review {
            alarm.set(time);
        }
        true
    }

    fn all(&self) -> impl Iterator<Item = &GpuQuarantine> {
        self.by_agent.values().flat_map(BTreeMap::values)
    }

    fn length(&self, repeats: u32) -> Duration {
        backoff(self.duration.unwrap_or(PAUSE_WITHOUT_QUARANTINES), repeats.min(MAX_DOUBLINGS), Duration::MAX)
    }

    fn may_be_for_all(&self, agent_id: &AgentId, gpu_agents: usize, now: Moment) -> bool {
        let for_all = self.all().filter(|quarantine| quarantine.is_for_all && quarantine.until() > now);
        let mut agents: BTreeSet<&AgentId> = for_all.map(|quarantine| &quarantine.agent_id).collect();
        agents.insert(agent_id);
        self.duration.is_some() && agents.len() <= most_for_all(gpu_agents)
    }

    fn changed(&mut self, now: Now) {
        self.next_review = Some(now.uptime);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpujob_core::model::ids::JobRef;

    fn at(second: i64) -> Now {
        Now { uptime: Uptime(second * 1000), wall: Moment(second * 1000) }
    }

    /// Returns how many Events the report has caused.
    fn report(health: &mut GpuHealth, namespace: &str, agent: usize, gpu_agents: usize, second: i64) -> usize {
        let report = BadGpuReport {
            job: JobRef { namespace: namespace.into(), ..JobRef::default() },
            agent_id: agent.to_string().into(),
            host: "host".into(),
            fault: GpuFault::Missing { address: String::new() },
        };
        let mut effects = Vec::new();
        health.review(&mut Alarm::new(at(second)));
        health.take_in(report, gpu_agents, &mut effects, at(second));
        health.review(&mut Alarm::new(at(second)));
        effects.iter().filter(|effect| matches!(effect, Effect::Notify { .. })).count()
    }

    #[test]
    fn reports_bind_their_own_namespace_everywhere_and_others_on_few_agents() {
        let on = Some(seconds(100));
        for (duration, agents, for_all) in
            [(on, 1, 0), (on, 2, 0), (on, 3, 1), (on, 19, 1), (on, 300, 30), (None, 30, 0)]
        {
            let mut health = GpuHealth::new(duration);
            for agent in 0..agents {
                report(&mut health, "forger", agent, agents, 0);
            }
            let stored = health.to_store();
            assert_eq!((health.in_force().len(), stored.len()), (agents, agents.min(MAX_STORED)));
            assert_eq!(stored.iter().filter(|quarantine| quarantine.is_for_all).count(), for_all, "{agents} agents");
        }
    }

    #[test]
    fn a_gpu_that_stays_bad_is_tried_less_and_less_often() {
        let mut health = GpuHealth::new(Some(seconds(100)));
        for (second, events, until) in [
            (0, 1, 100),
            (99, 0, 100),
            (100, 1, 300),
            (300, 1, 700),
            (700, 1, 1500),
            (1500, 1, 2300),
            (30_000, 1, 30_100),
        ] {
            assert_eq!(report(&mut health, "a", 0, 1, second), events, "at {second}");
            assert_eq!(health.in_force()[0].until, until, "at {second}");
        }
    }

    #[test]
    fn a_gpu_with_another_processs_memory_is_tried_every_five_minutes() {
        let mut health = GpuHealth::new(Some(hours(1)));
        for second in [0, 300, 600] {
            let fault = GpuFault::ForeignMemory { address: String::new(), mebibytes: 9000 };
            let report = BadGpuReport { job: JobRef::default(), agent_id: "a".into(), host: "host".into(), fault };
            health.take_in(report, 1, &mut Vec::new(), at(second));
            health.review(&mut Alarm::new(at(second)));
            assert_eq!(health.in_force()[0].until, second + 300);
        }
    }

    #[test]
    fn a_new_leader_holds_stored_quarantines_to_its_own_flags() {
        let stored = GpuQuarantine { until: i64::MAX, repeats: u32::MAX, is_for_all: true, ..GpuQuarantine::default() };
        for (duration, until, is_for_all) in [(Some(seconds(100)), 800, true), (None, 2400, false)] {
            let mut health = GpuHealth::new(duration);
            health.adopt(std::slice::from_ref(&stored), at(0));
            assert!(health.review(&mut Alarm::new(at(0))));
            assert_eq!(health.in_force(), [GpuQuarantine { until, is_for_all, ..stored.clone() }]);
        }
    }
}
