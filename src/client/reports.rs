//! Gathers what the reports in `inspect` need beyond the jobs: plans, quotas, agents and past use.

use super::connect::Installation;
use gpujob_core::api::JobStatus;
use gpujob_core::inspect::capacity::{Agent, Gpus, QuarantineSummary, gpu_model};
use gpujob_core::inspect::queue::Queue;
use gpujob_core::inspect::report::Report;
use gpujob_core::inspect::text::sanitize;
use gpujob_core::model::agent::AgentReport;
use gpujob_core::model::forecast::Snapshot;
use gpujob_core::model::history::History;
use gpujob_core::model::objects::{JobObject, QuotaObject};
use gpujob_core::model::time::Moment;
use gpujob_core::plan::policy::Policy;
use gpujob_core::plan::{Plan, binding};
use gpujob_edges::kubernetes::reads;
use gpujob_edges::mesos::operator::AgentFacts;
use gpujob_engine::forecast::forecast;

pub fn report_with_values(job: &JobObject) -> Report {
    let mut report = Report::new(job, gpujob_edges::clock::wall());
    if let (Ok(spec), Ok(status)) = (&job.spec, &job.status)
        && status.observed_generation == job.generation
        && status.steps.iter().any(|step| step.values_hash.is_some())
        && let Ok(plan) = Plan::new(spec, &job.job, &Policy::unlimited())
    {
        add_values(&mut report, &plan, status);
    }
    report
}

/// Recomputes each array's values, and adds them only if they match the digest in status.
fn add_values(report: &mut Report, plan: &Plan, status: &JobStatus) {
    for (position, (step_plan, step)) in plan.steps.iter().zip(&status.steps).enumerate() {
        if step.values_hash.is_none() {
            continue;
        }
        // If the step's inputs are not known yet, the values that its spec lists are used.
        let bound = binding::bind(step_plan, &status.steps, None).ok();
        if let Some(array) = bound.as_ref().unwrap_or(step_plan).array()
            && array.values_hash(array.size) == step.values_hash
        {
            report.add_values(position, step, &array.values);
        }
    }
}

pub fn gpu_agents(agents: &[AgentFacts], history: &History, model_attribute: &str) -> Vec<Agent> {
    let now = gpujob_edges::clock::wall();
    let describe = |agent: &AgentFacts| {
        let quarantine = QuarantineSummary::new(&agent.id, history, now);
        Agent {
            id: agent.id.clone(),
            address: sanitize(&agent.address),
            model: gpu_model(&agent.attributes, model_attribute),
            takes_work: agent.takes_work,
            gpus: Gpus::of_agent(agent.gpus, agent.gpus_held, agent.takes_work && !quarantine.is_for_all()),
            quarantine,
        }
    };
    agents.iter().map(describe).filter(|agent| agent.gpus.total > 0 || agent.quarantine.is_for_all()).collect()
}

/// What the queue's order and its expected starts depend on, besides the jobs.
pub struct Surroundings {
    quotas: Vec<QuotaObject>,
    agents: Option<Vec<AgentReport>>,
    pub history: History,
    /// A message for each part that could not be read.
    pub problems: Vec<String>,
}

impl Surroundings {
    pub async fn read(installation: &Installation, sees_all_jobs: bool) -> Self {
        let kubernetes = &installation.kubernetes;
        let mut surroundings =
            Self { quotas: Vec::new(), agents: None, history: History::default(), problems: Vec::new() };
        let problems = &mut surroundings.problems;
        let scope = if sees_all_jobs { None } else { Some(kubernetes.namespace.as_str()) };
        match reads::quotas(kubernetes.client.clone(), scope).await {
            Ok(quotas) => surroundings.quotas = quotas,
            Err(error) => problems.push(format!("The order may be wrong, since the GpuQuotas cannot be read: {error}")),
        }
        match installation.history().await {
            Ok(history) => surroundings.history = history,
            Err(error) => problems.push(format!("The order may be wrong, since past use is not known: {error:#}")),
        }
        if sees_all_jobs {
            match list_agents(installation).await {
                Ok(agents) => surroundings.agents = Some(agents),
                Err(error) => problems.push(format!("The agents are not known: {error:#}")),
            }
        }
        surroundings
    }

    /// Takes seconds if the queue is deep.
    pub fn queue(self, jobs: &[JobObject], now: Moment) -> Queue {
        let Self { quotas, agents, history, .. } = self;
        let expectations = forecast(Snapshot { now, jobs: jobs.iter().collect(), quotas, agents, history: &history });
        Queue::new(jobs, &expectations, now)
    }
}

async fn list_agents(installation: &Installation) -> anyhow::Result<Vec<AgentReport>> {
    let operator = installation.operator().await?;
    let name = &installation.mesos.framework_name;
    let frameworks = operator.frameworks().await?;
    let own =
        frameworks.into_iter().filter(|framework| framework.name == *name).max_by_key(|framework| framework.connected);
    let framework = own.ok_or_else(|| anyhow::anyhow!("Mesos has no framework {name}; set --framework-name"))?;
    Ok(operator.agent_reports(&framework.roles).await?)
}
