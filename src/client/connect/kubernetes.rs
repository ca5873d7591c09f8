//! Finding the cluster as kubectl does, and reading jobs from it.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use kube::config::KubeConfigOptions;
use kube::{Client, Config};

use super::kubeconfig;
use crate::events::Events;
use gpujob_core::api::SERVICE_LABEL;
use gpujob_core::model::objects::JobObject;
use gpujob_edges::kubernetes::{ClusterError, client, reads};

/// What is not set is found as kubectl finds it.
pub struct KubeSettings<'a> {
    pub kubeconfig: Option<&'a Path>,
    pub context: Option<&'a str>,
    pub namespace: Option<&'a str>,
}

#[derive(Clone)]
pub struct Kubernetes {
    pub client: Client,
    pub namespace: String,
    /// The namespace of the kubeconfig's context, even if the user has named another.
    pub context_namespace: String,
    pub events: Events,
}

pub struct VisibleJobs {
    pub jobs: Vec<JobObject>,
    pub are_all: bool,
}

impl Kubernetes {
    pub async fn connect(settings: KubeSettings<'_>, events: Events) -> Result<Self> {
        let options = KubeConfigOptions { context: settings.context.map(String::from), ..KubeConfigOptions::default() };
        let config = match kubeconfig::load(settings.kubeconfig)? {
            Some(kubeconfig) => Config::from_custom_kubeconfig(kubeconfig, &options).await?,
            None if options.context.is_some() => bail!("--context needs a kubeconfig; set KUBECONFIG"),
            None => Config::incluster().context("cannot find Kubernetes; set KUBECONFIG, or run in a pod")?,
        };
        let context_namespace = config.default_namespace.clone();
        let namespace = settings.namespace.unwrap_or(&context_namespace).into();
        Ok(Self { namespace, context_namespace, client: client::connect(config)?, events })
    }

    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self.clone() }
    }

    pub async fn job(&self, name: &str) -> Result<Box<JobObject>> {
        if let Some(job) = self.job_if_any(name).await? {
            return Ok(job);
        }
        self.refuse_service(name).await?;
        Err(self.no_such_job(name))
    }

    /// Fails if the name is that of a GpuService and of no job. A failed read is ignored, since the caller's own
    /// request will report the same problem.
    pub async fn refuse_service(&self, name: &str) -> Result<()> {
        let is_service = matches!(reads::has_service(self.client.clone(), &self.namespace, name).await, Ok(true));
        if is_service && matches!(self.job_if_any(name).await, Ok(None)) {
            let list = format!("kubectl get gj -n {} -l {SERVICE_LABEL}={name}", self.namespace);
            bail!("{name} is a GpuService; name one of its replicas, which `{list}` shows");
        }
        Ok(())
    }

    pub async fn job_if_any(&self, name: &str) -> Result<Option<Box<JobObject>>> {
        Ok(reads::job_if_any(self.client.clone(), &self.namespace, name).await?)
    }

    /// Without a namespace, lists the jobs of the whole cluster.
    pub async fn jobs(&self, namespace: Option<&str>) -> Result<Vec<JobObject>, ClusterError> {
        reads::jobs(self.client.clone(), namespace).await
    }

    /// Falls back to the current namespace if the user may not list the jobs of the whole cluster.
    pub async fn all_jobs_if_allowed(&self) -> Result<VisibleJobs, ClusterError> {
        let namespace = &self.namespace;
        match self.jobs(None).await {
            Err(ClusterError::Refused { code: 403, .. }) => {
                self.events.note(format!("Only the jobs of namespace {namespace} may be listed."));
                Ok(VisibleJobs { jobs: self.jobs(Some(namespace)).await?, are_all: false })
            }
            other => Ok(VisibleJobs { jobs: other?, are_all: true }),
        }
    }

    pub fn no_such_job(&self, name: &str) -> anyhow::Error {
        anyhow!("there is no GpuJob {name} in namespace {}", self.namespace)
    }
}
