//! A digest of all that an engine has asked for. Effects are spelt out, so that renaming a type does not change it.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use gpujob_core::engine_io::{Call, Change, Effect, Measurement, Notice, TaskLaunch, VolumeUse};
use gpujob_core::model::ids::{JobRef, TaskAddress};
use gpujob_core::model::offer::Piece;
use gpujob_core::model::program::Work;
use gpujob_core::model::references::ReferenceNames;
use gpujob_core::model::time::Now;
use gpujob_engine::Engine;

pub struct Transcript {
    digest: Sha256,
    /// Prints each line too.
    pub is_traced: bool,
}

impl Transcript {
    pub fn new(is_traced: bool) -> Self {
        Self { digest: Sha256::new(), is_traced }
    }

    /// For the trace alone.
    pub fn note(&self, now: Now, text: impl FnOnce() -> String) {
        if self.is_traced {
            println!("{:7} {:.4000}", now.uptime.0 % 10_000_000, text());
        }
    }

    fn record(&mut self, now: Now, line: &str) {
        self.note(now, || format!("-> {line}"));
        self.digest.update(line);
    }

    /// Runs one turn of the engine, and records its effects and its next deadline.
    pub fn advance(&mut self, engine: &mut Engine, now: Now) -> Vec<Effect> {
        let effects = engine.advance(now);
        for effect in &effects {
            self.record(now, &describe(effect));
        }
        self.record(now, &format!("next at {:?}", engine.next_deadline().map(|at| at.0 - now.uptime.0)));
        effects
    }

    /// Records what the engine answers when it is asked.
    pub fn question(&mut self, engine: &mut Engine, now: Now) {
        let gauges = engine.gauges();
        let lineage = engine.lineage().map(|lineage| [lineage.framework_id, lineage.installation]);
        let answers = json!([
            gauges.connected,
            gauges.jobs_by_phase,
            gauges.waiting_by_reason,
            gauges.gpus_by_namespace,
            gauges.idle_gpus_by_namespace,
            lineage
        ]);
        self.record(now, &answers.to_string());
    }

    pub fn finish(self) -> u64 {
        u64::from_be_bytes(self.digest.finalize()[..8].try_into().unwrap())
    }
}

fn describe(effect: &Effect) -> String {
    let value = match effect {
        Effect::Write { job, version, change: Change::Status(status), .. } => {
            return format!("write {} {version} {}", object(job), serde_json::to_string(&**status).unwrap());
        }
        Effect::Write { job, version, change: Change::Finalizers(all), .. } => {
            json!(["write", object(job), version, all])
        }
        Effect::Explain { job, message } => json!(["explain", object(job), message]),
        Effect::Reread { job } => json!(["reread", object(job)]),
        Effect::Notify { job, notice } => json!(["event", object(job), event(notice)]),
        Effect::ReadReference(read) => json!(format!("{read:?}")),
        Effect::ReadLog { job, task_id, framework_id, address, secrets } => {
            json!(["read log", object(job), task_id, framework_id, address, names(secrets)])
        }
        Effect::ReadOutputs { job, sandbox, names: outputs, secrets } => {
            json!(["read outputs", object(job), sandbox.task_id, outputs, names(secrets)])
        }
        Effect::CheckOwners { namespace, uids } => json!(["check owners", namespace, uids]),
        Effect::ReadNamespace { namespace } => json!(["read namespace", namespace]),
        Effect::LoadHistory => json!("load history"),
        Effect::StoreHistory(stored) => json!(["store history", stored.version, stored.history.gpu_seconds]),
        Effect::ReadActivity { uid, sandboxes } => json!(["read activity", uid, sandboxes.len()]),
        Effect::ListAgents => json!("list agents"),
        Effect::Archive { task_id, known, .. } => json!(["archive", task_id, known.as_ref().map(|task| &task.label)]),
        Effect::AskStore(request) => json!(["store", format!("{request:?}")]),
        Effect::ListTasks => json!("list tasks"),
        Effect::Warn(message) => json!(["warn", message]),
        Effect::Delete { job, version } => json!(["delete", object(job), version]),
        Effect::CreateJob { owner, name, template } => json!(["create", object(&owner.id), name, template]),
        Effect::ReportCron { cron, status, .. } => json!(["cron", object(cron), status]),
        Effect::ReportService { service, status, .. } => json!(["service", object(service), status]),
        Effect::Publish { service, publication } => json!(["publish", object(service), format!("{publication:?}")]),
        Effect::NotifyOwner { owner, notice } => json!(["owner's event", object(&owner.id), event(notice)]),
        Effect::ReportQuota { namespace, name, status } => json!(["quota", namespace, name, status]),
        Effect::Measure(Measurement::Launched { queued, latency }) => json!(["launched", queued, latency]),
        Effect::Measure(Measurement::GpusMeasured { namespace, measured_seconds, idle_seconds }) => {
            json!(["measured", namespace, measured_seconds, idle_seconds])
        }
        Effect::Measure(Measurement::Reclaimed { namespace }) => json!(["reclaimed", namespace]),
        Effect::Measure(Measurement::Failed { reason }) => json!(["failed", reason]),
        Effect::Measure(Measurement::OffersAnswered { used, unused }) => json!(["answered", used, unused]),
        Effect::Call(Call::Answer { offer_ids, launches, releases, refuse }) => {
            let launches: Vec<Value> = launches.iter().map(task).collect();
            let releases: Vec<Value> = releases.iter().map(|it| json!([it.id.to_string(), it.is_volume])).collect();
            json!(["answer", offer_ids, launches, releases, refuse])
        }
        Effect::Call(Call::Acknowledge { task, uuid }) => json!(["acknowledge", address(task), uuid]),
        Effect::Call(Call::Kill { task }) => json!(["kill", address(task)]),
        Effect::Call(Call::Reconcile(tasks)) => json!(["reconcile", tasks.iter().map(address).collect::<Vec<_>>()]),
        Effect::Call(Call::Revive) => json!("revive"),
        Effect::Call(Call::Suppress) => json!("suppress"),
    };
    value.to_string()
}

fn object(job: &JobRef) -> String {
    format!("{}/{}/{}", job.namespace, job.name, job.uid)
}

fn event(notice: &Notice) -> Value {
    json!([notice.warning, notice.reason, notice.message])
}

fn names(wanted: &ReferenceNames) -> Vec<String> {
    wanted.iter().map(|(store, name)| format!("{store:?} {name}")).collect()
}

fn address(task: &TaskAddress) -> String {
    format!("{} on {}", task.task_id, task.agent_id)
}

fn piece(piece: &Piece) -> Value {
    json!([piece.kind.name(), piece.amount, piece.reserved])
}

fn task(launch: &TaskLaunch) -> Value {
    let pieces: Vec<Value> = launch.pieces.iter().map(piece).collect();
    let custom_pieces: Vec<Value> =
        launch.custom_pieces.iter().map(|extra| json!([extra.name, extra.amount, extra.items])).collect();
    let volume = match &launch.volume {
        Some(VolumeUse::Existing(existing)) => json!(existing.id.to_string()),
        Some(VolumeUse::New(id, disk)) => json!([id.to_string(), piece(disk)]),
        None => Value::Null,
    };
    let program = &launch.program.0;
    let image = program.image.as_ref().map(|image| json!([image.name, image.always_pull, image.docker_config]));
    let work = match &program.work {
        Work::Step(instructions) => json!(instructions),
        Work::Entrypoint(entrypoint) => json!([entrypoint.arguments, entrypoint.variables, entrypoint.checks]),
    };
    json!([
        [address(&launch.task), launch.name, launch.attempt, pieces, custom_pieces, volume],
        [work, program.user, program.grace],
        [image, program.fetch, program.mounts, program.shared_memory_mib],
    ])
}
