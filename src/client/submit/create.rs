//! Creates a job from a spec, without a manifest.

use anyhow::{anyhow, bail};
use kube::CustomResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::git::COMMIT_ANNOTATION;
use super::options::Options;
use super::submission::Started;
use super::upload::Upload;
use crate::connect::Kubernetes;
use crate::watch::Awaited;
use gpujob_core::api::{GpuJob, GpuJobSpec};
use gpujob_core::model::ids::JobRef;
use gpujob_core::plan::Plan;
use gpujob_core::plan::policy::Policy;
use gpujob_edges::kubernetes::{ClusterError, own_jobs};

/// Fails if the name is taken, since a change to that job could stop a week's work.
pub async fn create(kubernetes: &Kubernetes, mut spec: GpuJobSpec, options: &Options) -> anyhow::Result<Started> {
    Plan::new(&spec, &JobRef::default(), &Policy::unlimited()).map_err(|problem| anyhow!("{problem}"))?;
    let name = options.name.clone().unwrap_or_else(|| format!("run-{:08x}", fastrand::u32(..)));
    let commit = options.commit.as_deref();
    if let Some(folder) = &options.upload {
        create_job(kubernetes, &name, &spec, commit, true).await?;
        let upload = Upload::pack(folder, kubernetes, [kubernetes.namespace.clone()].into()).await?;
        spec.upload = Some(upload.digest.to_string());
        upload.send().await?;
    }
    let job = create_job(kubernetes, &name, &spec, commit, false).await?;
    kubernetes.events.note(format!("gpujob/{name} created"));
    let awaited = Awaited::created(job, spec);
    Ok(Started { awaited, earlier_launches: 0, tasks_going_on: Vec::new(), why_nothing_runs: None })
}

async fn create_job(
    kubernetes: &Kubernetes,
    name: &str,
    spec: &GpuJobSpec,
    commit: Option<&str>,
    dry_run: bool,
) -> anyhow::Result<JobRef> {
    let mut object = DynamicObject::new(name, &GpuJob::api_resource()).data(json!({"spec": spec}));
    object.metadata.annotations = commit.map(|commit| [(COMMIT_ANNOTATION.into(), commit.into())].into());
    match own_jobs::create(kubernetes.client.clone(), &kubernetes.namespace, &object, dry_run).await {
        Err(ClusterError::Refused { code: 409, .. }) => {
            bail!("there is a GpuJob {name} already; choose another --name, or leave that flag out")
        }
        created => Ok(created?),
    }
}
