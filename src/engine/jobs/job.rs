//! One job: its spec, the status that it should have, and the writing of that status.
//!
//! `Job` routes each input to the module that handles it, and runs the stages of the job's turn in order.

use std::collections::BTreeMap;
use std::time::Duration;

use super::attempts::store_requests::Subject;
use super::attempts::{Attempts, end, environment, evidence, outputs, saves, stops, time_limits, usage};
use super::context::Context;
use super::edits;
use super::other_jobs::{self, OtherJobs, PublicRecord, after};
use super::spec::JobSpec;
use super::steps::bindings::Bindings;
use super::steps::cache::Lookups;
use super::steps::environment::Searches;
use super::steps::waiting::{self, Halt};
use super::steps::{ReadySteps, launch, ready};
use super::store::obstruction;
use super::store::pacing::{Backlog, Pacer, WriteSlots};
use super::store::shared_status::SharedStatus;
use super::store::times::ClockJumps;
use super::store::writer::{Observation, Source, StatusWriter};
use super::summary::{self, events};
use super::workspace::borrowing::{self, LoanRecord, Loans};
use super::workspace::release::Release;
use super::workspace::volume;
use crate::interface::{
    Explained, Explanation, Grant, ImminentSteps, JobView, LaunchState, Ownership, PendingLaunch, Preemption,
    PreemptionCause, QueuePosition, ReadAnswer, StepRequest, Turn, Usage, Work,
};
use gpujob_core::api::{JobPhase, JobStatus, Reason, StepStatus};
use gpujob_core::engine_io::{Effect, Notice, OutputsFound, TaskLaunch, Update, WriteError};
use gpujob_core::model::ids::{AgentId, JobRef, OfferId, TaskAddress, TaskId, VolumeId};
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::references::References;
use gpujob_core::model::report::Sample;
use gpujob_core::model::sandbox::{Activity, Logs};
use gpujob_core::model::store_requests::{StoreAnswer, StoreFailure};
use gpujob_core::model::text;
use gpujob_core::model::time::{Alarm, Jump, Moment, Uptime, seconds};
use gpujob_core::plan::{Plan, references};

/// Updating the CRD brings hidden fields back without a watch event, so an unreadable job is read again this often.
const REREAD_PERIOD: Duration = seconds(10);
const DELETION_PERIOD: Duration = seconds(3);

pub struct Job {
    spec: JobSpec,
    /// `None` while the stored status is unreadable. Every launch, kill and acknowledgement comes from
    /// `State::attempts`, so a job that cannot know what has run makes none.
    state: Option<State>,
    counters: Counters,
    writer: StatusWriter,
    pacer: Pacer,

    /// When next to poll what no watch reports: an unreadable status, or the workspace's agent.
    next_poll: Uptime,
    next_deletion: Uptime,
    last_launch: Option<Uptime>,
}

/// What the job has decided since one stored status. It is dropped whole if that status is replaced or becomes
/// unreadable.
#[derive(Default)]
struct State {
    /// This is ahead of the stored status until it has been written.
    status: SharedStatus,
    /// `status` lists the steps of the present plan.
    is_plan_applied: bool,
    attempts: Attempts,
    bindings: Bindings,
    lookups: Lookups,
    searches: Searches,
    release: Release,
    clock_jumps: ClockJumps,
}

/// The last numbers that a dropped `State` handed out. The next `State` continues from them, since the engine may still
/// hold task ids or reads with those numbers.
#[derive(Default)]
struct Counters {
    launches: u64,
    reads: u64,
    store_requests: u64,
}

impl Job {
    pub fn new(object: JobObject, context: &mut Context) -> Self {
        let mut job = Self {
            spec: JobSpec::new(&object, &context.config.policy, context.now.uptime),
            state: None,
            counters: Counters::default(),
            writer: StatusWriter::default(),
            pacer: Pacer::default(),

            next_poll: Uptime::default(),
            next_deletion: Uptime::default(),
            last_launch: None,
        };
        let (snapshot, damage) = obstruction::snapshot_of(object);
        job.writer.adopt(snapshot);
        match damage {
            Some(damage) => obstruction::report_damage(&job.spec.id, &damage, context),
            None => job.load_stored(),
        }
        // The last leader may not have counted these tasks' GPU time. The accountant skips time that is already
        // counted.
        context.gpu_times.extend(usage::recorded_gpu_time(&job.spec.id.namespace, job.writer.stored()));
        job
    }

    // What the engine asks of a job.

    pub fn id(&self) -> &JobRef {
        &self.spec.id
    }

    /// Gives `None` while the job is unreadable.
    pub fn status(&self) -> Option<&JobStatus> {
        self.state.as_ref().map(|state| &*state.status)
    }

    pub fn view(&self) -> JobView<'_> {
        JobView {
            id: &self.spec.id,
            owner: self.spec.owner.as_ref(),
            version: self.writer.version(),
            is_deleted: self.spec.deleted.is_some(),
            has_ended: self.has_ended(),
            status: self.status(),
            stored_phase: self.writer.stored().phase,
        }
    }

    fn has_ended(&self) -> bool {
        self.status().is_some_and(|status| self.spec.has_ended_with(status))
    }

    pub fn queue_position(&self) -> QueuePosition {
        self.spec.queue_position()
    }

    /// Gives `None` unless the job has launched a task, and its spec is valid.
    pub fn launched_plan(&self) -> Option<&Plan> {
        if self.status()?.launches > 0 { self.spec.valid_plan() } else { None }
    }

    /// What `after` and `uses` of other jobs can see of this job.
    pub fn public_record(&self) -> PublicRecord {
        let mut waits = Vec::new();
        if let Some(State { status, is_plan_applied: true, .. }) = &self.state
            && let Some(plan) = self.spec.plan_to_run(status)
        {
            waits = other_jobs::waits(status, plan);
        }
        let stored = self.writer.stored();
        let is_current = self.state.is_some() && stored.observed_generation == self.spec.generation;
        PublicRecord {
            plan: self.spec.plan.as_ref().ok().cloned(),
            stored: is_current.then(|| stored.to_arc()),
            is_deleted: self.spec.deleted.is_some(),
            waits,
        }
    }

    pub fn usage(&self) -> Usage {
        let Some(State { status, attempts, .. }) = &self.state else { return Usage::default() };
        usage::of(status, self.spec.valid_plan(), &attempts.idleness)
    }

    /// Gives `None` unless a task of the job is being measured.
    pub fn idle_gpus(&self, now: Uptime) -> Option<u64> {
        self.state.as_ref()?.attempts.idleness.idle_gpus(now)
    }

    /// Whether a task that Mesos reports as running is still the job's concern.
    pub fn ownership_of(&self, task_id: &TaskId) -> Ownership {
        match self.status() {
            Some(status) if status.live_task(task_id).is_some() => Ownership::Live,
            Some(_) if self.writer.stored_end_test()(task_id) => Ownership::Disowned,
            _ => Ownership::Undecided,
        }
    }

    // Inputs from Kubernetes.

    pub fn observe(&mut self, object: JobObject, source: Source, context: &mut Context) {
        let is_readable = self.state.is_some();
        // An unreadable job can become readable at the same version, when the CRD is updated.
        if object.version < self.writer.version() || object.version == self.writer.version() && is_readable {
            return;
        }
        let is_edited = self.spec.update(&object, &context.config.policy, context.now.uptime);
        if is_edited && let Some(state) = &mut self.state {
            state.is_plan_applied = false;
            state.attempts.inputs.keep_only(|_| false);
            state.attempts.watchdog.spec_edited();
            state.bindings = Bindings::default();
            state.lookups = Lookups::default();
            state.searches = Searches::default();
            // A save goes on, since no edit changes what a task has left.
            state.attempts.store.keep_only(|subject| matches!(subject, Subject::Save(_) | Subject::SaveEnvironment(_)));
        }
        let (snapshot, damage) = obstruction::snapshot_of(object);
        if !is_readable {
            self.writer.adopt(snapshot);
            if damage.is_none() {
                self.load_stored();
            }
        } else if let (Some(damage), Source::Reply) = (damage, source) {
            obstruction::report_damage(&self.spec.id, &damage, context);
            self.writer.adopt(snapshot);
            self.drop_state();
        } else {
            match self.writer.observe(snapshot, source) {
                Observation::NothingNew => {}
                Observation::ForeignWrite => self.load_stored(),
                Observation::OwnWrite { replaced } => {
                    for notice in events::between(&replaced, self.writer.stored()) {
                        context.effects.push(Effect::Notify { job: self.spec.id.clone(), notice });
                    }
                }
            }
        }
    }

    fn drop_state(&mut self) {
        if let Some(State { status, attempts, .. }) = self.state.take() {
            self.counters = Counters {
                launches: status.launches,
                reads: attempts.inputs.last_request,
                store_requests: attempts.store.last_number,
            };
        }
    }

    /// Starts again from the stored status, and forgets all that was decided and not stored, launches included.
    fn load_stored(&mut self) {
        self.drop_state();

        let mut status = JobStatus::clone(self.writer.stored());
        status.launches = status.launches.max(self.counters.launches);
        let state = self.state.insert(State { status: status.into(), ..State::default() });
        state.attempts.inputs.last_request = self.counters.reads;
        state.attempts.store.last_number = self.counters.store_requests;
    }

    pub fn written(&mut self, result: Result<Box<JobObject>, WriteError>, context: &mut Context) {
        match result {
            Ok(object) => {
                self.writer.answered();
                self.observe(*object, Source::Reply, context);
            }
            Err(WriteError::Unknown) => self.writer.went_unanswered(context.now.uptime),
            Err(WriteError::Refused(why)) => obstruction::write_refused(&self.spec.id, &mut self.writer, &why, context),
        }
    }

    pub fn waits_for_read(&self, number: u64) -> bool {
        self.state.as_ref().is_some_and(|state| state.attempts.inputs.requester(number).is_some())
    }

    pub fn references_read(&mut self, number: u64, answer: ReadAnswer, context: &mut Context) {
        let Some(State { status, attempts, bindings, .. }) = &mut self.state else { return };
        let step = attempts.inputs.requester(number).and_then(|step| self.spec.step(step));
        if let Some(step) = step.and_then(|step| bindings.get(step)) {
            attempts.references_read(&self.spec, status, step, answer, context);
        }
    }

    pub fn store_answered(&mut self, number: u64, result: Result<StoreAnswer, StoreFailure>, context: &mut Context) {
        let Some(State { attempts, .. }) = &mut self.state else { return };
        let why = result.as_ref().err().map(|failure| failure.cause().to_owned());
        match (attempts.store.answered(number, result, context.now.uptime).cloned(), why) {
            // The step's references are read again, so that a late hit is still one for their present contents.
            (Some(Subject::LookUp { step }), _) => attempts.inputs.forget(&step),
            (Some(Subject::Save(_)), Some(why)) if !attempts.has_warned_of_saves => {
                attempts.has_warned_of_saves = true;
                let message =
                    text::line(&format!("results wait on their agent, since they cannot be saved yet: {why}"));
                let notice = Notice { warning: true, reason: "ResultsNotSaved".into(), message };
                context.effects.push(Effect::Notify { job: self.spec.id.clone(), notice });
            }
            _ => {}
        }
    }

    // Inputs from Mesos.

    pub fn task_updated(&mut self, update: &Update, context: &mut Context) {
        let Some(State { status, attempts, .. }) = &mut self.state else { return };
        attempts.task_updated(&self.spec, status, update, context);
    }

    pub fn can_gather_updates(&self) -> bool {
        self.state.as_ref().is_some_and(|state| state.attempts.can_gather_updates(&state.status))
    }

    pub fn log_read(
        &mut self,
        task_id: &TaskId,
        logs: Result<Logs, String>,
        secrets: Result<References, String>,
        context: &mut Context,
    ) {
        let Some(State { status, attempts, .. }) = &mut self.state else { return };
        attempts.log_read(&self.spec, status, task_id, logs, secrets, context);
    }

    pub fn outputs_read(&mut self, found: OutputsFound, context: &mut Context) {
        let Some(State { status, attempts, .. }) = &mut self.state else { return };
        attempts.output_reads.answered(&self.spec, status, found, context);
    }

    pub fn activity_read(&mut self, found: &BTreeMap<TaskId, Activity>, context: &mut Context) {
        let Some(State { attempts, .. }) = &mut self.state else { return };
        attempts.watchdog.answered(&self.spec.id, found, context.effects, context.now.uptime);
    }

    pub fn sampled(&mut self, task: &TaskAddress, sample: Sample, context: &mut Context) -> Turn {
        let Some(State { status, attempts, .. }) = &mut self.state else { return Turn::NotNeeded };
        attempts.sampled(&self.spec, status, task, sample, context)
    }

    pub fn connection_changed(&mut self) {
        let Some(State { attempts, .. }) = &mut self.state else { return };
        attempts.tasks.connection_changed();
        attempts.idleness.connection_changed();
    }

    pub fn wall_clock_set(&mut self, jump: Jump, now: Moment) {
        let Some(State { status, clock_jumps, .. }) = &mut self.state else { return };
        clock_jumps.wall_clock_set(status, self.spec.valid_plan(), jump, now);
    }

    // The job's turn.

    /// Moves the job on, and returns what its steps want. Without a new input or a passed deadline it changes nothing.
    pub fn progress(
        &mut self,
        loans: &Loans,
        other_jobs: &OtherJobs,
        context: &mut Context,
        alarm: &mut Alarm,
    ) -> Vec<StepRequest> {
        self.apply_plan(loans, context);
        let requests = self.advance_steps(loans, other_jobs, context, alarm);
        self.publish_work(context);
        requests
    }

    /// A job that starts nothing more keeps no other job's step waiting.
    fn publish_work(&self, context: &mut Context) {
        let status = self.status().filter(|status| self.spec.plan_to_run(status).is_some());
        context.equal_work.publish(&self.spec.id, status);
    }

    fn advance_steps(
        &mut self,
        loans: &Loans,
        other_jobs: &OtherJobs,
        context: &mut Context,
        alarm: &mut Alarm,
    ) -> Vec<StepRequest> {
        let Some(State { status, attempts, bindings, lookups, searches, release, clock_jumps, .. }) = &mut self.state
        else {
            return Vec::new();
        };
        let spec = &self.spec;
        let is_deleted = spec.deleted.is_some();
        // A job without a plan to run starts nothing, but still manages its tasks and its volume.
        let plan = spec.plan_to_run(status);
        let is_past_deadline = plan.is_some_and(|plan| stops::is_past_deadline(status, plan, alarm));
        stops::record(spec, status, is_past_deadline, alarm);
        attempts.idleness.review(status, self.writer.stored(), plan, spec.idle_limit(context.config), alarm);
        if is_deleted && !spec.has_ended_with(status) {
            status.steps.iter_mut().for_each(outputs::forget_unread);
        }
        if is_deleted && status.tasks_to_save().next().is_some() {
            status.steps.iter_mut().for_each(saves::forget_unsaved);
        }
        if status.tasks_to_save().next().is_some() {
            saves::advance(spec, status, &mut attempts.store, context, alarm);
        }
        attempts.store.forget_saves_other_than(status);

        attempts.peaks.update_status(status, context.config.memory_sample_period, alarm);
        attempts.gpu_meters.note_unused(status);
        attempts.held_ends.start_reads(&spec.id, status, context.effects);

        let can_launch = !self.writer.is_failing() && spec.plan.is_ok() && context.readiness.can_launch();
        attempts.withdraw_unwanted_launches(spec, status, can_launch, context);
        let is_job_over = is_deleted || spec.is_cancelled || is_past_deadline;
        attempts.give_up_on_unreachable(spec, status, is_job_over, context, alarm);
        let ended = clock_jumps.end_of_job(status);
        release.advance(spec, status, ended, loans, context, alarm);
        volume::probe_agent(spec, status, &mut self.next_poll, context, alarm);

        let Some(plan) = plan else { return Vec::new() };
        let halt = Halt::of(status, plan, spec.is_cancelled, is_past_deadline);
        attempts.watch(&spec.id, status, plan, context, alarm);
        let is_ending = is_job_over || matches!(halt, Some(Halt::WorkspaceLost));
        if !is_ending && !after::advance(&spec.id, status, plan, other_jobs, context.now.wall) {
            return Vec::new();
        }
        let stored_launches = self.writer.stored().launches;
        let steps = ReadySteps {
            spec,
            plan,
            halt,
            loans,
            other_jobs,
            stored_launches,
            status,
            attempts,
            bindings,
            lookups,
            searches,
        };
        let requests = steps.advance(context, alarm);
        if can_launch { requests } else { Vec::new() }
    }

    fn apply_plan(&mut self, loans: &Loans, context: &mut Context) {
        let Some(State { status, is_plan_applied, attempts, clock_jumps, .. }) = &mut self.state else { return };
        let Some(plan) = self.spec.plan_to_run(status) else { return };
        let now = context.now.wall;
        if !*is_plan_applied {
            *is_plan_applied = true;
            clock_jumps.catch_up(status, plan, now);
            end::decide_postponed(status, plan, now, context.config.infrastructure_retries);
            let given_up = edits::apply(status, plan, now);
            attempts.give_up_for_retry(&self.spec, status, &given_up, context);
        }
        let is_new_edit = status.observed_generation != self.spec.generation;
        time_limits::follow_plan(status, plan, is_new_edit, context.promises, now);
        // The job's deadline counts from its start, and afresh from the end of a suspension.
        if !plan.suspend && (status.start_time.is_none() || status.phase == Some(JobPhase::Suspended)) {
            status.start_time = Some(now.stamp());
        }
        borrowing::follow_lender(&self.spec, status, plan, loans);
    }

    /// Kills tasks, and adds those to ask Mesos about to `reconcile`, so that one call serves all jobs.
    pub fn supervise(&mut self, reconcile: &mut Vec<TaskAddress>, context: &mut Context, alarm: &mut Alarm) {
        let Some(State { status, attempts, .. }) = &mut self.state else { return };
        if context.readiness.session().is_some() {
            attempts.supervise(&self.spec, status, self.writer.stored(), reconcile, context, alarm);
        }
    }

    /// Acknowledges the results that are stored, and writes what is not.
    pub fn store(&mut self, loans: &Loans, slots: &mut WriteSlots, context: &mut Context, alarm: &mut Alarm) {
        let mut reason = None;
        if let Some(State { status, attempts, .. }) = &mut self.state {
            if attempts.tasks.has_unacknowledged() {
                attempts.tasks.acknowledge(self.writer.stored_end_test(), context.effects);
            }
            reason = summary::update(&self.spec, status, self.writer.stored(), loans, context);
            if !attempts.log_requests.is_empty() {
                return;
            }
        } else if alarm.tick(&mut self.next_poll, REREAD_PERIOD) {
            context.effects.push(Effect::Reread { job: self.spec.id.clone() });
        }

        let is_deleted = self.spec.deleted.is_some();

        let status = self.state.as_ref().map(|state| &*state.status);
        let wants_finalizer = self.writer.wants_finalizer(status, is_deleted, alarm);
        let mut backlog = None;
        // The writer has its own timers for a write that is on its way or has to be repeated.
        if let Some(State { status, attempts, .. }) = &mut self.state
            && self.writer.is_idle()
        {
            self.writer.set_counters(status);
            let (spec, writer) = (&self.spec, &self.writer);
            let has_unacknowledged = attempts.tasks.has_unacknowledged();
            let is_queued = reason == Some(Reason::Queued);
            backlog = Some(Backlog { spec, status, writer, wants_finalizer, has_unacknowledged, is_queued });
        }
        if !self.pacer.may_write(backlog, slots, alarm) {
            return;
        }
        // The use of GPUs changes all the time, so it only joins a write that something else has caused.
        if let Some(State { status, attempts, .. }) = &mut self.state
            && self.writer.is_idle()
            && self.writer.is_behind(status)
        {
            attempts.gpu_meters.refresh(status);
        }
        // A failing status write must not block the job's deletion.
        let skips_status = is_deleted && self.writer.has_finalizer() && !wants_finalizer && self.writer.is_failing();
        let status = if skips_status { None } else { self.state.as_mut().map(|state| &mut *state.status) };
        if let Some(change) = self.writer.next_write(status, wants_finalizer, alarm) {
            let has_launch = self.status().is_some_and(|status| status.launches != self.writer.stored().launches);
            let version = self.writer.version();
            context.effects.push(Effect::Write { job: self.spec.id.clone(), version, change, has_launch });
        } else if let Some(state) = &mut self.state {
            state.status.share_if_ended(self.writer.stored());
        }
    }

    /// Whether it is time to delete the job for its `ttlSecondsAfterFinished`, or to try that again.
    pub fn is_due_for_deletion(&mut self, alarm: &mut Alarm) -> bool {
        let ended = self.state.as_ref().and_then(|state| state.clock_jumps.end_of_job(&state.status));
        let (Some(ttl), Some(ended)) = (self.spec.ttl, ended) else { return false };
        // A job is never deleted before its result is stored, where users can see it.
        let is_result_stored = self.has_ended()
            && self.spec.has_ended_with(self.writer.stored())
            && self.writer.stored().tasks_to_save().next().is_none();
        let has_expired = is_result_stored && self.spec.deleted.is_none() && alarm.due_by_wall(ended + ttl);
        has_expired && alarm.tick(&mut self.next_deletion, DELETION_PERIOD)
    }

    // The scheduler's answers, and launches.

    pub fn explain_wait(&mut self, step: &str, explanation: Explanation) -> Explained {
        let (Some(state), Some(plan)) = (&mut self.state, self.spec.valid_plan()) else { return Explained::No };
        waiting::explain(&mut state.status, plan, step, explanation)
    }

    /// The tasks are killed once the decision is stored.
    pub fn preempt(&mut self, preemption: &Preemption, context: &mut Context) {
        let Some(State { status, attempts, .. }) = &mut self.state else { return };
        if let Some(message) = stops::preempt(status, preemption, &attempts.idleness) {
            let reason = if preemption.cause == PreemptionCause::IdleGpus { "Reclaiming" } else { "Preempting" };
            context.inform(&self.spec.id, reason, message);
        }
    }

    pub fn give_back_attempt(&mut self, work: &Work, host: &str, context: &mut Context) {
        let Some(State { status, .. }) = &mut self.state else { return };
        if evidence::give_back_attempt(status, work) {
            let title = work.index.map_or(work.step.clone(), |index| format!("{}/{index}", work.step));
            let message = format!("{title} gets back the retry that it spent on {host}, which is quarantined");
            context.inform(&self.spec.id, "AttemptGivenBack", message);
        }
    }

    /// The steps after this one, if the job's last launch was a moment ago, since they will soon need offers too.
    pub fn imminent_steps(&self, step: &str, now: Uptime) -> Option<ImminentSteps> {
        let plan = self.spec.valid_plan()?;
        let is_quick = now.since(self.last_launch?) < ImminentSteps::WITHIN;
        if is_quick { ready::imminent_steps(self.status()?, plan, plan.position(step)?) } else { None }
    }

    /// Records in status what a step was granted. The launches are dispatched when that is stored.
    pub fn record_launches(&mut self, step: &str, grants: Vec<Grant>, context: &mut Context) -> Vec<PendingLaunch> {
        let Some(State { status, attempts, bindings, lookups, searches, .. }) = &mut self.state else {
            return Vec::new();
        };
        let (Some(plan), Some(step_plan)) = (self.spec.valid_plan(), self.spec.step(step)) else { return Vec::new() };
        self.last_launch = Some(context.now.uptime);
        attempts.log_requests.step_launched(step);
        let Some(step_plan) = bindings.get(step_plan) else { return Vec::new() };
        // Another step with the same work or the same environment may have been granted an offer in this round.
        let may_launch = |own: &StepStatus| {
            if environment::needs_build(own, step_plan) {
                !own.is_building() && searches.lets_build(&self.spec.id, own, context)
            } else {
                lookups.lets_run(&self.spec.id, own, step_plan, context)
            }
        };
        if status.steps.iter().any(|own| own.name == step && !may_launch(own)) {
            return Vec::new();
        }
        // A launch reads its inputs afresh, since the step may have waited for days since they were last read.
        if !references::wanted(step_plan).is_empty()
            || step_plan.upload.is_some()
            || step_plan.python.is_some()
            || !step_plan.results().uses.is_empty()
        {
            attempts.inputs.forget(step);
        }
        let launches = launch::record(&self.spec.id, status, plan, step_plan, grants, attempts, context);
        self.publish_work(context);
        launches
    }

    pub fn launch_state(&self, launch: &PendingLaunch) -> LaunchState {
        let Some(State { attempts, .. }) = &self.state else { return LaunchState::Withdrawn };
        attempts.launch_state(launch, self.writer.stored())
    }

    pub fn dispatch_launch(
        &mut self,
        launch: &PendingLaunch,
        offer_ids: &[OfferId],
        now: Uptime,
    ) -> Option<TaskLaunch> {
        self.state.as_mut()?.attempts.dispatch_launch(&self.spec, launch, self.writer.stored(), offer_ids, now)
    }

    pub fn withdraw_launch(&mut self, task_id: &TaskId, context: &mut Context) {
        let Some(State { status, attempts, .. }) = &mut self.state else { return };
        attempts.withdraw_launch(&self.spec, status, task_id, context);
    }

    // The workspace.

    pub fn volume_id(&self) -> Option<VolumeId> {
        volume::volume_id(self.status()?)
    }

    pub fn volume_agent(&self) -> Option<&AgentId> {
        self.status()?.volume()?.agent_id.as_ref()
    }

    /// Whether both the stored and the pending status have the job waiting for its volume's destruction.
    pub fn is_releasing_volume(&self) -> bool {
        self.status().is_some_and(volume::is_releasing) && volume::is_releasing(self.writer.stored())
    }

    pub fn has_given_up_volume(&self) -> bool {
        self.status().is_some_and(volume::is_given_up) && volume::is_given_up(self.writer.stored())
    }

    pub fn loan_record(&self) -> Option<LoanRecord> {
        LoanRecord::of(&self.spec, self.status())
    }

    /// Returns whether the volume has turned up under another agent id.
    pub fn volume_seen(&mut self, id: &VolumeId, agent_id: &AgentId) -> bool {
        self.state.as_mut().is_some_and(|state| volume::follow_agent(&mut state.status, id, agent_id))
    }

    pub fn volume_destroyed(&mut self) {
        let Some(State { status, .. }) = &mut self.state else { return };
        volume::destroyed(status);
    }

    // When the job is gone.

    /// The live tasks that Mesos may have heard of.
    pub fn sent_tasks(&self) -> Vec<TaskAddress> {
        let Some(State { status, attempts, .. }) = &self.state else { return Vec::new() };
        status.live_tasks().filter(|task| !attempts.gate.is_unsent(&task.id)).map(TaskAddress::of).collect()
    }

    /// Acknowledges every result at once, since a job that is gone has no status to store results in.
    pub fn acknowledge_all(&mut self, effects: &mut Vec<Effect>) {
        let Some(State { attempts, .. }) = &mut self.state else { return };
        attempts.tasks.acknowledge(|_| true, effects);
    }
}
