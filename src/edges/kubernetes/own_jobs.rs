//! Creates, counts and deletes the jobs that gpujob generates itself, such as those that read a workspace.

use kube::api::{DynamicObject, ListParams, PostParams};
use kube::{Api, Client, CustomResourceExt};

use super::object::RawJob;
use super::request::{ClusterError, with_deadline};
use gpujob_core::api::GpuJob;
use gpujob_core::model::ids::JobRef;

/// The creation is refused if a job of that name exists.
pub async fn create(
    client: Client,
    namespace: &str,
    job: &DynamicObject,
    dry_run: bool,
) -> Result<JobRef, ClusterError> {
    let api = Api::<DynamicObject>::namespaced_with(client, namespace, &GpuJob::api_resource());
    let created = with_deadline(api.create(&PostParams { dry_run, field_manager: None }, job)).await?.metadata;
    Ok(JobRef {
        uid: created.uid.unwrap_or_default().into(),
        namespace: namespace.into(),
        name: created.name.unwrap_or_default(),
    })
}

pub async fn delete(client: Client, job: &JobRef) -> Result<(), ClusterError> {
    super::writer::delete(client, job, None).await
}

pub async fn count_with_label(client: Client, namespace: &str, label: &str) -> Result<usize, ClusterError> {
    let api = Api::<RawJob>::namespaced(client, namespace);
    Ok(with_deadline(api.list_metadata(&ListParams::default().labels(label))).await?.items.len())
}
