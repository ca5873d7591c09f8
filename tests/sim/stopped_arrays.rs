//! An index that succeeds just as its array is stopped.

use serde_json::json;

use super::script::Script;
use gpujob_core::api::{GpuJobSpec, StepPhase, When};
use gpujob_core::engine_io::MesosState;

/// The deadline has stopped one index and failed the step. The other index is still being stopped.
fn past_deadline() -> Script {
    let step = json!({"name": "a", "script": "x", "array": {"count": 2, "parallelism": 2}});
    let mut script =
        Script::start(json!({"activeDeadlineSeconds": 100, "steps": [step, {"name": "b", "script": "x"}]}));
    script.offer();
    script.wait(2, Some(MesosState::Running));
    script.report(MesosState::Killed);
    script.pass(2000);
    assert_eq!((script.step().phase, script.status().detached_tasks.len()), (StepPhase::Failed, 1));
    script
}

fn retry(spec: &mut GpuJobSpec) {
    spec.retry_id = Some("again".into());
}

fn launches_after_an_offer(mut script: Script) -> usize {
    script.calls.clear();
    script.pass(2000);
    script.offer();
    script.launches().len()
}

#[test]
fn its_result_stands_when_the_job_is_retried_afterwards() {
    let mut script = past_deadline();
    script.report(MesosState::Finished);
    script.edit(retry);
    assert_eq!(launches_after_an_offer(script), 1);
}

#[test]
fn its_result_stands_when_the_job_has_been_retried_already() {
    let mut script = past_deadline();
    script.edit(retry);
    script.report(MesosState::Finished);
    assert_eq!(launches_after_an_offer(script), 1);
}

#[test]
fn its_result_does_not_count_for_an_edited_step() {
    let mut script = past_deadline();
    script.edit(|spec| spec.steps[0].script = Some("y".into()));
    script.report(MesosState::Finished);
    assert_eq!(launches_after_an_offer(script), 2);
}

#[test]
fn its_result_stands_when_a_later_step_is_edited() {
    let mut script = past_deadline();
    script.edit(|spec| {
        retry(spec);
        spec.steps[1].script = Some("y".into());
    });
    script.report(MesosState::Finished);
    assert_eq!(launches_after_an_offer(script), 1);
}

/// The array is the second step, and is still being stopped when the first, which had failed, is retried.
fn behind_a_retried_step() -> Script {
    let array = json!({"name": "b", "script": "x", "when": "Always", "array": {"count": 2, "parallelism": 2}});
    let mut script =
        Script::start(json!({"activeDeadlineSeconds": 100, "steps": [{"name": "a", "script": "x"}, array]}));
    script.offer();
    script.report(MesosState::Failed);
    script.offer();
    script.wait(2, Some(MesosState::Running));
    script.report(MesosState::Killed);
    script.edit(retry);
    assert_eq!(script.status().detached_tasks.len(), 1);
    script
}

fn assert_success_does_not_count(mut script: Script) {
    script.report(MesosState::Finished);
    script.pass(2000);
    assert!(script.status().detached_tasks.is_empty());
    assert!(script.status().steps[1].completed_indexes.is_empty());
}

#[test]
fn its_result_does_not_count_when_an_earlier_step_runs_again() {
    assert_success_does_not_count(behind_a_retried_step());
}

#[test]
fn its_result_does_not_count_for_a_step_that_was_edited_before_its_turn() {
    let mut script = behind_a_retried_step();
    script.edit(|spec| {
        spec.steps[0].when = Some(When::Failed);
        spec.steps[1].script = Some("y".into());
    });
    assert_eq!(script.status().steps[1].phase, StepPhase::Pending);
    assert_success_does_not_count(script);
}
