//! A task's end is acknowledged only once its output is archived, and no step waits for that.

use std::collections::BTreeSet;

use serde_json::json;

use super::script::Script;
use gpujob_core::engine_io::{Call, Effect, Input, MesosState, Update};
use gpujob_core::model::ids::TaskId;

/// The store of the simulated world.
#[derive(Default)]
pub struct Archive {
    archived: BTreeSet<TaskId>,
    /// Each is a task, and the id of the update that ended it.
    ends: BTreeSet<(TaskId, Vec<u8>)>,
}

impl Archive {
    pub fn add(&mut self, task_id: &TaskId) {
        self.archived.insert(task_id.clone());
    }

    pub fn note_update(&mut self, update: &Update) {
        if let (true, Some(uuid)) = (update.state.is_terminal(), &update.uuid) {
            self.ends.insert((update.task.task_id.clone(), uuid.clone()));
        }
    }

    pub fn check(&self, effect: &Effect) {
        if let Effect::Call(Call::Acknowledge { task, uuid }) = effect
            && self.ends.contains(&(task.task_id.clone(), uuid.clone()))
        {
            assert!(self.archived.contains(&task.task_id), "{task:?} lost its sandbox before it was archived");
        }
    }
}

fn acknowledgements(script: &Script) -> usize {
    script.calls.iter().filter(|call| matches!(call, Call::Acknowledge { .. })).count()
}

#[test]
fn a_store_that_stays_away_delays_no_step_is_told_of_once_and_holds_an_agent_for_an_hour_at_most() {
    let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x"}, {"name": "b", "script": "x"}]}));
    script.config.has_store = true;
    script.restart();
    for _ in 0..2 {
        script.offer();
        script.report(MesosState::Finished);
    }
    assert!(script.status().is_finished());
    let mut events = 0;
    for minute in 0..65 {
        for effect in std::mem::take(&mut script.unanswered) {
            match effect {
                Effect::Archive { task_id, .. } => script.give(Input::Archived { task_id, result: Err("full".into()) }),
                Effect::Notify { notice, .. } if notice.reason == "OutputNotArchived" => events += 1,
                _ => {}
            }
        }
        assert!(minute >= 60 || acknowledgements(&script) == 0, "minute {minute}");
        script.wait(1, None);
    }
    assert_eq!((acknowledgements(&script), events), (2, 1));
}
