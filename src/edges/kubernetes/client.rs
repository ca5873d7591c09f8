//! The connection to the API server.

use std::collections::BTreeMap;

use hyper_util::client::legacy::Client as HttpClient;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use openssl::x509::X509;
use tower::{BoxError, ServiceBuilder, service_fn};

use crate::throttle::Throttle;

/// Caps each connection's buffer, because a connection never shrinks its buffer.
const BUFFER_BYTES: usize = 32 << 10;
const LEASE_GROUP: &str = "coordination.k8s.io";

/// Makes a client that repeats no request: the engine paces its own retries, and must hear of a failure before the
/// Mesos offer for a launch expires.
///
/// After a 429, requests of the same kind wait out its `Retry-After`. Requests for the Lease never wait, so that a
/// leader does not lose the Lease because of its own writes.
pub fn connect(config: Config) -> kube::Result<Client> {
    let namespace = config.default_namespace.clone();
    let unthrottled = connect_unthrottled(config)?;
    let mut throttles = BTreeMap::<RequestKind, Throttle>::new();
    let service = service_fn(move |request: http::Request<Body>| {
        let kind = RequestKind::of(request.uri());
        let is_for_lease = kind.group == LEASE_GROUP;
        let throttle = throttles.entry(kind).or_default().clone();
        let unthrottled = unthrottled.clone();
        async move {
            if !is_for_lease {
                throttle.wait().await;
            }
            let response = unthrottled.send(request).await?;
            throttle.observe(response.status(), response.headers());
            Ok::<_, kube::Error>(response)
        }
    });
    Ok(Client::new(service, namespace))
}

/// Requests of one kind share a throttle. The API server also limits Events and watches separately, and a 429 for one
/// of those is no reason to delay a job's result.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RequestKind {
    group: String,
    is_watch: bool,
}

impl RequestKind {
    fn of(uri: &http::Uri) -> Self {
        // The core group is served under `/api/`, and its name is empty.
        let group = uri.path().strip_prefix("/apis/").and_then(|rest| rest.split('/').next()).unwrap_or_default();
        let is_watch = uri.query().is_some_and(|query| query.contains("watch=true"));
        Self { group: group.into(), is_watch }
    }
}

/// Builds the client by hand to turn Nagle's algorithm off. kube leaves it on, which delays a large status by 40 ms.
fn connect_unthrottled(mut config: Config) -> kube::Result<Client> {
    // An OpenSSL that is compiled in, as in the wheel, does not know where this system keeps its authorities.
    if cfg!(feature = "vendored-openssl") && config.root_cert.is_none() {
        config.root_cert = system_authorities();
    }
    if config.proxy_url.is_some() {
        config.default_retry = false;
        return config.try_into();
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let tls = config.openssl_https_connector_with_connector(tcp)?;
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(HttpClient::builder(TokioExecutor::new()).http1_max_buf_size(BUFFER_BYTES).build(tls));
    Ok(Client::new(service, config.default_namespace))
}

/// Each certificate is in DER.
fn system_authorities() -> Option<Vec<Vec<u8>>> {
    let bundle = std::fs::read(openssl_probe::probe().cert_file?).ok()?;
    X509::stack_from_pem(&bundle).ok()?.iter().map(|certificate| certificate.to_der().ok()).collect()
}
