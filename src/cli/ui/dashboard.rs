//! What all requests share: the user's connection, and what is kept between requests.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequestParts, Path};
use http::request::Parts;
use kube::Client;
use moka::sync::Cache;

use super::problem::{Problem, ProblemKind};
use crate::shared::flags::parse_dns_label;
use gpujob_client::access::{AccessResult, ErrorKind, JobName};
use gpujob_client::connect::{Gateway, Installation, Kubernetes};
use gpujob_client::files::Item;
use gpujob_core::api::{GpuJob, GpuService};
use gpujob_core::model::ids::{is_dns_label, is_subdomain};
use gpujob_core::model::objects::{JobObject, ServiceObject};
use gpujob_edges::kubernetes::object::Raw;
use gpujob_edges::kubernetes::reads;
use gpujob_edges::kubernetes::watch::{Contents, Mirror};

/// A watch that no page has asked about for this long is ended.
const MIRROR_IDLE_TIME: Duration = Duration::from_secs(600);
/// How long a request waits for a new watch to list its objects.
const LIST_PATIENCE: Duration = Duration::from_secs(10);
/// Gateways expire, so that a newly installed or removed gpujob server is noticed.
const GATEWAY_LIFETIME: Duration = Duration::from_secs(60);
const TICKET_LIFETIME: Duration = Duration::from_secs(60);

pub struct Dashboard {
    pub installation: Installation,
    direct: bool,
    pub model_attribute: String,
    pub jobs: Mirrors<JobObject>,
    pub services: Mirrors<ServiceObject>,
    /// Keyed by ticket.
    pub downloads: Cache<String, ReadyFile>,
    gateways: Cache<String, Arc<Gateway>>,
}

#[derive(Clone)]
pub struct ReadyFile {
    pub job: JobName,
    pub file_name: String,
    pub file: Item,
    /// The id of the reader job that may have been started for the file.
    pub reader: String,
}

/// Watched copies of the objects of one kind, by namespace. The key `None` is the whole cluster.
pub struct Mirrors<T> {
    start: fn(Client, Option<&str>) -> Mirror<T>,
    running: Cache<Option<String>, Arc<Mirror<T>>>,
}

pub struct Visible<R> {
    pub result: R,
    /// The namespace that was read, if the user may not list the whole cluster.
    pub only_namespace: Option<String>,
}

impl Dashboard {
    pub fn new(installation: Installation, direct: bool, model_attribute: String) -> Self {
        Self {
            installation,
            direct,
            model_attribute,
            jobs: Mirrors::new(|client, namespace| Mirror::start(client, namespace, |job: Raw<GpuJob>| *job.decode())),
            services: Mirrors::new(|client, namespace| Mirror::start(client, namespace, Raw::<GpuService>::decode)),
            downloads: Cache::builder().time_to_live(TICKET_LIFETIME).build(),
            gateways: Cache::builder().time_to_live(GATEWAY_LIFETIME).build(),
        }
    }

    /// Sweeps the caches of watches for ever, because a cache drops what has expired only when it is used.
    pub async fn end_idle_watches(&self) {
        loop {
            tokio::time::sleep(MIRROR_IDLE_TIME).await;
            self.jobs.running.run_pending_tasks();
            self.services.running.run_pending_tasks();
        }
    }

    pub async fn job(&self, name: &JobName) -> Result<Box<JobObject>, Problem> {
        Ok(reads::job(self.installation.kubernetes.client.clone(), &name.namespace, &name.name).await?)
    }

    /// The gateway repeats no request, so that the page can show an outage at once.
    pub async fn gateway(&self, namespace: &str) -> AccessResult<Arc<Gateway>> {
        if let Some(gateway) = self.gateways.get(namespace) {
            return Ok(gateway);
        }
        let gateway = Gateway::connect(&self.installation.in_namespace(namespace), self.direct).await;
        let gateway = gateway.map_err(|error| ErrorKind::Failed.error(format!("{error:#}")))?;
        let gateway = Arc::new(gateway.with_patience(Duration::ZERO));
        self.gateways.insert(namespace.into(), gateway.clone());
        Ok(gateway)
    }
}

impl<T: Send + Sync + 'static> Mirrors<T> {
    fn new(start: fn(Client, Option<&str>) -> Mirror<T>) -> Self {
        Self { start, running: Cache::builder().time_to_idle(MIRROR_IDLE_TIME).build() }
    }

    /// Reads the whole cluster if the user may, else `namespace`, or the user's own namespace if that is empty.
    pub async fn read<R>(
        &self,
        kubernetes: &Kubernetes,
        namespace: &str,
        read: impl Fn(Vec<&T>) -> R,
    ) -> Result<Visible<R>, Problem> {
        match self.read_scope(kubernetes, None, &read).await {
            Err(problem) if problem.kind == ProblemKind::Forbidden => {}
            other => return Ok(Visible { result: other?, only_namespace: None }),
        }
        let namespace = parse_dns_label(if namespace.is_empty() { &kubernetes.namespace } else { namespace });
        let only_namespace = Some(namespace.map_err(|fix| ProblemKind::Failed.because(format!("namespace: {fix}")))?);
        Ok(Visible { result: self.read_scope(kubernetes, only_namespace.clone(), &read).await?, only_namespace })
    }

    async fn read_scope<R>(
        &self,
        kubernetes: &Kubernetes,
        namespace: Option<String>,
        read: &impl Fn(Vec<&T>) -> R,
    ) -> Result<R, Problem> {
        let start = || Arc::new((self.start)(kubernetes.client.clone(), namespace.as_deref()));
        let mirror = self.running.get_with_by_ref(&namespace, start);
        let answer = mirror.read(LIST_PATIENCE, |contents| match contents {
            Contents::Current(objects) => Ok(read(objects.values().collect())),
            Contents::Listing => Err(ProblemKind::StillListing.because("the list has not arrived yet")),
            Contents::Failed(error) => Err(Problem::from(error)),
        });
        match answer.await {
            Err(problem) if problem.kind == ProblemKind::NotFound => {
                Err(ProblemKind::NotInstalled.because("the cluster does not have gpujob's CRDs"))
            }
            other => other,
        }
    }
}

/// The job that a URL's path names. Both names are checked, since they go into requests to the API server.
pub struct JobPath(pub JobName);

impl<S: Send + Sync> FromRequestParts<S> for JobPath {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, state: &S) -> Result<Self, Problem> {
        match Path::<(String, String)>::from_request_parts(request, state).await {
            Ok(Path((namespace, name))) if is_dns_label(&namespace) && is_subdomain(&name) => {
                Ok(Self(JobName { namespace, name }))
            }
            _ => Err(ProblemKind::NotFound.because("that is not the name of a namespace and a job")),
        }
    }
}
