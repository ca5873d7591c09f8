//! Carries out the engine's effects.

mod images;
mod kubernetes;
pub mod limiter;
mod mesos;
mod store;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use kube::Resource;
use serde_json::json;
use tokio::sync::mpsc::Sender;

use self::limiter::{Lane, RequestLimiter};
use self::store::StoreEffects;
use super::context::Controller;
use super::inbox::Subscription;
use gpujob_core::api::{GpuCronJob, GpuJob, GpuQuota, GpuService};
use gpujob_core::engine_io::{Call, Effect, Input, ReadPurpose};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::references::ReferenceKind;
use gpujob_core::model::task::SandboxAddress;
use gpujob_edges::kubernetes::events::QueuedEvent;
use gpujob_edges::kubernetes::{ClusterError, writer};
use gpujob_edges::mesos::session::Master;

/// An effect that is under way, which may end with an input for the engine.
pub type InFlight<'a> = LocalBoxFuture<'a, Option<Input>>;

pub struct EffectRunner<'a> {
    controller: &'a Controller,
    limiter: &'a RequestLimiter,
    events: Sender<QueuedEvent>,
    store: Rc<StoreEffects<'a>>,
    /// The latest subscription to Mesos, which may have ended since.
    subscription: Option<Subscription>,
    /// The subjects of the background requests that have not been answered yet.
    unanswered: Rc<RefCell<BTreeSet<Subject>>>,
}

/// Two background requests with the same subject are duplicates.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Subject {
    action: &'static str,
    namespace: String,
    object: String,
}

impl Subject {
    fn new(action: &'static str, object: &JobRef) -> Self {
        Self { action, namespace: object.namespace.clone(), object: object.uid.to_string() }
    }
}

impl<'a> EffectRunner<'a> {
    pub fn new(controller: &'a Controller, limiter: &'a RequestLimiter, events: Sender<QueuedEvent>) -> Self {
        let store = Rc::new(StoreEffects::new(controller, limiter, events.clone()));
        Self { controller, limiter, events, store, subscription: None, unanswered: Rc::default() }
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
                kubernetes::queue_event(&self.events, &GpuJob::kind(&()), job, notice);
                None
            }
            Effect::NotifyOwner { owner, notice } => {
                kubernetes::queue_event(&self.events, &owner.kind.to_string(), owner.id, notice);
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
                self.limited(lane, job.namespace.clone(), kubernetes::write(client, job, version, change))
            }
            Effect::ReadReference(read)
                if matches!(
                    read.name.0,
                    ReferenceKind::Upload | ReferenceKind::UploadArchive | ReferenceKind::Artifact
                ) =>
            {
                Some(Box::pin(self.store.clone().read_reference(read)))
            }
            Effect::ReadReference(read) if read.name.0 == ReferenceKind::Image => {
                Some(Box::pin(images::look_up(controller, self.limiter, read)))
            }
            Effect::ReadReference(read) => {
                let lane = match read.purpose {
                    ReadPurpose::Launch => Lane::LaunchRead,
                    ReadPurpose::Check => Lane::Check,
                    ReadPurpose::Poll => Lane::Background,
                };
                self.limited(lane, read.namespace.clone(), kubernetes::read_reference(client, read))
            }
            Effect::Explain { job, message } => {
                self.limited(Lane::Status, job.namespace.clone(), async move {
                    // The engine expects no answer, whether this write succeeds or not.
                    let _ = writer::write_message(client.clone(), &job, &message).await;
                    None
                })
            }
            Effect::ReadNamespace { namespace } => {
                self.limited(Lane::Check, namespace.clone(), kubernetes::read_namespace(client, namespace))
            }
            Effect::CheckOwners { namespace, uids } => {
                self.limited(Lane::Background, namespace.clone(), kubernetes::check_owners(client, namespace, uids))
            }

            Effect::Reread { job } => {
                self.unless_unanswered(Subject::new("read", &job), kubernetes::reread(client, job))
            }
            Effect::ReportQuota { namespace, name, status } => {
                let subject = Subject { action: "quota", namespace: namespace.clone(), object: name.clone() };
                self.write_unless_unanswered(subject, async move {
                    writer::write_status::<GpuQuota>(client, &namespace, &name, None, json!(status)).await
                })
            }
            Effect::ReportCron { cron, version, status } => {
                self.write_unless_unanswered(Subject::new("cron", &cron), async move {
                    let JobRef { namespace, name, .. } = &cron;
                    writer::write_status::<GpuCronJob>(client, namespace, name, Some(version), json!(status)).await
                })
            }
            Effect::ReportService { service, version, status } => {
                self.write_unless_unanswered(Subject::new("service", &service), async move {
                    let JobRef { namespace, name, .. } = &service;
                    writer::write_status::<GpuService>(client, namespace, name, Some(version), json!(status)).await
                })
            }
            Effect::Publish { service, publication } => {
                self.limited(Lane::Status, service.namespace.clone(), kubernetes::publish(client, service, publication))
            }
            Effect::CreateJob { owner, name, template } => {
                let subject = Subject { action: "create", namespace: owner.id.namespace.clone(), object: name.clone() };
                self.unless_unanswered(subject, kubernetes::create_job(client, owner, name, template))
            }
            Effect::Delete { job, version } => self.write_unless_unanswered(Subject::new("delete", &job), async move {
                writer::delete(client.clone(), &job, Some(version)).await
            }),

            Effect::ReadLog { job, task_id, framework_id, address, secrets } => {
                let scheme = self.master()?.endpoint.scheme().to_owned();
                let sandbox = SandboxAddress { agent_address: address, framework_id, task_id };
                Some(Box::pin(mesos::read_log(controller, self.limiter, job, scheme, sandbox, secrets)))
            }
            Effect::ReadOutputs { job, sandbox, names, secrets } => {
                Some(Box::pin(mesos::read_outputs(controller, self.limiter, job, sandbox, names, secrets)))
            }
            Effect::ReadActivity { uid, sandboxes } => Some(Box::pin(mesos::read_activity(controller, uid, sandboxes))),
            Effect::AskStore(request) => Some(Box::pin(self.store.clone().ask(request))),
            Effect::Archive { task_id, known, has_failed } => {
                Some(Box::pin(self.store.clone().archive(task_id, known, has_failed)))
            }
            Effect::LoadHistory => Some(Box::pin(kubernetes::load_history(controller))),
            Effect::StoreHistory(stored) => Some(Box::pin(kubernetes::store_history(controller, stored))),
            Effect::ListAgents => {
                Some(Box::pin(mesos::list_agents(self.master()?.clone(), &controller.identity.roles)))
            }
            Effect::ListTasks => Some(Box::pin(mesos::list_tasks(self.master()?.clone()))),
        }
    }

    /// Runs a request to the API server once the limiter allows it.
    fn limited(
        &self,
        lane: Lane,
        namespace: String,
        request: impl Future<Output = Option<Input>> + 'a,
    ) -> Option<InFlight<'a>> {
        // Box the request, since the limiter's future would otherwise have room for two copies of it.
        let request: InFlight<'a> = Box::pin(request);
        Some(Box::pin(self.limiter.run(lane, namespace, request)))
    }

    /// Drops the request if an earlier one with the same subject is unanswered. The engine repeats such effects until
    /// the watch shows their result, and the repeats would pile up at a slow API server.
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

    /// Like `unless_unanswered`, for a write that gives the engine no input. A failure is only logged.
    fn write_unless_unanswered(
        &self,
        subject: Subject,
        write: impl Future<Output = Result<(), ClusterError>> + 'a,
    ) -> Option<InFlight<'a>> {
        self.unless_unanswered(subject.clone(), async move {
            if let Err(error) = write.await {
                tracing::debug!(subject.action, subject.namespace, subject.object, %error, "a write failed");
            }
            None
        })
    }

    fn master(&self) -> Option<&Master> {
        self.subscription.as_ref().map(|subscription| &subscription.master)
    }

    fn queue_call(&self, call: Call) {
        if let Some(subscription) = &self.subscription {
            // A call for an ended connection is dropped. The engine will hear of the end, and then reconciles its
            // tasks.
            let _ = subscription.calls.send(call);
        }
    }
}
