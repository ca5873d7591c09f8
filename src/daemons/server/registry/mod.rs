//! The image proxy: a read-only registry through which agents pull. It has no login of its own, and stores no image.

mod routes;
#[cfg(test)]
mod tests;
mod transfer;

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use openssl::ssl::{Ssl, SslAcceptor};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_openssl::SslStream;

use super::listener::Certificate;
use gpujob_edges::fair_semaphore::{FairSemaphore, Permits};
use gpujob_edges::registry::Images;

/// Mesos asks for all layers of an image at once, each on a connection of its own.
const CONNECTIONS_AT_ONCE: usize = 4096;
/// Counts only the connections that have sent no request yet, since a Service may give all agents a node's address.
const SILENT_CONNECTIONS_PER_ADDRESS: usize = 2048;
/// For the handshake, and again for the request's head.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(2 * 3600);
/// Bounds a request's head, and what waits to be written.
const BUFFER_BYTES: usize = 64 << 10;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

pub struct Registry {
    pub listener: TcpListener,
    /// `None` only on loopback, where Mesos uses no TLS.
    pub certificate: Option<Certificate>,
    pub images: Images,
}

impl Registry {
    /// Never returns.
    pub async fn run(mut self) {
        raise_descriptor_limit();
        let router = routes::router(Arc::new(routes::Services::new(self.images)));
        let connections = Arc::new(Semaphore::new(CONNECTIONS_AT_ONCE));
        let silent_connections = FairSemaphore::new(CONNECTIONS_AT_ONCE, SILENT_CONNECTIONS_PER_ADDRESS);
        loop {
            let (connection, peer) = match self.listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("the image proxy cannot accept a connection: {error}");
                    sleep(PAUSE_AFTER_ERROR).await;
                    continue;
                }
            };
            let Ok(permit) = connections.clone().try_acquire_owned() else { continue };
            let Some(until_request) = silent_connections.try_acquire(&peer.ip().to_string()) else { continue };
            let served =
                serve(connection, until_request, self.certificate.as_mut().map(Certificate::acceptor), router.clone());
            tokio::spawn(async move {
                if let Ok(Err(error)) = timeout(CONNECTION_TIMEOUT, served).await {
                    tracing::debug!("a connection to the image proxy has failed: {error:#}");
                }
                drop(permit);
            });
        }
    }
}

/// The usual soft limit of 1,024 descriptors would let pulls starve the API.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

async fn serve(
    connection: TcpStream,
    until_request: Permits,
    tls: Option<SslAcceptor>,
    router: Router,
) -> anyhow::Result<()> {
    connection.set_nodelay(true)?;
    let router = TowerToHyperService::new(router);
    let until_request = Cell::new(until_request);
    let service = service_fn(move |request| {
        drop(until_request.take());
        router.call(request)
    });
    let mut http = http1::Builder::new();
    // A connection serves one request, so that `CONNECTION_TIMEOUT` is each request's own.
    http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT).keep_alive(false).max_buf_size(BUFFER_BYTES);
    let Some(acceptor) = tls else { return Ok(http.serve_connection(TokioIo::new(connection), service).await?) };
    let mut tls = SslStream::new(Ssl::new(acceptor.context())?, connection)?;
    timeout(REQUEST_TIMEOUT, Pin::new(&mut tls).accept()).await??;
    Ok(http.serve_connection(TokioIo::new(tls), service).await?)
}
