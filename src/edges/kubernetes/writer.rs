//! The controller's writes. A write to a job is refused if the job's UID or resource version has changed.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, Client, CustomResourceExt, Resource};
use serde_json::{Value, json};

use super::object::{Raw, RawJob};
use super::request::{ClusterError, with_deadline};
use gpujob_core::api::{GpuJob, JobStatus, pack};
use gpujob_core::engine_io::{Change, WriteError};
use gpujob_core::model::ids::{JobRef, JobUid};
use gpujob_core::model::objects::{JobObject, Owner};

pub(super) const FIELD_MANAGER: &str = "gpujob";

/// Validation is strict, so that an outdated CRD refuses a status rather than storing it without the record of a
/// launch.
fn strict_parameters() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() }.validation_strict()
}

/// Stores `change` if the job is still at `version`. Returns the job as it stands after the write, or after the
/// conflict that refused it.
pub async fn write(client: Client, job: &JobRef, version: u64, change: Change) -> Result<Box<JobObject>, WriteError> {
    let api = Api::<RawJob>::namespaced(client, &job.namespace);
    let written = match change {
        Change::Status(status) => {
            let patch = fenced_patch(job, version, "/status", json!(pack(JobStatus::clone(&status))))?;
            with_deadline(api.patch_status(&job.name, &strict_parameters(), &patch)).await
        }
        Change::Finalizers(finalizers) => {
            let patch = fenced_patch(job, version, "/metadata/finalizers", json!(finalizers))?;
            with_deadline(api.patch(&job.name, &strict_parameters(), &patch)).await
        }
    };
    let answer = match written {
        Err(ClusterError::Refused { code: 409, .. }) => with_deadline(api.get(&job.name)).await,
        Err(ClusterError::Refused { code: 400 | 403 | 413 | 422, message }) => {
            return Err(WriteError::Refused(without_quoted_object(&message).into()));
        }
        other => other,
    };
    let current = match answer {
        Ok(current) => current.decode(),
        // Even a 404 counts as unknown, because only the watch may say that a job is gone.
        Err(error) => {
            tracing::debug!(job.namespace, job.name, %error, "a write failed");
            return Err(WriteError::Unknown);
        }
    };
    // An unchanged version means that nothing was stored. Reporting success would make the engine write again at once,
    // without end.
    if current.job.uid != job.uid || current.version <= version {
        return Err(WriteError::Unknown);
    }
    Ok(current)
}

/// Makes a JSON patch that sets `path`, and that the API server refuses unless the job has this UID and version.
fn fenced_patch(job: &JobRef, version: u64, path: &str, value: Value) -> Result<Patch<()>, WriteError> {
    let mut operations = json!([
        {"op": "test", "path": "/metadata/uid", "value": job.uid},
        {"op": "replace", "path": "/metadata/resourceVersion", "value": version.to_string()},
        {"op": "add", "path": path},
    ]);
    // The value is moved in afterwards, because `json!` would copy it.
    operations[2]["value"] = value;
    let patch = serde_json::from_value(operations).map_err(|error| WriteError::Refused(error.to_string()))?;
    Ok(Patch::Json(patch))
}

/// Removes the quoted object with which a strict validation error starts.
fn without_quoted_object(message: &str) -> &str {
    match message.rfind("strict decoding error") {
        Some(start) => &message[start..],
        None => message,
    }
}

/// Sets `status.message` alone, whatever version the job is at.
pub async fn write_message(client: Client, job: &JobRef, message: &str) -> Result<(), ClusterError> {
    let api = Api::<RawJob>::namespaced(client, &job.namespace);
    let patch = Patch::Merge(json!({"metadata": {"uid": job.uid}, "status": {"message": message}}));
    with_deadline(api.patch_status(&job.name, &strict_parameters(), &patch)).await?;
    Ok(())
}

/// With a `version`, a job that has been edited or run again since that version is not deleted.
pub async fn delete(client: Client, job: &JobRef, version: Option<u64>) -> Result<(), ClusterError> {
    let api = Api::<RawJob>::namespaced(client, &job.namespace);
    let preconditions =
        Preconditions { uid: Some(job.uid.to_string()), resource_version: version.map(|version| version.to_string()) };
    let parameters = DeleteParams::background().preconditions(preconditions);
    with_deadline(api.delete(&job.name, &parameters)).await?;
    Ok(())
}

pub async fn create_job(client: Client, owner: &Owner, name: &str, template: &Value) -> Result<(), ClusterError> {
    let job = job_from_template(owner, name, template)?;
    let api = Api::<DynamicObject>::namespaced_with(client, &owner.id.namespace, &GpuJob::api_resource());
    let parameters = PostParams { field_manager: Some(FIELD_MANAGER.into()), dry_run: false };
    with_deadline(api.create(&parameters, &job)).await?;
    Ok(())
}

/// Kubernetes deletes an object with this reference when its owner is deleted.
pub(super) fn owner_reference(kind: &str, name: &str, uid: &JobUid) -> OwnerReference {
    OwnerReference {
        api_version: GpuJob::api_version(&()).into(),
        kind: kind.into(),
        name: name.into(),
        uid: uid.to_string(),
        controller: Some(true),
        block_owner_deletion: None,
    }
}

fn job_from_template(owner: &Owner, name: &str, template: &Value) -> Result<DynamicObject, ClusterError> {
    let owner = owner_reference(&owner.kind.to_string(), &owner.id.name, &owner.id.uid);
    let metadata = json!({
        "name": name,
        "labels": template["metadata"]["labels"],
        "annotations": template["metadata"]["annotations"],
        "ownerReferences": [owner],
    });
    let mut job = DynamicObject::new(name, &GpuJob::api_resource()).data(json!({"spec": template["spec"]}));
    job.metadata = serde_json::from_value(metadata)
        .map_err(|error| ClusterError::Refused { code: 422, message: error.to_string() })?;
    Ok(job)
}

/// Merges fields into the status of a quota, a cron job or a service. With a `version`, the write is refused if the
/// object has changed.
pub async fn write_status<K: Resource<DynamicType = ()> + Clone + std::fmt::Debug>(
    client: &Client,
    namespace: &str,
    name: &str,
    version: Option<u64>,
    status: Value,
) -> Result<(), ClusterError> {
    let mut patch = json!({"status": status});
    if let Some(version) = version {
        patch["metadata"] = json!({"resourceVersion": version.to_string()});
    }
    let api = Api::<Raw<K>>::namespaced(client.clone(), namespace);
    with_deadline(api.patch_status(name, &PatchParams::default(), &Patch::Merge(patch))).await.map(drop)
}
