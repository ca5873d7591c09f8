//! What the proxy's and the controller's HTTP clients share.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use oci_client::errors::OciEnvelope;
use reqwest::{Certificate, Client, Response, redirect};

use gpujob_core::model::image::is_digest;
use gpujob_core::model::text;

pub const DIGEST_HEADER: &str = "Docker-Content-Digest";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ERROR_BYTES: usize = 16 << 10;

/// The client follows no redirect by itself. It trusts the authorities in `ca_file` besides the system's.
pub fn client(ca_file: Option<&Path>) -> Result<Client, String> {
    let mut builder = Client::builder()
        .redirect(redirect::Policy::none())
        .no_proxy()
        .user_agent(concat!("gpujob/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(SILENCE_TIMEOUT)
        .pool_max_idle_per_host(8);
    if let Some(path) = ca_file {
        let pem = std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
        match Certificate::from_pem_bundle(&pem) {
            Ok(certificates) if !certificates.is_empty() => builder = builder.tls_certs_merge(certificates),
            _ => return Err(format!("{} holds no PEM certificate", path.display())),
        }
    }
    builder.build().map_err(cause_of)
}

/// Gives `None` unless the header has a SHA-256 digest.
pub fn stated_digest(response: &Response) -> Option<&str> {
    response.headers().get(DIGEST_HEADER)?.to_str().ok().filter(|digest| is_digest(digest))
}

/// The innermost cause, without the URL.
pub fn cause_of(error: reqwest::Error) -> String {
    let error = error.without_url();
    let mut cause: &dyn Error = &error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    cause.to_string()
}

/// Gives `None` if the body is longer than `limit`.
pub async fn read_at_most(mut response: Response, limit: usize) -> reqwest::Result<Option<Bytes>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > limit {
            return Ok(None);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(Some(body.into()))
}

/// The first message in a registry's error, as one line.
pub async fn explanation(response: Response) -> Option<String> {
    let body = read_at_most(response, MAX_ERROR_BYTES).await.ok()??;
    let envelope: OciEnvelope = serde_json::from_slice(&body).ok()?;
    Some(text::line(&envelope.errors.first()?.message))
}
