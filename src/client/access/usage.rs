//! What a job's live tasks use.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use super::context::{Access, JobName, check_own_task, status_of};
use super::error::{AccessResult, ErrorKind, explain};
use super::live_gpus;
use super::protocol::TaskUsage;
use super::sample_cache::TaskSamples;
use gpujob_core::api::{TaskRecord, TaskState};
use gpujob_core::model::ids::AgentId;
use gpujob_core::model::objects::JobObject;
use gpujob_edges::mesos::containers::Sample;
use gpujob_edges::mesos::sandbox::gpus::{self, GpusFile};

const AGENTS_AT_ONCE: usize = 64;
const READS_AT_ONCE_PER_AGENT: usize = 4;
/// The time for all reads on one agent. A step can slow its read down, by filling the folder that is listed.
const TIME_FOR_READS: Duration = Duration::from_secs(5);

impl Access {
    pub async fn usage(&self, name: &JobName) -> AccessResult<Vec<TaskUsage>> {
        let job = self.existing_job(name).await?;
        let mut by_agent = BTreeMap::<&AgentId, Vec<&TaskRecord>>::new();
        let mut usage = Vec::new();
        for task in status_of(&job)?.live_tasks() {
            match check_own_task(&job, task) {
                Ok(()) => by_agent.entry(&task.agent_id).or_default().push(task),
                Err(error) => {
                    let gpus_file = (task.gpus > 0).then(|| Err(error.clone()));
                    usage.push(describe(&job, task, Err(error), gpus_file));
                }
            }
        }
        let requests: Vec<_> = by_agent.values().map(|tasks| self.usage_on_agent(&job, tasks)).collect();
        usage.extend(stream::iter(requests).buffer_unordered(AGENTS_AT_ONCE).concat().await);
        usage.sort_by_key(|task| (task.label.index, task.label.launch));
        Ok(usage)
    }

    /// `tasks` must not be empty, and all must be the job's own and on one agent.
    async fn usage_on_agent(&self, job: &JobObject, tasks: &[&TaskRecord]) -> Vec<TaskUsage> {
        let sample = async {
            let address = self.sandbox_of(job, tasks[0]).await?.agent_address;
            self.samples.samples_of(&address, tasks).await
        };
        let (samples, gpus_files) = tokio::join!(sample, self.read_gpus_files(job, tasks));
        let mut usage = Vec::new();
        for (position, (task, gpus_file)) in tasks.iter().zip(gpus_files).enumerate() {
            let samples = samples.as_ref().map(|all| all[position]).map_err(Clone::clone);
            usage.push(describe(job, task, samples, gpus_file));
        }
        usage
    }

    /// Gives an entry for each task, which is `None` if the task has no GPUs or has not started.
    async fn read_gpus_files(&self, job: &JobObject, tasks: &[&TaskRecord]) -> Vec<Option<AccessResult<GpusFile>>> {
        let deadline = Instant::now() + TIME_FOR_READS;
        let reads: Vec<_> = tasks.iter().map(|task| self.read_gpus_file(job, task, deadline)).collect();
        stream::iter(reads).buffered(READS_AT_ONCE_PER_AGENT).collect().await
    }

    async fn read_gpus_file(
        &self,
        job: &JobObject,
        task: &TaskRecord,
        deadline: Instant,
    ) -> Option<AccessResult<GpusFile>> {
        if task.gpus == 0 || task.state == TaskState::Launching {
            return None;
        }
        let read = async {
            let sandbox = self.sandbox_of(job, task).await?;
            gpus::read(&sandbox).await.map_err(explain(&sandbox))
        };
        let too_slow = |_| Err(ErrorKind::Unreachable.error("the agent has not answered in time"));
        Some(timeout_at(deadline, read).await.unwrap_or_else(too_slow))
    }
}

fn describe(
    job: &JobObject,
    task: &TaskRecord,
    samples: AccessResult<TaskSamples>,
    gpus_file: Option<AccessResult<GpusFile>>,
) -> TaskUsage {
    let TaskSamples { earlier, later } = samples.as_ref().copied().unwrap_or_default();
    let used_memory_mib = later.and_then(|sample| sample.resident_mib);
    let problem = match samples {
        Err(error) => Some(error.message),
        Ok(_) if used_memory_mib.is_none() && later.is_some() => {
            Some("its agent has neither the isolator cgroups/mem nor posix/mem".into())
        }
        Ok(_) => None,
    };
    let gpu = match gpus_file {
        Some(Ok(file)) => Some(live_gpus::of_file(file, task.gpus, later.map(|sample| sample.time))),
        Some(Err(error)) => Some(live_gpus::unknown(&error.message)),
        None if task.gpus > 0 => Some(live_gpus::unknown("the task has not started yet")),
        None => None,
    };
    TaskUsage {
        job: job.job.name.clone(),
        label: task.into(),
        gpus: task.gpus,
        cpu_millis: task.cpu_millis,
        used_cpu_millis: earlier.zip(later).and_then(|(earlier, later)| cpu_millis(&earlier, &later)),
        memory_mib: task.memory_mib,
        used_memory_mib,
        peak_memory_mib: task.peak_memory_mib.max(used_memory_mib),
        problem,
        gpu,
    }
}

/// The cast turns a negative rate into 0. Without cgroups, total CPU time falls when a process ends.
fn cpu_millis(earlier: &Sample, later: &Sample) -> Option<u64> {
    let rate = (later.cpu_seconds? - earlier.cpu_seconds?) / (later.time - earlier.time);
    rate.is_finite().then_some((rate * 1000.0) as u64)
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use axum::extract::Path;
    use axum::routing::{get, post};
    use axum::{Json, Router};
    use http::StatusCode;
    use serde_json::{Value, json};
    use tokio::net::TcpListener;

    use super::*;
    use crate::access::Settings;
    use crate::access::sample_cache::SampleCache;
    use gpujob_edges::mesos::http::{Credentials, Http};

    /// As many requests as the server admits for one namespace.
    const JOBS_AT_ONCE: usize = 16;

    /// The job called `N` has one task, which uses N MiB. The agent runs the jobs from 1 to `job_count`.
    #[derive(Default)]
    struct Agent {
        job_count: u8,
        is_broken: bool,
        requests: u32,
    }

    impl Agent {
        fn containers(&mut self) -> Result<Vec<u8>, StatusCode> {
            self.requests += 1;
            if self.is_broken {
                return Err(StatusCode::UNAUTHORIZED);
            }
            let container = |job: u8| {
                let seconds = f64::from(self.requests).to_le_bytes();
                let resident_bytes = varint(usize::from(job) << 20);
                let statistics = [&[0x09], &seconds[..], &[0x11], &seconds, &[0x28], &resident_bytes].concat();
                field(1, &[field(2, &field(1, format!("uid-{job}.a.1").as_bytes())), field(6, &statistics)].concat())
            };
            Ok(field(10, &Vec::from_iter((1..=self.job_count).flat_map(container))))
        }
    }

    fn varint(number: usize) -> Vec<u8> {
        if number < 128 { vec![number as u8] } else { [vec![number as u8 | 128], varint(number >> 7)].concat() }
    }

    fn field(number: u8, content: &[u8]) -> Vec<u8> {
        [&[number << 3 | 2], &varint(content.len())[..], content].concat()
    }

    /// The status of a job in the namespace `forger` also names the task of job 1.
    fn job(namespace: &str, name: &str, agent_address: &str) -> Value {
        let task = |job| json!({"id": format!("uid-{job}.a.1"), "state": "Running", "agentAddress": agent_address});
        let tasks = if namespace == "forger" { vec![task(name), task("1")] } else { vec![task(name)] };
        json!({"metadata": {"namespace": namespace, "name": name, "uid": format!("uid-{name}")},
            "spec": {"steps": []}, "status": {"steps": [{"name": "a", "tasks": tasks}]}})
    }

    /// One listener plays both the API server and the agent.
    async fn cluster(agent: Agent) -> (Access, Arc<Mutex<Agent>>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let agent = Arc::new(Mutex::new(agent));
        let served_agent = agent.clone();
        let get_job = move |Path((_, _, namespace, name)): Path<(String, String, String, String)>| async move {
            Json(job(&namespace, &name, &address.to_string()))
        };
        let router = Router::new()
            .route("/apis/{group}/{version}/namespaces/{namespace}/gpujobs/{name}", get(get_job))
            .route("/api/v1", post(move || async move { served_agent.lock().unwrap().containers() }));
        tokio::spawn(axum::serve(listener, router).into_future());
        let settings = Settings {
            client: kube::Config::new(format!("http://{address}").parse().unwrap()).try_into().unwrap(),
            agent_http: Http::new(None, Credentials::default()).unwrap(),
            agent_scheme: "http",
            directory: Err("no master".into()),
            checks_agents: false,
            store: None,
        };
        // Samples never expire here, so that the counts of requests do not depend on the machine's speed.
        let samples = SampleCache::new(settings.agent_http.clone(), "http", Duration::MAX);
        let mut access = Access::new(settings);
        access.samples = samples;
        (access, agent)
    }

    async fn usage(access: &Access, namespace: &str, job: u8) -> Vec<TaskUsage> {
        access.usage(&JobName { namespace: namespace.into(), name: job.to_string() }).await.unwrap()
    }

    async fn usage_of_jobs(access: &Access, count: u8) -> Vec<TaskUsage> {
        let namespace = |job| if job % 2 == 0 { "even" } else { "odd" };
        stream::iter(1..=count).map(|job| usage(access, namespace(job), job)).buffered(JOBS_AT_ONCE).concat().await
    }

    #[tokio::test]
    async fn the_jobs_on_an_agent_share_two_samples_and_each_gets_only_its_own_figures() {
        let (access, agent) = cluster(Agent { job_count: 60, ..Agent::default() }).await;
        let tasks = usage_of_jobs(&access, 60).await;
        assert!(tasks.iter().map(|task| task.used_memory_mib).eq((1..=60).map(Some)));
        assert_eq!(agent.lock().unwrap().requests, 2);
        assert!(tasks.iter().all(|task| task.used_cpu_millis == Some(1000)));
    }

    #[tokio::test]
    async fn the_jobs_on_an_agent_share_its_failure() {
        let (access, agent) = cluster(Agent { is_broken: true, ..Agent::default() }).await;
        let tasks = usage_of_jobs(&access, 60).await;
        assert!(tasks.iter().all(|task| task.problem.as_ref().unwrap().contains("wants credentials")));
        assert_eq!(agent.lock().unwrap().requests, 1);
    }

    #[tokio::test]
    async fn a_task_that_has_started_since_the_last_samples_gets_new_ones() {
        let (access, agent) = cluster(Agent { job_count: 1, ..Agent::default() }).await;
        usage(&access, "odd", 1).await;
        agent.lock().unwrap().job_count = 2;
        assert_eq!(usage(&access, "even", 2).await[0].used_memory_mib, Some(2));
        assert_eq!(agent.lock().unwrap().requests, 4);
    }

    #[tokio::test]
    async fn a_status_that_names_another_jobs_task_gets_none_of_its_figures() {
        let (access, _) = cluster(Agent { job_count: 2, ..Agent::default() }).await;
        let mut tasks = usage(&access, "forger", 2).await;
        tasks.sort_by_key(|task| task.problem.is_some());
        assert_eq!(Vec::from_iter(tasks.iter().map(|task| task.used_memory_mib)), [Some(2), None]);
        assert_eq!(tasks[1].used_cpu_millis, None);
        assert_eq!(tasks[1].problem.as_deref(), Some("the job's status names a task of another job"));
    }
}
