//! Live reads: of the objects that a step names, of the installed CRD, and of whether a job exists.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::{ByteString, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::api::ListParams;
use kube::{Api, Client, CustomResourceExt};

use super::object::RawJob;
use super::{ClusterError, bounded};
use crate::api::{GpuJob, missing_fields};
use crate::engine::io::{Contents, Found, Hidden, JobObject, JobRef, Store, Wanted};

pub async fn references(client: &Client, namespace: &str, wanted: Wanted) -> Result<Found, ClusterError> {
    let reads = wanted.into_iter().map(async |(store, name)| {
        let found = match store {
            Store::Secret => bounded(Api::<Secret>::namespaced(client.clone(), namespace).get_opt(&name))
                .await?
                .map(|secret| contents(secret.metadata, None, secret.data)),
            Store::ConfigMap => bounded(Api::<ConfigMap>::namespaced(client.clone(), namespace).get_opt(&name))
                .await?
                .map(|map| contents(map.metadata, map.data, map.binary_data)),
        };
        Ok(found.map(|contents| ((store, name), contents)))
    });
    Ok(try_join_all(reads).await?.into_iter().flatten().collect())
}

fn contents(
    metadata: ObjectMeta,
    text: Option<BTreeMap<String, String>>,
    bytes: Option<BTreeMap<String, ByteString>>,
) -> Contents {
    let text = text.into_iter().flatten().map(|(key, value)| (key, value.into_bytes()));
    let bytes = bytes.into_iter().flatten().map(|(key, value)| (key, value.0));
    Contents { version: metadata.resource_version.unwrap_or_default(), data: Hidden(text.chain(bytes).collect()) }
}

pub async fn missing_crd_fields(client: &Client) -> Result<Vec<String>, ClusterError> {
    let installed = bounded(Api::<CustomResourceDefinition>::all(client.clone()).get(GpuJob::crd_name())).await?;
    Ok(missing_fields(&serde_json::json!(installed)))
}

pub async fn job(client: Client, job: &JobRef) -> Result<Box<JobObject>, ClusterError> {
    bounded(Api::<RawJob>::namespaced(client, &job.namespace).get(&job.name)).await.map(RawJob::decode)
}

pub async fn job_exists(client: Client, namespace: &str, uid: &str) -> Result<bool, ClusterError> {
    let jobs = bounded(Api::<RawJob>::namespaced(client, namespace).list(&ListParams::default())).await?;
    Ok(jobs.iter().any(|job| job.uid() == uid))
}
