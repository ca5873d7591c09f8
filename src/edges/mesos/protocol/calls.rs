//! Encodes the engine's calls as protobuf.

use super::delivery::Delivery;
use super::resources::decode_origin;
use super::wire::{self, call, operation};
use super::{task, volumes};
use gpujob_core::engine_io::{Call, TaskLaunch, VolumeUse};
use gpujob_core::model::ids::TaskAddress;
use gpujob_core::model::offer::OfferedVolume;
use gpujob_core::model::program::DEFAULT_USER;

/// Mesos keeps tasks running for this long with no controller connected.
const FAILOVER_SECONDS: f64 = 7.0 * 24.0 * 3600.0;

/// Without a `framework_id`, this registers a new framework.
pub fn subscribe(name: &str, roles: &[String], framework_id: Option<&str>, principal: Option<&str>) -> wire::Call {
    use wire::framework::capability::Kind::*;
    let capabilities =
        [GpuResources, MultiRole, ReservationRefinement, SharedResources, PartitionAware, TaskKillingState];
    let framework = wire::Framework {
        user: DEFAULT_USER.into(),
        name: name.into(),
        id: framework_id.map(Into::into),
        failover_seconds: FAILOVER_SECONDS,
        checkpoint: true,
        principal: principal.map(Into::into),
        capabilities: capabilities.map(|kind| wire::framework::Capability { kind: kind.into() }).into(),
        roles: roles.to_vec(),
        offer_filters: roles.iter().map(|role| (role.clone(), Default::default())).collect(),
    };
    wire::Call { subscribe: Some(call::Subscribe { framework }), ..empty_call(call::Kind::Subscribe, framework_id) }
}

pub fn encode(call: &Call, framework_id: &str, principal: Option<&str>, delivery: &Delivery) -> wire::Call {
    let base = |kind| empty_call(kind, Some(framework_id));
    match call {
        Call::Answer { offer_ids, launches, releases, refuse } => {
            let offer_ids = offer_ids.iter().map(|id| id.as_str().into()).collect();
            let filter = call::Filter { refuse_seconds: refuse.as_secs_f64() };
            let operations = operations(launches, releases, principal, delivery);
            if operations.is_empty() {
                wire::Call { decline: Some(call::Decline { offer_ids, filter }), ..base(call::Kind::Decline) }
            } else {
                wire::Call { accept: Some(call::Accept { offer_ids, operations, filter }), ..base(call::Kind::Accept) }
            }
        }
        Call::Acknowledge { task, uuid } => {
            let acknowledge = call::Acknowledge {
                agent_id: task.agent_id.as_str().into(),
                task_id: task.task_id.as_str().into(),
                uuid: uuid.clone(),
            };
            wire::Call { acknowledge: Some(acknowledge), ..base(call::Kind::Acknowledge) }
        }
        Call::Kill { task } => wire::Call { kill: Some(task_address(task)), ..base(call::Kind::Kill) },
        Call::Reconcile(tasks) => {
            let reconcile = call::Reconcile { tasks: tasks.iter().map(task_address).collect() };
            wire::Call { reconcile: Some(reconcile), ..base(call::Kind::Reconcile) }
        }
        Call::Revive => base(call::Kind::Revive),
        Call::Suppress => base(call::Kind::Suppress),
    }
}

fn empty_call(kind: call::Kind, framework_id: Option<&str>) -> wire::Call {
    wire::Call { kind: kind.into(), framework_id: framework_id.map(Into::into), ..Default::default() }
}

fn task_address(task: &TaskAddress) -> call::TaskAddress {
    let agent_id = if task.agent_id.is_empty() { None } else { Some(task.agent_id.as_str().into()) };
    call::TaskAddress { task_id: task.task_id.as_str().into(), agent_id }
}

/// Mesos applies operations in order, so old volumes are released first, then new ones are made, and the launch is
/// last.
fn operations(
    launches: &[TaskLaunch],
    releases: &[OfferedVolume],
    principal: Option<&str>,
    delivery: &Delivery,
) -> Vec<wire::Operation> {
    let mut operations = Vec::new();
    for volume in releases {
        volumes::destroy(volume, &mut operations);
    }
    let mut tasks = Vec::new();
    for launch in launches {
        let volume = match &launch.volume {
            None => None,
            Some(VolumeUse::Existing(offered)) => Some(decode_origin(&offered.origin)),
            Some(VolumeUse::New(id, disk)) => Some(volumes::create(id, disk, principal, &mut operations)),
        };
        tasks.push(task::encode(launch, volume, delivery));
    }
    if !tasks.is_empty() {
        let launch = Some(operation::Tasks { tasks });
        operations.push(wire::Operation { launch, ..operation::Kind::Launch.operation() });
    }
    operations
}
