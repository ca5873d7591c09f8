//! What was asked on behalf of one step must not reach another, however late the answer comes.

use serde_json::json;

use super::script::{Script, update};
use gpujob_core::api::{JobStatus, StepPhase};
use gpujob_core::engine_io::{Effect, Input, MesosState};
use gpujob_core::model::ids::TaskAddress;
use gpujob_core::model::objects::JobObject;

fn job(script: &Script) -> Box<JobObject> {
    Box::new(script.kube.jobs["job"].clone())
}

/// Stores a status as a deposed leader's late write would, and lets the engine learn of it from a reply.
fn write_as_another_leader(script: &mut Script, change: impl FnOnce(&mut JobStatus)) {
    script.kube.change("job", |job| {
        let status = job.status.as_mut().unwrap();
        change(status);
        status.revision += 1;
    });
    script.kube.watch.clear();
    script.engine.handle(script.clocks(), Input::JobReread(job(script)));
}

fn with_environment(name: &str) -> serde_json::Value {
    json!({"name": name, "script": "x", "env": [{"name": "OWNER", "value": name}]})
}

#[test]
fn a_step_gets_its_own_variables_after_another_leader_has_ended_the_step_before_it() {
    let mut script = Script::start(json!({"steps": [with_environment("first"), with_environment("second")]}));
    script.wait(1, None);
    write_as_another_leader(&mut script, |status| status.steps[0].phase = StepPhase::Succeeded);
    script.offer();
    let launch = script.launches()[0];
    let values = String::from_utf8(super::launches::instructions(launch).unwrap().encode()).unwrap();
    assert!(launch.name.ends_with("second") && !values.contains("\"first\""), "{values:?}");
}

#[test]
fn a_read_that_is_answered_while_the_status_is_unreadable_is_made_again() {
    let secret = json!([{"secretRef": {"name": "login"}}]);
    let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x", "envFrom": secret}]}));
    script.wait(1, None);
    script.kube.change("job", |_| {});
    script.kube.watch.clear();
    let damaged = JobObject { status: Err("damaged".into()), ..*job(&script) };
    script.give(Input::JobReread(Box::new(damaged)));
    let read = script.reads.pop().unwrap();
    script.give(Input::ReferenceRead { read, result: Err("late".into()) });

    script.engine.handle(script.clocks(), Input::JobReread(job(&script)));
    let effects = script.engine.advance(script.clocks());
    assert!(effects.iter().any(|effect| matches!(effect, Effect::ReadReference(_))), "{effects:?}");
}

#[test]
fn the_reason_why_one_step_waited_is_not_given_to_the_next() {
    let mut script = Script::start(json!({"steps": [with_environment("first"), with_environment("second")]}));
    script.wait(2, None);
    assert!(script.step().message.as_ref().unwrap().contains("gets no offers"));
    write_as_another_leader(&mut script, |status| status.steps[0].phase = StepPhase::Succeeded);
    script.engine.handle(script.clocks(), Input::AgentsListed(Some(Vec::new())));
    script.kube.change("job", |job| job.generation += 1);
    script.pass(1);
    assert_eq!(script.status().steps[1].message.as_deref(), Some("second waits for an offer"));
}

#[test]
fn a_log_that_was_asked_for_before_another_leader_wrote_is_dropped() {
    let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x"}]}));
    script.offer();
    script.report(MesosState::Running);
    let task = TaskAddress::of(script.status().live_tasks().next().unwrap());
    let task_id = task.task_id.clone();
    script.engine.handle(script.clocks(), update(task, MesosState::Failed));
    write_as_another_leader(&mut script, |_| {});

    let (logs, secrets) = (Err("late".into()), Err("late".into()));
    script.engine.handle(script.clocks(), Input::LogRead { uid: "job".into(), task_id, logs, secrets });
    script.pass(10_000);
    assert_eq!(script.step().log_tail, None);
}

#[test]
fn the_end_of_a_task_does_not_undo_the_read_of_another_branch() {
    let secret = json!([{"secretRef": {"name": "login"}}]);
    let mut script = Script::start(json!({"steps": [
        {"name": "a", "script": "x", "array": {"count": 9, "parallelism": 1}},
        {"name": "b", "script": "x", "needs": [], "envFrom": secret},
    ]}));
    let read = script.reads.pop().unwrap();
    script.offer();
    script.report(MesosState::Finished);
    script.give(Input::ReferenceRead { read, result: Ok(Some(Default::default())) });
    script.offer();
    assert_eq!(script.status().steps[1].attempts, 1);
}
