//! HTTP, to the agent, to the store, and to a step's own port.
//!
//! TLS comes from s2n-tls. Mesos's stock ciphers have RSA key exchange, which rustls lacks, and a static OpenSSL would
//! double the program's size.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::header::HOST;
use http::uri::Authority;
use http::{Request, Response, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper_util::rt::TokioIo;
use s2n_tls::config::{Builder, Config};
use s2n_tls::security::Policy;
use s2n_tls_tokio::TlsConnector;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

/// This policy of s2n-tls has TLS 1.3 and the usual ciphers of 1.2, and also Mesos's AES128-SHA.
const CIPHERS: &str = "20190801";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// Trusts no authority yet.
pub fn tls_settings() -> Result<Builder> {
    let mut settings = Config::builder();
    settings.with_system_certs(false)?.set_security_policy(&Policy::from_version(CIPHERS)?)?;
    // By default s2n-tls reports an error only after up to 30 seconds, and a restarted agent does not wait that long.
    settings.set_max_blinding_delay(0)?;
    Ok(settings)
}

/// Sends the request on a connection of its own, with TLS if `tls` is given. No error has the request's path or query.
pub async fn send(request: Request<Full<Bytes>>, tls: Option<&Config>) -> Result<Response<Incoming>> {
    Client::default().send_repeatable(request, tls).await
}

/// Keeps its last connection for the next request to the same host.
#[derive(Default)]
pub struct Client {
    kept: Option<Connection>,
}

struct Connection {
    authority: Authority,
    has_tls: bool,
    sender: SendRequest<Full<Bytes>>,
}

impl Client {
    /// Like `send`. If a kept connection fails, the request is sent again on a new connection, since a server may close
    /// an idle connection at any time.
    pub async fn send_repeatable(
        &mut self,
        mut request: Request<Full<Bytes>>,
        tls: Option<&Config>,
    ) -> Result<Response<Incoming>> {
        let authority = request.uri().authority().context("the address has no host")?.clone();
        request.headers_mut().insert(HOST, authority.as_str().parse()?);
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        let exchange = async {
            if let Some(mut kept) = self.kept.take()
                && kept.authority == authority
                && kept.has_tls == tls.is_some()
                && kept.sender.ready().await.is_ok()
                && let Ok(response) = kept.sender.send_request(request.clone()).await
            {
                self.kept = Some(kept);
                return Ok(response);
            }
            let mut sender = connect(&authority, tls).await?;
            let response = sender.send_request(request).await?;
            self.kept = Some(Connection { authority, has_tls: tls.is_some(), sender });
            Ok(response)
        };
        tokio::time::timeout(ANSWER_TIMEOUT, exchange).await.context("no answer")?
    }
}

async fn connect(authority: &Authority, tls: Option<&Config>) -> Result<SendRequest<Full<Bytes>>> {
    let host = authority.host().trim_matches(['[', ']']);
    let port = authority.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
    let connection = TcpStream::connect((host, port)).await?;
    connection.set_nodelay(true)?;
    match tls {
        Some(tls) => shake_hands(TlsConnector::new(tls.clone()).connect(host, connection).await?).await,
        None => shake_hands(connection).await,
    }
}

async fn shake_hands(
    connection: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> Result<SendRequest<Full<Bytes>>> {
    let (sender, driver) = hyper::client::conn::http1::handshake(TokioIo::new(connection)).await?;
    tokio::spawn(driver);
    Ok(sender)
}
