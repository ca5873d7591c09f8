//! Calls `gpujob server` through the API server.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use kube::client::Body;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::kubernetes::Kubernetes;
use crate::access::protocol::API_PATH;
use crate::access::{AccessError, AccessResult, Content, ErrorKind};
use crate::events::Outage;
use gpujob_core::model::text;

/// Longer than the API server's own limit of 60 s, so that only a dead connection times out here.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(70);
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(10);
pub const RETRY_PAUSE: Duration = Duration::from_millis(500);
const USUAL_PATIENCE: Duration = Duration::from_secs(20);
/// Long enough for a laptop to change networks during a transfer.
pub const TRANSFER_PATIENCE: Duration = Duration::from_secs(120);

pub const NO_SERVER: &str =
    "this needs the gpujob server; whoever runs the cluster has to install it (in Helm, server.enabled)";

pub type WebSocket = WebSocketStream<TokioIo<Upgraded>>;

pub struct ServerClient {
    kubernetes: Kubernetes,
    /// For how long a request is repeated while the server or the API server is away or busy.
    pub patience: Duration,
    outage: Outage,
}

fn outage(cause: impl std::fmt::Display) -> AccessError {
    ErrorKind::Outage.error(format!("the gpujob server cannot be reached: {cause}"))
}

async fn within<T>(limit: Duration, request: impl Future<Output = AccessResult<T>>) -> AccessResult<T> {
    timeout(limit, request).await.map_err(|_| outage("it does not answer"))?
}

impl ServerClient {
    /// `None` if the server is not installed. An installed server may still be unreachable.
    pub async fn find(kubernetes: &Kubernetes) -> Option<Self> {
        let server = Self { kubernetes: kubernetes.clone(), patience: USUAL_PATIENCE, outage: Outage::default() };
        match server.probe().await {
            Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Forbidden) => None,
            Ok(()) | Err(_) => Some(server),
        }
    }

    pub async fn probe(&self) -> AccessResult<()> {
        within(DISCOVERY_TIMEOUT, self.send_once(Method::GET, API_PATH, Bytes::new())).await.map(drop)
    }

    pub fn uri(&self, path: &str, query: &impl Serialize) -> String {
        let query = serde_urlencoded::to_string(query).unwrap_or_default();
        format!("{API_PATH}/namespaces/{}/{path}?{query}", self.kubernetes.namespace)
    }

    pub fn job_uri(&self, job: &str, subresource: &str, query: &impl Serialize) -> String {
        self.uri(&format!("gpujobs/{job}/{subresource}"), query)
    }

    pub async fn get(&self, uri: &str) -> AccessResult<Response<Bytes>> {
        self.call(Method::GET, uri, Bytes::new()).await
    }

    pub async fn get_json<T: DeserializeOwned>(&self, uri: &str) -> AccessResult<T> {
        self.json(Method::GET, uri, Bytes::new()).await
    }

    pub async fn json<T: DeserializeOwned>(&self, method: Method, uri: &str, body: Bytes) -> AccessResult<T> {
        serde_json::from_slice(self.call(method, uri, body).await?.body()).map_err(|_| unexpected_answer())
    }

    /// Repeats the request through an outage. That is safe, since every request of this API is idempotent.
    pub async fn call(&self, method: Method, uri: &str, body: Bytes) -> AccessResult<Response<Bytes>> {
        let start = Instant::now();
        loop {
            match self.call_once(method.clone(), uri, body.clone()).await {
                Err(error)
                    if matches!(error.kind, ErrorKind::Outage | ErrorKind::Busy) && start.elapsed() < self.patience =>
                {
                    self.outage.report(&self.kubernetes.events, error);
                    sleep(RETRY_PAUSE).await;
                }
                answer => {
                    self.outage.end();
                    return answer;
                }
            }
        }
    }

    async fn call_once(&self, method: Method, uri: &str, body: Bytes) -> AccessResult<Response<Bytes>> {
        let call = async {
            let (head, body) = self.send_once(method, uri, body).await?.into_parts();
            Ok(Response::from_parts(head, body.collect_bytes().await.map_err(outage)?))
        };
        within(REQUEST_TIMEOUT, call).await
    }

    /// Streams an answer. The request is not repeated, since only the caller knows how much has arrived.
    pub async fn stream(&self, method: Method, uri: &str, body: Vec<u8>) -> AccessResult<Response<Content>> {
        let response = within(REQUEST_TIMEOUT, self.send_once(method, uri, body.into())).await?;
        Ok(response.map(|body| body.into_data_stream().map_err(outage).boxed()))
    }

    async fn send_once(&self, method: Method, uri: &str, body: Bytes) -> AccessResult<Response<Body>> {
        self.send(Request::builder().method(method).uri(uri).body(Body::from(body))).await
    }

    /// The request is not repeated, since a command must not run twice.
    pub async fn open_websocket(&self, uri: &str) -> AccessResult<WebSocket> {
        let request = Request::get(uri)
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, "websocket")
            .header(SEC_WEBSOCKET_VERSION, "13")
            .header(SEC_WEBSOCKET_KEY, generate_key());
        let response = within(REQUEST_TIMEOUT, self.send(request.body(Body::empty()))).await?;
        let upgraded = hyper::upgrade::on(response).await;
        let upgraded = upgraded.map_err(|_| outage("a proxy on the way does not pass WebSockets on"))?;
        Ok(WebSocketStream::from_raw_socket(TokioIo::new(upgraded), Role::Client, None).await)
    }

    async fn send(&self, request: http::Result<Request<Body>>) -> AccessResult<Response<Body>> {
        let request = request.map_err(|error| ErrorKind::Invalid.error(error))?;
        let response = self.kubernetes.client.send(request).await.map_err(outage)?;
        let code = response.status();
        if code.is_success() || code == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = response.into_body().collect_bytes().await.map_err(outage)?;
        let status: Value = serde_json::from_slice(&body).unwrap_or_default();
        let message = text::line(status["message"].as_str().unwrap_or(&String::from_utf8_lossy(&body)));
        Err(match ErrorKind::of_status(code) {
            ErrorKind::Outage => outage(message),
            // The gpujob server always sends a Status, so this answer is from a proxy before the API server.
            ErrorKind::Unreachable if status.is_null() => outage(code),
            ErrorKind::Forbidden => ErrorKind::Forbidden.error(format!("Forbidden: {message}")),
            kind if message.is_empty() => kind.error(format!("the gpujob server answered {code}")),
            kind => kind.error(message),
        })
    }
}

pub fn unexpected_answer() -> AccessError {
    ErrorKind::Failed.error("the answer is not what a gpujob server would send")
}
