//! One engine with an API server that answers at once, and with Mesos and the clock played by hand.

use std::time::Duration;

use serde_json::Value;

use super::kube::Kube;
use super::machine::{clocks, true_clocks};
use super::world::{config, engine};
use gpujob_core::api::{GpuJobSpec, JobStatus, StepStatus};
use gpujob_core::engine_io::{Call, Cause, Effect, Input, MesosState, ReferenceRead, TaskLaunch, Update};
use gpujob_core::model::amounts::ResourceKind;
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::TaskAddress;
use gpujob_core::model::offer::{Offer, Piece};
use gpujob_core::model::time::{Jump, Moment, Now, seconds};
use gpujob_engine::Engine;
use gpujob_engine::config::Config;

pub struct Script {
    pub now: Moment,
    pub skew: Jump,
    pub kube: Kube,
    pub engine: Engine,
    pub killed: bool,
    /// The engine has asked for the job to be deleted.
    pub is_deleted: bool,
    pub writes: usize,
    /// Whether `ReadLog` fails at once, and is not left among `unanswered`.
    pub answers_log_reads: bool,
    pub calls: Vec<Call>,
    /// Nothing answers these.
    pub reads: Vec<ReferenceRead>,
    /// Every other effect.
    pub unanswered: Vec<Effect>,
    pub config: Config,
}

/// Of an agent that is large enough for anything.
pub fn large_offer(index: usize) -> Offer {
    let pieces =
        ResourceKind::ALL.map(|kind| Piece { kind, amount: 1 << 30, reserved: false, origin: kind.name().into() });
    Offer {
        ids: vec![format!("offer-{index}").into()],
        agent_id: format!("agent-{index}").into(),
        pieces: pieces.to_vec(),
        ..Offer::default()
    }
}

pub fn offers(count: usize) -> Input {
    Input::Offers((0..count).map(large_offer).collect())
}

pub fn update(task: TaskAddress, state: MesosState) -> Input {
    let message = Hidden(if state == MesosState::Failed { "Command exited with status 1" } else { "" }.into());
    Input::Update(Update {
        task,
        state,
        cause: Cause::Command,
        message,
        at: None,
        uuid: Some(vec![1]),
        health: Default::default(),
        report: None,
    })
}

impl Script {
    pub fn start(spec: Value) -> Self {
        let (now, mut kube) = (Moment(1_800_000_000_000), Kube::default());
        kube.create("job", serde_json::from_value(spec).unwrap(), now);
        let mut script = Self {
            now,
            kube,
            skew: Jump::default(),
            engine: engine(true_clocks(now)),
            killed: false,
            is_deleted: false,
            writes: 0,
            answers_log_reads: true,
            calls: Vec::new(),
            reads: Vec::new(),
            unanswered: Vec::new(),
            config: config(),
        };
        script.restart();
        script
    }

    pub fn clocks(&self) -> Now {
        clocks(self.now, self.skew)
    }

    pub fn restart(&mut self) {
        self.engine = Engine::new(self.config.clone(), self.clocks());
        self.kube.list();
        self.give(Input::Quotas(Ok(Vec::new())));
        self.give(Input::Connected { framework_id: "framework".into(), installation: "own".into() });
    }

    pub fn give(&mut self, input: Input) {
        self.kube.watch.push_back(input);
        while let Some(input) = self.kube.watch.pop_front() {
            self.engine.handle(self.clocks(), input);
            for effect in self.engine.advance(self.clocks()) {
                let answer = match effect {
                    Effect::Write { job, version, change, .. } => {
                        self.writes += 1;
                        Input::Written { result: self.kube.write(&job.uid, version, &change), uid: job.uid }
                    }
                    Effect::ListAgents => Input::AgentsListed(None),
                    Effect::ReadLog { job, task_id, .. } if self.answers_log_reads => {
                        Input::LogRead { uid: job.uid, task_id, logs: Err("no".into()), secrets: Err("no".into()) }
                    }
                    Effect::Call(call) => {
                        self.killed |= matches!(call, Call::Kill { .. });
                        self.calls.push(call);
                        continue;
                    }
                    Effect::ReadReference(read) => {
                        self.reads.push(read);
                        continue;
                    }
                    Effect::Delete { .. } => {
                        self.is_deleted = true;
                        continue;
                    }
                    other => {
                        self.unanswered.push(other);
                        continue;
                    }
                };
                self.kube.watch.push_back(answer);
            }
        }
    }

    /// Each minute, Mesos repeats `state` if there is one.
    pub fn wait(&mut self, minutes: u32, state: Option<MesosState>) {
        for _ in 0..minutes {
            self.now = self.now + seconds(60);
            match state {
                Some(state) => self.report(state),
                None => self.give(Input::Offers(Vec::new())),
            }
        }
    }

    pub fn pass(&mut self, milliseconds: u64) {
        self.now = self.now + Duration::from_millis(milliseconds);
        self.give(Input::Offers(Vec::new()));
    }

    pub fn edit(&mut self, edit: impl FnOnce(&mut GpuJobSpec)) {
        self.kube.change("job", |job| {
            job.generation += 1;
            edit(job.spec.as_mut().unwrap());
        });
        self.pass(0);
    }

    pub fn offer(&mut self) {
        self.give(offers(1));
    }

    pub fn report(&mut self, state: MesosState) {
        let task = TaskAddress::of(self.status().live_tasks().next().unwrap());
        self.report_about(task, state);
    }

    pub fn report_about(&mut self, task: TaskAddress, state: MesosState) {
        self.give(update(task, state));
    }

    pub fn launches(&self) -> Vec<&TaskLaunch> {
        let mut all = Vec::new();
        for call in &self.calls {
            if let Call::Answer { launches, .. } = call {
                all.extend(launches);
            }
        }
        all
    }

    pub fn status(&self) -> &JobStatus {
        self.kube.jobs["job"].status.as_ref().unwrap()
    }

    pub fn step(&self) -> &StepStatus {
        &self.status().steps[0]
    }
}
