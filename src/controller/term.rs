//! One term as leader: a fresh engine, fed by the watch and by Mesos, with its effects carried out.

use std::time::Duration;

use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use kube::CustomResourceExt;
use serde_json::json;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::{Controller, connection};
use crate::api::{GpuCronJob, GpuJob, GpuQuota};
use crate::clock::now;
use crate::cluster::{ClusterError, events, reads, watch, writer};
use crate::engine::io::{Call, Effect, Input, JobRef, Notice};
use crate::engine::{Engine, Lineage};
use crate::mesos::sandbox::{OutputFile, agent_api};
use crate::mesos::session::Master;

const CONCURRENT_REQUESTS: usize = 32;
const QUEUED_EVENTS: usize = 10_000;
const CRD_PERIOD: Duration = Duration::from_secs(10);
/// Inputs that are taken in before the engine acts, so that a burst is decided together.
const BURST: usize = 512;
/// Also bounds how late a deadline is noticed after the wall clock has been set.
const CENSUS_PERIOD: Duration = Duration::from_secs(2);

pub enum Message {
    Input(Input),
    Subscribed(Box<Master>, UnboundedSender<Call>),
}

pub async fn run(controller: &Controller) {
    let (inbox, messages) = mpsc::unbounded_channel();
    let (notices, queued_notices) = mpsc::channel(QUEUED_EVENTS);
    let (listed, lineage) = oneshot::channel();
    let deliver = |input| drop(inbox.send(Message::Input(input)));
    // Without leave to read the CRD, strict writes still keep an outdated one from dropping anything.
    let check_crd = async || match reads::missing_crd_fields(&controller.client, GpuJob::crd_name()).await {
        Ok(missing_fields) => {
            if !missing_fields.is_empty() {
                tracing::error!(?missing_fields, "the installed CRD is outdated; apply the output of `gpujob crd`");
            }
            deliver(Input::CrdChecked { missing_fields });
        }
        Err(error) => tracing::debug!(%error, "cannot read the CRD"),
    };
    check_crd().await;
    let requests = Semaphore::new(CONCURRENT_REQUESTS);
    let edges = Edges { controller, requests: &requests, notices, mesos: None };
    tokio::select! {
        () = drive(edges, messages, listed) => {}
        () = watch::run(&controller.client, &controller.watched, deliver) => {}
        () = events::publish(controller.client.clone(), &controller.instance, queued_notices) => {}
        () = async { loop { sleep(CRD_PERIOD).await; check_crd().await } } => {}
        // Mesos is contacted only after the first full list, when it is known which tasks have a job.
        () = async { if let Ok(lineage) = lineage.await { connection::run(controller, lineage, &inbox).await } } => {}
    }
}

async fn drive(mut edges: Edges<'_>, mut messages: UnboundedReceiver<Message>, listed: oneshot::Sender<Lineage>) {
    let mut engine = Engine::new(edges.controller.config.clone(), now());
    let mut listed = Some(listed);
    let mut pending = FuturesUnordered::new();
    let mut burst = Vec::new();
    let mut census = interval(CENSUS_PERIOD);
    census.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let pause = engine.next_deadline().map_or(CENSUS_PERIOD, |at| at.since(now()).min(CENSUS_PERIOD));
        tokio::select! {
            _ = messages.recv_many(&mut burst, BURST) => {}
            Some(answer) = pending.next() => burst.extend(Option::map(answer, Message::Input)),
            _ = census.tick() => edges.controller.metrics.show(Some(engine.census())),
            () = sleep(pause) => {}
        }
        for message in burst.drain(..) {
            match message {
                Message::Subscribed(master, calls) => edges.mesos = Some((*master, calls)),
                Message::Input(input) => engine.handle(now(), input),
            }
        }
        if let Some(lineage) = listed.as_ref().and_then(|_| engine.lineage()) {
            listed.take().map(|listed| listed.send(lineage));
        }
        pending.extend(engine.advance(now()).into_iter().filter_map(|effect| edges.start(effect)));
    }
}

struct Edges<'a> {
    controller: &'a Controller,
    requests: &'a Semaphore,
    notices: mpsc::Sender<(JobRef, Notice)>,
    mesos: Option<(Master, UnboundedSender<Call>)>,
}

impl<'a> Edges<'a> {
    /// Returns the work that is still to be done, which may yield an input.
    fn start(&self, effect: Effect) -> Option<LocalBoxFuture<'a, Option<Input>>> {
        let (controller, requests) = (self.controller, self.requests);
        let master = || self.mesos.as_ref().map(|(master, _)| master.clone());
        let limited = |request: LocalBoxFuture<'a, Option<Input>>| {
            Some(requests.acquire().then(|permit| request.inspect(|_| drop(permit))).boxed_local())
        };
        match effect {
            // A call for a connection that has ended is dropped: the engine is about to hear, and starts afresh.
            Effect::Call(call) => self.mesos.as_ref().map(|(_, calls)| calls.send(call)).and(None),
            Effect::Notify { job, notice } => {
                self.notify(job, notice);
                None
            }
            Effect::Write { job, version, change } => limited(Box::pin(async move {
                let result = writer::write(controller.client.clone(), &job, version, change).await;
                Some(Input::Written { uid: job.uid, result })
            })),
            Effect::Explain { job, message } => limited(Box::pin(async move {
                writer::explain(controller.client.clone(), &job, &message).await.ok().and(None)
            })),
            Effect::Reread { job } => limited(Box::pin(async move {
                reads::job(controller.client.clone(), &job.namespace, &job.name).await.ok().map(Input::JobReread)
            })),
            Effect::ReadReferences { job, request, wanted } => limited(Box::pin(async move {
                let result = reads::references(&controller.client, &job.namespace, wanted).await;
                Some(Input::ReferencesRead { uid: job.uid, request, result: result.map_err(|error| error.to_string()) })
            })),
            Effect::CheckOwner { namespace, uid } => limited(Box::pin(async move {
                let exists = reads::job_exists(controller.client.clone(), &namespace, &uid).await.ok()?;
                (!exists).then_some(Input::OwnerGone { uid })
            })),
            Effect::ReadLog { job, task_id, framework_id, address, secrets } => {
                let scheme = master()?.endpoint.scheme().to_owned();
                Some(Box::pin(async move {
                    let log = async {
                        let api = agent_api(&scheme, &address)?;
                        OutputFile::new(&controller.agent_http, api, &framework_id, &task_id, "stderr").tail().await
                    };
                    let (log, secrets) =
                        tokio::join!(log, reads::references(&controller.client, &job.namespace, secrets));
                    let (log, secrets) =
                        (log.map_err(|error| error.to_string()), secrets.map_err(|error| error.to_string()));
                    Some(Input::LogRead { uid: job.uid, task_id, log, secrets })
                }))
            }
            Effect::Measure(measurement) => {
                controller.metrics.count(measurement);
                None
            }
            Effect::ReportQuota { namespace, name, status } => limited(Box::pin(async move {
                writer::report::<GpuQuota>(controller.client.clone(), &namespace, &name, json!(status))
                    .map(|()| None)
                    .await
            })),
            Effect::ReportCron { cron, status } => limited(Box::pin(async move {
                writer::report::<GpuCronJob>(controller.client.clone(), &cron.namespace, &cron.name, json!(status))
                    .map(|()| None)
                    .await
            })),
            Effect::CreateJob { cron, name, template } => limited(Box::pin(async move {
                match writer::create_job(controller.client.clone(), &cron, &name, &template).await {
                    Err(ClusterError::Refused { code: 400..500, message }) => {
                        Some(Input::CreationRefused { cron_uid: cron.uid, why: message })
                    }
                    _ => None,
                }
            })),
            Effect::Delete { job, version } => limited(Box::pin(async move {
                let deleted = writer::delete(controller.client.clone(), &job, version).await;
                deleted
                    .inspect_err(|error| tracing::debug!(job.namespace, job.name, %error, "cannot delete a job"))
                    .ok()
                    .and(None)
            })),
            Effect::ListAgents => {
                let master = master()?;
                Some(Box::pin(async move {
                    let agents = master.agents(&controller.identity.roles).await;
                    Some(Input::AgentsListed(
                        agents.inspect_err(|error| tracing::debug!(%error, "cannot list agents")).ok(),
                    ))
                }))
            }
        }
    }

    fn notify(&self, job: JobRef, notice: Notice) {
        tracing::info!(job = format!("{}/{}", job.namespace, job.name), reason = notice.reason, "{}", notice.message);
        if self.notices.try_send((job, notice)).is_err() {
            tracing::warn!("an Event was dropped, because too many are waiting");
        }
    }
}
