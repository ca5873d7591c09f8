//! Finds, converts and remembers images. Replicas share nothing, and any replica can serve any image.

use std::io::{self, Read};
use std::path::Path;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use moka::sync::Cache;
use oci_client::manifest::OciManifest;
use reqwest::{Method, Response};
use tokio::runtime::Handle;
use tokio::sync::OnceCell;

use super::allowed::{AllowList, AllowedHost};
use super::convert::{Image, Platform, checked_digest, parse_manifest};
use super::failure::Failure;
use super::failure::FailureKind::{Missing, Unavailable, Unusable};
use super::layer::{Layer, digest_of};
use super::transport;
use super::upstream::{Access, Upstream, read_body};
use crate::fair_semaphore::{FairSemaphore, Permits};
use gpujob_core::model::image::is_digest;

const MAX_MANIFEST_BYTES: usize = 1 << 20;
const MAX_CONFIG_BYTES: usize = 2 << 20;
/// An index may lead to another index, which leads to the image.
const MAX_MANIFESTS_IN_A_ROW: usize = 3;
/// A lookup holds a manifest and a configuration, of up to 3 MiB together.
const LOOKUPS_AT_ONCE: usize = 64;
const LOOKUPS_PER_REGISTRY: usize = 16;
const IMAGE_CACHE_BYTES: u64 = 32 << 20;
const FAULT_CACHE_BYTES: u64 = 1 << 20;
/// Longer than the controller's pause between a failed pull and its next question.
const CACHE_LIFETIME: Duration = Duration::from_secs(300);

type Faults = Cache<Access, Failure>;

pub struct Images {
    upstream: Upstream,
    platform: Platform,
    lookups: FairSemaphore,
    /// By digest. Agents that ask at the same time share one conversion.
    converted: Cache<Access, Arc<OnceCell<Arc<Image>>>>,
    /// Why a layer of an image has lately failed. Mesos hides the cause of a failed pull, so `resolve` reports it.
    faults: Faults,
}

pub enum Blob {
    Config(Bytes),
    Layer(Layer),
}

impl Images {
    pub fn new(allowed: Vec<AllowedHost>, platform: Platform, ca_file: Option<&Path>) -> Result<Self, String> {
        let converted = Cache::builder()
            .weigher(|access: &Access, cell: &Arc<OnceCell<Arc<Image>>>| {
                // The list of layers takes about twice the manifest's size.
                access.weight_with(cell.get().map_or(0, |image| 3 * image.manifest.len() + image.config.len()))
            })
            .max_capacity(IMAGE_CACHE_BYTES)
            .time_to_live(CACHE_LIFETIME)
            .build();
        let faults = Cache::builder()
            .weigher(|access: &Access, failure: &Failure| access.weight_with(failure.message.len()))
            .max_capacity(FAULT_CACHE_BYTES)
            .time_to_live(CACHE_LIFETIME)
            .build();
        Ok(Self {
            upstream: Upstream::new(transport::client(ca_file)?, AllowList::new(allowed)),
            platform,
            lookups: FairSemaphore::new(LOOKUPS_AT_ONCE, LOOKUPS_PER_REGISTRY),
            converted,
            faults,
        })
    }

    /// Returns the digest that the name has now, if the caller can pull that image. The registry is always asked.
    pub async fn resolve(&self, access: &Access) -> Result<String, Failure> {
        let digest = self.current_digest(access).await?;
        let pinned = access.at(&digest);
        self.recall_fault(&pinned)?;
        self.image(&pinned).await?;
        Ok(digest)
    }

    /// Fails if a layer of the image has lately failed on this replica. `access` must name a digest.
    pub fn recall_fault(&self, access: &Access) -> Result<(), Failure> {
        self.faults.get(access).map_or(Ok(()), Err)
    }

    /// Lookups are bounded for each registry, so that a slow registry does not hold up the others. What the cache
    /// answers is no lookup.
    async fn permit_lookup(&self, access: &Access) -> Result<Permits, Failure> {
        Ok(self.lookups.acquire(self.upstream.registry_url(access)?.as_str()).await)
    }

    /// Tries `HEAD` first, since Docker Hub counts each `GET` of a manifest towards its limit on pulls.
    async fn current_digest(&self, access: &Access) -> Result<String, Failure> {
        let _permits = self.permit_lookup(access).await?;
        let version = &access.name.version;
        match self.upstream.request(access, Method::HEAD, &format!("manifests/{version}")).await {
            Ok(_) if is_digest(version) => return Ok(version.clone()),
            Ok(response) => {
                if let Some(digest) = transport::stated_digest(&response) {
                    return Ok(digest.into());
                }
            }
            Err(failure) if failure.kind == Unavailable => return Err(failure),
            // Only the answer to a `GET` has the registry's explanation.
            Err(_) => {}
        }
        Ok(digest_of(&self.fetch(access, "manifests", version, MAX_MANIFEST_BYTES).await?))
    }

    /// `access` must name a digest.
    pub async fn image(&self, access: &Access) -> Result<Arc<Image>, Failure> {
        let cell = self.converted.get_with_by_ref(access, Arc::default);
        let is_new = !cell.initialized();
        let image = cell.get_or_try_init(|| self.convert(access)).await?.clone();
        if is_new {
            // The cache weighs an entry only when the entry is inserted.
            self.converted.insert(access.clone(), cell);
        }
        Ok(image)
    }

    async fn convert(&self, access: &Access) -> Result<Arc<Image>, Failure> {
        let _permits = self.permit_lookup(access).await?;
        let mut digest = access.name.version.clone();
        for _ in 0..MAX_MANIFESTS_IN_A_ROW {
            match parse_manifest(&self.fetch(access, "manifests", &digest, MAX_MANIFEST_BYTES).await?)? {
                OciManifest::ImageIndex(index) => digest = self.platform.choose(&index)?,
                OciManifest::Image(manifest) => {
                    let digest = checked_digest(&manifest.config.digest)?;
                    let config = self.fetch(access, "blobs", &digest, MAX_CONFIG_BYTES).await?;
                    return Image::new(&manifest, &config, &self.platform).map(Arc::new);
                }
            }
        }
        Err(Unusable.because("its index leads only to further indexes"))
    }

    /// Checks the content if `version` is a digest.
    async fn fetch(&self, access: &Access, folder: &str, version: &str, limit: usize) -> Result<Bytes, Failure> {
        let response = self.upstream.request(access, Method::GET, &format!("{folder}/{version}")).await?;
        let body = read_body(response, limit, "a manifest or a configuration").await?;
        if is_digest(version) && digest_of(&body) != version {
            return Err(Unusable.because(format!("what its registry sends as {version} does not match that digest")));
        }
        Ok(body)
    }

    /// Only the image's own blobs are served.
    pub async fn blob(&self, access: &Access, digest: &str) -> Result<Blob, Failure> {
        let image = self.image(access).await?;
        if digest == image.config_digest {
            return Ok(Blob::Config(image.config.clone()));
        }
        let layer = image.layers.iter().find(|layer| layer.served_digest() == digest);
        layer.cloned().map(Blob::Layer).ok_or_else(|| Missing.because("the image has no such layer"))
    }

    pub async fn open(&self, access: &Access, layer: Layer) -> Result<OpenLayer, Failure> {
        let response = self.upstream.request(access, Method::GET, &format!("blobs/{}", layer.digest)).await;
        let response = response.inspect_err(|failure| remember(&self.faults, access, failure))?;
        Ok(OpenLayer {
            layer,
            response,
            runtime: Handle::current(),
            access: access.clone(),
            faults: self.faults.clone(),
        })
    }
}

fn remember(faults: &Faults, access: &Access, failure: &Failure) {
    if failure.kind != Unavailable {
        faults.insert(access.clone(), failure.clone());
    }
}

/// A layer that its registry has begun to send.
pub struct OpenLayer {
    layer: Layer,
    response: Response,
    runtime: Handle,
    access: Access,
    faults: Faults,
}

impl OpenLayer {
    /// Blocks, so it needs a thread of its own. The layer is whole and right only if the result is `Ok`.
    ///
    /// The copy stops as soon as `abandoned` is ready. A failing `send` would not be enough, since a registry that drips
    /// or sends skippable zstd frames may never complete a piece.
    pub fn copy(
        self,
        abandoned: impl Future<Output = ()>,
        send: impl FnMut(Bytes) -> io::Result<()>,
    ) -> Result<(), Failure> {
        let abandoned = pin!(abandoned);
        let download = Download { response: self.response, unread: Bytes::new(), runtime: self.runtime, abandoned };
        self.layer.copy(download, send).inspect_err(|failure| remember(&self.faults, &self.access, failure))
    }
}

struct Download<'a> {
    response: Response,
    unread: Bytes,
    runtime: Handle,
    abandoned: Pin<&'a mut dyn Future<Output = ()>>,
}

impl Download<'_> {
    async fn next_chunk(&mut self) -> io::Result<Option<Bytes>> {
        tokio::select! {
            biased;
            () = &mut self.abandoned => Err(io::Error::other("the agent has gone")),
            chunk = self.response.chunk() => chunk.map_err(|error| io::Error::other(transport::cause_of(error))),
        }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            let Some(chunk) = self.runtime.clone().block_on(self.next_chunk())? else { return Ok(0) };
            self.unread = chunk;
        }
        let piece = self.unread.split_to(buffer.len().min(self.unread.len()));
        buffer[..piece.len()].copy_from_slice(&piece);
        Ok(piece.len())
    }
}
