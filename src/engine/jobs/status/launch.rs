//! Records in status the tasks that a step has been granted. Nothing is sent to Mesos here.

use super::per_index::{self, Clearance};
use super::preparation::Preparation;
use super::{array, workspace};
use crate::api::{JobStatus, StepStatus, TaskRecord};
use crate::engine::interface::{Grant, OfferIndex, VolumeGrant};
use crate::engine::io::VolumeUse;
use crate::engine::readiness::Session;
use crate::model::amounts::{PORTS, ResourceKind};
use crate::model::ids::{JobRef, TaskAddress, VolumeId, task_id};
use crate::model::matching::GpuVendor;
use crate::model::offer::{CustomPiece, Piece, sum_pieces};
use crate::model::time::Moment;
use crate::plan::program::{Attempt, Task};
use crate::plan::{Plan, StepKind, StepPlan};

/// All that it takes to launch a task whose record has been made.
pub struct RecordedLaunch {
    pub step: String,
    pub task: TaskAddress,
    /// The job's launch counter as this task left it.
    pub number: u64,
    pub offer: OfferIndex,
    pub attempt: Attempt,
    pub preparation: Option<Preparation>,
    pub pieces: Vec<Piece>,
    pub custom_pieces: Vec<CustomPiece>,
    pub volume: Option<VolumeUse>,
}

/// Where the ranks of a gang find each other.
struct Rendezvous {
    hosts: Vec<String>,
    port: String,
}

/// `step_plan` must have the values of the step's expressions.
pub fn record(
    job: &JobRef,
    status: &mut JobStatus,
    plan: &Plan,
    step_plan: &StepPlan,
    grants: Vec<Grant>,
    session: &Session,
    now: Moment,
) -> Vec<RecordedLaunch> {
    // An update can name any launch number, and the counter must never wrap round to one that was used.
    if status.launches.checked_add(grants.len() as u64).is_none() {
        return Vec::new();
    }
    let Some(position) = plan.position(&step_plan.name) else { return Vec::new() };
    let preparation = Preparation::needed(step_plan, plan, status);
    let clearance = per_index::clearance(status, plan, position);
    let blanks =
        begin_attempt(&mut status.steps[position], step_plan, preparation.is_some(), grants.len(), clearance, now);
    let rendezvous = Rendezvous::of(&grants);
    // Downloads do not count towards the step's time.
    let timeout = if preparation.is_some() { None } else { step_plan.timeout };

    let mut launches = Vec::new();
    for (blank, grant) in blanks.into_iter().zip(grants) {
        status.launches += 1;
        let number = status.launches;
        let given = sum_pieces(&grant.pieces);
        let mut variables = variables(step_plan, blank.index, &grant, &rendezvous);
        if let Some(timeout) = timeout {
            variables.push(("GPUJOB_DEADLINE".into(), (now + timeout).stamp().0.as_second().to_string()));
        }
        let task = TaskRecord {
            id: task_id(&job.uid, &step_plan.name, number),
            step: step_plan.name.clone(),
            host: grant.host,
            agent_id: grant.agent_id,
            agent_address: grant.agent_address,
            framework_id: session.framework_id.clone(),
            cpu_millis: given[ResourceKind::Cpu],
            memory_mib: given[ResourceKind::Memory] / 1000,
            gpus: (given[ResourceKind::Gpu] / 1000).try_into().unwrap_or(u32::MAX),
            devices: grant.devices.unwrap_or_default(),
            timeout_seconds: timeout.and_then(|timeout| timeout.as_secs().try_into().ok()),
            launch_time: Some(now.stamp()),
            upload: preparation.as_ref().and_then(|preparation| preparation.upload.clone()),
            has_unread_outputs: !step_plan.outputs.is_empty() && preparation.is_none() && blank.index.unwrap_or(0) == 0,
            borrows_room: grant.borrows_room,
            ..blank
        };
        let mut volume = None;
        let mut run_path = None;
        if let Some(workspace) = &step_plan.workspace {
            volume = grant.volume.map(|granted| name_volume(granted, job, session, number));
            workspace::record_launch(status, workspace, volume.as_ref(), &task);
            run_path = status.workspace.as_ref().map(|workspace| workspace.path.clone());
        }
        launches.push(RecordedLaunch {
            step: step_plan.name.clone(),
            task: TaskAddress::of(&task),
            number,
            offer: grant.offer,
            attempt: Attempt {
                job: job.clone(),
                number: task.attempt,
                task: Task { run_path, index: task.index },
                given,
                variables,
            },
            preparation: preparation.clone(),
            pieces: grant.pieces,
            custom_pieces: grant.custom_pieces,
            volume,
        });
        status.steps[position].tasks.push(task);
    }
    launches
}

/// Counts the attempt and clears what the last one left. Returns records that have only their attempt and index set.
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
        step.log_tail = None;
        return vec![TaskRecord::default()];
    }
    match plan.kind {
        StepKind::Single => {
            step.attempts = step.attempts.saturating_add(1);
            vec![TaskRecord { attempt: step.attempts, ..TaskRecord::default() }]
        }
        StepKind::Gang { nodes } => {
            step.attempts = step.attempts.saturating_add(1);
            let rank = |rank| TaskRecord { attempt: step.attempts, index: Some(rank), ..TaskRecord::default() };
            (0..nodes).map(rank).collect()
        }
        StepKind::Array(_) => {
            step.attempts = step.attempts.saturating_add(count as u32);
            array::claim_indexes(step, count, clearance, now)
        }
    }
}

fn name_volume(granted: VolumeGrant, job: &JobRef, session: &Session, launch: u64) -> VolumeUse {
    match granted {
        VolumeGrant::Existing(volume) => VolumeUse::Existing(volume),
        VolumeGrant::New(disk) => {
            let installation = session.installation.clone();
            VolumeUse::New(
                VolumeId { installation, namespace: job.namespace.clone(), uid: job.uid.clone(), launch },
                disk,
            )
        }
    }
}

impl Rendezvous {
    fn of(grants: &[Grant]) -> Self {
        let port = grants.iter().flat_map(|grant| &grant.custom_pieces).find(|piece| piece.name == PORTS);
        Self {
            hosts: grants.iter().map(|grant| grant.host.clone()).collect(),
            port: port.map(|piece| piece.items.join(",")).unwrap_or_default(),
        }
    }
}

/// The environment variables that tell this task from the step's others.
fn variables(plan: &StepPlan, index: Option<u32>, grant: &Grant, rendezvous: &Rendezvous) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    let mut set = |name: &str, value: String| variables.push((name.to_owned(), value));
    match (&plan.kind, index) {
        (StepKind::Array(array), Some(index)) => {
            set("GPUJOB_INDEX", index.to_string());
            if let Some(value) = array.values.get(index as usize) {
                set("GPUJOB_VALUE", value.clone());
            }
        }
        (StepKind::Gang { .. }, Some(rank)) => {
            set("NODE_RANK", rank.to_string());
            set("NNODES", rendezvous.hosts.len().to_string());
            set("MASTER_ADDR", rendezvous.hosts.first().cloned().unwrap_or_default());
            set("MASTER_PORT", rendezvous.port.clone());
            set("GPUJOB_HOSTS", rendezvous.hosts.join(","));
        }
        (StepKind::Single, _) | (_, None) => {}
    }
    for name in plan.shape.custom.keys() {
        let pieces = grant.custom_pieces.iter().filter(|piece| piece.name == *name);
        let items = pieces.flat_map(|piece| piece.items.clone()).collect::<Vec<_>>().join(",");
        if !items.is_empty() {
            let suffix = name.to_uppercase().replace(|character: char| !character.is_ascii_alphanumeric(), "_");
            set(&format!("GPUJOB_RESOURCE_{suffix}"), items);
        }
    }
    if let Some(devices) = &grant.devices {
        let list = devices.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        // HIP applies CUDA's list to what ROCm's has left, so with both it finds no GPU but number 0.
        if grant.gpu_vendor != Some(GpuVendor::Amd) {
            set("CUDA_VISIBLE_DEVICES", list.clone());
        }
        if grant.gpu_vendor == Some(GpuVendor::Nvidia) {
            set("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into());
        } else {
            set("ROCR_VISIBLE_DEVICES", list);
        }
    }
    variables
}
