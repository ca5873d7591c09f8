//! Moves on the steps whose turn has come, and works out what they ask of the scheduler.

use super::context::Context;
use super::inputs::StepInputs;
use super::launch_gate::LaunchGate;
use super::status::waiting::Halt;
use super::status::{array, demand, preparation, ready, running, waiting};
use crate::api::JobStatus;
use crate::engine::interface::StepRequest;
use crate::engine::io::ReadPurpose;
use crate::model::ids::JobRef;
use crate::model::time::{Alarm, Moment};
use crate::plan::{Plan, StepKind, StepPlan};

/// The parts of a job that one turn of its steps works with.
pub struct ReadySteps<'a> {
    pub job: &'a JobRef,
    pub plan: &'a Plan,
    pub halt: Option<Halt>,
    pub status: &'a mut JobStatus,
    pub gate: &'a LaunchGate,
    pub inputs: &'a mut StepInputs,
}

impl ReadySteps<'_> {
    pub fn advance(mut self, context: &mut Context, alarm: &mut Alarm) -> Vec<StepRequest> {
        loop {
            ready::skip_unmet(self.status, self.plan);
            let mut requests = Vec::new();
            let mut has_any_ended = false;
            for position in ready::positions(self.status, self.plan) {
                let step_plan = &self.plan.steps[position];
                let count = self.advance_step(step_plan, position, context, alarm);
                if self.status.steps[position].is_finished() {
                    self.inputs.forget(&step_plan.name);
                    has_any_ended = true;
                    continue;
                }
                requests.extend(self.request(position, count, context.now.wall));
                running::describe(&mut self.status.steps[position], step_plan, context.config.unreachable_grace);
            }
            // A step that ends can make others ready.
            if !has_any_ended {
                return requests;
            }
        }
    }

    /// Returns how many launches the step could take now.
    fn advance_step(&mut self, plan: &StepPlan, position: usize, context: &mut Context, alarm: &mut Alarm) -> u32 {
        let needs_upload = preparation::needs_upload(plan, self.status);
        let step = &mut self.status.steps[position];
        let count = match &plan.kind {
            StepKind::Array(array) => array::advance(step, array, &self.status.past_attempts, alarm),
            StepKind::Single | StepKind::Gang { .. } if step.live_task().is_some() => 0,
            StepKind::Single | StepKind::Gang { .. } => 1,
        };
        if step.is_finished() {
            return 0;
        }
        let has_unsent = self.gate.unsent_of_step(&plan.name).next().is_some();
        if !has_unsent {
            self.inputs.drop_values(&plan.name);
        }
        if step.live_task().is_some() {
            let purpose = if has_unsent { ReadPurpose::Launch } else { ReadPurpose::Check };
            let has_inputs = (count > 0 || has_unsent)
                && self.inputs.request(self.job, plan, needs_upload, purpose, context.reads, alarm);
            return if has_inputs && self.halt.is_none() { count } else { 0 };
        }
        if let Some(halt) = self.halt {
            waiting::halt(step, plan, halt, context.now.wall);
            return 0;
        }
        waiting::begin(step);
        if waiting::is_backing_off(step, alarm) || count == 0 || !self.status.detached_tasks.is_empty() {
            return 0;
        }
        if !self.inputs.request(self.job, plan, needs_upload, ReadPurpose::Check, context.reads, alarm) {
            return 0;
        }
        waiting::wait_for_offer(step, plan, context.readiness, alarm);
        count
    }

    fn request(&self, position: usize, count: u32, now: Moment) -> Option<StepRequest> {
        // A detached task may still be writing to the workspace, so nothing starts until it has ended.
        if count == 0 || !self.status.detached_tasks.is_empty() {
            return None;
        }
        let step = &self.status.steps[position];
        let has_tasks = step.live_task().is_some();
        let next = demand::next_task(&self.job.uid, self.status, self.plan, position)?;
        if next.sets_up_workspace && has_tasks {
            return None;
        }
        Some(StepRequest {
            step: self.plan.steps[position].name.clone(),
            demand: next.demand,
            count: if next.sets_up_workspace { 1 } else { count },
            has_tasks,
            queued: step.queued_time.as_ref().map_or(now, Moment::from),
        })
    }
}
