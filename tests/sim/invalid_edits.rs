//! An edit that makes the spec invalid while a task runs, and is then taken back.

use serde_json::{Value, json};

use super::script::Script;
use gpujob_core::api::{JobPhase, Reason};
use gpujob_core::engine_io::MesosState;

/// Fails the step's first task while the spec is invalid, and mends the spec after a restart.
fn fail_while_invalid(step: Value) -> Script {
    let mut script = Script::start(json!({"steps": [step]}));
    script.offer();
    script.report(MesosState::Running);
    script.edit(|spec| spec.steps.push(spec.steps[0].clone()));
    script.report(MesosState::Failed);
    assert_eq!(script.status().phase, Some(JobPhase::Failed));
    script.restart();
    script.edit(|spec| spec.steps.truncate(1));
    script.wait(1, None);
    script.offer();
    script
}

#[test]
fn a_failure_is_retried_as_the_mended_spec_says() {
    for array in [json!(null), json!({"count": 1})] {
        let mut script =
            fail_while_invalid(json!({"name": "a", "script": "x", "array": array, "retries": {"limit": 1}}));
        assert_eq!(script.launches().len(), 2, "{array}");
        script.report(MesosState::Failed);
        script.wait(1, None);
        assert_eq!(script.status().phase, Some(JobPhase::Failed), "{array}: the retry was not counted");
    }
}

#[test]
fn a_failure_without_retries_stands_with_its_own_reason() {
    for (array, reason) in [(json!(null), Reason::ExitCode), (json!({"count": 1}), Reason::IndexesFailed)] {
        let script = fail_while_invalid(json!({"name": "a", "script": "x", "array": array}));
        assert_eq!((script.launches().len(), script.status().phase), (1, Some(JobPhase::Failed)));
        assert_eq!(script.step().reason, Some(reason));
    }
}
