//! Specs, offers and updates drawn at random from all that can be written, whether or not it makes sense.

use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value, json};

use gpujob_contract::instructions::{Given, GivenTree, Source};
use gpujob_core::api::decode_spec;
use gpujob_core::api::{GpuJobSpec, GpuUse, JobStatus, Reason};
use gpujob_core::engine_io::{Cause, MesosState, Update};
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::amounts::{Amounts, Capacity, Gpus, PORTS, ResourceKind};
use gpujob_core::model::digest::ContentDigest;
use gpujob_core::model::gpu::{GpuFault, GpuSample, GpuTotals};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::{AgentId, TaskAddress, VolumeId};
use gpujob_core::model::matching::{Attribute, Attributes};
use gpujob_core::model::offer::{CustomPiece, Maintenance, Offer, OfferedVolume, Piece, sum_custom};
use gpujob_core::model::outputs::{MAX_OUTPUT_BYTES, Output};
use gpujob_core::model::python::Environments;
use gpujob_core::model::references::{Contents, ReferenceNames, References};
use gpujob_core::model::report::{Ending, KeptFiles, MAX_KEPT_NAMES, Report, Sample};
use gpujob_core::model::results::{CacheKey, LastRun};
use gpujob_core::model::sandbox::{Log, Logs};
use gpujob_core::model::store_requests::{StoreAction, StoreAnswer, StoreFailure};
use gpujob_core::model::time::{Moment, seconds};

pub const AGENTS: usize = 5;

fn pick(random: &mut Rng, choices: Value) -> Value {
    random.choice(choices.as_array().unwrap()).unwrap().clone()
}

/// Each field of a step, with values that it can take.
fn step_fields() -> Value {
    json!({
        "script": ["a", "b"],
        "when": ["Always", "Failed"],
        "array": [{"count": 3, "parallelism": 2}, {"count": 4, "maxFailed": 1}, {"values": ["a"]}, {"values": ["a", "b"]},
            {"valuesFrom": "steps.s0.outputs.best"}, {"valuesFrom": "['a', 'b', 'c']"}, {"valuesFrom": "[]"},
            {"valuesFrom": "steps.s0.artifacts.model"}],
        "needs": [[], [], ["s0"], [{"step": "s0", "perIndex": true}]],
        "outputs": [["best"]],
        "if": ["true", "false", "steps.s0.exitCode == 0"],
        "inputs": [{"A": "'a'"}, {"A": "steps.s0.outputs.best"}],
        "nodes": [1, 2, 3],
        "groups": [[{"name": "a"}], [{"name": "a", "helper": true, "resources": {"gpu": 0}}, {"name": "b", "count": 2}]],
        "ports": [["web"]],
        "readiness": [{"command": ["ready"], "periodSeconds": 1}],
        "resources": [{"gpu": 1}, {"gpu": 2, "cpu": 3}, {"gpu": 4}, {"cpu": 6}, {"gpu": 9}, {"custom": {"fpga": 1}}],
        "agentSelector": [{"model": "a100"}, {"model": "h100"}, {"model": "none"}],
        "image": ["trainer", format!("trainer@sha256:{:064}", 1)],
        "artifacts": [{"model": "out"}, {"model": ".", "lines": "lines"}],
        "uses": [[{"step": "s0", "artifact": "model"}], [{"step": "s0", "artifact": "model", "perIndex": true}],
            [{"job": "job0", "step": "s0", "artifact": "model"}]],
        "python": [{"packages": ["numpy"]}, {"project": "."}, {}],
        "cache": [true, true, false],
        "saveChanges": [{"maxSize": "1Gi"}],
        "envFrom": [[{"secretRef": {"name": "login"}}]],
        "fetch": [[{"uri": "https://files/a"}], [{"uri": "https://files/a", "once": true}]],
        "timeoutSeconds": [3, 500],
        "warning": [{"signal": "USR1", "seconds": 2}],
        "idleTimeoutSeconds": [2],
        "queueTimeoutSeconds": [20],
        "retries": [
            {"limit": 2, "backoffSeconds": 1},
            {"onTimeout": "Continue", "maxContinuations": 2},
            {"limit": 1, "onExitCodes": [1], "onUnreachable": "Relaunch"},
            {"limit": 3, "exceptExitCodes": [1], "backoffSeconds": 0, "memoryGrowthPercent": 50, "maxMemory": "2Gi"},
        ],
    })
}

fn job_fields() -> Value {
    json!({
        "suspend": [true, false, false],
        "priority": [-1, 1],
        "preemptible": [true, true, false],
        "activeDeadlineSeconds": [30, 200],
        "ttlSecondsAfterFinished": [0, 20],
        "runId": ["a", "b", "c"],
        "retryId": ["a", "b", "c"],
        "upload": [format!("sha256:{:064}", 1), format!("sha256:{:064}", 2)],
        "retryFrom": ["s0", "s1"],
        "after": [[{"job": "job0"}], [{"job": "job1", "when": "Always"}]],
        "cancel": [true, false, false],
    })
}

fn set_a_field(random: &mut Rng, object: &mut Value, fields: &Value) {
    let (name, choices) = random.choice(fields.as_object().unwrap()).unwrap();
    object[name] = pick(random, choices.clone());
}

fn step(random: &mut Rng, number: usize) -> Value {
    let mut step = json!({"name": format!("s{number}"), "script": "a"});
    // A step that uses an artifact is valid only if the first step has that artifact.
    if number == 0 && random.u8(..3) == 0 {
        step["artifacts"] = json!({"model": "out"});
    }
    for _ in 0..random.u8(..5) {
        set_a_field(random, &mut step, &step_fields());
    }
    step
}

pub fn spec(random: &mut Rng) -> Result<GpuJobSpec, String> {
    let steps: Vec<Value> = (0..random.usize(1..=4)).map(|number| step(random, number)).collect();
    let workspaces = json!([null, null, null, {"size": "1Gi"}, {"size": "1Gi", "releaseAfterSeconds": 2}, {"sharedPath": "/nfs"}, {"from": "job0"}, {"from": "job1"}]);
    let mut spec = json!({"steps": steps, "workspace": pick(random, workspaces)});
    if random.bool() {
        set_a_field(random, &mut spec, &job_fields());
    }
    decode_spec(&spec.to_string())
}

pub fn edited(random: &mut Rng, before: &Result<GpuJobSpec, String>) -> Result<GpuJobSpec, String> {
    let Ok(before) = before else { return spec(random) };
    let mut spec = json!(before);
    let index = random.usize(..before.steps.len());
    match random.u8(..20) {
        0 => spec["unknown"] = true.into(),
        1 | 2 => {
            let number = random.usize(4..100);
            spec["steps"].as_array_mut().unwrap().insert(index + 1, step(random, number));
        }
        3 if before.steps.len() > 1 => drop(spec["steps"].as_array_mut().unwrap().remove(index)),
        4 | 5 => spec["steps"][index] = json!({"name": before.steps[index].name, "script": "a"}),
        6..12 => set_a_field(random, &mut spec, &job_fields()),
        _ => set_a_field(random, &mut spec["steps"][index], &step_fields()),
    }
    decode_spec(&spec.to_string())
}

fn attributes(agent: usize) -> Arc<Attributes> {
    let pairs: &[(&str, &str)] = match agent {
        0 => &[],
        1 => &[("model", "a100")],
        2 => &[("model", "a100"), ("gpu_isolation", "none"), ("gpu_vendor", "nvidia")],
        3 => &[("model", "h100")],
        _ => &[("model", "h100"), ("gpu_isolation", "none")],
    };
    Arc::new(pairs.iter().map(|(name, value)| (name.to_string(), Attribute::Values(vec![value.to_string()]))).collect())
}

/// The first agent has no GPUs, and each of the others has one more.
fn total(agent: usize) -> Amounts {
    Amounts::default()
        .with_gpus(Gpus::from_whole(agent as u64))
        .with(ResourceKind::Cpu, 8000)
        .with(ResourceKind::Memory, 8_192_000)
        .with(ResourceKind::Disk, 4_096_000)
}

fn free(random: &mut Rng, agent: usize) -> Amounts {
    let mut free = total(agent);
    for kind in ResourceKind::ALL {
        if random.u8(..4) == 0 {
            free[kind] = random.u64(..=free[kind] / 1000) * 1000;
        }
    }
    free
}

fn custom_pieces(agent: usize) -> Vec<CustomPiece> {
    let extra = |name: &str, item: &str| CustomPiece {
        name: name.into(),
        amount: 1000,
        items: vec![item.into()],
        ..CustomPiece::default()
    };
    if agent == 1 { vec![extra(PORTS, "31000"), extra("fpga", "card0")] } else { vec![extra(PORTS, "31000")] }
}

pub fn agent_id(agent: usize) -> AgentId {
    format!("agent-{agent}").into()
}

pub fn offer(random: &mut Rng, agent: usize, role: &str, volumes: Vec<VolumeId>, now: Moment) -> Offer {
    let free = free(random, agent);
    let piece = |kind: ResourceKind| Piece { kind, amount: free[kind], reserved: false, origin: kind.name().into() };
    let volume = |id| OfferedVolume { id, is_volume: true, origin: Default::default() };
    Offer {
        ip: None,
        ids: vec![format!("offer-{}", random.u32(..)).into()],
        agent_id: agent_id(agent),
        role: role.into(),
        host: format!("host-{agent}"),
        address: format!("host-{agent}:5051"),
        pieces: ResourceKind::ALL.map(piece).into(),
        custom_pieces: custom_pieces(agent),
        volumes: volumes.into_iter().map(volume).collect(),
        attributes: attributes(agent),
        maintenance: (random.u8(..12) == 0).then(|| Maintenance { start: now + seconds(100), end: None }),
        received: Default::default(),
    }
}

pub fn report(random: &mut Rng, agent: usize, role: &str, volumes: Vec<VolumeId>) -> AgentReport {
    let custom = sum_custom(&custom_pieces(agent));
    AgentReport {
        agent_id: agent_id(agent),
        role: role.into(),
        is_drained: random.u8(..15) == 0,
        total: Capacity { amounts: total(agent), custom: custom.clone() },
        free: Capacity { amounts: free(random, agent), custom },
        installed_gpus: total(agent).gpus(),
        attributes: attributes(agent),
        volumes,
    }
}

const RARE_UPDATES: [(MesosState, Cause, &str); 26] = [
    (MesosState::Starting, Cause::Command, ""),
    (MesosState::Running, Cause::Echo, ""),
    (MesosState::Failed, Cause::Echo, ""),
    (MesosState::Unreachable, Cause::Other, ""),
    (MesosState::Unreachable, Cause::NotKnown, ""),
    (MesosState::Failed, Cause::Command, "Command exited with status 2"),
    (MesosState::Failed, Cause::Command, "Command terminated with signal Killed"),
    (MesosState::Failed, Cause::Memory, ""),
    (MesosState::Failed, Cause::Disk, "over its limit"),
    (MesosState::Failed, Cause::WorkspaceDisk, "over its limit"),
    (MesosState::Failed, Cause::LaunchFailed, "Failed to fetch all URIs"),
    (MesosState::Failed, Cause::LaunchFailed, "no manifest"),
    (MesosState::Failed, Cause::LaunchFailed, "No such user"),
    (MesosState::Failed, Cause::RegistrationTimeout, ""),
    (MesosState::Failed, Cause::ExecutorTerminated, "Executor terminated"),
    (MesosState::Failed, Cause::LaunchFailed, "Path '/opt/executor' in HOST_PATH volume does not exist"),
    (MesosState::Failed, Cause::Other, "Unsupported container image type"),
    (MesosState::Killed, Cause::Command, "Command terminated with signal Terminated"),
    (MesosState::Killed, Cause::Draining, ""),
    (MesosState::Error, Cause::Unauthorized, ""),
    (MesosState::Error, Cause::Other, "invalid"),
    (MesosState::Dropped, Cause::InvalidOffers, ""),
    (MesosState::Dropped, Cause::Other, "agent is away"),
    (MesosState::Lost, Cause::Other, ""),
    (MesosState::Gone, Cause::NotKnown, ""),
    (MesosState::GoneByOperator, Cause::Other, ""),
];

pub fn update(random: &mut Rng, task: TaskAddress, now: Moment) -> Update {
    let (state, cause, message) = match random.u8(..10) {
        0..3 => (MesosState::Running, Cause::Command, ""),
        3..6 => (MesosState::Finished, Cause::Command, ""),
        6 => (MesosState::Failed, Cause::Command, "Command exited with status 1"),
        _ => random.choice(RARE_UPDATES).unwrap(),
    };
    let is_from_master = matches!(cause, Cause::Echo | Cause::NotKnown | Cause::InvalidOffers);
    let uuid = (!is_from_master).then(|| vec![random.u8(..)]);
    Update {
        task,
        state,
        cause,
        message: Hidden(message.into()),
        at: Some(Moment(now.0 + random.i64(-3000..500))),
        uuid,
        health: Default::default(),
        report: random.bool().then(|| Hidden(Box::new(forged_report(random)))),
    }
}

fn any_number(random: &mut Rng) -> u64 {
    random.u64(..) >> random.u8(..64)
}

fn any_text(random: &mut Rng) -> String {
    match random.u8(..12) {
        0 => "é\x1b[2J\n".repeat(6000),
        1 => "\0".into(),
        _ => random.choice(["", "a", "a\nb\nc"]).unwrap().into(),
    }
}

fn forged_report(random: &mut Rng) -> Report {
    let ending = match random.u8(..12) {
        0 => Ending::Signalled { signal: random.u8(..) },
        1 => Ending::LeftUnfinished { process: any_text(random) },
        2 => Ending::StoppedEarly,
        3 => Ending::NotStarted { why: any_text(random) },
        4 => Ending::NoUpload { why: any_text(random), has_expired: random.bool() },
        5 => Ending::Unusable { why: any_text(random) },
        6 => Ending::ExecutorKilled,
        7 => Ending::NoDriver { why: any_text(random) },
        _ => Ending::Exited { code: random.u8(..3) },
    };
    let best = if random.u8(..10) == 0 { Output::HoldsSecret } else { Output::Text(any_text(random)) };
    Report {
        ending,
        log_tail: any_text(random),
        outputs: [("best".into(), best), ("undeclared".into(), Output::Text("a".into()))].into(),
        peak_memory_mib: Some(any_number(random)),
        kept_files: KeptFiles { first_names: vec![any_text(random); random.usize(..30)], count: random.u32(..) },
        gpu: random.bool().then(|| forged_totals(random)),
        bad_gpu: random.bool().then(|| forged_fault(random)),
    }
}

fn forged_fault(random: &mut Rng) -> GpuFault {
    let address = any_text(random);
    match random.u8(..3) {
        0 => GpuFault::Missing { address },
        1 => GpuFault::UncorrectedErrors { address, count: any_number(random) },
        _ => GpuFault::ForeignMemory { address, mebibytes: any_number(random) },
    }
}

fn forged_totals(random: &mut Rng) -> GpuTotals {
    GpuTotals {
        measured_millis: any_number(random),
        idle_millis: any_number(random),
        mean_utilization_percent: any_number(random) as u32,
        peak_memory_mib: random.bool().then(|| any_number(random)),
        total_memory_mib: random.bool().then(|| any_number(random)),
        never_used: any_number(random) as u32,
    }
}

pub fn sample(random: &mut Rng) -> Sample {
    let gpu = random.bool().then(|| GpuSample { totals: forged_totals(random), all_idle_millis: any_number(random) });
    Sample { silent_millis: any_number(random), peak_memory_mib: random.bool().then(|| any_number(random)), gpu }
}

fn check_gpu_use(used: &GpuUse, gpus: u64, held_seconds: u64) {
    assert!(
        used.idle_seconds <= used.measured_seconds && (1..=held_seconds).contains(&used.measured_seconds),
        "{used:?}"
    );
    assert!(used.mean_utilization_percent <= 100 && u64::from(used.never_used) <= gpus, "{used:?}");
    assert!(used.peak_memory_mib.max(used.total_memory_mib) <= Some(i64::MAX as u64), "{used:?}");
}

/// No report may make a status large, unprintable or unfit for the API server.
pub fn check_bounds(status: &JobStatus) {
    let is_fit = |text: &String, limit| text.len() <= limit && !text.contains(['\x1b', '\0']);
    for step in &status.steps {
        assert!(step.log_tail.iter().all(|tail| is_fit(tail, 4096)));
        assert!(step.message.iter().all(|message| is_fit(message, 600)));
        assert!(step.outputs.iter().all(|(name, value)| name == "best" && value.len() <= MAX_OUTPUT_BYTES));
        for results in step.results.iter() {
            assert!(results.left_out.iter().chain(&results.cache_note).all(|text| is_fit(text, 600)));
        }
        if let Some(sum) = &step.gpu
            && let Some(used) = &sum.measured
        {
            check_gpu_use(used, sum.gpus, sum.held_seconds);
        }
    }
    for task in status.recorded_tasks() {
        // The clock is set at random, so a task's times bound its use only by the length of the simulated world.
        let held_seconds = u64::from(task.gpus) << 32;
        task.gpu.iter().for_each(|used| check_gpu_use(used, task.gpus.into(), held_seconds));
    }
    assert!(status.recorded_tasks().all(|task| task.peak_memory_mib <= Some(i64::MAX as u64)));
    if let Some(workspace) = &status.workspace {
        assert!(workspace.kept_files.len() <= MAX_KEPT_NAMES);
        assert!(workspace.kept_files.iter().all(|name| is_fit(name, 600)));
    }
}

pub fn reference(random: &mut Rng) -> Result<Option<Contents>, String> {
    let (version, key) = match random.u8(..14) {
        0 => return Err("forbidden".into()),
        1 => return Ok(None),
        2 => ("1", "GPUJOB_RESERVED"),
        3 => ("2", "TOKEN"),
        _ => ("1", "TOKEN"),
    };
    let ticket = Source::Path("/store/ticket".into());
    let given = match random.u8(..4) {
        0 => Given::Archive(ticket),
        _ => Given::Tree(GivenTree { digest: any_digest(random), ticket }),
    };
    let mut data = Contents::of_given(&given).data.0;
    data.insert(key.into(), b"hunter2".into());
    Ok(Some(Contents { version: version.into(), data: Hidden(data) }))
}

fn any_digest(random: &mut Rng) -> ContentDigest {
    ContentDigest::of(&[random.u8(..2)])
}

/// Usually of the kind that fits the action.
pub fn store_answer(random: &mut Rng, action: Option<&StoreAction>) -> Result<StoreAnswer, StoreFailure> {
    let kind = match action {
        Some(_) if random.u8(..4) == 0 => random.u8(..9),
        Some(StoreAction::Save(_) | StoreAction::Gather(_)) => 0,
        Some(StoreAction::FindEnvironment(_) | StoreAction::SaveEnvironment(_)) => 8,
        Some(StoreAction::LookUp { .. }) => random.u8(1..=2),
        Some(StoreAction::ReadLines(_)) => 3,
        None => random.u8(..9),
    };
    let artifacts = (random.u8(..8) > 0).then(|| ("model".into(), any_digest(random))).into_iter().collect();
    let text = any_text(random);
    match kind {
        0 => Ok(StoreAnswer::Saved { artifacts, left_out: random.bool().then_some(text) }),
        1 => {
            let outputs = [("best".into(), any_text(random)), ("undeclared".into(), "a".into())].into();
            Ok(StoreAnswer::Hit { job: text, step: "s0".into(), artifacts, outputs })
        }
        2 => {
            let key = CacheKey { digest: any_digest(random), parts: [("unknown".into(), "a".into())].into() };
            Ok(StoreAnswer::Miss { last_run: random.bool().then_some(LastRun { job: text, key }) })
        }
        3 => Ok(StoreAnswer::Lines(vec!["a".into(); random.usize(..4)].into())),
        4 => Err(StoreFailure::Store(text)),
        5 => Err(StoreFailure::Agent(text)),
        6 => Err(StoreFailure::Gone(text)),
        8 => {
            let platform = format!("cpython-3.{}-x86_64-musl", random.u8(..2)).try_into().unwrap();
            let found =
                Environments { versions: any_digest(random), by_platform: [(platform, any_digest(random))].into() };
            Ok(StoreAnswer::Environments { key: any_digest(random), found: (random.u8(..3) > 0).then_some(found) })
        }
        _ => {
            let reason = random.choice([Reason::ArtifactMissing, Reason::ArtifactUnavailable]).unwrap();
            Err(StoreFailure::Refused { reason, detail: text })
        }
    }
}

pub fn references(random: &mut Rng, wanted: ReferenceNames) -> Result<References, String> {
    let Some(contents) = reference(random)?.map(Arc::new) else { return Ok(References::new()) };
    Ok(wanted.into_iter().map(|name| (name, contents.clone())).collect())
}

pub fn logs(random: &mut Rng) -> Result<Logs, String> {
    let log = |text: &str| Some(Log { bytes: Hidden(text.into()), from_start: true });
    match random.u8(..6) {
        0 => Err("no route".into()),
        1 => Ok(Logs::default()),
        2 => Ok(Logs { mesos_stderr: log("Failed to fetch 'https://files/a': 404\n"), ..Logs::default() }),
        3 => Ok(Logs { own_stderr: log("gpujob: cannot start: no folder\n"), ..Logs::default() }),
        4 => Ok(Logs { mesos_stderr: log("Fetching URI 'http://c/gpujob-executor'\n"), ..Logs::default() }),
        _ => Ok(Logs { own_stderr: log("the token hunter2 was refused\n"), ..Logs::default() }),
    }
}
