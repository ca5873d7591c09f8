//! How often Secrets and ConfigMaps are read, and which read a launch is made from.

use serde_json::{Value, json};

use super::script::{Script, large_offer};
use gpujob_core::api::{Reason, StepPhase};
use gpujob_core::engine_io::{Input, MesosState, ReadPurpose};
use gpujob_core::model::amounts::ResourceKind;
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::references::Contents;
use gpujob_core::model::store_requests::StoreAnswer;

fn spec_with(secrets: &[&str]) -> Value {
    let sources: Vec<Value> = secrets.iter().map(|name| json!({"secretRef": {"name": name}})).collect();
    json!({"steps": [{"name": "a", "script": "x", "envFrom": sources}]})
}

fn secret(key: &str, value: &str) -> Option<Contents> {
    Some(Contents { version: value.into(), data: Hidden([(key.into(), value.into())].into()) })
}

fn jobs_with_one_secret(count: usize) -> Script {
    let mut script = Script::start(spec_with(&["login"]));
    for index in 1..count {
        let spec = serde_json::from_value(spec_with(&["login"])).unwrap();
        script.kube.create(&format!("other-{index}"), spec, script.now);
    }
    script.pass(0);
    script
}

impl Script {
    /// Answers the reads so far, and all that follow from them. Returns how many there were.
    fn answer_reads(&mut self, contents: &Option<Contents>) -> usize {
        let mut count = 0;
        while let Some(read) = self.reads.pop() {
            self.give(Input::ReferenceRead { read, result: Ok(contents.clone()) });
            count += 1;
        }
        count
    }

    fn count_reason(&self, reason: Reason) -> usize {
        let steps = self.kube.jobs.values().flat_map(|job| &job.status.as_ref().unwrap().steps);
        steps.filter(|step| step.reason == Some(reason.clone())).count()
    }
}

#[test]
fn jobs_that_wait_for_one_secret_share_reads_that_grow_rarer() {
    let mut script = jobs_with_one_secret(400);
    assert_eq!(script.answer_reads(&None), 2);

    let reads_in_a_minute = |script: &mut Script, contents: Option<Contents>| {
        let mut reads = 0;
        for _ in 0..60 {
            script.pass(1000);
            reads += script.answer_reads(&contents);
        }
        reads
    };
    assert_eq!([(); 3].map(|()| reads_in_a_minute(&mut script, None)), [5, 2, 2]);
    assert_eq!(script.count_reason(Reason::MissingReference), 400);
    assert_eq!(reads_in_a_minute(&mut script, secret("TOKEN", "1")), 2);
    assert_eq!(script.count_reason(Reason::MissingReference), 0);
}

#[test]
fn jobs_that_are_checked_together_hold_no_copies_of_a_secret() {
    let mut script = jobs_with_one_secret(400);
    let large = Contents { version: "1".into(), data: Hidden([("TOKEN".into(), vec![b'x'; 100_000])].into()) };
    let allocated = allocation_counter::measure(|| assert_eq!(script.answer_reads(&Some(large)), 2));
    assert!(allocated.bytes_max < 10_000_000, "{} bytes, where a copy for each job is 40 MB", allocated.bytes_max);
}

#[test]
fn a_secret_is_no_longer_read_when_its_job_is_gone() {
    let mut script = Script::start(spec_with(&["login"]));
    script.answer_reads(&None);
    script.give(Input::JobRemoved { uid: "job".into() });
    script.wait(5, None);
    assert_eq!(script.reads, []);
}

#[test]
fn a_launch_has_a_read_of_its_own_and_does_not_wait_for_another() {
    let mut script = Script::start(spec_with(&["login"]));
    script.answer_reads(&secret("TOKEN", "old"));
    script.kube.create("other", serde_json::from_value(spec_with(&["login"])).unwrap(), script.now);
    script.pass(0);
    assert_eq!(script.reads.pop().unwrap().purpose, ReadPurpose::Check);

    script.offer();
    assert_eq!(script.reads[0].purpose, ReadPurpose::Launch);
    script.answer_reads(&secret("TOKEN", "new"));
    assert_eq!(super::launches::instructions(script.launches()[0]).unwrap().secrets, ["new"]);
}

#[test]
fn an_array_whose_secret_goes_while_an_index_is_saved_says_so_afterwards() {
    let mut spec = spec_with(&["login"]);
    spec["steps"][0]["array"] = json!({"count": 2});
    spec["steps"][0]["artifacts"] = json!({"model": "out"});
    let mut script = Script::start(spec);
    script.config.has_store = true;
    script.restart();
    script.answer_reads(&secret("TOKEN", "1"));
    let mut offer = large_offer(0);
    offer.pieces.iter_mut().filter(|piece| piece.kind == ResourceKind::Cpu).for_each(|piece| piece.amount = 1000);
    script.give(Input::Offers(vec![offer]));
    script.answer_reads(&secret("TOKEN", "1"));
    script.report(MesosState::Finished);
    script.answer_reads(&None);

    let saved = StoreAnswer::Saved { artifacts: Default::default(), left_out: None };
    script.give(Input::StoreAnswered { uid: "job".into(), number: 1, result: Ok(saved) });
    script.pass(5000);
    assert_eq!(script.step().completed_indexes.count(), 1);
    assert_eq!(script.step().message.as_deref(), Some("a waits for Secret login, which does not exist"));
}

#[test]
fn a_step_that_refers_to_too_much_fails_and_is_told_the_limit() {
    let names: Vec<String> = (0..20).map(|index| format!("secret-{index}")).collect();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    for (secrets, message) in [(&names[..], "hold over 16 MiB together"), (&names[..2], "takes over 1024 KiB")] {
        let mut script = Script::start(spec_with(secrets));
        script.answer_reads(&secret("TOKEN", &"x".repeat(1_000_000)));
        assert_eq!(script.step().phase, StepPhase::Failed);
        assert!(script.step().message.as_ref().unwrap().contains(message), "{:?}", script.step().message);
    }
}
