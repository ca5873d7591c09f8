//! When a step's results are staged. The tests of `results` cover what is staged.

use std::fs;

use gpujob_contract::instructions::{Program, Staging};
use gpujob_contract::log::Stream;
use gpujob_contract::outputs::Output;
use gpujob_contract::report::Ending;
use gpujob_contract::staging::{FOLDER, MANIFEST_FILE, Manifest, START_FILE, Start};
use serde_json::{Value, json};
use testbed::until;

use crate::{SUCCESS, Step, script};

fn saving(text: &str, changes: Option<Start>, is_index: bool) -> Step {
    let staging = Some(Staging { artifacts: [("model".into(), "out".into())].into(), changes, is_index });
    let variables = [("GPUJOB_VALUE".into(), "1e-3".into())].into();
    Step::start(Program { staging, variables, outputs: vec!["loss".into()], ..script(text) })
}

fn manifest_of(step: &Step) -> Manifest {
    serde_json::from_slice(&fs::read(step.dir.path.join(MANIFEST_FILE)).unwrap()).unwrap()
}

fn artifacts_of(manifest: &Manifest) -> Vec<Option<&str>> {
    manifest.trees.iter().map(|tree| tree.artifact.as_deref()).collect()
}

#[test]
fn only_an_indexs_outputs_are_staged_instead_of_reported() {
    for is_index in [false, true] {
        let mut step = saving("echo 1 >out; echo 0.5 >$GPUJOB_OUTPUTS/loss", None, is_index);
        let (report, manifest) = (step.end().0, manifest_of(&step));
        assert_eq!(artifacts_of(&manifest), [Some("model")]);
        assert_eq!(manifest.value.as_deref(), is_index.then_some("1e-3"));
        let (with, without) =
            if is_index { (manifest.outputs, report.outputs) } else { (report.outputs, manifest.outputs) };
        assert_eq!((with, without.len()), ([("loss".into(), Output::Text("0.5".into()))].into(), 0));
        assert!(!step.dir.path.join(START_FILE).exists());
        assert_eq!(step.printed(&[Stream::Stderr]), "");
    }
}

#[test]
fn a_missing_artifact_is_in_the_manifest_and_the_log_and_changes_no_ending() {
    let mut step = saving("true", None, false);
    assert_eq!(step.end().0.ending, SUCCESS);
    assert!(manifest_of(&step).problem.unwrap().is_missing);
    assert!(step.printed(&[Stream::Stderr]).contains("its artifact model is missing: nothing is at out"));
}

#[test]
fn a_step_that_fails_or_is_stopped_stages_its_changes_and_no_artifact() {
    let start = Start { run: 2, upload: None, max_changed_bytes: 100 };
    for (rest, is_stopped, code) in [("exit 3", false, 3), ("sleep 999 & wait", true, 0)] {
        let mut step = saving(&format!("trap 'exit 0' TERM; echo 1 >out; {rest}"), Some(start.clone()), false);
        step.await_file("out");
        assert_eq!(serde_json::from_slice::<Start>(&fs::read(step.dir.path.join(START_FILE)).unwrap()).unwrap(), start);
        if is_stopped {
            step.order(json!({"Stop": {"grace": {"secs": 1, "nanos": 0}}}));
        }
        let (report, stop) = step.end();
        assert_eq!((report.ending, stop != Value::Null), (Ending::Exited { code }, is_stopped));
        assert_eq!(artifacts_of(&manifest_of(&step)), [None]);
    }
}

#[test]
fn a_stop_during_staging_keeps_the_result() {
    let mut step = saving("mkdir out; cd out; seq 5000 | xargs touch", None, false);
    until("staging to begin", || step.dir.path.join(FOLDER).exists());
    step.order(json!({"Stop": {"grace": {"secs": 0, "nanos": 0}}}));
    let (report, stop) = step.end();
    assert_eq!((report.ending, stop), (SUCCESS, Value::Null));
    assert_eq!(artifacts_of(&manifest_of(&step)), [Some("model")]);
}
