//! Moves on the ready steps, which are those whose ancestors have ended, and collects what they ask of the scheduler.

mod array;
pub mod bindings;
pub mod demand;
pub mod launch;
mod per_index;
pub mod ready;
mod running;
mod variables;
pub mod waiting;

use self::bindings::Bindings;
use self::waiting::Halt;
use super::attempts::Attempts;
use super::attempts::inputs::Extras;
use super::context::Context;
use super::spec::JobSpec;
use super::summary::step::set_waiting;
use super::workspace::borrowing::Loans;
use super::workspace::{Setup, preparation};
use crate::interface::StepRequest;
use crate::tenants::Admission;
use gpujob_core::api::{JobStatus, Reason};
use gpujob_core::engine_io::ReadPurpose;
use gpujob_core::model::time::Alarm;
use gpujob_core::plan::{Plan, StepPlan};

pub struct ReadySteps<'a> {
    pub spec: &'a JobSpec,
    pub plan: &'a Plan,
    pub halt: Option<Halt>,
    pub loans: &'a Loans,
    pub status: &'a mut JobStatus,
    pub attempts: &'a mut Attempts,
    pub bindings: &'a mut Bindings,
}

impl ReadySteps<'_> {
    pub fn advance(mut self, context: &mut Context, alarm: &mut Alarm) -> Vec<StepRequest> {
        loop {
            ready::skip_unmet(self.status, self.plan, context.now.wall);
            let mut requests = Vec::new();
            let mut has_any_ended = false;
            let positions = ready::positions(self.status, self.plan);
            let parallelism = demand::parallelism_per_array(self.plan, &positions);
            for position in positions {
                if let Some(bound) = self.bindings.bind(self.status, self.plan, position, context.now.wall) {
                    requests.extend(self.advance_step(&bound, position, parallelism, context, alarm));
                }
                let step = &mut self.status.steps[position];
                if step.is_finished() {
                    self.attempts.inputs.forget(&step.name);
                    has_any_ended = true;
                } else {
                    let has_branches = !self.plan.graph.is_line();
                    running::describe(step, &self.plan.steps[position], has_branches, context.config.unreachable_grace);
                }
            }
            // A step that ends can make others ready.
            if !has_any_ended {
                self.bindings.forget_finished(self.status);
                return requests;
            }
        }
    }

    fn advance_step(
        &mut self,
        plan: &StepPlan,
        position: usize,
        parallelism: u32,
        context: &mut Context,
        alarm: &mut Alarm,
    ) -> Option<StepRequest> {
        let count = demand::count_launches(self.status, self.plan, plan, position, parallelism, alarm);
        let step = &self.status.steps[position];
        if step.is_finished() {
            return None;
        }
        let has_unsent = self.attempts.gate.unsent_of_step(&plan.name).next().is_some();
        if !has_unsent {
            self.attempts.inputs.drop_values(&plan.name);
        }
        if step.live_task().is_none() {
            return self.advance_step_without_task(plan, position, count, context, alarm);
        }
        let purpose = if has_unsent { ReadPurpose::Launch } else { ReadPurpose::Check };
        let has_inputs = (count > 0 || has_unsent) && self.request_inputs(plan, position, purpose, context, alarm);
        let is_blocked = ready::detached_task_in_the_way(self.status, self.plan, position).is_some();
        if count == 0 || !has_inputs || is_blocked || self.halt.is_some() {
            return None;
        }
        if !matches!(context.tenants.admit(&self.spec.id, self.spec.created, plan), Admission::Granted) {
            return None;
        }
        let next = demand::next_task(&self.spec.id.uid, self.status, self.plan, position)?;
        Some(next.request(&self.status.steps[position], count, context.now.wall)).filter(|request| request.count > 0)
    }

    fn advance_step_without_task(
        &mut self,
        plan: &StepPlan,
        position: usize,
        count: u32,
        context: &mut Context,
        alarm: &mut Alarm,
    ) -> Option<StepRequest> {
        let step = &mut self.status.steps[position];
        // Do not halt a step whose outputs are being read, since its work is done.
        if step.task_to_read().is_some() {
            return None;
        }
        if let Some(halt) = &self.halt {
            waiting::halt(step, plan, halt, context.now.wall);
            return None;
        }
        waiting::begin(step);
        if waiting::is_backing_off(step, alarm) || count == 0 {
            return None;
        }
        if let Some(task) = ready::detached_task_in_the_way(self.status, self.plan, position) {
            // In a job without branches, the job's message reports this wait, and the step keeps its last message.
            if !self.plan.graph.is_line() {
                let what = format!("an earlier attempt of {} on {} to end", task.step, task.host);
                set_waiting(&mut self.status.steps[position], Reason::WaitingForStep, &format!("waits for {what}"));
            }
            return None;
        }
        match context.tenants.admit(&self.spec.id, self.spec.created, plan) {
            Admission::Granted => {}
            Admission::Undecided => return None,
            Admission::Refused(wait) => {
                set_waiting(&mut self.status.steps[position], wait.reason, &wait.detail);
                return None;
            }
        }
        if !self.request_inputs(plan, position, ReadPurpose::Check, context, alarm) {
            return None;
        }
        let next = demand::next_task(&self.spec.id.uid, self.status, self.plan, position);
        let setup = next.as_ref().map_or(Setup::None, |next| next.setup);
        if let Some(what) = setup.tasks_in_the_way(&self.spec.id, self.status, plan, self.loans) {
            set_waiting(&mut self.status.steps[position], Reason::WaitingForStep, &format!("waits for {what}"));
            return None;
        }
        waiting::wait_for_offer(&mut self.status.steps[position], plan, context.readiness, alarm);
        Some(next?.request(&self.status.steps[position], count, context.now.wall))
    }

    /// Returns whether every object that the step refers to exists.
    fn request_inputs(
        &mut self,
        plan: &StepPlan,
        position: usize,
        purpose: ReadPurpose,
        context: &mut Context,
        alarm: &mut Alarm,
    ) -> bool {
        let uploads = preparation::uploads_to_fetch(plan, self.status);
        let mut images = Vec::new();
        // A launch never waits for the image proxy, since an offer is held meanwhile.
        if context.config.image_proxy.is_some() && purpose == ReadPurpose::Check {
            images = self.attempts.inputs.image_questions(plan, &self.status.steps[position]);
        }
        self.attempts.inputs.request(&self.spec.id, plan, Extras { uploads, images }, purpose, context.reads, alarm)
    }
}
