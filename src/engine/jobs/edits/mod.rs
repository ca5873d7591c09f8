//! Brings status in line with an edited spec. Applying the same plan twice changes nothing.

mod changes;
pub mod preview;

use std::collections::BTreeMap;

use self::changes::{Change, Request};
use super::attempts::images;
use super::steps::ready;
use super::workspace::{self, preparation};
use gpujob_core::api::{
    Indexes, JobStatus, PythonStatus, StepPhase, StepResults, StepStatus, StopReason, TaskRecord, TaskState,
};
use gpujob_core::model::ids::TaskId;
use gpujob_core::model::time::Moment;
use gpujob_core::plan::Plan;

/// Returns the unreachable tasks that a new `retryId` gives up on.
pub fn apply(status: &mut JobStatus, plan: &Plan, now: Moment) -> Vec<TaskId> {
    let is_new_run = take_new_id(&plan.run_id, &mut status.run_id);
    let is_new_retry = take_new_id(&plan.retry_id, &mut status.retry_id);
    // A job that has failed by an invalid edit still has open steps, and those must match the plan.
    let has_run_to_its_end = status.is_finished() && status.steps.iter().all(StepStatus::is_finished);
    // Only a new `runId` reopens a finished job whose workspace is gone, since later steps need earlier steps' files.
    if has_run_to_its_end && status.workspace_is_gone() && !is_new_run {
        return Vec::new();
    }
    let retry_from = if is_new_retry { plan.retry_from.as_slice() } else { &[] };
    let request = Request { is_new_run, retry_from, resumes_failures: is_new_retry && retry_from.is_empty() };
    let changes = changes::of_steps(status, plan, request);
    let given_up = if is_new_retry { unreachable_tasks(status, plan, &changes) } else { Vec::new() };
    if status.run == 0 || is_new_run && !status.steps.is_empty() {
        status.run = status.run.saturating_add(1);
        workspace::begin_run(status, plan);
    }
    let mut repeats_work = keep_steps_of_plan(status, plan, &changes);
    preparation::record_downloads_now_marked_once(status, plan);
    for (position, change) in changes.iter().enumerate() {
        repeats_work |= apply_change(&mut status.steps[position], *change, &mut status.detached_tasks);
    }
    for &position in retry_from.iter().filter(|position| plan.steps[**position].results().is_cached) {
        let results = status.steps[position].results_mut();
        results.skips_cache = true;
        results.cache_note = Some("runs whatever the cache has, since retryFrom has named it".into());
    }
    unpin_retried_images(status, plan, &changes, &given_up);
    record_plan(status, plan);
    if repeats_work || status.is_finished() {
        restart_clock(status, plan, now);
    }
    given_up
}

/// Returns whether the id is new. A removed id is not new, nor is the last id set again.
fn take_new_id(asked: &Option<String>, seen: &mut Option<String>) -> bool {
    let is_new = asked.is_some() && asked != seen;
    if is_new {
        seen.clone_from(asked);
    }
    is_new
}

/// Gives up on an unreachable task only in a branch that is retried, since that task may still be running. A retry that
/// changes no step is meant for every branch.
fn unreachable_tasks(status: &JobStatus, plan: &Plan, changes: &[Change]) -> Vec<TaskId> {
    let is_changed = |position: usize| changes[position] != Change::None;
    let is_for_all = plan.graph.is_line() || !(0..changes.len()).any(is_changed);
    let is_meant = |task: &TaskRecord| is_for_all || plan.position(&task.step).is_none_or(is_changed);
    let unreachable = status.live_tasks().filter(|task| task.state == TaskState::Unreachable);
    let unreachable = unreachable.chain(status.tasks_to_save().filter(|task| task.unreachable_time.is_some()));
    unreachable.filter(|task| is_meant(task)).map(|task| task.id.clone()).collect()
}

/// Gives status the plan's steps, in the same positions. Steps that were removed or replaced are forgotten, and their
/// tasks are stopped. Returns whether any of those steps had begun.
fn keep_steps_of_plan(status: &mut JobStatus, plan: &Plan, changes: &[Change]) -> bool {
    let is_kept = |name: &str| plan.position(name).is_some_and(|position| changes[position] != Change::Replace);
    let mut steps = Vec::with_capacity(plan.steps.len());
    steps.extend(plan.steps.iter().map(|step| StepStatus { name: step.name.clone(), ..StepStatus::default() }));
    let mut had_begun = false;
    for step in std::mem::take(&mut status.steps) {
        // A damaged status can list a step twice. Keep the live tasks of both entries.
        let place = plan.position(&step.name).filter(|position| steps[*position].work_hash.is_empty());
        match place {
            Some(position) if is_kept(&step.name) => steps[position] = step,
            _ => {
                had_begun |= step.phase != StepPhase::Waiting;
                status.detached_tasks.extend(step.tasks.into_iter().filter(TaskRecord::is_live));
            }
        }
    }
    status.steps = steps;
    // `Edited` replaces any other reason, so that an index's late success does not count for a new step of that name.
    for task in status.detached_tasks.iter_mut().filter(|task| !is_kept(&task.step)) {
        task.stop_reason = Some(StopReason::Edited);
    }
    had_begun
}

/// Returns whether the step now has to do work again.
fn apply_change(step: &mut StepStatus, change: Change, detached: &mut Vec<TaskRecord>) -> bool {
    match change {
        Change::None | Change::Replace => false,
        Change::Reopen if !step.is_finished() => false,
        // An array that is still under way only gets its failed indexes back.
        Change::Resume if !step.is_finished() => {
            step.failed_indexes = Indexes::default();
            true
        }
        Change::Reopen | Change::Resume => {
            let before = reset(step);
            let has_indexes = before.array_size.is_some() && before.has_begun_work();
            step.results = before.results.map(|results| Box::new(lasting_results(*results, has_indexes)));
            step.tasks.extend(before.tasks.into_iter().filter(TaskRecord::awaits_saving));
            step.array_size = if step.tasks.is_empty() { None } else { before.array_size };
            step.completed_indexes = before.completed_indexes;
            step.indexes_by_upload = before.indexes_by_upload;
            step.image_digests = before.image_digests;
            // A retry gets the same versions. The sandbox of an unsaved build may be gone by now.
            step.python = before.python.map(|python| Box::new(PythonStatus { build_on: None, build: None, ..*python }));
            step.indexes_by_earlier_image = before.indexes_by_earlier_image;
            if change == Change::Reopen {
                step.failed_indexes = before.failed_indexes;
            }
            true
        }
        Change::Reset | Change::Repeat => {
            let before = reset(step);
            detached.extend(before.tasks.into_iter().filter(TaskRecord::is_live));
            if change == Change::Repeat {
                // `Edited` replaces any other reason, so that an index runs again even if its task still succeeds.
                for task in detached.iter_mut().filter(|task| task.step == step.name) {
                    task.stop_reason = Some(StopReason::Edited);
                }
            }
            before.phase != StepPhase::Waiting
        }
    }
}

/// What a step keeps when it goes on after an end. That includes what it uses of other jobs, which may be gone by now.
fn lasting_results(before: StepResults, has_indexes: bool) -> StepResults {
    if has_indexes {
        return StepResults { artifacts: BTreeMap::new(), cached_upload: None, ..before };
    }
    StepResults {
        used_of_other_jobs: before.used_of_other_jobs,
        skips_cache: before.skips_cache,
        cache_note: if before.skips_cache { before.cache_note } else { None },
        ..StepResults::default()
    }
}

/// Every step to which a retry gives work looks up its image again, since the user may have pushed a fix under the same
/// tag. An array that has only grown keeps its digest.
fn unpin_retried_images(status: &mut JobStatus, plan: &Plan, changes: &[Change], given_up: &[TaskId]) {
    let is_retry = changes.contains(&Change::Resume);
    for ((step, step_plan), change) in status.steps.iter_mut().zip(&plan.steps).zip(changes) {
        let has_given_up_task = step.tasks.iter().any(|task| given_up.contains(&task.id));
        if is_retry && *change != Change::None || has_given_up_task {
            images::unpin(step, step_plan, &status.detached_tasks);
        }
    }
}

/// Resets all but the step's name, its count of attempts, and how those have used their GPUs. Returns the old status.
fn reset(step: &mut StepStatus) -> StepStatus {
    let gpu = step.gpu.take();
    let blank = StepStatus { name: step.name.clone(), attempts: step.attempts, gpu, ..StepStatus::default() };
    std::mem::replace(step, blank)
}

/// Records in each step the digests, needs and size that the next edit is compared with.
fn record_plan(status: &mut JobStatus, plan: &Plan) {
    for (position, (step, step_plan)) in status.steps.iter_mut().zip(&plan.steps).enumerate() {
        if step.settings_hash != step_plan.settings_hash {
            step.grown_memory_mib = None;
            step.grown_memory_mib_by_group = None;
            step.reclaimed_after_seconds = None;
        }
        if let (false, Some(results)) = (step_plan.results().is_cached, &mut step.results) {
            results.cache_key = None;
            results.cache_key_parts.clear();
        }
        step.needed_steps = None;
        if plan.graph.is_out_of_line(position) {
            step.needed_steps = Some(plan.graph.node(position).needs.iter().map(|needed| needed as u32).collect());
        }
        step.work_hash = step_plan.work_hash.clone();
        step.settings_hash = step_plan.settings_hash.clone();
        if !step_plan.awaits_values() {
            step.array_size = step_plan.known_size();
            step.values_hash = step_plan.array().and_then(|array| array.values_hash(array.size));
        }
    }
}

/// Restarts the job's deadline, if the edit has left any step ready to run.
fn restart_clock(status: &mut JobStatus, plan: &Plan, now: Moment) {
    for position in ready::positions(status, plan) {
        let step = &mut status.steps[position];
        if step.phase == StepPhase::Waiting {
            step.restart_time = Some(now.stamp());
        }
        status.start_time = Some(now.stamp());
        status.completion_time = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jobs::testing::{NOW, phases_of, status_in, workflow};
    use gpujob_core::api::{JobPhase, Reason, WorkspaceState};

    const LINE: [&str; 3] = ["a", "b", "c"];

    fn line_with(second_step: &str) -> Plan {
        workflow(&["a", second_step, "c"], "")
    }

    /// Applies `edited` to a job of these `steps` in the phases `before`, and checks that a repeat changes nothing.
    fn status_after(steps: &[&str], before: &str, edited: &Plan, case: &str) -> JobStatus {
        let mut status = status_in(&workflow(steps, ""), before);
        apply(&mut status, edited, NOW);
        let once = status.clone();
        apply(&mut status, edited, NOW);
        assert_eq!(status, once, "{case}, applied twice");
        status
    }

    #[test]
    fn an_edit_runs_again_what_it_has_changed_and_all_after_that() {
        for (case, before, edited, after) in [
            ("no change", "+++", workflow(&LINE, ""), "+++"),
            ("other work", "+++", line_with("b, args: [y]"), "+.."),
            ("steps moved", "+++", workflow(&["a", "c", "b"], ""), "+.."),
            ("a step removed", "+++", workflow(&["a", "c"], ""), "+."),
            ("the last step removed", "+++", workflow(&["a", "b"], ""), "++"),
            ("a step added", "+++", workflow(&["a", "b", "c", "d"], ""), "+++."),
            ("settings of a success", "+++", line_with("b, timeoutSeconds: 9"), "+++"),
            ("settings of a failure", "+x-", line_with("b, timeoutSeconds: 9"), "+.."),
            ("a field of the job", "+x-", workflow(&LINE, "priority: 1"), "+x-"),
            ("retryId after a failure", "+x-", workflow(&LINE, "retryId: r"), "+.."),
            ("retryId after success", "+++", workflow(&LINE, "retryId: r"), "+++"),
            ("retryFrom", "+++", workflow(&LINE, "retryId: r, retryFrom: b"), "+.."),
            ("retryFrom alone", "+x-", workflow(&LINE, "retryFrom: a"), "+x-"),
            ("retryFrom before a failure", "+x-", workflow(&LINE, "retryId: r, retryFrom: a"), "..."),
            ("retryFrom after a failure", "+x-", workflow(&LINE, "retryId: r, retryFrom: c"), "+x."),
            ("runId", "+++", workflow(&LINE, "runId: r"), "..."),
        ] {
            assert_eq!(phases_of(&status_after(&LINE, before, &edited, case)), after, "{case}");
        }
    }

    #[test]
    fn only_other_work_or_retry_from_stops_a_running_task() {
        for (case, before, edited, detached) in [
            ("other work", "+r.", line_with("b, args: [y]"), &[Some(StopReason::Edited)][..]),
            ("other settings", "+r.", line_with("b, timeoutSeconds: 9"), &[]),
            ("retryFrom", "+r.", workflow(&LINE, "retryId: r, retryFrom: a"), &[Some(StopReason::Edited)]),
            ("retryFrom a later step", "+r.", workflow(&LINE, "retryId: r, retryFrom: c"), &[]),
            ("a later step removed", "+r.", workflow(&["a", "b"], ""), &[]),
            ("an earlier step revived", "+xr", workflow(&LINE, "retryId: r"), &[None]),
        ] {
            let tasks = status_after(&LINE, before, &edited, case).detached_tasks;
            assert_eq!(Vec::from_iter(tasks.into_iter().map(|task| task.stop_reason)), detached, "{case}");
        }
    }

    #[test]
    fn an_array_keeps_the_results_that_still_stand() {
        let array = |values: &str, fields| workflow(&[&format!("a, array: {{values: [{values}]}}")], fields);
        for (case, edited, completed, failed) in [
            ("grown", array("p, q, r", ""), "0", "1"),
            ("retryId", array("p, q", "retryId: r"), "0", ""),
            ("retryFrom", array("p, q", "retryId: r, retryFrom: a"), "", ""),
            ("a value changed", array("p, z", ""), "", ""),
            ("shrunk", array("p", ""), "", ""),
        ] {
            let mut status = status_in(&array("p, q", ""), "+");
            status.steps[0].completed_indexes.insert(0);
            status.steps[0].failed_indexes.insert(1);
            apply(&mut status, &edited, NOW);
            let step = status.steps.remove(0);
            let indexes = [step.completed_indexes, step.failed_indexes].map(String::from);
            assert_eq!((step.phase, indexes), (StepPhase::Waiting, [completed, failed].map(String::from)), "{case}");
        }
    }

    #[test]
    fn a_retry_keeps_what_a_step_uses_of_another_job_and_retry_from_does_not() {
        for (fields, is_kept) in [("retryId: r", true), ("retryId: r, retryFrom: a", false)] {
            let mut status = status_in(&workflow(&["a"], ""), "x");
            status.steps[0].results_mut().used_of_other_jobs.insert("data".into(), "digest".into());
            apply(&mut status, &workflow(&["a"], fields), NOW);
            assert_eq!(status.steps[0].results_mut().used_of_other_jobs.contains_key("data"), is_kept, "{fields}");
        }
    }

    #[test]
    fn without_its_workspace_a_finished_job_follows_only_a_new_run_id() {
        for (fields, after) in [("retryId: r", "+x-"), ("runId: r", "...")] {
            let mut status = status_in(&workflow(&LINE, ""), "+x-");
            status.phase = Some(JobPhase::Failed);
            status.workspace.get_or_insert_default().state = WorkspaceState::Released;
            apply(&mut status, &workflow(&LINE, fields), NOW);
            assert_eq!(phases_of(&status), after, "{fields}");
        }
    }

    const DIAMOND: [&str; 5] = ["a", "b", "c, needs: [a]", "d, needs: [b, c]", "e, needs: []"];

    fn diamond_with(position: usize, step: &str, fields: &str) -> Plan {
        let mut steps = DIAMOND;
        steps[position] = step;
        workflow(&steps, fields)
    }

    #[test]
    fn an_edit_runs_again_the_descendants_of_what_it_has_changed_and_no_other_branch() {
        let moved = ["e, needs: []", "a, needs: []", "c", "b, needs: [a]", "d, needs: [c, b]"];
        for (case, before, edited, after) in [
            ("other work", "+++++", diamond_with(1, "b, args: [y]", ""), "+.+.+"),
            ("other work at the root", "+rr.r", diamond_with(0, "a, args: [y]", ""), "....r"),
            ("the default written out", "+++++", diamond_with(1, "b, needs: [a]", ""), "+++++"),
            ("other needs", "+++++", diamond_with(3, "d, needs: [c]", ""), "+++.+"),
            ("steps moved", "+r+.+", workflow(&moved, ""), "+++r."),
            ("a branch added", "+++++", workflow(&[&DIAMOND[..], &["f, needs: [a]"]].concat(), ""), "+++++."),
            ("settings of one failure", "+xx-x", diamond_with(1, "b, timeoutSeconds: 9", ""), "+.x.x"),
            ("retryId", "+x+-x", workflow(&DIAMOND, "retryId: r"), "+.+.."),
            ("retryFrom", "+++++", workflow(&DIAMOND, "retryId: r, retryFrom: b"), "+.+.+"),
            ("retryFrom two branches", "+r+.r", workflow(&DIAMOND, "retryId: r, retryFrom: 'b,e'"), "+.+.."),
        ] {
            assert_eq!(phases_of(&status_after(&DIAMOND, before, &edited, case)), after, "{case}");
        }
    }

    #[test]
    fn a_retry_of_one_branch_does_not_give_up_on_the_unreachable_task_of_another() {
        for (phases, fields, given_up) in [
            ("+x+-r", "retryId: r", 0),
            ("+xr.+", "retryId: r", 0),
            ("++++r", "retryId: r", 1),
            ("+x+-r", "retryId: r, retryFrom: e", 1),
        ] {
            let mut status = status_in(&workflow(&DIAMOND, ""), phases);
            status.live_tasks_mut().next().unwrap().state = TaskState::Unreachable;
            assert_eq!(apply(&mut status, &workflow(&DIAMOND, fields), NOW).len(), given_up, "{phases} {fields}");
        }
    }

    #[test]
    fn a_later_stage_keeps_the_indexes_whose_source_does_not_run_again() {
        let stages = |count: u32, first: &str, fields| {
            let second = format!("b, array: {{count: {count}}}, needs: [{{step: a, perIndex: true}}]");
            workflow(&[&format!("a, array: {{count: {count}}}, {first}"), &second, "c"], fields)
        };
        for (case, edited, completed) in [
            ("retryId", stages(2, "", "retryId: r"), "0"),
            ("grown", stages(3, "", ""), "0"),
            ("retryFrom", stages(2, "", "retryId: r, retryFrom: a"), ""),
            ("other work", stages(2, "args: [y]", ""), ""),
        ] {
            let mut status = status_in(&stages(2, "", ""), "+++");
            status.steps[0].completed_indexes.insert(0);
            status.steps[0].failed_indexes.insert(1);
            status.steps[1].completed_indexes.insert(0);
            status.steps[1].skipped_indexes.insert(1);
            apply(&mut status, &edited, NOW);
            assert_eq!(phases_of(&status), "...", "{case}");
            let second = status.steps.remove(1);
            assert_eq!([second.completed_indexes, second.skipped_indexes].map(String::from), [completed, ""], "{case}");
        }
    }

    #[test]
    fn a_changed_parameter_runs_again_only_what_it_changes() {
        let steps = [
            "download",
            "train, inputs: {LR: parameters.lr}",
            "baseline, needs: [download]",
            "publish, needs: [train, baseline], if: double(parameters.least) < 0.9",
            "mail",
        ];
        let with = |lr, least, unused| {
            workflow(&steps, &format!("parameters: {{lr: '{lr}', least: '{least}', unused: '{unused}'}}"))
        };
        for (case, least_before, before, edited, after) in [
            ("an input", "0.5", "+++++", with("2", "0.5", "a"), "+.+.."),
            ("unused", "0.5", "+++++", with("1", "0.5", "b"), "+++++"),
            ("still true", "0.5", "+++++", with("1", "0.6", "a"), "+++++"),
            ("now false", "0.5", "+++r.", with("1", "1.0", "a"), "+++.."),
            ("still false", "1.0", "+++-+", with("1", "2.0", "a"), "+++-+"),
            ("now true", "1.0", "+++-+", with("1", "0.5", "a"), "+++.."),
        ] {
            let mut status = status_in(&with("1", least_before, "a"), before);
            if status.steps[3].phase == StepPhase::Skipped {
                status.steps[3].reason = Some(Reason::ConditionFalse);
            }
            apply(&mut status, &edited, NOW);
            assert_eq!(phases_of(&status), after, "{case}");
        }
    }

    #[test]
    fn values_from_a_parameter_grow_as_written_ones_do() {
        let with = |rates| {
            workflow(
                &["a, array: {valuesFrom: \"parameters.rates.split(',')\"}"],
                &format!("parameters: {{rates: '{rates}'}}"),
            )
        };
        for (rates, completed) in [("1,2,3", "0-1"), ("1,3", "")] {
            let mut status = status_in(&with("1,2"), "+");
            status.steps[0].completed_indexes = Indexes::below(2);
            apply(&mut status, &with(rates), NOW);
            assert_eq!(
                (phases_of(&status), status.steps.remove(0).completed_indexes.into()),
                (".".into(), completed.to_owned())
            );
        }
    }
}
