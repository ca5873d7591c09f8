//! What a job waits for of other jobs: their ends, by `after`, and their steps' artifacts, by `uses[].job`.
//!
//! Jobs do not see each other. Each publishes a `PublicRecord` in `OtherJobs`, which wakes the jobs that wait for it.

pub mod after;
mod index;
mod record;
pub mod uses;

pub use self::index::OtherJobs;
pub use self::record::PublicRecord;

use gpujob_core::api::{JobStatus, Reason};
use gpujob_core::plan::Plan;
use gpujob_core::plan::waits::{self, Origin, Wait};

/// What the job waits for now, sorted. `status` must list the steps of `plan`.
pub fn waits(status: &JobStatus, plan: &Plan) -> Vec<Wait> {
    if !after::has_held(status, plan) {
        return waits::of_after(plan).collect();
    }
    let mut waits = Vec::new();
    for (position, (step, step_plan)) in status.steps.iter().zip(&plan.steps).enumerate() {
        if step.reason == Some(Reason::WaitingForJob) {
            waits.extend(uses::lacking(step, step_plan).map(|(job, used)| Wait {
                origin: Origin::Step(position),
                job: job.into(),
                step: Some(used.source.step.clone()),
            }));
        }
    }
    waits.sort();
    waits.dedup();
    waits
}

/// Whether other jobs keep the step out of the queue, by its own job's status alone.
pub fn keep_waiting(status: &JobStatus, plan: &Plan, position: usize) -> bool {
    !after::has_held(status, plan) || uses::lacking(&status.steps[position], &plan.steps[position]).next().is_some()
}
