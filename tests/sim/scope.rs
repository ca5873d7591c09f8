//! Tasks without a job, when only some namespaces are watched.

use serde_json::json;

use super::script::{self, Script};
use gpujob_core::engine_io::{Call, Effect, Input, MesosState};
use gpujob_core::model::ids::TaskAddress;

fn update(state: MesosState) -> Input {
    let task = TaskAddress { task_id: "other.a.1".into(), agent_id: "agent".into() };
    script::update(task, state)
}

#[test]
fn only_a_task_that_is_known_to_be_of_a_watched_namespace_is_an_orphan() {
    for (namespace, is_orphan, warning) in [
        (Some("default"), true, None),
        (Some("dropped"), false, Some("namespace dropped has tasks")),
        (None, false, Some("GET_TASKS")),
    ] {
        let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x"}]}));
        script.config.watched = vec!["default".into()];
        script.restart();
        for _ in 0..50 {
            script.give(update(MesosState::Running));
        }
        assert!(!script.killed);
        assert_eq!(script.unanswered.iter().filter(|effect| matches!(effect, Effect::ListTasks)).count(), 1);

        let namespaces = namespace.map(|namespace| ("other".into(), namespace.into())).into_iter().collect();
        script.give(Input::TasksListed { namespaces: Ok(namespaces) });
        script.give(update(MesosState::Running));
        assert_eq!(script.killed, is_orphan, "{namespace:?}");

        script.calls.clear();
        script.give(update(MesosState::Finished));
        assert_eq!(script.calls.iter().any(|call| matches!(call, Call::Acknowledge { .. })), is_orphan);
        let mut warnings = Vec::new();
        for effect in &script.unanswered {
            if let Effect::Warn(text) = effect {
                warnings.push(text);
            }
        }
        assert_eq!(warnings.len(), usize::from(warning.is_some()), "{warnings:?}");
        assert!(warning.is_none_or(|part| warnings[0].contains(part)), "{warnings:?}");
    }
}

#[test]
fn a_list_of_tasks_that_fails_gives_its_cause_and_takes_nothing_back() {
    let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x"}]}));
    script.config.watched = vec!["default".into()];
    script.restart();
    script.give(Input::TasksListed { namespaces: Ok([("other".into(), "default".into())].into()) });
    script.give(Input::TasksListed { namespaces: Err("timed out".into()) });
    assert!(script.unanswered.iter().any(|effect| matches!(effect, Effect::Warn(text) if text.ends_with("timed out"))));

    script.give(update(MesosState::Running));
    assert!(script.killed);
}
