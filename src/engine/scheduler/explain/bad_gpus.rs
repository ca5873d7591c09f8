//! Names the quarantined GPUs that a step waits for.

use crate::interface::Wait;
use crate::scheduler::gang_layout::first_fit;
use crate::scheduler::state::Fleet;
use gpujob_core::api::Reason;
use gpujob_core::model::agent::Agent;
use gpujob_core::model::demand::Demand;
use gpujob_core::model::history::GpuQuarantine;

/// Gives `None` unless the quarantined agents are the only ones that fit the demand, or the only ones with room for it.
pub fn diagnose(fleet: &Fleet, demand: &Demand) -> Option<Wait> {
    let mut closed: Vec<&GpuQuarantine> = Vec::new();
    for agent_id in fleet.bad_gpus.agents() {
        if fleet.roles_of(agent_id).any(|agent| demand.could_run_on(agent)) && fleet.shuns(agent_id, demand) {
            closed.extend(fleet.bad_gpus.concerning(agent_id, demand));
        }
    }
    let first_to_end = closed.iter().min_by_key(|quarantine| quarantine.until)?;
    // `closed` is in the order of the agents' ids.
    let is_open = |agent_id| closed.binary_search_by_key(&agent_id, |quarantine| &quarantine.agent_id).is_err();
    let needs_closed_agents = |test: fn(&Agent, &Demand) -> bool| {
        let open = fleet.entries().filter(|(agent_id, _)| is_open(*agent_id));
        first_fit(demand, open, |(_, agent), part| test(agent, part)).is_err() && fleet.can_take(demand, test).is_ok()
    };
    let others = if needs_closed_agents(|agent, part| part.could_run_on(agent)) {
        "it cannot run on the other agents alone"
    } else if needs_closed_agents(|agent, part| part.required_free().fits_in(&agent.free) && part.could_run_on(agent)) {
        "the other agents are busy"
    } else {
        return None;
    };
    let more = if closed.len() > 1 { format!(", as are those of {} more", closed.len() - 1) } else { String::new() };
    let detail = format!(
        "waits: the GPUs of agent {} are quarantined until {} ({}){more}, and {others}",
        first_to_end.host,
        first_to_end.until().stamp().0,
        first_to_end.cause
    );
    Some(Wait::new(Reason::HeldBack, detail))
}
