//! Decides when to list the agents, and when to sample the memory of their tasks.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::config::FIRST_EXPLANATION;
use gpujob_core::engine_io::Effect;
use gpujob_core::model::time::{Alarm, Uptime, seconds};

const BUSY_PERIOD: Duration = seconds(5);
/// Agents are also listed while nothing waits, to find leaked volumes without any offers.
const IDLE_PERIOD: Duration = seconds(300);

/// Lists the agents through Mesos's operator API. Offers show only what is free, and the list also shows what is in use.
#[derive(Default)]
pub struct AgentPoll {
    last: Option<Uptime>,
    /// When an extra list is due, ahead of the periodic one.
    wanted_at: Option<Uptime>,
    is_in_flight: bool,
    has_been_answered: bool,
}

impl AgentPoll {
    /// Makes a list due at once, for a new connection.
    pub fn restart(&mut self) {
        self.last = None;
    }

    pub fn request(&mut self, now: Uptime) {
        self.wanted_at.get_or_insert(now + FIRST_EXPLANATION);
    }

    /// Also called when the listing has failed.
    pub fn answered(&mut self) {
        self.is_in_flight = false;
        self.has_been_answered = true;
    }

    pub fn has_been_answered(&self) -> bool {
        self.has_been_answered
    }

    /// `is_busy` says that a step or a released volume waits for an agent.
    pub fn advance(&mut self, is_busy: bool, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        if !is_busy {
            self.wanted_at = None;
        }
        let period = if is_busy { BUSY_PERIOD } else { IDLE_PERIOD };
        let periodic = self.last.map_or(alarm.now.uptime, |last| last + period);
        let next = self.wanted_at.map_or(periodic, |wanted| wanted.min(periodic));
        if self.is_in_flight || !alarm.due(next) {
            return;
        }
        self.last = Some(alarm.now.uptime);
        self.wanted_at = None;
        self.is_in_flight = true;
        effects.push(Effect::ListAgents);
    }
}

/// Samples the memory of running tasks, because Mesos does not record a task's peak.
pub struct MemoryPoll {
    /// `None` turns sampling off.
    period: Option<Duration>,
    state: Sampling,
}

enum Sampling {
    /// No task was running when a sample was last due.
    Idle,
    DueAt(Uptime),
    InFlight,
}

impl MemoryPoll {
    pub fn new(period: Option<Duration>) -> Self {
        Self { period, state: Sampling::Idle }
    }

    /// Starts sampling, unless it is under way. Called when a job has a live task.
    pub fn request(&mut self, now: Uptime) {
        if let (Sampling::Idle, Some(period)) = (&self.state, self.period) {
            self.state = Sampling::DueAt(now + period);
        }
    }

    /// `busy_agents` returns the addresses of the agents that have running tasks.
    pub fn advance(
        &mut self,
        busy_agents: impl Fn() -> BTreeSet<String>,
        effects: &mut Vec<Effect>,
        alarm: &mut Alarm,
    ) {
        if !matches!(self.state, Sampling::DueAt(at) if alarm.due(at)) {
            return;
        }
        let agent_addresses = busy_agents();
        if agent_addresses.is_empty() {
            self.state = Sampling::Idle;
        } else {
            self.state = Sampling::InFlight;
            effects.push(Effect::SampleMemory { agent_addresses });
        }
    }

    pub fn answered(&mut self, now: Uptime) {
        self.state = Sampling::Idle;
        self.request(now);
    }
}
