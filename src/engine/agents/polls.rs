//! Decides when to list the agents.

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

    /// `is_busy` says that something, such as a step or a released volume, waits for news of an agent.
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
