//! Follows a job's tasks from their launch to their end, and decides what each end means for its step.
//!
//! Every decision changes the job's status first. Only a stored change leads to a launch, a kill or an acknowledgement.

pub mod bad_rank;
pub mod checks;
pub mod end;
pub mod environment;
pub mod evidence;
mod gpu_use;
mod held_ends;
mod helpers;
pub mod idleness;
pub mod images;
mod indexes;
pub mod inputs;
pub mod launch_gate;
mod log_tail;
pub mod outcome;
pub mod outputs;
pub mod retry;
pub mod saves;
pub mod stops;
pub mod store_requests;
mod tasks;
pub mod time_limits;
pub mod usage;
mod watchdog;

use std::collections::BTreeSet;
use std::time::Duration;

use self::gpu_use::GpuMeters;
use self::held_ends::HeldEnds;
use self::idleness::Idleness;
use self::inputs::{ReadResult, StepInputs};
use self::launch_gate::LaunchGate;
use self::log_tail::{Known, LogRequest, LogRequests};
use self::outcome::start_failure::{self, StartFailure};
use self::outcome::{Ending, Outcome, Verdict, bad_gpu};
use self::outputs::OutputReads;
use self::store_requests::StoreRequests;
use self::tasks::Tasks;
use self::usage::Peaks;
use self::watchdog::Watchdog;
use super::context::Context;
use super::spec::JobSpec;
use super::summary::step::{set_failed, set_waiting, task_on_host};
use super::workspace::volume;
use crate::interface::{LaunchState, PendingLaunch, ReadAnswer, Turn};
use gpujob_core::api::{JobStatus, OnUnreachable, Reason, StepPhase, StepStatus, TaskRecord, TaskState};
use gpujob_core::engine_io::{Call, Cause, Effect, Measurement, MesosState, Notice, TaskLaunch, Update};
use gpujob_core::inspect::fetch_failure;
use gpujob_core::model::gpu::{GpuSample, GpuTotals};
use gpujob_core::model::ids::{JobRef, OfferId, TaskAddress, TaskId};
use gpujob_core::model::offer::sum_pieces;
use gpujob_core::model::references::References;
use gpujob_core::model::report::{Report, Sample};
use gpujob_core::model::sandbox::Logs;
use gpujob_core::model::text;
use gpujob_core::model::time::{Alarm, Moment, Uptime};
use gpujob_core::plan::{Plan, StepPlan};

/// The state of one job's tasks that is not in status. A new leader starts without it.
#[derive(Default)]
pub struct Attempts {
    pub gate: LaunchGate,
    pub tasks: Tasks,
    pub inputs: StepInputs,
    pub output_reads: OutputReads,
    pub store: StoreRequests,
    /// Status writes wait for these reads, so that a failure is never shown without its cause.
    pub log_requests: LogRequests,
    pub held_ends: HeldEnds,
    pub peaks: Peaks,
    pub gpu_meters: GpuMeters,
    pub idleness: Idleness,
    pub watchdog: Watchdog,
    /// A job gets only one Event about failed saves, since an array would send thousands.
    pub has_warned_of_saves: bool,
    has_warned_of_executor: bool,
}

impl Attempts {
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
        if sum_pieces(&task.pieces).has_gpus() {
            self.gpu_meters.launched(launch.task_id.clone());
        }
        Some(task)
    }

    /// Withdraws the step's unsent launches if an object that was read is missing or unusable.
    pub fn references_read(
        &mut self,
        spec: &JobSpec,
        status: &mut JobStatus,
        plan: &StepPlan,
        answer: ReadAnswer,
        context: &mut Context,
    ) {
        let result = self.inputs.take_answer(plan, answer);
        if let ReadResult::Complete { secret_versions, image_digests } = result {
            if let Some(step) = status.steps.iter_mut().find(|step| step.name == plan.name) {
                images::pin(step, image_digests);
            }
            for task in status.live_tasks_mut().filter(|task| task.step == plan.name && self.gate.is_unsent(&task.id)) {
                task.secret_versions = secret_versions.clone();
            }
            return;
        }
        self.withdraw_launches_of(spec, status, &plan.name, context);
        if let (ReadResult::EnvironmentGone, Some(step)) =
            (&result, status.steps.iter_mut().find(|step| step.name == plan.name))
        {
            environment::forget(step);
        }
        let is_waiting = |step: &&mut StepStatus| step.name == plan.name && !step.has_tasks_under_way();
        // An array with running indexes keeps its message, and tries again.
        let step = status.steps.iter_mut().find(is_waiting);
        match (result, step) {
            (ReadResult::Missing { what, change }, step) => {
                self.inputs.await_change(&spec.id, plan, &what, change, context.reads);
                if let Some(step) = step {
                    set_waiting(step, Reason::MissingReference, &format!("waits for {what}"));
                }
            }
            (ReadResult::Invalid { reason, problem }, Some(step)) => {
                set_failed(step, reason, &format!("{} {problem}", plan.name), context.now.wall);
            }
            (ReadResult::Invalid { .. }, None) => self.inputs.retry_later(&plan.name, context.now.uptime),
            (ReadResult::Complete { .. } | ReadResult::Changed | ReadResult::EnvironmentGone, _) => {}
        }
    }

    /// Withdraws the unwanted launches, or all launches unless `can_launch`, so that their offers can be answered.
    pub fn withdraw_unwanted_launches(
        &mut self,
        spec: &JobSpec,
        status: &mut JobStatus,
        can_launch: bool,
        context: &mut Context,
    ) {
        let mut unwanted: BTreeSet<&TaskId> = self.gate.unsent().collect();
        if can_launch && !unwanted.is_empty() {
            for task in status.steps.iter().flat_map(|step| &step.tasks) {
                // A launch from before a new upload is withdrawn, since its record names the old upload.
                let uses_upload = task.upload.is_some() || !task.prepares_workspace();
                let has_old_upload = uses_upload && spec.step(&task.step).is_none_or(|step| step.upload != task.upload);
                if task.stop_reason.is_none() && !has_old_upload {
                    unwanted.remove(&task.id);
                }
            }
        }
        let unwanted: Vec<TaskId> = unwanted.into_iter().cloned().collect();
        for task_id in &unwanted {
            self.withdraw_launch(spec, status, task_id, context);
        }
    }

    pub fn withdraw_launches_of(&mut self, spec: &JobSpec, status: &mut JobStatus, step: &str, context: &mut Context) {
        let unsent: Vec<TaskId> = self.gate.unsent_of_step(step).cloned().collect();
        for task_id in &unsent {
            self.withdraw_launch(spec, status, task_id, context);
        }
    }

    /// Does nothing if the launch has been sent.
    pub fn withdraw_launch(&mut self, spec: &JobSpec, status: &mut JobStatus, task_id: &TaskId, context: &mut Context) {
        if self.gate.is_unsent(task_id) {
            self.end_task(spec, status, task_id, Outcome::never_launched(), context.now.wall, context);
        }
    }

    /// `status` must list the steps of `plan`.
    pub fn watch(
        &mut self,
        job: &JobRef,
        status: &mut JobStatus,
        plan: &Plan,
        context: &mut Context,
        alarm: &mut Alarm,
    ) {
        checks::apply_thresholds(status, plan, alarm);
        self.watchdog.stop_hung(plan, status);
        self.watchdog.look(job, plan, status, context.effects, alarm);
        self.output_reads.start(job, plan, status, context.effects, alarm);
    }

    /// Sends the kills that are due, and adds the tasks that Mesos should be asked about to `reconcile`.
    pub fn supervise(
        &mut self,
        spec: &JobSpec,
        status: &mut JobStatus,
        stored: &JobStatus,
        reconcile: &mut Vec<TaskAddress>,
        context: &mut Context,
        alarm: &mut Alarm,
    ) {
        let stored_stops = stops::stopping(stored);
        // Skip unsent tasks: a reconciliation could overtake the launch, and Mesos would answer "gone".
        for task in status.live_tasks_mut().filter(|task| !self.gate.is_unsent(&task.id)) {
            if self.tasks.give_up_on_answer(&task.id, alarm.now.uptime) {
                tasks::set_unreachable(task, alarm.now.wall);
                // The job needs another turn to act on the unreachable task.
                alarm.set_for_now();
            }
            if self.tasks.should_reconcile(task, context.config.reconcile_period, alarm) {
                reconcile.push(TaskAddress::of(task));
            }
            if task.stop_reason.is_none() || task.state == TaskState::Unreachable {
                continue;
            }
            // A kill waits until its reason is stored. A deletion is stored already, in the object itself.
            let is_stop_stored = spec.deleted.is_some() || stored_stops.contains(&task.id);
            if is_stop_stored && self.tasks.should_kill(&task.id, alarm) {
                context.effects.push(Effect::Call(Call::Kill { task: TaskAddress::of(task) }));
            }
        }
    }

    /// Whether updates may wait to share a turn, because the end of one task changes nothing for the others.
    pub fn can_gather_updates(&self, status: &JobStatus) -> bool {
        let is_wide_array =
            |step: &StepStatus| step.array_size.is_some() && !step.is_finished() && step.tasks.len() > 1;
        // Do not delay updates while a launch is unsent: an update may detach its task, and must withdraw it in time.
        let has_unsent = self.gate.unsent().next().is_some();
        status.steps.iter().any(is_wide_array) || status.detached_tasks.len() > 1 && !has_unsent
    }

    /// An update that ends a task is acknowledged only when that end is stored.
    pub fn task_updated(&mut self, spec: &JobSpec, status: &mut JobStatus, update: &Update, context: &mut Context) {
        // The counter must never hand out a number that a task has. It is behind only after a restore from a backup.
        status.launches = status.launches.max(update.task.task_id.launch());
        self.update_live_task(spec, status, update, None, context);
        if let (MesosState::Finished, Some(report)) = (update.state, outcome::report_of(update)) {
            self.success_reported(spec, status, &update.task.task_id, report, context);
        }
        if update.state == MesosState::GoneByOperator {
            volume::agent_gone(status, &update.task.agent_id);
        }
        let Some(uuid) = update.uuid.clone() else { return };
        let call = Call::Acknowledge { task: update.task.clone(), uuid };
        if update.state.is_terminal() {
            self.tasks.acknowledge_later(&update.task.task_id, call);
        } else {
            // Nothing is lost if this update is never stored, since Mesos can always tell again that a task is running.
            context.effects.push(Effect::Call(call));
        }
    }

    /// Takes what status still lacks from the report. The master's echo of the success may have ended the task earlier.
    fn success_reported(
        &mut self,
        spec: &JobSpec,
        status: &mut JobStatus,
        task_id: &TaskId,
        report: &Report,
        context: &mut Context,
    ) {
        if spec.has_ended_with(status) {
            return;
        }
        if let Some(task) = status.steps.iter_mut().flat_map(|step| &mut step.tasks).find(|task| task.id == *task_id) {
            usage::raise_peak(task, report.peak_memory_mib);
        }
        if let Some(totals) = &report.gpu {
            gpu_use::reported_late(status, task_id, totals);
        }
        self.log_requests.reported_late(status, task_id, report);
        outputs::reported(spec, status, task_id, report, context);
    }

    pub fn sampled(
        &mut self,
        spec: &JobSpec,
        status: &JobStatus,
        from: &TaskAddress,
        sample: Sample,
        context: &mut Context,
    ) -> Turn {
        let Some(task) = status.live_task(&from.task_id).filter(|task| task.agent_id == from.agent_id) else {
            return Turn::NotNeeded;
        };
        let now = context.now.uptime;
        let silent = Duration::from_millis(sample.silent_millis);
        let may_have_hung = spec.step(&task.step).is_some_and(|plan| self.watchdog.sampled(task, plan, silent, now));
        let has_new_peak = sample.peak_memory_mib.is_some_and(|peak| self.peaks.sampled(task, peak));
        let turn = if may_have_hung || has_new_peak { Turn::Soon } else { Turn::NotNeeded };
        match &sample.gpu {
            Some(sample) => turn.max(self.gpus_sampled(spec, task, sample, context)),
            None => turn,
        }
    }

    fn gpus_sampled(&mut self, spec: &JobSpec, task: &TaskRecord, sample: &GpuSample, context: &mut Context) -> Turn {
        if task.gpus == 0 || task.is_preparation() {
            return Turn::NotNeeded;
        }
        let unused_before = self.gpu_meters.unused_gpus(task);
        self.take_in_gpu_totals(&spec.id, task, &sample.totals, context);
        let idle_for = Duration::from_millis(sample.all_idle_millis);
        let turn = self.idleness.sampled(task, idle_for, spec.idle_limit(context.config), context.now);
        if self.gpu_meters.unused_gpus(task) == unused_before { turn } else { turn.max(Turn::Soon) }
    }

    fn take_in_gpu_totals(&mut self, job: &JobRef, task: &TaskRecord, totals: &GpuTotals, context: &mut Context) {
        if let Some(time) = self.gpu_meters.take_in(task, totals, context.now.wall) {
            context.count_measured(job, time);
        }
    }

    pub fn log_read(
        &mut self,
        spec: &JobSpec,
        status: &mut JobStatus,
        task_id: &TaskId,
        logs: Result<Logs, String>,
        secrets: Result<References, String>,
        context: &mut Context,
    ) {
        match self.held_ends.answered(task_id) {
            Some(update) => self.update_live_task(spec, status, &update, Some(&logs.unwrap_or_default()), context),
            None => self.log_requests.answered(status, task_id, logs, secrets),
        }
    }

    /// `logs` is what was read for an update that has been held.
    fn update_live_task(
        &mut self,
        spec: &JobSpec,
        status: &mut JobStatus,
        update: &Update,
        logs: Option<&Logs>,
        context: &mut Context,
    ) {
        let Some(session) = context.readiness.session() else { return };
        volume::confirm_creation(status, update);
        let Some(task) = status.live_tasks_mut().find(|task| task.id == update.task.task_id) else { return };
        self.tasks.updated(&task.id);
        // Use the agent's time only if it lies between the launch and now. Otherwise the agent's clock is off, so use
        // the present, which makes no time limit expire early.
        let launched = task.launch_time.as_ref().map_or(context.now.wall, Moment::from);
        let at = update.at.filter(|at| (launched..=context.now.wall).contains(at)).unwrap_or(context.now.wall);
        let Some(mut outcome) = outcome::of_update(update, task, &session.framework_id) else {
            tasks::update_task(task, update.state, at, context.now.wall);
            return checks::take_in(task, update.health, context.now.wall);
        };
        // Decline the offers of a launch that never reached Mesos, since this framework still holds them.
        let offers = self.tasks.offers_of(&task.id);
        if outcome.verdict == Verdict::NeverLaunched && update.cause == Cause::NotKnown && !offers.is_empty() {
            context.effects.push(Effect::Call(Call::decline(offers.to_vec(), Duration::ZERO)));
        }
        let report = outcome::report_of(update);
        usage::raise_peak(task, report.and_then(|report| report.peak_memory_mib));
        if let Some(totals) = report.and_then(|report| report.gpu.as_ref()) {
            self.take_in_gpu_totals(&spec.id, task, totals, context);
        }
        let task = task.clone();
        if let Some(blamed) = bad_gpu::blame_gpu(update, &task) {
            // A helper that is stopped after its step's success has not failed. Its GPU is quarantined all the same.
            let has_step_succeeded =
                status.steps.iter().any(|step| step.name == task.step && step.phase == StepPhase::Succeeded);
            outcome = if has_step_succeeded { Outcome { bad_gpu: blamed.bad_gpu, ..outcome } } else { blamed };
        }
        let mut known = report.map(Known::Report);
        if let Some(plan) = spec.step(&task.step) {
            outcome = start_failure::blame_missing_mount(outcome, update, &task, plan);
            if let Some(failure) = StartFailure::of(update, &outcome, &task, plan) {
                let Some(logs) = logs else { return self.held_ends.hold(update) };
                outcome = failure.blame_executor(logs).unwrap_or(outcome);
            }
            if outcome.reason == Reason::FetchFailed && start_failure::is_failed_download(update) {
                let stderr = logs.and_then(|logs| logs.mesos_stderr.as_ref());
                if let Some(cause) = stderr.and_then(|stderr| fetch_failure::explain(stderr, &plan.fetch)) {
                    outcome.detail = cause;
                    known = Some(Known::Detail);
                } else {
                    let has_fetched_upload = plan.upload.is_some() && plan.plan_of_task(task.index).is_entrypoint();
                    outcome.detail = fetch_failure::without_cause(&plan.fetch, has_fetched_upload);
                }
            }
            if context.config.image_proxy.is_some()
                && let Some(blamed) = images::blame_proxy(&outcome, &update.message.0)
            {
                outcome = blamed.unless_stopped(&task);
                self.inputs.pull_failed(&task.step);
            }
            if outcome.reason == Reason::ExecutorUnavailable && plan.array().is_some() {
                self.warn_of_executor(&spec.id, &task, &outcome, context);
            }
        }
        let outcome = with_continuation(environment::explain_build(outcome, &task, report), &task, spec, status, at);
        let request = LogRequest::of(spec, status, &task, &outcome, context.config);
        self.end_task(spec, status, &task.id, outcome, at, context);
        if let Some(request) = request {
            self.log_requests.serve(&spec.id, status, request, known, context.effects);
        }
    }

    /// An array's message only counts its indexes, so one Event names the fix.
    fn warn_of_executor(&mut self, job: &JobRef, task: &TaskRecord, outcome: &Outcome, context: &mut Context) {
        if !std::mem::replace(&mut self.has_warned_of_executor, true) {
            let message = text::line(&format!("{} {}", task_on_host(task), outcome.detail));
            let notice = Notice { warning: true, reason: outcome.reason.to_string(), message };
            context.effects.push(Effect::Notify { job: job.clone(), notice });
        }
    }

    /// An unreachable task may still be running, so it is given up on only if its step allows that, the job is over,
    /// or the task only builds an environment.
    pub fn give_up_on_unreachable(
        &mut self,
        spec: &JobSpec,
        status: &mut JobStatus,
        is_job_over: bool,
        context: &mut Context,
        alarm: &mut Alarm,
    ) {
        let mut overdue = Vec::new();
        for task in status.live_tasks() {
            let Some(since) = &task.unreachable_time else { continue };
            let policy = spec.step(&task.step).and_then(|step| step.retries.on_unreachable);
            let may_give_up = is_job_over || task.builds_environment || policy == Some(OnUnreachable::Relaunch);
            // Mesos must confirm the state first, since the agent may have come back unheard.
            let is_confirmed = self.tasks.is_confirmed(&task.id);
            if may_give_up && is_confirmed && alarm.due_by_wall(Moment::after(since) + context.config.unreachable_grace)
            {
                overdue.push(task.clone());
            }
        }
        for task in overdue {
            let detail = "stayed unreachable, and may have run";
            let outcome = Outcome::new(Verdict::InfrastructureFailure, Reason::Unreachable, detail);
            let outcome = with_continuation(outcome.unless_stopped(&task), &task, spec, status, context.now.wall);
            self.end_task(spec, status, &task.id, outcome, context.now.wall, context);
        }
    }

    pub fn give_up_for_retry(
        &mut self,
        spec: &JobSpec,
        status: &mut JobStatus,
        tasks: &[TaskId],
        context: &mut Context,
    ) {
        for task_id in tasks {
            let detail = "was given up by a new retryId while unreachable, and may have run";
            let outcome = Outcome::new(Verdict::Interrupted, Reason::Unreachable, detail);
            if status.live_task(task_id).is_some() {
                self.end_task(spec, status, task_id, outcome, context.now.wall, context);
            } else {
                saves::finish(status, task_id, outcome, context);
            }
        }
    }

    fn end_task(
        &mut self,
        spec: &JobSpec,
        status: &mut JobStatus,
        task_id: &TaskId,
        outcome: Outcome,
        at: Moment,
        context: &mut Context,
    ) {
        self.gate.withdraw(task_id);
        self.tasks.ended(task_id);
        let is_rank = task_id.step().and_then(|step| spec.step(step)).is_some_and(|plan| plan.gang().is_some());
        self.watchdog.task_ended(task_id, is_rank);
        self.peaks.task_ends(status, task_id);
        self.gpu_meters.task_ends(status, task_id, &outcome, at);
        self.idleness.task_ends(status, task_id);
        if outcome.reason == Reason::Reclaimed {
            context.effects.push(Effect::Measure(Measurement::Reclaimed { namespace: spec.id.namespace.clone() }));
        }
        if outcome.is_failure() {
            context.effects.push(Effect::Measure(Measurement::Failed { reason: outcome.reason.clone() }));
        }
        let infrastructure_retries = context.config.infrastructure_retries;
        let ending = Ending { outcome, at, now: context.now.wall, infrastructure_retries };
        if let Some(task) = end::record_end(status, task_id, &ending) {
            if ending.outcome.may_have_run {
                context.gpu_times.extend(usage::gpu_time(&spec.id.namespace, &task));
            }
            context.bad_gpus.extend(evidence::of_bad_gpu(&spec.id, &task, &ending.outcome));
            if let Some((task, outcome)) = end::apply_end(status, spec.valid_plan(), task, &ending) {
                context.evidence.extend(evidence::of(&spec.id, status, &task, &outcome));
            }
        }
        // Only the task's own step rereads its Secrets, for its next attempt. If other steps did too, each index that
        // ends in a busy array would take them out of the queue.
        let is_idle = |step: &&StepStatus| Some(step.name.as_str()) == task_id.step() && step.live_task().is_none();
        if let Some(step) = status.steps.iter().find(is_idle) {
            self.inputs.forget(&step.name);
        }
    }
}

fn with_continuation(outcome: Outcome, task: &TaskRecord, spec: &JobSpec, status: &JobStatus, at: Moment) -> Outcome {
    match (status.steps.iter().find(|step| step.name == task.step), spec.step(&task.step)) {
        (Some(step), Some(plan)) => time_limits::continue_if_allowed(outcome, task, step, plan, at),
        _ => outcome,
    }
}
