//! Streams signed URLs, and goes on from where it was after a cut or a stall.

use std::io::{self, Read};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::{Buf, Bytes};
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, RANGE, TRANSFER_ENCODING};
use http::{Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use s2n_tls::config::Config;
use tokio::runtime::Runtime;
use tokio::time::timeout;

use super::failure::Cause;
use crate::http::{Client, tls_settings};

/// A download is given up after this many failures with no progress between them.
pub const MAX_FAILURES: u32 = 5;
const MAX_REFUSAL_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub struct Patience {
    /// A connection that delivers nothing for this long is replaced.
    pub stall: Duration,
    /// The pause after a failure, which doubles with each further one.
    pub first_pause: Duration,
}

impl Patience {
    pub const USUAL: Self = Self { stall: Duration::from_secs(60), first_pause: Duration::from_secs(1) };
}

/// What all of a task's downloads share.
pub struct Settings {
    authorities: Option<String>,
    patience: Patience,
    /// Made when it is first needed, since loading the public authorities takes time and memory.
    tls: Mutex<Option<Config>>,
}

impl Settings {
    pub fn new(authorities: Option<&str>, patience: Patience) -> Arc<Self> {
        Arc::new(Self { authorities: authorities.map(String::from), patience, tls: Mutex::new(None) })
    }

    fn tls_for(&self, uri: &Uri) -> io::Result<Option<Config>> {
        if uri.scheme_str() != Some("https") {
            return Ok(None);
        }
        let mut tls = self.tls.lock().unwrap_or_else(PoisonError::into_inner);
        if tls.is_none() {
            *tls = Some(trust(self.authorities.as_deref())?);
        }
        Ok(tls.clone())
    }
}

enum Failure {
    /// Another request may succeed.
    Passing(String),
    Lasting(io::Error),
}

/// Reads one object after another, and keeps its connection between them.
pub struct Download {
    transfer: Transfer,
    runtime: Runtime,
    /// Has arrived, and has not been read yet.
    unread: Bytes,
}

struct Transfer {
    settings: Arc<Settings>,
    client: Client,
    object: Object,
}

#[derive(Default)]
struct Object {
    uri: Uri,
    body: Option<Incoming>,
    /// The answer marks its own end. The end of any other answer may be a cut.
    is_framed: bool,
    received: u64,
    /// How much of `body` has arrived before, since the store has ignored the range.
    repeated: u64,
    has_ended: bool,
}

impl Download {
    pub fn new(settings: Arc<Settings>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let transfer = Transfer { settings, client: Client::default(), object: Object::default() };
        Ok(Self { transfer, runtime, unread: Bytes::new() })
    }

    /// Fails at once if the store cannot be reached or refuses.
    pub fn start(&mut self, url: &str) -> io::Result<()> {
        let uri = url
            .parse()
            .map_err(|error| Cause::Setting(format!("its address is no URL: {error}; correct the store's endpoint")))?;
        self.transfer.object = Object { uri, ..Object::default() };
        self.unread = self.runtime.block_on(self.transfer.next_chunk())?;
        Ok(())
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() && !self.transfer.object.has_ended {
            self.unread = self.runtime.block_on(self.transfer.next_chunk())?;
        }
        let count = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

impl Transfer {
    /// The chunk is empty at the object's end.
    async fn next_chunk(&mut self) -> io::Result<Bytes> {
        let mut failures = 0;
        loop {
            let cause = match self.try_next_chunk().await {
                Ok(chunk) => {
                    self.object.has_ended = chunk.is_empty();
                    return Ok(chunk);
                }
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Passing(cause)) => cause,
            };
            self.client = Client::default();
            failures += 1;
            if failures == MAX_FAILURES {
                return Err(
                    Cause::Away(format!("{cause}; the agent must reach the store, and trust its certificate")).into()
                );
            }
            tokio::time::sleep(self.settings.patience.first_pause * (1 << (failures - 1))).await;
        }
    }

    /// After a failure, the next call sends a new request.
    async fn try_next_chunk(&mut self) -> Result<Bytes, Failure> {
        if self.object.body.is_none() {
            self.object.body = self.request_rest().await?;
        }
        let object = &mut self.object;
        let Some(mut body) = object.body.take() else { return Ok(Bytes::new()) };
        loop {
            let frame = match timeout(self.settings.patience.stall, body.frame()).await {
                Ok(Some(Ok(frame))) => frame,
                Ok(None) if object.is_framed => return Ok(Bytes::new()),
                Ok(Some(Err(_)) | None) => return Err(Failure::Passing("the connection was cut".into())),
                Err(_) => return Err(Failure::Passing("the store has stopped sending".into())),
            };
            let mut chunk = frame.into_data().unwrap_or_default();
            let skipped = object.repeated.min(chunk.len() as u64);
            chunk.advance(skipped as usize);
            object.repeated -= skipped;
            if !chunk.is_empty() {
                object.received += chunk.len() as u64;
                object.body = Some(body);
                return Ok(chunk);
            }
        }
    }

    /// Gives `None` if the object has no more bytes.
    async fn request_rest(&mut self) -> Result<Option<Incoming>, Failure> {
        let received = self.object.received;
        let tls = self.settings.tls_for(&self.object.uri).map_err(Failure::Lasting)?;
        let mut request = Request::get(self.object.uri.clone());
        if received > 0 {
            request = request.header(RANGE, format!("bytes={received}-"));
        }
        let answer = async { self.client.send_repeatable(request.body(Full::default())?, tls.as_ref()).await };
        let response = answer.await.map_err(|error| Failure::Passing(format!("{error:#}")))?;
        let headers = response.headers();
        let range = headers.get(CONTENT_RANGE).and_then(|range| range.to_str().ok()).unwrap_or_default();
        self.object.is_framed = headers.contains_key(CONTENT_LENGTH) || headers.contains_key(TRANSFER_ENCODING);
        self.object.repeated = match response.status() {
            StatusCode::OK => received,
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {received}-")) => 0,
            StatusCode::PARTIAL_CONTENT => return Err(Failure::Passing("the store has sent another range".into())),
            StatusCode::RANGE_NOT_SATISFIABLE => return Ok(None),
            status => return Err(refusal(status, &self.error_code(response).await)),
        };
        Ok(Some(response.into_body()))
    }

    /// S3's name for an error, or nothing. The rest of the answer is dropped, since it can quote the request.
    async fn error_code(&self, response: Response<Incoming>) -> String {
        let body = Limited::new(response.into_body(), MAX_REFUSAL_BYTES).collect();
        let Ok(Ok(body)) = timeout(self.settings.patience.stall, body).await else { return String::new() };
        let text = String::from_utf8_lossy(&body.to_bytes()).into_owned();
        let (_, rest) = text.split_once("<Code>").unwrap_or_default();
        rest.chars().take_while(char::is_ascii_alphabetic).take(40).collect()
    }
}

fn refusal(status: StatusCode, code: &str) -> Failure {
    let answer = format!("the store has answered {} {code}", status.as_u16()).trim_end().to_owned();
    if status.is_server_error() || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS) {
        return Failure::Passing(answer);
    }
    let has_expired = status == StatusCode::FORBIDDEN || (status == StatusCode::BAD_REQUEST && code == "ExpiredToken");
    let cause = if has_expired {
        Cause::Expired(answer)
    } else if status == StatusCode::NOT_FOUND {
        Cause::Missing(answer)
    } else {
        Cause::Setting(format!("{answer}; check the store's endpoint, region and credentials"))
    };
    Failure::Lasting(cause.into())
}

/// Trusts the machine's authorities, the store's own, and the public ones, which an image may lack.
fn trust(authorities: Option<&str>) -> io::Result<Config> {
    let build = || -> anyhow::Result<Config> {
        let mut settings = tls_settings()?;
        // This comes first, since a bundle that cannot be loaded empties the trust store.
        if let Some(bundle) = openssl_probe::probe().cert_file {
            settings.trust_location(Some(&bundle), None).ok();
        }
        for certificate in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
            let encoded = BASE64_STANDARD.encode(certificate);
            let pem = format!("-----BEGIN CERTIFICATE-----\n{encoded}\n-----END CERTIFICATE-----\n");
            settings.trust_pem(pem.as_bytes())?;
        }
        if let Some(authorities) = authorities {
            settings.trust_pem(authorities.as_bytes())?;
        }
        Ok(settings.build()?)
    };
    build().map_err(|error| {
        Cause::Setting(format!("TLS cannot be set up: {error:#}; give the store's authorities in PEM")).into()
    })
}
