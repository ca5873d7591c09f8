//! Finding the cluster as kubectl does, and reading jobs from it.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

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
        let mut config = load_config(&settings).await?;
        if config.default_namespace.is_empty() {
            config.default_namespace = "default".into();
        }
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

/// Uses the pod's account only if no kubeconfig is named and the default one does not exist. kube's own `Config::infer`
/// would do so after any error, and a mistyped path would then reach the cluster in whose pod the command runs.
async fn load_config(settings: &KubeSettings<'_>) -> Result<Config> {
    let listed = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
    let named = settings.kubeconfig.or(listed.as_deref().map(Path::new));
    let has_default = std::env::home_dir().is_some_and(|home| home.join(".kube/config").exists());
    if named.is_none() && !has_default {
        ensure!(settings.context.is_none(), "--context needs a kubeconfig; set KUBECONFIG");
        return Config::incluster().context("cannot find Kubernetes; set KUBECONFIG, or run in a pod");
    }
    let failure = || format!("cannot use the kubeconfig {}", named.unwrap_or(Path::new("~/.kube/config")).display());
    let kubeconfig = settings.kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from).with_context(failure)?;
    let context = settings.context.map(String::from).or(kubeconfig.current_context.clone());
    if context.as_deref().is_none_or(str::is_empty) {
        bail!("{}: no context is chosen; give --context, or run `kubectl config use-context NAME`", failure());
    }
    let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
    Config::from_custom_kubeconfig(kubeconfig, &options).await.with_context(failure)
}
