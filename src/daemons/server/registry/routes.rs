//! The part of the registry API that a pull needs, and the controller's question for a digest.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Version};
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use super::transfer;
use gpujob_core::model::image::ImageName;
use gpujob_edges::fair_semaphore::FairSemaphore;
use gpujob_edges::registry::FailureKind::{LoginRefused, Missing, NotAllowed, Unavailable, Unusable};
use gpujob_edges::registry::{
    Access, Blob, DIGEST_HEADER, FAULT_PATH, Failure, IMAGE_MANIFEST_MEDIA_TYPE, Images, RESOLVE_PATH,
};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(45);
/// A transfer takes a thread and about 1 MiB, and a zstd layer's window besides. A gang may have most transfers for its
/// one image. The rest are kept for other repositories, and not for other addresses, since a Service may give all
/// agents a node's address.
pub const TRANSFERS_AT_ONCE: usize = 512;
pub const TRANSFERS_PER_REPOSITORY: usize = 448;
const DECODERS_AT_ONCE: usize = 32;
const DECODERS_PER_REPOSITORY: usize = 28;

pub struct Services {
    images: Images,
    transfers: FairSemaphore,
    decoders: FairSemaphore,
}

impl Services {
    pub fn new(images: Images) -> Self {
        Self {
            images,
            transfers: FairSemaphore::new(TRANSFERS_AT_ONCE, TRANSFERS_PER_REPOSITORY),
            decoders: FairSemaphore::new(DECODERS_AT_ONCE, DECODERS_PER_REPOSITORY),
        }
    }
}

async fn in_time<T>(access: &Access, lookup: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let registry = access.name().registry.as_str();
    let late = |_| Unavailable.because(format!("{registry} does not answer the image proxy in time"));
    timeout(LOOKUP_TIMEOUT, lookup).await.map_err(late)?
}

pub fn router(services: Arc<Services>) -> Router {
    Router::new()
        .route(RESOLVE_PATH, get(resolve))
        .route(FAULT_PATH, get(recall_fault))
        .route("/v2/", get(async || Json(json!({}))))
        .route("/v2/{*path}", get(pull))
        .with_state(services)
}

#[derive(Deserialize)]
struct Question {
    registry: String,
    repository: String,
    version: String,
}

impl Question {
    fn into_access(self, headers: &HeaderMap) -> Result<Access, Failure> {
        let registry = self.registry.parse().map_err(|why| Unusable.because(format!("its registry {why}")))?;
        let name = ImageName { registry, repository: self.repository, version: self.version };
        Access::new(name, headers.get(AUTHORIZATION).cloned())
    }
}

async fn resolve(
    State(services): State<Arc<Services>>,
    Query(question): Query<Question>,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    let access = question.into_access(&headers)?;
    let digest = in_time(&access, services.images.resolve(&access)).await?;
    Ok([(DIGEST_HEADER, digest)].into_response())
}

async fn recall_fault(
    State(services): State<Arc<Services>>,
    Query(question): Query<Question>,
    headers: HeaderMap,
) -> Result<(), Refusal> {
    Ok(services.images.recall_fault(&question.into_access(&headers)?)?)
}

async fn pull(
    State(services): State<Arc<Services>>,
    Path(path): Path<String>,
    request: Parts,
) -> Result<Response, Refusal> {
    let target = Target::parse(&path).ok_or_else(|| Missing.because("the image proxy has no such path"))?;
    let served = serve(&services, &target, &request).await;
    Ok(served.inspect_err(|failure| tracing::warn!(image = ?target.path, "a pull has failed: {failure}"))?)
}

/// What `REPOSITORY/manifests/VERSION` or `REPOSITORY/blobs/DIGEST` asks for.
struct Target<'a> {
    path: &'a str,
    name: ImageName,
    is_manifest: bool,
    version: &'a str,
}

impl<'a> Target<'a> {
    fn parse(whole: &'a str) -> Option<Self> {
        let (rest, version) = whole.rsplit_once('/')?;
        let (path, folder @ ("manifests" | "blobs")) = rest.rsplit_once('/')? else { return None };
        Some(Self { path, name: ImageName::from_proxy_path(path)?, is_manifest: folder == "manifests", version })
    }
}

async fn serve(services: &Services, target: &Target<'_>, request: &Parts) -> Result<Response, Failure> {
    let Services { images, transfers, decoders } = services;
    let access = Access::new(target.name.clone(), request.headers.get(AUTHORIZATION).cloned())?;
    if target.is_manifest {
        let image = in_time(&access, images.image(&access)).await?;
        if target.version != "latest" && target.version != image.manifest_digest {
            return Err(Missing.because("the image proxy has each image under the one tag latest"));
        }
        let headers = [(CONTENT_TYPE.as_str(), IMAGE_MANIFEST_MEDIA_TYPE), (DIGEST_HEADER, &image.manifest_digest)];
        return Ok((headers, image.manifest.clone()).into_response());
    }
    let body = match in_time(&access, images.blob(&access, target.version)).await? {
        Blob::Config(config) => Body::from(config),
        Blob::Layer(_) if request.method == Method::HEAD => Body::empty(),
        // HTTP/1.0 has no chunks, so a broken connection would look like the layer's end.
        Blob::Layer(_) if request.version != Version::HTTP_11 => return Err(Unusable.because("layers need HTTP/1.1")),
        Blob::Layer(layer) => {
            let repository = format!("{}/{}", target.name.registry.as_str(), target.name.repository);
            let mut permits = Vec::new();
            if layer.decompressed_digest.is_some() {
                permits = decoders.acquire(&repository).await;
            }
            permits.extend(transfers.acquire(&repository).await);
            transfer::start(images.open(&access, layer).await?, target.path.into(), permits)?
        }
    };
    Ok(([(CONTENT_TYPE.as_str(), "application/octet-stream"), (DIGEST_HEADER, target.version)], body).into_response())
}

/// A failure in the registry API's form.
struct Refusal(Failure);

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, code) = match self.0.kind {
            LoginRefused => (StatusCode::UNAUTHORIZED, "UNAUTHORIZED"),
            NotAllowed => (StatusCode::FORBIDDEN, "DENIED"),
            Missing => (StatusCode::NOT_FOUND, "MANIFEST_UNKNOWN"),
            Unusable => (StatusCode::BAD_REQUEST, "UNSUPPORTED"),
            Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "UNAVAILABLE"),
        };
        let mut response =
            (status, Json(json!({"errors": [{"code": code, "message": self.0.message}]}))).into_response();
        if status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"gpujob\""));
        }
        response
    }
}
