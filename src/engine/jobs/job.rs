//! One job: what its user asks for, the status that it should have, and the storing of that status.

use std::collections::BTreeMap;
use std::time::Duration;

use super::attempts::log_tail::{LogRequest, LogRequests};
use super::attempts::{evidence, outputs, stops, usage};
use super::context::Context;
use super::loaded::{Counters, EndedTask, LoadedJob};
use super::spec::JobSpec;
use super::steps::ready;
use super::steps::waiting::{self, Halt};
use super::store::finalizer::Finalizer;
use super::store::pacing::{Backlog, Pace, Pacer, WriteSlots};
use super::store::writer::{Observation, Snapshot, Source, StatusWriter};
use super::summary::{self, Circumstances, events};
use super::workspace::borrowing::{self, LoanRecord, Loans};
use super::workspace::volume;
use crate::interface::{
    Explained, Explanation, Grant, ImminentSteps, JobView, LaunchState, PendingLaunch, Preemption, QueuePosition,
    ReadAnswer, StepRequest, TaskClaim, Usage, Work,
};
use gpujob_core::api::{JobStatus, Reason, StopReason};
use gpujob_core::engine_io::{Call, Effect, MesosState, Notice, OutputsFound, TaskLaunch, Update, WriteError};
use gpujob_core::model::ids::{AgentId, JobRef, OfferId, TaskAddress, TaskId, VolumeId, launch_number};
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::references::References;
use gpujob_core::model::sandbox::{Activity, Logs};
use gpujob_core::model::text;
use gpujob_core::model::time::{Alarm, Jump, Moment, Uptime, seconds};
use gpujob_core::plan::Plan;

/// Updating the CRD brings hidden fields back without a watch event, so an unreadable job is read again this often.
const REREAD_PERIOD: Duration = seconds(10);
const DELETION_PERIOD: Duration = seconds(3);
const INCOMPLETE: &str = "status has fewer records than status.records counts, which an outdated CRD may be hiding";

pub struct Job {
    spec: JobSpec,
    state: State,
    writer: StatusWriter,
    pacer: Pacer,
    finalizer: Finalizer,
    /// Writes wait for these, so that whoever sees a failure sees its cause too.
    log_requests: LogRequests,
    /// When next to ask about what no watch reports: an unreadable status, or the workspace's agent.
    next_poll: Uptime,
    next_deletion: Uptime,
    last_launch: Option<Uptime>,
}

enum State {
    /// There is no knowing what has run, so nothing is launched, killed or acknowledged.
    Unreadable(Counters),
    Loaded(Box<LoadedJob>),
}

impl State {
    fn loaded(&self) -> Option<&LoadedJob> {
        match self {
            Self::Loaded(job) => Some(job),
            Self::Unreadable(_) => None,
        }
    }

    fn loaded_mut(&mut self) -> Option<&mut LoadedJob> {
        match self {
            Self::Loaded(job) => Some(job),
            Self::Unreadable(_) => None,
        }
    }

    fn counters(&self) -> Counters {
        match self {
            Self::Loaded(job) => job.counters(),
            Self::Unreadable(counters) => *counters,
        }
    }
}

/// Why a stored status cannot be used.
struct Damage {
    problem: String,
    /// An outdated CRD is hiding fields, and any write under it would erase them.
    has_hidden_fields: bool,
}

/// A damaged status is left blank in the snapshot.
fn snapshot_of(object: JobObject) -> (Snapshot, Option<Damage>) {
    let mut snapshot =
        Snapshot { version: object.version, finalizers: object.finalizers, status: JobStatus::default() };
    let damage = match object.status {
        Err(problem) => Some(Damage { problem, has_hidden_fields: false }),
        Ok(status) if status.records != status.count_records() => {
            Some(Damage { problem: INCOMPLETE.into(), has_hidden_fields: true })
        }
        Ok(status) => {
            snapshot.status = status;
            None
        }
    };
    (snapshot, damage)
}

impl Job {
    pub fn new(object: JobObject, context: &mut Context) -> Self {
        let mut job = Self {
            spec: JobSpec::new(&object, &context.config.policy, context.now.uptime),
            state: State::Unreadable(Counters::default()),
            writer: StatusWriter::default(),
            pacer: Pacer::default(),
            finalizer: Finalizer::default(),
            log_requests: LogRequests::default(),
            next_poll: Uptime::default(),
            next_deletion: Uptime::default(),
            last_launch: None,
        };
        let (snapshot, damage) = snapshot_of(object);
        job.writer.adopt(snapshot);
        match damage {
            Some(damage) => job.report_damage(&damage, context),
            None => job.load_stored(),
        }
        // The last leader may not have got these into the history. What it did count is not counted again.
        context.gpu_times.extend(usage::recorded_gpu_time(&job.spec.id.namespace, job.writer.stored()));
        job
    }

    // What the engine asks of a job.

    pub fn id(&self) -> &JobRef {
        &self.spec.id
    }

    /// Gives `None` while the job is unreadable.
    pub fn status(&self) -> Option<&JobStatus> {
        self.state.loaded().map(LoadedJob::status)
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

    pub fn usage(&self) -> Usage {
        self.status().map(|status| usage::of(status, self.spec.valid_plan())).unwrap_or_default()
    }

    /// Whether a task that Mesos reports as running is still the job's concern.
    pub fn claim_on(&self, task_id: &TaskId) -> TaskClaim {
        match self.status() {
            Some(status) if status.live_task(task_id).is_some() => TaskClaim::Live,
            Some(_) if self.writer.stored_end_test()(task_id) => TaskClaim::Disowned,
            _ => TaskClaim::Undecided,
        }
    }

    // Inputs from Kubernetes.

    pub fn observe(&mut self, object: JobObject, source: Source, context: &mut Context) {
        let is_loaded = self.state.loaded().is_some();
        // An unreadable job can become readable at the same version, when the CRD is updated.
        if object.version < self.writer.version() || object.version == self.writer.version() && is_loaded {
            return;
        }
        if self.spec.update(&object, &context.config.policy, context.now.uptime)
            && let Some(job) = self.state.loaded_mut()
        {
            job.spec_changed();
        }
        let (snapshot, damage) = snapshot_of(object);
        if !is_loaded {
            self.writer.adopt(snapshot);
            if damage.is_none() {
                self.load_stored();
            }
        } else if let (Some(damage), Source::Reply) = (damage, source) {
            self.report_damage(&damage, context);
            self.writer.adopt(snapshot);
            self.state = State::Unreadable(self.state.counters());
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

    /// Forgets all that was decided and not stored, launches included.
    fn load_stored(&mut self) {
        self.log_requests = LogRequests::default();
        self.state = State::Loaded(Box::new(LoadedJob::new(self.writer.stored(), self.state.counters())));
    }

    pub fn written(&mut self, result: Result<Box<JobObject>, WriteError>, context: &mut Context) {
        match result {
            Ok(object) => {
                self.writer.answered();
                self.observe(*object, Source::Reply, context);
            }
            Err(WriteError::Unknown) => self.writer.went_unanswered(context.now.uptime),
            Err(WriteError::Refused(why)) if self.writer.is_writing_status() => {
                if !self.writer.is_failing() {
                    let cause = context.readiness.crd_problem().unwrap_or(&why);
                    let message = format!("nothing is launched, because status cannot be stored: {cause}");
                    self.report_obstruction(&message, !self.writer.stored().holds_something(), context);
                }
                self.writer.status_refused(context.now.uptime);
            }
            Err(WriteError::Refused(why)) => {
                if self.writer.finalizer_refused(context.now.uptime) {
                    self.report_obstruction(&format!("the finalizer cannot be changed: {why}"), false, context);
                }
            }
        }
    }

    fn report_damage(&self, damage: &Damage, context: &mut Context) {
        let message = format!("{}; nothing is done for this job until that is mended", damage.problem);
        self.report_obstruction(&message, !damage.has_hidden_fields, context);
    }

    /// Any write under an outdated CRD erases the fields that it lacks, so status is not always a safe place to say it.
    fn report_obstruction(&self, message: &str, also_in_status: bool, context: &mut Context) {
        let job = self.spec.id.clone();
        let message = text::line(message);
        if also_in_status {
            context.effects.push(Effect::Explain { job: job.clone(), message: message.clone() });
        }
        let notice = Notice { warning: true, reason: "Obstructed".into(), message };
        context.effects.push(Effect::Notify { job, notice });
    }

    pub fn waits_for_read(&self, number: u64) -> bool {
        self.state.loaded().is_some_and(|job| job.waits_for_read(number))
    }

    pub fn references_read(&mut self, number: u64, answer: ReadAnswer, context: &mut Context) {
        if let Some(job) = self.state.loaded_mut() {
            job.references_read(&self.spec, number, answer, context);
        }
    }

    // Inputs from Mesos.

    pub fn task_updated(&mut self, update: &Update, context: &mut Context) {
        let Some(job) = self.state.loaded_mut() else { return };
        // The counter is behind only in a status that was restored from a backup. It must not hand this number out again.
        let status = job.status_mut();
        status.launches = status.launches.max(launch_number(&update.task.task_id));

        if let Some(EndedTask { task, outcome, at }) = job.read_update(&self.spec, update, context) {
            let may_read_log = self.spec.deleted.is_none() && self.log_requests.has_room_for(&task.step);
            if may_read_log
                && let Some(plan) = self.spec.step(&task.step)
                && let Some(request) = LogRequest::new(&task, &outcome, job.status(), plan, context.config)
            {
                context.effects.push(request.effect(&self.spec.id));
                self.log_requests.add(request);
            }
            job.end_task(&self.spec, &task.id, outcome, at, context);
        }
        if update.state == MesosState::GoneByOperator {
            volume::agent_gone(job.status_mut(), &update.task.agent_id);
        }
        let Some(uuid) = update.uuid.clone() else { return };
        let task = update.task.clone();
        // A result is acknowledged when it is stored. Mesos can always tell again that a task is running.
        if update.state.is_terminal() {
            job.tasks_mut().acknowledge_later(task, uuid);
        } else {
            context.effects.push(Effect::Call(Call::Acknowledge { task, uuid }));
        }
    }

    pub fn can_gather_updates(&self) -> bool {
        self.state.loaded().is_some_and(LoadedJob::can_gather_updates)
    }

    pub fn log_read(&mut self, task_id: &TaskId, logs: Result<Logs, String>, secrets: Result<References, String>) {
        let Some(request) = self.log_requests.take(task_id) else { return };
        if let Some(job) = self.state.loaded_mut() {
            request.record(job.status_mut(), logs, secrets);
        }
    }

    pub fn outputs_read(&mut self, found: OutputsFound, context: &mut Context) {
        if let Some(job) = self.state.loaded_mut() {
            job.outputs_read(&self.spec, found, context);
        }
    }

    pub fn activity_read(&mut self, found: &BTreeMap<TaskId, Activity>, context: &mut Context) {
        if let Some(job) = self.state.loaded_mut() {
            job.activity_read(&self.spec.id, found, context);
        }
    }

    /// Returns whether the status has changed.
    pub fn memory_sampled(&mut self, samples: &BTreeMap<TaskId, u64>) -> bool {
        self.state.loaded_mut().is_some_and(|job| job.memory_sampled(samples))
    }

    pub fn connection_changed(&mut self) {
        if let Some(job) = self.state.loaded_mut() {
            job.tasks_mut().connection_changed();
        }
    }

    pub fn wall_clock_set(&mut self, jump: Jump, now: Moment) {
        if let Some(job) = self.state.loaded_mut() {
            job.wall_clock_set(&self.spec, jump, now);
        }
    }

    // The job's turn.

    /// Moves the job on, and returns what its steps want. Without a new input or a passed deadline it changes nothing.
    pub fn progress(&mut self, loans: &Loans, context: &mut Context, alarm: &mut Alarm) -> Vec<StepRequest> {
        let has_ended = self.has_ended();
        let Some(job) = self.state.loaded_mut() else { return Vec::new() };
        let spec = &self.spec;
        let is_deleted = spec.deleted.is_some();
        // A job that is deleted, invalid or finished starts nothing, but its tasks and its volume are still seen to.
        let plan = if is_deleted || has_ended { None } else { spec.valid_plan() };
        if let Some(plan) = plan {
            job.apply_plan(spec, plan, context);
            borrowing::follow_lender(spec, job.status_mut(), plan, loans);
        }

        let is_past_deadline = plan.is_some_and(|plan| stops::is_past_deadline(job.status(), plan, alarm));
        let stop_all = if is_deleted {
            Some(StopReason::Deleted)
        } else if spec.is_cancelled {
            Some(StopReason::Cancelled)
        } else if is_past_deadline {
            Some(StopReason::DeadlineExceeded)
        } else if plan.is_some_and(|plan| plan.suspend) {
            Some(StopReason::Suspended)
        } else {
            None
        };
        stops::record(job.status_mut(), stop_all, alarm);
        if is_deleted && !has_ended {
            job.status_mut().steps.iter_mut().for_each(outputs::forget_unread);
        }

        let can_launch = !self.writer.is_failing() && spec.plan.is_ok() && context.readiness.can_launch();
        job.withdraw_unwanted_launches(spec, can_launch, context);
        job.give_up_on_unreachable(spec, is_deleted || spec.is_cancelled || is_past_deadline, context, alarm);
        job.release_volume(spec, loans, context, alarm);
        volume::probe_agent(spec, job.status(), &mut self.next_poll, context, alarm);

        let Some(plan) = plan else { return Vec::new() };
        let halt = Halt::of(job.status(), plan, spec.is_cancelled, is_past_deadline);
        let requests = job.advance_steps(spec, plan, halt, loans, context, alarm);
        if can_launch { requests } else { Vec::new() }
    }

    /// The tasks to ask Mesos about are added to `reconcile`, so that one call serves all jobs.
    pub fn supervise(&mut self, reconcile: &mut Vec<TaskAddress>, context: &mut Context, alarm: &mut Alarm) {
        if context.readiness.session().is_some()
            && let Some(job) = self.state.loaded_mut()
        {
            job.supervise(&self.spec, self.writer.stored(), reconcile, context, alarm);
        }
    }

    /// Acknowledges the results that are stored, and writes what is not.
    pub fn store(&mut self, loans: &Loans, slots: &mut WriteSlots, context: &mut Context, alarm: &mut Alarm) {
        if let Some(job) = self.state.loaded_mut() {
            if job.tasks().has_unacknowledged() {
                job.tasks_mut().acknowledge(self.writer.stored_end_test(), context.effects);
            }
        } else if alarm.tick(&mut self.next_poll, REREAD_PERIOD) {
            context.effects.push(Effect::Reread { job: self.spec.id.clone() });
        }
        let reason = self.summarise(loans, context);
        if !self.log_requests.is_empty() {
            return;
        }
        let is_deleted = self.spec.deleted.is_some();
        let has_finalizer = self.writer.has_finalizer();
        let status = self.state.loaded().map(LoadedJob::status);
        let wants_finalizer = self.finalizer.is_wanted(status, has_finalizer, is_deleted, alarm);
        let pace = self.pace(wants_finalizer, reason == Some(Reason::Queued));
        if !self.pacer.may_write(pace, &self.spec.id.uid, slots, alarm) {
            return;
        }
        // A status that cannot be stored must not keep a deleted job from going.
        let skips_status = is_deleted && has_finalizer && !wants_finalizer && self.writer.is_failing();
        let status = if skips_status { None } else { self.state.loaded_mut().map(LoadedJob::status_mut) };
        if let Some(change) = self.writer.next_write(status, wants_finalizer, alarm) {
            let has_launch = self.status().is_some_and(|status| status.launches != self.writer.stored().launches);
            let version = self.writer.version();
            context.effects.push(Effect::Write { job: self.spec.id.clone(), version, change, has_launch });
        } else if let Some(job) = self.state.loaded_mut() {
            job.share_status_if_ended(self.writer.stored());
        }
    }

    /// Returns the job's reason, unless its summary has to stay as it is.
    fn summarise(&mut self, loans: &Loans, context: &Context) -> Option<Reason> {
        let has_ended = self.has_ended();
        let status = self.state.loaded_mut()?.status_mut();
        let is_frozen = if self.spec.deleted.is_some() {
            // Deleting a job is no result, so it is described afresh only to say what the deletion waits for.
            !status.holds_something() && self.writer.stored().gpus == 0
        } else {
            // The steps do not show this failure, so a new summary would undo it.
            has_ended && summary::final_reason(status) == Some(Reason::InvalidSpec)
        };
        if is_frozen {
            return None;
        }
        let circumstances = Circumstances {
            generation: self.spec.generation,
            invalid: if has_ended { None } else { self.spec.plan.as_ref().err().map(String::as_str) },
            suspended: self.spec.valid_plan().is_some_and(|plan| plan.suspend),
            upload: self.spec.upload.as_deref(),
            healthy_when_running: self.spec.healthy_when_running,
            deleting: self.spec.deleted.is_some(),
            borrower: loans.user_of(&self.spec.id.uid),
            outage: context.readiness.outage(context.now.uptime),
        };
        Some(summary::update(status, &circumstances, context.now.wall))
    }

    fn pace(&mut self, wants_finalizer: bool, is_queued: bool) -> Pace {
        // The writer has its own timers for a write that is on its way or has to be repeated.
        let (Some(job), true) = (self.state.loaded_mut(), self.writer.is_idle()) else { return Pace::AtOnce };
        self.writer.set_counters(job.status_mut());
        let is_status_behind = self.writer.is_behind(job.status());
        let has_finalizer = self.writer.has_finalizer();
        if !is_status_behind && wants_finalizer == has_finalizer {
            return Pace::AtOnce;
        }
        let backlog = Backlog {
            status: job.status(),
            stored: self.writer.stored(),
            is_status_behind,
            has_finalizer,
            has_unacknowledged: job.tasks().has_unacknowledged(),
            is_deleted: self.spec.deleted.is_some(),
            generation: self.spec.generation,
            is_queued,
        };
        backlog.pace()
    }

    /// Whether it is time to delete the job for its `ttlSecondsAfterFinished`, or to try that again.
    pub fn is_due_for_deletion(&mut self, alarm: &mut Alarm) -> bool {
        let (Some(ttl), Some(ended)) = (self.spec.ttl, self.state.loaded().and_then(LoadedJob::ended)) else {
            return false;
        };
        // A job never goes before its result could be seen.
        let is_result_stored = self.has_ended() && self.spec.has_ended_with(self.writer.stored());
        if !is_result_stored || self.spec.deleted.is_some() || !alarm.due_by_wall(ended + ttl) {
            return false;
        }
        alarm.tick(&mut self.next_deletion, DELETION_PERIOD)
    }

    // The scheduler's answers, and launches.

    /// Records why a step in the queue has no offer.
    pub fn explain_wait(&mut self, step: &str, explanation: Explanation) -> Explained {
        let (Some(job), Some(plan)) = (self.state.loaded_mut(), self.spec.valid_plan()) else { return Explained::No };
        // The job may have moved on since the step joined the queue.
        let status = job.status_mut();
        let is_it = |position: &usize| status.steps[*position].name == step;
        let Some(position) = ready::positions(status, plan).into_iter().find(is_it) else { return Explained::No };
        let step = &mut status.steps[position];
        let message_before = step.message.clone();
        let reserved_before = step.reserved_agents.clone();
        if !waiting::explain(step, explanation) {
            Explained::No
        } else if step.message == message_before && step.reserved_agents == reserved_before {
            Explained::AsBefore
        } else {
            Explained::Anew
        }
    }

    /// The tasks are killed once the decision is stored.
    pub fn preempt(&mut self, preemption: &Preemption, context: &mut Context) {
        if let Some(job) = self.state.loaded_mut()
            && let Some(message) = stops::preempt(job.status_mut(), preemption)
        {
            let notice = Notice { warning: false, reason: "Preempting".into(), message };
            context.effects.push(Effect::Notify { job: self.spec.id.clone(), notice });
        }
    }

    pub fn give_back_attempt(&mut self, work: &Work, host: &str, context: &mut Context) {
        if let Some(job) = self.state.loaded_mut()
            && evidence::give_back_attempt(job.status_mut(), work)
        {
            let title = work.index.map_or(work.step.clone(), |index| format!("{}/{index}", work.step));
            let message = format!("{title} gets back the retry that it spent on {host}, which is quarantined");
            let notice = Notice { warning: false, reason: "AttemptGivenBack".into(), message };
            context.effects.push(Effect::Notify { job: self.spec.id.clone(), notice });
        }
    }

    /// The steps after this one, if the job's last launch was only a moment ago. They will then soon need offers too.
    pub fn imminent_steps(&self, step: &str, now: Uptime) -> Option<ImminentSteps> {
        let plan = self.spec.valid_plan()?;
        let position = plan.position(step)?;
        let is_quick = now.since(self.last_launch?) < ImminentSteps::WITHIN;
        // With a volume, only offers of its own agent would be of use.
        if !is_quick || plan.steps[position].array().is_some() || self.status()?.volume().is_some() {
            return None;
        }
        let mut later = (position + 1..plan.steps.len()).filter(|later| plan.graph.are_related(position, *later));
        Some(ImminentSteps { next: plan.steps[later.next()?].shape.clone(), count: 1 + later.count() })
    }

    /// Records in status what a step was granted. The launches are dispatched when that is stored.
    pub fn record_launches(&mut self, step: &str, grants: Vec<Grant>, context: &Context) -> Vec<PendingLaunch> {
        let (Some(job), Some(plan)) = (self.state.loaded_mut(), self.spec.valid_plan()) else { return Vec::new() };
        let Some(position) = plan.position(step) else { return Vec::new() };
        self.last_launch = Some(context.now.uptime);
        self.log_requests.step_launched(step);
        job.record_launches(&self.spec.id, plan, position, grants, context)
    }

    pub fn launch_state(&self, launch: &PendingLaunch) -> LaunchState {
        self.state.loaded().map_or(LaunchState::Withdrawn, |job| job.launch_state(launch, self.writer.stored()))
    }

    pub fn dispatch_launch(
        &mut self,
        launch: &PendingLaunch,
        offer_ids: &[OfferId],
        now: Uptime,
    ) -> Option<TaskLaunch> {
        self.state.loaded_mut()?.dispatch_launch(&self.spec, launch, self.writer.stored(), offer_ids, now)
    }

    pub fn withdraw_launch(&mut self, task_id: &TaskId, context: &mut Context) {
        if let Some(job) = self.state.loaded_mut() {
            job.withdraw_launch(&self.spec, task_id, context);
        }
    }

    // The volume.

    pub fn volume_id(&self) -> Option<VolumeId> {
        volume::volume_id(self.status()?)
    }

    pub fn volume_agent(&self) -> Option<&AgentId> {
        self.status()?.volume()?.agent_id.as_ref()
    }

    /// Whether the job waits for its volume to be destroyed, both by what is stored and by what is to be.
    pub fn is_releasing_volume(&self) -> bool {
        self.status().is_some_and(volume::is_releasing) && volume::is_releasing(self.writer.stored())
    }

    /// Whether the job's volume may be destroyed wherever it turns up.
    pub fn has_given_up_volume(&self) -> bool {
        self.status().is_some_and(volume::is_given_up) && volume::is_given_up(self.writer.stored())
    }

    pub fn loan_record(&self) -> Option<LoanRecord> {
        LoanRecord::of(&self.spec, self.status())
    }

    /// Returns whether the volume has turned up under another agent id.
    pub fn volume_seen(&mut self, id: &VolumeId, agent_id: &AgentId) -> bool {
        self.state.loaded_mut().is_some_and(|job| volume::follow_volume(job.status_mut(), id, agent_id))
    }

    pub fn volume_destroyed(&mut self) {
        if let Some(job) = self.state.loaded_mut() {
            volume::destroyed(job.status_mut());
        }
    }

    // When the job is gone.

    /// The live tasks that Mesos may have heard of.
    pub fn sent_tasks(&self) -> Vec<TaskAddress> {
        self.state.loaded().into_iter().flat_map(LoadedJob::sent_tasks).map(TaskAddress::of).collect()
    }

    /// There is nowhere left to store a result, so no acknowledgement has anything to wait for.
    pub fn acknowledge_all(&mut self, effects: &mut Vec<Effect>) {
        if let Some(job) = self.state.loaded_mut() {
            job.tasks_mut().acknowledge(|_| true, effects);
        }
    }
}
