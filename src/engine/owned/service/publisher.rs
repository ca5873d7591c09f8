//! Knows what Kubernetes has been told of one service's endpoints, and has one request under way at a time.

use std::time::Duration;

use gpujob_core::engine_io::Effect;
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::publication::{Publication, Slice};
use gpujob_core::model::time::{Alarm, Uptime, seconds};

/// An unchanged publication is repeated this often, to undo changes by others: nothing watches the Service and its
/// EndpointSlices.
const RESYNC_PERIOD: Duration = seconds(60);
const RETRY_PERIOD: Duration = seconds(2);
/// A failure is reported only if it lasts for this long.
const PATIENCE: Duration = seconds(3);

#[derive(Default)]
pub struct Publisher {
    /// The last successful publication.
    confirmed: Option<Publication>,
    in_flight: Option<Publication>,
    failure: Option<Failure>,
    last_answer: Uptime,
}

struct Failure {
    why: String,
    since: Uptime,
}

impl Publisher {
    pub fn publish(&mut self, service: &JobRef, wanted: Publication, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        if self.in_flight.is_some() {
            return;
        }
        let is_due = if self.failure.is_some() {
            alarm.due(self.last_answer + RETRY_PERIOD)
        } else {
            self.confirmed.as_ref() != Some(&wanted) || alarm.due(self.last_answer + RESYNC_PERIOD)
        };
        if is_due {
            self.in_flight = Some(wanted.clone());
            effects.push(Effect::Publish { service: service.clone(), publication: wanted });
        }
    }

    pub fn answered(&mut self, result: Result<(), String>, now: Uptime) {
        let Some(sent) = self.in_flight.take() else { return };
        self.last_answer = now;
        match result {
            Ok(()) => {
                self.confirmed = Some(sent);
                self.failure = None;
            }
            Err(why) => {
                let since = self.failure.as_ref().map_or(now, |earlier| earlier.since);
                self.failure = Some(Failure { why, since });
            }
        }
    }

    /// Gives `None` until this leader has published anything.
    pub fn has_published(&self, name: &str, slice: &Slice) -> Option<bool> {
        Some(self.confirmed.as_ref()?.slices.get(name) == Some(slice))
    }

    /// Whether the replica is known to have no EndpointSlice. A failed request may have created one.
    pub fn has_withdrawn(&self, name: &str) -> bool {
        let lacks_it = |publication: &Publication| !publication.slices.contains_key(name);
        self.failure.is_none() && self.confirmed.as_ref().is_some_and(lacks_it) && self.in_flight.iter().all(lacks_it)
    }

    pub fn lasting_failure(&self) -> Option<&str> {
        let failure = self.failure.as_ref()?;
        (self.last_answer.since(failure.since) >= PATIENCE).then_some(&failure.why)
    }
}
