//! A job whose status can be read: that status, and what is under way for the job's tasks.
//!
//! Each method first changes the status, by the rules in `status`. `Job` has it written, and only a stored change leads
//! to a launch, a kill or an acknowledgement.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::attempts::inputs::{ReadResult, StepInputs};
use super::attempts::launch_gate::LaunchGate;
use super::attempts::outcome::{self, Ending, Outcome, Verdict};
use super::attempts::outputs::OutputReads;
use super::attempts::peaks::Peaks;
use super::attempts::tasks::{self, Tasks};
use super::attempts::watchdog::Watchdog;
use super::attempts::{checks, end, evidence, stops, time_limits, usage};
use super::context::Context;
use super::edits;
use super::spec::JobSpec;
use super::steps::bindings::Bindings;
use super::steps::waiting::Halt;
use super::steps::{ReadySteps, launch};
use super::store::shared_status::SharedStatus;
use super::store::times;
use super::summary::step::{set_failed, set_pending};
use super::workspace::borrowing::Loans;
use super::workspace::release::Release;
use super::workspace::volume;
use crate::interface::{Grant, LaunchState, PendingLaunch, ReadAnswer, StepRequest};
use gpujob_core::api::{JobPhase, JobStatus, OnUnreachable, Reason, StepStatus, TaskRecord, TaskState};
use gpujob_core::engine_io::{Call, Cause, Effect, Measurement, OutputsFound, TaskLaunch, Update};
use gpujob_core::inspect::fetch_failure;
use gpujob_core::model::ids::{JobRef, OfferId, StepKey, TaskAddress, TaskId, step_of_task};
use gpujob_core::model::sandbox::Activity;
use gpujob_core::model::time::{Alarm, Jump, Moment, Uptime};
use gpujob_core::plan::{Plan, references};

pub struct LoadedJob {
    /// This is ahead of the stored status until it has been written.
    status: SharedStatus,
    /// `status` lists the steps of the present plan.
    is_plan_applied: bool,
    gate: LaunchGate,
    tasks: Tasks,
    inputs: StepInputs,
    bindings: Bindings,
    output_reads: OutputReads,
    peaks: Peaks,
    watchdog: Watchdog,
    /// The status of a job that has ended is not written again, so later jumps of the wall clock are added up here.
    jumps_since_end: Jump,
    release: Release,
}

/// Numbers that have been handed out, and that something may still refer to after all else about a job is forgotten.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    launches: u64,
    reads: u64,
}

impl LoadedJob {
    pub fn new(stored: &JobStatus, counters: Counters) -> Self {
        // Never lower the launch counter: the launcher may still hold a task id made from it.
        let launches = stored.launches.max(counters.launches);
        Self {
            status: JobStatus { launches, ..stored.clone() }.into(),
            is_plan_applied: false,
            gate: LaunchGate::default(),
            tasks: Tasks::default(),
            inputs: StepInputs::new(counters.reads),
            bindings: Bindings::default(),
            output_reads: OutputReads::default(),
            peaks: Peaks::default(),
            watchdog: Watchdog::default(),
            jumps_since_end: Jump::default(),
            release: Release::default(),
        }
    }

    pub fn counters(&self) -> Counters {
        Counters { launches: self.status.launches, reads: self.inputs.last_request() }
    }

    pub fn status(&self) -> &JobStatus {
        &self.status
    }

    pub fn status_mut(&mut self) -> &mut JobStatus {
        &mut self.status
    }

    /// Any other job would soon copy it again.
    pub fn share_status_if_ended(&mut self, stored: &SharedStatus) {
        if self.status.is_finished() && self.status == *stored {
            self.status = stored.clone();
        }
    }

    pub fn tasks(&self) -> &Tasks {
        &self.tasks
    }

    pub fn tasks_mut(&mut self) -> &mut Tasks {
        &mut self.tasks
    }

    /// The live tasks that Mesos may have heard of.
    pub fn sent_tasks(&self) -> impl Iterator<Item = &TaskRecord> {
        self.status.live_tasks().filter(|task| !self.gate.is_unsent(&task.id))
    }

    /// Whether the job has several tasks, and the end of one changes nothing for the others.
    pub fn can_gather_updates(&self) -> bool {
        let is_wide_array =
            |step: &StepStatus| step.array_size.is_some() && !step.is_finished() && step.tasks.len() > 1;
        // A launch whose task has just been detached must be withdrawn before its offer is answered.
        let has_unsent = self.gate.unsent().next().is_some();
        self.status.steps.iter().any(is_wide_array) || self.status.detached_tasks.len() > 1 && !has_unsent
    }

    pub fn wall_clock_set(&mut self, spec: &JobSpec, jump: Jump, now: Moment) {
        if !self.status.is_finished() {
            times::restate(&mut self.status, spec.valid_plan(), jump, now);
            return;
        }
        self.jumps_since_end.seconds = self.jumps_since_end.seconds.saturating_add(jump.seconds);
        // Another leader's time may have been right already, and no job has ended in the future.
        if let Some(ended) = self.ended() {
            self.jumps_since_end.seconds -= ended.since(now).as_secs().cast_signed();
        }
    }

    /// The latest that the job can have ended, by the wall clock as it is now.
    pub fn ended(&self) -> Option<Moment> {
        Some(Moment::after(self.status.completion_time.as_ref()?).after_jump(self.jumps_since_end))
    }

    pub fn spec_changed(&mut self) {
        self.is_plan_applied = false;
        self.inputs.keep_only(|_| false);
        self.bindings = Bindings::default();
    }

    pub fn apply_plan(&mut self, spec: &JobSpec, plan: &Plan, context: &mut Context) {
        if !self.is_plan_applied {
            self.is_plan_applied = true;
            times::restate(&mut self.status, Some(plan), std::mem::take(&mut self.jumps_since_end), context.now.wall);
            end::decide_postponed(&mut self.status, plan, context.now.wall, context.config.infrastructure_retries);
            for task_id in edits::apply(&mut self.status, plan, context.now.wall) {
                let detail = "was given up by a new retryId while unreachable, and may have run";
                let outcome = Outcome::new(Verdict::Interrupted, Reason::Unreachable, detail);
                self.end_task(spec, &task_id, outcome, context.now.wall, context);
            }
        }
        let is_new_edit = self.status.observed_generation != spec.generation;
        time_limits::follow_plan(&mut self.status, plan, is_new_edit, context.promises, context.now.wall);
        let is_deadline_paused = self.status.start_time.is_none() || self.status.phase == Some(JobPhase::Suspended);
        if is_deadline_paused && !plan.suspend {
            self.status.start_time = Some(context.now.wall.stamp());
        }
    }

    /// Withdraws each launch that is no longer wanted, or all of them, so that their offers are not kept waiting.
    pub fn withdraw_unwanted_launches(&mut self, spec: &JobSpec, can_launch: bool, context: &mut Context) {
        let mut unwanted: BTreeSet<&TaskId> = self.gate.unsent().collect();
        if can_launch && !unwanted.is_empty() {
            for task in self.status.steps.iter().flat_map(|step| &step.tasks) {
                // The task would be given the new upload, and its record names the old one.
                let uses_upload = task.upload.is_some() || !task.prepares_workspace();
                let has_old_upload = uses_upload && spec.step(&task.step).is_none_or(|step| step.upload != task.upload);
                if task.stop_reason.is_none() && !has_old_upload {
                    unwanted.remove(&task.id);
                }
            }
        }
        let unwanted: Vec<TaskId> = unwanted.into_iter().cloned().collect();
        for task_id in &unwanted {
            self.withdraw_launch(spec, task_id, context);
        }
    }

    /// Does nothing if the launch has been sent.
    pub fn withdraw_launch(&mut self, spec: &JobSpec, task_id: &TaskId, context: &mut Context) {
        if self.gate.is_unsent(task_id) {
            self.end_task(spec, task_id, Outcome::never_launched(), context.now.wall, context);
        }
    }

    /// An unreachable task may still be running, so it is given up on only if its step allows that or the job is over.
    pub fn give_up_on_unreachable(
        &mut self,
        spec: &JobSpec,
        is_job_over: bool,
        context: &mut Context,
        alarm: &mut Alarm,
    ) {
        let mut overdue = Vec::new();
        for task in self.status.live_tasks() {
            let Some(since) = &task.unreachable_time else { continue };
            let policy = spec.step(&task.step).and_then(|step| step.retries.on_unreachable);
            let may_give_up = is_job_over || policy == Some(OnUnreachable::Relaunch);
            // The agent may have come back while no master or no leader was there to hear of it.
            let is_confirmed = self.tasks.is_confirmed(&task.id);
            if may_give_up && is_confirmed && alarm.due_by_wall(Moment::after(since) + context.config.unreachable_grace)
            {
                overdue.push(task.clone());
            }
        }
        for task in overdue {
            let detail = "stayed unreachable, and may have run";
            let outcome = Outcome::new(Verdict::InfrastructureFailure, Reason::Unreachable, detail);
            let mut outcome = outcome.unless_stopped(&task);
            if let Some(plan) = spec.step(&task.step) {
                outcome = time_limits::continue_if_allowed(outcome, &task, &self.status, plan, context.now.wall);
            }
            self.end_task(spec, &task.id, outcome, context.now.wall, context);
        }
    }

    /// Starts the release of the volume when its time has come. `VolumeCollector` destroys it once that is stored.
    pub fn release_volume(&mut self, spec: &JobSpec, loans: &Loans, context: &Context, alarm: &mut Alarm) {
        let ended = self.ended();
        self.release.advance(spec, &mut self.status, ended, loans, context, alarm);
    }

    /// Moves the ready steps on, and returns what they ask of the scheduler.
    pub fn advance_steps(
        &mut self,
        spec: &JobSpec,
        plan: &Plan,
        halt: Option<Halt>,
        loans: &Loans,
        context: &mut Context,
        alarm: &mut Alarm,
    ) -> Vec<StepRequest> {
        let job = &spec.id;
        checks::apply_thresholds(&mut self.status, plan, alarm);
        self.watchdog.stop_hung(plan, &mut self.status);
        self.watchdog.look(job, plan, &self.status, context.effects, alarm);
        self.output_reads.start(job, plan, &self.status, context.effects, alarm);
        let Self { status, gate, inputs, bindings, .. } = self;
        ReadySteps { job, created: spec.created, plan, halt, loans, status, gate, inputs, bindings }
            .advance(context, alarm)
    }

    pub fn outputs_read(&mut self, spec: &JobSpec, found: OutputsFound, context: &mut Context) {
        // A job that has ended, by an invalid spec, stays as it is until the next edit.
        let plan = if spec.has_ended_with(&self.status) { None } else { spec.valid_plan() };
        self.output_reads.answered(plan, &mut self.status, found, context);
    }

    pub fn activity_read(&mut self, job: &JobRef, found: &BTreeMap<TaskId, Activity>, context: &mut Context) {
        self.watchdog.answered(job, found, context.effects, context.now.uptime);
    }

    pub fn waits_for_read(&self, number: u64) -> bool {
        self.inputs.requester(number).is_some()
    }

    /// Takes in the answer to a read of Secrets and ConfigMaps.
    pub fn references_read(&mut self, spec: &JobSpec, number: u64, answer: ReadAnswer, context: &mut Context) {
        let Some(plan) = self.inputs.requester(number).and_then(|step| spec.step(step)) else { return };
        let Some(plan) = &self.bindings.get(plan).cloned() else { return };
        let result = self.inputs.take_answer(plan, answer);
        if let ReadResult::Complete { secret_versions } = result {
            for task in
                self.status.live_tasks_mut().filter(|task| task.step == plan.name && self.gate.is_unsent(&task.id))
            {
                task.secret_versions = secret_versions.clone();
            }
            return;
        }
        let unsent: Vec<TaskId> = self.gate.unsent_of_step(&plan.name).cloned().collect();
        for task_id in &unsent {
            self.withdraw_launch(spec, task_id, context);
        }
        let is_waiting = |step: &&mut StepStatus| step.name == plan.name && step.live_task().is_none();
        // An array with running indexes keeps its message, and tries again.
        let step = self.status.steps.iter_mut().find(is_waiting);
        match (result, step) {
            (ReadResult::Missing { what, change }, step) => {
                self.inputs.ask(&spec.id, plan, change, context.reads);
                if let Some(step) = step {
                    set_pending(step, Reason::MissingReference, &format!("{} waits for {what}", plan.name));
                    step.queued_time = None;
                }
            }
            (ReadResult::Invalid(problem), Some(step)) => {
                set_failed(step, Reason::InvalidReference, &format!("{} {problem}", plan.name), context.now.wall);
            }
            (ReadResult::Invalid(_), None) => self.inputs.retry_later(&plan.name, context.now.uptime),
            (ReadResult::Complete { .. } | ReadResult::Changed, _) => {}
        }
    }

    /// Records the granted tasks in status, and keeps their launches in the gate.
    pub fn record_launches(
        &mut self,
        job: &JobRef,
        plan: &Plan,
        position: usize,
        grants: Vec<Grant>,
        context: &Context,
    ) -> Vec<PendingLaunch> {
        let Some(step_plan) = self.bindings.get(&plan.steps[position]) else { return Vec::new() };
        let queued = self.status.steps[position].queued_time.as_ref().map_or(context.now.wall, Moment::from);
        let mut pending = Vec::new();
        for launch in launch::record(job, &mut self.status, plan, step_plan, grants, context) {
            pending.push(PendingLaunch {
                key: StepKey { job: job.uid.clone(), step: step_plan.name.clone() },
                task_id: launch.task.task_id.clone(),
                offer: launch.offer,
                is_gang: step_plan.gang().is_some(),
                queued,
            });
            self.gate.add(launch);
        }
        // The step may have waited for days since its Secrets were last read.
        if !references::wanted(step_plan).is_empty() || step_plan.upload.is_some() {
            self.inputs.forget(&step_plan.name);
        }
        pending
    }

    pub fn launch_state(&self, launch: &PendingLaunch, stored: &JobStatus) -> LaunchState {
        if !self.gate.is_unsent(&launch.task_id) {
            LaunchState::Withdrawn
        } else if self.gate.is_stored(&launch.task_id, stored) && self.inputs.get(&launch.key.step).is_some() {
            LaunchState::Ready
        } else {
            LaunchState::Waiting
        }
    }

    pub fn dispatch_launch(
        &mut self,
        spec: &JobSpec,
        launch: &PendingLaunch,
        stored: &JobStatus,
        offer_ids: &[OfferId],
        now: Uptime,
    ) -> Option<TaskLaunch> {
        let step = &launch.key.step;
        let task = self.gate.dispatch(&launch.task_id, stored, spec.step(step)?, self.inputs.get(step)?)?;
        self.tasks.launched(launch.task_id.clone(), offer_ids.to_vec(), now);
        Some(task)
    }

    /// Asks about tasks and kills them, as their timers say. The tasks to ask about are added to `reconcile`.
    pub fn supervise(
        &mut self,
        spec: &JobSpec,
        stored: &JobStatus,
        reconcile: &mut Vec<TaskAddress>,
        context: &mut Context,
        alarm: &mut Alarm,
    ) {
        let stored_stops = stops::stopping(stored);
        // A question that overtook the launch would be answered with "gone".
        for task in self.status.live_tasks_mut().filter(|task| !self.gate.is_unsent(&task.id)) {
            if self.tasks.give_up_on_answer(&task.id, alarm.now.uptime) {
                tasks::set_unreachable(task, alarm.now.wall);
                // The job needs another turn to act on that.
                alarm.set_for_now();
            }
            if self.tasks.should_reconcile(task, context.config.reconcile_period, alarm) {
                reconcile.push(TaskAddress::of(task));
            }
            if task.stop_reason.is_none() || task.state == TaskState::Unreachable {
                continue;
            }
            // A deletion is on record in the object itself.
            let is_stop_stored = spec.deleted.is_some() || stored_stops.contains(&task.id);
            if is_stop_stored && self.tasks.should_kill(&task.id, alarm) {
                context.effects.push(Effect::Call(Call::Kill { task: TaskAddress::of(task) }));
            }
        }
    }

    /// Takes in an update for a live task. If it ends the task, returns that ending, which is not recorded yet.
    pub fn read_update(&mut self, spec: &JobSpec, update: &Update, context: &mut Context) -> Option<EndedTask> {
        let session = context.readiness.session()?;
        volume::confirm_creation(&mut self.status, update);
        let task = self.status.live_tasks_mut().find(|task| task.id == update.task.task_id)?;
        self.tasks.updated(&task.id);
        // An impossible time shows that the agent's clock differs. The present never makes a limit strike early.
        let launched = task.launch_time.as_ref().map_or(context.now.wall, Moment::from);
        let at = update.at.filter(|at| (launched..=context.now.wall).contains(at)).unwrap_or(context.now.wall);
        let Some(mut outcome) = outcome::of_update(update, task, &session.framework_id) else {
            tasks::update_task(task, update.state, at, context.now.wall);
            checks::take_in(task, update.health, context.now.wall);
            return None;
        };
        let offers = self.tasks.offers_of(&task.id);
        if outcome.verdict == Verdict::NeverLaunched && update.cause == Cause::NotKnown && !offers.is_empty() {
            context.effects.push(Effect::Call(Call::decline(offers.to_vec(), Duration::ZERO)));
        }
        if outcome.reason == Reason::FetchFailed
            && let Some(plan) = spec.step(&task.step)
        {
            outcome.detail = fetch_failure::without_cause(&plan.fetch, plan.upload.is_some());
        }
        let task = task.clone();
        if let Some(plan) = spec.step(&task.step) {
            outcome = time_limits::continue_if_allowed(outcome, &task, &self.status, plan, at);
        }
        Some(EndedTask { task, outcome, at })
    }

    /// Returns whether the status has changed.
    pub fn memory_sampled(&mut self, samples: &BTreeMap<TaskId, u64>) -> bool {
        self.peaks.sampled(&mut self.status, samples)
    }

    pub fn end_task(&mut self, spec: &JobSpec, task_id: &TaskId, outcome: Outcome, at: Moment, context: &mut Context) {
        self.gate.withdraw(task_id);
        self.tasks.ended(task_id);
        self.peaks.task_ends(&mut self.status, task_id);
        if outcome.is_failure() {
            context.effects.push(Effect::Measure(Measurement::Failed { reason: outcome.reason.clone() }));
        }
        let infrastructure_retries = context.config.infrastructure_retries;
        let ending = Ending { outcome, at, now: context.now.wall, infrastructure_retries };
        if let Some(ended) = end::end_task(&mut self.status, spec.valid_plan(), task_id, &ending) {
            if ending.outcome.may_have_run {
                context.gpu_times.extend(usage::gpu_time(&spec.id.namespace, &ended.task));
            }
            if let Some((task, outcome)) = ended.deciding {
                context.evidence.extend(evidence::of(&spec.id, &self.status, &task, &outcome));
            }
        }
        // The next attempt reads its Secrets afresh. A step of another branch must keep its read, or a busy array would
        // keep it out of the queue.
        let is_idle =
            |step: &&StepStatus| Some(step.name.as_str()) == step_of_task(task_id) && step.live_task().is_none();
        if let Some(step) = self.status.steps.iter().find(is_idle) {
            self.inputs.forget(&step.name);
        }
    }
}

pub struct EndedTask {
    pub task: TaskRecord,
    pub outcome: Outcome,
    pub at: Moment,
}
