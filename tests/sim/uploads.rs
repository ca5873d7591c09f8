//! What a task is given of an upload when the spec changes under it.

use serde_json::json;

use gpujob_contract::instructions::{Given, Source};

use super::launches::instructions;
use super::reports::end_with;
use super::script::Script;
use gpujob_core::api::Reason;
use gpujob_core::engine_io::{Input, MesosState};
use gpujob_core::model::references::Contents;
use gpujob_core::model::report::Ending;

fn digest(number: u8) -> Option<String> {
    Some(format!("sha256:{number:064}"))
}

/// The store has each upload under its digest.
fn answer_reads(script: &mut Script) {
    while let Some(read) = script.reads.pop() {
        let given = Given::Archive(Source::Url(read.name.1.clone()));
        script.give(Input::ReferenceRead { read, result: Ok(Some(Contents::of_given(&given))) });
    }
}

/// Returns what the launched task fetches.
fn launch(script: &mut Script) -> Option<String> {
    answer_reads(script);
    script.offer();
    answer_reads(script);
    let upload = instructions(script.launches().last().unwrap())?.contents.upload.clone()?;
    let Given::Archive(Source::Url(address)) = upload.present else { return None };
    Some(address)
}

#[test]
fn a_workspace_gets_the_present_upload_once_whenever_the_edit_comes() {
    let steps = ["a", "b"].map(|name| json!({"name": name, "script": "x"}));
    let mut script = Script::start(json!({"workspace": {"sharedPath": "/nfs"}, "steps": steps, "suspend": true}));
    script.config.policy.unlimited = true;
    script.restart();
    script.edit(|spec| (spec.upload, spec.suspend) = (digest(1), None));

    // The launch is recorded and not yet sent.
    answer_reads(&mut script);
    script.offer();
    script.edit(|spec| spec.upload = digest(2));
    assert_eq!(launch(&mut script), digest(2));
    // The task that unpacks it is running.
    script.edit(|spec| spec.upload = digest(3));
    script.report(MesosState::Finished);
    assert_eq!(launch(&mut script), digest(3));
    // It is cut off half way, and the earlier one is wanted back.
    script.edit(|spec| spec.upload = digest(2));
    script.report(MesosState::Lost);
    script.pass(5000);
    assert_eq!(launch(&mut script), digest(2));
    script.report(MesosState::Finished);

    for _ in steps {
        assert!(script.reads.is_empty(), "the store is not needed any more");
        assert_eq!(launch(&mut script), None);
        script.report(MesosState::Finished);
    }
    assert_eq!((script.status().is_finished(), script.launches().len()), (true, 5));
}

#[test]
fn an_index_whose_address_has_expired_gets_a_fresh_one_at_no_cost() {
    let step = json!({"name": "a", "script": "x", "array": {"count": 2}});
    let mut script = Script::start(json!({"steps": [step], "suspend": true}));
    script.config.policy.unlimited = true;
    script.restart();
    script.edit(|spec| (spec.upload, spec.suspend) = (digest(1), None));
    answer_reads(&mut script);
    script.offer();
    answer_reads(&mut script);
    end_with(&mut script, MesosState::Failed, Ending::NoUpload { why: "403".into(), has_expired: true }.into());
    script.pass(3000);
    answer_reads(&mut script);
    script.offer();
    assert_eq!((script.launches().len(), script.reads.len()), (2, 1), "the launch waits for a new address");
    answer_reads(&mut script);
    assert_eq!((script.launches().len(), &script.status().past_attempts[0].reason), (3, &Some(Reason::UploadExpired)));
}
