//! Polls the Secrets and ConfigMaps that steps wait for. A watch would need the right to list all of them.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::interface::{ReadTicket, Sighting};
use gpujob_core::model::references::ReferenceName;
use gpujob_core::model::time::{Alarm, Uptime, backoff, seconds};
use gpujob_core::model::wakeups::Wakeups;

const FIRST_PAUSE: Duration = seconds(2);
const MAX_PAUSE: Duration = seconds(30);

/// A namespace, and an object in it.
type Object = (String, ReferenceName);

#[derive(Default)]
pub struct Awaited {
    objects: BTreeMap<Object, Waiters>,
    next_polls: Wakeups<Object>,
}

#[derive(Default)]
struct Waiters {
    by_sighting: BTreeMap<Sighting, Vec<ReadTicket>>,
    /// How many polls there have been since the newest waiter was added.
    polls: u32,
}

impl Awaited {
    pub fn add(&mut self, object: Object, seen: Sighting, ticket: ReadTicket, now: Uptime) {
        self.next_polls.set_at_latest(&object, now + FIRST_PAUSE);
        let waiters = self.objects.entry(object).or_default();
        waiters.by_sighting.entry(seen).or_default().push(ticket);
        waiters.polls = 0;
    }

    /// Returns the objects to read now, and forgets those for which no job waits any more.
    pub fn take_due(&mut self, is_open: impl Fn(&ReadTicket) -> bool, alarm: &mut Alarm) -> Vec<Object> {
        let now = alarm.now.uptime;
        let mut due = Vec::new();
        for object in self.next_polls.take_due(now) {
            let Some(waiters) = self.objects.get_mut(&object) else { continue };
            for tickets in waiters.by_sighting.values_mut() {
                tickets.retain(&is_open);
            }
            if waiters.by_sighting.values().all(Vec::is_empty) {
                self.objects.remove(&object);
                continue;
            }
            waiters.polls = waiters.polls.saturating_add(1);
            self.next_polls.set(&object, Some(now + backoff(FIRST_PAUSE, waiters.polls, MAX_PAUSE)));
            due.push(object);
        }
        self.next_polls.set_alarm(alarm);
        due
    }

    /// Takes the requests that last saw the object in a state other than `sighting`.
    pub fn take_changed(&mut self, object: &Object, sighting: &Sighting) -> Vec<ReadTicket> {
        let Some(waiters) = self.objects.get_mut(object) else { return Vec::new() };
        waiters.by_sighting.extract_if(.., |seen, _| seen != sighting).flat_map(|(_, tickets)| tickets).collect()
    }
}
