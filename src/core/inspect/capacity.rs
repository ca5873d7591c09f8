//! Counts which GPUs are free, who holds the others, and what waits. `gpujob capacity -o json` prints these types.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::Serialize;

use super::text::sanitize;
use crate::api::{GpuJobSpec, Group, Indexes, JobStatus, Reason, Resources, Step, StepPhase, StepStatus};
use crate::model::history::History;
use crate::model::ids::AgentId;
use crate::model::matching::{Attribute, Attributes};
use crate::model::objects::JobObject;
use crate::model::time::Moment;

#[derive(Default, Serialize)]
pub struct Capacity {
    pub models: BTreeMap<String, Gpus>,
    pub agents: Vec<Agent>,
    pub namespaces: BTreeMap<String, NamespaceUsage>,
    /// The step that has waited longest comes first.
    pub waiting: Vec<WaitingStep>,
}

/// A GPU that is neither held nor free is on an agent that takes no work.
#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
pub struct Gpus {
    pub total: u64,
    /// The GPUs that the tasks of any framework hold, not only this controller's.
    pub held: u64,
    pub free: u64,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Agent {
    #[serde(skip)]
    pub id: AgentId,
    pub address: String,
    pub model: String,
    pub takes_work: bool,
    #[serde(flatten)]
    pub quarantine: QuarantineSummary,
    #[serde(flatten)]
    pub gpus: Gpus,
}

/// It is empty for an agent that is not quarantined.
#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QuarantineSummary {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quarantined_until: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quarantine_cause: Option<String>,
    /// The namespaces that are kept off the agent, unless all are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quarantined_for: Option<Vec<String>>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NamespaceUsage {
    /// The GPUs that the namespace's jobs hold.
    pub held: u64,
    pub running_jobs: u64,
    /// The GPUs that the namespace's jobs wait for.
    pub wanted: u64,
    pub waiting_jobs: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct WaitingStep {
    pub namespace: String,
    pub job: String,
    pub step: String,
    pub gpus: u64,
    pub seconds: u64,
    pub reason: String,
}

impl Gpus {
    pub fn of_agent(total: u64, held: u64, takes_work: bool) -> Self {
        let free = if takes_work { total.saturating_sub(held) } else { 0 };
        Self { total, held, free }
    }
}

impl QuarantineSummary {
    /// Of several quarantines, those for all namespaces come first, and then the one that ends last.
    pub fn new(agent_id: &AgentId, history: &History, now: Moment) -> Self {
        let of_gpus = || history.gpu_quarantines.iter().filter(|one| one.agent_id == *agent_id && one.until() > now);
        let foremost = of_gpus().max_by_key(|one| (one.is_for_all, one.until));
        let of_agent = history.quarantines.get(agent_id).filter(|one| one.until() > now);
        let for_all = |until: Moment, cause: &str| Self {
            quarantined_until: Some(until.stamp()),
            quarantine_cause: Some(sanitize(cause)),
            quarantined_for: None,
        };
        match (foremost, of_agent) {
            (None, None) => Self::default(),
            (None, Some(of_agent)) => for_all(of_agent.until(), "it failed work that succeeds elsewhere"),
            (Some(foremost), Some(of_agent)) => for_all(foremost.until().max(of_agent.until()), &foremost.cause),
            (Some(foremost), None) if foremost.is_for_all => for_all(foremost.until(), &foremost.cause),
            (Some(foremost), None) => Self {
                quarantined_for: Some(of_gpus().map(|one| sanitize(&one.namespace)).collect()),
                ..for_all(foremost.until(), &foremost.cause)
            },
        }
    }

    pub fn is_for_all(&self) -> bool {
        self.quarantined_until.is_some() && self.quarantined_for.is_none()
    }
}

pub fn gpu_model(attributes: &Attributes, model_attribute: &str) -> String {
    match attributes.get(model_attribute) {
        Some(Attribute::Values(values)) => sanitize(&values.join(",")),
        _ => "unknown".into(),
    }
}

impl Capacity {
    pub fn new(agents: Vec<Agent>, jobs: &[JobObject], now: Moment) -> Self {
        let mut capacity = Self::default();
        for agent in agents {
            capacity.add_agent(agent);
        }
        for job in jobs {
            capacity.add_job(job, now);
        }
        capacity.waiting.sort_by_key(|waiting| Reverse(waiting.seconds));
        capacity
    }

    fn add_agent(&mut self, agent: Agent) {
        let of_model = self.models.entry(agent.model.clone()).or_default();
        of_model.total += agent.gpus.total;
        of_model.held += agent.gpus.held;
        of_model.free += agent.gpus.free;
        self.agents.push(agent);
    }

    fn add_job(&mut self, job: &JobObject, now: Moment) {
        let Ok(status) = &job.status else { return };
        if status.is_finished() {
            return;
        }
        let usage = self.namespaces.entry(job.job.namespace.clone()).or_default();
        usage.held += u64::from(status.gpus);
        if status.live_tasks().next().is_some() {
            usage.running_jobs += 1;
        }
        let waiting = waiting_steps(job, status, now);
        if !waiting.is_empty() {
            usage.wanted += waiting.iter().map(|step| step.gpus).sum::<u64>();
            usage.waiting_jobs += 1;
            self.waiting.extend(waiting);
        }
    }
}

pub fn waiting_steps(job: &JobObject, status: &JobStatus, now: Moment) -> Vec<WaitingStep> {
    let mut ready: Vec<&StepStatus> = status.steps_under_way().collect();
    if ready.is_empty() {
        ready.extend(status.first_unfinished_step());
    }
    ready.iter().filter_map(|step| waiting_step(job, status, step, now)).collect()
}

/// Returns `None` unless the step has tasks still to launch.
fn waiting_step(job: &JobObject, status: &JobStatus, step: &StepStatus, now: Moment) -> Option<WaitingStep> {
    let spec = job.spec.as_ref().ok()?;
    let step_spec = spec.steps.iter().find(|step_spec| step_spec.name == step.name)?;
    let tasks = tasks_to_launch(step_spec, step, status);
    if tasks == 0 || spec.suspend == Some(true) {
        return None;
    }
    let reason = match &step.reason {
        Some(reason @ Reason::WaitingForJob) => reason,
        Some(reason) if step.phase == StepPhase::Pending && step.live_task().is_none() => reason,
        _ => &Reason::Queued,
    };
    Some(WaitingStep {
        namespace: job.job.namespace.clone(),
        job: job.job.name.clone(),
        step: sanitize(&step.name),
        gpus: gpus_wanted(spec, step_spec, tasks),
        seconds: step.queued_time.as_ref().map_or(0, |queued| now.since(Moment::from(queued)).as_secs()),
        reason: sanitize(&reason.to_string()),
    })
}

fn tasks_to_launch(step_spec: &Step, step: &StepStatus, status: &JobStatus) -> u32 {
    let live_tasks = step.tasks.iter().filter(|task| task.is_live()).count() as u32;
    if let Some(array) = &step_spec.array
        && let Some(size) = step.array_size
    {
        let mut open = Indexes::below(size).without(&step.completed_indexes).without(&step.failed_indexes);
        for need in step_spec.needs.iter().flatten().filter(|need| need.is_per_index()) {
            let is_source = |other: &&StepStatus| other.name == need.step() && other.phase != StepPhase::Skipped;
            if let Some(source) = status.steps.iter().find(is_source) {
                open = open.within(&source.completed_indexes);
            }
        }
        return open.count().min(array.parallelism()).saturating_sub(live_tasks + step.tasks_to_save().count() as u32);
    }
    if step.has_tasks_under_way() { 0 } else { step_spec.gang_size().unwrap_or(1) }
}

fn gpus_wanted(spec: &GpuJobSpec, step_spec: &Step, tasks: u32) -> u64 {
    let gpus_in = |resources: &Option<Resources>| resources.as_ref()?.gpu.map(u64::from);
    let default = spec.defaults.as_ref().and_then(|defaults| gpus_in(&defaults.resources));
    let per_task = gpus_in(&step_spec.settings.resources).or(default).unwrap_or(0);
    let of_group = |group: &Group| gpus_in(&group.resources).unwrap_or(per_task) * u64::from(group.count());
    match &step_spec.groups {
        Some(groups) => groups.iter().map(of_group).fold(0, u64::saturating_add),
        None => per_task * u64::from(tasks),
    }
}
