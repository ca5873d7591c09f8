//! Holds the updates whose meaning only Mesos's stderr can tell, until that file has been read.
//!
//! Nothing is stored for this. The task stays live and its update unacknowledged, so a new leader hears of it again.

use super::log_tail;
use gpujob_core::api::JobStatus;
use gpujob_core::engine_io::{Effect, Update};
use gpujob_core::model::ids::{JobRef, TaskId};

/// Limits one job's reads, since all indexes of an array can fail to start at once.
const READS_AT_ONCE: usize = 32;

#[derive(Default)]
pub struct HeldEnds {
    /// In the order of their arrival. The first `reading` of them have a read on its way.
    updates: Vec<Update>,
    reading: usize,
}

impl HeldEnds {
    /// Does nothing for an update that the agent has repeated.
    pub fn hold(&mut self, update: &Update) {
        if self.updates.iter().all(|held| held.task.task_id != update.task.task_id) {
            self.updates.push(Update { report: None, ..update.clone() });
        }
    }

    pub fn start_reads(&mut self, job: &JobRef, status: &JobStatus, effects: &mut Vec<Effect>) {
        while self.reading < READS_AT_ONCE
            && let Some(update) = self.updates.get(self.reading)
        {
            if let Some(task) = status.live_task(&update.task.task_id) {
                effects.push(log_tail::read_effect(job, task, Default::default()));
                self.reading += 1;
            } else {
                self.updates.remove(self.reading);
            }
        }
    }

    /// Returns the update that has waited for this task's read, if any has.
    pub fn answered(&mut self, task_id: &TaskId) -> Option<Update> {
        let position = self.updates[..self.reading].iter().position(|held| held.task.task_id == *task_id)?;
        self.reading -= 1;
        let update = self.updates.remove(position);
        self.updates.shrink_to_fit();
        Some(update)
    }
}
