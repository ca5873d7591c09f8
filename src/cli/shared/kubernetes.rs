//! Finding the cluster as kubectl does, and reading jobs from it.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use clap::Args;
use kube::config::KubeConfigOptions;
use kube::{Client, Config};

use super::kubeconfig;
use super::output::note;
use gpujob_core::api::{JobStatus, SERVICE_LABEL};
use gpujob_core::model::ids::{is_dns_label, is_subdomain};
use gpujob_core::model::objects::JobObject;
use gpujob_edges::kubernetes::{ClusterError, client, reads};

#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct KubeFlags {
    /// The namespace [default: the context's]
    #[arg(short, long, global = true, value_parser = parse_dns_label)]
    pub namespace: Option<String>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// [default: $KUBECONFIG, else ~/.kube/config, else the pod's account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<OsString>,
}

pub fn parse_dns_label(text: &str) -> Result<String, &'static str> {
    if !is_dns_label(text) {
        return Err("use 1 to 63 lower-case letters, digits and dashes");
    }
    Ok(text.into())
}

/// Also accepts a name with its kind in front, as `kubectl get -o name` prints it.
pub fn parse_job_name(text: &str) -> Result<String, &'static str> {
    let kinds = ["gpujob.gpujob.dev/", "gpujobs/", "gpujob/", "gj/"];
    let name = kinds.iter().find_map(|kind| text.strip_prefix(kind)).unwrap_or(text);
    if !is_subdomain(name) {
        return Err("a job's name has lower-case letters, digits, dashes and dots");
    }
    Ok(name.into())
}

impl KubeFlags {
    pub async fn connect(&self) -> anyhow::Result<Kubernetes> {
        let context = self.context.clone().filter(|name| !name.is_empty());
        let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
        let config = match kubeconfig::load(self.kubeconfig.as_deref().map(Path::new))? {
            Some(kubeconfig) => Config::from_custom_kubeconfig(kubeconfig, &options).await?,
            None if options.context.is_some() => bail!("--context needs a kubeconfig; set KUBECONFIG"),
            None => Config::incluster().context("cannot find Kubernetes; set KUBECONFIG, or run in a pod")?,
        };
        let context_namespace = config.default_namespace.clone();
        let namespace = self.namespace.clone().unwrap_or(context_namespace.clone());
        Ok(Kubernetes { namespace, context_namespace, client: client::connect(config)? })
    }
}

pub struct Kubernetes {
    pub client: Client,
    pub namespace: String,
    /// What `namespace` would be without `-n`.
    pub context_namespace: String,
}

pub struct VisibleJobs {
    pub jobs: Vec<JobObject>,
    pub are_all: bool,
}

impl Kubernetes {
    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self {
            client: self.client.clone(),
            namespace: namespace.into(),
            context_namespace: self.context_namespace.clone(),
        }
    }

    pub async fn job(&self, name: &str) -> anyhow::Result<Box<JobObject>> {
        match self.job_if_any(name).await? {
            Some(job) => Ok(job),
            None => {
                self.refuse_service(name).await?;
                Err(self.no_such_job(name))
            }
        }
    }

    /// Fails if the name is that of a GpuService and of no job. What cannot be read is left to the caller to meet.
    pub async fn refuse_service(&self, name: &str) -> anyhow::Result<()> {
        let is_service = matches!(reads::has_service(self.client.clone(), &self.namespace, name).await, Ok(true));
        if is_service && matches!(self.job_if_any(name).await, Ok(None)) {
            let list = format!("kubectl get gj -n {} -l {SERVICE_LABEL}={name}", self.namespace);
            bail!("{name} is a GpuService; name one of its replicas, which `{list}` shows");
        }
        Ok(())
    }

    pub async fn job_if_any(&self, name: &str) -> anyhow::Result<Option<Box<JobObject>>> {
        Ok(reads::job_if_any(self.client.clone(), &self.namespace, name).await?)
    }

    /// Falls back to the current namespace if the user may not list the jobs of the whole cluster.
    pub async fn all_jobs_if_allowed(&self) -> Result<VisibleJobs, ClusterError> {
        let Self { client, namespace, .. } = self;
        match reads::jobs(client.clone(), None).await {
            Err(ClusterError::Refused { code: 403, .. }) => {
                note(format!("Only the jobs of namespace {namespace} may be listed."));
                Ok(VisibleJobs { jobs: reads::jobs(client.clone(), Some(namespace)).await?, are_all: false })
            }
            other => Ok(VisibleJobs { jobs: other?, are_all: true }),
        }
    }

    pub fn no_such_job(&self, name: &str) -> anyhow::Error {
        anyhow!("there is no GpuJob {name} in namespace {}", self.namespace)
    }
}

/// Fails if the status could not be decoded.
pub fn status_of(job: &JobObject) -> anyhow::Result<&JobStatus> {
    job.status.as_ref().map_err(|problem| anyhow!("{}: {problem}", job.job.name))
}
