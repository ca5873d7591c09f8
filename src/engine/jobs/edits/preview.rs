//! What an edit would do to a stored job. The commands ask before they apply an edit that costs work.
//!
//! The answer comes from the rules that the controller applies, so the two cannot disagree.

use crate::jobs::attempts::time_limits;
use crate::jobs::edits;
use gpujob_core::api::{GpuJobSpec, Indexes, JobStatus, StepPhase, StepStatus, TaskRecord};
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::time::Moment;
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Preview {
    /// The live tasks that would be killed.
    pub stopped: Vec<TaskRecord>,
    /// The live tasks that would run to their end, but whose result would not count, and the ended
    /// tasks whose results would never be stored.
    pub discarded: Vec<TaskRecord>,
    /// The work that has succeeded, and would run again.
    pub repeated: Vec<RepeatedWork>,
    pub has_work_left: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RepeatedWork {
    pub step: String,
    /// Empty unless the step is an array.
    pub indexes: Indexes,
}

/// The error says why `spec` is invalid, or why the job's status cannot be read.
pub fn of_edit(object: &JobObject, spec: &GpuJobSpec, now: Moment) -> Result<Preview, String> {
    let plan_of = |spec| Plan::new(spec, &object.job, &Policy::unlimited());
    let plan = plan_of(spec).map_err(|problem| problem.to_string())?;
    let mut before = object.status.clone()?;
    // The stored spec is applied first. The controller may not have seen it yet, and its changes are not this edit's.
    if !object.has_ended()
        && let Some(stored_plan) = object.spec.as_ref().ok().and_then(|stored| plan_of(stored).ok())
    {
        edits::apply(&mut before, &stored_plan, now);
    }
    let mut after = before.clone();
    edits::apply(&mut after, &plan, now);

    let stops_all = plan.suspend || spec.cancel == Some(true);
    let mut preview = Preview {
        repeated: before.steps.iter().filter_map(|step| repeated_work(step, &after)).collect(),
        has_work_left: after.first_unfinished_step().is_some(),
        ..Preview::default()
    };
    for task in before.live_tasks().filter(|task| task.stop_reason.is_none()) {
        let Some(edited) = after.live_task(&task.id) else { continue };
        let is_out_of_time = plan.step(&task.step).is_some_and(|step| time_limits::is_past_limit_of(task, step, now));
        if stops_all || is_out_of_time || edited.stop_reason.is_some() {
            preview.stopped.push(task.clone());
        } else if is_detached(&after, task) && !is_detached(&before, task) {
            preview.discarded.push(task.clone());
        }
    }
    let is_dropped = |task: &&TaskRecord| after.tasks_to_collect().all(|kept| kept.id != task.id);
    preview.discarded.extend(before.tasks_to_collect().filter(is_dropped).cloned());
    Ok(preview)
}

fn is_detached(status: &JobStatus, task: &TaskRecord) -> bool {
    status.detached_tasks.iter().any(|detached| detached.id == task.id)
}

/// A step that the edit removes does not run again.
fn repeated_work(before: &StepStatus, after: &JobStatus) -> Option<RepeatedWork> {
    let edited = after.steps.iter().find(|step| step.name == before.name)?;
    let indexes = before.completed_indexes.without(&edited.completed_indexes);
    let is_repeated = if before.array_size.is_some() {
        !indexes.is_empty()
    } else {
        before.phase == StepPhase::Succeeded && edited.phase != StepPhase::Succeeded
    };
    is_repeated.then(|| RepeatedWork { step: before.name.clone(), indexes })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{NOW, plan, status_in};
    use gpujob_core::model::ids::JobRef;

    fn job(script_of_train: &str, fields: &str) -> String {
        let sweep = "{name: sweep, script: x, array: {count: 3, maxFailed: 1}}";
        format!("{{steps: [{sweep}, {{name: train, script: {script_of_train}}}], {fields}}}")
    }

    /// The array has succeeded with one failed index.
    fn stored(phases: &str) -> JobObject {
        let mut status = status_in(&plan(&job("x", "")), phases);
        status.steps[0].completed_indexes = Indexes::below(2);
        status.steps[0].failed_indexes.insert(2);
        JobObject {
            job: JobRef::default(),
            version: 1,
            generation: 1,
            created: NOW,
            deleted: None,
            finalizers: Vec::new(),
            owner: None,
            healthy_when_running: false,
            spec: Ok(serde_yaml::from_str(&job("x", "")).unwrap()),
            status: Ok(status),
        }
    }

    #[test]
    fn an_edit_that_would_drop_unsaved_results_says_so() {
        let mut object = stored("+r");
        let task = &mut object.status.as_mut().unwrap().steps[1].tasks[0];
        task.state = gpujob_core::api::TaskState::Ended;
        task.has_unsaved_results = true;
        for (edited, discarded) in [(job("x", "suspend: true"), 0), (job("y", ""), 1), (job("x", "runId: r"), 1)] {
            let preview = of_edit(&object, &serde_yaml::from_str(&edited).unwrap(), NOW).unwrap();
            assert_eq!(preview.discarded.len(), discarded, "{edited}");
        }
    }

    #[test]
    fn a_preview_names_the_work_that_an_edit_costs() {
        let upload = format!("upload: 'sha256:{}'", "0".repeat(64));
        for (phases, edited, expected, has_work_left) in [
            ("+r", job("x", ""), &[][..], true),
            ("+r", job("x", &upload), &[], true),
            ("++", job("x", &upload), &[], false),
            ("+x", job("x", &upload), &[], true),
            ("+r", job("y", ""), &["stops train"], true),
            ("+r", job("x", "suspend: true"), &["stops train"], true),
            ("+r", job("x", "retryId: r"), &["discards train"], true),
            ("++", job("x", "retryId: r"), &["repeats train "], true),
            ("++", job("x", "runId: r"), &["repeats sweep 0-1", "repeats train "], true),
        ] {
            let preview = of_edit(&stored(phases), &serde_yaml::from_str(&edited).unwrap(), NOW).unwrap();
            let mut costs = Vec::new();
            costs.extend(preview.stopped.iter().map(|task| format!("stops {}", task.step)));
            costs.extend(preview.discarded.iter().map(|task| format!("discards {}", task.step)));
            for RepeatedWork { step, indexes } in preview.repeated {
                costs.push(format!("repeats {step} {}", String::from(indexes)));
            }
            assert_eq!(costs, expected, "{phases} {edited}");
            assert_eq!(preview.has_work_left, has_work_left, "{phases} {edited}");
        }
    }
}
