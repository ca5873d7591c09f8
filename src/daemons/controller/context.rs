//! The settings and clients that every part of the controller shares.

use std::sync::Arc;
use std::time::Duration;

use kube::Client;

use super::executor::ExecutorSource;
use super::metrics::Metrics;
use gpujob_edges::mesos::directory::Directory;
use gpujob_edges::mesos::discovery::Masters;
use gpujob_edges::mesos::http::Http;
use gpujob_edges::mesos::session::Identity;
use gpujob_edges::registry::Resolver;
use gpujob_edges::store::Store;
use gpujob_engine::config::Config;

pub struct Controller {
    pub client: Client,
    /// The namespace of the Lease and of the controller's ConfigMaps.
    pub namespace: String,
    /// This replica's unique name.
    pub instance: String,
    pub lease_duration: Duration,
    pub config: Config,
    pub masters: Masters,
    pub identity: Identity,
    pub master_http: Http,
    pub agent_http: Http,
    pub directory: Directory,
    pub store: Option<StoreClients>,
    /// The certificates in `--store-ca-file`, in PEM.
    pub store_authorities: Option<String>,
    pub image_resolver: Option<Resolver>,
    pub executor: ExecutorSource,
    /// The controller subscribes again if the master sends nothing for this long.
    pub silence: Duration,
    pub metrics: Arc<Metrics>,
}

/// The clients that only the store's thread uses, so that no connection of a transfer is on the engine's thread.
pub struct StoreClients {
    pub store: Store,
    pub agent_http: Http,
}
