//! A request to gather an array's records that is served only after the array has run again.

use serde_json::json;

use super::store::Space;
use super::work::{ARTIFACT, Made, digest_of_indexes};
use crate::script::Script;
use gpujob_core::engine_io::{Effect, Input, MesosState};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::results::RecordPlace;
use gpujob_core::model::store_requests::{StoreAction, StoreAnswer, StoreRequest};

fn next_request(script: &mut Script) -> StoreRequest {
    match std::mem::take(&mut script.unanswered).into_iter().find(|effect| matches!(effect, Effect::AskStore(_))) {
        Some(Effect::AskStore(request)) => *request,
        _ => panic!("the store is not asked: {:#?}", script.step()),
    }
}

/// Runs and saves the array's one index. Returns the request to gather its record.
fn run(script: &mut Script, space: &mut Space, made: ContentDigest) -> StoreRequest {
    let number = next_request(script).number;
    script.give(Input::StoreAnswered { uid: "job".into(), number, result: Ok(StoreAnswer::Miss { last_run: None }) });
    script.offer();
    script.report(MesosState::Finished);
    script.pass(1000);
    let StoreRequest { job, number, action: StoreAction::Save(save) } = next_request(script) else { panic!("no save") };
    let staged = Made { artifacts: [(ARTIFACT.into(), made)].into(), ..Made::default() };
    let result = Ok(space.save(&job, &save, staged, script.now));
    script.give(Input::StoreAnswered { uid: job.uid, number, result });
    next_request(script)
}

#[test]
fn the_results_after_an_edit_do_not_enter_the_cache_under_the_key_from_before_it() {
    let step =
        json!({"name": "a", "script": "x", "array": {"count": 1}, "artifacts": {ARTIFACT: "out"}, "cache": true});
    let (mut script, mut space) = (Script::start(json!({"steps": [step]})), Space::default());
    script.config.has_store = true;
    script.restart();
    let [old, new] = [b"x", b"y"].map(|script| ContentDigest::of(script));
    let late = run(&mut script, &mut space, old);
    script.edit(|spec| spec.steps[0].script = Some("y".into()));
    run(&mut script, &mut space, new);

    let StoreAction::Gather(gather) = late.action else { panic!("no gather") };
    space.gather(&late.job, &gather, script.now).unwrap();
    let place = RecordPlace { run: 2, step: "a".into(), index: None, launch: 9 };
    let found = space.look_up(&late.job, &place, &gather.cache_key.unwrap(), script.now);
    let StoreAnswer::Hit { artifacts, .. } = found else { panic!("{found:?}") };
    assert_eq!(artifacts[ARTIFACT], digest_of_indexes(&[(0, old)].into()));
}
