//! Which steps hold each agent's GPUs, and which step each agent is reserved for.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::text::sanitize;
use crate::model::ids::AgentId;
use crate::model::objects::JobObject;

#[derive(PartialEq, Serialize, JsonSchema)]
pub struct StepName {
    namespace: String,
    job: String,
    step: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Holder {
    #[serde(flatten)]
    name: StepName,
    gpus: u64,
}

#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Holders {
    holders: Vec<Holder>,
    reserved_for: Option<StepName>,
}

pub fn by_agent(jobs: &[JobObject]) -> BTreeMap<AgentId, Holders> {
    let mut agents = BTreeMap::<AgentId, Holders>::new();
    for job in jobs {
        let Ok(status) = &job.status else { continue };
        let name_of = |step: &str| StepName {
            namespace: job.job.namespace.clone(),
            job: job.job.name.clone(),
            step: sanitize(step),
        };
        for task in status.live_tasks().filter(|task| task.gpus > 0) {
            let holders = &mut agents.entry(task.agent_id.clone()).or_default().holders;
            let name = name_of(&task.step);
            match holders.iter_mut().find(|holder| holder.name == name) {
                Some(holder) => holder.gpus += u64::from(task.gpus),
                None => holders.push(Holder { name, gpus: task.gpus.into() }),
            }
        }
        for step in &status.steps {
            for agent_id in &step.reserved_agents {
                agents.entry(agent_id.clone()).or_default().reserved_for = Some(name_of(&step.name));
            }
        }
    }
    agents
}
