//! A GpuService under edits, scaling, crashes of the controller and lost requests. It is judged by what really runs and
//! what is really published.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::kube::Kube;
use super::machine::true_clocks;
use super::run_seeds;
use super::script::update;
use super::world::engine;
use gpujob_core::api::{GpuServiceSpec, ServiceStatus};
use gpujob_core::engine_io::{Call, Effect, Input, MesosState, TaskLaunch};
use gpujob_core::model::check::CheckResult;
use gpujob_core::model::ids::{JobRef, TaskAddress};
use gpujob_core::model::objects::ServiceObject;
use gpujob_core::model::publication::{Publication, Slice};
use gpujob_core::model::time::{Moment, seconds};
use gpujob_engine::Engine;
use simulation::allocator::Allocator;

const TICK: Duration = Duration::from_millis(250);
const STOP_DELAY: Duration = seconds(5);
const LOADING_TIME: Duration = seconds(3);

/// What a template's program does, by its first word.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Program {
    Good,
    NeverReady,
    /// It becomes ready, and ends a moment later.
    Crashing,
}

#[derive(Debug)]
struct Run {
    task: TaskAddress,
    job_name: String,
    program: Program,
    edition: u32,
    started: Moment,
    is_ready: bool,
    ends: Option<(Moment, MesosState)>,
    is_over: bool,
    /// The last moment at which a client could have learnt of it.
    last_published: Option<Moment>,
}

struct World {
    random: Rng,
    now: Moment,
    engine: Engine,
    kube: Kube,
    allocator: Allocator,
    service: ServiceObject,
    published: Publication,
    /// Requests that the API server has not served yet. It serves them in any order.
    requests: Vec<Effect>,
    runs: Vec<Run>,
    editions: u32,
    jobs_created: u32,
    /// Out of a hundred requests, how many are lost.
    loss_rate: u8,
    /// An admission policy refuses these.
    refuses_jobs: bool,
    refuses_slices: bool,
    /// The name of the one port in later edits.
    port: &'static str,
    /// The bounds that hold for now.
    least_serving: usize,
    most_running: usize,
}

impl World {
    fn new(seed: u64, fields: Value) -> Self {
        let now = Moment(1_800_000_000_000);
        let mut spec = json!({"template": {}});
        spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let service = ServiceObject {
            id: JobRef { uid: "service".into(), namespace: "default".into(), name: "web".into() },
            version: 0,
            generation: 0,
            deleted: false,
            spec: Ok(serde_json::from_value(spec).unwrap()),
            status: ServiceStatus::default(),
        };
        let mut world = Self {
            random: Rng::with_seed(seed),
            now,
            engine: engine(true_clocks(now)),
            kube: Kube::default(),
            allocator: Allocator::new(3, 4),
            service,
            published: Publication::default(),
            requests: Vec::new(),
            runs: Vec::new(),
            editions: 0,
            jobs_created: 0,
            loss_rate: 0,
            refuses_jobs: false,
            refuses_slices: false,
            port: "http",
            least_serving: 0,
            most_running: usize::MAX,
        };
        world.edit(Program::Good);
        world.restart();
        world.settle();
        world
    }

    fn spec(&self) -> &GpuServiceSpec {
        self.service.spec.as_ref().unwrap()
    }

    fn change_spec(&mut self, change: impl FnOnce(&mut GpuServiceSpec)) {
        change(self.service.spec.as_mut().unwrap());
        self.service.generation += 1;
        self.store_service();
    }

    fn store_service(&mut self) {
        self.service.version += 1;
        self.kube.watch.push_back(Input::ServiceSeen(Box::new(self.service.clone())));
    }

    fn edit(&mut self, program: Program) {
        self.editions += 1;
        let template = json!({
            "command": [format!("{program:?}"), self.editions.to_string()],
            "resources": {"gpu": 1},
            "ports": [self.port],
            "readiness": {"tcp": {"port": self.port}, "failureThreshold": 1},
        });
        self.change_spec(|spec| spec.template = template.as_object().unwrap().clone());
    }

    fn restart(&mut self) {
        // What was under way has landed or is lost by the time that another replica has the Lease.
        for request in std::mem::take(&mut self.requests) {
            if self.random.bool() {
                self.serve(request);
            }
        }
        self.engine = engine(true_clocks(self.now));
        self.allocator.disconnect();
        self.kube.list();
        let place = self.random.usize(..=self.kube.watch.len());
        self.kube.watch.insert(place, Input::Services(vec![self.service.clone()]));
        self.give(Input::Quotas(Ok(Vec::new())));
        self.give(Input::Connected { framework_id: "framework".into(), installation: "own".into() });
    }

    fn give(&mut self, input: Input) {
        self.kube.watch.push_back(input);
    }

    fn pass(&mut self, duration: Duration) {
        let until = self.now + duration;
        while self.now < until {
            self.tick();
        }
    }

    fn tick(&mut self) {
        self.now = self.now + TICK;
        self.run_programs();
        let offers = self.allocator.allocate(self.now);
        self.give(Input::Offers(offers));
        for request in std::mem::take(&mut self.requests) {
            if self.random.u8(..3) == 0 {
                self.requests.push(request);
            } else if self.random.u8(..100) >= self.loss_rate {
                self.serve(request);
            } else if let Effect::Publish { service, publication } = request {
                if self.random.bool() {
                    self.publish(publication);
                }
                self.give(Input::Published { service_uid: service.uid, result: Err("timed out".into()) });
            }
        }
        while let Some(input) = self.kube.watch.pop_front() {
            self.engine.handle(true_clocks(self.now), input);
            for effect in self.engine.advance(true_clocks(self.now)) {
                self.carry_out(effect);
            }
        }
        self.check();
    }

    fn run_programs(&mut self) {
        for place in 0..self.runs.len() {
            let run = &mut self.runs[place];
            if run.is_over {
                continue;
            }
            if run.ends.is_some_and(|(at, _)| at <= self.now) {
                run.is_over = true;
                self.allocator.end_task(&run.task.task_id);
            } else if !run.is_ready && run.program != Program::NeverReady && self.now >= run.started + LOADING_TIME {
                run.is_ready = true;
            } else {
                continue;
            }
            self.report(place);
        }
    }

    fn report(&mut self, place: usize) {
        let run = &self.runs[place];
        let state = run.ends.filter(|_| run.is_over).map_or(MesosState::Running, |(_, state)| state);
        let mut input = update(run.task.clone(), state);
        if let Input::Update(update) = &mut input {
            update.health.readiness = Some(CheckResult::Connected(run.is_ready));
        }
        self.give(input);
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Write { job, version, change, .. } => {
                let result = self.kube.write(&job.uid, version, &change);
                self.give(Input::Written { uid: job.uid, result });
            }
            Effect::ListAgents => self.give(Input::AgentsListed(Some(self.allocator.agents()))),
            Effect::ReadLog { job, task_id, .. } => {
                self.give(Input::LogRead { uid: job.uid, task_id, logs: Err("no".into()), secrets: Err("no".into()) });
            }
            Effect::Call(Call::Answer { offer_ids, launches, refuse, .. }) => {
                self.allocator.answer(&offer_ids, &launches, refuse, self.now);
                launches.into_iter().for_each(|launch| self.launch(launch));
            }
            Effect::Call(Call::Revive) => self.allocator.revive(),
            Effect::Call(Call::Kill { task }) => self.kill(&task),
            Effect::Call(Call::Reconcile(tasks)) => {
                for task in tasks {
                    self.report(self.runs.iter().position(|run| run.task == task).unwrap());
                }
            }
            Effect::CreateJob { .. }
            | Effect::Delete { .. }
            | Effect::Publish { .. }
            | Effect::ReportService { .. } => {
                self.requests.push(effect);
            }
            _ => {}
        }
    }

    fn serve(&mut self, request: Effect) {
        match request {
            Effect::CreateJob { owner, name, .. } if self.kube.jobs.values().any(|job| job.job.name == name) => {
                self.give(Input::CreationRefused { owner_uid: owner.id.uid, why: "it exists".into() });
            }
            Effect::CreateJob { owner, .. } if self.refuses_jobs => {
                self.give(Input::CreationRefused { owner_uid: owner.id.uid, why: "denied".into() });
            }
            Effect::CreateJob { owner, name, template } => {
                self.jobs_created += 1;
                let uid = format!("job{}", self.jobs_created);
                self.kube.create(&uid, serde_json::from_value(template["spec"].clone()).unwrap(), self.now);
                self.kube.watch.pop_back();
                self.kube.change(&uid, |job| {
                    job.job.name = name;
                    job.owner = Some(owner.id.uid);
                });
            }
            Effect::Delete { job, version }
                if self.kube.jobs.get(&job.uid).is_some_and(|own| own.version == version) =>
            {
                self.kube.change(&job.uid, |job| {
                    job.generation += 1;
                    job.deleted = Some(self.now);
                });
            }
            Effect::Publish { service, mut publication } if self.refuses_slices => {
                let wanted = publication.slices.len();
                publication.slices.retain(|name, _| self.published.slices.contains_key(name));
                let result = if publication.slices.len() == wanted { Ok(()) } else { Err("denied".into()) };
                self.publish(publication);
                self.give(Input::Published { service_uid: service.uid, result });
            }
            Effect::Publish { service, publication } => {
                self.publish(publication);
                self.give(Input::Published { service_uid: service.uid, result: Ok(()) });
            }
            Effect::ReportService { version, status, .. } if version == self.service.version => {
                self.service.status = serde_json::from_value(json!(status)).unwrap();
                self.store_service();
            }
            _ => {}
        }
    }

    fn publish(&mut self, publication: Publication) {
        self.published.ports = publication.ports.or(self.published.ports.take());
        self.published.slices = publication.slices;
    }

    fn launch(&mut self, launch: TaskLaunch) {
        let [.., name, edition] = super::launches::arguments(&launch) else { unreachable!() };
        let programs = [Program::Good, Program::NeverReady, Program::Crashing];
        let program = programs.into_iter().find(|program| format!("{program:?}") == *name).unwrap();
        self.runs.push(Run {
            job_name: self.kube.jobs[launch.task.task_id.job().unwrap()].job.name.clone(),
            task: launch.task.clone(),
            program,
            edition: edition.parse().unwrap(),
            started: self.now,
            is_ready: false,
            ends: (program == Program::Crashing).then(|| (self.now + LOADING_TIME * 2, MesosState::Failed)),
            is_over: false,
            last_published: None,
        });
        self.report(self.runs.len() - 1);
    }

    fn kill(&mut self, task: &TaskAddress) {
        let run = self.runs.iter_mut().find(|run| run.task == *task).unwrap();
        let has_been_noticed = run.last_published.is_none_or(|last| self.now.since(last) >= STOP_DELAY);
        assert!(run.is_over || has_been_noticed, "{run:?} was stopped at {:?}, before it was withdrawn", self.now);
        if !run.is_over && run.ends.is_none_or(|(_, state)| state != MesosState::Killed) {
            run.ends = Some((self.now + seconds(1), MesosState::Killed));
        }
    }

    fn live(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(|run| !run.is_over)
    }

    fn serving(&self) -> impl Iterator<Item = &Run> {
        // kube-proxy finds a slice's port by the name that it has in the Service.
        let is_reached =
            |slice: &Slice| self.published.ports.iter().flatten().any(|(name, _)| slice.ports.contains_key(name));
        self.live().filter(move |run| {
            run.program == Program::Good && self.published.slices.get(&run.job_name).is_some_and(is_reached)
        })
    }

    fn check(&mut self) {
        let listed: BTreeMap<&str, &str> =
            self.service.status.endpoints.iter().map(|own| (own.task.as_str(), own.job.as_str())).collect();
        for run in self.runs.iter_mut().filter(|run| !run.is_over) {
            let uid = run.task.task_id.job().unwrap();
            let has_slice = self.published.slices.values().any(|slice| slice.job_uid == uid);
            if has_slice || listed.contains_key(run.task.task_id.as_str()) {
                assert!(run.is_ready || run.last_published.is_some(), "{run:?} is published and has never been ready");
                run.last_published = Some(self.now);
            }
        }
        assert!(self.serving().count() >= self.least_serving, "too few serve: {:#?}", self.runs);
        assert!(self.live().count() <= self.most_running, "too many run: {:#?}", self.runs);
    }

    fn reason(&self) -> Option<&str> {
        let status = &self.service.status;
        status
            .conditions
            .first()
            .filter(|_| status.observed_generation == self.service.generation)
            .map(|own| &*own.reason)
    }

    fn await_reason(&mut self, reason: &str) {
        let limit = self.now + seconds(900);
        while self.reason() != Some(reason) {
            assert!(self.now < limit, "waited in vain for {reason}: {:#?}", self.service.status);
            self.tick();
        }
    }

    /// Waits until the service says that it is ready, and holds it to that.
    fn settle(&mut self) {
        self.await_reason("Available");
        let replicas = self.spec().replicas.unwrap() as usize;
        assert_eq!(self.serving().filter(|run| run.edition == self.editions).count(), replicas, "{:#?}", self.runs);
        self.pass(seconds(5));
        assert_eq!((self.live().count(), self.published.slices.len()), (replicas, replicas));
    }

    fn hold_to_bounds(&mut self) {
        let [replicas, unavailable, surge] = [self.spec().replicas, self.spec().max_unavailable, self.spec().max_surge]
            .map(|count| count.unwrap() as usize);
        self.least_serving = replicas.saturating_sub(unavailable);
        self.most_running = replicas + surge;
    }

    fn pass_with_restarts(&mut self, count: u32) {
        for _ in 0..count {
            self.pass(seconds(1));
            if self.random.u8(..15) == 0 {
                self.restart();
            }
        }
    }
}

#[test]
fn rollouts_keep_their_bounds_and_withdraw_before_they_stop() {
    run_seeds(40, |seed, _| {
        let (unavailable, surge) = [(1, 0), (0, 1), (2, 1), (1, 2)][seed as usize % 4];
        let mut world = World::new(seed, json!({"replicas": 3, "maxUnavailable": unavailable, "maxSurge": surge}));
        world.loss_rate = world.random.choice([0, 20]).unwrap();
        for _ in 0..2 {
            world.hold_to_bounds();
            for _ in 0..world.random.u8(..3) {
                let program = world.random.choice([Program::Good, Program::NeverReady, Program::Crashing]).unwrap();
                world.edit(program);
                let count = world.random.u32(..60);
                world.pass_with_restarts(count);
            }
            world.edit(Program::Good);
            world.pass_with_restarts(30);
            world.settle();

            let replicas = world.random.u32(..6);
            world.least_serving = world.serving().count().min(replicas as usize);
            world.most_running = world.live().count().max(replicas as usize);
            world.change_spec(|spec| spec.replicas = Some(replicas));
            world.pass_with_restarts(10);
            world.settle();
        }
        world.runs.len() as u64
    });
}

#[test]
fn a_restart_disturbs_no_replica_and_no_condition() {
    let mut world = World::new(0, json!({"replicas": 3}));
    let version = world.service.version;
    world.least_serving = 3;
    for _ in 0..5 {
        world.restart();
        world.pass(seconds(15));
    }
    assert_eq!((world.runs.len(), world.service.version), (3, version));
}

#[test]
fn a_bad_edit_stalls_and_says_why() {
    for (program, reason, words) in [
        (Program::NeverReady, "ReplicaNotReady", "has not been ready for 30s: serve on  is running, and is not ready"),
        (Program::Crashing, "ReplicaFailing", "has ended 2 times in a row: serve on  exited with code 1"),
    ] {
        let mut world = World::new(0, json!({"replicas": 3, "progressDeadlineSeconds": 30}));
        world.least_serving = 2;
        world.edit(program);
        world.await_reason(reason);
        let message = world.service.status.message.clone().unwrap().replace("  ", " ");
        assert!(
            message.starts_with("2 of 3 replicas ready, 1 up to date") && message.contains(&words.replace("  ", " ")),
            "{message}"
        );
        world.restart();
        for _ in 0..100 {
            world.pass(seconds(1));
            assert_eq!(world.reason(), Some(reason));
        }
    }
}

#[test]
fn the_service_takes_a_new_port_name_only_once_a_replica_is_available_under_it() {
    let mut world = World::new(0, json!({"replicas": 3}));
    world.port = "web";
    world.least_serving = 2;
    world.edit(Program::Crashing);
    world.await_reason("ReplicaFailing");
    world.least_serving = 1;
    world.edit(Program::Good);
    world.settle();
}

#[test]
fn a_rollout_that_cannot_be_published_stays_stopped_through_restarts() {
    run_seeds(10, |seed, _| {
        let mut world = World::new(seed, json!({"replicas": 3, "minReadySeconds": 0}));
        world.refuses_slices = true;
        world.least_serving = 2;
        world.edit(Program::Good);
        for _ in 0..20 {
            let count = world.random.u32(1..8);
            world.pass(seconds(count));
            world.restart();
        }
        world.await_reason("PublishFailed");
        world.refuses_slices = false;
        world.settle();
        world.runs.len() as u64
    });
}

#[test]
fn the_deadline_of_an_old_replica_counts_from_when_it_lost_its_readiness() {
    let mut world = World::new(0, json!({"replicas": 1, "progressDeadlineSeconds": 30}));
    world.pass(seconds(100));
    world.runs[0].program = Program::NeverReady;
    world.runs[0].is_ready = false;
    world.report(0);
    world.pass(seconds(25));
    assert_eq!(world.reason(), Some("Progressing"));
    world.pass(seconds(10));
    assert_eq!(world.reason(), Some("ReplicaNotReady"));
}

#[test]
fn an_edit_is_not_judged_by_the_refusal_of_the_template_before_it() {
    let mut world = World::new(0, json!({"replicas": 1}));
    world.refuses_jobs = true;
    world.edit(Program::Good);
    world.await_reason("CreationRefused");
    world.refuses_jobs = false;
    world.edit(Program::Good);
    while world.reason() != Some("Available") {
        assert_ne!(world.reason(), Some("CreationRefused"));
        world.tick();
    }
}

#[test]
fn the_pause_before_a_replacement_doubles_until_the_replica_has_been_healthy() {
    let mut world = World::new(0, json!({"replicas": 1, "maxSurge": 1}));
    let mut pauses = Vec::new();
    for lifetime in [5, 5, 5, 5, 70, 5] {
        world.pass(seconds(lifetime));
        let (count, ended) = (world.runs.len(), world.now);
        world.runs[count - 1].ends = Some((ended, MesosState::Failed));
        world.pass(seconds(1));
        world.restart();
        while world.runs.len() == count {
            world.tick();
        }
        pauses.push(world.now.since(ended).as_secs());
    }
    for (pause, least) in pauses.iter().zip([2, 4, 8, 16, 2, 4]) {
        assert!((least..least + 8).contains(pause), "{pauses:?}");
    }
}
