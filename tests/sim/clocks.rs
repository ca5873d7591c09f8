//! Hours of waiting, on the engine's own clock, with Mesos played by hand.

use serde_json::{Value, json};

use super::kube::Kube;
use super::world::engine;
use crate::api::{JobStatus, StepStatus};
use crate::engine::Engine;
use crate::engine::io::{Call, Cause, Effect, Hidden, Input, MesosState, TaskAddress, Update};
use crate::engine::resources::{Kind, Offer, Piece};
use crate::engine::time::{Moment, seconds};

struct Script {
    now: Moment,
    kube: Kube,
    engine: Engine,
    killed: bool,
}

impl Script {
    fn start(spec: Value) -> Self {
        let (now, mut kube) = (Moment(1_800_000_000_000), Kube::default());
        kube.create("job", serde_json::from_value(spec).unwrap(), now);
        let mut script = Self { now, kube, engine: engine(now), killed: false };
        script.restart();
        script
    }

    fn restart(&mut self) {
        self.engine = engine(self.now);
        self.kube.list();
        self.give(Input::Quotas(Ok(Vec::new())));
        self.give(Input::Connected { framework_id: "framework".into(), installation: "own".into() });
    }

    fn give(&mut self, input: Input) {
        self.kube.watch.push_back(input);
        while let Some(input) = self.kube.watch.pop_front() {
            self.engine.handle(self.now, input);
            for effect in self.engine.advance(self.now) {
                let answer = match effect {
                    Effect::Write { job, version, change } => {
                        Input::Written { result: self.kube.write(&job.uid, version, &change), uid: job.uid }
                    }
                    Effect::ListAgents => Input::AgentsListed(None),
                    Effect::ReadLog { job, task_id, .. } => {
                        Input::LogRead { uid: job.uid, task_id, log: Err("no".into()), secrets: Err("no".into()) }
                    }
                    other => {
                        self.killed |= matches!(other, Effect::Call(Call::Kill { .. }));
                        continue;
                    }
                };
                self.kube.watch.push_back(answer);
            }
        }
    }

    /// Each minute, Mesos repeats `state` if there is one.
    fn wait(&mut self, minutes: u32, state: Option<MesosState>) {
        for _ in 0..minutes {
            self.now = self.now + seconds(60);
            match state {
                Some(state) => self.report(state),
                None => self.give(Input::Offers(Vec::new())),
            }
        }
    }

    fn offer(&mut self) {
        let pieces =
            Kind::ALL.map(|kind| Piece { kind, amount: 1 << 30, reserved: false, origin: kind.name().into() }).into();
        self.give(Input::Offers(vec![Offer {
            ids: vec!["offer".into()],
            agent_id: "agent".into(),
            pieces,
            ..Offer::default()
        }]));
    }

    fn report(&mut self, state: MesosState) {
        let task = TaskAddress { task_id: self.step().tasks[0].id.clone(), agent_id: "agent".into() };
        self.give(Input::Update(Update {
            task,
            state,
            cause: Cause::Command,
            message: Hidden::default(),
            at: None,
            uuid: Some(vec![1]),
        }));
    }

    fn status(&self) -> &JobStatus {
        self.kube.jobs["job"].status.as_ref().unwrap()
    }

    fn step(&self) -> &StepStatus {
        &self.status().steps[0]
    }
}

#[test]
fn a_timeout_counts_only_the_run_time_of_one_attempt_and_survives_a_restart() {
    let mut script = Script::start(
        json!({"steps": [{"name": "a", "script": "x", "timeoutSeconds": 3600, "retries": {"limit": 1}}]}),
    );
    for run_minutes in [61, 59] {
        script.wait(120, None);
        script.offer();
        script.wait(20, Some(MesosState::Starting));
        script.report(MesosState::Running);
        script.wait(30, Some(MesosState::Running));
        script.restart();
        script.killed = false;
        script.wait(run_minutes - 30, Some(MesosState::Running));
        assert_eq!(script.killed, run_minutes > 60);
        script.report(if script.killed { MesosState::Killed } else { MesosState::Finished });
    }
    assert_eq!(
        (script.status().past_attempts[0].reason.as_deref(), script.step().reason.as_deref()),
        (Some("Timeout"), Some("Completed"))
    );
}

#[test]
fn a_timeout_that_is_added_later_stops_no_running_attempt() {
    let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x"}]}));
    script.offer();
    script.wait(120, Some(MesosState::Running));
    script.kube.change("job", |job| {
        job.generation += 1;
        job.spec.as_mut().unwrap().steps[0].settings.timeout_seconds = Some(60);
    });
    script.wait(5, Some(MesosState::Running));
    assert!(!script.killed && script.status().observed_generation == 2);
}

#[test]
fn a_restart_does_not_reset_the_wait_for_resources() {
    let mut script = Script::start(json!({"steps": [{"name": "a", "script": "x", "queueTimeoutSeconds": 3600}]}));
    script.wait(59, None);
    script.restart();
    assert!(!script.status().is_finished());
    script.wait(2, None);
    assert_eq!(script.step().reason.as_deref(), Some("QueueTimeout"));
}

#[test]
fn a_task_that_mesos_never_answers_about_becomes_unreachable_and_the_deadline_still_ends_it() {
    let mut script = Script::start(
        json!({"activeDeadlineSeconds": 7200, "steps": [{"name": "a", "script": "x", "timeoutSeconds": 3600}]}),
    );
    script.offer();
    script.report(MesosState::Running);
    script.wait(119, None);
    assert_eq!(script.step().reason.as_deref(), Some("Unreachable"));
    script.wait(2, None);
    assert!(script.status().is_finished());
}

#[test]
fn deleting_a_job_that_never_ran_does_not_make_it_succeed() {
    let mut script = Script::start(json!({"steps": [{"name": "nothing-to-run"}]}));
    let before = script.status().clone();
    script.kube.change("job", |job| {
        (job.generation, job.deleted, job.finalizers) = (2, Some(Moment(0)), vec!["someone/else".into()])
    });
    script.wait(1, None);
    assert_eq!(*script.status(), before);
}
