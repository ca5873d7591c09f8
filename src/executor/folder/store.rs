//! Reads an upload from the store. No error has the upload's path or URL, since either grants access.

use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::{Buf, Bytes};
use gpujob_contract::instructions::{Given, Source};
use http::header::{CONTENT_RANGE, RANGE};
use http::{Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use s2n_tls::config::Config;
use tokio::runtime::Runtime;
use tokio::time::timeout;

use crate::http::{send, tls_settings};

/// A download is given up after this many failures with no progress between them.
const MAX_FAILURES: u32 = 5;
const MAX_REFUSAL_BYTES: usize = 64 << 10;

/// The cause of an `io::Error` that is the upload's or the store's fault, and not the working directory's.
#[derive(Clone, Debug)]
pub struct NoUpload {
    pub why: String,
    pub has_expired: bool,
}

impl NoUpload {
    pub fn within(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    pub fn damaged(cause: &str) -> io::Error {
        no_upload(format!(
            "the upload is damaged: {cause:.300}; change one of its files, and send it again with `gpujob run --upload`"
        ))
    }
}

impl fmt::Display for NoUpload {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.why)
    }
}

impl std::error::Error for NoUpload {}

fn no_upload(why: String) -> io::Error {
    io::Error::other(NoUpload { why, has_expired: false })
}

/// Fails at once if the store cannot be reached or refuses.
pub fn open(sandbox: &Path, given: &Given, authorities: Option<&str>) -> io::Result<Box<dyn Read>> {
    let Given::Archive(source) = given else { return Err(NoUpload::damaged("it is a tree")) };
    match source {
        Source::Path(path) => Ok(Box::new(StoredFile(File::open(sandbox.join(path)).map_err(folder_failure)?))),
        Source::Url(url) => Ok(Box::new(Download::start(url, authorities, Patience::USUAL)?)),
    }
}

struct StoredFile(File);

impl Read for StoredFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(folder_failure)
    }
}

fn folder_failure(error: io::Error) -> io::Error {
    let fix = match error.kind() {
        ErrorKind::PermissionDenied => "let the step's user pass through the folders that lead to the store",
        _ => "the agent must mount the store's folder at the same path as the controller",
    };
    no_upload(format!("cannot read the upload in the store's folder: {error}; {fix}"))
}

#[derive(Clone, Copy)]
struct Patience {
    /// A connection that delivers nothing for this long is replaced.
    stall: Duration,
    /// The pause after a failure, which doubles with each further one.
    first_pause: Duration,
}

impl Patience {
    const USUAL: Self = Self { stall: Duration::from_secs(60), first_pause: Duration::from_secs(1) };
}

enum Failure {
    /// Another request may succeed.
    Passing(String),
    Lasting(io::Error),
}

/// Streams a signed URL, and goes on from where it was after a cut or a stall.
struct Download {
    runtime: Runtime,
    transfer: Transfer,
    /// Has arrived, and has not been read yet.
    unread: Bytes,
}

struct Transfer {
    uri: Uri,
    tls: Option<Config>,
    patience: Patience,
    body: Option<Incoming>,
    /// How much of the archive has arrived.
    received: u64,
    /// How much of `body` has arrived before, since the store has ignored the range.
    repeated: u64,
}

impl Download {
    fn start(url: &str, authorities: Option<&str>, patience: Patience) -> io::Result<Self> {
        let uri: Uri = url.parse().map_err(|error| {
            no_upload(format!("the upload's address is no URL: {error}; correct the store's endpoint"))
        })?;
        let tls = if uri.scheme_str() == Some("https") { Some(trust(authorities)?) } else { None };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut transfer = Transfer { uri, tls, patience, body: None, received: 0, repeated: 0 };
        let unread = runtime.block_on(transfer.next_chunk())?;
        Ok(Self { runtime, transfer, unread })
    }
}

/// Reading past the end is an error. Only the archive's own end mark tells an end from a cut.
impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            self.unread = self.runtime.block_on(self.transfer.next_chunk())?;
        }
        let count = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

impl Transfer {
    async fn next_chunk(&mut self) -> io::Result<Bytes> {
        let mut failures = 0;
        loop {
            let cause = match self.try_next_chunk().await {
                Ok(chunk) => return Ok(chunk),
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Passing(cause)) => cause,
            };
            failures += 1;
            if failures == MAX_FAILURES {
                return Err(no_upload(format!(
                    "cannot download the upload: {cause}; the agent must reach the store, and trust its certificate"
                )));
            }
            tokio::time::sleep(self.patience.first_pause * (1 << (failures - 1))).await;
        }
    }

    /// After a failure, the next call sends a new request.
    async fn try_next_chunk(&mut self) -> Result<Bytes, Failure> {
        let mut body = match self.body.take() {
            Some(body) => body,
            None => self.request_rest().await?,
        };
        loop {
            let frame = match timeout(self.patience.stall, body.frame()).await {
                Ok(Some(Ok(frame))) => frame,
                Ok(Some(Err(_)) | None) => return Err(Failure::Passing("the connection was cut".into())),
                Err(_) => return Err(Failure::Passing("the store has stopped sending".into())),
            };
            let mut chunk = frame.into_data().unwrap_or_default();
            let skipped = self.repeated.min(chunk.len() as u64);
            chunk.advance(skipped as usize);
            self.repeated -= skipped;
            if !chunk.is_empty() {
                self.received += chunk.len() as u64;
                self.body = Some(body);
                return Ok(chunk);
            }
        }
    }

    async fn request_rest(&mut self) -> Result<Incoming, Failure> {
        let mut request = Request::get(self.uri.clone());
        if self.received > 0 {
            request = request.header(RANGE, format!("bytes={}-", self.received));
        }
        let answer = async { send(request.body(Full::default())?, self.tls.as_ref()).await };
        let response = answer.await.map_err(|error| Failure::Passing(format!("{error:#}")))?;
        let range = response.headers().get(CONTENT_RANGE).and_then(|range| range.to_str().ok()).unwrap_or_default();
        self.repeated = match response.status() {
            StatusCode::OK => self.received,
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {}-", self.received)) => 0,
            StatusCode::PARTIAL_CONTENT => return Err(Failure::Passing("the store has sent another range".into())),
            status => return Err(refusal(status, &self.error_code(response).await)),
        };
        Ok(response.into_body())
    }

    /// S3's name for an error, or nothing. The rest of the answer is dropped, since it can quote the request.
    async fn error_code(&self, response: Response<Incoming>) -> String {
        let body = Limited::new(response.into_body(), MAX_REFUSAL_BYTES).collect();
        let Ok(Ok(body)) = timeout(self.patience.stall, body).await else { return String::new() };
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
    if status == StatusCode::RANGE_NOT_SATISFIABLE {
        return Failure::Lasting(NoUpload::damaged("it ends too early"));
    }
    let has_expired = status == StatusCode::FORBIDDEN || (status == StatusCode::BAD_REQUEST && code == "ExpiredToken");
    let fix = if has_expired {
        "its signed address has expired, or else the controller's credentials may not read the bucket"
    } else if status == StatusCode::NOT_FOUND {
        "send it again with `gpujob run --upload`"
    } else {
        "check the store's endpoint, region and credentials"
    };
    let why = format!("cannot download the upload: {answer}; {fix}");
    Failure::Lasting(io::Error::other(NoUpload { why, has_expired }))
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
        no_upload(format!("cannot set up TLS for the store: {error:#}; give the store's authorities in PEM"))
    })
}

#[cfg(test)]
mod tests;
