//! Whether a running task may have more time than the reservation on its agent has counted on.

use super::Scheduler;
use crate::interface::{LiveTask, Promises};
use gpujob_core::api::TaskRecord;
use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::{job_of_task, launch_number};
use gpujob_core::model::time::Moment;

impl Promises for Scheduler {
    fn would_break(&self, task: &TaskRecord, end: Option<Moment>, now: Moment) -> bool {
        let agent_id = &task.agent_id;
        let (Some(step), Some(promised)) =
            (self.reservations.step_on(agent_id, &self.queue), self.reservations.time_on(agent_id))
        else {
            return false;
        };
        if end.is_some_and(|end| end <= promised) {
            return false;
        }
        let stays = |live: &LiveTask| !live.borrows_room && live.latest_end(now).is_none_or(|end| end > promised);
        let mut needed = step.demand.total_need();
        for occupant in self.occupancy.on(agent_id) {
            let is_this_task = Some(occupant.job.position.uid.as_str()) == job_of_task(&task.id)
                && occupant.task.launch == launch_number(&task.id);
            // The reservation does not count on the room of a task that stays or is evicted anyway.
            if is_this_task && (stays(occupant.task) || occupant.task.borrows_room) {
                return false;
            }
            if stays(occupant.task) {
                needed = needed.plus(occupant.task.amounts);
            }
        }
        let needed = needed.plus(Amounts::held_by(task));
        !self.fleet.roles_of(agent_id).any(|agent| agent.total.amounts.covers(needed))
    }
}
