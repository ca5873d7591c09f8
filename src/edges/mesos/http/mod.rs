//! The HTTP client for masters and agents: protobuf over HTTP, with credentials and TLS.

mod credentials;
mod error;

use std::path::Path;
use std::time::Duration;

use prost::Message;
use reqwest::header::{ACCEPT, AUTHORIZATION, CONNECTION, CONTENT_TYPE, HeaderMap};
use reqwest::{Body, Certificate, Client, RequestBuilder, Response, StatusCode, Url, redirect};

pub use self::credentials::Credentials;
use self::credentials::read_file;
pub use self::error::HttpError;
use crate::throttle::Throttle;
use gpujob_core::model::text;

const PROTOBUF: &str = "application/x-protobuf";
const RECORDIO: &str = "application/recordio";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Far above the size of one event with offers from 50,000 agents.
pub(super) const MAX_MESSAGE_BYTES: usize = 256 << 20;
/// Mesos explains a refusal in one line of text.
const MAX_EXPLANATION_BYTES: u64 = 4096;

#[derive(Clone)]
pub struct Http {
    client: Client,
    pub credentials: Credentials,
    /// The master's `Retry-After`. Callers must wait for the throttle before they retry, since this client never waits.
    pub throttle: Throttle,
    keeps_alive: bool,
}

impl Http {
    /// With `ca_file`, only the authorities in that file are trusted.
    pub fn new(ca_file: Option<&Path>, credentials: Credentials) -> Result<Self, HttpError> {
        // Callers follow redirects themselves, and check first where the credentials would go.
        let mut builder =
            Client::builder().redirect(redirect::Policy::none()).no_proxy().connect_timeout(CONNECT_TIMEOUT);
        if let Some(path) = ca_file {
            builder = builder.tls_certs_only(read_certificates(path)?);
        }
        // Unusable credentials are reported now rather than at the first request.
        credentials.header()?;
        Ok(Self { client: builder.build()?, credentials, throttle: Throttle::default(), keeps_alive: true })
    }

    /// Returns a client with its own credentials and throttle. It shares the trusted authorities, which take most of a
    /// megabyte.
    pub fn with_credentials(&self, credentials: Credentials) -> Result<Self, HttpError> {
        credentials.header()?;
        Ok(Self { credentials, throttle: Throttle::default(), ..self.clone() })
    }

    /// Returns a client that closes the connection after each call.
    pub(super) fn without_keep_alive(&self) -> Self {
        Self { keeps_alive: false, ..self.clone() }
    }

    pub(super) fn post(&self, url: Url, message: &impl Message) -> Result<RequestBuilder, HttpError> {
        let mut request = self.client.post(url).header(CONTENT_TYPE, PROTOBUF).header(ACCEPT, PROTOBUF);
        if !self.keeps_alive {
            request = request.header(CONNECTION, "close");
        }
        self.authorize(request.body(message.encode_to_vec()))
    }

    /// The body is RecordIO, with one message in each record.
    pub(super) fn post_records(&self, url: Url, body: Body) -> Result<RequestBuilder, HttpError> {
        let request = self.client.post(url).header(CONTENT_TYPE, RECORDIO).header("Message-Content-Type", PROTOBUF);
        self.authorize(request.header(ACCEPT, PROTOBUF).body(body))
    }

    pub(super) fn get(&self, url: Url) -> Result<RequestBuilder, HttpError> {
        self.authorize(self.client.get(url))
    }

    fn authorize(&self, request: RequestBuilder) -> Result<RequestBuilder, HttpError> {
        Ok(match self.credentials.header()? {
            Some(authorization) => request.headers(HeaderMap::from_iter([(AUTHORIZATION, authorization)])),
            None => request,
        })
    }

    pub(super) fn anonymous_get(&self, url: Url) -> RequestBuilder {
        self.client.get(url)
    }

    /// Makes one call of the operator API, whose reply may be at most `limit` bytes.
    pub(super) async fn call_operator<R: Message + Default>(
        &self,
        url: Url,
        call: &impl Message,
        timeout: Duration,
        limit: usize,
    ) -> Result<R, HttpError> {
        self.reply_to(self.post(url, call)?.timeout(timeout), limit).await
    }

    pub(super) async fn reply_to<R: Message + Default>(
        &self,
        request: RequestBuilder,
        limit: usize,
    ) -> Result<R, HttpError> {
        let mut response = self.send_call(request).await?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            body.extend_from_slice(&chunk);
            if body.len() > limit {
                return Err(HttpError::Malformed);
            }
        }
        R::decode(&body[..]).map_err(|_| HttpError::Malformed)
    }

    /// Sends a call of the operator API, and returns the reply unread.
    pub(super) async fn send_call(&self, request: RequestBuilder) -> Result<Response, HttpError> {
        let response = request.send().await?;
        // The API's own 404, for a missing file, has no body. A 404 with a body comes from Mesos's HTTP library, which
        // listens before the API exists.
        if response.status() == StatusCode::NOT_FOUND && response.content_length() != Some(0) {
            return Err(HttpError::NoApi);
        }
        self.check_status(response).await
    }

    /// Turns an unsuccessful response into an error, and notes its `Retry-After`.
    pub(super) async fn check_status(&self, response: Response) -> Result<Response, HttpError> {
        let status = response.status();
        self.throttle.observe(status, response.headers());
        if status.is_success() {
            return Ok(response);
        }
        match status {
            StatusCode::UNAUTHORIZED => Err(HttpError::Unauthorized),
            StatusCode::BAD_REQUEST
            | StatusCode::FORBIDDEN
            | StatusCode::INTERNAL_SERVER_ERROR
            | StatusCode::SERVICE_UNAVAILABLE => match self.explanation(response).await {
                Some(text) => Err(HttpError::Explained(status, text)),
                None => Err(HttpError::Status(status)),
            },
            _ => Err(HttpError::Status(status)),
        }
    }

    /// Returns the body as one line, with credentials masked. Returns `None` for a body that is long, of unknown length
    /// or HTML, since Mesos sends no such body.
    async fn explanation(&self, response: Response) -> Option<String> {
        if response.content_length()? > MAX_EXPLANATION_BYTES {
            return None;
        }
        let Ok(Ok(body)) = tokio::time::timeout(CONNECT_TIMEOUT, response.text()).await else { return None };
        let line = text::line(&text::mask(&body, &self.credentials.secrets()));
        if line.is_empty() || line.starts_with('<') {
            return None;
        }
        Some(line)
    }
}

pub(super) async fn in_time<T, E: Into<HttpError>>(
    limit: Duration,
    request: impl Future<Output = Result<T, E>>,
) -> Result<T, HttpError> {
    let answer = tokio::time::timeout(limit, request).await;
    answer.map_err(|_| HttpError::Transport("it did not answer in time".into()))?.map_err(Into::into)
}

fn read_certificates(path: &Path) -> Result<Vec<Certificate>, HttpError> {
    match Certificate::from_pem_bundle(read_file(path)?.as_bytes()) {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(HttpError::File(path.into(), "it holds no PEM certificate".into())),
    }
}
