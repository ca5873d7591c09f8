//! Picks the tasks that a user means.
//!
//! Status omits an index's successful attempt and some ended ranks, which only a search finds. An earlier attempt that
//! status does name must not be mistaken for the latest.

use std::collections::BTreeMap;

use crate::access::protocol::{FoundTask, LogQuery};
use gpujob_core::api::{JobStatus, Reason, StepStatus, TaskRecord};
use gpujob_core::model::task::TaskLabel;

const FORGOTTEN: &str =
    "the master does not either; it remembers --max_completed_tasks_per_framework tasks, until it restarts";

/// The default selects the latest attempt of every step and index.
#[derive(Clone, Default)]
pub struct Selection {
    pub step: Option<String>,
    /// The index of an array, or the rank among nodes. A task that has neither matches any index.
    pub index: Option<u32>,
    pub attempt: Option<u32>,
    /// Selects this one task, even if an edit has removed its step.
    pub launch: Option<u64>,
}

impl Selection {
    pub fn has_step(&self, name: &str) -> bool {
        self.step.as_ref().is_none_or(|step| step == name)
    }

    pub fn matches(&self, task: &TaskLabel) -> bool {
        if let Some(launch) = self.launch {
            return task.launch == launch;
        }
        self.query().selects(task) && self.attempt.is_none_or(|attempt| attempt == task.attempt)
    }

    /// A search whose results include all selected tasks.
    pub fn query(&self) -> LogQuery {
        let index = if self.launch.is_some() { None } else { self.index };
        LogQuery { step: self.step.clone(), index, ..LogQuery::default() }
    }

    /// Keeps the last selected attempt of each step and index. With a status, that attempt must be of the present spec.
    pub fn pick(&self, mut tasks: Vec<FoundTask>, status: Option<&JobStatus>) -> Vec<FoundTask> {
        tasks.retain(|task| self.matches(&task.label));
        if self.launch.is_none() {
            // A list of every index leaves out the task that prepares the workspace.
            let lists_every_index = self.index.is_none() && self.attempt.is_none() && status.is_some();
            tasks.retain(|task| task.label.is_work() || !lists_every_index);
            tasks.retain(|task| status.is_none_or(|status| self.is_current(&task.label, status)));
        }
        tasks.sort_by_key(|task| task.label.launch);
        let mut by_step = BTreeMap::<String, BTreeMap<Option<u32>, FoundTask>>::new();
        for task in tasks {
            by_step.entry(task.label.step.clone()).or_default().insert(task.label.index, task);
        }
        let mut steps = Vec::from_iter(by_step);
        for (_, tasks) in steps.iter_mut().filter(|(_, tasks)| tasks.len() > 1) {
            tasks.retain(|_, task| task.label.is_work());
        }
        // With one index, steps come in the spec's order. Otherwise they are ordered by when they last began.
        let spec_order = match status {
            Some(status) if self.index.is_some() => status.steps.as_slice(),
            _ => &[],
        };
        steps.sort_by_key(|(name, tasks)| {
            (spec_order.iter().position(|step| step.name == *name), tasks.values().map(|task| task.label.launch).min())
        });
        steps.into_iter().flat_map(|(_, tasks)| tasks.into_values()).collect()
    }

    /// Whether the task is of the present spec and, unless an attempt was named, no later attempt has followed it.
    fn is_current(&self, task: &TaskLabel, status: &JobStatus) -> bool {
        let Some(step) = status.steps.iter().find(|step| step.name == task.step) else { return false };
        if !task.is_work() {
            let is_under_way = step.attempts == 0 || step.tasks.iter().any(TaskRecord::is_preparation);
            return is_under_way || self.attempt.is_some();
        }
        let has_present_shape = match (step.array_size, task.index) {
            (Some(_), Some(index)) => {
                self.index.is_some()
                    || step.has_ended_index(index)
                    || step.tasks.iter().any(|own| own.index == task.index)
            }
            (Some(_), None) => false,
            (None, index) => {
                step.tasks.iter().all(|own| own.is_preparation() || own.index.is_some() == index.is_some())
            }
        };
        // An edit that sends a step back to waiting also sets its count of attempts to 0.
        let is_of_present_spec = step.attempts > 0 && has_present_shape && task.launch <= status.launches;
        is_of_present_spec && (self.attempt.is_some() || !is_superseded(task, step, status))
    }

    /// A message for each selected task that has run and is not among `found`. `problems` come from a search.
    pub fn missing(&self, found: &[&TaskLabel], status: &JobStatus, problems: &[String]) -> Vec<String> {
        let cause = |usual: &str| if problems.is_empty() { usual.into() } else { problems.join("; ") };
        let steps = status
            .steps
            .iter()
            .filter(|step| self.launch.is_none() && self.has_step(&step.name) && !step.has_reason(&[Reason::Cached]));
        let found_of = |step: &StepStatus| {
            let is_of_step = |task: &&TaskLabel| task.step == step.name && self.is_current(task, status);
            Vec::from_iter(found.iter().copied().filter(is_of_step))
        };
        if let Some(index) = self.index {
            let is_own = |task: &&TaskLabel| task.is_work() || self.attempt.is_some();
            let lacking = steps.filter(|step| self.has_run(step, index) && !found_of(step).iter().any(is_own));
            return lacking
                .map(|step| format!("{}: status does not name that task, and {}", step.name, cause(FORGOTTEN)))
                .collect();
        }
        if self.attempt.is_some() {
            return Vec::new();
        }
        let mut count = 0;
        for step in steps {
            let indexes = found_of(step).into_iter().filter_map(|task| task.index);
            let ended = (step.completed_indexes.count() + step.failed_indexes.count()) as usize;
            count += ended.saturating_sub(indexes.filter(|index| step.has_ended_index(*index)).count());
        }
        let cause = cause("only a store keeps them all");
        Vec::from_iter(
            (count > 0).then(|| format!("the tasks of {count} indexes that have ended cannot be found: {cause}")),
        )
    }

    /// Whether status shows that the selected attempt has run, even where status may not name its task.
    fn has_run(&self, step: &StepStatus, index: u32) -> bool {
        match self.attempt {
            _ if step.array_size.is_some() => step.has_ended_index(index),
            Some(attempt) => attempt <= step.attempts,
            None => step.tasks.iter().any(|task| task.index.is_some()),
        }
    }
}

fn is_superseded(task: &TaskLabel, step: &StepStatus, status: &JobStatus) -> bool {
    let mut earlier_tasks = status.past_attempts.iter().chain(&status.detached_tasks);
    let earlier = earlier_tasks.find(|record| record.id.launch() == task.launch);
    if step.array_size.is_some() {
        return earlier.is_some() && task.index.is_some_and(|index| step.completed_indexes.contains(index));
    }
    // Attempts count from 1 again after an edit, so the launch time is compared too.
    step.tasks.first().is_some_and(|latest| {
        latest.attempt != task.attempt || earlier.is_some_and(|earlier| earlier.launch_time != latest.launch_time)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_latest_attempt_is_picked_and_an_earlier_one_never_passes_for_it() {
        let task = |launch: u32, step: &str, index: Option<u32>, attempt: u32| json!({"id": format!("uid.{step}.{launch}"), "step": step, "index": index, "attempt": attempt});
        // Rank 0 of `gang` and index 0 of `array` each fail once. Status does not name their second attempts, 4 and 8.
        let status: JobStatus = serde_json::from_value(json!({"launches": 8,
            "pastAttempts": [task(1, "gang", None, 0), task(2, "gang", Some(0), 1), task(6, "array", Some(0), 1)],
            "steps": [
                {"name": "gang", "attempts": 2, "tasks": [task(5, "gang", Some(1), 2)]},
                {"name": "array", "attempts": 3, "arraySize": 2, "completedIndexes": "0", "tasks": [task(7, "array", Some(1), 1)]},
            ],
        }))
        .unwrap();
        let searched: Vec<TaskRecord> =
            serde_json::from_value(json!([task(4, "gang", Some(0), 2), task(8, "array", Some(0), 2)])).unwrap();
        let select = |index, attempt, launch| Selection { step: None, index, attempt, launch };
        for (selection, searched, launches, missing) in [
            (select(Some(1), None, None), &[][..], &[5, 7][..], 0),
            (select(Some(0), None, None), &[], &[], 2),
            (select(Some(0), None, None), &searched, &[4, 8], 0),
            (select(Some(0), Some(1), None), &[], &[2, 6], 0),
            (select(None, None, None), &[], &[5, 7], 1),
            (select(None, None, None), &searched, &[4, 5, 8, 7], 0),
            (select(Some(0), None, Some(1)), &[], &[1], 0),
        ] {
            let picked =
                selection.pick(status.recorded_tasks().chain(searched).map(FoundTask::from).collect(), Some(&status));
            let labels = Vec::from_iter(picked.iter().map(|task| &task.label));
            assert_eq!(Vec::from_iter(labels.iter().map(|label| label.launch)), launches);
            assert_eq!(selection.missing(&labels, &status, &[]).len(), missing, "{launches:?}");
        }
    }
}
