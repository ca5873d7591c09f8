//! Records in status the tasks that a step has been granted. Nothing is sent to Mesos here.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::per_index::{self, Clearance};
use super::{array, variables};
use crate::interface::{Grant, PendingLaunch};
use crate::jobs::attempts::launch_gate::{Purpose, RecordedLaunch};
use crate::jobs::attempts::{Attempts, images, time_limits};
use crate::jobs::context::Context;
use crate::jobs::workspace::{self, volume};
use gpujob_contract::instructions::Gpus;
use gpujob_core::api::{JobStatus, Member, StepStatus, TaskRecord};
use gpujob_core::model::amounts::ResourceKind;
use gpujob_core::model::ids::{JobRef, StepKey, TaskAddress, TaskId, host_and_port};
use gpujob_core::model::offer::sum_pieces;
use gpujob_core::model::time::Moment;
use gpujob_core::plan::program::Attempt;
use gpujob_core::plan::{GangPlan, Plan, StepKind, StepPlan};

/// Records the granted tasks, and puts their launches in the gate. `step_plan` must have its expressions' values.
pub fn record(
    job: &JobRef,
    status: &mut JobStatus,
    plan: &Plan,
    step_plan: &StepPlan,
    grants: Vec<Grant>,
    attempts: &mut Attempts,
    context: &Context,
) -> Vec<PendingLaunch> {
    let Some(session) = context.readiness.session() else { return Vec::new() };
    let now = context.now.wall;
    let must_pull = context.tenants.must_pull(&job.namespace, step_plan);
    // Nothing is launched if the counter would wrap round to a used number. An update can set it to any value.
    if status.launches.checked_add(grants.len() as u64).is_none() {
        return Vec::new();
    }
    let Some(position) = plan.position(&step_plan.name) else { return Vec::new() };
    let image_proxy = context.config.image_proxy.as_ref();
    // With an image proxy, no task may pull past it.
    if let Some(proxy) = image_proxy
        && step_plan
            .task_plans()
            .any(|task| task.image.is_some() && images::pinned(proxy, &status.steps[position], task).is_none())
    {
        return Vec::new();
    }
    let queued = status.steps[position].queued_time.as_ref().map_or(now, Moment::from);
    let purpose = Purpose::of_next_task(step_plan, position, plan, status);
    let is_preparation = !matches!(purpose, Purpose::Work);
    let builds_environment = matches!(purpose, Purpose::Environment);
    let clearance = per_index::clearance(status, plan, position);
    let blanks = begin_attempt(&mut status.steps[position], step_plan, is_preparation, grants.len(), clearance, now);
    for index in blanks.iter().filter_map(|blank| blank.index) {
        images::index_launched(&mut status.steps[position], index);
    }
    let of_gang = step_plan.gang().map(|gang| variables::of_gang(gang, &grants)).unwrap_or_default();
    let first_worker = step_plan.gang().map(GangPlan::first_worker);
    let is_saved = context.config.has_store && (step_plan.stages_files() || step_plan.results().is_cached);
    // A preparation has no time limit, since downloads do not count towards the step's time.
    let timeout = if is_preparation { None } else { step_plan.timeout };

    let mut launches = Vec::new();
    for (blank, grant) in blanks.into_iter().zip(grants) {
        status.launches += 1;
        let number = status.launches;
        let given = sum_pieces(&grant.pieces);
        let mut variables = [variables::of_task(step_plan, blank.index, &grant), of_gang.clone()].concat();
        let task_plan = if builds_environment { step_plan.first_worker() } else { step_plan.plan_of_task(blank.index) };
        let ports = variables::named_ports(task_plan, &grant);
        let serving = if is_preparation { None } else { task_plan.serving.as_ref() };
        let checks = serving.map(|serving| serving.checks_for(&ports)).unwrap_or_default();
        if let Some(timeout) = timeout {
            variables.push(("GPUJOB_DEADLINE".into(), (now + timeout).stamp().0.as_second().to_string()));
        }
        let gives_results = !is_preparation && (first_worker.is_none() || blank.index == first_worker);
        let mut task = TaskRecord {
            id: TaskId::new(&job.uid, &step_plan.name, number),
            step: step_plan.name.clone(),
            addresses: addresses(&grant.host, &ports),
            host_ip: if ports.is_empty() { None } else { grant.ip },
            readiness: checks.readiness.is_some().then(Box::default),
            host: grant.host,
            agent_id: grant.agent_id,
            agent_address: grant.agent_address,
            framework_id: session.framework_id.clone(),
            cpu_millis: given[ResourceKind::Cpu],
            memory_mib: given[ResourceKind::Memory] / 1000,
            gpus: given.gpus().whole().try_into().unwrap_or(u32::MAX),
            devices: grant.devices.clone().unwrap_or_default(),
            timeout_seconds: timeout.and_then(|timeout| timeout.as_secs().try_into().ok()),
            launch_time: Some(now.stamp()),
            upload: match &purpose {
                Purpose::Workspace(preparation) => preparation.upload.clone(),
                Purpose::Environment | Purpose::Work => step_plan.upload.clone(),
            },
            builds_environment,
            has_unread_outputs: gives_results && !step_plan.outputs.is_empty() && step_plan.array().is_none(),
            has_unsaved_results: gives_results && is_saved,
            borrows_room: grant.borrows_room,
            ..blank
        };
        task.warned_after_seconds = time_limits::warned_after(&task, step_plan);
        let volume = grant.volume.map(|granted| volume::name_granted(granted, job, session, number));
        let place = workspace::record_launch(&job.uid, status, plan, volume.as_ref(), &task);
        launches.push(PendingLaunch {
            key: StepKey { job: job.uid.clone(), step: step_plan.name.clone() },
            task_id: task.id.clone(),
            offer: grant.offer,
            is_gang: step_plan.gang().is_some(),
            queued,
        });
        attempts.gate.add(RecordedLaunch {
            step: step_plan.name.clone(),
            task: TaskAddress::of(&task),
            number,
            attempt: Attempt {
                job: job.clone(),
                number: task.attempt,
                saved_run: (task.has_unsaved_results || builds_environment).then_some(status.run),
                task: place,
                given,
                gpus: Gpus {
                    count: task.gpus,
                    indexes: grant.devices,
                    vendor: grant.gpu_vendor,
                    skips_checks: grant.skips_gpu_checks,
                },
                variables,
                checks,
                must_pull,
                pinned_image: image_proxy
                    .and_then(|proxy| images::pinned(proxy, &status.steps[position], task_plan))
                    .map(Box::new),
                memory_sample_period: context.config.memory_sample_period,
            },
            purpose: purpose.clone(),
            pieces: grant.pieces,
            custom_pieces: grant.custom_pieces,
            volume,
        });
        status.steps[position].tasks.push(task);
    }
    launches
}

/// Counts the attempt and clears what the last one left. Returns a record for each task, with only its attempt and its
/// index or rank set.
fn begin_attempt(
    step: &mut StepStatus,
    plan: &StepPlan,
    is_preparation: bool,
    count: usize,
    clearance: Option<Clearance>,
    now: Moment,
) -> Vec<TaskRecord> {
    if plan.array().is_none() {
        step.exit_code = None;
        step.log_tail = None;
        step.tasks = Vec::with_capacity(count);
    }
    if is_preparation {
        if step.failed_indexes.is_empty() {
            step.log_tail = None;
        }
        return vec![TaskRecord::default()];
    }
    // An array counts an attempt for every index.
    step.attempts = step.attempts.saturating_add(if plan.array().is_some() { count as u32 } else { 1 });
    match &plan.kind {
        StepKind::Single => vec![TaskRecord { attempt: step.attempts, ..TaskRecord::default() }],
        StepKind::Gang(gang) => {
            let mut records = Vec::new();
            for (rank, place) in (0..).zip(gang.places()) {
                let member = place.group.name.clone().map(|group| {
                    Box::new(Member { group, rank: place.rank_in_group, helper: place.group.is_helper, held_end: None })
                });
                records.push(TaskRecord { attempt: step.attempts, index: Some(rank), member, ..TaskRecord::default() });
            }
            records
        }
        StepKind::Array(_) => array::next_indexes(step, count, clearance, now),
    }
}

fn addresses(host: &str, ports: &BTreeMap<&str, u16>) -> Option<Arc<BTreeMap<String, String>>> {
    if ports.is_empty() {
        return None;
    }
    Some(Arc::new(ports.iter().map(|(name, port)| (name.to_string(), host_and_port(host, port))).collect()))
}
