//! The engine alone, placing 200 tasks on offered agents.

use std::sync::Arc;
use std::time::Instant;

use divan::Bencher;
use gpujob_core::api;
use gpujob_core::engine_io::{Effect, Input};
use gpujob_core::model::amounts::ResourceKind;
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::matching::Attribute;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::offer::{Offer, Piece};
use gpujob_core::model::time::{Moment, Now, Uptime};
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::{Policy, TrustedNamespace};
use gpujob_engine::Engine;
use gpujob_engine::config::Config;
use serde_json::json;
use simulation::costly_specs;

const AGENTS: [usize; 4] = [1000, 10_000, 20_000, 50_000];
const TASKS: usize = 200;
const MODELS: [&str; 4] = ["a100", "h100", "l4", "t4"];
const NOW: Now = Now { uptime: Uptime(0), wall: Moment(1_800_000_000_000) };

fn main() {
    divan::main();
}

/// Of four models, and with 1 to 8 GPUs free.
fn offers(agents: usize) -> Input {
    let mut random = fastrand::Rng::with_seed(1);
    let offer = |index: usize| {
        let gpus = random.u64(1..=8);
        let amounts = ResourceKind::ALL.into_iter().zip([gpus, gpus * 65_536, gpus * 8, 1_000_000]);
        let model = Attribute::Values(vec![MODELS[random.usize(..4)].into()]);
        Offer {
            ids: vec![format!("5f0c1e0a-7d52-4a0c-9d1e-3b1f6c2a9e47-O{index}").into()],
            agent_id: format!("5f0c1e0a-7d52-4a0c-9d1e-3b1f6c2a9e47-S{index}").into(),
            role: "gpujob".into(),
            pieces: amounts
                .map(|(kind, count)| Piece { kind, amount: count * 1000, reserved: false, origin: kind.name().into() })
                .collect(),
            attributes: Arc::new([("gpu_model".into(), model)].into()),
            ..Offer::default()
        }
    };
    Input::Offers((0..agents).map(offer).collect())
}

/// With a queue of jobs in ten namespaces. No two ask for the same, and half of them name a model.
fn engine() -> Engine {
    let policy = Policy { trusted_namespaces: vec![TrustedNamespace::All], ..Policy::default() };
    let config = Config { policy, memory_sample_period: None, ..Config::default() };
    let mut engine = Engine::new(config, NOW);
    let uids = || (0..TASKS).map(|index| format!("job-{index}"));
    for (index, uid) in uids().enumerate() {
        let resources = json!({"gpu": 1 << (index % 3), "cpu": 1 + index % 5, "memory": format!("{}Mi", 4096 + index)});
        let selector = (index % 2 == 0).then(|| json!({"gpu_model": MODELS[index / 2 % 4]}));
        let spec = json!({"steps": [{"name": "main", "command": ["true"], "resources": resources, "agentSelector": selector}]});
        let job = JobObject {
            job: JobRef { name: uid.clone(), uid: uid.into(), namespace: format!("team-{}", index % 10) },
            version: 1,
            generation: 1,
            created: NOW.wall,
            deleted: None,
            finalizers: Vec::new(),
            owner: None,
            healthy_when_running: false,
            spec: api::decode_spec(&spec.to_string()),
            status: Ok(Default::default()),
        };
        engine.handle(NOW, Input::JobSeen(Box::new(job)));
    }
    let connected = Input::Connected { framework_id: "framework".into(), installation: "own".into() };
    let inputs = [
        Input::JobsListed { uids: uids().map(JobUid::from).collect() },
        Input::Quotas(Ok(Vec::new())),
        connected,
        Input::AgentsListed(None),
    ];
    inputs.into_iter().for_each(|input| engine.handle(NOW, input));
    engine.advance(NOW);
    engine
}

/// Deciding which task goes where, once the offers are in hand.
#[divan::bench(args = AGENTS, sample_count = 30, sample_size = 1)]
fn place_200_tasks(bencher: Bencher, agents: usize) {
    let with_offers = || {
        let mut engine = engine();
        engine.handle(NOW, offers(agents));
        engine
    };
    bencher.with_inputs(with_offers).bench_local_refs(|engine| {
        let decisions = engine.decide(NOW);
        assert_eq!(decisions.grants.len(), TASKS);
        decisions
    });
}

/// Also taking in every offer, recording the launches, and declining the rest.
#[divan::bench(args = AGENTS, sample_count = 30, sample_size = 1)]
fn with_intake_and_answers(bencher: Bencher, agents: usize) {
    bencher.with_inputs(|| (engine(), offers(agents))).bench_local_values(|(mut engine, offers)| {
        engine.handle(NOW, offers);
        let effects = engine.advance(NOW);
        assert_eq!(effects.iter().filter(|effect| matches!(effect, Effect::Write { .. })).count(), TASKS);
        (engine, effects)
    });
}

/// Decoding and planning the slowest of many generated specs.
#[divan::bench(args = [1000], sample_count = 9, sample_size = 1)]
fn plan_the_costliest_spec(bencher: Bencher, specs: u64) {
    let policy = Policy { allowed_host_paths: vec!["/data".parse().unwrap()], ..Policy::default() };
    let plan = |json: &str| api::decode_spec(json).map(|spec| Plan::new(&spec, &JobRef::default(), &policy));
    let time_to_plan = |json: &String| {
        let start = Instant::now();
        divan::black_box_drop(plan(json));
        start.elapsed()
    };
    let costliest = (0..specs).map(costly_specs::generate).max_by_key(time_to_plan).unwrap();
    bencher.bench_local(|| plan(&costliest));
}
