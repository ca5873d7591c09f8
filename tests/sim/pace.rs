//! What the engine spends on the API server and on Mesos, counted on its own clock.

use serde_json::{Value, json};

use super::script::{Script, offers};
use gpujob_core::api::{JobPhase, StepPhase};
use gpujob_core::engine_io::{Call, Effect, MesosState};
use gpujob_core::model::ids::TaskAddress;

fn steps(count: usize) -> Value {
    json!({"steps": (0..count).map(|index| json!({"name": format!("s{index}"), "script": "x"})).collect::<Vec<_>>()})
}

impl Script {
    fn revives(&self) -> usize {
        self.calls.iter().filter(|call| matches!(call, Call::Revive)).count()
    }

    /// The offers that have been answered since the last call.
    fn answered(&mut self) -> usize {
        let count = |call| if let Call::Answer { offer_ids, .. } = call { offer_ids.len() } else { 0 };
        self.calls.drain(..).map(count).sum()
    }

    fn add_jobs(&mut self, count: usize) {
        for index in 0..count {
            self.kube.create(&format!("other-{index}"), serde_json::from_value(steps(1)).unwrap(), self.now);
        }
        let now = self.clocks();
        self.kube.watch.drain(..).for_each(|input| self.engine.handle(now, input));
    }

    /// Starts an array with all its indexes running, and returns their tasks.
    fn with_running_array(width: usize) -> (Self, Vec<TaskAddress>) {
        let array = json!({"count": width, "parallelism": width});
        let mut script = Self::start(json!({"steps": [{"name": "a", "script": "x", "array": array}]}));
        script.offer();
        let tasks: Vec<TaskAddress> = script.status().live_tasks().map(TaskAddress::of).collect();
        assert_eq!(tasks.len(), width);
        for task in &tasks {
            script.report_about(task.clone(), MesosState::Running);
        }
        for _ in 0..3 {
            script.pass(1000);
        }
        script.calls.clear();
        script.writes = 0;
        (script, tasks)
    }

    fn acknowledgements(&self) -> usize {
        self.calls.iter().filter(|call| matches!(call, Call::Acknowledge { .. })).count()
    }

    /// With no answer from the API server.
    fn writes_begun(&mut self) -> usize {
        self.engine.advance(self.clocks()).iter().filter(|effect| matches!(effect, Effect::Write { .. })).count()
    }
}

#[test]
fn a_short_job_costs_two_writes_and_a_longer_one_shows_that_it_runs() {
    let mut script = Script::start(steps(1));
    script.pass(500);
    script.offer();
    script.report(MesosState::Running);
    script.pass(500);
    script.report(MesosState::Finished);
    script.wait(1, None);
    assert_eq!((script.writes, script.status().is_finished()), (2, true));

    let mut script = Script::start(steps(1));
    script.offer();
    script.report(MesosState::Running);
    script.pass(1000);
    assert_eq!(script.step().phase, StepPhase::Running);
    script.pass(1000);
    assert_eq!(script.kube.jobs["job"].finalizers.len(), 1);
}

#[test]
fn quick_steps_keep_a_few_offers_for_a_second_and_slow_ones_keep_none() {
    for (count, first_step, kept) in [(20, 100, 8), (3, 100, 1), (20, 1000, 0)] {
        let mut script = Script::start(steps(count));
        script.give(offers(20));
        assert_eq!(script.answered(), 20);
        script.pass(first_step);
        script.report(MesosState::Finished);
        script.give(offers(20));
        assert_eq!(script.answered(), 20 - kept);
        script.pass(1000);
        assert_eq!(script.answered(), kept);
    }
}

#[test]
fn revives_come_three_at_once_at_most_and_then_one_a_second_or_more_often_on_a_small_cluster() {
    for (agents, milliseconds, expected) in [(100, 10_000, 10..=13), (10, 4000, 16..=24), (1, 2000, 20..=44)] {
        let mut script = Script::start(steps(100));
        let mut answered = 0;
        for _ in 0..milliseconds / 10 {
            if script.revives() > answered {
                answered += 1;
                // The first offers tell the engine how many agents there are.
                script.give(offers(if answered == 1 { agents } else { 1 }));
                script.report(MesosState::Finished);
            }
            script.pass(10);
        }
        assert!(expected.contains(&script.revives()), "{} with {agents} agents", script.revives());
    }
}

#[test]
fn offers_are_revived_once_as_many_tasks_have_ended_as_there_are_agents() {
    let (mut script, tasks) = Script::with_running_array(10);
    let waiting = json!({"steps": [{"name": "a", "script": "x", "agentSelector": {"rack": "none"}}]});
    script.kube.create("waiting", serde_json::from_value(waiting).unwrap(), script.now);
    script.pass(10);
    script.give(offers(5));
    script.calls.clear();
    for (ended_before, task) in tasks.into_iter().take(5).enumerate() {
        assert_eq!(script.revives(), 0, "after {ended_before} tasks");
        script.report_about(task, MesosState::Finished);
        script.pass(300);
    }
    assert_eq!(script.revives(), 1);
}

#[test]
fn a_deep_queue_neither_floods_the_api_server_nor_has_its_launches_wait_for_explanations() {
    let mut script = Script::start(steps(1));
    script.add_jobs(1000);
    assert_eq!(script.writes_begun(), 0);
    script.now.0 += 4000;
    assert_eq!(script.writes_begun(), 6);
    script.engine.handle(script.clocks(), offers(3));
    assert!((250..=256).contains(&script.writes_begun()));
    assert_eq!(script.writes_begun(), 0);
}

#[test]
fn that_a_task_has_started_is_stored_ahead_of_any_number_of_explanations() {
    let mut script = Script::start(steps(1));
    script.offer();
    script.report(MesosState::Running);
    script.add_jobs(1000);
    script.engine.advance(script.clocks());
    script.now.0 += 4000;
    assert_eq!(script.writes_begun(), 6 + 1);
}

#[test]
fn the_results_of_an_array_share_a_write_and_are_acknowledged_after_it() {
    let (mut script, tasks) = Script::with_running_array(100);
    for task in &tasks[..50] {
        script.report_about(task.clone(), MesosState::Finished);
        script.pass(1);
    }
    assert_eq!((script.writes, script.acknowledgements()), (0, 0));
    script.pass(250);
    assert_eq!((script.writes, script.acknowledgements()), (1, 50));
    assert_eq!(script.step().completed_indexes.count(), 50);
}

#[test]
fn an_offer_does_not_wait_for_the_updates_of_an_array_to_gather() {
    let array = json!({"count": 4, "parallelism": 3});
    let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x", "array": array}]}));
    script.offer();
    script.report(MesosState::Finished);
    assert_eq!(script.launches().len(), 3);
    script.offer();
    assert_eq!(script.launches().len(), 4);
}

#[test]
fn stopping_an_array_costs_one_kill_for_each_task_and_two_writes_at_any_width() {
    for width in [10, 100] {
        let (mut script, tasks) = Script::with_running_array(width);
        script.edit(|spec| spec.suspend = Some(true));
        for task in tasks {
            script.report_about(task, MesosState::Killed);
            script.pass(1);
        }
        script.pass(20);
        let kills = script.calls.iter().filter(|call| matches!(call, Call::Kill { .. })).count();
        assert_eq!((kills, script.acknowledgements(), script.writes), (width, width, 2));
        assert_eq!(script.status().phase, Some(JobPhase::Suspended));
    }
}
