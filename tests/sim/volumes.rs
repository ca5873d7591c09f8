//! How volumes that no job wants are found and seen to be gone.

use serde_json::json;

use super::script::{Script, large_offer};
use gpujob_core::api::{JobPhase, WorkspaceState};
use gpujob_core::engine_io::{Call, Effect, Input, MesosState, StoredHistory};
use gpujob_core::model::ids::VolumeId;
use gpujob_core::model::offer::{Offer, OfferedVolume};
use gpujob_core::model::time::hours;

fn volume(id: VolumeId) -> OfferedVolume {
    OfferedVolume { id, is_volume: true, origin: Default::default() }
}

#[test]
fn the_owners_of_many_volumes_are_looked_up_with_one_list() {
    let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x"}]}));
    for index in 0..80 {
        let id = VolumeId {
            installation: "own".into(),
            namespace: "team".into(),
            uid: format!("{index}").into(),
            launch: 1,
        };
        let agent_id = format!("agent-{index}");
        let offer = Offer {
            ids: vec![agent_id.as_str().into()],
            agent_id: agent_id.into(),
            volumes: vec![volume(id)],
            ..Offer::default()
        };
        script.give(Input::Offers(vec![offer]));
        script.pass(10);
    }
    script.pass(10_000);
    let mut lists = Vec::new();
    for effect in &script.unanswered {
        if let Effect::CheckOwners { namespace, uids } = effect {
            lists.push((namespace.as_str(), uids.len()));
        }
    }
    assert_eq!(lists, [("team", 80)]);
}

/// A job with a volume in the role `first` has ended, and the agents cannot be listed.
fn releasing_with_two_roles() -> (Script, VolumeId) {
    let workspace = json!({"size": "1Gi", "releaseAfterSeconds": 0});
    let mut script = Script::start(json!({"workspace": workspace, "steps": [{"name": "a", "script": "x"}]}));
    script.config.roles = vec!["first".into(), "second".into()];
    script.restart();
    script.give(offer_to("first", None));
    script.report(MesosState::Running);
    script.report(MesosState::Finished);
    script.pass(2000);
    assert_eq!(script.status().workspace_state(), Some(WorkspaceState::Releasing));
    let id = script.launches()[0].volume.as_ref().unwrap().id().clone();
    (script, id)
}

fn offer_to(role: &str, with: Option<&VolumeId>) -> Input {
    let volumes = with.cloned().map(volume).into_iter().collect();
    Input::Offers(vec![Offer { role: role.into(), volumes, ..large_offer(0) }])
}

#[test]
fn without_a_list_of_agents_an_offer_to_its_own_role_shows_a_volume_gone() {
    let (mut script, id) = releasing_with_two_roles();
    script.give(offer_to("first", Some(&id)));
    script.give(offer_to("second", None));
    assert_eq!(script.status().workspace_state(), Some(WorkspaceState::Releasing));
    script.give(offer_to("first", None));
    assert_eq!(script.status().workspace_state(), Some(WorkspaceState::Released));
}

#[test]
fn a_volume_of_unknown_role_is_gone_when_no_offer_has_had_it_for_a_while() {
    let (mut script, _) = releasing_with_two_roles();
    for state in [WorkspaceState::Releasing, WorkspaceState::Releasing, WorkspaceState::Released] {
        script.give(offer_to("second", None));
        assert_eq!(script.status().workspace_state(), Some(state));
        script.pass(15_000);
    }
}

#[test]
fn a_mended_spec_counts_even_if_the_workspace_was_lost_while_it_was_invalid() {
    let steps = ["a", "b", "c"].map(|name| json!({"name": name, "script": "x"}));
    let mut script = Script::start(json!({"workspace": {"size": "1Gi"}, "steps": steps}));
    script.offer();
    script.report(MesosState::Finished);
    let id = script.launches()[0].volume.as_ref().unwrap().id().clone();
    script.give(Input::Offers(vec![Offer { volumes: vec![volume(id)], ..large_offer(0) }]));
    script.report(MesosState::Running);
    script.edit(|spec| spec.steps.push(spec.steps[0].clone()));
    script.report(MesosState::GoneByOperator);
    assert_eq!(script.status().phase, Some(JobPhase::Failed));
    assert_eq!(script.status().workspace_state(), Some(WorkspaceState::Lost));

    script.edit(|spec| spec.steps.truncate(1));
    script.wait(1, None);
    assert_eq!((script.status().phase, script.status().steps.len()), (Some(JobPhase::Succeeded), 1));
}

#[test]
fn a_leaked_volume_is_destroyed_after_its_time_which_a_new_leader_does_not_start_afresh() {
    let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x"}], "suspend": true}));
    script.config.keep_leaked_volumes = hours(2);
    script.restart();
    script.give(Input::HistoryLoaded(Ok(Default::default())));
    let id = VolumeId { installation: "own".into(), namespace: "team".into(), uid: "gone".into(), launch: 1 };
    let is_destroyed_when_offered = |script: &mut Script| {
        script.give(offer_to("gpujob", Some(&id)));
        script.calls.iter().any(|call| matches!(call, Call::Answer { releases, .. } if !releases.is_empty()))
    };
    script.give(Input::OwnersGone { uids: ["gone".into()].into() });
    script.wait(119, None);
    assert!(!is_destroyed_when_offered(&mut script));

    let stored = script.unanswered.iter().find_map(|effect| match effect {
        Effect::StoreHistory(stored) => Some(StoredHistory { version: Some("1".into()), ..stored.clone() }),
        _ => None,
    });
    script.restart();
    script.give(Input::HistoryLoaded(Ok(stored.unwrap())));
    assert!(!is_destroyed_when_offered(&mut script));
    script.wait(1, None);
    assert!(is_destroyed_when_offered(&mut script));
}
