//! What the command line writes. The controller itself never changes a spec.

use kube::api::{DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::core::GroupVersion;
use kube::discovery::{Scope, pinned_kind};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::object::RawJob;
use super::{ClusterError, bounded};
use crate::engine::io::JobRef;

/// Shared with `kubectl apply --server-side`, so that each can follow the other.
const FIELD_MANAGER: &str = "kubectl";

pub async fn amend_spec(client: Client, job: &JobRef, spec: Value) -> Result<(), ClusterError> {
    let patch = Patch::Merge(json!({"metadata": {"uid": job.uid}, "spec": spec}));
    let parameters = PatchParams { field_manager: Some("gpujob-cli".into()), ..PatchParams::default() };
    bounded(Api::<RawJob>::namespaced(client, &job.namespace).patch(&job.name, &parameters, &patch)).await.map(drop)
}

/// An object of any kind, and where it goes.
pub struct Target {
    api: Api<DynamicObject>,
    name: String,
    object: DynamicObject,
}

fn refused(error: impl ToString) -> ClusterError {
    ClusterError::Refused { code: 400, message: error.to_string() }
}

impl Target {
    /// `namespace` is for an object that names none.
    pub async fn find(client: &Client, namespace: &str, manifest: &Value) -> Result<Self, ClusterError> {
        let mut object: DynamicObject = serde_json::from_value(manifest.clone()).map_err(refused)?;
        let types = object.types.clone().ok_or(refused("it needs apiVersion and kind"))?;
        let GroupVersion { group, version } = types.api_version.parse().map_err(refused)?;
        let (resource, capabilities) =
            match bounded(pinned_kind(client, &GroupVersionKind { group, version, kind: types.kind })).await {
                Err(ClusterError::Refused { code: 404, .. }) => {
                    Err(refused(format!("the cluster does not have {}; install its CRDs", types.api_version)))
                }
                other => other,
            }?;
        // A manifest that was saved from a cluster has what only that cluster may set.
        let metadata = &mut object.metadata;
        (metadata.uid, metadata.resource_version, metadata.managed_fields) = (None, None, None);
        object.data.as_object_mut().map(|fields| fields.remove("status"));
        let api = match capabilities.scope {
            Scope::Cluster => Api::all_with(client.clone(), &resource),
            Scope::Namespaced => {
                Api::namespaced_with(client.clone(), metadata.namespace.as_deref().unwrap_or(namespace), &resource)
            }
        };
        let generated = metadata.generate_name.as_ref().map(|prefix| format!("{prefix:.55}{:08x}", fastrand::u32(..)));
        let name = metadata.name.take().or(generated).ok_or(refused("it needs metadata.name"))?;
        metadata.name = Some(name.clone());
        Ok(Self { api, name, object })
    }

    pub async fn apply(&self, dry_run: bool) -> Result<DynamicObject, ClusterError> {
        let parameters = PatchParams { dry_run, ..PatchParams::apply(FIELD_MANAGER).force().validation_strict() };
        bounded(self.api.patch(&self.name, &parameters, &Patch::Apply(&self.object))).await
    }

    /// An apply keeps what another tool has set, so a step that was taken out of the file could go on running. In that
    /// case the spec is first replaced whole.
    pub async fn apply_whole_spec(&self, dry_run: bool) -> Result<DynamicObject, ClusterError> {
        let (spec, merged) = (&self.object.data["spec"], self.apply(true).await);
        if !merged.as_ref().is_ok_and(|merged| merged.data["spec"] == *spec)
            && bounded(self.api.get_opt(&self.name)).await?.is_some()
        {
            let patch =
                serde_json::from_value(json!([{"op": "add", "path": "/spec", "value": spec}])).map_err(refused)?;
            let parameters =
                PatchParams { dry_run, field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() };
            let replaced =
                bounded(self.api.patch(&self.name, &parameters.validation_strict(), &Patch::<()>::Json(patch))).await?;
            if dry_run {
                return Ok(replaced);
            }
        }
        if dry_run { merged } else { self.apply(false).await }
    }
}
