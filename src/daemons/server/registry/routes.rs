//! The part of the registry API that a pull needs, and the controller's question for a digest.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Json, Router};
use http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Version};
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use super::transfer;
use gpujob_core::model::image::{ImageName, Registry};
use gpujob_edges::fair_semaphore::FairSemaphore;
use gpujob_edges::registry::FailureKind::{LoginRefused, Missing, NotAllowed, Unavailable, Unusable};
use gpujob_edges::registry::{Access, Blob, Failure, IMAGE_MANIFEST_MEDIA_TYPE, Images, RESOLVE_PATH};

/// A lookup holds a manifest and a configuration, of up to 3 MiB together.
const LOOKUPS_AT_ONCE: usize = 64;
const LOOKUPS_PER_REGISTRY: usize = 16;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(45);
/// A transfer takes a thread and about 1 MiB, and a zstd layer's window besides.
const TRANSFERS_AT_ONCE: usize = 256;
const TRANSFERS_PER_ADDRESS: usize = 128;
const DECODERS_AT_ONCE: usize = 32;
const DECODERS_PER_ADDRESS: usize = 16;
const DIGEST_HEADER: &str = "Docker-Content-Digest";

pub struct Services {
    images: Images,
    lookups: FairSemaphore,
    transfers: FairSemaphore,
    decoders: FairSemaphore,
}

impl Services {
    pub fn new(images: Images) -> Self {
        Self {
            images,
            lookups: FairSemaphore::new(LOOKUPS_AT_ONCE, LOOKUPS_PER_REGISTRY),
            transfers: FairSemaphore::new(TRANSFERS_AT_ONCE, TRANSFERS_PER_ADDRESS),
            decoders: FairSemaphore::new(DECODERS_AT_ONCE, DECODERS_PER_ADDRESS),
        }
    }

    /// Lookups are bounded for each registry, so that a slow registry does not hold up the others.
    async fn look_up<T>(
        &self,
        registry: &Registry,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let bounded = async {
            let _permits = self.lookups.acquire(registry.as_str()).await;
            work.await
        };
        let late = |_| Unavailable.because(format!("{} does not answer the image proxy in time", registry.as_str()));
        timeout(LOOKUP_TIMEOUT, bounded).await.map_err(late)?
    }
}

pub fn router(services: Arc<Services>) -> Router {
    Router::new()
        .route(RESOLVE_PATH, get(resolve))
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

async fn resolve(
    State(services): State<Arc<Services>>,
    Query(question): Query<Question>,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    let registry: Registry =
        question.registry.parse().map_err(|why| Unusable.because(format!("its registry {why}")))?;
    let name = ImageName { registry: registry.clone(), repository: question.repository, version: question.version };
    let access = Access::new(name, headers.get(AUTHORIZATION).cloned())?;
    let digest = services.look_up(&registry, services.images.resolve(&access)).await?;
    Ok([(DIGEST_HEADER, digest)].into_response())
}

async fn pull(
    State(services): State<Arc<Services>>,
    Path(path): Path<String>,
    Extension(peer): Extension<IpAddr>,
    request: Parts,
) -> Result<Response, Refusal> {
    let target = Target::parse(&path).ok_or_else(|| Missing.because("the image proxy has no such path"))?;
    let served = serve(&services, &target, peer, &request).await;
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

async fn serve(services: &Services, target: &Target<'_>, peer: IpAddr, request: &Parts) -> Result<Response, Failure> {
    let Services { images, transfers, decoders, .. } = services;
    let registry = &target.name.registry;
    let access = Access::new(target.name.clone(), request.headers.get(AUTHORIZATION).cloned())?;
    if target.is_manifest {
        let image = services.look_up(registry, images.image(&access)).await?;
        if target.version != "latest" && target.version != image.manifest_digest {
            return Err(Missing.because("the image proxy has each image under the one tag latest"));
        }
        let headers = [(CONTENT_TYPE.as_str(), IMAGE_MANIFEST_MEDIA_TYPE), (DIGEST_HEADER, &image.manifest_digest)];
        return Ok((headers, image.manifest.clone()).into_response());
    }
    let body = match services.look_up(registry, images.blob(&access, target.version)).await? {
        Blob::Config(config) => Body::from(config),
        Blob::Layer(_) if request.method == Method::HEAD => Body::empty(),
        // HTTP/1.0 has no chunks, so a broken connection would look like the layer's end.
        Blob::Layer(_) if request.version != Version::HTTP_11 => return Err(Unusable.because("layers need HTTP/1.1")),
        Blob::Layer(layer) => {
            let peer = peer.to_string();
            let mut permits = Vec::new();
            if layer.decompressed_digest.is_some() {
                permits = decoders.acquire(&peer).await;
            }
            permits.extend(transfers.acquire(&peer).await);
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
