//! What the engine makes of an executor's reports and samples, and of an executor that cannot be had.

use serde_json::{Value, json};

use super::script::{Script, update};
use gpujob_core::api::{Reason, StepPhase};
use gpujob_core::engine_io::{Call, Cause, Effect, Input, MesosState, Update};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::TaskAddress;
use gpujob_core::model::outputs::Output;
use gpujob_core::model::report::{Ending, Report, Sample};
use gpujob_core::model::sandbox::{Log, Logs};
use gpujob_core::model::time::seconds;

/// A job of one launched step, whose reads of sandboxes are left unanswered.
fn launched(mut step: Value) -> Script {
    step["name"] = "a".into();
    step["script"] = "x".into();
    let mut script = Script::start(json!({"steps": [step]}));
    script.answers_log_reads = false;
    script.config.memory_sample_period = Some(seconds(10));
    script.config.infrastructure_retries = 10;
    script.restart();
    script.offer();
    script
}

fn live_task(script: &Script) -> TaskAddress {
    TaskAddress::of(script.status().live_tasks().next().unwrap())
}

fn update_of(script: &Script, state: MesosState) -> Update {
    let Input::Update(update) = update(live_task(script), state) else { unreachable!() };
    update
}

pub fn end_with(script: &mut Script, state: MesosState, report: Report) {
    script.give(Input::Update(Update { report: Some(Hidden(Box::new(report))), ..update_of(script, state) }));
}

fn success() -> Report {
    let outputs = [("best".into(), Output::Text("0.3".into()))].into();
    Report { outputs, peak_memory_mib: Some(70), ..Ending::Exited { code: 0 }.into() }
}

fn failed_download(script: &Script) -> Update {
    let message = Hidden("Failed to launch container: Failed to fetch all URIs for container 'c'".into());
    Update { cause: Cause::LaunchFailed, message, ..update_of(script, MesosState::Failed) }
}

fn sandbox_reads(script: &Script) -> usize {
    let is_read = |effect: &&Effect| matches!(effect, Effect::ReadLog { .. } | Effect::ReadOutputs { .. });
    script.unanswered.iter().filter(is_read).count()
}

fn acknowledgements(script: &Script) -> usize {
    script.calls.iter().filter(|call| matches!(call, Call::Acknowledge { .. })).count()
}

fn send_sample(script: &mut Script, task: &TaskAddress, silent_seconds: u64, peak_memory_mib: Option<u64>) {
    let sample = Sample { silent_millis: silent_seconds * 1000, peak_memory_mib, gpu: None };
    script.give(Input::Sampled { task: task.clone(), sample });
}

#[test]
fn reported_outputs_are_stored_in_one_write_with_the_success_and_nothing_is_read() {
    let mut script = launched(json!({"outputs": ["best"]}));
    let writes = script.writes;
    end_with(&mut script, MesosState::Finished, success());
    let step = script.step();
    assert_eq!(
        (step.phase, &*step.outputs["best"], step.tasks[0].peak_memory_mib),
        (StepPhase::Succeeded, "0.3", Some(70))
    );
    assert_eq!((script.writes - writes, sandbox_reads(&script), acknowledgements(&script)), (1, 0, 1));
}

#[test]
fn a_report_that_follows_the_masters_echo_supplies_the_outputs_at_once() {
    let mut script = launched(json!({"outputs": ["best"]}));
    let real = update_of(&script, MesosState::Finished);
    script.give(Input::Update(Update { cause: Cause::Echo, uuid: None, ..real.clone() }));
    script.pass(2000);
    assert_eq!((&script.step().reason, sandbox_reads(&script)), (&Some(Reason::ReadingOutputs), 1));
    script.give(Input::Update(Update { report: Some(Hidden(Box::new(success()))), ..real }));
    assert_eq!(
        (script.step().phase, script.step().outputs.len(), acknowledgements(&script)),
        (StepPhase::Succeeded, 1, 1)
    );
}

#[test]
fn a_reported_log_tail_is_stored_without_a_read_unless_log_tails_are_off() {
    for (is_on, expected) in [(true, Some("boom")), (false, None)] {
        let mut script = launched(json!({}));
        script.config.log_tail = is_on;
        script.restart();
        end_with(
            &mut script,
            MesosState::Failed,
            Report { log_tail: "boom".into(), ..Ending::Exited { code: 7 }.into() },
        );
        let step = script.step();
        assert_eq!((step.exit_code, step.log_tail.as_deref(), sandbox_reads(&script)), (Some(7), expected, 0));
    }
}

#[test]
fn a_failed_download_ends_its_task_only_once_stderr_is_read_even_under_a_new_leader() {
    for (url, reason, phase) in [
        ("http://controller/1/gpujob-executor", Reason::ExecutorUnavailable, StepPhase::Pending),
        ("https://files/a", Reason::FetchFailed, StepPhase::Failed),
    ] {
        let mut script = launched(json!({"fetch": [{"uri": "https://files/a"}]}));
        let failure = failed_download(&script);
        let task_id = failure.task.task_id.clone();
        for _ in 0..2 {
            script.restart();
            script.give(Input::Update(Update { cause: Cause::Echo, uuid: None, ..failure.clone() }));
            script.give(Input::Update(failure.clone()));
            script.give(Input::Update(failure.clone()));
            script.pass(2000);
        }
        assert_eq!(
            (script.status().live_tasks().count(), acknowledgements(&script), sandbox_reads(&script)),
            (1, 0, 2)
        );

        let stderr = Log { bytes: Hidden(format!("Failed to fetch '{url}': refused\n").into()), from_start: true };
        let logs = Ok(Logs { mesos_stderr: Some(stderr), ..Logs::default() });
        script.give(Input::LogRead { uid: "job".into(), task_id, logs, secrets: Ok(Default::default()) });
        let step = script.step();
        assert_eq!((&step.reason, step.phase, acknowledgements(&script)), (&Some(reason), phase, 1));
        assert!(step.message.as_ref().unwrap().contains(&format!("{url}: refused")), "{step:?}");
    }
}

#[test]
fn five_minutes_without_the_executor_use_up_no_budget() {
    let mut script = launched(json!({}));
    script.answers_log_reads = true;
    for _ in 0..300 {
        if script.step().live_task().is_some() {
            script.give(Input::Update(failed_download(&script)));
        }
        script.pass(1000);
        script.offer();
    }
    let step = script.step();
    assert_eq!((step.is_finished(), step.retries_used, step.infrastructure_failures), (false, None, Some(7)));
}

#[test]
fn a_task_hangs_only_by_a_sample_from_its_own_agent_that_came_under_the_present_timeout() {
    let mut script = launched(json!({"idleTimeoutSeconds": 600}));
    script.report(MesosState::Running);
    let task = live_task(&script);
    send_sample(&mut script, &TaskAddress { agent_id: "another".into(), ..task.clone() }, 900, None);
    script.pass(1000);
    send_sample(&mut script, &task, 500, None);
    script.wait(20, Some(MesosState::Running));
    script.edit(|spec| spec.steps[0].settings.idle_timeout_seconds = Some(60));
    script.pass(1000);
    assert!(!script.killed);
    send_sample(&mut script, &task, 60, None);
    script.pass(1000);
    assert!(script.killed);
}

#[test]
fn a_flood_of_samples_causes_one_write_in_a_period() {
    let mut script = launched(json!({"idleTimeoutSeconds": 600}));
    script.report(MesosState::Running);
    script.wait(2, Some(MesosState::Running));
    let task = live_task(&script);
    let writes = script.writes;
    for number in 1..=2800 {
        send_sample(&mut script, &task, 1, Some(number * number));
        script.pass(10);
    }
    assert_eq!(script.writes - writes, 3);
}
