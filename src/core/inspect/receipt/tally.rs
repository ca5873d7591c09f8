//! Adds up what a step's tasks have held and used.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::Serialize;
use serde_with::skip_serializing_none;

use crate::api::{GpuJobSpec, GpuUse, Reason, StepGpuUse, StepSettings, StepStatus, TaskRecord};
use crate::inspect::timing::{Span, epoch_seconds};

/// The sum over the tasks that have run their program with GPUs, including those that still run.
#[skip_serializing_none]
#[derive(Clone, Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "GpuTally")]
pub struct Tally {
    pub tasks: u64,
    /// Their GPUs, added up.
    pub gpus: u64,
    /// GPUs multiplied by the seconds for which their programs ran.
    pub held_seconds: u64,
    /// The use of the ended tasks, or `None` if none was measured. Status can be hours behind on a live task's use.
    pub measured: Option<GpuUse>,
    /// How many of the tasks are live.
    pub running_tasks: u64,
    /// How many of the tasks have left no times in status, and so add nothing to `held_seconds`.
    pub untimed_tasks: u64,
    /// The live tasks' part of `gpus`.
    #[serde(skip)]
    running_gpus: u64,
    /// The live tasks' part of `held_seconds`.
    #[serde(skip)]
    running_seconds: u64,
    /// `None` if the tasks differ.
    #[serde(skip)]
    pub(super) gpus_per_task: Option<u64>,
    #[serde(skip)]
    pub(super) shape: Shape,
}

/// How the tasks relate to each other.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Shape {
    /// The indexes of an array, or the tasks of several steps.
    #[default]
    Independent,
    /// Each task is one attempt.
    Attempts,
    Gang {
        attempts: u32,
    },
}

impl Tally {
    /// `records` are all of the step's tasks that status lists. Returns `None` if no program has run with GPUs.
    pub fn of_step(step: &StepStatus, records: &[&TaskRecord], spec: Option<&GpuJobSpec>, now: i64) -> Option<Self> {
        let mut parts = Vec::new();
        match &step.gpu {
            Some(sum) => parts.push(Self {
                tasks: sum.tasks.into(),
                gpus: sum.gpus,
                held_seconds: sum.held_seconds,
                measured: sum.measured.clone(),
                gpus_per_task: even_share(sum.gpus, sum.tasks.into(), records),
                ..Self::default()
            }),
            None => parts.extend(ended_in_this_run(step, records).filter_map(|task| Self::of_task(task, now))),
        }
        let live = records.iter().filter(|task| task.is_live());
        parts.extend(live.filter_map(|task| Self::of_task(task, now)));
        parts.extend(spec.and_then(|spec| Self::of_untimed_tasks(step, records, spec)));

        let tally = Self { shape: shape_of(step, records), ..Self::sum(&parts) };
        (tally.tasks > 0 && tally.gpus > 0).then_some(tally)
    }

    fn of_task(task: &TaskRecord, now: i64) -> Option<Self> {
        if task.gpus == 0 || task.is_preparation() {
            return None;
        }
        // A task can succeed before its start has been reported.
        let has_succeeded = task.reason == Some(Reason::Completed);
        let start = if has_succeeded && task.start_time.is_none() { &task.launch_time } else { &task.start_time };
        let seconds = Span::between(start, &task.end_time, now)?.seconds();
        let gpus = u64::from(task.gpus);
        let held_seconds = seconds.saturating_mul(gpus);
        let held = Self { tasks: 1, gpus, held_seconds, gpus_per_task: Some(gpus), ..Self::default() };
        Some(if task.is_live() {
            Self { running_tasks: 1, running_gpus: gpus, running_seconds: held_seconds, ..held }
        } else {
            Self { measured: task.gpu.as_deref().cloned(), ..held }
        })
    }

    pub(super) fn without_live_tasks(&self) -> Self {
        Self {
            tasks: self.tasks.saturating_sub(self.running_tasks),
            gpus: self.gpus.saturating_sub(self.running_gpus),
            held_seconds: self.held_seconds.saturating_sub(self.running_seconds),
            measured: self.measured.clone(),
            untimed_tasks: self.untimed_tasks,
            gpus_per_task: self.gpus_per_task,
            // The ended members of a gang need not make up whole attempts.
            shape: if self.shape == Shape::Attempts { Shape::Attempts } else { Shape::Independent },
            ..Self::default()
        }
    }

    /// Status lists neither an index that has succeeded nor the peers of a failed rank. Earlier releases kept no sum
    /// over those tasks either, so only the spec tells of their GPUs.
    fn of_untimed_tasks(step: &StepStatus, records: &[&TaskRecord], spec: &GpuJobSpec) -> Option<Self> {
        let step_spec = spec.steps.iter().find(|own| own.name == step.name)?;
        let gpus_in = |settings: &StepSettings| settings.resources.as_ref()?.gpu;
        let gpus_per_task = u64::from(gpus_in(&step_spec.settings).or_else(|| gpus_in(spec.defaults.as_ref()?))?);
        let tasks = match (&step.gpu, step_spec.nodes) {
            (Some(sum), _) => step.completed_indexes.count().saturating_sub(sum.tasks).into(),
            (None, None) => step.completed_indexes.count().into(),
            (None, Some(nodes)) => unlisted_ranks(step, records, nodes),
        };
        if tasks == 0 || gpus_per_task == 0 {
            return None;
        }
        Some(Self {
            tasks,
            gpus: tasks.saturating_mul(gpus_per_task),
            untimed_tasks: tasks,
            gpus_per_task: Some(gpus_per_task),
            ..Self::default()
        })
    }

    pub(super) fn sum(parts: &[Self]) -> Self {
        let total = |figure: fn(&Self) -> u64| parts.iter().map(figure).fold(0, u64::saturating_add);
        let gpus_per_task = parts.first().and_then(|first| first.gpus_per_task);
        let are_alike = parts.iter().all(|part| part.gpus_per_task == gpus_per_task);
        Self {
            tasks: total(|part| part.tasks),
            gpus: total(|part| part.gpus),
            held_seconds: total(|part| part.held_seconds),
            measured: sum_of_uses(parts.iter().filter_map(|part| part.measured.as_ref())),
            running_tasks: total(|part| part.running_tasks),
            running_gpus: total(|part| part.running_gpus),
            running_seconds: total(|part| part.running_seconds),
            untimed_tasks: total(|part| part.untimed_tasks),
            gpus_per_task: if are_alike { gpus_per_task } else { None },
            shape: Shape::Independent,
        }
    }
}

/// Leaves out the tasks from before an edit made the step run again.
fn ended_in_this_run<'a>(step: &StepStatus, records: &[&'a TaskRecord]) -> impl Iterator<Item = &'a TaskRecord> {
    let step_start = epoch_seconds(&step.start_time);
    let is_of_this_run = move |task: &TaskRecord| step_start.is_some() && epoch_seconds(&task.end_time) >= step_start;
    records.iter().copied().filter(move |task| !task.is_live() && is_of_this_run(task))
}

/// How many ranks status no longer lists, of the attempts that have ended after their program started.
fn unlisted_ranks(step: &StepStatus, records: &[&TaskRecord], nodes: u32) -> u64 {
    let started = ended_in_this_run(step, records).filter(|task| task.start_time.is_some());
    let attempts: BTreeSet<u32> = started.filter(|task| !task.is_preparation()).map(|task| task.attempt).collect();
    let listed = records.iter().filter(|task| attempts.contains(&task.attempt)).count();
    u64::from(nodes).saturating_mul(attempts.len() as u64).saturating_sub(listed as u64)
}

/// The GPUs of each of `tasks`, unless the sum or the records show that the tasks differ.
fn even_share(gpus: u64, tasks: u64, records: &[&TaskRecord]) -> Option<u64> {
    let share = gpus.checked_div(tasks)?;
    let records_agree = records.iter().all(|task| task.gpus == 0 || u64::from(task.gpus) == share);
    (records_agree && share * tasks == gpus).then_some(share)
}

fn shape_of(step: &StepStatus, records: &[&TaskRecord]) -> Shape {
    if step.array_size.is_some() {
        Shape::Independent
    } else if records.iter().any(|task| task.index.is_some()) {
        Shape::Gang { attempts: step.attempts }
    } else {
        Shape::Attempts
    }
}

/// Returns `None` if no time was measured.
fn sum_of_uses<'a>(uses: impl Iterator<Item = &'a GpuUse>) -> Option<GpuUse> {
    let mut sum = StepGpuUse::default();
    uses.for_each(|used| sum.add_use(used));
    sum.measured.filter(|measured| measured.measured_seconds > 0)
}
