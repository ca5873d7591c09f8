//! Restates a job's times after the wall clock has been set.
//!
//! Limits count from the times in status, so that they survive a restart. Moving those times with the clock keeps every
//! interval as long as it really was.

use super::shared_status::SharedStatus;
use crate::jobs::attempts::retry;
use gpujob_core::api::{JobStatus, TaskRecord};
use gpujob_core::model::time::{Jump, Moment};
use gpujob_core::plan::Plan;

/// The jumps of the wall clock since the job ended. They are added up here, since such a job is not written again.
#[derive(Default)]
pub struct ClockJumps {
    since_end: Jump,
}

impl ClockJumps {
    /// `now` is the time after the jump.
    pub fn wall_clock_set(&mut self, status: &mut SharedStatus, plan: Option<&Plan>, jump: Jump, now: Moment) {
        if !status.is_finished() {
            return restate(status, plan, jump, now);
        }
        self.since_end.seconds = self.since_end.seconds.saturating_add(jump.seconds);
        // Never move the job's end into the future: a leader with a correct clock may have stored it.
        if let Some(ended) = self.end_of_job(status) {
            self.since_end.seconds -= ended.since(now).as_secs().cast_signed();
        }
    }

    /// The latest that the job can have ended, by the wall clock as it is now.
    pub fn end_of_job(&self, status: &JobStatus) -> Option<Moment> {
        Some(Moment::after(status.completion_time.as_ref()?).after_jump(self.since_end))
    }

    /// Applies the jumps to the status of a job that an edit may start again.
    pub fn catch_up(&mut self, status: &mut JobStatus, plan: &Plan, now: Moment) {
        restate(status, Some(plan), std::mem::take(&mut self.since_end), now);
    }
}

fn restate(status: &mut JobStatus, plan: Option<&Plan>, jump: Jump, now: Moment) {
    if jump == Jump::default() {
        return;
    }
    let mut past = vec![&mut status.start_time, &mut status.completion_time];
    let mut ends_of_pauses = Vec::new();
    let mut tasks: Vec<&mut TaskRecord> = status.detached_tasks.iter_mut().chain(&mut status.past_attempts).collect();
    for step in &mut status.steps {
        past.extend([&mut step.restart_time, &mut step.start_time, &mut step.completion_time]);
        ends_of_pauses.push(&mut step.queued_time);
        tasks.extend(&mut step.tasks);
    }
    for TaskRecord { launch_time, start_time, unreachable_time, end_time, retry_time, readiness, .. } in tasks {
        past.extend([launch_time, start_time, unreachable_time, end_time]);
        past.extend(readiness.as_mut().map(|readiness| &mut readiness.change_time));
        ends_of_pauses.push(retry_time);
    }
    // Never move a time past its latest possible value: a leader with a correct clock may have stored it.
    let end_of_longest_pause = plan.map(|plan| now + retry::longest_pause(plan));
    for (times, latest) in [(past, Some(now)), (ends_of_pauses, end_of_longest_pause)] {
        for time in times.into_iter().flatten() {
            let moved = Moment::from(&*time).after_jump(jump);
            *time = latest.map_or(moved, |latest| moved.min(latest)).stamp();
        }
    }
}
