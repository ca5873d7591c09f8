//! Applies manifests and edits specs, for the command line. The controller itself never changes a spec.

use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, TypeMeta};
use kube::core::GroupVersion;
use kube::discovery::{ApiCapabilities, Scope, pinned_kind};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::object::RawJob;
use super::request::{ClusterError, with_deadline};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::objects::JobObject;

/// `kubectl apply --server-side` uses the same manager, so either tool can apply over the other's fields.
const FIELD_MANAGER: &str = "kubectl";
/// No object has this resource version, so an apply that names it can only create.
const VERSION_OF_NO_OBJECT: &str = "1";
/// An apply needs several tries, because each status write changes the resource version that the apply must match.
const TRIES_BETWEEN_STATUS_WRITES: usize = 5;

pub async fn amend_spec(client: Client, job: &JobRef, spec: Value) -> Result<(), ClusterError> {
    let patch = Patch::Merge(json!({"metadata": {"uid": job.uid}, "spec": spec}));
    let parameters = PatchParams { field_manager: Some("gpujob-cli".into()), ..PatchParams::default() };
    let api = Api::<RawJob>::namespaced(client, &job.namespace);
    with_deadline(api.patch(&job.name, &parameters, &patch)).await?;
    Ok(())
}

#[derive(Clone)]
pub struct Target {
    api: Api<DynamicObject>,
    name: String,
    /// Kept as it was written, so that the API server can report a misspelt field.
    pub object: Value,
}

/// How an apply to one generation of a job went.
enum Fenced {
    Applied(Box<DynamicObject>),
    /// Someone else has edited or deleted the job.
    Overtaken,
    /// The job's status changed before each try.
    Busy,
}

pub fn decode_job(object: &DynamicObject) -> Result<Box<JobObject>, ClusterError> {
    let text = serde_json::to_string(object).map_err(bad_request)?;
    Ok(serde_json::from_str::<RawJob>(&text).map_err(bad_request)?.decode())
}

impl Target {
    /// `namespace` is used if the manifest names no namespace.
    pub async fn find(client: &Client, namespace: &str, manifest: &Value) -> Result<Self, ClusterError> {
        let DynamicObject { types, metadata, .. } = serde_json::from_value(manifest.clone()).map_err(bad_request)?;
        let types = types.ok_or(bad_request("it needs apiVersion and kind"))?;
        let (resource, capabilities) = discover(client, types).await?;
        let api = match capabilities.scope {
            Scope::Cluster => Api::all_with(client.clone(), &resource),
            Scope::Namespaced => {
                Api::namespaced_with(client.clone(), metadata.namespace.as_deref().unwrap_or(namespace), &resource)
            }
        };
        let name = match (metadata.name, metadata.generate_name) {
            (Some(name), _) => name,
            (None, Some(prefix)) => format!("{prefix:.55}{:08x}", fastrand::u32(..)),
            (None, None) => return Err(bad_request("it needs metadata.name")),
        };
        Ok(Self { api, name, object: without_server_fields(manifest) })
    }

    pub async fn stored(&self) -> Result<Option<DynamicObject>, ClusterError> {
        with_deadline(self.api.get_opt(&self.name)).await
    }

    pub async fn apply(&self, dry_run: bool) -> Result<DynamicObject, ClusterError> {
        self.apply_as(&self.name, json!({}), dry_run).await
    }

    /// Fails if the job would be refused, and changes nothing.
    pub async fn try_job(&self) -> Result<(), ClusterError> {
        let Some(stored) = self.stored().await? else { return self.apply(true).await.map(drop) };
        refuse_deleted(&stored)?;
        if !self.apply_gives_the_written_spec().await {
            // Try the manifest as a new job, since an apply over the stored spec would test a mix of both specs.
            self.apply_as(&format!("dry-run-{:016x}", fastrand::u64(..)), json!({}), true).await?;
            self.replace_spec(Vec::new(), true).await?;
        }
        Ok(())
    }

    /// Applies the job only if nobody has created, edited or deleted it since `stored` was read, and otherwise returns
    /// `None`.
    ///
    /// If an apply would not give exactly the written spec, the spec is first replaced whole. An apply keeps fields
    /// that another tool has set, so a step that was taken out of the file could go on running.
    pub async fn apply_job(&self, stored: Option<&DynamicObject>) -> Result<Option<DynamicObject>, ClusterError> {
        let Some(stored) = stored else {
            return match self.apply_as(&self.name, json!({"resourceVersion": VERSION_OF_NO_OBJECT}), false).await {
                Err(ClusterError::Refused { code: 409, .. }) => Ok(None),
                created => created.map(Some),
            };
        };
        refuse_deleted(stored)?;
        if self.apply_gives_the_written_spec().await {
            match self.apply_to_generation_of(stored).await? {
                Fenced::Applied(applied) => return Ok(Some(*applied)),
                Fenced::Overtaken => return Ok(None),
                Fenced::Busy => {}
            }
        }
        let is_unedited = vec![
            json!({"op": "test", "path": "/metadata/uid", "value": stored.metadata.uid}),
            json!({"op": "test", "path": "/metadata/generation", "value": stored.metadata.generation}),
        ];
        let replaced = match self.replace_spec(is_unedited, false).await {
            Err(ClusterError::Refused { .. }) if self.same_generation_as(stored).await?.is_none() => return Ok(None),
            replaced => replaced?,
        };
        if let Fenced::Busy = self.apply_to_generation_of(&replaced).await? {
            self.merge_labels_and_annotations(&replaced).await?;
        }
        Ok(Some(replaced))
    }

    async fn apply_to_generation_of(&self, stored: &DynamicObject) -> Result<Fenced, ClusterError> {
        let mut version = stored.resource_version();
        for _ in 0..TRIES_BETWEEN_STATUS_WRITES {
            match self.apply_as(&self.name, json!({"uid": stored.uid(), "resourceVersion": version}), false).await {
                Err(ClusterError::Refused { code: 409, .. }) => {}
                applied => return Ok(Fenced::Applied(Box::new(applied?))),
            }
            let Some(latest) = self.same_generation_as(stored).await? else { return Ok(Fenced::Overtaken) };
            version = latest.resource_version();
        }
        Ok(Fenced::Busy)
    }

    /// The job as it is now, unless it has been edited or deleted since `earlier`.
    async fn same_generation_as(&self, earlier: &DynamicObject) -> Result<Option<DynamicObject>, ClusterError> {
        let generation = |job: &DynamicObject| (job.uid(), job.metadata.generation);
        Ok(self.stored().await?.filter(|latest| generation(latest) == generation(earlier)))
    }

    /// Tests this with a dry run.
    async fn apply_gives_the_written_spec(&self) -> bool {
        self.apply(true).await.is_ok_and(|merged| merged.data["spec"] == self.object["spec"])
    }

    /// `operations` are JSON patch operations, such as tests, that run before the replacement.
    async fn replace_spec(&self, mut operations: Vec<Value>, dry_run: bool) -> Result<DynamicObject, ClusterError> {
        operations.push(json!({"op": "add", "path": "/spec", "value": self.object["spec"]}));
        let patch = Patch::<()>::Json(serde_json::from_value(operations.into()).map_err(bad_request)?);
        let parameters = PatchParams { dry_run, field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() };
        with_deadline(self.api.patch(&self.name, &parameters, &patch)).await
    }

    async fn merge_labels_and_annotations(&self, job: &DynamicObject) -> Result<(), ClusterError> {
        let mut metadata = json!({"uid": job.uid()});
        for field in ["labels", "annotations"] {
            if self.object["metadata"][field].is_object() {
                metadata[field] = self.object["metadata"][field].clone();
            }
        }
        let parameters = PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() };
        let patch = Patch::Merge(json!({"metadata": metadata}));
        with_deadline(self.api.patch(&self.name, &parameters, &patch)).await.map(drop)
    }

    /// `fence` has the fields of `metadata` that the stored object must match.
    async fn apply_as(&self, name: &str, fence: Value, dry_run: bool) -> Result<DynamicObject, ClusterError> {
        let parameters = PatchParams { dry_run, ..PatchParams::apply(FIELD_MANAGER).force().validation_strict() };
        let mut object = self.object.clone();
        if let (Some(Value::Object(metadata)), Value::Object(fence)) = (object.get_mut("metadata"), fence) {
            metadata.insert("name".into(), name.into());
            metadata.extend(fence);
        }
        with_deadline(self.api.patch(name, &parameters, &Patch::Apply(object))).await
    }
}

fn refuse_deleted(job: &DynamicObject) -> Result<(), ClusterError> {
    if job.metadata.deletion_timestamp.is_some() {
        let message = format!("{} is being deleted; try again when it is gone", job.name_any());
        return Err(ClusterError::Refused { code: 409, message });
    }
    Ok(())
}

async fn discover(client: &Client, types: TypeMeta) -> Result<(ApiResource, ApiCapabilities), ClusterError> {
    let GroupVersion { group, version } = types.api_version.parse().map_err(bad_request)?;
    let kind = GroupVersionKind { group, version, kind: types.kind };
    match with_deadline(pinned_kind(client, &kind)).await {
        Err(ClusterError::Refused { code: 404, .. }) => {
            Err(bad_request(format!("the cluster does not have {}; install its CRDs", types.api_version)))
        }
        other => other,
    }
}

/// Removes the fields that only the API server may set, which a manifest saved from a cluster still has.
fn without_server_fields(manifest: &Value) -> Value {
    let mut object = manifest.clone();
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|field, _| !["uid", "resourceVersion", "managedFields"].contains(&field.as_str()));
    }
    object
}

fn bad_request(error: impl ToString) -> ClusterError {
    ClusterError::Refused { code: 400, message: error.to_string() }
}
