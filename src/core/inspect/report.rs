//! The report on a job, worked out from its status. `-o json` prints it, so its fields must never change.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::receipt::{self, GpuStep, Tally};
use super::text::sanitize;
use super::timing::{RunningPeriod, Span, epoch_seconds, running_periods};
use super::uploads::{self, results_of_other_uploads};
use crate::api::{GpuJobSpec, GpuUse, JobPhase, JobStatus, StepPhase, StepStatus, TaskRecord};
use crate::model::objects::JobObject;
use crate::model::time::Moment;

const UNSEEN_MESSAGE: &str = "no controller has seen this spec yet; if that lasts, ask `gpujob doctor`";

/// All text in a report is safe to print on a terminal, but for parameters, outputs and an array's values. Programs
/// read those, so they are as they were written.
#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "JobReport")]
pub struct Report {
    pub namespace: String,
    pub name: String,
    /// This is `None` until a controller has seen the current spec.
    pub phase: Option<JobPhase>,
    pub message: String,
    /// The time from when the first step began to wait until the job's end, or until now.
    pub seconds: u64,
    /// This counts all attempts, including running ones and those that status no longer lists.
    pub gpu_hours: f64,
    /// The lines of the receipt for the job's GPUs. They are for people, and their wording may change.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpu_receipt: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<String, String>,
    /// The digest of the job's present upload.
    pub upload: Option<String>,
    /// The steps and indexes that have succeeded with another upload, such as `prepare, sweep (indexes 0-3)`.
    pub results_of_earlier_uploads: Option<String>,
    /// The first of the workspace's files that the present upload or a download did not replace, since a step had written them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept_files: Vec<String>,
    /// How many such files there are.
    pub kept_file_count: Option<u32>,
    pub steps: Vec<Step>,
    /// Steps that an edit has removed or renamed, and that still have attempts on record.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub removed_steps: Vec<RemovedStep>,
    #[serde(skip)]
    pub span: Span,
}

#[derive(Serialize, JsonSchema)]
pub struct RemovedStep {
    pub name: String,
    pub attempts: Vec<Attempt>,
}

#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    pub name: String,
    pub phase: StepPhase,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub waiting_seconds: u64,
    pub running_seconds: u64,
    /// The steps that it needs, unless that is only the one before it.
    pub needs: Option<Vec<String>>,
    pub array: Option<Array>,
    /// What its tasks have held and used, if any has run with GPUs.
    pub gpu: Option<Tally>,
    /// The same in words.
    pub gpu_receipt: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub outputs: BTreeMap<String, String>,
    /// The digest of each of its artifacts, once it has succeeded.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub artifacts: BTreeMap<String, String>,
    /// Whose result it has taken from the cache, or else why it ran.
    pub cache_note: Option<String>,
    /// Which of its changed files were not saved, and why.
    pub left_out: Option<String>,
    /// Where its Python environment has come from.
    pub python_note: Option<String>,
    pub attempts: Vec<Attempt>,
    pub log_tail: Option<String>,
    /// The time from when the step could start until its end. Periods from before an edit lie before this span.
    #[serde(skip)]
    pub span: Span,
    #[serde(skip)]
    pub running_periods: Vec<RunningPeriod>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "StepArray")]
pub struct Array {
    pub size: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub failed_indexes: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub skipped_indexes: String,
    #[serde(skip)]
    pub skipped: u32,
    /// Its indexes write outputs, which only the store has.
    #[serde(skip)]
    pub has_outputs: bool,
    /// Empty until `Report::add_values`, since status does not have the values.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<ArrayValue>,
}

#[derive(Serialize, JsonSchema)]
pub struct ArrayValue {
    pub index: u32,
    pub value: String,
    pub phase: StepPhase,
}

#[skip_serializing_none]
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    pub task_id: String,
    /// Unlike the attempt's number, the launch number never repeats within a job.
    pub launch: u64,
    pub attempt: u32,
    /// It builds the step's Python environment, and has the number 0.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub builds_environment: bool,
    pub index: Option<u32>,
    pub group: Option<String>,
    pub host: String,
    /// The addresses of the task's named ports, while the task is live.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub addresses: BTreeMap<String, String>,
    /// Whether it is ready for requests, while it is live and has ports or a readiness check.
    pub ready: Option<bool>,
    pub gpus: u32,
    /// How well it has used its GPUs, if it has ended and was measured. Status can be hours behind on a live task's use.
    pub gpu: Option<GpuUse>,
    #[serde(rename = "peakMemoryMiB", skip_serializing_if = "Option::is_none")]
    pub peak_memory_mib: Option<u64>,
    /// The time for which the task held its resources.
    pub seconds: u64,
    pub gpu_hours: f64,
    pub reason: String,
    pub exit_code: Option<i32>,
    /// The digest of the upload that it ran with.
    pub upload: Option<String>,
    /// After an edit, the step's name and the attempt's number may not be enough to ask `gpujob logs` for this task.
    #[serde(skip)]
    pub needs_launch_number: bool,
}

impl Report {
    pub fn new(job: &JobObject, now: Moment) -> Self {
        let status = job.status.clone().unwrap_or_default();
        // The report on a job that has ended must not change as time passes.
        let now = epoch_seconds(&status.completion_time).unwrap_or(whole_seconds(now));
        let start = match epoch_seconds(&status.start_time) {
            // Only the first run began to wait when the job was created.
            Some(start) if status.run > 1 => start,
            _ => whole_seconds(job.created),
        };
        let steps = steps(&status, job.spec.as_ref().ok(), start, now);
        let span = span_of_job(&steps, start);
        let is_current = status.observed_generation == job.generation;
        let message = match (&job.status, &status.message) {
            (Err(problem), _) => problem,
            (Ok(_), Some(message)) if is_current => message,
            (Ok(_), _) => UNSEEN_MESSAGE,
        };
        let upload = job.spec.as_ref().ok().and_then(|spec| spec.upload.as_deref());
        let earlier_results = if is_current { results_of_other_uploads(&status, upload) } else { Vec::new() };
        // Kept files (those that an upload did not replace) are shown only once the present upload is unpacked. Until
        // then, status lists those of an earlier upload.
        let workspace = status.workspace.as_ref().filter(|own| upload.is_none() || own.upload.as_deref() == upload);
        let kept_files = workspace.map_or(&[][..], |workspace| &workspace.kept_files);
        Self {
            namespace: job.job.namespace.clone(),
            name: job.job.name.clone(),
            phase: current_phase(job),
            message: sanitize(message),
            seconds: span.seconds(),
            gpu_hours: rounded_hours(gpu_seconds(&status, now)),
            gpu_receipt: gpu_receipt(&steps),
            parameters: job.spec.as_ref().ok().and_then(|spec| spec.parameters.clone()).unwrap_or_default(),
            upload: upload.map(sanitize),
            results_of_earlier_uploads: (!earlier_results.is_empty())
                .then(|| sanitize(&uploads::list(&earlier_results))),
            kept_files: kept_files.iter().map(|path| sanitize(path)).collect(),
            kept_file_count: workspace.and_then(|workspace| workspace.kept_file_count),
            steps,
            removed_steps: removed_steps(&status, now),
            span,
        }
    }

    /// `status` must be that of the step at `position`.
    pub fn add_values(&mut self, position: usize, status: &StepStatus, values: &[String]) {
        let Some(array) = self.steps.get_mut(position).and_then(|step| step.array.as_mut()) else { return };
        let running: BTreeSet<u32> =
            status.tasks.iter().filter(|task| task.is_live()).filter_map(|task| task.index).collect();
        for (index, value) in (0..).zip(values) {
            let phase = if status.completed_indexes.contains(index) {
                StepPhase::Succeeded
            } else if status.failed_indexes.contains(index) {
                StepPhase::Failed
            } else if running.contains(&index) {
                StepPhase::Running
            } else if status.skipped_indexes.contains(index) || status.is_finished() {
                StepPhase::Skipped
            } else {
                StepPhase::Waiting
            };
            array.values.push(ArrayValue { index, value: value.clone(), phase });
        }
    }

    /// Returns the steps that have succeeded out of all steps, such as `2/3`.
    pub fn progress(&self) -> String {
        let succeeded = self.steps.iter().filter(|step| step.phase == StepPhase::Succeeded).count();
        format!("{succeeded}/{}", self.steps.len())
    }
}

/// This is `None` until a controller has seen the current spec.
pub fn current_phase(job: &JobObject) -> Option<JobPhase> {
    job.status.as_ref().ok().filter(|status| status.observed_generation == job.generation)?.phase
}

fn steps(status: &JobStatus, spec: Option<&GpuJobSpec>, job_start: i64, now: i64) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    for (position, step) in status.steps.iter().enumerate() {
        let needs = status.needs_of(position);
        let mut previous_end = needs.iter().map(|needed| steps[*needed].span.to).fold(job_start, i64::max);
        // With `perIndex`, an array can start before the array that it needs has ended.
        if step.needed_steps.is_some()
            && let Some(start) = epoch_seconds(&step.start_time)
        {
            previous_end = previous_end.min(start.max(job_start));
        }
        let mut report = Step::new(step, status, spec, previous_end, now);
        if step.needed_steps.is_some() {
            report.needs = Some(needs.iter().map(|needed| steps[*needed].name.clone()).collect());
        }
        steps.push(report);
    }
    steps
}

fn span_of_job(steps: &[Step], job_start: i64) -> Span {
    let mut from = job_start;
    let mut to = job_start;
    for step in steps {
        to = to.max(step.span.to);
        for period in &step.running_periods {
            from = from.min(period.span.from);
        }
    }
    Span::new(from, to)
}

/// Adds the live tasks to the figure in status, which counts only attempts that have ended.
fn gpu_seconds(status: &JobStatus, now: i64) -> u64 {
    let mut total = status.gpu_seconds;
    for task in status.live_tasks() {
        let seconds = Span::between(&task.launch_time, &None, now).map_or(0, Span::seconds);
        total = total.saturating_add(seconds.saturating_mul(task.gpus.into()));
    }
    total
}

fn gpu_receipt(steps: &[Step]) -> Vec<String> {
    let gpu_steps = steps.iter().filter_map(|step| Some(GpuStep { name: &step.name, tally: step.gpu.as_ref()? }));
    receipt::lines(&Vec::from_iter(gpu_steps), steps.len() > 1)
}

fn removed_steps(status: &JobStatus, now: i64) -> Vec<RemovedStep> {
    let mut names: BTreeSet<&str> = status.recorded_tasks().map(|task| task.step.as_str()).collect();
    for step in &status.steps {
        names.remove(step.name.as_str());
    }
    let removed_step =
        |name| RemovedStep { name: sanitize(name), attempts: attempts(&status.tasks_of(name), false, now) };
    names.into_iter().map(removed_step).collect()
}

impl Step {
    /// `previous_end` is when the last of the step's needs ended.
    fn new(step: &StepStatus, status: &JobStatus, spec: Option<&GpuJobSpec>, previous_end: i64, now: i64) -> Self {
        let periods = running_periods(step, status, previous_end, now);
        let span = span_of_step(step, &periods, previous_end, now);
        let seconds_running_in_span = periods.iter().map(|period| period.span.intersection(span).seconds()).sum();
        let tasks = status.tasks_of(&step.name);
        let gpu = Tally::of_step(step, &tasks, spec, now);
        let results = step.results.as_deref();
        let artifacts = results.into_iter().flat_map(|results| &results.artifacts);
        let declared = spec.and_then(|spec| spec.steps.iter().find(|declared| declared.name == step.name));
        Self {
            name: sanitize(&step.name),
            phase: step.phase,
            reason: step.reason.as_ref().map(|reason| sanitize(&reason.to_string())),
            message: step.message.as_deref().map(sanitize),
            waiting_seconds: span.seconds().saturating_sub(seconds_running_in_span),
            running_seconds: periods.iter().map(|period| period.span.seconds()).sum(),
            array: step.array_size.map(|size| Array {
                size,
                succeeded: step.completed_indexes.count(),
                failed: step.failed_indexes.count(),
                failed_indexes: step.failed_indexes.clone().into(),
                skipped_indexes: step.skipped_indexes.clone().into(),
                skipped: step.skipped_indexes.count(),
                has_outputs: declared.and_then(|step| step.outputs.as_ref()).is_some_and(|names| !names.is_empty()),
                values: Vec::new(),
            }),
            needs: None,
            gpu_receipt: gpu.as_ref().map(receipt::receipt),
            gpu,
            outputs: step.outputs.clone(),
            artifacts: artifacts.map(|(name, digest)| (sanitize(name), sanitize(digest))).collect(),
            cache_note: results.and_then(|results| results.cache_note.as_deref()).map(sanitize),
            left_out: results.and_then(|results| results.left_out.as_deref()).map(sanitize),
            python_note: python_note(step),
            attempts: attempts(&tasks, step.attempts > 0, now),
            log_tail: step.log_tail.as_deref().map(sanitize_each_line),
            span,
            running_periods: periods,
        }
    }
}

fn python_note(step: &StepStatus) -> Option<String> {
    let platforms = Vec::from_iter(step.python.as_ref()?.environments.keys().map(|platform| sanitize(platform)));
    if platforms.is_empty() {
        return None;
    }
    let origin = match step.ended_build() {
        Some(build) => format!("was built on {}, with no GPU", sanitize(&build.host)),
        None => "was in the store, so nothing was installed".into(),
    };
    Some(format!("its Python environment for {} {origin}", platforms.join(" and ")))
}

fn span_of_step(step: &StepStatus, periods: &[RunningPeriod], previous_end: i64, now: i64) -> Span {
    // The time between a job's end and the edit that restarts it does not count as waiting.
    let start = epoch_seconds(&step.restart_time).map_or(previous_end, |restart| restart.max(previous_end));
    let end = match step.phase {
        StepPhase::Waiting | StepPhase::Skipped => periods.iter().map(|period| period.span.to).max().unwrap_or(start),
        _ => epoch_seconds(&step.completion_time).unwrap_or(now),
    };
    Span::new(start, end)
}

impl Array {
    pub fn ended(&self) -> u32 {
        self.succeeded
            .saturating_add(self.failed)
            .saturating_add(self.skipped)
            .min(self.size)
            .min(crate::api::MAX_INDEXES)
    }
}

/// `step_has_begun` is false for a step that an edit has removed, or sent back to waiting.
fn attempts(tasks: &[&TaskRecord], step_has_begun: bool, now: i64) -> Vec<Attempt> {
    let mut occurrences = BTreeMap::<_, usize>::new();
    for task in tasks {
        *occurrences.entry((task.index, task.attempt)).or_default() += 1;
    }
    let mut attempts = Vec::new();
    for task in tasks {
        let is_repeated = occurrences[&(task.index, task.attempt)] > 1;
        let is_of_earlier_spec = !step_has_begun && !task.is_preparation();
        attempts.push(Attempt::new(task, is_repeated || is_of_earlier_spec, now));
    }
    attempts
}

impl Attempt {
    fn new(task: &TaskRecord, needs_launch_number: bool, now: i64) -> Self {
        let seconds = Span::between(&task.launch_time, &task.end_time, now).map_or(0, Span::seconds);
        let reason = match &task.reason {
            Some(reason) => reason.to_string(),
            None => format!("{:?}", task.state),
        };
        let is_serving = task.is_live() && (task.addresses.is_some() || task.readiness.is_some());
        let addresses = task.addresses.iter().filter(|_| is_serving).flat_map(|addresses| addresses.iter());
        Self {
            task_id: sanitize(&task.id),
            launch: task.id.launch(),
            attempt: task.attempt,
            builds_environment: task.builds_environment,
            index: task.index,
            group: task.member.as_ref().map(|member| sanitize(&member.group)),
            host: sanitize(&task.host),
            addresses: addresses.map(|(name, address)| (sanitize(name), sanitize(address))).collect(),
            ready: is_serving.then(|| task.is_ready()),
            gpus: task.gpus,
            gpu: if task.is_live() { None } else { task.gpu.as_deref().cloned() },
            peak_memory_mib: task.peak_memory_mib,
            seconds,
            gpu_hours: rounded_hours(seconds.saturating_mul(task.gpus.into())),
            reason: sanitize(&reason),
            exit_code: task.exit_code,
            upload: task.upload.as_deref().map(sanitize),
            needs_launch_number,
        }
    }
}

fn sanitize_each_line(text: &str) -> String {
    text.lines().map(sanitize).collect::<Vec<_>>().join("\n")
}

fn whole_seconds(Moment(milliseconds): Moment) -> i64 {
    milliseconds / 1000
}

/// Rounds to a thousandth of an hour, which is 3.6 seconds.
fn rounded_hours(seconds: u64) -> f64 {
    (seconds as f64 / 3.6).round() / 1000.0
}
