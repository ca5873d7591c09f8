//! The connection to the API server.

use hyper_util::client::legacy::Client as HttpClient;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use kube::client::ConfigExt;
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

/// Each connection keeps the largest buffer it has needed.
const BUFFER_BYTES: usize = 32 << 10;

/// Unlike kube's own, it turns Nagle's algorithm off, which holds up the end of a large status for 40 ms. It repeats
/// no request: the engine paces its own retries, and must hear of a failure while the offer is still good.
pub fn connect(mut config: Config) -> kube::Result<Client> {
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
