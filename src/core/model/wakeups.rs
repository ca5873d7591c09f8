//! One timer for each key, so that the engine visits only the keys that are due.

use std::collections::{BTreeMap, BTreeSet};

use super::time::{Alarm, Uptime};

pub struct Wakeups<K> {
    by_time: BTreeSet<(Uptime, K)>,
    by_key: BTreeMap<K, Uptime>,
}

impl<K> Default for Wakeups<K> {
    fn default() -> Self {
        Self { by_time: BTreeSet::new(), by_key: BTreeMap::new() }
    }
}

impl<K: Ord + Clone> Wakeups<K> {
    /// Replaces the key's timer.
    pub fn set(&mut self, key: &K, at: Option<Uptime>) {
        self.cancel(key);
        if let Some(at) = at {
            self.by_time.insert((at, key.clone()));
            self.by_key.insert(key.clone(), at);
        }
    }

    /// Sets the key's timer, unless it is already set for an earlier time.
    pub fn set_at_latest(&mut self, key: &K, at: Uptime) {
        if self.by_key.get(key).is_none_or(|earlier| *earlier > at) {
            self.set(key, Some(at));
        }
    }

    pub fn cancel(&mut self, key: &K) {
        if let Some((key, at)) = self.by_key.remove_entry(key) {
            self.by_time.remove(&(at, key));
        }
    }

    pub fn take_due(&mut self, now: Uptime) -> Vec<K> {
        let mut due = Vec::new();
        while self.by_time.first().is_some_and(|(at, _)| *at <= now)
            && let Some((_, key)) = self.by_time.pop_first()
        {
            self.by_key.remove(&key);
            due.push(key);
        }
        due
    }

    pub fn set_alarm(&self, alarm: &mut Alarm) {
        if let Some((at, _)) = self.by_time.first() {
            alarm.set(*at);
        }
    }
}
