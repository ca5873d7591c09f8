//! The agents, the queue and past use.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::dashboard::{Dashboard, Visible};
use super::problem::Problem;
use gpujob_client::reports::{Surroundings, gpu_agents};
use gpujob_core::inspect::capacity::Agent;
use gpujob_core::inspect::holders::{self, Holders};
use gpujob_core::inspect::queue::Queue;
use gpujob_core::inspect::usage::Usage;
use gpujob_core::model::history::{History, day_of};
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::time::hours;

const USAGE_DAYS: u32 = 30;
const MAX_QUEUE_ROWS: usize = 50;
/// The cluster's data is cached at least this long, so that many open pages do not load the master.
const SHORTEST_REUSE: Duration = Duration::from_secs(3);
/// A slow forecast is cached for longer, so that a deep queue does not keep a core busy.
const REUSE_FOR_EACH_SECOND_OF_WORK: u32 = 4;

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub struct ClusterPage {
    /// `None` if the master cannot be asked.
    agents: Option<Vec<AgentCard>>,
    queue: Queue,
    running_steps: usize,
    waiting_steps: usize,
    usage: Usage,
    usage_days: u32,
    only_namespace: Option<String>,
    problems: Vec<String>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct AgentCard {
    #[serde(flatten)]
    agent: Agent,
    #[serde(flatten)]
    holders: Holders,
}

#[derive(Deserialize)]
pub struct Scope {
    /// Used only for a user who may not list the whole cluster.
    #[serde(default)]
    namespace: String,
}

pub struct Recent {
    page: ClusterPage,
    namespace: String,
    good_until: Instant,
}

type Shared = State<(Arc<Dashboard>, Arc<Mutex<Option<Recent>>>)>;

pub async fn show(State((dashboard, recent)): Shared, Query(scope): Query<Scope>) -> Result<Response, Problem> {
    let mut recent = recent.lock().await;
    let Recent { page, .. } = match &mut *recent {
        Some(recent) if recent.namespace == scope.namespace && Instant::now() < recent.good_until => recent,
        outdated => outdated.insert(read(&dashboard, scope.namespace).await?),
    };
    Ok(Json(&*page).into_response())
}

async fn read(dashboard: &Dashboard, namespace: String) -> Result<Recent, Problem> {
    let kubernetes = &dashboard.installation.kubernetes;
    let unfinished = |jobs: Vec<&JobObject>| Vec::from_iter(jobs.into_iter().filter(|job| !job.has_ended()).cloned());
    let Visible { result: jobs, only_namespace } = dashboard.jobs.read(kubernetes, &namespace, unfinished).await?;
    let installation = dashboard.installation.in_namespace(only_namespace.as_ref().unwrap_or(&kubernetes.namespace));
    let surroundings = Surroundings::read(&installation, only_namespace.is_none()).await;
    let mut problems = surroundings.problems.clone();
    let agents = match agent_cards(dashboard, &jobs, &surroundings.history).await {
        Ok(agents) => Some(agents),
        Err(error) => {
            problems.push(format!("The agents are not known: {error:#}"));
            None
        }
    };
    problems.dedup();

    let now = gpujob_edges::clock::wall();
    let usage = Usage::new(&surroundings.history, day_of(now - hours(24 * (USAGE_DAYS - 1))), None);
    let start = Instant::now();
    let forecast = tokio::task::spawn_blocking(move || surroundings.queue(&jobs, now));
    let mut queue = forecast.await.map_err(anyhow::Error::from)?;
    let (running_steps, waiting_steps) = (queue.running.len(), queue.waiting.len());
    queue.running.truncate(MAX_QUEUE_ROWS);
    queue.waiting.truncate(MAX_QUEUE_ROWS);
    let reuse = SHORTEST_REUSE.max(start.elapsed() * REUSE_FOR_EACH_SECOND_OF_WORK);
    let page = ClusterPage {
        agents,
        queue,
        running_steps,
        waiting_steps,
        usage,
        usage_days: USAGE_DAYS,
        only_namespace,
        problems,
    };
    Ok(Recent { page, namespace, good_until: Instant::now() + reuse })
}

async fn agent_cards(dashboard: &Dashboard, jobs: &[JobObject], history: &History) -> anyhow::Result<Vec<AgentCard>> {
    let operator = dashboard.installation.operator().await?;
    let mut agents = gpu_agents(&operator.agents().await?, history, &dashboard.model_attribute);
    agents.sort_by(|one, other| one.address.cmp(&other.address));
    let mut holders = holders::by_agent(jobs);
    Ok(agents
        .into_iter()
        .map(|agent| AgentCard { holders: holders.remove(&agent.id).unwrap_or_default(), agent })
        .collect())
}
