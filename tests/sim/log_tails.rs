//! Reads of a failed attempt's output that are answered late.

use serde_json::json;

use super::script::{Script, offers, update};
use gpujob_core::engine_io::{Input, MesosState};
use gpujob_core::model::ids::TaskAddress;

#[test]
fn a_retry_neither_waits_for_the_last_attempts_log_nor_shows_it() {
    let step = json!({"name": "a", "script": "x", "retries": {"limit": 1, "backoffSeconds": 0}});
    let mut script = Script::start(json!({"steps": [step]}));
    script.offer();
    let task = TaskAddress::of(script.status().live_tasks().next().unwrap());
    let task_id = task.task_id.clone();
    script.engine.handle(script.clocks(), update(task, MesosState::Failed));
    // The script would answer the read at once, so this turn's effects are dropped.
    script.engine.advance(script.clocks());

    script.give(offers(1));
    let launches_before_answer = script.launches().len();
    let (logs, secrets) = (Err("first attempt".into()), Err("first attempt".into()));
    script.give(Input::LogRead { uid: "job".into(), task_id, logs, secrets });
    assert_eq!((&script.step().log_tail, launches_before_answer), (&None, 2));

    script.report(MesosState::Failed);
    assert!(script.step().log_tail.as_ref().unwrap().ends_with(": no)"));
}
