//! Decodes the master's list of agents.

use super::attributes;
use super::resources::{decode_custom_piece, decode_piece, is_open_to};
use super::volumes::decode_volume;
use super::wire::master_reply::Agent;
use super::wire::{MasterReply, Resource};
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::amounts::{Capacity, Gpus};
use gpujob_core::model::offer::{sum_custom, sum_pieces};

/// Returns one report for each role, on each agent that is connected or has been drained.
pub fn reports(reply: MasterReply, roles: &[String]) -> Vec<AgentReport> {
    let mut reports = Vec::new();
    for agent in &reply.agents.unwrap_or_default().agents {
        if agent.active || agent.deactivated() {
            reports.extend(roles.iter().map(|role| report(agent, role)));
        }
    }
    reports
}

fn report(agent: &Agent, role: &str) -> AgentReport {
    let total = capacity(&agent.total, role);
    let allocated = capacity(&agent.allocated, role);
    let volumes = open_to(&agent.total, role).filter_map(decode_volume);
    AgentReport {
        agent_id: agent.info.id.clone().unwrap_or_default().value.into(),
        role: role.to_owned(),
        is_drained: agent.deactivated(),
        free: remaining(&total, &allocated),
        total,
        installed_gpus: gpus_in(&agent.total),
        attributes: attributes::decode(&agent.info.attributes, &agent.info.hostname),
        volumes: volumes.map(|volume| volume.id).collect(),
    }
}

fn open_to<'a>(resources: &'a [Resource], role: &str) -> impl Iterator<Item = &'a Resource> {
    resources.iter().filter(move |resource| is_open_to(resource, role))
}

fn capacity(resources: &[Resource], role: &str) -> Capacity {
    let pieces: Vec<_> = open_to(resources, role).filter_map(decode_piece).collect();
    let custom_pieces: Vec<_> = open_to(resources, role).filter_map(decode_custom_piece).collect();
    Capacity { amounts: sum_pieces(&pieces), custom: sum_custom(&custom_pieces) }
}

fn remaining(total: &Capacity, allocated: &Capacity) -> Capacity {
    let mut custom = total.custom.clone();
    for (name, amount) in &mut custom {
        *amount = amount.saturating_sub(allocated.custom(name));
    }
    Capacity { amounts: total.amounts.minus(allocated.amounts), custom }
}

pub fn gpus_in<'a>(resources: impl IntoIterator<Item = &'a Resource>) -> Gpus {
    let pieces: Vec<_> = resources.into_iter().filter_map(decode_piece).collect();
    sum_pieces(&pieces).gpus()
}
