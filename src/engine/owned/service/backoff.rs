//! The pause before a replica that has ended is replaced.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::replica::Replica;
use gpujob_core::api::Restarts;
use gpujob_core::model::ids::JobUid;
use gpujob_core::model::time::{Alarm, backoff, seconds};

const FIRST_PAUSE: Duration = seconds(2);
const LONGEST_PAUSE: Duration = seconds(300);
/// A replica that has been ready for this long counts as healthy, and its pause is reset to `FIRST_PAUSE`.
const HEALTHY_AFTER: Duration = seconds(60);
/// Messages are cut to this length, so that those of a thousand replicas fit in one status.
const MESSAGE_CHARACTERS: usize = 300;

pub struct Backoff {
    /// Keyed by job name, because a replacement takes the name of the job that it replaces.
    by_name: BTreeMap<String, Restarts>,
    /// The ended jobs that have been counted, and are not gone yet.
    replaced: BTreeSet<JobUid>,
}

impl Backoff {
    pub fn new(stored: &[Restarts]) -> Self {
        let by_name = stored.iter().map(|restarts| (restarts.job.clone(), restarts.clone())).collect();
        Self { by_name, replaced: BTreeSet::new() }
    }

    pub fn all(&self) -> impl Iterator<Item = &Restarts> {
        self.by_name.values()
    }

    pub fn restarts_of(&self, name: &str) -> Option<&Restarts> {
        self.by_name.get(name)
    }

    /// How often replicas of this name have ended without being healthy in between.
    pub fn ends_in_a_row(&self, replica: &Replica) -> u32 {
        let has_uncounted_end = replica.ended().is_some() && !self.replaced.contains(&replica.job.id.uid);
        self.restarts_of(replica.name()).map_or(0, |restarts| restarts.count).saturating_add(has_uncounted_end.into())
    }

    pub fn pause_of(&self, replica: &Replica) -> Duration {
        backoff(FIRST_PAUSE, self.ends_in_a_row(replica).saturating_sub(1), LONGEST_PAUSE)
    }

    /// Returns true, once, when the pause after the replica's end is over.
    pub fn is_due(&mut self, replica: &Replica, alarm: &mut Alarm) -> bool {
        let Some(ended) = replica.ended() else { return false };
        if self.replaced.contains(&replica.job.id.uid) || !alarm.due_by_wall(ended + self.pause_of(replica)) {
            return false;
        }
        let restarts = Restarts {
            job: replica.name().into(),
            count: self.ends_in_a_row(replica),
            message: replica.message().chars().take(MESSAGE_CHARACTERS).collect(),
        };
        self.by_name.insert(replica.name().into(), restarts);
        self.replaced.insert(replica.job.id.uid.clone());
        true
    }

    /// Forgets the replicas that have been healthy, and those whose names are not `in_use`.
    pub fn forget(&mut self, replicas: &[Replica], in_use: impl Fn(&str) -> bool, alarm: &mut Alarm) {
        for replica in replicas {
            if let Some(since) = replica.ready_since
                && self.by_name.contains_key(replica.name())
                && alarm.due_by_wall(since + HEALTHY_AFTER)
            {
                self.by_name.remove(replica.name());
            }
        }
        self.by_name.retain(|name, _| in_use(name));
        let existing: BTreeSet<&JobUid> = replicas.iter().map(|replica| &replica.job.id.uid).collect();
        self.replaced.retain(|uid| existing.contains(uid));
    }
}
