//! Watches GpuQuotas, and writes their status.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::watch::{PAGE_DEADLINE, PAUSE, WATCH_SECONDS};
use super::{ClusterError, bounded};
use crate::api::{GpuQuota, QuotaStatus, decode_quota};
use crate::engine::io::{Input, QuotaObject};

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = GpuQuota)]
struct RawQuota {
    #[serde(deserialize_with = "super::object::slim_metadata")]
    metadata: ObjectMeta,
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

impl RawQuota {
    fn decode(self) -> ((String, String), QuotaObject) {
        let (namespace, name) = (self.metadata.namespace.unwrap_or_default(), self.metadata.name.unwrap_or_default());
        let spec = decode_quota(self.spec.as_ref().map_or("{}", |raw| raw.get()));
        let status = self.status.and_then(|raw| serde_json::from_str(raw.get()).ok());
        ((namespace.clone(), name.clone()), QuotaObject { namespace, name, spec, status })
    }
}

pub async fn watch(client: Client, deliver: impl Fn(Input)) -> ! {
    let mut ever_listed = false;
    loop {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        let mut events = pin!(watcher::watcher(Api::<RawQuota>::all(client.clone()), config));
        let (mut quotas, mut listing) = (BTreeMap::new(), true);
        while let Ok(Some(event)) =
            tokio::time::timeout(if listing { PAGE_DEADLINE } else { Duration::MAX }, events.next()).await
        {
            match event {
                Ok(Event::Init) => (quotas, listing) = (BTreeMap::new(), true),
                Ok(Event::InitApply(quota) | Event::Apply(quota)) => quotas.extend([quota.decode()]),
                Ok(Event::Delete(quota)) => drop(quotas.remove(&quota.decode().0)),
                Ok(Event::InitDone) => (listing, ever_listed) = (false, true),
                Err(error) => {
                    // Once listed, the last quotas that were seen stay in force.
                    if let (false, watcher::Error::InitialListFailed(kube::Error::Api(status))) = (ever_listed, error) {
                        deliver(Input::Quotas(Err(format!(
                            "{}; apply the output of `gpujob crd`, and allow listing them",
                            status.reason
                        ))));
                    }
                    tokio::time::sleep(PAUSE).await;
                    continue;
                }
            }
            if !listing {
                deliver(Input::Quotas(Ok(quotas.values().cloned().collect())));
            }
        }
    }
}

pub async fn report(client: Client, namespace: &str, name: &str, status: &QuotaStatus) -> Result<(), ClusterError> {
    let patch =
        Patch::Merge(json!({"status": {"used": status.used, "waiting": status.waiting, "message": status.message}}));
    bounded(Api::<RawQuota>::namespaced(client, namespace).patch_status(name, &PatchParams::default(), &patch))
        .await
        .map(drop)
}
