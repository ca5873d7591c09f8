//! Changes `urgentJobs` in a namespace's GpuQuotas, for `gpujob expedite`.

use kube::api::{DynamicObject, ListParams, PostParams};
use kube::{Api, Client, CustomResourceExt};
use serde_json::{Value, json};

use super::request::{ClusterError, with_deadline};
use gpujob_core::api::GpuQuota;

/// The GpuQuota to which `expedite` adds jobs. It sets no limit, and is separate so that GitOps tools leave it alone.
const OWN_QUOTA: &str = "urgent-jobs";
const FIELD: &str = "urgentJobs";

pub struct UrgentJobs(Api<DynamicObject>);

fn names_in(quota: &DynamicObject) -> Vec<Value> {
    quota.data["spec"][FIELD].as_array().cloned().unwrap_or_default()
}

impl UrgentJobs {
    pub fn of(client: Client, namespace: &str) -> Self {
        Self(Api::namespaced_with(client, namespace, &GpuQuota::api_resource()))
    }

    pub async fn add(&self, job: &str) -> Result<(), ClusterError> {
        let Some(quota) = with_deadline(self.0.get_opt(OWN_QUOTA)).await? else {
            let quota = DynamicObject::new(OWN_QUOTA, &GpuQuota::api_resource()).data(json!({"spec": {FIELD: [job]}}));
            return check_kept(&with_deadline(self.0.create(&PostParams::default(), &quota)).await?);
        };
        let mut names = names_in(&quota);
        if !names.contains(&json!(job)) {
            names.push(json!(job));
        }
        check_kept(&self.replace(quota, names).await?)
    }

    /// Returns whether any quota named the job.
    pub async fn remove(&self, job: &str) -> Result<bool, ClusterError> {
        let mut was_named = false;
        for quota in with_deadline(self.0.list(&ListParams::default())).await? {
            let mut names = names_in(&quota);
            if names.contains(&json!(job)) {
                names.retain(|name| name != job);
                self.replace(quota, names).await?;
                was_named = true;
            }
        }
        Ok(was_named)
    }

    /// The write is refused if the quota has changed since it was read.
    async fn replace(&self, mut quota: DynamicObject, names: Vec<Value>) -> Result<DynamicObject, ClusterError> {
        if let Some(Value::Object(spec)) = quota.data.get_mut("spec") {
            spec.insert(FIELD.into(), names.into());
        }
        let name = quota.metadata.name.clone().unwrap_or_default();
        with_deadline(self.0.replace(&name, &PostParams::default(), &quota)).await
    }
}

/// Checks that the write has kept `urgentJobs`, since an outdated CRD drops the field without an error.
fn check_kept(stored: &DynamicObject) -> Result<(), ClusterError> {
    if names_in(stored).is_empty() {
        let message = "the installed CRD has no spec.urgentJobs; apply the output of `gpujob crd`".into();
        return Err(ClusterError::Refused { code: 422, message });
    }
    Ok(())
}
