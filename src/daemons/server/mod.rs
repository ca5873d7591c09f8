//! The aggregated API `subresources.gpujob.dev/v1`. The API server passes requests on to it, so Kubernetes' own
//! permissions and audit log cover logs, files, uploads and sessions. Replicas share no state in memory.

mod authentication;
mod authorization;
mod background;
mod issuer;
mod limiter;
mod listener;
mod registry;
mod retention;
mod routes;
mod storage;
mod uploads;
mod websocket;

use std::sync::Arc;
use std::time::Duration;

pub use issuer::Issuer;
use kube::Client;
pub use listener::Certificate;
pub use registry::Registry;
use tokio::net::TcpListener;

use self::authentication::Authenticator;
use self::authorization::Authorizer;
use self::limiter::Limiter;
use self::routes::Services;
use self::storage::Storage;
use self::uploads::Uploads;
use gpujob_client::access::Access;
use gpujob_edges::fair_semaphore::FairSemaphore;
use gpujob_edges::store::Store;

/// A listing can take tens of megabytes.
const LISTINGS_AT_ONCE: usize = 4;
const LISTINGS_PER_NAMESPACE: usize = 2;
/// A read of a log takes up to 2 MB, and a transfer of a file half of that.
const LOG_READS_AT_ONCE: usize = 32;
const LOG_READS_PER_NAMESPACE: usize = 8;
const TRANSFERS_AT_ONCE: usize = 96;
const TRANSFERS_PER_NAMESPACE: usize = 32;
/// A batch holds several blobs or many small files in memory.
const BATCHES_AT_ONCE: usize = 16;
const BATCHES_PER_NAMESPACE: usize = 8;
/// One sample of a job's usage asks up to 64 agents, twice each.
const SAMPLES_AT_ONCE: usize = 48;
const SAMPLES_PER_NAMESPACE: usize = 16;
/// A session takes up to three descriptors, and a server may have only 1,024.
const SESSIONS_AT_ONCE: usize = 256;
const SESSIONS_PER_NAMESPACE: usize = 64;

pub struct Server {
    pub client: Client,
    pub certificate: Certificate,
    pub access: Access,
    pub store: Option<Store>,
    pub max_upload_bytes: u64,
    pub retention: Duration,
}

impl Server {
    /// Never returns.
    pub async fn run(self, listener: TcpListener) {
        let services = Arc::new(Services {
            authenticator: Authenticator::default(),
            authorizer: Authorizer::new(self.client.clone()),
            access: self.access,
            listings: Limiter::new(LISTINGS_AT_ONCE, LISTINGS_PER_NAMESPACE),
            log_reads: Limiter::new(LOG_READS_AT_ONCE, LOG_READS_PER_NAMESPACE),
            transfers: Limiter::new(TRANSFERS_AT_ONCE, TRANSFERS_PER_NAMESPACE),
            batches: Limiter::new(BATCHES_AT_ONCE, BATCHES_PER_NAMESPACE),
            samples: Limiter::new(SAMPLES_AT_ONCE, SAMPLES_PER_NAMESPACE),
            sessions: FairSemaphore::new(SESSIONS_AT_ONCE, SESSIONS_PER_NAMESPACE),
            storage: self.store.clone().map(|store| Storage::new(self.client.clone(), store, self.retention)),
            uploads: self.store.clone().map(|store| Uploads::new(self.client.clone(), store, self.max_upload_bytes)),
        });
        let expire = async {
            if let Some(store) = &self.store {
                retention::run(store, &self.client, self.retention).await;
            }
        };
        tokio::join!(
            listener::serve(listener, self.certificate, routes::router(services.clone())),
            services.authenticator.keep_up_to_date(&self.client),
            expire,
        );
    }
}
