//! One term as leader: a fresh engine, fed by the watch and by Mesos, with its effects carried out.

use tokio::sync::{mpsc, oneshot};

use super::connection;
use super::context::Controller;
use super::crd_check::CrdCheck;
use super::effects::EffectRunner;
use super::effects::limiter::RequestLimiter;
use super::engine_loop::EngineLoop;
use super::inbox::{self, Inbox};
use gpujob_core::engine_io::Lineage;
use gpujob_edges::kubernetes::{events, watch};

const MAX_QUEUED_EVENTS: usize = 10_000;

/// Runs until dropped. All of the leader's work is in this one future, so dropping it stops everything.
pub async fn run(controller: &Controller) {
    let client = &controller.client;
    let (inbox, messages) = inbox::channel();
    let (event_sender, event_queue) = mpsc::channel(MAX_QUEUED_EVENTS);
    let (lineage_sender, lineage) = oneshot::channel();

    let mut crd_check = CrdCheck::new(client, &inbox);
    crd_check.check().await;

    let limiter = RequestLimiter::new();
    let effects = EffectRunner::new(controller, &limiter, event_sender);
    let mut engine_loop = EngineLoop::new(controller, effects, lineage_sender);
    tokio::select! {
        () = engine_loop.run(messages) => {}
        () = watch::run(client, &controller.config.watched, |input| inbox.deliver(input)) => {}
        () = events::publish(client.clone(), &controller.instance, event_queue, || limiter.last_busy()) => {}
        () = crd_check.check_periodically() => {}
        () = connect_once_listed(controller, lineage, &inbox) => {}
    }
}

/// Connects to Mesos only after all jobs are listed, so that the engine knows which tasks have a job.
async fn connect_once_listed(controller: &Controller, lineage: oneshot::Receiver<Lineage>, inbox: &Inbox) {
    if let Ok(lineage) = lineage.await {
        connection::run(controller, lineage, inbox).await;
    }
}
