//! The environment variables that differ between the tasks of one step.

use std::collections::BTreeMap;

use crate::interface::Grant;
use gpujob_core::model::amounts::PORTS;
use gpujob_core::model::gpu::GpuVendor;
use gpujob_core::model::ids::host_and_port;
use gpujob_core::plan::variables::{of_port, suffix};
use gpujob_core::plan::{GangPlan, StepPlan};

type Variables = Vec<(String, String)>;

fn items_of<'a>(grant: &'a Grant, resource: &'a str) -> impl Iterator<Item = &'a str> {
    let pieces = grant.custom_pieces.iter().filter(move |piece| piece.name == resource);
    pieces.flat_map(|piece| &piece.items).map(String::as_str)
}

/// `plan` is the task's own, which in a gang is that of its group.
pub fn named_ports<'a>(plan: &'a StepPlan, grant: &Grant) -> BTreeMap<&'a str, u16> {
    let numbers = items_of(grant, PORTS).filter_map(|port| port.parse().ok());
    plan.ports().iter().map(String::as_str).zip(numbers).collect()
}

/// The port at which a gang's other members reach this member. It comes after the named ports.
fn member_port(grant: &Grant) -> &str {
    items_of(grant, PORTS).last().unwrap_or_default()
}

/// The variables that tell every member about the others. `grants` are in rank order.
pub fn of_gang(gang: &GangPlan, grants: &[Grant]) -> Variables {
    let mut variables = Vec::new();
    if let (true, Some(first)) = (gang.is_of_nodes(), grants.first()) {
        let hosts: Vec<&str> = grants.iter().map(|grant| grant.host.as_str()).collect();
        variables.push(("NNODES".into(), hosts.len().to_string()));
        variables.push(("MASTER_ADDR".into(), first.host.clone()));
        variables.push(("MASTER_PORT".into(), member_port(first).into()));
        variables.push(("GPUJOB_HOSTS".into(), hosts.join(",")));
    }
    let mut addresses = grants.iter().map(|grant| host_and_port(&grant.host, member_port(grant)));
    for group in &gang.groups {
        let own: Vec<String> = addresses.by_ref().take(group.count as usize).collect();
        if let Some(name) = &group.name {
            variables.push((format!("GPUJOB_GROUP_{}", suffix(name)), own.join(",")));
        }
    }
    variables
}

pub fn of_task(step: &StepPlan, index: Option<u32>, grant: &Grant) -> Variables {
    let mut variables = Vec::new();
    let mut set = |name: &str, value: String| variables.push((name.to_owned(), value));
    if let (Some(array), Some(index)) = (step.array(), index) {
        set("GPUJOB_INDEX", index.to_string());
        if let Some(value) = array.values.get(index as usize) {
            set("GPUJOB_VALUE", value.clone());
        }
    }
    if let Some(place) = step.place_of(index) {
        set("GPUJOB_PORT", member_port(grant).into());
        if let Some(name) = &place.group.name {
            set("GPUJOB_GROUP", name.clone());
            set("GPUJOB_GROUP_RANK", place.rank_in_group.to_string());
        } else {
            set("NODE_RANK", place.rank_in_group.to_string());
        }
    }
    let plan = step.plan_of_task(index);
    for (name, port) in named_ports(plan, grant) {
        set(&of_port(name), port.to_string());
    }
    if step.gang().is_some() || !plan.ports().is_empty() {
        set("GPUJOB_HOST", grant.host.clone());
    }
    for name in plan.shape.custom.keys().filter(|name| *name != PORTS) {
        let items = items_of(grant, name).collect::<Vec<_>>().join(",");
        if !items.is_empty() {
            set(&format!("GPUJOB_RESOURCE_{}", suffix(name)), items);
        }
    }
    if let Some(devices) = &grant.devices {
        let list = devices.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        // An AMD GPU gets only ROCm's list. HIP applies CUDA's list on top of that, and would find no GPU but number 0.
        // If the agent names no vendor, the executor drops the wrong list.
        if grant.gpu_vendor != Some(GpuVendor::Amd) {
            set("CUDA_VISIBLE_DEVICES", list.clone());
            // `nvidia-smi` counts in this order, and must measure the GPUs that the task uses.
            set("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into());
        }
        if grant.gpu_vendor != Some(GpuVendor::Nvidia) {
            set("ROCR_VISIBLE_DEVICES", list);
        }
    }
    variables
}
