//! What happens between a step's end and the storing of its outputs.

use serde_json::json;

use super::script::{Script, large_offer};
use gpujob_core::api::{GpuJobSpec, JobPhase, Reason, StepPhase, When};
use gpujob_core::engine_io::{Call, Effect, Input, MesosState, OutputsFound};
use gpujob_core::model::amounts::PORTS;
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::TaskAddress;
use gpujob_core::model::offer::{CustomPiece, Offer};
use gpujob_core::model::outputs::Output;
use gpujob_core::model::references::References;

/// A job whose first step has the output `best`, and has just succeeded.
fn after_success() -> Script {
    let step = json!({"name": "a", "script": "x", "outputs": ["best"], "retries": {"limit": 3}});
    let mut script = Script::start(json!({"steps": [step, {"name": "b", "script": "x"}]}));
    script.offer();
    script.report(MesosState::Finished);
    script
}

/// Answers the read that is on its way, if there is one.
fn answer(script: &mut Script, text: Result<&str, &str>) {
    let is_read = |effect: &mut Effect| matches!(effect, Effect::ReadOutputs { .. });
    let Some(Effect::ReadOutputs { sandbox, .. }) = script.unanswered.extract_if(.., is_read).last() else { return };
    let files = text.map(|text| Hidden([("best".into(), Output::of_file(text.as_bytes()))].into())).map_err(Into::into);
    let found = OutputsFound { task_id: sandbox.task_id, files, secrets: Ok(References::new()) };
    script.give(Input::OutputsRead { uid: "job".into(), found });
}

fn acknowledgements(script: &Script) -> usize {
    script.calls.iter().filter(|call| matches!(call, Call::Acknowledge { .. })).count()
}

#[test]
fn a_quick_read_is_stored_in_one_write_with_the_success() {
    let mut script = after_success();
    let writes = script.writes;
    assert_eq!((script.step().phase, acknowledgements(&script)), (StepPhase::Pending, 0));
    answer(&mut script, Ok("0.3\n"));
    assert_eq!((script.step().phase, script.step().outputs["best"].as_str()), (StepPhase::Succeeded, "0.3"));
    assert_eq!((script.writes - writes, acknowledgements(&script)), (1, 1));
}

#[test]
fn a_slow_read_has_the_success_stored_first_and_nothing_that_halts_the_job_loses_it() {
    type Edit = fn(&mut GpuJobSpec);
    let edits: [Edit; 4] = [
        |_| {},
        |spec| spec.suspend = Some(true),
        |spec| spec.cancel = Some(true),
        |spec| spec.steps[0].when = Some(When::Failed),
    ];
    for edit in edits {
        let mut script = after_success();
        script.pass(300);
        assert_eq!((&script.step().reason, acknowledgements(&script)), (&Some(Reason::ReadingOutputs), 0));
        script.edit(edit);
        script.restart();
        answer(&mut script, Ok("0.3"));
        script.pass(5000);
        assert_eq!(
            (script.step().phase, script.step().outputs.len(), script.launches().len()),
            (StepPhase::Succeeded, 1, 1)
        );
    }
}

#[test]
fn outputs_that_cannot_be_read_fail_the_step_after_a_while_and_no_retry_follows() {
    let mut script = after_success();
    for second in 0..60 {
        answer(&mut script, Err("connection refused"));
        script.pass(1000);
        script.offer();
        if second == 20 {
            assert!(script.status().message.as_ref().unwrap().ends_with("cannot be read yet: connection refused"));
            assert_eq!(acknowledgements(&script), 0);
        }
    }
    assert_eq!(
        (script.status().phase, &script.step().reason),
        (Some(JobPhase::Failed), &Some(Reason::OutputUnavailable))
    );
    assert_eq!((script.launches().len(), acknowledgements(&script)), (1, 1));
}

#[test]
fn while_the_spec_is_invalid_the_sandbox_is_kept_for_when_it_is_mended() {
    let mut script = after_success();
    script.edit(|spec| spec.steps[1].script = None);
    answer(&mut script, Ok("early"));
    script.wait(30, None);
    assert_eq!((script.status().phase, acknowledgements(&script)), (Some(JobPhase::Failed), 0));
    script.edit(|spec| spec.steps[1].script = Some("x".into()));
    answer(&mut script, Ok("0.3"));
    assert_eq!(
        (script.step().outputs["best"].as_str(), script.launches().len(), acknowledgements(&script)),
        ("0.3", 1, 1)
    );
}

#[test]
fn a_gang_has_the_outputs_of_rank_0_only_if_every_rank_succeeds() {
    for (state_of_rank_1, phase, outputs) in
        [(MesosState::Finished, StepPhase::Succeeded, 1), (MesosState::Failed, StepPhase::Pending, 0)]
    {
        let mut script = Script::start(json!({"steps": [
            {"name": "a", "script": "x", "nodes": 2, "outputs": ["best"], "retries": {"limit": 1}},
        ]}));
        let port = CustomPiece { name: PORTS.into(), amount: 1000, items: vec!["31000".into()], ..Default::default() };
        script.give(Input::Offers(
            (0..2).map(|agent| Offer { custom_pieces: vec![port.clone()], ..large_offer(agent) }).collect(),
        ));
        let [first, second] = [0, 1].map(|rank| TaskAddress::of(&script.step().tasks[rank]));
        script.report_about(first, MesosState::Finished);
        answer(&mut script, Ok("0.3"));
        script.pass(300);
        assert_eq!((script.step().is_finished(), acknowledgements(&script)), (false, 1));
        script.report_about(second, state_of_rank_1);
        assert_eq!((script.step().phase, script.step().outputs.len()), (phase, outputs));
    }
}
