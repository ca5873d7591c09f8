//! Writes a GpuService's Service and EndpointSlices. Objects that belong to anything else are left alone.

use std::collections::BTreeMap;
use std::fmt::Debug;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};

use super::request::{ClusterError, with_deadline};
use super::writer::{FIELD_MANAGER, owner_reference};
use gpujob_core::api::{GpuJob, GpuService};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::publication::{Publication, Slice};

const SERVICE_UID_LABEL: &str = "gpujob.dev/service-uid";
const WRITES_AT_ONCE: usize = 4;

/// Uses untyped objects, to keep the large generated Service and EndpointSlice types out of the controller's memory.
fn api_of<K: Resource<DynamicType = ()> + Debug>(client: &Client, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(client.clone(), namespace, &ApiResource::erase::<K>(&()))
}

/// Adds new EndpointSlices before it deletes old ones, so that the Service always has an endpoint. The old ones are
/// deleted even if adding has failed.
pub async fn publish(client: &Client, service: &JobRef, publication: &Publication) -> Result<(), ClusterError> {
    let slices = api_of::<EndpointSlice>(client, &service.namespace);
    let own = ListParams::default().labels(&format!("{SERVICE_UID_LABEL}={}", service.uid));
    let existing = with_deadline(slices.list(&own)).await?.items;
    let existing: BTreeMap<String, &DynamicObject> = existing.iter().map(|slice| (slice.name_any(), slice)).collect();
    let services = api_of::<Service>(client, &service.namespace);
    let named = with_deadline(services.get_opt(&service.name)).await;
    let is_own = |named: &DynamicObject| named.owner_references().iter().any(|owner| service.uid == *owner.uid);
    // Publish no EndpointSlices for a Service that something else owns, or the replicas would get its requests.
    let is_foreign = matches!(&named, Ok(Some(named)) if !is_own(named));
    let add = async {
        if is_foreign {
            return refuse_foreign(service, publication);
        }
        write_service(&services, service, named?, publication.ports.as_ref()).await?;
        let writes = publication.slices.iter().map(|(name, slice)| {
            write_slice(&slices, slice_manifest(service, name, slice), existing.get(name).copied())
        });
        all_of(writes).await
    };
    let added = add.await;
    let unwanted = existing.keys().filter(|name| is_foreign || !publication.slices.contains_key(*name));
    let removed = all_of(unwanted.map(|name| delete(&slices, name))).await;
    added.and(removed)
}

/// Fails only if the GpuService has ports. Without ports it needs no Service, so the names may clash.
fn refuse_foreign(service: &JobRef, publication: &Publication) -> Result<(), ClusterError> {
    if publication.ports.as_ref().is_none_or(BTreeMap::is_empty) {
        return Ok(());
    }
    let message = format!("the Service {} belongs to something else; delete it, or use another name", service.name);
    Err(ClusterError::Refused { code: 409, message })
}

/// Waits for all requests, and returns the first error.
async fn all_of(
    requests: impl Iterator<Item = impl Future<Output = Result<(), ClusterError>>>,
) -> Result<(), ClusterError> {
    stream::iter(requests).buffer_unordered(WRITES_AT_ONCE).fold(Ok(()), async |all, one| all.and(one)).await
}

async fn write_service(
    api: &Api<DynamicObject>,
    service: &JobRef,
    existing: Option<DynamicObject>,
    ports: Option<&BTreeMap<String, u16>>,
) -> Result<(), ClusterError> {
    match (&existing, ports) {
        (Some(_), Some(ports)) if ports.is_empty() => delete(api, &service.name).await,
        (None, Some(ports)) if ports.is_empty() => Ok(()),
        (_, None) => Ok(()),
        (None, Some(ports)) => {
            let owner = owner_reference(&GpuService::kind(&()), &service.name, &service.uid);
            let metadata = json!({"name": service.name, "ownerReferences": [owner]});
            create(api, json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": port_list(ports)}})).await
        }
        (Some(existing), Some(ports)) if ports_in(&existing.data["spec"]) == port_list(ports) => Ok(()),
        (Some(existing), Some(ports)) => {
            let patch = Patch::Merge(json!({"metadata": {"uid": existing.uid()}, "spec": {"ports": port_list(ports)}}));
            with_deadline(api.patch(&service.name, &PatchParams::default(), &patch)).await.map(drop)
        }
    }
}

fn port_list(ports: &BTreeMap<String, u16>) -> Value {
    ports.iter().map(|(name, port)| json!({"name": name, "port": port})).collect()
}

/// Returns an object's ports in the form of `port_list`, without the fields that the API server fills in.
fn ports_in(object: &Value) -> Value {
    object["ports"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|port| json!({"name": port["name"], "port": port["port"]}))
        .collect()
}

fn slice_manifest(service: &JobRef, job_name: &str, slice: &Slice) -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "name": job_name,
            "labels": {
                "kubernetes.io/service-name": service.name,
                "endpointslice.kubernetes.io/managed-by": "gpujob.dev",
                SERVICE_UID_LABEL: service.uid,
            },
            "ownerReferences": [owner_reference(&GpuJob::kind(&()), job_name, &slice.job_uid)],
        },
        "addressType": if slice.ip.is_ipv4() { "IPv4" } else { "IPv6" },
        "endpoints": [{"addresses": [slice.ip], "conditions": {"ready": true}}],
        "ports": port_list(&slice.ports),
    })
}

async fn write_slice(
    api: &Api<DynamicObject>,
    wanted: Value,
    existing: Option<&DynamicObject>,
) -> Result<(), ClusterError> {
    if let Some(existing) = existing {
        let is_right = existing.data["endpoints"] == wanted["endpoints"]
            && ports_in(&existing.data) == wanted["ports"]
            && json!(existing.owner_references()) == wanted["metadata"]["ownerReferences"];
        if is_right {
            return Ok(());
        }
        // Recreate a wrong EndpointSlice, since a patch cannot change its address type.
        delete(api, &existing.name_any()).await?;
    }
    create(api, wanted).await
}

async fn create(api: &Api<DynamicObject>, manifest: Value) -> Result<(), ClusterError> {
    let object = serde_json::from_value(manifest)
        .map_err(|error| ClusterError::Refused { code: 422, message: error.to_string() })?;
    let parameters = PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run: false };
    with_deadline(api.create(&parameters, &object)).await.map(drop)
}

async fn delete(api: &Api<DynamicObject>, name: &str) -> Result<(), ClusterError> {
    match with_deadline(api.delete(name, &DeleteParams::background())).await {
        Ok(_) | Err(ClusterError::Refused { code: 404, .. }) => Ok(()),
        Err(error) => Err(error),
    }
}
