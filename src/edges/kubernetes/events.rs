//! Publishes Kubernetes Events, as a best effort. Nothing waits for an Event, since status is the record.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use kube::api::PostParams;
use kube::{Api, Client, Resource};
use tokio::sync::mpsc::Receiver;
use tokio::time::{Instant, sleep_until};

use super::request::with_deadline;
use gpujob_core::api::GpuJob;
use gpujob_core::engine_io::Notice;
use gpujob_core::model::ids::JobRef;

/// An Event waits until no status has been written for this long, since one write usually follows another closely.
const QUIET_PERIOD: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_millis(200);

pub struct QueuedEvent {
    /// GpuJob, GpuCronJob or GpuService.
    pub kind: String,
    pub object: JobRef,
    pub notice: Notice,
    pub time: Timestamp,
}

/// Publishes one Event at a time, which keeps their order and bounds their share of the API server.
///
/// `last_busy` tells when another request was last under way.
pub async fn publish(
    client: Client,
    instance: &str,
    mut queue: Receiver<QueuedEvent>,
    last_busy: impl Fn() -> Instant,
) {
    while let Some(queued) = queue.recv().await {
        wait_until_quiet(&last_busy).await;
        let api = Api::<Event>::namespaced(client.clone(), &queued.object.namespace);
        create(&api, &to_event(queued, instance)).await;
    }
}

async fn wait_until_quiet(last_busy: impl Fn() -> Instant) {
    let latest = Instant::now() + LONGEST_WAIT;
    loop {
        let until = (last_busy() + QUIET_PERIOD).min(latest);
        if until <= Instant::now() {
            return;
        }
        sleep_until(until).await;
    }
}

fn to_event(queued: QueuedEvent, instance: &str) -> Event {
    let QueuedEvent { kind, object, notice, time } = queued;
    let prefix = format!("{:.50}", object.name).trim_end_matches(['.', '-']).to_owned();
    Event {
        metadata: ObjectMeta { generate_name: Some(format!("{prefix}-")), ..ObjectMeta::default() },
        event_time: Some(MicroTime(time)),
        type_: Some(if notice.warning { "Warning" } else { "Normal" }.into()),
        action: Some("Run".into()),
        reason: Some(notice.reason),
        note: Some(notice.message),
        reporting_controller: Some("gpujob.dev/controller".into()),
        reporting_instance: Some(instance.into()),
        regarding: Some(ObjectReference {
            api_version: Some(GpuJob::api_version(&()).into()),
            kind: Some(kind),
            namespace: Some(object.namespace),
            name: Some(object.name),
            uid: Some(object.uid.into()),
            ..ObjectReference::default()
        }),
        ..Event::default()
    }
}

async fn create(api: &Api<Event>, event: &Event) {
    // Only a 429 is retried. That needs no pause here, because the client waits out each Retry-After.
    while let Err(error) = with_deadline(api.create(&PostParams::default(), event)).await {
        if error.code() != Some(429) {
            tracing::warn!(%error, "an Event was not published");
            return;
        }
    }
}
