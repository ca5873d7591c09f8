//! Carries out the engine's effects.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, stream};
use kube::{Client, Resource};
use serde_json::{Value, json};
use tokio::sync::mpsc::Sender;

use super::context::Controller;
use super::inbox::Subscription;
use super::limiter::{Lane, RequestLimiter};
use super::{history, store};
use gpujob_core::api::{CronStatus, GpuCronJob, GpuJob, GpuQuota, GpuService, QuotaStatus, ServiceStatus};
use gpujob_core::engine_io::{Call, Change, Effect, Input, Notice, OutputsFound, ReadPurpose, ReferenceRead};
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::objects::Owner;
use gpujob_core::model::publication::Publication;
use gpujob_core::model::references::{ReferenceKind, ReferenceNames};
use gpujob_core::model::task::SandboxAddress;
use gpujob_edges::kubernetes::events::QueuedEvent;
use gpujob_edges::kubernetes::{ClusterError, endpoints, namespaces, reads, writer};
use gpujob_edges::mesos::master::Master;
use gpujob_edges::mesos::sandbox::{Sandbox, agent_api};
use gpujob_edges::mesos::{activity, containers, outputs};

const AGENTS_SAMPLED_AT_ONCE: usize = 16;

/// An effect that is under way. It may end with an input for the engine.
pub type InFlight<'a> = LocalBoxFuture<'a, Option<Input>>;

pub struct EffectRunner<'a> {
    controller: &'a Controller,
    limiter: &'a RequestLimiter,
    events: Sender<QueuedEvent>,
    /// The latest subscription to Mesos, which may have ended since.
    subscription: Option<Subscription>,
    /// The subjects of the background requests that have not been answered yet.
    unanswered: Rc<RefCell<BTreeSet<Subject>>>,
}

/// What makes one background request a repeat of another.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Subject {
    action: &'static str,
    namespace: String,
    object: String,
}

impl Subject {
    fn new(action: &'static str, object: &JobRef) -> Self {
        Self { action, namespace: object.namespace.clone(), object: object.uid.clone() }
    }
}

impl<'a> EffectRunner<'a> {
    pub fn new(controller: &'a Controller, limiter: &'a RequestLimiter, events: Sender<QueuedEvent>) -> Self {
        Self { controller, limiter, events, subscription: None, unanswered: Rc::default() }
    }

    pub fn use_subscription(&mut self, subscription: Subscription) {
        self.subscription = Some(subscription);
    }

    /// Returns the work that is still to be done, or `None` if the effect is complete or was dropped.
    pub fn start(&self, effect: Effect) -> Option<InFlight<'a>> {
        let controller = self.controller;
        let client = &controller.client;
        match effect {
            Effect::Call(call) => {
                self.queue_call(call);
                None
            }
            Effect::Notify { job, notice } => {
                self.queue_event(&GpuJob::kind(&()), job, notice);
                None
            }
            Effect::NotifyOwner { owner, notice } => {
                self.queue_event(&owner.kind.to_string(), owner.id, notice);
                None
            }
            Effect::Measure(measurement) => {
                controller.metrics.record(measurement);
                None
            }
            Effect::Warn(warning) => {
                tracing::warn!("{warning}");
                None
            }

            Effect::Write { job, version, change, has_launch } => {
                let lane = if has_launch { Lane::Launch } else { Lane::Status };
                self.limited(lane, job.namespace.clone(), write(client, job, version, change))
            }
            Effect::ReadReference(read) if read.name.0 == ReferenceKind::Upload => {
                Some(Box::pin(store::read_upload(controller, read)))
            }
            Effect::ReadReference(read) => {
                let lane = match read.purpose {
                    ReadPurpose::Launch => Lane::LaunchRead,
                    ReadPurpose::Check => Lane::Check,
                    ReadPurpose::Poll => Lane::Background,
                };
                self.limited(lane, read.namespace.clone(), read_reference(client, read))
            }
            Effect::Explain { job, message } => {
                self.limited(Lane::Status, job.namespace.clone(), explain(client, job, message))
            }
            Effect::ReadNamespace { namespace } => {
                self.limited(Lane::Check, namespace.clone(), read_namespace(client, namespace))
            }
            Effect::CheckOwners { namespace, uids } => {
                self.limited(Lane::Background, namespace.clone(), check_owners(client, namespace, uids))
            }

            Effect::Reread { job } => self.unless_unanswered(Subject::new("read", &job), reread(client, job)),
            Effect::ReportQuota { namespace, name, status } => {
                let subject = Subject { action: "quota", namespace: namespace.clone(), object: name.clone() };
                self.unless_unanswered(subject, report_quota(client, namespace, name, status))
            }
            Effect::ReportCron { cron, version, status } => {
                self.unless_unanswered(Subject::new("cron", &cron), report_cron(client, cron, version, status))
            }
            Effect::ReportService { service, version, status } => self
                .unless_unanswered(Subject::new("service", &service), report_service(client, service, version, status)),
            Effect::Publish { service, publication } => {
                self.limited(Lane::Status, service.namespace.clone(), publish(client, service, publication))
            }
            Effect::CreateJob { owner, name, template } => {
                let subject = Subject { action: "create", namespace: owner.id.namespace.clone(), object: name.clone() };
                self.unless_unanswered(subject, create_job(client, owner, name, template))
            }
            Effect::Delete { job, version } => {
                self.unless_unanswered(Subject::new("delete", &job), delete(client, job, version))
            }

            Effect::ReadLog { job, task_id, framework_id, address, secrets } => {
                let scheme = self.master()?.endpoint.scheme().to_owned();
                let sandbox = SandboxAddress { agent_address: address, framework_id, task_id };
                Some(Box::pin(read_log(controller, self.limiter, job, scheme, sandbox, secrets)))
            }
            Effect::ReadOutputs { job, sandbox, names, secrets } => {
                Some(Box::pin(read_outputs(controller, self.limiter, job, sandbox, names, secrets)))
            }
            Effect::ReadActivity { uid, sandboxes } => Some(Box::pin(read_activity(controller, uid, sandboxes))),
            Effect::Archive { task_id, known } => Some(Box::pin(store::archive(controller, task_id, known))),
            Effect::LoadHistory => Some(Box::pin(history::load(controller))),
            Effect::StoreHistory(stored) => Some(Box::pin(history::store(controller, stored))),
            Effect::ListAgents => Some(Box::pin(list_agents(self.master()?.clone(), &controller.identity.roles))),
            Effect::SampleMemory { agent_addresses } => Some(Box::pin(sample_memory(controller, agent_addresses))),
            Effect::ListTasks => Some(Box::pin(list_tasks(self.master()?.clone()))),
        }
    }

    /// Makes a request to the API server wait for the limiter.
    fn limited(
        &self,
        lane: Lane,
        namespace: String,
        request: impl Future<Output = Option<Input>> + 'a,
    ) -> Option<InFlight<'a>> {
        // Without a box of its own, the request would take its room twice in the limiter's future.
        let request: InFlight<'a> = Box::pin(request);
        Some(Box::pin(self.limiter.run(lane, namespace, request)))
    }

    /// For an effect that the engine repeats until it shows. The repeats would pile up while the API server is slow.
    fn unless_unanswered(
        &self,
        subject: Subject,
        request: impl Future<Output = Option<Input>> + 'a,
    ) -> Option<InFlight<'a>> {
        if !self.unanswered.borrow_mut().insert(subject.clone()) {
            return None;
        }
        let unanswered = self.unanswered.clone();
        let namespace = subject.namespace.clone();
        self.limited(
            Lane::Background,
            namespace,
            request.inspect(move |_| drop(unanswered.borrow_mut().take(&subject))),
        )
    }

    fn master(&self) -> Option<&Master> {
        self.subscription.as_ref().map(|subscription| &subscription.master)
    }

    fn queue_call(&self, call: Call) {
        if let Some(subscription) = &self.subscription {
            // A call for a connection that has ended is dropped. The engine is about to hear of the end, and starts
            // afresh.
            let _ = subscription.calls.send(call);
        }
    }

    fn queue_event(&self, kind: &str, job: JobRef, notice: Notice) {
        tracing::info!(job = format!("{}/{}", job.namespace, job.name), reason = notice.reason, "{}", notice.message);
        let event = QueuedEvent { kind: kind.into(), object: job, notice, time: jiff::Timestamp::now() };
        if self.events.try_send(event).is_err() {
            tracing::warn!("an Event was dropped, because too many are waiting");
        }
    }
}

async fn write(client: &Client, job: JobRef, version: u64, change: Change) -> Option<Input> {
    // The write's large future is allocated only once it has a permit, since hundreds of writes may be waiting for one.
    let result = Box::pin(writer::write(client.clone(), &job, version, change)).await;
    Some(Input::Written { uid: job.uid, result })
}

async fn explain(client: &Client, job: JobRef, message: String) -> Option<Input> {
    // The engine expects no answer, whether this succeeds or not.
    let _ = writer::write_message(client.clone(), &job, &message).await;
    None
}

async fn reread(client: &Client, job: JobRef) -> Option<Input> {
    let object = reads::job(client.clone(), &job.namespace, &job.name).await.ok()?;
    Some(Input::JobReread(object))
}

async fn read_reference(client: &Client, read: ReferenceRead) -> Option<Input> {
    let result = reads::reference(client, &read.namespace, &read.name).await.map_err(|error| error.to_string());
    Some(Input::ReferenceRead { read, result })
}

async fn read_namespace(client: &Client, namespace: String) -> Option<Input> {
    let created = match namespaces::creation_time(client.clone(), &namespace).await {
        Ok(created) => created.ok_or_else(|| format!("there is no namespace {namespace}")),
        Err(error) => Err(format!("the namespace {namespace} cannot be read: {error}")),
    };
    Some(Input::NamespaceRead { namespace, created })
}

async fn check_owners(client: &Client, namespace: String, uids: BTreeSet<JobUid>) -> Option<Input> {
    let existing = reads::job_uids(client.clone(), &namespace).await.ok()?;
    Some(Input::OwnersGone { uids: &uids - &existing })
}

async fn report_quota(client: &Client, namespace: String, name: String, status: QuotaStatus) -> Option<Input> {
    writer::write_derived_status::<GpuQuota>(client.clone(), &namespace, &name, json!(status)).await;
    None
}

async fn report_cron(client: &Client, cron: JobRef, version: u64, status: CronStatus) -> Option<Input> {
    writer::write_status_at::<GpuCronJob>(client.clone(), &cron, version, json!(status)).await;
    None
}

async fn report_service(client: &Client, service: JobRef, version: u64, status: ServiceStatus) -> Option<Input> {
    writer::write_status_at::<GpuService>(client.clone(), &service, version, json!(status)).await;
    None
}

async fn publish(client: &Client, service: JobRef, publication: Publication) -> Option<Input> {
    let result = endpoints::publish(client, &service, &publication).await.map_err(|error| error.to_string());
    Some(Input::Published { service_uid: service.uid, result })
}

async fn create_job(client: &Client, owner: Owner, name: String, template: Value) -> Option<Input> {
    match writer::create_job(client.clone(), &owner, &name, &template).await {
        Err(ClusterError::Refused { message, .. }) => {
            Some(Input::CreationRefused { owner_uid: owner.id.uid, why: message })
        }
        _ => None,
    }
}

async fn delete(client: &Client, job: JobRef, version: u64) -> Option<Input> {
    if let Err(error) = writer::delete(client.clone(), &job, version).await {
        tracing::debug!(job.namespace, job.name, %error, "cannot delete a job");
    }
    None
}

/// Also reads the Secrets that the engine must mask in the log.
async fn read_log(
    controller: &Controller,
    limiter: &RequestLimiter,
    job: JobRef,
    scheme: String,
    sandbox: SandboxAddress,
    secrets: ReferenceNames,
) -> Option<Input> {
    let read_tails = async { Sandbox::new(&controller.agent_http, &scheme, &sandbox)?.tails().await };
    let read_secrets = reads::references(&controller.client, &job.namespace, secrets);
    let read_secrets = limiter.run(Lane::Status, job.namespace.clone(), read_secrets);
    let (logs, secrets) = tokio::join!(read_tails, read_secrets);
    Some(Input::LogRead {
        uid: job.uid,
        task_id: sandbox.task_id,
        logs: logs.map_err(|error| error.to_string()),
        secrets: secrets.map_err(|error| error.to_string()),
    })
}

/// Also reads the Secrets that the engine must not find in the outputs.
async fn read_outputs(
    controller: &Controller,
    limiter: &RequestLimiter,
    job: JobRef,
    address: SandboxAddress,
    names: Vec<String>,
    secrets: ReferenceNames,
) -> Option<Input> {
    let read_files = async {
        let sandbox = Sandbox::new(&controller.agent_http, controller.masters.scheme(), &address)?;
        outputs::read(&sandbox, &names).await
    };
    let read_secrets = reads::references(&controller.client, &job.namespace, secrets);
    let read_secrets = limiter.run(Lane::Status, job.namespace.clone(), read_secrets);
    let (files, secrets) = tokio::join!(read_files, read_secrets);
    let found = OutputsFound {
        files: files.map_err(|error| format!("the sandbox at {} cannot be read: {error}", address.agent_address)),
        secrets: secrets.map_err(|error| error.to_string()),
        task_id: address.task_id,
    };
    Some(Input::OutputsRead { uid: job.uid, found })
}

async fn read_activity(controller: &Controller, uid: JobUid, sandboxes: Vec<SandboxAddress>) -> Option<Input> {
    let read = async |address: SandboxAddress| {
        let sandbox = Sandbox::new(&controller.agent_http, controller.masters.scheme(), &address).ok()?;
        Some((address.task_id, activity::read(&sandbox).await.ok()?))
    };
    let answers: Vec<_> = stream::iter(sandboxes).map(read).buffer_unordered(AGENTS_SAMPLED_AT_ONCE).collect().await;
    Some(Input::ActivityRead { uid, found: answers.into_iter().flatten().collect() })
}

async fn list_agents(master: Master, roles: &[String]) -> Option<Input> {
    let agents = master.agents(roles).await;
    if let Err(error) = &agents {
        tracing::debug!(%error, "cannot list agents");
    }
    Some(Input::AgentsListed(agents.ok()))
}

async fn list_tasks(master: Master) -> Option<Input> {
    let namespaces = master.namespaces_of_jobs().await.map_err(|error| error.to_string());
    Some(Input::TasksListed { namespaces })
}

async fn sample_memory(controller: &Controller, agent_addresses: BTreeSet<String>) -> Option<Input> {
    let scheme = controller.masters.scheme();
    let sample = async |address: String| containers::sample(&controller.agent_http, agent_api(scheme, &address)?).await;
    let mut answers = stream::iter(agent_addresses).map(sample).buffer_unordered(AGENTS_SAMPLED_AT_ONCE);
    let mut mebibytes = BTreeMap::new();
    while let Some(answer) = answers.next().await {
        // An agent that cannot be read leaves its tasks without a peak, and that is all.
        for (task_id, sample) in answer.unwrap_or_default() {
            if let Some(resident) = sample.resident_mib {
                mebibytes.insert(task_id, resident);
            }
        }
    }
    Some(Input::MemorySampled(mebibytes))
}
