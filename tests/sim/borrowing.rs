//! `workspace.from`: a volume is never destroyed under a job that uses it.

use serde_json::json;

use super::script::{Script, large_offer};
use gpujob_core::api::{JobStatus, Reason, WorkspaceState};
use gpujob_core::engine_io::{Call, Input, MesosState};
use gpujob_core::model::ids::TaskAddress;
use gpujob_core::model::offer::{Offer, OfferedVolume};

fn borrower(script: &Script) -> &JobStatus {
    script.kube.jobs["borrower"].status.as_ref().unwrap()
}

/// Returns whether the volume was destroyed.
fn offer_volume(script: &mut Script) -> bool {
    let id = script.launches()[0].volume.as_ref().unwrap().id().clone();
    let volumes = vec![OfferedVolume { id, is_volume: true, origin: Default::default() }];
    script.give(Input::Offers(vec![Offer { volumes, ..large_offer(0) }]));
    script.calls.iter().any(|call| matches!(call, Call::Answer { releases, .. } if !releases.is_empty()))
}

fn end_borrowers_task(script: &mut Script) {
    let task = TaskAddress::of(borrower(script).live_tasks().next().unwrap());
    script.report_about(task, MesosState::Finished);
}

/// The lender has succeeded, and the first of the borrower's two steps is running.
fn lent(release_after: Option<u32>) -> Script {
    let steps = json!([{"name": "a", "script": "x"}, {"name": "b", "script": "x"}]);
    let workspace = json!({"size": "1Gi", "releaseAfterSeconds": release_after});
    let mut script = Script::start(json!({"workspace": workspace, "steps": [steps[0]]}));
    let spec = serde_json::from_value(json!({"workspace": {"from": "job"}, "steps": steps})).unwrap();
    script.kube.create("borrower", spec, script.now);
    script.pass(0);
    script.pass(2000);
    assert_eq!(borrower(&script).steps[0].reason, Some(Reason::MissingReference));
    script.offer();
    script.report(MesosState::Finished);
    script.pass(0);
    assert!(!offer_volume(&mut script));
    let [first, second] = script.launches()[..] else { panic!("{:?}", script.launches()) };
    assert_eq!(first.volume.as_ref().unwrap().id(), second.volume.as_ref().unwrap().id());
    script
}

#[test]
fn neither_a_deletion_nor_a_release_takes_the_volume_before_the_borrower_has_ended() {
    for (is_deleted, restarts) in [(true, false), (true, true), (false, false), (false, true)] {
        let mut script = lent(if is_deleted { None } else { Some(0) });
        if is_deleted {
            script.kube.change("job", |job| job.deleted = Some(script.now));
        }
        for _ in 0..2 {
            if restarts {
                script.restart();
            }
            script.wait(2, None);
            assert!(!offer_volume(&mut script));
            assert_eq!(script.status().workspace_state(), Some(WorkspaceState::Ready));
            assert_eq!(script.status().message.as_ref().unwrap().contains("waits for the GpuJob borrower"), is_deleted);
            end_borrowers_task(&mut script);
        }
        script.pass(0);
        assert_eq!(script.status().workspace_state(), Some(WorkspaceState::Releasing));
        assert!(offer_volume(&mut script));
    }
}

#[test]
fn a_lender_that_is_removed_by_force_leaves_the_running_task_its_volume_and_fails_the_next() {
    let mut script = lent(None);
    script.kube.change("job", |job| {
        job.deleted = Some(script.now);
        job.finalizers.clear();
    });
    script.give(Input::OwnersGone { uids: ["job".into()].into() });
    assert!(!offer_volume(&mut script));
    end_borrowers_task(&mut script);
    assert_eq!(borrower(&script).steps[1].reason, Some(Reason::WorkspaceLost));
    script.pass(script.config.keep_leaked_volumes.as_millis() as u64);
    assert!(offer_volume(&mut script));
}

#[test]
fn a_running_borrower_that_is_given_files_launches_nothing_more_in_the_lenders_folder() {
    for run_id in [None, Some("again".to_owned())] {
        let mut script = lent(None);
        script.kube.change("borrower", |job| {
            job.generation += 1;
            let spec = job.spec.as_mut().unwrap();
            spec.run_id = run_id.clone();
            spec.steps[1].settings.files = serde_json::from_value(json!([{"name": "config", "content": ""}])).unwrap();
        });
        script.pass(2000);
        let workspace = borrower(&script).workspace.as_ref().unwrap();
        assert_eq!(workspace.lender_folder.as_deref(), Some("run-1"));
        assert_eq!(workspace.began_in_lender_folder, run_id.is_none());
    }
}
