//! HTTP, to the agent, to the store, and to a step's own port.
//!
//! TLS comes from s2n-tls. Mesos's stock ciphers have RSA key exchange, which rustls lacks, and a static OpenSSL would
//! double the program's size.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::header::HOST;
use http::{Request, Response, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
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
pub async fn send(mut request: Request<Full<Bytes>>, tls: Option<&Config>) -> Result<Response<Incoming>> {
    let authority = request.uri().authority().context("the address has no host")?.clone();
    let host = authority.host().trim_matches(['[', ']']);
    let port = authority.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
    request.headers_mut().insert(HOST, authority.as_str().parse()?);
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let exchange = async {
        let connection = TcpStream::connect((host, port)).await?;
        connection.set_nodelay(true)?;
        match tls {
            Some(tls) => send_on(TlsConnector::new(tls.clone()).connect(host, connection).await?, request).await,
            None => send_on(connection, request).await,
        }
    };
    tokio::time::timeout(ANSWER_TIMEOUT, exchange).await.context("no answer")?
}

async fn send_on(
    connection: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Full<Bytes>>,
) -> Result<Response<Incoming>> {
    let (mut sender, driver) = hyper::client::conn::http1::handshake(TokioIo::new(connection)).await?;
    tokio::spawn(driver);
    Ok(sender.send_request(request).await?)
}
