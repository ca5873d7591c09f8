//! Whether a task without a job is an orphan, or belongs to a namespace that is no longer watched.
//!
//! A task's id names only its job's UID. The namespace is in the task's name, which has to be fetched from the master.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpujob_core::engine_io::Effect;
use gpujob_core::model::ids::JobUid;
use gpujob_core::model::time::{Alarm, Uptime, seconds};

/// The master's list of tasks can be large, so it is fetched no more often than this.
const LIST_PERIOD: Duration = seconds(10);
const UNKNOWN_NAMESPACE: &str = "tasks without a job are left running, because the master's GET_TASKS does not show \
    whether their namespace is watched; let this controller view its tasks, or kill them by hand";
const CANNOT_LIST: &str = "tasks without a job are left running until the master's GET_TASKS works and shows whether \
    their namespace is watched";

pub struct Scope {
    /// If this is empty, all namespaces are watched.
    watched: Vec<String>,
    /// The namespace of each job that had a task in the last list.
    namespaces: BTreeMap<JobUid, String>,
    /// The jobs whose namespace the next list has to show.
    in_doubt: BTreeSet<JobUid>,
    next_list: Uptime,
    warnings_given: BTreeSet<String>,
}

impl Scope {
    pub fn new(watched: Vec<String>) -> Self {
        Self {
            watched,
            namespaces: BTreeMap::new(),
            in_doubt: BTreeSet::new(),
            next_list: Uptime::default(),
            warnings_given: BTreeSet::new(),
        }
    }

    /// Whether the job's namespace is watched, so that a missing job is really gone. If the namespace is not known,
    /// this returns false and has the master's tasks listed.
    pub fn covers(&mut self, uid: &str, effects: &mut Vec<Effect>) -> bool {
        if self.watched.is_empty() {
            return true;
        }
        let Some(namespace) = self.namespaces.get(uid) else {
            self.in_doubt.insert(uid.into());
            return false;
        };
        if self.watched.contains(namespace) {
            return true;
        }
        let warning = format!(
            "namespace {namespace} has tasks and is not watched; they are left running, and their results wait until \
             it is in --watch-namespace again"
        );
        self.warn_once(warning, effects);
        false
    }

    pub fn list_tasks(&mut self, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        if !self.in_doubt.is_empty() && alarm.tick(&mut self.next_list, LIST_PERIOD) {
            effects.push(Effect::ListTasks);
        }
    }

    /// Returns whether the list shows any job in `in_doubt` to be gone, so that its tasks are orphans.
    pub fn tasks_listed(
        &mut self,
        namespaces: Result<BTreeMap<JobUid, String>, String>,
        effects: &mut Vec<Effect>,
    ) -> bool {
        match namespaces {
            Ok(namespaces) => self.namespaces = namespaces,
            Err(why) => {
                // The next update for such a task asks for the list again. Warn only once, since the error's text can
                // vary.
                self.in_doubt.clear();
                if self.warnings_given.insert(CANNOT_LIST.into()) {
                    effects.push(Effect::Warn(format!("{CANNOT_LIST}: {why}")));
                }
                return false;
            }
        }
        let mut has_orphans = false;
        for uid in std::mem::take(&mut self.in_doubt) {
            if self.namespaces.contains_key(&uid) {
                has_orphans |= self.covers(&uid, effects);
            } else {
                self.warn_once(UNKNOWN_NAMESPACE.into(), effects);
            }
        }
        has_orphans
    }

    fn warn_once(&mut self, warning: String, effects: &mut Vec<Effect>) {
        if self.warnings_given.insert(warning.clone()) {
            effects.push(Effect::Warn(warning));
        }
    }
}
