//! Uncached reads of jobs, of the installed CRD, and of the objects that a step names.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::{ByteString, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::{Api, Client, Resource};

use super::object::{Raw, RawJob};
use super::request::{ClusterError, api_in, with_deadline};
use gpujob_core::api::{GpuCronJob, GpuJob, GpuQuota, GpuService, missing_fields};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::JobUid;
use gpujob_core::model::objects::{JobObject, QuotaObject};
use gpujob_core::model::references::{
    Contents, MAX_REFERENCED_BYTES, ReferenceKind, ReferenceName, ReferenceNames, References,
};
use gpujob_core::model::retention::Named;

const PAGE_SIZE: u32 = 500;

/// Returns the wanted objects that exist, up to `MAX_REFERENCED_BYTES` in all.
pub async fn references(client: &Client, namespace: &str, wanted: ReferenceNames) -> Result<References, ClusterError> {
    let mut found = References::new();
    let mut bytes = 0;
    for name in wanted {
        let Some(contents) = reference(client, namespace, &name).await? else { continue };
        bytes += contents.bytes();
        if bytes > MAX_REFERENCED_BYTES {
            break;
        }
        found.insert(name, Arc::new(contents));
    }
    Ok(found)
}

pub async fn reference(
    client: &Client,
    namespace: &str,
    name: &ReferenceName,
) -> Result<Option<Contents>, ClusterError> {
    let (kind, name) = name;
    match kind {
        ReferenceKind::Secret => {
            let api = Api::<Secret>::namespaced(client.clone(), namespace);
            let secret = with_deadline(api.get_opt(name)).await?;
            Ok(secret.map(|secret| contents(secret.metadata, None, secret.data)))
        }
        ReferenceKind::ConfigMap => {
            let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
            let map = with_deadline(api.get_opt(name)).await?;
            Ok(map.map(|map| contents(map.metadata, map.data, map.binary_data)))
        }
        // Uploads and images are not in the API server.
        ReferenceKind::Upload | ReferenceKind::UploadArchive | ReferenceKind::Artifact | ReferenceKind::Image => {
            Ok(None)
        }
    }
}

fn contents(
    metadata: ObjectMeta,
    text: Option<BTreeMap<String, String>>,
    binary: Option<BTreeMap<String, ByteString>>,
) -> Contents {
    let mut data = BTreeMap::new();
    for (key, value) in text.unwrap_or_default() {
        data.insert(key, value.into_bytes());
    }
    for (key, ByteString(value)) in binary.unwrap_or_default() {
        data.insert(key, value);
    }
    Contents { version: metadata.resource_version.unwrap_or_default(), data: Hidden(data) }
}

fn crds(client: &Client) -> Api<DynamicObject> {
    Api::all_with(client.clone(), &ApiResource::erase::<CustomResourceDefinition>(&()))
}

/// The resource version shows whether the CRD has changed, and is much cheaper to read than the CRD.
pub async fn crd_version(client: &Client, name: &str) -> Result<Option<String>, ClusterError> {
    Ok(with_deadline(crds(client).get_metadata(name)).await?.metadata.resource_version)
}

pub async fn missing_crd_fields(client: &Client, name: &str) -> Result<Vec<String>, ClusterError> {
    let installed = with_deadline(crds(client).get(name)).await?;
    Ok(missing_fields(name, &installed.data))
}

pub async fn job(client: Client, namespace: &str, name: &str) -> Result<Box<JobObject>, ClusterError> {
    with_deadline(Api::<RawJob>::namespaced(client, namespace).get(name)).await.map(RawJob::decode)
}

pub async fn job_if_any(client: Client, namespace: &str, name: &str) -> Result<Option<Box<JobObject>>, ClusterError> {
    match job(client, namespace, name).await {
        Err(ClusterError::Refused { code: 404, .. }) => Ok(None),
        other => other.map(Some),
    }
}

pub async fn has_service(client: Client, namespace: &str, name: &str) -> Result<bool, ClusterError> {
    let api = Api::<DynamicObject>::namespaced_with(client, namespace, &ApiResource::erase::<GpuService>(&()));
    Ok(with_deadline(api.get_opt(name)).await?.is_some())
}

/// `None` means all namespaces.
pub async fn jobs(client: Client, namespace: Option<&str>) -> Result<Vec<JobObject>, ClusterError> {
    let mut jobs = Vec::new();
    for_each::<GpuJob>(api_in(client, namespace), |job| jobs.push(*job.decode())).await?;
    Ok(jobs)
}

/// `None` means all namespaces.
pub async fn quotas(client: Client, namespace: Option<&str>) -> Result<Vec<QuotaObject>, ClusterError> {
    let mut quotas = Vec::new();
    for_each::<GpuQuota>(api_in(client, namespace), |quota| quotas.push(quota.decode())).await?;
    Ok(quotas)
}

/// Reads only metadata, so it costs little however large the jobs are.
pub async fn job_uids(client: Client, namespace: &str) -> Result<BTreeSet<JobUid>, ClusterError> {
    let api = Api::<RawJob>::namespaced(client, namespace);
    let mut uids = BTreeSet::new();
    let mut parameters = ListParams::default().limit(PAGE_SIZE);
    loop {
        let page = with_deadline(api.list_metadata(&parameters)).await?;
        uids.extend(page.items.into_iter().filter_map(|job| job.metadata.uid).map(JobUid::from));
        parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() {
            return Ok(uids);
        }
    }
}

/// Returns a namespace's jobs, and the digests that its jobs, services and cron jobs name, even in invalid specs.
pub async fn named_in(client: Client, namespace: &str) -> Result<Named, ClusterError> {
    let mut named = Named::default();
    // Read what makes jobs before the jobs, so that an upload is seen even if it is handed on and replaced meanwhile.
    for_each::<GpuService>(Api::namespaced(client.clone(), namespace), |service| {
        named.add_digests_in(&service.text_in_spec("/upload").unwrap_or_default())
    })
    .await?;
    for_each::<GpuCronJob>(Api::namespaced(client.clone(), namespace), |cron| {
        named.add_digests_in(&cron.text_in_spec("/jobTemplate/spec/upload").unwrap_or_default())
    })
    .await?;
    for_each::<GpuJob>(Api::namespaced(client, namespace), |job| {
        named.add_digests_in(&job.text_in_spec("/upload").unwrap_or_default());
        named.add_digests_in(job.status_json());
        named.jobs.insert(job.uid());
        // Only decoding shows the tasks that are packed.
        if job.text_in_status("/packedTasks").is_some()
            && let Ok(status) = job.decode().status
        {
            named.add_digests_in(&serde_json::to_string(&status).unwrap_or_default());
        }
    })
    .await?;
    Ok(named)
}

async fn for_each<K: Resource<DynamicType = ()> + Clone + Debug>(
    api: Api<Raw<K>>,
    mut visit: impl FnMut(Raw<K>),
) -> Result<(), ClusterError> {
    let mut parameters = ListParams::default().limit(PAGE_SIZE);
    loop {
        let page = with_deadline(api.list(&parameters)).await?;
        page.items.into_iter().for_each(&mut visit);
        parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() {
            return Ok(());
        }
    }
}
