//! What runs where, and what waits in which order. `gpujob queue -o json` prints these types.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::Serialize;

use super::capacity::{WaitingStep, waiting_steps};
use super::text::sanitize;
use crate::api::{JobStatus, Reason, TaskRecord};
use crate::model::forecast::{Expectation, NoBasis};
use crate::model::ids::StepKey;
use crate::model::objects::JobObject;
use crate::model::time::{Moment, seconds};

#[derive(Default, Serialize, JsonSchema)]
pub struct Queue {
    /// The step that has to end first comes first.
    pub running: Vec<RunningStep>,
    /// In order. Steps that wait for something other than room come last.
    pub waiting: Vec<QueuedStep>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunningStep {
    pub namespace: String,
    pub job: String,
    pub step: String,
    pub hosts: BTreeSet<String>,
    pub gpus: u64,
    /// Since the oldest of its live tasks was launched.
    pub seconds: u64,
    /// Until the last of them reaches its time limit, if they have one.
    pub seconds_left: Option<u64>,
    pub preemptible: bool,
    pub stopping: bool,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QueuedStep {
    /// The place in the queue, from 1. It is `None` for a step that waits for something other than room.
    pub place: Option<usize>,
    #[serde(flatten)]
    pub step: WaitingStep,
    pub urgent: bool,
    pub expected_start: Option<Time>,
    #[schemars(with = "Option<String>")]
    pub no_estimate: Option<NoBasis>,
}

impl Queue {
    /// `expectations` are in the order of the queue.
    pub fn new(jobs: &[JobObject], expectations: &[Expectation], now: Moment) -> Self {
        let by_key: BTreeMap<&StepKey, _> =
            expectations.iter().zip(1..).map(|(expectation, place)| (&expectation.key, (place, expectation))).collect();
        let mut queue = Self::default();
        for job in jobs.iter().filter(|job| !job.has_ended()) {
            let Ok(status) = &job.status else { continue };
            queue.running.extend(running_steps(job, status, now));
            let mut waiting = waiting_steps(job, status, now);
            // A new job has no status for its first seconds, so its steps are taken from the forecast.
            if status.steps.is_empty() {
                let first = StepKey { job: job.job.uid.clone(), step: String::new() };
                let own = by_key.range::<&StepKey, _>(&first..).take_while(|(key, _)| key.job == job.job.uid);
                waiting.extend(own.map(|(_, (_, expectation))| new_step(job, expectation, now)));
            }
            for step in waiting {
                let expected = by_key.get(&StepKey { job: job.job.uid.clone(), step: step.step.clone() });
                queue.waiting.push(QueuedStep {
                    place: expected.map(|(place, _)| *place),
                    step,
                    urgent: expected.is_some_and(|(_, expectation)| expectation.is_urgent),
                    expected_start: expected.and_then(|(_, expectation)| expectation.start.ok()).map(Moment::stamp),
                    no_estimate: expected.and_then(|(_, expectation)| expectation.start.err()),
                });
            }
        }
        queue.running.sort_by_key(|step| step.seconds_left.unwrap_or(u64::MAX));
        queue.waiting.sort_by_key(|step| step.place.unwrap_or(usize::MAX));
        queue
    }

    /// Drops the steps of other namespaces. The remaining steps keep their places in the whole queue.
    pub fn keep_only(&mut self, namespace: &str) {
        self.running.retain(|step| step.namespace == namespace);
        self.waiting.retain(|queued| queued.step.namespace == namespace);
    }
}

fn new_step(job: &JobObject, expectation: &Expectation, now: Moment) -> WaitingStep {
    WaitingStep {
        namespace: job.job.namespace.clone(),
        job: job.job.name.clone(),
        step: expectation.key.step.clone(),
        gpus: expectation.gpus,
        seconds: now.since(job.created).as_secs(),
        reason: Reason::Queued.to_string(),
    }
}

fn running_steps(job: &JobObject, status: &JobStatus, now: Moment) -> Vec<RunningStep> {
    let mut by_step = BTreeMap::<&str, Vec<&TaskRecord>>::new();
    for task in status.live_tasks() {
        by_step.entry(&task.step).or_default().push(task);
    }
    let seconds_left = |task: &&TaskRecord| {
        let start = task.start_time.as_ref().map_or(now, Moment::from);
        Some((start + seconds(task.timeout_seconds?)).since(now).as_secs())
    };
    let describe = |(step, tasks): (&str, Vec<&TaskRecord>)| {
        let launched = tasks.iter().filter_map(|task| task.launch_time.as_ref()).min();
        let all_left: Option<Vec<u64>> = tasks.iter().map(seconds_left).collect();
        RunningStep {
            namespace: job.job.namespace.clone(),
            job: job.job.name.clone(),
            step: sanitize(step),
            hosts: tasks.iter().map(|task| sanitize(&task.host)).collect(),
            gpus: tasks.iter().map(|task| u64::from(task.gpus)).sum(),
            seconds: launched.map_or(0, |time| now.since(time.into()).as_secs()),
            seconds_left: all_left.and_then(|all| all.into_iter().max()),
            preemptible: job.spec.as_ref().is_ok_and(|spec| spec.preemptible == Some(true)),
            stopping: tasks.iter().all(|task| task.stop_reason.is_some()),
        }
    };
    by_step.into_iter().map(describe).collect()
}
