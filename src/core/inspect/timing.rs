//! Works out when a step's attempts were running, from the timestamps in status.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::Serialize;

use crate::api::{JobStatus, Reason, StepPhase, StepStatus, TaskRecord};

/// A stretch of time. Its ends are whole seconds since the epoch, because status keeps nothing finer.
#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
pub struct Span {
    pub from: i64,
    pub to: i64,
}

pub fn epoch_seconds(time: &Option<Time>) -> Option<i64> {
    time.as_ref().map(|Time(timestamp)| timestamp.as_second())
}

impl Span {
    /// The span is empty if `to` lies before `from`, since this machine's clock may be behind the controller's.
    pub fn new(from: i64, to: i64) -> Self {
        Self { from, to: to.max(from) }
    }

    /// Returns `None` without a start. Without an end, the span lasts until `now`.
    pub fn between(from: &Option<Time>, to: &Option<Time>, now: i64) -> Option<Self> {
        Some(Self::new(epoch_seconds(from)?, epoch_seconds(to).unwrap_or(now)))
    }

    pub fn intersection(self, other: Self) -> Self {
        Self::new(self.from.max(other.from), self.to.min(other.to))
    }

    fn extended_over(self, other: Self) -> Self {
        Self::new(self.from.min(other.from), self.to.max(other.to))
    }

    pub fn seconds(self) -> u64 {
        self.to.abs_diff(self.from)
    }
}

/// The time during which one attempt ran, on all of its nodes. An array has one period for all of its indexes.
#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunningPeriod {
    pub span: Span,
    /// The attempt failed or was stopped.
    pub is_wasted: bool,
}

/// `previous_end` is when the last of the step's needs ended.
pub fn running_periods(step: &StepStatus, status: &JobStatus, previous_end: i64, now: i64) -> Vec<RunningPeriod> {
    if step.array_size.is_some() {
        // Status keeps no record of an index that has succeeded, so only the step's own times can be used.
        let Some(span) = Span::between(&step.start_time, &step.completion_time, now) else { return Vec::new() };
        return vec![RunningPeriod { span, is_wasted: step.phase == StepPhase::Failed }];
    }
    let is_of_earlier_run = |task: &TaskRecord| {
        !step.tasks.contains(task) && epoch_seconds(&task.end_time).is_some_and(|end| end < previous_end)
    };
    let mut tasks = status.tasks_of(&step.name);
    tasks.retain(|task| !is_of_earlier_run(task) && !task.is_preparation());
    periods_by_attempt(&tasks, now)
}

/// Identifies an attempt. Its number is not enough, since attempts count from 1 again after an edit.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct AttemptKey {
    launched_at: Option<i64>,
    attempt: u32,
}

/// Merges the tasks of each attempt, because status keeps only some of an attempt's nodes, and not always the first.
fn periods_by_attempt(tasks: &[&TaskRecord], now: i64) -> Vec<RunningPeriod> {
    let mut periods = BTreeMap::new();
    for task in tasks {
        let Some(period) = period_of_task(task, now) else { continue };
        let key = AttemptKey { launched_at: epoch_seconds(&task.launch_time), attempt: task.attempt };
        let merged = periods.entry(key).or_insert(period);
        merged.span = merged.span.extended_over(period.span);
        merged.is_wasted |= period.is_wasted;
    }
    periods.into_values().collect()
}

fn period_of_task(task: &TaskRecord, now: i64) -> Option<RunningPeriod> {
    let is_wasted = task.reason.as_ref().is_some_and(|reason| !matches!(reason, Reason::Completed | Reason::Continued));
    let has_succeeded = !task.is_live() && !is_wasted;
    // A task can succeed before its start has been reported.
    let start = if has_succeeded && task.start_time.is_none() { &task.launch_time } else { &task.start_time };
    Some(RunningPeriod { span: Span::between(start, &task.end_time, now)?, is_wasted })
}
