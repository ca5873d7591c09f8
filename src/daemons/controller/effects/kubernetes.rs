//! Carries out the effects that need the API server, and turns each answer into an input.

use std::collections::BTreeSet;

use kube::Client;
use serde_json::Value;
use tokio::sync::mpsc::Sender;

use crate::controller::context::Controller;
use gpujob_core::engine_io::{Change, Input, Notice, ReferenceRead, StoredHistory};
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::objects::Owner;
use gpujob_core::model::publication::Publication;
use gpujob_edges::kubernetes::events::QueuedEvent;
use gpujob_edges::kubernetes::history::HistoryMap;
use gpujob_edges::kubernetes::{ClusterError, endpoints, namespaces, reads, writer};

pub async fn write(client: &Client, job: JobRef, version: u64, change: Change) -> Option<Input> {
    // Allocate the write's large future only once it has a permit, since hundreds of writes may be waiting.
    let result = Box::pin(writer::write(client.clone(), &job, version, change)).await;
    Some(Input::Written { uid: job.uid, result })
}

pub async fn reread(client: &Client, job: JobRef) -> Option<Input> {
    let object = reads::job(client.clone(), &job.namespace, &job.name).await.ok()?;
    Some(Input::JobReread(object))
}

pub async fn read_reference(client: &Client, read: ReferenceRead) -> Option<Input> {
    let result = reads::reference(client, &read.namespace, &read.name).await.map_err(|error| error.to_string());
    Some(Input::ReferenceRead { read, result })
}

pub async fn read_namespace(client: &Client, namespace: String) -> Option<Input> {
    let created = match namespaces::creation_time(client.clone(), &namespace).await {
        Ok(created) => created.ok_or_else(|| format!("there is no namespace {namespace}")),
        Err(error) => Err(format!("the namespace {namespace} cannot be read: {error}")),
    };
    Some(Input::NamespaceRead { namespace, created })
}

pub async fn check_owners(client: &Client, namespace: String, uids: BTreeSet<JobUid>) -> Option<Input> {
    let existing = reads::job_uids(client.clone(), &namespace).await.ok()?;
    Some(Input::OwnersGone { uids: &uids - &existing })
}

pub async fn publish(client: &Client, service: JobRef, publication: Publication) -> Option<Input> {
    let result = endpoints::publish(client, &service, &publication).await.map_err(|error| error.to_string());
    Some(Input::Published { service_uid: service.uid, result })
}

pub async fn create_job(client: &Client, owner: Owner, name: String, template: Value) -> Option<Input> {
    match writer::create_job(client.clone(), &owner, &name, &template).await {
        Err(ClusterError::Refused { message, .. }) => {
            Some(Input::CreationRefused { owner_uid: owner.id.uid, why: message })
        }
        _ => None,
    }
}

pub async fn load_history(controller: &Controller) -> Option<Input> {
    let map = history_map(controller);
    let result = map.load().await.map_err(|error| format!("ConfigMap {} cannot be read: {error}", map.name));
    Some(Input::HistoryLoaded(result))
}

pub async fn store_history(controller: &Controller, stored: StoredHistory) -> Option<Input> {
    let map = history_map(controller);
    let result = map.store(stored).await.map_err(|error| format!("ConfigMap {} cannot be written: {error}", map.name));
    Some(Input::HistoryStored(result))
}

pub fn queue_event(events: &Sender<QueuedEvent>, kind: &str, job: JobRef, notice: Notice) {
    tracing::info!(job = format!("{}/{}", job.namespace, job.name), reason = notice.reason, "{}", notice.message);
    let event = QueuedEvent { kind: kind.into(), object: job, notice, time: jiff::Timestamp::now() };
    if events.try_send(event).is_err() {
        tracing::warn!("an Event was dropped, because too many are waiting");
    }
}

fn history_map(controller: &Controller) -> HistoryMap {
    HistoryMap::new(controller.client.clone(), &controller.namespace, &controller.identity.name)
}
