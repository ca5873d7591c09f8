//! The image proxy: a read-only registry through which agents pull. It has no login of its own, and stores no image.

mod routes;
mod transfer;

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use openssl::ssl::{Ssl, SslAcceptor};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_openssl::SslStream;
use tower::Layer;

use super::listener::Certificate;
use gpujob_edges::fair_semaphore::FairSemaphore;
use gpujob_edges::registry::Images;

/// Mesos asks for all layers of an image at once, each on a connection of its own.
const CONNECTIONS_AT_ONCE: usize = 4096;
const CONNECTIONS_PER_ADDRESS: usize = 2048;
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
        let connections = FairSemaphore::new(CONNECTIONS_AT_ONCE, CONNECTIONS_PER_ADDRESS);
        loop {
            let (connection, peer) = match self.listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("the image proxy cannot accept a connection: {error}");
                    sleep(PAUSE_AFTER_ERROR).await;
                    continue;
                }
            };
            let Some(permits) = connections.try_acquire(&peer.ip().to_string()) else { continue };
            let served = serve(connection, peer, self.certificate.as_mut().map(Certificate::acceptor), router.clone());
            tokio::spawn(async move {
                if let Ok(Err(error)) = timeout(CONNECTION_TIMEOUT, served).await {
                    tracing::debug!("a connection to the image proxy has failed: {error:#}");
                }
                drop(permits);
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
    peer: SocketAddr,
    tls: Option<SslAcceptor>,
    router: Router,
) -> anyhow::Result<()> {
    connection.set_nodelay(true)?;
    let service = TowerToHyperService::new(Extension(peer.ip()).layer(router));
    let mut http = http1::Builder::new();
    // A connection serves one request, so that `CONNECTION_TIMEOUT` is each request's own.
    http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT).keep_alive(false).max_buf_size(BUFFER_BYTES);
    let Some(acceptor) = tls else { return Ok(http.serve_connection(TokioIo::new(connection), service).await?) };
    let mut tls = SslStream::new(Ssl::new(acceptor.context())?, connection)?;
    timeout(REQUEST_TIMEOUT, Pin::new(&mut tls).accept()).await??;
    Ok(http.serve_connection(TokioIo::new(tls), service).await?)
}
