//! Accepts TLS connections, and tells each request which certificates its client has shown.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use openssl::ssl::{Ssl, SslAcceptor, SslFiletype, SslMethod, SslOptions, SslSessionCacheMode, SslVerifyMode};
use openssl::x509::X509;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_openssl::SslStream;
use tower::Layer;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the API server keeps an idle connection, so that this server never closes one as a request arrives.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const RELOAD_PERIOD: Duration = Duration::from_secs(60);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// The client's certificate, followed by the rest of its chain. The handshake proves only that the client has the key
/// to its own certificate; `authentication` checks the chain.
#[derive(Clone)]
pub struct ClientCertificates(pub Arc<[X509]>);

/// The files are read again now and then, so a renewed certificate needs no restart.
pub struct Certificate {
    /// What the two files' flags begin with.
    flag_prefix: &'static str,
    chain_file: PathBuf,
    key_file: PathBuf,
    acceptor: SslAcceptor,
    loaded: Instant,
}

impl Certificate {
    pub fn load(flag_prefix: &'static str, chain_file: PathBuf, key_file: PathBuf) -> anyhow::Result<Self> {
        let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
        let chain = builder.set_certificate_chain_file(&chain_file);
        chain.with_context(|| format!("cannot use {flag_prefix}-cert-file {}", chain_file.display()))?;
        let key = builder.set_private_key_file(&key_file, SslFiletype::PEM).and_then(|()| builder.check_private_key());
        key.with_context(|| format!("cannot use {flag_prefix}-key-file {}", key_file.display()))?;
        // Accept any client here, and check each request instead: probes have no certificate, and the authorities can
        // change.
        builder.set_verify_callback(SslVerifyMode::PEER, |_, _| true);
        // Resume no sessions, because a resumed session lacks the client's chain.
        builder.set_session_cache_mode(SslSessionCacheMode::OFF);
        builder.set_options(SslOptions::NO_TICKET);
        builder.set_num_tickets(0)?;
        Ok(Self { flag_prefix, chain_file, key_file, acceptor: builder.build(), loaded: Instant::now() })
    }

    pub(super) fn acceptor(&mut self) -> SslAcceptor {
        if self.loaded.elapsed() > RELOAD_PERIOD {
            self.loaded = Instant::now();
            match Self::load(self.flag_prefix, self.chain_file.clone(), self.key_file.clone()) {
                Ok(renewed) => *self = renewed,
                Err(error) => tracing::warn!("the earlier certificate stays in use: {error:#}"),
            }
        }
        self.acceptor.clone()
    }
}

/// Never returns.
pub async fn serve(listener: TcpListener, mut certificate: Certificate, router: Router) {
    loop {
        match listener.accept().await {
            Ok((connection, _)) => {
                let served = serve_connection(connection, certificate.acceptor(), router.clone());
                tokio::spawn(async {
                    if let Err(error) = served.await {
                        tracing::debug!("a connection has failed: {error:#}");
                    }
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

async fn serve_connection(connection: TcpStream, acceptor: SslAcceptor, router: Router) -> anyhow::Result<()> {
    connection.set_nodelay(true)?;
    let mut tls = SslStream::new(Ssl::new(acceptor.context())?, connection)?;
    timeout(HANDSHAKE_TIMEOUT, Pin::new(&mut tls).accept()).await??;
    let chain = tls.ssl().peer_cert_chain().into_iter().flatten().map(ToOwned::to_owned);
    let certificates = ClientCertificates(tls.ssl().peer_certificate().into_iter().chain(chain).collect());
    let service = TowerToHyperService::new(Extension(certificates).layer(router));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    // Use vectored writes. Otherwise hyper copies each answer into a buffer, which frees the answer's permits before it
    // is sent.
    http.writev(true);
    Ok(http.serve_connection(TokioIo::new(tls), service).with_upgrades().await?)
}
