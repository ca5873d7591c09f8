//! When to ask the agents how much memory their tasks use. Mesos keeps no peak, so that has to be sampled.

use std::time::Duration;

use gpujob_core::model::time::{Alarm, Uptime};

pub struct MemoryPoll {
    /// `None` turns sampling off.
    period: Option<Duration>,
    state: State,
}

enum State {
    /// No task was running at the last look.
    Idle,
    DueAt(Uptime),
    InFlight,
}

impl MemoryPoll {
    pub fn new(period: Option<Duration>) -> Self {
        Self { period, state: State::Idle }
    }

    /// Some job has a live task.
    pub fn request(&mut self, now: Uptime) {
        if let (State::Idle, Some(period)) = (&self.state, self.period) {
            self.state = State::DueAt(now + period);
        }
    }

    pub fn is_due(&self, alarm: &mut Alarm) -> bool {
        matches!(self.state, State::DueAt(at) if alarm.due(at))
    }

    pub fn started(&mut self) {
        self.state = State::InFlight;
    }

    pub fn stop(&mut self) {
        self.state = State::Idle;
    }

    pub fn answered(&mut self, now: Uptime) {
        self.stop();
        self.request(now);
    }
}
