//! A claim keeps room for one step, from the decision to preempt until the step starts.

use std::collections::BTreeMap;

use gpujob_core::model::amounts::Amounts;
use gpujob_core::model::ids::{AgentId, JobUid, StepKey};
use gpujob_core::model::time::{Moment, Uptime};

#[derive(Default)]
pub struct Claims {
    /// An array can have several claims.
    by_step: BTreeMap<StepKey, Vec<Claim>>,
    /// The sum of all claims on each agent.
    kept: BTreeMap<AgentId, Amounts>,
}

/// Room for one task, or for one gang.
pub struct Claim {
    pub kept: BTreeMap<AgentId, Amounts>,
    pub task_count: usize,
    pub state: ClaimState,
}

pub enum ClaimState {
    /// No victim is stopped before `ripe_at`, when all have had their minimum run time. A victim is named by its job
    /// and the launch number of one of its tasks.
    Pending { ripe_at: Moment, victims: Vec<(JobUid, u64)> },
    /// The victims are being stopped. If the step has not started by `deadline`, something else has taken the room.
    Freeing { deadline: Uptime },
}

impl Claims {
    pub fn is_empty(&self) -> bool {
        self.by_step.is_empty()
    }

    pub fn steps(&self) -> Vec<StepKey> {
        self.by_step.keys().cloned().collect()
    }

    pub fn of(&self, step: &StepKey) -> &[Claim] {
        self.by_step.get(step).map_or(&[], Vec::as_slice)
    }

    pub fn is_on(&self, step: &StepKey, agent_id: &AgentId) -> bool {
        self.of(step).iter().any(|claim| claim.kept.contains_key(agent_id))
    }

    /// The room on an agent that the step must leave for other steps' claims. It is zero while the step's own victims
    /// there are being stopped, so that a pending claim cannot take the room that they free.
    pub fn kept_from(&self, step: &StepKey, agent_id: &AgentId) -> Amounts {
        let own = || self.of(step).iter().filter(|claim| claim.kept.contains_key(agent_id));
        if own().any(|claim| matches!(claim.state, ClaimState::Freeing { .. })) {
            return Amounts::default();
        }
        self.kept_on(agent_id).minus(own().map(|claim| claim.kept[agent_id]).sum())
    }

    pub fn kept_on(&self, agent_id: &AgentId) -> Amounts {
        self.kept.get(agent_id).copied().unwrap_or_default()
    }

    pub fn add(&mut self, step: &StepKey, claim: Claim) {
        for (agent_id, need) in &claim.kept {
            let kept = self.kept.entry(agent_id.clone()).or_default();
            *kept = kept.plus(*need);
        }
        self.by_step.entry(step.clone()).or_default().push(claim);
    }

    pub fn take(&mut self, step: &StepKey) -> Vec<Claim> {
        let claims = self.by_step.remove(step).unwrap_or_default();
        for claim in &claims {
            self.release(claim);
        }
        claims
    }

    /// Ends one of the step's claims, by preference a claim on the agent that the step was granted.
    pub fn granted(&mut self, step: &StepKey, agent_id: &AgentId) {
        let Some(claims) = self.by_step.get_mut(step) else { return };
        let place = claims.iter().position(|claim| claim.kept.contains_key(agent_id)).unwrap_or(claims.len() - 1);
        let claim = claims.remove(place);
        if claims.is_empty() {
            self.by_step.remove(step);
        }
        self.release(&claim);
    }

    fn release(&mut self, claim: &Claim) {
        for (agent_id, need) in &claim.kept {
            let left = self.kept.remove(agent_id).unwrap_or_default().minus(*need);
            if left != Amounts::default() {
                self.kept.insert(agent_id.clone(), left);
            }
        }
    }
}
