//! Moves on the ready steps, which are those whose ancestors have ended, and collects what they ask of the scheduler.

mod array;
pub mod bindings;
pub mod cache;
pub mod demand;
pub mod environment;
pub mod launch;
mod per_index;
pub mod ready;
mod running;
mod stored_arrays;
mod uses;
mod variables;
pub mod waiting;

use std::sync::Arc;

use self::bindings::Bindings;
use self::cache::{CachedStep, Found, Lookups};
use self::environment::{PythonStep, Searches, Standing};
use self::stored_arrays::StoredArray;
use self::waiting::Halt;
use super::attempts::environment::{Wanted, needs_build};
use super::attempts::inputs::Extras;
use super::attempts::{Attempts, saves};
use super::context::Context;
use super::other_jobs::{self, OtherJobs};
use super::spec::JobSpec;
use super::summary::step::{Failure, set_failed, set_waiting};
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
    /// `status.launches` as it is stored.
    pub stored_launches: u64,
    pub other_jobs: &'a OtherJobs,
    pub status: &'a mut JobStatus,
    pub attempts: &'a mut Attempts,
    pub bindings: &'a mut Bindings,
    pub lookups: &'a mut Lookups,
    pub searches: &'a mut Searches,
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
                let mut count = 0;
                if let Some(bound) = self.bind(position, context, alarm) {
                    count = demand::count_launches(self.status, self.plan, &bound, position, parallelism, alarm);
                    requests.extend(self.advance_step(&bound, position, count, context, alarm));
                }
                let step = &mut self.status.steps[position];
                if step.is_finished() {
                    self.attempts.inputs.forget(&step.name);
                    has_any_ended = true;
                } else {
                    let has_branches = !self.plan.graph.is_line();
                    running::describe(step, &self.plan.steps[position], has_branches, context.config.unreachable_grace);
                    let has_other_work = step.live_task().is_some()
                        || step.task_to_read().is_some()
                        || step.array_size.is_some() && count > 0 && self.halt.is_none();
                    saves::describe(step, &self.attempts.store, has_other_work, has_branches);
                }
            }
            // A step that ends can make others ready.
            if !has_any_ended {
                self.bindings.forget_finished(self.status);
                self.lookups.forget_finished(self.status);
                self.searches.forget_finished(self.status);
                return requests;
            }
        }
    }

    /// Gives `None` if the step has failed, or waits for the lines of an artifact.
    fn bind(&mut self, position: usize, context: &mut Context, alarm: &mut Alarm) -> Option<Arc<StepPlan>> {
        let plan = &self.plan.steps[position];
        let mut lines = None;
        if let (Some(source), None) = (&plan.results().values_from, self.bindings.get(plan)) {
            // No offer is held while the store is read.
            self.attempts.withdraw_launches_of(self.spec, self.status, &plan.name, context);
            let step = &mut self.status.steps[position];
            let has_work_to_halt =
                !step.has_tasks_under_way() && (step.array_size.is_none() || step.unfinished_indexes() > 0);
            if let (Some(halt), true) = (&self.halt, has_work_to_halt) {
                waiting::halt(step, plan, halt, context.now.wall);
                return None;
            }
            lines = Some(self.stored_array(position, context).read_lines(source, alarm)?);
        }
        self.bindings.bind(self.status, self.plan, position, lines, context.now.wall)
    }

    fn stored_array<'a>(&'a mut self, position: usize, context: &'a mut Context) -> StoredArray<'a> {
        let requests = &mut self.attempts.store;
        StoredArray { job: &self.spec.id, status: self.status, position, requests, effects: context.effects }
    }

    /// `count` is how many launches the step could take.
    fn advance_step(
        &mut self,
        plan: &StepPlan,
        position: usize,
        count: u32,
        context: &mut Context,
        alarm: &mut Alarm,
    ) -> Option<StepRequest> {
        // A save goes on in a suspended job too, since other jobs may wait for the environment.
        let (job, requests) = (&self.spec.id, &mut self.attempts.store);
        if environment::save(PythonStep { job, plan, position, status: self.status, requests }, context, alarm) {
            self.attempts.inputs.forget(&plan.name);
        }
        let step = &self.status.steps[position];
        if step.is_finished() {
            return None;
        }
        // Do not halt an array whose records are being gathered, since its work is done.
        let has_failed = plan.array().is_some_and(|array| step.failed_indexes.count() > array.max_failed);
        if plan.array().is_some() && step.unfinished_indexes() == 0 && !has_failed && step.live_task().is_none() {
            self.stored_array(position, context).gather(plan, alarm);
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
        if self.environment(plan, position, context, alarm) == Standing::Waiting {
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
        // Do not halt a step whose outputs are being read or whose results are being saved, since that work is done.
        if step.has_tasks_under_way() && (plan.array().is_none() || self.halt.is_some()) {
            return None;
        }
        if let Some(halt) = &self.halt {
            waiting::halt(step, plan, halt, context.now.wall);
            return None;
        }
        waiting::begin(step);
        if !other_jobs::uses::take_digests(&self.spec.id, step, plan, position, self.other_jobs, context.now.wall) {
            return None;
        }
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
        if !self.has_store_and_artifacts(plan, position, context) {
            return None;
        }
        let wants_task = match self.environment(plan, position, context, alarm) {
            Standing::Waiting | Standing::Changed => false,
            Standing::MustBuild => true,
            Standing::Ready => self.must_run(plan, position, context, alarm),
        };
        if !wants_task {
            return None;
        }
        let next = demand::next_task(&self.spec.id.uid, self.status, self.plan, position);
        let setup = next.as_ref().map_or(Setup::None, |next| next.setup);
        if let Some(what) = setup.tasks_in_the_way(&self.spec.id, self.status, plan, self.loans) {
            set_waiting(&mut self.status.steps[position], Reason::WaitingForStep, &format!("waits for {what}"));
            return None;
        }
        waiting::wait_for_offer(&mut self.status.steps[position], plan, context.readiness, alarm);
        Some(next?.request(&self.status.steps[position], count, context.now.wall)).filter(|request| request.count > 0)
    }

    fn has_store_and_artifacts(&mut self, plan: &StepPlan, position: usize, context: &Context) -> bool {
        if plan.needs_store() && !context.config.has_store {
            let what = if plan.python.is_some() { "Python environment" } else { "results" };
            let detail = format!(
                "needs a store for its {what}, and the controller has no --store; ask whoever runs gpujob for one"
            );
            set_waiting(&mut self.status.steps[position], Reason::StoreUnavailable, &detail);
            return false;
        }
        let Err(Failure { reason, detail }) = uses::whole(self.status, &self.status.steps[position], plan) else {
            return true;
        };
        set_failed(
            &mut self.status.steps[position],
            reason,
            &format!("{} cannot run: {detail}", plan.name),
            context.now.wall,
        );
        false
    }

    /// Never gives `Standing::Changed`.
    fn environment(&mut self, plan: &StepPlan, position: usize, context: &mut Context, alarm: &mut Alarm) -> Standing {
        if plan.python.is_none() {
            return Standing::Ready;
        }
        if self.status.steps[position].is_building() {
            return Standing::Waiting;
        }
        if !self.request_inputs(plan, position, ReadPurpose::Check, context, alarm) {
            self.say_what_is_missing(plan, position);
            return Standing::Waiting;
        }
        let sources = self.attempts.inputs.python_sources(plan);
        let (job, requests) = (&self.spec.id, &mut self.attempts.store);
        let step = PythonStep { job, plan, position, status: self.status, requests };
        let standing = self.searches.advance(step, &sources, context, alarm);
        if standing != Standing::Changed {
            return standing;
        }
        self.attempts.inputs.forget(&plan.name);
        self.environment(plan, position, context, alarm)
    }

    /// An array that had indexes under way when an object went missing has not said so yet.
    fn say_what_is_missing(&mut self, plan: &StepPlan, position: usize) {
        let step = &mut self.status.steps[position];
        if let (Some(what), false) = (self.attempts.inputs.missing(&plan.name), step.has_tasks_under_way()) {
            set_waiting(step, Reason::MissingReference, &format!("waits for {what}"));
        }
    }

    /// Returns whether the step has all that it refers to, and can take no result from the cache.
    fn must_run(&mut self, plan: &StepPlan, position: usize, context: &mut Context, alarm: &mut Alarm) -> bool {
        let job = &self.spec.id;
        // Until there is another worker, this is the only check of the step's references. It gives the step its key.
        let has_inputs = self.lookups.other_worker(job, &self.status.steps[position], plan, context).is_none()
            && self.request_inputs(plan, position, ReadPurpose::Check, context, alarm);
        let step = &mut self.status.steps[position];
        if let Some(worker) = self.lookups.other_worker(job, step, plan, context) {
            // The references are read again after the wait, so that a hit is one for their contents at that time.
            self.attempts.inputs.forget(&plan.name);
            cache::wait_for(step, job, &worker);
            return false;
        }
        self.say_what_is_missing(plan, position);
        let step = &self.status.steps[position];
        if !has_inputs || self.lookups.lets_run(job, step, plan, context) {
            return has_inputs;
        }
        let (stored_launches, requests) = (self.stored_launches, &mut self.attempts.store);
        let cached = CachedStep { job, plan, position, status: self.status, stored_launches, requests };
        if self.lookups.look_up(cached, context, alarm) == Found::NothingToRun {
            return false;
        }
        self.attempts.inputs.forget(&plan.name);
        self.must_run(plan, position, context, alarm)
    }

    /// Returns whether every object that the step refers to exists. A cached step then has the key of what was read.
    fn request_inputs(
        &mut self,
        plan: &StepPlan,
        position: usize,
        purpose: ReadPurpose,
        context: &mut Context,
        alarm: &mut Alarm,
    ) -> bool {
        let needs_build = needs_build(&self.status.steps[position], plan);
        // An index can turn out to need a build while other indexes are about to be launched.
        if needs_build && !self.status.steps[position].is_building() && self.withdraw_launches(plan, context, alarm) {
            return false;
        }
        let step = &self.status.steps[position];
        let mut extras = Extras::default();
        if needs_build {
            extras.uploads.extend(plan.upload.clone());
            extras.python = Wanted::new(step, plan);
        } else if self.lookups.lets_run(&self.spec.id, step, plan, context) {
            // A hit needs no tickets, and making one for a large artifact takes a while.
            extras.python = Wanted::new(step, plan);
            extras.uploads = preparation::uploads_to_fetch(plan, self.status);
            if !plan.results().uses.is_empty() {
                let unsent = step.tasks.iter().filter(|task| self.attempts.gate.is_unsent(&task.id));
                let indexes = Vec::from_iter(unsent.filter_map(|task| task.index));
                extras.artifacts = uses::wanted(&self.spec.id, self.status, step, plan, &indexes);
            }
        }
        // A launch never waits for the image proxy, since an offer is held meanwhile.
        if context.config.image_proxy.is_some() && purpose == ReadPurpose::Check {
            extras.images = self.attempts.inputs.image_questions(plan, step);
        }
        let has_inputs = self.attempts.inputs.request(&self.spec.id, plan, extras, purpose, context.reads, alarm);
        if !has_inputs {
            return false;
        }
        // A launch that was recorded for other sources is never sent, so a task always gets the environment of its own.
        if plan.python.is_some() && !self.attempts.inputs.python_sources(plan).are_those_of(step, plan) {
            return !self.withdraw_launches(plan, context, alarm);
        }
        if needs_build || !plan.results().is_cached {
            return true;
        }
        let used = || uses::whole(self.status, step, plan).unwrap_or_default();
        let key = self.lookups.key(step, plan, &self.attempts.inputs.key_parts(plan), used);
        if saves::key_of(step).as_ref() == Some(&key) {
            return true;
        }
        // A launch that was recorded under the old key is never sent, so the stored key is always that of what runs.
        let had_unsent = self.withdraw_launches(plan, context, alarm);
        self.lookups.change_key(&mut self.status.steps[position], key);
        !had_unsent
    }

    /// Returns whether the step had an unsent launch.
    fn withdraw_launches(&mut self, plan: &StepPlan, context: &mut Context, alarm: &mut Alarm) -> bool {
        let has_unsent = self.attempts.gate.unsent_of_step(&plan.name).next().is_some();
        if has_unsent {
            self.attempts.withdraw_launches_of(self.spec, self.status, &plan.name, context);
            // The step needs another turn, now that it has no launch.
            alarm.set_for_now();
        }
        has_unsent
    }
}
