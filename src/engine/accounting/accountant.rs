//! Counts the GPU time of tasks into the history, a ConfigMap, and decides when to load and store it.
//!
//! If the history cannot be read or written, counting goes on in memory. A launch waits for a write only if it is a
//! namespace's first use of a Unix user or an image (see `tenants`).

use std::collections::BTreeMap;
use std::time::Duration;

use crate::config::Scheduling;
use crate::interface::{GpuTime, IdleTime};
use gpujob_core::engine_io::{Effect, StoredHistory};
use gpujob_core::model::history::{FirstUses, GpuQuarantine, History, IdleUse, LeakedVolumes, Quarantines, Use};
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::time::{Alarm, Jump, Moment, Uptime, seconds};

/// Ended tasks are counted, and the history is written, at most this often.
const SHORTEST_GAP: Duration = seconds(10);
/// Running tasks are counted this often.
const PERIOD: Duration = seconds(60);
/// Bounds the ended tasks that wait to be counted, since no count runs until Mesos is first reached.
const MAX_UNCOUNTED: usize = 100_000;

#[derive(Default)]
pub struct Accountant {
    history: History,
    storage: Storage,
    /// The first try to load the history has ended, if only with an error.
    has_tried_loading: bool,
    has_loaded: bool,
    has_warned: bool,
    is_stored_behind: bool,
    /// A launch waits for the next write.
    is_write_awaited: bool,
    first_uses_sent: FirstUses,
    next_request: Uptime,
    uncounted: Vec<GpuTime>,
    /// The idle GPU seconds since the last count, by namespace and then by agent.
    uncounted_idle: BTreeMap<String, BTreeMap<AgentId, u64>>,
    last_count: Uptime,
}

#[derive(Default)]
enum Storage {
    /// The stored version is not known, so the history must be loaded before the next write.
    #[default]
    Unknown,
    InFlight,
    /// The stored resource version, or `None` if nothing is stored.
    At(Option<String>),
}

impl Accountant {
    pub fn history(&self) -> &History {
        &self.history
    }

    /// Returns whether the stored history has replaced the one in memory.
    pub fn loaded(&mut self, result: Result<StoredHistory, String>, effects: &mut Vec<Effect>, now: Uptime) -> bool {
        self.has_tried_loading = true;
        let stored = match result {
            Ok(stored) => stored,
            Err(why) => {
                self.failed(&why, effects, now);
                return false;
            }
        };
        // Adopt the stored history only at the first load, or if a later leader has written it. Otherwise the history
        // in memory is the newer one.
        let is_first = !self.has_loaded && stored.version.is_some();
        let is_adopted = is_first || stored.history.counted_until > self.history.counted_until;
        self.has_loaded = true;
        self.storage = Storage::At(stored.version);
        if is_adopted {
            self.history = *stored.history;
        } else {
            self.history.first_uses = stored.history.first_uses;
        }
        is_adopted
    }

    pub fn stored(&mut self, result: Result<String, String>, effects: &mut Vec<Effect>, now: Uptime) {
        match result {
            Ok(version) => {
                self.storage = Storage::At(Some(version));
                self.has_warned = false;
            }
            Err(why) => {
                self.is_stored_behind = true;
                self.failed(&why, effects, now);
            }
        }
    }

    fn failed(&mut self, why: &str, effects: &mut Vec<Effect>, now: Uptime) {
        self.storage = Storage::Unknown;
        self.next_request = now + SHORTEST_GAP;
        if !std::mem::replace(&mut self.has_warned, true) {
            effects.push(Effect::Warn(format!("past use is kept only in memory for now: {why}")));
        }
    }

    pub fn wall_clock_set(&mut self, jump: Jump) {
        if self.history.counted_until > 0 {
            self.history.counted_until = self.history.counted_until.saturating_add(jump.seconds);
        }
    }

    pub fn set_quarantines(&mut self, quarantines: &Quarantines) {
        if self.history.quarantines != *quarantines {
            self.history.quarantines = quarantines.clone();
            self.is_stored_behind = true;
        }
    }

    pub fn set_gpu_quarantines(&mut self, quarantines: Vec<GpuQuarantine>) {
        if self.history.gpu_quarantines != quarantines {
            self.history.gpu_quarantines = quarantines;
            self.is_stored_behind = true;
        }
    }

    pub fn set_first_uses(&mut self, uses: FirstUses) {
        self.history.first_uses = uses;
        self.is_stored_behind = true;
        self.is_write_awaited = true;
    }

    /// Which namespace first used each Unix user and image, as of the latest write.
    pub fn first_uses_sent(&self) -> &FirstUses {
        &self.first_uses_sent
    }

    pub fn set_leaked_volumes(&mut self, leaked: LeakedVolumes) {
        if self.history.leaked_volumes != leaked {
            self.history.leaked_volumes = leaked;
            self.is_stored_behind = true;
        }
    }

    pub fn tasks_ended(&mut self, ended: Vec<GpuTime>) {
        let room = MAX_UNCOUNTED.saturating_sub(self.uncounted.len());
        self.uncounted.extend(ended.into_iter().take(room));
    }

    pub fn add_idle_times(&mut self, times: Vec<IdleTime>) {
        for IdleTime { namespace, agent_id, gpu_seconds } in times {
            let sum = self.uncounted_idle.entry(namespace).or_default().entry(agent_id).or_default();
            *sum = sum.saturating_add(gpu_seconds);
        }
    }

    pub fn is_count_due(&self, are_gpus_held: bool, alarm: &mut Alarm) -> bool {
        if !self.has_tried_loading {
            return false;
        }
        if self.uncounted.is_empty() {
            are_gpus_held && alarm.due(self.last_count + PERIOD)
        } else {
            alarm.due(self.last_count + SHORTEST_GAP)
        }
    }

    pub fn count<'a>(
        &mut self,
        live: Vec<GpuTime>,
        model_of: impl Fn(&AgentId) -> &'a str,
        rules: Scheduling,
        alarm: &Alarm,
    ) {
        let ended = std::mem::take(&mut self.uncounted);
        let counted_until: Moment = self.history.counted_until();
        self.is_stored_behind |= !live.is_empty() || ended.iter().any(|time| time.until > counted_until);
        let uses = ended.iter().chain(&live).map(|time| Use {
            namespace: &time.namespace,
            model: model_of(&time.agent_id),
            gpus: time.gpus,
            from: time.from,
            until: time.until,
        });
        self.history.count(uses, alarm.now.wall, rules.share_half_life);

        let idle = std::mem::take(&mut self.uncounted_idle);
        self.is_stored_behind |= !idle.is_empty();
        let mut idle_uses = Vec::new();
        for (namespace, by_agent) in &idle {
            for (agent_id, &gpu_seconds) in by_agent {
                idle_uses.push(IdleUse { namespace, model: model_of(agent_id), gpu_seconds });
            }
        }
        self.history.count_idle(idle_uses.into_iter(), alarm.now.wall);
        self.history.rules = Some(rules.into());
        self.last_count = alarm.now.uptime;
    }

    pub fn load_or_store(&mut self, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        match &self.storage {
            Storage::Unknown if alarm.due(self.next_request) => effects.push(Effect::LoadHistory),
            Storage::At(version)
                if self.is_stored_behind && (self.is_write_awaited || alarm.due(self.next_request)) =>
            {
                self.is_write_awaited = false;
                self.first_uses_sent = self.history.first_uses.clone();
                let history = Box::new(self.history.clone());
                effects.push(Effect::StoreHistory(StoredHistory { version: version.clone(), history }));
                self.is_stored_behind = false;
                self.next_request = alarm.now.uptime + SHORTEST_GAP;
            }
            Storage::Unknown | Storage::At(_) | Storage::InFlight => return,
        }
        self.storage = Storage::InFlight;
    }
}
