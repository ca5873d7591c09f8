//! Which digest a task runs, behind an image proxy whose one tag moves after every lookup.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::audit::Audit;
use super::expected::Form;
use super::script::Script;
use gpujob_core::engine_io::{Input, MesosState, ReferenceRead, TaskLaunch};
use gpujob_core::model::image::{ImageProxy, Resolution, WrittenName};

pub fn proxy() -> ImageProxy {
    ImageProxy { address: "proxy.example".parse().unwrap(), default_registry: "images.example".parse().unwrap() }
}

fn digest(push: u32) -> String {
    format!("sha256:{push:064}")
}

/// The number of the push that the task pulls. It must pull through the proxy.
fn push_of(launch: &TaskLaunch) -> u32 {
    let name = &launch.program.0.image.as_ref().unwrap().name;
    name.strip_prefix("proxy.example/images.example/trainer/").unwrap().parse().unwrap()
}

#[derive(Default)]
pub struct MovingTag {
    pushes: u32,
    /// By job and step, the push that the last task ran.
    last_run: BTreeMap<String, u32>,
}

impl MovingTag {
    pub fn answer(&mut self, read: ReferenceRead) -> Input {
        self.pushes += 1;
        let digest = WrittenName::split(&read.name.1).digest.map_or(digest(self.pushes), Into::into);
        Input::ReferenceRead { read, result: Ok(Some(Resolution::Digest(digest).into_contents())) }
    }

    /// Takes all the launches of one turn, which hold every rank of an attempt. Those ranks must run one digest, and
    /// so must all tasks of a step whose job nobody has edited.
    pub fn check(&mut self, launches: &[&TaskLaunch], audit: &Audit) {
        let mut of_ranks = BTreeMap::new();
        for launch in launches {
            let name: Vec<&str> = launch.name.split('/').collect();
            let (job, step) = (&audit.jobs[name[1]], name[1..3].join("/"));
            let push = push_of(launch);
            if job.step(name[2]).form == Form::Gang {
                assert_eq!(*of_ranks.entry(step.clone()).or_insert(push), push, "the ranks of {step} differ");
            }
            let earlier = self.last_run.insert(step, push).unwrap_or(push);
            let was_edited = job.orders.len() > 1;
            assert!(was_edited || earlier == push, "{} runs another digest than its step did", launch.name);
        }
    }
}

struct Sweep {
    script: Script,
    tag: MovingTag,
}

impl Sweep {
    /// Runs one index at a time, and goes on after failures.
    fn start(count: u32) -> Self {
        Self::start_with(json!({"count": count, "parallelism": 1, "maxFailed": count}))
    }

    fn start_with(array: Value) -> Self {
        let step = json!({"name": "a", "image": "trainer", "script": "x", "array": array});
        let mut script = Script::start(json!({"steps": [step], "suspend": true}));
        script.config.image_proxy = Some(proxy());
        script.restart();
        script.edit(|spec| spec.suspend = None);
        Self { script, tag: MovingTag::default() }
    }

    /// Returns the push that the next task runs.
    fn launch(&mut self) -> u32 {
        while let Some(read) = self.script.reads.pop() {
            self.script.give(self.tag.answer(read));
        }
        let before = self.script.launches().len();
        self.script.offer();
        push_of(self.script.launches()[before])
    }

    fn run(&mut self, end: MesosState) -> u32 {
        let push = self.launch();
        self.script.report(end);
        push
    }

    fn retry(&mut self) {
        self.script.edit(|spec| spec.retry_id = Some("again".into()));
    }

    fn earlier_images(&self) -> Value {
        json!(self.script.step().indexes_by_earlier_image)
    }
}

#[test]
fn an_array_that_grows_keeps_its_digest() {
    let mut sweep = Sweep::start(1);
    assert_eq!(sweep.run(MesosState::Finished), 1);
    assert!(sweep.script.status().is_finished());
    sweep.script.edit(|spec| spec.steps[0].array = serde_json::from_value(json!({"count": 2})).unwrap());
    assert_eq!(sweep.run(MesosState::Finished), 1);
    assert_eq!(sweep.earlier_images(), json!([]));
}

#[test]
fn a_retry_of_a_finished_array_runs_the_fix_and_status_tells_the_indexes_apart() {
    let mut sweep = Sweep::start(2);
    assert_eq!([MesosState::Finished, MesosState::Failed].map(|end| sweep.run(end)), [1, 1]);
    assert!(sweep.script.status().is_finished());
    sweep.retry();
    assert_eq!(sweep.run(MesosState::Finished), 2);
    assert_eq!(json!(sweep.script.step().image_digests), json!({"trainer": digest(2)}));
    assert_eq!(sweep.earlier_images(), json!([{"digest": digest(1), "indexes": "0"}]));
}

#[test]
fn a_retry_of_a_running_array_runs_the_fix_and_status_follows_the_index_under_way() {
    for (end, earlier) in [(MesosState::Finished, "0,2"), (MesosState::Lost, "0")] {
        let mut sweep = Sweep::start(3);
        assert_eq!([MesosState::Finished, MesosState::Failed].map(|end| sweep.run(end)), [1, 1]);
        assert_eq!(sweep.launch(), 1);
        sweep.retry();
        sweep.script.report(end);
        sweep.script.pass(5000);
        while !sweep.script.status().is_finished() {
            assert_eq!(sweep.run(MesosState::Finished), 2);
        }
        assert_eq!(sweep.earlier_images(), json!([{"digest": digest(1), "indexes": earlier}]));
    }
}

#[test]
fn an_index_that_succeeds_while_its_failed_array_is_retried_is_listed_with_the_earlier_image() {
    let mut sweep = Sweep::start_with(json!({"count": 2, "parallelism": 2}));
    assert_eq!(sweep.launch(), 1);
    sweep.script.edit(|spec| spec.active_deadline_seconds = Some(100));
    sweep.script.wait(2, Some(MesosState::Running));
    sweep.script.report(MesosState::Killed);
    sweep.script.pass(2000);
    assert_eq!(sweep.script.status().detached_tasks.len(), 1);
    sweep.retry();
    sweep.script.report(MesosState::Finished);
    assert_eq!(sweep.earlier_images(), json!([{"digest": digest(1), "indexes": "1"}]));
}
